//! Rows that no cache has yet, and a disk that is slow to give them.

use std::time::{Duration, Instant};

use rand::prelude::*;
use serde_json::json;

use crate::load::{self, Shape, Verb};
use crate::report::{Report, Work};
use crate::rows::Rows;
use crate::system::{Door, Name, Pages, Setup, System};
use crate::usage::wait_until_quiet;
use crate::{REPEATS, fluss_client};

pub const QUIET_P99: &str = "p99 of a cached table, quiet, ms";
pub const BUSY_P99: &str = "p99 of a cached table, beside reads from a slow disk, ms";

/// Each key of a new table is read once, in another order than it was written in.
pub fn first_reads(report: &mut Report, names: &[Name]) {
    for &name in names {
        let once = |_| {
            let (system, mut rows) = (System::start(name, Setup::CACHED), Setup::CACHED.rows());
            load::fill(&system.door(), &rows);
            wait_until_quiet(&system.pids());
            rows.buckets.iter_mut().for_each(|ids| ids.shuffle(&mut rand::rng()));
            let sample = system.with_pages(Pages::Cached, || load::read_each_once(&system, &rows));
            load::check(&system.door(), &rows);
            sample
        };
        report.note_samples(Work::FirstReads, name, (0..REPEATS).map(once).collect());
    }
}

/// Of a caller who looks one key up every millisecond.
fn p99_milliseconds(door: &Door, rows: &Rows, time: Duration) -> f64 {
    crate::block_on(async {
        let (mut session, mut waits, began) = (door.open(0).await, Vec::new(), Instant::now());
        while began.elapsed() < time {
            let (id, asked) = (*rows.buckets[0].choose(&mut rand::rng()).unwrap(), Instant::now());
            session.get(rows, &[id], |_, row| assert_eq!(row.len(), rows.row_bytes)).await;
            waits.push(asked.elapsed());
            std::thread::sleep(Duration::from_millis(1));
        }
        waits.sort();
        waits[waits.len() * 99 / 100].as_secs_f64() * 1e3
    })
}

/// A millisecond is added to each read of a table file, which only tabletd's test harness can do.
pub fn slow_disk(report: &mut Report) {
    let (setup, time) = (Setup::SLOW, Duration::from_secs(2));
    let (mut system, rows, cached_rows) = (System::start(Name::Always, setup), setup.rows(), Rows::new(1000, 100, 1));
    load::fill(&system.door(), &rows);
    wait_until_quiet(&system.pids());
    let Door::Fluss(servers, _) = system.door() else { unreachable!("it is tabletd") };
    crate::block_on(fluss_client::create_table(
        &servers[0],
        "cached",
        1,
        true,
        json!({"table.replication.factor": "1"}),
    ));
    let cached = Door::Fluss(servers, "cached");
    let (mut quiet, mut busy) = (Vec::new(), Vec::new());
    for verb in [Verb::Lookup, Verb::Upsert] {
        for shape in [Shape::Uniform, Shape::Single] {
            let mut once = |_| {
                system.restart_with_slow_reads();
                load::fill(&cached, &cached_rows);
                load::check(&cached, &cached_rows);
                quiet.push(p99_milliseconds(&cached, &cached_rows, time / 2));
                std::thread::scope(|scope| {
                    let watcher = scope.spawn(|| p99_milliseconds(&cached, &cached_rows, time));
                    let sample = load::measure(&system, &rows, verb, shape, None, time);
                    busy.push(watcher.join().unwrap());
                    sample
                })
            };
            report.note_samples(Work::Steady(setup, verb, shape), Name::Always, (0..REPEATS).map(&mut once).collect());
        }
    }
    report.note_figure(Name::Always, QUIET_P99, quiet);
    report.note_figure(Name::Always, BUSY_P99, busy);
    system.end_slow_reads();
    load::check(&system.door(), &rows);
}
