//! Databases and tables.

use std::sync::Arc;

use super::placement::Loads;
use super::state::FormerTtl;
use super::{Bucket, ClusterState, Database, TableEntry};
use crate::model::text::quote;
use crate::model::{
    AutoPartition, BucketId, Edits, ErrorCode, FormatLevel, HISTORICAL, Lifecycle, NodeId, PartitionId, Result, Table,
    TableChange, TableDescriptor, TableId, TableOptions, TablePath, TypeKind, bail, error, limits,
};

impl ClusterState {
    pub(super) fn create_database(&mut self, name: String, database: Database, if_not_exists: bool) -> Result<()> {
        TablePath::check_name("database", &name)?;
        match self.databases.contains_key(&name) {
            true if if_not_exists => Ok(()),
            true => bail!(DatabaseAlreadyExists, "database {name} already exists"),
            false => self.store_database(name, database),
        }
    }

    pub(super) fn alter_database(
        &mut self,
        name: &str,
        comment: Option<String>,
        properties: Edits,
        now_ms: i64,
    ) -> Result<()> {
        let mut database = Database { modified_ms: now_ms, ..self.database(name)?.clone() };
        database.comment = comment.unwrap_or(database.comment);
        properties.apply(&mut database.custom_properties);
        self.store_database(name.into(), database)
    }

    fn store_database(&mut self, name: String, database: Database) -> Result<()> {
        let properties = database.custom_properties.iter().map(|(key, value)| key.len() + value.len());
        if database.comment.len() + properties.sum::<usize>() > limits::PROPERTY_BYTES {
            bail!(TooLarge, "a database's comment and properties may take at most 1 MiB");
        }
        self.databases.insert(name, database);
        Ok(())
    }

    pub fn database(&self, name: &str) -> Result<&Database> {
        self.databases.get(name).ok_or_else(|| error!(DatabaseNotExist, "database {} does not exist", quote(name)))
    }

    pub(super) fn drop_database(&mut self, name: &str, if_exists: bool, cascade: bool, now_ms: i64) -> Result<()> {
        if !if_exists {
            self.database(name)?;
        }
        if name == TablePath::DEFAULT_DATABASE {
            bail!(InvalidRequest, "the default database {name} cannot be dropped");
        }
        let tables: Vec<_> =
            self.tables.values().filter(|t| t.table.path.database == name).map(|t| t.table.id).collect();
        if !tables.is_empty() && !cascade {
            bail!(DatabaseNotEmpty, "database {name} still has tables; drop them first, or cascade");
        }
        tables.into_iter().for_each(|table| self.trash_table(table, now_ms));
        self.databases.remove(name);
        Ok(())
    }

    pub(super) fn create_table(
        &mut self,
        path: TablePath,
        descriptor: TableDescriptor,
        if_not_exists: bool,
        now_ms: i64,
    ) -> Result<()> {
        self.database(&path.database)?;
        if if_not_exists && self.table(&path).is_ok() {
            return Ok(());
        }
        self.check_name_is_free(&path)?;
        let mut table = Table::new(0, path, 1, descriptor)?;
        (table.history.created_ms, table.history.modified_ms) = (now_ms, now_ms);
        self.check_enough_servers(&table)?;
        self.check_lake_name(&table)?;
        table.id = self.next_id();
        if table.options.lake {
            self.name_lake(&mut table);
        }
        self.cancel_restoration(&table.path);
        self.tables.insert(table.id, Arc::new(TableEntry::new(table.clone())));
        if !table.is_partitioned() {
            self.add_buckets(&table, 0, self.placeable_servers().collect(), Lifecycle::default());
        }
        self.follow_options(&table, now_ms);
        Ok(())
    }

    /// What fails here for want of servers is tried again by the coordinator.
    pub(super) fn follow_options(&mut self, table: &Table, now_ms: i64) {
        if table.options.lake {
            self.lakes.entry(table.id).or_default().nudges += 1;
        }
        let _ = self.advance_partitions(table.id, now_ms);
    }

    pub(super) fn check_enough_servers(&self, table: &Table) -> Result<()> {
        let (needed, live) = (replicas_of(table), self.placeable_servers().count());
        if live < needed {
            bail!(
                InvalidReplicationFactor,
                "table {} needs {needed} replicas, but {live} servers are live; start more or ask for fewer replicas",
                table.path
            );
        }
        Ok(())
    }

    pub(super) fn add_buckets(
        &mut self,
        table: &Table,
        partition: PartitionId,
        servers: Vec<NodeId>,
        lifecycle: Lifecycle,
    ) {
        let placed = self.place(table, table.bucket_count(partition) as usize, servers);
        for (id, replicas) in table.buckets_of(partition).zip(placed) {
            let mut bucket = Bucket::new(replicas, self.generation);
            bucket.state.lifecycle = lifecycle;
            self.add_bucket(id, bucket);
        }
    }

    /// The replicas of so many more buckets.
    pub(super) fn place(&mut self, table: &Table, count: usize, servers: Vec<NodeId>) -> Vec<Vec<NodeId>> {
        self.tally = Arc::new(self.tally.updated(&self.buckets));
        let mut loads = Loads::new(self, servers);
        (0..count).map(|_| loads.place(Vec::new(), replicas_of(table), |_| true)).collect()
    }

    pub(super) fn add_bucket(&mut self, id: BucketId, bucket: Bucket) {
        self.buckets.insert(id, Arc::new(bucket));
        self.change_all(vec![id], |_| {});
    }

    pub(super) fn alter_table(&mut self, path: &TablePath, mut change: TableChange, now_ms: i64) -> Result<()> {
        let before = &self.table(path)?.table;
        let (key, options) = (TableOptions::HISTORICAL, &change.options);
        let is_named = options.set.contains_key(key) || options.reset.iter().any(|reset| reset == key);
        let was_paused = self.lakes.get(&before.id).is_some_and(|lake| lake.historical_paused);
        let keeps_historical =
            !is_named && (before.options.historical || was_paused) && self.format_level >= FormatLevel::SECOND;
        let new_count = change.bucket_count.filter(|count| *count != before.descriptor.bucket_count);
        if new_count.is_some() && (keeps_historical || self.table(path)?.partitions.contains_key(HISTORICAL)) {
            bail!(InvalidAlter, "the bucket count of {path} cannot be altered while it has a historical partition");
        }
        let mut table = before.altered(change.clone(), now_ms)?;
        if keeps_historical && was_paused && table.options.lake {
            change.options.set.insert(key.into(), "true".into());
            table = before.altered(change, now_ms)?;
        }
        if replicas_of(&table) > replicas_of(before) {
            self.check_enough_servers(&table)?;
        }
        let mut table = self.with_calendar_kept(before, table)?;
        self.check_lake_name(&table)?;
        if let Some(count) = new_count {
            table = table.resized(count, self.next_id())?;
        }
        if table.options.lake {
            self.name_lake(&mut table);
        }
        let table = Arc::new(table);
        let (keeps_past, entry) = (self.format_level >= FormatLevel::SECOND, self.entry_mut(table.id));
        let (schema_id, ttl_ms) = (entry.table.schema_id, entry.log_ttl_ms());
        entry.table = table.clone();
        if table.options.auto_partition.is_none() {
            entry.expiry.horizon = 0;
        }
        if keeps_past && table.schema_id > schema_id {
            entry.past.schemas_since_ms.insert(table.schema_id, now_ms);
        }
        if keeps_past && entry.log_ttl_ms() < ttl_ms {
            let ttl_ms = entry.past.former_ttl.map_or(ttl_ms, |former| former.ttl_ms.max(ttl_ms));
            entry.past.former_ttl = Some(FormerTtl { ttl_ms, until_ms: now_ms });
        }
        if let Some(lake) = self.lakes.get_mut(&table.id) {
            lake.historical_paused = keeps_historical && !table.options.lake;
        }
        self.renew_orders(table.id);
        self.follow_options(&table, now_ms);
        Ok(())
    }

    /// For when auto-partitioning is switched on or off.
    fn with_calendar_kept(&self, before: &Table, table: Table) -> Result<Table> {
        match (&before.options.auto_partition, &table.options.auto_partition) {
            (None, Some(rule)) => {
                let check =
                    |name: &String| rule.period(name).map(drop).map_err(|e| e.with_code(ErrorCode::InvalidAlter));
                let TableEntry { partitions, expiry, .. } = &**self.entry(table.id);
                partitions.keys().chain(expiry.retired.keys()).try_for_each(check).map(|()| table)
            }
            // Periods that are only in the lake must stay expired, or new rows would mix with theirs.
            (Some(rule), None) if self.lakes.contains_key(&table.id) => {
                let Table { id, path, schema_id, mut descriptor, history, .. } = table;
                descriptor.options.insert(AutoPartition::TIME_FORMAT.into(), rule.pattern().into());
                Table::new(id, path, schema_id, descriptor)?.with_history(history)
            }
            _ => Ok(table),
        }
    }

    /// Replicas learn their table's definition with their next order.
    pub(super) fn renew_orders(&mut self, table: TableId) {
        self.change_all(self.bucket_ids(table, None), |bucket| {
            bucket.state.bucket_epoch = bucket.state.bucket_epoch.next()
        });
    }

    pub(super) fn drop_table(&mut self, path: &TablePath, if_exists: bool, now_ms: i64) -> Result<()> {
        match self.table(path).map(|entry| entry.table.id) {
            Ok(table) => self.trash_table(table, now_ms),
            Err(missing) if !self.cancel_restoration(path) && !if_exists => return Err(missing),
            Err(_) => {}
        }
        Ok(())
    }

    /// Even if it has been dropped.
    pub(super) fn entry_mut(&mut self, table: TableId) -> &mut TableEntry {
        let dropped = self.trash.get_mut(&table).map(|dropped| &mut dropped.entry);
        let entry = Arc::make_mut(self.tables.get_mut(&table).or(dropped).expect("the table exists"));
        if self.format_level >= FormatLevel::SECOND {
            // A restore sets the count of commands back.
            entry.expiry.version = u64::from(self.generation) << 48 | self.version;
        }
        entry
    }

    pub(super) fn skip_ids_to(&mut self, path: &TablePath, last: i64) -> Result<()> {
        let table = self.table(path)?.table.id;
        self.last_row_ids.entry(table).and_modify(|own| *own = last.max(*own)).or_insert(last.max(0));
        Ok(())
    }

    pub(super) fn reserve_ids(&mut self, table: TableId, count: u32) -> Result<i64> {
        self.table_by_id(table)?;
        let last = self.last_row_ids.entry(table).or_default();
        let first = last.saturating_add(1);
        *last = last
            .checked_add(count.into())
            .ok_or_else(|| error!(InvalidRecord, "the auto-increment column has run out of values"))?;
        Ok(first)
    }

    /// Nobody knows how many values were handed out after the backup, so leave a wide gap.
    pub(super) fn skip_row_ids(&mut self, table: &Table) {
        let Some(column) = table.auto_increment else { return };
        let gap = if table.columns()[column].data_type.kind == TypeKind::Int { 1 << 27 } else { 1 << 48 };
        let last = self.last_row_ids.entry(table.id).or_default();
        *last = last.saturating_add(gap);
    }

    pub(super) fn replication_factor(&self, id: BucketId) -> usize {
        replicas_of(&self.entry(id.table).table)
    }
}

pub(super) fn replicas_of(table: &Table) -> usize {
    table.options.replication_factor.unwrap_or(1) as usize
}
