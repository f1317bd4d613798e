//! The replica's rows: loaded and kept up with the committed log for a standby or a coming leader, and closed for
//! anyone else.
//!
//! Loading looks for rows that the log continues: those on disk, or else the newest whole snapshot, or else none, if
//! the log or the lake is complete.

use std::time::Duration;

use super::assignment::Assignment;
use super::context::{Context, RowsTask, Task, mismatched};
use super::jobs::{Job, Outcome, Source, Unflushed};
use super::log_keeper::LogKeeper;
use super::messages::Effect;
use super::open_rows::{Notes, OpenRows};
use super::store::{LogRead, Memtables, SpaceFor, Store};
use crate::archive;
use crate::log::{LogOps, Outline};
use crate::model::{BucketState, Error, ErrorCode, Offset, Result, SnapshotRef, error};
use crate::rows::{Applied, RowOps, Stamp};
use crate::{Fault, FaultKind};

const INLINE_REPLAY_BYTES: usize = 1 << 20;
const REPLAY_BYTES: usize = 4 << 20;
const PAUSE_WHILE_OVER_BUDGET: Duration = Duration::from_millis(50);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const URGENT_RETRY_PAUSE: Duration = Duration::from_millis(100);

enum Slot<S: Store> {
    Closed,
    /// A job is opening, closing or deleting them.
    Changing,
    /// It is yet to be seen whether the log continues them.
    Unchecked(OpenRows<S>),
    Open(OpenRows<S>),
    /// A job is replaying into them or counting them.
    Lent {
        notes: Notes,
        applied: Offset,
    },
    Led,
}

#[derive(Clone, Copy, PartialEq)]
enum Files {
    Absent,
    /// With how far they reached when they were closed, if that is known.
    Present(Option<Offset>),
    /// They have failed a checksum, or belong to a log that was given up.
    Suspect,
}

/// What the replica's role needs of the rows.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Need {
    Promotion,
    /// `heard` says whether the leader has told it the high watermark.
    Standby {
        heard: bool,
    },
    /// Nobody else leads, so this replica may be the next to.
    Undecided,
    Nothing,
}

/// How far the present attempt to load has got.
#[derive(Default)]
struct Search {
    has_tried_local: bool,
    passed_snapshots: Vec<u64>,
    /// The rows being opened are empty.
    is_blank: bool,
}

pub(super) struct RowsKeeper<S: Store> {
    slot: Slot<S>,
    files: Files,
    search: Search,
    /// The next rows to be opened.
    download: Option<S::Download>,
    /// They are to be closed as soon as no job has them.
    must_close: bool,
    is_urgent: bool,
    /// The log's closings when the rows were last checked against it.
    checked_at: u64,
    /// Only a tail is left to replay.
    pub is_caught_up: bool,
    pub trouble: Option<Error>,
    pub broken_snapshots: Vec<u64>,
    /// Counts the times that the rows have been closed.
    pub closings: u64,
}

/// Remote storage may have days of log, but older rows than this are sooner rebuilt from a snapshot, or from the lake.
pub(super) fn worth_replaying_from(order: &BucketState, log: &impl LogOps) -> Offset {
    let oldest_snapshot = order.snapshots.first().map_or(0, |snapshot| snapshot.offset);
    let base = if order.lifecycle.historical { order.lifecycle.tiered_offset } else { oldest_snapshot };
    base.clamp(archive::log_start(order, log), log.start())
}

fn is_fetching(task: Task) -> bool {
    matches!(task, Task::Rows(RowsTask::ReadManifest(_) | RowsTask::Download(_)))
}

/// These read through a handle of their own, while the rows stay in use.
fn is_reading(task: Task) -> bool {
    matches!(task, Task::Rows(RowsTask::Warm | RowsTask::Flush | RowsTask::FindTiered))
}

impl<S: Store> RowsKeeper<S> {
    pub fn new(may_have_files: bool) -> Self {
        Self {
            slot: Slot::Closed,
            files: if may_have_files { Files::Present(None) } else { Files::Absent },
            search: Search::default(),
            download: None,
            must_close: false,
            is_urgent: false,
            checked_at: 0,
            is_caught_up: false,
            trouble: None,
            broken_snapshots: Vec::new(),
            closings: 0,
        }
    }

    /// Rows that the log is known to continue.
    pub fn usable(&mut self, log: &LogKeeper<S>) -> Option<&mut OpenRows<S>> {
        match &mut self.slot {
            Slot::Open(rows) if !self.must_close && self.checked_at == log.closings => Some(rows),
            _ => None,
        }
    }

    pub fn peek(&self) -> Option<&OpenRows<S>> {
        match &self.slot {
            Slot::Open(rows) | Slot::Unchecked(rows) => Some(rows),
            _ => None,
        }
    }

    pub fn applied_offset(&self) -> Offset {
        match &self.slot {
            Slot::Lent { applied, .. } => *applied,
            _ => self.peek().map_or(0, OpenRows::applied_offset),
        }
    }

    pub fn is_busy(&self, cx: &Context<S>) -> bool {
        matches!(self.slot, Slot::Changing | Slot::Lent { .. }) || cx.runs_any(is_fetching)
    }

    pub fn lacks_room(&self) -> bool {
        self.trouble.as_ref().is_some_and(|trouble| trouble.code == ErrorCode::DiskFull)
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.slot, Slot::Closed)
    }

    pub fn hand_to_leader(&mut self) -> OpenRows<S> {
        let Slot::Open(rows) = std::mem::replace(&mut self.slot, Slot::Led) else {
            unreachable!("a promotion ends with its rows open")
        };
        self.is_caught_up = true;
        self.trouble = None;
        rows
    }

    pub fn take_from_leader(&mut self, rows: OpenRows<S>) {
        self.slot = Slot::Open(rows);
    }

    pub fn distrust(&mut self) {
        self.files = Files::Suspect;
        self.must_close = true;
    }

    /// RocksDB takes writes again only after it has been reopened.
    pub fn reopen(&mut self) {
        self.must_close = true;
    }

    /// The snapshot from which the log is about to start over.
    pub fn start_from(&mut self, download: S::Download) {
        self.download = Some(download);
    }

    /// Ends the present attempt, and pauses before the next.
    pub fn set_back(&mut self, cause: Error, cx: &mut Context<S>) {
        if self.trouble.as_ref() != Some(&cause) {
            tracing::warn!(bucket = %cx.id, "the rows cannot be recovered yet: {cause}");
        }
        self.trouble = Some(cause);
        self.search = Search::default();
        let pause = if self.is_urgent { URGENT_RETRY_PAUSE } else { RETRY_PAUSE };
        cx.start(Task::Rows(RowsTask::Pause), Job::Wait(pause));
    }

    /// Says whether a promotion is waiting.
    pub fn set_urgent(&mut self, is_urgent: bool, cx: &mut Context<S>) {
        if std::mem::replace(&mut self.is_urgent, is_urgent) != is_urgent {
            cx.emit(Effect::Urgent(is_urgent));
        }
    }

    pub fn is_pausing(&self, cx: &Context<S>) -> bool {
        cx.is_running(Task::Rows(RowsTask::Pause))
    }

    pub fn end_pause(&mut self, cx: &mut Context<S>) {
        cx.cancel(|task| task == Task::Rows(RowsTask::Pause));
    }

    /// Only fetching is ever cancelled: work on the local files runs to its end.
    pub fn cancel_load(&mut self, cx: &mut Context<S>) {
        cx.cancel(is_fetching);
    }

    /// Those that are no longer kept are forgotten.
    pub fn note_broken(&mut self, snapshot: SnapshotRef, cause: &Error, order: &BucketState, cx: &Context<S>) {
        tracing::warn!(bucket = %cx.id, "snapshot {} cannot be used: {cause}", snapshot.id);
        self.broken_snapshots.retain(|id| *id != snapshot.id && order.snapshots.iter().any(|kept| kept.id == *id));
        self.broken_snapshots.push(snapshot.id);
    }

    /// The part of the log from which rows may be brought up to date. Replaying across lost changes gives wrong
    /// rows, so only a forced leader does it, and only where no snapshot has them. A historical bucket always does,
    /// like the lake that it stands on.
    fn replayable<'a>(&self, log: &'a S::Log, assignment: &Assignment) -> Outline<'a> {
        let order = &assignment.order;
        let limit = if order.lifecycle.historical {
            0
        } else if assignment.may_lose_data() {
            let whole = order.snapshots.iter().rfind(|snapshot| !self.broken_snapshots.contains(&snapshot.id));
            whole.map_or(0, |snapshot| snapshot.offset)
        } else {
            Offset::MAX
        };
        let mut outline = log.outline();
        // Rows that are being replayed go on, even if newer snapshots come meanwhile.
        let is_replaying = matches!(self.slot, Slot::Open(_));
        let start = if is_replaying { archive::log_start(order, log) } else { worth_replaying_from(order, log) };
        outline.start = start.max(log.summary().lost.end_up_to(limit));
        outline
    }

    /// Whether the rows may have been replayed across lost changes since they were last counted.
    pub fn owes_recount(&self, log: &S::Log, assignment: &Assignment) -> bool {
        log.summary().lost.end_up_to(Offset::MAX) > worth_replaying_from(&assignment.order, log)
            && assignment.may_lose_data()
            && self.peek().is_none_or(|rows| !rows.notes.is_recounted)
    }

    /// Takes a step toward having no files, and says whether that is so. A log is replaced only then: its rows may
    /// have changes that the new log has lost, and nothing would show that after a crash.
    pub fn erase(&mut self, cx: &mut Context<S>) -> bool {
        cx.cancel(is_fetching);
        self.close(Unflushed::Drop, cx);
        if self.is_closed() && self.files != Files::Absent && !self.is_pausing(cx) {
            self.delete(cx);
        }
        self.is_erased()
    }

    pub fn is_erased(&self) -> bool {
        self.is_closed() && self.files == Files::Absent
    }

    /// Takes a step toward being closed for good, and says whether that is so.
    pub fn shut(&mut self, unflushed: Unflushed, cx: &mut Context<S>) -> bool {
        cx.cancel(is_fetching);
        self.close(unflushed, cx);
        self.is_closed()
    }

    pub fn close(&mut self, unflushed: Unflushed, cx: &mut Context<S>) {
        match std::mem::replace(&mut self.slot, Slot::Changing) {
            Slot::Open(rows) | Slot::Unchecked(rows) => {
                cx.cancel(is_reading);
                cx.start(Task::Rows(RowsTask::Close), Job::CloseRows(rows.store, unflushed));
                self.is_caught_up = false;
                self.closings += 1;
            }
            other => self.slot = other,
        }
    }

    fn delete(&mut self, cx: &mut Context<S>) {
        self.slot = Slot::Changing;
        cx.start(Task::Rows(RowsTask::Delete), Job::DeleteRows);
    }

    /// Frees the space of closed rows that are of no more use, or that the disk needs.
    pub fn discard_if_useless(&mut self, log_start: Offset, cx: &mut Context<S>) {
        let is_useless = match self.files {
            Files::Absent => false,
            Files::Present(reach) => {
                reach.is_some_and(|offset| offset < log_start) || cx.check_space(SpaceFor::Standby).is_err()
            }
            Files::Suspect => true,
        };
        if is_useless && self.is_closed() && !self.is_busy(cx) {
            self.delete(cx);
        }
    }

    /// An error ends the present attempt.
    pub fn step(
        &mut self,
        need: Need,
        log: &mut LogKeeper<S>,
        assignment: &Assignment,
        cx: &mut Context<S>,
    ) -> Result<(), Fault> {
        match need {
            Need::Promotion => cx.cancel(|task| task == Task::Rows(RowsTask::Warm)),
            Need::Standby { .. } | Need::Undecided => {}
            Need::Nothing => {
                self.cancel_load(cx);
                self.close(Unflushed::Flush, cx);
                self.search = Search::default();
                self.download = None;
                self.trouble = None;
                self.broken_snapshots.clear();
            }
        }
        if self.must_close {
            self.close(if self.files == Files::Suspect { Unflushed::Drop } else { Unflushed::Flush }, cx);
            self.must_close = matches!(self.slot, Slot::Lent { .. });
        }
        if log.settled().is_none() {
            return Ok(());
        }
        self.check(log, assignment, cx);
        let is_wanted = matches!(need, Need::Promotion | Need::Standby { .. });
        if !is_wanted || self.is_pausing(cx) || cx.runs_any(is_fetching) || cx.is_running(Task::Rows(RowsTask::Warm)) {
            return Ok(());
        }
        match self.slot {
            Slot::Closed => self.load(log.held(), assignment, cx),
            Slot::Open(_) => self.catch_up(need, log, assignment, cx),
            _ => Ok(()),
        }
    }

    /// Closes rows that the log does not continue. A trim, a cut and placeholders can each bring that about.
    fn check(&mut self, log: &mut LogKeeper<S>, assignment: &Assignment, cx: &mut Context<S>) {
        if self.peek().is_none() {
            return;
        }
        let outline = self.replayable(log.held(), assignment);
        let (mut rows, is_new) = match std::mem::replace(&mut self.slot, Slot::Changing) {
            Slot::Unchecked(rows) => (rows, true),
            Slot::Open(rows) => (rows, false),
            _ => unreachable!("the rows are at hand"),
        };
        let lifecycle = assignment.order.lifecycle;
        if std::mem::take(&mut self.search.is_blank) && lifecycle.historical {
            let offset = if outline.reaches(lifecycle.tiered_offset) { lifecycle.tiered_offset } else { outline.start };
            rows.store.skip_to(Applied { offset, epoch: outline.epoch_at(offset), rows: 0 });
        }
        let Applied { offset, epoch, .. } = rows.store.applied();
        if !outline.continues(offset, epoch) {
            self.slot = Slot::Unchecked(rows);
            return self.close(Unflushed::Drop, cx);
        }
        if is_new || self.checked_at != log.closings {
            self.checked_at = log.closings;
            self.search = Search::default();
            rows.notes.is_recounted = false;
            log.raise_watermark(offset);
        }
        assert!(offset <= log.high_watermark(), "the rows are at {offset}, past the high watermark");
        // Applying never reads, so otherwise a standby's first writes as leader would wait for every index.
        if is_new && !self.is_urgent && offset > 0 {
            cx.start(Task::Rows(RowsTask::Warm), Job::Warm(rows.store.reader()));
        }
        self.slot = Slot::Open(rows);
    }

    fn load(&mut self, log: &S::Log, assignment: &Assignment, cx: &mut Context<S>) -> Result<(), Fault> {
        let (outline, order) = (self.replayable(log, assignment), &assignment.order);
        let is_candidate = |snapshot: &&SnapshotRef| {
            outline.reaches(snapshot.offset) && !self.search.passed_snapshots.contains(&snapshot.id)
        };
        let source = if let Some(download) = self.download.take() {
            Source::Snapshot(download)
        } else if matches!(self.files, Files::Present(_)) && !self.search.has_tried_local {
            Source::Local
        } else if order.lifecycle.historical {
            Source::Empty
        } else if let Some(&snapshot) = order.snapshots.iter().rfind(is_candidate) {
            cx.start(Task::Rows(RowsTask::ReadManifest(snapshot)), Job::ReadManifest(snapshot));
            return Ok(());
        } else if outline.start == 0 {
            Source::Empty
        } else {
            let start = outline.start;
            return Err(error!(
                Storage,
                "the log is whole from offset {start}, and no whole snapshot reaches that far"
            )
            .into());
        };
        self.search.has_tried_local = true;
        self.search.is_blank = matches!(source, Source::Empty);
        self.slot = Slot::Changing;
        let task = if matches!(source, Source::Local) { RowsTask::OpenLocal } else { RowsTask::Replace };
        cx.start(Task::Rows(task), Job::OpenRows(source));
        Ok(())
    }

    fn catch_up(
        &mut self,
        need: Need,
        keeper: &LogKeeper<S>,
        assignment: &Assignment,
        cx: &mut Context<S>,
    ) -> Result<(), Fault> {
        let (log, end) = (keeper.held(), keeper.committed_end());
        let owes_recount = self.owes_recount(log, assignment);
        let Slot::Open(rows) = &mut self.slot else { unreachable!("only open rows catch up") };
        let stamp = Stamp::of(assignment.table().expect("rows are wanted only under an order in force"));
        if rows.applied_offset() < end {
            if cx.env.memtables == Memtables::OverBudget {
                cx.start(Task::Rows(RowsTask::Pause), Job::Wait(PAUSE_WHILE_OVER_BUDGET));
                return Ok(());
            }
            let (from, read) = (rows.applied_offset(), log.plan_read(rows.applied_offset().max(log.start()), end));
            self.is_caught_up &= from >= log.start() && S::Log::backlog_bytes(&read) <= 4 * REPLAY_BYTES as u64;
            if need != Need::Promotion && !self.is_caught_up {
                cx.check_space(SpaceFor::standby_at(cx.env.format_level))?;
            }
            if from < log.start() {
                let read = archive::plan_read(&assignment.order, log, from, log.start());
                let read = read.ok_or_else(|| error!(Storage, "the changes from offset {from} are lost"))?;
                rows.notes.unflushed_bytes += INLINE_REPLAY_BYTES;
                let rows = self.lend(cx);
                cx.start(Task::Rows(RowsTask::Replay), Job::ReplayArchived { rows, stamp, read });
                return Ok(());
            }
            let cached = self.is_caught_up.then(|| log.read_cached(&read, INLINE_REPLAY_BYTES)).flatten();
            // A failure is met again, and dealt with, by the job.
            if cached.is_some_and(|batches| rows.apply(stamp, &batches).is_ok()) {
                self.trouble = None;
            }
        }
        if rows.applied_offset() < end {
            let read = log.plan_read(rows.applied_offset(), end);
            self.replay(stamp, read, cx);
        } else if owes_recount {
            let rows = self.lend(cx);
            cx.start(Task::Rows(RowsTask::Recount), Job::Recount(rows));
        } else {
            self.is_caught_up |= need == Need::Standby { heard: true };
        }
        Ok(())
    }

    fn replay(&mut self, stamp: Stamp, read: LogRead<S>, cx: &mut Context<S>) {
        let (rows, size_bytes) = (self.lend(cx), S::Log::backlog_bytes(&read).min(REPLAY_BYTES as u64));
        if let Slot::Lent { notes, .. } = &mut self.slot {
            notes.unflushed_bytes += size_bytes as usize;
        }
        cx.start(Task::Rows(RowsTask::Replay), Job::Replay { rows, stamp, read, max_bytes: REPLAY_BYTES });
    }

    fn lend(&mut self, cx: &mut Context<S>) -> S::Rows {
        let Slot::Open(OpenRows { store, notes }) = std::mem::replace(&mut self.slot, Slot::Changing) else {
            unreachable!("only open rows are lent")
        };
        // What the job writes is not noted, so a page that is being read could take it for tiered.
        cx.cancel(is_reading);
        self.slot = Slot::Lent { notes, applied: store.applied().offset };
        store
    }

    /// An error ends the present attempt.
    pub fn on_done(
        &mut self,
        task: RowsTask,
        outcome: Outcome<S>,
        log: &LogKeeper<S>,
        assignment: &Assignment,
        cx: &mut Context<S>,
    ) -> Result<(), Fault> {
        if matches!(task, RowsTask::OpenLocal | RowsTask::Replace | RowsTask::Close | RowsTask::Delete) {
            self.slot = Slot::Closed;
        }
        match (task, outcome) {
            (RowsTask::Pause | RowsTask::Warm, Outcome::Done(_)) => {}
            (RowsTask::OpenLocal, Outcome::Rows(Err(fault))) if fault.kind == FaultKind::RowsCorrupt => {
                tracing::warn!(bucket = %cx.id, "rebuilding the rows: {fault}");
            }
            (RowsTask::OpenLocal | RowsTask::Replace, Outcome::Rows(opened)) => {
                if self.files == Files::Absent || (task == RowsTask::Replace && opened.is_ok()) {
                    self.files = Files::Present(None);
                }
                // Whatever the kind, a replacement that does not open uses up an attempt.
                if let Some(rows) = opened.map_err(|fault| Fault::new(FaultKind::Other, fault.cause))? {
                    self.slot = Slot::Unchecked(OpenRows::new(rows));
                    self.trouble = None;
                }
            }
            (RowsTask::ReadManifest(snapshot), Outcome::Manifest(Ok(point))) => match log
                .settled()
                .map(|log| self.replayable(log, assignment))
            {
                Some(log) if log.continues(point.applied.offset, point.applied.epoch) => {
                    cx.start(Task::Rows(RowsTask::Download(snapshot)), Job::Download(snapshot));
                }
                Some(log) if log.reaches(snapshot.offset) => {
                    self.pass_over(snapshot, &error!(Damaged, "it is not part of this log's history"), assignment, cx)
                }
                // The log has changed meanwhile, so the choice is made again.
                _ => {}
            },
            (RowsTask::Download(_), Outcome::Download(Ok(download))) => self.download = Some(download),
            (RowsTask::ReadManifest(snapshot), Outcome::Manifest(Err(fault)))
            | (RowsTask::Download(snapshot), Outcome::Download(Err(fault))) => match fault.kind {
                FaultKind::SnapshotCorrupt => self.pass_over(snapshot, &fault.cause, assignment, cx),
                _ => return Err(fault),
            },
            (RowsTask::Replay | RowsTask::Recount, Outcome::RowsBack(store, outcome)) => {
                let Slot::Lent { mut notes, .. } = std::mem::replace(&mut self.slot, Slot::Changing) else {
                    unreachable!("rows have come back that were not lent")
                };
                notes.is_recounted |= task == RowsTask::Recount && outcome.is_ok();
                self.slot = Slot::Open(OpenRows { store, notes });
                match outcome {
                    Ok(()) => self.trouble = None,
                    // The log was cut under the read, so what it met proves nothing.
                    Err(fault) if fault.ruins_log() && self.checked_at != log.closings => {}
                    // Remote storage lacks some of the log, so only newer rows than these can be of use.
                    Err(fault) if fault.kind == FaultKind::SnapshotCorrupt => {
                        self.must_close = true;
                        return Err(fault);
                    }
                    Err(fault) => return Err(fault),
                }
            }
            (RowsTask::Close, Outcome::Reached(reach)) => {
                if let Files::Present(known) = &mut self.files {
                    *known = reach.ok();
                }
            }
            (RowsTask::Delete, Outcome::Done(deleted)) => {
                deleted?;
                self.files = Files::Absent;
                self.search = Search::default();
            }
            (task, _) => mismatched(task),
        }
        Ok(())
    }

    fn pass_over(&mut self, snapshot: SnapshotRef, cause: &Error, assignment: &Assignment, cx: &Context<S>) {
        self.search.passed_snapshots.push(snapshot.id);
        self.note_broken(snapshot, cause, &assignment.order, cx);
    }
}
