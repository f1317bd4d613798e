//! The historical partition's lookups, and the lake after thousands of commits.

use std::time::{Duration, Instant};

use futures::future::join_all;
use tabletd::{TableClient, Value};

use crate::median;
use crate::support::*;

const COLUMNS: &str = "id BIGINT, payload BYTES, day STRING";
const KEYS: i64 = 200_000;
const SMALL_KEYS: i64 = 1000;
const HUGE_KEYS: i64 = 10_000_000;

fn key(id: i64, day: &str) -> [Value; 2] {
    [id.into(), day.into()]
}

async fn fill(table: &TableClient, day: &str, keys: impl Iterator<Item = i64>) {
    let mut writer = table.writer();
    for id in keys {
        writer.upsert(&[id.into(), Value::Bytes(rand::random::<[u8; 84]>().into()), day.into()]).await.unwrap();
    }
    writer.flush().await.unwrap();
}

/// Keys a second, from eight callers with 256 keys a call.
async fn rate(table: &TableClient, day: &str) -> f64 {
    let (started, calls) = (Instant::now(), 200);
    let caller = |_| {
        let (table, day) = (table.clone(), day.to_owned());
        tokio::spawn(async move {
            for _ in 0..calls {
                let keys = Vec::from_iter((0..256).map(|_| key(rand::random_range(0..KEYS), &day)));
                assert!(table.lookup(&keys).await.unwrap().iter().all(Option::is_some));
            }
        })
    };
    join_all((0..8).map(caller)).await.into_iter().for_each(Result::unwrap);
    f64::from(8 * calls * 256) / started.elapsed().as_secs_f64()
}

async fn time_lookup(table: &TableClient, id: i64, day: &str) -> f64 {
    let started = Instant::now();
    assert!(table.lookup(&[key(id, day)]).await.unwrap()[0].is_some());
    started.elapsed().as_secs_f64()
}

/// In microseconds, of single keys from one caller.
async fn p99(table: &TableClient, day: &str) -> f64 {
    let mut seconds = Vec::new();
    for _ in 0..20_000 {
        seconds.push(time_lookup(table, rand::random_range(0..KEYS), day).await);
    }
    seconds.sort_by(f64::total_cmp);
    seconds[seconds.len() * 99 / 100] * 1e6
}

fn spread(mut figures: Vec<f64>) -> String {
    figures.sort_by(f64::total_cmp);
    format!("{:.0} ({:.0} to {:.0})", figures[figures.len() / 2], figures[0], figures[figures.len() - 1])
}

pub async fn historical() {
    let (mut cluster, _minio) = Cluster::empty(false, &["memory.budget=2GiB", "default.replication.factor=1"]).on_s3(1);
    cluster.create("sums", COLUMNS, HISTORICAL);
    let (table, today) = (cluster.table("sums").await, days_ago(0));
    let [large, small] = [100..101, 200..223].map(|days| Vec::from_iter(days.map(days_ago)));
    for day in large.iter().chain([&today]) {
        fill(&table, day, 0..KEYS).await;
    }
    for day in &small {
        fill(&table, day, 0..SMALL_KEYS).await;
    }
    let huge = [days_ago(300)];
    fill(&table, &huge[0], 0..HUGE_KEYS).await;
    table.sync_lake().await.unwrap();
    usage::wait_long("local historical rows to go", || {
        cluster.cli("lake status sums").json()["local_historical_rows"] == 0
    });
    let (sizes, mut cold) =
        ([(SMALL_KEYS, &small[0]), (KEYS, &large[0]), (HUGE_KEYS, &huge[0])], [(); 3].map(|()| Vec::new()));
    let mut earliest = Vec::new();
    for _ in 0..5 {
        cluster.node(1).terminate().start();
        cluster.wait_green();
        usage::wait_until_quiet(&[cluster.nodes[&1].pid()]);
        earliest.push(time_lookup(&table, 0, &small[1]).await);
        for ((rows, day), cold) in sizes.iter().zip(&mut cold) {
            cold.push(time_lookup(&table, rand::random_range(0..*rows), day).await);
        }
    }
    println!("first lookup after a start, which reads the manifests: {}", median(earliest));
    for ((rows, _), cold) in sizes.iter().zip(cold) {
        println!("first lookup in a day of {rows} rows: {}", median(cold));
    }
    let mut later = Vec::new();
    for _ in 0..21 {
        later.push(time_lookup(&table, rand::random_range(0..HUGE_KEYS), &huge[0]).await);
    }
    println!("later lookups in the largest: {}", median(later));
    time_lookup(&table, 0, &today).await;
    let (mut live, mut warm) = (Vec::new(), Vec::new());
    for _ in 0..5 {
        live.push(rate(&table, &today).await);
        warm.push(rate(&table, &large[0]).await);
    }
    println!("keys a second: live {}, warm historical {}", spread(live), spread(warm));

    let (mut usual, mut stalled) = (Vec::new(), Vec::new());
    for days in small[5..].chunks(2) {
        usual.push(p99(&table, &today).await);
        cluster.network.set(CLIENT, S3, Link::Held);
        // One write, and as many lookups as the server lets wait.
        let stuck = Vec::from_iter((0..49).map(|id| {
            let (table, day) = (table.clone(), days[id as usize % 2].clone());
            tokio::spawn(async move {
                if id == 0 { fill(&table, &day, 0..1).await } else { _ = time_lookup(&table, id, &day).await }
            })
        }));
        tokio::time::sleep(Duration::from_secs(1)).await;
        stalled.push(p99(&table, &today).await);
        assert!(stuck.iter().all(|request| !request.is_finished()));
        cluster.network.heal();
        join_all(stuck).await.into_iter().for_each(Result::unwrap);
    }
    println!("p99 of live lookups in µs: usually {}, with the lake stalled {}", spread(usual), spread(stalled));
}

pub async fn commits() {
    let cluster = Cluster::empty(false, &["memory.budget=2GiB", "default.replication.factor=1"]).with_nodes(1, 1);
    cluster.create("sums", COLUMNS, HISTORICAL);
    let (table, day) = (cluster.table("sums").await, days_ago(100));
    fill(&table, &day, 0..10_000).await;
    let (mut syncs, mut lookups) = (Vec::new(), Vec::new());
    for commit in 1..=2000 {
        fill(&table, &day, (0..10).map(|_| rand::random_range(0..10_000))).await;
        let started = Instant::now();
        table.sync_lake().await.unwrap();
        syncs.push(started.elapsed().as_secs_f64());
        lookups.push(time_lookup(&table, rand::random_range(0..10_000), &day).await);
        if [200, 1000, 2000].contains(&commit) {
            let (backup, remote) = (cluster.cli("backup").json(), std::path::Path::new(&cluster.remote));
            let state_bytes = std::fs::metadata(remote.join(backup["path"].as_str().unwrap())).unwrap().len();
            let [sync, lookup] = [&syncs, &lookups].map(|seconds| median(seconds[commit - 100..].to_vec()));
            let lake_files = files(&remote.join("lake"), "").len();
            println!(
                "after {commit} commits: sync {sync}, lookup {lookup}, {lake_files} files, coordinator state {state_bytes} bytes"
            );
        }
    }
}
