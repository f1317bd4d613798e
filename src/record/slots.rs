//! The layout that arrays and Paimon keys share: fixed slots, then a variable area that slots
//! point into.

use super::cursor::Cursor;
use super::row::{check_range, encode_cell, has_nanos, is_null, read_variable};
use crate::model::{DataType, Result, TypeKind, Value, bail};

const INLINE_MARK: u8 = 0x80;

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

pub fn encode_array<'a>(element: &DataType, items: impl ExactSizeIterator<Item = &'a Value>) -> Result<Vec<u8>> {
    let (count, width) = (items.len(), width(&element.kind));
    let slots_start = 4 + count.div_ceil(32) * 4;
    let mut out = vec![0; (slots_start + count * width).next_multiple_of(8)];
    out[..4].copy_from_slice(&(count as u32).to_le_bytes());
    let mut cell = Vec::new();
    for (index, item) in items.enumerate() {
        cell.clear();
        encode_cell(element, item, &mut cell).map_err(|e| e.context(format_args!("element {}", index + 1)))?;
        if cell.is_empty() {
            out[4 + index / 8] |= 1 << (index % 8);
        } else {
            put_slot(&element.kind, &cell, slots_start + index * width, &mut out)?;
        }
    }
    Ok(out)
}

/// The element count and, with `keep`, the elements.
pub fn decode_array(element: &DataType, array: &[u8], keep: bool) -> Result<(usize, Vec<Value>)> {
    let mut cursor = Cursor::new(array);
    let (count, width) = (cursor.u32()? as usize, width(&element.kind));
    let nulls = cursor.take(count.div_ceil(32) * 4)?;
    let slots = cursor.take(count * width)?;
    let mut area = VariableArea { unread: cursor, end: array.len() };
    let mut items = Vec::new();
    for (index, slot) in slots.chunks_exact(width).enumerate() {
        let item = if is_null(nulls, index) { Value::Null } else { read_slot(element, slot, &mut area, keep)? };
        let item = check_range(element, item)?;
        if keep {
            items.push(item);
        }
    }
    Ok((count, items))
}

struct VariableArea<'a> {
    unread: Cursor<'a>,
    end: usize,
}

impl<'a> VariableArea<'a> {
    /// Items must come in order. If they could overlap, a few bytes could decode to gigabytes.
    fn item(&mut self, offset: usize, length: usize) -> Result<&'a [u8]> {
        let Some(padding) = offset.checked_sub(self.end - self.unread.rest.len()) else {
            bail!(InvalidRecord, "the elements of an array overlap");
        };
        self.unread.take(padding)?;
        self.unread.take(length)
    }
}

fn read_slot(element: &DataType, bytes: &[u8], area: &mut VariableArea, keep: bool) -> Result<Value> {
    use TypeKind as T;
    let mut slot = [0; 8];
    slot[..bytes.len()].copy_from_slice(bytes);
    let bits = u64::from_le_bytes(slot);
    let (offset, low) = ((bits >> 32) as usize, bits as u32);
    Ok(match &element.kind {
        T::Boolean => Value::Boolean(bits != 0),
        T::TinyInt => Value::Int((bits as i8).into()),
        T::SmallInt => Value::Int((bits as i16).into()),
        T::Int => Value::Int((bits as i32).into()),
        T::BigInt => Value::Int(bits as i64),
        T::Float => Value::Float(f32::from_bits(low)),
        T::Double => Value::Double(f64::from_bits(bits)),
        T::Date => Value::Date(bits as i32),
        T::Time(_) => Value::Time(bits as i32),
        T::Decimal { precision: ..=18, scale } => Value::Decimal { unscaled: (bits as i64).into(), scale: *scale },
        kind if has_nanos(kind) => {
            Value::Timestamp { millis: Cursor::new(area.item(offset, 8)?).u64()? as i64, nanos: low }
        }
        T::Timestamp(_) | T::TimestampLtz(_) => Value::Timestamp { millis: bits as i64, nanos: 0 },
        kind if may_be_inline(kind) && slot[7] >= INLINE_MARK => {
            read_variable(element, Cursor::new(&slot[..7]).take((slot[7] - INLINE_MARK).into())?, keep)?
        }
        _ => read_variable(element, area.item(offset, low as usize)?, keep)?,
    })
}
