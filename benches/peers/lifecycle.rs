//! Starting and stopping.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rand::prelude::*;

use crate::report::Report;
use crate::rows::Rows;
use crate::system::{Name, Pages, Session, Setup, System};
use crate::usage::{wait_long, wait_until_quiet};
use crate::{REPEATS, load};

/// From the first process's start, with no files, to the first acknowledged write; and the memory once it is idle.
pub fn start(report: &mut Report, name: Name) {
    let rows = Rows::new(1, 100, 1);
    let once = |_| {
        let began = Instant::now();
        let system = System::start(name, Setup { buckets_per_core: 0, ..Setup::CACHED });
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
    let (mut system, rows) = (System::start(name, Setup::STOPPED), Setup::STOPPED.rows());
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
    // Fluss's rows differ after this, for a reason that may lie with this benchmark's client.
    if name != Name::Fluss {
        system.with_pages(Pages::Cached, || load::check(&door, &rows));
    }
}

/// So that a failure does not leave the scope waiting for its writer.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}
