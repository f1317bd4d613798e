//! Rows of 1 KB, and a steady writer of them.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tabletd::{TableClient, Value};
use tabletd_harness::usage::Spread;
use tabletd_harness::wait_until;

pub const ROW_BYTES: usize = 1000;

/// Random, so that it does not compress.
pub fn row(id: usize) -> [Value; 2] {
    let mut payload = vec![0; ROW_BYTES];
    rand::fill(&mut payload[..]);
    [Value::Int(id as i64), Value::Bytes(payload)]
}

/// Writes 16 rows every 5 ms, and notes when each write is acknowledged.
pub struct Load {
    acknowledged: Arc<Mutex<Vec<Instant>>>,
    stop: Arc<AtomicBool>,
    task: tokio::task::JoinHandle<()>,
}

impl Load {
    pub fn start(table: &TableClient, keys: usize) -> Self {
        let (acknowledged, stop, mut writer) =
            (Arc::new(Mutex::new(vec![Instant::now()])), Arc::<AtomicBool>::default(), table.writer());
        let (times, stopped) = (acknowledged.clone(), stop.clone());
        let task = tokio::spawn(async move {
            while !stopped.load(SeqCst) {
                for _ in 0..16 {
                    writer.upsert(&row(rand::random_range(0..keys))).await.unwrap();
                }
                writer.flush().await.unwrap();
                times.lock().unwrap().push(Instant::now());
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        });
        Self { acknowledged, stop, task }
    }

    /// The longest time without an acknowledgement, from before `fault` until writes flow again.
    pub fn longest_pause(&self, fault: impl FnOnce()) -> f64 {
        let count = || self.acknowledged.lock().unwrap().len();
        let before = count() - 1;
        fault();
        let after = count();
        wait_until("writes to flow", || count() > after + 50);
        self.acknowledged.lock().unwrap()[before..]
            .windows(2)
            .map(|pair| (pair[1] - pair[0]).as_secs_f64())
            .fold(0.0, f64::max)
    }

    pub async fn stop(self) {
        self.stop.store(true, SeqCst);
        self.task.await.unwrap();
    }
}

pub fn median(seconds: Vec<f64>) -> String {
    format!("{:.3} s", Spread::from_iter(seconds))
}
