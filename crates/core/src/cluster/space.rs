//! Which servers' disks have room. A server that does not say is taken to have it.

use std::collections::HashMap;

use super::{Bucket, ClusterState, Command, Reports, Usage, Vitals};
use crate::model::{BucketId, NodeId};
use crate::replica::SpaceFor;

/// What each server can take besides the replicas that are on their way to it, and the rows that its followers would
/// need in order to lead.
#[derive(Clone)]
pub(super) struct Space<'a> {
    cluster: &'a ClusterState,
    reports: &'a Reports,
    spare_bytes: HashMap<NodeId, i128>,
}

fn spare_bytes(vitals: &Vitals) -> i128 {
    i128::from(vitals.disk_free_bytes) - i128::from(SpaceFor::Standby.needed_bytes(vitals.disk_min_free_bytes))
}

impl<'a> Space<'a> {
    pub fn new(cluster: &'a ClusterState, reports: &'a Reports) -> Self {
        let spare = |id: &NodeId| Some((*id, spare_bytes(reports.vitals(cluster, *id)?)));
        let mut space = Self { cluster, reports, spare_bytes: cluster.servers.keys().filter_map(spare).collect() };
        for (id, bucket) in &cluster.buckets {
            let size_bytes = space.size_bytes(*id, bucket);
            for server in &bucket.state.replicas {
                let stored_bytes = reports.usage(cluster, *server, *id).map_or(0, Usage::size_bytes);
                space.take(*server, size_bytes.saturating_sub(stored_bytes));
            }
        }
        space
    }

    /// With its rows, since any replica may have to lead.
    pub fn size_bytes(&self, id: BucketId, bucket: &Bucket) -> u64 {
        let usages = bucket.state.replicas.iter().filter_map(|server| self.reports.usage(self.cluster, *server, id));
        usages.map(Usage::size_bytes).max().unwrap_or(0)
    }

    pub fn fits(&self, server: NodeId, size_bytes: u64) -> bool {
        self.spare_bytes.get(&server).is_none_or(|spare| *spare >= size_bytes.into())
    }

    pub fn take(&mut self, server: NodeId, size_bytes: u64) {
        self.spare_bytes.entry(server).and_modify(|spare| *spare -= i128::from(size_bytes));
    }
}

/// Whether the rows that the leader has would fit beside this replica's log.
pub(super) fn has_room_for_rows(cluster: &ClusterState, reports: &Reports, id: BucketId, server: NodeId) -> bool {
    let rows_bytes = |server| reports.usage(cluster, server, id).map_or(0, |usage| usage.rows_bytes);
    let missing_bytes = cluster.buckets[&id].state.leader.map_or(0, rows_bytes).saturating_sub(rows_bytes(server));
    reports.vitals(cluster, server).is_none_or(|vitals| spare_bytes(vitals) >= missing_bytes.into())
}

/// Placement is replayed from the log, so it can go only by what has been written there.
pub(super) fn due_note(cluster: &ClusterState, reports: &Reports) -> Option<Command> {
    let known = || cluster.servers.iter().filter_map(|(id, entry)| Some((*id, entry, reports.vitals(cluster, *id)?)));
    let roomiest_bytes = known().map(|(.., vitals)| vitals.disk_free_bytes).max()?;
    known().find_map(|(server, entry, vitals)| {
        let near_limit = vitals.disk_min_free_bytes.saturating_mul(4);
        let fuller_than_others = (vitals.disk_total_bytes / 10).min(roomiest_bytes / 2);
        let threshold = near_limit.max(fuller_than_others);
        // It takes more to end a shortage, so that a disk at the threshold does not fill the log.
        let margin = if entry.is_short_of_disk { threshold / 4 } else { 0 };
        let is_short = vitals.disk_free_bytes < threshold.saturating_add(margin);
        (is_short != entry.is_short_of_disk).then_some(Command::NoteDisk { server, is_short })
    })
}
