//! What a failure costs readers, how fast a replica is rebuilt, and whether a busy machine passes for a dead one.

use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tabletd::{TableClient, Value};
use tabletd_harness::usage::{Spread, cpu_seconds, wait_long, wait_until_quiet};
use tabletd_harness::*;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::load::{ROW_BYTES, median, row};

const SECOND: Duration = Duration::from_secs(1);

async fn filled(cluster: &Cluster, megabytes: usize, flags: &str) -> (TableClient, usize) {
    let keys = megabytes * 1_000_000 / ROW_BYTES;
    cluster.create("sums", "id BIGINT, payload BYTES", &format!("--key id {flags}"));
    crowd::fill(cluster, "sums", (0..keys).map(|id| row(id).into())).await;
    cluster.wait_green();
    (cluster.table("sums").await, keys)
}

fn server(cluster: &Cluster, role: &str) -> u32 {
    cluster.cli("buckets sums").json()[role].as_u64().unwrap() as u32
}

/// Eight callers look up 16 random keys at a time, and note when each call ends.
struct Readers {
    ended: Arc<Mutex<Vec<Instant>>>,
    tasks: JoinSet<()>,
}

impl Readers {
    fn start(table: &TableClient, keys: usize) -> Self {
        let mut readers = Self { ended: Arc::default(), tasks: JoinSet::new() };
        for _ in 0..8 {
            let (table, ended) = (table.clone(), readers.ended.clone());
            readers.tasks.spawn(async move {
                loop {
                    let asked = [(); 16].map(|()| [Value::Int(rand::random_range(0..keys) as i64)]);
                    assert!(table.lookup(&asked).await.unwrap().iter().all(Option::is_some));
                    ended.lock().unwrap().push(Instant::now());
                }
            });
        }
        readers
    }

    /// The calls in the second after `fault` has begun, in percent of those in the second before; and the longest
    /// time without an answer in the four seconds after.
    async fn through(&mut self, fault: impl FnOnce()) -> (f64, f64) {
        sleep(5 * SECOND).await;
        let began = Instant::now();
        fault();
        sleep(4 * SECOND).await;
        assert!(self.tasks.try_join_next().is_none(), "a lookup has failed");
        let mut ended = std::mem::take(&mut *self.ended.lock().unwrap());
        let count = |from: Instant| ended.iter().filter(|at| (from..from + SECOND).contains(*at)).count() as f64;
        let share = 100.0 * count(began) / count(began - SECOND);
        ended.retain(|at| *at > began);
        let times = [vec![began], ended, vec![Instant::now()]].concat();
        (share, times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64()).fold(0.0, f64::max))
    }
}

pub async fn lookups() {
    println!("| Data | Fault | Lookups in the next second, % | Longest pause |\n|---|---|---|---|");
    for megabytes in [10, 2000] {
        let mut cluster = Cluster::empty(false, &["memory.budget=2GiB"]).with_nodes(3, 3);
        let (table, keys) = filled(&cluster, megabytes, "").await;
        // A follower has rows only once it has been the standby, and compacts them only while it is.
        let settle = |cluster: &Cluster| {
            cluster.wait_green();
            wait_until_quiet(&Vec::from_iter(cluster.nodes.values().map(Node::pid)));
        };
        settle(&cluster);
        for _ in 0..2 {
            let standby = server(&cluster, "standby");
            cluster.node(standby).terminate().start();
            settle(&cluster);
        }
        let mut readers = Readers::start(&table, keys);
        for (is_handover, fault) in
            [(true, "A handover"), (false, "`kill -9` of a follower and the active coordinator")]
        {
            let (mut shares, mut pauses) = (Vec::new(), Vec::new());
            for _ in 0..5 {
                let (leader, active) =
                    (server(&cluster, "leader"), 100 + cluster.quorum().unwrap()["leader"].as_u64().unwrap() as u32);
                let struck = if is_handover { vec![leader] } else { vec![leader % 3 + 1, active] };
                let strike = |node: &mut Node| _ = if is_handover { node.terminate() } else { node.kill() };
                let (share, pause) = readers.through(|| struck.iter().for_each(|id| strike(cluster.node(*id)))).await;
                shares.push(share);
                pauses.push(pause);
                struck.iter().for_each(|id| cluster.node(*id).start());
                cluster.wait_green();
            }
            println!("| {megabytes} MB | {fault} | {:.0} | {} |", Spread::from_iter(shares), median(pauses));
        }
    }
}

/// With `curl`, one file after another, and synced. Gives the bytes and the seconds.
fn copy_snapshot(cluster: &Cluster) -> (u64, f64) {
    let (stored, copy) = (cluster.path("s3"), tempfile::tempdir_in(cluster.root.path()).unwrap());
    let manifests = files(&stored.join("bucket"), "manifest.json/xl.meta");
    let url = |path: &str| format!("http://{}/{path}", cluster.address(51));
    let curl = || {
        let mut curl = Command::new("curl");
        curl.args([
            "--silent",
            "--fail",
            "--noproxy",
            "*",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "--user",
            "tester:right-secret",
        ]);
        curl.args(["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]);
        curl
    };
    let newest = manifests.last().unwrap().parent().unwrap().strip_prefix(&stored).unwrap();
    let manifest = Outcome::of(curl().arg(url(newest.to_str().unwrap()))).json();
    let mut command = curl();
    for file in manifest["files"].as_array().unwrap() {
        let [path, name] = ["path", "name"].map(|key| file[key].as_str().unwrap());
        command.arg(url(&format!("bucket/cluster/{path}"))).arg("--output").arg(copy.path().join(name));
    }
    let began = Instant::now();
    Outcome::of(&mut command).ok();
    let sync =
        |path| std::fs::File::open(path).and_then(|file| file.sync_all().and_then(|()| file.metadata())).unwrap().len();
    (files(copy.path(), "").into_iter().map(sync).sum(), began.elapsed().as_secs_f64())
}

pub async fn rebuild() {
    let (mut cluster, _minio) = Cluster::empty(false, &["memory.budget=2GiB", "snapshot.interval=20s"]).with_s3();
    // Past the proxy, which only tests need.
    cluster.settings.push(format!("s3.endpoint=http://{}", cluster.address(51)));
    let mut cluster = cluster.with_nodes(1, 2);
    filled(&cluster, 2000, "--replicas 2 --option table.log.ttl=1s").await;
    let is_trimmed = |node: &Node| {
        files(&node.data(), ".segment").iter().all(|path| path.metadata().is_ok_and(|facts| facts.len() == 0))
    };
    wait_long("the logs to be trimmed", || cluster.nodes.values().all(is_trimmed));
    wait_until_quiet(&Vec::from_iter(cluster.nodes.values().map(Node::pid)));
    let (mut copies, mut rebuilds, mut cpu, mut size_bytes) = (Vec::new(), Vec::new(), Vec::new(), 0);
    for _ in 0..5 {
        cluster.node(2).terminate().wipe();
        let (copied_bytes, seconds) = copy_snapshot(&cluster);
        size_bytes = copied_bytes;
        copies.push(seconds);
        let began = Instant::now();
        cluster.node(2).start();
        wait_until("its rows to be ready", || cluster.nodes[&2].metric("ready_standby_replicas") == 1);
        rebuilds.push(began.elapsed().as_secs_f64());
        cpu.push(cpu_seconds(cluster.nodes[&2].pid()));
    }
    let shares = Spread::from_iter(copies.iter().zip(&rebuilds).map(|(copy, rebuild)| 100.0 * copy / rebuild));
    println!(
        "{} MB: a plain copy {}, a rebuild {} with {} of CPU; {shares:.0}% of the copy's rate",
        size_bytes / 1_000_000,
        median(copies),
        median(rebuilds),
        median(cpu)
    );
}

pub async fn saturated() {
    let cluster = Cluster::empty(false, &["memory.budget=1GiB"]).with_nodes(3, 3);
    let (table, keys) = filled(&cluster, 200, "--buckets 6 --option table.log.ttl=1m").await;
    let epochs = || {
        let leaders = cluster
            .cli("buckets sums")
            .lines()
            .iter()
            .map(|bucket| bucket["leader_epoch"].as_u64().unwrap())
            .sum::<u64>();
        (leaders, cluster.quorum().unwrap()["epoch"].as_u64().unwrap())
    };
    let (before, written, is_over) = (epochs(), Arc::new(AtomicU64::new(0)), Arc::new(AtomicBool::new(false)));
    let mut readers = Readers::start(&table, keys);
    let (mut writer, count) = (table.writer(), written.clone());
    readers.tasks.spawn(async move {
        loop {
            for _ in 0..500 {
                writer.upsert(&row(rand::random_range(0..keys))).await.unwrap();
            }
            writer.flush().await.unwrap();
            count.fetch_add(500, Relaxed);
            // So that ten minutes of log fit on the disk.
            sleep(SECOND / 4).await;
        }
    });
    for _ in 0..2 * std::thread::available_parallelism().unwrap().get() {
        let is_over = is_over.clone();
        std::thread::spawn(move || {
            while !is_over.load(Relaxed) {
                std::hint::spin_loop()
            }
        });
    }
    sleep(600 * SECOND).await;
    is_over.store(true, Relaxed);
    assert!(readers.tasks.try_join_next().is_none(), "a client has failed");
    let (after, calls) = (epochs(), readers.ended.lock().unwrap().len());
    println!(
        "10 minutes saturated, {} rows written and {} keys read: {} failovers, {} changes of coordinator",
        written.load(Relaxed),
        16 * calls,
        after.0 - before.0,
        after.1 - before.1
    );
}
