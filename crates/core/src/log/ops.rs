//! What a replica asks of its open log.

use super::{EpochHistory, LogSummary};
use crate::model::{LeaderEpoch, Offset, Result, bail};
use crate::record::ChangeBatch;

/// Only `append` may wait for a disk. For other such work the log makes a plan, which a job carries out.
pub trait LogOps {
    type Read;
    type Sync;
    type Roll;
    /// What a roll has made.
    type Segment;
    type Trim;

    fn start(&self) -> Offset;

    fn summary(&self) -> &LogSummary;

    /// Of the last batch that has been trimmed; zero if that is not known.
    fn time_before_start_ms(&self) -> i64;

    /// The batch must follow the summary. A failure leaves the log as it was.
    fn append(&mut self, batch: &ChangeBatch) -> Result<()>;

    fn expire_writers(&mut self, idle_since_ms: i64);

    /// Of the batches that hold `from` and what follows it, below `end` and within one segment.
    fn plan_read(&self, from: Offset, end: Offset) -> Self::Read;

    /// From the first batch committed at or after `time_ms`.
    fn plan_read_from_time(&self, time_ms: i64, end: Offset) -> Self::Read;

    /// A lower bound, roughly, on the log that lies after the start of the read.
    fn backlog_bytes(read: &Self::Read) -> u64;

    /// `None` if it takes a disk, or fails.
    fn read_cached(&self, read: &Self::Read, max_bytes: usize) -> Option<Vec<ChangeBatch>>;

    /// Of everything appended so far.
    fn plan_sync(&mut self) -> Self::Sync;

    fn is_segment_full(&self) -> bool;

    /// Of the first batch in the segment being written.
    fn segment_time_ms(&self) -> Option<i64>;

    /// Nothing may be appended until the roll has finished or failed.
    fn plan_roll(&self) -> Self::Roll;

    fn finish_roll(&mut self, segment: Self::Segment);

    /// Where each sealed segment ends, and the time of its last batch; oldest first.
    fn sealed(&self) -> impl Iterator<Item = (Offset, i64)>;

    /// Forgets the segments below `start`, where one of them ends. The plan deletes them.
    fn plan_trim(&mut self, start: Offset) -> Self::Trim;

    fn end(&self) -> Offset {
        self.summary().end
    }

    /// From here on, the log has every change.
    fn whole_from(&self) -> Offset {
        self.start().max(self.summary().lost.end_up_to(Offset::MAX))
    }

    /// `None` if there is nothing to read.
    fn read(&self, from: Offset, end: Offset) -> Result<Option<Self::Read>> {
        if !(self.start()..=self.end()).contains(&from) {
            bail!(OffsetOutOfRange, "offset {from} is outside the log, which spans {} to {}", self.start(), self.end());
        }
        Ok((from < end.min(self.end())).then(|| self.plan_read(from, end)))
    }

    fn outline(&self) -> Outline<'_> {
        Outline { start: self.start(), end: self.end(), epochs: &self.summary().epochs }
    }

    /// What a replica needs to begin its own log where this one starts.
    fn summary_at_start(&self) -> LogSummary {
        LogSummary { last_time_ms: self.time_before_start_ms(), ..self.summary().rewound(self.start()) }
    }
}

/// Enough of a log to tell whether some copy of its rows can be continued from it.
#[derive(Clone, Copy)]
pub struct Outline<'a> {
    pub start: Offset,
    pub end: Offset,
    epochs: &'a EpochHistory,
}

impl Outline<'_> {
    /// The epoch of the batch that ends at `offset`.
    pub fn epoch_at(&self, offset: Offset) -> LeaderEpoch {
        self.epochs.ending_at(offset).unwrap_or_default()
    }

    pub fn reaches(&self, offset: Offset) -> bool {
        (self.start..=self.end).contains(&offset)
    }

    /// Whether this log goes on from a batch of `epoch` that ended at `offset`.
    pub fn continues(&self, offset: Offset, epoch: LeaderEpoch) -> bool {
        self.reaches(offset) && self.epochs.ending_at(offset).is_none_or(|own| own == epoch)
    }
}
