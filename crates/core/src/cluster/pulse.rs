//! What the active coordinator has heard of one session, and whether that session is over.
//!
//! Silence takes the whole session timeout. A port that refuses connections is a sign of a crash, but no proof: a
//! firewall does the same. So that ends a session only once its server can no longer rely on any lease.

use std::time::{Duration, Instant};

use crate::model::Safeguard;

/// For clocks that run at different speeds.
const LEASE_MARGIN: f64 = 1.1;
const DIAL_PAUSE: Duration = Duration::from_millis(50);

pub(super) struct Pulse {
    heard_at: Instant,
    /// Of every lease that it has been granted, by anyone.
    leases_end_at: Instant,
    /// From then on a heartbeat is overdue.
    dial_at: Instant,
    /// Since its last heartbeat.
    has_refused: bool,
}

impl Pulse {
    /// `inherited_lease` is the longest that an earlier coordinator may have granted.
    pub fn new(now: Instant, inherited_lease: Duration) -> Self {
        let leases_end_at = now + inherited_lease.mul_f64(LEASE_MARGIN);
        Self { heard_at: now, leases_end_at, dial_at: now + inherited_lease / 2 + DIAL_PAUSE, has_refused: false }
    }

    pub fn on_heartbeat(&mut self, now: Instant, granted: Duration) {
        self.leases_end_at = self.leases_end_at.max(now + granted.mul_f64(LEASE_MARGIN));
        (self.heard_at, self.dial_at, self.has_refused) = (now, now + granted / 2, false);
    }

    /// This process was stopped, so the silence says nothing.
    pub fn on_stall(&mut self, now: Instant) {
        (self.heard_at, self.has_refused) = (now, false);
    }

    pub fn on_refusal(&mut self) {
        self.has_refused = true;
    }

    /// Says whether to try its port now.
    pub fn take_dial(&mut self, now: Instant) -> bool {
        let is_due = !self.has_refused && now >= self.dial_at;
        if is_due {
            self.dial_at = now + DIAL_PAUSE;
        }
        is_due
    }

    pub fn has_ended(&self, now: Instant, timeout: Duration) -> bool {
        now - self.heard_at > timeout
            || (self.has_refused && (now > self.leases_end_at || Safeguard::LeaseAwaited.is_off()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When it ends after these heartbeats, each with its lease, if its port refuses at `refusal_ms`.
    fn end_ms(inherited_ms: u64, heartbeats: &[(u64, u64)], refusal_ms: Option<u64>) -> u64 {
        let (start, ms) = (Instant::now(), Duration::from_millis);
        let mut pulse = Pulse::new(start, ms(inherited_ms));
        let has_ended = |time: &u64| {
            for (_, lease) in heartbeats.iter().filter(|(at, _)| at == time) {
                pulse.on_heartbeat(start + ms(*time), ms(*lease));
            }
            if refusal_ms == Some(*time) {
                pulse.on_refusal();
            }
            pulse.has_ended(start + ms(*time), ms(3000))
        };
        (5..10_000).step_by(10).find(has_ended).unwrap()
    }

    #[test]
    fn a_refusal_waits_for_every_lease_and_silence_for_the_timeout() {
        assert_eq!(end_ms(0, &[(105, 320)], Some(275)), 465);
        assert_eq!(end_ms(0, &[(105, 320)], None), 3115);
        assert_eq!(end_ms(0, &[(105, 1010), (205, 320)], Some(375)), 1225, "the shorter one may not have arrived");
        assert_eq!(end_ms(2400, &[(105, 320)], Some(275)), 2645, "nor may any of this coordinator's");
        assert_eq!(end_ms(0, &[(105, 320), (305, 320)], Some(275)), 3315, "it has shown that it lives");
    }
}
