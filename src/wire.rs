//! The core's types to and from their proto forms. The client's module has those of the model.

use crate::cluster::ClusterState;
use crate::cluster::health::{HealthStatus, ServerHealth};
use crate::cluster::logs::{LogReport, LogState};
use crate::model::{BucketId, ErrorCode, Remains, Result};
use crate::proto::{self, describe_replicas_response as described};

pub use crate::client::wire::*;

pub fn log_report(replica: described::Replica) -> Result<(BucketId, LogReport)> {
    let described::Replica { state, last_batch_epoch, log_end, high_watermark, error, remains, .. } = replica;
    let log = match (outcome(error), remains) {
        (Ok(()), _) => LogState::Intact { last_epoch: last_batch_epoch, end: log_end, high_watermark },
        (Err(error), _) if error.code == ErrorCode::UnknownTableOrBucket => LogState::Deleted,
        (Err(_), Some(described::Remains { last_batch_epoch, log_end, lost })) => {
            LogState::Damaged(Remains { last_epoch: last_batch_epoch, end: log_end, lost: lost_offsets(&lost) })
        }
        (Err(_), None) => LogState::Unusable,
    };
    let state = state.unwrap_or_default();
    Ok((bucket_id(state.bucket), LogReport { state: state.try_into()?, log }))
}

pub fn live_servers(cluster: &ClusterState) -> Vec<proto::Server> {
    let live = cluster.servers.iter().filter_map(|(id, server)| {
        Some(proto::Server {
            id: *id,
            session_id: server.session?,
            address: server.registration.address.clone(),
            peer_address: server.registration.peer_address.clone(),
            fluss_address: server.registration.fluss_address.clone(),
            shutting_down: server.shutting_down,
        })
    });
    live.collect()
}

pub fn metadata_of_no_table(cluster: &ClusterState) -> proto::ClusterMetadata {
    proto::ClusterMetadata {
        servers: live_servers(cluster),
        format_level: cluster.format_level.0,
        ..Default::default()
    }
}

/// The update that takes a server's routes from `sent` to `cluster`; `None` if none is needed.
pub fn routes_since(cluster: &ClusterState, sent: Option<&ClusterState>) -> Option<proto::UpdateMetadataRequest> {
    let nothing = ClusterState::default();
    let before = sent.unwrap_or(&nothing);
    let mut update = proto::UpdateMetadataRequest { replace: sent.is_none(), ..Default::default() };
    let mut metadata = metadata_of_no_table(cluster);
    update.dropped_tables = before.tables.keys().copied().filter(|id| !cluster.tables.contains_key(id)).collect();
    for (id, entry) in &cluster.tables {
        let old = before.tables.get(id);
        if old.is_some_and(|old| std::sync::Arc::ptr_eq(old, entry)) {
            continue;
        }
        let had = |partition: &proto::Partition| {
            old.is_some_and(|old| old.partitions.get(&partition.name) == Some(&partition.id))
        };
        metadata.tables.push((&*entry.table).into());
        metadata.expiries.push(expiry(*id, &entry.expiry));
        metadata.partitions.extend(partitions(*id, &entry.partitions).filter(|partition| !had(partition)));
        let gone = old.into_iter().flat_map(|old| partitions(*id, &old.partitions));
        update
            .dropped_partitions
            .extend(gone.filter(|partition| entry.partitions.get(&partition.name) != Some(&partition.id)));
    }
    let changed = cluster
        .buckets
        .iter()
        .filter(|(id, new)| before.buckets.get(id).and_then(|old| old.state.leader) != new.state.leader);
    metadata.leaders = changed.map(|(id, bucket)| leader(*id, bucket.state.leader)).collect();
    let unchanged = update == Default::default() && metadata == metadata_of_no_table(before);
    (!unchanged).then_some(proto::UpdateMetadataRequest { metadata: Some(metadata), ..update })
}

pub fn health_status(status: HealthStatus) -> proto::HealthStatus {
    match status {
        HealthStatus::Green => proto::HealthStatus::Green,
        HealthStatus::Yellow => proto::HealthStatus::Yellow,
        HealthStatus::Red => proto::HealthStatus::Red,
    }
}

pub fn server_health(health: ServerHealth) -> proto::TabletServerHealth {
    proto::TabletServerHealth {
        server_id: health.server_id,
        address: health.address,
        rack: health.rack,
        version: health.version,
        live: health.live,
        shutting_down: health.shutting_down,
        draining: health.draining,
        green: health.green,
        num_replicas: health.num_replicas,
        in_sync_replicas: health.in_sync_replicas,
        num_leader_replicas: health.num_leader_replicas,
        active_leader_replicas: health.active_leader_replicas,
        leaderless_replicas: health.leaderless_replicas,
        standby_replicas: health.standby_replicas,
        ready_standby_replicas: health.ready_standby_replicas,
    }
}
