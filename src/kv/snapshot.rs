//! KV snapshots in remote storage: upload the files, then the manifest, then commit through the
//! coordinator. A crash before the commit leaves only unreferenced files, which the coordinator
//! collects once a later snapshot has made sure that they can never be committed.

use std::collections::HashSet;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tabletd_core::log::LogSummary;
use tabletd_core::rows::Applied;

use crate::model::{BucketId, ErrorCode, FormatLevel, IoContext, Offset, Result, SnapshotRef, bail, error};
use crate::remote::{Fingerprint, Remote};
use crate::remote_paths;
use crate::runtime::files;

const MANIFEST: &str = "manifest.json";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format_version: FormatLevel,
    pub snapshot: SnapshotRef,
    pub applied: Applied,
    /// Writer state and epoch history at that offset.
    pub log: LogSummary,
    /// Names the RocksDB instance. Only within one does a file's name fix its contents.
    lineage: String,
    pub files: Vec<SnapshotFile>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SnapshotFile {
    pub name: String,
    /// In this snapshot's directory or, if shared, in an earlier one's.
    pub path: String,
    pub fingerprint: Fingerprint,
}

/// A local checkpoint, ready to upload.
pub struct Checkpoint<'a> {
    pub dir: &'a Path,
    pub format_version: FormatLevel,
    pub lineage: String,
    pub applied: Applied,
    pub log: LogSummary,
}

fn directory(bucket: BucketId, snapshot: &SnapshotRef) -> String {
    format!("{}{:020}-{}/", remote_paths::bucket_prefix(bucket), snapshot.id, snapshot.leader_epoch)
}

/// The name of the instance in `kv_dir`, made up on first use.
pub fn lineage(kv_dir: &Path) -> Result<String> {
    let path = kv_dir.join("lineage");
    if !path.exists() {
        files::replace(&path, uuid::Uuid::new_v4().to_string().as_bytes())?;
    }
    std::fs::read_to_string(&path).at(&path)
}

/// A missing manifest is `Damaged`: it never passes for "no snapshot".
pub async fn manifest(remote: &Remote, bucket: BucketId, snapshot: &SnapshotRef) -> Result<Manifest> {
    read_manifest(remote, &directory(bucket, snapshot)).await
}

/// How far the newest of these snapshots reaches that is not known to be missing; zero if all are.
pub async fn reach(remote: &Remote, bucket: BucketId, snapshots: &[SnapshotRef]) -> Offset {
    for snapshot in snapshots.iter().rev() {
        if !manifest(remote, bucket, snapshot).await.is_err_and(|error| error.code == ErrorCode::Damaged) {
            return snapshot.offset;
        }
    }
    0
}

async fn read_manifest(remote: &Remote, directory: &str) -> Result<Manifest> {
    let path = format!("{directory}{MANIFEST}");
    let manifest: Manifest =
        remote.read_json(&path).await?.ok_or_else(|| error!(Damaged, "remote file {path} is missing"))?;
    if manifest.format_version > FormatLevel::NEWEST {
        bail!(UnsupportedVersion, "{path} has format {}, which is newer than this release", manifest.format_version);
    }
    if manifest.files.iter().any(|file| file.name.contains('/')) {
        bail!(Damaged, "{path} names a file outside the tablet");
    }
    Ok(manifest)
}

/// A snapshot's offset, and each file's path and name, for a reader who knows only its id.
pub async fn files(remote: &Remote, bucket: BucketId, id: u64) -> Result<(Offset, Vec<(String, String)>)> {
    let start = format!("{}{id:020}-", remote_paths::bucket_prefix(bucket));
    let directories = remote.list(&remote_paths::bucket_prefix(bucket)).await?;
    let Some(directory) = directories.iter().rfind(|directory| directory.starts_with(&start)) else {
        bail!(Damaged, "bucket {bucket} has no snapshot {id}");
    };
    let manifest = read_manifest(remote, directory).await?;
    Ok((manifest.applied.offset, manifest.files.into_iter().map(|file| (file.path, file.name)).collect()))
}

/// A checkpoint's files: those that an earlier snapshot holds already, and the rest.
pub struct Upload {
    base: Option<u64>,
    shared: Vec<SnapshotFile>,
    pub new: Vec<String>,
}

pub async fn plan_upload(
    remote: &Remote,
    bucket: BucketId,
    checkpoint: &Checkpoint<'_>,
    base: Option<SnapshotRef>,
) -> Result<Upload> {
    let mut shared = match base {
        Some(base) => match manifest(remote, bucket, &base).await {
            Ok(base) if base.lineage == checkpoint.lineage => base.files,
            Err(error) if error.code != ErrorCode::Damaged => return Err(error),
            _ => Vec::new(),
        },
        None => Vec::new(),
    };
    let mut new = files::list(checkpoint.dir)?;
    shared.retain(|file| file.name.ends_with(".sst") && new.contains(&file.name));
    new.retain(|name| shared.iter().all(|file| file.name != *name));
    Ok(Upload { base: base.filter(|_| !shared.is_empty()).map(|base| base.id), shared, new })
}

/// Returns the finished snapshot, and the id of the one with which it shares files.
pub async fn upload(
    remote: &Remote,
    bucket: BucketId,
    mut snapshot: SnapshotRef,
    checkpoint: Checkpoint<'_>,
    Upload { base, shared: mut files, new }: Upload,
) -> Result<(SnapshotRef, Option<u64>)> {
    let directory = directory(bucket, &snapshot);
    for name in new {
        let path = format!("{directory}{name}");
        let fingerprint = remote.upload(&checkpoint.dir.join(&name), &path).await?;
        files.push(SnapshotFile { name, path, fingerprint });
    }
    files.sort_by(|one, other| one.name.cmp(&other.name));
    snapshot.offset = checkpoint.applied.offset;
    snapshot.size_bytes = files.iter().map(|file| file.fingerprint.size_bytes).sum();
    let Checkpoint { format_version, lineage, applied, log, .. } = checkpoint;
    let manifest = Manifest { format_version, snapshot, applied, log, lineage, files };
    if !remote.create_json(&format!("{directory}{MANIFEST}"), &manifest).await? {
        bail!(Storage, "the snapshot {directory} exists already");
    }
    Ok((snapshot, base))
}

/// Gives another bucket a snapshot of its own, with these files. It is safe to repeat.
pub async fn copy(remote: &Remote, mut manifest: Manifest, to: BucketId) -> Result<()> {
    let directory = directory(to, &manifest.snapshot);
    for file in &mut manifest.files {
        let from = std::mem::replace(&mut file.path, format!("{directory}{}", file.name));
        remote.copy(&from, &file.path).await?;
    }
    manifest.log.writers = Default::default();
    remote.create_json(&format!("{directory}{MANIFEST}"), &manifest).await.map(drop)
}

/// Fills the empty directory `dir`.
pub async fn download(remote: &Remote, manifest: &Manifest, dir: &Path) -> Result<()> {
    for file in &manifest.files {
        remote.download(&file.path, file.fingerprint, &dir.join(&file.name)).await?;
    }
    Ok(())
}

/// Deletes the files that no `kept` snapshot uses, in directories older than the newest. Uploads
/// that may still be committed have higher ids, and share files only with kept snapshots.
pub async fn collect_garbage(remote: &Remote, bucket: BucketId, kept: &[SnapshotRef]) -> Result<()> {
    let Some(newest) = kept.last() else { return Ok(()) };
    let mut used = HashSet::new();
    for snapshot in kept {
        used.insert(format!("{}{MANIFEST}", directory(bucket, snapshot)));
        used.extend(manifest(remote, bucket, snapshot).await?.files.into_iter().map(|file| file.path));
    }
    let first_unsettled = format!("{}{:020}", remote_paths::bucket_prefix(bucket), newest.id);
    for directory in remote.list(&remote_paths::bucket_prefix(bucket)).await?.iter().filter(|d| **d < first_unsettled) {
        // The manifest goes first, so that one which exists is always whole.
        let mut paths = remote.list(directory).await?;
        paths.sort_by_key(|path| !path.ends_with(MANIFEST));
        for path in paths.iter().filter(|path| !used.contains(*path)) {
            remote.delete(path).await?;
        }
        if !paths.iter().any(|path| used.contains(path)) {
            remote.delete(directory).await?;
        }
    }
    Ok(())
}

/// The snapshots in storage, oldest first, for when the coordinator's record is lost.
/// Even one that was never committed holds only committed rows.
pub async fn discover(remote: &Remote, bucket: BucketId) -> Result<Vec<SnapshotRef>> {
    let mut found = Vec::new();
    let directories = remote.list(&remote_paths::bucket_prefix(bucket)).await?;
    for directory in directories.iter().rev().filter(|directory| **directory != remote_paths::log_prefix(bucket)) {
        match read_manifest(remote, directory).await {
            Ok(manifest) => found.insert(0, manifest.snapshot),
            Err(error) if error.code == ErrorCode::Damaged => {}
            Err(error) => return Err(error),
        }
    }
    Ok(found)
}
