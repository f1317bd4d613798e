//! What committed batches do to the stored rows.

use std::ops::Range;

use serde::{Deserialize, Serialize};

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

pub struct Edits<'a> {
    /// Once they are made.
    pub applied: Applied,
    values: Vec<u8>,
    /// Each key, and where its value lies. An empty one deletes it.
    keys: Vec<(&'a [u8], Range<usize>)>,
}

impl<'a> Edits<'a> {
    /// The batches must go on from `applied`.
    pub fn of(mut applied: Applied, batches: impl IntoIterator<Item = &'a ChangeBatch>) -> Result<Self> {
        let (mut values, mut keys) = (Vec::new(), Vec::new());
        for batch in batches {
            assert_eq!(batch.header.base_offset, applied.offset, "batches must be applied in order");
            values.reserve(batch.bytes.len());
            let is_tagged = batch.original_partition().is_some();
            for (offset, record) in (batch.header.base_offset..).zip(batch.records()) {
                let (record, start) = (record?, values.len());
                match record.op {
                    Op::Delete => applied.rows = applied.rows.saturating_sub(1),
                    Op::Insert | Op::UpdateAfter => {
                        values.extend(batch.header.schema_id.to_le_bytes());
                        values.extend_from_slice(record.row);
                        applied.rows += u64::from(record.op == Op::Insert);
                    }
                    _ => continue,
                }
                if is_tagged {
                    values.extend(offset.to_le_bytes());
                }
                keys.push((record.key, start..values.len()));
            }
            applied.offset = batch.header.end_offset();
            applied.epoch = batch.header.leader_epoch;
        }
        Ok(Self { applied, values, keys })
    }

    /// Each key with its new value, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        self.keys.iter().map(|(key, place)| (*key, Some(&self.values[place.clone()]).filter(|value| !value.is_empty())))
    }

    /// Room enough for the keys and the values.
    pub fn size_bytes(&self) -> usize {
        self.values.capacity()
    }
}
