//! A bucket's changelog in remote storage.
//!
//! Leaders upload only what is committed, in objects that are never changed and that each hold batches of one leader
//! epoch. Two logs that share a batch are the same before it, so an object counts exactly where the reader's own epoch
//! history has its epoch. That is all the fencing that uploads need. Only the coordinator deletes.

mod expiry;
mod recovery;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub use expiry::{Cutoff, is_garbage};
pub use recovery::Recovery;
use serde::{Deserialize, Serialize};

use crate::log::{EpochHistory, LogOps, LogSummary};
use crate::model::{Archive, BucketEpoch, BucketState, LeaderEpoch, Offset};

/// What an object, or one piece of a shared one, holds of a bucket's log. An empty one only marks the log's end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Span {
    pub start: Offset,
    pub end: Offset,
    pub epoch: LeaderEpoch,
    /// See [`Archive::era`].
    pub era: LeaderEpoch,
    pub last_time_ms: i64,
}

impl Span {
    pub fn at_end_of(summary: &LogSummary, era: LeaderEpoch) -> Self {
        let (end, epoch) = (summary.end, summary.epochs.last().unwrap_or_default());
        Self { start: end, end, epoch, era, last_time_ms: summary.last_time_ms }
    }

    /// The part that belongs to this history. It may be empty.
    pub fn within(&self, epochs: &EpochHistory) -> Range<Offset> {
        let own = epochs.span(self.epoch);
        self.start.max(own.start)..self.end.min(own.end)
    }

    pub fn ends(&self, archive: &Archive) -> bool {
        (self.end, self.epoch) == (archive.end, archive.last_epoch)
    }
}

/// A read of what the archive has from one offset on.
#[derive(Clone, Debug)]
pub struct ArchiveRead {
    pub from: Offset,
    pub end: Offset,
    pub epochs: EpochHistory,
}

impl ArchiveRead {
    /// The place of a segment that holds `from`, among sorted ones, and how far it may be read.
    pub fn find(&self, segments: &[impl AsRef<Span>]) -> Option<(usize, Offset)> {
        let begun = &segments[..segments.partition_point(|segment| segment.as_ref().start <= self.from)];
        let mut parts = begun.iter().map(|segment| segment.as_ref().within(&self.epochs)).enumerate();
        parts.rfind(|(_, part)| part.contains(&self.from)).map(|(place, part)| (place, part.end.min(self.end)))
    }

    /// Where the first segment begins, from `from` on, that has a batch of this time or later.
    pub fn first_since(&self, time_ms: i64, segments: &[impl AsRef<Span>]) -> Offset {
        let recent = segments.iter().map(AsRef::as_ref).filter(|span| span.last_time_ms >= time_ms);
        let parts = recent.map(|span| span.within(&self.epochs)).filter(|part| part.end > part.start.max(self.from));
        parts.map(|part| part.start).min().unwrap_or(self.end).clamp(self.from, self.end)
    }
}

impl AsRef<Span> for Span {
    fn as_ref(&self) -> &Span {
        self
    }
}

/// What a leader tells the coordinator when it has uploaded a segment, or has nothing left to flush.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Commit {
    pub leader_epoch: LeaderEpoch,
    pub span: Span,
    /// Set if the log was trimmed past the archive, which then starts over: no earlier batch is later than this.
    pub restart_after_ms: Option<i64>,
    /// The request to flush that this answers, or zero.
    pub flushed: BucketEpoch,
}

impl Commit {
    pub fn apply(&self, archive: &mut Archive) {
        let Span { start, end, epoch, era, last_time_ms } = self.span;
        if end < archive.end {
            return;
        }
        if let Some(time_ms) = self.restart_after_ms.filter(|_| start > archive.end) {
            (archive.start, archive.time_before_start_ms) = (start, time_ms);
        }
        (archive.end, archive.last_epoch, archive.era) = (end, epoch, era);
        archive.last_time_ms = archive.last_time_ms.max(last_time_ms);
        if self.flushed == archive.flush {
            archive.flush = BucketEpoch::ZERO;
        }
    }
}

/// The order's archive, unless changes between its end and the start of this log have been trimmed.
pub fn adjoining(order: &BucketState, log: &impl LogOps) -> Option<Archive> {
    let is_all_lost = |gap: Range<Offset>| log.summary().lost.within(gap.clone()).count() == gap.end - gap.start;
    order.lifecycle.archive.filter(|archive| archive.end >= log.start() || is_all_lost(archive.end..log.start()))
}

/// The first offset that can be read, here or in remote storage.
pub fn log_start(order: &BucketState, log: &impl LogOps) -> Offset {
    adjoining(order, log).map_or(log.start(), |archive| archive.start.min(log.start()))
}

/// `None` unless the archive has that offset.
pub fn plan_read(order: &BucketState, log: &impl LogOps, from: Offset, end: Offset) -> Option<ArchiveRead> {
    let archive = adjoining(order, log).filter(|archive| (archive.start..archive.end.min(end)).contains(&from))?;
    Some(ArchiveRead { from, end: archive.end.min(end), epochs: log.summary().epochs.clone() })
}

/// Whether a log that adds up to this summary has the archive's last batch.
pub fn is_continued_by(archive: &Archive, summary: &LogSummary) -> bool {
    archive.end <= summary.end && summary.epochs.ending_at(archive.end).is_none_or(|epoch| epoch == archive.last_epoch)
}

/// From where the sorted segments hold the log without a hole, up to the summary's end. What was lost is no hole.
pub fn whole_from(segments: &[impl AsRef<Span>], summary: &LogSummary) -> Offset {
    let mut parts = parts(segments, summary);
    parts.sort_by_key(|part| part.end);
    let reach_back =
        |start: Offset, part: &Range<Offset>| if part.end >= start { start.min(part.start) } else { start };
    parts.iter().rev().fold(summary.end, reach_back)
}

/// Like [`whole_from`], but an object that has gone missing after `known_start` does not give up those before it.
pub fn held_from(segments: &[impl AsRef<Span>], summary: &LogSummary, known_start: Offset) -> Offset {
    let parts = segments.iter().map(|segment| segment.as_ref().within(&summary.epochs));
    let known = parts.filter(|part| part.end > part.start.max(known_start));
    known.map(|part| part.start).fold(whole_from(segments, summary), Offset::min)
}

/// The offsets from `start` on that the sorted segments should have, and do not.
pub fn holes(segments: &[impl AsRef<Span>], summary: &LogSummary, start: Offset) -> Vec<Range<Offset>> {
    let (mut reach, mut holes) = (start, Vec::new());
    let mut parts = parts(segments, summary);
    parts.retain(|part| !part.is_empty());
    parts.sort_by_key(|part| part.start);
    for part in parts.into_iter().chain(std::iter::once(summary.end..summary.end)) {
        holes.extend(Some(reach..part.start.min(summary.end)).filter(|hole| !hole.is_empty()));
        reach = reach.max(part.end);
    }
    holes
}

fn parts(segments: &[impl AsRef<Span>], summary: &LogSummary) -> Vec<Range<Offset>> {
    let parts = segments.iter().map(|segment| segment.as_ref().within(&summary.epochs));
    parts.chain(summary.lost.spans().iter().cloned()).collect()
}
