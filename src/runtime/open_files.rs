//! The process's file descriptors. A replica takes several, and RocksDB stops an instance that
//! cannot open a file, so replicas are refused while there is still room to flush and to connect.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::model::{Error, Result, error};

const DESCRIPTORS: &str = "/proc/self/fd";
const MEASURE_INTERVAL: Duration = Duration::from_secs(1);

// In reserves of a 64th of the limit. Standbys give way first, so that they never cost a leader its place.
const STANDBYS_LEAVE: u64 = 4;
const STANDBYS_CLOSE_AT: u64 = 3;
const LEADERS_LEAVE: u64 = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum FilesFor {
    /// Or any log.
    Leader,
    Standby,
}

impl FilesFor {
    fn ceiling(self) -> u64 {
        less_reserves(OpenFiles::limit(), if self == Self::Standby { STANDBYS_LEAVE } else { LEADERS_LEAVE })
    }
}

pub struct OpenFiles {
    /// The last measurement, and what has been admitted since.
    used: AtomicU64,
}

impl OpenFiles {
    pub fn raise_limit() {
        let limits = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limits.maximum, ..limits });
    }

    /// Asked each time, because `prlimit` changes it in a running process.
    pub fn limit() -> u64 {
        getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
    }

    /// Zero where the system does not tell.
    pub fn count() -> u64 {
        // Since Linux 6.2 the directory's size is the count, which saves listing thousands of entries.
        match std::fs::metadata(DESCRIPTORS).map(|directory| directory.len()) {
            Ok(0) => std::fs::read_dir(DESCRIPTORS).map_or_else(|_| Self::limit(), |entries| entries.count() as u64),
            size => size.unwrap_or(0),
        }
    }

    pub fn new() -> Arc<Self> {
        Arc::new(Self { used: AtomicU64::new(Self::count()) })
    }

    pub async fn watch(self: Arc<Self>) {
        while let Ok(count) = tokio::task::spawn_blocking(Self::count).await {
            self.used.store(count, Relaxed);
            tokio::time::sleep(MEASURE_INTERVAL).await;
        }
    }

    /// Whether not even a leader would be admitted.
    pub fn is_exhausted(&self) -> bool {
        self.used.load(Relaxed) > FilesFor::Leader.ceiling()
    }

    /// Whether that many could be admitted now.
    pub fn check_room(&self, files: u64, purpose: FilesFor) -> Result<()> {
        (self.used.load(Relaxed) + files <= purpose.ceiling()).then_some(()).ok_or_else(refusal)
    }

    /// The same by a fresh count, for files that replace others.
    pub fn check_room_now(files: u64, purpose: FilesFor) -> Result<()> {
        (Self::count() + files <= purpose.ceiling()).then_some(()).ok_or_else(refusal)
    }

    /// Counts the files at once, since thousands may be opened between two measurements.
    pub fn admit(&self, files: u64, purpose: FilesFor) -> Result<()> {
        let ceiling = purpose.ceiling();
        let add = |used| Some(used + files).filter(|used| *used <= ceiling);
        self.used.fetch_update(Relaxed, Relaxed, add).map(drop).map_err(|_| refusal())
    }

    /// Whether a standby must close its files. They count as closed at once, so that only as many do as need to.
    pub fn reclaim(&self, files: u64) -> bool {
        let ceiling = less_reserves(Self::limit(), STANDBYS_CLOSE_AT);
        self.used.fetch_update(Relaxed, Relaxed, |used| (used > ceiling).then(|| used.saturating_sub(files))).is_ok()
    }
}

fn refusal() -> Error {
    error!(
        Overloaded,
        "the server is near its limit of {} open files; raise the limit, or add servers",
        OpenFiles::limit()
    )
}

fn less_reserves(limit: u64, reserves: u64) -> u64 {
    limit.saturating_sub(reserves * (limit / 64).max(16))
}
