//! How `memory.budget` is divided.

use super::cgroup;
use super::pool::{Overdraft, Pool, Reach};

const MEMTABLE_BYTES_MIN: usize = 10 << 20;
/// Enough to replace a row of the largest size, whatever the budget.
const OVERDRAFT_BYTES_MIN: usize = 128 << 20;
/// In a smaller budget, caches, open tablets and large reads give up part of their shares to costs that do not shrink with it.
const ROOMY_BYTES: usize = 512 << 20;

/// What is not shared out is for what cannot be metered: open RocksDB instances, compactions, network buffers and
/// the allocator's slack.
#[derive(Clone)]
pub struct MemoryBudget {
    pub total_bytes: usize,
    /// The block cache, together with the write buffers and memtables.
    pub cache_bytes: usize,
    pub memtable_bytes: usize,
    pub row_cache_bytes: usize,
    /// How many tablets may be open at once.
    pub awake_tablets: usize,
    /// How many reads of rows may wait for the disk at once, and how many more threads they may call in.
    pub readers: u32,
    /// How many threads may read at once from tablets that have large rows. A row is read before its size is known.
    pub large_readers: usize,
    /// Rows on their way to or from the lake. Its cached rows count as block cache.
    pub lake_bytes: usize,
    /// The most that an upload of logs gathers, and about what blocks that were read from remote storage may take.
    pub archive_bytes: usize,
    /// Requests that are still being received.
    pub arriving: Pool,
    /// Writes from their arrival until they are applied.
    pub writes: Pool,
    /// Read requests and their replies.
    pub reads: Pool,
    /// Requests that this server routes for its caller. They wait on the other two, so they cannot share with them.
    pub routed: Pool,
    /// Readers who wait for changes. They stay for long, so they have no share in the room that others take turns at.
    pub followers: Pool,
}

impl MemoryBudget {
    pub fn new(total_bytes: usize) -> Self {
        let percent = |share| total_bytes / 100 * share;
        let kept_bytes = (2 * total_bytes).saturating_sub(ROOMY_BYTES).clamp(total_bytes / 8 * 3, total_bytes);
        let kept = |share| kept_bytes / 100 * share;
        let large_bytes = |share: usize| share.max(OVERDRAFT_BYTES_MIN / 8 * 5);
        let overdraft = Overdraft::new(percent(30).max(OVERDRAFT_BYTES_MIN), large_bytes(kept(40)));
        // A large routed write must leave room for its own batches.
        let headroom = large_bytes(percent(40)) - large_bytes(kept(40));
        let pool_for_writes =
            |name, share, reach| Pool::with_headroom(name, percent(share), &overdraft, reach, headroom);
        let pool = |name, share, reach| Pool::new(name, percent(share), &overdraft, reach);
        Self {
            total_bytes,
            cache_bytes: kept(27).max(MEMTABLE_BYTES_MIN / 2 * 3),
            memtable_bytes: kept(16).max(MEMTABLE_BYTES_MIN),
            row_cache_bytes: kept(if total_bytes < ROOMY_BYTES { 6 } else { 13 }),
            awake_tablets: (kept_bytes >> 20).max(64),
            readers: (total_bytes >> 25).clamp(8, 64) as u32,
            large_readers: (total_bytes >> 28).max(1),
            lake_bytes: percent(4),
            archive_bytes: percent(1).clamp(2 << 20, 64 << 20),
            arriving: pool_for_writes("arriving requests", 5, Reach::Half),
            writes: pool_for_writes("writes", 12, Reach::Whole),
            reads: pool("reads", 8, Reach::Whole),
            routed: pool("routed requests", 8, Reach::Half),
            followers: pool("followers of changes", 8, Reach::Nothing),
        }
    }

    /// What one bucket may hold in pending writes, so that a stuck one cannot starve the rest.
    pub fn pending_bytes_per_bucket(&self) -> usize {
        (self.writes.limit_bytes() / 8).min(64 << 20)
    }

    /// Even one that dozes takes some memory.
    pub fn replicas_max(&self) -> u32 {
        (self.total_bytes / (64 << 10)).try_into().unwrap_or(u32::MAX)
    }

    /// Half of the machine's memory, or of the limit that cgroups set if that is less.
    pub fn default_bytes() -> usize {
        let meminfo = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
        let machine_kib = meminfo.split_whitespace().nth(1).and_then(|kib| kib.parse::<usize>().ok());
        let machine_bytes = machine_kib.map_or(4 << 30, |kib| kib << 10);
        machine_bytes.min(cgroup::memory_limit_bytes().unwrap_or(usize::MAX)) / 2
    }
}
