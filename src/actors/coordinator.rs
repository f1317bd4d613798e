//! The coordinator's actor. While its node leads the quorum it is in office: it feeds the core's [`Office`], proposes
//! what that decides, and keeps a link to each live server and the chores running.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use backon::{ConstantBuilder, Retryable};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::messages::{Reply, answer};
use crate::client::transport;
use crate::cluster::{ClusterState, Command, Heartbeat, Office, Policy, Reports};
use crate::coordination::{Control, Link, Overview, chores};
use crate::model::{BucketEpoch, BucketId, CoordinatorEpoch, NodeId, Result, SessionId, bail};
use crate::quorum::{Quorum, founding};
use crate::wire;

const TICK: Duration = Duration::from_millis(25);

#[derive(Clone)]
pub struct CoordinatorSettings {
    pub policy: Policy,
    pub default_replicas: u32,
    pub default_buckets: u32,
    pub backup_interval: Duration,
    pub trash_retention: Duration,
}

#[derive(Message)]
#[rtype(result = "()")]
pub enum Event {
    InOffice(Reply<CoordinatorEpoch>),
    /// Answers with the lease too.
    Heartbeat(Heartbeat, Reply<(CoordinatorEpoch, Duration)>),
    SteppedDown(Vec<(BucketId, BucketEpoch)>),
    /// Answers with how far each live server's routes have got.
    RouteVersions(Reply<Vec<watch::Receiver<u64>>>),
}

pub struct Coordinator {
    overview: Overview,
    settings: CoordinatorSettings,
    tenure: Option<Tenure>,
    is_taking_office: bool,
}

/// One spell in office. Its tasks end with it.
struct Tenure {
    raft_term: u64,
    office: Office,
    links: HashMap<SessionId, RunningLink>,
    _chores: AbortOnDropHandle<()>,
}

struct RunningLink {
    server: NodeId,
    address: String,
    routed: watch::Receiver<u64>,
    _task: AbortOnDropHandle<()>,
}

impl Actor for Coordinator {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.run_interval(TICK, Self::on_tick);
        ctx.add_stream(futures::stream::unfold(self.overview.quorum.subscribe(), |mut state| async move {
            state.changed().await.ok()?;
            let current = state.borrow_and_update().clone();
            Some((current, state))
        }));
    }
}

impl StreamHandler<Arc<ClusterState>> for Coordinator {
    fn handle(&mut self, _: Arc<ClusterState>, ctx: &mut Context<Self>) {
        self.follow_state(ctx);
        self.plan(ctx);
    }
}

impl Handler<Event> for Coordinator {
    type Result = ();

    fn handle(&mut self, event: Event, ctx: &mut Context<Self>) {
        match event {
            Event::InOffice(reply) => answer(reply, self.tenure().map(|tenure| tenure.office.epoch)),
            Event::Heartbeat(heartbeat, reply) => answer(reply, self.on_heartbeat(heartbeat)),
            Event::SteppedDown(confirmed) => {
                if let Some(tenure) = &mut self.tenure {
                    tenure.office.on_stepped_down(confirmed);
                }
                self.plan(ctx);
            }
            Event::RouteVersions(reply) => {
                self.follow_state(ctx);
                answer(
                    reply,
                    self.tenure().map(|tenure| tenure.links.values().map(|link| link.routed.clone()).collect()),
                );
            }
        }
    }
}

impl Coordinator {
    pub fn new(overview: Overview, settings: CoordinatorSettings) -> Self {
        Self { overview, settings, tenure: None, is_taking_office: false }
    }

    fn tenure(&mut self) -> Result<&mut Tenure> {
        let term = self.overview.quorum.leading_term();
        if self.tenure.take_if(|tenure| Some(tenure.raft_term) != term).is_some() {
            tracing::info!("no longer the active coordinator");
        }
        self.tenure.as_mut().ok_or_else(|| self.overview.quorum.not_leader())
    }

    fn on_tick(&mut self, ctx: &mut Context<Self>) {
        let quorum = self.overview.quorum.clone();
        let Ok(tenure) = self.tenure() else { return self.take_office(ctx) };
        if let Some(end_sessions) = tenure.office.on_tick(Instant::now()) {
            let term = Some(tenure.raft_term);
            tokio::spawn(async move {
                let propose = || async {
                    if quorum.leading_term() == term {
                        quorum.propose(end_sessions.clone()).await.map(drop)
                    } else {
                        Ok(())
                    }
                };
                propose.retry(ConstantBuilder::new().with_delay(TICK).without_max_times()).await
            });
        }
        let reports = tenure.office.reports().clone();
        self.overview.note_reports(reports);
        self.dial_overdue(ctx);
        self.plan(ctx);
    }

    fn dial_overdue(&mut self, ctx: &mut Context<Self>) {
        let Some(Tenure { office, links, .. }) = &mut self.tenure else { return };
        let addressed = |(_, session)| Some((session, links.get(&session)?.address.clone()));
        for (session, address) in Vec::from_iter(office.take_dials(Instant::now()).into_iter().filter_map(addressed)) {
            let dial = async move { transport::is_refusing(&address).await };
            ctx.spawn(dial.into_actor(self).map(move |is_refusing, this, _| {
                if let Some(tenure) = this.tenure.as_mut().filter(|_| is_refusing) {
                    tenure.office.on_refusal(session);
                }
            }));
        }
    }

    fn take_office(&mut self, ctx: &mut Context<Self>) {
        let Some(raft_term) = self.overview.quorum.leading_term().filter(|_| !self.is_taking_office) else { return };
        self.is_taking_office = true;
        ctx.spawn(activate(self.overview.quorum.clone()).into_actor(self).map(move |activated, this, ctx| {
            this.is_taking_office = false;
            let Ok(cluster) = activated.inspect_err(|error| tracing::debug!("not taking office: {error}")) else {
                return;
            };
            let office = Office::take(&cluster, this.settings.policy, Instant::now());
            tracing::info!(epoch = office.epoch.0, "this is the active coordinator");
            this.overview.note_reports(Reports::default());
            let chores = chores::run(
                this.overview.clone(),
                office.epoch,
                this.settings.backup_interval,
                this.settings.trash_retention,
            );
            let _chores = AbortOnDropHandle::new(tokio::spawn(chores));
            this.tenure = Some(Tenure { raft_term, office, links: HashMap::new(), _chores });
            this.follow_state(ctx);
        }));
    }

    fn follow_state(&mut self, ctx: &mut Context<Self>) {
        let (quorum, remote, cluster) =
            (self.overview.quorum.clone(), self.overview.remote.clone(), self.overview.quorum.state());
        let Ok(Tenure { office, links, .. }) = self.tenure() else { return };
        office.on_state(&cluster, Instant::now());
        links.retain(|session, link| cluster.session(link.server) == Some(*session));
        for server in wire::live_servers(&cluster) {
            links.entry(SessionId(server.session_id)).or_insert_with(|| {
                let (id, this, (routed_to, routed)) = (server.id, ctx.address(), watch::channel(0));
                let address = Control::address_of(&server).to_owned();
                let link = Link { quorum: quorum.clone(), remote: remote.clone(), server, epoch: office.epoch };
                let task = link.run(routed_to, move |confirmed| this.do_send(Event::SteppedDown(confirmed)));
                RunningLink { server: id, address, routed, _task: AbortOnDropHandle::new(tokio::spawn(task)) }
            });
        }
    }

    fn on_heartbeat(&mut self, heartbeat: Heartbeat) -> Result<(CoordinatorEpoch, Duration)> {
        let cluster = self.overview.quorum.state();
        let office = &mut self.tenure()?.office;
        let lease = office.on_heartbeat(&cluster, heartbeat, Instant::now())?;
        Ok((office.epoch, lease))
    }

    fn plan(&mut self, ctx: &mut Context<Self>) {
        let quorum = self.overview.quorum.clone();
        let planned = self.tenure().ok().and_then(|tenure| tenure.office.plan(&quorum.state(), Instant::now()));
        let Some(command) = planned else { return };
        ctx.spawn(async move { quorum.propose(command).await }.into_actor(self).map(|_, this, ctx| {
            if let Some(tenure) = &mut this.tenure {
                tenure.office.on_plan_settled();
            }
            this.plan(ctx);
        }));
    }
}

async fn activate(quorum: Arc<Quorum>) -> Result<Arc<ClusterState>> {
    quorum.confirm_leadership().await?;
    if quorum.state().cluster_id.is_empty() {
        let Some(first) = founding::first_state(&quorum.dir)? else { bail!(Internal, "the first state is missing") };
        quorum.propose(Command::Found(Box::new(first))).await?;
    }
    quorum.propose(Command::Activate).await?;
    Ok(quorum.state())
}
