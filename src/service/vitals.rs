//! Measures the server and its replicas once a second, for its health and its heartbeats.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::sleep;

use super::hosted::Hosted;
use super::monitor::Monitor;
use super::scrub::Scrubber;
use crate::actors::health::HealthEvent;
use crate::actors::messages::Counts;
use crate::cluster::{Usage, Vitals};
use crate::model::{BucketId, Error};
use crate::runtime::allocator;
use crate::store::Disks;

const PERIOD: Duration = Duration::from_secs(1);
/// A rate covers between one and two of these.
const WINDOW: Duration = Duration::from_secs(5);
/// Flushes and compactions go on after the last write, so rows are still sized then, at pauses that double up to this.
const SIZING_PAUSE_MAX: Duration = Duration::from_secs(120);
const STORAGE_PAUSE: Duration = Duration::from_secs(10);
/// A snapshot is overdue after three intervals, but never sooner than this.
const OVERDUE_MIN: Duration = Duration::from_secs(20);

pub struct Gauger {
    pub hosted: Arc<Hosted>,
    pub monitor: Arc<Monitor>,
    pub scrubber: Arc<Scrubber>,
    pub snapshot_interval: Duration,
}

/// What is remembered of one replica.
struct Gauge {
    counts: Counts,
    /// The older comes first.
    marks: [(Instant, Counts); 2],
    changed_at: Instant,
    rows_bytes: u64,
    sized_at: Option<Instant>,
}

impl Gauge {
    fn new(now: Instant) -> Self {
        let counts = Counts::default();
        Self { counts, marks: [(now, counts); 2], changed_at: now, rows_bytes: 0, sized_at: None }
    }

    fn read(&mut self, counts: Counts, now: Instant, size_rows: impl FnOnce() -> u64) -> Usage {
        let stored = |counts: Counts| (counts.high_watermark, counts.has_rows_open);
        if stored(std::mem::replace(&mut self.counts, counts)) != stored(counts) {
            self.changed_at = now;
        }
        let pause_after = |at: Instant| at.saturating_duration_since(self.changed_at).clamp(WINDOW, SIZING_PAUSE_MAX);
        if self.sized_at.is_none_or(|at| now - at >= pause_after(at)) {
            (self.rows_bytes, self.sized_at) = (size_rows(), Some(now));
        }
        if now - self.marks[1].0 >= WINDOW {
            self.marks = [self.marks[1], (now, counts)];
        }
        let (since, before) = self.marks[0];
        let rate =
            |count: u64, before: u64| count.saturating_sub(before) as f64 / (now - since).max(PERIOD).as_secs_f64();
        Usage {
            log_bytes: counts.log_bytes,
            rows_bytes: self.rows_bytes,
            rows: counts.rows,
            high_watermark: counts.high_watermark,
            reads_per_second: rate(counts.reads, before.reads),
            writes_per_second: rate(counts.writes, before.writes),
        }
    }
}

/// It blocks.
fn read_all(
    gauges: &mut HashMap<BucketId, Gauge>,
    counts: Vec<(BucketId, Counts)>,
    disks: &Disks,
) -> HashMap<BucketId, Usage> {
    let now = Instant::now();
    let mut read =
        |id, counts| gauges.entry(id).or_insert_with(|| Gauge::new(now)).read(counts, now, || disks.rows_bytes(id));
    let usage: HashMap<_, _> = counts.into_iter().map(|(id, counts)| (id, read(id, counts))).collect();
    gauges.retain(|id, _| usage.contains_key(id));
    usage
}

impl Gauger {
    pub async fn run(self) {
        let (storage_failure, mut gauges) = (watch::Sender::new(None), HashMap::new());
        let watch_storage = async {
            loop {
                sleep(STORAGE_PAUSE).await;
                storage_failure.send_replace(self.hosted.remote.check_reach().await.err());
            }
        };
        let measure = async {
            loop {
                let (counts, disks) =
                    (self.hosted.registry.each(|id, listing| (id, listing.counts)), self.hosted.disks.clone());
                let mut lent = std::mem::take(&mut gauges);
                let read = move || (read_all(&mut lent, counts, &disks), lent);
                let usage;
                (usage, gauges) = tokio::task::spawn_blocking(read).await.unwrap_or_default();
                let vitals = self.vitals(storage_failure.borrow().as_ref());
                self.monitor.health.do_send(HealthEvent::Measured(Arc::new(vitals), usage));
                sleep(PERIOD).await;
            }
        };
        let free_memory = async {
            loop {
                sleep(5 * PERIOD).await;
                self.hosted.uploader.free_spare_memory();
                self.hosted.kept.forget_idle();
            }
        };
        tokio::join!(watch_storage, measure, free_memory);
    }

    fn vitals(&self, storage_failure: Option<&Error>) -> Vitals {
        let (disk, mut troubles) = (&self.hosted.disks.disk, self.scrubber.troubles());
        troubles.extend(storage_failure.map(|failure| format!("remote storage cannot be reached ({failure})")));
        let upload_failure = self.hosted.uploader.failure().filter(|_| storage_failure.is_none());
        troubles.extend(
            upload_failure.map(|failure| format!("changes are not uploaded, so logs are not trimmed ({failure})")),
        );
        if self.monitor.worst_backlog().1 > OVERDUE_MIN.max(3 * self.snapshot_interval) {
            troubles.push("snapshots are overdue, so logs are not trimmed; the server's log says why".into());
        }
        Vitals {
            disk_free_bytes: disk.free_bytes(),
            disk_total_bytes: disk.total_bytes(),
            disk_min_free_bytes: disk.min_free_bytes(),
            memory_resident_bytes: allocator::resident_bytes(),
            memory_budget_bytes: self.hosted.budget.total_bytes as u64,
            lake_lags: self.monitor.tierings.lags(),
            troubles,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_follows_the_last_seconds_and_idle_rows_are_seldom_sized() {
        let (start, mut sizings) = (Instant::now(), Vec::new());
        let mut gauge = Gauge::new(start);
        let rates = Vec::from_iter((0..400u64).map(|second| {
            let counts = Counts { writes: 100 * second.min(20), high_watermark: second.min(20), ..Counts::default() };
            let size_rows = || (sizings.push(second), 0).1;
            gauge.read(counts, start + Duration::from_secs(second), size_rows).writes_per_second
        }));
        assert_eq!([rates[3], rates[20], rates[25]], [100.0, 100.0, 0.0]);
        assert_eq!(sizings, [0, 5, 10, 15, 20, 25, 30, 40, 60, 100, 180, 300]);
    }
}
