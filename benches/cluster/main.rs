//! Failover and scale, with real processes and from a client's side. Run it on a quiet machine:
//! `make bench-cluster`. `BENCH_ARGS` picks from `failover lookups rebuild saturated many-replicas idle-replicas
//! many-tables crowd followers wide-rows coordinator historical lake-commits conditions`.

mod conditions;
mod crowds;
mod lake;
mod load;
mod recovery;
mod scale;

use std::time::{Duration, Instant};

use load::{Load, ROW_BYTES, median, row};
use support::*;
use tabletd_harness as support;
use usage::{cpu_seconds, mebibytes, wait_until_quiet};

#[tokio::main]
async fn main() {
    let chosen: Vec<_> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let wanted = |name: &str| chosen.is_empty() || chosen.iter().any(|arg| arg == name);
    if wanted("failover") {
        println!(
            "| Data | Standby | SIGTERM: pause | kill -9: pause | kill -9 of a follower: pause | Restart: in sync |\n|---|---|---|---|---|---|"
        );
        for megabytes in [10, 2000] {
            failover(megabytes).await;
        }
    }
    if wanted("lookups") {
        recovery::lookups().await;
    }
    if wanted("rebuild") {
        recovery::rebuild().await;
    }
    if wanted("saturated") {
        recovery::saturated().await;
    }
    if wanted("many-replicas") {
        many_replicas().await;
    }
    if wanted("idle-replicas") {
        scale::idle_replicas().await;
    }
    if wanted("many-tables") {
        scale::many_tables().await;
    }
    if wanted("wide-rows") {
        scale::wide_rows().await;
    }
    if wanted("crowd") {
        crowds::all_at_once().await;
    }
    if wanted("followers") {
        crowds::followers().await;
    }
    if wanted("coordinator") {
        coordinator().await;
    }
    if wanted("historical") {
        lake::historical().await;
    }
    if wanted("conditions") {
        conditions::run().await;
    }
    if wanted("lake-commits") {
        lake::commits().await;
    }
}

async fn failover(megabytes: usize) {
    let mut cluster = Cluster::empty(false, &["memory.budget=2GiB"]).with_nodes(1, 3);
    cluster.create("sums", "id BIGINT, payload BYTES", "--key id");
    let (table, keys) = (cluster.table("sums").await, megabytes * 1_000_000 / ROW_BYTES);
    let mut writer = table.writer();
    for id in 0..keys {
        writer.upsert(&row(id)).await.unwrap();
    }
    writer.flush().await.unwrap();
    let leader = |cluster: &Cluster| cluster.cli("buckets sums").json()["leader"].as_u64().unwrap() as u32;
    // A follower has rows only once it has been the standby, so each server gets a turn first.
    for _ in 0..2 {
        cluster.wait_green();
        let standby = cluster.cli("buckets sums").json()["standby"].as_u64().unwrap() as u32;
        cluster.node(standby).terminate().start();
    }
    cluster.wait_green();
    wait_until_quiet(&Vec::from_iter(cluster.nodes.values().map(Node::pid)));
    let load = Load::start(&table, keys);
    for standby in [true, false] {
        cluster.cli(&format!("table alter sums --option table.kv.standby-replica.enabled={standby}")).ok();
        let (mut pauses, mut restarts) = ([(); 3].map(|()| Vec::new()), Vec::new());
        for case in [0, 1, 2].repeat(5) {
            cluster.wait_green();
            let (kill, id) = (case > 0, if case == 2 { leader(&cluster) % 3 + 1 } else { leader(&cluster) });
            pauses[case].push(
                load.longest_pause(|| _ = if kill { cluster.node(id).kill() } else { cluster.node(id).terminate() }),
            );
            let started = Instant::now();
            cluster.node(id).start();
            cluster.wait_isr(&[1, 2, 3]);
            restarts.push(started.elapsed().as_secs_f64());
        }
        let [graceful, killed, follower] = pauses.map(median);
        println!(
            "| {megabytes} MB | {} | {graceful} | {killed} | {follower} | {} |",
            if standby { "on" } else { "off" },
            median(restarts)
        );
    }
    load.stop().await;
}

async fn many_replicas() {
    let mut cluster = Cluster::empty(false, &["memory.budget=2GiB"]).with_nodes(1, 3);
    cluster.create("sums", "id BIGINT, payload BYTES", "--key id --buckets 2000");
    cluster.cli("status --wait-green 5m").ok();
    let mut writer = cluster.table("sums").await.writer();
    let mut write = async |keys| {
        for id in 0..keys {
            writer.upsert(&row(id)).await.unwrap();
        }
        writer.flush().await.unwrap();
    };
    write(600_000).await;
    cluster.wait_green();
    assert!(cluster.nodes[&1].logs().values().filter(|log| !log.is_empty()).count() == 2000);
    usage::wait_long("idle tablets to close", || (1..=3).all(|id| cluster.nodes[&id].metric("open_tablets") <= 1024));
    tokio::time::sleep(Duration::from_secs(3)).await;
    let before = [1, 2, 3].map(|id| cpu_seconds(cluster.nodes[&id].pid()));
    tokio::time::sleep(Duration::from_secs(10)).await;
    let idle = (1..=3)
        .zip(before)
        .map(|(id, before)| (cpu_seconds(cluster.nodes[&id].pid()) - before) * 10.0)
        .fold(0.0, f64::max);
    println!("2,000 replicas on each server, 600 MB written: idle at {idle:.1}% of a core");

    let (peak, killed) = (mebibytes(cluster.nodes[&1].pid(), "VmHWM"), Instant::now());
    cluster.node(1).kill();
    wait_until("every bucket to have a live, active leader", || {
        let status = cluster.cli("status").lines().remove(0);
        status["servers"][0]["live"] == false && status["status"] == "YELLOW"
    });
    println!("kill -9 to every bucket led: {:.2} s", killed.elapsed().as_secs_f64());
    write(20_000).await;
    cluster.node(1).start();
    cluster.cli("status --wait-green 5m").ok();
    println!(
        "peak resident memory: {:.0} MiB",
        [2, 3].map(|id| mebibytes(cluster.nodes[&id].pid(), "VmHWM")).into_iter().fold(peak, f64::max)
    );
    let [open, limit] = ["open_files", "open_files_limit"].map(|name| cluster.nodes[&2].metric(name));
    println!("open files before SIGTERM: {open} of {limit}");
    let stopped = Instant::now();
    cluster.node(2).terminate();
    println!("SIGTERM to a clean exit: {:.2} s", stopped.elapsed().as_secs_f64());
    let started = Instant::now();
    cluster.node(2).start();
    cluster.cli("status --wait-green 5m").ok();
    println!("restart to green: {:.2} s", started.elapsed().as_secs_f64());
    assert_eq!(cluster.cli("scan sums --count").json(), 600_000);
}

async fn coordinator() {
    let mut cluster = Cluster::empty(false, &[]).with_nodes(3, 3);
    cluster.create("sums", "id BIGINT, payload BYTES", "--key id --buckets 3");
    let (load, mut outages, mut pauses) = (Load::start(&cluster.table("sums").await, 10_000), Vec::new(), Vec::new());
    for round in 0..5 {
        cluster.wait_green();
        let active = 100 + cluster.quorum().unwrap()["leader"].as_u64().unwrap() as u32;
        pauses.push(load.longest_pause(|| {
            let killed = Instant::now();
            cluster.node(active).kill();
            cluster.create(&format!("t{round}"), "id INT", "--key id");
            outages.push(killed.elapsed().as_secs_f64());
        }));
        cluster.node(active).start();
    }
    load.stop().await;
    println!(
        "kill -9 of the active coordinator to a created table: {}; longest write pause: {}",
        median(outages),
        median(pauses)
    );
}
