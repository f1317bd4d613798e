//! Takes frozen partitions to their end: learn where their logs end, wait for the lake to reach that,
//! pass their writers on to the historical partition, seal them, and retire them once their leaders
//! have confirmed that. Each step is worked out from the state, so a new coordinator carries on.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use futures::{StreamExt, stream};

use super::link::Control;
use crate::cluster::{ClusterState, Command};
use crate::model::{BucketId, HISTORICAL, PartitionId, Result, SessionId, Stage, TableId, error};
use crate::proto;
use crate::quorum::Quorum;
use crate::wire;

const PAUSE: Duration = Duration::from_millis(100);
/// A sealed partition can be neither read nor written, so its last step is tried more often.
const PAUSE_WHILE_SEALED: Duration = Duration::from_millis(5);

/// One connection for each session, however long the lake keeps a partition waiting.
#[derive(Default)]
struct Links(HashMap<SessionId, Control>);

impl Links {
    fn follow(&mut self, cluster: &ClusterState) {
        let mut link = |server: &proto::Server| {
            let control = self
                .0
                .remove(&server.session_id)
                .or_else(|| Control::new(cluster, server, cluster.coordinator_epoch).ok());
            Some((server.session_id, control?))
        };
        self.0 = wire::live_servers(&cluster).iter().filter_map(&mut link).collect();
    }

    fn leader(&self, cluster: &ClusterState, id: BucketId) -> Result<Control> {
        let link = cluster.buckets.get(&id).and_then(|bucket| self.0.get(&bucket.state.leader_session));
        link.cloned().ok_or_else(|| error!(NotLeaderOrFollower, "{} has no leader", cluster.bucket_name(id)))
    }
}

pub(super) async fn run(quorum: &Arc<Quorum>) {
    let (mut state, mut links) = (quorum.subscribe(), Links::default());
    while let Ok(cluster) =
        state.wait_for(|cluster| frozen(cluster).next().is_some()).await.map(|cluster| cluster.clone())
    {
        links.follow(&cluster);
        let steps = Vec::from_iter(frozen(&cluster).map(|(table, partition)| retire(quorum, &links, table, partition)));
        stream::iter(steps).buffer_unordered(16).collect::<()>().await;
        let is_stuck = |(table, _)| cluster.lakes.get(&table).is_some_and(|lake| !lake.trouble.is_empty());
        tokio::time::sleep(if frozen(&cluster).all(is_stuck) { PAUSE * 10 } else { PAUSE }).await;
    }
}

fn frozen(cluster: &ClusterState) -> impl Iterator<Item = (TableId, PartitionId)> {
    cluster.tables.iter().flat_map(|(table, entry)| entry.expiry.frozen.iter().map(|partition| (*table, *partition)))
}

async fn retire(quorum: &Quorum, links: &Links, table: TableId, partition: PartitionId) {
    for _ in 0..20 {
        if let Err(error) = step(quorum, links, table, partition).await {
            tracing::debug!(table, partition, "the retirement waits: {error}");
        }
        if !quorum.state().buckets_of_partition(table, partition).any(|(_, b)| b.state.lifecycle.stage == Stage::Sealed)
        {
            return;
        }
        tokio::time::sleep(PAUSE_WHILE_SEALED).await;
    }
}

async fn step(quorum: &Quorum, links: &Links, table: TableId, partition: PartitionId) -> Result<()> {
    let cluster = &*quorum.state();
    let entry = cluster.table_by_id(table)?;
    let Some(name) = entry.partition_name(partition) else { return Ok(()) };
    let buckets = (0..entry.table.descriptor.bucket_count).map(|bucket| BucketId { table, partition, bucket });
    let finals =
        try_join_all(buckets.clone().map(|id| async move { links.leader(cluster, id)?.freeze(id).await })).await?;
    let final_offsets: Vec<_> = finals.iter().map(|frozen| frozen.final_offset).collect();
    if !cluster.is_tiered(table, partition, &final_offsets) {
        return Ok(());
    }
    let is_sealed = finals.iter().all(|frozen| frozen.sealed);
    // Again once it is sealed: a forced election may have brought another log since.
    if let Some(&historical) = entry.partitions.get(HISTORICAL).filter(|id| !entry.expiry.frozen.contains(id)) {
        let adopt = |(id, frozen): (BucketId, proto::FreezeBucketResponse)| async move {
            let (heir, original) = (
                BucketId { partition: historical, ..id },
                proto::Partition { table_id: table, id: partition, name: name.clone() },
            );
            links.leader(cluster, heir)?.adopt(heir, original, frozen.writers).await
        };
        try_join_all(buckets.zip(finals).filter(|(_, frozen)| !frozen.writers.is_empty()).map(adopt)).await?;
    }
    if !is_sealed {
        return quorum.propose(Command::SealPartition { table, partition }).await.map(drop);
    }
    quorum.propose(Command::FinishRetirement { table, partition, final_offsets }).await?;
    tracing::info!("partition {name} of {} is retired", entry.table.path);
    Ok(())
}
