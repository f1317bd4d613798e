//! Rows that expire.

use serde_json::{Value as Json, json};
use tabletd::{Condition, Mutation, Outcome, Value, WriteOptions};

use crate::support::*;

const HOUR_MS: i64 = 3_600_000;
const BY_AT: &str = "--option table.kv.ttl=1h --option table.kv.ttl.time-column=at";

fn now_ms() -> i64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

fn ops(cluster: &Cluster, name: &str) -> Vec<Json> {
    cluster.cli(&format!("changes {name}")).ok().lines().iter().map(|change| change["op"].clone()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn an_expired_row_is_absent_at_once_and_its_delete_is_logged_once() {
    let cluster = Cluster::dev(&[]);
    cluster.create(
        "t",
        "id INT, n BIGINT, at BIGINT",
        &format!("--key id --buckets 1 --option fields.n.agg=sum {BY_AT}"),
    );
    let (table, now) = (cluster.table("t").await, now_ms());
    let row = |id: i32, n: i64, at: Option<i64>| vec![id.into(), n.into(), at.map_or(Value::Null, Value::from)];
    let (old, fresh) = (Some(now - 2 * HOUR_MS), Some(now));
    let write = async |atomic, rows: Vec<Mutation>| {
        table.write(rows, WriteOptions { atomic, return_rows: true }).await.unwrap()
    };
    write(
        false,
        [old, old, old, fresh, None].into_iter().zip(0..).map(|(at, id)| Mutation::upsert(row(id, 5, at))).collect(),
    )
    .await;

    let found = table.lookup(&[[0.into()], [3.into()], [4.into()]]).await.unwrap();
    assert_eq!(found, [None, Some(row(3, 5, fresh)), Some(row(4, 5, None))]);
    assert_eq!(table.count(None).await.unwrap(), 2);
    assert_eq!(table.scan(None, Some(1)).await.unwrap().next_page().await.unwrap().unwrap(), [row(3, 5, fresh)]);
    let present = Mutation::upsert(row(2, 1, fresh)).when(Condition::Present);
    let undone = write(true, vec![Mutation::upsert(row(1, 1, fresh)), present]).await;
    assert_eq!(undone, [Outcome::Aborted(None), Outcome::ConditionFailed(None)]);
    let renewed = write(
        false,
        vec![Mutation::upsert(row(0, 1, fresh)), Mutation::upsert(row(1, 1, fresh)).when(Condition::Absent)],
    )
    .await;
    assert_eq!(renewed, [0, 1].map(|id| Outcome::Applied(Some(row(id, 1, fresh)))));

    // The mirror fails on a delete of a row that its snapshot lacked.
    let mut mirror = Mirror::default();
    mirror.catch_up(&table).await.unwrap();
    wait_until("the last delete", || ops(&cluster, "t").iter().filter(|op| *op == "-D").count() == 3);
    mirror.check(&table).await;
    assert_eq!((mirror.rows.len(), ops(&cluster, "t").len()), (4, 10));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_renews_a_row_and_its_time_survives_failover_and_a_rebuild() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.create("t", "id INT, n INT", "--key id --buckets 1 --replicas 3 --option table.kv.ttl=20s");
    let table = cluster.table("t").await;
    let row = |id: i32, n: i32| vec![id.into(), n.into()];
    crowd::fill(&cluster, "t", (0..500).map(|id| row(id, 0))).await;
    let written_by = now_ms();
    assert_eq!(table.lookup(&[[7.into()]]).await.unwrap(), [Some(row(7, 0))]);
    cluster.cli("verify t").ok();
    wait_until("half of their life", || now_ms() > written_by + 10_000);
    crowd::fill(&cluster, "t", [row(7, 1)]).await;
    (1..=3).for_each(|id| _ = cluster.node(id).kill());
    (1..=3).for_each(|id| _ = cluster.node(id).spawn());
    (1..=3).for_each(|id| cluster.node(id).wait_ready());
    cluster.wait_green();

    wait_until("all to expire", || ops(&cluster, "t").len() == 500 + 2 + 500);
    let changes = cluster.cli("changes t").ok().lines();
    let deleted = Vec::from_iter(changes.iter().filter(|change| change["op"] == "-D").map(|change| &change["row"]));
    assert_eq!((deleted.len(), deleted[499]), (500, &json!({"id": 7, "n": 1})));
    assert_eq!(table.count(None).await.unwrap(), 0);
    cluster.cli("verify t").ok();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_scan_leaves_out_the_rows_that_are_deleted_under_it() {
    let cluster = Cluster::dev(&[]);
    cluster.create("t", "id INT, at TIMESTAMP_LTZ(3), filler BYTES", &format!("--key id --buckets 1 {BY_AT}"));
    let (table, now) = (cluster.table("t").await, now_ms());
    let at = |id: i32| Value::Timestamp { millis: now - i64::from(id % 2) * 2 * HOUR_MS, nanos: 0 };
    crowd::fill(&cluster, "t", Vec::from_iter((0..600).map(|id| vec![id.into(), at(id), vec![1u8; 10_000].into()])))
        .await;
    let mut scan = table.scan(None, Some(1000)).await.unwrap();
    let mut rows = scan.next_page().await.unwrap().unwrap();
    wait_until("the deletes", || ops(&cluster, "t").len() == 900);
    while let Some(page) = scan.next_page().await.unwrap() {
        rows.extend(page);
    }
    assert_eq!(rows.len(), 300);
    assert!(rows.iter().all(|row| number(&row[0]) % 2 == 0));
}

#[test]
fn a_time_without_a_zone_is_read_in_the_servers() {
    let mut cluster = Cluster::empty(true, &[]);
    cluster.define_as(1, &["dev"]).env.insert("TZ", "XXX8".into());
    cluster.node(1).start();
    cluster.create("t", "id INT, at TIMESTAMP(3)", &format!("--key id {BY_AT}"));
    let hours_ago =
        |hours| jiff::Timestamp::from_millisecond(now_ms() - hours * HOUR_MS).unwrap().strftime("%FT%T").to_string();
    cluster.cli(&format!("put t {}", json!([{"id": 1, "at": hours_ago(8)}, {"id": 2, "at": hours_ago(10)}]))).ok();
    assert_eq!(Vec::from_iter(cluster.cli("scan t").ok().lines().iter().map(|row| row["id"].clone())), [1]);
}

#[test]
fn a_lifetime_that_cannot_work_is_refused() {
    let cluster = Cluster::dev(&[]);
    let history = "--option table.auto-partition.enabled=true --option table.auto-partition.time-unit=DAY \
        --option table.datalake.enabled=true --option table.datalake.historical-partition.enabled=true";
    for (flags, message) in [
        ("--option table.kv.ttl=1h".into(), "only for tables with a primary key"),
        ("--key id --option table.kv.ttl=0s".into(), "at least 1ms"),
        ("--key id --option table.kv.ttl=5".into(), "a duration like"),
        ("--key id --option table.kv.ttl.time-column=at".into(), "needs table.kv.ttl"),
        (format!("--key id {BY_AT}"), "a BIGINT or timestamp column"),
        (format!("--key id,at --partition-by at --option table.kv.ttl=1h {history}"), "whose rows are in the lake"),
    ] {
        let create = ["table", "create", "t", "--columns", "id INT, at STRING"];
        cluster.run(&Vec::from_iter(create.into_iter().chain(flags.split_whitespace()))).fails_with(message);
    }
    cluster.create("t", "id INT", "--key id");
    cluster.cli("table alter t --option table.kv.ttl=1h").fails_with("cannot be altered");
}
