//! The one table of a schedule, and its few keys.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use tabletd_core::rows::historical;
use tabletd_format::model::{Table, TableDescriptor, TableOptions, Value};
use tabletd_format::record::{Cells, KeyEncoder, decode_row, encode_row};

pub const KEYS: usize = 4;
/// The day before the simulation's.
pub const YESTERDAY: &str = "20260122";

/// Each key's row.
pub type KeyedRows = [Option<Bytes>; KEYS];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Log,
    Keyed,
    Lake,
    /// Yesterday's partition retires to the lake, and the historical partition takes its writes.
    Retiring,
}

static TABLES: LazyLock<[Arc<Table>; 4]> = LazyLock::new(|| {
    let (columns, lake) = ("id INT, day STRING, note STRING", (TableOptions::LAKE, "true"));
    let mut retiring = Table::example(columns, &["id", "day"], &[lake]).unwrap().descriptor;
    retiring.partition_key = vec!["day".into()];
    retiring.bucket_key = vec!["id".into()];
    let (automatic, none_ahead) =
        (("table.auto-partition.enabled", "true"), ("table.auto-partition.num-precreate", "0"));
    retiring
        .options
        .extend([automatic, none_ahead, (TableOptions::HISTORICAL, "true")].map(|(k, v)| (k.into(), v.into())));
    let plain = |key: &[&str], options| Table::example(columns, key, options).unwrap().descriptor;
    [plain(&[], &[]), plain(&["id"], &[]), plain(&["id"], std::slice::from_ref(&lake)), retiring].map(
        |mut descriptor| {
            descriptor.bucket_count = 1;
            Arc::new(Table::new(1, "simulated".parse().unwrap(), 1, descriptor).unwrap())
        },
    )
});

/// The keyed shapes all store a key as its id alone.
static STORED_KEYS: LazyLock<[Bytes; KEYS]> = LazyLock::new(|| {
    let table = Shape::Keyed.table();
    std::array::from_fn(|key| {
        let (row, mut cells) = (row(key, ""), Cells::default());
        cells.locate(table.columns(), &row).unwrap();
        Bytes::copy_from_slice(KeyEncoder::default().key(table, &row, &cells).unwrap().0)
    })
});

impl Shape {
    pub fn table(self) -> &'static Arc<Table> {
        &TABLES[self as usize]
    }

    pub fn descriptor(self, options: &[(&str, String)]) -> TableDescriptor {
        let mut descriptor = self.table().descriptor.clone();
        descriptor.options.extend(options.iter().map(|(key, value)| (key.to_string(), value.clone())));
        descriptor
    }

    pub fn has_lake(self) -> bool {
        matches!(self, Self::Lake | Self::Retiring)
    }
}

pub fn row(key: usize, note: &str) -> Vec<u8> {
    let (values, mut row) = ([Value::Int(key as i64), YESTERDAY.into(), note.into()], Vec::new());
    encode_row(Shape::Keyed.table().columns(), |column| values.get(column), &mut row, &mut Cells::default()).unwrap();
    row
}

pub fn note(row: &[u8]) -> String {
    match decode_row(Shape::Keyed.table().columns(), row).unwrap().pop() {
        Some(Value::String(note)) => note.trim_end().into(),
        other => panic!("{other:?} is no note"),
    }
}

pub fn stored_key(key: usize) -> &'static Bytes {
    &STORED_KEYS[key]
}

/// Of a stored key, in the historical partition's form or not.
pub fn key_number(stored: &[u8]) -> usize {
    let find = |stored: &[u8]| STORED_KEYS.iter().position(|known| known == stored);
    find(stored).or_else(|| find(historical::split_key(stored)?.1)).expect("no client writes such a key")
}

/// From a bucket's stored entries, each a schema id and a row.
pub fn keyed_rows<'a>(entries: impl IntoIterator<Item = (&'a Bytes, &'a Bytes)>) -> KeyedRows {
    let mut rows = KeyedRows::default();
    entries.into_iter().for_each(|(key, value)| rows[key_number(key)] = Some(value.slice(2..)));
    rows
}
