//! RocksDB's settings, and the caches, memtable budget and threads that all tablets share.

use std::sync::Arc;

use rocksdb::{
    BlockBasedOptions, Cache, ChecksumType, DBCompressionType, DataBlockIndexType, Env, LogLevel, Options,
    WriteBufferManager,
};
use tokio::sync::Semaphore;

use super::row_cache::RowCaches;
use super::write_buffer::Room;
use crate::runtime::{MemoryBudget, Pool, Workers, cores};

/// Small spills gather in the memtable up to this. It adds to the log that a restart replays.
const MEMTABLE_BYTES: usize = 32 << 20;

#[derive(Clone)]
pub struct Engine {
    cache: Cache,
    pub(super) rows: RowCaches,
    pub(super) large_readers: Arc<Semaphore>,
    /// The threads that reads may call in while they wait for the disk.
    pub(super) read_helpers: Arc<Semaphore>,
    pub(super) room: Arc<Room>,
    /// For the writes that are too large for that room.
    pub(super) writes: Pool,
    pub(super) spillers: Workers,
    /// Starting a flush blocks while RocksDB has a backlog.
    pub flushers: Workers,
    memtables: WriteBufferManager,
    /// For write buffers and memtables together.
    memtable_limit: usize,
}

impl Engine {
    pub fn new(budget: &MemoryBudget) -> Self {
        let cores = cores() as i32;
        if let Ok(mut shared_threads) = Env::new() {
            shared_threads.set_high_priority_background_threads((cores / 2).max(2));
            shared_threads.set_low_priority_background_threads((cores / 2).max(2));
        }
        // RocksDB charges memtables to its cache, but knows nothing of write buffers.
        let buffer_bytes = budget.memtable_bytes / 2;
        // Unlike the LRU cache it takes no lock on a hit. Zero lets it size its table as it fills.
        let cache = Cache::new_hyper_clock_cache(budget.cache_bytes - buffer_bytes, 0);
        Self {
            rows: RowCaches::new(budget.row_cache_bytes, 2 * cores as usize),
            large_readers: Arc::new(Semaphore::new(budget.large_readers)),
            read_helpers: Arc::new(Semaphore::new(budget.readers as usize)),
            room: Room::new(buffer_bytes),
            writes: budget.writes.clone(),
            flushers: Workers::new(4),
            spillers: Workers::new((cores as u32 / 2).max(2)),
            memtables: WriteBufferManager::new_write_buffer_manager_with_cache(
                budget.memtable_bytes,
                false,
                cache.clone(),
            ),
            memtable_limit: budget.memtable_bytes,
            cache,
        }
    }

    pub fn cache_bytes(&self) -> usize {
        self.cache.get_usage() + self.room.used_bytes() + self.rows.size_bytes()
    }

    pub fn memtable_bytes(&self) -> usize {
        self.memtables.get_usage() + self.room.used_bytes()
    }

    /// Only a tablet that is being written flushes by itself, so quiet ones must be told to make room.
    pub fn wants_flushes(&self) -> bool {
        self.memtable_bytes() > self.memtable_limit / 4 * 3
    }

    /// Sealed buffers are left out: their rows are in a memtable too by the end, and they hold their own tablet back.
    pub fn is_over_budget(&self) -> bool {
        self.memtables.get_usage() + self.room.open_bytes() > self.memtable_limit / 2 * 3
    }

    /// For an instance that is not a tablet but shares the tablets' memory and threads.
    pub fn shared_options(&self) -> Options {
        self.options().1
    }

    /// For the rows, and for all else.
    pub fn options(&self) -> (Options, Options) {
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
        // It reads this checksum too, which is several times cheaper than a portable build's CRC32c.
        table.set_checksum_type(ChecksumType::XXHash64);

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
        // The last level has nine tenths of the data, and is rewritten least.
        rows.set_bottommost_compression_type(DBCompressionType::Lz4);
        (rows, meta)
    }
}
