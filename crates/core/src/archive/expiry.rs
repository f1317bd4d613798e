//! How much of an archive is still wanted.

use super::{ArchiveRead, Span, held_from};
use crate::log::LogSummary;
use crate::model::{Archive, Offset, SnapshotRef};

/// What must stay of one bucket's archive.
pub struct Cutoff<'a> {
    /// Every batch from this time on, and the means to rebuild the rows as of then.
    pub time_ms: i64,
    pub needed_from: Offset,
    /// Where the archive starts now.
    pub known_start: Offset,
    /// Oldest first. `None` for a bucket whose rows do not come from snapshots.
    pub snapshots: Option<&'a [SnapshotRef]>,
}

impl Cutoff<'_> {
    /// Where the archive may start, with a time that no earlier batch is later than. `summary` is of its end.
    pub fn start(&self, segments: &[impl AsRef<Span>], summary: &LogSummary) -> (Offset, i64) {
        let from = held_from(segments, summary, self.known_start);
        let expired_end =
            ArchiveRead { from, end: summary.end, epochs: summary.epochs.clone() }.first_since(self.time_ms, segments);
        let base = self.snapshots.map_or(expired_end, |snapshots| {
            let base = snapshots.iter().rfind(|snapshot| (from..=expired_end).contains(&snapshot.offset));
            base.map_or(if from == 0 { 0 } else { expired_end }, |snapshot| snapshot.offset)
        });
        let start = base.min(self.needed_from).max(from);
        (start, time_before(start, segments, summary))
    }
}

/// By the segment that has the batch before `start`, or else the first after it.
pub(super) fn time_before(start: Offset, segments: &[impl AsRef<Span>], summary: &LogSummary) -> i64 {
    let reaches = |span: &&Span| {
        let part = span.within(&summary.epochs);
        !part.is_empty() && part.end >= start
    };
    let times = segments.iter().map(AsRef::as_ref).filter(reaches).map(|span| span.last_time_ms);
    if start == 0 { 0 } else { times.min().unwrap_or(summary.last_time_ms) }
}

/// Whether a segment can go, given the sorted segments and the offset from which the log is kept. What this allows stays
/// allowed whatever is uploaded or committed later, so a coordinator that has been replaced does no harm.
pub fn is_garbage(
    place: usize,
    segments: &[impl AsRef<Span>],
    (archive, summary): (&Archive, &LogSummary),
    kept_from: Offset,
) -> bool {
    let span = segments[place].as_ref();
    let part = span.within(&summary.epochs);
    if span.ends(archive) || (span.end >= archive.end && span.era >= archive.era) {
        return false;
    }
    // Repeats begin where the original does, so they are next to it.
    let mut neighbours = segments.iter().skip(place + 1).map(AsRef::as_ref).take_while(|next| next.start == span.start);
    let is_repeated = neighbours.any(|next| next.epoch == span.epoch && next.within(&summary.epochs).end >= part.end);
    part.end.min(archive.end) <= part.start.max(kept_from) || is_repeated
}
