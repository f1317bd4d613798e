//! After a restore: tables, partitions and columns that the backup lacks, as the servers remember them.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::catalogue::replicas_of;
use super::{Bucket, ClusterState, TableEntry};
use crate::model::{
    BucketId, BucketState, CoordinatorEpoch, Ending, HISTORICAL, Lifecycle, NodeId, PartitionId, Result, SnapshotRef,
    Table, TableId, TablePath, bail,
};

/// A table's definition, and perhaps one of its partitions. An unpartitioned table has one, with id 0 and no name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Find {
    pub table: Arc<Table>,
    pub partition: Option<FoundPartition>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FoundPartition {
    pub id: PartitionId,
    pub name: String,
    /// Of one of its buckets. Each bucket's own are learnt when its logs are compared.
    pub replicas: Vec<NodeId>,
    /// By bucket.
    pub snapshots: Vec<Vec<SnapshotRef>>,
}

impl ClusterState {
    pub fn has_been_restored(&self) -> bool {
        !self.unknown_ids.is_empty()
    }

    pub(super) fn is_unknown(&self, id: u64) -> bool {
        self.unknown_ids.iter().any(|range| range.contains(&id))
    }

    /// A partition that only unheard servers know would lose its name to a new one.
    pub(super) fn check_all_partitions_are_known(&self, table: &Table) -> Result<()> {
        let unheard = Vec::from_iter(self.unheard.iter().filter(|id| !self.servers[id].given_up));
        let is_older = table.id < CoordinatorEpoch::first_of(self.generation).0;
        if is_older && unheard.len() >= replicas_of(table).div_ceil(2) {
            bail!(
                Unavailable,
                "servers {unheard:?} may have partitions of {} that the restored backup lacks; start them, or drain \
                 and remove them",
                table.path
            );
        }
        Ok(())
    }

    fn learn_id(&mut self, id: u64) {
        let split = |range: std::ops::Range<u64>| [range.start..range.end.min(id), range.start.max(id + 1)..range.end];
        self.unknown_ids = self.unknown_ids.drain(..).flat_map(split).filter(|range| !range.is_empty()).collect();
    }

    /// What one server's replicas show to be missing. The snapshots are left to the caller.
    pub fn finds<'a>(
        &self,
        tables: &BTreeMap<TableId, Arc<Table>>,
        names: &BTreeMap<(TableId, PartitionId), String>,
        orders: impl Iterator<Item = (BucketId, &'a BucketState)>,
    ) -> Vec<Find> {
        let is_missing = |id: BucketId| {
            self.is_unknown(id.table) || (self.tables.contains_key(&id.table) && self.is_unknown(id.partition))
        };
        let missing = orders.filter(|(id, order)| is_missing(*id) && !order.is_closing());
        let missing = BTreeMap::from_iter(missing.map(|(id, order)| ((id.table, id.partition), &order.replicas)));
        let partitions = missing.into_iter().filter_map(|((table, id), replicas)| {
            let name = if id == 0 { String::new() } else { names.get(&(table, id))?.clone() };
            let partition = Some(FoundPartition { id, name, replicas: replicas.clone(), snapshots: Vec::new() });
            Some(Find { table: tables.get(&table)?.clone(), partition })
        });
        let is_wider =
            |table: &&Arc<Table>| self.tables.get(&table.id).is_some_and(|own| own.table.schema_id < table.schema_id);
        let widened = tables.values().filter(is_wider).map(|table| Find { table: table.clone(), partition: None });
        widened.chain(partitions).collect()
    }

    pub(super) fn adopt(&mut self, Find { table, partition }: Find, now_ms: i64) {
        if self.is_unknown(table.id) {
            self.adopt_table(&table);
        }
        let Some(own) = self.tables.get(&table.id).map(|entry| entry.table.clone()) else { return };
        if own.schema_id < table.schema_id && table.columns().starts_with(own.columns()) {
            let mut widened = Table { path: own.path.clone(), ..Table::clone(&table) };
            widened.history.renamed.clone_from(&own.history.renamed);
            widened.take_bucket_counts_of(&own);
            if self.lakes.contains_key(&table.id) {
                widened.history.lake.clone_from(&own.history.lake);
            }
            self.lake_names.note(&widened);
            self.entry_mut(table.id).table = Arc::new(widened);
            self.renew_orders(table.id);
        }
        let is_new = |found: &FoundPartition| match found.id {
            0 => self.buckets_of(table.id).next().is_none(),
            id => self.is_unknown(id),
        };
        if let Some(found) = partition.filter(is_new) {
            let count = table.bucket_count(found.id);
            if own.bucket_count(found.id) != count {
                Arc::make_mut(&mut self.entry_mut(table.id).table).note_bucket_count(found.id, count);
            }
            self.adopt_partition(&self.tables[&table.id].table.clone(), found, now_ms);
        }
    }

    fn adopt_table(&mut self, found: &Arc<Table>) {
        self.learn_id(found.id);
        self.lake_names.note(found);
        self.databases.entry(found.path.database.clone()).or_default();
        let mut table = Table::clone(found);
        if self.check_name_is_free(&found.path).is_err() {
            let name = format!("{:.160}_recovered_{}", found.path.table, found.id);
            table = found.renamed(TablePath { table: name, ..found.path.clone() }, self.next_id());
        }
        self.skip_row_ids(&table);
        if table.options.lake {
            self.lakes.entry(table.id).or_default();
        }
        self.tables.insert(table.id, Arc::new(TableEntry::new(table)));
    }

    fn adopt_partition(&mut self, table: &Table, found: FoundPartition, now_ms: i64) {
        let FoundPartition { id: partition, name, replicas, snapshots } = found;
        for (id, snapshots) in table.buckets_of(partition).zip(snapshots) {
            let mut bucket = Bucket::new(replicas.clone(), self.generation);
            bucket.state.lifecycle = Lifecycle { historical: name == HISTORICAL, ..Lifecycle::default() };
            bucket.restore(self.generation, false, snapshots);
            self.add_bucket(id, bucket);
        }
        if partition == 0 {
            return;
        }
        self.learn_id(partition);
        // Of two with one name, the earlier was dropped before the later was made.
        let rival = self.tables[&table.id].partitions.get(&name).copied();
        let (earlier, later) = (rival.map(|rival| rival.min(partition)), rival.unwrap_or(0).max(partition));
        if let Some(earlier) = earlier {
            self.entry_mut(table.id).partitions.insert(name.clone(), earlier);
            self.trash_partition(table.id, earlier, Ending::Dropped, now_ms);
        }
        let entry = self.entry_mut(table.id);
        entry.expiry.retired.remove(&name);
        entry.partitions.insert(name, later);
    }
}
