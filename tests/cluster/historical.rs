//! The historical partition's rules, on the wire and on the command line.

use serde_json::{Value as Json, json};

use crate::support::proto::tablet_client::TabletClient;
use crate::support::proto::{BucketId, ErrorCode};
use crate::support::*;

pub const COLUMNS: &str = "id INT, total BIGINT, day STRING";
pub const OLD: &str = "20130101";

#[track_caller]
pub fn put(cluster: &Cluster, table: &str, id: i32, total: i64, day: &str) {
    cluster.run(&["put", table, &json!({"id": id, "total": total, "day": day}).to_string()]).ok();
}

#[track_caller]
pub fn get(cluster: &Cluster, table: &str, id: i32, day: &str) -> Option<i64> {
    let found = cluster.cli(&format!("get {table} id={id} day={day}"));
    assert!(found.status < 2, "{found:?}");
    found.lines().pop().map(|row| row["total"].as_i64().unwrap())
}

/// The day's changes since it expired, each as its kind, key and total.
pub fn changes(cluster: &Cluster, table: &str, day: &str) -> Vec<String> {
    let change = |line: &Json| {
        assert_eq!((&line["historical"], &line["partition"]), (&json!(true), &json!(day)));
        format!("{} {}={}", line["op"].as_str().unwrap(), line["row"]["id"], line["row"]["total"])
    };
    cluster
        .cli(&format!("changes {table} --partition {day}"))
        .ok()
        .lines()
        .iter()
        .skip_while(|line| line["historical"] == false)
        .map(change)
        .collect()
}

/// Afterwards, every expired row is only in the lake.
#[track_caller]
pub fn drain_to_lake(cluster: &Cluster, table: &str) {
    cluster.cli(&format!("lake sync {table} --timeout 90s")).ok();
    wait_until("local historical rows to go", || {
        cluster.cli(&format!("lake status {table}")).json()["local_historical_rows"] == 0
    });
}

pub fn row(id: u8, total: u8, day: &str) -> Vec<u8> {
    [&[0, id, total, day.len() as u8][..], day.as_bytes()].concat()
}

/// The first bucket of a partition of `sums`.
pub async fn bucket(cluster: &Cluster, partition: &str) -> Option<BucketId> {
    let mut admin = proto::admin_client::AdminClient::connect(format!("http://{}", cluster.address(C1))).await;
    if admin.is_err() {
        admin = proto::admin_client::AdminClient::connect(format!("http://{}", cluster.address(1))).await;
    }
    let described = admin
        .unwrap()
        .describe_table(proto::DescribeTableRequest { table: "sums".into(), table_id: 0 })
        .await
        .unwrap()
        .into_inner();
    let found = described.partitions.iter().find(|own| own.name == partition)?;
    Some(BucketId { table_id: found.table_id, partition_id: found.id, bucket: 0 })
}

/// One request to that very server. Each entry is an original partition's name and a row of key 1.
pub async fn put_named(
    server: String,
    bucket: Option<BucketId>,
    entries: Vec<(String, Vec<u8>)>,
) -> Vec<Option<ErrorCode>> {
    let entry = |(original_partition_name, row): (String, Vec<u8>)| proto::put_kv_request::Bucket {
        bucket,
        records: kv_batch(&[(1, &row)], None),
        original_partition_name,
        ..Default::default()
    };
    let request = proto::PutKvRequest {
        buckets: entries.into_iter().map(entry).collect(),
        timeout_ms: 90_000,
        ..Default::default()
    };
    let reply =
        TabletClient::connect(format!("http://{server}")).await.unwrap().put_kv(request).await.unwrap().into_inner();
    reply.buckets.into_iter().map(|bucket| bucket.error.map(|error| error.code())).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_with_the_wrong_name_is_refused() {
    let cluster = Cluster::dev(&[]);
    cluster.create("sums", COLUMNS, HISTORICAL);
    cluster.wait_green();
    let [today, past, future] = [0, 3, -30].map(days_ago);
    let (shared, live) = (bucket(&cluster, "__historical__").await, bucket(&cluster, &today).await);
    let (refused, done) = (Some(ErrorCode::InvalidPartition), None);
    for (case, bucket, entries, expected) in [
        ("a name to a normal partition", live, vec![(OLD, OLD)], vec![refused]),
        ("no name to the shared one", shared, vec![("", OLD)], vec![refused]),
        ("a malformed name", shared, vec![("20131301", "20131301")], vec![refused]),
        ("a live name", shared, vec![(&today, &today)], vec![refused]),
        ("a name within the retention", shared, vec![(&past, &past)], vec![refused]),
        ("a future name", shared, vec![(&future, &future)], vec![refused]),
        ("a row of another partition", shared, vec![(OLD, "20130102")], vec![refused]),
        ("one name twice", shared, vec![(OLD, OLD), ("20130102", "20130102"), (OLD, OLD)], vec![refused; 3]),
        ("two names", shared, vec![("20130103", "20130103"), ("20130104", "20130104")], vec![done; 2]),
    ] {
        let entries = entries.into_iter().map(|(name, day)| (name.into(), row(1, 5, day))).collect();
        assert_eq!(put_named(cluster.address(1), bucket, entries).await, expected, "{case}");
    }
    assert_eq!(
        cluster.cli("scan sums").ok().lines(),
        ["20130103", "20130104"].map(|day| json!({"id": 1, "total": 5, "day": day}))
    );
    cluster.cli("partition create sums 20130105").fails_with("has expired");
    cluster.cli("partition create sums __historical__").fails_with("not a valid partition name");
    cluster.cli("partition drop sums __historical__").fails_with("comes and goes with");
    cluster.cli(&format!("partition retire sums {future}")).fails_with("has no partition");
    cluster.cli(&format!("partition retire sums {}", days_ago(-1))).fails_with("not in the past");
    cluster.cli(r#"put sums {"id":1,"day":"2013-1-1"}"#).fails_with("yyyyMMdd");
    assert_eq!(get(&cluster, "sums", 1, &future), None);
}

#[test]
fn dropping_a_past_day_says_that_its_rows_stay() {
    let cluster = Cluster::dev(&[]);
    cluster.create("sums", COLUMNS, HISTORICAL);
    cluster.wait_green();
    let day = days_ago(1);
    put(&cluster, "sums", 1, 7, &day);
    let said = cluster.cli(&format!("partition drop sums {day} --timeout 90s")).ok().stderr;
    assert!(said.contains("can still be read and written") && !said.contains("undrop"), "{said}");
    cluster.cli(&format!("partition undrop sums {day}")).fails_with("has taken its writes");
    assert_eq!(get(&cluster, "sums", 1, &day), Some(7));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_lake_is_asked_only_for_what_is_unknown_and_needed() {
    let mut cluster = Cluster::dev(&[]);
    for (name, option) in [
        ("sums", "table.changelog.image=FULL"),
        ("blind", "table.changelog.image=WAL"),
        ("deaf", "table.delete.behavior=IGNORE"),
    ] {
        cluster.create(name, COLUMNS, &format!("{HISTORICAL} --option {option}"));
        (1..=3).for_each(|id| put(&cluster, name, id, 1, OLD));
        drain_to_lake(&cluster, name);
    }
    // Otherwise these writes would be tiered within seconds, and then forgotten here.
    let no_room = cluster.node(1).home.join("full");
    std::fs::write(&no_room, "/remote/lake/").unwrap();
    put(&cluster, "sums", 1, 2, OLD);
    put(&cluster, "sums", 4, 4, OLD);
    [2, 5].into_iter().for_each(|id| drop(cluster.cli(&format!("delete sums id={id} day={OLD}")).ok()));
    assert_eq!(changes(&cluster, "sums", OLD)[3..], ["-U 1=1", "+U 1=2", "+I 4=4", "-D 2=1"]);
    assert_eq!(cluster.cli("scan sums --count").json(), 3);

    // With the lake gone and nothing cached, whatever asks it fails.
    let (lake, away) = (cluster.path("remote/lake"), cluster.path("away"));
    cluster.node(1).terminate();
    std::fs::rename(&lake, &away).unwrap();
    std::fs::remove_file(no_room).unwrap();
    cluster.node(1).start();
    assert_eq!([1, 2, 4].map(|id| get(&cluster, "sums", id, OLD)), [Some(2), None, Some(4)]);
    put(&cluster, "sums", 2, 7, OLD);
    put(&cluster, "blind", 1, 9, OLD);
    cluster.cli(&format!("delete deaf id=1 day={OLD}")).ok();
    cluster.cli(&format!("get sums id=3 day={OLD} --timeout 1s")).fails_with("snapshot");
    cluster.cli(&format!(r#"put sums {{"id":3,"day":"{OLD}"}} --timeout 1s"#)).fails_with("snapshot");
    cluster.cli("lake sync sums --timeout 3s").fails_with("has lost snapshot");

    cluster.node(1).terminate();
    std::fs::remove_dir_all(&lake).unwrap_or_default();
    std::fs::rename(&away, &lake).unwrap();
    cluster.node(1).start();
    assert_eq!(changes(&cluster, "sums", OLD)[7..], ["+I 2=7"]);
    drain_to_lake(&cluster, "sums");
    assert_eq!([1, 2, 3, 4, 5].map(|id| get(&cluster, "sums", id, OLD)), [Some(2), Some(7), Some(1), Some(4), None]);
}

#[tokio::test(flavor = "multi_thread")]
async fn switching_it_off_tiers_it_first() {
    let cluster = Cluster::dev(&[]);
    cluster.create("sums", COLUMNS, HISTORICAL);
    put(&cluster, "sums", 1, 5, OLD);
    cluster.cli("table alter sums --option table.datalake.enabled=false").ok();
    wait_until("the historical partition to go", || {
        !cluster.cli("buckets sums").ok().stdout.contains("__historical__")
    });
    cluster
        .cli(&format!(r#"put sums {{"id":1,"day":"{OLD}"}}"#))
        .fails_with("table.datalake.historical-partition.enabled");
    cluster.cli(&format!("delete sums id=1 day={OLD}")).fails_with("table.datalake.historical-partition.enabled");
    cluster.cli("table alter sums --option table.datalake.enabled=true --option table.datalake.historical-partition.enabled=true").ok();
    put(&cluster, "sums", 1, 6, OLD);
    assert_eq!(changes(&cluster, "sums", OLD), ["+I 1=5", "-U 1=5", "+U 1=6"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stalled_lake_holds_up_no_transition_and_the_old_leaders_write_is_fenced() {
    let (mut cluster, _minio) = Cluster::empty(true, &["historical.request-limit=2"]).on_s3(3);
    cluster.create("sums", COLUMNS, HISTORICAL);
    cluster.wait_green();
    let historical = |cluster: &Cluster| {
        cluster.cli("buckets sums").ok().lines().into_iter().find(|b| b["partition"] == "__historical__").unwrap()
    };
    let (leader, shared) =
        (historical(&cluster)["leader"].as_u64().unwrap() as u32, bucket(&cluster, "__historical__").await);
    (1..=3).for_each(|server| cluster.network.set(server, S3, Link::Held));

    let write =
        |total| tokio::spawn(put_named(cluster.address(leader), shared, vec![(OLD.into(), row(1, total, OLD))]));
    let writes = [1, 2, 3].map(write);
    let (throttled, _, waiting) = futures::future::select_all(writes).await;
    assert_eq!(throttled.unwrap(), [Some(ErrorCode::HistoricalPartitionThrottled)]);
    put(&cluster, "sums", 1, 1, &days_ago(0));
    cluster.node(leader).terminate();
    for write in waiting {
        assert_eq!(write.await.unwrap(), [Some(ErrorCode::FencedLeaderEpoch)]);
    }
    assert_ne!(historical(&cluster)["leader"], leader);
    assert_eq!(changes(&cluster, "sums", OLD), [""; 0]);

    cluster.network.heal();
    (1..=3).for_each(|total| put(&cluster, "sums", 1, total, OLD));
    assert_eq!(changes(&cluster, "sums", OLD), ["+I 1=1", "-U 1=1", "+U 1=2", "-U 1=2", "+U 1=3"]);
}
