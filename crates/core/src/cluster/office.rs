//! What the active coordinator knows besides the replicated state: when it last heard from each session, and what
//! the servers have reported. Its successor needs none of it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::planner::{self, Situation};
use super::{ClusterState, Command, Reports};
use crate::model::{BucketEpoch, BucketId, CoordinatorEpoch, NodeId, ReplicaReport, Result, SessionId, bail};

/// A longer gap between ticks means that this process was stopped, not that the servers were.
const STALL: Duration = Duration::from_millis(500);
const REPLAN: Duration = Duration::from_secs(1);
/// A plan looks at every bucket, so a large cluster gathers its news between two.
const PAUSE_PER_HUNDRED_BUCKETS: Duration = Duration::from_micros(500);

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub session_timeout: Duration,
    pub leaders_return: bool,
    pub moves_at_once: usize,
    pub offline_retry: Duration,
}

impl Policy {
    pub fn heartbeat_interval(&self) -> Duration {
        self.session_timeout / 6
    }

    /// It ends well before the session can, whatever the two clocks' speeds.
    pub fn read_lease(&self) -> Duration {
        self.session_timeout.mul_f64(0.8)
    }
}

pub struct Office {
    pub epoch: CoordinatorEpoch,
    policy: Policy,
    sessions: BTreeMap<SessionId, Session>,
    reports: Reports,
    stepped_down: BTreeMap<BucketId, BucketEpoch>,
    failed_since: BTreeMap<(BucketId, NodeId), Instant>,
    /// One plan is in flight at a time. The state that it leads to prompts the next.
    is_planning: bool,
    /// `None` if the next plan must not wait.
    planned_at: Option<Instant>,
    has_news: bool,
    ticked_at: Instant,
}

struct Session {
    server: NodeId,
    /// `None` once its end has been proposed. It is never renewed then.
    heard_at: Option<Instant>,
    newest_heartbeat: u64,
}

pub struct Heartbeat {
    pub server: NodeId,
    pub session: SessionId,
    /// It rises with each one that the server sends.
    pub number: u64,
    pub reports: Vec<(BucketId, ReplicaReport)>,
}

impl Office {
    pub fn take(cluster: &ClusterState, policy: Policy, now: Instant) -> Self {
        let mut office = Self {
            epoch: cluster.coordinator_epoch,
            policy,
            sessions: BTreeMap::new(),
            reports: Reports::default(),
            stepped_down: BTreeMap::new(),
            failed_since: BTreeMap::new(),
            is_planning: false,
            planned_at: None,
            has_news: false,
            ticked_at: now,
        };
        office.on_state(cluster, now);
        office
    }

    pub fn reports(&self) -> &Reports {
        &self.reports
    }

    /// A session that is new to us gets a whole timeout, so nobody is expired on a new coordinator's arrival.
    pub fn on_state(&mut self, cluster: &ClusterState, now: Instant) {
        self.sessions.retain(|id, session| cluster.session(session.server) == Some(*id));
        self.reports.0.retain(|id, _| self.sessions.contains_key(id));
        for (server, entry) in &cluster.servers {
            if let Some(id) = entry.session {
                self.sessions.entry(id).or_insert(Session {
                    server: *server,
                    heard_at: Some(now),
                    newest_heartbeat: 0,
                });
            }
        }
        self.has_news = true;
    }

    /// Gives the command that ends the sessions which have lapsed. It must be proposed until it is taken.
    pub fn on_tick(&mut self, now: Instant) -> Option<Command> {
        let has_stalled = now - std::mem::replace(&mut self.ticked_at, now) > STALL;
        let mut lapsed = Vec::new();
        for (id, session) in &mut self.sessions {
            match session.heard_at {
                Some(_) if has_stalled => session.heard_at = Some(now),
                Some(heard_at) if now - heard_at > self.policy.session_timeout => {
                    session.heard_at = None;
                    lapsed.push((session.server, *id));
                }
                _ => {}
            }
        }
        if lapsed.is_empty() {
            return None;
        }
        tracing::warn!("sessions have lapsed (server, session): {lapsed:?}");
        Some(Command::EndSessions(lapsed))
    }

    pub fn on_heartbeat(&mut self, cluster: &ClusterState, heartbeat: Heartbeat, now: Instant) -> Result<()> {
        let Heartbeat { server, session: id, number, reports } = heartbeat;
        if !self.sessions.contains_key(&id) {
            self.on_state(cluster, now);
        }
        let session = self.sessions.get_mut(&id).filter(|session| session.server == server);
        let Some(session) = session.filter(|session| session.heard_at.is_some()) else {
            bail!(UnknownSession, "session {id} of server {server} has ended");
        };
        session.heard_at = Some(now);
        session.newest_heartbeat = session.newest_heartbeat.max(number);
        // Servers send only changes, so nothing would correct the reports of one that was overtaken.
        if number == session.newest_heartbeat && !reports.is_empty() {
            let known = self.reports.0.entry(id).or_default();
            known.extend(reports);
            if known.len() > 2 * cluster.buckets.len() {
                *known = std::mem::take(known).into_iter().filter(|(id, _)| cluster.buckets.contains_key(id)).collect();
            }
            self.has_news = true;
        }
        Ok(())
    }

    pub fn on_stepped_down(&mut self, confirmed: Vec<(BucketId, BucketEpoch)>) {
        self.stepped_down.extend(confirmed);
        self.planned_at = None;
    }

    /// What to propose next, if anything is due. [`Self::on_plan_settled`] must follow a command.
    pub fn plan(&mut self, cluster: &ClusterState, now: Instant) -> Option<Command> {
        let pause =
            if self.has_news { PAUSE_PER_HUNDRED_BUCKETS * (cluster.buckets.len() / 100) as u32 } else { REPLAN };
        if self.is_planning || self.planned_at.is_some_and(|at| now - at < pause.min(REPLAN)) {
            return None;
        }
        (self.planned_at, self.has_news) = (Some(now), false);
        let is_current = |id: &BucketId, epoch| cluster.buckets.get(id).is_some_and(|b| b.state.bucket_epoch == epoch);
        self.stepped_down.retain(|id, epoch| is_current(id, *epoch));
        let failures =
            cluster.buckets.iter().flat_map(|(id, bucket)| bucket.failures.keys().map(|server| (*id, *server)));
        self.failed_since =
            failures.map(|replica| (replica, self.failed_since.get(&replica).copied().unwrap_or(now))).collect();
        let situation = Situation {
            cluster,
            reports: &self.reports,
            stepped_down: &|id| self.stepped_down.contains_key(&id),
            may_retry: &|id, server| {
                self.failed_since.get(&(id, server)).is_some_and(|since| now - *since >= self.policy.offline_retry)
            },
            leaders_return: self.policy.leaders_return,
            moves_at_once: self.policy.moves_at_once,
        };
        let is_balanced = || {
            cluster.buckets.values().all(|bucket| bucket.target.is_none())
                && planner::wanted_moves(cluster, 1).is_empty()
        };
        let command = match situation.plan() {
            plan if !plan.is_empty() => Command::Buckets(plan),
            _ if cluster.rebalancing && is_balanced() => Command::Rebalance { on: false },
            _ => return None,
        };
        self.is_planning = true;
        Some(command)
    }

    pub fn on_plan_settled(&mut self) {
        self.is_planning = false;
    }
}
