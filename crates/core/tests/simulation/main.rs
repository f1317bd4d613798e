//! A seeded simulation of one table on four servers. `docs/testing.md` says what it covers.
//!
//! The replicas and the coordinator's decisions are the production code. What is here gives them time, a network, disks
//! and faults, and checks the promises.
//!
//! `SIMULATION_SEEDS=FIRST-LAST` chooses the seeds, and `SIMULATION_TRACE=LINES` how much of a failure's trace is shown.

mod archive;
mod bucket;
mod clients;
mod coordinator;
mod faults;
mod history;
mod jobs;
mod lake;
mod log;
mod network;
mod observer;
mod raft;
mod requests;
mod rows;
mod runtime;
mod schedule;
mod scripts;
mod server;
mod store;
mod table;
mod weather;
mod world;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Mutex;

use history::Violation;
use observer::MILESTONES;
use tabletd_format::model::Safeguard;

const SEEDS: RangeInclusive<u64> = 1..=10_000;
/// A search for the fault behind a safeguard goes through these in order, until it has found it.
const SEARCHED_SEEDS: RangeInclusive<u64> = 1..=200_000;
const TRACE_LINES: usize = 40;

fn chosen_seeds() -> Option<RangeInclusive<u64>> {
    let text = std::env::var("SIMULATION_SEEDS").ok()?;
    let (first, last) = text.split_once('-').unwrap_or((&text, &text));
    let seeds = first.parse().ok().zip(last.parse().ok()).filter(|(first, last)| first <= last);
    Some(seeds.map(|(first, last)| first..=last).expect("SIMULATION_SEEDS must be FIRST-LAST"))
}

/// Gives how often each milestone was reached, and the seeds that ended in each violation.
fn run_all(seeds: RangeInclusive<u64>) -> (Vec<u64>, BTreeMap<Violation, Vec<u64>>) {
    let (seeds, tally) = (Mutex::new(seeds), Mutex::new((vec![0; MILESTONES.len()], BTreeMap::<_, Vec<_>>::new())));
    let next_seed = || seeds.lock().unwrap().next();
    let work = || {
        while let Some(seed) = next_seed() {
            let observer = schedule::run(seed, None);
            let (reached, failures) = &mut *tally.lock().unwrap();
            reached.iter_mut().zip(observer.reached).for_each(|(total, count)| *total += count);
            if let Some((violation, _)) = observer.violation {
                failures.entry(violation).or_default().push(seed);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    tally.into_inner().unwrap()
}

/// Runs a failed seed again, this time with a trace.
fn explain(seed: u64) -> String {
    let observer = schedule::run(seed, Some(Vec::new()));
    let ((violation, detail), trace) = observer.violation.zip(observer.trace).expect("a seed fails every time");
    let lines = std::env::var("SIMULATION_TRACE").ok().and_then(|lines| lines.parse().ok());
    let tail = trace[trace.len().saturating_sub(lines.unwrap_or(TRACE_LINES))..].join("\n");
    format!("{tail}\n{violation:?} {detail}\nrepeat it with SIMULATION_SEEDS={seed}")
}

#[test]
fn every_schedule_keeps_the_promises() {
    let chosen = chosen_seeds();
    let (reached, failures) = run_all(chosen.clone().unwrap_or(SEEDS));
    let reached = Vec::from_iter(MILESTONES.iter().zip(reached));
    println!("reached {reached:?}");
    if let Some(seed) = failures.values().flatten().min() {
        let summary = failures.iter().map(|(violation, seeds)| (violation, seeds.len(), &seeds[..seeds.len().min(12)]));
        panic!("{}\nfailed (violation, count, seeds): {:?}", explain(*seed), Vec::from_iter(summary));
    }
    let rare = Vec::from_iter(reached.iter().filter(|(_, count)| *count < 10));
    assert!(chosen.is_some() || rare.is_empty(), "the schedules have become too tame: {rare:?}");
}

#[test]
fn a_seed_gives_the_same_trace_twice() {
    let trace = |seed| schedule::run(seed, Some(Vec::new())).trace.unwrap();
    for seed in 1..=20 {
        assert!(trace(seed) == trace(seed), "seed {seed} took two courses");
    }
    assert!(trace(1) != trace(2), "the seed makes no difference");
}

/// The first schedule that fails without the safeguard must fail in one of these ways, and pass with it.
fn assert_caught(safeguard: Safeguard, expected: &[Violation]) {
    let search = move || {
        safeguard.switch_off();
        let mut seeds = chosen_seeds().unwrap_or(SEARCHED_SEEDS);
        let (seed, (violation, _)) = seeds.find_map(|seed| Some((seed, schedule::run(seed, None).violation?)))?;
        Some((seed, violation, explain(seed)))
    };
    let (seed, violation, explanation) =
        std::thread::spawn(search).join().unwrap().expect("no schedule misses the safeguard");
    println!("without {safeguard:?}, seed {seed} ends in {violation:?}");
    assert!(expected.contains(&violation), "{explanation}");
    assert_eq!(schedule::run(seed, None).violation, None, "seed {seed} fails with the safeguard too");
}

const LOSS: &[Violation] = &[Violation::CommittedRecordLost, Violation::ReplicasDisagree];

#[test]
fn without_epoch_truncation_replicas_disagree() {
    assert_caught(Safeguard::EpochTruncation, LOSS);
}

#[test]
fn without_read_confirmation_a_read_is_stale() {
    assert_caught(Safeguard::ReadConfirmation, &[Violation::StaleRead]);
}

#[test]
fn if_a_refusal_did_not_wait_for_the_lease_a_read_would_be_stale() {
    assert_caught(Safeguard::LeaseAwaited, &[Violation::StaleRead]);
}

#[test]
fn without_duplicate_detection_a_write_is_applied_twice() {
    assert_caught(Safeguard::DuplicateDetection, &[Violation::AppliedTwice]);
}

#[test]
fn if_accepted_loss_stood_for_ever_a_later_fault_would_lose_more() {
    assert_caught(Safeguard::PermissionUsedOnce, LOSS);
}

#[test]
fn if_retiering_skipped_the_retained_log_a_deleted_row_would_stay_in_the_lake() {
    assert_caught(
        Safeguard::RetainedLogRetiered,
        &[Violation::WrongLake, Violation::StaleRead, Violation::MergedWithWrongRow],
    );
}

#[test]
fn if_a_restore_took_the_newest_of_any_log_it_would_lose_committed_records() {
    assert_caught(Safeguard::CompleteLogsOnly, LOSS);
}

#[test]
fn if_a_restore_heeded_a_removed_replica_the_bucket_would_stay_leaderless() {
    assert_caught(Safeguard::RemovedReplicasIgnored, &[Violation::NoRecovery]);
}
