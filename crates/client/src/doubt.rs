//! Several codes promise that nothing was written, and callers resend on their word. A refusal speaks only of its own
//! attempt, so a write that was tried more than once must not simply pass on the last.

use crate::model::{Error, ErrorCode};

/// Whether an attempt that failed so may have been applied, or may yet be.
pub(super) fn leaves_doubt(error: &Error) -> bool {
    use ErrorCode::{NotEnoughReplicasAfterAppend, RequestTimedOut, Storage, Unavailable};
    matches!(error.code, NotEnoughReplicasAfterAppend | RequestTimedOut | Storage | Unavailable)
}

/// The last failure of a write, when another of its attempts may have been applied.
pub(super) fn with_doubt(last: Error) -> Error {
    if leaves_doubt(&last) {
        return last;
    }
    let code = if last.code.is_retriable() { ErrorCode::RequestTimedOut } else { last.code };
    Error::new(code, format!("{}; another attempt may have been written", last.message))
}

/// A failure after the write was decided. Any other code would tell the caller that nothing was written.
pub fn unanswered(cause: Error) -> Error {
    Error::new(ErrorCode::RequestTimedOut, format!("the write was decided, but cannot be answered: {cause}"))
}
