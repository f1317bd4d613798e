//! A log in memory. Its summary, which is all that the rules see of a log, is the real one.

use std::fmt;

use super::messages::Write;
use crate::log::{EpochEnd, LogSummary};
use crate::model::{Epoch, Offset, Result};
use crate::record::{BatchHeader, ChangeBatchBuilder, WriterSequence};

/// A batch of one change. Like a real one, it carries the whole row.
#[derive(Clone, Copy, PartialEq)]
pub struct Record {
    header: BatchHeader,
    pub total: u64,
}

impl Record {
    pub fn writer(&self) -> WriterSequence {
        self.header.writer.expect("every write is numbered")
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (BatchHeader { base_offset, leader_epoch, .. }, writer) = (self.header, self.writer());
        write!(f, "(offset {base_offset}, epoch {leader_epoch}, write {}.{})", writer.id, writer.sequence)
    }
}

#[derive(Default)]
pub struct Log {
    pub records: Vec<Record>,
    pub summary: LogSummary,
    pub synced_end: Offset,
}

impl Log {
    pub fn end(&self) -> Offset {
        self.summary.end
    }

    pub fn epoch_end(&self) -> EpochEnd {
        EpochEnd { epoch: self.summary.epochs.last(), end: self.end() }
    }

    /// The row as the records below `end` leave it.
    pub fn total_at(&self, end: Offset) -> u64 {
        end.checked_sub(1).map_or(0, |last| self.records[last as usize].total)
    }

    pub fn merge(&self, write: Write, leader_epoch: Epoch) -> Record {
        let batch = ChangeBatchBuilder::with_capacity(0).finish(1, self.end(), leader_epoch, 0, Some(write.writer));
        Record { header: batch.header, total: self.total_at(self.end()) + write.amount }
    }

    pub fn append(&mut self, record: Record) -> Result<()> {
        self.summary.check_next(&record.header)?;
        self.summary.record(&record.header);
        self.records.push(record);
        Ok(())
    }

    /// Opening a log syncs it, and sums up its batches afresh.
    pub fn reopen_at(&mut self, end: Offset) {
        if end < self.end() {
            self.records.truncate(end as usize);
            self.summary = LogSummary::default();
            self.records.iter().for_each(|record| self.summary.record(&record.header));
        }
        self.synced_end = self.end();
    }
}
