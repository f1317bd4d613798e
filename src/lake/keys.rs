//! Keys and partitions as Paimon orders, encodes and names them.

use std::fmt::Write;

use paimon::spec::{BinaryRow, Datum};

use super::failure;
use super::schema::paimon_type;
use crate::model::{Result, Table, TypeKind, Value, bail, error, text};
use crate::record::{Cells, decode_cell};

/// One bucket of one partition, which is one merge tree to Paimon.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SliceId {
    /// Our name for it, empty in an unpartitioned table.
    pub partition: String,
    pub bucket: u32,
}

impl SliceId {
    pub fn partition_values(&self, table: &Table) -> Result<Vec<Value>> {
        if self.partition.is_empty() && !table.is_partitioned() {
            return Ok(Vec::new());
        }
        table.partition_values(&self.partition)
    }

    pub fn check(&self, table: &Table) -> Result<()> {
        if self.bucket >= table.most_buckets() {
            bail!(InvalidPartition, "table {} has no bucket {}", table.path, self.bucket);
        }
        self.partition_values(table).map(drop)
    }

    pub fn path(&self, table: &Table, file_name: &str) -> Result<String> {
        let mut path = String::new();
        for (name, value) in table.descriptor.partition_key.iter().zip(self.partition_values(table)?) {
            path += &format!("{}={}/", escape(name), escape(&directory_text(&value)));
        }
        Ok(format!("{path}bucket-{}/{file_name}", self.bucket))
    }
}

/// Paimon's default spelling is that of Java's `toString` on the value in memory.
fn directory_text(value: &Value) -> String {
    match *value {
        Value::Date(number) | Value::Time(number) => number.to_string(),
        Value::Timestamp { millis, nanos } => {
            let time = text::date_time(millis, nanos).unwrap_or_default();
            match (time.second(), time.subsec_nanosecond()) {
                (0, 0) => time.strftime("%Y-%m-%dT%H:%M").to_string(),
                _ => text::format_local(time),
            }
        }
        _ => text::format(value, &TypeKind::String),
    }
}

pub fn escape(part: &str) -> String {
    let mut escaped = String::new();
    for character in part.chars() {
        if character.is_ascii_control() || r##""#%'*/:=?[\]^{}"##.contains(character) {
            let _ = write!(escaped, "%{:02X}", character as u8);
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// The primary key of a row, without its partition columns.
pub fn key_values(table: &Table, row: &[u8], cells: &mut Cells) -> Result<Vec<Value>> {
    cells.locate(table.columns(), row)?;
    let value = |&column: &usize| {
        let cell = cells.get(row, column).ok_or_else(|| error!(InvalidRecord, "a row has no key"))?;
        decode_cell(&table.columns()[column].data_type, cell)
    };
    table.stored_key.iter().map(value).collect()
}

/// Bytes that sort as Paimon sorts the row's key, which our stored keys do not.
pub fn sort_key(table: &Table, row: &[u8], cells: &mut Cells) -> Result<Vec<u8>> {
    sort_key_of(key_values(table, row, cells)?)
}

/// A log table's rows keep the order in which they came, and none replaces another.
pub fn merge_key(table: &Table, (sequence, row): (i64, &[u8]), cells: &mut Cells) -> Result<Vec<u8>> {
    if table.is_log() { Ok(sequence.to_be_bytes().into()) } else { sort_key(table, row, cells) }
}

pub fn sort_key_of(values: Vec<Value>) -> Result<Vec<u8>> {
    let ordered = |number: i64| (number ^ i64::MIN).to_be_bytes();
    let terminated = |bytes: &[u8], key: &mut Vec<u8>| {
        for &byte in bytes {
            key.push(byte);
            if byte == 0 {
                key.push(0xff);
            }
        }
        key.extend([0, 0]);
    };
    let mut key = Vec::with_capacity(32);
    for value in values {
        match value {
            Value::Boolean(truth) => key.push(truth.into()),
            Value::Int(number) => key.extend(ordered(number)),
            Value::Date(number) | Value::Time(number) => key.extend(ordered(number.into())),
            Value::Decimal { unscaled, .. } => key.extend((unscaled ^ i128::MIN).to_be_bytes()),
            Value::Timestamp { millis, nanos } => key.extend(ordered(millis).into_iter().chain(nanos.to_be_bytes())),
            Value::String(text) => terminated(text.as_bytes(), &mut key),
            Value::Bytes(bytes) => terminated(&bytes, &mut key),
            other => bail!(InvalidConfig, "{other:?} cannot be in a key"),
        }
    }
    Ok(key)
}

/// The form that keys and partitions have in manifests. Columns past the last value are null.
pub fn binary_row(table: &Table, columns: &[usize], values: &[Value]) -> Result<Vec<u8>> {
    let mut cells = Vec::new();
    for (position, &column) in columns.iter().enumerate() {
        let data_type = &table.columns()[column].data_type;
        let datum = values.get(position).and_then(|value| datum(&data_type.kind, value));
        cells.push((datum, paimon_type(data_type, &mut 0).map_err(failure)?));
    }
    let cells: Vec<_> = cells.iter().map(|(datum, data_type)| (datum.as_ref(), data_type)).collect();
    Ok(BinaryRow::from_datums(&cells).to_serialized_bytes())
}

fn datum(kind: &TypeKind, value: &Value) -> Option<Datum> {
    use TypeKind as T;
    Some(match (kind, value.clone()) {
        (_, Value::Boolean(truth)) => Datum::Bool(truth),
        (T::TinyInt, Value::Int(number)) => Datum::TinyInt(number as i8),
        (T::SmallInt, Value::Int(number)) => Datum::SmallInt(number as i16),
        (T::Int, Value::Int(number)) => Datum::Int(number as i32),
        (_, Value::Int(number)) => Datum::Long(number),
        (_, Value::String(text)) => Datum::String(text),
        (_, Value::Bytes(bytes)) => Datum::Bytes(bytes),
        (_, Value::Date(days)) => Datum::Date(days),
        (_, Value::Time(millis)) => Datum::Time(millis),
        (T::Timestamp(_), Value::Timestamp { millis, nanos }) => Datum::Timestamp { millis, nanos: nanos as i32 },
        (_, Value::Timestamp { millis, nanos }) => Datum::LocalZonedTimestamp { millis, nanos: nanos as i32 },
        (&T::Decimal { precision, scale }, Value::Decimal { unscaled, .. }) => {
            Datum::Decimal { unscaled, precision: precision.into(), scale: scale.into() }
        }
        _ => return None,
    })
}

/// Our name for a partition of a manifest.
pub fn partition_name(table: &Table, binary_row: &[u8]) -> Result<String> {
    let row = BinaryRow::from_serialized_bytes(binary_row).map_err(failure)?;
    if row.arity() as usize != table.partition_key.len() {
        bail!(Storage, "{} holds a different table", super::path(table));
    }
    let mut cells = Vec::new();
    for (position, &column) in table.partition_key.iter().enumerate() {
        let data_type = paimon_type(&table.columns()[column].data_type, &mut 0).map_err(failure)?;
        let value = match row.get_datum(position, &data_type).map_err(failure)? {
            Some(Datum::Bool(truth)) => Value::Boolean(truth),
            Some(Datum::TinyInt(number)) => Value::Int(number.into()),
            Some(Datum::SmallInt(number)) => Value::Int(number.into()),
            Some(Datum::Int(number)) => Value::Int(number.into()),
            Some(Datum::Long(number)) => Value::Int(number),
            Some(Datum::String(text)) => Value::String(text),
            Some(Datum::Date(days)) => Value::Date(days),
            Some(Datum::Time(millis)) => Value::Time(millis),
            Some(Datum::Timestamp { millis, nanos } | Datum::LocalZonedTimestamp { millis, nanos }) => {
                Value::Timestamp { millis, nanos: nanos as u32 }
            }
            other => bail!(Storage, "{other:?} cannot name a partition"),
        };
        cells.push((column, value));
    }
    table.partition_name(|column| cells.iter().find(|cell| cell.0 == column).map_or(&Value::Null, |cell| &cell.1))
}
