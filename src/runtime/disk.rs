//! Watches the data directory's disk for the two ways in which it stops working: filling up and
//! hanging.
//!
//! Writes are refused well before the disk is full. In case something else fills it, a reserve
//! file is given up, which leaves room to restart, to record a drop and to flush.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rustix::fs::{FallocateFlags, fallocate, statvfs};
use tokio::sync::watch;

use super::files;
use crate::model::{Error, error};

const PROBE_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct DiskSettings {
    pub min_free_bytes: u64,
    pub hang_timeout: Duration,
}

pub struct Disk {
    dir: PathBuf,
    settings: DiskSettings,
    free_bytes: AtomicU64,
    total_bytes: AtomicU64,
    claimed_bytes: AtomicU64,
    hung: watch::Sender<bool>,
}

/// Space for a download that is under way.
pub struct Claim(Arc<Disk>, u64);

impl Claim {
    /// So much is on the disk now, and must not count twice.
    pub fn fill(&mut self, size_bytes: u64) {
        let size_bytes = size_bytes.min(self.1);
        self.0.note_written(size_bytes);
        self.0.claimed_bytes.fetch_sub(size_bytes, Relaxed);
        self.1 -= size_bytes;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.claimed_bytes.fetch_sub(self.1, Relaxed);
    }
}

impl Disk {
    pub fn new(dir: &Path, settings: DiskSettings) -> Arc<Self> {
        let (free_bytes, total_bytes, claimed_bytes) = Default::default();
        let disk =
            Self { dir: dir.into(), settings, free_bytes, total_bytes, claimed_bytes, hung: watch::Sender::new(false) };
        disk.measure();
        Arc::new(disk)
    }

    pub async fn watch(self: Arc<Self>) {
        loop {
            let disk = self.clone();
            let mut probe = tokio::task::spawn_blocking(move || disk.probe());
            if tokio::time::timeout(self.settings.hang_timeout, &mut probe).await.is_err() {
                tracing::error!("the disk has hung; this server gives up its session until it answers");
                self.hung.send_replace(true);
                let _ = probe.await;
                self.hung.send_replace(false);
            }
            tokio::time::sleep(PROBE_INTERVAL).await;
        }
    }

    fn probe(&self) {
        self.measure();
        // Only the time matters here. Failures are met by whoever really writes.
        let file = OpenOptions::new().create(true).write(true).truncate(false).open(self.dir.join("probe"));
        let _ = file.and_then(|file| file.write_all_at(b"x", 0).and_then(|()| file.sync_data()));
    }

    /// Also takes or gives up the reserve.
    pub fn measure(&self) {
        let free = || statvfs(&self.dir).map_or(u64::MAX, |stats| stats.f_bavail.saturating_mul(stats.f_frsize));
        let (reserve, reserve_bytes) = (self.dir.join("reserve"), (self.settings.min_free_bytes / 4).min(32 << 20));
        if free() < reserve_bytes {
            let _ = files::remove(&reserve);
        } else if !reserve.exists() && free() > self.settings.min_free_bytes {
            // A file system that cannot preallocate goes without a reserve.
            let _ = File::create(&reserve).map(|file| fallocate(&file, FallocateFlags::empty(), 0, reserve_bytes));
        }
        self.free_bytes.store(free(), Relaxed);
        let total = statvfs(&self.dir).map_or(0, |stats| stats.f_blocks.saturating_mul(stats.f_frsize));
        self.total_bytes.store(total, Relaxed);
    }

    pub fn total_bytes(&self) -> u64 {
        self.total_bytes.load(Relaxed)
    }

    /// Also says the least that will be free once every claim has been used.
    pub fn claim(self: &Arc<Self>, size_bytes: u64) -> (Claim, u64) {
        let claimed_bytes = self.claimed_bytes.fetch_add(size_bytes, Relaxed) + size_bytes;
        (Claim(self.clone(), size_bytes), self.free_bytes().saturating_sub(claimed_bytes))
    }

    pub fn free_bytes(&self) -> u64 {
        self.free_bytes.load(Relaxed)
    }

    pub fn is_full(&self) -> bool {
        self.free_bytes() < self.settings.min_free_bytes
    }

    pub fn min_free_bytes(&self) -> u64 {
        self.settings.min_free_bytes
    }

    /// Counts bytes at once, since a fast writer can go a long way between two measurements.
    pub fn note_written(&self, size_bytes: u64) {
        let _ = self.free_bytes.fetch_update(Relaxed, Relaxed, |free| Some(free.saturating_sub(size_bytes)));
    }

    pub fn is_hung(&self) -> bool {
        *self.hung.borrow()
    }

    /// Resolves once the disk hangs, with the error for whoever was waiting on it.
    pub async fn hung(&self) -> Error {
        let _ = self.hung.subscribe().wait_for(|hung| *hung).await;
        error!(Unavailable, "the server's disk has hung")
    }
}
