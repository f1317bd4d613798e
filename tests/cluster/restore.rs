//! After the loss of every coordinator.

use std::path::{Path, PathBuf};

use crate::snapshots::wait_trimmed;
use crate::support::*;

pub fn restore(cluster: &mut Cluster, flags: &[&str]) -> String {
    // Its supervisor starts it again, and it is turned away without its new directory being spoilt.
    cluster.node(C1).wipe();
    assert_eq!(cluster.define_as(C1, &["coordinator", "--id", "1", "--bootstrap"]).spawn().wait_exit(), 2);
    let data = cluster.define(C1).data();
    let mut command = std::process::Command::new(binary());
    let of_s3 = cluster.settings.iter().filter(|setting| setting.starts_with("s3."));
    let flags = Vec::from_iter(of_s3.flat_map(|setting| ["--set", setting]).chain(flags.iter().copied()));
    let said =
        Outcome::of(command.args(["restore", "--id", "1", "--remote", &cluster.remote, "--dir"]).arg(data).args(flags))
            .ok()
            .stdout;
    cluster.node(C1).start();
    said
}

/// Stops the coordinator, and leaves remote storage as if every backup after this one had failed.
pub fn lose_backups_after(cluster: &mut Cluster, kept: &Path) {
    cluster.node(C1).kill();
    for later in files(kept.parent().unwrap(), ".json").into_iter().filter(|path| path.as_path() > kept) {
        std::fs::remove_file(later).unwrap();
    }
}

pub fn back_up(cluster: &Cluster) -> PathBuf {
    Path::new(&cluster.remote).join(cluster.cli("backup").json()["path"].as_str().unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_table_and_partition_are_backed_up_unasked_even_after_the_clock_is_corrected() {
    let mut cluster = Cluster::start(3, &["metadata.backup-interval=1h"]);
    // Its first backup is made before any server has told it the time.
    (1..=3).for_each(|id| _ = cluster.node(id).terminate());
    cluster.node(C1).terminate().env.insert("FAULTS_SKEW", "86400".into());
    cluster.node(C1).start();
    wait_until("a backup", || cluster.cli("status").json()["last_backup_ms"].is_i64());
    (1..=3).for_each(|id| cluster.node(id).start());
    cluster.wait_for_reason("the clock of coordinator 1 is 24 hours ahead");

    cluster.create("young", "id INT, city STRING", "--key id,city --partition-by city");
    cluster.cli(r#"put young {"id":1,"city":"Oslo"}"#).ok();
    wait_until("the newest backup to have the partition", || {
        let newest = files(&Path::new(&cluster.remote).join("metadata"), ".json").pop();
        newest.and_then(|path| std::fs::read_to_string(path).ok()).is_some_and(|backup| backup.contains("Oslo"))
    });
    restore(&mut cluster, &[]);
    assert_eq!(cluster.cli("scan young --count").json(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn surviving_servers_keep_every_write_although_the_backup_is_stale() {
    let mut cluster = Cluster::start(4, &["metadata.backup-interval=1h"]);
    let workload = Workload::start(&cluster.create_sums("").await);
    let backup = back_up(&cluster);
    // The backup has server 1 leading [1, 2, 3]. Then 3 is replaced by 4, and 1 falls behind.
    cluster.cli("drain 3").ok();
    cluster.create("later", "id INT", "--key id");
    cluster.cli(r#"put later {"id":1}"#).ok();
    cluster.node(1).terminate();
    workload.progress();
    let epoch = cluster.cli("buckets sums").json()["leader_epoch"].as_u64();

    lose_backups_after(&mut cluster, &backup);
    assert!(restore(&mut cluster, &[]).contains("Restored 1 tables"));
    cluster.wait_for_reason("server 1 is down");
    cluster.node(1).start();
    workload.finish(&cluster).await;
    let bucket = cluster.cli("buckets sums").json();
    assert!(
        bucket["leader_epoch"].as_u64() > epoch.max(Some(1 << 32))
            && bucket["replicas"] == serde_json::json!([1, 2, 4]),
        "{bucket}"
    );
    assert_eq!(cluster.cli("get later id=1").json()["id"], 1, "the table is taken from the servers");
}

#[tokio::test(flavor = "multi_thread")]
async fn with_the_servers_lost_too_tables_come_back_from_their_snapshots() {
    for flags in [&["--servers-lost"][..], &[]] {
        let mut cluster = Cluster::start(3, &["snapshot.interval=300ms", "metadata.backup-interval=200ms"]);
        let table = cluster.create_sums("--option table.log.ttl=1s").await;
        add(&table, 1, 7).await.unwrap();
        wait_trimmed(&cluster, 1);
        for id in [1, 2, 3] {
            cluster.node(id).wipe();
        }
        let said = restore(&mut cluster, flags);
        for id in [1, 2, 3] {
            cluster.node(id).start();
        }
        if flags.is_empty() {
            cluster.wait_for_reason("tabletd elect");
            assert!(
                cluster.cli("elect --accept-data-loss").ok().stdout.contains("any change at offset 1 or later is lost")
            );
        } else {
            assert!(said.contains("Lost: fluss.sums bucket 0: changes from offset 1 on"), "{said}");
        }
        add(&table, 1, 1).await.unwrap();
        assert_eq!(cluster.check().await, [[1.into(), 8.into()]]);
    }
}

#[test]
fn a_coordinator_from_before_the_restore_is_refused() {
    let mut cluster = Cluster::empty(true, &[]).with_nodes(2, 0);
    cluster.cli("backup").ok();
    cluster.node(C2).kill();
    restore(&mut cluster, &[]);
    let old = cluster.node(C2).spawn();
    assert!(old.wait_exit() == 2 && old.output().contains("restored as generation 1"), "{}", old.output());
    cluster.node(C2).wipe().start();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_idle_table_that_gave_up_a_replica_gets_a_leader() {
    let mut cluster = Cluster::start(3, &[]);
    let table = cluster.create_sums("--buckets 3").await;
    add(&table, 1, 7).await.unwrap();
    cluster.cli("table alter sums --replicas 2").ok();
    wait_until("the third replicas to go", || cluster.nodes.values().map(|node| node.logs().len()).sum::<usize>() == 6);
    cluster.cli("backup").ok();
    restore(&mut cluster, &[]);
    assert_eq!(cluster.check().await, [[1.into(), 7.into()]]);
}
