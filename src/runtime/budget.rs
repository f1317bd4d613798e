use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;

use super::cgroup;
use crate::model::{Result, bail};

const PATIENCE: Duration = Duration::from_secs(5);
/// Requests up to this size have a reserve of their own, a quarter of each pool's size, so large ones cannot shut them out.
const SMALL_BYTES: usize = 512 << 10;

/// Divides `memory.budget`. The remaining 23% is for what cannot be metered: open RocksDB
/// instances, compactions, network buffers and the allocator's slack.
#[derive(Clone)]
pub struct MemoryBudget {
    pub total_bytes: usize,
    /// The block cache, to which memtables are charged too.
    pub cache_bytes: usize,
    pub memtable_bytes: usize,
    pub row_cache_bytes: usize,
    /// Rows on their way to or from the lake. Its cached rows count as block cache.
    pub lake_bytes: usize,
    /// Requests that are still being received.
    pub arriving: Pool,
    /// Writes from their arrival until they are applied.
    pub writes: Pool,
    /// Read requests and their replies.
    pub reads: Pool,
    /// Requests that this server routes for its caller. They wait on the other two, so they cannot share with them.
    pub routed: Pool,
}

impl MemoryBudget {
    pub fn new(total_bytes: usize) -> Self {
        let percent = |share| total_bytes / 100 * share;
        Self {
            total_bytes,
            cache_bytes: percent(27),
            memtable_bytes: percent(16),
            row_cache_bytes: percent(13),
            lake_bytes: percent(4),
            arriving: Pool::new("arriving requests", percent(5)),
            writes: Pool::new("writes", percent(12)),
            reads: Pool::new("reads", percent(8)),
            routed: Pool::new("routed requests", percent(8)),
        }
    }

    /// What one bucket may hold in pending writes, so that a stuck one cannot starve the rest.
    pub fn pending_bytes_per_bucket(&self) -> usize {
        (self.writes.0.limit / 8).min(64 << 20)
    }

    /// Half of the machine's memory, or of the limit that cgroups set if that is less.
    pub fn default_bytes() -> usize {
        let meminfo = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
        let machine_kib = meminfo.split_whitespace().nth(1).and_then(|kib| kib.parse::<usize>().ok());
        let machine_bytes = machine_kib.map_or(4 << 30, |kib| kib << 10);
        machine_bytes.min(cgroup::memory_limit_bytes().unwrap_or(usize::MAX)) / 2
    }
}

#[derive(Clone)]
pub struct Pool(Arc<PoolState>);

struct PoolState {
    name: &'static str,
    limit: usize,
    used: Mutex<Used>,
}

#[derive(Clone, Copy, Default)]
struct Used {
    total: usize,
    by_small: usize,
}

impl Used {
    fn replacing(self, old_bytes: usize, new_bytes: usize) -> Self {
        let if_small = |bytes| if bytes <= SMALL_BYTES { bytes } else { 0 };
        Self {
            total: self.total - old_bytes + new_bytes,
            by_small: self.by_small - if_small(old_bytes) + if_small(new_bytes),
        }
    }
}

impl Pool {
    fn new(name: &'static str, limit: usize) -> Self {
        Self(Arc::new(PoolState { name, limit, used: Mutex::default() }))
    }

    pub fn try_acquire(&self, bytes: usize) -> Result<Permit> {
        let mut permit = Permit { pool: self.clone(), bytes: 0 };
        permit.try_resize(bytes)?;
        Ok(permit)
    }

    /// Counts memory that is in use already, so that later requests are refused in its place.
    pub fn charge(&self, bytes: usize) -> Permit {
        let mut permit = Permit { pool: self.clone(), bytes: 0 };
        permit.force(bytes);
        permit
    }

    /// Charges for `bytes` until their last copy is dropped.
    pub fn charge_for(&self, bytes: Bytes) -> Bytes {
        struct Charged {
            bytes: Bytes,
            _permit: Permit,
        }
        impl AsRef<[u8]> for Charged {
            fn as_ref(&self) -> &[u8] {
                &self.bytes
            }
        }
        Bytes::from_owner(Charged { _permit: self.charge(bytes.len()), bytes })
    }

    pub fn used_bytes(&self) -> usize {
        self.0.used.lock().total
    }
}

/// Gives its bytes back when dropped.
pub struct Permit {
    pool: Pool,
    bytes: usize,
}

impl Permit {
    pub fn size_bytes(&self) -> usize {
        self.bytes
    }

    /// For a caller who cannot push back: it waits a while for room.
    pub async fn grow_patiently(&mut self, bytes: usize) -> Result<()> {
        let since = Instant::now();
        loop {
            match self.try_grow(bytes) {
                Err(_) if since.elapsed() < PATIENCE => tokio::time::sleep(Duration::from_millis(2)).await,
                outcome => return outcome,
            }
        }
    }

    pub fn try_grow(&mut self, bytes: usize) -> Result<()> {
        self.try_resize(self.bytes + bytes)
    }

    /// A request larger than the whole pool is let through when it is nearly alone, or it would never be.
    pub fn try_resize(&mut self, bytes: usize) -> Result<()> {
        let PoolState { name, limit, used } = &*self.pool.0;
        let mut used = used.lock();
        let after = used.replacing(self.bytes, bytes);
        let fits_the_reserve = bytes <= SMALL_BYTES && after.by_small <= limit / 4;
        if !(bytes <= self.bytes || after.total <= *limit || fits_the_reserve || after.total - bytes <= limit / 16) {
            bail!(Overloaded, "the server's memory for {name} is used up; try again shortly");
        }
        (*used, self.bytes) = (after, bytes);
        Ok(())
    }

    fn force(&mut self, bytes: usize) {
        if bytes != self.bytes {
            let mut used = self.pool.0.used.lock();
            (*used, self.bytes) = (used.replacing(self.bytes, bytes), bytes);
        }
    }
}

impl tabletd_core::rows::Permit for Permit {
    fn size_bytes(&self) -> usize {
        self.bytes
    }

    fn try_resize(&mut self, size_bytes: usize) -> Result<()> {
        Permit::try_resize(self, size_bytes)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.force(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_pool_pushes_back_until_permits_return() {
        let pool = Pool::new("writes", 100);
        let mut first = pool.try_acquire(60).unwrap();
        assert!(pool.try_acquire(50).is_err_and(|e| e.code.is_retriable()));
        first.try_resize(50).unwrap();
        let second = pool.try_acquire(50).unwrap();
        assert!(first.try_resize(51).is_err());
        drop((first, second));
        assert_eq!(pool.used_bytes(), 0);
    }

    #[test]
    fn a_large_request_leaves_small_ones_their_reserve() {
        let pool = Pool::new("writes", 4 * SMALL_BYTES);
        let oversized = pool.try_acquire(40 * SMALL_BYTES).unwrap();
        assert!(pool.try_acquire(SMALL_BYTES + 1).is_err());
        let small = pool.try_acquire(SMALL_BYTES).unwrap();
        assert!(pool.try_acquire(1).is_err());
        drop((oversized, small));
        assert_eq!(pool.used_bytes(), 0);
    }
}
