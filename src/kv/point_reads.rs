//! Reads many keys that the caches lack. One thread does while the page cache answers. Each read that waits for the
//! disk calls in more, so that the waits overlap.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::thread::Scope;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use rocksdb::perf::{PerfStatsLevel, set_perf_stats};
use rocksdb::{DBPinnableSlice, ReadOptions, Snapshot};
use tabletd_core::Fault;
use tabletd_core::rows::{Permit, Values};
use tokio::sync::Semaphore;

use super::database::Database;
use super::faults::classify;

/// Less than any disk takes, and more than the page cache.
const SLOW_READ: Duration = Duration::from_micros(50);
const HELPERS_FOR_EACH_WAIT: usize = 8;
/// Small enough for the C library to keep them all for the next helpers.
const HELPER_STACK_BYTES: usize = 512 << 10;
/// A thread is not worth starting for less waiting.
const WAIT_PER_THREAD: Duration = Duration::from_millis(2);
/// RocksDB is quicker with several keys at once, but reads their blocks one after another, and all before any row is
/// charged for. So a thread begins with one key, and takes more only while they come quickly and are small.
const KEYS_AT_ONCE_MAX: usize = 32;
const BYTES_AT_ONCE_MAX: usize = 256 << 10;
/// The row cache keeps what is read, so data blocks would mostly be cached in vain. But RocksDB has one switch for
/// them and for indexes and filters, which must find their way back in.
const READS_PER_CACHED_READ: u32 = 32;

struct Reading<'a, P> {
    database: &'a Database,
    moment: Snapshot<'a>,
    keys: &'a [Bytes],
    places: Vec<usize>,
    next: AtomicUsize,
    threads: AtomicU32,
    helpers: Option<&'a Semaphore>,
    gathered: Mutex<(Result<Values, Fault>, &'a mut P)>,
}

/// The keys' values as of one moment. A missing row is empty.
pub(super) fn read<P: Permit + Send>(
    database: &Database,
    keys: &[Bytes],
    (limit_bytes, permit): (usize, &mut P),
    helpers: Option<&Semaphore>,
) -> Result<Vec<Bytes>, Fault> {
    let (moment, buffered) = database.moment(|buffer| Vec::from_iter(keys.iter().map(|key| buffer.share(key))));
    let (mut values, mut places) = (Values::new(keys.len(), limit_bytes, permit), Vec::with_capacity(keys.len()));
    for (place, value) in buffered.into_iter().enumerate() {
        match value {
            Some(value) => values.copy(place, &value, permit)?,
            None => places.push(place),
        }
    }
    // Neighbours share their way through an index.
    places.sort_unstable_by_key(|place| &keys[*place]);
    let (next, threads, gathered) = (0.into(), 1.into(), Mutex::new((Ok(values), permit)));
    let reading = Reading { database, moment, keys, places, next, threads, helpers, gathered };
    std::thread::scope(|scope| reading.work(scope));
    reading.gathered.into_inner().0.map(Values::finish)
}

impl<P: Permit + Send> Reading<'_, P> {
    fn work<'s>(&'s self, scope: &'s Scope<'s, '_>) {
        // Nobody reads RocksDB's counters.
        set_perf_stats(PerfStatsLevel::Disable);
        let (mut options, mut count) = (ReadOptions::default(), 1);
        options.set_snapshot(&self.moment);
        let mut waits = if self.places.len() > 1 { waits_so_far() } else { 0 };
        while let Some(rest @ [_, ..]) = self.places.get(self.next.fetch_add(count, Relaxed)..) {
            let (places, began) = (&rest[..count.min(rest.len())], Instant::now());
            options.fill_cache(rand::random_ratio(1, READS_PER_CACHED_READ));
            let (database, keys) = (self.database, places.iter().map(|place| &self.keys[*place]));
            let found = database.db.batched_multi_get_cf_opt(database.rows(), keys, true, &options);
            let each_took = began.elapsed() / places.len() as u32;
            if !self.gather(places, found) {
                return;
            }
            // On a busy machine, a thread that has only lost the CPU is slow too.
            if each_took > SLOW_READ && std::mem::replace(&mut waits, waits_so_far()) < waits {
                count = 1;
                self.call_helpers(each_took, scope);
            } else {
                count =
                    (4 * count).min(BYTES_AT_ONCE_MAX / database.largest_row_bytes().max(1)).clamp(1, KEYS_AT_ONCE_MAX);
            }
        }
    }

    /// Says whether to go on.
    fn gather(&self, places: &[usize], found: Vec<Result<Option<DBPinnableSlice>, rocksdb::Error>>) -> bool {
        let (gathered, permit) = &mut *self.gathered.lock();
        let Ok(values) = gathered else { return false };
        let copied = places.iter().zip(found).try_for_each(|(place, found)| {
            let found = found.map_err(classify)?;
            let value = found.as_deref().unwrap_or_default();
            self.database.note_row(value.len());
            Ok(values.copy(*place, value, *permit)?)
        });
        copied.map_err(|fault| *gathered = Err(fault)).is_ok()
    }

    fn call_helpers<'s>(&'s self, each_takes: Duration, scope: &'s Scope<'s, '_>) {
        let Some(helpers) = self.helpers.filter(|_| !self.database.has_large_rows()) else { return };
        for _ in 0..HELPERS_FOR_EACH_WAIT {
            let left = self.places.len().saturating_sub(self.next.load(Relaxed));
            let is_wanted =
                each_takes.min(WAIT_PER_THREAD) * left as u32 > WAIT_PER_THREAD * self.threads.load(Relaxed);
            let Some(turn) = is_wanted.then(|| helpers.try_acquire().ok()).flatten() else { return };
            self.threads.fetch_add(1, Relaxed);
            // If there is no thread to be had, the others do its share.
            let _ = std::thread::Builder::new().stack_size(HELPER_STACK_BYTES).spawn_scoped(scope, move || {
                self.work(scope);
                drop(turn);
            });
        }
    }
}

/// How often this thread has given up the CPU by itself.
fn waits_so_far() -> libc::c_long {
    // SAFETY: `rusage` is plain numbers, and the call only fills it in.
    unsafe {
        let mut usage = std::mem::zeroed::<libc::rusage>();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nvcsw
    }
}
