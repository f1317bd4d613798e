//! Appending to a log table, and a changelog's size and its way out through each door. The rows compress here, and each
//! system has its default log format.

use std::time::Duration;

use tabletd::{ChangesFrom, Client};
use tabletd_client::proto::{ChangesRequest, tables_client::TablesClient};

use crate::load::{self, Sample, Shape, Verb};
use crate::report::{Report, Work};
use crate::rows::Rows;
use crate::system::{Door, Name, Setup, System};
use crate::usage::wait_until_quiet;
use crate::{REPEATS, fluss_client};

pub const SIZE: &str = "Changelog of 1M inserts that compress, MB";

/// How many records a reader of Fluss's protocol finds, from the start to the end.
async fn fetch_all(system: &System, buckets: usize) -> usize {
    let Door::Fluss(servers, table) = system.door() else { panic!("it has no log") };
    let fetch = async |bucket| fluss_client::Session::open(&servers, table, bucket).await.fetch_all().await;
    futures::future::join_all((0..buckets).map(fetch)).await.into_iter().sum()
}

pub fn appends(report: &mut Report, names: &[Name]) {
    for &name in names {
        let (system, rows) = (System::start(name, Setup::APPENDED), Setup::APPENDED.rows());
        let turn =
            |seconds| load::measure(&system, &rows, Verb::Append, Shape::Uniform, None, Duration::from_secs(seconds));
        let (warm_up, samples) =
            (turn(if name == Name::Fluss { 10 } else { 2 }), Vec::from_iter([2; REPEATS].map(turn)));
        let appended = samples.iter().chain([&warm_up]).map(|sample| sample.keys).sum::<usize>();
        assert_eq!(crate::block_on(fetch_all(&system, rows.buckets.len())), appended, "rows were lost or doubled");
        report.note_samples(Work::Steady(Setup::APPENDED, Verb::Append, Shape::Uniform), name, samples);
    }
}

async fn through_library(address: String) -> usize {
    let table = Client::connect([address]).await.unwrap().table("fluss.bench").await.unwrap();
    let (mut changes, mut count) = (table.changes(ChangesFrom::default()).await.unwrap(), 0);
    while let Some(batch) = changes.next_batch().await.unwrap() {
        count += batch.len();
    }
    count
}

async fn through_tables(address: String) -> usize {
    let mut tables = TablesClient::connect(format!("http://{address}")).await.unwrap();
    let request = ChangesRequest { table: "fluss.bench".into(), ..Default::default() };
    let (mut changes, mut count) = (tables.changes(request).await.unwrap().into_inner(), 0);
    while let Some(reply) = changes.message().await.unwrap() {
        count += reply.changes.len();
    }
    count
}

fn read_often(system: &System, read: &dyn Fn() -> usize) -> Vec<Sample> {
    let once = |_| {
        load::timed(system, || {
            let count = read();
            assert_eq!(count, Setup::FOLLOWED.keys as usize, "changes were lost or doubled");
            (count, Vec::new())
        })
    };
    // The first is for the JVM's compiler.
    Vec::from_iter((0..=REPEATS).map(once)).split_off(1)
}

pub fn fetch_often(system: &System, rows: &Rows) -> Vec<Sample> {
    read_often(system, &|| crate::block_on(fetch_all(system, rows.buckets.len())))
}

pub fn follow(report: &mut Report, name: Name) {
    let (system, rows) = (System::start(name, Setup::FOLLOWED), Setup::FOLLOWED.rows());
    load::fill(&system.door(), &rows);
    wait_until_quiet(&system.pids());
    report.note_figure(name, SIZE, vec![system.log_bytes() as f64 / 1e6]);
    report.note_samples(Work::Following("Fluss's FetchLog"), name, fetch_often(&system, &rows));
    let mut through =
        |door, read: &dyn Fn() -> usize| report.note_samples(Work::Following(door), name, read_often(&system, read));
    if let Some(address) = system.grpc_address() {
        through("Tablet/FetchLog", &|| crate::block_on(through_library(address.clone())));
        through("Tables/Changes", &|| crate::block_on(through_tables(address.clone())));
    }
    load::check(&system.door(), &rows);
}
