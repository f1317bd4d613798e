//! Our errors under Fluss's codes. Its clients retry some codes for ever, so input that will stay bad
//! never gets one of those.

use crate::model::{Error, ErrorCode};
use crate::proto::fluss::Failure;

pub const UNSUPPORTED_VERSION: i32 = 2;
pub const NOT_LEADER: i32 = 12;
pub const INVALID_DATABASE: i32 = 16;
pub const INVALID_TABLE: i32 = 15;
pub const UNKNOWN_BUCKET: i32 = 21;
pub const INVALID_PROJECTION: i32 = 34;
pub const TABLE_NOT_PARTITIONED: i32 = 37;
pub const INVALID_TIMESTAMP: i32 = 38;
pub const SNAPSHOT_NOT_EXIST: i32 = 41;
pub const TOO_MANY_PARTITIONS: i32 = 45;
pub const SECURITY_DISABLED: i32 = 47;
pub const TOO_MANY_BUCKETS: i32 = 49;
pub const LAKE_SNAPSHOT_NOT_EXIST: i32 = 53;
pub const SERVER_NOT_EXIST: i32 = 58;
pub const TAG_EXISTS: i32 = 59;
pub const TAG_NOT_EXIST: i32 = 60;
pub const REBALANCE_FAILURE: i32 = 61;
pub const NO_REBALANCE: i32 = 62;
pub const INVALID_SETTING: i32 = 64;
pub const UNKNOWN_SCANNER: i32 = 67;
pub const INVALID_SCAN: i32 = 68;
pub const TOO_MANY_SCANNERS: i32 = 69;
const KV_STORAGE: i32 = 11;
const BACKPRESSURE: i32 = 72;
pub const HISTORICAL_THROTTLED: i32 = 73;
pub const INVALID_BUCKET_ROUTING: i32 = 74;

pub type Answer<T> = Result<T, Failure>;

pub fn refusal(code: i32, message: impl ToString) -> Failure {
    Failure { code, message: Some(message.to_string()) }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        use ErrorCode::*;
        let code = match error.code {
            UnsupportedVersion => UNSUPPORTED_VERSION,
            DatabaseNotExist => 4,
            DatabaseNotEmpty => 5,
            DatabaseAlreadyExists => 6,
            TableNotExist => 7,
            TableAlreadyExists => 8,
            SchemaNotExist => 9,
            // Every client retries this one, and none takes it for a reason to give up a writer.
            Storage | Damaged | DiskFull | Overloaded | HistoricalPartitionThrottled => KV_STORAGE,
            // These two refresh the client's metadata.
            NotLeaderOrFollower | FencedLeaderEpoch | Unavailable | NotCoordinator => NOT_LEADER,
            UnknownTableOrBucket => UNKNOWN_BUCKET,
            TooLarge => 13,
            InvalidTable => INVALID_TABLE,
            InvalidReplicationFactor => 17,
            InvalidRequiredAcks => 18,
            OffsetOutOfRange => 19,
            NoPrimaryKey => 20,
            RequestTimedOut => 25,
            NotEnoughReplicasAfterAppend => 28,
            NotEnoughReplicas => 29,
            OutOfOrderSequence => 31,
            InvalidTargetColumns => 35,
            PartitionNotExist => 36,
            InvalidConfig => 39,
            PartitionAlreadyExists => 42,
            InvalidPartition => 43,
            Unauthenticated => 46,
            PermissionDenied => 48,
            InvalidAlter => 56,
            DeletionDisabled => 57,
            // Fluss has no code for a bad request, and its clients retry those for a corrupt record.
            _ => -1,
        };
        Self { code, message: Some(error.message) }
    }
}

/// Later versions of PutKv know more exact codes for push-back.
pub fn of_write(error: Error, version: i16, names_original: bool) -> Failure {
    match error.code {
        ErrorCode::HistoricalPartitionThrottled if names_original => refusal(HISTORICAL_THROTTLED, error),
        ErrorCode::Overloaded | ErrorCode::HistoricalPartitionThrottled if version >= 2 => refusal(BACKPRESSURE, error),
        _ => error.into(),
    }
}

pub fn of_fetch(error: Error) -> Failure {
    match (error.code, Failure::from(error.clone())) {
        // The Rust client gives up a fetch on these, though they pass.
        (ErrorCode::RequestTimedOut | ErrorCode::NotEnoughReplicas, _) => refusal(NOT_LEADER, error),
        // Scanners try again for ever on -1, and on any code that they do not know.
        (code, Failure { code: -1, .. }) if !code.is_retriable() => refusal(INVALID_TABLE, error),
        (_, failure) => failure,
    }
}

/// A bucket's code, message and value, as replies lay them out.
pub fn split<T>(answer: Answer<T>) -> (Option<i32>, Option<String>, Option<T>) {
    match answer {
        Ok(value) => (None, None, Some(value)),
        Err(Failure { code, message }) => (Some(code), message, None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_lasting_fetch_error_gets_a_code_that_scanners_pass_over() {
        let (passed_over, highest_known) = ([-1, 10, 11, 12, 21, 24, 26, 44], 57);
        for code in (1..100).map(ErrorCode::from_number).filter(|code| !code.is_retriable()) {
            let sent = of_fetch(Error::new(code, "cause")).code;
            assert!(!passed_over.contains(&sent) && sent <= highest_known, "{code:?} is sent as {sent}");
        }
    }
}
