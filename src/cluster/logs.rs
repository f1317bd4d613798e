//! Choosing a leader by comparing logs, when no replica is known to be complete: after a metadata
//! restore, after crashes that may have lost unsynced writes, or on an operator's word.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::election::Phase;
use super::placement::Loads;
use super::{Bucket, BucketCommand, ClusterState};
use crate::model::{BucketId, BucketState, Epoch, NodeId, Offset};

/// What one server has of one bucket.
#[derive(Clone, Debug)]
pub struct LogReport {
    /// The last order that it took.
    pub state: BucketState,
    /// The last batch's epoch and the log's end; `None` if the log is deleted or damaged.
    pub log: Option<(Option<Epoch>, Offset)>,
}

/// By bucket, then by server.
pub type Survey = BTreeMap<BucketId, BTreeMap<NodeId, LogReport>>;

/// After a restore, servers may know of a later assignment than the backup does.
fn assignment<'a>(bucket: &'a Bucket, reports: &'a BTreeMap<NodeId, LogReport>) -> &'a BucketState {
    let newest = reports.values().map(|report| &report.state).max_by_key(|state| state.bucket_epoch);
    newest.filter(|_| bucket.phase == Phase::Restored).unwrap_or(&bucket.state)
}

fn best(among: &[NodeId], reports: &BTreeMap<NodeId, LogReport>) -> Option<(NodeId, Offset)> {
    let logs = among.iter().enumerate().filter_map(|(rank, id)| Some((reports.get(id)?.log?, Reverse(rank), *id)));
    logs.max().map(|((_, end), _, id)| (id, end))
}

/// Elects once everyone who might hold the last acknowledged write has shown an intact log.
pub fn safe_choice(bucket: &Bucket, reports: &BTreeMap<NodeId, LogReport>) -> Option<BucketCommand> {
    let replicas = &assignment(bucket, reports).replicas;
    let needed = if bucket.phase == Phase::Restored { replicas } else { &bucket.last_known };
    if !needed.iter().all(|id| reports.get(id).is_some_and(|report| report.log.is_some())) {
        return None;
    }
    Some(BucketCommand::Appoint { leader: best(needed, reports)?.0, replicas: replicas.clone(), accept_loss: false })
}

/// Elects whoever is best among the live, and says what may be lost.
pub fn forced_choice(
    cluster: &ClusterState,
    id: BucketId,
    reports: &BTreeMap<NodeId, LogReport>,
) -> Option<(BucketCommand, String)> {
    let bucket = &cluster.buckets[&id];
    let mut replicas = assignment(bucket, reports).replicas.clone();
    if replicas.iter().all(|id| cluster.session(*id).is_none()) {
        replicas = Loads::new(cluster, cluster.placeable_servers().collect()).place(Vec::new(), replicas.len());
    }
    let empty = || Some((*replicas.iter().find(|id| cluster.session(**id).is_some())?, 0));
    let (leader, log_end) = best(&replicas, reports).or_else(empty)?;
    let snapshot_end = bucket.state.snapshots.last().map_or(0, |snapshot| snapshot.offset);
    let source = if snapshot_end > log_end { "the snapshot" } else { "its log" };
    let (name, end) = (cluster.bucket_name(id), log_end.max(snapshot_end));
    let outcome = format!("{name}: server {leader} leads from {source}; any change at offset {end} or later is lost");
    Some((BucketCommand::Appoint { leader, replicas, accept_loss: true }, outcome))
}
