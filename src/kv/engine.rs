//! RocksDB's settings, and the caches, memtable budget and threads that all tablets share.

use std::sync::Arc;

use rocksdb::{
    BlockBasedOptions, Cache, ChecksumType, DBCompressionType, DataBlockIndexType, Env, LogLevel, Options,
    WriteBufferManager,
};
use tokio::sync::Semaphore;

use super::row_cache::RowCache;
use crate::runtime::MemoryBudget;

/// Also bounds the log that a restart replays.
const MEMTABLE_BYTES: usize = 32 << 20;

#[derive(Default)]
struct Blooms(Arc<()>);

#[derive(Clone)]
pub struct Engine {
    cache: Cache,
    pub(super) rows: RowCache,
    pub(super) large_readers: Arc<Semaphore>,
    memtables: WriteBufferManager,
    memtable_limit: usize,
    /// Each tablet with a memtable bloom filter holds a clone. The filters are allocated up front,
    /// so thousands of tablets cannot all have one.
    blooms: Arc<Blooms>,
}

impl Engine {
    pub fn new(budget: &MemoryBudget) -> Self {
        let cores = std::thread::available_parallelism().map_or(2, usize::from) as i32;
        if let Ok(mut shared_threads) = Env::new() {
            shared_threads.set_high_priority_background_threads((cores / 2).max(2));
            shared_threads.set_low_priority_background_threads((cores / 2).max(2));
        }
        // Unlike the LRU cache it takes no lock on a hit. Zero lets it size its table as it fills.
        let cache = Cache::new_hyper_clock_cache(budget.cache_bytes, 0);
        let memtables =
            WriteBufferManager::new_write_buffer_manager_with_cache(budget.memtable_bytes, false, cache.clone());
        let rows = RowCache::new(budget.row_cache_bytes);
        let large_readers = Arc::new(Semaphore::new(budget.large_readers));
        Self { cache, rows, large_readers, memtables, memtable_limit: budget.memtable_bytes, blooms: Arc::default() }
    }

    pub fn cache_bytes(&self) -> usize {
        self.cache.get_usage() + self.rows.size_bytes()
    }

    pub fn memtable_bytes(&self) -> usize {
        self.memtables.get_usage()
    }

    /// RocksDB only flushes the tablet being written, so quiet ones must be told to make room.
    pub fn wants_flushes(&self) -> bool {
        self.memtable_bytes() > self.memtable_limit / 4 * 3
    }

    pub fn is_over_budget(&self) -> bool {
        self.memtable_bytes() > self.memtable_limit / 2 * 3
    }

    /// For an instance that is not a tablet but shares the tablets' memory and threads.
    pub fn shared_options(&self) -> Options {
        self.options().1
    }

    /// The options, and a token to keep for as long as the tablet is open.
    pub fn options(&self) -> (Options, Options, Option<Arc<()>>) {
        let mut table = BlockBasedOptions::default();
        table.set_block_cache(&self.cache);
        table.set_bloom_filter(10.0, false);
        table.set_cache_index_and_filter_blocks(true);
        table.set_pin_l0_filter_and_index_blocks_in_cache(true);
        // A lookup walks from a restart point to its row, missing the CPU cache at each step.
        table.set_block_restart_interval(2);
        table.set_data_block_index_type(DataBlockIndexType::BinaryAndHash);
        // Fluss's Java client opens snapshot files itself, with RocksDB 6.20.
        table.set_format_version(5);
        table.set_checksum_type(ChecksumType::CRC32c);

        // A tablet flushes by itself when it closes, so that it can give up. The bindings have no setter for this.
        let mut meta = Options::default()
            .get_options_from_string("avoid_flush_during_shutdown=true")
            .expect("RocksDB has this option");
        meta.set_block_based_table_factory(&table);
        meta.create_if_missing(true);
        meta.create_missing_column_families(true);
        meta.set_atomic_flush(true);
        meta.set_write_buffer_manager(&self.memtables);
        meta.set_write_buffer_size(MEMTABLE_BYTES);
        meta.set_max_write_buffer_number(3);
        meta.set_compression_type(DBCompressionType::None);
        meta.set_allow_concurrent_memtable_write(false);
        // Left to one sync at its end, a large file holds up every log's syncs on that disk.
        meta.set_bytes_per_sync(512 << 10);
        // The rest keeps an empty tablet small, in memory, on disk and in descriptors.
        meta.set_arena_block_size(64 << 10);
        meta.set_manifest_preallocation_size(64 << 10);
        meta.set_max_manifest_file_size(4 << 20);
        meta.set_max_file_opening_threads(1);
        meta.set_stats_dump_period_sec(0);
        meta.set_stats_persist_period_sec(0);
        meta.set_info_logger(rocksdb::InfoLogger::new_callback_logger(LogLevel::Error, |level, message| {
            if matches!(level, LogLevel::Error | LogLevel::Fatal) {
                tracing::warn!("RocksDB: {message}");
            }
        }));

        let mut rows = meta.clone();
        rows.set_compression_per_level(&[DBCompressionType::None, DBCompressionType::Lz4]);
        let bloom =
            (Arc::strong_count(&self.blooms.0) <= self.memtable_limit / (8 << 20)).then(|| self.blooms.0.clone());
        if bloom.is_some() {
            rows.set_memtable_prefix_bloom_ratio(0.02);
            rows.set_memtable_whole_key_filtering(true);
        }
        (rows, meta, bloom)
    }
}
