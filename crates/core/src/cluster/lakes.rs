//! Who writes each table to the lake, and how far that has got.

use serde::{Deserialize, Serialize};

use super::ClusterState;
use crate::model::{
    BucketEpoch, BucketId, NodeId, Offset, PartitionId, Result, SessionId, TableId, TableOptions, TablePath,
    TieringEpoch, bail,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Lake {
    pub tierer: Option<(NodeId, SessionId)>,
    /// Rises with each assignment.
    pub epoch: TieringEpoch,
    /// A round begins whenever this changes.
    pub nudges: u64,
    pub snapshot: u64,
    pub trouble: String,
    /// The historical partition went off only because the lake did, and comes back with it.
    pub historical_paused: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TieringReport {
    pub table: TableId,
    pub epoch: TieringEpoch,
    pub snapshot: u64,
    pub marks: Vec<LakeMark>,
    pub cleared: Vec<PartitionId>,
    pub trouble: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LakeMark {
    pub bucket: BucketId,
    pub offset: Offset,
    pub retier: BucketEpoch,
}

impl ClusterState {
    /// A table whose lake was switched off keeps its tierer until its frozen partitions are gone.
    pub(super) fn assign_tierers(&mut self) {
        for id in Vec::from_iter(self.lakes.keys().copied()) {
            let entry = &self.tables[&id];
            let wanted = entry.table.options.lake || !entry.expiry.frozen.is_empty();
            let is_staying = |(server, session): &(NodeId, SessionId)| {
                self.servers.get(server).is_some_and(|s| s.session == Some(*session) && !s.shutting_down)
            };
            let current = self.lakes[&id].tierer;
            if wanted && current.as_ref().is_some_and(is_staying) {
                continue;
            }
            let load = |server: &NodeId| {
                self.lakes.values().filter(|lake| lake.tierer.is_some_and(|(s, _)| s == *server)).count()
            };
            let least_busy = self.placeable_servers().filter(|_| wanted).min_by_key(load);
            let tierer = least_busy.and_then(|server| Some((server, self.session(server)?)));
            if tierer != current {
                let epoch = TieringEpoch(self.next_id());
                self.lakes.entry(id).and_modify(|lake| (lake.tierer, lake.epoch) = (tierer, epoch));
            }
        }
    }

    pub(super) fn nudge_tiering(&mut self, path: &TablePath) -> Result<()> {
        let table = &self.table(path)?.table;
        if !table.options.lake {
            bail!(InvalidConfig, "table {path} has no lake; set {}=true", TableOptions::LAKE);
        }
        self.lakes.entry(table.id).or_default().nudges += 1;
        Ok(())
    }

    pub(super) fn report_tiering(&mut self, report: TieringReport) -> Result<()> {
        let TieringReport { table, epoch, snapshot, marks, cleared, trouble } = report;
        let Some(lake) = self.lakes.get_mut(&table).filter(|lake| lake.epoch == epoch) else {
            bail!(FencedLeaderEpoch, "table {table} is gone, or is no longer tiered at epoch {epoch}");
        };
        lake.trouble = trouble;
        // A report that was sent again may arrive after a later one.
        if snapshot < lake.snapshot {
            return Ok(());
        }
        lake.snapshot = snapshot;

        if !cleared.is_empty() {
            let expiry = &mut self.entry_mut(table).expiry;
            expiry.dropped.retain(|partition, _| !cleared.contains(partition));
            expiry.lake_snapshot = snapshot;
        }
        for LakeMark { bucket, offset, retier } in marks.into_iter().filter(|mark| mark.bucket.table == table) {
            // The partition may have been dropped meanwhile.
            let _ = self.change(bucket, |bucket, _| {
                let lifecycle = &mut bucket.state.lifecycle;
                if lifecycle.retier == retier {
                    (lifecycle.tiered_offset, lifecycle.lake_snapshot) = (offset, snapshot);
                    (lifecycle.retier, lifecycle.untended) = (BucketEpoch::ZERO, false);
                }
                Ok(())
            });
        }
        Ok(())
    }
}
