//! The lakes of tables without a key, which must get each row exactly once.

use serde_json::{Value as Json, json};

use crate::archive::{QUICK, write_notes};
use crate::lake::paimon_rows;
use crate::support::*;

const LAKE: &str = "--option table.datalake.enabled=true";

fn ids(cluster: &Cluster) -> Vec<i64> {
    cluster.cli("lake sync t").ok();
    let rows = paimon_rows(&cluster.cli("lake status t").json()["path"]);
    let mut ids = Vec::from_iter(rows.iter().map(|row: &Json| row["id"].as_i64().unwrap()));
    ids.sort();
    ids
}

#[tokio::test(flavor = "multi_thread")]
async fn equal_rows_outlast_merges_an_added_column_failovers_and_the_log() {
    let mut cluster = Cluster::start(3, &[QUICK]);
    cluster.create(
        "t",
        "id INT, note STRING",
        &format!("{LAKE} --buckets 3 --bucket-key id --option table.log.ttl=1s"),
    );
    for round in 0..6 {
        write_notes(&cluster, "t", 0..10, "same").await;
        if round % 2 == 0 {
            cluster.wait_green();
            cluster.node(round / 2 + 1).kill().start();
        }
        cluster.cli("lake sync t").ok();
    }
    cluster.run(&["table", "alter", "t", "--add-column", "at TIMESTAMP(6)"]).ok();
    cluster.cli(r#"put t {"id":10}"#).ok();
    assert_eq!(ids(&cluster), Vec::from_iter((0..10).flat_map(|id| [id; 6]).chain([10])));
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_forced_election_it_keeps_what_was_lost_and_gets_what_took_its_offsets() {
    let mut cluster = Cluster::start(2, &["log.upload-interval=0"]);
    cluster.create("t", "id INT, note STRING", &format!("{LAKE} --replicas 2"));
    cluster.wait_green();
    write_notes(&cluster, "t", 0..5, "kept").await;
    cluster.node(2).terminate();
    write_notes(&cluster, "t", 5..15, "lost").await;
    assert_eq!(ids(&cluster).len(), 15);
    cluster.node(1).wipe();
    cluster.node(2).start();
    cluster.wait_for_reason("tabletd elect");
    cluster.cli("elect --accept-data-loss").ok();
    write_notes(&cluster, "t", 15..30, "new").await;
    assert_eq!(ids(&cluster), Vec::from_iter(0..30));
}

#[test]
fn a_partition_is_retired_undropped_and_dropped_from_it() {
    let cluster = Cluster::dev(&[]);
    cluster.create("t", "id INT, day STRING", &format!("{LAKE} --partition-by day --buckets 2"));
    let put = |id: i32, day: &str| drop(cluster.cli(&format!("put t {}", json!({"id": id, "day": day}))).ok());
    [(1, "a"), (2, "a"), (3, "b")].into_iter().for_each(|(id, day)| put(id, day));
    let said = cluster.cli("partition drop t a").ok().stderr;
    assert!(said.contains("is left to the lake") && said.contains("tabletd partition undrop fluss.t a"), "{said}");
    assert_eq!((ids(&cluster), cluster.cli("scan t --count").json()), (vec![1, 2, 3], json!(1)));
    cluster.cli("partition undrop t a").ok();
    put(4, "a");
    assert_eq!(ids(&cluster), [1, 2, 3, 4]);
    cluster.cli("partition drop t a --from-lake").ok();
    put(5, "a");
    assert_eq!(ids(&cluster), [3, 5]);
}
