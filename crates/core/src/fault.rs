//! Failures of storage, told apart by what a replica must do about them.

use std::fmt;

use crate::model::{Error, ErrorCode};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FaultKind {
    /// The log fails a checksum, or lacks what was committed.
    LogCorrupt,
    /// The kernel may have dropped the pages, so the log is poisoned.
    SyncFailed,
    /// The rows fail a checksum or lack a file, and must be rebuilt.
    RowsCorrupt,
    /// The rows take no writes until they are reopened.
    RowsStopped,
    /// The rows take no writes until a flush or a compaction has ended.
    RowsStalled,
    /// A snapshot, or a log in remote storage, is incomplete or fails a checksum.
    SnapshotCorrupt,
    NoSpace,
    /// It says nothing of the stored data.
    Other,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub kind: FaultKind,
    /// What a client or an operator is told.
    pub cause: Error,
}

impl Fault {
    pub fn new(kind: FaultKind, cause: Error) -> Self {
        Self { kind, cause }
    }

    /// For a failure of work on one thing alone, whose damage is of this kind.
    pub fn damaging(kind: FaultKind) -> impl Fn(Error) -> Self {
        move |cause| if cause.code == ErrorCode::Damaged { Self::new(kind, cause) } else { cause.into() }
    }

    pub fn ruins_log(&self) -> bool {
        matches!(self.kind, FaultKind::LogCorrupt | FaultKind::SyncFailed)
    }

    /// Whether the log or the rows cannot be used as they are.
    pub fn is_grave(&self) -> bool {
        self.ruins_log() || matches!(self.kind, FaultKind::RowsCorrupt | FaultKind::RowsStopped)
    }

    /// For a fault that its caller has been told of: only a grave one is the replica's business too.
    pub(crate) fn escalate(self) -> Result<(), Self> {
        if self.is_grave() { Err(self) } else { Ok(()) }
    }
}

impl From<Error> for Fault {
    fn from(cause: Error) -> Self {
        Self::new(if cause.code == ErrorCode::DiskFull { FaultKind::NoSpace } else { FaultKind::Other }, cause)
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        fault.cause
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cause.fmt(f)
    }
}
