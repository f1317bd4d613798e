//! A leader's uploads of its log. What is new goes into an object that the server's buckets share. Once there is enough
//! of it, or it is old, it becomes a segment of the bucket's own, which the coordinator is told of. Replicas trim, and
//! readers read, only what an order then names.

use std::time::Duration;

use crate::Fault;
use crate::archive::{self, Commit, Span};
use crate::log::LogOps;
use crate::model::{Archive, BucketEpoch, LeaderEpoch, Offset};
use crate::replica::base::Base;
use crate::replica::context::{Context, RoleTask, Task, mismatched};
use crate::replica::jobs::{Job, Outcome, Tail};
use crate::replica::store::Store;

/// It bounds how many shared objects a restore has to read.
const SHARED_MS_MAX: f64 = 3_600_000.0;
/// So much is worth a request of its own, and is then uploaded only once.
const OWN_SEGMENT_BYTES: u64 = 4 << 20;
const LOCAL_SEGMENTS_AT_ONCE: usize = 256;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const TASK: Task = Task::Role(RoleTask::Archive);

pub struct Archiving {
    stage: Stage,
    /// Segments are uploaded until the archive gets here.
    wanted_end: Offset,
    /// The last request to flush, and where the log ended when it came.
    flush: (BucketEpoch, Offset),
    shared_ms_max: i64,
    has_failed: bool,
}

#[derive(Clone, Copy)]
enum Stage {
    Idle,
    Uploading,
    Resting,
    Committing(Commit),
    RestingBeforeCommit(Commit),
    /// Until an order shows it.
    Committed(Commit),
}

/// `None` while the log may yet lose more, after an election that accepted loss.
fn archive_and_era<S: Store>(base: &Base<S>) -> Option<(Archive, LeaderEpoch)> {
    base.order().lifecycle.archive.zip(base.order().forced_epoch).filter(|_| !base.order().accept_loss)
}

impl Archiving {
    /// `phase`, up to 1, keeps buckets that began together from uploading together.
    pub fn new(phase: f64) -> Self {
        let shared_ms_max = (SHARED_MS_MAX * phase) as i64;
        Self { stage: Stage::Idle, wanted_end: 0, flush: Default::default(), shared_ms_max, has_failed: false }
    }

    pub fn on_tick<S: Store>(&mut self, base: &Base<S>, cx: &Context<S>) {
        let Some((archive, _)) = archive_and_era(base).filter(|_| cx.settings.uploads_log) else { return };
        let (log, committed_end) = (base.log.held(), base.log.committed_end());
        let sealed_end = log.sealed().last().map_or(log.start(), |(end, _)| end);
        let waiting_since_ms = archive.last_time_ms.max(log.segment_time_ms().unwrap_or(0));
        let is_old = cx.env.wall_ms - waiting_since_ms >= self.shared_ms_max;
        self.wanted_end = self.wanted_end.max(if is_old { committed_end } else { sealed_end.min(committed_end) });
    }

    pub fn step<S: Store>(&mut self, base: &Base<S>, cx: &mut Context<S>) {
        let Some((archive, era)) = archive_and_era(base) else { return };
        let (log, committed_end) = (base.log.held(), base.log.committed_end());
        if archive.flush > self.flush.0 {
            self.flush = (archive.flush, log.end());
        }
        match self.stage {
            Stage::Committed(Commit { span, flushed, .. })
                if (archive.era, archive.end) >= (span.era, span.end)
                    && (flushed == BucketEpoch::ZERO || archive.flush != flushed) => {}
            Stage::Idle => {}
            _ => return,
        }
        self.stage = Stage::Idle;
        let can_flush = archive.flush != BucketEpoch::ZERO && committed_end >= self.flush.1;
        let wanted_end = self.wanted_end.max(if can_flush { self.flush.1 } else { 0 });
        // Even an empty segment shows a restore which era counts.
        if archive.end < wanted_end || (archive.era != era && (cx.settings.uploads_log || can_flush)) {
            self.stage = Stage::Uploading;
            let tail = tail(archive.end.max(log.start()), era, base);
            let last_time_ms = if tail.start == log.end() { log.summary().last_time_ms } else { archive.last_time_ms };
            let summary = crate::log::LogSummary { last_time_ms, ..log.summary().clone() };
            cx.start(TASK, Job::UploadSegment(tail, summary));
        } else if can_flush {
            let Archive { end, last_epoch: epoch, last_time_ms, .. } = archive;
            self.commit(Span { start: end, end, epoch, era, last_time_ms }, base, cx);
        }
    }

    fn commit<S: Store>(&mut self, span: Span, base: &Base<S>, cx: &mut Context<S>) {
        let (order, log, (request, flushed_end)) = (base.order(), base.log.held(), self.flush);
        let time_before_ms = Some(log.time_before_start_ms()).filter(|time_ms| *time_ms > 0);
        let commit = Commit {
            leader_epoch: order.leader_epoch,
            span,
            restart_after_ms: archive::adjoining(order, log)
                .is_none()
                .then(|| time_before_ms.unwrap_or(cx.env.wall_ms)),
            flushed: if span.end >= flushed_end { request } else { BucketEpoch::ZERO },
        };
        self.stage = Stage::Committing(commit);
        cx.start(TASK, Job::CommitSegment(commit));
    }

    pub fn on_done<S: Store>(&mut self, outcome: Outcome<S>, base: &Base<S>, cx: &mut Context<S>) -> Result<(), Fault> {
        match (self.stage, outcome) {
            (Stage::Uploading, Outcome::Archived(Ok(span))) => self.commit(span, base, cx),
            (Stage::Uploading, Outcome::Archived(Err(fault))) => {
                self.rest(Stage::Resting, &fault, cx);
                return fault.escalate();
            }
            (Stage::Resting, Outcome::Done(_)) => self.stage = Stage::Idle,
            (Stage::Committing(commit), Outcome::Done(Ok(()))) => {
                (self.stage, self.has_failed) = (Stage::Committed(commit), false)
            }
            // Retried for as long as this replica leads, so that no segments pile up while no coordinator answers.
            (Stage::Committing(commit), Outcome::Done(Err(fault))) => {
                self.rest(Stage::RestingBeforeCommit(commit), &fault, cx)
            }
            (Stage::RestingBeforeCommit(commit), Outcome::Done(_)) => {
                self.stage = Stage::Committing(commit);
                cx.start(TASK, Job::CommitSegment(commit));
            }
            _ => mismatched(TASK),
        }
        Ok(())
    }

    fn rest<S: Store>(&mut self, stage: Stage, fault: &Fault, cx: &mut Context<S>) {
        if !std::mem::replace(&mut self.has_failed, true) {
            tracing::debug!(bucket = %cx.id, "a segment is not archived yet: {fault}");
        }
        self.stage = stage;
        cx.start(TASK, Job::Wait(RETRY_PAUSE));
    }

    /// What is to go into a shared object, whose last piece of this bucket was `shared`.
    pub fn share<S: Store>(&mut self, shared: Option<Span>, base: &Base<S>) -> Option<Tail<S>> {
        let ((archive, era), log) = (archive_and_era(base)?, base.log.held());
        let (uploaded_end, is_free) = match self.stage {
            Stage::Committing(commit) | Stage::RestingBeforeCommit(commit) | Stage::Committed(commit) => {
                (Some(commit.span.end), false)
            }
            _ => (Some(archive.end).filter(|end| archive.era == era && *end >= log.start()), true),
        };
        let shared_end = shared.filter(|span| span.era == era).map_or(0, |span| span.end);
        let tail = uploaded_end.map(|end| tail(end.max(shared_end).max(log.start()), era, base));
        let is_small = |tail: &Tail<S>| match &tail.reads[..] {
            [] => true,
            [only] => S::Log::backlog_bytes(only) < OWN_SEGMENT_BYTES,
            _ => false,
        };
        if is_free && !tail.as_ref().is_some_and(is_small) {
            self.wanted_end = base.log.committed_end();
            return None;
        }
        tail.filter(|tail| !tail.reads.is_empty())
    }
}

fn tail<S: Store>(start: Offset, era: LeaderEpoch, base: &Base<S>) -> Tail<S> {
    let (log, end) = (base.log.held(), base.log.committed_end());
    let starts = [start].into_iter().chain(log.sealed().map(|(end, _)| end).filter(|next| *next > start));
    let reads = starts.take_while(|from| *from < end).take(LOCAL_SEGMENTS_AT_ONCE).map(|from| log.plan_read(from, end));
    Tail { start, reads: reads.collect(), era }
}
