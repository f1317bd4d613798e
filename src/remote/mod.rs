//! Remote storage: a folder or an S3 prefix that every node can reach.

mod folder;
mod probe;
mod s3;
mod uploads;

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use opendal::layers::{RetryLayer, TimeoutLayer};
use opendal::services::Fs;
use opendal::{ErrorKind, Operator};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;

pub use folder::{STAGING_PREFIX, staged_for};
pub use s3::S3Settings;

use crate::model::{Error, IoContext, Result, bail, error};
use crate::runtime::files;

const CHUNK_BYTES: usize = 8 << 20;
const DOWNLOAD_CHUNK_BYTES: usize = 4 << 20;
const IO_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
enum Backend {
    Folder(PathBuf),
    S3(Arc<s3::Bucket>),
}

/// What becomes of a file that already has the name.
#[derive(Clone, Copy, PartialEq)]
pub enum IfTaken {
    Keep,
    Replace,
}

#[derive(Clone)]
pub struct Remote {
    backend: Backend,
    operator: Operator,
    /// For writes. In a folder they are not retried: a failed fsync drops the unwritten pages, so the next
    /// one succeeds with the data lost.
    writer: Operator,
    /// Without retries, which would hide whether a failure is temporary.
    plain: Operator,
    uploads: Arc<uploads::Uploads>,
    /// Without a slash at the end.
    root_url: String,
    /// Lets a test hold up reads: each is announced, and goes on when the sender is used or dropped.
    #[cfg(test)]
    pub gate: Option<tokio::sync::mpsc::UnboundedSender<(String, tokio::sync::oneshot::Sender<()>)>>,
}

/// What identifies a file's contents.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, serde::Deserialize)]
pub struct Fingerprint {
    pub size_bytes: u64,
    pub crc32c: u32,
}

impl Fingerprint {
    pub fn of(mut contents: impl Read) -> std::io::Result<Self> {
        let mut digest = new_digest();
        std::io::copy(&mut contents, &mut digest)?;
        Ok(fingerprint(&digest))
    }
}

impl Remote {
    pub fn open(url: &str, s3: &S3Settings) -> Result<Self> {
        let (plain, backend, root_url) = if let Some(location) = url.strip_prefix("s3://") {
            let bucket = s3::Bucket::open(location, s3)?;
            (bucket.operator.clone(), Backend::S3(Arc::new(bucket)), url.trim_end_matches('/').to_owned())
        } else if url.is_empty() || (url.contains("://") && !url.starts_with("file://")) {
            bail!(InvalidConfig, "remote storage must be a folder or an s3:// URL, not {url:?}");
        } else {
            let folder = Path::new(url.strip_prefix("file://").unwrap_or(url));
            files::create_dir(folder)?;
            let folder = folder.canonicalize().at(folder)?;
            let root = folder.display().to_string();
            let operator = Operator::new(Fs::default().root(&root));
            let operator = operator.map_err(|cause| error!(InvalidConfig, "remote storage {url:?}: {cause}"))?;
            (operator, Backend::Folder(folder), root)
        };
        let timeouts = TimeoutLayer::new().with_timeout(Duration::from_secs(30)).with_io_timeout(IO_TIMEOUT);
        let retries = RetryLayer::new().with_min_delay(Duration::from_millis(100)).with_max_times(2);
        let single_attempt = plain.clone().layer(timeouts);
        let operator = single_attempt.clone().layer(retries);
        Ok(Self {
            writer: match backend {
                Backend::Folder(_) => single_attempt,
                Backend::S3(_) => operator.clone(),
            },
            backend,
            operator,
            plain,
            uploads: Arc::default(),
            root_url,
            #[cfg(test)]
            gate: None,
        })
    }

    /// Where an outside reader finds a file: an absolute path, or an `s3://` URL.
    pub fn url(&self, path: &str) -> String {
        format!("{}/{path}", self.root_url)
    }

    fn bucket(&self) -> Option<&Arc<s3::Bucket>> {
        match &self.backend {
            Backend::S3(bucket) => Some(bucket),
            Backend::Folder(_) => None,
        }
    }

    #[cfg(test)]
    pub async fn pass_gate(&self, announcement: &str) {
        if let Some(gate) = &self.gate {
            let (release, released) = tokio::sync::oneshot::channel();
            let _ = gate.send((announcement.into(), release));
            let _ = released.await;
        }
    }

    pub async fn read(&self, path: &str) -> Result<Option<Bytes>> {
        self.read_part(path, ..).await
    }

    pub async fn read_part(&self, path: &str, place: impl std::ops::RangeBounds<u64>) -> Result<Option<Bytes>> {
        match self.operator.read_with(path).range(place).await {
            Ok(contents) => Ok(Some(contents.to_bytes())),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            Err(cause) if cause.kind() == ErrorKind::RangeNotSatisfied => {
                bail!(Damaged, "remote file {path} is cut short")
            }
            Err(cause) => Err(failure(path, &cause)),
        }
    }

    pub async fn read_json<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        #[cfg(test)]
        self.pass_gate(path).await;
        let json = self.read(path).await?.map(|json| serde_json::from_slice(&json)).transpose();
        json.map_err(|cause| error!(Damaged, "remote file {path} cannot be read: {cause}"))
    }

    /// For a file that nobody reads yet. In a folder its name is durable only after [`Self::sync_directories`].
    pub async fn write(&self, path: &str, contents: Bytes) -> Result<()> {
        self.writer.write(path, contents).await.map(drop).map_err(|e| failure(path, &e))
    }

    /// Makes a file appear whole and durable. Returns `false` if another one has the name and is kept.
    pub async fn publish(&self, path: &str, contents: Bytes, if_taken: IfTaken) -> Result<bool> {
        let placed = match self.place(&self.writer, path, contents, if_taken).await {
            Ok(()) => true,
            // S3 says the same of a conflict with another request, which may have created nothing either.
            Err(cause) if says_taken(&cause) && self.exists(path).await? => false,
            Err(cause) => return Err(failure(path, &cause)),
        };
        // Also for a file that was there: its writer may have crashed before this step.
        self.sync_directories(&[path.into()]).await?;
        Ok(placed)
    }

    /// Creates the file unless it exists, and says whether it did. Files are never overwritten.
    pub async fn create_json(&self, path: &str, value: &impl Serialize) -> Result<bool> {
        self.publish(path, serde_json::to_vec(value).expect("plain data").into(), IfTaken::Keep).await
    }

    async fn place(&self, operator: &Operator, path: &str, contents: Bytes, if_taken: IfTaken) -> opendal::Result<()> {
        match &self.backend {
            Backend::Folder(root) => {
                let target = root.join(path);
                folder::run(move || folder::place(&target, if_taken, |file| folder::write_directly(file, &contents)))
                    .await
            }
            Backend::S3(_) => {
                operator.write_with(path, contents).if_not_exists(if_taken == IfTaken::Keep).await.map(drop)
            }
        }
    }

    /// Without passing through this process, on S3. Fails with `Damaged` if the file is missing.
    pub async fn copy(&self, from: &str, to: &str) -> Result<()> {
        let copied = match &self.backend {
            Backend::Folder(root) => {
                let (source, target) = (root.join(from), root.join(to));
                folder::run(move || {
                    let mut source = std::fs::File::open(source)?;
                    folder::place(&target, IfTaken::Replace, |file| std::io::copy(&mut source, file).map(drop))
                })
                .await
            }
            Backend::S3(_) => self.writer.copy(from, to).await.map(drop),
        };
        match copied {
            Err(cause) if cause.kind() == ErrorKind::NotFound => bail!(Damaged, "remote file {from} is missing"),
            copied => copied.map_err(|e| failure(to, &e))?,
        }
        self.sync_directories(&[to.into()]).await
    }

    async fn exists(&self, path: &str) -> Result<bool> {
        self.operator.exists(path).await.map_err(|e| failure(path, &e))
    }

    /// Makes the names of these files durable.
    pub async fn sync_directories(&self, paths: &[String]) -> Result<()> {
        let Backend::Folder(root) = &self.backend else { return Ok(()) };
        let directories: BTreeSet<_> = paths.iter().flat_map(|path| Path::new(path).ancestors().skip(1)).collect();
        for directory in directories {
            let full_path = root.join(directory);
            let synced = folder::run(move || std::fs::File::open(full_path)?.sync_all()).await;
            synced.map_err(|e| failure(&format!("{}/", directory.display()), &e))?;
        }
        Ok(())
    }

    /// Fails with `Damaged` if the file is missing or is not what was uploaded.
    pub async fn download(&self, path: &str, expected: Fingerprint, local: &Path) -> Result<()> {
        self.download_unsynced(path, expected, local).await?.sync_all().await.at(local)
    }

    pub async fn download_unsynced(&self, path: &str, expected: Fingerprint, local: &Path) -> Result<tokio::fs::File> {
        let read_failure = |cause: opendal::Error| match cause.kind() {
            ErrorKind::NotFound => error!(Damaged, "remote file {path} is missing"),
            _ => failure(path, &cause),
        };
        let size_bytes = self.operator.stat(path).await.map_err(read_failure)?.content_length();
        let mut file = tokio::fs::File::create(local).await.at(local)?;
        let mut digest = new_digest();
        for start in (0..size_bytes).step_by(DOWNLOAD_CHUNK_BYTES) {
            let range = start..size_bytes.min(start + DOWNLOAD_CHUNK_BYTES as u64);
            for chunk in self.operator.read_with(path).range(range).await.map_err(read_failure)? {
                digest.update(&chunk);
                file.write_all(&chunk).await.at(local)?;
            }
        }
        if fingerprint(&digest) != expected {
            bail!(Damaged, "remote file {path} fails its checksum");
        }
        file.flush().await.at(local)?;
        Ok(file)
    }

    /// The paths directly under a prefix, sorted. Those of directories end with `/`.
    pub async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let entries = self.operator.list(prefix).await.map_err(|e| failure(prefix, &e))?;
        let mut paths: Vec<_> = entries.iter().map(|entry| entry.path().to_owned()).filter(|p| p != prefix).collect();
        paths.sort();
        Ok(paths)
    }

    /// The first few of [`Self::list`] whose names come after this one.
    pub async fn list_after(&self, prefix: &str, name: &str, count: usize) -> Result<Vec<String>> {
        let after = format!("{prefix}{name}");
        if self.bucket().is_none() {
            return Ok(self.list(prefix).await?.into_iter().filter(|path| *path > after).take(count).collect());
        }
        let entries = self.operator.lister_with(prefix).start_after(&after).await.map_err(|e| failure(prefix, &e))?;
        let paths = entries.take(count).map_ok(|entry| entry.path().to_owned());
        paths.try_collect().await.map_err(|e| failure(prefix, &e))
    }

    /// The wanted paths at every depth under a prefix. The others are never held together.
    pub async fn find(&self, prefix: &str, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<String>> {
        let mut entries = self.operator.lister_with(prefix).recursive(true).await.map_err(|e| failure(prefix, &e))?;
        let mut paths = Vec::new();
        while let Some(entry) = entries.try_next().await.map_err(|e| failure(prefix, &e))? {
            paths.extend(is_wanted(entry.path()).then(|| entry.path().to_owned()));
        }
        Ok(paths)
    }

    /// Deletes a file or, if the path ends with `/`, everything under it.
    pub async fn delete(&self, path: &str) -> Result<()> {
        self.operator.delete_with(path).recursive(path.ends_with('/')).await.map_err(|e| failure(path, &e))
    }
}

fn says_taken(cause: &opendal::Error) -> bool {
    matches!(cause.kind(), ErrorKind::ConditionNotMatch | ErrorKind::AlreadyExists)
}

fn failure(path: &str, cause: &opendal::Error) -> Error {
    let source = std::error::Error::source(cause).map(|source| format!(": {source}")).unwrap_or_default();
    error!(Storage, "remote storage, {path}: {} ({}){source}", cause.message(), cause.kind())
}

fn new_digest() -> crc_fast::Digest {
    crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi)
}

fn fingerprint(digest: &crc_fast::Digest) -> Fingerprint {
    Fingerprint { size_bytes: digest.get_amount(), crc32c: digest.finalize() as u32 }
}
