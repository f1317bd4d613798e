//! What the active coordinator knows besides the replicated state: when it last heard from each session, and what
//! the servers have reported. Its successor needs none of it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::planner::{self, Situation};
use super::pulse::Pulse;
use super::{ClusterState, Command, News, Policy, Reading, Reports, space};
use crate::model::{BucketEpoch, BucketId, CoordinatorEpoch, FormatLevel, NodeId, Result, SessionId, bail};

/// A longer gap between ticks means that this process was stopped, not that the servers were.
const STALL: Duration = Duration::from_millis(500);
const REPLAN: Duration = Duration::from_secs(1);
/// A plan looks at every bucket, so a large cluster gathers its news between two.
const PAUSE_PER_HUNDRED_BUCKETS: Duration = Duration::from_micros(500);

pub struct Office {
    pub epoch: CoordinatorEpoch,
    policy: Policy,
    sessions: BTreeMap<SessionId, Session>,
    reports: Reports,
    stepped_down: BTreeMap<BucketId, BucketEpoch>,
    failed_since: BTreeMap<(BucketId, NodeId), Instant>,
    down_since: BTreeMap<NodeId, Instant>,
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
    pulse: Option<Pulse>,
    newest_heartbeat: u64,
}

pub struct Heartbeat {
    pub server: NodeId,
    pub session: SessionId,
    /// It rises with each one that the server sends.
    pub number: u64,
    /// `None` for the longest.
    pub wanted_lease: Option<Duration>,
    /// By the server's own clock.
    pub time_ms: Option<i64>,
    pub news: News,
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
            down_since: BTreeMap::new(),
            is_planning: false,
            planned_at: None,
            has_news: false,
            ticked_at: now,
        };
        office.follow(cluster, now, policy.longest_lease());
        office
    }

    pub fn reports(&self) -> &Reports {
        &self.reports
    }

    pub fn on_state(&mut self, cluster: &ClusterState, now: Instant) {
        self.follow(cluster, now, Duration::ZERO);
    }

    /// A session that is new to us gets a whole timeout, so nobody is expired on a new coordinator's arrival.
    fn follow(&mut self, cluster: &ClusterState, now: Instant, inherited_lease: Duration) {
        self.sessions.retain(|id, session| cluster.session(session.server) == Some(*id));
        self.reports.0.retain(|id, _| self.sessions.contains_key(id));
        self.down_since.retain(|id, _| cluster.servers.get(id).is_some_and(|entry| entry.session.is_none()));
        for (server, entry) in &cluster.servers {
            let session =
                || Session { server: *server, pulse: Some(Pulse::new(now, inherited_lease)), newest_heartbeat: 0 };
            match entry.session {
                Some(id) => _ = self.sessions.entry(id).or_insert_with(session),
                None => _ = self.down_since.entry(*server).or_insert(now),
            }
        }
        self.has_news = true;
    }

    /// Gives the command that ends the sessions which have lapsed. It must be proposed until it is taken.
    pub fn on_tick(&mut self, now: Instant) -> Option<Command> {
        let has_stalled = now - std::mem::replace(&mut self.ticked_at, now) > STALL;
        let mut lapsed = Vec::new();
        for (id, session) in &mut self.sessions {
            if has_stalled {
                session.pulse.iter_mut().for_each(|pulse| pulse.on_stall(now));
            } else if session.pulse.take_if(|pulse| pulse.has_ended(now, self.policy.session_timeout)).is_some() {
                lapsed.push((session.server, *id));
            }
        }
        if lapsed.is_empty() {
            return None;
        }
        tracing::warn!("sessions have lapsed (server, session): {lapsed:?}");
        Some(Command::EndSessions(lapsed))
    }

    /// The sessions whose heartbeat is overdue, and whose servers' ports are to be tried now.
    pub fn take_dials(&mut self, now: Instant) -> Vec<(NodeId, SessionId)> {
        let due = |(id, session): (&SessionId, &mut Session)| {
            session.pulse.as_mut()?.take_dial(now).then_some((session.server, *id))
        };
        self.sessions.iter_mut().filter_map(due).collect()
    }

    /// Only for a connection that was refused. One that is reset or gets no answer says nothing.
    pub fn on_refusal(&mut self, id: SessionId) {
        self.sessions.get_mut(&id).and_then(|session| session.pulse.as_mut()).into_iter().for_each(Pulse::on_refusal);
    }

    /// Gives the lease that may be granted.
    pub fn on_heartbeat(&mut self, cluster: &ClusterState, heartbeat: Heartbeat, now: Instant) -> Result<Duration> {
        let Heartbeat { server, session: id, number, wanted_lease, time_ms, news } = heartbeat;
        if !self.sessions.contains_key(&id) {
            self.on_state(cluster, now);
        }
        let session = self.sessions.get_mut(&id).filter(|session| session.server == server);
        let Some(Session { pulse: Some(pulse), newest_heartbeat, .. }) = session else {
            bail!(UnknownSession, "session {id} of server {server} has ended");
        };
        let lease = wanted_lease.unwrap_or(Duration::MAX).min(self.policy.longest_lease());
        pulse.on_heartbeat(now, lease);
        *newest_heartbeat = number.max(*newest_heartbeat);
        // Servers send only changes, so nothing would correct the reports of one that was overtaken.
        if number == *newest_heartbeat {
            self.has_news |= !news.replicas.is_empty() || !self.reports.0.contains_key(&id);
            let heard = self.reports.0.entry(id).or_default();
            heard.clock = time_ms.map(|time_ms| Reading { time_ms, heard_at: now });
            heard.add(news, cluster);
        }
        Ok(lease)
    }

    pub fn on_stepped_down(&mut self, confirmed: Vec<(BucketId, BucketEpoch)>) {
        for (id, epoch) in confirmed {
            // The answer to an older order may come last, and the newer one is not sent again.
            self.stepped_down.entry(id).and_modify(|known| *known = epoch.max(*known)).or_insert(epoch);
        }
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
        let failures = cluster
            .buckets
            .iter()
            .flat_map(|(id, bucket)| bucket.failures.keys().chain(&bucket.cramped).map(|server| (*id, *server)));
        self.failed_since =
            failures.map(|replica| (replica, self.failed_since.get(&replica).copied().unwrap_or(now))).collect();
        // Servers that come back together, some sooner than others, all get their whole time.
        if !self.down_since.is_empty() && cluster.are_most_servers_down() {
            self.down_since.values_mut().for_each(|since| *since = now);
        }
        let situation = Situation {
            cluster,
            reports: &self.reports,
            stepped_down: &|id| self.stepped_down.contains_key(&id),
            may_retry: &|id, server| {
                self.failed_since.get(&(id, server)).is_some_and(|since| now - *since >= self.policy.offline_retry)
            },
            policy: self.policy,
        };
        let plan = situation.plan();
        let command = if plan.is_empty() { self.plan_for_servers(cluster, now)? } else { Command::Buckets(plan) };
        self.is_planning = true;
        Some(command)
    }

    fn plan_for_servers(&self, cluster: &ClusterState, now: Instant) -> Option<Command> {
        let is_balanced = || {
            cluster.buckets.values().all(|bucket| bucket.target.is_none())
                && planner::wanted_moves(cluster, &self.reports, self.policy, 1).is_empty()
        };
        if cluster.rebalancing && is_balanced() {
            return Some(Command::Rebalance { on: false });
        }
        if cluster.format_level < FormatLevel::SECOND {
            return None;
        }
        if let Some(note) = space::due_note(cluster, &self.reports) {
            return Some(note);
        }
        if let Some(server) = self.overdue_server(cluster, now) {
            tracing::warn!("server {server} has been down for server.replace-after, and is being replaced");
            return Some(Command::GiveUp(server));
        }
        (self.policy.fills_new_servers && cluster.is_share_due()).then(|| {
            tracing::info!("rebalancing, so that each new or replaced server gets its share");
            Command::Rebalance { on: true }
        })
    }

    /// One that has been down for too long.
    fn overdue_server(&self, cluster: &ClusterState, now: Instant) -> Option<NodeId> {
        let patience = self.policy.replace_after?;
        let is_overdue = |(id, since): &(&NodeId, &Instant)| now - **since >= patience && cluster.may_give_up(**id);
        self.down_since.iter().find(is_overdue).map(|(id, _)| *id)
    }

    pub fn on_plan_settled(&mut self) {
        self.is_planning = false;
    }
}
