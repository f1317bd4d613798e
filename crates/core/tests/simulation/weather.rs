//! How often each small mishap strikes, in percent.

use std::cell::Cell;

use crate::runtime::{Millis, percent, pick, within};

/// The default is fair.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    pub drops: u64,
    pub delays: u64,
    pub slow_work: u64,
    /// A job fails in a way that passes.
    pub failed_jobs: u64,
    /// A read misses the caches.
    pub cold_reads: u64,
    pub stalls: u64,
}

thread_local! {
    static WEATHER: Cell<Weather> = Cell::default();
}

impl Weather {
    pub fn random() -> Self {
        Self {
            drops: pick(&[0, 0, 0, 2, 8]),
            delays: pick(&[0, 0, 3, 15]),
            slow_work: pick(&[0, 0, 5, 25]),
            failed_jobs: pick(&[0, 0, 0, 10]),
            cold_reads: pick(&[0, 20, 70]),
            stalls: pick(&[0, 0, 10]),
        }
    }

    pub fn set(self) {
        WEATHER.set(self);
    }
}

pub fn strikes(mishap: fn(Weather) -> u64) -> bool {
    percent(mishap(WEATHER.get()))
}

/// For a disk, remote storage or a round of Raft.
pub fn work_time() -> Millis {
    within(1..if strikes(|weather| weather.slow_work) { 400 } else { 6 })
}

pub fn transit_time() -> Millis {
    within(1..if strikes(|weather| weather.delays) { pick(&[100, 500, 2500]) } else { 5 })
}
