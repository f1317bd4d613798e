//! The health counters and what they add up to, for a whole cluster or for one server's replicas.

use std::collections::BTreeMap;

use super::planner::{is_active, is_standby_ready, wanted_leader};
use super::reasons::{Advisor, Causes, FULL_DISK, TOO_FEW, Trouble};
use super::{Bucket, ClusterState, Policy, Reports, Vitals};
use crate::model::{BucketId, BucketState, NodeId, ReplicaReport, ReplicaStatus};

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
    pub refusing_leader_replicas: u32,
    pub vitals: Option<Vitals>,
}

#[derive(Clone, Debug, Default)]
pub struct Health {
    pub servers: BTreeMap<NodeId, ServerHealth>,
    pub replicas: u32,
    pub in_sync_replicas: u32,
    /// All buckets, led or not.
    pub leaders: u32,
    pub active_leaders: u32,
    pub refusing_leaders: u32,
    /// Worst first.
    pub reasons: Vec<String>,
    /// Green, and no standby or leader is on its way. Other troubles must not hold up a restart, which may be the cure.
    pub is_settled: bool,
    pub last_backup_ms: Option<i64>,
}

/// How a bucket is served.
#[derive(Clone, Copy)]
pub struct Standing {
    pub is_active: bool,
    pub is_standby_ready: bool,
    /// Its leader is active, and takes no writes.
    pub is_refusing: bool,
}

impl Standing {
    pub fn of(cluster: &ClusterState, reports: &Reports, id: BucketId, bucket: &Bucket) -> Self {
        let vitals = bucket.state.leader.and_then(|leader| reports.vitals(cluster, leader));
        let (is_active, is_standby_ready) =
            (is_active(cluster, reports, id, bucket), is_standby_ready(cluster, reports, id, bucket));
        Self::new(&bucket.state, is_active, is_standby_ready, vitals)
    }

    fn new(state: &BucketState, is_active: bool, is_standby_ready: bool, leaders: Option<&Vitals>) -> Self {
        let is_refusing = is_active && (state.below_min_in_sync() || leaders.is_some_and(Vitals::is_disk_full));
        Self { is_active, is_standby_ready, is_refusing }
    }

    fn worst_trouble(self, state: &BucketState, is_handing_over: bool) -> Option<Trouble> {
        let conditions = [
            (state.leader.is_none(), Trouble::Leaderless),
            (!self.is_active, Trouble::LeaderInactive),
            (state.below_min_in_sync(), Trouble::TooFewInSync),
            (self.is_refusing, Trouble::FullDisk),
            (state.isr.len() < state.replicas.len(), Trouble::OutOfSync),
            (state.standby.is_some() && !self.is_standby_ready, Trouble::ColdStandby),
            (is_handing_over, Trouble::Handover),
        ];
        conditions.into_iter().find(|(holds, _)| *holds).map(|(_, trouble)| trouble)
    }
}

impl Health {
    pub fn status(&self) -> HealthStatus {
        if self.active_leaders < self.leaders || self.refusing_leaders > 0 {
            HealthStatus::Red
        } else if self.in_sync_replicas < self.replicas {
            HealthStatus::Yellow
        } else {
            HealthStatus::Green
        }
    }

    pub fn of_cluster(cluster: &ClusterState, reports: &Reports, policy: Policy) -> Self {
        let (mut health, mut causes) = (Self { is_settled: true, ..Self::default() }, Causes::default());
        let advisor = Advisor::new(cluster, reports, policy);
        for (id, bucket) in &cluster.buckets {
            // Nobody reads or writes it any more.
            if bucket.state.is_closing() {
                let cause = advisor.explain(Trouble::Closing, *id, bucket).pop();
                cause.into_iter().for_each(|cause| causes.add(Trouble::Closing, cause, *id));
                continue;
            }
            let (state, standing) = (&bucket.state, Standing::of(cluster, reports, *id, bucket));
            health.count_bucket(standing);
            state.replicas.iter().for_each(|server| health.count_replica(*server, state, standing));
            let is_handing_over = bucket.successor.is_some()
                || state.step_down
                || wanted_leader(cluster, bucket, policy.leaders_return).is_some();
            let trouble = standing.worst_trouble(state, is_handing_over);
            health.is_settled &= trouble.is_none();
            for trouble in trouble.into_iter().chain([Trouble::Cramped]) {
                advisor.explain(trouble, *id, bucket).into_iter().for_each(|cause| causes.add(trouble, cause, *id));
            }
        }
        for (id, server) in &cluster.servers {
            if server.session.is_some() || health.servers.contains_key(id) {
                let (entry, registration) = (health.server(*id), server.registration.clone());
                (entry.address, entry.rack, entry.version) =
                    (registration.address, registration.rack, registration.version);
                (entry.live, entry.shutting_down, entry.draining) =
                    (server.session.is_some(), server.shutting_down, server.draining);
                entry.vitals = reports.vitals(cluster, *id).cloned();
            }
        }
        health.reasons =
            [causes.lines(|id| cluster.bucket_name(id)), advisor.about_servers(), advisor.about_lakes()].concat();
        health
    }

    /// A server's own view: its replicas, under the last orders that it took.
    pub fn of_server<'a>(
        own: ServerHealth,
        replicas: impl Iterator<Item = (&'a BucketId, &'a BucketState, &'a ReplicaReport)>,
    ) -> Self {
        let (server, vitals, mut causes) = (own.server_id, own.vitals.clone(), Causes::default());
        let servers = [(server, ServerHealth { green: true, ..own })].into();
        let mut health = Self { servers, is_settled: true, ..Self::default() };
        for (id, state, report) in replicas.filter(|(_, state, _)| !state.is_closing()) {
            let leads = state.leader == Some(server);
            let (is_active, is_ready) =
                (leads && report.status == ReplicaStatus::Leading, report.status == ReplicaStatus::StandbyReady);
            let standing = Standing::new(state, is_active, is_ready, vitals.as_ref());
            health.count_replica(server, state, standing);
            if leads || state.leader.is_none() {
                health.count_bucket(standing);
            }
            let conditions = [
                (!report.reason.is_empty(), Trouble::LeaderInactive, report.reason.as_str()),
                (state.leader.is_none(), Trouble::Leaderless, "there is no leader"),
                (leads && !is_active, Trouble::LeaderInactive, "the leader is recovering"),
                (is_active && state.below_min_in_sync(), Trouble::TooFewInSync, TOO_FEW),
                (standing.is_refusing, Trouble::FullDisk, FULL_DISK),
                (!state.isr.contains(&server), Trouble::OutOfSync, "this replica is not in sync"),
                (report.status == ReplicaStatus::StandbyLoading, Trouble::ColdStandby, "this standby is catching up"),
            ];
            if let Some((_, trouble, cause)) = conditions.into_iter().find(|(holds, ..)| *holds) {
                health.is_settled = false;
                causes.add(trouble, cause.into(), *id);
            }
        }
        health.reasons = [causes.lines(|id| format!("bucket {id}")), vitals.unwrap_or_default().troubles].concat();
        health
    }

    fn server(&mut self, server_id: NodeId) -> &mut ServerHealth {
        self.servers.entry(server_id).or_insert_with(|| ServerHealth { server_id, green: true, ..Default::default() })
    }

    fn count_bucket(&mut self, standing: Standing) {
        self.leaders += 1;
        self.active_leaders += u32::from(standing.is_active);
        self.refusing_leaders += u32::from(standing.is_refusing);
    }

    fn count_replica(&mut self, server: NodeId, state: &BucketState, standing: Standing) {
        let (in_sync, leads, stands_by) =
            (state.isr.contains(&server), state.leader == Some(server), state.standby == Some(server));
        self.replicas += 1;
        self.in_sync_replicas += u32::from(in_sync);
        let entry = self.server(server);
        entry.num_replicas += 1;
        entry.in_sync_replicas += u32::from(in_sync);
        entry.num_leader_replicas += u32::from(leads);
        entry.active_leader_replicas += u32::from(leads && standing.is_active);
        entry.refusing_leader_replicas += u32::from(leads && standing.is_refusing);
        entry.leaderless_replicas += u32::from(state.leader.is_none());
        entry.standby_replicas += u32::from(stands_by);
        entry.ready_standby_replicas += u32::from(stands_by && standing.is_standby_ready);
        entry.green &= in_sync && state.leader.is_some() && (!leads || (standing.is_active && !standing.is_refusing));
    }
}
