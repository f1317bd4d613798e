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

/// A lease is renewed this many times while it lasts.
const RENEWALS: u32 = 4;
const PAUSE_MIN: Duration = Duration::from_millis(20);

/// How long a lease to ask for, and how often. A crash is waited out for as long as the lease, so it should be short,
/// but one that is shorter than the way to the coordinator and back is of no use.
pub struct Renewal {
    least: Duration,
    /// Of the last heartbeats. One that was slow says nothing of the way.
    round_trips: [Duration; RENEWALS as usize],
}

impl Renewal {
    pub fn new(least: Duration) -> Self {
        Self { least, round_trips: Default::default() }
    }

    pub fn note_round_trip(&mut self, time: Duration) {
        self.round_trips.rotate_right(1);
        self.round_trips[0] = time;
    }

    pub fn wanted(&self) -> Duration {
        self.least.max(self.round_trips.into_iter().min().unwrap_or_default() * RENEWALS)
    }

    /// From one heartbeat to the next. `longest` is what the session needs.
    pub fn pause(granted: Duration, longest: Duration) -> Duration {
        if granted.is_zero() { longest } else { longest.min((granted / RENEWALS).max(PAUSE_MIN)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lease_grows_only_while_every_heartbeat_is_slow() {
        let mut renewal = Renewal::new(Duration::from_millis(320));
        let wanted = [700, 150, 200, 150, 180, 2].map(|ms| {
            renewal.note_round_trip(Duration::from_millis(ms));
            renewal.wanted().as_millis()
        });
        assert_eq!(wanted, [320, 320, 320, 600, 600, 320]);
        let pause = |ms| Renewal::pause(Duration::from_millis(ms), Duration::from_millis(500)).as_millis();
        assert_eq!([0, 1, 320, 2400].map(pause), [500, 20, 80, 500]);
    }
}
