//! Batches that are in the leader's log but not committed. Later writes merge against them;
//! lookups never see them.

use std::collections::VecDeque;

use bytes::Bytes;
use foldhash::HashMap;

use super::Tablet;
use crate::model::{Offset, Result};
use crate::record::{ChangeBatch, Op};
use crate::runtime::Permit;

/// A key's newest change.
pub(super) struct Newest {
    /// `None` if deleted.
    pub row: Option<Bytes>,
    pub schema_id: u16,
    batch_end: Offset,
}

#[derive(Default)]
pub struct Pending {
    batches: VecDeque<(ChangeBatch, Option<Permit>)>,
    rows: HashMap<Bytes, Newest>,
    /// How many batches `rows` covers. One that commits before the next write is never indexed.
    indexed: usize,
    size_bytes: usize,
}

impl Pending {
    /// What keeping a batch costs, its index included.
    pub fn cost_bytes(batch: &ChangeBatch) -> usize {
        batch.bytes.len() + 64 * batch.header.count as usize + 256
    }

    pub fn push(&mut self, batch: ChangeBatch, permit: Option<Permit>) {
        self.size_bytes += Self::cost_bytes(&batch);
        self.batches.push_back((batch, permit));
    }

    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    pub(super) fn rows(&mut self) -> Result<&HashMap<Bytes, Newest>> {
        for (batch, _) in self.batches.range(self.indexed..) {
            for record in batch.records() {
                let record = record?;
                if record.op != Op::UpdateBefore {
                    let row = (record.op != Op::Delete).then(|| batch.bytes.slice_ref(record.row));
                    // `insert` would keep the old key, and with it the old batch's memory.
                    self.rows.remove(record.key);
                    self.rows.insert(
                        batch.bytes.slice_ref(record.key),
                        Newest { row, schema_id: batch.header.schema_id, batch_end: batch.header.end_offset() },
                    );
                }
            }
        }
        self.indexed = self.batches.len();
        Ok(&self.rows)
    }

    /// Moves the batches below `committed` into the tablet, if the table has one, and gives the end
    /// of the last. On failure they stay pending.
    pub fn apply(&mut self, tablet: Option<&mut Tablet>, committed: Offset) -> Result<Option<Offset>> {
        let count = self.batches.partition_point(|(batch, _)| batch.header.end_offset() <= committed);
        let Some(end) = count.checked_sub(1).map(|last| self.batches[last].0.header.end_offset()) else {
            return Ok(None);
        };
        if let Some(tablet) = tablet {
            tablet.apply(self.batches.range(..count).map(|(batch, _)| batch), false)?;
        }
        if self.indexed <= count {
            (self.rows, self.indexed) = (HashMap::default(), 0);
        }
        for (batch, _) in self.batches.drain(..count) {
            self.size_bytes -= Self::cost_bytes(&batch);
            if self.indexed > 0 {
                self.indexed -= 1;
                for record in batch.records().flatten() {
                    if self.rows.get(record.key).is_some_and(|newest| newest.batch_end <= committed) {
                        self.rows.remove(record.key);
                    }
                }
            }
        }
        Ok(Some(end))
    }
}
