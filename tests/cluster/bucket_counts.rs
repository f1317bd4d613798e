//! Altering the bucket count, which only new partitions follow.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};
use tabletd_client::{ErrorCode, Mutation, TableClient, Value, WriteOptions};
use tabletd_format::record::{Cells, KeyEncoder, encode_row};

use crate::archive::QUICK;
use crate::lake::paimon_rows;
use crate::support::*;

const COLUMNS: &str = "day STRING, id INT, line INT";
const KEYED: &str = "--key day,id,line --partition-by day --buckets 3";
const IDS: i32 = 40;

fn row(day: &str, id: i32) -> Vec<Value> {
    vec![Value::String(day.into()), Value::Int(id.into()), Value::Int(1)]
}

async fn write(table: &TableClient, day: &str) {
    let mut writer = table.writer();
    for id in 0..IDS {
        writer.upsert(&row(day, id)).await.unwrap();
    }
    writer.flush().await.unwrap();
}

/// Each day's rows, and the buckets that they are in.
fn tally(changes: &[Json]) -> BTreeMap<String, (i32, u64)> {
    let mut days = BTreeMap::<String, (i32, u64)>::new();
    for change in changes {
        let (rows, buckets) = days.entry(change["row"]["day"].as_str().unwrap().into()).or_default();
        (*rows, *buckets) = (*rows + 1, (*buckets).max(change["bucket"].as_u64().unwrap() + 1));
    }
    days
}

fn days(counts: &[(&str, u64)]) -> BTreeMap<String, (i32, u64)> {
    counts.iter().map(|(day, buckets)| (day.to_string(), (IDS, *buckets))).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_was_opened_before_reaches_every_row() {
    let mut cluster = Cluster::start(3, &[QUICK]);
    cluster.create("t", COLUMNS, &format!("{KEYED} --bucket-key id"));
    let (table, cursor) = (cluster.table("t").await, cluster.path("cursor"));
    let follow =
        |cluster: &Cluster| tally(&cluster.cli(&format!("changes t --cursor-file {}", cursor.display())).lines());
    write(&table, "a").await;
    assert_eq!(follow(&cluster), days(&[("a", 3)]));

    cluster.cli("table alter t --buckets 5").ok();
    write(&table, "b").await;
    cluster.cli("table alter t --buckets 2").ok();
    let upserts = Vec::from_iter((0..IDS).map(|id| Mutation::upsert(row("c", id))));
    table.write(upserts, WriteOptions::default()).await.unwrap();
    assert_eq!(follow(&cluster), days(&[("b", 5), ("c", 2)]));

    cluster.node(1).kill().start();
    let rows = Vec::from_iter(["a", "b", "c"].into_iter().flat_map(|day| (0..IDS).map(move |id| row(day, id))));
    assert_eq!(table.lookup(&rows).await.unwrap(), Vec::from_iter(rows.iter().cloned().map(Some)));
    assert_eq!(table.count(None).await.unwrap(), rows.len() as u64);
    assert_eq!(cluster.cli("scan t").lines().len(), rows.len());
    for id in 0..8 {
        assert_eq!(cluster.cli(&format!("get t day=b id={id}")).lines().len(), 1);
    }

    cluster.cli("table restore t --at 0s --as copy").ok();
    cluster.cli("table drop copy").ok();
    cluster.cli("table undrop copy").ok();
    let copy = cluster.table("copy").await;
    write(&copy, "b").await;
    assert_eq!(copy.count(None).await.unwrap(), rows.len() as u64);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_was_hashed_with_the_wrong_count_is_refused() {
    let cluster = Cluster::dev(&[]);
    for (name, bucket_key) in [("whole", ""), ("part", " --bucket-key line,id")] {
        cluster.create(name, COLUMNS, &format!("{KEYED}{bucket_key}"));
        let table = cluster.table(name).await;
        write(&table, "a").await;
        cluster.cli(&format!("table alter {name} --buckets 2")).ok();
        let buckets = Vec::from_iter(table.buckets_of(table.partitions().await.unwrap()["a"]));
        let (mut encoded, mut cells, mut encoder, mut refused) =
            (Vec::new(), Cells::default(), KeyEncoder::default(), 0);
        for values in (0..IDS).map(|id| row("a", id)) {
            encode_row(table.table.columns(), |column| values.get(column), &mut encoded, &mut cells).unwrap();
            let (key, spread) = encoder.key(&table.table, &encoded, &cells).unwrap();
            match table.encoded_lookup(buckets[spread.among(2) as usize], None, &[key.to_vec().into()]).await {
                Ok(found) => assert!(!found[0].is_empty()),
                Err(error) => {
                    assert_eq!(error.code, ErrorCode::InvalidRecord, "{error}");
                    refused += 1;
                }
            }
        }
        assert!((1..IDS).contains(&refused), "{refused}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_lake_follows_even_a_name_that_comes_back_with_another_count() {
    let cluster = Cluster::dev(&[]);
    cluster.create("t", COLUMNS, &format!("{KEYED} --option table.datalake.enabled=true"));
    let table = cluster.table("t").await;
    let in_lake = || {
        cluster.cli("lake sync t").ok();
        let rows = paimon_rows(&cluster.cli("lake status t").json()["path"]);
        tally(&Vec::from_iter(rows.into_iter().map(|row| json!({"row": row, "bucket": 0}))))
    };
    write(&table, "a").await;
    write(&table, "b").await;
    in_lake();
    cluster.cli("table alter t --buckets 2").ok();
    write(&table, "c").await;
    write(&table, "a").await;
    assert_eq!(in_lake(), days(&[("a", 1), ("b", 1), ("c", 1)]));

    cluster.cli("partition drop t a --from-lake").ok();
    assert_eq!(in_lake(), days(&[("b", 1), ("c", 1)]));
    cluster.cli("partition drop t b --from-lake").ok();
    let table = cluster.table("t").await;
    write(&table, "a").await;
    write(&table, "b").await;
    assert_eq!(in_lake(), days(&[("a", 1), ("b", 1), ("c", 1)]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_log_table_goes_round_the_new_buckets() {
    let cluster = Cluster::dev(&[]);
    cluster.create("t", COLUMNS, "--partition-by day --buckets 3");
    let table = cluster.table("t").await;
    cluster.cli("table alter t --buckets 2").ok();
    let mut writer = table.writer();
    for id in 0..2000 {
        writer.upsert(&row("a", id)).await.unwrap();
    }
    writer.flush().await.unwrap();
    assert_eq!(tally(&cluster.cli("changes t").lines())["a"], (2000, 2));
}

#[test]
fn what_cannot_follow_is_refused() {
    let cluster = Cluster::dev(&[]);
    let daily = "--option table.auto-partition.enabled=true --option table.datalake.enabled=true";
    let historical = "--option table.datalake.historical-partition.enabled=true";
    for (name, flags, reason) in [
        ("plain", "--key id".into(), "is not partitioned"),
        ("sums", format!("{KEYED} --option table.merge-engine=aggregation"), "aggregation table"),
        ("late", format!("{KEYED} {daily} {historical}"), "historical partition"),
    ] {
        cluster.create(name, COLUMNS, &flags);
        cluster.cli(&format!("table alter {name} --buckets 4")).fails_with(reason);
    }
    cluster.create("t", COLUMNS, &format!("{KEYED} {daily}"));
    cluster.cli("table alter t --buckets 0").fails_with("must be 1 to 4096");
    cluster.cli("table alter t --buckets 4").ok();
    let mut unaware = tool("grpcurl");
    unaware.args(["-plaintext", "-d", r#"{"tables":["t"]}"#, &cluster.address(1), "tabletd.v1.Admin/GetMetadata"]);
    wait_until("an older client to be refused", || Outcome::of(&mut unaware).stderr.contains("upgrade this client"));
    cluster.cli(&format!("table alter t {historical}")).fails_with("an altered bucket count");
}
