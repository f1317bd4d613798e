//! The aggregation engine's functions, on encoded cells. `None` is null.

use std::cmp::Ordering;

use arrow_buffer::i256;
use roaring::RoaringBitmap;

use super::wide_bitmap::WideBitmap;
use crate::model::{Aggregate, DataType, Result, Value, error};
use crate::record::{decode_cell, encode_cell};

/// Appends the folded cell to `out`, or nothing for null. An overflow is an error, never a wrap.
pub fn fold(
    function: &Aggregate,
    data_type: &DataType,
    old: Option<&[u8]>,
    new: Option<&[u8]>,
    out: &mut Vec<u8>,
) -> Result<()> {
    let chosen = match (function, old, new) {
        (Aggregate::LastValue, ..) => new,
        (Aggregate::FirstValue, ..) | (_, None, _) | (_, _, None) => old.or(new),
        (Aggregate::LastValueIgnoreNulls, ..) => new,
        (Aggregate::Min, ..) => {
            if compare(data_type, new, old)?.is_lt() {
                new
            } else {
                old
            }
        }
        (Aggregate::Max, ..) => {
            if compare(data_type, new, old)?.is_gt() {
                new
            } else {
                old
            }
        }
        (Aggregate::Bitmap32 | Aggregate::Bitmap64, Some(old), Some(new)) => {
            return encode_cell(data_type, &unite(function, data_type, &[old, new])?, out);
        }
        (_, Some(old), Some(new)) => {
            let overflow = || error!(InvalidRecord, "the {function:?} overflows {}", data_type.kind);
            let value = combine(function, decode_cell(data_type, old)?, decode_cell(data_type, new)?);
            return encode_cell(data_type, &value.ok_or_else(overflow)?, out).map_err(|_| overflow());
        }
    };
    out.extend_from_slice(chosen.unwrap_or_default());
    Ok(())
}

/// One that is no bitmap would fail every later write to its row.
pub fn check(function: &Aggregate, data_type: &DataType, cell: Option<&[u8]>) -> Result<()> {
    match (function, cell) {
        (Aggregate::Bitmap32 | Aggregate::Bitmap64, Some(cell)) => unite(function, data_type, &[cell]).map(drop),
        _ => Ok(()),
    }
}

fn unite(function: &Aggregate, data_type: &DataType, cells: &[&[u8]]) -> Result<Value> {
    let (mut narrow, mut wide, mut out) = (RoaringBitmap::new(), WideBitmap::default(), Vec::new());
    let is_wide = *function == Aggregate::Bitmap64;
    for cell in cells {
        let Value::Bytes(bytes) = decode_cell(data_type, cell)? else { unreachable!("the column is of type BYTES") };
        let read = match is_wide {
            true => wide.add(&bytes).map_err(|error| error.message),
            false => RoaringBitmap::deserialize_from(&bytes[..]).map(|more| narrow |= more).map_err(|e| e.to_string()),
        };
        read.map_err(|cause| {
            error!(InvalidRecord, "the value is no Roaring bitmap of {} bits: {cause}", if is_wide { 64 } else { 32 })
        })?;
    }
    narrow.optimize();
    narrow.serialize_into(&mut out)?;
    Ok(Value::Bytes(if is_wide { wide.encode() } else { out }))
}

fn combine(function: &Aggregate, old: Value, new: Value) -> Option<Value> {
    use Aggregate::*;
    use Value::*;
    Some(match (function, old, new) {
        (Sum, Int(a), Int(b)) => Int(a.checked_add(b)?),
        (Sum, Float(a), Float(b)) => Float(no_overflow(a, b, a + b, f32::is_finite)?),
        (Sum, Double(a), Double(b)) => Double(no_overflow(a, b, a + b, f64::is_finite)?),
        (Sum, Decimal { unscaled: a, scale }, Decimal { unscaled: b, .. }) => {
            Decimal { unscaled: a.checked_add(b)?, scale }
        }
        (Product, Int(a), Int(b)) => Int(a.checked_mul(b)?),
        (Product, Float(a), Float(b)) => Float(no_overflow(a, b, a * b, f32::is_finite)?),
        (Product, Double(a), Double(b)) => Double(no_overflow(a, b, a * b, f64::is_finite)?),
        (Product, Decimal { unscaled: a, scale }, Decimal { unscaled: b, .. }) => {
            // Rounds half away from zero.
            let unit = 10i128.pow(scale.into());
            let half = i256::from_i128(unit / 2 * a.signum() * b.signum());
            Decimal {
                unscaled: ((i256::from_i128(a) * i256::from_i128(b) + half) / i256::from_i128(unit)).to_i128()?,
                scale,
            }
        }
        (ListAgg { delimiter }, String(a), String(b)) => String(a + delimiter + &b),
        (BoolAnd, Boolean(a), Boolean(b)) => Boolean(a && b),
        (BoolOr, Boolean(a), Boolean(b)) => Boolean(a || b),
        (function, ..) => unreachable!("the table's options allowed {function:?} on a wrong type"),
    })
}

fn no_overflow<T: Copy>(a: T, b: T, result: T, is_finite: fn(T) -> bool) -> Option<T> {
    (is_finite(result) || !is_finite(a) || !is_finite(b)).then_some(result)
}

/// Null is lowest.
pub fn compare(data_type: &DataType, a: Option<&[u8]>, b: Option<&[u8]>) -> Result<Ordering> {
    let (Some(a), Some(b)) = (a, b) else { return Ok(a.is_some().cmp(&b.is_some())) };
    Ok(decode_cell(data_type, a)?.order(&decode_cell(data_type, b)?).expect("the table's options allowed an order"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::text;

    #[test]
    fn functions_fold_as_documented() {
        use Aggregate::*;
        for (function, data_type, old, new, expected) in [
            (Sum, "INT", "2", "3", "5"),
            (Sum, "INT", "null", "3", "3"),
            (Sum, "DOUBLE", "2.5", "null", "2.5"),
            (Sum, "TINYINT", "127", "1", "the Sum overflows TINYINT"),
            (Sum, "DECIMAL(3,1)", "99.9", "0.1", "the Sum overflows DECIMAL(3, 1)"),
            (Sum, "DOUBLE", "1e308", "1e308", "the Sum overflows DOUBLE"),
            (Product, "BIGINT", "-4", "3", "-12"),
            (Product, "DECIMAL(10,2)", "-1.25", "0.50", "-0.63"),
            (Product, "DECIMAL(38,18)", "1000", "1000", "1000000.000000000000000000"),
            (Min, "STRING", "b", "aa", "aa"),
            (Min, "INT", "1", "null", "1"),
            (Max, "INT", "-1", "0", "0"),
            (Max, "DATE", "2026-01-02", "1969-01-01", "2026-01-02"),
            (FirstValue, "INT", "null", "1", "1"),
            (FirstValue, "INT", "2", "1", "2"),
            (LastValue, "INT", "1", "null", "null"),
            (LastValueIgnoreNulls, "INT", "1", "null", "1"),
            (ListAgg { delimiter: "; ".into() }, "STRING", "a", "b", "a; b"),
            (BoolAnd, "BOOLEAN", "true", "false", "false"),
            (BoolOr, "BOOLEAN", "true", "false", "true"),
        ] {
            let data_type: DataType = data_type.parse().unwrap();
            let cell = |text: &str| {
                let mut cell = Vec::new();
                (text != "null").then(|| encode_cell(&data_type, &text.into(), &mut cell).map(|()| cell).unwrap())
            };
            let mut out = Vec::new();
            let result = match fold(&function, &data_type, cell(old).as_deref(), cell(new).as_deref(), &mut out) {
                Ok(()) if out.is_empty() => "null".into(),
                Ok(()) => text::format(&decode_cell(&data_type, &out).unwrap(), &data_type.kind),
                Err(error) => error.message,
            };
            assert_eq!(result, expected, "{function:?} of {old} and {new}");
        }
    }
}
