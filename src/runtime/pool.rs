//! Shares of the memory budget, and the permits that requests hold in them.
//!
//! A permit's size decides where it counts, so that no kind of caller can shut another out. Small ones have a reserve
//! beyond the pool's limit. Large ones count against an overdraft that all pools share, and all but the small ones
//! against one total.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::model::{Error, ErrorCode, Result, bail, error};

/// Longer than a caller who has stopped reading may keep memory that is wanted.
const PATIENCE: Duration = Duration::from_secs(20);
const SMALL_BYTES: usize = 512 << 10;
/// For so long after it has turned someone down, a pool counts as short.
const SHORTAGE: Duration = Duration::from_secs(2);

pub(super) struct Overdraft {
    limit: usize,
    /// Of large and medium permits together. One that takes half the overdraft may go past it, to the overdraft's limit.
    total_limit: usize,
    used: Mutex<Used>,
    /// Waiters in all pools, and their bell.
    waiters: AtomicUsize,
    freed: Notify,
}

impl Overdraft {
    pub fn new(limit: usize, total_limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            total_limit,
            used: Mutex::default(),
            waiters: AtomicUsize::new(0),
            freed: Notify::new(),
        })
    }
}

/// How far into the overdraft a pool may go.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    Nothing,
    /// For requests that go on to need the other pools.
    Half,
    Whole,
}

#[derive(Clone)]
pub struct Pool(Arc<PoolState>);

struct PoolState {
    name: &'static str,
    limit: usize,
    reach: Reach,
    /// How far it may go past the total of all pools.
    headroom: usize,
    overdraft: Arc<Overdraft>,
    used: Mutex<Used>,
    /// A line for each size. Its lock is fair, and only the first in line looks for room.
    lines: [tokio::sync::Mutex<()>; 3],
    /// What those who wait have in hand already.
    waiting_bytes: AtomicUsize,
    growers: AtomicUsize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Size {
    Small,
    Medium,
    Large,
}

#[derive(Clone, Copy, Default)]
struct Used {
    by_size: [usize; 3],
    refused_at: Option<Instant>,
}

impl Used {
    fn is_short(&self) -> bool {
        self.refused_at.is_some_and(|at| at.elapsed() < SHORTAGE)
    }
}

/// Adds to a counter for as long as it lives.
struct Counted<'a>(&'a AtomicUsize, usize);

impl<'a> Counted<'a> {
    /// Also gives what the counter was.
    fn new(counter: &'a AtomicUsize, amount: usize) -> (Self, usize) {
        (Self(counter, amount), counter.fetch_add(amount, SeqCst))
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, SeqCst);
    }
}

impl Pool {
    pub(super) fn new(name: &'static str, limit: usize, overdraft: &Arc<Overdraft>, reach: Reach) -> Self {
        Self::with_headroom(name, limit, overdraft, reach, 0)
    }

    pub(super) fn with_headroom(
        name: &'static str,
        limit: usize,
        overdraft: &Arc<Overdraft>,
        reach: Reach,
        headroom: usize,
    ) -> Self {
        let (used, lines, waiting_bytes, growers) = Default::default();
        Self(Arc::new(PoolState {
            name,
            limit,
            reach,
            headroom,
            overdraft: overdraft.clone(),
            used,
            lines,
            waiting_bytes,
            growers,
        }))
    }

    pub fn try_acquire(&self, bytes: usize) -> Result<Permit> {
        let mut permit = self.charge(0);
        permit.try_resize(bytes)?;
        Ok(permit)
    }

    /// For a caller who has a lot under way already, and so no claim on the reserve however small each part is.
    pub fn try_acquire_in_bulk(&self, bytes: usize) -> Result<Permit> {
        let mut permit = Permit { pool: self.clone(), bytes: 0, least: Size::Medium };
        permit.try_resize(bytes).map(|()| permit)
    }

    /// Waits its turn for memory that is yet to be taken.
    pub async fn reserve(&self, bytes: usize) -> Result<Permit> {
        self.admit(bytes, 0).await
    }

    /// The same for a request that has `held_bytes` already. Only so much may wait; more is refused at once.
    pub async fn admit(&self, bytes: usize, held_bytes: usize) -> Result<Permit> {
        match (self.0.overdraft.waiters.load(SeqCst) == 0).then(|| self.try_acquire(bytes)) {
            Some(Ok(permit)) => Ok(permit),
            _ => self.patiently(PATIENCE, held_bytes, self.await_turn(bytes)).await,
        }
    }

    /// With no deadline, for a stream that holds nothing meanwhile.
    pub async fn await_turn(&self, bytes: usize) -> Result<Permit> {
        let (mut permit, _waiter) = (self.charge(0), Counted::new(&self.0.overdraft.waiters, 1));
        let _first = self.0.lines[self.size_of(bytes) as usize].lock().await;
        permit.resize_when_possible(bytes).await.map(|()| permit)
    }

    async fn patiently<T>(
        &self,
        patience: Duration,
        held_bytes: usize,
        wait: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let (_waiting, ahead_bytes) = Counted::new(&self.0.waiting_bytes, held_bytes);
        // Large requests get only half of the waiting room.
        let room_bytes = if held_bytes <= SMALL_BYTES { 2 * self.0.limit } else { self.0.limit };
        let may_wait = held_bytes == 0 || ahead_bytes == 0 || ahead_bytes + held_bytes <= room_bytes;
        let _waiter = Counted::new(&self.0.overdraft.waiters, 1);
        let waited = tokio::time::timeout(if may_wait { patience } else { Duration::ZERO }, wait).await;
        waited.unwrap_or_else(|_| Err(self.used_up()))
    }

    /// Counts memory that is in use already, so that later requests are refused in its place.
    pub fn charge(&self, bytes: usize) -> Permit {
        let mut permit = Permit { pool: self.clone(), bytes: 0, least: Size::Small };
        permit.force(bytes);
        permit
    }

    /// Charges for `bytes` until their last copy is dropped.
    pub fn charge_for(&self, bytes: Bytes) -> Bytes {
        let permit = self.charge(bytes.len());
        keep_with(bytes, permit)
    }

    pub fn limit_bytes(&self) -> usize {
        self.0.limit
    }

    pub fn used_bytes(&self) -> usize {
        self.0.used.lock().by_size.iter().sum()
    }

    /// Whether someone wants memory that this pool's permits hold.
    pub fn is_short(&self) -> bool {
        let is_short = self.0.used.lock().is_short();
        is_short || self.0.overdraft.used.lock().is_short()
    }

    fn size_of(&self, bytes: usize) -> Size {
        match bytes {
            ..=SMALL_BYTES => Size::Small,
            _ if bytes <= self.0.limit / 2 => Size::Medium,
            _ => Size::Large,
        }
    }

    fn large_bytes_max(&self) -> usize {
        self.0.overdraft.limit / 2 * self.0.reach as usize
    }

    fn used_up(&self) -> Error {
        error!(Overloaded, "the server's memory for {} is used up; try again shortly", self.0.name)
    }
}

/// Keeps `companion` until the last copy of `bytes` is dropped.
pub fn keep_with(bytes: Bytes, companion: impl Send + 'static) -> Bytes {
    struct Accompanied<T>(Bytes, T);
    impl<T> AsRef<[u8]> for Accompanied<T> {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    Bytes::from_owner(Accompanied(bytes, companion))
}

/// Gives its bytes back when dropped.
pub struct Permit {
    pool: Pool,
    bytes: usize,
    /// It counts as no smaller than this.
    least: Size,
}

impl Permit {
    pub fn size_bytes(&self) -> usize {
        self.bytes
    }

    /// The most that it could be granted.
    pub fn largest_bytes(&self) -> usize {
        self.pool.large_bytes_max().max(self.pool.0.limit / 2)
    }

    /// Waits a while for memory that is yet to be taken. Work that has begun goes before those in line, who may be
    /// waiting for it to end.
    pub async fn grow_patiently(&mut self, bytes: usize) -> Result<()> {
        self.resize_patiently(self.bytes + bytes, 0).await
    }

    /// The same for memory that has been taken: `bytes` is all that the holder has now.
    pub async fn cover(&mut self, bytes: usize) -> Result<()> {
        self.resize_patiently(bytes, bytes.saturating_sub(self.bytes)).await
    }

    /// Holders who all need more would wait for each other. So they move to the overdraft, and if that is full too,
    /// all but one soon give up.
    async fn resize_patiently(&mut self, bytes: usize, held_bytes: usize) -> Result<()> {
        let pool = self.pool.clone();
        let may_move = self.bytes > 0 && pool.size_of(bytes) == Size::Medium;
        if self.try_resize(bytes).is_ok() || (may_move && self.resize_as(Size::Large, bytes, false)) {
            return Ok(());
        }
        let (_growing, ahead) = Counted::new(&pool.0.growers, usize::from(bytes > SMALL_BYTES));
        let patience = if ahead > 0 && bytes > SMALL_BYTES { PATIENCE / 4 } else { PATIENCE };
        pool.patiently(patience, held_bytes, self.resize_when_possible(bytes)).await
    }

    async fn resize_when_possible(&mut self, bytes: usize) -> Result<()> {
        let overdraft = self.pool.0.overdraft.clone();
        loop {
            let freed = overdraft.freed.notified();
            match self.try_resize(bytes) {
                // Asking again keeps the shortage known.
                Err(error) if error.code == ErrorCode::Overloaded => {
                    _ = tokio::time::timeout(SHORTAGE / 2, freed).await
                }
                outcome => return outcome,
            }
        }
    }

    /// What has been logged can be read, even by a server with less memory than its writer had.
    pub fn try_resize_for_stored(&mut self, bytes: usize) -> Result<()> {
        self.try_resize(bytes.min(self.largest_bytes())).map(|()| self.force(bytes))
    }

    pub fn try_grow(&mut self, bytes: usize) -> Result<()> {
        self.try_resize(self.bytes + bytes)
    }

    pub fn try_resize(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.bytes.max(self.largest_bytes()).max(SMALL_BYTES) {
            let (name, largest) = (self.pool.0.name, self.largest_bytes() >> 20);
            bail!(
                TooLarge,
                "it needs more than the {largest} MiB that memory.budget allows one of this server's {name}; \
                 send or ask for less at once"
            );
        }
        if self.resize(bytes, bytes <= self.bytes) { Ok(()) } else { Err(self.pool.used_up()) }
    }

    /// For memory that is in use whether or not there is room.
    pub fn force(&mut self, bytes: usize) {
        self.resize(bytes, true);
    }

    fn resize(&mut self, bytes: usize, is_forced: bool) -> bool {
        self.resize_as(self.least, bytes, is_forced)
    }

    fn resize_as(&mut self, least: Size, bytes: usize, is_forced: bool) -> bool {
        if bytes == self.bytes {
            return true;
        }
        let PoolState { limit, reach, headroom, overdraft, used, .. } = &*self.pool.0;
        let (old, new) = (self.pool.size_of(self.bytes).max(self.least), self.pool.size_of(bytes).max(least));
        let resized = |mut by_size: [usize; 3], is_counted: fn(Size) -> bool| {
            by_size[old as usize] -= if is_counted(old) { self.bytes } else { 0 };
            by_size[new as usize] += if is_counted(new) { bytes } else { 0 };
            by_size
        };
        let mut own = used.lock();
        let mut shared = ([old, new] != [Size::Small; 2]).then(|| overdraft.used.lock());
        let own_after @ [small, medium, large] = resized(own.by_size, |_| true);
        let shared_after = shared.as_ref().map(|shared| resized(shared.by_size, |size| size != Size::Small));
        let [_, all_medium, all_large] = shared_after.unwrap_or_default();
        let fits_own = match new {
            Size::Small if *reach != Reach::Nothing && small <= limit / 4 => true,
            Size::Small | Size::Medium => small + medium <= *limit,
            Size::Large => large <= self.pool.large_bytes_max(),
        };
        let total_limit =
            (overdraft.total_limit + headroom).max(if bytes > overdraft.limit / 2 { overdraft.limit } else { 0 });
        let fits_shared = new == Size::Small
            || (all_medium + all_large <= total_limit && (new == Size::Medium || all_large <= overdraft.limit));
        if !(is_forced || (fits_own && fits_shared)) {
            shared.as_deref_mut().filter(|_| fits_own).unwrap_or(&mut own).refused_at = Some(Instant::now());
            return false;
        }
        own.by_size = own_after;
        shared.iter_mut().zip(shared_after).for_each(|(shared, after)| shared.by_size = after);
        drop((own, shared));
        if (bytes < self.bytes || old != new) && overdraft.waiters.load(SeqCst) > 0 {
            overdraft.freed.notify_waiters();
        }
        (self.bytes, self.least) = (bytes, least);
        true
    }
}

impl tabletd_core::rows::Permit for Permit {
    fn size_bytes(&self) -> usize {
        self.bytes
    }

    fn try_resize(&mut self, size_bytes: usize) -> Result<()> {
        Permit::try_resize(self, size_bytes)
    }

    fn force(&mut self, size_bytes: usize) {
        Permit::force(self, size_bytes);
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.force(0);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    const MIB: usize = 1 << 20;

    fn pools() -> [Pool; 2] {
        let overdraft = Overdraft::new(40 * MIB, 44 * MIB);
        [Reach::Whole, Reach::Half].map(|reach| Pool::new("writes", 4 * MIB, &overdraft, reach))
    }

    fn refusal(pool: &Pool, bytes: usize) -> Option<ErrorCode> {
        pool.try_acquire(bytes).err().map(|error| error.code)
    }

    #[test]
    fn each_size_has_room_whatever_the_others_hold() {
        let [pool, _] = pools();
        let held = [40 * MIB, 2 * MIB, 2 * MIB, SMALL_BYTES, SMALL_BYTES].map(|bytes| pool.try_acquire(bytes).unwrap());
        assert!(!pool.is_short());
        assert_eq!([3 * MIB, MIB, 1].map(|bytes| refusal(&pool, bytes)), [Some(ErrorCode::Overloaded); 3]);
        assert!(pool.is_short());
        drop(held);
        assert_eq!(pool.used_bytes(), 0);
    }

    #[test]
    fn pools_share_one_overdraft_and_what_could_never_fit_is_too_large() {
        let [inner, outer] = pools();
        assert_eq!([refusal(&inner, 41 * MIB), refusal(&outer, 21 * MIB)], [Some(ErrorCode::TooLarge); 2]);
        let mut routed = outer.try_acquire(20 * MIB).unwrap();
        assert_eq!([refusal(&outer, 3 * MIB), refusal(&inner, 21 * MIB)], [Some(ErrorCode::Overloaded); 2]);
        let mut others = vec![inner.try_acquire(20 * MIB).unwrap()];
        others.extend([&inner, &outer].map(|pool| pool.try_acquire(2 * MIB).unwrap()));
        assert_eq!([refusal(&inner, MIB), refusal(&inner, 100)], [Some(ErrorCode::Overloaded), None]);
        drop(others);
        routed.try_resize(MIB).unwrap();
        assert_eq!(refusal(&inner, 40 * MIB), None);
    }

    #[test]
    fn holders_who_fill_a_pool_and_all_need_more_do_not_wait_for_each_other() {
        let [_, pool] = pools();
        let mut held = [MIB; 4].map(|bytes| pool.try_acquire(bytes).unwrap());
        held.iter_mut().for_each(|permit| permit.cover(2 * MIB).now_or_never().unwrap().unwrap());
        assert_eq!(pool.used_bytes(), 8 * MIB);
        drop(held);
        assert!(pool.used_bytes() == 0 && pool.try_acquire(20 * MIB).is_ok());
    }

    #[tokio::test]
    async fn those_who_wait_are_served_in_order_and_only_so_much_may_wait() {
        let [pool, _] = pools();
        let [first, second, _third] = [MIB, MIB, 2 * MIB].map(|bytes| pool.try_acquire(bytes).unwrap());
        let (mut early, mut late) = (pool.admit(2 * MIB, 2 * MIB).boxed(), pool.admit(MIB, MIB).boxed());
        assert!((&mut early).now_or_never().is_none());
        drop(first);
        assert!((&mut late).now_or_never().is_none(), "it would fit, but it came later");
        assert!(pool.admit(2 * MIB, 2 * MIB).await.is_err());
        assert!(pool.reserve(100).now_or_never().is_some(), "small ones have their own line");
        drop(second);
        drop(early.await.unwrap());
        late.await.unwrap();
    }
}
