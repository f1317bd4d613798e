//! How much a server may unpack in order to compress it again. Rows compress better in a block than batch by batch, but
//! a busy server's batches are large already, and it would spend a fifth of its CPU to save 6% of the bytes.

use std::time::{Duration, Instant};

const BYTES_PER_SECOND: f64 = (8 << 20) as f64;
/// What a quiet server saves up.
const CREDIT_MAX: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Allowance {
    /// When the work so far will have been paid for.
    paid_at: Option<Instant>,
}

impl Allowance {
    pub fn has_credit(&self, now: Instant) -> bool {
        self.paid_at.is_none_or(|paid_at| paid_at < now + CREDIT_MAX)
    }

    pub fn spend(&mut self, size_bytes: usize, now: Instant) {
        let cost = Duration::from_secs_f64(size_bytes as f64 / BYTES_PER_SECOND);
        self.paid_at = Some(self.paid_at.map_or(now, |paid_at| paid_at.max(now)) + cost);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credit_runs_out_and_comes_back_but_does_not_pile_up() {
        let (mut allowance, began) = (Allowance::default(), Instant::now());
        allowance.spend(1, began);
        let later = |seconds: u64| began + Duration::from_secs(1000 + seconds);
        allowance.spend(150 << 20, later(0));
        assert!(allowance.has_credit(later(0)));
        allowance.spend(50 << 20, later(0));
        assert_eq!([4, 6].map(|seconds| allowance.has_credit(later(seconds))), [false, true]);
    }
}
