//! What committed batches do to the stored rows.

use serde::{Deserialize, Serialize};

use super::Stamp;
use crate::model::{LeaderEpoch, Offset, Result};
use crate::record::{ChangeBatch, Op};

/// How far into the changelog the rows are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Applied {
    pub offset: Offset,
    /// Of the batch that ends at `offset`.
    pub epoch: LeaderEpoch,
    /// Meaningless in the historical partition, and for a `WAL` changelog, whose writes are blind.
    pub rows: u64,
}

impl Applied {
    pub fn or_later(self, other: Self) -> Self {
        if other.offset > self.offset { other } else { self }
    }
}

pub struct Edits<'a> {
    /// Once they are made.
    pub applied: Applied,
    edits: Vec<Edit<'a>>,
    size_bytes: usize,
}

struct Edit<'a> {
    key: &'a [u8],
    /// `None` deletes it.
    row: Option<&'a [u8]>,
    schema_id: u16,
    /// In the historical partition, the change's offset. Otherwise any stamp.
    tag: Option<[u8; 8]>,
}

impl<'a> Edits<'a> {
    /// The batches must go on from `applied`.
    pub fn of(mut applied: Applied, stamp: Stamp, batches: impl IntoIterator<Item = &'a ChangeBatch>) -> Result<Self> {
        let (mut edits, mut size_bytes) = (Vec::new(), 0);
        for batch in batches {
            assert_eq!(batch.header.base_offset, applied.offset, "batches must be applied in order");
            let (is_tagged, schema_id) = (batch.original_partition().is_some(), batch.header.schema_id);
            for (offset, record) in (batch.header.base_offset..).zip(batch.records()) {
                let record = record?;
                match record.op {
                    Op::Delete => applied.rows = applied.rows.saturating_sub(1),
                    Op::Insert => applied.rows += 1,
                    Op::UpdateAfter => {}
                    _ => continue,
                }
                let row = (record.op != Op::Delete).then_some(record.row);
                let time = (stamp == Stamp::WriteTime && row.is_some()).then_some(batch.header.time_ms.to_le_bytes());
                let tag = is_tagged.then_some(offset.to_le_bytes()).or(time);
                size_bytes += record.key.len() + row.map_or(0, <[u8]>::len) + 2 + usize::from(tag.is_some()) * 8;
                edits.push(Edit { key: record.key, row, schema_id, tag });
            }
            applied.offset = batch.header.end_offset();
            applied.epoch = batch.header.leader_epoch;
        }
        Ok(Self { applied, edits, size_bytes })
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.edits.iter().map(|edit| edit.key)
    }

    /// Visits each key with its new value, in order. An empty value removes the key.
    pub fn each(&self, mut visit: impl FnMut(&[u8], &[u8])) {
        let mut value = Vec::new();
        for Edit { key, row, schema_id, tag } in &self.edits {
            value.clear();
            if let Some(row) = row {
                value.extend(schema_id.to_le_bytes());
                value.extend_from_slice(row);
            }
            if let Some(tag) = tag {
                value.extend(tag);
            }
            visit(key, &value);
        }
    }

    /// Room enough for the keys and the values.
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }
}
