//! The actor that keeps one table's lake up to date, on the server that the coordinator names. It
//! runs one round at a time: when the freshness period is over, when nudged, or soon after a failure or a
//! write to an expired partition.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use actix::prelude::*;
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use parking_lot::Mutex;

use crate::client::{Coordinators, Router};
use crate::lake::{LakeAccess, Rest, Round};
use crate::model::{ErrorCode, TableId, TieringEpoch};
use crate::proto::assign_tiering_request::Assignment;
use crate::runtime::now_ms;

fn retry_pauses() -> ExponentialBackoff {
    let (first, longest) = (Duration::from_millis(500), Duration::from_secs(15));
    ExponentialBuilder::new().with_min_delay(first).with_factor(1.5).with_max_delay(longest).without_max_times().build()
}

/// The tables that this server tiers.
pub struct Tierings {
    lakes: Arc<LakeAccess>,
    coordinators: Arc<Coordinators>,
    arbiter: ArbiterHandle,
    running: Mutex<HashMap<TableId, Running>>,
}

struct Running {
    assignment: Assignment,
    actor: Addr<Tiering>,
    /// The lake holds everything that was committed before this time.
    fresh_at_ms: Arc<AtomicI64>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.actor.do_send(Event::Stop);
    }
}

impl Tierings {
    pub fn new(lakes: Arc<LakeAccess>, coordinators: Arc<Coordinators>, arbiter: ArbiterHandle) -> Self {
        Self { lakes, coordinators, arbiter, running: Mutex::default() }
    }

    pub fn stop_all(&self) {
        self.running.lock().clear();
    }

    /// How far each lake is behind; counted from its assignment until a round has succeeded.
    pub fn lags(&self) -> BTreeMap<TableId, Duration> {
        let lag =
            |running: &Running| Duration::from_millis((now_ms() - running.fresh_at_ms.load(Relaxed)).max(0) as u64);
        self.running.lock().iter().map(|(table, running)| (*table, lag(running))).collect()
    }

    pub fn assign(&self, router: &Arc<Router>, assignments: Vec<Assignment>) {
        let mut running = self.running.lock();
        running.retain(|table, running| {
            assignments.iter().any(|a| (a.table_id, a.epoch) == (*table, running.assignment.epoch))
        });
        for assignment in assignments {
            let start = || {
                let round = Round {
                    lake: self.lakes.store.clone(),
                    coordinators: self.coordinators.clone(),
                    router: router.clone(),
                    table: assignment.table_id,
                    epoch: TieringEpoch(assignment.epoch),
                };
                let (lakes, fresh_at_ms) = (self.lakes.clone(), Arc::new(AtomicI64::new(now_ms())));
                let tiering =
                    Tiering { lakes, round, fresh_at_ms: fresh_at_ms.clone(), state: State::Due, retries: None };
                Running { assignment, actor: Tiering::start_in_arbiter(&self.arbiter, |_| tiering), fresh_at_ms }
            };
            let running = running.entry(assignment.table_id).or_insert_with(start);
            if std::mem::replace(&mut running.assignment, assignment) != assignment {
                running.actor.do_send(Event::Nudge);
            }
        }
    }
}

#[derive(Message)]
#[rtype(result = "()")]
enum Event {
    Nudge,
    Stop,
}

enum State {
    Due,
    Running { nudged: bool },
    Resting(SpawnHandle),
}

struct Tiering {
    lakes: Arc<LakeAccess>,
    round: Round,
    fresh_at_ms: Arc<AtomicI64>,
    state: State,
    /// Set while rounds fail.
    retries: Option<ExponentialBackoff>,
}

impl Actor for Tiering {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.begin_round(ctx);
    }
}

impl Handler<Event> for Tiering {
    type Result = ();

    fn handle(&mut self, event: Event, ctx: &mut Context<Self>) {
        match (event, &mut self.state) {
            (Event::Stop, _) => ctx.stop(),
            (Event::Nudge, State::Running { nudged }) => *nudged = true,
            (Event::Nudge, _) => self.begin_round(ctx),
        }
    }
}

impl Tiering {
    fn begin_round(&mut self, ctx: &mut Context<Self>) {
        if let State::Resting(timer) = std::mem::replace(&mut self.state, State::Running { nudged: false }) {
            ctx.cancel_future(timer);
        }
        let began_ms = now_ms();
        ctx.spawn(self.lakes.run(self.round.clone().run()).into_actor(self).map(move |outcome, this, ctx| {
            let (pause, historical) = match outcome {
                Ok(Rest { period, historical }) => {
                    this.retries = None;
                    this.fresh_at_ms.store(began_ms, Relaxed);
                    (period.saturating_sub(Duration::from_millis((now_ms() - began_ms).max(0) as u64)), historical)
                }
                Err(error) => {
                    if this.retries.is_none() && error.code != ErrorCode::TableNotExist {
                        tracing::warn!(table = this.round.table, "tiering failed, and will be tried again: {error}");
                    }
                    (
                        this.retries.get_or_insert_with(retry_pauses).next().expect("there is no limit on attempts"),
                        Vec::new(),
                    )
                }
            };
            match this.state {
                State::Running { nudged: true } => this.begin_round(ctx),
                _ => {
                    let rest = tokio::time::timeout(pause, this.round.clone().await_late_write(historical));
                    this.state =
                        State::Resting(ctx.spawn(rest.into_actor(this).map(|_, this, ctx| this.begin_round(ctx))));
                }
            }
        }));
    }
}
