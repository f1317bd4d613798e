//! The actor that keeps one table's lake up to date, on the server that the coordinator names. It
//! runs one round at a time: when the freshness period is over, when nudged, or soon after a failure.

mod round;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use actix::prelude::*;
use parking_lot::Mutex;

use super::{Host, Replicas};
use crate::client::Router;
use crate::model::{Epoch, ErrorCode, TableId};
use crate::proto::assign_tiering_request::Assignment;
use crate::runtime::now_ms;
use round::Round;

const RETRY_PAUSE: Duration = Duration::from_millis(500);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(15);

/// The tables that this server tiers.
#[derive(Default)]
pub struct Tierings(Mutex<HashMap<TableId, Running>>);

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
    pub(super) fn stop_all(&self) {
        self.0.lock().clear();
    }

    /// How far the stalest lake is behind; counted from its assignment until a round has succeeded.
    pub fn lag(&self) -> Duration {
        let oldest = self.0.lock().values().map(|running| running.fresh_at_ms.load(Relaxed)).min();
        Duration::from_millis(oldest.map_or(0, |at| (now_ms() - at).max(0) as u64))
    }
}

impl Replicas {
    pub fn assign_tiering(&self, router: &Arc<Router>, assignments: Vec<Assignment>) {
        let mut running = self.host.tierings.0.lock();
        running.retain(|table, running| {
            assignments.iter().any(|a| (a.table_id, a.epoch) == (*table, running.assignment.epoch))
        });
        for assignment in assignments {
            let start = || {
                let (table, epoch, fresh_at_ms) =
                    (assignment.table_id, assignment.epoch, Arc::new(AtomicI64::new(now_ms())));
                let (host, router, shared) = (self.host.clone(), router.clone(), fresh_at_ms.clone());
                let tiering = move |_: &mut _| Tiering {
                    host,
                    router,
                    table,
                    epoch,
                    fresh_at_ms: shared,
                    state: State::Due,
                    failures: 0,
                };
                Running { assignment, actor: Tiering::start_in_arbiter(&self.host.arbiters[0], tiering), fresh_at_ms }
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
    host: Arc<Host>,
    router: Arc<Router>,
    table: TableId,
    epoch: Epoch,
    fresh_at_ms: Arc<AtomicI64>,
    state: State,
    failures: u32,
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
        let (round, began_ms) = (
            Round { host: self.host.clone(), router: self.router.clone(), table: self.table, epoch: self.epoch },
            now_ms(),
        );
        ctx.spawn(self.host.lake.run(round.run()).into_actor(self).map(move |outcome, this, ctx| {
            let pause = match outcome {
                Ok(period) => {
                    this.failures = 0;
                    this.fresh_at_ms.store(began_ms, Relaxed);
                    period.saturating_sub(Duration::from_millis((now_ms() - began_ms).max(0) as u64))
                }
                Err(error) => {
                    if this.failures == 0 && error.code != ErrorCode::TableNotExist {
                        tracing::warn!(table = this.table, "tiering failed, and will be tried again: {error}");
                    }
                    this.failures += 1;
                    RETRY_PAUSE.saturating_mul(this.failures).min(RETRY_PAUSE_MAX)
                }
            };
            match this.state {
                State::Running { nudged: true } => this.begin_round(ctx),
                _ => this.state = State::Resting(ctx.run_later(pause, Self::begin_round)),
            }
        }));
    }
}
