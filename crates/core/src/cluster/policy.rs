//! The settings that the active coordinator goes by.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub session_timeout: Duration,
    pub leaders_return: bool,
    pub moves_at_once: usize,
    pub offline_retry: Duration,
    /// How long a server may be down before its replicas are rebuilt elsewhere.
    pub replace_after: Option<Duration>,
    /// Whether a new server starts a rebalance.
    pub fills_new_servers: bool,
}

impl Policy {
    pub fn heartbeat_interval(&self) -> Duration {
        self.session_timeout / 6
    }

    /// It ends well before the session can, whatever the two clocks' speeds.
    pub fn longest_lease(&self) -> Duration {
        self.session_timeout.mul_f64(0.8)
    }
}
