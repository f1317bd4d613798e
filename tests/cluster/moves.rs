//! Moving replicas and leaders on purpose.

use serde_json::Value as Json;

use crate::support::*;

pub fn counts(cluster: &Cluster, counter: &str) -> Vec<Json> {
    cluster.cli("status").lines()[0]["servers"]
        .as_array()
        .unwrap()
        .iter()
        .map(|server| server[counter].clone())
        .collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_server_is_filled_and_an_old_one_drained_under_load() {
    let mut cluster = Cluster::start(
        3,
        &["leader.auto-return=true", "move.limit=1", "snapshot.interval=1s", "log.segment-size=4KiB"],
    );
    let workload = Workload::start(&cluster.create_sums("--buckets 4 --option table.log.ttl=1s").await);
    cluster.cli("drain 1").fails_with("would leave 2");
    cluster.define(4).start();
    wait_until("it to get its share with no command", || counts(&cluster, "num_replicas") == [3; 4]);
    cluster.cli("rebalance").ok();
    cluster.wait_green();
    assert_eq!(
        (counts(&cluster, "num_replicas"), counts(&cluster, "num_leader_replicas")),
        (vec![3.into(); 4], vec![1.into(); 4])
    );

    // Nothing can move while the others cannot be reached.
    let hold = |cluster: &Cluster| [2, 3, 4].map(|server| cluster.network.set(C1, server, Link::Held));
    hold(&cluster);
    cluster.cli("drain 1 --no-wait").ok();
    assert_eq!(counts(&cluster, "num_replicas").iter().filter_map(Json::as_u64).sum::<u64>(), 13, "one move at a time");
    cluster.cli("drain 1 --cancel").ok();
    assert_eq!(counts(&cluster, "num_replicas"), [3; 4]);
    cluster.cli("drain 1 --no-wait").ok();
    cluster.node(C1).kill();
    cluster.network.heal();
    cluster.node(C1).start();
    wait_until("the drain to resume and end", || counts(&cluster, "num_replicas") == [0, 4, 4, 4]);
    wait_until("its files to go", || cluster.nodes[&1].logs().is_empty());
    cluster.node(1).terminate();

    for (replicas, total) in [(1, 4), (3, 12)] {
        cluster.cli(&format!("table alter sums --replicas {replicas}")).ok();
        wait_until("the new replica count", || {
            counts(&cluster, "num_replicas").iter().filter_map(Json::as_u64).sum::<u64>() == total
        });
    }
    workload.finish(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_standby_can_be_switched_without_an_election() {
    let mut cluster = Cluster::start(3, &[]);
    let workload = Workload::start(&cluster.create_sums("").await);
    cluster.cli("table alter sums --option table.kv.standby-replica.enabled=false").ok();
    let bucket = cluster.cli("buckets sums").json();
    assert_eq!((&bucket["leader"], &bucket["standby"], &bucket["leader_epoch"]), (&1.into(), &Json::Null, &0.into()));
    cluster.node(1).terminate().start();
    cluster.cli("table alter sums --option table.kv.standby-replica.enabled=true").ok();
    workload.finish(&cluster).await;
    assert_eq!(counts(&cluster, "ready_standby_replicas").iter().filter_map(Json::as_u64).sum::<u64>(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crash_while_a_moved_replica_is_deleted_leaves_no_part_of_its_log() {
    let mut cluster = Cluster::start(2, &["log.segment-size=1KiB"]);
    let table = cluster.create_sums("--replicas 1").await;
    for id in 0..60 {
        add(&table, id, 1).await.unwrap();
    }
    let crash = format!("4:scratch/{}-0-0/log", cluster.cli("table describe sums").json()["id"]);
    cluster.node(1).terminate().env.insert("FAULTS_CRASH", crash);
    cluster.node(1).start();
    cluster.cli("drain 1 --no-wait").ok();
    cluster.node(1).wait_exit();
    assert!(cluster.nodes[&1].logs().is_empty());
    assert!(!files(&cluster.nodes[&1].data(), ".segment").is_empty(), "it has crashed halfway");
    cluster.node(1).env.remove("FAULTS_CRASH");
    cluster.node(1).start();
    assert!(files(&cluster.nodes[&1].data(), ".segment").is_empty());
    assert_eq!(cluster.check().await.len(), 60);
}
