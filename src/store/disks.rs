//! A server's data directory, and the threads that may wait for it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tabletd_core::Fault;
use tabletd_core::rows::{Applied, RowOps};

use crate::kv::{Engine, Tablet, TabletReader, Tablets};
use crate::log::Ledger;
use crate::model::{BucketId, IoContext, Result};
use crate::runtime::{DataDir, Disk, DiskSettings, FilesFor, MemoryBudget, OpenFiles, Workers, files};

/// How long closing a tablet waits for its flush, and a shutdown for all of them together.
const FLUSH_PATIENCE: Duration = Duration::from_secs(4);

pub struct Disks {
    pub dir: Arc<DataDir>,
    pub disk: Arc<Disk>,
    pub open_files: Arc<OpenFiles>,
    pub engine: Engine,
    pub tablets: Arc<Tablets>,
    pub ledger: Ledger,
    /// As of the start: the last process crashed under `log.sync=interval`, or the ledger was damaged.
    pub may_have_lost_writes: bool,
    /// Separate sets, so that neither a scan nor a recovery ever stands in the way of a commit. These sync and roll logs.
    pub syncers: Workers,
    /// For the short reads of the log that followers wait on.
    pub seekers: Workers,
    /// For the rows that writes and lookups wait on. They are many, and must not keep cached rows from being served.
    pub readers: Workers,
    pub scanners: Workers,
    pub loaders: Workers,
    closing_since: OnceLock<Instant>,
}

/// A directory on the data disk that is removed when dropped, or else at the next start.
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    /// On another thread, since a bucket may be the last to hold it.
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.0);
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || files::remove(&path));
        }
    }
}

impl Disks {
    pub fn open(dir: Arc<DataDir>, settings: DiskSettings, budget: &MemoryBudget, loader_count: u32) -> Result<Self> {
        files::remove(&dir.path.join("scratch"))?;
        let disk = Disk::new(&dir.path, settings);
        for name in ["scratch", "buckets"] {
            files::create_dir(&dir.path.join(name))?;
        }
        let marker = unsynced_marker(&dir);
        let ledger = Ledger::open(&dir.path.join("ledger"), disk.clone(), || files::replace(&marker, b""))?;
        let engine = Engine::new(budget);
        Ok(Self {
            dir,
            disk,
            open_files: OpenFiles::new(),
            tablets: Tablets::new(engine.clone(), budget.awake_tablets),
            engine,
            ledger,
            may_have_lost_writes: marker.exists(),
            syncers: Workers::new(16),
            seekers: Workers::new(8),
            readers: Workers::yielding("reader", budget.readers)?,
            scanners: Workers::new(8),
            loaders: Workers::new(loader_count),
            closing_since: OnceLock::new(),
        })
    }

    /// Acknowledged records may be missing from the disk from now on, and no coordinator has been told.
    pub fn mark_unsynced(&self) -> Result<()> {
        files::replace(&unsynced_marker(&self.dir), b"")
    }

    pub fn mark_synced(&self) -> Result<()> {
        files::remove(&unsynced_marker(&self.dir))
    }

    pub fn buckets_with_files(&self) -> Result<Vec<BucketId>> {
        let names = files::list(&self.dir.path.join("buckets"))?;
        Ok(names.into_iter().filter_map(|name| BucketId::try_from(name).ok()).collect())
    }

    pub(super) fn bucket_dir(&self, id: BucketId) -> PathBuf {
        self.dir.path.join("buckets").join(id.to_string())
    }

    pub(super) fn log_dir(&self, id: BucketId) -> PathBuf {
        self.bucket_dir(id).join("log")
    }

    pub(super) fn rows_dir(&self, id: BucketId) -> PathBuf {
        self.bucket_dir(id).join("kv")
    }

    /// It blocks. Files that go meanwhile are not counted.
    pub fn rows_bytes(&self, id: BucketId) -> u64 {
        let entries = std::fs::read_dir(self.rows_dir(id)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.metadata().ok()).map(|facts| facts.len()).sum()
    }

    pub fn scratch(&self) -> Result<Scratch> {
        Ok(Scratch(tempfile::tempdir_in(self.dir.path.join("scratch"))?.keep()))
    }

    /// A consistent copy of the rows, in the scratch directory's `kv`, and where it stands.
    pub fn copy_rows(&self, reader: &TabletReader) -> Result<(Scratch, Applied), Fault> {
        let scratch = self.scratch()?;
        reader.checkpoint(&scratch.path().join("kv"))?;
        let applied = self.open_copy(&scratch)?.applied();
        Ok((scratch, applied))
    }

    pub fn open_copy(&self, copy: &Scratch) -> Result<Tablet, Fault> {
        Tablet::open_read_only(&self.engine, &copy.path().join("kv"))
    }

    fn admit_rows(&self, purpose: FilesFor) -> Result<()> {
        match self.tablets.is_crowded() {
            // It takes the place of one that dozes off.
            true => {
                if purpose == FilesFor::Leader {
                    self.tablets.make_room()
                } else {
                    self.tablets.close_idle()
                }
                OpenFiles::check_room_now(Tablet::USUAL_OPEN_FILES, purpose)
            }
            false => self.open_files.admit(Tablet::USUAL_OPEN_FILES, purpose),
        }
    }

    /// `None` if there are no files.
    pub(super) fn open_rows(&self, id: BucketId, purpose: FilesFor) -> Result<Option<Tablet>, Fault> {
        let dir = self.rows_dir(id);
        if !dir.join("CURRENT").exists() {
            return Ok(None);
        }
        self.admit_rows(purpose)?;
        Tablet::open(&self.tablets.home(id.table), &dir).map(Some)
    }

    /// Two renames, so that a crash never leaves half a tablet.
    pub(super) fn replace_rows(&self, id: BucketId, replacement: Scratch, purpose: FilesFor) -> Result<Tablet, Fault> {
        self.admit_rows(purpose)?;
        let dir = self.rows_dir(id);
        self.set_rows_aside(id)?;
        files::sync(replacement.path())?;
        std::fs::rename(replacement.path(), &dir).at(&dir)?;
        files::sync_parent(&dir)?;
        Tablet::open(&self.tablets.home(id.table), &dir)
    }

    pub(super) fn empty_rows(&self, id: BucketId, purpose: FilesFor) -> Result<Tablet, Fault> {
        let dir = self.rows_dir(id);
        if !self.tablets.is_crowded() || dir.join("CURRENT").exists() {
            return self.replace_rows(id, self.scratch()?, purpose);
        }
        files::remove(&dir)?;
        Tablet::blank(&self.tablets.home(id.table), &dir)
    }

    pub(super) fn delete_rows(&self, id: BucketId) -> Result<()> {
        // On a full disk there may be no room for a scratch directory. Without this file, the rest is no tablet.
        let dir = self.rows_dir(id);
        if dir.exists() {
            files::remove(&dir.join("CURRENT"))?;
            files::sync(&dir)?;
        }
        files::remove(&dir)
    }

    /// By way of a rename, so that a crash never leaves a log with holes. That needs no new directory, for which a full
    /// disk would have no room.
    pub(super) fn delete_bucket(&self, id: BucketId) -> Result<()> {
        let (dir, aside) = (self.bucket_dir(id), self.dir.path.join("scratch").join(id.to_string()));
        if dir.exists() {
            files::remove(&aside)?;
            std::fs::rename(&dir, &aside).at(&dir)?;
        }
        files::remove(&aside)
    }

    fn set_rows_aside(&self, id: BucketId) -> Result<()> {
        let dir = self.rows_dir(id);
        if dir.exists() {
            std::fs::rename(&dir, self.scratch()?.path().join("old")).at(&dir)?;
        }
        Ok(())
    }

    /// From now on, all tablets share one deadline for their flushes.
    pub fn begin_closing(&self) {
        self.closing_since.get_or_init(Instant::now);
    }

    /// At shutdown no commit needs the syncers, and there are more of them.
    pub(super) fn closers(&self) -> &Workers {
        if self.closing_since.get().is_some() { &self.syncers } else { &self.loaders }
    }

    /// Until when a tablet that is closed now may flush. A flush needs space and descriptors before the close frees
    /// any, and each one that fails holds one of RocksDB's few threads for a second.
    pub(super) fn flush_deadline(&self) -> Instant {
        match self.open_files.is_exhausted() || self.disk.is_full() {
            true => Instant::now(),
            false => self.closing_since.get().copied().unwrap_or_else(Instant::now) + FLUSH_PATIENCE,
        }
    }

    pub async fn drained(&self) {
        futures::future::join_all(
            [&self.loaders, &self.engine.flushers, &self.scanners, &self.readers, &self.seekers, &self.syncers]
                .map(Workers::drained),
        )
        .await;
    }
}

fn unsynced_marker(dir: &DataDir) -> PathBuf {
    dir.path.join("unsynced")
}
