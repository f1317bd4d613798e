//! Local copies of data files, by stored key, in one RocksDB. Each file is a run with its own key prefix,
//! so a commit costs a reader only the files that it added. Runs are ingested as whole table files and
//! dropped as such: they use no memtable, and need no compaction in the background.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use paimon::spec::DataFileMeta;
use parking_lot::{Mutex, RwLock};
use rocksdb::{
    ColumnFamilyDescriptor, DB, DBCompressionType, DEFAULT_COLUMN_FAMILY_NAME, IngestExternalFileOptions, Options,
    ReadOptions, SstFileWriter,
};

use super::columns::Columns;
use super::data_file::Records;
use super::failure;
use super::store::Site;
use super::tasks::Interest;
use crate::kv::Engine;
use crate::kv::classify;
use crate::model::{IoContext, Result, Table, TableId};
use crate::record::{Cells, KeyEncoder};

pub const PARALLEL_LOADS: usize = 4;
/// RocksDB's work for each ingested file grows with their number.
const MAX_RUNS: usize = 16_384;
const OPEN_FILES: i32 = 512;
const PAIR_OVERHEAD_BYTES: usize = 96;
const PREFIX_BYTES: usize = size_of::<u64>();

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct RunKey {
    pub table: TableId,
    pub file: String,
    /// Rows are cached in the reader's schema.
    schema_id: u16,
}

impl RunKey {
    pub fn new(table: &Table, file: &DataFileMeta) -> Self {
        Self { table: table.stored_id(), file: file.file_name.clone(), schema_id: table.schema_id }
    }
}

/// The rows of one data file. A delete has an empty value. They stay until the last holder lets go.
pub struct Run {
    db: Arc<DB>,
    prefix: u64,
    size_bytes: u64,
    last_used: AtomicU64,
}

impl Run {
    fn key(&self, key: &[u8]) -> Vec<u8> {
        [&self.prefix.to_be_bytes(), key].concat()
    }

    /// `places` are in the order of their keys.
    fn get(&self, keys: &[Bytes], places: &[usize]) -> Result<Found> {
        let family = self.db.cf_handle(DEFAULT_COLUMN_FAMILY_NAME).ok_or_else(|| failure("the cache is not open"))?;
        let (prefixed, mut found) = (Vec::from_iter(places.iter().map(|place| self.key(&keys[*place]))), Vec::new());
        for (place, value) in places.iter().zip(self.db.batched_multi_get_cf(family, &prefixed, true)) {
            found.extend(value.map_err(classify)?.map(|value| (*place, Bytes::copy_from_slice(&value))));
        }
        Ok(found)
    }

    fn bounds(&self) -> [[u8; PREFIX_BYTES]; 2] {
        [self.prefix, self.prefix + 1].map(u64::to_be_bytes)
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let (db, [start, end]) = (self.db.clone(), self.bounds());
        let delete = move || {
            if let Err(error) = db.delete_file_in_range(start, end) {
                tracing::warn!("the lake's cache cannot free a file: {error}");
            }
        };
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) => drop(runtime.spawn_blocking(delete)),
            Err(_) => delete(),
        }
    }
}

pub struct Cache {
    site: Arc<Site>,
    options: Options,
    limit_bytes: u64,
    db: Mutex<Option<Arc<DB>>>,
    runs: RwLock<HashMap<RunKey, Arc<Run>>>,
    /// Gives both prefixes and times of use.
    clock: AtomicU64,
}

impl Cache {
    pub fn new(site: Arc<Site>, engine: &Engine, limit_bytes: u64) -> Self {
        let mut options = engine.shared_options();
        options.set_compression_type(DBCompressionType::Lz4);
        options.set_disable_auto_compactions(true);
        options.set_num_levels(2);
        options.set_max_open_files(OPEN_FILES);
        Self { site, options, limit_bytes, db: Mutex::default(), runs: RwLock::default(), clock: AtomicU64::new(0) }
    }

    pub fn size_bytes(&self) -> u64 {
        self.runs.read().values().map(|run| run.size_bytes).sum()
    }

    pub fn find(&self, key: &RunKey) -> Option<Arc<Run>> {
        let run = self.runs.read().get(key)?.clone();
        run.last_used.store(self.clock.fetch_add(1, Relaxed), Relaxed);
        Some(run)
    }

    pub fn retain(&self, keep: impl Fn(&RunKey) -> bool) {
        let unwanted = self.runs.read().keys().filter(|key| !keep(key)).cloned().collect();
        self.remove(unwanted);
    }

    fn remove(&self, keys: Vec<RunKey>) {
        for key in keys {
            let _dropped_unlocked = self.runs.write().remove(&key);
        }
    }

    /// Copies a downloaded data file in. It blocks.
    pub fn load(&self, key: RunKey, table: Arc<Table>, file: &Path, interest: &Interest) -> Result<Arc<Run>> {
        let prefix = self.clock.fetch_add(1, Relaxed);
        let mut run = Run { db: self.open()?, prefix, size_bytes: 0, last_used: AtomicU64::new(prefix) };
        let mut chunks = 0;
        let outcome = self.copy(&mut run, &mut chunks, table, file, interest);
        // Chunks overlap, so all but the first are in level 0, where they are slow to read and cannot be dropped.
        if chunks > 1 && interest.check().is_ok() {
            let [start, end] = run.bounds();
            run.db.compact_range(Some(start), Some(end));
        }
        outcome?;
        let run = Arc::new(run);
        self.runs.write().insert(key, run.clone());
        self.evict();
        Ok(run)
    }

    fn open(&self) -> Result<Arc<DB>> {
        let mut db = self.db.lock();
        if let Some(db) = &*db {
            return Ok(db.clone());
        }
        let family = ColumnFamilyDescriptor::new(DEFAULT_COLUMN_FAMILY_NAME, self.options.clone());
        let opened =
            DB::open_cf_descriptors(&self.options, self.site.local.join("rows"), [family]).map_err(classify)?;
        Ok(db.insert(Arc::new(opened)).clone())
    }

    /// The file is in Paimon's key order and not in ours, so it is sorted a chunk at a time.
    fn copy(
        &self,
        run: &mut Run,
        chunks: &mut usize,
        table: Arc<Table>,
        file: &Path,
        interest: &Interest,
    ) -> Result<()> {
        let columns = Columns::new(table)?;
        let (table, mut records) = (&columns.table, Records::open(file, &columns, interest)?);
        let (mut cells, mut encoder) = (Cells::default(), KeyEncoder::default());
        loop {
            let (mut pairs, mut size_bytes) = (Vec::new(), 0);
            while size_bytes <= self.site.memory_bytes / 2 / PARALLEL_LOADS
                && let Some(record) = records.read()?
            {
                cells.locate(table.columns(), &record.row)?;
                let key = run.key(encoder.key(table, &record.row, &cells)?.0);
                let value = record.value(table);
                size_bytes += key.len() + value.len() + PAIR_OVERHEAD_BYTES;
                pairs.push((key, value));
            }
            if pairs.is_empty() {
                return Ok(());
            }
            *chunks += 1;
            run.size_bytes += self.ingest(&run.db, pairs)?;
        }
    }

    fn ingest(&self, db: &DB, mut pairs: Vec<(Vec<u8>, Vec<u8>)>) -> Result<u64> {
        pairs.sort_unstable();
        let path = self.site.scratch_file()?;
        let mut writer = SstFileWriter::create(&self.options);
        writer.open(&path).map_err(classify)?;
        pairs.into_iter().try_for_each(|(key, value)| writer.put(key, value)).map_err(classify)?;
        writer.finish().map_err(classify)?;
        let size_bytes = path.metadata().at(&path)?.len();
        let mut options = IngestExternalFileOptions::default();
        options.set_move_files(true);
        db.ingest_external_file_opts(&options, vec![&path]).map_err(classify)?;
        Ok(size_bytes)
    }

    /// Runs in use are spared, so a slice larger than the limit can still be read.
    fn evict(&self) {
        let (mut size_bytes, runs) = (self.size_bytes(), self.runs.read());
        let mut count = runs.len();
        let fits = |size_bytes, count| size_bytes <= self.limit_bytes && count <= MAX_RUNS;
        if fits(size_bytes, count) {
            return;
        }
        let mut idle: Vec<_> = runs.iter().filter(|(_, run)| Arc::strong_count(run) == 1).collect();
        idle.sort_by_cached_key(|(_, run)| run.last_used.load(Relaxed));
        let mut evicted = Vec::new();
        for (key, run) in idle {
            if fits(size_bytes, count) {
                break;
            }
            (size_bytes, count) = (size_bytes.saturating_sub(run.size_bytes), count - 1);
            evicted.push(key.clone());
        }
        drop(runs);
        self.remove(evicted);
    }
}

/// What one file has of some keys, each with its place among them. A delete has an empty value.
pub type Found = Vec<(usize, Bytes)>;

/// Where a lookup finds one file's rows.
pub enum Source {
    Cached(Arc<Run>),
    Probed(Found),
}

/// `sources` are newest first.
pub fn get(sources: Vec<Source>, keys: &[Bytes]) -> Result<Vec<Option<Bytes>>> {
    let (mut values, mut open): (_, Vec<_>) = (vec![None; keys.len()], (0..keys.len()).collect());
    open.sort_unstable_by_key(|place| &keys[*place]);
    for source in sources {
        let found = match source {
            Source::Cached(run) => run.get(keys, &open)?,
            Source::Probed(found) => found,
        };
        found.into_iter().for_each(|(place, value)| _ = values[place].get_or_insert(value));
        open.retain(|place| values[*place].is_none());
    }
    Ok(values.into_iter().map(|value| value.filter(|value| !value.is_empty())).collect())
}

/// Merges `runs`, which are newest first, from just after `after`.
pub fn page(
    runs: &[Arc<Run>],
    prefix: &[u8],
    after: &[u8],
    max_rows: usize,
    max_bytes: usize,
) -> Result<Vec<(Bytes, Bytes)>> {
    let mut cursors = Vec::new();
    for run in runs {
        let mut options = ReadOptions::default();
        options.fill_cache(!prefix.is_empty());
        options.set_iterate_upper_bound(run.bounds()[1]);
        let mut cursor = run.db.raw_iterator_opt(options);
        cursor.seek(run.key(prefix.max(after)));
        cursor.status().map_err(classify)?;
        cursors.push(cursor);
    }
    let (mut page, mut size_bytes) = (Vec::new(), 0);
    while page.is_empty() || (page.len() < max_rows && size_bytes < max_bytes) {
        let items = cursors.iter().filter_map(|cursor| cursor.item()).map(|(key, value)| (&key[PREFIX_BYTES..], value));
        // Of equal keys this gives the first, which is the newest.
        let Some((key, value)) = items.min_by_key(|item| item.0).filter(|item| item.0.starts_with(prefix)) else {
            break;
        };
        let key = Bytes::copy_from_slice(key);
        if !value.is_empty() && key != after {
            size_bytes += key.len() + value.len();
            page.push((key.clone(), Bytes::copy_from_slice(value)));
        }
        for cursor in &mut cursors {
            if cursor.key().is_some_and(|found| found[PREFIX_BYTES..] == key) {
                cursor.next();
                cursor.status().map_err(classify)?;
            }
        }
    }
    Ok(page)
}
