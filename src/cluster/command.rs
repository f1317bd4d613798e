//! What the Raft log holds. Applying a command reads no clock and no randomness.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::ClusterState;
use crate::model::{BucketId, Epoch, NodeId, Result, SessionId, SnapshotRef, TableDescriptor, TablePath};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    /// A new leader takes office, raising the coordinator epoch.
    Activate,
    /// The first state, new or restored from a backup. Ignored once there is one.
    Found(Box<ClusterState>),

    Register(Registration),
    EndSessions(Vec<(NodeId, SessionId)>),
    BeginShutdown {
        server: NodeId,
        session: SessionId,
    },

    CreateDatabase {
        name: String,
        if_not_exists: bool,
    },
    DropDatabase {
        name: String,
        if_exists: bool,
        cascade: bool,
    },
    CreateTable {
        path: TablePath,
        descriptor: TableDescriptor,
        if_not_exists: bool,
    },
    AlterTable {
        path: TablePath,
        options: BTreeMap<String, String>,
    },
    DropTable {
        path: TablePath,
        if_exists: bool,
    },
    CreatePartition {
        path: TablePath,
        name: String,
        if_not_exists: bool,
    },
    DropPartition {
        path: TablePath,
        name: String,
        if_exists: bool,
    },
    /// These prefixes are gone from remote storage.
    Collected(Vec<String>),

    AdjustIsr {
        leader: NodeId,
        session: SessionId,
        coordinator_epoch: Epoch,
        proposals: Vec<IsrProposal>,
    },
    CommitSnapshot {
        bucket: BucketId,
        snapshot: SnapshotRef,
        base: Option<u64>,
    },
    /// Each applies only if its bucket is still at the bucket epoch that it was decided on.
    Buckets(Vec<(BucketId, Epoch, BucketCommand)>),

    Drain {
        server: NodeId,
        cancel: bool,
    },
    Rebalance {
        on: bool,
    },
    /// Whether a coordinator, as `node id/directory id`, is barred from adding itself.
    BarVoter {
        voter: String,
        barred: bool,
    },
}

impl std::fmt::Display for Command {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}", std::mem::discriminant(self))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum BucketCommand {
    MarkOffline {
        server: NodeId,
        damaged: bool,
        reason: String,
    },
    MarkOnline {
        server: NodeId,
    },
    DiscardSnapshot {
        id: u64,
    },
    /// Makes the next leader the standby, so that it is hot when its turn comes.
    PrepareHandover {
        successor: NodeId,
    },
    StepDown,
    /// The leader has confirmed stepping down.
    CompleteHandover,
    Move {
        target: Vec<NodeId>,
    },
    /// No replica is known to be complete, and comparing their logs has chosen this one.
    Appoint {
        leader: NodeId,
        replicas: Vec<NodeId>,
        accept_loss: bool,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Registration {
    pub server: NodeId,
    pub directory_id: String,
    pub address: String,
    pub peer_address: String,
    pub rack: String,
    pub version: String,
    pub format_version: u32,
    pub may_have_lost_writes: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IsrProposal {
    pub bucket: BucketId,
    pub leader_epoch: Epoch,
    pub bucket_epoch: Epoch,
    pub members: Vec<(NodeId, SessionId)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    Session(SessionId),
    /// One for each proposal.
    Each(Vec<Result<()>>),
}
