//! What a cluster says of itself.

use std::time::Duration;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use tabletd::ErrorCode;

use crate::moves::counts;
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn it_is_red_for_as_long_as_a_bucket_refuses_writes() {
    let mut cluster = Cluster::start(3, &[]);
    let table = cluster.create_sums("--option table.min-in-sync-replicas=3").await;
    let impatient = cluster.impatient("sums", Duration::from_secs(2)).await;
    cluster.cli("table alter sums --replicas 2").fails_with("more than the replica count, 2");
    cluster.node(3).terminate();
    cluster.wait_for_reason("writes are refused, because too few replicas are in sync: server 3 is down");
    assert_eq!(cluster.cli("status").lines()[0]["status"], "RED");
    assert_eq!(counts(&cluster, "refusing_leader_replicas"), [1, 0, 0]);
    assert_eq!(counts(&cluster, "green"), [false, true, false]);
    wait_until("the leader's own view to agree", || cluster.nodes[&1].metric("refusing_leader_replicas") == 1);
    assert_eq!(refusal_of_add(&impatient).await, ErrorCode::NotEnoughReplicas);

    cluster.cli("table alter sums --reset table.min-in-sync-replicas").ok();
    add(&table, 2, 1).await.unwrap();
    assert_eq!(cluster.cli("status").lines()[0]["status"], "YELLOW");
}

#[tokio::test(flavor = "multi_thread")]
async fn lost_remote_storage_is_told_of_and_holds_up_no_restart() {
    let cluster = Cluster::start(1, &["snapshot.interval=1s", "metadata.backup-interval=1s"]);
    let table = cluster
        .create_sums("--replicas 1 --option table.datalake.enabled=true --option table.datalake.freshness=1s")
        .await;
    wait_until("a backup", || cluster.cli("status").lines()[0]["last_backup_ms"].is_i64());
    // A file takes the folder's place in one step, so that no write can make the folder again.
    let aside = cluster.path("aside");
    let swap = || renameat_with(CWD, &cluster.remote, CWD, &aside, RenameFlags::EXCHANGE).unwrap();
    std::fs::write(&aside, "").unwrap();
    swap();
    add(&table, 1, 1).await.unwrap();
    cluster.cli("database create changed").ok();
    for reason in [
        "server 1: remote storage cannot be reached",
        "server 1: snapshots are overdue",
        "fluss.sums: the lake cannot be written",
        "cannot be backed up",
    ] {
        cluster.wait_for_reason(reason);
    }
    assert!(cluster.cli("table stats sums").json()["lake_lag_ms"].as_u64() > Some(10_000));
    cluster.wait_green();

    swap();
    wait_until("the reasons to go", || cluster.cli("status").lines()[0]["reasons"] == serde_json::json!([]));
    wait_until("the lake to have everything", || cluster.cli("table stats sums").json()["lake_lag_ms"] == 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn stats_say_which_table_is_big_or_hot_and_metrics_name_only_some() {
    let cluster = Cluster::start(2, &["default.replication.factor=2"]);
    let hot = cluster.create_sums("--buckets 2").await;
    cluster.create("events", "id INT, text STRING", "");
    (0..25).for_each(|number| cluster.create(&format!("idle{number:02}"), "id INT", ""));
    crowd::fill(
        &cluster,
        "events",
        (0..5000).map(|id| vec![id.into(), format!("{:x}", rand::random::<u128>()).into()]),
    )
    .await;
    let workload = Workload::start(&hot);
    let first = |measure: &str| cluster.cli(&format!("table stats --by {measure}")).json();
    wait_until("the big table to be measured", || {
        let stats = first("rows");
        let [one, all] = ["size_bytes", "disk_bytes"].map(|key| stats[key].as_u64().unwrap());
        stats["table"] == "fluss.events" && stats["rows"] == 5000 && one > 80_000 && all == 2 * one
    });
    for (measure, key) in [("reads", "reads_per_second"), ("writes", "writes_per_second")] {
        wait_until("the hot table to come first", || {
            let stats = first(measure);
            stats["table"] == "fluss.sums"
                && stats["rows"] == KEYS
                && stats[key].as_f64() > Some(0.0)
                && stats["lake_lag_ms"].is_null()
        });
    }
    workload.stop().await;
    cluster.cli("table stats missing").fails_with("does not exist");

    let metrics = cluster.nodes[&C1].get("/metrics").unwrap();
    let rows = Vec::from_iter(metrics.lines().filter(|line| line.starts_with("tabletd_table_rows{")));
    assert!(rows.contains(&"tabletd_table_rows{table=\"fluss.events\"} 5000.0") && rows.len() < 27, "{rows:?}");
}
