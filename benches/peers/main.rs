//! tabletd and its peers, in turn. Run it on a quiet machine; `docs/performance.md` has the method.
//!
//! Arguments narrow it down, by [`SCENARIOS`] and by the lowercase names of [`system::Name`], [`load::Verb`] and
//! [`load::Shape`].

mod bare;
mod changelog;
mod chart;
mod fluss_client;
mod fluss_cluster;
mod kvrocks;
mod lifecycle;
mod load;
mod process;
mod report;
mod rows;
mod system;
mod throughput;
mod uncached;
mod uploads;

use std::fmt::Debug;

use load::Shape::*;
use load::Verb::*;
use system::Name::*;
use system::Setup;
use tabletd_harness::{self as support, usage};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const SCENARIOS: [&str; 12] = [
    "one-replica",
    "three-replicas",
    "ten-million",
    "evicted",
    "first-reads",
    "slow-disk",
    "appends",
    "changelog",
    "uploads",
    "remote-log",
    "start",
    "stop",
];
const REPEATS: usize = 3;

fn cores() -> usize {
    std::thread::available_parallelism().unwrap().into()
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

/// Takes the arguments that name any of these, and gives those; or all, if there are none.
fn choose<T: Debug + Copy>(arguments: &mut Vec<String>, all: &[T]) -> Vec<T> {
    let is_named = |option: &T| {
        let name = format!("{option:?}").trim_matches('"').to_lowercase();
        arguments.extract_if(.., |argument| *argument == name).count() > 0
    };
    Some(Vec::from_iter(all.iter().copied().filter(is_named)))
        .filter(|chosen| !chosen.is_empty())
        .unwrap_or(all.to_vec())
}

fn both<T: PartialEq + Copy>(chosen: &[T], possible: &[T]) -> Vec<T> {
    chosen.iter().copied().filter(|option| possible.contains(option)).collect()
}

fn main() {
    let mut arguments = Vec::from_iter(std::env::args().skip(1).filter(|argument| argument != "--bench"));
    let scenarios = choose(&mut arguments, &SCENARIOS);
    let names = choose(&mut arguments, &[Fluss, Always, Interval, Kvrocks, RocksDB]);
    let verbs = choose(&mut arguments, &[Upsert, Lookup, Mixed]);
    let shapes = choose(&mut arguments, &[Uniform, Skewed, Single, Paced]);
    assert!(arguments.is_empty(), "unknown arguments: {arguments:?}");
    if names.contains(&Fluss) {
        std::sync::LazyLock::force(&fluss_cluster::CLASS_PATH);
    }

    let mut report = report::Report::default();
    println!("{}", report::HEADER);
    let (by_default, with_logs) = (both(&names, &[Fluss, Always, Kvrocks, RocksDB]), both(&names, &[Fluss, Always]));
    for scenario in scenarios {
        let mut throughput = |setup, names, own: &[load::Shape]| {
            throughput::run(&mut report, setup, names, &verbs, &both(&shapes, own));
        };
        match scenario {
            "one-replica" => throughput(Setup::CACHED, &names, &[Uniform, Skewed, Single, Paced]),
            "three-replicas" => throughput(Setup::REPLICATED, &with_logs, &[Uniform, Paced]),
            "ten-million" => throughput(Setup::LARGE, &by_default, &[Uniform]),
            "evicted" => throughput(Setup::EVICTED, &by_default, &[Uniform]),
            "first-reads" => uncached::first_reads(&mut report, &by_default),
            "slow-disk" => uncached::slow_disk(&mut report),
            "appends" => changelog::appends(&mut report, &with_logs),
            "changelog" => with_logs.iter().for_each(|name| changelog::follow(&mut report, *name)),
            "uploads" => uploads::cost(&mut report),
            "remote-log" => uploads::remote_log(&mut report),
            "start" => with_logs.iter().for_each(|name| lifecycle::start(&mut report, *name)),
            _ => with_logs.iter().for_each(|name| lifecycle::stop(&mut report, *name)),
        }
    }
    report.print_targets();
    chart::write(&report);
}
