//! What has been dropped, and can come back. From format level 2.
//!
//! A dropped table or partition leaves the catalogue at once. Its buckets are sealed, and stay on the servers until their
//! leaders have uploaded the rest of their logs. Then they are shelved: remote storage alone has them. Bringing one back
//! is the recovery that follows the loss of all servers.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::election::Phase;
use super::lakes::Lake;
use super::{Bucket, ClusterState, Database, TableEntry};
use crate::model::text::quote;
use crate::model::{
    AutoPartition, BucketEpoch, BucketId, Ended, Ending, FormatLevel, HISTORICAL, PartitionId, Result, Stage, TableId,
    TablePath, bail, error,
};
use crate::remote_paths;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DroppedTable {
    pub entry: Arc<TableEntry>,
    pub at_ms: i64,
    pub lake: Option<Lake>,
    /// It may have gone too.
    database: Database,
}

/// A table, or one of its partitions, as it was dropped at this time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Discard {
    pub table: TableId,
    pub partition: Option<PartitionId>,
    pub at_ms: i64,
}

impl TableEntry {
    /// Until when remote storage keeps a partition.
    pub fn kept_until_ms(&self, ended: &Ended, now_ms: i64, trash_ms: i64) -> i64 {
        let readable_ms = if ended.how == Ending::Expired { self.kept_log_ms(now_ms, trash_ms) } else { 0 };
        ended.gone_ms().saturating_add(trash_ms.max(readable_ms))
    }
}

impl ClusterState {
    pub fn live_or_shelved(&self, id: BucketId) -> Option<&Arc<Bucket>> {
        self.buckets.get(&id).or_else(|| self.shelf.get(&id))
    }

    pub(super) fn trash_table(&mut self, table: TableId, at_ms: i64) {
        if self.format_level < FormatLevel::SECOND {
            return self.forget_table(table);
        }
        let entry = self.tables.remove(&table).expect("the table exists");
        let (lake, database) = (self.lakes.remove(&table), self.databases[&entry.table.path.database].clone());
        self.trash.insert(table, DroppedTable { entry, at_ms, lake, database });
        self.close_buckets(self.bucket_ids(table, None));
    }

    pub(super) fn trash_partition(&mut self, table: TableId, partition: PartitionId, how: Ending, at_ms: i64) {
        let entry = self.entry_mut(table);
        let name = entry.partition_name(partition).cloned().expect("the partition exists");
        entry.partitions.remove(&name);
        entry.expiry.frozen.remove(&partition);
        if self.format_level < FormatLevel::SECOND {
            return self.forget_partition(table, partition);
        }
        let expiry = &mut self.entry_mut(table).expiry;
        if how == Ending::Dropped {
            expiry.note_departure(partition, name.clone(), how, None);
        }
        expiry.ended.insert(partition, Ended { name, at_ms, how, is_stored: false, erased_ms: None });
        self.close_buckets(self.bucket_ids(table, Some(partition)));
    }

    pub(super) fn close_buckets(&mut self, ids: Vec<BucketId>) {
        self.change_all(ids.clone(), |bucket| {
            // One that has not been led since it was made or brought back has nothing new.
            let is_stored = matches!(bucket.phase, Phase::New | Phase::FromSnapshot);
            let flush = if is_stored { BucketEpoch::ZERO } else { bucket.state.bucket_epoch.next() };
            let archive = bucket.state.lifecycle.archive.get_or_insert_default();
            (archive.flush, archive.is_final, bucket.state.lifecycle.stage) = (flush, true, Stage::Sealed);
        });
        ids.into_iter().for_each(|id| self.shelve_if_flushed(id));
    }

    pub(super) fn shelve_if_flushed(&mut self, id: BucketId) {
        let Bucket { state, older_snapshots, .. } = Bucket::clone(&self.buckets[&id]);
        if !state.is_closing() || state.lifecycle.archive.is_some_and(|archive| archive.flush != BucketEpoch::ZERO) {
            return;
        }
        let epochs = (state.leader_epoch.next(), state.bucket_epoch.next());
        self.buckets.remove(&id);
        self.shelf.insert(id, Arc::new(Bucket::shelved(epochs, state.lifecycle, state.snapshots, older_snapshots)));
        if self.buckets_of_partition(id.table, id.partition).next().is_none()
            && self.entry(id.table).expiry.ended.contains_key(&id.partition)
        {
            self.entry_mut(id.table).expiry.ended.entry(id.partition).and_modify(|ended| ended.is_stored = true);
        }
    }

    /// Those that are still on the servers stay where they are.
    pub(super) fn reopen_partitions(&mut self, table: TableId, partitions: Vec<PartitionId>) {
        let entry = self.tables[&table].clone();
        let stage =
            |id: BucketId| if entry.expiry.frozen.contains(&id.partition) { Stage::Frozen } else { Stage::Open };
        let ids = partitions.into_iter().flat_map(|partition| entry.table.buckets_of(partition));
        let (shelved, closing): (Vec<_>, Vec<_>) = ids.partition(|id| self.shelf.contains_key(id));
        for id in closing {
            self.change_all(vec![id], |bucket| bucket.state.lifecycle.stage = stage(id));
        }
        let placed = self.place(&entry.table, shelved.len(), self.placeable_servers().collect());
        for (id, replicas) in shelved.iter().zip(placed) {
            let mut bucket = self.shelf.remove(id).expect("it is shelved").reopened(replicas, self.generation);
            bucket.state.lifecycle.stage = stage(*id);
            self.add_bucket(*id, bucket);
        }
        self.retain_leased_logs(shelved);
    }

    pub(super) fn check_name_is_free(&self, path: &TablePath) -> Result<()> {
        if self.table(path).is_ok() {
            bail!(TableAlreadyExists, "table {path} already exists");
        }
        if self.restoration_of(path).is_some_and(|restoration| restoration.failure.is_none()) {
            bail!(TableAlreadyExists, "table {path} is being restored; `tabletd table drop {path}` cancels that");
        }
        Ok(())
    }

    fn dropped_as(&self, path: &TablePath) -> impl Iterator<Item = (&TableId, &DroppedTable)> {
        self.trash.iter().filter(move |(_, dropped)| dropped.entry.table.path == *path)
    }

    pub(super) fn undrop_table(&mut self, path: &TablePath, new_path: TablePath) -> Result<()> {
        let newest = self.dropped_as(path).max_by_key(|(_, dropped)| dropped.at_ms);
        let Some((id, DroppedTable { entry, lake, database, .. })) = newest.map(|(id, found)| (*id, found.clone()))
        else {
            bail!(TableNotExist, "no dropped table {path} is kept; see `tabletd table list --dropped`");
        };
        self.check_name_is_free(&new_path)
            .map_err(|error| error!(TableAlreadyExists, "{error}; choose another name"))?;
        self.check_enough_servers(&entry.table)?;
        if new_path.database == path.database {
            self.databases.entry(path.database.clone()).or_insert(database);
        }
        self.database(&new_path.database)?;
        self.trash.remove(&id);
        self.lakes.extend(lake.map(|lake| (id, lake)));
        self.tables.insert(id, entry.clone());
        self.give_name(id, new_path);
        self.reopen_partitions(id, entry.partition_ids());
        Ok(())
    }

    pub(super) fn rename_table(&mut self, path: &TablePath, new_path: TablePath) -> Result<()> {
        let id = self.table(path)?.table.id;
        self.database(&new_path.database)?;
        self.check_name_is_free(&new_path)?;
        self.give_name(id, new_path);
        Ok(())
    }

    fn give_name(&mut self, id: TableId, path: TablePath) {
        let public_id = self.next_id();
        let entry = self.entry_mut(id);
        entry.table = Arc::new(entry.table.renamed(path, public_id));
        // Its tierer is a client too.
        self.lakes.entry(id).and_modify(|lake| lake.tierer = None);
        self.renew_orders(id);
    }

    pub(super) fn undrop_partition(&mut self, path: &TablePath, name: &str, now_ms: i64) -> Result<()> {
        let entry = self.table(path)?.clone();
        let TableEntry { table, partitions, expiry, .. } = &*entry;
        table.check_partition_name(name)?;
        let newest = expiry.ended.iter().filter(|(_, ended)| ended.name == name).max_by_key(|(_, ended)| ended.at_ms);
        let Some((&partition, _)) = newest else {
            bail!(PartitionNotExist, "no dropped partition {} of {path} is kept", quote(name));
        };
        let is_too_old = |rule: &AutoPartition| rule.period(name).is_ok_and(|period| period < rule.horizon(now_ms));
        let has_had_historical = partitions.contains_key(HISTORICAL)
            || expiry
                .ended
                .iter()
                .any(|(_, other)| other.name == HISTORICAL && other.at_ms >= expiry.ended[&partition].at_ms);
        if partitions.contains_key(name) {
            bail!(PartitionAlreadyExists, "partition {name} of {path} exists; `tabletd table restore` gives a copy");
        } else if has_had_historical && table.is_expired(expiry, name) {
            bail!(
                InvalidPartition,
                "partition {name} of {path} is in the lake, where {HISTORICAL} has taken its writes"
            );
        } else if table.options.auto_partition.as_ref().is_some_and(is_too_old) {
            bail!(InvalidPartition, "partition {name} would expire again; first raise {}", AutoPartition::RETENTION);
        } else if expiry.dropped.contains_key(&partition) {
            bail!(InvalidPartition, "partition {name} is still being removed from the lake; try again after that");
        }
        self.check_enough_servers(table)?;
        let entry = self.entry_mut(table.id);
        entry.partitions.insert(name.into(), partition);
        let gone_ms = entry.expiry.ended.remove(&partition).expect("it was just found").gone_ms();
        entry.expiry.departed.remove(&partition);
        entry.expiry.undropped.insert(partition, entry.expiry.version);
        entry.past.absences.entry(partition).or_default().push(gone_ms..now_ms);
        entry.expiry.retired.remove(name);
        self.reopen_partitions(table.id, vec![partition]);
        if self.lakes.contains_key(&table.id) {
            self.change_all(self.bucket_ids(table.id, Some(partition)), Bucket::distrust_lake);
        }
        Ok(())
    }

    /// The table or the restore of that name, or else all that had it.
    pub(super) fn purge_table(&mut self, path: &TablePath, if_exists: bool) -> Result<()> {
        let dropped = Vec::from_iter(self.dropped_as(path).map(|(id, _)| *id));
        match self.table(path) {
            Ok(entry) => self.forget_table(entry.table.id),
            Err(_) if !dropped.is_empty() && self.restoration_of(path).is_none() => {
                dropped.into_iter().for_each(|id| self.forget_table(id))
            }
            Err(_) => return self.drop_table(path, if_exists, 0),
        }
        Ok(())
    }

    /// What has been kept for long enough, unless a lease or a restore still reads it.
    pub fn due_discards(&self, now_ms: i64, trash_ms: i64) -> Vec<Discard> {
        let tables = self.trash.iter().filter(|(_, dropped)| dropped.at_ms.saturating_add(trash_ms) <= now_ms);
        let tables = tables.map(|(table, dropped)| Discard { table: *table, partition: None, at_ms: dropped.at_ms });
        let partitions = self.tables.iter().flat_map(|(table, entry)| {
            let ended = entry.expiry.ended.iter();
            let due = ended.filter(move |(_, ended)| entry.kept_until_ms(ended, now_ms, trash_ms) <= now_ms);
            due.map(|(id, ended)| Discard { table: *table, partition: Some(*id), at_ms: ended.gone_ms() })
        });
        tables.chain(partitions).filter(|discard| !self.is_held(discard)).collect()
    }

    fn is_held(&self, Discard { table, partition, .. }: &Discard) -> bool {
        let mut leased = self.leases.values().flat_map(|lease| lease.snapshots.keys());
        self.is_being_copied(*table)
            || leased.any(|id| id.table == *table && partition.is_none_or(|partition| id.partition == partition))
    }

    /// One that has come back meanwhile stays, even if it has been dropped again.
    pub(super) fn discard(&mut self, discard: Discard) {
        let Discard { table, partition, at_ms } = discard;
        let ended_at = |partition| Some(self.tables.get(&table)?.expiry.ended.get(&partition)?.gone_ms());
        match partition {
            _ if self.is_held(&discard) => {}
            None if self.trash.get(&table).is_some_and(|dropped| dropped.at_ms == at_ms) => self.forget_table(table),
            Some(partition) if ended_at(partition) == Some(at_ms) => {
                let end = |id| Some(self.shelf.get(&id)?.state.lifecycle.archive?.end);
                let offsets = self.tables[&table].table.buckets_of(partition).map(end).sum();
                let entry = self.entry_mut(table);
                if let Some(Ended { name, how: how @ Ending::Expired, .. }) = entry.expiry.ended.remove(&partition) {
                    entry.expiry.note_departure(partition, name, how, offsets);
                }
                entry.past.absences.remove(&partition);
                entry.past.whole_since_ms = entry.past.whole_since_ms.max(at_ms);
                self.forget_partition(table, partition);
            }
            _ => {}
        }
    }

    pub(super) fn forget_table(&mut self, table: TableId) {
        self.tables.remove(&table);
        self.trash.remove(&table);
        self.lakes.remove(&table);
        self.last_row_ids.remove(&table);
        self.forget_buckets(table, 0..=PartitionId::MAX);
        self.garbage.insert(remote_paths::table_prefix(table));
    }

    pub(super) fn forget_partition(&mut self, table: TableId, partition: PartitionId) {
        self.forget_buckets(table, partition..=partition);
        self.garbage.insert(remote_paths::partition_prefix(table, partition));
    }

    fn forget_buckets(&mut self, table: TableId, partitions: std::ops::RangeInclusive<PartitionId>) {
        let id = |partition: &PartitionId, bucket| BucketId { table, partition: *partition, bucket };
        for buckets in [&mut self.buckets, &mut self.shelf] {
            let ids = buckets.range(id(partitions.start(), 0)..=id(partitions.end(), u32::MAX)).map(|(id, _)| *id);
            Vec::from_iter(ids).iter().for_each(|id| drop(buckets.remove(id)));
        }
    }
}
