//! The syncs of one log. After a failed one the kernel may drop the pages and call the next sync a
//! success, so the log is poisoned: in memory, and by a file that outlives the process.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::model::{Error, IoContext, Result, bail, error};
use crate::runtime::files;

const POISON_FILE: &str = "poisoned";

pub(super) struct Syncs {
    dir: PathBuf,
    /// A failure is told to only one of the syncs that run together, so they take turns.
    turn: Mutex<()>,
    failure: OnceLock<Error>,
}

impl Syncs {
    pub fn new(dir: &Path) -> Arc<Self> {
        Arc::new(Self { dir: dir.into(), turn: Mutex::new(()), failure: OnceLock::new() })
    }

    fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    pub fn check(&self) -> Result<()> {
        self.run(|| Ok(()))
    }

    pub fn data(&self, file: &File) -> Result<()> {
        self.run(|| file.sync_data())
    }

    pub fn all(&self, file: &File) -> Result<()> {
        self.run(|| file.sync_all())
    }

    /// Failing to open the file or directory poisons nothing.
    pub fn path(&self, path: &Path) -> Result<()> {
        self.all(&File::open(path).at(path)?)
    }

    fn run(&self, sync: impl FnOnce() -> io::Result<()>) -> Result<()> {
        let _turn = self.turn.lock();
        if self.failure().is_none()
            && let Err(cause) = sync()
        {
            self.failure.get_or_init(|| error!(Damaged, "a sync of {} failed: {cause}", self.dir.display()));
            // The file need only last as long as the page cache does: after that, a scan sees what the disk has.
            if let Err(error) = poison(&self.dir) {
                tracing::warn!("the failed sync may not be on record: {error}");
            }
        }
        self.failure().cloned().map_or(Ok(()), Err)
    }
}

pub(super) fn poison(dir: &Path) -> Result<()> {
    File::create(dir.join(POISON_FILE)).at(dir)?;
    files::sync(dir)
}

pub(super) fn check_not_poisoned(dir: &Path) -> Result<()> {
    if dir.join(POISON_FILE).exists() {
        bail!(Damaged, "a sync of {} failed, or its salvage is unfinished", dir.display());
    }
    Ok(())
}

pub(super) fn cure(dir: &Path) -> Result<()> {
    files::remove(&dir.join(POISON_FILE))?;
    files::sync(dir)
}
