use std::fmt::Display;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! error_codes {
    ($($(#[$doc:meta])* $name:ident = $number:literal,)*) => {
        /// What went wrong. The numbers are those of `ErrorCode` in the proto.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum ErrorCode { $($(#[$doc])* $name = $number,)* }

        impl ErrorCode {
            #[doc(hidden)]
            pub fn from_number(number: i32) -> Self {
                match number {
                    $($number => Self::$name,)*
                    _ => Self::Internal,
                }
            }
        }
    };
}

error_codes! {
    Internal = 1,
    InvalidRequest = 2,
    /// A value does not fit its column, or a batch is malformed.
    InvalidRecord = 3,
    TooLarge = 4,
    InvalidTable = 5,
    InvalidConfig = 6,
    InvalidPartition = 7,
    InvalidTargetColumns = 8,
    InvalidRequiredAcks = 9,
    InvalidReplicationFactor = 10,
    DatabaseNotExist = 11,
    DatabaseAlreadyExists = 12,
    DatabaseNotEmpty = 13,
    TableNotExist = 14,
    TableAlreadyExists = 15,
    PartitionNotExist = 16,
    PartitionAlreadyExists = 17,
    SchemaNotExist = 18,
    DeletionDisabled = 19,
    OffsetOutOfRange = 20,
    OutOfOrderSequence = 21,
    /// Nothing was written. Refresh metadata and resend.
    NotLeaderOrFollower = 22,
    UnknownTableOrBucket = 23,
    /// Nothing was written.
    NotEnoughReplicas = 24,
    /// The batch is in the log. Resend it with the same sequence.
    NotEnoughReplicasAfterAppend = 25,
    /// The outcome is unknown. Resend with the same sequence.
    RequestTimedOut = 26,
    /// Nothing was written. Back off and resend.
    Overloaded = 27,
    /// Nothing was written. Writes resume when space is freed.
    DiskFull = 28,
    Storage = 29,
    /// Stored data failed a checksum.
    Damaged = 30,
    /// The peer could not be reached or is stopping. The outcome is unknown.
    Unavailable = 31,
    NotCoordinator = 32,
    InvalidCoordinator = 33,
    FencedLeaderEpoch = 34,
    InvalidUpdateVersion = 35,
    IneligibleReplica = 36,
    UnknownSession = 37,
    DuplicateServer = 38,
    InconsistentClusterId = 39,
    DuplicateVoter = 40,
    VoterNotFound = 41,
    UnsupportedVersion = 42,
    /// The request needs a key, and this is a log table.
    NoPrimaryKey = 43,
    InvalidAlter = 44,
    /// Nothing was written. Back off and resend.
    HistoricalPartitionThrottled = 45,
    /// The login is missing or wrong.
    Unauthenticated = 46,
    PermissionDenied = 47,
    /// The row was not written.
    ConditionFailed = 48,
    /// Given up as a whole: an atomic write for another row's sake, or a scan that has lost its moment.
    Aborted = 49,
}

impl ErrorCode {
    /// Whether the same request may succeed later.
    pub fn is_retriable(self) -> bool {
        use ErrorCode::*;
        matches!(
            self,
            NotLeaderOrFollower
                | UnknownTableOrBucket
                | NotEnoughReplicas
                | NotEnoughReplicasAfterAppend
                | RequestTimedOut
                | Overloaded
                | HistoricalPartitionThrottled
                | DiskFull
                | Storage
                | Damaged
                | Unavailable
                | NotCoordinator
                | FencedLeaderEpoch
        )
    }
}

/// A failure: a code for programs and a message for people.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
#[non_exhaustive]
pub struct Error {
    pub code: ErrorCode,
    pub message: String,
}

impl Error {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    /// Says where the failure happened, keeping its code.
    #[doc(hidden)]
    pub fn context(self, place: impl Display) -> Self {
        Self::new(self.code, format!("{place}: {}", self.message))
    }

    #[doc(hidden)]
    pub fn with_code(self, code: ErrorCode) -> Self {
        Self { code, ..self }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        use std::io::ErrorKind::{QuotaExceeded, StorageFull};
        let full = matches!(error.kind(), StorageFull | QuotaExceeded);
        Self::new(if full { ErrorCode::DiskFull } else { ErrorCode::Storage }, error.to_string())
    }
}

/// Names the file in an I/O error.
pub trait IoContext<T> {
    fn at(self, path: &std::path::Path) -> Result<T>;
}

impl<T> IoContext<T> for std::io::Result<T> {
    fn at(self, path: &std::path::Path) -> Result<T> {
        self.map_err(|error| Error::from(error).context(path.display()))
    }
}

#[macro_export]
macro_rules! error {
    ($code:ident, $($message:tt)+) => {
        $crate::model::Error::new($crate::model::ErrorCode::$code, format!($($message)+))
    };
}

#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::model::error!($($error)+)) };
}
