//! `Control` and `Replication`: what other nodes ask of a tablet server.

use std::sync::Arc;

use futures::{StreamExt, future};
use tonic::{Request, Streaming};

use super::{Answer, Stream, respond};
use crate::actors::{Removal, Replicas};
use crate::cluster::wire;
use crate::model::{BucketId, Result, Table, error};
use crate::proto::stop_replica_request::{Reason, Replica};
use crate::proto::{self, control_server::Control, replication_server::Replication};

pub struct ControlDoor(pub Replicas);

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
        let orders = request.buckets.into_iter().map(|state| (state.bucket.into(), state.try_into())).collect();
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
            (replica.bucket.into(), removal.map(|removal| (replica.leader_epoch, replica.bucket_epoch, removal)))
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
        self.0.host.routes.update(request)?;
        respond(proto::UpdateMetadataResponse {})
    }

    async fn describe_replicas(
        &self,
        request: Request<proto::DescribeReplicasRequest>,
    ) -> Answer<proto::DescribeReplicasResponse> {
        let request = request.into_inner();
        self.0.admit_order(request.coordinator_epoch, request.addressee).await?;
        respond(proto::DescribeReplicasResponse { replicas: self.0.describe(request.coordinator_epoch).await? })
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
            .confirm_epoch(&request.cluster_id, request.follower_id, request.bucket.into(), request.leader_epoch)
            .await?;
        respond(proto::ConfirmEpochResponse {})
    }
}
