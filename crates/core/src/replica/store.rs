//! What a driver gives a replica: the types of its storage, its settings, and a sample of the world at each call.

use std::time::{Duration, Instant};

use super::lease::Lease;
use crate::log::LogOps;
use crate::model::{FormatLevel, NodeId, Result, SessionId, bail};
use crate::rows::{Permit, RowOps};

pub trait Store: Sized {
    type Log: LogOps;
    type Rows: RowOps;
    /// A snapshot that has been downloaded and checked.
    type Download;
    /// A copy of the rows that is ready to be uploaded.
    type Checkpoint;
    type Permit: Permit;
    /// Waits for one reply.
    type Caller: Listener;
    /// One follower's stream.
    type Stream: Listener + Clone + PartialEq;
    /// Waits for the high watermark to rise.
    type Sleeper: Listener;
}

pub type LogRead<S> = <<S as Store>::Log as LogOps>::Read;
pub type RowsReader<S> = <<S as Store>::Rows as RowOps>::Reader;

pub trait Listener {
    fn is_gone(&self) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SyncPolicy {
    /// Only synced bytes count toward the high watermark.
    Always,
    Interval,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub server: NodeId,
    pub sync: SyncPolicy,
    pub lag_limit: Duration,
    pub writer_expiry: Duration,
    pub snapshot_interval: Duration,
    /// Otherwise the log goes to remote storage only when an order asks for it.
    pub uploads_log: bool,
    /// What one bucket may hold in pending writes.
    pub pending_bytes_max: usize,
    pub min_free_bytes: u64,
    /// Without one, the server only takes orders: nobody hears its proposals or commits its snapshots.
    pub has_coordinator: bool,
    /// As of the start: the last process crashed under `log.sync=interval`, or the ledger was damaged.
    pub may_have_lost_writes: bool,
}

/// Sampled by the driver after the inputs that it goes with have arrived.
pub struct Env<'a> {
    pub now: Instant,
    pub wall_ms: i64,
    /// Whether other clocks bear it out. Until then, nothing expires.
    pub is_time_confirmed: bool,
    pub lease: Lease,
    pub format_level: FormatLevel,
    pub disk_free_bytes: u64,
    pub memtables: Memtables,
    /// Whether the coordinator knows a server under that session, and lets it join an ISR.
    pub is_live: &'a dyn Fn(NodeId, SessionId) -> bool,
}

/// Of all the server's buckets together.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Memtables {
    Roomy,
    WantFlushes,
    OverBudget,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SpaceFor {
    NewWrites,
    /// They get more room, so that a follower can store whatever a leader as full as it is has taken.
    Copies,
    /// A standby's rows can be done without, so they stop well before writes would.
    Standby,
}

impl SpaceFor {
    /// Below level 2 no coordinator would choose another standby.
    pub fn standby_at(level: FormatLevel) -> Self {
        if level >= FormatLevel::SECOND { Self::Standby } else { Self::Copies }
    }

    pub fn needed_bytes(self, min_free_bytes: u64) -> u64 {
        match self {
            Self::NewWrites => min_free_bytes,
            Self::Copies => min_free_bytes / 2,
            Self::Standby => min_free_bytes.saturating_mul(2),
        }
    }

    pub fn check(self, free_bytes: u64, min_free_bytes: u64) -> Result<()> {
        let limit = bytesize::ByteSize(min_free_bytes);
        match self {
            _ if free_bytes >= self.needed_bytes(min_free_bytes) => Ok(()),
            Self::Standby => bail!(DiskFull, "the server's disk has no room for a standby's rows"),
            _ => bail!(DiskFull, "the server's disk has less than {limit} free; writes resume when space is freed"),
        }
    }
}
