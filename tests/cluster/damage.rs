//! Rot, failed syncs and forced elections: nothing goes but what an operator has been told of.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value as Json, json};

use crate::support::proto::admin_client::AdminClient;
use crate::support::*;

/// Each write fills a segment.
const SMALL_SEGMENTS: &str = "log.segment-size=1KiB";
/// So that the damaged copy is the only one.
const NO_UPLOADS: &str = "log.upload-interval=0";
const COLUMNS: &str = "id INT, text STRING";

fn put(cluster: &Cluster, id: i64) -> Outcome {
    cluster.run(&["put", "sums", &json!({"id": id, "text": "x".repeat(1100)}).to_string()])
}

fn put_all(cluster: &Cluster, ids: std::ops::Range<i64>) {
    ids.for_each(|id| _ = put(cluster, id).ok());
}

/// The scan's ids, which the count must agree with.
#[track_caller]
fn ids(cluster: &Cluster) -> Vec<i64> {
    let mut ids = Vec::from_iter(cluster.cli("scan sums").ok().lines().iter().map(|row| row["id"].as_i64().unwrap()));
    assert_eq!(cluster.cli("scan sums --count").json(), ids.len());
    ids.sort();
    ids
}

fn segment(node: &Node, base: u64) -> PathBuf {
    files(&node.data(), &format!("/{base:020}.segment")).remove(0)
}

/// Reading the whole changelog finds the damage, if starting has not.
fn meet_damage(cluster: &Cluster) {
    assert_eq!(cluster.cli("changes sums --timeout 1s").status, 2);
    cluster.wait_for_reason("has a damaged log");
}

#[track_caller]
fn elect(cluster: &Cluster) -> String {
    let outcome = |flags| cluster.cli(&format!("elect{flags}")).json()["outcome"].as_str().unwrap().to_owned();
    let foretold = outcome("");
    assert_eq!(outcome(" --accept-data-loss"), foretold);
    foretold
}

fn remove_rows(node: &Node) {
    files(&node.data().join("buckets"), "CURRENT")
        .iter()
        .for_each(|kv| fs::remove_dir_all(kv.parent().unwrap()).unwrap());
}

/// The committed snapshots' offsets, oldest first.
fn snapshot_offsets(cluster: &Cluster) -> Vec<u64> {
    let describe = async {
        let mut admin = AdminClient::connect(format!("http://{}", cluster.address(C1))).await.unwrap();
        admin.describe_table(proto::DescribeTableRequest { table: "sums".into(), table_id: 0 }).await.unwrap()
    };
    let described = tokio::runtime::Runtime::new().unwrap().block_on(describe).into_inner();
    described.buckets[0].snapshots.iter().map(|snapshot| snapshot.offset).collect()
}

fn one_server(flags: &str, settings: &[&str]) -> Cluster {
    let usual = [SMALL_SEGMENTS, "default.replication.factor=1", "replica.offline-retry=100ms"];
    let cluster = Cluster::start(1, &[&usual[..], &[NO_UPLOADS], settings].concat());
    cluster.create("sums", COLUMNS, flags);
    cluster
}

#[test]
fn a_log_table_loses_only_its_damaged_rows_and_only_once_for_each_election() {
    let mut cluster = one_server("", &[]);
    put_all(&cluster, 0..6);
    let damaged = segment(&cluster.nodes[&1], 2);
    flip_bit(&damaged, 80);
    let original = fs::read(&damaged).unwrap();
    meet_damage(&cluster);
    assert!(elect(&cluster).ends_with("offset 2 cannot be read, and any change at offset 6 or later is lost"));
    put_all(&cluster, 6..8);
    assert_eq!(ids(&cluster), [0, 1, 3, 4, 5, 6, 7]);
    assert!(cluster.cli("changes sums").ok().stderr.contains("lost offset 2"));
    assert_eq!(fs::read(&files(&cluster.nodes[&1].data(), ".damaged")[0]).unwrap(), original);

    flip_bit(&segment(&cluster.nodes[&1], 6), 80);
    let logs = cluster.nodes[&1].logs();
    for _ in 0..2 {
        meet_damage(&cluster);
        cluster.cli(r#"put sums {"id":99} --timeout 1s"#).fails_with("gave up");
        assert!(cluster.nodes[&1].logs() == logs);
        cluster.node(1).kill().start();
    }
}

#[test]
fn rows_outlive_damage_to_their_changelog_whose_readers_are_told() {
    for rows_are_intact in [true, false] {
        let mut cluster = one_server("--key id", &[]);
        put_all(&cluster, 0..5);
        flip_bit(&segment(cluster.node(1).terminate(), 1), 80);
        if !rows_are_intact {
            remove_rows(&cluster.nodes[&1]);
        }
        cluster.node(1).start();
        meet_damage(&cluster);
        assert!(elect(&cluster).contains("offset 1 cannot be read"));
        put_all(&cluster, 5..6);
        let expected = Vec::from_iter((0..6).filter(|id| rows_are_intact || *id != 1));
        assert_eq!(ids(&cluster), expected);
        let changes = cluster.cli("changes sums");
        assert_eq!(changes.lines().len(), 1);
        changes.fails_with("lost offset 1 to damage; it goes on at offset 2");
        assert_eq!(cluster.cli("changes sums --from-offset 0=2").ok().lines().len(), 4);

        // The log alone no longer gives the rows, so a snapshot is taken at once.
        wait_until("a snapshot", || !snapshot_offsets(&cluster).is_empty());
        remove_rows(cluster.node(1).kill());
        cluster.node(1).start();
        assert_eq!(ids(&cluster), expected);
        cluster.cli("verify sums").ok();
    }
}

#[test]
fn a_replica_that_was_away_during_a_salvage_takes_the_leaders_log_and_rows() {
    let mut cluster = Cluster::start(2, &[SMALL_SEGMENTS, NO_UPLOADS]);
    cluster.create("sums", COLUMNS, "--key id --replicas 2");
    put_all(&cluster, 0..3);
    cluster.wait_green();
    cluster.node(2).terminate();
    put_all(&cluster, 3..4);
    flip_bit(&segment(cluster.node(1).terminate(), 1), 80);
    remove_rows(&cluster.nodes[&1]);
    cluster.node(1).start();
    meet_damage(&cluster);
    elect(&cluster);
    cluster.node(2).start();
    cluster.wait_green();
    cluster.wait_for_equal_logs();
    cluster.node(1).terminate();
    assert_eq!(ids(&cluster), [0, 2, 3]);
}

#[test]
fn a_failed_sync_keeps_the_only_replica_down_through_a_restart_and_costs_no_acknowledged_row() {
    // With a full segment, the next sync is that of the roll. With a large one, it is a commit's.
    for segment_size in [SMALL_SEGMENTS, "log.segment-size=1MiB"] {
        let mut cluster = one_server("--key id", &[segment_size]);
        put_all(&cluster, 0..2);
        fs::write(cluster.nodes[&1].home.join("fail-sync-once"), ".segment").unwrap();
        cluster.cli(r#"put sums {"id":0} --timeout 2s"#).fails_with("gave up");
        cluster.wait_for_reason("Input/output error");
        cluster.node(1).kill().start();
        cluster.wait_for_reason("failed, or its salvage is unfinished");
        elect(&cluster);
        put_all(&cluster, 2..3);
        assert_eq!(ids(&cluster), [0, 1, 2]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_whose_sync_failed_is_rebuilt_from_the_others() {
    let cluster = Cluster::start(3, &[SMALL_SEGMENTS]);
    let workload = Workload::start(&cluster.create_sums("").await);
    for server in [3, 1] {
        let node = &cluster.nodes[&server];
        fs::write(node.home.join("fail-sync-once"), ".segment").unwrap();
        wait_until("the log to be given up", || node.output().contains("discarding the damaged log"));
        workload.progress();
        cluster.wait_green();
    }
    workload.finish(&cluster).await;
}

#[test]
fn a_follower_keeps_committed_records_that_its_leader_has_lost_unnoticed() {
    let mut cluster = Cluster::start(2, &[NO_UPLOADS]);
    cluster.create("sums", COLUMNS, "--key id --replicas 2");
    put_all(&cluster, 0..1);
    let (data, copy) = (cluster.nodes[&1].data(), cluster.path("copy"));
    // The first server's disk goes back in time, as after a restore of its volume.
    cluster.node(2).terminate();
    cluster.node(1).terminate();
    assert!(tool("cp").arg("-a").args([&data, &copy]).status().unwrap().success());
    [1, 2].into_iter().for_each(|id| cluster.node(id).start());
    cluster.wait_green();
    put_all(&cluster, 1..3);
    cluster.node(2).terminate();
    cluster.node(1).terminate().wipe();
    fs::rename(&copy, &data).unwrap();
    [1, 2].into_iter().for_each(|id| cluster.node(id).start());
    cluster.wait_for_reason("which were committed");

    cluster.node(1).terminate();
    assert!(elect(&cluster).contains("server 2 leads"));
    cluster.node(1).start();
    cluster.wait_green();
    assert_eq!(ids(&cluster), [0, 1, 2]);
}

#[test]
fn a_follower_that_returns_long_after_a_forced_election_cuts_what_was_given_up() {
    let mut cluster = Cluster::start(2, &[NO_UPLOADS]);
    cluster.create("sums", COLUMNS, "--key id --replicas 2");
    put_all(&cluster, 0..1);
    cluster.node(2).terminate();
    put_all(&cluster, 1..3);
    cluster.node(1).terminate();
    cluster.node(2).start();
    assert!(elect(&cluster).ends_with("any change at offset 1 or later is lost"));
    put_all(&cluster, 7..8);
    cluster.node(2).terminate().start();
    put_all(&cluster, 8..9);
    cluster.node(1).start();
    cluster.wait_green();
    cluster.node(2).terminate();
    assert_eq!(ids(&cluster), [0, 7, 8]);
}

#[test]
fn a_rotten_table_file_is_not_uploaded() {
    let mut cluster = one_server("--key id", &[]);
    put_all(&cluster, 0..20);
    let largest =
        |dir: &Path| files(dir, ".sst").into_iter().max_by_key(|file| file.metadata().unwrap().len()).unwrap();
    let rotten = largest(&cluster.node(1).terminate().data());
    flip_bit(&rotten, 10_000);
    let rotten = fs::read(rotten).unwrap();
    cluster.node(1).set("snapshot.interval=300ms").start();
    wait_until("a snapshot", || snapshot_offsets(&cluster) == [20]);
    assert!(files(Path::new(&cluster.remote), ".sst").iter().all(|file| fs::read(file).unwrap() != rotten));
    assert_eq!(ids(&cluster), Vec::from_iter(0..20));
}

/// Gives the newest manifest.
fn take_two_snapshots(cluster: &Cluster) -> PathBuf {
    for end in [1, 2] {
        put_all(cluster, end - 1..end);
        wait_until("a snapshot", || snapshot_offsets(cluster).last() == Some(&(end as u64)));
    }
    files(Path::new(&cluster.remote), "manifest.json").pop().unwrap()
}

#[test]
fn a_snapshot_that_was_uploaded_rotten_gives_way_to_the_older_one_and_the_log() {
    let mut cluster = one_server("--key id", &["snapshot.interval=300ms"]);
    let path = take_two_snapshots(&cluster);
    remove_rows(cluster.node(1).kill());
    let mut manifest: Json = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    for file in manifest["files"].as_array_mut().unwrap() {
        let stored = Path::new(&cluster.remote).join(file["path"].as_str().unwrap());
        let holds_a_row = fs::read(&stored).unwrap().windows(100).any(|bytes| bytes == [b'x'; 100]);
        if stored.parent() == path.parent() && holds_a_row {
            flip_bit(&stored, 500);
            file["fingerprint"]["crc32c"] = crc_fast::crc32_iscsi(&fs::read(&stored).unwrap()).into();
        }
    }
    fs::write(&path, manifest.to_string()).unwrap();
    cluster.node(1).start();
    assert_eq!(ids(&cluster), [0, 1]);
    assert!(cluster.nodes[&1].output().contains("cannot be used"));
}

#[test]
fn a_forced_election_starts_from_the_older_snapshot_if_the_newest_is_not_whole() {
    for missing in ["manifest.json", "CURRENT"] {
        let mut cluster = one_server("--key id", &["snapshot.interval=300ms"]);
        let manifest = take_two_snapshots(&cluster);
        cluster.node(1).wipe();
        fs::remove_file(manifest.with_file_name(missing)).unwrap();
        cluster.node(1).start();
        let outcome = elect(&cluster);
        assert!(missing != "manifest.json" || outcome.ends_with("offset 1 or later is lost"), "{outcome}");
        wait_until("the broken snapshot to be forgotten", || snapshot_offsets(&cluster) == [1]);
        cluster.node(1).kill().start();
        put_all(&cluster, 5..6);
        assert_eq!(ids(&cluster), [0, 5]);
    }
}

#[test]
fn a_damaged_ledger_deletes_no_replica() {
    let mut cluster = one_server("--key id", &[]);
    put_all(&cluster, 0..2);
    cluster.define(2).start();
    cluster.cli("drain 1").ok();
    wait_until("the replica to go", || cluster.nodes[&1].logs().is_empty());
    cluster.cli("drain 1 --cancel").ok();
    cluster.cli("drain 2").ok();
    let ledger = cluster.node(1).terminate().data().join("ledger");
    let text = fs::read_to_string(&ledger).unwrap();
    let (until_deletion, later) = text.split_at(text.rfind("\"deleted_at_ms\":1").unwrap());
    let first_line = text.split_inclusive('\n').next().unwrap();
    fs::write(&ledger, [until_deletion, &later.replace("Replica", "Seplica"), first_line].concat()).unwrap();
    cluster.node(1).start();
    assert_eq!(ids(&cluster), [0, 1]);
    assert!(cluster.nodes[&1].output().contains("damaged lines") && ledger.with_extension("damaged").exists());
}

#[test]
fn a_write_is_not_refused_for_good_because_of_one_that_never_commits() {
    let mut cluster = Cluster::start(3, &["replica.lag-limit=5m"]);
    cluster.create("sums", "id INT, total BIGINT", "--key id --option fields.total.agg=sum");
    let add = |cluster: &Cluster, total: i64, timeout| {
        cluster.run(&["put", "sums", &json!({"id": 1, "total": total}).to_string(), "--timeout", timeout])
    };
    add(&cluster, 1, "90s").ok();
    cluster.wait_green();
    [2, 3].into_iter().for_each(|follower| cluster.network.set(follower, 1, Link::Held));
    let logged = cluster.nodes[&1].log_bytes();
    wait_until("the large write to be logged", || {
        add(&cluster, i64::MAX - 1, "1s").fails_with("gave up");
        cluster.nodes[&1].log_bytes() > logged
    });
    add(&cluster, 5, "2s").fails_with("gave up");
    cluster.node(1).kill();
    add(&cluster, 5, "90s").ok();
    assert_eq!(cluster.cli("get sums id=1").json()["total"], 6);
}
