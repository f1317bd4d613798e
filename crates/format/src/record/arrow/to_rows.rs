//! Arrow to compacted rows. Each value is checked against its column, so every row that comes out
//! can be decoded.

use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Int64Type};
use arrow_array::{Array, ArrayRef, BinaryArray, FixedSizeBinaryArray, RecordBatch, StringArray};
use arrow_buffer::{ArrowNativeType, BooleanBuffer, NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow_cast::cast;
use arrow_schema::{DataType as ArrowType, TimeUnit};

use super::types::{arrow_type, from_ticks};
use super::{in_column, invalid};
use crate::model::{DataType, Field, Result, TypeKind, bail, limits};
use crate::record::cursor::{put_prefixed, put_varint};
use crate::record::row::{has_nanos, join_cells};
use crate::record::slots::join_array;

const MILLIS_PER_DAY: i64 = 86_400_000;

/// What becomes of the part of a millisecond in a time that a row holds in whole ones.
#[derive(Clone, Copy, PartialEq)]
enum Excess {
    Refuse,
    Drop,
}

/// Calls `each` with every row of `batch`. Columns are matched to `fields` by position, and times
/// may come in any unit.
pub fn to_rows(fields: &[Field], batch: &RecordBatch, each: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    convert(fields, batch, Excess::Refuse, each)
}

/// For a batch from the log. Release 0.1.0 took a `TIME` with part of a millisecond to mean the whole
/// millisecond, and readers must get past what it stored.
pub fn stored_to_rows(fields: &[Field], batch: &RecordBatch, each: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    convert(fields, batch, Excess::Drop, each)
}

fn convert(
    fields: &[Field],
    batch: &RecordBatch,
    excess: Excess,
    mut each: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let columns = Columns::new(fields, batch.columns(), excess)?;
    let mut row = Vec::new();
    for index in 0..batch.num_rows() {
        columns.write_row(index, &mut row)?;
        each(&row)?;
    }
    Ok(())
}

struct Columns<'a>(Vec<(&'a Field, Column<'a>)>);

impl<'a> Columns<'a> {
    fn new(fields: &'a [Field], arrays: &[ArrayRef], excess: Excess) -> Result<Self> {
        if fields.len() != arrays.len() {
            bail!(InvalidRecord, "expected {} columns, got {}", fields.len(), arrays.len());
        }
        let column = |(field, array): (&'a Field, &ArrayRef)| {
            Ok((field, Column::new(&field.data_type, array, excess).map_err(|e| in_column(e, field))?))
        };
        fields.iter().zip(arrays).map(column).collect::<Result<_>>().map(Self)
    }

    fn write_row(&self, index: usize, row: &mut Vec<u8>) -> Result<()> {
        join_cells(self.0.len(), row, |position, row| {
            let (field, column) = &self.0[position];
            column.write_cell(index, row).map_err(|e| in_column(e, field))
        })
    }
}

struct Column<'a> {
    data_type: &'a DataType,
    nulls: Option<NullBuffer>,
    excess: Excess,
    values: Values<'a>,
}

enum Values<'a> {
    Boolean(BooleanBuffer),
    /// Items that a row holds just as Arrow does.
    Verbatim {
        bytes: ScalarBuffer<u8>,
        width: usize,
    },
    Varint32(ScalarBuffer<u32>),
    Varint64(ScalarBuffer<u64>),
    Decimal {
        unscaled: ScalarBuffer<i128>,
        bound: u128,
    },
    Time(ScalarBuffer<i64>, TimeUnit),
    Timestamp(ScalarBuffer<i64>, TimeUnit),
    Text(StringArray),
    Bytes(BinaryArray),
    FixedBytes(FixedSizeBinaryArray),
    Array(OffsetBuffer<i32>, Box<Column<'a>>),
    Map(OffsetBuffer<i32>, Box<[Column<'a>; 2]>),
    Row(Columns<'a>),
}

impl<'a> Values<'a> {
    fn new(kind: &'a TypeKind, array: &dyn Array, excess: Excess) -> Result<Self> {
        use {ArrowType as A, TypeKind as T};
        let convert = |to| cast(array, &to).map_err(invalid);
        let ticks = || convert(A::Int64).map(|ticks| ticks.as_primitive::<Int64Type>().values().clone());
        Ok(match (kind, array.data_type()) {
            (T::Boolean, A::Boolean) => Self::Boolean(array.as_boolean().values().clone()),
            (T::TinyInt, A::Int8) => Self::Verbatim { bytes: reinterpret(array), width: 1 },
            (T::SmallInt, A::Int16) => Self::Verbatim { bytes: reinterpret(array), width: 2 },
            (T::Float, A::Float32) => Self::Verbatim { bytes: reinterpret(array), width: 4 },
            (T::Double, A::Float64) => Self::Verbatim { bytes: reinterpret(array), width: 8 },
            (T::Int, A::Int32) | (T::Date, A::Date32) => Self::Varint32(reinterpret(array)),
            (T::BigInt, A::Int64) => Self::Varint64(reinterpret(array)),
            (T::Decimal { precision, scale }, A::Decimal128(_, given)) if *scale as i8 == *given => Self::Decimal {
                unscaled: array.as_primitive::<Decimal128Type>().values().clone(),
                bound: 10u128.pow((*precision).into()),
            },
            (T::Time(_), A::Time32(unit) | A::Time64(unit)) => Self::Time(ticks()?, *unit),
            (T::Timestamp(_) | T::TimestampLtz(_), A::Timestamp(unit, _)) => Self::Timestamp(reinterpret(array), *unit),
            (T::String | T::Char(_), A::Utf8 | A::LargeUtf8 | A::Utf8View) => {
                Self::Text(convert(A::Utf8)?.as_string().clone())
            }
            (T::Bytes | T::Binary(_), A::Binary | A::LargeBinary | A::BinaryView) => {
                Self::Bytes(convert(A::Binary)?.as_binary().clone())
            }
            (T::Bytes | T::Binary(_), A::FixedSizeBinary(_)) => Self::FixedBytes(array.as_fixed_size_binary().clone()),
            (T::Array(element), A::List(_)) => {
                let list = array.as_list();
                Self::Array(list.offsets().clone(), Column::new(element, list.values(), excess)?.into())
            }
            (T::Map(key, value), A::Map(..)) => {
                let map = array.as_map();
                let sides = [Column::new(key, map.keys(), excess)?, Column::new(value, map.values(), excess)?];
                Self::Map(map.offsets().clone(), sides.into())
            }
            (T::Row(fields), A::Struct(_)) => Self::Row(Columns::new(fields, array.as_struct().columns(), excess)?),
            (_, given) => bail!(InvalidRecord, "{kind} needs the Arrow type {}, not {given}", arrow_type(kind)),
        })
    }
}

/// The values of a primitive array, as items no wider than its own.
fn reinterpret<T: ArrowNativeType>(array: &dyn Array) -> ScalarBuffer<T> {
    array.to_data().buffers()[0].clone().into()
}

impl<'a> Column<'a> {
    fn new(data_type: &'a DataType, array: &dyn Array, excess: Excess) -> Result<Self> {
        let values = Values::new(&data_type.kind, array, excess)?;
        Ok(Self { data_type, nulls: array.nulls().cloned(), excess, values })
    }

    /// Appends one cell, or nothing for null.
    #[inline]
    fn write_cell(&self, index: usize, out: &mut Vec<u8>) -> Result<()> {
        let kind = &self.data_type.kind;
        if self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(index)) {
            if !self.data_type.nullable {
                bail!(InvalidRecord, "it cannot be null");
            }
            return Ok(());
        }
        match &self.values {
            Values::Boolean(truths) => out.push(truths.value(index).into()),
            Values::Verbatim { bytes, width } => out.extend_from_slice(&bytes[index * width..][..*width]),
            Values::Varint32(numbers) => put_varint(out, numbers[index].into()),
            Values::Varint64(numbers) => put_varint(out, numbers[index]),
            Values::Decimal { unscaled, bound } => match (unscaled[index], kind) {
                (unscaled, _) if unscaled.unsigned_abs() >= *bound => {
                    bail!(InvalidRecord, "the digits {unscaled} do not fit {kind}")
                }
                (unscaled, TypeKind::Decimal { precision: ..=18, .. }) => put_varint(out, unscaled as u64),
                (unscaled, _) => {
                    let sign_bits = unscaled.leading_ones().max(unscaled.leading_zeros()) as usize;
                    put_prefixed(out, &unscaled.to_be_bytes()[(sign_bits - 1) / 8..]);
                }
            },
            Values::Time(ticks, unit) => match from_ticks(*unit, ticks[index]) {
                Some((millis @ 0..MILLIS_PER_DAY, nanos)) => {
                    self.check_excess(nanos)?;
                    put_varint(out, millis as u64);
                }
                _ => bail!(InvalidRecord, "{} is not a time of day in {kind}", ticks[index]),
            },
            Values::Timestamp(ticks, unit) => {
                let Some((millis, nanos)) = from_ticks(*unit, ticks[index]) else {
                    bail!(InvalidRecord, "{} seconds do not fit {kind}", ticks[index]);
                };
                put_varint(out, millis as u64);
                if has_nanos(kind) {
                    put_varint(out, nanos.into());
                } else {
                    self.check_excess(nanos)?;
                }
            }
            Values::Text(texts) => match (texts.value(index), kind) {
                (text, TypeKind::Char(length)) if text.chars().count() > *length as usize => {
                    bail!(InvalidRecord, "{} characters do not fit {kind}", text.chars().count())
                }
                (text, _) => put_bytes(kind, text.as_bytes(), out)?,
            },
            Values::Bytes(items) => put_bytes(kind, items.value(index), out)?,
            Values::FixedBytes(items) => put_bytes(kind, items.value(index), out)?,
            Values::Array(offsets, elements) => put_bytes(kind, &elements.join(span(offsets, index))?, out)?,
            Values::Map(offsets, sides) => {
                let (keys, values) = (sides[0].join(span(offsets, index))?, sides[1].join(span(offsets, index))?);
                put_bytes(kind, &[&(keys.len() as u32).to_le_bytes()[..], &keys, &values].concat(), out)?;
            }
            Values::Row(columns) => {
                let mut row = Vec::new();
                columns.write_row(index, &mut row)?;
                put_bytes(kind, &row, out)?;
            }
        }
        Ok(())
    }

    fn check_excess(&self, nanos: u32) -> Result<()> {
        if nanos != 0 && self.excess == Excess::Refuse {
            bail!(InvalidRecord, "{} holds whole milliseconds, and a value has {nanos} ns more", self.data_type.kind);
        }
        Ok(())
    }

    fn join(&self, items: Range<usize>) -> Result<Vec<u8>> {
        join_array(&self.data_type.kind, items.len(), |index, cell| self.write_cell(items.start + index, cell))
    }
}

fn span(offsets: &[i32], index: usize) -> Range<usize> {
    offsets[index] as usize..offsets[index + 1] as usize
}

/// Checks the size before copying, so that an oversized row is never built.
#[inline]
fn put_bytes(kind: &TypeKind, bytes: &[u8], out: &mut Vec<u8>) -> Result<()> {
    if matches!(kind, TypeKind::Binary(length) if *length as usize != bytes.len()) {
        bail!(InvalidRecord, "{} bytes do not fit {kind}", bytes.len());
    }
    if out.len() + bytes.len() > limits::ROW_BYTES {
        bail!(TooLarge, "the row takes at least {} bytes; the limit is 16 MiB", out.len() + bytes.len());
    }
    put_prefixed(out, bytes);
    Ok(())
}
