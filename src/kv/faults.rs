//! RocksDB's errors as faults. This is the only place that reads their text.

use rocksdb::ErrorKind;
use tabletd_core::{Fault, FaultKind};

use crate::model::{Error, ErrorCode};

pub fn classify(error: rocksdb::Error) -> Fault {
    let (kind, code) = match error.kind() {
        ErrorKind::Corruption => (FaultKind::RowsCorrupt, ErrorCode::Damaged),
        ErrorKind::Incomplete | ErrorKind::TryAgain => (FaultKind::RowsStalled, ErrorCode::Overloaded),
        _ if error.as_ref().contains("No space left") => (FaultKind::NoSpace, ErrorCode::DiskFull),
        _ => (FaultKind::Other, ErrorCode::Storage),
    };
    Fault::new(kind, Error::new(code, format!("RocksDB: {error}")))
}

pub(super) fn classify_open(error: rocksdb::Error) -> Fault {
    let lacks_a_file = error.as_ref().contains("No such file");
    let fault = classify(error);
    if lacks_a_file { Fault::new(FaultKind::RowsCorrupt, fault.cause) } else { fault }
}

/// After an I/O error, RocksDB takes no writes until it is reopened. It gets over a full disk by itself.
pub(super) fn classify_write(error: rocksdb::Error) -> Fault {
    match classify(error) {
        Fault { kind: FaultKind::Other, cause } => Fault::new(FaultKind::RowsStopped, cause),
        fault => fault,
    }
}
