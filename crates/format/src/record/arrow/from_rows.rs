//! Compacted rows to Arrow: one pass over each row, from its cells straight into the buffers.

use arrow_array::{RecordBatch, RecordBatchOptions, make_array};
use arrow_buffer::{BooleanBufferBuilder, Buffer, MutableBuffer, NullBufferBuilder};
use arrow_data::ArrayData;
use arrow_schema::DataType as ArrowType;

use super::types::{arrow_type, schema, time_unit, to_ticks};
use super::{NullBudget, in_column, invalid};
use crate::model::{Field, Result, TypeKind, Value, bail, error, text};
use crate::record::cursor::Cursor;
use crate::record::row::{has_nanos, is_null};
use crate::record::slots::{Raw, walk_array};

/// What becomes of a timestamp that lies outside the range of its Arrow unit.
#[derive(Clone, Copy)]
enum OutOfRange {
    Refuse,
    Clamp,
}

/// The columns at the positions in `projection`, in that order, or else all of them.
///
/// Writes with digits below their column's Arrow unit are refused, but release 0.1.0 stored them.
/// Those digits are dropped, or no reader could get past such a row or its before-image.
pub fn from_rows(fields: &[Field], rows: &[&[u8]], projection: Option<&[usize]>) -> Result<RecordBatch> {
    convert(fields, rows, projection, OutOfRange::Refuse)
}

/// For a caller that keeps the exact rows as well, and must not fail on any that were stored.
pub fn from_rows_clamped(fields: &[Field], rows: &[&[u8]]) -> Result<RecordBatch> {
    convert(fields, rows, None, OutOfRange::Clamp)
}

fn convert(
    fields: &[Field],
    rows: &[&[u8]],
    projection: Option<&[usize]>,
    out_of_range: OutOfRange,
) -> Result<RecordBatch> {
    let positions = projection.map_or_else(|| (0..fields.len()).collect(), <[usize]>::to_vec);
    let mut columns: Vec<Option<Column>> = fields.iter().map(|_| None).collect();
    for &position in &positions {
        let Some(field) = fields.get(position) else {
            bail!(InvalidRequest, "there is no column at position {position}; there are {}", fields.len());
        };
        columns[position] = Some(Column::new(&field.data_type.kind, rows.len(), out_of_range));
    }
    let mut null_budget = NullBudget::default();
    for row in rows {
        walk_row(fields, row, |position, raw| match &mut columns[position] {
            Some(column) => column.push(raw, &mut null_budget),
            None => Ok(()),
        })?;
    }
    let finish = |(column, field): (Option<Column>, &Field)| {
        let data = column.map(|column| column.finish().map_err(|e| in_column(e, field)));
        data.map(|data| data.map(make_array)).transpose()
    };
    let arrays = columns.into_iter().zip(fields).map(finish).collect::<Result<Vec<_>>>()?;
    RecordBatch::try_new_with_options(
        schema(fields).project(&positions).map_err(invalid)?.into(),
        positions.iter().filter_map(|&position| arrays[position].clone()).collect(),
        &RecordBatchOptions::new().with_row_count(Some(rows.len())),
    )
    .map_err(invalid)
}

#[inline]
fn walk_row<'a>(
    fields: &[Field],
    row: &'a [u8],
    mut visit: impl FnMut(usize, Option<Raw<'a>>) -> Result<()>,
) -> Result<()> {
    let mut cursor = Cursor::new(row);
    let nulls = cursor.take(fields.len().div_ceil(8))?;
    for (position, field) in fields.iter().enumerate() {
        let raw = if is_null(nulls, position) { None } else { Some(read_cell(&field.data_type.kind, &mut cursor)?) };
        visit(position, raw).map_err(|e| in_column(e, field))?;
    }
    cursor.finish()
}

#[inline]
fn read_cell<'a>(kind: &TypeKind, cursor: &mut Cursor<'a>) -> Result<Raw<'a>> {
    use TypeKind as T;
    Ok(match kind {
        T::Boolean | T::TinyInt => Raw::Word(u8::from_le_bytes(cursor.array()?).into()),
        T::SmallInt => Raw::Word(u16::from_le_bytes(cursor.array()?).into()),
        T::Float => Raw::Word(cursor.u32()?.into()),
        T::Double => Raw::Word(cursor.u64()?),
        T::Int | T::Date | T::Time(_) | T::BigInt | T::Decimal { precision: ..=18, .. } => Raw::Word(cursor.varint()?),
        T::Timestamp(_) | T::TimestampLtz(_) => {
            let millis = cursor.varint()? as i64;
            Raw::Timestamp { millis, nanos: if has_nanos(kind) { cursor.varint32()? } else { 0 } }
        }
        _ => Raw::Bytes(cursor.prefixed()?),
    })
}

/// The buffers of one array. Each type uses only some of them.
struct Column<'a> {
    kind: &'a TypeKind,
    arrow_type: ArrowType,
    out_of_range: OutOfRange,
    /// The bytes that each item takes in `values`, or zero if that varies.
    width: usize,
    validity: NullBufferBuilder,
    truths: BooleanBufferBuilder,
    offsets: Vec<i32>,
    values: MutableBuffer,
    children: Vec<Column<'a>>,
}

impl<'a> Column<'a> {
    fn new(kind: &'a TypeKind, capacity: usize, out_of_range: OutOfRange) -> Self {
        let arrow_type = arrow_type(kind);
        let width = match kind {
            TypeKind::Binary(length) => *length as usize,
            _ => arrow_type.primitive_width().unwrap_or(0),
        };
        let child = |kind| Self::new(kind, 0, out_of_range);
        let children = match kind {
            TypeKind::Array(element) => vec![child(&element.kind)],
            TypeKind::Map(key, value) => vec![child(&key.kind), child(&value.kind)],
            TypeKind::Row(fields) => fields.iter().map(|field| child(&field.data_type.kind)).collect(),
            _ => Vec::new(),
        };
        Self {
            kind,
            arrow_type,
            out_of_range,
            width,
            validity: NullBufferBuilder::new(capacity),
            truths: BooleanBufferBuilder::new(0),
            offsets: vec![0],
            values: MutableBuffer::new(capacity.min(1 << 13) * width.min(16)),
            children,
        }
    }

    #[inline]
    fn push(&mut self, raw: Option<Raw>, null_budget: &mut NullBudget) -> Result<()> {
        use TypeKind as T;
        let Some(raw) = raw else { return self.push_null(null_budget) };
        self.validity.append_non_null();
        match (raw, self.kind) {
            (Raw::Word(bits), T::Boolean) => self.truths.append(bits != 0),
            (Raw::Word(bits), T::TinyInt) => self.values.push(bits as u8),
            (Raw::Word(bits), T::SmallInt) => self.values.push(bits as u16),
            (Raw::Word(bits), T::Int | T::Float | T::Date | T::Time(1..=3)) => self.values.push(bits as u32),
            (Raw::Word(millis), T::Time(0)) => self.values.push(millis as u32 / 1000),
            (Raw::Word(millis), T::Time(digits)) => self.push_ticks(*digits, millis as i64, 0)?,
            (Raw::Word(bits), T::Decimal { .. }) => self.values.push(i128::from(bits as i64)),
            (Raw::Word(bits), _) => self.values.push(bits),
            (Raw::Timestamp { millis, nanos }, T::Timestamp(digits) | T::TimestampLtz(digits)) => {
                self.push_ticks(*digits, millis, nanos)?;
            }
            (Raw::Timestamp { .. }, kind) => unreachable!("a timestamp was read for {kind}"),
            (Raw::Bytes(bytes), T::String | T::Char(_) | T::Bytes) => {
                self.values.extend_from_slice(bytes);
                self.push_offset(self.values.len())?;
            }
            (Raw::Bytes(bytes), _) => self.push_encoded(bytes, null_budget)?,
        }
        Ok(())
    }

    #[inline]
    fn push_ticks(&mut self, digits: u8, millis: i64, nanos: u32) -> Result<()> {
        let ticks = match (to_ticks(time_unit(digits), millis, nanos), self.out_of_range) {
            (Some(ticks), _) => ticks,
            (None, OutOfRange::Clamp) if millis < 0 => i64::MIN,
            (None, OutOfRange::Clamp) => i64::MAX,
            (None, OutOfRange::Refuse) => {
                let shown = text::format(&Value::Timestamp { millis, nanos }, self.kind);
                let hint = if digits > 6 { ", whose nanoseconds reach from 1677 to 2262" } else { "" };
                bail!(InvalidRecord, "the {} {shown} is outside the range of Arrow{hint}", self.kind);
            }
        };
        self.values.push(ticks);
        Ok(())
    }

    fn push_encoded(&mut self, bytes: &[u8], null_budget: &mut NullBudget) -> Result<()> {
        match self.kind {
            TypeKind::Binary(_) if bytes.len() == self.width => self.values.extend_from_slice(bytes),
            TypeKind::Decimal { .. } if (1..=16).contains(&bytes.len()) => {
                let sign = i128::from(bytes[0] as i8);
                self.values.push(bytes[1..].iter().fold(sign, |high, &byte| high << 8 | i128::from(byte)));
            }
            TypeKind::Array(_) => {
                self.children[0].push_elements(bytes, null_budget)?;
                self.push_offset(self.children[0].validity.len())?;
            }
            TypeKind::Map(..) => {
                let mut cursor = Cursor::new(bytes);
                let keys_length = cursor.u32()? as usize;
                let key_count = self.children[0].push_elements(cursor.take(keys_length)?, null_budget)?;
                let value_count = self.children[1].push_elements(cursor.rest, null_budget)?;
                if key_count != value_count {
                    bail!(InvalidRecord, "a MAP has {key_count} keys but {value_count} values");
                }
                self.push_offset(self.children[0].validity.len())?;
            }
            TypeKind::Row(fields) => {
                walk_row(fields, bytes, |position, raw| self.children[position].push(raw, null_budget))?;
            }
            kind => bail!(InvalidRecord, "{kind} cannot take {} bytes", bytes.len()),
        }
        Ok(())
    }

    fn push_elements(&mut self, array: &[u8], null_budget: &mut NullBudget) -> Result<usize> {
        walk_array(self.kind, array, |raw| self.push(raw, null_budget))
    }

    fn push_null(&mut self, null_budget: &mut NullBudget) -> Result<()> {
        use TypeKind as T;
        null_budget.spend(self.width.max(size_of::<i32>()))?;
        self.validity.append_null();
        match self.kind {
            T::Boolean => self.truths.append(false),
            T::String | T::Char(_) | T::Bytes | T::Array(_) | T::Map(..) => {
                self.offsets.push(self.offsets[self.offsets.len() - 1]);
            }
            T::Row(_) => self.children.iter_mut().try_for_each(|child| child.push_null(null_budget))?,
            _ => self.values.extend_zeros(self.width),
        }
        Ok(())
    }

    #[inline]
    fn push_offset(&mut self, end: usize) -> Result<()> {
        self.offsets.push(end.try_into().map_err(|_| error!(TooLarge, "it takes more than 2 GiB as Arrow"))?);
        Ok(())
    }

    fn finish(mut self) -> Result<ArrayData> {
        let mut children = self.children.into_iter().map(Self::finish).collect::<Result<Vec<_>>>()?;
        if let ArrowType::Map(entries, _) = &self.arrow_type {
            let entries = ArrayData::builder(entries.data_type().clone()).len(children[0].len());
            children = vec![entries.child_data(children).build().map_err(invalid)?];
        }
        let buffers = match self.arrow_type {
            ArrowType::Boolean => vec![self.truths.finish().into_inner()],
            ArrowType::Utf8 | ArrowType::Binary => vec![Buffer::from_vec(self.offsets), self.values.into()],
            ArrowType::List(_) | ArrowType::Map(..) => vec![Buffer::from_vec(self.offsets)],
            ArrowType::Struct(_) => Vec::new(),
            _ => vec![self.values.into()],
        };
        let array = ArrayData::builder(self.arrow_type).len(self.validity.len()).nulls(self.validity.finish());
        array.buffers(buffers).child_data(children).build().map_err(invalid)
    }
}
