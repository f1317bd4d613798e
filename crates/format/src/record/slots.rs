//! The layout that arrays and Paimon keys share: fixed slots, then a variable area that slots
//! point into.

use super::cursor::Cursor;
use super::row::{check_range, check_unit, encode_cell, has_nanos, is_null, read_variable};
use crate::model::{DataType, Result, TypeKind, Value, bail, limits};

const INLINE_MARK: u8 = 0x80;

/// A non-null item without its framing. What it means depends on its type.
#[derive(Clone, Copy)]
pub enum Raw<'a> {
    /// A fixed-width item, in the low bits.
    Word(u64),
    Timestamp {
        millis: i64,
        nanos: u32,
    },
    Bytes(&'a [u8]),
}

fn width(kind: &TypeKind) -> usize {
    match kind {
        TypeKind::Boolean | TypeKind::TinyInt => 1,
        TypeKind::SmallInt => 2,
        TypeKind::Int | TypeKind::Float | TypeKind::Date | TypeKind::Time(_) => 4,
        _ => 8,
    }
}

fn may_be_inline(kind: &TypeKind) -> bool {
    matches!(kind, TypeKind::String | TypeKind::Char(_) | TypeKind::Bytes | TypeKind::Binary(_))
}

/// Puts a cell, given in its compacted form, into the slot at `position` of `out`.
pub fn put_slot(kind: &TypeKind, cell: &[u8], position: usize, out: &mut Vec<u8>) -> Result<()> {
    use TypeKind as T;
    let mut cursor = Cursor::new(cell);
    let pointer = |out: &Vec<u8>, low: u64| ((out.len() as u64) << 32 | low).to_le_bytes();
    let mut slot = [0; 8];
    match kind {
        T::Boolean | T::TinyInt | T::SmallInt | T::Float | T::Double => slot[..cell.len()].copy_from_slice(cell),
        _ if has_nanos(kind) => {
            let millis = cursor.varint()?;
            slot = pointer(out, cursor.varint()?);
            out.extend(millis.to_le_bytes());
        }
        T::Int
        | T::Date
        | T::Time(_)
        | T::BigInt
        | T::Timestamp(_)
        | T::TimestampLtz(_)
        | T::Decimal { precision: ..=18, .. } => slot = cursor.varint()?.to_le_bytes(),
        _ => {
            let bytes = cursor.prefixed()?;
            if bytes.len() < 8 && may_be_inline(kind) {
                slot[..bytes.len()].copy_from_slice(bytes);
                slot[7] = INLINE_MARK | bytes.len() as u8;
            } else {
                slot = pointer(out, bytes.len() as u64);
                let reserved = if matches!(kind, T::Decimal { .. }) { 16 } else { bytes.len().next_multiple_of(8) };
                let end = out.len() + reserved;
                out.extend_from_slice(bytes);
                out.resize(end, 0);
            }
        }
    }
    out[position..position + width(kind)].copy_from_slice(&slot[..width(kind)]);
    Ok(())
}

pub fn encode_array<'a>(element: &DataType, mut items: impl ExactSizeIterator<Item = &'a Value>) -> Result<Vec<u8>> {
    join_array(&element.kind, items.len(), |_, cell| encode_cell(element, items.next().unwrap_or(&Value::Null), cell))
}

/// The array whose elements `write` appends in their compacted form, writing nothing for null.
pub fn join_array(
    kind: &TypeKind,
    count: usize,
    mut write: impl FnMut(usize, &mut Vec<u8>) -> Result<()>,
) -> Result<Vec<u8>> {
    let (slots_start, width) = (4 + count.div_ceil(32) * 4, width(kind));
    let fixed_bytes = (slots_start + count * width).next_multiple_of(8);
    check_array_size(fixed_bytes)?;
    let mut out = vec![0; fixed_bytes];
    out[..4].copy_from_slice(&(count as u32).to_le_bytes());
    let mut cell = Vec::new();
    for index in 0..count {
        cell.clear();
        write(index, &mut cell).map_err(|e| e.context(format_args!("element {}", index + 1)))?;
        if cell.is_empty() {
            out[4 + index / 8] |= 1 << (index % 8);
        } else {
            put_slot(kind, &cell, slots_start + index * width, &mut out)?;
            check_array_size(out.len())?;
        }
    }
    Ok(out)
}

fn check_array_size(size_bytes: usize) -> Result<()> {
    if size_bytes > limits::ROW_BYTES {
        bail!(TooLarge, "the array takes at least {size_bytes} bytes; the limit for a row is 16 MiB");
    }
    Ok(())
}

/// The element count and, with `keep`, the elements.
pub fn decode_array(element: &DataType, array: &[u8], keep: bool) -> Result<(usize, Vec<Value>)> {
    let mut items = Vec::new();
    let count = walk_array(&element.kind, array, |raw| {
        let item = decode_raw(element, raw, keep)?;
        if keep {
            items.push(item);
        }
        Ok(())
    })?;
    Ok((count, items))
}

/// Visits the elements, `None` for null, and returns their count.
pub fn walk_array<'a>(
    kind: &TypeKind,
    array: &'a [u8],
    mut visit: impl FnMut(Option<Raw<'a>>) -> Result<()>,
) -> Result<usize> {
    let mut cursor = Cursor::new(array);
    let (count, width) = (cursor.u32()? as usize, width(kind));
    let nulls = cursor.take(count.div_ceil(32) * 4)?;
    let slots = cursor.take(count * width)?;
    let mut area = VariableArea { unread: cursor, end: array.len() };
    for (index, slot) in slots.chunks_exact(width).enumerate() {
        visit(if is_null(nulls, index) { None } else { Some(area.read_slot(kind, slot)?) })?;
    }
    Ok(count)
}

/// What follows the slots. Offsets count from `end` bytes before its end.
pub struct VariableArea<'a> {
    pub unread: Cursor<'a>,
    pub end: usize,
}

impl<'a> VariableArea<'a> {
    pub fn read_slot(&mut self, kind: &TypeKind, slot: &'a [u8]) -> Result<Raw<'a>> {
        use TypeKind as T;
        let mut word = [0; 8];
        word[..width(kind)].copy_from_slice(&slot[..width(kind)]);
        let bits = u64::from_le_bytes(word);
        let (offset, low) = ((bits >> 32) as usize, bits as u32);
        Ok(match kind {
            _ if has_nanos(kind) => {
                Raw::Timestamp { millis: Cursor::new(self.item(offset, 8)?).u64()? as i64, nanos: low }
            }
            T::Timestamp(_) | T::TimestampLtz(_) => Raw::Timestamp { millis: bits as i64, nanos: 0 },
            T::BigInt | T::Double | T::Decimal { precision: ..=18, .. } => Raw::Word(bits),
            _ if width(kind) < 8 => Raw::Word(bits),
            _ if may_be_inline(kind) && word[7] >= INLINE_MARK => {
                Raw::Bytes(Cursor::new(&slot[..7]).take((word[7] - INLINE_MARK).into())?)
            }
            _ => Raw::Bytes(self.item(offset, low as usize)?),
        })
    }

    /// Items must come in order. If they could overlap, a few bytes could decode to gigabytes.
    fn item(&mut self, offset: usize, length: usize) -> Result<&'a [u8]> {
        let Some(padding) = offset.checked_sub(self.end - self.unread.rest.len()) else {
            bail!(InvalidRecord, "the items of an array or key overlap");
        };
        self.unread.take(padding)?;
        self.unread.take(length)
    }
}

/// Without `keep`, the value is a new one that is being checked, and collections come back empty.
pub fn decode_raw(data_type: &DataType, raw: Option<Raw>, keep: bool) -> Result<Value> {
    use TypeKind as T;
    let value = match raw {
        None => Value::Null,
        Some(Raw::Timestamp { millis, nanos }) => Value::Timestamp { millis, nanos },
        Some(Raw::Bytes(bytes)) => read_variable(data_type, bytes, keep)?,
        Some(Raw::Word(bits)) => match data_type.kind {
            T::Boolean => Value::Boolean(bits != 0),
            T::TinyInt => Value::Int((bits as i8).into()),
            T::SmallInt => Value::Int((bits as i16).into()),
            T::Int => Value::Int((bits as i32).into()),
            T::Float => Value::Float(f32::from_bits(bits as u32)),
            T::Double => Value::Double(f64::from_bits(bits)),
            T::Date => Value::Date(bits as i32),
            T::Time(_) => Value::Time(bits as i32),
            T::Decimal { scale, .. } => Value::Decimal { unscaled: (bits as i64).into(), scale },
            _ => Value::Int(bits as i64),
        },
    };
    if !keep {
        check_unit(&data_type.kind, &value)?;
    }
    check_range(data_type, value)
}
