//! A tablet's RocksDB instance. An open one takes several files and a third of a mebibyte, so where there are many, idle
//! ones doze: they flush and close, and open again when they are next needed.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tabletd_core::rows::Applied;
use tabletd_core::{Fault, FaultKind};
use tokio::sync::Semaphore;

use super::database::Database;
use super::engine::Engine;
use crate::model::{Offset, TableId, error};
use crate::runtime::{FilesFor, OpenFiles, Workers, files};

/// Five for the instance, and one for each table file.
pub const USUAL_OPEN_FILES: u64 = 8;
/// How long a tablet must have gone unused to doze, unless memory or files have run out.
const IDLE: Duration = Duration::from_secs(5);
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);
const CLOSE_POLL: Duration = Duration::from_millis(1);
const WAKING_PER_TABLE: usize = 4;
const ATTEMPTS_AT_ROOM: usize = 4;

pub(super) struct Instance {
    pub dir: PathBuf,
    /// `None` for a copy, which never dozes.
    home: Option<Home>,
    state: Mutex<State>,
    /// Held while it wakes, dozes or closes.
    changing: Mutex<()>,
    is_closed: AtomicBool,
}

/// Where a table's tablets are open.
#[derive(Clone)]
pub struct Home {
    pub(super) tablets: Arc<Tablets>,
    /// Only a few of one table's tablets are in line to wake, so that thousands cannot keep another table's waiting.
    turns: Arc<Semaphore>,
}

impl Home {
    async fn wake(self, instance: Arc<Instance>) -> Result<Arc<Database>, Fault> {
        let _turn = self.turns.acquire().await;
        self.tablets.wakers.run(move || instance.wake()).await
    }
}

#[derive(Default)]
struct State {
    database: Option<Arc<Database>>,
    /// What its files held when it dozed off. `None` if it has never had any.
    stored: Option<Applied>,
    used_at: Option<Instant>,
    is_rousing: bool,
    /// Why the last rousing failed.
    failure: Option<Fault>,
}

impl Instance {
    fn new(dir: &Path, home: Option<&Home>, database: Option<Database>) -> Arc<Self> {
        let state = Mutex::new(State { database: database.map(Arc::new), ..State::default() });
        let (changing, is_closed) = Default::default();
        Arc::new(Self { dir: dir.into(), home: home.cloned(), state, changing, is_closed })
    }

    pub fn of_copy(dir: &Path, database: Database) -> Arc<Self> {
        Self::new(dir, None, Some(database))
    }

    /// Empty rows, which get their files when they first wake.
    pub fn blank(home: &Home, dir: &Path) -> Arc<Self> {
        Self::new(dir, Some(home), None)
    }

    pub fn open(home: &Home, dir: &Path) -> Result<Arc<Self>, Fault> {
        let this = Self::new(dir, Some(home), Some(Database::open(&home.tablets.engine, dir)?));
        home.tablets.note_awake(&this);
        Ok(this)
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    /// `None` for a copy.
    pub fn engine(&self) -> Option<&Engine> {
        self.home.as_ref().map(|home| &home.tablets.engine)
    }

    pub fn is_blank(&self) -> bool {
        let state = self.state.lock();
        state.database.is_none() && state.stored.is_none()
    }

    /// For upkeep, which keeps no tablet awake. A dozing one gives what its files hold.
    pub fn peek(&self) -> Result<Arc<Database>, Applied> {
        let state = self.state.lock();
        state.database.clone().ok_or(state.stored.unwrap_or_default())
    }

    pub fn if_awake(&self) -> Option<Arc<Database>> {
        let mut state = self.state.lock();
        state.used_at = Some(Instant::now());
        state.database.clone()
    }

    /// `None` while someone has it.
    fn unused_for(&self) -> Option<Duration> {
        let state = self.state.lock();
        let is_shared = state.database.as_ref().is_some_and(|database| Arc::strong_count(database) > 1);
        (!is_shared).then(|| state.used_at.map_or(IDLE, |at| at.elapsed()))
    }

    /// On threads of its own, so that reads of tablets that are awake never queue behind it. Gives what keeps it awake.
    pub async fn woken(self: Arc<Self>) -> Result<Arc<Database>, Fault> {
        match (self.if_awake(), self.home.clone()) {
            (None, Some(home)) => home.wake(self).await,
            (Some(database), _) => Ok(database),
            (None, None) => self.wake(),
        }
    }

    fn home_if_open(&self) -> Result<&Home, Fault> {
        let home = self.home.as_ref().filter(|_| !self.is_closed());
        home.ok_or_else(|| error!(NotLeaderOrFollower, "the tablet is closing").into())
    }

    /// It may wait for the disk.
    pub fn wake(self: &Arc<Self>) -> Result<Arc<Database>, Fault> {
        if let Some(database) = self.if_awake() {
            return Ok(database);
        }
        // Both come before the lock. `close` holds it until queued reads let go, and tablets that doze off take it too.
        self.home_if_open()?.tablets.make_room();
        let _changing = self.changing.lock();
        if let Some(database) = self.if_awake() {
            return Ok(database);
        }
        let Home { tablets, .. } = self.home_if_open()?;
        OpenFiles::check_room_now(USUAL_OPEN_FILES, FilesFor::Leader)?;
        let stored = self.state.lock().stored;
        let changed = || {
            let cause = error!(Damaged, "{} was changed while its rows were closed", self.dir.display());
            Fault::new(FaultKind::RowsCorrupt, cause)
        };
        // RocksDB would start afresh.
        if stored.is_some() && !self.dir.join("CURRENT").exists() {
            return Err(changed());
        }
        if stored.is_none() {
            files::create_dir(&self.dir)?;
        }
        let database = Arc::new(Database::open(&tablets.engine, &self.dir)?);
        if database.applied() != stored.unwrap_or_default() {
            return Err(changed());
        }
        let mut state = self.state.lock();
        (state.database, state.used_at, state.failure) = (Some(database.clone()), Some(Instant::now()), None);
        drop(state);
        tablets.note_awake(self);
        Ok(database)
    }

    /// For one who must not wait. A dozing tablet is woken on another thread, and counts as stalled meanwhile.
    pub fn rouse(self: &Arc<Self>) -> Result<Arc<Database>, Fault> {
        if let Some(database) = self.if_awake() {
            return Ok(database);
        }
        let mut state = self.state.lock();
        if let Some(failure) = state.failure.take() {
            return Err(failure);
        }
        if !std::mem::replace(&mut state.is_rousing, true) {
            let this = self.clone();
            tokio::spawn(async move {
                let woken = this.clone().woken().await;
                let mut state = this.state.lock();
                (state.failure, state.is_rousing) = (woken.err(), false);
            });
        }
        Err(Fault::new(FaultKind::RowsStalled, error!(Overloaded, "the rows are being opened")))
    }

    /// Says whether it is closed now. RocksDB's log is off, so it must be flushed, and untouched since.
    pub fn doze(&self, idle: Duration) -> bool {
        let Some(_changing) = self.changing.try_lock() else { return false };
        let state = self.state.lock();
        let (Some(database), used_at) = (state.database.clone(), state.used_at) else { return true };
        let is_unshared = || Arc::strong_count(&database) == 2;
        if !is_unshared() || used_at.is_some_and(|at| at.elapsed() < idle) {
            return false;
        }
        drop(state);
        let flushed = database.flush_until(Instant::now() + FLUSH_PATIENCE);
        let (Ok(true), Ok(stored)) = (flushed, database.flushed()) else { return false };
        let mut state = self.state.lock();
        let is_untouched = state.used_at == used_at && is_unshared() && database.applied() == stored;
        if is_untouched {
            (state.database, state.stored) = (None, Some(stored));
            drop(state);
            drop_when_unshared(database);
        }
        is_untouched
    }

    /// Blocks until readers have let go, so that the directory can be opened again.
    pub fn close(&self, flush_deadline: Instant) -> Result<Offset, Fault> {
        self.is_closed.store(true, SeqCst);
        let _changing = self.changing.lock();
        let database = match self.peek() {
            Ok(database) => database,
            Err(stored) => return Ok(stored.offset),
        };
        let _ = database.flush_until(flush_deadline);
        let flushed = database.flushed();
        let mut state = self.state.lock();
        (state.database, state.stored) = (None, Some(flushed.clone().unwrap_or_default()));
        drop(state);
        drop_when_unshared(database);
        Ok(flushed?.offset)
    }
}

fn drop_when_unshared(mut database: Arc<Database>) {
    while let Err(shared) = Arc::try_unwrap(database) {
        database = shared;
        std::thread::sleep(CLOSE_POLL);
    }
}

/// A server's tablets.
pub struct Tablets {
    pub engine: Engine,
    /// Some may have been closed since.
    awake: Mutex<Vec<Weak<Instance>>>,
    awake_by_memory: usize,
    wakers: Workers,
    turns: Mutex<HashMap<TableId, Weak<Semaphore>>>,
}

impl Tablets {
    /// No more than `awake_by_memory` stay awake, and idle ones doze while half as many are.
    pub fn new(engine: Engine, awake_by_memory: usize) -> Arc<Self> {
        Arc::new(Self {
            engine,
            awake: Mutex::default(),
            awake_by_memory,
            wakers: Workers::new(4),
            turns: Mutex::default(),
        })
    }

    pub fn home(self: &Arc<Self>, table: TableId) -> Home {
        let mut known = self.turns.lock();
        let turns =
            known.get(&table).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(Semaphore::new(WAKING_PER_TABLE)));
        if known.len() == known.capacity() {
            known.retain(|_, turns| turns.strong_count() > 0);
        }
        known.insert(table, Arc::downgrade(&turns));
        Home { tablets: self.clone(), turns }
    }

    pub fn awake_count(&self) -> usize {
        self.awake.lock().len()
    }

    fn idle_max(&self) -> usize {
        self.awake_by_memory.min((OpenFiles::limit() / USUAL_OPEN_FILES) as usize) / 2
    }

    pub fn is_crowded(&self) -> bool {
        self.awake_count() >= self.idle_max()
    }

    fn note_awake(&self, instance: &Arc<Instance>) {
        self.awake.lock().push(Arc::downgrade(instance));
    }

    /// Puts to sleep the tablet that has gone unused for longest, if that is for `idle`. Says whether there was one.
    fn doze_one(&self, idle: Duration) -> bool {
        let mut awake = self.awake.lock();
        awake.retain(|weak| weak.upgrade().is_some_and(|instance| !instance.is_closed()));
        let unused = |(index, weak): (usize, &Weak<Instance>)| Some((weak.upgrade()?.unused_for()?, index));
        let longest = awake.iter().enumerate().filter_map(unused).max().filter(|(unused, _)| *unused >= idle);
        let Some(instance) = longest.and_then(|(_, index)| awake.swap_remove(index).upgrade()) else { return false };
        drop(awake);
        if !instance.doze(idle) {
            // So that it is not the next to be tried too.
            instance.if_awake();
            self.note_awake(&instance);
        }
        true
    }

    /// Only one, since someone waits.
    pub fn close_idle(&self) {
        if self.is_crowded() {
            self.doze_one(IDLE);
        }
    }

    /// For one more. Where memory or files run out, tablets take turns however busy they are.
    pub fn make_room(&self) {
        let is_full = || {
            self.awake_count() >= self.awake_by_memory
                || OpenFiles::check_room_now(USUAL_OPEN_FILES, FilesFor::Standby).is_err()
        };
        self.close_idle();
        (0..ATTEMPTS_AT_ROOM).find(|_| !is_full() || !self.doze_one(Duration::ZERO));
    }

    /// Puts idle tablets to sleep while too many are awake.
    pub async fn watch(self: Arc<Self>) {
        loop {
            let this = self.clone();
            let doze = move || this.doze_one(if this.awake_count() > this.idle_max() { IDLE } else { Duration::MAX });
            if !self.wakers.run(doze).await || self.awake_count() <= self.idle_max() {
                tokio::time::sleep(IDLE / 5).await;
            }
        }
    }
}
