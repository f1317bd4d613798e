//! Three coordinators.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value as Json;
use tabletd::{ErrorCode, Field, Schema, TableDescriptor};

use crate::moves::counts;
use crate::support::*;

fn start(servers: u32, settings: &[&str]) -> Cluster {
    Cluster::empty(true, settings).with_nodes(3, servers)
}

#[track_caller]
fn wait_members(cluster: &Cluster, voters: &[u32], observers: &[u32]) -> Json {
    let ids = |members: &Json| Vec::from_iter(members.as_array().unwrap().iter().map(|member| member["id"].clone()));
    wait_for("the quorum's members", || {
        cluster.quorum().filter(|quorum| ids(&quorum["voters"]) == voters && ids(&quorum["observers"]) == observers)
    })
}

fn active(cluster: &Cluster) -> u32 {
    100 + wait_for("an active coordinator", || cluster.quorum())["leader"].as_u64().unwrap() as u32
}

fn directory_id(node: &Node) -> Json {
    serde_json::from_slice::<Json>(&std::fs::read(node.data().join("identity.json")).unwrap()).unwrap()["directory_id"]
        .clone()
}

#[test]
fn three_equal_nodes_found_one_cluster_and_any_disk_can_be_replaced() {
    let mut cluster = start(0, &["controller.quorum.snapshot-entries=4"]);
    let cluster_id = wait_members(&cluster, &[1, 2, 3], &[])["cluster_id"].clone();
    (0..8).for_each(|n| _ = cluster.cli(&format!("database create d{n}")).ok());
    // The founder is among them.
    for (index, id) in [C1, C2, C3].into_iter().enumerate() {
        cluster.node(id).wipe().start();
        let new = directory_id(cluster.node(id));
        wait_until("its new directory to vote", || {
            cluster.quorum().is_some_and(|quorum| quorum["voters"][index]["directory_id"] == new)
        });
        assert_eq!(wait_members(&cluster, &[1, 2, 3], &[])["cluster_id"], cluster_id);
    }
    assert_eq!(cluster.cli("database list").ok().lines().len(), 9);
    let alone = cluster.define_as(104, &["coordinator", "--id", "4", "--bootstrap"]).spawn();
    assert!(alone.wait_exit() == 2 && alone.output().contains("tabletd restore"), "{}", alone.output());
}

#[test]
fn voters_are_changed_by_hand_and_a_removed_one_stays_out() {
    let mut cluster = Cluster::empty(true, &[]).with_nodes(2, 0);
    cluster.define(C3).set("controller.quorum.auto.join.enable=false").start();
    wait_members(&cluster, &[1, 2], &[3]);
    // Removing the leader takes longer than several auto-join periods, in which 3 stays an observer.
    let (leaver, stayer) = if active(&cluster) == C1 { (1, 2) } else { (2, 1) };
    cluster.cli(&format!("quorum remove {leaver}")).ok();
    wait_until("its own add to be refused", || {
        cluster.nodes[&(100 + leaver)].output().contains("was removed from the quorum")
    });
    wait_members(&cluster, &[stayer], &[leaver, 3]);
    cluster.cli(&format!("quorum remove {stayer}")).fails_with("the only voter");
    cluster.cli(&format!("quorum add {stayer}")).fails_with("a voter already");
    for id in [3, leaver] {
        cluster.cli(&format!("quorum add {id}")).ok();
    }
    wait_members(&cluster, &[1, 2, 3], &[]);
}

#[test]
fn a_node_of_another_cluster_is_refused() {
    let (ours, mut theirs) = (Cluster::start(0, &[]), Cluster::start(1, &[]));
    theirs.nodes.values_mut().for_each(|node| _ = node.kill());
    theirs.define_as(1, &["server", "--id", "1", "--coordinator", &ours.address(C1)]);
    theirs.define_as(C2, &["coordinator", "--id", "2", "--join", &ours.address(C1)]);
    for id in [1, C2] {
        let node = theirs.node(id).spawn();
        assert!(node.wait_exit() == 2 && node.output().contains("belongs to cluster"), "{}", node.output());
    }
    let server = theirs.node(1).set("controller.quorum.auto.join.enable=true").spawn();
    assert!(server.wait_exit() == 2 && server.output().contains("is for coordinators"));
    wait_members(&ours, &[1], &[]);
}

#[test]
fn crashes_during_snapshots_and_compaction_lose_nothing() {
    let mut cluster = Cluster::start(0, &["controller.quorum.snapshot-entries=3"]);
    let mut created = Vec::new();
    for plan in ["1:snapshot.", "2:snapshot.", "3:snapshot.", "4:snapshot."]
        .into_iter()
        .map(String::from)
        .chain((8..16).map(|step| format!("{step}:.log")))
    {
        cluster.node(C1).kill().env.insert("FAULTS_CRASH", plan.clone());
        cluster.node(C1).spawn();
        wait_until("the crash", || {
            let name = format!("d{}", rand::random::<u32>());
            if cluster.cli(&format!("database create {name} --timeout 300ms")).status == 0 {
                created.push(name);
            }
            cluster.node(C1).exit_status().is_some()
        });
        assert_eq!(cluster.node(C1).exit_status(), Some(-1), "{plan}");
        cluster.node(C1).lose_unsynced_bytes().env.remove("FAULTS_CRASH");
        cluster.node(C1).start();
        let listed = cluster.cli("database list").ok().stdout;
        assert!(created.iter().all(|name| listed.contains(name)), "{plan}");
    }
    assert!(created.len() > 8 && cluster.node(C1).data().join("snapshot.json").exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn the_active_coordinator_may_be_killed_or_paused_under_load() {
    let mut cluster = start(3, &[]);
    let workload = Workload::start(&cluster.create_sums("--buckets 3").await);
    let killed = active(&cluster);
    cluster.node(killed).kill();
    cluster.create("after_kill", "id INT", "--key id");
    cluster.node(killed).start();
    cluster.wait_green();

    let (paused, old_epoch) = (active(&cluster), cluster.quorum().unwrap()["epoch"].as_u64().unwrap());
    cluster.nodes[&paused].signal(Signal::STOP);
    wait_until("a successor", || cluster.quorum().is_some_and(|quorum| quorum["epoch"].as_u64() > Some(old_epoch)));
    cluster.create("after_pause", "id INT", "--key id");
    cluster.nodes[&paused].signal(Signal::CONT);
    workload.finish(&cluster).await;
    let mut control =
        proto::control_client::ControlClient::connect(format!("http://{}", cluster.address(1))).await.unwrap();
    let late = control
        .update_metadata(proto::UpdateMetadataRequest {
            coordinator_epoch: old_epoch,
            replace: true,
            ..Default::default()
        })
        .await;
    assert!(late.unwrap_err().message().contains("is older than"));
    assert!(
        cluster.cli("buckets sums").lines().iter().all(|bucket| bucket["leader_epoch"] == 0),
        "no server was expired"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn buckets_serve_for_a_minute_without_any_coordinator() {
    let mut cluster = start(3, &[]);
    let workload = Workload::start(&cluster.create_sums("--buckets 3").await);
    for id in [C1, C2, C3] {
        cluster.node(id).kill();
    }
    let stopped = std::time::Instant::now();
    cluster.cli("status").fails_with("gave up");
    while stopped.elapsed() < Duration::from_secs(60) {
        workload.progress();
    }
    assert_eq!(cluster.cli("scan sums --count").json(), KEYS);
    for id in [C1, C2, C3] {
        cluster.node(id).spawn();
    }
    workload.finish(&cluster).await;
    assert!(
        cluster.cli("buckets sums").lines().iter().all(|bucket| bucket["leader_epoch"] == 0),
        "no server was expired"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failover_does_not_wait_for_a_thousand_drops() {
    let mut cluster = Cluster::empty(false, &[]).with_nodes(1, 3);
    let (workload, client) = (Workload::start(&cluster.create_sums("").await), cluster.client(PATIENCE).await);
    let mut descriptor = TableDescriptor::new(Schema::new(Field::parse_list("id INT").unwrap(), vec!["id".into()]));
    descriptor.options.insert("table.replication.factor".into(), "1".into());
    client.create_database("many", false).await.unwrap();
    for chunk in Vec::from_iter((0..1000).map(|n| format!("many.t{n}"))).chunks(50) {
        futures::future::try_join_all(chunk.iter().map(|name| client.create_table(name, &descriptor, true)))
            .await
            .unwrap();
    }
    cluster.wait_green();
    client.drop_database("many", false, true).await.unwrap();
    cluster.node(C1).kill().start();
    // Server 1 never gets to finish its deletions, and the failover happens all the same.
    cluster.node(1).kill();
    workload.progress();
    cluster.node(1).start();
    wait_until("the deletions to be resumed", || [1, 2, 3].iter().all(|id| cluster.nodes[id].logs().len() == 1));
    workload.finish(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn what_was_meant_for_a_dropped_table_never_reaches_its_namesake() {
    let cluster = Cluster::start(3, &[]);
    let old = cluster.create_sums("").await;
    let url = format!("http://{}", cluster.address(C1));
    let described = proto::admin_client::AdminClient::connect(url.clone())
        .await
        .unwrap()
        .describe_table(proto::DescribeTableRequest { table: "sums".into(), table_id: 0 })
        .await;
    let bucket = described.unwrap().into_inner().buckets[0].bucket;
    cluster.network.set(3, 1, Link::Held);
    let held = tokio::spawn(async move { add(&old, 1, 1).await });
    wait_until("the write to be waiting", || cluster.nodes[&1].log_bytes() > 0);
    cluster.cli("table drop sums --purge").ok();
    cluster.network.heal();
    cluster.create_sums("").await;
    assert_eq!(held.await.unwrap().unwrap_err().code, ErrorCode::TableNotExist);
    let commit = proto::CommitSnapshotRequest {
        bucket,
        snapshot: Some(proto::Snapshot { id: 1, ..Default::default() }),
        base_snapshot: None,
    };
    let refusal = proto::coordinator_client::CoordinatorClient::connect(url)
        .await
        .unwrap()
        .commit_snapshot(commit)
        .await
        .unwrap_err();
    assert!(refusal.message().contains("there is no bucket"), "{refusal}");
    assert!(cluster.check().await.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn rolling_restarts_show_no_error_and_end_balanced() {
    let mut cluster = start(3, &["leader.auto-return=true"]);
    let workload = Workload::start(&cluster.create_sums("--buckets 3").await);
    for id in [C1, 1, C2, 2, C3, 3].repeat(3) {
        cluster.node(id).terminate().start();
        cluster.wait_green();
    }
    workload.finish(&cluster).await;
    assert_eq!(counts(&cluster, "num_leader_replicas"), [1, 1, 1]);
}
