//! One bucket's committed rows in RocksDB. RocksDB's own log is off: the position that the rows
//! have reached is written with them, and recovery replays the changelog from there.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use rocksdb::checkpoint::Checkpoint;
use rocksdb::{
    ColumnFamily, ColumnFamilyDescriptor, DB, DBPinnableSlice, ErrorKind, FlushOptions, ReadOptions, ReadTier,
    WriteBatch, WriteOptions,
};
use serde::{Deserialize, Serialize};

use super::Engine;
use crate::model::{Epoch, Error, ErrorCode, Offset, Result, bail};
use crate::record::{ChangeBatch, Cursor, Op};

const ROWS: &str = "default";
const META: &str = "meta";
const APPLIED_KEY: &[u8] = b"applied";

/// How far into the changelog the rows are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Applied {
    pub offset: Offset,
    /// Of the batch that ends at `offset`.
    pub epoch: Epoch,
    /// Meaningless for a `WAL` changelog, whose writes do not know if their key is new.
    pub rows: u64,
}

/// The only writer of its RocksDB instance.
pub struct Tablet {
    reader: TabletReader,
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

pub struct Page {
    pub values: Vec<Bytes>,
    /// Empty after the last page.
    pub resume_after: Bytes,
}

impl Tablet {
    pub fn open(engine: &Engine, dir: &Path) -> Result<Self> {
        let (rows, meta, _bloom) = engine.options();
        let families = [ColumnFamilyDescriptor::new(ROWS, rows), ColumnFamilyDescriptor::new(META, meta.clone())];
        let db = DB::open_cf_descriptors(&meta, dir, families)?;
        let applied = read_applied(&db, &ReadOptions::default())?;
        let reader = TabletReader(Arc::new(Instance { db, closing: AtomicBool::new(false), _bloom }));
        Ok(Self { reader, applied, unflushed_bytes: 0 })
    }

    pub fn applied(&self) -> Applied {
        self.applied
    }

    pub fn reader(&self) -> &TabletReader {
        &self.reader
    }

    /// Applies consecutive batches, all or none. Unless it `may_wait`, it fails with `Overloaded`
    /// where RocksDB would stall.
    pub fn apply<'a>(&mut self, batches: impl IntoIterator<Item = &'a ChangeBatch>, may_wait: bool) -> Result<()> {
        let db = &self.reader.0.db;
        let (mut write, mut applied, mut value) = (WriteBatch::default(), self.applied, Vec::new());
        for batch in batches {
            assert_eq!(batch.header.base_offset, applied.offset, "batches must be applied in order");
            for record in batch.records() {
                let record = record?;
                match record.op {
                    Op::UpdateBefore => {}
                    Op::Delete => {
                        write.delete(record.key);
                        applied.rows = applied.rows.saturating_sub(1);
                    }
                    Op::Insert | Op::UpdateAfter => {
                        value.clear();
                        value.extend(batch.header.schema_id.to_le_bytes());
                        value.extend_from_slice(record.row);
                        write.put(record.key, &value);
                        applied.rows += u64::from(record.op == Op::Insert);
                    }
                }
            }
            (applied.offset, applied.epoch) = (batch.header.end_offset(), batch.header.leader_epoch);
        }
        let position = [applied.offset, applied.epoch, applied.rows].map(u64::to_le_bytes);
        write.put_cf(family(db, META), APPLIED_KEY, position.as_flattened());
        let mut options = WriteOptions::default();
        options.disable_wal(true);
        options.set_no_slowdown(!may_wait);
        let size_bytes = write.size_in_bytes();
        db.write_opt(write, &options)?;
        self.applied = applied;
        self.unflushed_bytes += size_bytes;
        Ok(())
    }

    /// At least what the memtables hold.
    pub fn unflushed_bytes(&self) -> usize {
        self.unflushed_bytes
    }

    /// Starts a flush and returns.
    pub fn flush_in_background(&mut self) -> impl FnOnce() -> Result<()> + Send + use<> {
        self.unflushed_bytes = 0;
        let reader = self.reader.clone();
        move || {
            let (db, mut options) = (&reader.0.db, FlushOptions::default());
            options.set_wait(false);
            Ok(db.flush_cfs_opt(&[family(db, ROWS), family(db, META)], &options)?)
        }
    }

    /// The offset from which a crash would make this tablet replay.
    pub fn flushed_offset(&self) -> Result<Offset> {
        let mut options = ReadOptions::default();
        options.set_read_tier(ReadTier::Persisted);
        Ok(read_applied(&self.reader.0.db, &options)?.offset)
    }

    /// Blocks until readers have let go, so that the directory can be opened again. It flushes.
    pub fn close(self) {
        let mut instance = self.reader.0;
        instance.closing.store(true, Relaxed);
        while let Err(shared) = Arc::try_unwrap(instance) {
            instance = shared;
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl TabletReader {
    /// Each value is a schema id and a row.
    pub fn get<'a>(&self, keys: impl IntoIterator<Item = &'a [u8]>) -> Result<Vec<Option<DBPinnableSlice<'_>>>> {
        let db = &self.0.db;
        db.batched_multi_get_cf(family(db, ROWS), keys, false).into_iter().map(|value| Ok(value?)).collect()
    }

    /// The rows whose keys start with `prefix` and come after `after`.
    pub fn page(&self, prefix: &[u8], after: &[u8], max_rows: usize, max_bytes: usize) -> Result<Page> {
        let mut options = ReadOptions::default();
        options.fill_cache(!prefix.is_empty());
        let mut rows = self.0.db.raw_iterator_opt(options);
        rows.seek(prefix.max(after));
        if rows.key() == Some(after) {
            rows.next();
        }
        let (mut page, mut size_bytes) = (Page { values: Vec::new(), resume_after: Bytes::new() }, 0);
        while let Some((key, value)) = rows.item().filter(|(key, _)| key.starts_with(prefix)) {
            page.values.push(Bytes::copy_from_slice(value));
            size_bytes += value.len() + 32;
            if page.values.len() >= max_rows || size_bytes >= max_bytes {
                page.resume_after = Bytes::copy_from_slice(key);
                break;
            }
            rows.next();
        }
        rows.status()?;
        Ok(page)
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
        rows.status()?;
        Ok(count)
    }

    /// Links a consistent copy into `dir` while writes go on, and says where that copy stands.
    pub fn checkpoint(&self, engine: &Engine, dir: &Path) -> Result<Applied> {
        Checkpoint::new(&self.0.db)?.create_checkpoint(dir)?;
        let (_, options, _) = engine.options();
        let families = [ROWS, META].map(|name| ColumnFamilyDescriptor::new(name, options.clone()));
        read_applied(&DB::open_cf_descriptors_read_only(&options, dir, families, false)?, &ReadOptions::default())
    }
}

fn family<'a>(db: &'a DB, name: &str) -> &'a ColumnFamily {
    db.cf_handle(name).expect("both families are opened")
}

fn read_applied(db: &DB, options: &ReadOptions) -> Result<Applied> {
    let Some(stored) = db.get_cf_opt(family(db, META), APPLIED_KEY, options)? else { return Ok(Applied::default()) };
    let mut cursor = Cursor::new(&stored);
    Ok(Applied { offset: cursor.u64()?, epoch: cursor.u64()?, rows: cursor.u64()? })
}

impl From<rocksdb::Error> for Error {
    fn from(error: rocksdb::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Corruption => ErrorCode::Damaged,
            ErrorKind::Incomplete => ErrorCode::Overloaded,
            _ if error.as_ref().contains("No space left") => ErrorCode::DiskFull,
            _ => ErrorCode::Storage,
        };
        Self::new(code, format!("RocksDB: {error}"))
    }
}
