//! Takes frozen partitions to their end: learn where their logs end, wait for the lake to reach that,
//! pass their writers on to the historical partition, seal them, and retire them once their leaders
//! have confirmed that. Each step is worked out from the state, so a new coordinator carries on.

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use futures::{StreamExt, stream};

use super::link::Control;
use crate::cluster::{ClusterState, Command};
use crate::model::{BucketId, HISTORICAL, PartitionId, Result, Stage, TableId};
use crate::proto;
use crate::quorum::Quorum;

const PAUSE: Duration = Duration::from_millis(100);
/// A sealed partition can be neither read nor written, so its last step is tried more often.
const PAUSE_WHILE_SEALED: Duration = Duration::from_millis(5);

pub(super) async fn run(quorum: &Arc<Quorum>) {
    let mut state = quorum.subscribe();
    while let Ok(cluster) =
        state.wait_for(|cluster| frozen(cluster).next().is_some()).await.map(|cluster| cluster.clone())
    {
        let steps = Vec::from_iter(frozen(&cluster).map(|(table, partition)| retire(quorum, table, partition)));
        stream::iter(steps).buffer_unordered(16).collect::<()>().await;
        tokio::time::sleep(PAUSE).await;
    }
}

fn frozen(cluster: &ClusterState) -> impl Iterator<Item = (TableId, PartitionId)> {
    cluster.tables.iter().flat_map(|(table, entry)| entry.expiry.frozen.iter().map(|partition| (*table, *partition)))
}

async fn retire(quorum: &Quorum, table: TableId, partition: PartitionId) {
    for _ in 0..20 {
        if let Err(error) = step(quorum, table, partition).await {
            tracing::debug!(table, partition, "the retirement waits: {error}");
        }
        if !quorum.state().buckets_of_partition(table, partition).any(|(_, b)| b.state.lifecycle.stage == Stage::Sealed)
        {
            return;
        }
        tokio::time::sleep(PAUSE_WHILE_SEALED).await;
    }
}

async fn step(quorum: &Quorum, table: TableId, partition: PartitionId) -> Result<()> {
    let cluster = &*quorum.state();
    let entry = cluster.table_by_id(table)?;
    let Some(name) = entry.partition_name(partition) else { return Ok(()) };
    let buckets = (0..entry.table.descriptor.bucket_count).map(|bucket| BucketId { table, partition, bucket });
    let finals =
        try_join_all(buckets.clone().map(|id| async move { Control::of_leader(cluster, id)?.freeze(id).await }))
            .await?;
    let final_offsets: Vec<_> = finals.iter().map(|frozen| frozen.final_offset).collect();
    if !cluster.is_tiered(table, partition, &final_offsets) {
        return Ok(());
    }
    if finals.iter().all(|frozen| frozen.sealed) {
        quorum.propose(Command::FinishRetirement { table, partition, final_offsets }).await?;
        tracing::info!("partition {name} of {} is retired", entry.table.path);
        return Ok(());
    }
    if let Some(&historical) = entry.partitions.get(HISTORICAL).filter(|id| !entry.expiry.frozen.contains(id)) {
        let adopt = |(id, frozen): (BucketId, proto::FreezeBucketResponse)| async move {
            let (heir, original) = (
                BucketId { partition: historical, ..id },
                proto::Partition { table_id: table, id: partition, name: name.clone() },
            );
            Control::of_leader(cluster, heir)?.adopt(heir, original, frozen.writers).await
        };
        try_join_all(buckets.zip(finals).filter(|(_, frozen)| !frozen.writers.is_empty()).map(adopt)).await?;
    }
    quorum.propose(Command::SealPartition { table, partition }).await.map(drop)
}
