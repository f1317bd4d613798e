//! Servers of 256 MiB under clients that take too much or hold on too long.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures::future::{LocalBoxFuture, join_all};
use futures::{FutureExt, StreamExt, stream};
use tabletd::Value;
use tabletd_harness::crowd::{self, Caller, fill};
use tabletd_harness::usage::{cpu_seconds, mebibytes, wait_until_quiet};
use tabletd_harness::*;
use tokio::time::sleep;

const BUDGET_MEBIBYTES: f64 = 256.0;
const HOLD: Duration = Duration::from_secs(30);

/// A write and a lookup every 100 ms, until `end`. Gives how long each round took.
async fn be_quiet(caller: Caller, end: Instant) -> Vec<Duration> {
    let mut rounds = Vec::new();
    while Instant::now() < end {
        let began = Instant::now();
        caller.quiet_round().await.expect("the quiet client gets no error");
        rounds.push(began.elapsed());
        sleep(Duration::from_millis(100)).await;
    }
    rounds.sort();
    rounds
}

fn told<T, E: Into<tabletd::Error>>(outcome: Result<T, E>) -> String {
    outcome.map_or_else(|error| format!("{:?}", error.into().code), |_| "done".into())
}

async fn write_rows(table: tabletd::TableClient, count: i64, size_bytes: usize) -> tabletd::Result<()> {
    let mut writer = table.writer();
    for id in 0..count {
        writer.upsert(&[id.into(), Value::Bytes(vec![7; size_bytes])]).await?;
    }
    writer.flush().await
}

/// `CROWD_SECONDS` shortens it.
pub async fn all_at_once() {
    crowd::raise_own_file_limit();
    let seconds = std::env::var("CROWD_SECONDS").map_or(600, |seconds| seconds.parse().unwrap());
    let mut cluster = Cluster::empty(false, &["default.replication.factor=2"]).with_nodes(1, 2);
    crowd::create_quiet(&cluster);
    let blobs = crowd::create_blobs(&cluster).await;
    crowd::create_groups(&cluster, 2_000_000).await;
    crowd::create_wide(&cluster, "wide", 1000, 8000).await;
    crowd::create_lists(&cluster).await;
    cluster.create("small", "id INT, text STRING", "--key id --buckets 4");
    for (name, buckets) in [("idle", 1), ("writers", 1), ("many", 400), ("spread", 1000)] {
        cluster.create(name, "id INT, blob BYTES", &format!("--key id --buckets {buckets}"));
    }
    // So that the idle size has nothing left over from filling the tables.
    for id in [1, 2] {
        cluster.cli("status --wait-green 5m").ok();
        cluster.node(id).terminate().start();
        cluster.nodes[&id].limit_files(Some(4096));
    }
    cluster.cli("status --wait-green 5m").ok();
    let pids = [1, 2].map(|id| cluster.nodes[&id].pid());
    wait_until_quiet(&pids);
    let (cluster, caller) = (&cluster, &Caller(cluster.address(1)));
    let (idle, tally) = (pids.map(|pid| mebibytes(pid, "VmRSS")), RefCell::new(BTreeMap::<_, u32>::new()));
    let (many, spread, writers) =
        (&cluster.table("many").await, &cluster.table("spread").await, &cluster.table("writers").await);

    let hold = async |held: Box<dyn std::any::Any>| {
        sleep(HOLD).await;
        drop(held);
        "held".to_string()
    };
    macro_rules! act {
        ($name:literal, $body:expr) => {
            async {
                loop {
                    let outcome: String = $body;
                    *tally.borrow_mut().entry(($name, outcome)).or_default() += 1;
                    sleep(Duration::from_secs(1)).await;
                }
            }
            .boxed_local()
        };
    }
    let (turns, interruption) = (tokio::sync::RwLock::new(()), tokio::sync::Notify::new());
    macro_rules! large {
        ($name:literal, $body:expr) => {
            act!($name, {
                let _turn = turns.read().await;
                tokio::select! {
                    outcome = async { $body } => outcome,
                    () = interruption.notified() => "interrupted".into(),
                }
            })
        };
    }
    // The append takes more than any other request, and seldom finds room. So the other large ones let it pass once.
    let let_an_append_pass = async {
        sleep(Duration::from_secs(seconds / 2)).await;
        let (_turn, ()) = tokio::join!(biased; turns.write(), async { interruption.notify_waiters() });
        let began = Instant::now();
        while let Err(error) = caller.append_to_list(1, None).await {
            assert!(began.elapsed() < 3 * HOLD, "the append finds no room: {error}");
        }
        println!("the append took {:.1?}", began.elapsed());
    };
    let sockets = || {
        let addresses = [cluster.address(1), cluster.fluss_address(1), cluster.nodes[&1].http.clone()];
        join_all((0..2000).map(|n| tokio::net::TcpStream::connect(addresses[n % 3].clone())))
    };
    let acts: Vec<LocalBoxFuture<()>> = vec![
        large!(
            "a large row 200 times, by bucket",
            format!("{:?}", caller.fetch_large_row_200_times(blobs).await.map_err(|s| s.code()))
        ),
        large!("a large row 200 times, by name", told(Err::<(), _>(caller.look_up_large_row_200_times().await))),
        large!("21 MiB of small rows", told(caller.upsert_small_rows("small").await)),
        large!("a prefix of 2M rows", told(caller.look_up_group().await)),
        large!("three wide scans", told(join_all((0..3).map(|_| caller.scan("wide"))).await.remove(0))),
        large!("fourteen appends", told(caller.append_to_list(14, None).await)),
        large!("one append", told(caller.append_to_list(1, None).await)),
        act!("idle followers", hold(Box::new(join_all((0..20).map(|_| caller.follow("idle"))).await)).await),
        large!("stalled scans", hold(Box::new(join_all((0..8).map(|_| caller.begin_scan("blobs"))).await)).await),
        large!("a slow upload", told(caller.upload_slowly(0).await)),
        act!("announced frames", hold(Box::new(crowd::announce_frames(&cluster.fluss_address(1)))).await),
        act!("idle sockets", hold(Box::new(sockets().await)).await),
        act!("10 MB over 1,000 buckets", told(write_rows(spread.clone(), 4000, 2500).await)),
        large!("a load into 400 buckets", told(write_rows(many.clone(), 3_000_000, 10).await)),
        act!("1,000 new writers", {
            let outcomes = stream::iter(0..1000).map(|_| write_rows(writers.clone(), 1, 600)).buffer_unordered(16);
            told(outcomes.collect::<Vec<_>>().await.into_iter().collect::<tabletd::Result<()>>())
        }),
        act!("a table with 1 MB of comment", {
            let created = crowd::create_commented(cluster, "commented").await;
            cluster.client(PATIENCE).await.drop_table("commented", true).await.unwrap();
            format!("{created:?}")
        }),
        act!("1,000 days of 32 buckets", {
            tokio::task::block_in_place(|| crowd::precreate(cluster, 1000).fails_with("has room for"));
            hold(Box::new(())).await
        }),
    ];
    pids.iter().for_each(|pid| std::fs::write(format!("/proc/{pid}/clear_refs"), "5").unwrap());
    let quiet = tokio::spawn(be_quiet(caller.clone(), Instant::now() + Duration::from_secs(seconds)));
    let rounds = tokio::select! {
        (rounds, ()) = futures::future::join(quiet, let_an_append_pass) => rounds,
        _ = join_all(acts) => unreachable!("they go on for ever"),
    };
    tally.borrow().iter().for_each(|((name, outcome), count)| println!("{name}: {count} times {outcome}"));
    let peaks = pids.map(|pid| mebibytes(pid, "VmHWM"));
    sleep(HOLD).await;
    for (index, pid) in pids.into_iter().enumerate() {
        let (idle, peak, after) = (idle[index], peaks[index], mebibytes(pid, "VmRSS"));
        let share = (peak - idle) / BUDGET_MEBIBYTES;
        println!(
            "server {}: {idle:.0} MiB idle, {peak:.0} at the peak ({share:.2} budgets more), {after:.0} after {HOLD:?}",
            index + 1
        );
    }
    let rounds = rounds.unwrap();
    let (median, slowest) = (rounds[rounds.len() / 2], rounds[rounds.len() - 1]);
    println!("the quiet client: {} rounds, no error, median {median:.0?}, slowest {slowest:.1?}", rounds.len());
    assert!(peaks.iter().zip(idle).all(|(peak, idle)| *peak <= 1.25 * BUDGET_MEBIBYTES + idle));
}

pub async fn followers() {
    crowd::raise_own_file_limit();
    let cluster = Cluster::empty(false, &["default.replication.factor=1"]).with_nodes(1, 1);
    crowd::create_quiet(&cluster);
    cluster.create("idle", "id INT, blob BYTES", "--key id --buckets 4");
    let (caller, pid, mut followers) = (Caller(cluster.address(1)), cluster.nodes[&1].pid(), Vec::new());
    let idle = mebibytes(pid, "VmRSS");
    for _ in 0..1000 {
        followers.push(caller.follow("idle").await.unwrap());
    }
    let before = cpu_seconds(pid);
    sleep(Duration::from_secs(10)).await;
    let (busy, held) = ((cpu_seconds(pid) - before) * 10.0, mebibytes(pid, "VmRSS") - idle);
    println!("1,000 idle followers, each on its own connection: {held:.0} MiB, {busy:.1}% of a core");
    for size_bytes in [100, 1 << 20] {
        let began = Instant::now();
        fill(&cluster, "idle", [vec![(size_bytes as i64).into(), Value::Bytes(vec![7; size_bytes])]]).await;
        let hear = followers.iter_mut().map(async |follower| assert_eq!(crowd::next_changes(follower).await, 1));
        tokio::join!(join_all(hear), async { caller.quiet_round().await.unwrap() });
        println!(
            "all have a row of {size_bytes} bytes after {:.2?}; peak {:.0} MiB",
            began.elapsed(),
            mebibytes(pid, "VmHWM")
        );
    }
}
