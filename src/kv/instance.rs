//! A tablet's RocksDB instance. An open one takes several files and half a mebibyte, so where there are many, idle
//! ones doze: they flush and close, and open again when they are next needed.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tabletd_core::rows::Applied;
use tabletd_core::{Fault, FaultKind};

use super::database::Database;
use super::engine::Engine;
use crate::model::{Offset, error};
use crate::runtime::{FilesFor, OpenFiles, Workers, files};

/// Five for the instance, and one for each table file.
pub const USUAL_OPEN_FILES: u64 = 8;
/// How long a tablet must have gone unused to doze, unless files have run out.
const IDLE: Duration = Duration::from_secs(5);
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);
const CLOSE_POLL: Duration = Duration::from_millis(1);
/// How many tablets one that opens looks at for one to replace.
const CANDIDATES: usize = 8;

pub(super) struct Instance {
    dir: PathBuf,
    /// `None` for a copy, which never dozes.
    tablets: Option<Arc<Tablets>>,
    state: Mutex<State>,
    /// Held while it wakes, dozes or closes.
    changing: Mutex<()>,
    is_closed: AtomicBool,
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
    fn new(dir: &Path, tablets: Option<&Arc<Tablets>>, database: Option<Database>) -> Arc<Self> {
        let state = Mutex::new(State { database: database.map(Arc::new), ..State::default() });
        let (changing, is_closed) = Default::default();
        Arc::new(Self { dir: dir.into(), tablets: tablets.cloned(), state, changing, is_closed })
    }

    pub fn of_copy(dir: &Path, database: Database) -> Arc<Self> {
        Self::new(dir, None, Some(database))
    }

    /// Empty rows, which get their files when they first wake.
    pub fn blank(tablets: &Arc<Tablets>, dir: &Path) -> Arc<Self> {
        Self::new(dir, Some(tablets), None)
    }

    pub fn open(tablets: &Arc<Tablets>, dir: &Path) -> Result<Arc<Self>, Fault> {
        tablets.make_room();
        let this = Self::new(dir, Some(tablets), Some(Database::open(&tablets.engine, dir)?));
        tablets.note_awake(&this);
        Ok(this)
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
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

    /// It may wait for the disk.
    pub fn wake(self: &Arc<Self>) -> Result<Arc<Database>, Fault> {
        if let Some(database) = self.if_awake() {
            return Ok(database);
        }
        // Before the lock, which the tablets that are put to sleep take too.
        let has_files = self.tablets.as_ref().map(|tablets| tablets.make_room_and_files());
        let _changing = self.changing.lock();
        if let Some(database) = self.if_awake() {
            return Ok(database);
        }
        let Some(tablets) = self.tablets.as_ref().filter(|_| !self.is_closed()) else {
            return Err(error!(NotLeaderOrFollower, "the tablet is closing").into());
        };
        has_files.transpose()?;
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
        if database.applied()? != stored.unwrap_or_default() {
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
        if let Some(tablets) = self.tablets.as_ref().filter(|_| !std::mem::replace(&mut state.is_rousing, true)) {
            let this = self.clone();
            tokio::spawn(tablets.wakers.run(move || {
                let failure = this.wake().err();
                let mut state = this.state.lock();
                (state.failure, state.is_rousing) = (failure, false);
            }));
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
        let is_untouched = state.used_at == used_at && is_unshared() && database.applied() == Ok(stored);
        if is_untouched {
            (state.database, state.stored) = (None, Some(stored));
        }
        is_untouched
    }

    /// Blocks until readers have let go, so that the directory can be opened again.
    pub fn close(&self, flush_deadline: Instant) -> Result<Offset, Fault> {
        self.is_closed.store(true, SeqCst);
        let _changing = self.changing.lock();
        let mut database = match self.peek() {
            Ok(database) => database,
            Err(stored) => return Ok(stored.offset),
        };
        let _ = database.flush_until(flush_deadline);
        let flushed = database.flushed();
        let mut state = self.state.lock();
        (state.database, state.stored) = (None, Some(flushed.clone().unwrap_or_default()));
        drop(state);
        while let Err(shared) = Arc::try_unwrap(database) {
            database = shared;
            std::thread::sleep(CLOSE_POLL);
        }
        Ok(flushed?.offset)
    }
}

/// A server's tablets.
pub struct Tablets {
    pub engine: Engine,
    /// The longest awake first. Some may have been closed since.
    awake: Mutex<VecDeque<Weak<Instance>>>,
    awake_by_memory: usize,
    wakers: Workers,
}

impl Tablets {
    pub fn new(engine: Engine, awake_by_memory: usize) -> Arc<Self> {
        Arc::new(Self { engine, awake: Mutex::default(), awake_by_memory, wakers: Workers::new(8) })
    }

    pub fn awake_count(&self) -> usize {
        self.awake.lock().len()
    }

    /// Those in use stay awake beyond this.
    fn awake_max(&self) -> usize {
        self.awake_by_memory.min((OpenFiles::limit() / 2 / USUAL_OPEN_FILES) as usize)
    }

    pub fn is_crowded(&self) -> bool {
        self.awake_count() >= self.awake_max()
    }

    fn note_awake(&self, instance: &Arc<Instance>) {
        self.awake.lock().push_back(Arc::downgrade(instance));
    }

    /// Gives one tablet its turn to doze.
    fn doze_next(&self, idle: Duration) {
        let next = self.awake.lock().pop_front();
        if let Some(instance) = next.and_then(|weak| weak.upgrade()).filter(|instance| !instance.doze(idle)) {
            self.note_awake(&instance);
        }
    }

    /// For one more, and no further, since someone waits.
    fn make_room(&self) {
        let goal = self.awake_max().max(self.awake_count()).saturating_sub(1);
        (0..CANDIDATES).take_while(|_| self.awake_count() > goal).for_each(|_| self.doze_next(IDLE));
    }

    /// Where files run out, tablets take turns however busy they are.
    fn make_room_and_files(&self) -> Result<(), Fault> {
        self.make_room();
        let is_short = |_: &usize| OpenFiles::check_room_now(USUAL_OPEN_FILES, FilesFor::Standby).is_err();
        (0..CANDIDATES).take_while(is_short).for_each(|_| self.doze_next(Duration::ZERO));
        Ok(OpenFiles::check_room_now(USUAL_OPEN_FILES, FilesFor::Leader)?)
    }

    /// Puts idle tablets to sleep while too many are awake.
    pub async fn watch(self: Arc<Self>) {
        loop {
            tokio::time::sleep(IDLE / 5).await;
            self.awake.lock().retain(|weak| weak.upgrade().is_some_and(|instance| !instance.is_closed()));
            for _ in (0..self.awake_count()).take_while(|_| self.awake_count() > self.awake_max()) {
                let this = self.clone();
                self.wakers.run(move || this.doze_next(IDLE)).await;
            }
        }
    }
}
