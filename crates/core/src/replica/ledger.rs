//! What a server must remember besides its logs: the coordinator epoch, and each replica's last order and high
//! watermark. From format level 2 also what its buckets belong to, for a coordinator whose backup does not say.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::control::{Description, LogDescription};
use crate::model::{BucketId, BucketState, CoordinatorEpoch, Offset, PartitionId, Table, TableId};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Entry {
    pub order: BucketState,
    /// The log has been synced at least this far.
    pub high_watermark: Offset,
    pub deleted_at_ms: Option<i64>,
}

impl Entry {
    /// What is said of a replica that has been deleted. Any other speaks for itself.
    pub fn describe_deleted(&self) -> Option<Description> {
        self.deleted_at_ms.map(|_| Description { order: self.order.clone(), log: LogDescription::Deleted })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Line {
    Coordinator(CoordinatorEpoch),
    Replica(BucketId, Box<Entry>),
    HighWatermark(BucketId, Offset),
    Table(Arc<Table>),
    Partition(TableId, PartitionId, String),
}

#[derive(Clone, Default)]
pub struct Contents {
    pub coordinator_epoch: CoordinatorEpoch,
    pub replicas: BTreeMap<BucketId, Entry>,
    pub tables: BTreeMap<TableId, Arc<Table>>,
    pub partitions: BTreeMap<(TableId, PartitionId), String>,
}

impl Contents {
    pub fn apply(&mut self, line: Line) {
        match line {
            Line::Coordinator(epoch) => self.coordinator_epoch = self.coordinator_epoch.max(epoch),
            Line::Replica(id, entry) => drop(self.replicas.insert(id, *entry)),
            Line::HighWatermark(id, offset) => {
                if let Some(entry) = self.replicas.get_mut(&id) {
                    entry.high_watermark = offset;
                }
            }
            Line::Table(table) => drop(self.tables.insert(table.id, table)),
            Line::Partition(table, partition, name) => drop(self.partitions.insert((table, partition), name)),
        }
    }

    /// Whether a definition says anything new. Orders may overtake each other, so an earlier schema never does.
    pub fn is_news(&self, line: &Line) -> bool {
        match line {
            Line::Table(new) => self.tables.get(&new.id).is_none_or(|old| old.schema_id <= new.schema_id && old != new),
            Line::Partition(table, partition, _) => !self.partitions.contains_key(&(*table, *partition)),
            _ => true,
        }
    }

    /// All that is to be kept. A definition comes before its first replica, and goes once all have been deleted.
    pub fn compact(&mut self, is_forgotten: impl Fn(&Entry) -> bool) -> Vec<Line> {
        let mut has_replicas = BTreeMap::<_, bool>::new();
        for (id, entry) in &self.replicas {
            for owner in [(id.table, id.partition), (id.table, 0)] {
                *has_replicas.entry(owner).or_default() |= entry.deleted_at_ms.is_none();
            }
        }
        self.tables.retain(|table, _| has_replicas.get(&(*table, 0)) != Some(&false));
        self.partitions.retain(|id, _| has_replicas.get(id) != Some(&false));
        self.replicas.retain(|_, entry| !is_forgotten(entry));
        let mut lines = vec![Line::Coordinator(self.coordinator_epoch)];
        lines.extend(self.tables.values().cloned().map(Line::Table));
        lines.extend(self.partitions.iter().map(|(&(table, id), name)| Line::Partition(table, id, name.clone())));
        lines.extend(self.replicas.iter().map(|(id, entry)| Line::Replica(*id, Box::new(entry.clone()))));
        lines
    }
}
