//! Manifests, which add and remove data files, and the lists that name manifests.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use futures::executor::block_on;
use opendal::Operator;
use paimon::io::{FileIO, FileIOBuilder, FileIOProvider};
use paimon::spec::{self, DataFileMeta, FileKind, ManifestEntry, ManifestFileMeta, ManifestList};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::failure;
use super::keys::{SliceId, binary_row, partition_name};
use super::store::{Store, file_name};
use super::tasks::blocking;
use crate::model::{Result, Table};
use crate::remote::Fingerprint;

const ENTRY_VERSION: i32 = 2;

#[derive(Clone)]
pub struct Entry {
    /// Or else removed.
    pub added: bool,
    pub slice: SliceId,
    /// Of its partition. Paimon's readers find a key's bucket by it.
    pub buckets: i32,
    pub file: Arc<DataFileMeta>,
}

pub struct Manifest {
    pub meta: ManifestFileMeta,
    pub entries: Vec<Entry>,
}

pub fn path(name: &str) -> String {
    format!("manifest/{name}")
}

/// Leaves out the files that are both added and removed.
pub fn net_entries(manifests: &[Arc<Manifest>]) -> impl Iterator<Item = &Entry> {
    let entries = || manifests.iter().flat_map(|manifest| &manifest.entries);
    let names = |added| entries().filter(move |entry| entry.added == added).map(|entry| &entry.file.file_name);
    let removed: HashSet<_> = names(false).collect();
    let cancelled: HashSet<_> = names(true).filter(|name| removed.contains(name)).collect();
    entries().filter(move |entry| !cancelled.contains(&entry.file.file_name))
}

/// Bounds for `columns` columns that have no nulls. The library keeps this type's name to itself.
pub fn statistics<T: DeserializeOwned>(min: &[u8], max: &[u8], columns: usize) -> Result<T> {
    serde_json::from_value(json!({"_MIN_VALUES": min, "_MAX_VALUES": max, "_NULL_COUNTS": vec![0; columns]}))
        .map_err(failure)
}

impl Manifest {
    pub async fn read(store: &Store, meta: ManifestFileMeta) -> Result<Arc<Self>> {
        let (contents, table) = (store.read_checked(&path(meta.file_name())).await?, store.table.clone());
        blocking(move |_| {
            // Only the filter is shown an entry's kind and bucket.
            let mut heads = Vec::new();
            let mut note = |kind, _: &[u8], bucket: i32, _| {
                heads.push((kind == FileKind::Add, bucket as u32));
                true
            };
            let stored = decode(contents, async |io| {
                spec::Manifest::read_filtered(io, MEMORY_FILE, &mut Default::default(), &mut note).await
            })?;
            let entry = |(stored, (added, bucket)): (ManifestEntry, _)| {
                let slice = SliceId { partition: partition_name(&table, stored.partition())?, bucket };
                Ok(Entry { added, slice, buckets: stored.total_buckets(), file: Arc::new(stored.file().clone()) })
            };
            Ok(Arc::new(Self { meta, entries: stored.into_iter().zip(heads).map(entry).collect::<Result<_>>()? }))
        })
        .await
    }

    pub async fn write(store: &Store, entries: Vec<Entry>, schema_id: i64, snapshot: u64) -> Result<Arc<Self>> {
        let table = store.table.clone();
        let (contents, manifest) = blocking(move |_| {
            let stored = entries.iter().map(|entry| entry.stored(&table)).collect::<Result<Vec<_>>>()?;
            let (contents, fingerprint) = encode(async |io| spec::Manifest::write(io, MEMORY_FILE, &stored).await)?;
            let name = file_name("manifest", fingerprint, snapshot, "");
            let added = entries.iter().filter(|entry| entry.added).count() as i64;
            let unknown = binary_row(&table, &table.partition_key, &[])?;
            let bounds = statistics(&unknown, &unknown, table.partition_key.len())?;
            let removed = entries.len() as i64 - added;
            let meta = ManifestFileMeta::new(name, contents.len() as i64, added, removed, bounds, schema_id);
            Ok((contents, Self { meta, entries }))
        })
        .await?;
        store.write(&path(manifest.meta.file_name()), contents).await?;
        Ok(Arc::new(manifest))
    }
}

impl Entry {
    fn stored(&self, table: &Table) -> Result<ManifestEntry> {
        let kind = if self.added { FileKind::Add } else { FileKind::Delete };
        let partition = binary_row(table, &table.partition_key, &self.slice.partition_values(table)?)?;
        Ok(ManifestEntry::new(
            kind,
            partition,
            self.slice.bucket as i32,
            self.buckets,
            (*self.file).clone(),
            ENTRY_VERSION,
        ))
    }
}

pub async fn read_list(store: &Store, name: &str) -> Result<Vec<ManifestFileMeta>> {
    let contents = store.read_checked(&path(name)).await?;
    blocking(move |_| decode(contents, async |io| ManifestList::read(io, MEMORY_FILE).await)).await
}

/// Returns the list's name.
pub async fn write_list(store: &Store, manifests: &[Arc<Manifest>], snapshot: u64) -> Result<String> {
    let metas: Vec<_> = manifests.iter().map(|manifest| manifest.meta.clone()).collect();
    let (contents, fingerprint) =
        blocking(move |_| encode(async |io| ManifestList::write(io, MEMORY_FILE, &metas).await)).await?;
    let name = file_name("manifest-list", fingerprint, snapshot, "");
    store.write(&path(&name), contents).await?;
    Ok(name)
}

/// The library's Avro codecs work only on files. Giving them one in memory lets them run on a
/// blocking thread, and lets us take the checksum before the file has a name.
#[derive(Debug)]
struct Memory(Operator);

const MEMORY_FILE: &str = "memory:/file";

#[async_trait::async_trait]
impl FileIOProvider for Memory {
    async fn create(&self, _: &str) -> paimon::Result<(Operator, String)> {
        Ok((self.0.clone(), "file".into()))
    }
}

fn memory_io() -> Result<FileIO> {
    let operator = Operator::new(opendal::services::Memory::default()).map_err(failure)?;
    FileIOBuilder::new("memory").with_provider(Arc::new(Memory(operator))).build().map_err(failure)
}

fn encode(write: impl AsyncFnOnce(&FileIO) -> paimon::Result<()>) -> Result<(Bytes, Fingerprint)> {
    let io = memory_io()?;
    let written = block_on(async {
        write(&io).await?;
        io.new_input(MEMORY_FILE)?.read().await
    });
    let contents = written.map_err(failure)?;
    let fingerprint = Fingerprint::of(&contents[..])?;
    Ok((contents, fingerprint))
}

fn decode<T>(contents: Bytes, read: impl AsyncFnOnce(&FileIO) -> paimon::Result<T>) -> Result<T> {
    let io = memory_io()?;
    let decoded = block_on(async {
        io.new_output(MEMORY_FILE)?.write(contents).await?;
        read(&io).await
    });
    decoded.map_err(failure)
}
