use std::fs::File;

use paimon::spec::BinaryRow;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::basic::Type as PhysicalType;

use super::*;
use crate::lake::check_table;
use crate::model::{ErrorCode, TieringEpoch, json};

/// A type, and values of it in JSON, ascending.
const SCALARS: [(&str, &str); 19] = [
    ("BOOLEAN", "[false, true]"),
    ("TINYINT", "[-128, 0, 127]"),
    ("SMALLINT", "[-32768, 1, 256]"),
    ("INT", "[-2147483648, -1, 2147483647]"),
    ("BIGINT", "[-9223372036854775808, 0, 9223372036854775807]"),
    ("CHAR(3)", r#"["A", "a", "abc"]"#),
    ("CHAR(300)", r#"["a", "a-longer-one"]"#),
    ("STRING", r#"["-", "a", "a-longer-one"]"#),
    ("DATE", r#"["1969-12-31", "2013-01-01"]"#),
    ("TIME(3)", r#"["00:00:00", "23:59:59.999"]"#),
    ("TIME(9)", r#"["00:00:00.001", "10:00:00"]"#),
    ("TIMESTAMP(0)", r#"["1969-12-31T23:59:59", "2013-01-01T10:00:00"]"#),
    ("TIMESTAMP(6)", r#"["1969-12-31T23:59:59.999999", "2013-01-01T10:00:00.120"]"#),
    ("TIMESTAMP_LTZ(3)", r#"["1969-12-31T23:59:59.999Z", "2013-01-01T10:00:00Z"]"#),
    // These cannot partition a table.
    ("BINARY(2)", r#"["AAA=", "fwA=", "gAA="]"#),
    ("BYTES", r#"["", "AA==", "//////////8="]"#),
    ("DECIMAL(1, 1)", r#"["-0.9", "0", "0.9"]"#),
    ("DECIMAL(10, 2)", r#"["-99999999.99", "0.01"]"#),
    ("DECIMAL(38, 5)", r#"["-999999999999999999999999999999999.99999", "0", "1.5"]"#),
];

const OTHERS: [(&str, &str); 6] = [
    ("FLOAT", "[-0.0, 1.5]"),
    ("DOUBLE", "[-1e300, 0.1]"),
    ("TIMESTAMP(4)", r#"["0001-01-01T00:00:00", "9999-12-31T23:59:59.9999"]"#),
    ("ARRAY<ARRAY<TIME(0)> NOT NULL>", r#"[[], [[], ["10:00:00", null]]]"#),
    ("MAP<STRING, BINARY(2)>", r#"[{}, {"a": "AAA=", "b": null}]"#),
    (
        "ROW<a INT NOT NULL, b ARRAY<ROW<c TIMESTAMP_LTZ(6)>>>",
        r#"[{"a": 1, "b": [null, {"c": "2013-01-01T10:00:00Z"}]}]"#,
    ),
];

fn samples(data_type: &str, values: &str) -> Vec<Value> {
    let values: Vec<serde_json::Value> = serde_json::from_str(values).unwrap();
    values.iter().map(|value| json::to_value(value, &data_type.parse().unwrap()).unwrap()).collect()
}

/// Commits the rows in overlapping parts, which readers must merge and which are then compacted.
async fn assert_held(table: Arc<Table>, rows: Vec<Vec<Value>>) {
    let fixture = Fixture::new();
    let (lake, rows): (_, Vec<_>) = (fixture.lake(), rows.iter().map(|values| Row::new(&table, values)).collect());
    let mut committer = lake.committer(table.clone(), TieringEpoch(1)).await.unwrap();
    let mut expected: Vec<_> = rows.iter().map(|row| row.encoded.clone()).collect();
    expected.sort();
    for _ in 0..2 {
        round(&mut committer, &rows, 1).await;
        let snapshot = round(&mut committer, &rows[1..], 1).await;
        assert_eq!(model::read_with_paimon(&fixture, &table).await, expected, "{:?}", table.columns());
        for row in &rows {
            assert_eq!(row.look_up(&lake, &table, snapshot).await.unwrap().as_ref(), Some(&row.value));
        }
    }
}

#[tokio::test]
async fn every_type_is_held_as_a_value() {
    let all = || SCALARS.iter().chain(&OTHERS);
    let columns: String = all().enumerate().map(|(index, (data_type, _))| format!(", c{index} {data_type}")).collect();
    let row = |id: usize| {
        let cells = all().map(|(data_type, values)| samples(data_type, values).get(id).cloned().unwrap_or(Value::Null));
        [Value::Int(id as i64)].into_iter().chain(cells).collect()
    };
    assert_held(define(&format!("id INT{columns}"), &["id"], &[], &[], 1), (0..4).map(row).collect()).await;
}

#[tokio::test]
async fn scalars_are_held_as_keys_and_partitions() {
    for (index, (data_type, values)) in SCALARS.into_iter().enumerate() {
        let values = samples(data_type, values);
        let rows = values.iter().flat_map(|a| values.iter().rev().map(|b| vec![a.clone(), b.clone()])).collect();
        let partition_key: &[_] = if index < 14 { &["a:b"] } else { &[] };
        let table = define(&format!("`a:b` {data_type}, k {data_type}"), &["a:b", "k"], partition_key, &[], 1);
        assert_held(table, rows).await;
    }
}

#[tokio::test]
async fn timestamps_that_parquet_cannot_hold_are_looked_up_exactly() {
    let fixture = Fixture::new();
    let table = define("id INT, fine TIMESTAMP(6), far TIMESTAMP(6)", &["id"], &[], &[], 1);
    let unrounded = define("id INT, fine TIMESTAMP(9), far TIMESTAMP(9)", &["id"], &[], &[], 1);
    let time = |millis, nanos| Value::Timestamp { millis, nanos };
    let values = [1.into(), time(0, 999_999), time(i64::MAX, 0)];
    let lake = fixture.lake();
    round(&mut lake.committer(table.clone(), TieringEpoch(1)).await.unwrap(), &[Row::new(&unrounded, &values)], 1)
        .await;
    let row = Row::new(&with_columns(&unrounded, "added INT"), &values);
    assert_eq!(row.look_up(&lake, &with_columns(&table, "added INT"), 1).await.unwrap(), Some(row.value));
}

#[tokio::test]
async fn files_are_as_paimons_java_reader_expects() {
    let fixture = Fixture::new();
    let table = define("k BYTES, d DECIMAL(1, 0), nested MAP<INT, ARRAY<ROW<d DECIMAL(1, 1)>>>", &["k"], &[], &[], 1);
    let rows = [0x01, 0x80].map(|byte| Row::new(&table, &[vec![byte].into(), 7.into()]));
    let lake = fixture.lake();
    let mut committer = lake.committer(table.clone(), TieringEpoch(1)).await.unwrap();
    let snapshot = round(&mut committer, &rows, 1).await;
    assert!(snapshot == 1 && !committer.needs_repair());

    let view = lake.reader.view(&table, snapshot).await.unwrap();
    let file = view.files().next().unwrap();
    for bound in [file.key_stats.min_values(), file.key_stats.max_values()] {
        assert!(BinaryRow::from_serialized_bytes(bound).unwrap().is_null_at(0));
    }
    let stored = File::open(fixture.table_dir().join("bucket-0").join(&file.file_name)).unwrap();
    let parquet = ParquetRecordBatchReaderBuilder::try_new(stored).unwrap();
    let decimals = parquet.parquet_schema().columns().iter().filter(|column| column.name() == "d");
    let types = Vec::from_iter(decimals.map(|column| (column.physical_type(), column.type_precision())));
    assert_eq!(types, [(PhysicalType::INT32, 1); 2]);
}

#[test]
fn what_the_lake_cannot_hold_is_refused_by_name() {
    let long = "p".repeat(55);
    for (table, name) in [
        (define("k DOUBLE", &["k"], &[], &[], 1), "k"),
        (define("k INT, t ARRAY<TIMESTAMP(9)>", &["k"], &[], &[], 1), "t"),
        (define("k INT, p BYTES", &["k", "p"], &["p"], &[], 1), "p"),
        (define(&format!("k INT, {long} INT"), &["k", &long], &[&long], &[], 1), &long),
        (define("k INT, _KEY_k INT", &["k"], &[], &[], 1), "_KEY_k"),
        (define("k INT, _VALUE_KIND INT", &["k"], &[], &[], 1), "_VALUE_KIND"),
        (define("k INT, `a,b` INT", &["k", "a,b"], &[], &["a,b"], 1), "a,b"),
    ] {
        let error = check_table(&table).unwrap_err();
        assert!(error.code == ErrorCode::InvalidConfig && error.message.contains(&format!("{name:?}")), "{error}");
    }
}
