//! The lake: Apache Paimon tables in remote storage. `docs/lake-format.md` has the layout.
//!
//! A [`Committer`] buffers rows (`buffer`), uploads them as sorted Parquet files (`data_file`), and
//! names those in a new snapshot (`view`, `manifest`, `snapshots`); `compaction` and `expiry` keep the
//! table small. Reads (`reader`) fetch single row groups (`probe`, `row_groups`), or copy whole files into a local
//! RocksDB (`cache`).

mod access;
mod buffer;
mod cache;
mod columns;
mod committer;
mod compaction;
mod copy;
mod data_file;
mod expiry;
mod java_reader;
mod keys;
mod manifest;
mod probe;
mod reader;
mod round;
mod row_groups;
mod schema;
mod snapshots;
mod store;
mod tasks;
#[cfg(test)]
mod tests;
mod view;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

pub use access::{LakeAccess, LakeSettings, Place};
use bytes::Bytes;
pub use committer::Committer;
pub use copy::{Wanted, copy};
use dashmap::DashMap;
pub use round::{Rest, Round};
pub use schema::check_table;

use self::expiry::Retention;
use self::reader::Reader;
use self::store::Site;
use crate::kv::Engine;
use crate::model::{
    BucketId, Error, ErrorCode, Offset, PartitionId, Result, Table, TableId, TablePath, TieringEpoch, error,
};
use crate::remote::Remote;
use crate::remote_paths::lake as path;

/// A tablet server's access to every lake table.
pub struct Lake {
    site: Arc<Site>,
    reader: Arc<Reader>,
    retention: Retention,
    /// The epoch of each table's last committer, and the newest snapshot that it found.
    heads: DashMap<TableId, (TieringEpoch, u64)>,
}

/// One bucket of one partition.
#[derive(Clone, Copy)]
pub struct Slice<'a> {
    pub table: &'a Arc<Table>,
    /// The oldest snapshot that may answer. Zero if none is known.
    pub at_least: u64,
    /// Empty for an unpartitioned table.
    pub partition: &'a str,
    pub bucket: u32,
}

/// How much of the changelog a snapshot holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Position {
    /// Zero before the first commit.
    pub snapshot: u64,
    /// Exclusive ends.
    pub offsets: BTreeMap<BucketId, Offset>,
    pub partitions: BTreeMap<PartitionId, String>,
    /// Of a log table: the leader epoch of the row before each offset.
    pub epochs: BTreeMap<BucketId, u64>,
}

impl Position {
    /// The table may have had another id when it was written down.
    fn of_table(self, table: TableId) -> Self {
        let renamed = |of_buckets: BTreeMap<_, _>| {
            of_buckets.into_iter().map(|(id, own)| (BucketId { table, ..id }, own)).collect()
        };
        Self { offsets: renamed(self.offsets), epochs: renamed(self.epochs), ..self }
    }
}

/// The names of the partitions that have files, for a caller with no [`Lake`].
pub async fn partition_names(remote: &Remote, table: Arc<Table>) -> Result<Vec<String>> {
    let store = Site::without_rows(remote).store(table);
    Ok(view::View::default().latest(&store, None).await.map_err(outward)?.partition_names())
}

/// Those that the main warehouse has.
pub async fn names(remote: &Remote) -> Result<Vec<TablePath>> {
    let mut folders = Vec::new();
    for database in remote.list("lake/").await?.iter().filter(|folder| folder.ends_with(".db/")) {
        folders.extend(remote.list(database).await?);
    }
    let name = |folder: &String| {
        let (database, table) = folder.strip_prefix("lake/")?.strip_suffix('/')?.split_once(".db/")?;
        Some(TablePath { database: database.into(), table: table.into() })
    };
    Ok(folders.iter().filter_map(name).collect())
}

impl Lake {
    /// `cache_dir` must be empty or missing.
    pub fn new(
        remote: Remote,
        engine: &Engine,
        cache_dir: PathBuf,
        cache_disk_bytes: u64,
        memory_bytes: usize,
    ) -> Self {
        let site = Arc::new(Site { remote, local: cache_dir, memory_bytes, writers: Arc::new(()) });
        let reader = Arc::new(Reader::new(site.clone(), engine, cache_disk_bytes));
        Self { site, reader, retention: Retention::DEFAULT, heads: DashMap::new() }
    }

    /// How long a replaced snapshot stays, for outside readers who have begun on it.
    pub fn with_grace(mut self, grace: std::time::Duration) -> Self {
        self.retention.grace = grace;
        self
    }

    /// Creates the Paimon table or adds the columns that it lacks, and reads the last position.
    pub async fn committer(&self, table: Arc<Table>, epoch: TieringEpoch) -> Result<Committer> {
        // An epoch begins with a listing. A search from an old snapshot would stop at a lost file, and a commit there
        // would fork the chain.
        let id = table.stored_id();
        let known = self.heads.get(&id).and_then(|head| (head.0 == epoch).then_some(head.1));
        let committer = Committer::open(self.site.store(table), epoch, known, self.retention).await.map_err(outward)?;
        self.heads.insert(id, (epoch, committer.position().snapshot));
        Ok(committer)
    }

    /// For each stored key, the schema id and row.
    pub async fn get(&self, slice: Slice<'_>, keys: &[Bytes]) -> Result<Vec<Option<Bytes>>> {
        let sources = self.reader.sources(slice, keys).await.map_err(outward)?;
        if sources.is_empty() {
            return Ok(vec![None; keys.len()]);
        }
        let keys = keys.to_vec();
        tasks::blocking(move |_| cache::get(sources, &keys)).await.map_err(outward)
    }

    /// The keys that start with `prefix` and come after `after`, with their values. Empty only at the end.
    pub async fn page(
        &self,
        slice: Slice<'_>,
        prefix: &[u8],
        after: &[u8],
        max_rows: usize,
        max_bytes: usize,
    ) -> Result<Vec<(Bytes, Bytes)>> {
        let runs = self.reader.runs(slice).await.map_err(outward)?;
        let (prefix, after) = (prefix.to_vec(), after.to_vec());
        tasks::blocking(move |_| cache::page(&runs, &prefix, &after, max_rows, max_bytes)).await.map_err(outward)
    }

    /// The names of the partitions that have files, sorted. None for an unpartitioned table.
    pub async fn partitions(&self, table: &Arc<Table>, at_least: u64) -> Result<Vec<String>> {
        Ok(self.reader.view(table, at_least).await.map_err(outward)?.partition_names())
    }

    pub fn forget(&self, table: TableId) {
        self.heads.remove(&table);
        self.reader.forget(table);
    }

    /// The local disk that cached rows take.
    pub fn cache_bytes(&self) -> u64 {
        self.reader.cache.size_bytes()
    }
}

/// Callers take `Damaged` and `DiskFull` to be about their own bucket, so those stay inside.
fn outward(error: Error) -> Error {
    use ErrorCode::{FencedLeaderEpoch, InvalidConfig, InvalidPartition, Storage};
    let code =
        if matches!(error.code, FencedLeaderEpoch | InvalidConfig | InvalidPartition) { error.code } else { Storage };
    error.with_code(code).context("lake")
}

fn failure(cause: impl std::fmt::Display) -> Error {
    error!(Storage, "{cause}")
}
