//! Databases, tables and partitions.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::placement::Loads;
use super::{Bucket, ClusterState, TableEntry};
use crate::model::text::quote;
use crate::model::{
    BucketId, NodeId, PartitionId, Result, Table, TableDescriptor, TableId, TableOptions, TablePath, bail, limits,
};
use crate::remote;

impl ClusterState {
    pub(super) fn create_database(&mut self, name: String, if_not_exists: bool) -> Result<()> {
        TablePath::check_name("database", &name)?;
        if !self.databases.insert(name.clone()) && !if_not_exists {
            bail!(DatabaseAlreadyExists, "database {name} already exists");
        }
        Ok(())
    }

    pub fn check_database(&self, name: &str) -> Result<()> {
        if !self.databases.contains(name) {
            bail!(DatabaseNotExist, "database {} does not exist", quote(name));
        }
        Ok(())
    }

    pub(super) fn drop_database(&mut self, name: &str, if_exists: bool, cascade: bool) -> Result<()> {
        if !if_exists {
            self.check_database(name)?;
        }
        if name == TablePath::DEFAULT_DATABASE {
            bail!(InvalidRequest, "the default database {name} cannot be dropped");
        }
        let tables: Vec<_> =
            self.tables.values().filter(|t| t.table.path.database == name).map(|t| t.table.id).collect();
        if !tables.is_empty() && !cascade {
            bail!(DatabaseNotEmpty, "database {name} still has tables; drop them first, or cascade");
        }
        tables.into_iter().for_each(|table| self.remove_table(table));
        self.databases.remove(name);
        Ok(())
    }

    pub(super) fn create_table(
        &mut self,
        path: TablePath,
        descriptor: TableDescriptor,
        if_not_exists: bool,
    ) -> Result<()> {
        self.check_database(&path.database)?;
        match self.table(&path) {
            Ok(_) if if_not_exists => return Ok(()),
            Ok(_) => bail!(TableAlreadyExists, "table {path} already exists"),
            Err(_) => {}
        }
        let mut table = Table::new(0, path, 1, descriptor)?;
        self.check_enough_servers(&table)?;
        table.id = self.next_id();
        let table = Arc::new(table);
        self.tables.insert(table.id, Arc::new(TableEntry { table: table.clone(), partitions: BTreeMap::new() }));
        if !table.is_partitioned() {
            self.add_buckets(&table, 0, self.placeable_servers().collect());
        }
        Ok(())
    }

    fn check_enough_servers(&self, table: &Table) -> Result<()> {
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

    fn add_buckets(&mut self, table: &Table, partition: PartitionId, servers: Vec<NodeId>) {
        let mut loads = Loads::new(self, servers);
        let placed: Vec<_> =
            (0..table.descriptor.bucket_count).map(|_| loads.place(Vec::new(), replicas_of(table))).collect();
        for (bucket, replicas) in (0..).zip(placed) {
            let id = BucketId { table: table.id, partition, bucket };
            self.buckets.insert(id, Arc::new(Bucket::new(replicas, u64::from(self.generation) << 32)));
            self.change(id, |_, _| Ok(())).expect("the bucket exists");
        }
    }

    pub(super) fn alter_table(&mut self, path: &TablePath, options: BTreeMap<String, String>) -> Result<()> {
        let entry = self.table(path)?;
        let mut descriptor = entry.table.descriptor.clone();
        if let Some(key) = options.keys().find(|key| !TableOptions::ALTERABLE.contains(&key.as_str())) {
            bail!(InvalidConfig, "{} cannot be altered; {} can", quote(key), TableOptions::ALTERABLE.join(", "));
        }
        descriptor.options.extend(options);
        let table = Table::new(entry.table.id, path.clone(), entry.table.schema_id, descriptor)?;
        if replicas_of(&table) > replicas_of(&entry.table) {
            self.check_enough_servers(&table)?;
        }
        let id = table.id;
        self.tables.insert(id, Arc::new(TableEntry { table: Arc::new(table), partitions: entry.partitions.clone() }));
        // Replicas learn their table's options with their next order.
        self.change_each(|bucket, _| bucket.table == id, |bucket| bucket.state.bucket_epoch += 1);
        Ok(())
    }

    pub(super) fn drop_table(&mut self, path: &TablePath, if_exists: bool) -> Result<()> {
        match self.table(path) {
            Ok(entry) => self.remove_table(entry.table.id),
            Err(missing) if !if_exists => return Err(missing),
            Err(_) => {}
        }
        Ok(())
    }

    fn remove_table(&mut self, table: TableId) {
        self.tables.remove(&table);
        self.buckets.retain(|id, _| id.table != table);
        self.garbage.insert(remote::table_prefix(table));
    }

    pub(super) fn create_partition(&mut self, path: &TablePath, name: String, if_not_exists: bool) -> Result<()> {
        let entry = self.table(path)?;
        let table = entry.table.clone();
        table.check_partition_name(&name)?;
        match entry.partitions.contains_key(&name) {
            true if if_not_exists => return Ok(()),
            true => bail!(PartitionAlreadyExists, "partition {name} of {path} already exists"),
            false => {}
        }
        if (entry.partitions.len() + 1) * table.descriptor.bucket_count as usize > limits::BUCKETS_PER_TABLE {
            bail!(
                TooLarge,
                "table {path} would have more than {} buckets; drop partitions first",
                limits::BUCKETS_PER_TABLE
            );
        }
        // Writers must be able to roll over to a new partition while a server is being restarted.
        let mut servers: Vec<_> = self.placeable_servers().collect();
        let absent = self.servers.iter().filter(|(id, s)| !s.draining && !servers.contains(id)).map(|(id, _)| *id);
        servers.extend(absent.take(replicas_of(&table).saturating_sub(servers.len())).collect::<Vec<_>>());
        if servers.len() < replicas_of(&table) {
            self.check_enough_servers(&table)?;
        }
        let partition = self.next_id();
        self.partitions_mut(table.id).insert(name, partition);
        self.add_buckets(&table, partition, servers);
        Ok(())
    }

    pub(super) fn drop_partition(&mut self, path: &TablePath, name: &str, if_exists: bool) -> Result<()> {
        let table = self.table(path)?.table.id;
        match self.partitions_mut(table).remove(name) {
            Some(partition) => {
                self.buckets.retain(|id, _| (id.table, id.partition) != (table, partition));
                self.garbage.insert(remote::partition_prefix(table, partition));
            }
            None if if_exists => {}
            None => bail!(PartitionNotExist, "table {path} has no partition {}", quote(name)),
        }
        Ok(())
    }

    fn partitions_mut(&mut self, table: TableId) -> &mut BTreeMap<String, PartitionId> {
        &mut Arc::make_mut(self.tables.get_mut(&table).expect("the table exists")).partitions
    }

    pub(super) fn replication_factor(&self, id: BucketId) -> usize {
        replicas_of(&self.tables[&id.table].table)
    }
}

fn replicas_of(table: &Table) -> usize {
    table.options.replication_factor.unwrap_or(1) as usize
}
