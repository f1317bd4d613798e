//! Rows on their way into data files.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::columns::Record;
use super::data_file::{self, LocalFile, Target};
use super::keys::{SliceId, merge_key};
use super::store::Site;
use super::tasks::Interest;
use crate::model::Result;
use crate::record::Cells;

/// A record, its sort key and their allocations.
const RECORD_OVERHEAD_BYTES: usize = 160;

#[derive(Default)]
pub struct Buffer {
    slices: BTreeMap<SliceId, Unsorted>,
    size_bytes: usize,
    share: Option<Arc<()>>,
}

/// One slice's records, in log order.
#[derive(Default)]
pub struct Unsorted {
    records: Vec<Record>,
    size_bytes: usize,
}

impl Buffer {
    pub fn add(&mut self, site: &Site, slice: SliceId, records: impl Iterator<Item = Record>) {
        self.share.get_or_insert_with(|| site.writers.clone());
        let unsorted = self.slices.entry(slice).or_default();
        for record in records {
            let size_bytes = record.row.len() + RECORD_OVERHEAD_BYTES;
            unsorted.size_bytes += size_bytes;
            self.size_bytes += size_bytes;
            unsorted.records.push(record);
        }
    }

    /// Once over its share of memory, gives up half of it. The fullest slices go, as they make the best files.
    pub fn take_excess(&mut self, site: &Site) -> Vec<(SliceId, Unsorted)> {
        let limit_bytes = site.memory_bytes / 2 / (Arc::strong_count(&site.writers) - 1).max(1);
        if self.size_bytes <= limit_bytes {
            return Vec::new();
        }
        let mut slices: Vec<_> = std::mem::take(&mut self.slices).into_iter().collect();
        slices.sort_by_key(|(_, unsorted)| Reverse(unsorted.size_bytes));
        let mut excess = Vec::new();
        for (slice, unsorted) in slices {
            if self.size_bytes > limit_bytes / 2 {
                self.size_bytes -= unsorted.size_bytes;
                excess.push((slice, unsorted));
            } else {
                self.slices.insert(slice, unsorted);
            }
        }
        excess
    }

    pub fn take_all(&mut self) -> Vec<(SliceId, Unsorted)> {
        std::mem::take(self).slices.into_iter().collect()
    }
}

impl Unsorted {
    /// Writes the last record of each key.
    pub fn write(self, target: &Target, interest: &Interest) -> Result<Option<LocalFile>> {
        let mut cells = Cells::default();
        let keyed =
            |record: Record| Ok((merge_key(&target.store.table, (record.sequence, &record.row), &mut cells)?, record));
        let mut records = self.records.into_iter().map(keyed).collect::<Result<Vec<_>>>()?;
        records.sort_unstable_by(|a, b| a.0.cmp(&b.0).then(b.1.sequence.cmp(&a.1.sequence)));
        records.dedup_by(|older, newer| older.0 == newer.0);
        data_file::write(target, records.into_iter().map(|(_, record)| Ok(record)), interest)
    }
}
