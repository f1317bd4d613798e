//! Errors as gRPC statuses, and back.

use tonic::{Code, Status};

use crate::model::{Error, ErrorCode};

/// The metadata key of our error code.
pub const ERROR_KEY: &str = "tabletd-error";

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        use ErrorCode::*;
        let code = match error.code {
            Internal => Code::Internal,
            DatabaseNotExist | TableNotExist | PartitionNotExist | SchemaNotExist | VoterNotFound => Code::NotFound,
            DatabaseAlreadyExists | TableAlreadyExists | PartitionAlreadyExists | DuplicateServer | DuplicateVoter => {
                Code::AlreadyExists
            }
            InvalidRequest | InvalidRecord | InvalidTable | InvalidConfig | InvalidPartition | InvalidTargetColumns
            | InvalidRequiredAcks | InvalidAlter => Code::InvalidArgument,
            TooLarge | OffsetOutOfRange => Code::OutOfRange,
            Aborted => Code::Aborted,
            Unauthenticated => Code::Unauthenticated,
            PermissionDenied => Code::PermissionDenied,
            Overloaded | DiskFull | HistoricalPartitionThrottled => Code::ResourceExhausted,
            RequestTimedOut => Code::DeadlineExceeded,
            code if code.is_retriable() => Code::Unavailable,
            _ => Code::FailedPrecondition,
        };
        // The message travels in a header, and those are limited.
        let mut status = Status::new(code, &error.message[..error.message.floor_char_boundary(2000)]);
        status.metadata_mut().insert(ERROR_KEY, (error.code as i32).into());
        status
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let own = status.metadata().get(ERROR_KEY).and_then(|number| number.to_str().ok()?.parse().ok());
        let code = own.map(ErrorCode::from_number).unwrap_or(match status.code() {
            Code::OutOfRange => ErrorCode::TooLarge,
            Code::InvalidArgument => ErrorCode::InvalidRequest,
            Code::Unimplemented => ErrorCode::UnsupportedVersion,
            Code::DeadlineExceeded => ErrorCode::RequestTimedOut,
            Code::Unauthenticated => ErrorCode::Unauthenticated,
            Code::PermissionDenied => ErrorCode::PermissionDenied,
            _ => ErrorCode::Unavailable,
        });
        let root_cause = std::iter::successors(std::error::Error::source(&status), |cause| cause.source()).last();
        Self::new(code, root_cause.map_or_else(|| status.message().into(), ToString::to_string))
    }
}
