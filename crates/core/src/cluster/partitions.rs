//! A partition's life. Without a lake, one that expires or is dropped goes to the trash. With one it is frozen,
//! sealed once the lake holds all of it, and retired once its leaders have confirmed that they serve no
//! more. Only then do its readers and writers go to the historical partition.

use std::sync::Arc;

use super::catalogue::replicas_of;
use super::{Bucket, ClusterState, TableEntry};
use crate::model::text::quote;
use crate::model::{
    BucketEpoch, BucketId, Ending, FormatLevel, HISTORICAL, Lifecycle, Offset, PartitionId, Result, Stage, Table,
    TableId, TableOptions, TablePath, bail, error, limits,
};

/// What the clock and a table's options call for.
#[derive(Default, PartialEq)]
struct Due {
    horizon: Option<u64>,
    create: Vec<String>,
    end: Vec<String>,
}

impl TableEntry {
    pub fn partition_name(&self, partition: PartitionId) -> Option<&String> {
        self.partitions.iter().find(|(_, id)| **id == partition).map(|(name, _)| name)
    }

    fn partition_id(&self, name: &str) -> Result<PartitionId> {
        let path = &self.table.path;
        match self.partitions.get(name) {
            _ if name == HISTORICAL => {
                bail!(InvalidPartition, "{HISTORICAL} comes and goes with {}", TableOptions::HISTORICAL)
            }
            Some(id) => Ok(*id),
            None if self.expiry.retired.contains_key(name) => {
                bail!(PartitionNotExist, "partition {name} of {path} is retired, and only in the lake")
            }
            None => bail!(PartitionNotExist, "table {path} has no partition {}", quote(name)),
        }
    }
}

impl ClusterState {
    pub(super) fn create_partition(&mut self, path: &TablePath, name: String, if_not_exists: bool) -> Result<()> {
        let entry = self.table(path)?;
        let table = entry.table.clone();
        table.check_partition_name(&name)?;
        match entry.partitions.contains_key(&name) {
            true if if_not_exists => Ok(()),
            true => bail!(PartitionAlreadyExists, "partition {name} of {path} already exists"),
            false
                if entry.expiry.retired.contains_key(&name)
                    && !table.is_past_horizon(&entry.expiry, &name)
                    && !table.options.historical =>
            {
                bail!(
                    InvalidPartition,
                    "partition {name} of {path} is only in the lake, and new rows would mix with those; \
                 `tabletd partition drop {path} {name} --from-lake` deletes them and frees the name"
                )
            }
            false if table.is_expired(&entry.expiry, &name) => Err(table.expired(&name)),
            false => self.add_partition(&table, name),
        }
    }

    fn add_partition(&mut self, table: &Table, name: String) -> Result<()> {
        let entry = &self.tables[&table.id];
        let present: usize = entry.partitions.values().map(|id| table.bucket_count(*id) as usize).sum();
        if present + table.descriptor.bucket_count as usize > limits::BUCKETS_PER_TABLE {
            bail!(
                TooLarge,
                "table {} would have more than {} buckets; drop partitions first",
                table.path,
                limits::BUCKETS_PER_TABLE
            );
        }
        // Writers must be able to roll over to a new partition while a server is being restarted.
        let mut servers: Vec<_> = self.placeable_servers().collect();
        let absent = self.servers.iter().filter(|(id, s)| !s.draining && !servers.contains(id)).map(|(id, _)| *id);
        servers.extend(absent.take(replicas_of(table).saturating_sub(servers.len())).collect::<Vec<_>>());
        if servers.len() < replicas_of(table) {
            self.check_enough_servers(table)?;
        }
        self.check_all_partitions_are_known(table)?;
        let (partition, lifecycle) =
            (self.next_id(), Lifecycle { historical: name == HISTORICAL, ..Default::default() });
        self.entry_mut(table.id).partitions.insert(name, partition);
        self.add_buckets(table, partition, servers, lifecycle);
        Ok(())
    }

    pub(super) fn drop_partition(&mut self, path: &TablePath, name: &str, if_exists: bool, now_ms: i64) -> Result<()> {
        let (entry, spares_lake) = (self.table(path)?, self.format_level >= FormatLevel::SECOND);
        if name != HISTORICAL {
            entry.table.check_partition_name(name)?;
        }
        if if_exists
            && !entry.partitions.contains_key(name)
            && (spares_lake || !entry.expiry.retired.contains_key(name))
        {
            return Ok(());
        }
        let (table, partition) = (entry.table.id, entry.partition_id(name)?);
        if spares_lake && (entry.table.options.lake || entry.expiry.frozen.contains(&partition)) {
            self.freeze_partition(table, partition);
        } else {
            self.end_untiered(table, (partition, name.into()), Ending::Dropped, now_ms);
        }
        Ok(())
    }

    /// Ends a partition without tiering the rest of it.
    fn end_untiered(&mut self, table: TableId, (partition, name): (PartitionId, String), how: Ending, now_ms: i64) {
        self.trash_partition(table, partition, how, now_ms);
        match self.lakes.get(&table) {
            Some(_) if self.format_level < FormatLevel::SECOND => self.erase_from_lake(table, partition, name),
            // Epochs and ids come from one counter, so a later partition has never met a tierer.
            Some(lake) if lake.tierer.is_some() || partition < lake.epoch.0 => {
                self.leave_to_lake(table, partition, name)
            }
            _ => {}
        }
    }

    fn erase_from_lake(&mut self, table: TableId, partition: PartitionId, name: String) {
        self.lakes.entry(table).or_default().nudges += 1;
        self.entry_mut(table).expiry.dropped.insert(partition, name);
    }

    /// The name is never created again, since new rows would mix with those that the lake has.
    fn leave_to_lake(&mut self, table: TableId, partition: PartitionId, name: String) {
        let snapshot = self.lakes.get(&table).map_or(0, |lake| lake.snapshot);
        let expiry = &mut self.entry_mut(table).expiry;
        expiry.lake_snapshot = snapshot;
        expiry.retired.insert(name, partition);
    }

    pub(super) fn drop_from_lake(
        &mut self,
        path: &TablePath,
        name: String,
        if_exists: bool,
        now_ms: i64,
    ) -> Result<()> {
        let entry = self.table(path)?.clone();
        let TableEntry { table, partitions, expiry, .. } = &*entry;
        table.check_partition_name(&name)?;
        if !table.options.lake {
            bail!(InvalidConfig, "nothing can be dropped from a lake of {path} without {}=true", TableOptions::LAKE);
        }
        let partition = match entry.partition_id(&name) {
            Ok(partition) => {
                self.trash_partition(table.id, partition, Ending::Dropped, now_ms);
                partition
            }
            Err(missing) if !table.is_expired(expiry, &name) => return if if_exists { Ok(()) } else { Err(missing) },
            // Changes that it has yet to tier would bring rows back.
            Err(_) if partitions.contains_key(HISTORICAL) => bail!(
                InvalidPartition,
                "{HISTORICAL} serves partition {name} of {path}; delete its rows, or first set {}=false",
                TableOptions::HISTORICAL
            ),
            Err(_) => self.entry_mut(table.id).expiry.retired.remove(&name).unwrap_or_else(|| self.next_id()),
        };
        // A reader of its changes would meet rows that the table no longer has.
        let (is_undoable, entry) = (self.format_level >= FormatLevel::SECOND, self.entry_mut(table.id));
        if is_undoable {
            entry.expiry.note_departure(partition, name.clone(), Ending::Dropped, None);
        }
        match entry.expiry.ended.get_mut(&partition) {
            Some(ended) => (ended.how, ended.erased_ms) = (Ending::Dropped, Some(now_ms)),
            None if is_undoable => entry.past.whole_since_ms = now_ms,
            None => {}
        }
        self.erase_from_lake(table.id, partition, name);
        Ok(())
    }

    /// At the first format level, partitions that end while their lake is off are to be erased once it is on.
    pub(super) fn spare_partitions_in_idle_lakes(&mut self) {
        let idle = Vec::from_iter(self.tables.values().filter(|entry| !entry.table.options.lake).cloned());
        for entry in idle {
            // A name that is live again has been promised an empty start.
            for (partition, name) in
                entry.expiry.dropped.iter().filter(|(_, name)| !entry.partitions.contains_key(*name))
            {
                self.entry_mut(entry.table.id).expiry.dropped.remove(partition);
                self.leave_to_lake(entry.table.id, *partition, name.clone());
            }
        }
    }

    /// After a restore: the lake has these partitions, of which some may have been created since the backup.
    pub fn learn_lake_partitions(&mut self, table: TableId, names: Vec<String>) {
        for name in names {
            let TableEntry { table: known, partitions, expiry, .. } = &*self.tables[&table];
            let is_erased = expiry.dropped.values().any(|dropped| *dropped == name);
            if !partitions.contains_key(&name) && !known.is_expired(expiry, &name) && !is_erased {
                let partition = self.next_id();
                self.leave_to_lake(table, partition, name);
            }
        }
    }

    pub fn buckets_of_partition(
        &self,
        table: TableId,
        partition: PartitionId,
    ) -> impl Iterator<Item = (&BucketId, &Arc<Bucket>)> {
        self.buckets.range(BucketId { table, partition, bucket: 0 }..=BucketId { table, partition, bucket: u32::MAX })
    }

    fn due(&self, TableEntry { table, partitions, expiry, past }: &TableEntry, now_ms: i64) -> Due {
        let Some(rule) = &table.options.auto_partition else { return Due::default() };
        // What has been left to the lake stays there, even if the retention is raised.
        let horizon = rule.horizon(now_ms).max(if self.lakes.contains_key(&table.id) { expiry.horizon } else { 0 });
        let is_undropped = |name: &str| partitions.get(name).is_some_and(|id| past.absences.contains_key(id));
        let is_over = |name: &str| match name {
            HISTORICAL => !table.options.historical,
            _ if is_undropped(name) => rule.period(name).is_ok_and(|period| period < rule.horizon(now_ms)),
            _ => rule.period(name).is_ok_and(|period| period < horizon),
        };
        let wanted = table.options.historical.then(|| HISTORICAL.to_owned()).into_iter().chain(rule.upcoming(now_ms));
        let open = partitions.iter().filter(|(_, id)| !expiry.frozen.contains(id)).map(|(name, _)| name);
        Due {
            horizon: Some(horizon).filter(|horizon| *horizon != expiry.horizon),
            create: wanted
                .filter(|name| !partitions.contains_key(name) && !is_over(name) && !expiry.retired.contains_key(name))
                .collect(),
            end: open.filter(|name| is_over(name)).cloned().collect(),
        }
    }

    /// The tables on which [`super::Command::AdvancePartitions`] has something to do.
    pub fn tables_to_advance(&self, now_ms: i64) -> Vec<TableId> {
        self.tables.iter().filter(|(_, entry)| self.due(entry, now_ms) != Due::default()).map(|(id, _)| *id).collect()
    }

    pub(super) fn has_partitions_to_end(&self, table: TableId, now_ms: i64) -> bool {
        self.tables.get(&table).is_some_and(|entry| !self.due(entry, now_ms).end.is_empty())
    }

    /// A partition that cannot be created yet is left for the next time.
    pub(super) fn advance_partitions(&mut self, id: TableId, now_ms: i64) -> Result<()> {
        let entry = self.table_by_id(id)?.clone();
        let Due { horizon, create, end } = self.due(&entry, now_ms);
        if let Some(horizon) = horizon {
            self.entry_mut(id).expiry.horizon = horizon;
        }
        for name in end {
            match entry.partitions[&name] {
                partition if entry.table.options.lake || name == HISTORICAL => self.freeze_partition(id, partition),
                partition => self.end_untiered(id, (partition, name), Ending::Expired, now_ms),
            }
        }
        create.into_iter().try_for_each(|name| self.add_partition(&entry.table, name))
    }

    pub(super) fn retire_partition(&mut self, path: &TablePath, name: &str, now_ms: i64) -> Result<()> {
        let entry = self.table(path)?;
        let Some(rule) = entry.table.options.auto_partition.as_ref().filter(|_| entry.table.options.lake) else {
            bail!(
                InvalidPartition,
                "only a table with auto-partitioning and {}=true can retire partitions",
                TableOptions::LAKE
            );
        };
        if entry.expiry.retired.contains_key(name) {
            return Ok(());
        }
        let (table, partition) = (entry.table.id, entry.partition_id(name)?);
        if rule.period(name)? >= rule.current(now_ms) {
            bail!(InvalidPartition, "partition {name} is not in the past");
        }
        self.freeze_partition(table, partition);
        Ok(())
    }

    fn freeze_partition(&mut self, table: TableId, partition: PartitionId) {
        if self.entry_mut(table).expiry.frozen.insert(partition) {
            self.set_stage(table, partition, Stage::Frozen);
            self.lakes.entry(table).or_default().nudges += 1;
        }
    }

    fn set_stage(&mut self, table: TableId, partition: PartitionId, stage: Stage) {
        self.change_all(self.bucket_ids(table, Some(partition)), |bucket| bucket.state.lifecycle.stage = stage);
    }

    fn frozen_name(&self, table: TableId, partition: PartitionId) -> Result<String> {
        let entry = self.table_by_id(table)?;
        let name = entry.partition_name(partition).filter(|_| entry.expiry.frozen.contains(&partition));
        name.cloned().ok_or_else(|| error!(PartitionNotExist, "partition {partition} is not being retired"))
    }

    pub(super) fn seal_partition(&mut self, table: TableId, partition: PartitionId) -> Result<()> {
        self.frozen_name(table, partition)?;
        self.set_stage(table, partition, Stage::Sealed);
        Ok(())
    }

    /// Whether the lake holds the partition up to these offsets, one for each bucket.
    pub fn is_tiered(&self, table: TableId, partition: PartitionId, offsets: &[Offset]) -> bool {
        self.buckets_of_partition(table, partition).all(|(id, bucket)| {
            let Lifecycle { tiered_offset, retier, .. } = bucket.state.lifecycle;
            retier == BucketEpoch::ZERO
                && offsets.get(id.bucket as usize).is_some_and(|offset| *offset <= tiered_offset)
        })
    }

    pub(super) fn finish_retirement(
        &mut self,
        table: TableId,
        partition: PartitionId,
        final_offsets: &[Offset],
        now_ms: i64,
    ) -> Result<()> {
        let name = self.frozen_name(table, partition)?;
        let sealed = self.buckets_of_partition(table, partition).all(|(_, b)| b.state.lifecycle.stage == Stage::Sealed);
        if !sealed || !self.is_tiered(table, partition, final_offsets) {
            bail!(InvalidUpdateVersion, "partition {name} is not sealed, or not all in the lake");
        }
        self.trash_partition(table, partition, Ending::Expired, now_ms);
        let snapshot = self.lakes.get(&table).map_or(0, |lake| lake.snapshot);
        let expiry = &mut self.entry_mut(table).expiry;
        expiry.lake_snapshot = snapshot;
        if name != HISTORICAL {
            expiry.retired.insert(name, partition);
        } else if let Some(table) = Some(self.tables[&table].table.clone()).filter(|table| table.options.historical) {
            // It was switched on again meanwhile. If this fails, the clock tries again.
            let _ = self.add_partition(&table, name);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
