//! The compacted row: null bits, then each non-null cell.

use std::ops::Range;

use super::cursor::{Cursor, put_prefixed, put_varint};
use super::slots;
use crate::model::text::{self, quote};
use crate::model::{DataType, Error, Field, Result, Table, TypeKind, Value, bail, error, limits};

/// Where each cell of one encoded row lies. Reused from row to row.
#[derive(Default)]
pub struct Cells {
    /// Empty for null: no encoded cell is.
    ranges: Vec<Range<usize>>,
}

impl Cells {
    #[inline]
    pub fn get<'a>(&self, row: &'a [u8], column: usize) -> Option<&'a [u8]> {
        let range = &self.ranges[column];
        (!range.is_empty()).then(|| &row[range.clone()])
    }

    /// Finds the cells of a row that has been checked before.
    pub fn locate(&mut self, fields: &[Field], row: &[u8]) -> Result<()> {
        self.walk(fields, row, |data_type, cursor| skip_cell(&data_type.kind, cursor))
    }

    /// Finds the cells of an untrusted row, and makes sure that each can be decoded.
    pub fn check(&mut self, fields: &[Field], row: &[u8]) -> Result<()> {
        check_size(row)?;
        self.walk(fields, row, |data_type, cursor| match data_type.kind {
            TypeKind::String => utf8(cursor.prefixed()?).map(drop),
            TypeKind::Int | TypeKind::BigInt | TypeKind::Double | TypeKind::Bytes => skip_cell(&data_type.kind, cursor),
            _ => read_cell(data_type, cursor, false).map(drop),
        })
    }

    #[inline]
    fn walk(
        &mut self,
        fields: &[Field],
        row: &[u8],
        step: impl Fn(&DataType, &mut Cursor) -> Result<()>,
    ) -> Result<()> {
        self.ranges.clear();
        let mut cursor = Cursor::new(row);
        let nulls = cursor.take(fields.len().div_ceil(8))?;
        for (column, field) in fields.iter().enumerate() {
            let start = row.len() - cursor.rest.len();
            if !is_null(nulls, column) {
                step(&field.data_type, &mut cursor).map_err(|e| in_column(e, field))?;
            }
            self.ranges.push(start..row.len() - cursor.rest.len());
        }
        cursor.finish()
    }
}

/// Replaces `out` with the row whose cells `cell` gives. An absent cell is stored as null, even
/// in a NOT NULL column: keys and partial updates leave columns out.
pub fn encode_row<'a>(
    fields: &[Field],
    cell: impl Fn(usize) -> Option<&'a Value>,
    out: &mut Vec<u8>,
    cells: &mut Cells,
) -> Result<()> {
    out.clear();
    out.resize(fields.len().div_ceil(8), 0);
    cells.ranges.clear();
    for (column, field) in fields.iter().enumerate() {
        let start = out.len();
        if let Some(value) = cell(column) {
            encode_cell(&field.data_type, value, out).map_err(|e| in_column(e, field))?;
        }
        if out.len() == start {
            out[column / 8] |= 1 << (column % 8);
        }
        cells.ranges.push(start..out.len());
    }
    check_size(out)
}

/// Replaces `out` with a row whose cells `write` appends, writing nothing for null.
pub fn join_cells(
    count: usize,
    out: &mut Vec<u8>,
    mut write: impl FnMut(usize, &mut Vec<u8>) -> Result<()>,
) -> Result<()> {
    out.clear();
    out.resize(count.div_ceil(8), 0);
    for column in 0..count {
        let start = out.len();
        write(column, out)?;
        if out.len() == start {
            out[column / 8] |= 1 << (column % 8);
        }
    }
    check_size(out)
}

/// Replaces `out` with a row of `from` columns as one of `to` columns, the added ones null.
pub fn widen_row(row: &[u8], from: usize, to: usize, out: &mut Vec<u8>) {
    let (nulls, cells) = row.split_at(from.div_ceil(8).min(row.len()));
    nulls.clone_into(out);
    out.resize(to.div_ceil(8), 0);
    (from..to).for_each(|column| out[column / 8] |= 1 << (column % 8));
    out.extend_from_slice(cells);
}

/// Appends one cell, or nothing for null.
pub fn encode_cell(data_type: &DataType, value: &Value, out: &mut Vec<u8>) -> Result<()> {
    use TypeKind as T;
    match (&data_type.kind, &*data_type.conform(value)?) {
        (_, Value::Null) => {}
        (_, Value::Boolean(truth)) => out.push(u8::from(*truth)),
        (T::TinyInt, Value::Int(number)) => out.push(*number as u8),
        (T::SmallInt, Value::Int(number)) => out.extend((*number as i16).to_le_bytes()),
        (T::Int, Value::Int(number)) => put_varint(out, (*number as u32).into()),
        (_, Value::Int(number)) => put_varint(out, *number as u64),
        (_, Value::Float(number)) => out.extend(number.to_le_bytes()),
        (_, Value::Double(number)) => out.extend(number.to_le_bytes()),
        (_, Value::String(text)) => put_prefixed(out, text.as_bytes()),
        (_, Value::Bytes(bytes)) => put_prefixed(out, bytes),
        (T::Decimal { precision: ..=18, .. }, Value::Decimal { unscaled, .. }) => put_varint(out, *unscaled as u64),
        (_, Value::Decimal { unscaled, .. }) => {
            let sign_bits = if *unscaled < 0 { unscaled.leading_ones() } else { unscaled.leading_zeros() };
            put_prefixed(out, &unscaled.to_be_bytes()[(sign_bits as usize - 1) / 8..]);
        }
        (_, Value::Date(number) | Value::Time(number)) => put_varint(out, (*number as u32).into()),
        (kind, Value::Timestamp { millis, nanos }) => {
            put_varint(out, *millis as u64);
            if has_nanos(kind) {
                put_varint(out, (*nanos).into());
            }
        }
        (T::Array(element), Value::Array(items)) => put_prefixed(out, &slots::encode_array(element, items.iter())?),
        (T::Map(key, value), Value::Map(entries)) => {
            let keys = slots::encode_array(key, entries.iter().map(|(key, _)| key))?;
            let values = slots::encode_array(value, entries.iter().map(|(_, value)| value))?;
            put_prefixed(out, &[&(keys.len() as u32).to_le_bytes()[..], &keys, &values].concat());
        }
        (T::Row(fields), Value::Row(values)) => {
            let mut row = Vec::new();
            encode_row(fields, |column| Some(&values[column]), &mut row, &mut Cells::default())?;
            put_prefixed(out, &row);
        }
        (kind, _) => unreachable!("conform() let a wrong value through for {kind}"),
    }
    Ok(())
}

pub fn decode_row(fields: &[Field], row: &[u8]) -> Result<Vec<Value>> {
    read_row(fields, row, true)
}

pub fn decode_cell(data_type: &DataType, cell: &[u8]) -> Result<Value> {
    read_cell(data_type, &mut Cursor::new(cell), true)
}

/// Decodes what RocksDB holds and lookups return: a schema id, then the row.
pub fn decode_stored_value(table: &Table, value: &[u8]) -> Result<Vec<Value>> {
    let mut cursor = Cursor::new(value);
    let columns = table.columns_at(u16::from_le_bytes(cursor.array()?))?;
    decode_row(columns, cursor.rest)
}

fn read_row(fields: &[Field], row: &[u8], keep: bool) -> Result<Vec<Value>> {
    let mut cursor = Cursor::new(row);
    let nulls = cursor.take(fields.len().div_ceil(8))?;
    let mut values = Vec::with_capacity(fields.len());
    for (column, field) in fields.iter().enumerate() {
        let value = match is_null(nulls, column) {
            true => field.data_type.conform(&Value::Null).map(|_| Value::Null),
            false => read_cell(&field.data_type, &mut cursor, keep),
        };
        values.push(value.map_err(|e| in_column(e, field))?);
    }
    cursor.finish()?;
    Ok(values)
}

/// Without `keep`, the cell is a new one that is being checked. Collections then come back empty, to save memory.
fn read_cell(data_type: &DataType, cursor: &mut Cursor, keep: bool) -> Result<Value> {
    use TypeKind as T;
    let value = match &data_type.kind {
        T::Boolean => match cursor.array()? {
            [byte @ (0 | 1)] => Value::Boolean(byte == 1),
            [byte] => bail!(InvalidRecord, "{byte} is not a BOOLEAN"),
        },
        T::TinyInt => Value::Int(i8::from_le_bytes(cursor.array()?).into()),
        T::SmallInt => Value::Int(i16::from_le_bytes(cursor.array()?).into()),
        T::Int => Value::Int((cursor.varint32()? as i32).into()),
        T::BigInt => Value::Int(cursor.varint()? as i64),
        T::Float => Value::Float(f32::from_le_bytes(cursor.array()?)),
        T::Double => Value::Double(f64::from_le_bytes(cursor.array()?)),
        T::Decimal { precision: ..=18, scale } => {
            Value::Decimal { unscaled: (cursor.varint()? as i64).into(), scale: *scale }
        }
        T::Date => Value::Date(cursor.varint32()? as i32),
        T::Time(_) => Value::Time(cursor.varint32()? as i32),
        kind @ (T::Timestamp(_) | T::TimestampLtz(_)) => {
            let millis = cursor.varint()? as i64;
            Value::Timestamp { millis, nanos: if has_nanos(kind) { cursor.varint32()? } else { 0 } }
        }
        _ => read_variable(data_type, cursor.prefixed()?, keep)?,
    };
    if !keep {
        check_unit(&data_type.kind, &value)?;
    }
    check_range(data_type, value)
}

/// Decodes the bytes of a type that has no fixed width.
pub(super) fn read_variable(data_type: &DataType, bytes: &[u8], keep: bool) -> Result<Value> {
    Ok(match &data_type.kind {
        TypeKind::String | TypeKind::Char(_) => Value::String(utf8(bytes)?.into()),
        TypeKind::Decimal { scale, .. } => {
            if !(1..=16).contains(&bytes.len()) {
                bail!(InvalidRecord, "a DECIMAL cannot take {} bytes", bytes.len());
            }
            let mut wide = [if bytes[0] >= 0x80 { 0xff } else { 0 }; 16];
            wide[16 - bytes.len()..].copy_from_slice(bytes);
            Value::Decimal { unscaled: i128::from_be_bytes(wide), scale: *scale }
        }
        TypeKind::Array(element) => Value::Array(slots::decode_array(element, bytes, keep)?.1),
        TypeKind::Map(key, value) => {
            let mut cursor = Cursor::new(bytes);
            let keys_length = cursor.u32()? as usize;
            let (key_count, keys) = slots::decode_array(key, cursor.take(keys_length)?, keep)?;
            let (value_count, values) = slots::decode_array(value, cursor.rest, keep)?;
            if key_count != value_count {
                bail!(InvalidRecord, "a MAP has {key_count} keys but {value_count} values");
            }
            Value::Map(keys.into_iter().zip(values).collect())
        }
        TypeKind::Row(fields) => Value::Row(read_row(fields, bytes, keep)?),
        _ => Value::Bytes(bytes.to_vec()),
    })
}

/// Fluss's clients do not round times to their column's precision. Arrow and Parquet count in the column's unit,
/// so a new value that is not a 64-bit count of that would be changed on its way to the changelog or the lake.
/// Nanoseconds are exempt: they span too few years to refuse the rest, so only reading those as Arrow fails.
pub(super) fn check_unit(kind: &TypeKind, value: &Value) -> Result<()> {
    use TypeKind as T;
    let fits = match (kind, value) {
        (T::Time(0), Value::Time(millis)) => millis % 1000 == 0,
        (T::Timestamp(0) | T::TimestampLtz(0), Value::Timestamp { millis, .. }) => millis % 1000 == 0,
        (T::Timestamp(4..=6) | T::TimestampLtz(4..=6), Value::Timestamp { millis, nanos }) => {
            nanos % 1000 == 0 && i64::try_from(i128::from(*millis) * 1000 + i128::from(nanos / 1000)).is_ok()
        }
        _ => true,
    };
    if !fits {
        bail!(InvalidRecord, "{} does not fit {kind}", text::format(value, kind));
    }
    Ok(())
}

/// A stored time may have more digits than its column's precision, so it only needs to be in range.
pub(super) fn check_range(data_type: &DataType, value: Value) -> Result<Value> {
    match value {
        Value::Time(0..86_400_000) | Value::Timestamp { nanos: 0..1_000_000, .. } => {}
        _ => drop(data_type.conform(&value)?),
    }
    Ok(value)
}

#[inline]
fn skip_cell(kind: &TypeKind, cursor: &mut Cursor) -> Result<()> {
    use TypeKind as T;
    match kind {
        T::Boolean | T::TinyInt => cursor.take(1).map(drop),
        T::SmallInt => cursor.take(2).map(drop),
        T::Float => cursor.take(4).map(drop),
        T::Double => cursor.take(8).map(drop),
        T::Int | T::Date | T::Time(_) => cursor.varint32().map(drop),
        T::Timestamp(4..) | T::TimestampLtz(4..) => cursor.varint().and_then(|_| cursor.varint32()).map(drop),
        T::BigInt | T::Decimal { precision: ..=18, .. } | T::Timestamp(_) | T::TimestampLtz(_) => {
            cursor.varint().map(drop)
        }
        _ => cursor.prefixed().map(drop),
    }
}

pub(super) fn has_nanos(kind: &TypeKind) -> bool {
    matches!(kind, TypeKind::Timestamp(4..) | TypeKind::TimestampLtz(4..))
}

pub(super) fn is_null(bits: &[u8], index: usize) -> bool {
    bits[index / 8] & (1 << (index % 8)) != 0
}

fn utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| error!(InvalidRecord, "the text is not valid UTF-8"))
}

fn check_size(row: &[u8]) -> Result<()> {
    if row.len() > limits::ROW_BYTES {
        bail!(TooLarge, "the row takes {} bytes; the limit is 16 MiB", row.len());
    }
    Ok(())
}

pub(super) fn in_column(error: Error, field: &Field) -> Error {
    error.context(format_args!("column {}", quote(&field.name)))
}
