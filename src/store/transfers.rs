//! Snapshots on their way to and from remote storage, under the server's limits.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures::{StreamExt, TryStreamExt, stream};
use tabletd_core::log::LogSummary;
use tabletd_core::rows::Applied;
use tabletd_core::{Fault, FaultKind};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::disks::{Disks, Scratch};
use crate::kv::snapshot::SnapshotFile;
use crate::kv::{Downloads, TabletReader, integrity, snapshot};
use crate::model::{BucketId, Error, Result, SnapshotRef};
use crate::remote::Remote;
use crate::replica::{SnapshotPoint, SpaceFor, Uploaded};

const UPLOADS_AT_ONCE: usize = 2;
const FILES_AT_ONCE: usize = 3;
const LARGE_FILE_BYTES: u64 = 8 << 20;

pub struct Transfers {
    pub remote: Remote,
    disks: Arc<Disks>,
    downloads: Downloads,
    uploads: Arc<Semaphore>,
}

pub struct Checkpoint {
    copy: Scratch,
    lineage: String,
    applied: Applied,
    _turn: OwnedSemaphorePermit,
}

fn of_snapshot(cause: Error) -> Fault {
    Fault::damaging(FaultKind::SnapshotCorrupt)(cause)
}

impl Transfers {
    pub fn new(remote: Remote, disks: Arc<Disks>, downloads_at_once: usize) -> Self {
        let uploads = Arc::new(Semaphore::new(UPLOADS_AT_ONCE));
        Self { remote, disks, downloads: Downloads::new(downloads_at_once), uploads }
    }

    pub(super) async fn read_manifest(&self, id: BucketId, wanted: SnapshotRef) -> Result<SnapshotPoint, Fault> {
        let manifest = snapshot::manifest(&self.remote, id, &wanted).await.map_err(of_snapshot)?;
        Ok(SnapshotPoint { applied: manifest.applied, log: manifest.log })
    }

    /// A file that was rotten before its upload has the right fingerprint, so its blocks are checked too.
    pub(super) async fn download(
        &self,
        id: BucketId,
        wanted: SnapshotRef,
        urgent: Arc<AtomicBool>,
    ) -> Result<Scratch, Fault> {
        let (_turn, disks) = (self.downloads.turn(urgent.clone()).await, self.disks.clone());
        let manifest = snapshot::manifest(&self.remote, id, &wanted).await.map_err(of_snapshot)?;
        let (mut claim, left_bytes) = disks.disk.claim(manifest.snapshot.size_bytes);
        let purpose =
            if urgent.load(Relaxed) { SpaceFor::Copies } else { SpaceFor::standby_at(disks.dir.format_level()) };
        purpose.check(left_bytes, disks.disk.min_free_bytes())?;
        tracing::info!(bucket = %id, bytes = manifest.snapshot.size_bytes, "downloading snapshot {}", wanted.id);
        let (files, mut unproven) = (disks.scratch()?, Vec::new());
        let fetches = Vec::from_iter(manifest.files.iter().map(|file| self.fetch(file, files.path())));
        let mut fetched = stream::iter(fetches).buffer_unordered(FILES_AT_ONCE);
        while let Some((file, is_proven)) = fetched.try_next().await.map_err(of_snapshot)? {
            claim.fill(file.fingerprint.size_bytes);
            unproven.extend((!is_proven).then(|| file.name.clone()));
        }
        drop(fetched);
        let check = move || integrity::check_files(&disks.engine, files.path(), &unproven).map(|()| files);
        self.disks.loaders.run(check).await.map_err(|fault| of_snapshot(fault.cause))
    }

    /// Says whether its blocks are known to be sound. A large table file is checked while others are downloaded.
    async fn fetch<'a>(&self, file: &'a SnapshotFile, dir: &Path) -> Result<(&'a SnapshotFile, bool)> {
        let (dir, local) = (dir.to_owned(), dir.join(&file.name));
        self.remote.download(&file.path, file.fingerprint, &local).await?;
        if file.fingerprint.size_bytes < LARGE_FILE_BYTES || !file.name.ends_with(".sst") {
            return Ok((file, false));
        }
        Ok((file, self.disks.loaders.run(move || integrity::are_sound(&[local], &dir)).await == Ok(true)))
    }

    pub(super) async fn checkpoint(&self, id: BucketId, reader: TabletReader) -> Result<(Checkpoint, Applied), Fault> {
        let (_turn, disks) =
            (self.uploads.clone().acquire_owned().await.expect("it is never closed"), self.disks.clone());
        let copy = move || {
            let lineage = snapshot::lineage(&disks.rows_dir(id))?;
            let (copy, applied) = disks.copy_rows(&reader)?;
            Ok((Checkpoint { copy, lineage, applied, _turn }, applied))
        };
        self.disks.loaders.run(copy).await
    }

    /// The new files' blocks are checked first, so that rot is found in the rows and not uploaded.
    pub(super) async fn upload(
        &self,
        id: BucketId,
        Checkpoint { copy, lineage, applied, _turn }: Checkpoint,
        (attempt, base): (SnapshotRef, Option<SnapshotRef>),
        log: LogSummary,
    ) -> Result<Uploaded, Fault> {
        let (dir, format_version) = (copy.path().join("kv"), self.disks.dir.format_level());
        let checkpoint = snapshot::Checkpoint { dir: &dir, format_version, lineage, applied, log };
        let upload = snapshot::plan_upload(&self.remote, id, &checkpoint, base).await?;
        let (disks, checked, new) = (self.disks.clone(), dir.clone(), upload.new.clone());
        self.disks.loaders.run(move || integrity::check_files(&disks.engine, &checked, &new)).await?;
        let (snapshot, base) = snapshot::upload(&self.remote, id, attempt, checkpoint, upload).await?;
        Ok(Uploaded { snapshot, base })
    }
}
