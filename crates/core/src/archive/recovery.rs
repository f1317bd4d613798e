//! What remote storage alone gives of a bucket's log, for a restore or a forced election.

use super::{Span, held_from};
use crate::log::LogSummary;
use crate::model::{Archive, BucketEpoch, BucketState, LeaderEpoch};

/// The segment with which the newest history ends, and the pieces of shared objects that go on from it.
#[derive(Debug, PartialEq)]
pub struct Recovery {
    pub era: LeaderEpoch,
    /// Its place among the segments. Without one, the log starts empty.
    pub base: Option<usize>,
    /// Their places, in the log's order. One may begin before the last has ended.
    pub pieces: Vec<usize>,
}

impl Recovery {
    /// `order` is the newest that is known of the bucket.
    pub fn plan(order: &BucketState, segments: &[impl AsRef<Span>], pieces: &[impl AsRef<Span>]) -> Self {
        let (known, forced_epoch) =
            (order.lifecycle.archive.unwrap_or_default(), order.forced_epoch.unwrap_or_default());
        let (segments, pieces) = (segments.iter().map(AsRef::as_ref), pieces.iter().map(AsRef::as_ref));
        let era = segments.clone().chain(pieces.clone()).map(|span| span.era).max().unwrap_or(known.era);
        // Nothing has been uploaded since the last forced election, which gave up whatever came after the archive.
        if era < forced_epoch {
            let base = segments.enumerate().filter(|(_, span)| span.ends(&known)).max_by_key(|(_, span)| span.era);
            return Self { era: known.era, base: base.map(|(place, _)| place), pieces: Vec::new() };
        }
        let base = segments.enumerate().filter(|(_, span)| span.era == era).max_by_key(|(_, span)| span.end);
        let mut later = Vec::from_iter(pieces.enumerate().filter(|(_, span)| span.era == era));
        later.sort_by_key(|(_, span)| span.start);
        let mut end = base.map_or(0, |(_, span)| span.end);
        later.retain(|(_, span)| {
            let follows = (span.start..span.end).contains(&end);
            end = if follows { span.end } else { end };
            follows
        });
        Self { era, base: base.map(|(place, _)| place), pieces: later.into_iter().map(|(place, _)| place).collect() }
    }

    /// Once the pieces have been stored as segments too, which then add up to `summary`.
    pub fn archive(&self, known: Archive, segments: &[impl AsRef<Span>], summary: &LogSummary) -> Archive {
        let (start, last) = (held_from(segments, summary, known.start), Span::at_end_of(summary, self.era));
        let (start, time_before_start_ms) = match start <= known.start && known.start <= last.end {
            true => (known.start, known.time_before_start_ms),
            false => (start, super::expiry::time_before(start, segments, summary)),
        };
        // A dropped bucket has yet to hear from its leader that this is all.
        let flush = if known.is_final { known.flush } else { BucketEpoch::ZERO };
        let (end, last_epoch, last_time_ms) = (last.end, last.epoch, last.last_time_ms);
        Archive { start, end, last_epoch, last_time_ms, time_before_start_ms, era: self.era, flush, ..known }
    }
}
