//! Reads of a tablet from any thread, while its owner goes on writing. They may wait for the disk.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use rocksdb::checkpoint::Checkpoint;
use rocksdb::{ColumnFamily, DB, FlushOptions, ReadOptions, ReadTier, properties};
use tabletd_core::rows::{Applied, Permit, Values, historical};
use tabletd_core::{Fault, FaultKind};

use super::faults::classify;
use crate::model::{LeaderEpoch, Offset, Result, error};
use crate::record::Cursor;

pub(super) const ROWS: &str = "default";
pub(super) const META: &str = "meta";
pub(super) const APPLIED_KEY: &[u8] = b"applied";
const CLOSE_POLL: Duration = Duration::from_millis(1);

#[derive(Clone)]
pub struct TabletReader(Arc<Instance>);

struct Instance {
    db: DB,
    closing: AtomicBool,
    _bloom: Option<Arc<()>>,
}

pub struct Page {
    pub values: Vec<Bytes>,
    /// Empty after the last page.
    pub resume_after: Bytes,
}

impl TabletReader {
    pub(super) fn new(db: DB, _bloom: Option<Arc<()>>) -> Self {
        Self(Arc::new(Instance { db, closing: AtomicBool::new(false), _bloom }))
    }

    pub(super) fn db(&self) -> &DB {
        &self.0.db
    }

    pub(super) fn family(&self, name: &str) -> &ColumnFamily {
        self.0.db.cf_handle(name).expect("both families are opened")
    }

    pub(super) fn applied(&self, options: &ReadOptions) -> Result<Applied, Fault> {
        let stored = self.0.db.get_cf_opt(self.family(META), APPLIED_KEY, options).map_err(classify)?;
        let Some(mut cursor) = stored.as_deref().map(Cursor::new) else { return Ok(Applied::default()) };
        Ok(Applied { offset: cursor.u64()?, epoch: LeaderEpoch(cursor.u64()?), rows: cursor.u64()? })
    }

    /// The offset from which a crash would make this tablet replay.
    pub fn flushed_offset(&self) -> Result<Offset, Fault> {
        let mut options = ReadOptions::default();
        options.set_read_tier(ReadTier::Persisted);
        Ok(self.applied(&options)?.offset)
    }

    pub fn start_flush(&self) -> Result<(), Fault> {
        let mut options = FlushOptions::default();
        options.set_wait(false);
        self.0.db.flush_cfs_opt(&[self.family(ROWS), self.family(META)], &options).map_err(classify)
    }

    /// It polls, because RocksDB's own wait has no time limit and its flush threads serve every tablet.
    fn flush_until(&self, deadline: Instant) -> Result<(), Fault> {
        let is_unflushed = |name| {
            let waiting = self.0.db.property_int_value_cf(self.family(name), properties::NUM_IMMUTABLE_MEM_TABLE);
            waiting.is_ok_and(|count| count > Some(0))
        };
        if Instant::now() < deadline {
            self.start_flush()?;
        }
        while Instant::now() < deadline && [ROWS, META].into_iter().any(is_unflushed) {
            std::thread::sleep(CLOSE_POLL);
        }
        Ok(())
    }

    pub(super) fn close(self, flush_deadline: Instant) -> Result<Offset, Fault> {
        self.0.closing.store(true, Relaxed);
        let _ = self.flush_until(flush_deadline);
        let (flushed, mut instance) = (self.flushed_offset(), self.0);
        while let Err(shared) = Arc::try_unwrap(instance) {
            instance = shared;
            std::thread::sleep(CLOSE_POLL);
        }
        flushed
    }

    /// The keys' values as of one moment. A missing row is empty.
    pub fn values(&self, keys: &[Bytes], limit_bytes: usize, permit: &mut impl Permit) -> Result<Vec<Bytes>, Fault> {
        let (moment, mut options, mut values) =
            (self.0.db.snapshot(), ReadOptions::default(), Values::new(keys.len(), limit_bytes));
        options.set_snapshot(&moment);
        // One at a time, since nothing says how large a row is until it has been read.
        for key in keys {
            let found = self.0.db.get_pinned_cf_opt(self.family(ROWS), key, &options).map_err(classify)?;
            values.extend([found.as_deref().unwrap_or_default()].into_iter(), permit)?;
        }
        Ok(values.finish())
    }

    /// Visits the entries whose keys start with `prefix` and come after `after`, for as long as `visit` says.
    fn walk(&self, prefix: &[u8], after: &[u8], mut visit: impl FnMut(&[u8], &[u8]) -> bool) -> Result<(), Fault> {
        let mut options = ReadOptions::default();
        options.fill_cache(!prefix.is_empty());
        let mut rows = self.0.db.raw_iterator_opt(options);
        rows.seek(prefix.max(after));
        if rows.key() == Some(after) {
            rows.next();
        }
        while rows.item().is_some_and(|(key, value)| key.starts_with(prefix) && visit(key, value)) {
            rows.next();
        }
        rows.status().map_err(classify)
    }

    /// The rows whose keys start with `prefix` and come after `after`.
    pub fn page(&self, prefix: &[u8], after: &[u8], max_rows: usize, max_bytes: usize) -> Result<Page, Fault> {
        let (mut page, mut size_bytes) = (Page { values: Vec::new(), resume_after: Bytes::new() }, 0);
        self.walk(prefix, after, |key, value| {
            page.values.push(Bytes::copy_from_slice(value));
            size_bytes += value.len() + 32;
            if page.values.len() >= max_rows || size_bytes >= max_bytes {
                page.resume_after = Bytes::copy_from_slice(key);
            }
            page.resume_after.is_empty()
        })?;
        Ok(page)
    }

    /// Like [`Self::page`], with the keys. It is empty only at the end.
    pub fn entries(&self, prefix: &[u8], after: &[u8], max_bytes: usize) -> Result<Vec<(Bytes, Bytes)>, Fault> {
        let (mut entries, mut size_bytes) = (Vec::new(), 0);
        self.walk(prefix, after, |key, value| {
            entries.push((Bytes::copy_from_slice(key), Bytes::copy_from_slice(value)));
            size_bytes += key.len() + value.len() + 64;
            size_bytes < max_bytes
        })?;
        Ok(entries)
    }

    /// The original partitions that have historical entries here.
    pub fn original_partitions(&self) -> Result<Vec<String>, Fault> {
        let (mut names, mut next) = (Vec::new(), Vec::new());
        while let Some((key, _)) = self.entries(&[], &next, 0)?.pop() {
            let Some((name, _)) = historical::split_key(&key) else {
                return Err(Fault::new(FaultKind::RowsCorrupt, error!(Damaged, "a historical key is malformed")));
            };
            historical::key(name, &[], &mut next);
            // Names are ASCII, so this is above each of the partition's keys and below the next one's.
            next.last_mut().into_iter().for_each(|last| *last += 1);
            names.push(name.to_owned());
        }
        Ok(names)
    }

    /// Reads the ends of each file, which brings its index and its filter into the cache. Applying
    /// never reads, so otherwise a standby's first writes as leader would wait for all of those.
    pub fn warm(&self, keep_going: impl Fn() -> bool) -> Result<(), Fault> {
        let files =
            self.0.db.live_files().map_err(classify)?.into_iter().filter(|file| file.column_family_name == ROWS);
        let keys = files.flat_map(|file| [file.start_key, file.end_key]).flatten();
        keys.take_while(|_| keep_going()).try_for_each(|key| {
            self.0
                .db
                .batched_multi_get_cf(self.family(ROWS), [&key], false)
                .into_iter()
                .try_for_each(|found| found.map(drop).map_err(classify))
        })
    }

    /// Gives back the space of removed entries. It blocks.
    pub fn compact(&self) {
        self.0.db.compact_range::<&[u8], &[u8]>(None, None);
    }

    pub fn count_by_scanning(&self) -> Result<u64, Fault> {
        let mut options = ReadOptions::default();
        options.fill_cache(false);
        let (mut rows, mut count) = (self.0.db.raw_iterator_opt(options), 0);
        rows.seek_to_first();
        while rows.valid() {
            if self.0.closing.load(Relaxed) {
                return Err(error!(NotLeaderOrFollower, "the tablet is closing").into());
            }
            count += 1;
            rows.next();
        }
        rows.status().map_err(classify)?;
        Ok(count)
    }

    /// Links a consistent copy into `dir` while writes go on.
    pub fn checkpoint(&self, dir: &Path) -> Result<(), Fault> {
        Checkpoint::new(&self.0.db).and_then(|checkpoint| checkpoint.create_checkpoint(dir)).map_err(classify)
    }
}
