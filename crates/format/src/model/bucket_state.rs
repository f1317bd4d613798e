use serde::{Deserialize, Serialize};

use super::{Archive, BucketEpoch, LeaderEpoch, NodeId, Offset, SessionId, Table};

/// What the coordinator has decided about one bucket.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct BucketState {
    /// The assignment, preferred leader first.
    pub replicas: Vec<NodeId>,
    pub leader: Option<NodeId>,
    /// The only session under which the leader may use its read lease.
    pub leader_session: SessionId,
    pub standby: Option<NodeId>,
    pub isr: Vec<NodeId>,
    /// Outside the ISR, yet known to hold every committed record.
    pub eligible: Vec<NodeId>,
    /// Replicas that reported a failure. They neither lead nor join the ISR.
    pub offline: Vec<NodeId>,
    /// Replicas that a move is adding. Their catch-up is throttled.
    pub joining: Vec<NodeId>,
    pub min_in_sync: u32,
    pub leader_epoch: LeaderEpoch,
    pub bucket_epoch: BucketEpoch,
    /// The leader must stop serving, so that another can be elected before its session ends.
    pub step_down: bool,
    /// An operator accepted data loss, so the only member of the ISR may salvage its log, or start over from
    /// a snapshot. It takes no writes until an ISR proposal has used this up.
    pub accept_loss: bool,
    /// The leader epoch of the last election that may have lost committed records. `None` if nobody keeps track.
    pub forced_epoch: Option<LeaderEpoch>,
    /// Oldest first.
    pub snapshots: Vec<SnapshotRef>,
    pub lifecycle: Lifecycle,
}

impl BucketState {
    pub fn below_min_in_sync(&self) -> bool {
        self.isr.len() < self.min_in_sync as usize
    }

    /// Below this offset, no recovery, lake or leaseholder needs the log.
    pub fn log_needed_from(&self, table: &Table) -> Offset {
        let Lifecycle { historical, stage, tiered_offset, leased_offset, .. } = self.lifecycle;
        let snapshot =
            (!table.is_log() && !historical).then(|| self.snapshots.last().map_or(0, |snapshot| snapshot.offset));
        let lake = (table.options.lake || historical || stage != Stage::Open).then_some(tiered_offset);
        [snapshot, lake, leased_offset].into_iter().flatten().min().unwrap_or(Offset::MAX)
    }

    /// Whether it has been dropped, and stays on the servers only until remote storage has all of its log.
    pub fn is_closing(&self) -> bool {
        self.lifecycle.stage == Stage::Sealed && self.lifecycle.archive.is_some_and(|archive| archive.is_final)
    }

    /// Whether `server` is trusted to hold every committed record.
    pub fn counts_on(&self, server: NodeId) -> bool {
        self.isr.contains(&server) || self.eligible.contains(&server)
    }
}

/// What a bucket must keep for the lake and for readers of snapshots, and how far it has retired.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lifecycle {
    pub historical: bool,
    pub stage: Stage,
    /// The lake holds every change below this offset, as of `lake_snapshot`.
    pub tiered_offset: Offset,
    pub lake_snapshot: u64,
    /// Not zero if the log has lost records, which voids the offset that the lake has for it.
    pub retier: BucketEpoch,
    /// The lake may have rows whose deletes no log holds: it has been off since that loss, or was ahead of a restore.
    pub untended: bool,
    /// A reader of a leased snapshot needs the log from here.
    pub leased_offset: Option<Offset>,
    /// `None` below format level 2, and under a coordinator that keeps no track of it. Then no log is uploaded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub archive: Option<Archive>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    #[default]
    Open,
    /// It takes no new writes, but still answers repeated ones.
    Frozen,
    /// It serves no rows either, since the historical partition is about to, or it has been dropped.
    Sealed,
}

/// A KV snapshot in remote storage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotRef {
    /// Rises with each attempt; close to the time it was taken, in milliseconds.
    pub id: u64,
    /// The epoch of the leader that took it.
    pub leader_epoch: LeaderEpoch,
    /// It holds every change below this offset.
    pub offset: Offset,
    pub size_bytes: u64,
}

/// What a replica is doing, as its server tells the coordinator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReplicaStatus {
    #[default]
    Following,
    Promoting,
    Leading,
    StandbyLoading,
    StandbyReady,
    /// It could not become or stay leader, but its log is whole.
    Failed,
    /// Its log lost committed records.
    Damaged,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReplicaReport {
    pub leader_epoch: LeaderEpoch,
    pub status: ReplicaStatus,
    pub reason: String,
    /// A snapshot that turned out to be incomplete or corrupt.
    pub broken_snapshot: Option<u64>,
    /// A standby whose rows would fill its disk.
    pub lacks_room: bool,
}
