use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::cgroup;
use crate::model::{Result, error};

const PATIENCE: Duration = Duration::from_secs(5);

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
    used: AtomicUsize,
}

impl Pool {
    fn new(name: &'static str, limit: usize) -> Self {
        Self(Arc::new(PoolState { name, limit, used: AtomicUsize::new(0) }))
    }

    pub fn try_acquire(&self, bytes: usize) -> Result<Permit> {
        let mut permit = Permit { pool: self.clone(), bytes: 0 };
        permit.try_resize(bytes)?;
        Ok(permit)
    }

    /// Counts memory that is in use already, so that later requests are refused in its place.
    pub fn charge(&self, bytes: usize) -> Permit {
        self.0.used.fetch_add(bytes, Relaxed);
        Permit { pool: self.clone(), bytes }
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
        self.0.used.load(Relaxed)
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
        used.fetch_update(Relaxed, Relaxed, |used| {
            let others = used - self.bytes;
            (bytes <= self.bytes || others + bytes <= *limit || others <= limit / 16).then_some(others + bytes)
        })
        .map_err(|_| error!(Overloaded, "the server's memory for {name} is used up; try again shortly"))?;
        self.bytes = bytes;
        Ok(())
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
        self.pool.0.used.fetch_sub(self.bytes, Relaxed);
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
        let oversized = pool.try_acquire(500).unwrap();
        assert!(pool.try_acquire(1).is_err());
        drop(oversized);
    }
}
