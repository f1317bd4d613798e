//! Calls to one server in one session.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::join_all;
use tabletd_core::control::{Damage, Description, Frozen, Stop};

use crate::client::transport::{self, Channel, REPLY_BYTES_MAX, within};
use crate::cluster::ClusterState;
use crate::cluster::logs::Survey;
use crate::cluster::retirement::Adoption;
use crate::model::{BucketEpoch, BucketId, CoordinatorEpoch, Result};
use crate::proto::assign_tiering_request::Assignment;
use crate::proto::{self, Addressee, BucketResult, control_client::ControlClient};
use crate::wire;

pub(super) const PATIENCE: Duration = Duration::from_secs(30);
const RETIRING_PATIENCE: Duration = Duration::from_secs(5);
/// A reply to an order waits for recovery, which can be long. Keep-alives notice a dead server.
const ORDER_PATIENCE: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct Control {
    client: ControlClient<Channel>,
    coordinator_epoch: u64,
    addressee: Option<Addressee>,
}

fn succeeded(results: Result<Vec<BucketResult>>) -> BTreeSet<BucketId> {
    let results = results.into_iter().flatten();
    results.filter(|result| result.error.is_none()).map(|result| wire::bucket_id(result.bucket)).collect()
}

impl Control {
    pub fn address_of(server: &proto::Server) -> &str {
        if server.peer_address.is_empty() { &server.address } else { &server.peer_address }
    }

    pub fn new(cluster: &ClusterState, server: &proto::Server, epoch: CoordinatorEpoch) -> Result<Self> {
        let address = Self::address_of(server);
        let client = ControlClient::new(transport::channel(address)?).max_decoding_message_size(REPLY_BYTES_MAX);
        let addressee =
            Addressee { cluster_id: cluster.cluster_id.clone(), server_id: server.id, session_id: server.session_id };
        Ok(Self { client, coordinator_epoch: epoch.0, addressee: Some(addressee) })
    }

    /// Gives the buckets that have taken their orders.
    pub(super) fn order(
        self,
        cluster: &ClusterState,
        orders: &[(BucketId, BucketEpoch)],
    ) -> impl Future<Output = BTreeSet<BucketId>> + use<> {
        let Self { mut client, coordinator_epoch, addressee } = self;
        let owners = BTreeSet::from_iter(orders.iter().map(|(id, _)| (id.table, id.partition)));
        let entries = BTreeMap::from_iter(owners.iter().map(|(table, _)| (*table, cluster.entry(*table))));
        let tables = entries.values().map(|entry| (&*entry.table).into()).collect();
        let partitions = entries.iter().flat_map(|(table, entry)| wire::partitions(*table, &entry.partitions));
        let partitions = partitions.filter(|named| owners.contains(&(named.table_id, named.id))).collect();
        let buckets = orders.iter().map(|(id, _)| wire::bucket_state(*id, &cluster.buckets[id].state)).collect();
        let request = proto::NotifyLeaderAndIsrRequest { coordinator_epoch, addressee, tables, buckets, partitions };
        async move {
            succeeded(within(ORDER_PATIENCE, client.notify_leader_and_isr(request)).await.map(|reply| reply.results))
        }
    }

    /// Gives the buckets that have stopped.
    pub(super) async fn stop(self, stops: &[(BucketId, Stop)]) -> BTreeSet<BucketId> {
        let Self { mut client, coordinator_epoch, addressee } = self;
        let replicas = stops.iter().map(|(id, stop)| wire::stopped_replica(*id, *stop)).collect();
        let request = proto::StopReplicaRequest { coordinator_epoch, addressee, replicas };
        succeeded(within(ORDER_PATIENCE, client.stop_replica(request)).await.map(|reply| reply.results))
    }

    pub(super) async fn update_routes(self, update: proto::UpdateMetadataRequest) -> Result<()> {
        let Self { mut client, coordinator_epoch, addressee } = self;
        let request = proto::UpdateMetadataRequest { coordinator_epoch, addressee, ..update };
        within(PATIENCE, client.update_metadata(request)).await.map(drop)
    }

    pub(super) async fn assign_tiering(self, assignments: Vec<Assignment>) -> Result<()> {
        let Self { mut client, coordinator_epoch, addressee } = self;
        let request = proto::AssignTieringRequest { coordinator_epoch, addressee, assignments };
        within(PATIENCE, client.assign_tiering(request)).await.map(drop)
    }

    pub(super) async fn freeze(self, id: BucketId) -> Result<Frozen> {
        let Self { mut client, coordinator_epoch, addressee } = self;
        let request = proto::FreezeBucketRequest { coordinator_epoch, addressee, bucket: Some(id.into()) };
        within(RETIRING_PATIENCE, client.freeze_bucket(request)).await.map(wire::frozen)
    }

    pub(super) async fn adopt(self, Adoption { heir, original, writers }: Adoption) -> Result<()> {
        let Self { mut client, coordinator_epoch, addressee } = self;
        let request = proto::AdoptWritersRequest {
            coordinator_epoch,
            addressee,
            bucket: Some(heir.into()),
            original: Some(proto::Partition { table_id: heir.table, id: original.id, name: original.name }),
            writers: wire::writer_batches(writers),
        };
        within(RETIRING_PATIENCE, client.adopt_writers(request)).await.map(drop)
    }

    pub(super) async fn definitions(self) -> Result<proto::DescribeReplicasResponse> {
        let Self { mut client, coordinator_epoch, addressee } = self;
        let request = proto::DescribeReplicasRequest {
            coordinator_epoch,
            addressee,
            survey_damage: false,
            with_definitions: true,
        };
        within(PATIENCE, client.describe_replicas(request)).await
    }

    pub async fn describe(self, patience: Duration, damage: Damage) -> Result<Vec<(BucketId, Description)>> {
        let Self { mut client, coordinator_epoch, addressee } = self;
        let request = proto::DescribeReplicasRequest {
            coordinator_epoch,
            addressee,
            survey_damage: damage == Damage::Survey,
            with_definitions: false,
        };
        within(patience, client.describe_replicas(request)).await?.replicas.into_iter().map(wire::description).collect()
    }
}

/// What the live servers have on disk, and why any of them is left out.
pub async fn survey(cluster: &ClusterState, epoch: CoordinatorEpoch, damage: Damage) -> (Survey, Result<()>) {
    let servers = wire::live_servers(cluster);
    let describe = |server| async move { Control::new(cluster, server, epoch)?.describe(PATIENCE, damage).await };
    let (mut survey, mut completeness) = (Survey::new(), Ok(()));
    for (server, reply) in servers.iter().zip(join_all(servers.iter().map(describe)).await) {
        match reply {
            Ok(replicas) => {
                for (id, description) in replicas {
                    survey.entry(id).or_default().insert(server.id, description.into());
                }
            }
            Err(error) => {
                completeness = Err(error.context(format_args!("server {} has not shown its logs", server.id)))
            }
        }
    }
    (survey, completeness)
}
