//! Hands each input to the part that it is for, draws the consequences of faults, and steps the parts in order.

use std::ops::Range;

use super::assignment::Assignment;
use super::base::Base;
use super::context::{Context, LogTask, RoleTask, RowsTask, Task, mismatched};
use super::control::{self, Control};
use super::follower::Follower;
use super::jobs::{JobId, Outcome, Unflushed};
use super::leader::{self, Leader};
use super::ledger::Entry;
use super::log_keeper::LogKeeper;
use super::messages::{Answer, Attempt, Backlog, Effect, Input, Inspection, Link, News, Position, Request};
use super::permission::Allowance;
use super::promotion::ATTEMPTS;
use super::role::Role;
use super::rows_keeper::{self, RowsKeeper};
use super::store::{Settings, Store};
use super::upkeep::{self, Retention};
use crate::log::LogOps;
use crate::model::{BucketEpoch, Error, Offset, ReplicaReport, Result, bail, error};
use crate::rows::RowOps;
use crate::{Fault, FaultKind};

/// What a replica starts from.
#[derive(Default)]
pub struct Birth {
    pub entry: Option<Entry>,
    /// Whether the server has found files of it. Those beside a deletion stay until a coordinator removes them
    /// again, since the ledger may have lost a later order.
    pub has_files: bool,
    /// Its attempts to follow are numbered from here, which no earlier replica in this process may have reached.
    pub first_attempt: Attempt,
    /// Up to 1: the share of an interval after which a new leader's first snapshot is due. It keeps buckets that
    /// began together from uploading together.
    pub snapshot_phase: f64,
}

pub(super) struct Machine<S: Store> {
    pub base: Base<S>,
    pub role: Role<S>,
    control: Control<S>,
    /// Followers that asked before this replica had become their leader.
    early_followers: Vec<(Link<S>, Position)>,
    last_attempt: Attempt,
    snapshot_phase: f64,
    /// For starting over from a snapshot.
    restarts: Allowance,
    reported: Option<(BucketEpoch, ReplicaReport)>,
    /// With the snapshot that was newest then.
    backlog: (Backlog, Option<u64>),
}

impl<S: Store> Machine<S> {
    pub fn new(birth: Birth, settings: &Settings) -> Self {
        let has_data = birth.has_files || birth.entry.as_ref().is_some_and(|entry| entry.deleted_at_ms.is_none());
        let watermark = birth.entry.as_ref().map_or(0, |entry| entry.high_watermark);
        let order = birth.entry.map(|Entry { mut order, deleted_at_ms, .. }| {
            order.replicas.retain(|server| deleted_at_ms.is_none() || *server != settings.server);
            order
        });
        Self {
            base: Base {
                assignment: Assignment::new(settings.server, order),
                log: LogKeeper::new(has_data.then_some(watermark), settings.sync),
                rows: RowsKeeper::new(has_data),
            },
            role: Role::Idle,
            control: Control::new(),
            early_followers: Vec::new(),
            last_attempt: birth.first_attempt,
            snapshot_phase: birth.snapshot_phase,
            restarts: Allowance::default(),
            reported: None,
            backlog: Default::default(),
        }
    }

    pub fn handle(&mut self, input: Input<S>, cx: &mut Context<S>) {
        match self.on_input(input, cx) {
            Err(fault) if fault.kind == FaultKind::LogCorrupt && self.base.log.shed(self.base.archived_end(), cx) => {}
            Err(fault) => self.on_fault(fault, cx),
            Ok(()) => {}
        }
    }

    fn on_input(&mut self, input: Input<S>, cx: &mut Context<S>) -> Result<(), Fault> {
        let Self { base, role, .. } = self;
        match (input, &mut *role) {
            (Input::Request(caller, request), _) => return self.on_request(caller, request, cx),
            (Input::Done(job, outcome), _) => return self.on_done(job, outcome, cx),
            (Input::Tick, _) => self.on_tick(cx),
            (Input::Position(link, position), _) => self.on_position(link, position, cx),
            (Input::Fault(opening, fault), _) if opening == base.opening() => return fault.escalate(),
            (Input::IsrRefused(epoch, bucket_epoch), Role::Leading(leader)) if epoch == base.order().leader_epoch => {
                leader.on_isr_refused(bucket_epoch, cx)
            }
            (Input::Reconnected, Role::Following(follower)) => follower.on_reconnected(cx),
            (Input::CancelPromotion(epoch), Role::Promoting(_)) if epoch == base.order().leader_epoch => {
                base.rows.cancel_load(cx);
                role.abandon(error!(Unavailable, "the transition was cancelled"), base, cx);
            }
            (Input::ShedLog, _) => _ = base.log.shed(base.archived_end(), cx),
            (Input::YieldRows, _) if base.assignment.is_standby() => base.rows.close(Unflushed::Flush, cx),
            // What it was meant for is over.
            (
                Input::Fault(..)
                | Input::IsrRefused(..)
                | Input::Reconnected
                | Input::CancelPromotion(_)
                | Input::YieldRows,
                _,
            ) => {}
        }
        Ok(())
    }

    fn on_request(&mut self, caller: S::Caller, request: Request<S>, cx: &mut Context<S>) -> Result<(), Fault> {
        let Self { base, role, control, .. } = self;
        match (request, &mut *role) {
            (Request::Write(write), Role::Leading(leader)) => leader.on_write(caller, *write, base, cx)?,
            (Request::Read(read), Role::Leading(leader)) => leader.on_read(caller, read, base, cx)?,
            (Request::Freeze, Role::Leading(leader)) => cx.reply(caller, leader.frozen(base, cx).map(Answer::Frozen)),
            (Request::Write(_) | Request::Read(_) | Request::Freeze, _) => cx.reply(caller, Err(base.not_leader(cx))),
            (Request::Pull(link, attempt), Role::Leading(leader)) => {
                leader.on_pull(caller, (link, attempt), base, cx)?
            }
            (Request::Pull(..), _) => cx.reply(caller, Ok(Answer::Update(None))),
            (Request::Tail(shared), Role::Leading(leader)) => {
                let tail = leader.tail_to_share(shared, base).map(|tail| (tail, base.opening()));
                cx.reply(caller, Ok(Answer::Tail(tail)))
            }
            (Request::Tail(_), _) => cx.reply(caller, Ok(Answer::Tail(None))),
            (Request::Update(update), Role::Following(follower)) => follower.on_update(caller, update),
            (Request::Update(_) | Request::Ping, _) => cx.reply(caller, Ok(Answer::Done)),
            (Request::ConfirmEpoch(epoch), _) => {
                cx.reply(caller, control::confirm_epoch(epoch, base, cx).map(|()| Answer::Done))
            }
            (Request::Order(table, order), _) => control.on_order(caller, (table, *order), role, base, cx),
            (Request::Promote(epoch), _) => control.on_promote(caller, epoch, role, base, cx),
            (Request::Stop(stop), _) => control.on_stop(caller, stop, role, base, cx),
            (Request::Close, _) => control.on_close(caller, role, base, cx),
            (Request::Describe(epoch, damage), _) => control.on_describe(caller, (epoch, damage), role, base, cx),
            (Request::Inspect, _) => {
                let inspection = self.inspect(cx);
                cx.reply(caller, inspection)
            }
            (Request::InspectLog(span), _) => cx.reply(caller, self.inspect_log(span, cx)),
        }
        Ok(())
    }

    fn on_position(&mut self, link: Link<S>, position: Position, cx: &mut Context<S>) {
        let epoch = self.base.assignment.known().map(|order| order.leader_epoch);
        match &mut self.role {
            Role::Leading(leader) if epoch == Some(position.leader_epoch) => {
                leader.on_position(link, position, &self.base, cx)
            }
            _ if epoch > Some(position.leader_epoch) => {
                let over = error!(FencedLeaderEpoch, "leader epoch {} is over", position.leader_epoch);
                leader::tell(link.stream, &position, News::Refused(over), cx);
            }
            _ if position.start => {
                self.early_followers.retain(|(early, _)| early.follower != link.follower);
                self.early_followers.push((link, position));
            }
            _ => {}
        }
    }

    fn inspect(&mut self, cx: &Context<S>) -> Result<Answer<S>> {
        let Self { base, role, .. } = self;
        let (Some(order), Some(log)) = (base.assignment.in_force().cloned(), base.log.settled()) else {
            return Err(base.not_leader(cx));
        };
        if base.rows.is_busy(cx) {
            bail!(Unavailable, "server {} is loading the bucket's rows", cx.server());
        }
        let (log, opening) = (log.whole_from()..base.log.committed_end(), base.opening());
        let rows = role.rows(base).map(|rows| rows.store.reader());
        Ok(Answer::Inspection(Box::new(Inspection { order, log, rows, opening })))
    }

    fn inspect_log(&self, span: Range<Offset>, cx: &Context<S>) -> Result<Answer<S>> {
        let log = self.base.log.settled().ok_or_else(|| self.base.not_leader(cx))?;
        Ok(leader::log_view(log.read(span.start, span.end)?, None, &self.base))
    }

    fn on_done(&mut self, job: JobId, outcome: Outcome<S>, cx: &mut Context<S>) -> Result<(), Fault> {
        let Self { base, role, control, .. } = self;
        let Some(task) = cx.jobs.finish(job) else { return Ok(()) };
        match (task, outcome) {
            (Task::Unwatched, _) => {}
            (Task::RecordOrder, Outcome::Done(recorded)) => {
                control.on_recorded(job, recorded.map_err(Error::from), base, cx)
            }
            (Task::End(_), Outcome::Done(done)) => {
                control.ending.as_mut().expect("only an ending has such jobs").on_done(done.map_err(Error::from), cx)
            }
            (Task::Log(task), outcome) => {
                if let Err(fault) = base.log.on_done(task, outcome, cx) {
                    if let Some(ending) = control.ending.as_mut().filter(|_| task == LogTask::Sync) {
                        ending.sync_failure = Some(fault.cause.clone());
                    }
                    self.lose_log(fault, cx);
                } else if task == LogTask::Roll {
                    self.trim(cx);
                }
            }
            (Task::Rows(RowsTask::Flush), Outcome::Reached(flushed)) => {
                if let (Some(rows), Ok(flushed)) = (role.rows(base), flushed) {
                    rows.notes.flushed = flushed;
                    self.trim(cx);
                }
            }
            (Task::Rows(RowsTask::FindTiered), Outcome::Entries(page)) => {
                let lifecycle = base.order().lifecycle;
                if let Some(rows) = role.rows(base) {
                    rows.on_page(page, &lifecycle, cx);
                }
            }
            (Task::Rows(task), outcome) => base.rows.on_done(task, outcome, &base.log, &base.assignment, cx)?,
            (Task::Role(task), outcome) => match role {
                Role::Leading(leader) => leader.on_done((job, task), outcome, base, cx)?,
                Role::Promoting(promotion) => promotion.on_done(task, outcome, base, &mut self.restarts, cx)?,
                Role::Following(_) if task == RoleTask::FollowerPause => {}
                _ => unreachable!("{task:?} has outlived its role"),
            },
            (task, _) => mismatched(task),
        }
        Ok(())
    }

    fn lose_log(&mut self, fault: Fault, cx: &mut Context<S>) {
        let cause = fault.cause.clone();
        self.base.log.fail(fault, cx);
        self.role.fail(cause, &mut self.base, cx);
    }

    /// A standby tries again and again to have its rows. A promotion has only so many attempts.
    fn on_fault(&mut self, fault: Fault, cx: &mut Context<S>) {
        if fault.ruins_log() {
            return self.lose_log(fault, cx);
        }
        let Self { base, role, .. } = self;
        match role {
            Role::Leading(_) => role.fail(fault.cause.clone(), base, cx),
            Role::Promoting(promotion) => {
                promotion.failed_attempts += 1;
                if promotion.failed_attempts == ATTEMPTS {
                    role.fail(fault.cause.clone().context(format_args!("recovery failed {ATTEMPTS} times")), base, cx);
                }
            }
            Role::Idle | Role::Following(_) => {}
        }
        match fault.kind {
            FaultKind::RowsCorrupt => {
                tracing::error!(bucket = %cx.id, "the rows are damaged, and will be rebuilt: {fault}");
                base.rows.distrust();
            }
            FaultKind::RowsStopped => {
                base.rows.reopen();
                base.rows.set_back(fault.cause, cx);
            }
            _ => base.rows.set_back(fault.cause, cx),
        }
    }

    fn on_tick(&mut self, cx: &mut Context<S>) {
        let Self { base, role, .. } = self;
        if self.control.ending.is_some() {
            return;
        }
        base.log.on_tick(cx);
        match role {
            Role::Leading(leader) => leader.on_tick(base, cx),
            Role::Following(follower) => {
                follower.on_tick(base, cx);
                if let Some(log) = base.log.settled().filter(|_| !base.assignment.is_standby()) {
                    base.rows.discard_if_useless(rows_keeper::worth_replaying_from(&base.assignment.order, log), cx);
                }
            }
            Role::Idle | Role::Promoting(_) => {}
        }
        if let Some(retention) = self.retention(cx) {
            retention.seal(&mut self.base.log, cx);
        }
        let awaited_flush = self.trim(cx);
        if let Some(rows) = self.role.rows(&mut self.base) {
            upkeep::maybe_flush(rows, cx);
            rows.await_flush(awaited_flush, cx);
            rows.on_tick();
        }
        self.note_backlog(cx);
    }

    /// `None` while rows that are on their way may need any of the log, or the clock may be wrong.
    fn retention(&self, cx: &Context<S>) -> Option<Retention> {
        let Base { assignment, log, rows } = &self.base;
        let is_awaited = assignment.is_standby() && assignment.has_rows() && rows.is_closed() && !rows.lacks_room();
        if rows.is_busy(cx) || is_awaited || matches!(self.role, Role::Promoting(_)) || !cx.env.is_time_confirmed {
            return None;
        }
        Some(Retention::of(&assignment.order, assignment.table()?, log.settled()?, cx))
    }

    /// Gives how far the rows have yet to be flushed for more of the log to go.
    fn trim(&mut self, cx: &mut Context<S>) -> Option<Offset> {
        let flushed = self.role.peek_rows(&self.base).map(|rows| rows.notes.flushed);
        self.retention(cx)?.trim(&mut self.base.log, flushed, cx)
    }

    fn note_backlog(&mut self, cx: &mut Context<S>) {
        let (Base { assignment, log, rows }, (before, newest_before)) = (&self.base, self.backlog);
        let newest = assignment.order.snapshots.last();
        let takes_snapshots = self.role.is_leading() && assignment.has_rows() && !assignment.order.lifecycle.historical;
        let is_waiting = takes_snapshots && newest.map_or(0, |snapshot| snapshot.offset) < log.high_watermark();
        let newest = newest.map(|snapshot| snapshot.id);
        let since = before.unsnapshotted_since.filter(|_| newest == newest_before).unwrap_or(cx.env.now);
        let lag = log.high_watermark().saturating_sub(rows.applied_offset());
        let backlog = Backlog {
            standby_lag: if assignment.is_standby() { lag } else { 0 },
            unsnapshotted_since: is_waiting.then_some(since),
        };
        self.backlog = (backlog, newest);
        if backlog != before {
            cx.emit(Effect::Backlog(backlog));
        }
    }

    pub fn flush(&mut self, cx: &mut Context<S>) {
        match &mut self.control.ending {
            Some(ending) => ending.step(&mut self.base, cx),
            // Each fault closes something or starts a pause, so this ends.
            None => {
                while let Err(fault) = self.step(cx) {
                    self.on_fault(fault, cx);
                }
            }
        }
        self.control.answer(&mut self.role, &mut self.base, cx);
        self.check_invariants(cx);
        if !self.control.ending.as_ref().is_some_and(|ending| ending.is_over()) {
            self.report(cx);
        }
    }

    fn step(&mut self, cx: &mut Context<S>) -> Result<(), Fault> {
        let Self { base, role, .. } = self;
        if let (Role::Idle, Some(leader), Some(_)) = (&role, base.assignment.other_leader(), base.log.settled()) {
            *role = Role::Following(Follower::new(leader));
            self.early_followers.retain(|(_, position)| position.leader_epoch > base.order().leader_epoch);
        }
        if let Role::Following(follower) = role {
            follower.step(base, &mut self.last_attempt, cx);
        }
        base.log.mend(&base.assignment, cx);
        if base.log.awaits_reset() && !base.rows.erase(cx) {
            return Ok(());
        }
        base.log.step(base.archived_end(), cx);
        if !role.is_leading() {
            base.log.maybe_sync(cx);
            // It may let the rows begin, and they may let it end.
            self.step_promotion(cx)?;
            self.step_rows(cx)?;
            self.step_promotion(cx)?;
            self.step_rows(cx)?;
        }
        if let Role::Leading(leader) = &mut self.role {
            leader.step(&mut self.base, cx)?;
        }
        let lifecycle = self.base.assignment.in_force().map(|order| order.lifecycle);
        if let Some(lifecycle) = lifecycle.filter(|lifecycle| lifecycle.historical)
            && let Some(rows) = self.role.rows(&mut self.base)
        {
            rows.step_cleanup(&lifecycle, cx);
        }
        Ok(())
    }

    fn step_rows(&mut self, cx: &mut Context<S>) -> Result<(), Fault> {
        let (need, Base { assignment, log, rows }) = (self.role.need(&self.base), &mut self.base);
        rows.set_urgent(matches!(self.role, Role::Promoting(_)), cx);
        rows.step(need, log, assignment, cx)
    }

    fn step_promotion(&mut self, cx: &mut Context<S>) -> Result<(), Fault> {
        let Self { base, role, .. } = self;
        let Role::Promoting(promotion) = role else { return Ok(()) };
        if let Some(cause) = base.log.failure().filter(|_| !base.log.is_being_mended(cx)) {
            role.fail(cause.clone(), base, cx);
        } else if let Some(pending) = promotion.step(base, cx)? {
            // The operator has accepted what it took to get here, and no damage that is met later.
            base.log.salvages.forfeit(&base.assignment.order);
            self.restarts.forfeit(&base.assignment.order);
            let leader = Role::Leading(Box::new(Leader::new(pending, self.snapshot_phase, base, cx)));
            if let Role::Promoting(promotion) = std::mem::replace(role, leader) {
                cx.reply(promotion.caller, Ok(Answer::Done));
            }
            for (link, position) in std::mem::take(&mut self.early_followers) {
                self.on_position(link, position, cx);
            }
        }
        Ok(())
    }

    /// In every build: applied <= committed <= end.
    fn check_invariants(&mut self, cx: &Context<S>) {
        let (high_watermark, is_leading) = (self.base.log.high_watermark(), self.role.is_leading());
        if let Some(end) = self.base.log.open().map(LogOps::end) {
            assert!(high_watermark <= end, "{}: {high_watermark} is committed, and the log ends at {end}", cx.id);
        }
        if let Some(applied) = self.role.rows(&mut self.base).map(|rows| rows.applied_offset()) {
            let holds = if is_leading { applied == high_watermark } else { applied <= high_watermark };
            assert!(holds, "{}: the rows are at {applied}, and {high_watermark} is committed", cx.id);
        }
    }

    fn report(&mut self, cx: &mut Context<S>) {
        let Some(order) = self.base.assignment.known().filter(|_| self.base.log.exists()) else { return };
        let report = (order.bucket_epoch, self.role.report(&self.base));
        if self.reported.as_ref() != Some(&report) {
            // Ahead of the replies, so that whoever gets one finds it known.
            cx.out.insert(0, Effect::Report(Box::new((order.clone(), report.1.clone()))));
            self.reported = Some(report);
        }
    }
}
