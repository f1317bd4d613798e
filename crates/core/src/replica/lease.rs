use std::time::{Duration, Instant};

use crate::model::{Safeguard, SessionId};

/// A server's session, and how long the coordinator has promised not to replace its leaders.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lease {
    /// Zero while there is none.
    pub session: SessionId,
    pub until: Option<Instant>,
}

impl Lease {
    /// It counts from when the heartbeat was sent, since the coordinator counts from a later time.
    pub fn renew(&mut self, sent_at: Instant, granted: Duration) {
        self.until = Some(sent_at + granted);
    }

    /// A new session gives no lease on a bucket that was led under an earlier one.
    pub fn covers(&self, leader_session: SessionId, now: Instant) -> bool {
        (self.session == leader_session && self.until.is_some_and(|until| now < until))
            || Safeguard::ReadConfirmation.is_off()
    }
}
