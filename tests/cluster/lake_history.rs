//! The lake loses rows only to a delete or to a command that says so, and misses no delete.

use serde_json::Value as Json;

use crate::historical::{COLUMNS, get, put};
use crate::lake::paimon_rows;
use crate::restore::{back_up, lose_backups_after, restore};
use crate::snapshots::wait_trimmed;
use crate::support::*;

const LAKE: &str = "--key id,day --partition-by day --option table.datalake.enabled=true";
const TRIMMING: [&str; 3] = ["default.replication.factor=1", "snapshot.interval=300ms", "log.segment-size=1KiB"];

/// After a sync, each row as `day/id=total`.
fn in_lake(cluster: &Cluster) -> Vec<String> {
    cluster.cli("lake sync sums --timeout 90s").ok();
    let show = |row: &Json| format!("{}/{}={}", row["day"].as_str().unwrap(), row["id"], row["total"]);
    paimon_rows(&cluster.cli("lake status sums").json()["path"]).iter().map(show).collect()
}

#[test]
fn a_dropped_partition_stays_in_the_lake_until_it_is_dropped_from_there() {
    let cluster = Cluster::dev(&[]);
    cluster.create("sums", COLUMNS, LAKE);
    [(1, "a"), (2, "a"), (3, "b")].into_iter().for_each(|(id, day)| put(&cluster, "sums", id, 1, day));
    cluster.cli("lake sync sums").ok();
    cluster.cli("delete sums id=2 day=a").ok();
    put(&cluster, "sums", 1, 5, "a");
    cluster.cli("partition drop sums a").ok();
    assert_eq!(cluster.cli("scan sums --count").json(), 1);
    assert_eq!(in_lake(&cluster), ["a/1=5", "b/3=1"]);
    cluster.cli(r#"put sums {"id":9,"day":"a"}"#).fails_with("--from-lake");
    cluster.cli("get sums id=1 day=a").fails_with("only in the lake");

    for day in ["a", "b"] {
        cluster.cli(&format!("partition drop sums {day} --from-lake")).ok();
    }
    put(&cluster, "sums", 9, 9, "a");
    assert_eq!(in_lake(&cluster), ["a/9=9"]);
}

#[test]
fn switching_the_lake_off_and_on_keeps_its_days_and_the_historical_partition() {
    let (cluster, day) = (Cluster::dev(&[]), days_ago(3));
    cluster.create("sums", COLUMNS, HISTORICAL);
    put(&cluster, "sums", 1, 1, &day);
    cluster.cli("lake sync sums").ok();
    cluster.cli("table alter sums --option table.datalake.enabled=false").ok();
    cluster.cli("table alter sums --option table.auto-partition.num-retention=1").ok();
    assert!(!cluster.cli("buckets sums").ok().stdout.contains(&day));
    cluster.cli("table alter sums --option table.datalake.enabled=true").ok();
    assert_eq!(in_lake(&cluster), [format!("{day}/1=1")]);
    assert_eq!(get(&cluster, "sums", 1, &day), Some(1));
}

#[test]
fn a_delete_reaches_the_lake_when_a_bucket_with_a_trimmed_log_is_copied_again() {
    let mut cluster = Cluster::start(2, &[&TRIMMING[..], &["log.sync=interval"]].concat());
    cluster.create("sums", COLUMNS, &format!("{LAKE} --option table.log.ttl=1s"));
    let tierer = cluster.cli("lake status sums").json()["server"].as_u64().unwrap() as u32;
    let owner = 3 - tierer;
    cluster.cli(&format!("drain {tierer}")).ok();
    (1..=2).for_each(|id| put(&cluster, "sums", id, 1, "a"));
    cluster.cli("lake sync sums").ok();
    wait_trimmed(&cluster, owner);
    cluster.cli("delete sums id=1 day=a").ok();
    cluster.node(owner).kill().start();
    assert_eq!(in_lake(&cluster), ["a/2=1"]);
}

#[test]
fn a_restore_retires_a_sealed_partition_and_knows_those_that_only_the_lake_has() {
    let mut cluster = Cluster::start(1, &[&TRIMMING[..], &["metadata.backup-interval=1h"]].concat());
    cluster.create("sums", COLUMNS, &format!("{LAKE} --option table.log.ttl=1s"));
    put(&cluster, "sums", 1, 1, "a");
    cluster.cli("lake sync sums").ok();
    wait_trimmed(&cluster, 1);
    // As if the backup had been taken in the last moment of the partition's retirement.
    let path = back_up(&cluster);
    let mut backup: Json = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    for (_, bucket) in backup["state"]["buckets"].as_object_mut().unwrap() {
        bucket["state"]["lifecycle"]["stage"] = "Sealed".into();
    }
    for (_, table) in backup["state"]["tables"].as_object_mut().unwrap() {
        table["expiry"]["frozen"] = vec![table["partitions"]["a"].clone()].into();
    }
    std::fs::write(&path, backup.to_string()).unwrap();
    put(&cluster, "sums", 2, 2, "later");
    cluster.cli("lake sync sums").ok();

    lose_backups_after(&mut cluster, &path);
    cluster.node(1).wipe();
    restore(&mut cluster, &["--servers-lost"]);
    cluster.node(1).start();
    wait_until("the partition to retire", || cluster.cli("buckets sums").ok().stdout.is_empty());
    cluster.cli("partition create sums later").fails_with("--from-lake");
    assert_eq!(in_lake(&cluster), ["a/1=1", "later/2=2"]);
}

#[test]
fn a_partition_is_not_sealed_while_a_replica_in_sync_may_have_a_tail_of_its_own() {
    let (mut cluster, day) = (Cluster::start(3, &["replica.lag-limit=5m"]), days_ago(3));
    cluster.create("sums", COLUMNS, &format!("{LAKE} --option table.auto-partition.enabled=true"));
    put(&cluster, "sums", 1, 1, &day);
    cluster.wait_green();
    let bucket =
        cluster.cli("buckets sums").ok().lines().into_iter().find(|bucket| bucket["partition"] == day).unwrap();
    let [leader, heir] = ["leader", "standby"].map(|role| bucket[role].as_u64().unwrap() as u32);
    // The new leader knows from the old one that its whole log is committed.
    wait_until("the standby to record the watermark", || {
        std::fs::read_to_string(cluster.nodes[&heir].data().join("ledger")).unwrap().contains("HighWatermark")
    });
    cluster.network.set(6 - leader - heir, heir, Link::Held);
    cluster.node(leader).terminate();
    cluster.cli("lake sync sums --timeout 90s").ok();
    cluster.cli(&format!("partition retire sums {day} --timeout 3s")).fails_with("gave up");
    assert_eq!(get(&cluster, "sums", 1, &day), Some(1));
    cluster.network.heal();
    cluster.cli(&format!("partition retire sums {day} --timeout 90s")).ok();
}

#[test]
fn a_delete_reaches_the_lake_although_it_reused_an_offset_and_was_trimmed_while_the_lake_was_off() {
    let mut cluster = Cluster::start(1, &["default.replication.factor=1", "log.sync=interval"]);
    cluster.create("sums", COLUMNS, &format!("{LAKE} --option table.log.ttl=1s"));
    (1..=4).for_each(|id| put(&cluster, "sums", id, 1, "a"));
    cluster.cli("lake sync sums").ok();
    cluster.cli("table alter sums --option table.datalake.enabled=false").ok();
    // As if none of the log had been synced.
    let data = cluster.node(1).kill().data();
    std::fs::remove_dir_all(data.join("buckets")).unwrap();
    std::fs::write(data.join("ledger"), "").unwrap();
    cluster.node(1).set("snapshot.interval=300ms").start();
    (1..=2).for_each(|id| put(&cluster, "sums", id, 2, "a"));
    cluster.cli("delete sums id=1 day=a").ok();
    wait_until("the log to be trimmed", || cluster.nodes[&1].log_bytes() == 0);
    cluster.cli("table alter sums --option table.datalake.enabled=true").ok();
    assert_eq!(in_lake(&cluster), ["a/2=2"]);
}

#[test]
fn rows_that_a_salvage_has_lost_stay_in_the_lake() {
    let mut cluster = Cluster::start(1, &["default.replication.factor=1"]);
    cluster.create("sums", COLUMNS, LAKE);
    put(&cluster, "sums", 1, 1, "a");
    cluster.cli("lake sync sums").ok();
    let segment = files(&cluster.nodes[&1].data(), ".segment").remove(0);
    let batch_bytes = segment.metadata().unwrap().len() as usize;
    (2..=3).for_each(|id| put(&cluster, "sums", id, 1, "a"));
    cluster.node(1).kill();
    [batch_bytes - 1, batch_bytes + 5].into_iter().for_each(|position| flip_bit(&segment, position));
    cluster.node(1).start();
    cluster.wait_for_reason("has a damaged log");
    assert!(cluster.cli("elect --accept-data-loss").ok().stdout.contains("offsets 0 to 1 cannot be read"));
    assert_eq!(in_lake(&cluster), ["a/1=1", "a/3=1"]);
}
