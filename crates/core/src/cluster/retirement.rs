//! Takes a frozen partition to its end: learn where its logs end, wait for the lake to reach that, pass its writers
//! on to the historical partition, seal it, and retire it once its leaders have confirmed that. Each step is worked
//! out from the state, so a new coordinator carries on.

use super::{ClusterState, Command};
use crate::control::Frozen;
use crate::model::{BucketId, HISTORICAL, Original, PartitionId, TableId};
use crate::record::WriterSequence;

/// Batches that a bucket of the historical partition must count as its own.
#[derive(Clone, Debug)]
pub struct Adoption {
    pub heir: BucketId,
    pub original: Original,
    pub writers: Vec<WriterSequence>,
}

/// The command may be proposed once every adoption has succeeded.
pub struct Step {
    pub adoptions: Vec<Adoption>,
    pub command: Command,
}

pub fn frozen_partitions(cluster: &ClusterState) -> impl Iterator<Item = (TableId, PartitionId)> {
    cluster.tables.iter().flat_map(|(table, entry)| entry.expiry.frozen.iter().map(|partition| (*table, *partition)))
}

/// `finals` holds the last word of each of the partition's buckets, in order. `None` until the lake has caught up.
pub fn next_step(
    cluster: &ClusterState,
    table: TableId,
    partition: PartitionId,
    finals: Vec<Frozen>,
    now_ms: i64,
) -> Option<Step> {
    let entry = cluster.tables.get(&table)?;
    let original = Original { id: partition, name: entry.partition_name(partition)?.clone() };
    let final_offsets = Vec::from_iter(finals.iter().map(|frozen| frozen.final_offset));
    if !cluster.is_tiered(table, partition, &final_offsets) {
        return None;
    }
    let command = match finals.iter().all(|frozen| frozen.sealed) {
        true => Command::FinishRetirement { table, partition, final_offsets, now_ms },
        false => Command::SealPartition { table, partition },
    };
    // Again once it is sealed: a forced election may have brought another log since.
    let historical = entry.partitions.get(HISTORICAL).filter(|id| !entry.expiry.frozen.contains(id));
    let adopt = |(bucket, Frozen { writers, .. })| {
        let heir = BucketId { table, partition: *historical?, bucket };
        (!writers.is_empty()).then(|| Adoption { heir, original: original.clone(), writers })
    };
    Some(Step { adoptions: (0..).zip(finals).filter_map(adopt).collect(), command })
}
