//! An open RocksDB instance with a tablet's two column families.

use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rocksdb::{ColumnFamily, ColumnFamilyDescriptor, DB, FlushOptions, ReadOptions, ReadTier, WriteBatch, properties};
use tabletd_core::Fault;
use tabletd_core::rows::Applied;

use super::engine::Engine;
use super::faults::{classify, classify_open};
use crate::model::LeaderEpoch;
use crate::record::Cursor;

pub(super) const ROWS: &str = "default";
const META: &str = "meta";
const APPLIED_KEY: &[u8] = b"applied";
const FLUSH_POLL: Duration = Duration::from_millis(1);

pub(super) struct Database {
    db: DB,
    _bloom: Option<Arc<()>>,
}

impl Deref for Database {
    type Target = DB;

    fn deref(&self) -> &DB {
        &self.db
    }
}

impl Database {
    pub fn open(engine: &Engine, dir: &Path) -> Result<Self, Fault> {
        let (rows, mut meta, _bloom) = engine.options();
        // Each flush adds a file for this one entry, and each file takes a descriptor.
        meta.set_level_zero_file_num_compaction_trigger(1);
        meta.set_arena_block_size(4 << 10);
        let families = [ColumnFamilyDescriptor::new(ROWS, rows), ColumnFamilyDescriptor::new(META, meta.clone())];
        Ok(Self { db: DB::open_cf_descriptors(&meta, dir, families).map_err(classify_open)?, _bloom })
    }

    pub fn open_read_only(engine: &Engine, dir: &Path) -> Result<Self, Fault> {
        let (_, options, _) = engine.options();
        let families = [ROWS, META].map(|name| ColumnFamilyDescriptor::new(name, options.clone()));
        let db = DB::open_cf_descriptors_read_only(&options, dir, families, false).map_err(classify)?;
        Ok(Self { db, _bloom: None })
    }

    pub fn rows(&self) -> &ColumnFamily {
        self.family(ROWS)
    }

    fn family(&self, name: &str) -> &ColumnFamily {
        self.db.cf_handle(name).expect("both families are opened")
    }

    pub fn families(&self) -> [&ColumnFamily; 2] {
        [ROWS, META].map(|name| self.family(name))
    }

    pub fn put_applied(&self, write: &mut WriteBatch, applied: Applied) {
        let position = [applied.offset, applied.epoch.0, applied.rows].map(u64::to_le_bytes);
        write.put_cf(self.family(META), APPLIED_KEY, position.as_flattened());
    }

    pub fn applied(&self) -> Result<Applied, Fault> {
        self.applied_in(ReadTier::All)
    }

    /// From where a crash would make this tablet replay.
    pub fn flushed(&self) -> Result<Applied, Fault> {
        self.applied_in(ReadTier::Persisted)
    }

    fn applied_in(&self, tier: ReadTier) -> Result<Applied, Fault> {
        let mut options = ReadOptions::default();
        options.set_read_tier(tier);
        let stored = self.db.get_cf_opt(self.family(META), APPLIED_KEY, &options).map_err(classify)?;
        let Some(mut cursor) = stored.as_deref().map(Cursor::new) else { return Ok(Applied::default()) };
        Ok(Applied { offset: cursor.u64()?, epoch: LeaderEpoch(cursor.u64()?), rows: cursor.u64()? })
    }

    pub fn start_flush(&self) -> Result<(), Fault> {
        let mut options = FlushOptions::default();
        options.set_wait(false);
        self.db.flush_cfs_opt(&self.families(), &options).map_err(classify)
    }

    /// Says whether it was in time. It polls, because RocksDB's own wait has no time limit and its flush threads serve
    /// every tablet.
    pub fn flush_until(&self, deadline: Instant) -> Result<bool, Fault> {
        let is_flushed =
            |family| self.db.property_int_value_cf(family, properties::NUM_IMMUTABLE_MEM_TABLE) == Ok(Some(0));
        if Instant::now() < deadline {
            self.start_flush()?;
        }
        while Instant::now() < deadline {
            if self.families().into_iter().all(is_flushed) {
                return Ok(true);
            }
            std::thread::sleep(FLUSH_POLL);
        }
        Ok(false)
    }
}
