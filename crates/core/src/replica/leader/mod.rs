//! Leading: wait for the high watermark, apply, answer. Rows are applied before the high watermark is published, so
//! whatever has been acknowledged or seen in the changelog can be looked up.
//!
//! An error from here is a grave fault, which ends the role.

mod archiving;
mod feeds;
mod gate;
mod line;
mod pipeline;
mod reads;
mod snapshots;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use archiving::Archiving;
use feeds::Feeds;
pub(super) use feeds::tell;
use gate::{Asked, Gate, Question};
use line::{Line, Verdict};
use pipeline::Pipeline;
use reads::Reads;
pub(super) use reads::log_view;
use snapshots::Snapshots;

use super::base::Base;
use super::context::{Context, RoleTask, Task, mismatched};
use super::jobs::{Job, JobId, Outcome, Tail};
use super::leadership::Leadership;
use super::messages::{Acks, Answer, Attempt, Effect, Link, Position, Read, Receipt, Write};
use super::open_rows::OpenRows;
use super::store::{Listener, Store};
use crate::archive::Span;
use crate::control::Frozen;
use crate::log::LogOps;
use crate::model::{BucketEpoch, Error, Result, Stage, Table, bail, error};
use crate::rows::{Pending, Stamp};
use crate::{Fault, FaultKind};

const PAUSE_WHILE_STALLED: Duration = Duration::from_millis(5);
const PAUSE_WITHOUT_SPACE: Duration = Duration::from_millis(250);
/// How long a leader that is stepping down waits for its last writes to commit.
const DRAIN_LIMIT: Duration = Duration::from_millis(100);

pub(super) struct Leader<S: Store> {
    pipeline: Pipeline<S>,
    line: Line<S>,
    /// Writes that wait for the high watermark, by end offset.
    uncommitted: VecDeque<(Receipt, S::Caller)>,
    gate: Gate<S>,
    reads: Reads<S>,
    feeds: Feeds<S>,
    snapshots: Snapshots,
    archiving: Archiving,
    /// Orders to step down that have yet to be confirmed.
    stepping_down: Vec<S::Caller>,
}

impl<S: Store> Leader<S> {
    /// `snapshot_phase` is the share of an interval after which the first snapshot is due.
    pub fn new(pending: Pending<S::Permit>, snapshot_phase: f64, base: &mut Base<S>, cx: &Context<S>) -> Self {
        let rows = base.assignment.has_rows().then(|| base.rows.hand_to_leader());
        let (order, log_end) = (base.order().clone(), base.log.held().end());
        tracing::debug!(bucket = %cx.id, epoch = %order.leader_epoch, "leading from offset {log_end}");
        let table = base.assignment.table().expect("only an order in force makes a leader").clone();
        let rules =
            Leadership::new(cx.server(), order, log_end, base.log.high_watermark(), cx.settings.lag_limit, cx.env.now);
        Self {
            pipeline: Pipeline { table, rules, pending, rows },
            line: Line::new(),
            uncommitted: VecDeque::new(),
            gate: Gate::new(),
            reads: Reads::new(),
            feeds: Feeds::new(),
            snapshots: Snapshots::new(
                cx.env.wall_ms + cx.settings.snapshot_interval.mul_f64(snapshot_phase).as_millis() as i64,
            ),
            archiving: Archiving::new(snapshot_phase),
            stepping_down: Vec::new(),
        }
    }

    pub fn resign(mut self, base: &mut Base<S>, cx: &mut Context<S>) {
        let not_leader = base.not_leader(cx);
        let unknown =
            error!(RequestTimedOut, "the leader changed before the write was committed; its outcome is unknown");
        self.confirm_step_down(cx);
        cx.refuse(self.uncommitted.into_iter().map(|(_, caller)| caller), &unknown);
        self.line.refuse_all(&not_leader, cx);
        self.gate.refuse_all(&not_leader, cx);
        self.reads.refuse_all(&not_leader, cx);
        // It may yet recover in this leader epoch.
        if base.assignment.failure.is_some() {
            self.feeds.refuse_all(&not_leader, cx);
            base.assignment.unsettled_at = self.pipeline.rules.unsettled_at();
        }
        self.feeds.retain(|_| false, cx);
        if let Some(rows) = self.pipeline.rows {
            base.rows.take_from_leader(rows);
        }
    }

    pub fn rows(&self) -> Option<&OpenRows<S>> {
        self.pipeline.rows.as_ref()
    }

    pub fn rows_mut(&mut self) -> Option<&mut OpenRows<S>> {
        self.pipeline.rows.as_mut()
    }

    /// A new order has come in the same leader epoch.
    pub fn on_order(&mut self, table: Arc<Table>, base: &Base<S>, cx: &mut Context<S>) {
        self.pipeline.table = table;
        self.pipeline.rules.on_state(base.order().clone(), cx.env.now);
        self.feeds.retain(|follower| base.order().replicas.contains(&follower), cx);
    }

    /// The order has already stopped reads and writes. Confirming can wait for those in flight.
    pub fn step_down(&mut self, caller: S::Caller, cx: &mut Context<S>) {
        self.stepping_down.push(caller);
        if self.pipeline.pending.size_bytes() == 0 {
            self.confirm_step_down(cx);
        } else {
            cx.start(Task::Role(RoleTask::DrainLimit), Job::Wait(DRAIN_LIMIT));
        }
    }

    fn confirm_step_down(&mut self, cx: &mut Context<S>) {
        self.stepping_down.drain(..).for_each(|caller| cx.reply(caller, Ok(Answer::Lane(None))));
    }

    pub fn on_write(
        &mut self,
        caller: S::Caller,
        write: Write<S>,
        base: &mut Base<S>,
        cx: &mut Context<S>,
    ) -> Result<(), Fault> {
        self.line.join(caller, write);
        self.advance_line(base, cx)
    }

    fn advance_line(&mut self, base: &mut Base<S>, cx: &mut Context<S>) -> Result<(), Fault> {
        while let Some(verdict) = self.line.advance(&mut self.pipeline, base, cx) {
            self.settle(verdict, base, cx)?;
        }
        Ok(())
    }

    fn settle(
        &mut self,
        Verdict { caller, acks, outcome }: Verdict<S>,
        base: &Base<S>,
        cx: &mut Context<S>,
    ) -> Result<(), Fault> {
        match outcome {
            Ok(receipt) if acks == Acks::All => {
                let place = self.uncommitted.partition_point(|(waiting, _)| waiting.offsets.end <= receipt.offsets.end);
                self.uncommitted.insert(place, (receipt, caller));
            }
            Ok(receipt) => cx.reply(caller, Ok(Answer::Written(receipt))),
            Err(Fault { cause, .. }) if !cause.code.is_retriable() => {
                let refusal = Question::Refusal { error: cause, judged_at: base.log.held().end() };
                self.ask((caller, refusal), base, cx)?;
            }
            Err(fault) => {
                cx.reply(caller, Err(fault.cause.clone()));
                fault.escalate()?;
            }
        }
        Ok(())
    }

    pub fn on_read(
        &mut self,
        caller: S::Caller,
        read: Read<S>,
        base: &Base<S>,
        cx: &mut Context<S>,
    ) -> Result<(), Fault> {
        self.ask((caller, Question::Read(read)), base, cx)
    }

    fn ask(&mut self, asked: Asked<S>, base: &Base<S>, cx: &mut Context<S>) -> Result<(), Fault> {
        let admitted = self.gate.admit(asked, &self.pipeline.rules, base, cx);
        self.serve(admitted, base, cx)
    }

    /// Each is answered, even after one has met a fault.
    fn serve(
        &mut self,
        admitted: impl IntoIterator<Item = Asked<S>>,
        base: &Base<S>,
        cx: &mut Context<S>,
    ) -> Result<(), Fault> {
        let mut outcome = Ok(());
        for asked in admitted {
            outcome = outcome.and(self.reads.serve(asked, &self.pipeline, base, cx));
        }
        outcome
    }

    pub fn on_position(&mut self, link: Link<S>, position: Position, base: &Base<S>, cx: &mut Context<S>) {
        self.feeds.on_position(link, position, &mut self.pipeline.rules, base, cx);
    }

    pub fn on_pull(
        &mut self,
        caller: S::Caller,
        pull: (Link<S>, Attempt),
        base: &Base<S>,
        cx: &mut Context<S>,
    ) -> Result<(), Fault> {
        self.feeds.on_pull(caller, pull, &self.pipeline.pending, base, cx)
    }

    pub fn on_isr_refused(&mut self, bucket_epoch: BucketEpoch, cx: &Context<S>) {
        self.pipeline.rules.on_ineligible(bucket_epoch, cx.env.now);
    }

    /// Every later order is frozen too, and whoever could lead next has cut any tail of its own. So no later
    /// leader's log can end anywhere else.
    pub fn frozen(&self, base: &Base<S>, cx: &Context<S>) -> Result<Frozen> {
        let (stage, log) = (base.order().lifecycle.stage, base.log.held());
        if base.order().step_down {
            return Err(base.not_leader(cx));
        }
        if stage == Stage::Open || base.log.high_watermark() < log.end() || !self.pipeline.rules.rivals_agree() {
            bail!(Unavailable, "bucket {} is not frozen yet, or its replicas have yet to agree", cx.id.bucket);
        }
        let writers = log.summary().writers.remembered().collect();
        Ok(Frozen { final_offset: log.end(), sealed: stage == Stage::Sealed, writers })
    }

    pub fn tail_to_share(&mut self, shared: Option<Span>, base: &Base<S>) -> Option<Tail<S>> {
        self.archiving.share(shared, base)
    }

    pub fn on_tick(&mut self, base: &Base<S>, cx: &mut Context<S>) {
        self.archiving.on_tick(base, cx);
        self.feeds.forget_closed(&mut self.pipeline.rules, cx);
        self.pipeline.rules.refresh_liveness(cx.env.is_live);
        self.uncommitted.retain(|(_, caller)| !caller.is_gone());
        self.line.forget_abandoned();
        self.gate.forget_abandoned();
        self.reads.forget_abandoned(cx);
        if let Some(rows) = &self.pipeline.rows {
            self.snapshots.on_tick(rows, base, cx);
        }
    }

    pub fn on_done(
        &mut self,
        (job, task): (JobId, RoleTask),
        outcome: Outcome<S>,
        base: &Base<S>,
        cx: &mut Context<S>,
    ) -> Result<(), Fault> {
        match (task, outcome) {
            (RoleTask::ApplyPause, _) => Ok(()),
            (RoleTask::DrainLimit, _) => {
                self.confirm_step_down(cx);
                Ok(())
            }
            (RoleTask::Fetch, outcome) => match self.line.on_fetched(outcome, &mut self.pipeline, base) {
                Some(verdict) => self.settle(verdict, base, cx),
                None => Ok(()),
            },
            (RoleTask::Confirm, Outcome::Done(confirmed)) => {
                let admitted = self.gate.on_confirmed(confirmed.map_err(Error::from), cx);
                self.serve(admitted, base, cx)
            }
            (RoleTask::Lookup, Outcome::Values(read)) => self.reads.on_read(job, read, &mut self.pipeline, base, cx),
            (RoleTask::Ship(follower), outcome) => self.feeds.on_done(follower, outcome, base, cx),
            (RoleTask::Snapshot, outcome) => self.snapshots.on_done(outcome, base, cx),
            (RoleTask::Archive, outcome) => self.archiving.on_done(outcome, base, cx),
            (task, _) => mismatched(task),
        }
    }

    /// Advances the high watermark, and does all that follows from it.
    pub fn step(&mut self, base: &mut Base<S>, cx: &mut Context<S>) -> Result<(), Fault> {
        self.advance_line(base, cx)?;
        base.log.maybe_sync(cx);
        if let Some(proposal) = self.pipeline.rules.propose(cx.env.now) {
            cx.emit(Effect::Propose(proposal));
        }
        self.commit(base, cx)?;
        self.acknowledge(base, cx);
        self.feeds.announce(base, cx);
        self.archiving.step(base, cx);
        let admitted = self.gate.release(&self.pipeline.rules, base, cx);
        self.serve(admitted, base, cx)
    }

    fn commit(&mut self, base: &mut Base<S>, cx: &mut Context<S>) -> Result<(), Fault> {
        let Pipeline { table, rules, pending, rows } = &mut self.pipeline;
        let committed = rules.advance(base.log.stored_end(), cx.env.now);
        let last = pending.below(committed).next_back().filter(|_| !cx.is_running(Task::Role(RoleTask::ApplyPause)));
        let Some(end) = last.map(|batch| batch.header.end_offset()) else { return Ok(()) };
        match rows.as_mut().map_or(Ok(()), |rows| rows.apply(Stamp::of(table), pending.below(end))) {
            Ok(()) => {
                pending.release(end);
                base.log.raise_watermark(end);
                self.reads.wake_sleepers(cx);
            }
            Err(fault) if fault.is_grave() => return Err(fault),
            // The batches stay pending, which pushes back on writers.
            Err(fault) => {
                let pause =
                    if fault.kind == FaultKind::RowsStalled { PAUSE_WHILE_STALLED } else { PAUSE_WITHOUT_SPACE };
                cx.start(Task::Role(RoleTask::ApplyPause), Job::Wait(pause));
            }
        }
        Ok(())
    }

    fn acknowledge(&mut self, base: &Base<S>, cx: &mut Context<S>) {
        // Below the minimum the watermark is frozen, so waiting would be in vain.
        if base.order().below_min_in_sync() && !self.uncommitted.is_empty() {
            let too_few =
                error!(NotEnoughReplicasAfterAppend, "too few replicas of bucket {} stayed in sync", cx.id.bucket);
            cx.refuse(self.uncommitted.drain(..).map(|(_, caller)| caller), &too_few);
        }
        let high_watermark = base.log.high_watermark();
        while let Some((receipt, caller)) =
            self.uncommitted.pop_front_if(|(first, _)| first.offsets.end <= high_watermark)
        {
            cx.reply(caller, Ok(Answer::Written(receipt)));
        }
        if self.pipeline.pending.size_bytes() == 0 {
            self.confirm_step_down(cx);
        }
    }
}
