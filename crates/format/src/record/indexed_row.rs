//! Fluss's indexed row: null bits, a length for each column of no fixed width, then each non-null cell. Nothing stores
//! it. It is converted from and to the compacted row.

use std::borrow::Cow;

use super::cursor::{Cursor, put_prefixed, put_varint};
use super::row::{Cells, has_nanos, in_column, is_null, join_cells};
use super::slots::{self, Raw};
use crate::model::{Field, Result, TypeKind, bail, limits};

/// Numbers and `CHAR` take more room here than in a compacted row.
const ROW_BYTES_MAX: usize = 2 * limits::ROW_BYTES;

type Convert = fn(&[Field], &[u8], &mut Vec<u8>) -> Result<()>;

fn fixed_width(kind: &TypeKind) -> Option<usize> {
    use TypeKind as T;
    match kind {
        T::Boolean | T::TinyInt => Some(1),
        T::SmallInt => Some(2),
        T::Int | T::Float | T::Date | T::Time(_) => Some(4),
        T::Timestamp(4..) | T::TimestampLtz(4..) => Some(12),
        T::BigInt | T::Double | T::Decimal { precision: ..=18, .. } | T::Timestamp(_) | T::TimestampLtz(_) => Some(8),
        T::Char(length) | T::Binary(length) => Some(*length as usize),
        T::String | T::Bytes | T::Decimal { .. } | T::Array(_) | T::Map(..) | T::Row(_) => None,
    }
}

fn lengths_bytes(fields: &[Field]) -> usize {
    4 * fields.iter().filter(|field| fixed_width(&field.data_type.kind).is_none()).count()
}

/// Replaces `out`. Only the framing is checked, so the result is still untrusted.
pub fn to_compacted(fields: &[Field], indexed: &[u8], out: &mut Vec<u8>) -> Result<()> {
    let mut cells = Cursor::new(indexed);
    let nulls = cells.take(fields.len().div_ceil(8))?;
    let mut lengths = Cursor::new(cells.take(lengths_bytes(fields))?);
    let mut convert = |kind: &TypeKind, out: &mut Vec<u8>| {
        let width = fixed_width(kind).map_or_else(|| lengths.u32().map(|length| length as usize), Ok)?;
        compact_cell(kind, cells.take(width)?, out)
    };
    join_cells(fields.len(), out, |column, out| match is_null(nulls, column) {
        true => Ok(()),
        false => convert(&fields[column].data_type.kind, out).map_err(|e| in_column(e, &fields[column])),
    })?;
    cells.finish()
}

fn compact_cell(kind: &TypeKind, cell: &[u8], out: &mut Vec<u8>) -> Result<()> {
    use TypeKind as T;
    let mut cursor = Cursor::new(cell);
    match kind {
        T::Boolean | T::TinyInt | T::SmallInt | T::Float | T::Double => out.extend_from_slice(cell),
        T::Int | T::Date | T::Time(_) => put_varint(out, cursor.u32()?.into()),
        T::BigInt | T::Decimal { precision: ..=18, .. } | T::Timestamp(_) | T::TimestampLtz(_) => {
            put_varint(out, cursor.u64()?);
            if has_nanos(kind) {
                put_varint(out, cursor.u32()?.into());
            }
        }
        T::Char(_) => put_prefixed(out, &cell[..cell.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1)]),
        _ => put_prefixed(out, &with_rows_converted(kind, cell, to_compacted)?),
    }
    Ok(())
}

/// Replaces `out`. The row has been checked before.
pub fn from_compacted(fields: &[Field], row: &[u8], out: &mut Vec<u8>) -> Result<()> {
    let (mut cells, mut length_at) = (Cells::default(), fields.len().div_ceil(8));
    cells.locate(fields, row)?;
    row[..length_at].clone_into(out);
    out.resize(length_at + lengths_bytes(fields), 0);
    for (column, field) in fields.iter().enumerate() {
        let (Some(cell), kind, start) = (cells.get(row, column), &field.data_type.kind, out.len()) else { continue };
        spread_cell(kind, cell, out).map_err(|e| in_column(e, field))?;
        if fixed_width(kind).is_none() {
            let length = (out.len() - start) as u32;
            out[length_at..length_at + 4].copy_from_slice(&length.to_le_bytes());
            length_at += 4;
        }
        if out.len() > ROW_BYTES_MAX {
            bail!(InvalidRecord, "a row takes more than 32 MiB in the INDEXED format");
        }
    }
    Ok(())
}

fn spread_cell(kind: &TypeKind, cell: &[u8], out: &mut Vec<u8>) -> Result<()> {
    use TypeKind as T;
    let mut cursor = Cursor::new(cell);
    match kind {
        T::Boolean | T::TinyInt | T::SmallInt | T::Float | T::Double => out.extend_from_slice(cell),
        T::Int | T::Date | T::Time(_) => out.extend(cursor.varint32()?.to_le_bytes()),
        T::BigInt | T::Decimal { precision: ..=18, .. } | T::Timestamp(_) | T::TimestampLtz(_) => {
            out.extend(cursor.varint()?.to_le_bytes());
            if has_nanos(kind) {
                out.extend(cursor.varint32()?.to_le_bytes());
            }
        }
        T::Char(length) => {
            let (text, end) = (cursor.prefixed()?, out.len() + *length as usize);
            if text.len() > *length as usize {
                bail!(
                    InvalidRecord,
                    "the text takes {} bytes, and the INDEXED format gives {kind} {length}",
                    text.len()
                );
            }
            out.extend_from_slice(text);
            out.resize(end, 0);
        }
        _ => out.extend_from_slice(&with_rows_converted(kind, cursor.prefixed()?, from_compacted)?),
    }
    Ok(())
}

fn holds_rows(kind: &TypeKind) -> bool {
    match kind {
        TypeKind::Row(_) => true,
        TypeKind::Array(element) => holds_rows(&element.kind),
        TypeKind::Map(key, value) => holds_rows(&key.kind) || holds_rows(&value.kind),
        _ => false,
    }
}

/// Arrays and maps are alike in both formats, but for the rows within them.
fn with_rows_converted<'a>(kind: &TypeKind, bytes: &'a [u8], convert: Convert) -> Result<Cow<'a, [u8]>> {
    match kind {
        TypeKind::Row(fields) => {
            let mut row = Vec::new();
            convert(fields, bytes, &mut row).map(|()| row.into())
        }
        TypeKind::Array(element) => convert_array(&element.kind, bytes, convert),
        TypeKind::Map(key, value) if holds_rows(kind) => {
            let mut cursor = Cursor::new(bytes);
            let keys_length = cursor.u32()? as usize;
            let keys = convert_array(&key.kind, cursor.take(keys_length)?, convert)?;
            let values = convert_array(&value.kind, cursor.rest, convert)?;
            Ok([&(keys.len() as u32).to_le_bytes()[..], &keys, &values].concat().into())
        }
        _ => Ok(bytes.into()),
    }
}

fn convert_array<'a>(element: &TypeKind, array: &'a [u8], convert: Convert) -> Result<Cow<'a, [u8]>> {
    if !holds_rows(element) {
        return Ok(array.into());
    }
    let mut items = Vec::new();
    slots::walk_array(element, array, |item| {
        items.push(item);
        Ok(())
    })?;
    let write = |index: usize, cell: &mut Vec<u8>| {
        if let Some(Raw::Bytes(item)) = items[index] {
            put_prefixed(cell, &with_rows_converted(element, item, convert)?);
        }
        Ok(())
    };
    slots::join_array(element, items.len(), write).map(Cow::from)
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;
    use crate::model::Value;
    use crate::record::arrow::samples::{every_type, mangle, random_rows, row_of};

    fn converted(convert: Convert, fields: &[Field], row: &[u8]) -> Result<Vec<u8>> {
        let mut out = Vec::new();
        convert(fields, row, &mut out).map(|()| out)
    }

    #[test]
    fn lengths_are_listed_for_the_cells_that_are_not_null() {
        let fields = Field::parse_list("a STRING, n INT, b STRING, c CHAR(3)").unwrap();
        let row =
            row_of(&fields, &[Value::Null, Value::Int(-2), Value::String("xy".into()), Value::String("z".into())]);
        let indexed = [1, 2, 0, 0, 0, 0, 0, 0, 0, 254, 255, 255, 255, b'x', b'y', b'z', 0, 0];
        assert_eq!(converted(from_compacted, &fields, &row).unwrap(), indexed);
        assert_eq!(converted(to_compacted, &fields, &indexed).unwrap(), row);
    }

    #[test]
    fn every_type_comes_back_the_same_and_a_mangled_row_never_panics() {
        let (fields, mut random, mut fitting) = (every_type(), StdRng::seed_from_u64(1), 0);
        for row in random_rows(&fields, 300, &mut random) {
            match converted(from_compacted, &fields, &row) {
                Ok(indexed) => {
                    assert_eq!(converted(to_compacted, &fields, &indexed).unwrap(), row);
                    drop(converted(to_compacted, &fields, &mangle(&indexed, &mut random)));
                    fitting += 1;
                }
                Err(error) => assert!(error.message.contains("gives CHAR(12) 12"), "{error}"),
            }
        }
        assert!(fitting > 50, "{fitting}");
    }
}
