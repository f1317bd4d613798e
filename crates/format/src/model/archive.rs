//! How much of a bucket's changelog is in remote storage.

use serde::{Deserialize, Serialize};

use super::{BucketEpoch, LeaderEpoch, Offset};

/// Every leader's log continues it: one whose own does not starts over from its end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Archive {
    pub start: Offset,
    pub end: Offset,
    /// Of the batch that ends at `end`.
    pub last_epoch: LeaderEpoch,
    pub last_time_ms: i64,
    /// No batch before `start` is later than this.
    pub time_before_start_ms: i64,
    /// The forced epoch under which it was last extended. Offsets mean the same only within one era.
    pub era: LeaderEpoch,
    /// Not zero while the leader is asked to upload all that it has. Its answer repeats the number.
    pub flush: BucketEpoch,
    /// The bucket was dropped, and has taken no write since. Its log ends with the archive, once that is flushed.
    pub is_final: bool,
}
