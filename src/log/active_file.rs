//! The file of the segment being written. Only so many logs keep theirs open; the others open it when they append,
//! and close it once that is synced.

use std::fs::{File, OpenOptions};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::model::{IoContext, Result, bail};
use crate::runtime::OpenFiles;

const KEPT_OPEN_MIN: u64 = 32;

/// One for the process, like its limit on files.
static OPEN: AtomicU64 = AtomicU64::new(0);

pub(super) struct ActiveFile {
    path: PathBuf,
    state: Mutex<State>,
}

struct State {
    file: Option<Arc<File>>,
    /// Counts the times that it was taken for writing.
    uses: u64,
}

impl ActiveFile {
    /// All that `file` holds must be durable.
    pub fn new(path: PathBuf, file: File) -> Arc<Self> {
        OPEN.fetch_add(1, Relaxed);
        let this = Self { path, state: Mutex::new(State { file: Some(Arc::new(file)), uses: 0 }) };
        this.close_if_unused_since(0);
        Arc::new(this)
    }

    /// With the count of uses, for [`Self::close_if_unused_since`].
    pub fn if_open(&self) -> Option<(Arc<File>, u64)> {
        let state = self.state.lock();
        Some((state.file.clone()?, state.uses))
    }

    pub fn for_writing(&self, size_bytes: u64) -> Result<Arc<File>> {
        let mut state = self.state.lock();
        state.uses += 1;
        if let Some(file) = &state.file {
            return Ok(file.clone());
        }
        let file = OpenOptions::new().read(true).write(true).open(&self.path).at(&self.path)?;
        if file.metadata().at(&self.path)?.len() < size_bytes {
            bail!(Damaged, "{} has been cut short", self.path.display());
        }
        OPEN.fetch_add(1, Relaxed);
        Ok(state.file.insert(Arc::new(file)).clone())
    }

    /// Only after a sync: a failure to write back is told to those who have the file open, and may be forgotten otherwise.
    pub fn close_if_unused_since(&self, uses: u64) {
        let mut state = self.state.lock();
        if state.uses == uses
            && OPEN.load(Relaxed) > (OpenFiles::limit() / 8).max(KEPT_OPEN_MIN)
            && state.file.take().is_some()
        {
            OPEN.fetch_sub(1, Relaxed);
        }
    }
}

impl Drop for ActiveFile {
    fn drop(&mut self) {
        OPEN.fetch_sub(self.state.get_mut().file.is_some().into(), Relaxed);
    }
}
