//! One bucket's committed rows in RocksDB. RocksDB's own log is off: the position that the rows
//! have reached is written with them, and recovery replays the changelog from there.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use rocksdb::checkpoint::Checkpoint;
use rocksdb::{
    ColumnFamily, ColumnFamilyDescriptor, DB, DBPinnableSlice, ErrorKind, FlushOptions, ReadOptions, ReadTier,
    WriteBatch, WriteOptions, properties,
};
use serde::{Deserialize, Serialize};

use super::row_cache::{Entry, RowCache};
use super::{Engine, historical};
use crate::model::{Epoch, Error, ErrorCode, Offset, Result, bail};
use crate::record::{ChangeBatch, Cursor, Op};

const ROWS: &str = "default";
const META: &str = "meta";
const APPLIED_KEY: &[u8] = b"applied";
const CLOSE_POLL: Duration = Duration::from_millis(1);

/// How far into the changelog the rows are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Applied {
    pub offset: Offset,
    /// Of the batch that ends at `offset`.
    pub epoch: Epoch,
    /// Meaningless in the historical partition, and for a `WAL` changelog, whose writes are blind.
    pub rows: u64,
}

/// The only writer of its RocksDB instance.
pub struct Tablet {
    reader: TabletReader,
    cache: RowCache,
    applied: Applied,
    unflushed_bytes: usize,
}

/// Reads from any thread.
#[derive(Clone)]
pub struct TabletReader(Arc<Instance>);

struct Instance {
    db: DB,
    closing: AtomicBool,
    _bloom: Option<Arc<()>>,
}

/// A schema id and a row.
pub enum Stored<'a> {
    Cached(Entry),
    Read(DBPinnableSlice<'a>),
}

impl std::ops::Deref for Stored<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Cached(entry) => entry.value(),
            Self::Read(value) => value,
        }
    }
}

pub struct Page {
    pub values: Vec<Bytes>,
    /// Empty after the last page.
    pub resume_after: Bytes,
}

impl Tablet {
    /// Five for the instance, and one for each table file.
    pub const USUAL_OPEN_FILES: u64 = 8;

    pub fn open(engine: &Engine, dir: &Path) -> Result<Self> {
        let (rows, mut meta, _bloom) = engine.options();
        // Each flush adds a file for this one entry, and each file takes a descriptor.
        meta.set_level_zero_file_num_compaction_trigger(1);
        let families = [ColumnFamilyDescriptor::new(ROWS, rows), ColumnFamilyDescriptor::new(META, meta.clone())];
        Self::over(engine, DB::open_cf_descriptors(&meta, dir, families).map_err(classify)?, _bloom)
    }

    /// For a checkpoint.
    pub fn open_read_only(engine: &Engine, dir: &Path) -> Result<Self> {
        let (_, options, _) = engine.options();
        let families = [ROWS, META].map(|name| ColumnFamilyDescriptor::new(name, options.clone()));
        Self::over(engine, DB::open_cf_descriptors_read_only(&options, dir, families, false).map_err(classify)?, None)
    }

    fn over(engine: &Engine, db: DB, _bloom: Option<Arc<()>>) -> Result<Self> {
        let applied = read_applied(&db, &ReadOptions::default())?;
        let reader = TabletReader(Arc::new(Instance { db, closing: AtomicBool::new(false), _bloom }));
        Ok(Self { reader, cache: engine.rows.for_new_tablet(), applied, unflushed_bytes: 0 })
    }

    pub fn applied(&self) -> Applied {
        self.applied
    }

    pub fn reader(&self) -> &TabletReader {
        &self.reader
    }

    pub fn get<'a>(&self, keys: impl Iterator<Item = &'a [u8]> + Clone) -> Result<Vec<Option<Stored<'_>>>> {
        let mut values = Vec::from_iter(keys.clone().map(|key| self.cache.get(key).map(Stored::Cached)));
        let (missed, places): (Vec<_>, Vec<_>) = keys.zip(0..).filter(|(_, place)| values[*place].is_none()).unzip();
        if !missed.is_empty() {
            for ((key, place), value) in missed.iter().zip(places).zip(self.reader.get(missed.iter().copied())?) {
                values[place] = value.inspect(|value| self.cache.insert(key, value)).map(Stored::Read);
            }
        }
        Ok(values)
    }

    /// Applies consecutive batches, all or none. Unless it `may_wait`, it fails with `Overloaded`
    /// where RocksDB would stall.
    pub fn apply<'a>(&mut self, batches: impl IntoIterator<Item = &'a ChangeBatch>, may_wait: bool) -> Result<()> {
        let db = &self.reader.0.db;
        let (mut applied, mut values, mut changes) = (self.applied, Vec::new(), Vec::new());
        for batch in batches {
            assert_eq!(batch.header.base_offset, applied.offset, "batches must be applied in order");
            values.reserve(batch.bytes.len());
            let tagged = batch.original_partition().is_some();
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
                if tagged {
                    values.extend(offset.to_le_bytes());
                }
                changes.push((record.key, start..values.len()));
            }
            (applied.offset, applied.epoch) = (batch.header.end_offset(), batch.header.leader_epoch);
        }
        let changes = changes.iter().map(|(key, place)| (*key, Some(&values[place.clone()]).filter(|v| !v.is_empty())));
        let mut write = WriteBatch::with_capacity_bytes(values.capacity());
        for (key, value) in changes.clone() {
            match value {
                Some(value) => write.put(key, value),
                None => write.delete(key),
            }
        }
        put_applied(db, &mut write, applied);

        let size_bytes = write.size_in_bytes();
        // First, while merging has left the entries in the CPU's cache.
        changes.clone().for_each(|(key, value)| self.cache.update(key, value));
        let written = db.write_opt(write, &write_options(may_wait));
        written.inspect_err(|_| changes.for_each(|(key, _)| self.cache.update(key, None))).map_err(classify)?;
        self.applied = applied;
        self.unflushed_bytes += size_bytes;
        Ok(())
    }

    /// Has an empty historical tablet go on from a place in the log up to which the lake has everything.
    pub fn skip_to(&mut self, offset: Offset, epoch: Epoch) {
        self.applied = Applied { offset, epoch, rows: 0 };
    }

    /// After a replay across lost changes, whose inserts and deletes went uncounted. It flushes, so that
    /// no later recovery has to cross them again.
    pub fn recount(&mut self) -> Result<()> {
        let applied = Applied { rows: self.reader.count_by_scanning()?, ..self.applied };
        let (db, mut write) = (&self.reader.0.db, WriteBatch::default());
        put_applied(db, &mut write, applied);
        db.write_opt(write, &write_options(true)).map_err(classify)?;
        self.applied = applied;
        Ok(db.flush_cfs_opt(&[family(db, ROWS), family(db, META)], &FlushOptions::default()).map_err(classify)?)
    }

    /// Removes those of these historical keys whose last change is below `tiered`.
    pub fn remove_tiered(&mut self, keys: &[Bytes], tiered: Offset) -> Result<()> {
        let mut write = WriteBatch::default();
        for (key, tagged) in keys.iter().zip(self.reader.get(keys.iter().map(|key| &key[..]))?) {
            if tagged.is_some_and(|tagged| historical::offset(&tagged) < tiered) {
                write.delete(key);
                self.cache.update(key, None);
            }
        }
        self.unflushed_bytes += write.size_in_bytes();
        Ok(self.reader.0.db.write_opt(write, &write_options(false)).map_err(classify)?)
    }

    /// At least what the memtables hold.
    pub fn unflushed_bytes(&self) -> usize {
        self.unflushed_bytes
    }

    /// Starts a flush and returns.
    pub fn flush_in_background(&mut self) -> impl FnOnce() -> Result<()> + Send + use<> {
        self.unflushed_bytes = 0;
        let reader = self.reader.clone();
        move || reader.start_flush()
    }

    /// The offset from which a crash would make this tablet replay.
    pub fn flushed_offset(&self) -> Result<Offset> {
        let mut options = ReadOptions::default();
        options.set_read_tier(ReadTier::Persisted);
        Ok(read_applied(&self.reader.0.db, &options)?.offset)
    }

    /// Blocks until readers have let go, so that the directory can be opened again, and says how far
    /// its files reach. What is not flushed by `flush_deadline` is replayed from the log then.
    pub fn close(self, flush_deadline: Instant) -> Option<Offset> {
        self.reader.0.closing.store(true, Relaxed);
        let _ = self.reader.flush_until(flush_deadline);
        let (flushed, mut instance) = (self.flushed_offset().ok(), self.reader.0);
        while let Err(shared) = Arc::try_unwrap(instance) {
            instance = shared;
            std::thread::sleep(CLOSE_POLL);
        }
        flushed
    }
}

impl TabletReader {
    fn start_flush(&self) -> Result<()> {
        let (db, mut options) = (&self.0.db, FlushOptions::default());
        options.set_wait(false);
        Ok(db.flush_cfs_opt(&[family(db, ROWS), family(db, META)], &options).map_err(classify)?)
    }

    /// It polls, because RocksDB's own wait has no time limit and its flush threads serve every tablet.
    fn flush_until(&self, deadline: Instant) -> Result<()> {
        let db = &self.0.db;
        let is_unflushed = |name| {
            let waiting = db.property_int_value_cf(family(db, name), properties::NUM_IMMUTABLE_MEM_TABLE);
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

    fn get<'a>(&self, keys: impl IntoIterator<Item = &'a [u8]>) -> Result<Vec<Option<DBPinnableSlice<'_>>>> {
        let db = &self.0.db;
        db.batched_multi_get_cf(family(db, ROWS), keys, false)
            .into_iter()
            .map(|value| Ok(value.map_err(classify)?))
            .collect()
    }

    /// Visits the entries whose keys start with `prefix` and come after `after`, for as long as `visit` says.
    fn walk(&self, prefix: &[u8], after: &[u8], mut visit: impl FnMut(&[u8], &[u8]) -> bool) -> Result<()> {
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
        Ok(rows.status().map_err(classify)?)
    }

    /// The rows whose keys start with `prefix` and come after `after`.
    pub fn page(&self, prefix: &[u8], after: &[u8], max_rows: usize, max_bytes: usize) -> Result<Page> {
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
    pub fn entries(&self, prefix: &[u8], after: &[u8], max_bytes: usize) -> Result<Vec<(Bytes, Bytes)>> {
        let (mut entries, mut size_bytes) = (Vec::new(), 0);
        self.walk(prefix, after, |key, value| {
            entries.push((Bytes::copy_from_slice(key), Bytes::copy_from_slice(value)));
            size_bytes += key.len() + value.len() + 64;
            size_bytes < max_bytes
        })?;
        Ok(entries)
    }

    /// The original partitions that have historical entries here.
    pub fn original_partitions(&self) -> Result<Vec<String>> {
        let (mut names, mut next) = (Vec::new(), Vec::new());
        while let Some((key, _)) = self.entries(&[], &next, 0)?.pop() {
            let Some((name, _)) = historical::split_key(&key) else { bail!(Damaged, "a historical key is malformed") };
            historical::key(name, &[], &mut next);
            // Names are ASCII, so this is above each of the partition's keys and below the next one's.
            next.last_mut().into_iter().for_each(|last| *last += 1);
            names.push(name.to_owned());
        }
        Ok(names)
    }

    /// Reads the ends of each file, which brings its index and its filter into the cache. Applying
    /// never reads, so otherwise a standby's first writes as leader would wait for all of those.
    pub fn warm(&self, keep_going: impl Fn() -> bool) -> Result<()> {
        let files =
            self.0.db.live_files().map_err(classify)?.into_iter().filter(|file| file.column_family_name == ROWS);
        let keys = files.flat_map(|file| [file.start_key, file.end_key]).flatten();
        keys.take_while(|_| keep_going()).try_for_each(|key| self.get([&key[..]]).map(drop))
    }

    /// Gives back the space of removed entries. It blocks.
    pub fn compact(&self) {
        self.0.db.compact_range::<&[u8], &[u8]>(None, None);
    }

    pub fn count_by_scanning(&self) -> Result<u64> {
        let mut options = ReadOptions::default();
        options.fill_cache(false);
        let (mut rows, mut count) = (self.0.db.raw_iterator_opt(options), 0);
        rows.seek_to_first();
        while rows.valid() {
            if self.0.closing.load(Relaxed) {
                bail!(NotLeaderOrFollower, "the tablet is closing");
            }
            count += 1;
            rows.next();
        }
        rows.status().map_err(classify)?;
        Ok(count)
    }

    /// Links a consistent copy into `dir` while writes go on, and says where that copy stands.
    pub fn checkpoint(&self, engine: &Engine, dir: &Path) -> Result<Applied> {
        Checkpoint::new(&self.0.db).map_err(classify)?.create_checkpoint(dir).map_err(classify)?;
        Ok(Tablet::open_read_only(engine, dir)?.applied)
    }
}

fn write_options(may_wait: bool) -> WriteOptions {
    let mut options = WriteOptions::default();
    options.disable_wal(true);
    options.set_no_slowdown(!may_wait);
    options
}

fn family<'a>(db: &'a DB, name: &str) -> &'a ColumnFamily {
    db.cf_handle(name).expect("both families are opened")
}

fn put_applied(db: &DB, write: &mut WriteBatch, applied: Applied) {
    let position = [applied.offset, applied.epoch, applied.rows].map(u64::to_le_bytes);
    write.put_cf(family(db, META), APPLIED_KEY, position.as_flattened());
}

fn read_applied(db: &DB, options: &ReadOptions) -> Result<Applied> {
    let Some(stored) = db.get_cf_opt(family(db, META), APPLIED_KEY, options).map_err(classify)? else {
        return Ok(Applied::default());
    };
    let mut cursor = Cursor::new(&stored);
    Ok(Applied { offset: cursor.u64()?, epoch: cursor.u64()?, rows: cursor.u64()? })
}

pub fn classify(error: rocksdb::Error) -> Error {
    let code = match error.kind() {
        ErrorKind::Corruption => ErrorCode::Damaged,
        ErrorKind::Incomplete => ErrorCode::Overloaded,
        _ if error.as_ref().contains("No space left") => ErrorCode::DiskFull,
        _ => ErrorCode::Storage,
    };
    Error::new(code, format!("RocksDB: {error}"))
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use rand::prelude::*;

    use super::*;
    use crate::record::ChangeBatchBuilder;
    use crate::runtime::MemoryBudget;

    const AMPLE: Duration = Duration::from_secs(60);

    #[test]
    fn closing_flushes_only_if_there_is_time_and_says_how_far_the_files_reach() {
        let (engine, root) = (Engine::new(&MemoryBudget::new(64 << 20)), tempfile::tempdir().unwrap());
        for (patience, reached) in [(AMPLE, 1), (Duration::ZERO, 1), (AMPLE, 2)] {
            let (mut tablet, mut changes) =
                (Tablet::open(&engine, root.path()).unwrap(), ChangeBatchBuilder::with_capacity(0));
            changes.push(Op::Insert, &tablet.applied().offset.to_le_bytes(), b"row");
            tablet.apply([&changes.finish(1, tablet.applied().offset, 0, 0, None)], true).unwrap();
            assert_eq!(tablet.close(Instant::now() + patience), Some(reached));
            let reopened = Tablet::open_read_only(&engine, root.path()).unwrap();
            assert_eq!((reopened.applied().offset, reopened.reader().count_by_scanning()), (reached, Ok(reached)));
        }
    }

    #[test]
    fn a_write_that_fails_leaves_nothing_in_the_row_cache() {
        let (engine, root) = (Engine::new(&MemoryBudget::new(64 << 20)), tempfile::tempdir().unwrap());
        let put = |tablet: &mut Tablet, row| {
            let mut changes = ChangeBatchBuilder::with_capacity(0);
            changes.push(Op::Insert, b"key", &[row]);
            let applied = tablet.apply([&changes.finish(1, tablet.applied().offset, 0, 0, None)], true).is_ok();
            (applied, tablet.get([&b"key"[..]].into_iter()).unwrap()[0].as_ref().unwrap()[2])
        };
        let mut tablet = Tablet::open(&engine, root.path()).unwrap();
        assert_eq!(put(&mut tablet, 1), (true, 1));
        tablet.close(Instant::now() + AMPLE);
        let mut read_only = Tablet::open_read_only(&engine, root.path()).unwrap();
        assert_eq!([2, 3].map(|row| put(&mut read_only, row)), [(false, 1); 2]);
    }

    #[test]
    fn tablets_that_share_a_small_row_cache_read_what_each_last_wrote() {
        let budget = MemoryBudget { row_cache_bytes: 16 << 10, ..MemoryBudget::new(64 << 20) };
        let (engine, root, mut random) = (Engine::new(&budget), tempfile::tempdir().unwrap(), StdRng::seed_from_u64(1));
        let mut tablets =
            ["a", "b"].map(|name| (Tablet::open(&engine, &root.path().join(name)).unwrap(), HashMap::new()));
        let mut hits = 0;
        for _ in 0..3000 {
            let (tablet, written) = tablets.choose_mut(&mut random).unwrap();
            let (keys, mut changes) =
                (random.random::<[u8; 6]>().map(|key| [key % 80]), ChangeBatchBuilder::with_capacity(0));
            for key in &keys[..3] {
                // Some are too large to be cached.
                let row = vec![random.random(); *[0, 1, 40, 90, 5000].choose(&mut random).unwrap()];
                changes.push(if row.is_empty() { Op::Delete } else { Op::Insert }, key, &row);
                written.insert(*key, (!row.is_empty()).then(|| [&[1, 0], &row[..]].concat()));
            }
            tablet.apply([&changes.finish(1, tablet.applied().offset, 0, 0, None)], true).unwrap();
            for (key, found) in keys.iter().zip(tablet.get(keys.iter().map(|key| &key[..])).unwrap()) {
                assert_eq!(found.as_deref(), written.get(key).and_then(Option::as_deref));
                hits += usize::from(matches!(found, Some(Stored::Cached(_))));
            }
        }
        assert!(hits > 1000 && engine.rows.size_bytes() <= 2 * budget.row_cache_bytes, "{hits} hits");
    }
}
