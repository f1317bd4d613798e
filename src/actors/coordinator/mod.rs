//! The coordinator's actor. While its node leads the quorum it is in office: it watches sessions,
//! keeps a link to each live server, and proposes what the planner decides. Nothing that it holds
//! is needed by its successor.

mod chores;
mod link;
mod requests;
mod retirement;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

pub use requests::CoordinatorHandle;

use super::health::{HealthAggregator, HealthEvent};
use super::{Reply, answer};
use crate::cluster::planner::{self, Situation};
use crate::cluster::{ClusterState, Command, Reports};
use crate::model::{BucketId, Epoch, NodeId, ReplicaReport, Result, SessionId, bail};
use crate::quorum::{Quorum, founding};
use crate::remote::Remote;
use crate::wire;

const TICK: Duration = Duration::from_millis(25);
/// A longer gap between ticks means that this process was stopped, not that the servers were.
const STALL: Duration = Duration::from_millis(500);
const REPLAN: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct CoordinatorSettings {
    pub session_timeout: Duration,
    pub default_replicas: u32,
    pub leaders_return: bool,
    pub moves_at_once: usize,
    pub offline_retry: Duration,
    pub backup_interval: Duration,
}

#[derive(Message)]
#[rtype(result = "()")]
enum Event {
    /// Answers with the coordinator epoch.
    InOffice(Reply<Epoch>),
    Heartbeat {
        server: NodeId,
        session: SessionId,
        reports: Vec<(BucketId, ReplicaReport)>,
        reply: Reply<Epoch>,
    },
    SteppedDown(Vec<(BucketId, Epoch)>),
    /// Answers with how far each live server's routes have got.
    RouteVersions(Reply<Vec<watch::Receiver<u64>>>),
}

struct Coordinator {
    quorum: Arc<Quorum>,
    remote: Remote,
    health: Addr<HealthAggregator>,
    settings: CoordinatorSettings,
    office: Option<Office>,
    taking_office: bool,
    ticked_at: Instant,
}

struct Office {
    raft_term: u64,
    epoch: Epoch,
    sessions: HashMap<SessionId, Session>,
    /// Sessions whose expiry has been proposed. They are never renewed.
    expiring: HashSet<SessionId>,
    reports: Reports,
    stepped_down: HashMap<BucketId, Epoch>,
    failed_since: HashMap<(BucketId, NodeId), Instant>,
    planning: bool,
    /// `None` if something has happened since.
    planned_at: Option<Instant>,
    _chores: DropGuard,
}

struct Session {
    server: NodeId,
    heard_at: Instant,
    routed: watch::Receiver<u64>,
    _link: DropGuard,
}

impl Actor for Coordinator {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.run_interval(TICK, Self::on_tick);
        ctx.add_stream(futures::stream::unfold(self.quorum.subscribe(), |mut state| async move {
            state.changed().await.ok()?;
            let current = state.borrow_and_update().clone();
            Some((current, state))
        }));
    }
}

impl StreamHandler<Arc<ClusterState>> for Coordinator {
    fn handle(&mut self, _: Arc<ClusterState>, ctx: &mut Context<Self>) {
        self.track_sessions(ctx);
        self.plan(ctx);
    }
}

impl Handler<Event> for Coordinator {
    type Result = ();

    fn handle(&mut self, event: Event, ctx: &mut Context<Self>) {
        match event {
            Event::InOffice(reply) => answer(reply, self.office().map(|office| office.epoch)),
            Event::Heartbeat { server, session, reports, reply } => {
                answer(reply, self.on_heartbeat(server, session, reports, ctx))
            }
            Event::SteppedDown(confirmed) => {
                self.office.iter_mut().for_each(|office| office.stepped_down.extend(confirmed.iter().copied()));
                self.plan(ctx);
            }
            Event::RouteVersions(reply) => {
                self.track_sessions(ctx);
                answer(
                    reply,
                    self.office()
                        .map(|office| office.sessions.values().map(|session| session.routed.clone()).collect()),
                );
            }
        }
    }
}

impl Coordinator {
    fn office(&mut self) -> Result<&mut Office> {
        let term = self.quorum.leading_term();
        if self.office.take_if(|office| Some(office.raft_term) != term).is_some() {
            tracing::info!("no longer the active coordinator");
        }
        self.office.as_mut().ok_or_else(|| self.quorum.not_leader())
    }

    fn on_tick(&mut self, ctx: &mut Context<Self>) {
        let (now, timeout) = (Instant::now(), self.settings.session_timeout);
        let stalled = now - std::mem::replace(&mut self.ticked_at, now) > STALL;
        let Ok(office) = self.office() else { return self.take_office(ctx) };
        office.sessions.values_mut().filter(|_| stalled).for_each(|session| session.heard_at = now);
        let lapsed = office
            .sessions
            .iter()
            .filter(|(id, session)| now - session.heard_at > timeout && office.expiring.insert(**id));
        let lapsed: Vec<_> = lapsed.map(|(id, session)| (session.server, *id)).collect();
        let replan = office.planned_at.is_none_or(|at| now - at > REPLAN);
        if !lapsed.is_empty() {
            tracing::warn!("sessions have lapsed (server, session): {lapsed:?}");
            let (quorum, term) = (self.quorum.clone(), self.quorum.leading_term());
            tokio::spawn(async move {
                while quorum.leading_term() == term
                    && quorum.propose(Command::EndSessions(lapsed.clone())).await.is_err()
                {
                    tokio::time::sleep(TICK).await;
                }
            });
        }
        if replan {
            self.plan(ctx);
        }
    }

    fn take_office(&mut self, ctx: &mut Context<Self>) {
        let Some(raft_term) = self.quorum.leading_term().filter(|_| !self.taking_office) else { return };
        self.taking_office = true;
        let quorum = self.quorum.clone();
        let activate = async move {
            quorum.confirm_leadership().await?;
            if quorum.state().cluster_id.is_empty() {
                let Some(first) = founding::first_state(&quorum.dir)? else {
                    bail!(Internal, "the first state is missing")
                };
                quorum.propose(Command::Found(Box::new(first))).await?;
            }
            quorum.propose(Command::Activate).await?;
            Ok(quorum.state().coordinator_epoch)
        };
        ctx.spawn(activate.into_actor(self).map(move |activated: Result<Epoch>, this, ctx| {
            this.taking_office = false;
            let Ok(epoch) = activated.inspect_err(|error| tracing::debug!("not taking office: {error}")) else {
                return;
            };
            tracing::info!(epoch, "this is the active coordinator");
            let chores = CancellationToken::new();
            let work = chores::run(this.quorum.clone(), this.remote.clone(), epoch, this.settings.backup_interval);
            tokio::spawn(chores.clone().run_until_cancelled_owned(work));
            let (sessions, expiring, reports, stepped_down, failed_since) = Default::default();
            let _chores = chores.drop_guard();
            this.office = Some(Office {
                raft_term,
                epoch,
                sessions,
                expiring,
                reports,
                stepped_down,
                failed_since,
                planning: false,
                planned_at: None,
                _chores,
            });
            this.health.do_send(HealthEvent::Reports(Reports::default()));
            this.track_sessions(ctx);
        }));
    }

    /// A session that is new to us gets a whole timeout, so nobody is expired on a new coordinator's arrival.
    fn track_sessions(&mut self, ctx: &mut Context<Self>) {
        let (quorum, cluster) = (self.quorum.clone(), self.quorum.state());
        let Ok(office) = self.office() else { return };
        office.sessions.retain(|id, session| cluster.session(session.server) == Some(*id));
        office.expiring.retain(|id| office.sessions.contains_key(id));
        office.reports.0.retain(|id, _| office.sessions.contains_key(id));
        for server in wire::live_servers(&cluster) {
            office.sessions.entry(server.session_id).or_insert_with(|| {
                let (token, (routed_to, routed)) = (CancellationToken::new(), watch::channel(0));
                let work = link::run(quorum.clone(), server.clone(), office.epoch, routed_to, ctx.address());
                tokio::spawn(token.clone().run_until_cancelled_owned(work));
                Session { server: server.id, heard_at: Instant::now(), routed, _link: token.drop_guard() }
            });
        }
    }

    fn on_heartbeat(
        &mut self,
        server: NodeId,
        id: SessionId,
        reports: Vec<(BucketId, ReplicaReport)>,
        ctx: &mut Context<Self>,
    ) -> Result<Epoch> {
        if !self.office()?.sessions.contains_key(&id) {
            self.track_sessions(ctx);
        }
        let (cluster, health, office) = (self.quorum.state(), self.health.clone(), self.office()?);
        let Some(session) =
            office.sessions.get_mut(&id).filter(|session| session.server == server && !office.expiring.contains(&id))
        else {
            bail!(UnknownSession, "session {id} of server {server} has ended");
        };
        session.heard_at = Instant::now();
        if !reports.is_empty() {
            let known = Arc::make_mut(office.reports.0.entry(id).or_default());
            known.extend(reports);
            known.retain(|bucket, _| cluster.buckets.contains_key(bucket));
            health.do_send(HealthEvent::Reports(office.reports.clone()));
            office.planned_at = None;
        }
        Ok(office.epoch)
    }

    /// One plan is in flight at a time. The state that it leads to prompts the next.
    fn plan(&mut self, ctx: &mut Context<Self>) {
        let (quorum, settings, now) = (self.quorum.clone(), self.settings.clone(), Instant::now());
        let (cluster, Ok(office)) = (&*quorum.state(), self.office()) else { return };
        office.planned_at = (!office.planning).then_some(now);
        if office.planning {
            return;
        }
        office
            .stepped_down
            .retain(|id, epoch| cluster.buckets.get(id).is_some_and(|bucket| bucket.state.bucket_epoch == *epoch));
        let failures =
            cluster.buckets.iter().flat_map(|(id, bucket)| bucket.failures.keys().map(|server| (*id, *server)));
        office.failed_since =
            failures.map(|replica| (replica, office.failed_since.get(&replica).copied().unwrap_or(now))).collect();
        let situation = Situation {
            cluster,
            reports: &office.reports,
            stepped_down: &|id| office.stepped_down.contains_key(&id),
            may_retry: &|id, server| {
                office.failed_since.get(&(id, server)).is_some_and(|since| now - *since >= settings.offline_retry)
            },
            leaders_return: settings.leaders_return,
            moves_at_once: settings.moves_at_once,
        };
        let balanced = || {
            cluster.buckets.values().all(|bucket| bucket.target.is_none())
                && planner::wanted_moves(cluster, 1).is_empty()
        };
        let command = match situation.plan() {
            plan if !plan.is_empty() => Command::Buckets(plan),
            _ if cluster.rebalancing && balanced() => Command::Rebalance { on: false },
            _ => return,
        };
        office.planning = true;
        ctx.spawn(async move { quorum.propose(command).await }.into_actor(self).map(|_, this, ctx| {
            if let Some(office) = &mut this.office {
                office.planning = false;
                if office.planned_at.is_none() {
                    this.plan(ctx);
                }
            }
        }));
    }
}
