//! A new table with the rows that another had at some time. From format level 2.
//!
//! The source's leaders flush their logs. The coordinator then copies, for each bucket, a snapshot from before that time
//! and the log up to it, and shelves the copy. Once it has all, they come off the shelf as a dropped table's do.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Bucket, ClusterState, TableEntry};
use crate::model::text::utc;
use crate::model::{
    Archive, AutoPartition, BucketEpoch, BucketId, Edits, Error, Expiry, HISTORICAL, Lifecycle, Offset, PartitionId,
    Result, SnapshotRef, Stage, TableChange, TableId, TablePath, bail, error,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Restoration {
    pub source: TableId,
    pub at_ms: i64,
    /// Its partitions have the ids of the source's.
    pub entry: TableEntry,
    /// It has been given up. That is kept for whoever waits, until the name is used or dropped.
    pub failure: Option<Error>,
}

/// One bucket's copy.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Copied {
    pub id: BucketId,
    pub archive: Archive,
    pub snapshot: Option<SnapshotRef>,
    /// How far the copy of the lake has the bucket.
    pub tiered_offset: Offset,
}

impl Restoration {
    pub fn bucket_ids(&self) -> impl Iterator<Item = BucketId> {
        self.entry.partition_ids().into_iter().flat_map(|partition| self.entry.table.buckets_of(partition))
    }
}

impl TableEntry {
    /// Of those that have had one name, the first that outlasted this time.
    fn partitions_at(&self, at_ms: i64) -> BTreeMap<String, PartitionId> {
        let live = self.partitions.iter().map(|(name, id)| (name, *id, i64::MAX));
        let ended = self.expiry.ended.iter().map(|(id, ended)| (&ended.name, *id, ended.gone_ms()));
        let mut lives = Vec::from_iter(live.chain(ended).map(|(name, id, gone_ms)| {
            let next_absence = self.past.absences.get(&id).into_iter().flatten().find(|away| away.end > at_ms);
            (next_absence.map_or(gone_ms, |away| away.start), name, id)
        }));
        lives.retain(|(gone_ms, ..)| *gone_ms > at_ms);
        lives.sort();
        lives.into_iter().rev().map(|(_, name, id)| (name.clone(), id)).collect()
    }

    fn schema_at(&self, at_ms: i64) -> u16 {
        let first_later = self.past.schemas_since_ms.iter().find(|(_, since_ms)| **since_ms > at_ms);
        first_later.map_or(self.table.schema_id, |(schema_id, _)| schema_id - 1)
    }
}

impl ClusterState {
    pub fn restoration_of(&self, path: &TablePath) -> Option<&Restoration> {
        self.restorations.values().map(|found| &**found).find(|found| found.entry.table.path == *path)
    }

    /// The first format level keeps no record of when partitions went, or columns came.
    pub(super) fn begin_pasts(&mut self, now_ms: i64) {
        for table in Vec::from_iter(self.tables.values().map(|entry| entry.table.clone())) {
            let widened_ms = if table.history.earlier_widths.is_empty() { 0 } else { table.history.modified_ms };
            self.entry_mut(table.id).past.whole_since_ms = if table.is_partitioned() { now_ms } else { widened_ms };
        }
    }

    pub(super) fn is_being_copied(&self, table: TableId) -> bool {
        self.restorations.values().any(|restoration| restoration.source == table && restoration.failure.is_none())
    }

    /// The first time for which a snapshot, and the log that follows it, are kept of every bucket.
    pub fn earliest_restorable_ms(&self, entry: &TableEntry, now_ms: i64) -> i64 {
        let table = &entry.table;
        let earliest_ms = now_ms.saturating_sub(entry.log_ttl_ms()).max(table.history.created_ms);
        let of_bucket = |bucket: &Arc<Bucket>| {
            let (lifecycle, archive) = (bucket.state.lifecycle, bucket.state.lifecycle.archive.unwrap_or_default());
            match bucket.all_snapshots().iter().find(|snapshot| snapshot.offset >= archive.start) {
                _ if archive.start == 0 => 0,
                Some(base) if base.offset > archive.start => base.id as i64,
                None if !table.is_log() && !lifecycle.historical => now_ms,
                _ => archive.time_before_start_ms,
            }
        };
        let ended = entry.expiry.ended.iter().filter(|(_, ended)| ended.gone_ms() > earliest_ms).map(|(id, _)| *id);
        let ids = entry.partition_ids().into_iter().chain(ended).flat_map(|partition| table.buckets_of(partition));
        let of_buckets = ids.filter_map(|id| self.live_or_shelved(id)).map(of_bucket);
        of_buckets.chain([earliest_ms, entry.past.whole_since_ms]).max().unwrap_or(earliest_ms)
    }

    pub(super) fn begin_restoration(&mut self, from: &TablePath, at_ms: i64, to: TablePath, now_ms: i64) -> Result<()> {
        let source = self.table(from)?.clone();
        self.database(&to.database)?;
        self.check_name_is_free(&to)?;
        self.check_enough_servers(&source.table)?;
        let earliest_ms = self.earliest_restorable_ms(&source, now_ms);
        if at_ms < earliest_ms {
            let (wanted, earliest) = (utc(at_ms), utc(earliest_ms));
            bail!(
                OffsetOutOfRange,
                "{from} cannot be restored as of {wanted}; the earliest time that it can is {earliest}"
            );
        }
        let mut table = source.table.copy_as_of(source.schema_at(at_ms), 0, to.clone(), now_ms)?;
        let mut partitions = source.partitions_at(at_ms);
        partitions.retain(|name, _| name != HISTORICAL || table.options.historical);
        let would_expire = |rule: &AutoPartition| {
            partitions.keys().any(|name| rule.period(name).is_ok_and(|period| period < rule.horizon(now_ms)))
        };
        if !table.options.historical && table.options.auto_partition.as_ref().is_some_and(would_expire) {
            let options = Edits { set: [(AutoPartition::RETENTION.into(), "-1".into())].into(), reset: Vec::new() };
            table = table.altered(TableChange { options, ..TableChange::default() }, now_ms)?;
        }
        self.cancel_restoration(&to);
        table.id = self.next_id();
        if self.lakes.contains_key(&source.table.id) {
            self.name_lake(&mut table);
        }
        let expiry =
            Expiry { horizon: if table.options.historical { source.expiry.horizon } else { 0 }, ..Expiry::default() };
        let entry = TableEntry { partitions, expiry, ..TableEntry::new(table) };
        let last_row_id = self.last_row_ids.get(&source.table.id).copied();
        self.last_row_ids.extend(last_row_id.map(|last| (entry.table.id, last)));
        self.restorations
            .insert(entry.table.id, Arc::new(Restoration { source: source.table.id, at_ms, entry, failure: None }));
        self.change_all(self.bucket_ids(source.table.id, None), |bucket| {
            let request = bucket.state.bucket_epoch.next();
            bucket.state.lifecycle.archive.iter_mut().for_each(|archive| archive.flush = request);
        });
        Ok(())
    }

    /// The source of one of a restoration's buckets, once remote storage has all of it that is needed.
    pub fn flushed_source(&self, restoration: &Restoration, id: BucketId) -> Result<Option<&Bucket>> {
        let source = self.live_or_shelved(BucketId { table: restoration.source, ..id });
        let source = source.ok_or_else(|| error!(TableNotExist, "the source has been purged"))?;
        Ok(source.state.lifecycle.archive.is_some_and(|archive| archive.flush == BucketEpoch::ZERO).then_some(source))
    }

    pub fn was_given_up(&self, restoration: TableId) -> bool {
        !self.restorations.contains_key(&restoration) && !self.tables.contains_key(&restoration)
    }

    fn running_restoration(&self, table: TableId) -> Result<Arc<Restoration>> {
        let running = self.restorations.get(&table).filter(|restoration| restoration.failure.is_none());
        running.cloned().ok_or_else(|| error!(TableNotExist, "table {table} is not being restored"))
    }

    pub(super) fn note_copied(&mut self, Copied { id, archive, snapshot, tiered_offset }: Copied) -> Result<()> {
        let restoration = self.running_restoration(id.table)?;
        let lifecycle = Lifecycle {
            historical: restoration.entry.partitions.get(HISTORICAL) == Some(&id.partition),
            stage: Stage::Sealed,
            tiered_offset,
            archive: Some(Archive { is_final: true, ..archive }),
            ..Lifecycle::default()
        };
        // Its leaders must come after those that wrote its log.
        let leader_epoch = archive.era.max(archive.last_epoch).next();
        let copy = Bucket::shelved((leader_epoch, BucketEpoch::ZERO), lifecycle, Vec::from_iter(snapshot), Vec::new());
        self.shelf.insert(id, Arc::new(copy));
        Ok(())
    }

    /// `lake_partitions` are those that the copy of the lake has.
    pub(super) fn finish_restoration(
        &mut self,
        table: TableId,
        lake_partitions: Vec<String>,
        now_ms: i64,
    ) -> Result<()> {
        let restoration = self.running_restoration(table)?;
        let mut entry = restoration.entry.clone();
        if !restoration.bucket_ids().all(|id| self.shelf.contains_key(&id)) {
            bail!(InvalidUpdateVersion, "some buckets of {} have yet to be copied", entry.table.path);
        }
        self.check_enough_servers(&entry.table)?;
        let has_changes = |id| self.shelf[&id].state.lifecycle.archive.is_some_and(|archive| archive.end > 0);
        let was_unwritten = |_: &String, id: &mut PartitionId| !entry.table.buckets_of(*id).any(has_changes);
        let unwritten = Vec::from_iter(entry.partitions.extract_if(.., was_unwritten));
        unwritten.into_iter().for_each(|(_, partition)| self.forget_partition(table, partition));
        self.restorations.remove(&table);
        self.databases.entry(entry.table.path.database.clone()).or_default();
        self.tables.insert(table, Arc::new(entry.clone()));
        self.reopen_partitions(table, entry.partition_ids());
        if !lake_partitions.is_empty() {
            // The copy is its first snapshot.
            self.lakes.entry(table).or_default().snapshot = 1;
        }
        self.learn_lake_partitions(table, lake_partitions);
        self.follow_options(&entry.table, now_ms);
        Ok(())
    }

    pub(super) fn fail_restoration(&mut self, table: TableId, failure: Error) -> Result<()> {
        let restoration =
            Restoration { failure: Some(failure), ..Restoration::clone(&*self.running_restoration(table)?) };
        self.forget_copies(&restoration);
        self.restorations.insert(table, Arc::new(restoration));
        Ok(())
    }

    /// Says whether there was one.
    pub(super) fn cancel_restoration(&mut self, path: &TablePath) -> bool {
        let Some(restoration) = self.restoration_of(path).cloned() else { return false };
        self.restorations.remove(&restoration.entry.table.id);
        self.forget_copies(&restoration);
        true
    }

    fn forget_copies(&mut self, Restoration { entry, .. }: &Restoration) {
        self.forget_table(entry.table.id);
        // Without a name it has no lake, and that path may be another table's.
        if entry.table.history.lake.is_some() {
            self.garbage.insert(crate::remote_paths::lake(&entry.table) + "/");
        }
    }
}
