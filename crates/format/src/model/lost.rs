//! The offsets whose changes were lost to damage. Each holds a placeholder, so the log stays contiguous.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{FormatLevel, LeaderEpoch, Offset, Result, bail};

/// In order, and never adjacent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LostOffsets(Vec<Range<Offset>>);

impl LostOffsets {
    pub fn record(&mut self, offsets: Range<Offset>) {
        match self.0.last_mut() {
            Some(last) if last.end == offsets.start => last.end = offsets.end,
            _ => self.0.push(offsets),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn spans(&self) -> &[Range<Offset>] {
        &self.0
    }

    pub fn within(&self, bounds: Range<Offset>) -> Self {
        self.0.iter().map(|span| span.start.max(bounds.start)..span.end.min(bounds.end)).collect()
    }

    pub fn count(&self) -> u64 {
        self.0.iter().map(|span| span.end - span.start).sum()
    }

    /// A reader who was let past lost changes would end up with other rows than the table has.
    pub fn unbroken_until(&self, offset: Offset) -> Result<Offset> {
        match self.0.iter().find(|span| span.end > offset) {
            Some(lost) if lost.contains(&offset) => {
                let (span, end) = (Self::from_iter([lost.clone()]), lost.end);
                bail!(OffsetOutOfRange, "the changelog has lost {span} to damage; it goes on at offset {end}")
            }
            later => Ok(later.map_or(Offset::MAX, |lost| lost.start)),
        }
    }

    pub fn with(&self, more: Range<Offset>) -> Self {
        let (before, after, mut all) =
            (self.within(0..more.start), self.within(more.end..Offset::MAX), Self::default());
        before
            .0
            .into_iter()
            .chain([more])
            .chain(after.0)
            .filter(|span| !span.is_empty())
            .for_each(|span| all.record(span));
        all
    }

    /// Where the last span that ends at or below `limit` ends; zero if there is none.
    pub fn end_up_to(&self, limit: Offset) -> Offset {
        self.0.iter().rev().map(|span| span.end).find(|end| *end <= limit).unwrap_or(0)
    }
}

impl FromIterator<Range<Offset>> for LostOffsets {
    fn from_iter<I: IntoIterator<Item = Range<Offset>>>(spans: I) -> Self {
        Self(spans.into_iter().filter(|span| !span.is_empty()).collect())
    }
}

/// Like `offsets 3 to 7, 12`, with each end included.
impl fmt::Display for LostOffsets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let span = |Range { start, end }: &Range<Offset>| match end - 1 {
            last if last == *start => last.to_string(),
            last => format!("{start} to {last}"),
        };
        let noun = if self.count() == 1 { "offset" } else { "offsets" };
        write!(f, "{noun} {}", Vec::from_iter(self.0.iter().map(span)).join(", "))
    }
}

/// What salvage would make of a log.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Remains {
    pub last_epoch: Option<LeaderEpoch>,
    pub end: Offset,
    pub lost: LostOffsets,
}

impl Remains {
    /// The first release takes a placeholder for a write that changed nothing, and would read past it.
    pub fn check_format(&self, level: FormatLevel) -> Result<()> {
        if self.lost.is_empty() {
            Ok(())
        } else {
            level.require(FormatLevel::SECOND, "salvaging a log around its damage")
        }
    }
}
