//! Log tables, added columns and auto-increment.

use std::collections::BTreeSet;

use serde_json::json;
use tabletd::{ErrorCode, Field, Value};

use crate::snapshots::wait_trimmed;
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_log_table_keeps_each_append_once_and_in_order_through_a_failover() {
    let mut cluster = Cluster::start(3, &["log.segment-size=4KiB"]);
    cluster.create("sums", "n INT, note STRING", "");
    let table = cluster.table("sums").await;
    let mut writer = table.writer();
    for n in 0..300 {
        writer.upsert(&[n.into(), "same".into()]).await.unwrap();
        writer.send().await.unwrap();
        if n == 150 {
            wait_until("some appends to be acknowledged", || writer.acknowledged_rows() > 0);
            cluster.node(1).kill();
        }
    }
    writer.flush().await.unwrap();
    assert_eq!(
        cluster.cli("scan sums").ok().lines(),
        Vec::from_iter((0..300).map(|n| json!({"n": n, "note": "same"})))
    );
    assert_eq!(
        (cluster.cli("scan sums --count").json(), &cluster.cli("changes sums").json()["op"]),
        (json!(300), &json!("+A"))
    );
    assert_eq!(writer.delete(&[]).await.unwrap_err().code, ErrorCode::NoPrimaryKey);
    cluster.cli("get sums n=1").fails_with("has no primary key");
    cluster
        .cli("table alter sums --option table.kv.standby-replica.enabled=true")
        .fails_with("only for tables with a primary key");
    assert_eq!(files(&cluster.nodes[&2].data(), "CURRENT"), Vec::<std::path::PathBuf>::new());

    cluster.cli("table alter sums --option table.log.ttl=1s").ok();
    [2, 3].into_iter().for_each(|server| wait_trimmed(&cluster, server));
    cluster.node(1).wipe().start();
    cluster.wait_green();
    assert_eq!(cluster.cli("verify sums").json()["compared"], json!(["logs"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn produce_log_takes_the_batches_that_pyfluss_sends() {
    let (cluster, vectors) = (
        Cluster::dev(&[]),
        serde_json::from_str::<serde_json::Value>(include_str!("../../crates/format/tests/fluss-vectors.json"))
            .unwrap(),
    );
    cluster.create("sums", "id INT, name STRING", "");
    cluster.wait_green();
    let url = format!("http://{}", cluster.address(1));
    let request = proto::DescribeTableRequest { table: "sums".into(), table_id: 0 };
    let bucket = proto::admin_client::AdminClient::connect(url.clone())
        .await
        .unwrap()
        .describe_table(request)
        .await
        .unwrap()
        .into_inner()
        .buckets[0]
        .bucket;
    let vector = &vectors["log_appends"][0];
    let buckets = vec![proto::put_kv_request::Bucket {
        bucket,
        records: hex::decode(vector["batch"].as_str().unwrap()).unwrap().into(),
        ..Default::default()
    }];
    let mut tablet = proto::tablet_client::TabletClient::connect(url).await.unwrap();
    for _ in 0..2 {
        let reply = tablet
            .produce_log(proto::PutKvRequest { buckets: buckets.clone(), ..Default::default() })
            .await
            .unwrap()
            .into_inner();
        assert_eq!((&reply.buckets[0].error, reply.buckets[0].base_offset), (&None, 0));
    }
    assert_eq!(json!(cluster.cli("scan sums").ok().lines()), vector["input"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn old_rows_old_writers_and_old_readers_survive_added_columns() {
    let mut cluster = Cluster::start(3, &[]);
    let old = cluster.create_sums("").await;
    add(&old, 1, 5).await.unwrap();
    // Nine columns need a second byte of null bits.
    let added = Field::parse_list("a INT, b INT, c INT, d INT, e INT, f INT, note STRING").unwrap();
    cluster.client(PATIENCE).await.add_columns("sums", added).await.unwrap();
    assert_eq!(cluster.cli("get sums id=1").json()["note"], json!(null));
    cluster.cli(r#"put sums {"id":1,"total":1,"note":"new"}"#).ok();
    add(&old, 1, 1).await.unwrap();
    assert_eq!(old.lookup(&[[1.into()]]).await.unwrap(), [Some(vec![1.into(), 7.into()])]);
    cluster.node(1).kill().start();
    let rows = cluster.check().await;
    assert_eq!((&rows[0][1], &rows[0][8]), (&Value::Int(7), &Value::from("new")));
    assert_eq!(cluster.cli("verify sums").json()["compared"], json!(["logs", "rows", "changelog"]));

    cluster.run(&["table", "alter", "sums", "--add-column", "g INT NOT NULL"]).fails_with("must be nullable");
    cluster.run(&["table", "alter", "sums", "--add-column", "note INT"]).fails_with("already");
    cluster.cli("table alter sums --option table.changelog.image=WAL").fails_with("cannot be altered");
}

#[tokio::test(flavor = "multi_thread")]
async fn auto_increment_values_are_unique_and_stay_with_their_rows() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.create(
        "sums",
        "id INT, serial BIGINT NOT NULL, note STRING",
        "--key id --buckets 3 --auto-increment serial --option table.auto-increment.cache-size=4",
    );
    let table = cluster.table("sums").await;
    let write = async |ids: std::ops::Range<i32>| {
        let mut writer = table.writer();
        for id in ids {
            writer.upsert(&[id.into(), Value::Null, "x".into()]).await.unwrap();
        }
        writer.flush().await.unwrap();
    };
    write(0..1).await;
    write(0..30).await;
    let first = cluster.check().await;
    assert_eq!(first[0][1], Value::Int(1));
    for node in [1, C1] {
        cluster.node(node).kill().start();
    }
    write(0..60).await;
    let rows = cluster.check().await;
    assert_eq!(rows[..30], first);
    assert_eq!(BTreeSet::from_iter(rows.iter().map(|row| format!("{:?}", row[1]))).len(), 60);
    cluster.cli(r#"put sums {"id":1,"serial":9}"#).fails_with("filled in by the server");
}
