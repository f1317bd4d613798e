//! The health counters and what they add up to, for a whole cluster or for one server's replicas.

use std::collections::BTreeMap;

use super::election::Phase;
use super::planner::{is_active, is_standby_ready, wanted_leader};
use super::{Bucket, ClusterState, Reports};
use crate::model::{BucketId, BucketState, NodeId, ReplicaReport, ReplicaStatus};

const REASONS_SHOWN: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HealthStatus {
    Green,
    Yellow,
    Red,
}

/// `TabletServerHealth` in `admin.proto` explains the fields.
#[derive(Clone, Debug, Default)]
pub struct ServerHealth {
    pub server_id: NodeId,
    pub address: String,
    pub rack: String,
    pub version: String,
    pub live: bool,
    pub shutting_down: bool,
    pub draining: bool,
    pub green: bool,
    pub num_replicas: u32,
    pub in_sync_replicas: u32,
    pub num_leader_replicas: u32,
    pub active_leader_replicas: u32,
    pub leaderless_replicas: u32,
    pub standby_replicas: u32,
    pub ready_standby_replicas: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Health {
    pub servers: BTreeMap<NodeId, ServerHealth>,
    pub replicas: u32,
    pub in_sync_replicas: u32,
    /// All buckets, led or not.
    pub leaders: u32,
    pub active_leaders: u32,
    /// Empty exactly when it is green and settled.
    pub reasons: Vec<String>,
}

impl Health {
    pub fn status(&self) -> HealthStatus {
        if self.active_leaders < self.leaders {
            HealthStatus::Red
        } else if self.in_sync_replicas < self.replicas {
            HealthStatus::Yellow
        } else {
            HealthStatus::Green
        }
    }

    pub fn of_cluster(cluster: &ClusterState, reports: &Reports, leaders_return: bool) -> Self {
        let (mut health, mut troubles) = (Self::default(), Vec::new());
        for (id, bucket) in &cluster.buckets {
            let (state, active) = (&bucket.state, is_active(cluster, reports, *id, bucket));
            let standby_ready = is_standby_ready(cluster, reports, *id, bucket);
            health.leaders += 1;
            health.active_leaders += u32::from(active);
            state.replicas.iter().for_each(|server| health.count_replica(*server, state, active, standby_ready));
            let handing_over = bucket.successor.is_some()
                || state.step_down
                || wanted_leader(cluster, bucket, leaders_return).is_some();
            let conditions = [
                (!active, Trouble::NoActiveLeader),
                (state.isr.len() < state.replicas.len(), Trouble::OutOfSync),
                (state.standby.is_some() && !standby_ready, Trouble::ColdStandby),
                (handing_over, Trouble::Handover),
            ];
            troubles.extend(conditions.into_iter().find(|(holds, _)| *holds).map(|(_, trouble)| (trouble, *id)));
        }
        for (id, server) in &cluster.servers {
            if server.session.is_some() || health.servers.contains_key(id) {
                let (entry, registration) = (health.server(*id), server.registration.clone());
                (entry.address, entry.rack, entry.version) =
                    (registration.address, registration.rack, registration.version);
                (entry.live, entry.shutting_down, entry.draining) =
                    (server.session.is_some(), server.shutting_down, server.draining);
            }
        }
        troubles.sort();
        let explain = |(trouble, id): &(Trouble, BucketId)| {
            format!("{}: {}", cluster.bucket_name(*id), trouble.explain(cluster, reports, *id))
        };
        health.reasons = shortened(troubles.iter().map(explain), troubles.len());
        health
    }

    /// A server's own view: its replicas, under the last orders that it took.
    pub fn of_server<'a>(
        own: ServerHealth,
        replicas: impl Iterator<Item = (&'a BucketId, &'a BucketState, &'a ReplicaReport)>,
    ) -> Self {
        let (server, mut troubles) = (own.server_id, Vec::new());
        let mut health = Self { servers: [(server, ServerHealth { green: true, ..own })].into(), ..Self::default() };
        for (id, state, report) in replicas {
            let (leads, active) = (state.leader == Some(server), report.status == ReplicaStatus::Leading);
            health.count_replica(server, state, active, report.status == ReplicaStatus::StandbyReady);
            health.leaders += u32::from(leads || state.leader.is_none());
            health.active_leaders += u32::from(leads && active);
            let conditions = [
                (!report.reason.is_empty(), report.reason.as_str()),
                (state.leader.is_none(), "it has no leader"),
                (leads && !active, "its leader is recovering"),
                (!state.isr.contains(&server), "this replica is not in sync"),
                (report.status == ReplicaStatus::StandbyLoading, "this standby is catching up"),
            ];
            troubles.extend(conditions.into_iter().find(|(holds, _)| *holds).map(|(_, reason)| (id, reason)));
        }
        health.reasons =
            shortened(troubles.iter().map(|(id, reason)| format!("bucket {id}: {reason}")), troubles.len());
        health
    }

    fn server(&mut self, server_id: NodeId) -> &mut ServerHealth {
        self.servers.entry(server_id).or_insert_with(|| ServerHealth { server_id, green: true, ..Default::default() })
    }

    fn count_replica(&mut self, server: NodeId, state: &BucketState, active: bool, standby_ready: bool) {
        let (in_sync, leads, stands_by) =
            (state.isr.contains(&server), state.leader == Some(server), state.standby == Some(server));
        self.replicas += 1;
        self.in_sync_replicas += u32::from(in_sync);
        let entry = self.server(server);
        entry.num_replicas += 1;
        entry.in_sync_replicas += u32::from(in_sync);
        entry.num_leader_replicas += u32::from(leads);
        entry.active_leader_replicas += u32::from(leads && active);
        entry.leaderless_replicas += u32::from(state.leader.is_none());
        entry.standby_replicas += u32::from(stands_by);
        entry.ready_standby_replicas += u32::from(stands_by && standby_ready);
        entry.green &= in_sync && state.leader.is_some() && (active || !leads);
    }
}

fn shortened(reasons: impl Iterator<Item = String>, count: usize) -> Vec<String> {
    let more = (count > REASONS_SHOWN).then(|| format!("and {} more buckets", count - REASONS_SHOWN));
    reasons.take(REASONS_SHOWN).chain(more).collect()
}

/// Worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Trouble {
    NoActiveLeader,
    OutOfSync,
    ColdStandby,
    Handover,
}

impl Trouble {
    fn explain(self, cluster: &ClusterState, reports: &Reports, id: BucketId) -> String {
        let bucket = &cluster.buckets[&id];
        let state = &bucket.state;
        let each = |servers: &mut dyn Iterator<Item = &NodeId>, otherwise| {
            let about =
                |server: &NodeId| about_replica(cluster, bucket, *server, reports.of(cluster, *server, id), otherwise);
            servers.map(about).collect::<Vec<_>>().join("; ")
        };
        match (self, state.leader) {
            (Self::NoActiveLeader, Some(_)) => {
                format!("its leader is not active: {}", each(&mut state.leader.iter(), "is recovering; wait"))
            }
            (Self::NoActiveLeader, None) => {
                let mut awaited: Vec<_> =
                    [&state.isr, &state.eligible, &bucket.last_known].into_iter().flatten().collect();
                if bucket.phase != Phase::Running {
                    awaited = state.replicas.iter().collect();
                }
                let cause = match awaited.is_empty() {
                    true => "every complete replica has lost its disk".into(),
                    false => each(&mut awaited.into_iter(), "is up, but it or another has no intact log to compare"),
                };
                format!("it has no leader: {cause}. To go on with what is left, see `tabletd elect`")
            }
            (Self::OutOfSync, _) => {
                let refusing = if state.below_min_in_sync() {
                    "too few replicas are in sync to take writes"
                } else {
                    "not all replicas are in sync"
                };
                format!(
                    "{refusing}: {}",
                    each(&mut state.replicas.iter().filter(|id| !state.isr.contains(id)), "is catching up; wait")
                )
            }
            (Self::ColdStandby, _) => {
                format!("its standby is not ready: {}", each(&mut state.standby.iter(), "is loading; wait"))
            }
            (Self::Handover, _) => "its leadership is being handed over; wait".into(),
        }
    }
}

fn about_replica(
    cluster: &ClusterState,
    bucket: &Bucket,
    server: NodeId,
    report: Option<&ReplicaReport>,
    otherwise: &str,
) -> String {
    let condition = match (bucket.failures.get(&server), report) {
        _ if cluster.session(server).is_none() => format!("is down; {}", cluster.outlook(server, bucket)),
        _ if cluster.servers[&server].shutting_down => "is shutting down".into(),
        (Some(failure), _) if failure.damaged => {
            format!("has a damaged log ({}); it is rebuilt once another replica leads", failure.reason)
        }
        (Some(failure), _) => format!("failed ({}); it will be tried again", failure.reason),
        (_, Some(report)) if !report.reason.is_empty() => format!("is held up ({})", report.reason),
        _ => otherwise.into(),
    };
    format!("server {server} {condition}")
}
