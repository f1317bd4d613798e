//! Callers, each with a connection of its own and one call in flight.

use std::time::{Duration, Instant};

use rand::prelude::*;
use rand_distr::Zipf;

use crate::rows::Rows;
use crate::system::{Door, Session, System};
use crate::usage::wait_until_quiet;

pub const BATCH: usize = 256;
const CALLERS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Verb {
    Upsert,
    Lookup,
    /// Each call is one or the other, by the toss of a coin.
    Mixed,
    Append,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shape {
    Uniform,
    /// Zipf's law with exponent 0.99, over each caller's keys.
    Skewed,
    /// Uniform, one key a call, from 50 callers.
    Single,
    /// Uniform, at a fixed rate.
    Paced,
}

pub struct Sample {
    pub keys: usize,
    pub keys_per_second: f64,
    pub cpu_microseconds_per_key: f64,
    pub p50_milliseconds: f64,
    pub p99_milliseconds: f64,
}

/// A server's callers share one thread. RocksDB has no threads of its own for them, so it gets one caller for each bucket.
fn each_caller<T: Send>(
    door: &Door,
    rows: &Rows,
    callers: usize,
    call: impl AsyncFn(Session, &[u32]) -> T + Sync,
) -> Vec<T> {
    let run = async |caller, callers| {
        let (bucket, ids) = rows.share(caller, callers);
        call(door.open(bucket).await, ids).await
    };
    let Door::RocksDB(buckets) = door else {
        let all = futures::stream::FuturesUnordered::from_iter((0..callers).map(|caller| run(caller, callers)));
        return crate::block_on(futures::StreamExt::collect(all));
    };
    std::thread::scope(|scope| {
        let (run, count) = (&run, buckets.len());
        let threads = Vec::from_iter((0..count).map(|caller| scope.spawn(move || crate::block_on(run(caller, count)))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn fill(door: &Door, rows: &Rows) {
    each_caller(door, rows, CALLERS, async |mut session, ids| {
        for ids in ids.chunks(BATCH) {
            session.put(rows, ids).await;
        }
    });
}

pub fn check(door: &Door, rows: &Rows) {
    let counts = each_caller(door, rows, CALLERS, async |mut session, ids| {
        // In key order, which is quicker when they are not cached.
        let (mut ids, mut scratch, mut right) = (ids.to_vec(), Vec::new(), 0);
        ids.sort_by_key(|id| id.swap_bytes());
        for ids in ids.chunks(BATCH) {
            session
                .get(rows, ids, |id, found| right += usize::from(rows.is_last_written(id, found, &mut scratch)))
                .await;
        }
        right
    });
    let count = rows.buckets.iter().map(Vec::len).sum::<usize>();
    assert_eq!(counts.iter().sum::<usize>(), count, "rows are not what was last written");
}

pub fn read_each_once(system: &System, rows: &Rows) -> Sample {
    timed(system, || {
        each_caller(&system.door(), rows, CALLERS, async |mut session, ids| {
            for ids in ids.chunks(BATCH) {
                session.get(rows, ids, |_, row| assert_eq!(row.len(), rows.row_bytes)).await;
            }
        });
        (rows.buckets.iter().map(Vec::len).sum(), Vec::new())
    })
}

/// With a `rate`, a call that an earlier one has held up is timed from when it was due.
pub fn measure(system: &System, rows: &Rows, verb: Verb, shape: Shape, rate: Option<f64>, time: Duration) -> Sample {
    let (callers, batch) = if shape == Shape::Single { (50, 1) } else { (CALLERS, BATCH) };
    let (period, began) = (rate.map(|rate| Duration::from_secs_f64((callers * batch) as f64 / rate)), Instant::now());
    let call = async |mut session: Session, own: &[u32]| {
        let (mut random, skew) = (SmallRng::from_rng(&mut rand::rng()), Zipf::new(own.len() as f64, 0.99).unwrap());
        let (mut latencies, mut ids) = (Vec::new(), vec![0; batch]);
        let mut due = Instant::now() + period.unwrap_or_default().mul_f64(random.random());
        while began.elapsed() < time {
            ids.fill_with(|| match shape {
                Shape::Skewed => own[skew.sample(&mut random) as usize - 1],
                _ => own[random.random_range(0..own.len())],
            });
            let mut start = due;
            if period.is_none() || Instant::now() < due {
                if period.is_some() {
                    tokio::time::sleep_until(due.into()).await;
                }
                start = Instant::now();
            }
            match verb {
                Verb::Upsert => session.put(rows, &ids).await,
                Verb::Mixed if random.random() => session.put(rows, &ids).await,
                Verb::Append => session.append(rows, &ids).await,
                _ => session.get(rows, &ids, |_, row| assert_eq!(row.len(), rows.row_bytes)).await,
            }
            latencies.push(start.elapsed());
            due += period.unwrap_or_default();
        }
        latencies
    };
    let cpu_before = system.cpu_seconds();
    let sample = timed(system, || {
        let latencies = each_caller(&system.door(), rows, callers, call).concat();
        (latencies.len() * batch, latencies)
    });
    if verb == Verb::Lookup {
        return sample;
    }
    // The compactions that it has left behind are part of its cost, and must not slow the next system.
    wait_until_quiet(&system.pids());
    Sample { cpu_microseconds_per_key: (system.cpu_seconds() - cpu_before) * 1e6 / sample.keys as f64, ..sample }
}

/// `work` gives the number of keys, and the calls' latencies if they matter.
pub fn timed(system: &System, work: impl FnOnce() -> (usize, Vec<Duration>)) -> Sample {
    let (began, cpu_before) = (Instant::now(), system.cpu_seconds());
    let (keys, mut latencies) = work();
    let (elapsed, cpu_seconds) = (began.elapsed(), system.cpu_seconds() - cpu_before);
    latencies.sort();
    let milliseconds = |percent: usize| {
        latencies.get(latencies.len() * percent / 100).map_or(f64::NAN, |wait| wait.as_secs_f64() * 1e3)
    };
    Sample {
        keys,
        keys_per_second: keys as f64 / elapsed.as_secs_f64(),
        cpu_microseconds_per_key: cpu_seconds * 1e6 / keys as f64,
        p50_milliseconds: milliseconds(50),
        p99_milliseconds: milliseconds(99),
    }
}
