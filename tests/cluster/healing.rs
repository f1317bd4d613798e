//! What a cluster does by itself about a server that is gone.

use std::time::Duration;

use crate::moves::counts;
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_crash_ends_a_session_without_its_timeout_but_a_reset_connection_does_not() {
    let mut cluster = Cluster::empty(true, &["session.timeout=1h"]).refusing_for_the_dead().with_nodes(1, 3);
    let workload = Workload::start(&cluster.create_sums("").await);
    cluster.network.set(3, C1, Link::Reset);
    cluster.network.set(C1, 3, Link::Reset);
    cluster.node(1).kill();
    cluster.wait_leader(2);
    // It has been silent for longer than the other.
    assert_eq!(counts(&cluster, "live"), [false, true, true]);
    cluster.network.heal();
    cluster.node(1).start();
    workload.finish(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn four_servers_lose_one_for_good_and_turn_green_with_no_command() {
    let mut cluster = Cluster::start(4, &["server.replace-after=1s", "snapshot.interval=1s", "log.segment-size=4KiB"]);
    let workload = Workload::start(&cluster.create_sums("--buckets 4 --option table.log.ttl=1s").await);
    cluster.node(1).wipe();
    wait_until("its replicas to be rebuilt", || counts(&cluster, "in_sync_replicas") == [4, 4, 4]);
    cluster.wait_green();

    cluster.node(2).kill();
    cluster.wait_for_reason("server 2 is down; start it, or add a server, since none is spare");
    cluster.define(5).start();
    wait_until("the new server to take its place", || counts(&cluster, "id") == [3, 4, 5]);
    cluster.node(2).start();
    wait_until("it to get a share again", || counts(&cluster, "in_sync_replicas") == [3; 4]);
    wait_until("its other copy to go", || cluster.nodes[&2].logs().len() == 3);
    workload.finish(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn coordinators_that_are_150_ms_apart_serve_and_replace_their_leader() {
    let mut cluster = Cluster::empty(true, &[]).refusing_for_the_dead().with_nodes(3, 3);
    for (from, to) in [C1, C2, C3].into_iter().flat_map(|from| [C1, C2, C3].map(|to| (from, to))) {
        if from != to {
            cluster.network.set(from, to, Link::Delayed(Duration::from_millis(75)));
        }
    }
    let workload = Workload::start(&cluster.create_sums("").await);
    let active = 100 + wait_for("an active coordinator", || cluster.quorum())["leader"].as_u64().unwrap() as u32;
    cluster.node(active).kill();
    cluster.node(1).kill();
    cluster.wait_bucket("another leader", |bucket| bucket["leader"].as_u64() > Some(1));
    cluster.create("later", "id INT", "--key id --replicas 2");
    [1, active].into_iter().for_each(|id| cluster.node(id).start());
    workload.finish(&cluster).await;
}

#[tokio::test]
async fn only_a_closed_port_counts_as_refusing() {
    use tabletd_client::transport::is_refusing;
    let cluster = Cluster::empty(false, &[]);
    let _open = std::net::TcpListener::bind(cluster.address(1)).unwrap();
    assert!(is_refusing(&cluster.address(2)).await);
    assert!(!is_refusing(&cluster.address(1)).await && !is_refusing("an address that cannot be dialled").await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_pushes_the_next_leader_with_its_epoch() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.create_sums("").await;
    let mut admin = proto::admin_client::AdminClient::connect(format!("http://{}", cluster.address(3))).await.unwrap();
    let mut watch = async || {
        admin
            .watch_metadata(proto::GetMetadataRequest { tables: vec!["sums".into()], ..Default::default() })
            .await
            .unwrap()
            .into_inner()
    };
    let (mut pushes, mut terms) = (watch().await, Vec::new());
    while terms.last().is_none_or(|(leader, _)| *leader != Some(2)) {
        match pushes.message().await.unwrap() {
            Some(push) => {
                terms.extend(push.metadata.unwrap().leaders.iter().map(|route| (route.leader, route.leader_epoch)))
            }
            // It lasts only so long, and this machine may be slow.
            None => pushes = watch().await,
        }
        if cluster.node(1).exit_status().is_none() {
            cluster.node(1).terminate();
        }
    }
    terms.dedup();
    assert_eq!(terms, [(Some(1), Some(0)), (Some(2), Some(1))]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failover_does_not_fill_a_survivor_with_a_standby() {
    let mut cluster = Cluster::start(3, &["snapshot.interval=1s", "replica.offline-retry=1s"]);
    let workload = Workload::start(&cluster.create_sums("").await);
    let min_free_bytes = cluster.nodes[&3].metric("disk_free_bytes") / 10 * 7;
    cluster.node(3).terminate().set(&format!("disk.min-free={min_free_bytes}")).start();
    cluster.wait_green();
    cluster.node(1).kill();
    cluster.wait_for_reason("there is no standby: server 3 has no room for the rows");
    cluster.wait_for_reason("server 3: the disk is nearly full");
    workload.progress();

    cluster.node(3).terminate().set("disk.min-free=256MiB").start();
    cluster.wait_bucket("it to stand by", |bucket| bucket["standby"] == 3);
    cluster.node(1).start();
    workload.finish(&cluster).await;
}

/// Rows in a table file, and a log of several segments. Nothing reads either again.
async fn settled_with_scrubbing(servers: u32) -> Cluster {
    let mut cluster = Cluster::start(
        servers,
        &["scrub.interval=500ms", "log.segment-size=4KiB", "replica.offline-retry=1s", "log.upload-interval=0"],
    );
    let table = cluster.create_sums(&format!("--replicas {servers}")).await;
    for round in 0..10 {
        crowd::fill(&cluster, "sums", (0..200).map(|id| vec![(round * 200 + id).into(), i64::MAX.into()])).await;
    }
    let standby = servers.min(2);
    cluster.node(standby).terminate().start();
    cluster.wait_green();
    assert_eq!(table.count(None).await.unwrap(), 2000);
    cluster
}

fn rot(node: &Node, suffix: &str) {
    let mut found = files(&node.data().join("buckets"), suffix);
    if suffix == ".sst" {
        found.sort_by_key(|path| std::cmp::Reverse(path.metadata().unwrap().len()));
    }
    flip_bit(&found[0], 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn rot_that_nobody_reads_is_found_and_repaired_from_another_copy() {
    let mut cluster = settled_with_scrubbing(3).await;
    // A leader's rows are flushed when it stops, and it opens them again if nobody else can lead.
    [2, 3, 1].into_iter().for_each(|id| _ = cluster.node(id).terminate());
    [1, 2, 3].into_iter().for_each(|id| cluster.node(id).start());
    cluster.wait_green();
    for (server, suffix) in [(1, ".sst"), (3, ".segment"), (2, ".segment")] {
        let node = &cluster.nodes[&server];
        assert_eq!(node.metric("scrub_findings_total"), 0);
        match server {
            2 => std::fs::remove_file(&files(&node.data(), suffix)[1]).unwrap(),
            _ => rot(node, suffix),
        }
        wait_until("the damage to be found", || node.metric("scrub_findings_total") > 0);
        cluster.wait_for_equal_logs();
        wait_until("the replica to be whole", || cluster.cli("verify sums --timeout 5s").status == 0);
        cluster.wait_green();
    }
    assert_eq!(cluster.check().await.len(), 2000);
}

#[tokio::test(flavor = "multi_thread")]
async fn rot_in_the_only_copy_is_named_and_stops_nothing() {
    let cluster = settled_with_scrubbing(1).await;
    let epoch = || cluster.cli("buckets sums").json()["leader_epoch"].clone();
    let before = epoch();
    for suffix in [".sst", ".segment"] {
        rot(&cluster.nodes[&1], suffix);
        cluster.wait_for_reason(suffix);
    }
    cluster.wait_for_reason("server 1: a replica of fluss.sums is damaged");
    cluster.wait_green();
    assert_eq!(epoch(), before);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_disk_that_takes_no_writes_is_not_taken_for_rot() {
    let mut cluster = settled_with_scrubbing(1).await;
    cluster.node(1).terminate().env.insert("TABLETD_LOG", "tabletd::service::scrub=debug".into());
    cluster.node(1).start();
    cluster.wait_green();
    let node = &cluster.nodes[&1];
    std::fs::write(node.home.join("full"), "/scratch/").unwrap();
    wait_until("a check to give up", || node.output().contains("files cannot be checked"));
    assert_eq!(node.metric("scrub_findings_total"), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn wrong_clocks_are_named_and_expire_nothing() {
    let mut cluster = Cluster::start(4, &["log.segment-size=1KiB"]);
    cluster.create("days", "id INT, day STRING", "--partition-by day --option table.auto-partition.enabled=true");
    [3, 1].into_iter().for_each(|days| _ = cluster.cli(&format!("partition create days {}", days_ago(days))).ok());
    cluster.create("kept", "id INT", "--replicas 4");
    cluster.create("brief", "id INT", "--replicas 4 --option table.log.ttl=1s");
    crowd::fill(&cluster, "kept", (0..1000).map(|id| vec![id.into()])).await;
    for (id, days) in [(C1, 30), (1, 400)] {
        cluster.node(id).terminate().env.insert("FAULTS_SKEW", (days * 86_400).to_string());
        cluster.node(id).start();
    }
    cluster.wait_for_reason("the clock of coordinator 1 is 30 days ahead");
    cluster.wait_for_reason("the clock of server 1 is 400 days ahead");
    cluster.wait_green();

    // What is due by the right time still goes, so both have had their chance.
    cluster.cli("table alter days --option table.auto-partition.num-retention=2").ok();
    let listed = cluster.cli("partition list days").stdout;
    assert!(listed.contains(&days_ago(1)) && !listed.contains(&days_ago(3)), "{listed}");
    let log_bytes = |name: &str| {
        let prefix = format!("{}-", cluster.cli(&format!("table describe {name}")).json()["id"]);
        cluster.nodes[&1]
            .logs()
            .iter()
            .filter(|(bucket, _)| bucket.starts_with(&prefix))
            .map(|(_, log)| log.len())
            .sum::<usize>()
    };
    crowd::fill(&cluster, "brief", (0..1000).map(|id| vec![id.into()])).await;
    wait_until("the brief log to be trimmed", || log_bytes("brief") == 0);
    assert!(log_bytes("kept") > 0);
}
