//! `Control` and `Replication`: what other nodes ask of a tablet server.

use std::sync::Arc;

use futures::{StreamExt, future};
use tabletd_core::control::Damage;
use tonic::{Request, Streaming};

use super::{Answer, Stream, respond};
use crate::client::Router;
use crate::model::{BucketId, CoordinatorEpoch, LeaderEpoch, Original, Result, Table, TablePath, error};
use crate::proto::{self, control_server::Control, replication_server::Replication};
use crate::service;
use crate::wire;

pub struct ControlDoor(pub Arc<service::Control>, pub Arc<Router>);

pub struct ReplicationDoor(pub Arc<service::Replication>);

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
        self.0.admit(CoordinatorEpoch(request.coordinator_epoch), request.addressee).await?;
        let orders =
            request.buckets.into_iter().map(|state| (wire::bucket_id(state.bucket), state.try_into())).collect();
        respond(proto::NotifyLeaderAndIsrResponse {
            results: results(self.0.notify(tables, request.partitions, orders).await),
        })
    }

    async fn stop_replica(&self, request: Request<proto::StopReplicaRequest>) -> Answer<proto::StopReplicaResponse> {
        let request = request.into_inner();
        self.0.admit(CoordinatorEpoch(request.coordinator_epoch), request.addressee).await?;
        let stops =
            request.replicas.iter().map(|replica| (wire::bucket_id(replica.bucket), wire::stop(replica))).collect();
        respond(proto::StopReplicaResponse { results: results(self.0.stop(stops).await) })
    }

    async fn update_metadata(
        &self,
        request: Request<proto::UpdateMetadataRequest>,
    ) -> Answer<proto::UpdateMetadataResponse> {
        let request = request.into_inner();
        self.0.admit(CoordinatorEpoch(request.coordinator_epoch), request.addressee.clone()).await?;
        self.0.update_routes(request)?;
        respond(proto::UpdateMetadataResponse {})
    }

    async fn freeze_bucket(&self, request: Request<proto::FreezeBucketRequest>) -> Answer<proto::FreezeBucketResponse> {
        let request = request.into_inner();
        self.0.admit(CoordinatorEpoch(request.coordinator_epoch), request.addressee).await?;
        let frozen = self.0.freeze(wire::bucket_id(request.bucket)).await?;
        respond(proto::FreezeBucketResponse {
            final_offset: frozen.final_offset,
            sealed: frozen.sealed,
            writers: wire::writer_batches(frozen.writers),
        })
    }

    async fn adopt_writers(&self, request: Request<proto::AdoptWritersRequest>) -> Answer<proto::AdoptWritersResponse> {
        let request = request.into_inner();
        self.0.admit(CoordinatorEpoch(request.coordinator_epoch), request.addressee).await?;
        let proto::Partition { id, name, .. } = request.original.unwrap_or_default();
        TablePath::check_name("partition", &name)?;
        if request.writers.iter().any(|batch| batch.writer_id < 0 || batch.sequence < 0) {
            return Err(error!(InvalidRequest, "neither a writer id nor a sequence may be negative").into());
        }
        self.0
            .adopt_writers(wire::bucket_id(request.bucket), Original { id, name }, wire::writers(request.writers))
            .await?;
        respond(proto::AdoptWritersResponse {})
    }

    async fn assign_tiering(
        &self,
        request: Request<proto::AssignTieringRequest>,
    ) -> Answer<proto::AssignTieringResponse> {
        let request = request.into_inner();
        self.0.admit(CoordinatorEpoch(request.coordinator_epoch), request.addressee).await?;
        self.0.assign_tiering(&self.1, request.assignments);
        respond(proto::AssignTieringResponse {})
    }

    async fn describe_replicas(
        &self,
        request: Request<proto::DescribeReplicasRequest>,
    ) -> Answer<proto::DescribeReplicasResponse> {
        let request = request.into_inner();
        self.0.admit(CoordinatorEpoch(request.coordinator_epoch), request.addressee).await?;
        let damage = if request.survey_damage { Damage::Survey } else { Damage::Mention };
        let described = self.0.describe(CoordinatorEpoch(request.coordinator_epoch), damage).await?;
        let replicas =
            described.into_iter().map(|(id, description)| wire::described_replica(id, description)).collect();
        let remembered = if request.with_definitions { self.0.remembered() } else { Default::default() };
        let partition = |((table_id, id), name)| proto::Partition { table_id, id, name };
        let tables = remembered.tables.values().map(|table| (&**table).into()).collect();
        let partitions = remembered.partitions.into_iter().map(partition).collect();
        respond(proto::DescribeReplicasResponse { replicas, tables, partitions })
    }
}

#[tonic::async_trait]
impl Replication for ReplicationDoor {
    type FollowStream = Stream<proto::FollowResponse>;

    async fn follow(&self, request: Request<Streaming<proto::FollowRequest>>) -> Answer<Self::FollowStream> {
        let requests = request.into_inner().scan((), |(), request| future::ready(request.ok()));
        respond(self.0.clone().feed(requests).await?.map(Ok).boxed())
    }

    async fn confirm_epoch(&self, request: Request<proto::ConfirmEpochRequest>) -> Answer<proto::ConfirmEpochResponse> {
        let request = request.into_inner();
        self.0
            .confirm_epoch(
                &request.cluster_id,
                request.follower_id,
                wire::bucket_id(request.bucket),
                LeaderEpoch(request.leader_epoch),
            )
            .await?;
        respond(proto::ConfirmEpochResponse {})
    }
}
