//! Committing: upload data files, write manifests, make their names durable, then create the snapshot.
//! A crash before the last step leaves only files that nothing refers to.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use paimon::spec::{CommitKind, Snapshot};
use uuid::Uuid;

use super::buffer::{Buffer, Unsorted};
use super::columns::{Columns, Record};
use super::data_file::Target;
use super::expiry::{Expiry, Retention};
use super::keys::SliceId;
use super::manifest::{self, Entry, Manifest};
use super::store::Store;
use super::tasks::blocking;
use super::view::View;
use super::{Position, check_table, compaction, java_reader, outward, schema, snapshots};
use crate::model::{BucketId, Offset, PartitionId, Result, TieringEpoch};
use crate::runtime::now_ms;

const SNAPSHOT_VERSION: i32 = 3;
/// From this many manifests on, the newest are merged.
const MERGE_MANIFESTS: usize = 12;
const PARALLEL_FLUSHES: usize = 4;
const PARALLEL_COMPACTIONS: usize = 2;
/// About how much one compaction rewrites only because outside readers misread it, so that tiering goes on meanwhile.
const REPAIR_BYTES: i64 = 1 << 30;
/// The rows that are buffered between two looks at the memory limit.
const WRITE_STEP_ROWS: usize = 256;

/// The writer of one table. After an error, or a call that was cancelled, it must be dropped.
pub struct Committer {
    store: Store,
    columns: Arc<Columns>,
    schema_id: i64,
    epoch: TieringEpoch,
    view: View,
    position: Position,
    next_sequence: i64,
    buffer: Buffer,
    uploaded: Vec<Entry>,
    /// Of live partitions, by name.
    bucket_counts: BTreeMap<String, i32>,
    expiry: Expiry,
}

impl Committer {
    pub(super) async fn open(
        store: Store,
        epoch: TieringEpoch,
        known: Option<u64>,
        retention: Retention,
    ) -> Result<Self> {
        check_table(&store.table)?;
        let view = View::default().latest(&store, known).await?;
        let mut position = Position::default();
        if let Some(snapshot) = &view.snapshot {
            snapshots::check_epoch(snapshot, epoch)?;
            position = snapshots::position(snapshot)?.of_table(store.table.id);
            // Its writer may have crashed before this step, and the caller will trim logs on our word.
            store.sync_directories(&[snapshots::path(view.id())]).await?;
        }
        Ok(Self {
            columns: Arc::new(Columns::new(store.table.clone())?),
            schema_id: schema::ensure(&store).await?,
            epoch,
            position,
            next_sequence: view.files().map(|file| file.max_sequence_number + 1).max().unwrap_or(0),
            buffer: Buffer::default(),
            uploaded: Vec::new(),
            bucket_counts: BTreeMap::new(),
            expiry: Expiry::new(&store, retention, view.id()).await?,
            view,
            store,
        })
    }

    /// Replaced snapshots stay for at least this long.
    pub fn keep_snapshots_for(&mut self, grace: std::time::Duration) {
        self.expiry.keep_for(grace);
    }

    pub fn position(&self) -> &Position {
        &self.position
    }

    /// Takes whole rows in log order, each with whether it is a delete.
    pub async fn write(&mut self, partition: &str, bucket: u32, rows: &[(bool, &[u8])]) -> Result<()> {
        let slice = SliceId { partition: partition.into(), bucket: if self.store.table.is_log() { 0 } else { bucket } };
        slice.check(&self.store.table)?;
        for rows in rows.chunks(WRITE_STEP_ROWS) {
            let records = (self.next_sequence..).zip(rows).map(|(sequence, &(deleted, row))| Record {
                sequence,
                deleted,
                row: row.to_vec(),
            });
            self.buffer.add(&self.store.site, slice.clone(), records);
            self.next_sequence += rows.len() as i64;
            let excess = self.buffer.take_excess(&self.store.site);
            self.flush(excess).await.map_err(outward)?;
        }
        Ok(())
    }

    /// Takes out the files that the last commit has of a partition.
    pub fn remove_files(&mut self, partition: &str) {
        let Some(&buckets) = self.view.bucket_counts.get(partition) else { return };
        self.uploaded.retain(|entry| entry.added || entry.slice.partition != partition);
        for (slice, files) in self.view.slices.iter().filter(|(slice, _)| slice.partition == partition) {
            let removal = |file: &Arc<_>| Entry { added: false, slice: slice.clone(), buckets, file: Arc::clone(file) };
            self.uploaded.extend(files.iter().map(removal));
        }
    }

    /// For a live partition of a keyed table. Files with another count are an earlier namesake's. They go, since a
    /// reader that picks files by count could meet a row without its delete.
    pub fn size_partition(&mut self, partition: &str, buckets: u32) {
        self.bucket_counts.insert(partition.into(), buckets as i32);
        if self.buckets_to_clear(partition) == 0 {
            self.remove_files(partition);
        }
    }

    /// How many buckets of a keyed table's partition may have rows in files that stay.
    pub fn buckets_to_clear(&self, partition: &str) -> u32 {
        let stored = self.view.bucket_counts.get(partition);
        stored.filter(|stored| **stored == self.bucket_count(partition)).map_or(0, |stored| *stored as u32)
    }

    fn bucket_count(&self, partition: &str) -> i32 {
        let known = self.bucket_counts.get(partition).or(self.view.bucket_counts.get(partition));
        known.copied().unwrap_or_else(|| schema::bucket_count(&self.store.table))
    }

    /// Replaces those of the last position, from the next commit on.
    pub fn note_epochs(&mut self, epochs: BTreeMap<BucketId, u64>) {
        self.position.epochs = epochs;
    }

    /// For files that have been copied from another lake.
    pub(super) fn add_files(&mut self, entries: impl Iterator<Item = Entry>) {
        self.uploaded.extend(entries);
    }

    /// Commits what has been written. The two maps replace those of the last position.
    pub async fn commit(
        &mut self,
        offsets: BTreeMap<BucketId, Offset>,
        partitions: BTreeMap<PartitionId, String>,
    ) -> Result<&Position> {
        let buffered = self.buffer.take_all();
        self.flush(buffered).await.map_err(outward)?;
        let entries = std::mem::take(&mut self.uploaded);
        let kind = if entries.iter().all(|entry| entry.added) { CommitKind::APPEND } else { CommitKind::OVERWRITE };
        self.publish(kind, entries, offsets, partitions).await.map_err(outward)?;
        Ok(&self.position)
    }

    /// Whether [`Self::tidy`] has files to rewrite even if nothing was committed.
    pub fn needs_repair(&self) -> bool {
        self.view.files().any(|file| java_reader::misreads(&self.store.table, file))
    }

    /// Compacts and expires whatever is due. It may add a snapshot, with the same offsets.
    pub async fn tidy(&mut self) -> Result<&Position> {
        // Uploaded files are named for the next snapshot, so a compaction cannot take that number.
        if self.uploaded.is_empty() {
            self.compact().await.map_err(outward)?;
        }
        if self.store.table.options.expires_lake_snapshots {
            self.expiry.run(&self.store, &self.view).await.map_err(outward)?;
        }
        Ok(&self.position)
    }

    fn target(&self) -> Target {
        let (store, columns) = (self.store.clone(), self.columns.clone());
        Target { store, columns, schema_id: self.schema_id, snapshot: self.view.id() + 1 }
    }

    async fn flush(&mut self, slices: Vec<(SliceId, Unsorted)>) -> Result<()> {
        let flush = |(slice, unsorted): (SliceId, Unsorted)| {
            let (target, store, buckets) = (self.target(), &self.store, self.bucket_count(&slice.partition));
            async move {
                match blocking(move |interest| unsorted.write(&target, interest)).await? {
                    Some(file) => file.upload(store, slice, buckets).await.map(Some),
                    None => Ok(None),
                }
            }
        };
        let entries: Vec<_> = stream::iter(slices).map(flush).buffer_unordered(PARALLEL_FLUSHES).try_collect().await?;
        self.uploaded.extend(entries.into_iter().flatten());
        Ok(())
    }

    async fn compact(&mut self) -> Result<()> {
        let (mut merges, mut repaired_bytes) = (Vec::new(), 0);
        for (slice, files) in &self.view.slices {
            let mut due =
                compaction::due(files, self.store.table.is_log()).filter(|_| self.store.table.options.compacts_lake);
            if repaired_bytes < REPAIR_BYTES && files.iter().any(|file| java_reader::misreads(&self.store.table, file))
            {
                repaired_bytes += files.iter().map(|file| file.file_size).sum::<i64>();
                due = Some(files);
            }
            if let Some(due) = due {
                let slice = (slice.clone(), self.bucket_count(&slice.partition));
                merges.push(compaction::compact(self.target(), slice, due.to_vec(), due.len() == files.len()));
            }
        }
        if merges.is_empty() {
            return Ok(());
        }
        let entries = stream::iter(merges).buffer_unordered(PARALLEL_COMPACTIONS).try_concat().await?;
        let Position { offsets, partitions, .. } = self.position.clone();
        self.publish(CommitKind::COMPACT, entries, offsets, partitions).await
    }

    async fn publish(
        &mut self,
        kind: CommitKind,
        entries: Vec<Entry>,
        offsets: BTreeMap<BucketId, Offset>,
        partitions: BTreeMap<PartitionId, String>,
    ) -> Result<()> {
        let (store, id) = (&self.store, self.view.id() + 1);
        let position = Position { snapshot: id, offsets, partitions, epochs: self.position.epochs.clone() };
        let added = entries.iter().filter(|entry| entry.added);
        let mut written =
            added.map(|entry| entry.slice.path(&store.table, &entry.file.file_name)).collect::<Result<Vec<_>>>()?;
        let records: i64 = entries.iter().map(|entry| entry.file.row_count * if entry.added { 1 } else { -1 }).sum();
        let (base, delta) = futures::try_join!(self.inherited_manifests(), self.write_manifest(entries))?;
        let (base_list, delta_list) = futures::try_join!(
            manifest::write_list(store, &base, id),
            manifest::write_list(store, delta.as_slice(), id)
        )?;
        written.push(manifest::path(&base_list));
        store.sync_directories(&written).await?;

        let parent = self.view.snapshot.as_ref();
        let snapshot = Snapshot::builder()
            .version(SNAPSHOT_VERSION)
            .uuid(Some(Uuid::new_v4().to_string()))
            .id(id as i64)
            .schema_id(self.schema_id)
            .base_manifest_list(base_list)
            .delta_manifest_list(delta_list)
            .commit_user(format!("tabletd-{}", self.epoch))
            .commit_identifier(id as i64)
            .commit_kind(kind)
            .time_millis(now_ms() as u64)
            .total_record_count(Some(parent.and_then(Snapshot::total_record_count).unwrap_or(0) + records))
            .delta_record_count(Some(records))
            .properties(Some(snapshots::properties(self.epoch, parent, &position)?))
            .build();
        snapshots::append(store, &snapshot, self.epoch).await?;
        self.view = View::new(snapshot, base.into_iter().chain(delta).collect()).await?;
        self.position = position;
        Ok(())
    }

    /// The present manifests, with the newest merged if there are many.
    async fn inherited_manifests(&self) -> Result<Vec<Arc<Manifest>>> {
        let mut manifests = self.view.manifests.clone();
        if manifests.len() >= MERGE_MANIFESTS {
            let count = compaction::newest_to_merge(manifests.iter().rev().map(|m| m.entries.len() as u64));
            let merged = manifests.split_off(manifests.len() - count);
            let entries = blocking(move |_| Ok(manifest::net_entries(&merged).cloned().collect())).await?;
            manifests.extend(self.write_manifest(entries).await?);
        }
        Ok(manifests)
    }

    async fn write_manifest(&self, entries: Vec<Entry>) -> Result<Option<Arc<Manifest>>> {
        if entries.is_empty() {
            return Ok(None);
        }
        Manifest::write(&self.store, entries, self.schema_id, self.view.id() + 1).await.map(Some)
    }
}
