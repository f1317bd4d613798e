//! The replica's log and its high watermark: opening, group commit, rolling, trimming, and cutting or replacing.
//!
//! The high watermark falls only here, and only with a [`Permission`].

use std::time::{Duration, Instant};

use super::assignment::Assignment;
use super::context::{Context, LogTask, Task, mismatched};
use super::jobs::{Job, Outcome};
use super::ledger::Line;
use super::messages::Effect;
use super::permission::{Allowance, Permission};
use super::store::{Store, SyncPolicy};
use crate::log::{LogOps, LogSummary};
use crate::model::{Error, FormatLevel, Offset, Remains, Result, error};
use crate::record::ChangeBatch;
use crate::{Fault, FaultKind};

/// With `log.sync=interval`, this much starts a sync before the next tick does.
const UNSYNCED_BYTES_MAX: usize = 4 << 20;
const REOPEN_PAUSE: Duration = Duration::from_secs(1);

enum Slot<L> {
    /// The replica has no files, and no order to have any.
    Absent,
    Closed,
    /// A job is opening or reworking it.
    Opening {
        may_lose: bool,
    },
    Open(L),
    Failed {
        retry_at: Instant,
    },
    /// Corrupt or poisoned, with what a survey has found.
    Damaged(Option<Result<Remains>>),
}

pub(super) enum Rework {
    Cut(Offset, Option<Permission>),
    Reset(LogSummary, Permission),
    Salvage(Permission),
}

pub(super) struct LogKeeper<S: Store> {
    slot: Slot<S::Log>,
    /// From when the log fails until it is open again.
    failure: Option<Fault>,
    /// It begins once no other job has the log.
    rework: Option<Rework>,
    sync: SyncPolicy,
    high_watermark: Offset,
    /// The high watermark in the ledger: a log that ends below it has lost committed records.
    recorded_watermark: Offset,
    synced_end: Offset,
    unsynced_bytes: usize,
    /// Why the last roll failed, until somebody who waited for it has been told.
    roll_failure: Option<Error>,
    pub salvages: Allowance,
    /// Counts the times that the log has been closed or rewritten.
    pub closings: u64,
}

impl<S: Store> LogKeeper<S> {
    /// `None` if the replica has no files.
    pub fn new(recorded_watermark: Option<Offset>, sync: SyncPolicy) -> Self {
        Self {
            slot: if recorded_watermark.is_some() { Slot::Closed } else { Slot::Absent },
            failure: None,
            rework: None,
            sync,
            high_watermark: recorded_watermark.unwrap_or(0),
            recorded_watermark: recorded_watermark.unwrap_or(0),
            synced_end: 0,
            unsynced_bytes: 0,
            roll_failure: None,
            salvages: Allowance::default(),
            closings: 0,
        }
    }

    pub fn exists(&self) -> bool {
        !matches!(self.slot, Slot::Absent)
    }

    pub fn create(&mut self) {
        if !self.exists() {
            self.slot = Slot::Closed;
        }
    }

    pub fn close(&mut self) {
        if let Slot::Open(_) = self.slot {
            self.slot = Slot::Closed;
        }
    }

    pub fn open(&self) -> Option<&S::Log> {
        match &self.slot {
            Slot::Open(log) => Some(log),
            _ => None,
        }
    }

    /// The log, unless it is about to be cut or replaced.
    pub fn settled(&self) -> Option<&S::Log> {
        self.open().filter(|_| self.rework.is_none())
    }

    /// For a leader, or a follower with an attempt under way. A log that fails or is reworked ends both.
    pub fn held(&self) -> &S::Log {
        self.settled().expect("a role is using a log that is not settled")
    }

    fn settled_mut(&mut self) -> Option<&mut S::Log> {
        match &mut self.slot {
            Slot::Open(log) if self.rework.is_none() => Some(log),
            _ => None,
        }
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref().map(|fault| &fault.cause)
    }

    pub fn is_damaged(&self) -> bool {
        self.failure.as_ref().is_some_and(Fault::ruins_log)
    }

    pub fn is_busy(&self, cx: &Context<S>) -> bool {
        cx.runs_any(|task| matches!(task, Task::Log(_)))
    }

    /// Whether a job is under way or due that may leave the log usable.
    pub fn is_being_mended(&self, cx: &Context<S>) -> bool {
        self.is_busy(cx) || self.rework.is_some()
    }

    pub fn awaits_reset(&self) -> bool {
        matches!(self.rework, Some(Rework::Reset(..)))
    }

    pub fn high_watermark(&self) -> Offset {
        self.high_watermark
    }

    pub fn recorded_watermark(&self) -> Offset {
        self.recorded_watermark
    }

    /// How far the log counts toward the high watermark.
    pub fn stored_end(&self) -> Offset {
        match self.open() {
            Some(log) if self.sync == SyncPolicy::Interval => log.end(),
            _ => self.synced_end,
        }
    }

    /// How far the log may be applied.
    pub fn committed_end(&self) -> Offset {
        self.high_watermark.min(self.stored_end())
    }

    pub fn raise_watermark(&mut self, offset: Offset) {
        let end = self.held().end();
        assert!(offset <= end, "offset {offset} is committed, and the log ends at {end}");
        self.high_watermark = self.high_watermark.max(offset);
    }

    pub fn request(&mut self, rework: Rework) {
        self.rework = Some(rework);
        self.closings += 1;
    }

    pub fn fail(&mut self, fault: Fault, cx: &mut Context<S>) {
        tracing::error!(bucket = %cx.id, "the log cannot be used: {fault}");
        let retry_at = cx.env.now + REOPEN_PAUSE;
        self.slot = if fault.ruins_log() { Slot::Damaged(None) } else { Slot::Failed { retry_at } };
        self.failure = Some(fault);
        self.rework = None;
        self.closings += 1;
    }

    /// Decides what becomes of a damaged log.
    pub fn mend(&mut self, assignment: &Assignment, cx: &mut Context<S>) {
        let (Slot::Damaged(surveyed), Some(order)) = (&self.slot, assignment.in_force()) else { return };
        if self.is_being_mended(cx) {
            return;
        }
        if let Some(permission) = Permission::to_discard_damaged(order, cx.server()) {
            tracing::warn!(bucket = %cx.id, "discarding the damaged log, to rebuild the replica");
            return self.request(Rework::Reset(LogSummary::default(), permission));
        }
        if !self.salvages.is_left(order, cx.server()) {
            return;
        }
        // A coordinator of the first release does not check the format.
        let allowed = match surveyed {
            _ if cx.env.format_level >= FormatLevel::SECOND => Ok(()),
            None => return self.survey(cx),
            Some(remains) => remains.clone().and_then(|remains| remains.check_format(cx.env.format_level)),
        };
        match (self.salvages.take(order, cx.server()), allowed) {
            (Some(permission), Ok(())) => {
                tracing::warn!(bucket = %cx.id, "salvaging the damaged log");
                self.request(Rework::Salvage(permission));
            }
            (_, Err(cause)) => self.fail(Fault::new(FaultKind::LogCorrupt, cause), cx),
            (None, Ok(())) => unreachable!("a salvage was left"),
        }
    }

    /// Starts a survey of damage that has had none, if no other job has the log.
    pub fn survey(&mut self, cx: &mut Context<S>) {
        if matches!(self.slot, Slot::Damaged(None)) && !self.is_being_mended(cx) {
            cx.start(Task::Log(LogTask::Survey), Job::Survey { committed_end: self.high_watermark });
        }
    }

    /// A survey that has failed is made again for the next who asks.
    pub fn remains(&mut self, cx: &Context<S>) -> Option<Remains> {
        let Slot::Damaged(surveyed) = &mut self.slot else { return None };
        if let Some(Err(error)) = surveyed.take_if(|remains| remains.is_err()) {
            tracing::warn!(bucket = %cx.id, "the damaged log cannot be surveyed: {error}");
        }
        surveyed.clone()?.ok()
    }

    pub fn step(&mut self, archived_end: Offset, cx: &mut Context<S>) {
        if self.is_busy(cx) {
            return;
        }
        if let Some(rework) = self.rework.take() {
            return self.begin(rework, cx);
        }
        match self.slot {
            Slot::Closed => {}
            Slot::Failed { retry_at } if cx.env.now >= retry_at => {}
            _ => return,
        }
        self.slot = Slot::Opening { may_lose: false };
        self.synced_end = 0;
        cx.start(Task::Log(LogTask::Open), Job::OpenLog { committed_end: self.high_watermark, archived_end });
    }

    fn begin(&mut self, rework: Rework, cx: &mut Context<S>) {
        let (kept_end, may_lose) = match &rework {
            Rework::Cut(end, permission) => (*end, permission.is_some()),
            Rework::Reset(..) => (0, true),
            Rework::Salvage(_) => (Offset::MAX, true),
        };
        assert!(may_lose || kept_end >= self.high_watermark, "a cut at {kept_end} would take committed records");
        // The ledger is lowered first, or a crash would make the cut look like damage.
        if kept_end < self.recorded_watermark {
            let from = std::mem::replace(&mut self.recorded_watermark, kept_end);
            cx.start(Task::Log(LogTask::LowerWatermark { from }), Job::Record(Line::HighWatermark(cx.id, kept_end)));
            self.rework = Some(rework);
            return;
        }
        self.high_watermark = self.high_watermark.min(kept_end);
        self.synced_end = 0;
        let job = match (rework, std::mem::replace(&mut self.slot, Slot::Opening { may_lose })) {
            (Rework::Cut(end, permission), Slot::Open(log)) => Job::Cut { log, end, permission },
            (Rework::Cut(..), _) => unreachable!("a failure of the log withdraws its cut"),
            (Rework::Reset(summary, permission), _) => Job::Reset(summary, permission),
            (Rework::Salvage(permission), _) => Job::Salvage { committed_end: self.high_watermark, permission },
        };
        cx.start(Task::Log(LogTask::Open), job);
    }

    /// An error means that the log cannot be used, whatever its kind.
    pub fn on_done(&mut self, task: LogTask, outcome: Outcome<S>, cx: &mut Context<S>) -> Result<(), Fault> {
        match (task, outcome) {
            (LogTask::LowerWatermark { from }, Outcome::Done(recorded)) => {
                recorded.inspect_err(|_| self.recorded_watermark = from)?
            }
            (LogTask::Open, Outcome::Log(opened)) => self.on_opened(opened?, cx)?,
            (LogTask::Survey, Outcome::Remains(remains)) => self.slot = Slot::Damaged(Some(remains)),
            (LogTask::Sync, Outcome::Reached(synced)) => self.synced_end = synced?,
            (LogTask::Roll, Outcome::Segment(Ok(segment))) => {
                if let Slot::Open(log) = &mut self.slot {
                    log.finish_roll(segment);
                }
            }
            (LogTask::Roll, Outcome::Segment(Err(fault))) => {
                tracing::debug!(bucket = %cx.id, "the segment stays unsealed: {fault}");
                self.roll_failure = Some(fault.cause.clone());
                fault.escalate()?
            }
            (LogTask::Trim, Outcome::Done(Ok(()))) => {}
            (LogTask::Trim, Outcome::Done(Err(fault))) => {
                tracing::warn!(bucket = %cx.id, "old segments stay on disk: {fault}");
                fault.escalate()?
            }
            (task, _) => mismatched(task),
        }
        Ok(())
    }

    fn on_opened(&mut self, log: S::Log, cx: &mut Context<S>) -> Result<(), Fault> {
        let end = log.end();
        if end < self.high_watermark && !matches!(self.slot, Slot::Opening { may_lose: true }) {
            let cause = error!(Damaged, "the log ends at offset {end}, but {} was committed", self.high_watermark);
            return Err(Fault::new(FaultKind::LogCorrupt, cause));
        }
        self.high_watermark = self.high_watermark.clamp(log.start(), end);
        if end < self.recorded_watermark {
            self.record(end, cx);
        }
        self.synced_end = end;
        self.slot = Slot::Open(log);
        self.failure = None;
        self.roll_failure = None;
        Ok(())
    }

    /// Whether a batch can be appended now. If not, a roll is under way, and the caller tries again after it.
    pub fn make_room(&mut self, cx: &mut Context<S>) -> Result<bool> {
        if cx.is_running(Task::Log(LogTask::Roll)) {
            return Ok(false);
        }
        let failure = self.roll_failure.take();
        if !self.held().is_segment_full() {
            return Ok(true);
        }
        if let Some(error) = failure {
            return Err(error);
        }
        cx.start(Task::Log(LogTask::Roll), Job::Roll(self.held().plan_roll()));
        Ok(false)
    }

    /// `changes` is for the metrics.
    pub fn append(&mut self, batch: &ChangeBatch, changes: u32, cx: &mut Context<S>) -> Result<()> {
        assert!(
            !cx.is_running(Task::Log(LogTask::Roll)),
            "a batch would be appended to a segment that is being sealed"
        );
        let log = self.settled_mut().expect("a role is using a log that is not settled");
        log.summary().check_next(&batch.header)?;
        log.append(batch)?;
        self.unsynced_bytes += batch.stored().len();
        cx.emit(Effect::Logged { size_bytes: batch.stored().len(), changes });
        Ok(())
    }

    pub fn maybe_sync(&mut self, cx: &mut Context<S>) {
        if self.rework.is_none() && (self.sync == SyncPolicy::Always || self.unsynced_bytes > UNSYNCED_BYTES_MAX) {
            self.sync(cx);
        }
    }

    /// One sync at a time: whatever is appended meanwhile shares the next.
    pub fn sync(&mut self, cx: &mut Context<S>) {
        if let Slot::Open(log) = &mut self.slot
            && log.end() > self.synced_end
            && !cx.is_running(Task::Log(LogTask::Sync))
        {
            cx.start(Task::Log(LogTask::Sync), Job::Sync(log.plan_sync()));
            self.unsynced_bytes = 0;
        }
    }

    pub fn on_tick(&mut self, cx: &mut Context<S>) {
        self.roll_failure = None;
        if let Some(log) = self.settled_mut() {
            if cx.env.is_time_confirmed {
                log.expire_writers(cx.env.wall_ms - cx.settings.writer_expiry.as_millis() as i64);
            }
            self.sync(cx);
            if self.durable_watermark() > self.recorded_watermark {
                self.record(self.durable_watermark(), cx);
            }
        }
    }

    /// What may go into the ledger.
    pub fn durable_watermark(&self) -> Offset {
        self.recorded_watermark.max(self.high_watermark.min(self.synced_end))
    }

    fn record(&mut self, watermark: Offset, cx: &mut Context<S>) {
        self.recorded_watermark = watermark;
        cx.start(Task::Unwatched, Job::Record(Line::HighWatermark(cx.id, watermark)));
    }

    /// Seals the last segment if it has begun to expire, so that a quiet log can be trimmed too.
    pub fn seal_if_older(&mut self, time_ms: i64, cx: &mut Context<S>) {
        if let Some(log) = self.settled().filter(|log| log.segment_time_ms().is_some_and(|first| first < time_ms))
            && !cx.is_running(Task::Log(LogTask::Roll))
        {
            cx.start(Task::Log(LogTask::Roll), Job::Roll(log.plan_roll()));
        }
    }

    /// Answers damage by dropping the sealed segments that remote storage has. Says whether there were any, or some
    /// are being dropped. Damage elsewhere is met again.
    pub fn shed(&mut self, archived_end: Offset, cx: &mut Context<S>) -> bool {
        let limit = archived_end.min(self.high_watermark);
        let archived = self.settled().and_then(|log| log.sealed().take_while(|(end, _)| *end <= limit).last());
        let Some((start, _)) = archived else { return false };
        tracing::warn!(bucket = %cx.id, "the log is damaged, so remote storage serves it below offset {start}");
        self.closings += 1;
        self.trim(start, cx);
        true
    }

    pub fn trim(&mut self, start: Offset, cx: &mut Context<S>) {
        if let Some(log) = self.settled_mut().filter(|_| !cx.is_running(Task::Log(LogTask::Trim))) {
            cx.start(Task::Log(LogTask::Trim), Job::Trim(log.plan_trim(start)));
        }
    }
}
