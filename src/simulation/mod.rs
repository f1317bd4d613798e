//! A seeded simulation of one bucket with three replicas, on four servers.
//!
//! Every decision is made by the rules in `cluster`, `replica` and `log`. The code here stands in for
//! the actors that carry them out, and must be kept in step with those. Rows, snapshots, retention,
//! damaged files and Raft itself are left out.
//!
//! `SIMULATION_SEEDS=FIRST-LAST` chooses the seeds, and `SIMULATION_TRACE=LINES` how much of a
//! failure's trace is shown.

mod checks;
mod clients;
mod coordinator;
mod faults;
mod following;
mod leading;
mod log;
mod messages;
mod reading;
mod replica;
mod schedule;
mod server;
mod world;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use checks::{Milestone, Violation};

use crate::model::Safeguard;

const SEEDS: RangeInclusive<u64> = 1..=4000;
const TRACE_LINES: usize = 40;

/// How often each milestone was reached, and each seed that failed.
#[derive(Default)]
struct Tally {
    reached: BTreeMap<Milestone, u64>,
    failures: BTreeMap<u64, Violation>,
}

fn chosen_seeds() -> Option<RangeInclusive<u64>> {
    let text = std::env::var("SIMULATION_SEEDS").ok()?;
    let (first, last) = text.split_once('-').unwrap_or((&text, &text));
    let seeds = first.parse().ok().zip(last.parse().ok()).filter(|(first, last)| first <= last);
    Some(seeds.map(|(first, last)| first..=last).expect("SIMULATION_SEEDS must be FIRST-LAST"))
}

fn run_all(seeds: RangeInclusive<u64>) -> Tally {
    let (seeds, tally) = (parking_lot::Mutex::new(seeds), parking_lot::Mutex::new(Tally::default()));
    let next_seed = || seeds.lock().next();
    let work = || {
        while let Some(seed) = next_seed() {
            let (observer, mut tally) = (schedule::run(seed, false), tally.lock());
            for (milestone, count) in observer.reached {
                *tally.reached.entry(milestone).or_default() += count;
            }
            tally.failures.extend(observer.violation.map(|(violation, _)| (seed, violation)));
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    tally.into_inner()
}

/// Runs a failed seed again, this time with a trace.
fn explain(seed: u64) -> String {
    let observer = schedule::run(seed, true);
    let ((violation, detail), mut trace) = observer.violation.zip(observer.trace).expect("a seed fails every time");
    let lines = std::env::var("SIMULATION_TRACE").ok().and_then(|lines| lines.parse().ok());
    // Heartbeats would crowd everything else out of a short tail.
    trace.retain(|line| lines.is_some() || !(line.contains("Heartbeat") || line.contains("Renewed")));
    let tail = trace[trace.len().saturating_sub(lines.unwrap_or(TRACE_LINES))..].join("\n");
    format!("{tail}\n{violation:?}: {detail}\nrepeat it with SIMULATION_SEEDS={seed}-{seed}")
}

#[test]
fn every_schedule_keeps_the_promises() {
    let chosen = chosen_seeds();
    let Tally { reached, failures } = run_all(chosen.clone().unwrap_or(SEEDS));
    println!("reached {reached:?}");
    if let Some(seed) = failures.keys().next() {
        let first_few: Vec<_> = failures.iter().take(20).collect();
        panic!("{}\n{} seeds failed, among them {first_few:?}", explain(*seed), failures.len());
    }
    if chosen.is_none() {
        let all_often = reached.len() == Milestone::COUNT && reached.values().all(|count| *count >= 20);
        assert!(all_often, "the schedules have become too tame: {reached:?}");
    }
}

#[test]
fn a_seed_gives_the_same_trace_twice() {
    let trace = |seed| schedule::run(seed, true).trace.unwrap();
    for seed in 1..=5 {
        assert!(trace(seed) == trace(seed), "seed {seed} took two courses");
    }
    assert!(trace(1) != trace(2), "the seed makes no difference");
}

fn assert_caught(safeguard: Safeguard, expected: Violation) {
    safeguard.switch_off();
    let caught = SEEDS.into_iter().find_map(|seed| Some((seed, schedule::run(seed, false).violation?)));
    let (seed, (violation, detail)) = caught.expect("no schedule misses the safeguard");
    println!("without {safeguard:?}, seed {seed} ends in {violation:?}: {detail}");
    assert_eq!(violation, expected, "{}", explain(seed));
}

#[test]
fn without_epoch_truncation_replicas_disagree() {
    assert_caught(Safeguard::EpochTruncation, Violation::ReplicasDisagree);
}

#[test]
fn without_read_confirmation_a_read_is_stale() {
    assert_caught(Safeguard::ReadConfirmation, Violation::StaleRead);
}

#[test]
fn without_duplicate_detection_a_write_is_applied_twice() {
    assert_caught(Safeguard::DuplicateDetection, Violation::AppliedTwice);
}
