//! Batches that are in the leader's log but not committed. Later writes merge against them;
//! lookups never see them.

use std::collections::VecDeque;

use bytes::Bytes;
use foldhash::HashMap;

use crate::model::{Offset, Result};
use crate::record::{ChangeBatch, Op};

/// A key's newest change.
pub(super) struct Newest {
    /// `None` if deleted.
    pub row: Option<Bytes>,
    pub schema_id: u16,
    pub written_ms: i64,
    batch_end: Offset,
}

/// `P` is what keeps a batch charged to the memory budget.
pub struct Pending<P> {
    batches: VecDeque<(ChangeBatch, Option<P>)>,
    rows: HashMap<Bytes, Newest>,
    /// How many batches `rows` covers. One that commits before the next write is never indexed.
    indexed: usize,
    size_bytes: usize,
}

/// A larger batch is also charged for the copies that shipping and applying it make.
const LARGE_BYTES: usize = 4 << 20;

/// What keeping a batch costs, its index included.
pub fn cost_bytes(batch: &ChangeBatch) -> usize {
    let copies = if batch.bytes.len() > LARGE_BYTES { 3 } else { 1 };
    copies * batch.bytes.len() + batch.packed.as_ref().map_or(0, Bytes::len) + 64 * batch.header.count as usize + 256
}

impl<P> Default for Pending<P> {
    fn default() -> Self {
        Self { batches: VecDeque::new(), rows: HashMap::default(), indexed: 0, size_bytes: 0 }
    }
}

impl<P> Pending<P> {
    pub fn push(&mut self, batch: ChangeBatch, permit: Option<P>) {
        self.size_bytes += cost_bytes(&batch);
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
                        Newest {
                            row,
                            schema_id: batch.header.schema_id,
                            written_ms: batch.header.time_ms,
                            batch_end: batch.header.end_offset(),
                        },
                    );
                }
            }
        }
        self.indexed = self.batches.len();
        Ok(&self.rows)
    }

    /// The batches from the one that starts at `offset`, until `max_bytes` is reached. `None` if none starts there.
    pub fn starting_at(&self, offset: Offset, max_bytes: usize) -> Option<Vec<ChangeBatch>> {
        let first = self.batches.binary_search_by_key(&offset, |(batch, _)| batch.header.base_offset).ok()?;
        let take = |size_bytes: &mut usize, (batch, _): &(ChangeBatch, _)| {
            (std::mem::replace(size_bytes, *size_bytes + batch.bytes.len()) < max_bytes).then(|| batch.clone())
        };
        Some(self.batches.range(first..).scan(0, take).collect())
    }

    /// The batches that end at or below `committed`.
    pub fn below(&self, committed: Offset) -> impl DoubleEndedIterator<Item = &ChangeBatch> + ExactSizeIterator {
        let count = self.batches.partition_point(|(batch, _)| batch.header.end_offset() <= committed);
        self.batches.range(..count).map(|(batch, _)| batch)
    }

    /// Forgets those batches, once the rows have them.
    pub fn release(&mut self, committed: Offset) {
        let count = self.below(committed).len();
        if self.indexed <= count {
            (self.rows, self.indexed) = (HashMap::default(), 0);
        }
        for (batch, _) in self.batches.drain(..count) {
            self.size_bytes -= cost_bytes(&batch);
            if self.indexed > 0 {
                self.indexed -= 1;
                for record in batch.records().flatten() {
                    if self.rows.get(record.key).is_some_and(|newest| newest.batch_end <= committed) {
                        self.rows.remove(record.key);
                    }
                }
            }
        }
    }
}
