//! What goes into a replica, and what comes out.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use super::jobs::{Job, JobId, Outcome, Tail};
use super::leadership::Proposal;
use super::store::{LogRead, RowsReader, Store};
use crate::Fault;
use crate::archive::{ArchiveRead, Span};
use crate::control::{Damage, Description, Frozen, Stop};
use crate::log::{EpochEnd, EpochHistory};
use crate::model::{
    BucketEpoch, BucketState, CoordinatorEpoch, Error, LeaderEpoch, LostOffsets, NodeId, Offset, Original,
    ReplicaReport, Result, SessionId, Table, bail,
};
use crate::record::WriterSequence;
use crate::rows::{Applied, CheckedAppend, CheckedWrite};

pub enum Input<S: Store> {
    Request(S::Caller, Request<S>),
    /// To a leader.
    Position(Link<S>, Position),
    /// To a leader: the coordinator will not have a member of the proposal that was made at these epochs.
    IsrRefused(LeaderEpoch, BucketEpoch),
    /// To a follower: its leader has forgotten all that was said on the last stream.
    Reconnected,
    CancelPromotion(LeaderEpoch),
    /// Whoever was given a view has met this.
    Fault(Opening, Fault),
    /// The background check has met damage in the log, of which remote storage may have a copy.
    ShedLog,
    /// The server is short of files, so a standby is to close its rows.
    YieldRows,
    /// About once a second.
    Tick,
    Done(JobId, Outcome<S>),
}

/// Each is answered with [`Answer::Done`] unless it names another answer.
pub enum Request<S: Store> {
    /// [`Answer::Lane`].
    Order(Arc<Table>, Box<BucketState>),
    Promote(LeaderEpoch),
    Stop(Stop),
    /// The server is stopping. It serves no more from now on, and answers once it is closed.
    Close,
    /// Answered at once, to show that everything before it has been taken.
    Ping,
    /// It also halts the replica if its order is of an earlier generation. [`Answer::Description`].
    Describe(CoordinatorEpoch, Damage),
    /// [`Answer::Frozen`].
    Freeze,
    /// [`Answer::Inspection`].
    Inspect,
    /// In any role. [`Answer::Log`].
    InspectLog(Range<Offset>),
    /// For an upload that many buckets share. It names the last piece that went that way. [`Answer::Tail`].
    Tail(Option<Span>),
    /// [`Answer::Written`].
    Write(Box<Write<S>>),
    Read(Read<S>),
    /// A follower's stream has room for what was announced for this attempt. [`Answer::Update`].
    Pull(Link<S>, Attempt),
    /// To a follower. It is answered once it has been appended.
    Update(Update),
    ConfirmEpoch(LeaderEpoch),
}

pub enum Answer<S: Store> {
    Done,
    /// `None` unless the replica has yet to be promoted.
    Lane(Option<Lane>),
    Description(Box<Description>),
    Frozen(Frozen),
    Inspection(Box<Inspection<S>>),
    Written(Receipt),
    /// A missing row is empty. The permit covers the values.
    Values((Vec<Bytes>, S::Permit)),
    Rows(RowsView<S>),
    Log(Box<LogView<S>>),
    Update(Option<Update>),
    /// `None` if there is nothing new, or the replica uploads it by itself.
    Tail(Option<(Tail<S>, Opening)>),
}

/// A driver performs them in order.
pub enum Effect<S: Store> {
    Reply(S::Caller, Result<Answer<S>>),
    Start(JobId, Job<S>),
    /// Its outcome would be ignored.
    Cancel(JobId),
    ToLeader(NodeId, Position),
    Unfollow(NodeId),
    ToFollower(S::Stream, Shipment),
    Wake(S::Sleeper),
    Propose(Proposal),
    /// The replica's state, under this order, has changed.
    Report(Box<(BucketState, ReplicaReport)>),
    /// An order has brought this definition of the table.
    Table(Arc<Table>),
    /// Reads of the lake must use this snapshot or a later one, since entries that it holds may now be removed.
    LakeFloor(u64),
    /// The promotion for this epoch is no longer wanted, even if it has not begun.
    Withdraw(LeaderEpoch),
    /// Whether a promotion waits for the rows, so that its jobs go before those of standbys.
    Urgent(bool),
    /// `changes` is zero on a follower.
    Logged {
        size_bytes: usize,
        changes: u32,
    },
    Backlog(Backlog),
    /// The replica takes no more input.
    End,
}

/// How a replica stood at its last tick.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Backlog {
    /// Committed offsets that a standby has yet to apply.
    pub standby_lag: Offset,
    /// Since when a leader has had changes that are in no snapshot.
    pub unsnapshotted_since: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lane {
    /// The rows have to be opened, or restored, and replayed.
    Cold,
    Hot,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Acks {
    Leader,
    All,
}

impl Acks {
    pub fn from_number(acks: i32) -> Result<Self> {
        match acks {
            -1 => Ok(Self::All),
            0 | 1 => Ok(Self::Leader),
            other => bail!(InvalidRequiredAcks, "acks must be -1, 0 or 1, not {other}"),
        }
    }
}

/// How a writer numbers its batches to one bucket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sequences {
    Consecutive,
    /// They only rise.
    Sparse,
}

pub struct Write<S: Store> {
    pub content: Content,
    pub acks: Acks,
    pub sequences: Sequences,
    pub permit: S::Permit,
}

#[derive(Clone, Debug)]
pub struct Receipt {
    /// For a repeat, the original's.
    pub offsets: Range<Offset>,
    /// Of a conditional batch. A repeat has none, and finds them in the log.
    pub outcomes: Bytes,
}

pub enum Content {
    Merge(CheckedWrite),
    Append(CheckedAppend),
    /// Changes nothing, but makes a batch that a retired partition took count as a repeat here.
    Adopt(Original, WriterSequence),
}

pub enum Read<S: Store> {
    /// [`Answer::Values`].
    Lookup { keys: Vec<Bytes>, permit: S::Permit },
    /// [`Answer::Rows`].
    Rows(IfSealed),
    /// `None` is the log's start. If there is nothing yet, the sleeper is woken when there may be. [`Answer::Log`].
    Changes { offset: Option<Offset>, sleeper: S::Sleeper },
    /// [`Answer::Log`], with a read if a time is given.
    Offsets { time_ms: Option<i64> },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum IfSealed {
    Refuse,
    /// For the lake, which may need the rows once more.
    Serve,
}

/// Rises whenever the log or the rows are closed or rewritten. What a view meets after that proves nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Opening(pub(super) u64);

/// For reads that are too slow for the actor. They see the committed rows of now or later.
pub struct RowsView<S: Store> {
    pub reader: RowsReader<S>,
    /// `None` if it takes a scan to know.
    pub count: Option<u64>,
    pub applied: Applied,
    pub opening: Opening,
}

pub struct LogView<S: Store> {
    pub read: Option<LogRead<S>>,
    /// Of the same batches, if remote storage has them. For a search by time, of all that it has below the local log.
    pub archived: Option<ArchiveRead>,
    pub log_start: Offset,
    /// Known if remote storage has the start.
    pub time_before_start_ms: Option<i64>,
    pub high_watermark: Offset,
    /// Between the start and that.
    pub lost: LostOffsets,
    pub epochs: EpochHistory,
    pub opening: Opening,
}

/// What a replica lets be seen of itself, in any role.
pub struct Inspection<S: Store> {
    pub order: BucketState,
    /// The committed part of the local log that has every change.
    pub log: Range<Offset>,
    pub rows: Option<RowsReader<S>>,
    pub opening: Opening,
}

pub struct Link<S: Store> {
    pub follower: NodeId,
    pub session: SessionId,
    pub stream: S::Stream,
}

impl<S: Store> Clone for Link<S> {
    fn clone(&self) -> Self {
        Self { follower: self.follower, session: self.session, stream: self.stream.clone() }
    }
}

/// Rises each time a follower starts over. Updates echo it, so that late ones are ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Attempt(pub u64);

#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub leader_epoch: LeaderEpoch,
    pub attempt: Attempt,
    /// Begin sending from the log's end. Otherwise this only reports progress.
    pub start: bool,
    pub log: EpochEnd,
    /// Everything below this counts toward the high watermark.
    pub stored_end: Offset,
    /// How many of its offsets hold placeholders. The first release does not say.
    pub lost_offsets: Option<u64>,
    /// Of its order. Release 0.1 does not say.
    pub bucket_epoch: Option<BucketEpoch>,
}

impl Position {
    pub fn answer(&self, news: News) -> Update {
        Update { leader_epoch: self.leader_epoch, attempt: self.attempt, high_watermark: 0, news }
    }
}

/// A bucket has at most one `Ready` outstanding, and sends an `Update` only in answer to a position.
#[derive(Debug)]
pub enum Shipment {
    Ready(Attempt),
    Update(Update),
}

#[derive(Clone, Debug)]
pub struct Update {
    pub leader_epoch: LeaderEpoch,
    pub attempt: Attempt,
    pub high_watermark: Offset,
    pub news: News,
}

#[derive(Clone, Debug)]
pub enum News {
    /// Whole stored batches, possibly none.
    Batches(Bytes),
    /// The leader's greatest epoch that is not above the follower's last.
    Diverged(EpochEnd),
    /// The encoded summary to begin again from.
    Reset(Bytes),
    Refused(Error),
}
