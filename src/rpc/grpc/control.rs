//! `Control` and `Replication`: what other nodes ask of a tablet server.

use std::sync::Arc;

use futures::{StreamExt, future};
use tonic::{Request, Streaming};

use super::{Answer, Stream, respond};
use crate::actors::{Damage, Removal, Replicas};
use crate::client::Router;
use crate::model::{BucketId, Original, Result, Table, TablePath, error};
use crate::proto::stop_replica_request::{Reason, Replica};
use crate::proto::{self, control_server::Control, replication_server::Replication};
use crate::record::WriterSequence;
use crate::wire;

pub struct ControlDoor(pub Replicas, pub Arc<Router>);

fn results(results: Vec<(BucketId, Result<()>)>) -> Vec<proto::BucketResult> {
    results.into_iter().map(|(id, result)| wire::bucket_result(id, result)).collect()
}

#[tonic::async_trait]
impl Control for ControlDoor {
    async fn notify_leader_and_isr(
        &self,
        request: Request<proto::NotifyLeaderAndIsrRequest>,
    ) -> Answer<proto::NotifyLeaderAndIsrResponse> {
        let request = request.into_inner();
        let tables = request
            .tables
            .into_iter()
            .map(|table| Ok((table.id, Arc::new(Table::try_from(table)?))))
            .collect::<Result<_>>()?;
        self.0.admit_order(request.coordinator_epoch, request.addressee).await?;
        let orders =
            request.buckets.into_iter().map(|state| (wire::bucket_id(state.bucket), state.try_into())).collect();
        respond(proto::NotifyLeaderAndIsrResponse { results: results(self.0.notify(tables, orders).await) })
    }

    async fn stop_replica(&self, request: Request<proto::StopReplicaRequest>) -> Answer<proto::StopReplicaResponse> {
        let request = request.into_inner();
        self.0.admit_order(request.coordinator_epoch, request.addressee).await?;
        let stop = |replica: Replica| {
            let removal = match Reason::try_from(replica.reason) {
                Ok(Reason::Offline) => Ok(Removal::Nothing),
                Ok(Reason::Moved) => Ok(Removal::Local),
                Ok(Reason::Dropped) => Ok(Removal::LocalAndRemote),
                Err(_) => Err(error!(InvalidRequest, "the reason {} is unknown", replica.reason)),
            };
            (
                wire::bucket_id(replica.bucket),
                removal.map(|removal| (replica.leader_epoch, replica.bucket_epoch, removal)),
            )
        };
        respond(proto::StopReplicaResponse {
            results: results(self.0.stop(request.replicas.into_iter().map(stop).collect()).await),
        })
    }

    async fn update_metadata(
        &self,
        request: Request<proto::UpdateMetadataRequest>,
    ) -> Answer<proto::UpdateMetadataResponse> {
        let request = request.into_inner();
        self.0.admit_order(request.coordinator_epoch, request.addressee.clone()).await?;
        self.0.update_routes(request)?;
        respond(proto::UpdateMetadataResponse {})
    }

    async fn freeze_bucket(&self, request: Request<proto::FreezeBucketRequest>) -> Answer<proto::FreezeBucketResponse> {
        let request = request.into_inner();
        self.0.admit_order(request.coordinator_epoch, request.addressee).await?;
        let frozen = self.0.freeze(wire::bucket_id(request.bucket)).await?;
        let writers = frozen.writers.into_iter().map(|batch| proto::WriterBatch {
            writer_id: batch.id,
            sequence: batch.sequence,
            digest: batch.digest,
        });
        respond(proto::FreezeBucketResponse {
            final_offset: frozen.final_offset,
            sealed: frozen.sealed,
            writers: writers.collect(),
        })
    }

    async fn adopt_writers(&self, request: Request<proto::AdoptWritersRequest>) -> Answer<proto::AdoptWritersResponse> {
        let request = request.into_inner();
        self.0.admit_order(request.coordinator_epoch, request.addressee).await?;
        let proto::Partition { id, name, .. } = request.original.unwrap_or_default();
        TablePath::check_name("partition", &name)?;
        if request.writers.iter().any(|batch| batch.writer_id < 0 || batch.sequence < 0) {
            return Err(error!(InvalidRequest, "neither a writer id nor a sequence may be negative").into());
        }
        let batches = request.writers.iter().map(|batch| WriterSequence {
            id: batch.writer_id,
            sequence: batch.sequence,
            digest: batch.digest,
        });
        self.0.adopt_writers(wire::bucket_id(request.bucket), Original { id, name }, batches.collect()).await?;
        respond(proto::AdoptWritersResponse {})
    }

    async fn assign_tiering(
        &self,
        request: Request<proto::AssignTieringRequest>,
    ) -> Answer<proto::AssignTieringResponse> {
        let request = request.into_inner();
        self.0.admit_order(request.coordinator_epoch, request.addressee).await?;
        self.0.assign_tiering(&self.1, request.assignments);
        respond(proto::AssignTieringResponse {})
    }

    async fn describe_replicas(
        &self,
        request: Request<proto::DescribeReplicasRequest>,
    ) -> Answer<proto::DescribeReplicasResponse> {
        let request = request.into_inner();
        self.0.admit_order(request.coordinator_epoch, request.addressee).await?;
        let damage = if request.survey_damage { Damage::Survey } else { Damage::Mention };
        respond(proto::DescribeReplicasResponse { replicas: self.0.describe(request.coordinator_epoch, damage).await? })
    }
}

#[tonic::async_trait]
impl Replication for ControlDoor {
    type FollowStream = Stream<proto::FollowResponse>;

    async fn follow(&self, request: Request<Streaming<proto::FollowRequest>>) -> Answer<Self::FollowStream> {
        let requests = request.into_inner().scan((), |(), request| future::ready(request.ok()));
        respond(self.0.feed(requests).await?.map(Ok).boxed())
    }

    async fn confirm_epoch(&self, request: Request<proto::ConfirmEpochRequest>) -> Answer<proto::ConfirmEpochResponse> {
        let request = request.into_inner();
        self.0
            .confirm_epoch(
                &request.cluster_id,
                request.follower_id,
                wire::bucket_id(request.bucket),
                request.leader_epoch,
            )
            .await?;
        respond(proto::ConfirmEpochResponse {})
    }
}
