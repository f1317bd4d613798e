//! `export`, and `load` of what it writes.

use serde_json::json;

use crate::archive::sorted;
use crate::historical::{COLUMNS, OLD, put};
use crate::support::*;

const TYPES: &str = "id INT, flag BOOLEAN NOT NULL, tiny TINYINT, f FLOAT, d DOUBLE, exact DECIMAL(30,3), short CHAR(3), \
    text STRING, bytes BYTES, fixed BINARY(2), day DATE, clock TIME(0), fine TIME(3), at TIMESTAMP(0), nano TIMESTAMP(9), \
    zoned TIMESTAMP_LTZ(6), list ARRAY<TIMESTAMP(0)>, map MAP<INT, STRING>, nested ROW<a DOUBLE, b ARRAY<STRING>>";

/// Gives the copies' names.
fn copy(cluster: &Cluster, name: &str) -> [String; 2] {
    ["parquet", "jsonl"].map(|format| {
        let (file, copy) =
            (cluster.path(&format!("{name}.{format}")).display().to_string(), format!("{name}_{format}"));
        let (rows, exported) =
            (sorted(cluster, &format!("scan {name}")), cluster.cli(&format!("export {name} {file}")).json());
        assert_eq!(exported["rows"], rows.len());
        cluster.cli(&format!("load {copy} {file}")).ok();
        assert_eq!(sorted(cluster, &format!("scan {copy}")), rows, "{format}");
        copy
    })
}

#[tokio::test(flavor = "multi_thread")]
async fn every_kind_of_table_and_value_comes_back_equal_from_either_format() {
    let cluster = Cluster::dev(&[]);
    let rows = json!([
        {"id": 1, "flag": true, "tiny": -128, "f": 0.1, "d": "NaN", "exact": "1.234", "short": " a ", "text": "NA", "bytes": "",
         "fixed": "AAE=", "day": "0001-02-03", "clock": "23:59:59", "fine": "00:00:00.001", "at": "9999-12-31T23:59:59",
         "nano": "2026-01-23T10:13:47.123456789", "zoned": "1969-12-31T23:59:59.999999Z", "list": ["2026-01-01T00:00:00", null],
         "map": [[1, "a"], [1, null]], "nested": {"a": "-Infinity", "b": ["", "null"]}},
        {"id": 2, "flag": false, "text": "", "d": 1e300, "list": [], "map": {}, "nested": {}},
        {"id": 3, "flag": false},
    ]);
    for (name, flags) in [("keyed", "--key id --buckets 3 --comment why"), ("plain", "--bucket-key id")] {
        cluster.create(name, TYPES, flags);
        cluster.run(&["put", name, &rows.to_string()]).ok();
    }
    cluster.create("empty", TYPES, "--key id");
    cluster.create("days", COLUMNS, &format!("{HISTORICAL} --option fields.total.agg=sum"));
    [OLD, OLD, &days_ago(0)].iter().for_each(|day| put(&cluster, "days", 1, 5, day));
    for name in ["keyed", "plain", "empty", "days"] {
        for copy in copy(&cluster, name) {
            assert_eq!(cluster.table(&copy).await.descriptor(), cluster.table(name).await.descriptor());
        }
    }
    cluster.cli(&format!("export keyed {}", cluster.path("t.csv").display())).fails_with(".parquet or .jsonl");
}

#[test]
fn auto_increment_values_are_kept_and_never_given_again() {
    let cluster = Cluster::dev(&[]);
    cluster.create("t", "name STRING, serial BIGINT", "--key name --buckets 3 --auto-increment serial");
    cluster
        .run(&["put", "t", &json!(Vec::from_iter((0..30).map(|n| json!({"name": n.to_string()})))).to_string()])
        .ok();
    let highest = cluster.cli("scan t").ok().lines().iter().map(|row| row["serial"].as_i64()).max().unwrap();
    cluster.create("t_jsonl", "name STRING, serial BIGINT", "--key name --auto-increment serial");
    for copy in copy(&cluster, "t") {
        assert!(
            cluster.cli(&format!(r#"put {copy} {{"name":"new"}} --returning"#)).json()["serial"].as_i64() > highest
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_whose_text_is_larger_than_any_row_comes_back() {
    let cluster = Cluster::dev(&[]);
    cluster.create("t", "id INT, blob BYTES", "--key id");
    crowd::fill(&cluster, "t", [vec![1.into(), vec![7u8; 13 << 20].into()]]).await;
    copy(&cluster, "t");
}
