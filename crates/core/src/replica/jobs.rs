//! Whatever can wait, for a disk, a peer or a clock, and what comes of it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::ledger::Line;
use super::permission::Permission;
use super::store::{LogRead, RowsReader, Store};
use crate::Fault;
use crate::archive::{ArchiveRead, Commit, Span};
use crate::log::{LogOps, LogSummary};
use crate::model::{Archive, LeaderEpoch, NodeId, Offset, Remains, Result, SnapshotRef, Table, limits};
use crate::record::ChangeBatch;
use crate::rows::{Applied, CHANGES_BYTES_MAX, Stamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct JobId(pub(super) u64);

/// Each ends in [`Outcome::Done`] unless it names another outcome.
pub enum Job<S: Store> {
    Wait(Duration),
    /// Waits until this much, sent to a replica that a move is adding, is within the server's limit.
    Throttle {
        size_bytes: usize,
    },
    /// The line takes effect at once and in order, even if the job is cancelled. The job ends once it is durable.
    Record(Line),

    /// The log is damaged if it ends below `committed_end`. Damage below `archived_end` only costs it those segments.
    /// This and the next three give [`Outcome::Log`].
    OpenLog {
        committed_end: Offset,
        archived_end: Offset,
    },
    Cut {
        log: S::Log,
        end: Offset,
        permission: Option<Permission>,
    },
    /// Replaces the log with an empty one that continues the summary.
    Reset(LogSummary, Permission),
    Salvage {
        committed_end: Offset,
        permission: Permission,
    },
    /// [`Outcome::Remains`].
    Survey {
        committed_end: Offset,
    },
    /// [`Outcome::Reached`].
    Sync(<S::Log as LogOps>::Sync),
    /// [`Outcome::Segment`].
    Roll(<S::Log as LogOps>::Roll),
    Trim(<S::Log as LogOps>::Trim),
    /// [`Outcome::Batches`]: at least one.
    ReadLog {
        read: LogRead<S>,
        max_bytes: usize,
    },

    /// The files on disk go only once their replacement is ready. [`Outcome::Rows`].
    OpenRows(Source<S>),
    /// Brings the files' indexes and filters into the cache.
    Warm(RowsReader<S>),
    /// Reads some of the log and applies it. This and the next two give [`Outcome::RowsBack`].
    Replay {
        rows: S::Rows,
        stamp: Stamp,
        read: LogRead<S>,
        max_bytes: usize,
    },
    ReplayArchived {
        rows: S::Rows,
        stamp: Stamp,
        read: ArchiveRead,
    },
    /// Counts the rows afresh, and flushes them.
    Recount(S::Rows),
    /// Starts a flush, unless the files reach this far already. [`Outcome::Reached`] says how far they reach without it.
    Flush(RowsReader<S>, Offset),
    Compact(RowsReader<S>),
    /// [`Outcome::Reached`] says how far the files reach.
    CloseRows(S::Rows, Unflushed),
    DeleteRows,
    /// [`Outcome::Values`], as of one moment.
    ReadRows {
        reader: RowsReader<S>,
        keys: Vec<Bytes>,
        purpose: RowsFor,
    },
    /// [`Outcome::Entries`]: a page of those after this key, which is empty only at the end.
    ScanRows {
        reader: RowsReader<S>,
        after: Bytes,
    },
    /// [`Outcome::LakeValues`].
    AskLake {
        table: Arc<Table>,
        partition: String,
        keys: Vec<Bytes>,
    },

    /// [`Outcome::Manifest`].
    ReadManifest(SnapshotRef),
    /// [`Outcome::Download`].
    Download(SnapshotRef),
    /// [`Outcome::Checkpoint`].
    Checkpoint(RowsReader<S>),
    /// It may share files with `base`. [`Outcome::Uploaded`].
    Upload {
        checkpoint: S::Checkpoint,
        attempt: SnapshotRef,
        base: Option<SnapshotRef>,
        log: LogSummary,
    },
    CommitSnapshot(Uploaded),
    /// Stores batches of one epoch from the start of the tail, as many as it likes, with the summary where they end.
    /// [`Outcome::Archived`].
    UploadSegment(Tail<S>, LogSummary),
    CommitSegment(Commit),
    /// [`Outcome::Summary`], of the log where the archive ends.
    ReadArchiveEnd(Archive),

    /// Succeeds if each of these servers is at this epoch.
    Confirm {
        rivals: Vec<NodeId>,
        epoch: LeaderEpoch,
    },
    /// Auto-increment values. [`Outcome::Ids`].
    ReserveIds(u32),
    /// All of the replica's files.
    Delete(Permission),
}

/// Committed batches that remote storage lacks, or the first of them.
pub struct Tail<S: Store> {
    pub start: Offset,
    /// One for each local segment.
    pub reads: Vec<LogRead<S>>,
    pub era: LeaderEpoch,
}

pub enum Source<S: Store> {
    Local,
    Empty,
    Snapshot(S::Download),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unflushed {
    /// If there is time and room.
    Flush,
    Drop,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RowsFor {
    Lookup,
    Write,
    /// The first write in line, and some behind it.
    ReadAhead,
}

impl RowsFor {
    pub fn limit_bytes(self) -> usize {
        match self {
            Self::Lookup => limits::REQUEST_BYTES,
            Self::Write => CHANGES_BYTES_MAX,
            Self::ReadAhead => 4 << 20,
        }
    }
}

/// Where a snapshot stands.
#[derive(Clone, Debug)]
pub struct SnapshotPoint {
    pub applied: Applied,
    pub log: LogSummary,
}

#[derive(Clone, Copy, Debug)]
pub struct Uploaded {
    pub snapshot: SnapshotRef,
    /// The snapshot with which it shares files.
    pub base: Option<u64>,
}

pub enum Outcome<S: Store> {
    Done(Result<(), Fault>),
    Reached(Result<Offset, Fault>),
    Log(Result<S::Log, Fault>),
    Remains(Result<Remains>),
    Segment(Result<<S::Log as LogOps>::Segment, Fault>),
    Batches(Result<Vec<ChangeBatch>, Fault>),
    /// `None` if there are no local files.
    Rows(Result<Option<S::Rows>, Fault>),
    RowsBack(S::Rows, Result<(), Fault>),
    /// A missing row is empty, here and from the lake.
    Values(Result<(Vec<Bytes>, S::Permit), Fault>),
    LakeValues(Result<Vec<Bytes>>),
    Entries(Result<Vec<(Bytes, Bytes)>, Fault>),
    Manifest(Result<SnapshotPoint, Fault>),
    Download(Result<S::Download, Fault>),
    Checkpoint(Result<(S::Checkpoint, Applied), Fault>),
    Uploaded(Result<Uploaded, Fault>),
    Archived(Result<Span, Fault>),
    Summary(Result<LogSummary, Fault>),
    Ids(Result<Range<i64>>),
}
