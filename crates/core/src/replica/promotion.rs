//! Becoming leader: have the rows reach the high watermark, stage the rest of the log as pending, and only then take
//! the role. A failure or a cancellation leaves no partial leader.
//!
//! A log that lacks the end of the archive starts over from there. After an operator has accepted loss, one that does not lead up to the newest whole snapshot starts over from
//! there. It is given up only for a snapshot that has been downloaded and checked.

use super::base::Base;
use super::context::{Context, RoleTask, Task, mismatched};
use super::jobs::{Job, Outcome, SnapshotPoint};
use super::log_keeper::Rework;
use super::permission::{Allowance, Permission};
use super::store::Store;
use crate::archive;
use crate::log::{LogOps, LogSummary};
use crate::model::{Archive, BucketEpoch, BucketState, Offset, Result, SnapshotRef, error};
use crate::rows::Pending;
use crate::{Fault, FaultKind};

pub(super) const ATTEMPTS: u32 = 5;
const TAIL_BYTES_AT_ONCE: usize = 4 << 20;

pub(super) struct Promotion<S: Store> {
    pub caller: S::Caller,
    pub failed_attempts: u32,
    stage: Stage<S>,
}

enum Stage<S: Store> {
    /// With the snapshots that have turned out to be broken, and the one being downloaded.
    CheckLog {
        passed: Vec<u64>,
        point: Option<SnapshotPoint>,
    },
    CatchUp,
    Staging {
        pending: Pending<S::Permit>,
        start: Offset,
        end: Offset,
    },
}

impl<S: Store> Promotion<S> {
    pub fn new(caller: S::Caller) -> Self {
        Self { caller, failed_attempts: 0, stage: Stage::CheckLog { passed: Vec::new(), point: None } }
    }

    pub fn is_log_final(&self) -> bool {
        !matches!(self.stage, Stage::CheckLog { .. })
    }

    /// Gives the batches above the high watermark once the replica is ready to lead.
    pub fn step(&mut self, base: &mut Base<S>, cx: &mut Context<S>) -> Result<Option<Pending<S::Permit>>, Fault> {
        if base.log.settled().is_none() || base.rows.is_pausing(cx) || cx.runs_any(|task| matches!(task, Task::Role(_)))
        {
            return Ok(None);
        }
        if let Stage::CheckLog { passed, .. } = &self.stage {
            let (order, log_end) = (base.order(), base.log.held().end());
            if let Some(archive) = archive_to_follow(order, base.log.held()) {
                cx.start(Task::Role(RoleTask::ReadArchiveEnd), Job::ReadArchiveEnd(archive));
                return Ok(None);
            }
            match order.snapshots.iter().rfind(|snapshot| !passed.contains(&snapshot.id)) {
                Some(&snapshot) if order.accept_loss => {
                    cx.start(Task::Role(RoleTask::ReadManifest(snapshot)), Job::ReadManifest(snapshot));
                    return Ok(None);
                }
                Some(SnapshotRef { offset, .. }) if *offset > log_end => {
                    let cause = error!(Damaged, "the log ends at offset {log_end}, before the snapshot at {offset}");
                    return Err(Fault::new(FaultKind::LogCorrupt, cause));
                }
                _ => self.stage = Stage::CatchUp,
            }
        }
        if !has_caught_up(base) {
            return Ok(None);
        }
        // What has been staged is of use only while it follows the rows.
        let high_watermark = base.log.high_watermark();
        if !matches!(self.stage, Stage::Staging { start, .. } if start == high_watermark) {
            self.stage = Stage::Staging { pending: Pending::default(), start: high_watermark, end: high_watermark };
        }
        let Stage::Staging { pending, end, .. } = &mut self.stage else { unreachable!("it has just been made so") };
        match base.log.held().read(*end, Offset::MAX)? {
            Some(read) => {
                cx.start(Task::Role(RoleTask::ReadTail), Job::ReadLog { read, max_bytes: TAIL_BYTES_AT_ONCE });
                Ok(None)
            }
            None => Ok(Some(std::mem::take(pending))),
        }
    }

    pub fn on_done(
        &mut self,
        task: RoleTask,
        outcome: Outcome<S>,
        base: &mut Base<S>,
        restarts: &mut Allowance,
        cx: &mut Context<S>,
    ) -> Result<(), Fault> {
        match (task, outcome, &mut self.stage) {
            (RoleTask::ReadTail, Outcome::Batches(batches), Stage::Staging { pending, end, .. }) => {
                for batch in batches? {
                    assert_eq!(batch.header.base_offset, *end, "the tail must follow the rows");
                    *end = batch.header.end_offset();
                    pending.push(batch, None);
                }
            }
            (RoleTask::ReadArchiveEnd, Outcome::Summary(summary), Stage::CheckLog { .. }) => {
                let permission = Permission::to_follow_archive(base.order(), cx.server());
                base.log.request(Rework::Reset(summary?, permission));
            }
            (RoleTask::ReadManifest(snapshot), Outcome::Manifest(Ok(mut found)), Stage::CheckLog { point, passed }) => {
                let (log, applied) = (base.log.held().outline(), found.applied);
                let archive = base.order().lifecycle.archive.filter(|archive| archive.end > 0);
                if applied.offset < log.start || log.continues(applied.offset, applied.epoch) {
                    self.stage = Stage::CatchUp;
                } else if archive.is_some_and(|archive| !archive::is_continued_by(&archive, &found.log)) {
                    passed.push(snapshot.id);
                    let cause = error!(Damaged, "it is not part of the archive's history");
                    base.rows.note_broken(snapshot, &cause, &base.assignment.order, cx);
                } else {
                    // The changelog before the gap stays readable.
                    let gap = archive.map_or(0..0, |archive| archive.end..applied.offset);
                    found.log = LogSummary { lost: found.log.lost.with(gap), ..found.log };
                    *point = Some(found);
                    cx.start(Task::Role(RoleTask::Download(snapshot)), Job::Download(snapshot));
                }
            }
            (RoleTask::Download(_), Outcome::Download(Ok(download)), Stage::CheckLog { point, .. }) => {
                let SnapshotPoint { applied, log } = point.take().expect("a download follows its manifest");
                let permission = restarts.take(base.order(), cx.server());
                let permission =
                    permission.ok_or_else(|| error!(Storage, "the leave to give up the log has been used"))?;
                tracing::warn!(bucket = %cx.id, "starting over from the snapshot at offset {}", applied.offset);
                base.rows.start_from(download);
                base.log.request(Rework::Reset(log, permission));
                self.stage = Stage::CatchUp;
            }
            (RoleTask::ReadManifest(snapshot), Outcome::Manifest(Err(fault)), Stage::CheckLog { passed, .. })
            | (RoleTask::Download(snapshot), Outcome::Download(Err(fault)), Stage::CheckLog { passed, .. }) => {
                if fault.kind != FaultKind::SnapshotCorrupt {
                    return Err(fault);
                }
                passed.push(snapshot.id);
                base.rows.note_broken(snapshot, &fault.cause, &base.assignment.order, cx);
            }
            (task, ..) => mismatched(task),
        }
        Ok(())
    }
}

/// A bucket that comes back after a drop must not gain a tail that some old replica still has.
fn archive_to_follow(order: &BucketState, log: &impl LogOps) -> Option<Archive> {
    order.lifecycle.archive.filter(|archive| {
        let has_stale_tail =
            order.accept_loss && archive.is_final && archive.flush == BucketEpoch::ZERO && log.end() > archive.end;
        has_stale_tail || (archive.end > log.start() && !archive::is_continued_by(archive, log.summary()))
    })
}

fn has_caught_up<S: Store>(base: &mut Base<S>) -> bool {
    let order = &base.assignment.order;
    // After a forced election, no other log counts.
    if order.isr.len() == 1 && (order.accept_loss || !order.below_min_in_sync()) {
        base.log.raise_watermark(base.log.stored_end());
    }
    let high_watermark = base.log.high_watermark();
    let has_applied = !base.assignment.has_rows()
        || (!base.rows.owes_recount(base.log.held(), &base.assignment)
            && base.rows.usable(&base.log).is_some_and(|rows| rows.applied_offset() == high_watermark));
    has_applied && base.log.stored_end() >= high_watermark
}
