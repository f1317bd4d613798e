//! Everything that can happen to a party: messages from others, and its own timers and finished work.

use super::log::Record;
use super::world::{Millis, PARTIES, StreamId};
use crate::cluster::Registration;
use crate::cluster::logs::LogReport;
use crate::log::EpochEnd;
use crate::model::{BucketState, Epoch, Offset, ReplicaStatus, SessionId};
use crate::record::WriterSequence;
use crate::replica::Proposal;

/// Pairs a reply with its request. It is never used twice in a schedule.
pub type CallId = u64;

#[derive(Clone, Debug)]
pub enum Event {
    Tick,

    // From a server to the coordinator, each with its answer.
    Register(CallId, Box<Registration>),
    Registered(CallId, SessionId),
    Heartbeat { session: SessionId, sent_at: Millis, report: Option<(Epoch, ReplicaStatus)> },
    Renewed { session: SessionId, sent_at: Millis, live: [Option<SessionId>; PARTIES] },
    SessionUnknown(SessionId),
    AdjustIsr { call: CallId, session: SessionId, coordinator_epoch: Epoch, proposal: Proposal },
    IsrAnswered { call: CallId, ineligible: bool },
    ControlledShutdown(SessionId),
    HandedOver(SessionId),
    EndSession(SessionId),

    // From the coordinator to a server.
    Control(Addressee, Control),
    Obeyed(Receipt),
    Described(CallId, Box<LogReport>),

    // Between replicas.
    Position(Link, Position),
    Update { attempt: CallId, update: Update },
    StreamClosed(StreamId),
    ConfirmEpoch(CallId, Epoch),
    EpochConfirmed(CallId, bool),

    // Between clients and servers.
    Write(Write),
    Written(WriterSequence, Offset),
    OutOfOrder(WriterSequence),
    Read(CallId),
    Total(CallId, u64),
    Refused,

    // A server's own work.
    Pulse,
    OrderRecorded { term: u64, order: Box<BucketState>, receipt: Receipt },
    Promoted { term: u64 },
    Synced { term: u64, end: Offset },
    Truncated,
    FetchAgain { term: u64 },
    DrainOver { term: u64 },
    ConfirmationOverdue(CallId),

    // The quorum's own work.
    Commit,
    TakeOffice,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Addressee {
    pub coordinator_epoch: Epoch,
    pub session: SessionId,
}

#[derive(Clone, Debug)]
pub enum Control {
    Order(Box<BucketState>),
    Stop { leader_epoch: Epoch, bucket_epoch: Epoch },
    Describe(CallId),
}

/// Names the order that a reply is for.
#[derive(Clone, Copy, Debug)]
pub struct Receipt {
    pub addressee: Addressee,
    pub bucket_epoch: Epoch,
}

/// A follower's stream, and the session that it was opened in.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub stream: StreamId,
    pub session: SessionId,
}

#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub leader_epoch: Epoch,
    pub attempt: CallId,
    pub start: bool,
    pub log_end: EpochEnd,
    pub stored_end: Offset,
}

#[derive(Clone, Debug)]
pub enum Update {
    Records { records: Vec<Record>, high_watermark: Offset },
    Diverged(EpochEnd),
    Refused,
}

/// Adds `amount` to the bucket's one row.
#[derive(Clone, Copy, Debug)]
pub struct Write {
    pub writer: WriterSequence,
    pub sparse: bool,
    pub amount: u64,
}
