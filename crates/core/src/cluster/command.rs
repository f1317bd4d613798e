//! What the Raft log holds. Applying a command reads no clock and no randomness.

use serde::{Deserialize, Serialize};

use super::adoption::Find;
use super::restoration::Copied;
use super::{ClusterState, Database, Discard, Expiration, TieringReport};
use crate::archive::Commit;
use crate::model::{
    Account, Acl, Archive, BucketEpoch, BucketId, CoordinatorEpoch, Edits, Error, FormatLevel, LeaderEpoch, NodeId,
    Offset, PartitionId, Result, SessionId, SnapshotRef, TableChange, TableDescriptor, TableId, TablePath,
};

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

    /// A change to the catalogue, which is applied only the first time that its request comes. From format level 2.
    Once {
        request: String,
        now_ms: i64,
        command: Box<Command>,
    },
    CreateDatabase {
        name: String,
        database: Database,
        if_not_exists: bool,
    },
    AlterDatabase {
        name: String,
        comment: Option<String>,
        properties: Edits,
        now_ms: i64,
    },
    DropDatabase {
        name: String,
        if_exists: bool,
        cascade: bool,
        #[serde(default)]
        now_ms: i64,
    },
    CreateTable {
        path: TablePath,
        descriptor: TableDescriptor,
        if_not_exists: bool,
        now_ms: i64,
    },
    AlterTable {
        path: TablePath,
        change: TableChange,
        now_ms: i64,
    },
    DropTable {
        path: TablePath,
        if_exists: bool,
        #[serde(default)]
        now_ms: i64,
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
        #[serde(default)]
        now_ms: i64,
    },
    /// From format level 2.
    DropPartitionFromLake {
        path: TablePath,
        name: String,
        if_exists: bool,
        #[serde(default)]
        now_ms: i64,
    },
    /// Creates the partitions that are coming up, and ends those that have expired, by this time.
    AdvancePartitions {
        table: TableId,
        now_ms: i64,
    },
    RetirePartition {
        path: TablePath,
        name: String,
        now_ms: i64,
    },
    /// The lake holds all of this frozen partition.
    SealPartition {
        table: TableId,
        partition: PartitionId,
    },
    /// Its leaders have confirmed being sealed, with their logs ending at these offsets.
    FinishRetirement {
        table: TableId,
        partition: PartitionId,
        final_offsets: Vec<Offset>,
        #[serde(default)]
        now_ms: i64,
    },

    /// This and the others down to `NoteHeard` are from format level 2.
    PurgeTable {
        path: TablePath,
        if_exists: bool,
    },
    UndropTable {
        path: TablePath,
        new_path: TablePath,
    },
    UndropPartition {
        path: TablePath,
        name: String,
        now_ms: i64,
    },
    RenameTable {
        path: TablePath,
        new_path: TablePath,
    },
    /// These have been in the trash for long enough.
    Discard(Vec<Discard>),
    BeginRestoration {
        source: TablePath,
        at_ms: i64,
        new_path: TablePath,
        now_ms: i64,
    },
    NoteCopied(Copied),
    FinishRestoration {
        table: TableId,
        lake_partitions: Vec<String>,
        now_ms: i64,
    },
    FailRestoration(TableId, Error),
    CommitSegment(BucketId, Commit),
    ExpireLog(BucketId, Expiration),
    Adopt {
        find: Find,
        now_ms: i64,
    },
    /// All that this server holds has been adopted.
    NoteHeard(NodeId),

    NudgeTiering(TablePath),
    ReportTiering(TieringReport),
    ReserveIds {
        table: TableId,
        count: u32,
    },
    LeaseSnapshots {
        lease: String,
        expires_ms: i64,
        snapshots: Vec<(BucketId, u64)>,
    },
    /// `None` releases all.
    ReleaseSnapshots {
        lease: String,
        buckets: Option<Vec<BucketId>>,
    },
    RegisterProducer {
        producer: String,
        expires_ms: i64,
        offsets: Vec<(BucketId, Offset)>,
    },
    DeleteProducer(String),
    /// This and the next two are from format level 2.
    SaveConsumer {
        path: TablePath,
        name: String,
        cursor: String,
        now_ms: i64,
    },
    DeleteConsumer {
        path: TablePath,
        name: String,
    },
    SkipIds {
        path: TablePath,
        last: i64,
    },
    /// Forgets the leases and producers that have run out by this time.
    ExpireLeases {
        now_ms: i64,
    },
    RemoveServer(NodeId),
    RaiseFormatLevel {
        level: FormatLevel,
        now_ms: i64,
    },
    /// A coordinator has said which format it supports.
    NoteCoordinatorFormat {
        coordinator: NodeId,
        format_version: FormatLevel,
    },
    /// These prefixes are gone from remote storage.
    Collected(Vec<String>),

    AdjustIsr {
        leader: NodeId,
        session: SessionId,
        coordinator_epoch: CoordinatorEpoch,
        proposals: Vec<IsrProposal>,
    },
    CommitSnapshot {
        bucket: BucketId,
        snapshot: SnapshotRef,
        base: Option<u64>,
    },
    /// Each applies only if its bucket is still at the bucket epoch that it was decided on.
    Buckets(Vec<(BucketId, BucketEpoch, BucketCommand)>),

    /// Has a server's replicas rebuilt elsewhere, if it is still down. From format level 2.
    GiveUp(NodeId),
    /// From format level 2.
    NoteDisk {
        server: NodeId,
        is_short: bool,
    },
    Drain {
        server: NodeId,
        cancel: bool,
    },
    Rebalance {
        on: bool,
    },
    /// This and the next five are from format level 2.
    CancelRebalance,
    DrainLeaders {
        server: NodeId,
        cancel: bool,
    },
    ChangeAcls {
        add: Vec<Acl>,
        remove: Vec<Acl>,
    },
    SetUser(String, Account),
    RemoveUser(String),
    AlterSettings(Edits),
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
    /// Whether a replica is passed over as standby, because its disk has no room for the rows. From format level 2.
    NoteRoom {
        server: NodeId,
        is_cramped: bool,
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
    /// From format level 2.
    CancelMove,
    /// No replica is known to be complete, and comparing their logs has chosen this one.
    Appoint {
        leader: NodeId,
        replicas: Vec<NodeId>,
        accept_loss: bool,
        /// That of the last order, if this election is known to lose nothing.
        #[serde(default)]
        forced_epoch: Option<LeaderEpoch>,
        /// What remote storage has of the log, where that is known better than the state knows it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        archive: Option<Archive>,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Registration {
    pub server: NodeId,
    pub directory_id: String,
    pub address: String,
    pub peer_address: String,
    pub fluss_address: String,
    pub rack: String,
    pub version: String,
    pub format_version: FormatLevel,
    pub may_have_lost_writes: bool,
    pub attempt: u64,
    /// Coordinators of release 0.1 forget it, so no command may depend on it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas_max: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IsrProposal {
    pub bucket: BucketId,
    pub leader_epoch: LeaderEpoch,
    pub bucket_epoch: BucketEpoch,
    pub members: Vec<(NodeId, SessionId)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    Session(SessionId),
    /// One for each proposal.
    Each(Vec<Result<()>>),
    FirstId(i64),
    /// What was to be registered is there already.
    Existed,
}
