//! A server at its limit on open files.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tabletd::Value;

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn standbys_give_way_to_leaders_and_say_why() {
    let cluster = Cluster::start(2, &["replica.offline-retry=100ms"]);
    let workload = Workload::start(&cluster.create_sums("--buckets 48 --replicas 2").await);
    let node = &cluster.nodes[&1];
    // Idle tablets doze to make room, so the limit follows the files down until that is not enough.
    let mut limits = Vec::new();
    wait_until("a standby to lack files", || {
        let limit = node.metric("open_files") + 40;
        if limits.last().is_none_or(|last| limit < *last) {
            node.limit_files(Some(limit));
            assert_eq!(node.metric("open_files_limit"), limit);
            limits.push(limit);
        }
        let status = cluster.cli("status").stdout;
        limits.iter().any(|limit| status.contains(&format!("near its limit of {limit} open files")))
    });

    cluster.create("more", "id INT", "--key id --buckets 12 --replicas 1");
    wait_until("the new leaders", || node.metric("active_leader_replicas") == 24 + 6);
    workload.progress();
    assert!(!node.output().contains("Too many open files"));

    node.limit_files(None);
    workload.finish(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_whose_flush_found_no_descriptor_are_reopened_without_a_restart() {
    let cluster = Cluster::dev(&["replica.offline-retry=100ms"]);
    cluster.create("blobs", "id INT, total BIGINT, blob BYTES", "--key id --option fields.total.agg=sum");
    let (table, stop) = (cluster.table("blobs").await, Arc::<AtomicBool>::default());
    let mut writer = table.writer();
    let row = [1.into(), 1.into(), Value::Bytes(vec![7; 256 << 10])];
    writer.upsert(&row).await.unwrap();
    writer.flush().await.unwrap();

    let (node, stopped) = (&cluster.nodes[&1], stop.clone());
    node.limit_files(Some(0));
    let writes = tokio::spawn(async move {
        let mut written = 1;
        while written < 2000 && !stopped.load(SeqCst) {
            writer.upsert(&row).await.unwrap();
            writer.flush().await.unwrap();
            written += 1;
        }
        written
    });
    let is_that_failure = |line: &str| line.contains("the rows") && line.contains("Too many open files");
    wait_until("RocksDB to stop", || node.output().lines().any(is_that_failure));
    stop.store(true, SeqCst);
    node.limit_files(None);
    let written = writes.await.unwrap();
    assert_eq!(total(&table, 1).await.unwrap(), written);
}
