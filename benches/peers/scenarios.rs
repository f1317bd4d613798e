//! What is measured.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rand::prelude::*;

use crate::load::{self, Shape, Verb};
use crate::report::Report;
use crate::rows::Rows;
use crate::system::{Name, Session, System};
use crate::usage::{mebibytes, wait_long, wait_until_quiet};

const REPEATS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Table {
    pub million_keys: u32,
    pub replicas: usize,
}

/// The systems all run, and take turns to be measured, so that a slow minute of the machine hits them alike.
pub fn throughput(report: &mut Report, table: Table, names: &[Name], shapes: &[Shape]) {
    let (buckets, fits_caches) = (crate::cores().next_multiple_of(table.replicas), table.million_keys == 1);
    let prepare = |&name: &Name| {
        let system = System::start(name, table.replicas, buckets, false);
        let rows = Rows::new(table.million_keys * 1_000_000, 100, buckets);
        load::fill(&system.door(), &rows);
        if fits_caches {
            load::check(&system.door(), &rows);
        }
        wait_until_quiet(&system.pids());
        (name, system, rows)
    };
    let systems = Vec::from_iter(names.iter().map(prepare));
    for (verb, &shape) in [Verb::Upsert, Verb::Lookup].iter().flat_map(|verb| shapes.iter().map(|shape| (*verb, shape)))
    {
        let rate = report.peak_of_fluss(table, verb).filter(|_| shape == Shape::Paced).map(|peak| peak / 2.0);
        let takes_part = |name: Name| match shape {
            Shape::Uniform | Shape::Skewed => true,
            Shape::Single => name != Name::RocksDB,
            Shape::Paced => name != Name::RocksDB && rate.is_some(),
        };
        let mut entrants =
            Vec::from_iter(systems.iter().filter(|(name, ..)| takes_part(*name)).map(|s| (s, Vec::new())));
        // Long enough for flushes and compactions to take their share.
        let seconds = if (verb, shape) == (Verb::Upsert, Shape::Uniform) { 5 } else { 2 };
        // The first round is for the JVM's compiler and for the caches.
        for round in 0..=if fits_caches { 5 } else { REPEATS } {
            for ((name, system, rows), samples) in &mut entrants {
                let compiles = (round, *name) == (0, Name::Fluss) && matches!(shape, Shape::Uniform | Shape::Single);
                let time = Duration::from_secs(if compiles { 10 } else { seconds });
                if !fits_caches {
                    system.read_rows_into_page_cache();
                }
                samples.extend(Some(load::measure(system, rows, verb, shape, rate, time)).filter(|_| round > 0));
            }
        }
        entrants.into_iter().for_each(|((name, ..), samples)| report.note_samples(table, *name, verb, shape, samples));
    }
    for (name, system, rows) in &systems {
        system.read_rows_into_page_cache();
        load::check(&system.door(), rows);
        if *name != Name::RocksDB {
            let peaks = system.pids().into_iter().take(table.replicas).map(|pid| mebibytes(pid, "VmHWM"));
            report.note_peak_memory(table, *name, peaks.fold(0.0, f64::max));
        }
    }
}

/// From the first process's start, with no files, to the first acknowledged write; and the memory once it is idle.
pub fn start(report: &mut Report, name: Name) {
    let rows = Rows::new(1, 100, 1);
    let once = |_| {
        let began = Instant::now();
        let system = System::start(name, 1, 1, false);
        crate::block_on(async { system.door().open(0).await.put(&rows, &[0]).await });
        let seconds = began.elapsed().as_secs_f64();
        wait_until_quiet(&system.pids());
        [seconds, system.mebibytes("Pss"), system.mebibytes("RssAnon")]
    };
    let runs = Vec::from_iter((0..5).map(once));
    for (index, what) in
        ["Start to first write, s", "Idle memory, MiB", "The same without code, MiB"].iter().enumerate()
    {
        report.note_figure(name, what, runs.iter().map(|run| run[index]).collect());
    }
}

/// The longest wait of a caller who writes 16 rows every 5 ms to one bucket of 2 GB, while its leader gets SIGTERM.
pub fn stop(report: &mut Report, name: Name) {
    let (mut system, rows) = (System::start(name, 3, 1, true), Rows::new(2_000_000, 1000, 1));
    let door = system.door();
    load::fill(&door, &rows);
    wait_until_quiet(&system.pids());
    let (waits, leader, done) = (Mutex::new(Vec::new()), AtomicI32::new(0), AtomicBool::new(false));
    let write = async || {
        let mut session = door.open(0).await;
        while !done.load(SeqCst) {
            let (ids, began) =
                (Vec::from_iter(rows.buckets[0].choose_multiple(&mut rand::rng(), 16).copied()), Instant::now());
            session.put(&rows, &ids).await;
            let Session::Fluss(session) = &session else { panic!("it has no replicas") };
            leader.store(session.leader, SeqCst);
            waits.lock().unwrap().push(began.elapsed().as_secs_f64());
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let count = || waits.lock().unwrap().len();
    let wait_for_writes = || {
        let before = count();
        wait_long("writes to flow", || count() > before + 200);
    };
    let pauses = std::thread::scope(|scope| {
        scope.spawn(|| crate::block_on(write()));
        let _done = StopOnDrop(&done);
        let once = |_| {
            system.prepare_for_failover();
            wait_for_writes();
            let (first, mut longest) = (count(), 0.0);
            system.bounce(leader.load(SeqCst), || {
                wait_for_writes();
                longest = waits.lock().unwrap()[first..].iter().copied().fold(0.0, f64::max);
            });
            longest
        };
        (0..REPEATS).map(once).collect()
    });
    report.note_figure(name, "Write pause at SIGTERM, s", pauses);
    system.read_rows_into_page_cache();
    let wrong = load::count_wrong(&door, &rows);
    println!("| {name:?} | Rows that are not what was last written | {wrong} |");
    assert!(wrong == 0 || name == Name::Fluss, "tabletd has lost writes");
}

/// So that a failure does not leave the scope waiting for its writer.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}
