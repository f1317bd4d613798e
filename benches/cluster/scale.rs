//! Whether costs grow in proportion: with replicas, tables and columns.

use std::time::{Duration, Instant};

use tabletd::{Field, Schema, TableDescriptor, Value};
use tabletd_harness::crowd::{self, Caller, fill};
use tabletd_harness::usage::{cpu_seconds, mebibytes, wait_long, wait_until_quiet};
use tabletd_harness::*;

fn one_server() -> Cluster {
    Cluster::empty(false, &["memory.budget=1GiB", "default.replication.factor=1"]).with_nodes(1, 1)
}

fn wait_green(cluster: &Cluster) {
    cluster.cli("status --wait-green 10m").ok();
}

/// Every bucket has rows, and a hundred stay in use.
pub async fn idle_replicas() {
    println!(
        "| Replicas | Create | Write to each | Coordinator's CPU | Peak memory | Peak files | Idle CPU | First lookup | Restart |"
    );
    for tables in [10, 50, 100] {
        let mut cluster = one_server();
        cluster.nodes[&1].limit_files(Some(10_000));
        let (server, coordinator, began) = (cluster.nodes[&1].pid(), cluster.nodes[&C1].pid(), Instant::now());
        (0..tables).for_each(|n| cluster.create(&format!("t{n}"), "id INT, blob BYTES", "--key id --buckets 100"));
        wait_green(&cluster);
        let (created, mut files) = (began.elapsed(), 0);
        let rows = || (0..2000).map(|id| vec![id.into(), Value::Bytes(vec![7; 100])]);
        for number in 0..tables {
            fill(&cluster, &format!("t{number}"), rows()).await;
            fill(&cluster, "t0", rows()).await;
            files = files.max(cluster.nodes[&1].metric("open_files"));
        }
        let (written, coordinating) = (began.elapsed() - created, cpu_seconds(coordinator));
        wait_long("idle tablets to close", || cluster.nodes[&1].metric("open_tablets") <= 512);
        wait_until_quiet(&[coordinator]);
        let before = cpu_seconds(server);
        tokio::time::sleep(Duration::from_secs(10)).await;
        let idle = (cpu_seconds(server) - before) * 10.0;
        let table = cluster.table("t1").await;
        let began = Instant::now();
        assert!(table.lookup(&[[7.into()]]).await.unwrap()[0].is_some());
        let (lookup, peak) = (began.elapsed(), mebibytes(server, "VmHWM"));
        assert!(!cluster.nodes[&1].output().contains("open files"), "{}", cluster.nodes[&1].output());

        let began = Instant::now();
        cluster.node(1).kill().spawn().limit_files(Some(10_000));
        cluster.node(1).wait_ready();
        wait_green(&cluster);
        let (restart, peak) = (began.elapsed(), peak.max(mebibytes(cluster.nodes[&1].pid(), "VmHWM")));
        (0..tables).for_each(|n| assert_eq!(cluster.cli(&format!("scan t{n} --count")).json(), 2000));
        println!(
            "| {} | {created:.1?} | {written:.1?} | {coordinating:.2} s | {peak:.0} MiB | {files} | {idle:.1}% | {lookup:.1?} | {restart:.1?} |",
            tables * 100
        );
    }
}

pub async fn many_tables() {
    let descriptor = TableDescriptor::new(Schema::new(Field::parse_list("id INT").unwrap(), vec!["id".into()]));
    for tables in [200, 2000, 10_000] {
        let cluster = one_server();
        let (client, coordinator) = (cluster.client(PATIENCE).await, cluster.nodes[&C1].pid());
        let (began, before) = (Instant::now(), cpu_seconds(coordinator));
        for number in 0..tables {
            client.create_table(&format!("t{number}"), &descriptor, false).await.unwrap();
        }
        wait_green(&cluster);
        let (used, resident) = (cpu_seconds(coordinator) - before, mebibytes(cluster.nodes[&1].pid(), "VmRSS"));
        println!(
            "{tables} tables: {:.1?}, {used:.2} s of the coordinator's CPU, {resident:.0} MiB in the server",
            began.elapsed()
        );
    }
}

pub async fn wide_rows() {
    let cluster = one_server();
    for columns in [200, 4000] {
        let (name, caller) = (format!("t{columns}"), Caller(cluster.address(1)));
        crowd::create_wide(&cluster, &name, columns, 0).await;
        let cell = |id, n| (format!("c{n}"), proto::Value { kind: Some(proto::value::Kind::IntValue(id as i64)) });
        let row = |id| proto::Row { values: (0..columns).map(|n| cell(id, n)).collect() };
        let (rows, before) = (Vec::from_iter((0..200_000 / columns).map(row)), cpu_seconds(cluster.nodes[&1].pid()));
        for _ in 0..50 {
            caller.upsert(&name, rows.clone()).await.unwrap();
        }
        println!(
            "{columns} columns: {:.0} ns of CPU for each cell",
            (cpu_seconds(cluster.nodes[&1].pid()) - before) * 100.0
        );
    }
}
