//! Snapshots, retention, and the replicas that are rebuilt from them.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use crate::support::*;

const OFTEN: [&str; 2] = ["snapshot.interval=500ms", "log.segment-size=4KiB"];
const SHORT_TTL: &str = "--option table.log.ttl=1s";

pub fn wait_trimmed(cluster: &Cluster, server: u32) {
    wait_until("the log to be trimmed", || {
        files(&cluster.nodes[&server].data(), "/00000000000000000000.segment").is_empty()
    });
}

fn wait_all_trimmed(cluster: &Cluster) {
    wait_until("every log to be empty", || cluster.nodes.values().all(|node| node.log_bytes() == 0));
}

/// Each manifest's files, oldest snapshot first.
fn snapshots(cluster: &Cluster) -> Vec<Vec<PathBuf>> {
    let remote = Path::new(&cluster.remote);
    let manifests = files(remote, "manifest.json")
        .into_iter()
        .filter_map(|path| serde_json::from_slice::<Json>(&fs::read(path).ok()?).ok());
    manifests
        .map(|manifest| {
            manifest["files"]
                .as_array()
                .unwrap()
                .iter()
                .map(|file| remote.join(file["path"].as_str().unwrap()))
                .collect()
        })
        .collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_standby_takes_over_while_s3_is_unreachable() {
    let (mut cluster, _minio) = Cluster::empty(true, &[&OFTEN[..], &["log.upload-interval=0"]].concat()).on_s3(3);
    let refused = cluster.define(4).set("s3.secret-key=wrong-secret").spawn();
    assert_eq!(refused.wait_exit(), 2);
    assert!(
        refused.output().contains("credentials") && !refused.output().contains("wrong-secret"),
        "{}",
        refused.output()
    );

    assert_eq!(cluster.define(4).set("s3.secret-key=").set("s3.access-key=").spawn().wait_exit(), 2);

    let workload = Workload::start(&cluster.create_sums(SHORT_TTL).await);
    wait_trimmed(&cluster, 3);
    for server in [1, 2, 3] {
        cluster.network.set(server, 50, Link::Held);
    }
    cluster.node(1).kill();
    workload.progress();
    assert!(!cluster.nodes[&2].output().contains("downloading"));
    let standby = &cluster.cli("status").lines()[0]["servers"][2];
    assert_eq!((&standby["standby_replicas"], &standby["ready_standby_replicas"]), (&1.into(), &0.into()));
    cluster.network.heal();
    cluster.node(1).start();
    cluster.wait_green();
    assert!(cluster.nodes[&3].output().contains("downloading"));

    // An upload that is stalled does not hold up a shutdown.
    cluster.network.set(2, 50, Link::Held);
    wait_until("an upload to begin", || !files(&cluster.nodes[&2].data().join("scratch"), "CURRENT").is_empty());
    cluster.node(2).terminate();
    assert_eq!(cluster.cli("buckets sums").json()["leader"], 3);
    cluster.network.heal();
    cluster.node(2).start();
    workload.finish(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn kept_snapshots_stay_whole_and_others_are_deleted() {
    let mut cluster = Cluster::start(4, &OFTEN);
    let workload = Workload::start(&cluster.create_sums(SHORT_TTL).await);
    let shares_files = |files: &Vec<PathBuf>| files.iter().any(|file| file.parent() != files[0].parent());
    wait_until("an incremental snapshot", || snapshots(&cluster).iter().any(shares_files));
    // Its commit goes unanswered, and is refused if it is repeated after the leader has changed.
    cluster.network.set(1, C1, Link::RepliesHeld);
    wait_until("a lost reply", || cluster.nodes[&1].output().contains("commit is unanswered"));
    cluster.network.set(1, C1, Link::Held);
    cluster.wait_leader(2);
    cluster.network.heal();
    cluster.wait_green();
    cluster.cli("drain 2").ok();
    let rounds = workload.stop().await;
    wait_all_trimmed(&cluster);
    let remote = PathBuf::from(&cluster.remote).join("tables");
    wait_until("just the files of two snapshots", || {
        let kept = snapshots(&cluster);
        let mut used = [kept.concat(), files(&remote, "manifest.json")].concat();
        used.sort();
        used.dedup();
        let is_of_a_snapshot = |path: &PathBuf| !path.parent().unwrap().ends_with("log");
        kept.len() == 2 && used.into_iter().eq(files(&remote, "").into_iter().filter(is_of_a_snapshot))
    });

    // With the logs gone, a restart of everything has only the rows and the snapshots to go by.
    cluster.nodes.values_mut().for_each(|node| _ = node.kill());
    cluster.nodes.values_mut().for_each(|node| _ = node.spawn());
    assert_eq!(cluster.check().await, Vec::from_iter((0..KEYS).map(|id| vec![id.into(), rounds.into()])));
    cluster.cli("table drop sums --purge").ok();
    wait_until("the remote files to go", || files(&remote, "").is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn an_idle_table_frees_its_log_after_a_restart() {
    let mut cluster = Cluster::start(3, &OFTEN);
    let rounds = Workload::start(&cluster.create_sums("").await).stop().await;
    wait_until("a snapshot", || !snapshots(&cluster).is_empty());
    cluster.nodes.values_mut().for_each(|node| _ = node.kill());
    cluster.nodes.values_mut().for_each(|node| _ = node.spawn());
    cluster.cli(&format!("table alter sums {SHORT_TTL}")).ok();
    wait_all_trimmed(&cluster);
    assert_eq!(cluster.check().await, Vec::from_iter((0..KEYS).map(|id| vec![id.into(), rounds.into()])));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_broken_snapshot_is_replaced_and_a_true_gap_is_never_served() {
    let mut cluster = Cluster::start(3, &OFTEN);
    let workload = Workload::start(&cluster.create_sums(SHORT_TTL).await);
    wait_trimmed(&cluster, 1);
    let rounds = workload.stop().await;
    wait_all_trimmed(&cluster);
    // Its oldest file is the likeliest to be shared with the snapshot before it.
    let break_newest = |cluster: &Cluster| {
        let newest = snapshots(cluster).pop().unwrap();
        fs::remove_file(newest.iter().find(|file| file.extension().is_some_and(|kind| kind == "sst")).unwrap()).unwrap()
    };
    break_newest(&cluster);
    cluster.node(2).terminate().wipe().start();
    cluster.wait_green();
    assert!(cluster.nodes[&3].output().contains("cannot be used"));
    cluster.node(1).terminate();
    assert_eq!(
        (cluster.cli("buckets sums").json()["leader"].clone(), cluster.cli("get sums id=0").json()["total"].clone()),
        (3.into(), rounds.into())
    );

    cluster.node(1).start();
    cluster.wait_green();
    for id in [1, 2, 3] {
        cluster.node(id).kill();
    }
    break_newest(&cluster);
    for id in [1, 2, 3] {
        files(&cluster.nodes[&id].data(), "CURRENT")
            .iter()
            .for_each(|kv| fs::remove_dir_all(kv.parent().unwrap()).unwrap());
        cluster.node(id).start();
    }
    cluster.wait_for_reason("no whole snapshot");
    cluster.cli("scan sums --count --timeout 1s").fails_with("gave up");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_follower_behind_the_log_start_survives_a_crash_at_each_step_of_its_reset() {
    let mut cluster = Cluster::start(3, &OFTEN);
    let table = cluster.create_sums(SHORT_TTL).await;
    let mut writer = table.writer();
    let mut write = async || writer.upsert(&[1.into(), 1.into()]).await.and(writer.flush().await).unwrap();
    write().await;
    let (data, stale) = (cluster.node(3).terminate().data(), cluster.path("stale"));
    assert!(tool("cp").arg("-a").args([&data, &stale]).status().unwrap().success());
    write().await;
    wait_until("the leader's log to be empty", || cluster.nodes[&1].log_bytes() == 0);

    let mut crashes = 0;
    loop {
        cluster.node(3).wipe().env.insert("FAULTS_CRASH", format!("{}:/log", crashes + 1));
        assert!(tool("cp").arg("-a").args([&stale, &data]).status().unwrap().success());
        let in_sync = |cluster: &Cluster| cluster.cli("buckets sums").json()["isr"].as_array().unwrap().len() == 3;
        cluster.node(3).spawn();
        wait_until("a crash or the end of the reset", || cluster.node(3).exit_status().is_some() || in_sync(&cluster));
        if cluster.node(3).exit_status().is_none() {
            break;
        }
        crashes += 1;
        cluster.node(3).env.remove("FAULTS_CRASH");
        cluster.node(3).start();
        cluster.wait_isr(&[1, 2, 3]);
        assert_eq!(files(&cluster.node(3).terminate().data(), ".segment").len(), 1);
    }
    assert!(crashes >= 6, "only {crashes} steps");
    cluster.node(3).kill().env.remove("FAULTS_CRASH");
    cluster.node(3).start();
    // It leads, and takes the old writer's next sequence only if the reset brought the writer's state.
    for id in [2, 1] {
        cluster.wait_green();
        cluster.node(id).terminate().start();
    }
    cluster.wait_leader(3);
    assert!(
        files(&data, ".summary")
            .iter()
            .any(|summary| String::from_utf8_lossy(&fs::read(summary).unwrap()).contains("[[0,0,1],[1,1,3]]"))
    );
    write().await;
    assert_eq!(cluster.check().await, [[1.into(), 3.into()]]);
}
