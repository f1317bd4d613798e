//! What the active coordinator does next of its own accord: act on failures, move replicas, and
//! send leaders home. It is worked out afresh from the state each time, so a new coordinator
//! resumes whatever the last one had begun.

use super::placement::Loads;
use super::space::{Space, has_room_for_rows};
use super::{Bucket, BucketCommand, ClusterState, Policy, Reports, Vitals};
use crate::model::{BucketEpoch, BucketId, FormatLevel, NodeId, ReplicaStatus};

const HANDOVERS_AT_ONCE: usize = 64;

pub type Plan = Vec<(BucketId, BucketEpoch, BucketCommand)>;

pub struct Situation<'a> {
    pub cluster: &'a ClusterState,
    pub reports: &'a Reports,
    /// Whether the leader has confirmed the bucket's present order to step down.
    pub stepped_down: &'a dyn Fn(BucketId) -> bool,
    /// Whether a failed or cramped replica has waited long enough for another try.
    pub may_retry: &'a dyn Fn(BucketId, NodeId) -> bool,
    pub policy: Policy,
}

impl Situation<'_> {
    /// At most one command for each bucket.
    pub fn plan(&self) -> Plan {
        let buckets = &self.cluster.buckets;
        let mut handovers = buckets.values().filter(|bucket| bucket.successor.is_some()).count();
        let mut plan = Plan::new();
        for (id, bucket) in buckets.iter().filter(|(_, bucket)| bucket.has_orders()) {
            let command = self
                .on_reports(*id, bucket)
                .or_else(|| self.on_room(*id, bucket))
                .or_else(|| self.advance_handover(*id, bucket))
                .or_else(|| {
                    let successor = wanted_leader(self.cluster, bucket, self.policy.leaders_return);
                    let successor =
                        successor.filter(|_| bucket.successor.is_none() && handovers < HANDOVERS_AT_ONCE)?;
                    handovers += 1;
                    Some(BucketCommand::PrepareHandover { successor })
                });
            plan.extend(command.map(|command| (*id, bucket.state.bucket_epoch, command)));
        }
        // A new coordinator knows nothing of the disks until it has heard from their servers.
        if plan.is_empty() && self.cluster.placeable_servers().all(|id| self.reports.heard(self.cluster, id).is_some())
        {
            let moving = buckets.values().filter(|bucket| bucket.target.is_some()).count();
            let limit = self.policy.moves_at_once.saturating_sub(moving);
            for (id, target) in wanted_moves(self.cluster, self.reports, self.policy, limit) {
                plan.push((id, buckets[&id].state.bucket_epoch, BucketCommand::Move { target }));
            }
        }
        plan
    }

    fn on_reports(&self, id: BucketId, bucket: &Bucket) -> Option<BucketCommand> {
        let state = &bucket.state;
        state.replicas.iter().find_map(|&server| {
            let report = self.reports.of(self.cluster, server, id)?;
            let damaged = report.status == ReplicaStatus::Damaged;
            let failed = report.status == ReplicaStatus::Failed
                && (state.leader, state.leader_epoch) == (Some(server), report.leader_epoch);
            match bucket.failures.get(&server) {
                known if (damaged && !known.is_some_and(|known| known.damaged)) || failed => {
                    Some(BucketCommand::MarkOffline { server, damaged, reason: report.reason.clone() })
                }
                Some(known) if !damaged && (known.damaged || (self.may_retry)(id, server)) => {
                    Some(BucketCommand::MarkOnline { server })
                }
                _ => {
                    // Only a working leader can replace it; until then its other files may be of use.
                    let broken =
                        report.broken_snapshot.filter(|_| is_active(self.cluster, self.reports, id, bucket))?;
                    state
                        .snapshots
                        .iter()
                        .any(|s| s.id == broken)
                        .then_some(BucketCommand::DiscardSnapshot { id: broken })
                }
            }
        })
    }

    fn on_room(&self, id: BucketId, bucket: &Bucket) -> Option<BucketCommand> {
        let Self { cluster, reports, .. } = *self;
        let state = &bucket.state;
        if cluster.format_level < FormatLevel::SECOND {
            return None;
        }
        let is_full = |server: &NodeId| reports.vitals(cluster, *server).is_some_and(Vitals::is_disk_full);
        if state.joining.iter().any(|server| is_full(server) || bucket.cramped.contains(server)) {
            return Some(BucketCommand::CancelMove);
        }
        // A standby judges for itself, since its download is in no figure until it has ended.
        let lacks_room = |server: &&NodeId| match Some(**server) {
            own if own == state.standby => reports.of(cluster, **server, id).is_some_and(|report| report.lacks_room),
            own => own != state.leader && !has_room_for_rows(cluster, reports, id, **server),
        };
        if let Some(server) = state.isr.iter().filter(|server| !bucket.cramped.contains(server)).find(lacks_room) {
            return Some(BucketCommand::NoteRoom { server: *server, is_cramped: true });
        }
        let has_room =
            |server: &&NodeId| (self.may_retry)(id, **server) && has_room_for_rows(cluster, reports, id, **server);
        bucket
            .cramped
            .iter()
            .find(has_room)
            .map(|server| BucketCommand::NoteRoom { server: *server, is_cramped: false })
    }

    fn advance_handover(&self, id: BucketId, bucket: &Bucket) -> Option<BucketCommand> {
        if bucket.state.step_down {
            return (self.stepped_down)(id).then_some(BucketCommand::CompleteHandover);
        }
        let hot = bucket.state.standby.is_none() || is_standby_ready(self.cluster, self.reports, id, bucket);
        (bucket.successor.is_some() && hot).then_some(BucketCommand::StepDown)
    }
}

/// Whether the leader's server has confirmed the promotion, at this leader epoch.
pub fn is_active(cluster: &ClusterState, reports: &Reports, id: BucketId, bucket: &Bucket) -> bool {
    has_status(cluster, reports, id, bucket, bucket.state.leader, ReplicaStatus::Leading)
}

pub fn is_standby_ready(cluster: &ClusterState, reports: &Reports, id: BucketId, bucket: &Bucket) -> bool {
    has_status(cluster, reports, id, bucket, bucket.state.standby, ReplicaStatus::StandbyReady)
}

fn has_status(
    cluster: &ClusterState,
    reports: &Reports,
    id: BucketId,
    bucket: &Bucket,
    server: Option<NodeId>,
    status: ReplicaStatus,
) -> bool {
    let report = server.and_then(|server| reports.of(cluster, server, id));
    report.is_some_and(|report| (report.leader_epoch, report.status) == (bucket.state.leader_epoch, status))
}

/// The follower that should take over from the leader, if any.
pub fn wanted_leader(cluster: &ClusterState, bucket: &Bucket, leaders_return: bool) -> Option<NodeId> {
    let state = &bucket.state;
    let leader = state.leader.filter(|_| !state.step_down)?;
    let could_lead = |id: &&NodeId| state.isr.contains(id) && !bucket.cramped.contains(id);
    let is_willing =
        |id: &&NodeId| cluster.servers.get(id).is_some_and(|server| !server.sheds_leaders && !server.shutting_down);
    let is_fit = |id: &&NodeId| {
        let server = &cluster.servers[id];
        !server.draining && !server.is_short_of_disk && !server.sheds_leaders
    };
    let wanted = match &bucket.target {
        Some(_) => bucket.ready_target().filter(|target| !target.contains(&leader))?.iter().find(could_lead),
        // Below the minimum, a new leader could not be sure of its rows.
        None if state.below_min_in_sync() => None,
        None if cluster.servers.get(&leader).is_some_and(|server| server.sheds_leaders) => {
            state.standby.iter().chain(&state.replicas).filter(could_lead).find(is_willing)
        }
        None => state.replicas.first().filter(|_| leaders_return).filter(could_lead).filter(is_fit),
    };
    wanted.copied().filter(|wanted| *wanted != leader)
}

/// Up to `limit` new assignments that a drain, a lost server, a changed replica count or a rebalance calls for. A lost
/// server is replaced only in buckets that have an active leader.
pub fn wanted_moves(
    cluster: &ClusterState,
    reports: &Reports,
    policy: Policy,
    limit: usize,
) -> Vec<(BucketId, Vec<NodeId>)> {
    let (lost, drains) =
        (cluster.lost_servers(policy), |id: &NodeId| cluster.servers.get(id).is_some_and(|s| s.draining));
    let is_led = |bucket| is_active(cluster, reports, bucket, &cluster.buckets[&bucket]);
    let stays = |bucket, id: &NodeId| !(drains(id) || (lost.contains(id) && is_led(bucket)));
    let movable =
        || cluster.buckets.iter().filter(|(_, bucket)| bucket.target.is_none() && bucket.state.leader.is_some());
    let is_misplaced = |id: BucketId, replicas: &[NodeId]| {
        replicas.len() != cluster.replication_factor(id) || !replicas.iter().all(|server| stays(id, server))
    };
    let mut moves = Vec::new();
    if limit == 0 || !(cluster.rebalancing || movable().any(|(id, bucket)| is_misplaced(*id, &bucket.state.replicas))) {
        return moves;
    }
    let mut loads = Loads::new(cluster, cluster.placeable_servers().collect());
    let mut space = Space::new(cluster, reports);
    for (id, bucket) in movable() {
        let (replicas, size) = (&bucket.state.replicas, cluster.replication_factor(*id));
        let size_bytes = space.size_bytes(*id, bucket);
        let has_room = |server| space.fits(server, size_bytes);
        let target = if is_misplaced(*id, replicas) {
            let mut kept = replicas.iter().copied().filter(|server| stays(*id, server)).collect();
            loads.shed(&mut kept, size);
            let mut target = loads.place(kept, size, has_room);
            loads.count(&target, -1);
            // Those for which there is no spare keep their place.
            let unreplaced = replicas.iter().filter(|server| !stays(*id, server) && !drains(server));
            target.extend(unreplaced.take(size - target.len()));
            let differs = size != replicas.len() || target.iter().any(|server| !replicas.contains(server));
            // A move ends only once half of its target is in sync.
            let may_end = target.iter().filter(|server| stays(*id, server)).count() >= size.div_ceil(2);
            Some(target).filter(|target| target.len() == size && differs && may_end)
        } else if cluster.rebalancing {
            loads.even_out_replicas(replicas, has_room).or_else(|| loads.even_out_leaders(replicas))
        } else {
            None
        };
        if let Some(target) = target {
            loads.count(replicas, -1);
            loads.count(&target, 1);
            target.iter().filter(|server| !replicas.contains(server)).for_each(|new| space.take(*new, size_bytes));
            moves.push((*id, target));
            if moves.len() == limit {
                break;
            }
        }
    }
    moves
}
