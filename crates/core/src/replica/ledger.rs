//! What a server must remember besides its logs: the coordinator epoch, and each replica's last order and high
//! watermark.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::control::{Description, LogDescription};
use crate::model::{BucketId, BucketState, CoordinatorEpoch, Offset};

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
}

#[derive(Clone, Default)]
pub struct Contents {
    pub coordinator_epoch: CoordinatorEpoch,
    pub replicas: BTreeMap<BucketId, Entry>,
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
        }
    }
}
