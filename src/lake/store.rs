//! One table's files in remote storage. Paths here are relative to the table's directory.

use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use tempfile::{NamedTempFile, TempPath};
use uuid::Uuid;

use super::failure;
use crate::model::{IoContext, Result, Table, error};
use crate::remote::{Fingerprint, IfTaken, Remote, STAGING_PREFIX};

/// Small requests that one caller has in flight at a time.
pub const PARALLEL_REQUESTS: usize = 8;

/// What the tables of one server share.
pub struct Site {
    pub remote: Remote,
    pub local: PathBuf,
    pub memory_bytes: usize,
    /// Each write buffer that holds rows has a clone, so that they can divide the memory.
    pub writers: Arc<()>,
}

impl Site {
    /// For a coordinator, which reads and writes no data file.
    pub fn without_rows(remote: &Remote) -> Arc<Self> {
        Arc::new(Self { remote: remote.clone(), local: std::env::temp_dir(), memory_bytes: 0, writers: Arc::new(()) })
    }

    pub fn store(self: &Arc<Self>, table: Arc<Table>) -> Store {
        Store { site: self.clone(), root: format!("{}/", super::path(&table)), table }
    }

    /// An empty local file that is removed when dropped.
    pub fn scratch_file(&self) -> Result<TempPath> {
        let directory = self.local.join("scratch");
        let file = std::fs::create_dir_all(&directory).and_then(|()| NamedTempFile::new_in(&directory));
        Ok(file.at(&directory)?.into_temp_path())
    }
}

#[derive(Clone)]
pub struct Store {
    pub site: Arc<Site>,
    pub table: Arc<Table>,
    root: String,
}

/// The name of a data file or manifest. With the checksum in it, damage never reaches a decoder,
/// which might panic. With the snapshot that is to add it, an orphan can be told without a clock.
pub fn file_name(kind: &str, fingerprint: Fingerprint, snapshot: u64, extension: &str) -> String {
    format!("{kind}-{}-{:08x}-{snapshot}{extension}", Uuid::new_v4(), fingerprint.crc32c)
}

/// The snapshot that a file of ours was written for.
pub fn intended_snapshot(name: &str) -> Option<u64> {
    let ours = ["data-", "manifest-", "snapshot-", STAGING_PREFIX].iter().any(|kind| name.starts_with(kind));
    name.trim_end_matches(".parquet").rsplit('-').next().filter(|_| ours)?.parse().ok()
}

fn checksum(path: &str) -> Result<u32> {
    let checksum = path.rsplit('-').nth(1).and_then(|hex| u32::from_str_radix(hex, 16).ok());
    checksum.ok_or_else(|| error!(Storage, "{path} was written by another program"))
}

impl Store {
    /// The path under the remote root. Every request passes here, so tests can count and hold them.
    async fn request(&self, _verb: &str, path: impl Display) -> String {
        #[cfg(test)]
        self.site.remote.pass_gate(&format!("{_verb} {path}")).await;
        format!("{}{path}", self.root)
    }

    pub async fn read(&self, path: &str) -> Result<Option<Bytes>> {
        self.site.remote.read(&self.request("read", path).await).await
    }

    pub async fn read_json<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        let json = self.read(path).await?.map(|json| serde_json::from_slice(&json)).transpose();
        json.map_err(|cause| error!(Storage, "{}{path} cannot be read: {cause}", self.root))
    }

    /// Reads a file that [`file_name`] named. `Damaged` may only mean that it has expired.
    pub async fn read_checked(&self, path: &str) -> Result<Bytes> {
        let expected = checksum(path)?;
        self.verified(path, self.read(path).await?, expected)
    }

    /// `Damaged` may only mean that the file has expired.
    pub async fn read_part(&self, path: &str, place: Range<u64>, checksum: u32) -> Result<Bytes> {
        let contents = self.site.remote.read_part(&self.request("read part of", path).await, place).await?;
        self.verified(path, contents, checksum)
    }

    fn verified(&self, path: &str, contents: Option<Bytes>, checksum: u32) -> Result<Bytes> {
        let contents = contents.filter(|contents| crate::record::crc32c(contents) == checksum);
        contents.ok_or_else(|| error!(Damaged, "{}{path} is missing or fails its checksum", self.root))
    }

    /// Like [`Self::read_checked`], into a local file.
    pub async fn download(&self, path: &str, size_bytes: u64) -> Result<TempPath> {
        let (expected, local) = (Fingerprint { size_bytes, crc32c: checksum(path)? }, self.site.scratch_file()?);
        self.site.remote.download_unsynced(&self.request("download", path).await, expected, &local).await?;
        Ok(local)
    }

    pub async fn upload(&self, local: &Path, path: &str) -> Result<()> {
        self.site.remote.upload(local, &self.request("upload", path).await).await.map(drop)
    }

    pub async fn copy_from(&self, source: &Self, path: &str) -> Result<()> {
        self.site.remote.copy(&source.request("copy", path).await, &format!("{}{path}", self.root)).await
    }

    pub async fn write(&self, path: &str, contents: Bytes) -> Result<()> {
        self.site.remote.write(&self.request("write", path).await, contents).await
    }

    /// Says whether the name was free.
    pub async fn create_json(&self, path: &str, value: &impl serde::Serialize) -> Result<bool> {
        let json = serde_json::to_vec_pretty(value).map_err(failure)?;
        self.site.remote.publish(&self.request("create", path).await, json.into(), IfTaken::Keep).await
    }

    pub async fn replace(&self, path: &str, contents: String) -> Result<()> {
        self.site
            .remote
            .publish(&self.request("replace", path).await, contents.into(), IfTaken::Replace)
            .await
            .map(drop)
    }

    pub async fn sync_directories(&self, paths: &[String]) -> Result<()> {
        let paths: Vec<_> = paths.iter().map(|path| format!("{}{path}", self.root)).collect();
        self.site.remote.sync_directories(&paths).await
    }

    /// The numbers of the files named `<kind>/<kind>-<number>`, ascending.
    pub async fn list_numbered(&self, kind: &str) -> Result<Vec<u64>> {
        let directory = self.request("list", format!("{kind}/")).await;
        let prefix = format!("{directory}{kind}-");
        let paths = self.site.remote.list(&directory).await?;
        let mut numbers: Vec<_> = paths.iter().filter_map(|path| path.strip_prefix(&prefix)?.parse().ok()).collect();
        numbers.sort_unstable();
        Ok(numbers)
    }

    pub async fn find(&self, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<String>> {
        let paths = self.site.remote.find(&self.request("list", "").await, is_wanted).await?;
        Ok(paths.iter().filter_map(|path| path.strip_prefix(&self.root)).map(String::from).collect())
    }

    pub async fn delete(&self, paths: Vec<String>) -> Result<()> {
        let delete = |path| async move { self.site.remote.delete(&self.request("delete", path).await).await };
        stream::iter(paths).map(delete).buffer_unordered(PARALLEL_REQUESTS).try_collect().await
    }
}
