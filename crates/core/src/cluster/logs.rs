//! Choosing a leader by comparing logs, when no replica is known to be complete: after a metadata
//! restore, after crashes that may have lost unsynced writes, or on an operator's word.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::election::Phase;
use super::placement::Loads;
use super::{Bucket, BucketCommand, ClusterState, Command};
use crate::control::{Description, LogDescription};
use crate::model::{Archive, BucketId, BucketState, LeaderEpoch, NodeId, Offset, Remains, Result, Safeguard, bail};

/// What one server has of one bucket.
#[derive(Clone, Debug)]
pub struct LogReport {
    /// The last order that it took. A removal leaves it with the removal's epochs.
    pub state: BucketState,
    pub log: LogState,
}

#[derive(Clone, Debug, PartialEq)]
pub enum LogState {
    Intact {
        last_epoch: Option<LeaderEpoch>,
        end: Offset,
        high_watermark: Offset,
    },
    Damaged(Remains),
    /// It cannot be opened, and has not been surveyed.
    Unusable,
    Deleted,
}

pub type Reports = BTreeMap<NodeId, LogReport>;
pub type Survey = BTreeMap<BucketId, Reports>;

impl From<Description> for LogReport {
    fn from(Description { order, log }: Description) -> Self {
        let log = match log {
            LogDescription::Open { last_epoch, end, high_watermark, .. } => {
                LogState::Intact { last_epoch, end, high_watermark }
            }
            LogDescription::Unusable { remains, .. } => remains.map_or(LogState::Unusable, LogState::Damaged),
            LogDescription::Deleted => LogState::Deleted,
        };
        Self { state: order, log }
    }
}

impl LogReport {
    fn is_removed(&self, server: NodeId) -> bool {
        self.log == LogState::Deleted || !self.state.replicas.contains(&server)
    }

    /// What its server would lead with, if told to accept any loss.
    fn remains(&self) -> Option<Remains> {
        match &self.log {
            LogState::Intact { last_epoch, end, .. } => {
                Some(Remains { last_epoch: *last_epoch, end: *end, ..Default::default() })
            }
            LogState::Damaged(remains) => Some(remains.clone()),
            LogState::Unusable | LogState::Deleted => None,
        }
    }
}

/// After a restore, servers know of later orders than the backup does.
fn newest_order(reports: &Reports) -> Option<&BucketState> {
    let orders = reports
        .iter()
        .filter(|(server, report)| !report.is_removed(**server) || Safeguard::RemovedReplicasIgnored.is_off());
    orders.map(|(_, report)| &report.state).max_by_key(|state| state.bucket_epoch)
}

/// The newest and longest of these logs, if every one of them is intact.
///
/// That order alone does not find the committed records: a deposed leader's last batch can be newer
/// than an older one that its successor committed. So each of these must be known to have held them all.
fn best_of_intact(servers: &[NodeId], reports: &Reports) -> Option<(NodeId, Offset)> {
    let mut logs = Vec::new();
    for (place, server) in servers.iter().enumerate() {
        let LogState::Intact { last_epoch, end, .. } = reports.get(server)?.log else { return None };
        logs.push((last_epoch, end, Reverse(place), *server));
    }
    logs.into_iter().max().map(|(_, end, _, server)| (server, end))
}

/// Elects for each bucket that awaits logs, and has been shown those that it needs.
pub fn safe_choices(cluster: &ClusterState, survey: &Survey) -> Option<Command> {
    let waiting = cluster.buckets.iter().filter(|(_, bucket)| bucket.awaits_logs());
    let choices = waiting
        .filter_map(|(id, bucket)| Some((*id, bucket.state.bucket_epoch, safe_choice(bucket, survey.get(id)?)?)));
    Some(Vec::from_iter(choices)).filter(|choices| !choices.is_empty()).map(Command::Buckets)
}

/// Elects once everyone who might hold the last acknowledged write has shown an intact log.
pub fn safe_choice(bucket: &Bucket, reports: &Reports) -> Option<BucketCommand> {
    if bucket.phase != Phase::Restored {
        let (leader, _) = best_of_intact(&bucket.last_known, reports)?;
        let replicas = bucket.state.replicas.clone();
        return Some(BucketCommand::Appoint {
            leader,
            replicas,
            accept_loss: false,
            forced_epoch: None,
            archive: None,
        });
    }
    let order = newest_order(reports)?;
    // A silent replica may have a later order, and a later removal proves that somebody has. So does a later
    // forced election, which may have placed the bucket on other servers.
    if !order.replicas.iter().all(|server| reports.contains_key(server))
        || reports.values().any(|report| report.state.bucket_epoch > order.bucket_epoch)
        || bucket.state.forced_epoch > Some(order.leader_epoch)
    {
        return None;
    }
    let trusts_all = Safeguard::CompleteLogsOnly.is_off();
    let complete =
        Vec::from_iter(order.replicas.iter().copied().filter(|server| order.counts_on(*server) || trusts_all));
    let (leader, end) = best_of_intact(&complete, reports)?;
    let (replicas, forced_epoch) = (order.replicas.clone(), order.forced_epoch);
    let appoint =
        BucketCommand::Appoint { leader, replicas, accept_loss: false, forced_epoch, archive: order.lifecycle.archive };
    // Under `log.sync=interval`, a power cut may have taken committed records from all of those.
    (end >= committed_end(order, reports) || trusts_all).then_some(appoint)
}

/// How far any replica knows the present history to be committed.
fn committed_end(order: &BucketState, reports: &Reports) -> Offset {
    let watermarks = reports.values().filter_map(|report| match report.log {
        LogState::Intact { last_epoch, high_watermark, .. } if last_epoch? >= order.forced_epoch? => {
            Some(high_watermark)
        }
        _ => None,
    });
    watermarks.max().unwrap_or(0)
}

/// The last that is known to have been given.
pub fn last_order<'a>(bucket: &'a Bucket, reports: &'a Reports) -> &'a BucketState {
    newest_order(reports).filter(|_| bucket.phase == Phase::Restored).unwrap_or(&bucket.state)
}

/// What remote storage has of a bucket.
#[derive(Clone, Copy, Default)]
pub struct Stored {
    /// How far the newest snapshot that can be found reaches.
    pub snapshot_end: Offset,
    /// `None` if it could not be looked at.
    pub archive: Option<Archive>,
}

/// Elects whoever is best among the live, and says what may be lost.
pub fn forced_choice(
    cluster: &ClusterState,
    id: BucketId,
    reports: &Reports,
    stored: Stored,
) -> Result<(BucketCommand, String)> {
    let order = last_order(&cluster.buckets[&id], reports);
    let archive = stored.archive.or(order.lifecycle.archive);
    let mut replicas = order.replicas.clone();
    if replicas.iter().all(|id| cluster.session(*id).is_none()) {
        replicas =
            Loads::new(cluster, cluster.placeable_servers().collect()).place(Vec::new(), replicas.len(), |_| true);
    }
    let live = replicas.iter().copied().enumerate().filter(|(_, server)| cluster.session(*server).is_some());
    let logs =
        Vec::from_iter(live.map(|(place, server)| (place, server, reports.get(&server).and_then(LogReport::remains))));
    let has_gaps = logs.iter().flat_map(|(.., remains)| remains).any(|remains| !remains.lost.is_empty());
    let committed_end = committed_end(order, reports).max(1);
    let best = logs.into_iter().max_by_key(|(place, server, remains)| {
        let worth = remains.as_ref().map(|Remains { last_epoch, end, lost }| {
            let is_complete = order.counts_on(*server) && lost.is_empty() && *end >= committed_end;
            // A later epoch can make up for a shorter tail, but not for a gap of any size.
            (is_complete, last_epoch.filter(|_| !has_gaps), end - lost.count(), *last_epoch)
        });
        (worth, Reverse(*place))
    });
    let name = cluster.bucket_name(id);
    let Some((_, leader, remains)) = best else { bail!(InvalidReplicationFactor, "no server is live to lead {name}") };
    let remains = remains.unwrap_or_default();
    remains.check_format(cluster.format_level).map_err(|error| error.context(&name))?;
    let command = BucketCommand::Appoint { leader, replicas, accept_loss: true, forced_epoch: None, archive };
    Ok((
        command,
        format!(
            "{name}: server {leader} leads from {}",
            describe_loss(&remains, stored.snapshot_end, archive.unwrap_or_default())
        ),
    ))
}

fn describe_loss(log: &Remains, snapshot_end: Offset, archive: Archive) -> String {
    if (log.last_epoch, log.end) < (Some(archive.last_epoch), archive.end) && archive.end >= snapshot_end.max(1) {
        return format!("remote storage; any change at offset {} or later is lost", archive.end);
    }
    if snapshot_end > log.end {
        return format!("the snapshot; any change at offset {snapshot_end} or later is lost");
    }
    let damaged = if log.lost.is_empty() { String::new() } else { format!("{} cannot be read, and ", log.lost) };
    format!("its log; {damaged}any change at offset {} or later is lost", log.end)
}
