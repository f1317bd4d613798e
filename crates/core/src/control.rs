//! What the coordinator and a replica say to each other, besides orders and reports.

use crate::model::{BucketEpoch, BucketState, Error, LeaderEpoch, Offset, Remains};
use crate::record::WriterSequence;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stop {
    pub leader_epoch: LeaderEpoch,
    /// `None` if it is not to be checked.
    pub bucket_epoch: Option<BucketEpoch>,
    pub reason: StopReason,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopReason {
    /// The replica keeps its files. For the other two it deletes them.
    Offline,
    Moved,
    Dropped,
}

/// What a description says of a damaged log.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Damage {
    Mention,
    /// Read it whole, to tell what can be salvaged.
    Survey,
}

#[derive(Clone, Debug)]
pub struct Description {
    /// The last order that it took. A removal leaves it with the removal's epochs.
    pub order: BucketState,
    pub log: LogDescription,
}

#[derive(Clone, Debug)]
pub enum LogDescription {
    Open { start: Offset, end: Offset, last_epoch: Option<LeaderEpoch>, high_watermark: Offset, applied: Offset },
    Unusable { cause: Error, remains: Option<Remains> },
    Deleted,
}

/// A frozen bucket's last word: where its log ends, and which batches it would still recognise.
#[derive(Clone, Debug)]
pub struct Frozen {
    pub final_offset: Offset,
    pub sealed: bool,
    pub writers: Vec<WriterSequence>,
}
