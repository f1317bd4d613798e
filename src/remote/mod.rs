//! Remote storage: a folder or an S3 prefix that every node can reach.

use std::path::{Path, PathBuf};
use std::time::Duration;

use opendal::layers::{RetryLayer, TimeoutLayer};
use opendal::services::{Fs, S3};
use opendal::{ErrorKind, Operator};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::model::{BucketId, Error, ErrorCode, IoContext, PartitionId, Result, TableId, bail, error};
use crate::runtime::files;

const CHUNK_BYTES: usize = 8 << 20;

#[derive(Clone, Default)]
pub struct S3Settings {
    pub endpoint: String,
    pub region: String,
    pub access_key: String,
    pub secret_key: String,
    /// Whether credentials may come from the cloud's instance-metadata service.
    pub instance_metadata: bool,
}

#[derive(Clone)]
pub struct Remote {
    operator: Operator,
    /// Without retries, which would hide whether a failure is temporary.
    plain: Operator,
    /// Set for a folder, whose directories need syncing too.
    folder: Option<PathBuf>,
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

pub fn table_prefix(table: TableId) -> String {
    format!("tables/{table}/")
}

pub fn partition_prefix(table: TableId, partition: PartitionId) -> String {
    format!("{}{partition}/", table_prefix(table))
}

pub fn bucket_prefix(id: BucketId) -> String {
    format!("{}{}/", partition_prefix(id.table, id.partition), id.bucket)
}

impl Remote {
    pub fn open(url: &str, s3: &S3Settings) -> Result<Self> {
        let (operator, folder) = if let Some(location) = url.strip_prefix("s3://") {
            (s3_operator(location, s3), None)
        } else if url.is_empty() || (url.contains("://") && !url.starts_with("file://")) {
            bail!(InvalidConfig, "remote storage must be a folder or an s3:// URL, not {url:?}");
        } else {
            let folder = Path::new(url.strip_prefix("file://").unwrap_or(url));
            files::create_dir(folder)?;
            let folder = folder.canonicalize().at(folder)?;
            (Operator::new(Fs::default().root(&folder.to_string_lossy())), Some(folder))
        };
        let operator = operator.map_err(|cause| error!(InvalidConfig, "remote storage {url:?}: {cause}"))?;
        let retries = RetryLayer::new().with_min_delay(Duration::from_millis(100)).with_max_times(2);
        let timeouts =
            TimeoutLayer::new().with_timeout(Duration::from_secs(30)).with_io_timeout(Duration::from_secs(60));
        Ok(Self {
            operator: operator.clone().layer(timeouts).layer(retries),
            plain: operator,
            folder,
            #[cfg(test)]
            gate: None,
        })
    }

    /// Writes and deletes a file. `Unavailable` means that the storage did not answer; any other
    /// failure is a wrong setting.
    pub async fn check_access(&self) -> Result<()> {
        let path = format!("probe-{}", uuid::Uuid::new_v4());
        let probe = async {
            self.plain.write(&path, "probe").await?;
            self.plain.delete(&path).await
        };
        match tokio::time::timeout(Duration::from_secs(5), probe).await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(cause)) => {
                let error = failure(&path, &cause);
                Err(match cause.is_temporary() {
                    true => error.with_code(ErrorCode::Unavailable),
                    false => error.with_code(ErrorCode::InvalidConfig).context("check the bucket and the credentials"),
                })
            }
            Err(_) => bail!(Unavailable, "remote storage does not answer"),
        }
    }

    pub async fn read_json<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        #[cfg(test)]
        if let Some(gate) = &self.gate {
            let (release, released) = tokio::sync::oneshot::channel();
            let _ = gate.send((path.into(), release));
            let _ = released.await;
        }
        match self.operator.read(path).await {
            Ok(json) => serde_json::from_slice(&json.to_bytes())
                .map_err(|cause| error!(Damaged, "remote file {path} cannot be read: {cause}")),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(failure(path, &cause)),
        }
    }

    /// Creates the file unless it exists, and says whether it did. Files are never overwritten.
    pub async fn create_json(&self, path: &str, value: &impl Serialize) -> Result<bool> {
        let json = serde_json::to_vec(value).expect("plain data");
        match self.operator.write_with(path, json).if_not_exists(true).await {
            Ok(_) => self.sync_directories(path).await.map(|()| true),
            Err(cause) if matches!(cause.kind(), ErrorKind::ConditionNotMatch | ErrorKind::AlreadyExists) => Ok(false),
            Err(cause) => Err(failure(path, &cause)),
        }
    }

    async fn sync_directories(&self, path: &str) -> Result<()> {
        let Some(root) = &self.folder else { return Ok(()) };
        for directory in Path::new(path).ancestors().skip(1).map(|parent| root.join(parent)) {
            tokio::fs::File::open(&directory).await.at(&directory)?.sync_all().await.at(&directory)?;
        }
        Ok(())
    }

    pub async fn upload(&self, local: &Path, path: &str) -> Result<Fingerprint> {
        let mut file = tokio::fs::File::open(local).await.at(local)?;
        let mut writer = self.operator.writer(path).await.map_err(|e| failure(path, &e))?;
        let mut digest = new_digest();
        loop {
            let mut chunk = Vec::new();
            if (&mut file).take(CHUNK_BYTES as u64).read_to_end(&mut chunk).await.at(local)? == 0 {
                break;
            }
            digest.update(&chunk);
            writer.write(chunk).await.map_err(|e| failure(path, &e))?;
        }
        writer.close().await.map_err(|e| failure(path, &e))?;
        Ok(fingerprint(&digest))
    }

    /// Fails with `Damaged` if the file is missing or is not what was uploaded.
    pub async fn download(&self, path: &str, expected: Fingerprint, local: &Path) -> Result<()> {
        let read_failure = |cause: opendal::Error| match cause.kind() {
            ErrorKind::NotFound => error!(Damaged, "remote file {path} is missing"),
            _ => failure(path, &cause),
        };
        let size_bytes = self.operator.stat(path).await.map_err(read_failure)?.content_length();
        let mut file = tokio::fs::File::create(local).await.at(local)?;
        let mut digest = new_digest();
        for start in (0..size_bytes).step_by(CHUNK_BYTES) {
            let range = start..size_bytes.min(start + CHUNK_BYTES as u64);
            for chunk in self.operator.read_with(path).range(range).await.map_err(read_failure)? {
                digest.update(&chunk);
                file.write_all(&chunk).await.at(local)?;
            }
        }
        if fingerprint(&digest) != expected {
            bail!(Damaged, "remote file {path} fails its checksum");
        }
        file.flush().await.at(local)?;
        file.sync_all().await.at(local)
    }

    /// The paths directly under a prefix, sorted. Those of directories end with `/`.
    pub async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let entries = self.operator.list(prefix).await.map_err(|e| failure(prefix, &e))?;
        let mut paths: Vec<_> = entries.iter().map(|entry| entry.path().to_owned()).filter(|p| p != prefix).collect();
        paths.sort();
        Ok(paths)
    }

    /// Deletes a file or, if the path ends with `/`, everything under it.
    pub async fn delete(&self, path: &str) -> Result<()> {
        self.operator.delete_with(path).recursive(path.ends_with('/')).await.map_err(|e| failure(path, &e))
    }
}

fn s3_operator(location: &str, settings: &S3Settings) -> opendal::Result<Operator> {
    opendal::install_default();
    let (bucket, root) = location.split_once('/').unwrap_or((location, ""));
    let mut s3 = S3::default().bucket(bucket).root(root).endpoint(&settings.endpoint);
    let region_in_environment = ["AWS_REGION", "AWS_DEFAULT_REGION"].iter().any(|name| std::env::var(name).is_ok());
    s3 = s3.region(if settings.region.is_empty() && !region_in_environment { "us-east-1" } else { &settings.region });
    s3 = s3.access_key_id(&settings.access_key).secret_access_key(&settings.secret_key);
    if !settings.instance_metadata {
        s3 = s3.disable_ec2_metadata();
    }
    Operator::new(s3)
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
