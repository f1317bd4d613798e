//! Checks the codecs against bytes captured from a real Fluss client.

use base64::prelude::{BASE64_STANDARD, Engine};
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::Value as Json;

use super::*;
use crate::model::{Field, Schema, Table, TableDescriptor, TypeKind, Value, json};

fn vectors(section: &str) -> Vec<Json> {
    let all: Json = serde_json::from_str(include_str!("../../tests/fluss-vectors.json")).unwrap();
    all[section].as_array().unwrap().clone()
}

fn bytes(json: &Json) -> Vec<u8> {
    hex::decode(json.as_str().unwrap()).unwrap()
}

fn sql(fluss: &Json) -> String {
    let list = |fields: &Json| -> Vec<_> {
        let field = |f: &Json| format!("{} {}", f["name"], sql(&f["field_type"]));
        fields.as_array().unwrap().iter().map(field).collect()
    };
    match fluss["type"].as_str().unwrap() {
        "BINARY" => format!("BINARY({})", fluss["length"]),
        "DECIMAL" => format!("DECIMAL({}, {})", fluss["precision"], fluss["scale"]),
        "TIME_WITHOUT_TIME_ZONE" => format!("TIME({})", fluss["precision"]),
        "TIMESTAMP_WITHOUT_TIME_ZONE" => format!("TIMESTAMP({})", fluss["precision"]),
        "TIMESTAMP_WITH_LOCAL_TIME_ZONE" => format!("TIMESTAMP_LTZ({})", fluss["precision"]),
        "ARRAY" => format!("ARRAY<{}>", sql(&fluss["element_type"])),
        "MAP" => format!("MAP<{}, {}>", sql(&fluss["key_type"]), sql(&fluss["value_type"])),
        "ROW" => format!("ROW<{}>", list(&fluss["fields"]).join(", ")),
        plain => plain.into(),
    }
}

fn table(fluss: &Json) -> Table {
    let names = |json: &Json| serde_json::from_value::<Vec<String>>(json.clone()).unwrap();
    let column = |c: &Json| Field::parse_list(&format!("{} {}", c["name"], sql(&c["data_type"]))).unwrap();
    let columns = fluss["schema"]["columns"].as_array().unwrap().iter().flat_map(column).collect();
    let mut descriptor = TableDescriptor::new(Schema::new(columns, names(&fluss["schema"]["primary_key"])));
    descriptor.bucket_key = names(&fluss["bucket_key"]);
    descriptor.partition_key = names(&fluss["partition_key"]);
    descriptor.bucket_count = fluss["bucket_count"].as_u64().unwrap() as u32;
    Table::new(1, "t".parse().unwrap(), 1, descriptor.with_defaults(1)).unwrap()
}

fn values(table: &Table, input: &Json) -> Vec<Value> {
    let value = |column: &Field| match (&input[&column.name], &column.data_type.kind) {
        (Json::Null, _) => Value::Null,
        (hex, TypeKind::Bytes | TypeKind::Binary(_)) => {
            json::to_value(&BASE64_STANDARD.encode(bytes(hex)).into(), &column.data_type).unwrap()
        }
        (json, _) => json::to_value(json, &column.data_type).unwrap(),
    };
    table.columns().iter().map(value).collect()
}

fn encode(table: &Table, values: &[Value]) -> (Vec<u8>, Cells) {
    let (mut row, mut cells) = (Vec::new(), Cells::default());
    encode_row(table.columns(), |c| Some(&values[c]).filter(|v| !v.is_null()), &mut row, &mut cells).unwrap();
    (row, cells)
}

#[test]
fn rows_keys_and_batches_match_the_client() {
    let mut rows_checked = 0;
    for case in vectors("kv_tables") {
        let (name, table) = (case["name"].as_str().unwrap(), table(&case["table_json"]));
        for write in case["writes"].as_array().unwrap() {
            let sent = KvBatch::parse(bytes(&write["batch"]).into()).unwrap();
            let inputs = write["input"].as_array().cloned().unwrap_or_else(|| vec![write["input"].clone()]);
            assert_eq!(inputs.len(), sent.count);
            let mut rebuilt = KvBatchBuilder::default();
            for (input, record) in inputs.iter().zip(sent.records()) {
                let values = values(&table, input);
                let (row, mut cells) = encode(&table, &values);
                if let Some(sent_row) = record.row {
                    assert_eq!(hex::encode(&row), hex::encode(sent_row), "{name}");
                    assert_eq!(decode_row(table.columns(), sent_row).unwrap(), values, "{name}");
                    cells.check(table.columns(), sent_row).unwrap();
                    rows_checked += 1;
                }
                let mut key = Vec::new();
                if name.starts_with("paimon") {
                    let mut encoder = KeyEncoder::default();
                    let (encoded, spread) = encoder.key(&table, &row, &cells).unwrap();
                    assert_eq!(Json::from(spread.among(table.descriptor.bucket_count)), write["bucket"], "{name}");
                    key = encoded.to_vec();
                } else {
                    key::compacted_key(&table, &table.stored_key, &row, &cells, &mut key).unwrap();
                }
                // Tables always use key format 2, so that one case's key is not ours.
                if name != "paimon_v1_bucket_key_prefix" {
                    assert_eq!(key, record.key, "{name}");
                }
                if let Some(partition) = write["partition_name"].as_str() {
                    assert_eq!(table.partition_name(|c| &values[c]).unwrap(), partition);
                }
                rebuilt.push(record);
            }
            assert_eq!(rebuilt.finish(1, sent.writer), bytes(&write["batch"]), "{name}");
        }
        if name == "paimon_v2_bucket_key_prefix" {
            let (row, cells) = encode(&table, &values(&table, &case["prefix_lookup"]["input"]));
            let prefix = KeyEncoder::default().prefix(&table, &row, &cells).unwrap().0.to_vec();
            assert_eq!(prefix, bytes(&case["prefix_lookup"]["key"]));
        }
    }
    assert!(rows_checked >= 16, "only {rows_checked} rows");
}

#[test]
fn paimon_keys_and_buckets_match_the_client() {
    let cases: Vec<_> = vectors("bucketing").into_iter().filter(|case| case["lake_format"] == "paimon").collect();
    assert_eq!(cases.len(), 6);
    for case in cases {
        let table = Table::example(&format!("k {}", case["type"].as_str().unwrap()), &["k"], &[]).unwrap();
        let (row, cells) = encode(&table, &values(&table, &serde_json::json!({"k": case["input"]})));
        let key = KeyEncoder::default().key(&table, &row, &cells).unwrap().0.to_vec();
        assert_eq!(key, bytes(&case["key"]));
        for (count, bucket) in case["buckets"].as_object().unwrap() {
            assert_eq!(&Json::from(key::spread_of(&key).among(count.parse().unwrap())), bucket, "{case}");
        }
    }
}

#[test]
fn a_mangled_row_is_refused_or_else_decodes() {
    let mut random = StdRng::seed_from_u64(7);
    let mut refused = 0;
    for case in &vectors("kv_tables")[..2] {
        let table = table(&case["table_json"]);
        for _ in 0..5000 {
            let mut row = bytes(&case["writes"][0]["row"]);
            for _ in 0..random.random_range(1..4) {
                let position = random.random_range(0..row.len());
                row[position] = random.random();
            }
            row[0] &= !1;
            let checked = Cells::default().check(table.columns(), &row);
            // A time with too many digits is refused, but decodes, as it may have been stored.
            let decodable = checked.as_ref().err().is_none_or(|error| error.message.contains("does not fit TIME"));
            let decodes = decode_row(table.columns(), &row).is_ok();
            assert!(if decodes { decodable } else { checked.is_err() }, "{}", hex::encode(&row));
            refused += usize::from(checked.is_err());
        }
    }
    assert!((1000..9000).contains(&refused), "{refused}");
}
