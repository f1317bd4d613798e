//! tabletd and its peers, in turn. Run it on a quiet machine; `docs/performance.md` has the method.
//!
//! Arguments narrow it down. Scenarios: `one-replica three-replicas ten-million start stop`. Systems:
//! `fluss interval always kvrocks rocksdb`. Shapes: `uniform skewed single paced`.

mod bare;
mod fluss_client;
mod fluss_cluster;
mod kvrocks;
mod load;
mod process;
mod report;
mod rows;
mod scenarios;
mod system;

use std::fmt::Debug;

use load::Shape::*;
use scenarios::Table;
use system::Name::*;
use tabletd_harness::{self as support, usage};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const SCENARIOS: [&str; 5] = ["one-replica", "three-replicas", "ten-million", "start", "stop"];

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

fn main() {
    let mut arguments = Vec::from_iter(std::env::args().skip(1).filter(|argument| argument != "--bench"));
    let scenarios = choose(&mut arguments, &SCENARIOS);
    let names = choose(&mut arguments, &[Fluss, Interval, Always, Kvrocks, RocksDB]);
    let shapes = choose(&mut arguments, &[Uniform, Skewed, Single, Paced]);
    assert!(arguments.is_empty(), "unknown arguments: {arguments:?}");
    if names.contains(&Fluss) {
        std::sync::LazyLock::force(&fluss_cluster::CLASS_PATH);
    }

    let mut report = report::Report::default();
    println!("{}", report::HEADER);
    let replicated = Vec::from_iter(names.iter().copied().filter(|name| !matches!(name, Kvrocks | RocksDB)));
    for scenario in scenarios {
        let mut throughput = |million_keys, replicas, names, own: &[load::Shape]| {
            let shapes = Vec::from_iter(shapes.iter().copied().filter(|shape| own.contains(shape)));
            scenarios::throughput(&mut report, Table { million_keys, replicas }, names, &shapes);
        };
        match scenario {
            "one-replica" => throughput(1, 1, &names, &[Uniform, Skewed, Single, Paced]),
            "three-replicas" => throughput(1, 3, &replicated, &[Uniform, Paced]),
            "ten-million" => throughput(10, 1, &names, &[Uniform, Skewed]),
            "start" => replicated.iter().for_each(|name| scenarios::start(&mut report, *name)),
            _ => replicated.iter().for_each(|name| scenarios::stop(&mut report, *name)),
        }
    }
    report.print_targets();
}
