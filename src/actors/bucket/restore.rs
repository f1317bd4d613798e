//! Finds rows that the log continues: the tablet on disk, or else the newest whole snapshot, or
//! else nothing, if the log or the lake is complete. The files on disk go only once a replacement is ready.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use tempfile::TempDir;
use tokio_util::sync::CancellationToken;

use crate::actors::Host;
use crate::kv::{Tablet, snapshot};
use crate::log::Outline;
use crate::model::{BucketId, ErrorCode, IoContext, Offset, Result, SnapshotRef, bail, error};
use crate::runtime::files;

pub(super) struct Restore {
    pub host: Arc<Host>,
    pub id: BucketId,
    pub log: Outline,
    pub snapshots: Vec<SnapshotRef>,
    /// For a historical bucket, whose base is the lake: how far that reaches.
    pub tiered: Option<Offset>,
    pub distrust_local: bool,
    pub urgent: Arc<AtomicBool>,
    pub token: CancellationToken,
}

pub(super) struct Loaded {
    pub tablet: Result<Tablet>,
    pub broken_snapshot: Option<u64>,
}

impl Restore {
    pub async fn run(self) -> Loaded {
        let mut broken_snapshot = None;
        let tablet = self.load(&mut broken_snapshot).await;
        if let Ok(reader) = tablet.as_ref().map(|tablet| tablet.reader().clone()) {
            let (urgent, token) = (self.urgent.clone(), self.token.clone());
            // Whatever fails here is met again, and dealt with, by a read that matters.
            let _ = self.host.loaders.run(move || reader.warm(|| !urgent.load(Relaxed) && !token.is_cancelled())).await;
        }
        Loaded { tablet, broken_snapshot }
    }

    fn dir(&self) -> PathBuf {
        self.host.bucket_dir(self.id).join("kv")
    }

    /// Only the download is ever cancelled: work on the local files always runs to its end.
    async fn load(&self, broken: &mut Option<u64>) -> Result<Tablet> {
        self.host.open_files.admit(Tablet::USUAL_OPEN_FILES, !self.urgent.load(Relaxed))?;
        if !self.distrust_local && self.dir().join("CURRENT").exists() {
            match self.open(None).await {
                Ok(tablet) if self.log.continues(tablet.applied().offset, tablet.applied().epoch) => return Ok(tablet),
                Ok(outdated) => _ = self.host.loaders.run(move || outdated.close(Instant::now())).await,
                Err(error) if error.code == ErrorCode::Damaged || error.message.contains("No such file") => {
                    tracing::warn!(bucket = %self.id, "rebuilding the rows: {error}");
                }
                Err(error) => return Err(error),
            }
        }
        if let Some(tiered) = self.tiered {
            let start = if (self.log.start..=self.log.end).contains(&tiered) { tiered } else { self.log.start };
            let mut tablet = self.open(Some(self.host.scratch()?)).await?;
            tablet.skip_to(start, self.log.epoch_at(start));
            return Ok(tablet);
        }
        let downloaded = self.token.run_until_cancelled(self.download(broken)).await;
        let replacement = match downloaded.ok_or_else(|| error!(Unavailable, "the restore was cancelled"))?? {
            Some(downloaded) => downloaded,
            None if self.log.start == 0 => self.host.scratch()?,
            None => {
                bail!(Storage, "the log starts at offset {}, and no whole snapshot reaches that far", self.log.start)
            }
        };
        self.open(Some(replacement)).await
    }

    async fn open(&self, replacement: Option<TempDir>) -> Result<Tablet> {
        let (host, dir) = (self.host.clone(), self.dir());
        let open = move || {
            if let Some(replacement) = replacement {
                replace(&host, &dir, replacement.path())?;
            }
            Tablet::open(&host.engine, &dir)
        };
        self.host.loaders.run(open).await
    }

    async fn download(&self, broken: &mut Option<u64>) -> Result<Option<TempDir>> {
        for candidate in self.snapshots.iter().rev().filter(|s| (self.log.start..=self.log.end).contains(&s.offset)) {
            let _turn = self.host.downloads.turn(self.urgent.clone()).await;
            match self.download_one(candidate).await {
                Ok(dir) => return Ok(Some(dir)),
                Err(error) if error.code == ErrorCode::Damaged => {
                    tracing::warn!(bucket = %self.id, "snapshot {} cannot be used: {error}", candidate.id);
                    broken.get_or_insert(candidate.id);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    async fn download_one(&self, candidate: &SnapshotRef) -> Result<TempDir> {
        let manifest = snapshot::manifest(&self.host.remote, self.id, candidate).await?;
        if !self.log.continues(manifest.applied.offset, manifest.applied.epoch) {
            bail!(Damaged, "it is not part of this log's history");
        }
        self.host.disk.admit(candidate.size_bytes as usize, true)?;
        tracing::info!(bucket = %self.id, bytes = candidate.size_bytes, "downloading snapshot {}", candidate.id);
        let dir = self.host.scratch()?;
        snapshot::download(&self.host.remote, &manifest, dir.path()).await?;
        Ok(dir)
    }
}

/// Two renames, so that a crash never leaves half a tablet.
fn replace(host: &Host, dir: &Path, replacement: &Path) -> Result<()> {
    if dir.exists() {
        std::fs::rename(dir, host.scratch()?.path().join("old")).at(dir)?;
    }
    files::sync(replacement)?;
    std::fs::rename(replacement, dir).at(dir)?;
    files::sync_parent(dir)
}
