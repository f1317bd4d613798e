//! Arrow's types and values as the model's.

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, ArrayRef, StructArray, downcast_dictionary_array};
use arrow_schema::{DataType as Arrow, TimeUnit};

use super::cell::{CellReader, Spelling, conformed, is_text};
use super::temporal::MILLIS_PER_DAY;
use super::{InputOptions, names, number};
use crate::model::text::{self, quote};
use crate::model::{DataType, Field, Result, TypeKind, Value, bail, error};

/// The type that holds the values of `arrow`. Times finer than a millisecond become `fine_time`.
pub(super) fn kind(arrow: &Arrow, fine_time: &TypeKind) -> Result<TypeKind> {
    let inner = |arrow: &Arrow| kind(arrow, fine_time).map(|kind| Box::new(DataType::from(kind)));
    Ok(match arrow {
        Arrow::Boolean => TypeKind::Boolean,
        Arrow::Int8 => TypeKind::TinyInt,
        Arrow::Int16 | Arrow::UInt8 => TypeKind::SmallInt,
        Arrow::Int32 | Arrow::UInt16 => TypeKind::Int,
        Arrow::Int64 | Arrow::UInt32 | Arrow::Duration(_) => TypeKind::BigInt,
        Arrow::UInt64 => TypeKind::Decimal { precision: 20, scale: 0 },
        Arrow::Float16 | Arrow::Float32 => TypeKind::Float,
        Arrow::Float64 => TypeKind::Double,
        Arrow::Null | Arrow::Utf8 | Arrow::LargeUtf8 | Arrow::Utf8View => TypeKind::String,
        Arrow::FixedSizeBinary(length @ 1..) => TypeKind::Binary(*length as u32),
        Arrow::Binary | Arrow::LargeBinary | Arrow::BinaryView | Arrow::FixedSizeBinary(_) => TypeKind::Bytes,
        Arrow::Decimal32(precision, scale)
        | Arrow::Decimal64(precision, scale)
        | Arrow::Decimal128(precision, scale)
        | Arrow::Decimal256(precision, scale) => match u8::try_from(*scale) {
            Ok(scale) if *precision <= 38 => TypeKind::Decimal { precision: *precision, scale },
            _ => TypeKind::String,
        },
        Arrow::Date32 | Arrow::Date64 => TypeKind::Date,
        Arrow::Time32(_) => TypeKind::Time(3),
        Arrow::Time64(_) => fine_time.clone(),
        Arrow::Timestamp(unit, None) => TypeKind::Timestamp(digits(unit)),
        Arrow::Timestamp(unit, Some(_)) => TypeKind::TimestampLtz(digits(unit)),
        Arrow::Dictionary(_, values) => kind(values, fine_time)?,
        Arrow::List(element)
        | Arrow::LargeList(element)
        | Arrow::ListView(element)
        | Arrow::LargeListView(element)
        | Arrow::FixedSizeList(element, _) => TypeKind::Array(inner(element.data_type())?),
        Arrow::Map(entry, _) => match entry.data_type() {
            Arrow::Struct(pair) if pair.len() == 2 => {
                TypeKind::Map(inner(pair[0].data_type())?, inner(pair[1].data_type())?)
            }
            _ => bail!(InvalidRecord, "its map entries are not pairs"),
        },
        Arrow::Struct(fields) => {
            let fields = fields.iter().map(|field| Ok(Field::new(field.name(), kind(field.data_type(), fine_time)?)));
            TypeKind::Row(fields.collect::<Result<_>>()?)
        }
        _ => bail!(InvalidRecord, "no column type holds {arrow}"),
    })
}

fn digits(unit: &TimeUnit) -> u8 {
    match unit {
        TimeUnit::Second => 0,
        TimeUnit::Millisecond => 3,
        TimeUnit::Microsecond => 6,
        TimeUnit::Nanosecond => 9,
    }
}

pub(super) struct ArrowReader<'a> {
    cells: CellReader<'a>,
}

impl<'a> ArrowReader<'a> {
    pub fn new(options: &'a InputOptions) -> Self {
        Self { cells: CellReader::new(options) }
    }

    /// One value of `array` as `target`, if that loses nothing.
    pub fn read(&mut self, array: &dyn Array, at: usize, target: &DataType) -> Result<Value> {
        if array.is_null(at) || *array.data_type() == Arrow::Null {
            return conformed(Value::Null, target);
        }
        match (array.data_type(), &target.kind) {
            (Arrow::Dictionary(..), _) => downcast_dictionary_array!(
                array => match array.key(at) {
                    Some(key) => self.read(array.values(), key, target),
                    None => conformed(Value::Null, target),
                },
                other => bail!(InvalidRecord, "no column type holds {other}")
            ),
            (Arrow::Struct(_), TypeKind::Row(fields)) => self.read_row(array.as_struct(), at, fields),
            (Arrow::Map(..), TypeKind::Map(key, value)) => {
                let entries = array.as_map().value(at);
                let entry = |at| Ok((self.read(entries.column(0), at, key)?, self.read(entries.column(1), at, value)?));
                (0..entries.len()).map(entry).collect::<Result<_>>().map(Value::Map)
            }
            (arrow, kind) => match (list_items(array, at), kind) {
                (Some(items), TypeKind::Array(element)) => {
                    (0..items.len()).map(|at| self.read(&items, at, element)).collect::<Result<_>>().map(Value::Array)
                }
                _ => match scalar(array, at) {
                    Some(value) => self.convert(value, arrow, target),
                    None => bail!(InvalidRecord, "expected {kind}, got {arrow}"),
                },
            },
        }
    }

    fn read_row(&mut self, array: &StructArray, at: usize, fields: &[Field]) -> Result<Value> {
        let mut values = vec![Value::Null; fields.len()];
        for (source, column) in array.fields().iter().zip(array.columns()) {
            match names::find_column(fields, source.name()) {
                Some(position) => {
                    values[position] = (self.read(column, at, &fields[position].data_type))
                        .map_err(|e| e.context(format_args!("field {}", quote(source.name()))))?;
                }
                None if self.cells.options.ignore_extra_columns => {}
                None => return Err(names::extra_column(source.name(), fields)),
            }
        }
        match fields.iter().zip(&values).find(|(field, value)| value.is_null() && !field.data_type.nullable) {
            Some((field, _)) => bail!(InvalidRecord, "field {}: it is missing, and cannot be null", quote(&field.name)),
            None => Ok(Value::Row(values)),
        }
    }

    fn convert(&mut self, value: Value, arrow: &Arrow, target: &DataType) -> Result<Value> {
        use {TypeKind as T, Value as V};
        let is_instant = matches!(arrow, Arrow::Timestamp(_, Some(_)));
        let printed = |value: &Value| text::format(value, if is_instant { &T::TimestampLtz(9) } else { &T::String });
        let value = match (value, &target.kind) {
            (V::String(text), T::String) => V::String(text),
            (V::String(text), T::Bytes | T::Binary(_)) => V::Bytes(text.into_bytes()),
            (V::String(text), _) => return self.cells.read(&text, target, Spelling::given(self.cells.options)),
            (V::Bytes(bytes), kind) if is_text(kind) => {
                V::String(String::from_utf8(bytes).map_err(|_| error!(InvalidRecord, "the bytes are not UTF-8 text"))?)
            }
            (value, kind) if is_text(kind) => V::String(printed(&value)),
            (value, T::Timestamp(_) | T::Date) if is_instant => {
                bail!(InvalidRecord, "{} is an instant, and {} has no zone", printed(&value), target.kind)
            }
            (V::Date(days), T::Timestamp(_) | T::TimestampLtz(_)) => {
                V::Timestamp { millis: i64::from(days) * MILLIS_PER_DAY, nanos: 0 }
            }
            (V::Timestamp { millis, nanos: 0 }, T::Date) if millis % MILLIS_PER_DAY == 0 => {
                i32::try_from(millis / MILLIS_PER_DAY).map_or(V::Timestamp { millis, nanos: 0 }, V::Date)
            }
            (V::Double(number), T::Float) if f64::from(number as f32) == number => V::Float(number as f32),
            (value @ (V::Int(_) | V::Decimal { .. }), T::Float | T::Double) | (value @ V::Double(_), T::Float) => {
                let before = printed(&value);
                let nearest = conformed(value, target)?;
                if !number::same_digits(&before, &printed(&nearest)) {
                    bail!(InvalidRecord, "{before} does not fit {} without rounding", target.kind);
                }
                nearest
            }
            (value, _) => value,
        };
        conformed(value, target)
    }
}

fn list_items(array: &dyn Array, at: usize) -> Option<ArrayRef> {
    Some(match array.data_type() {
        Arrow::List(_) => array.as_list::<i32>().value(at),
        Arrow::LargeList(_) => array.as_list::<i64>().value(at),
        Arrow::ListView(_) => array.as_list_view::<i32>().value(at),
        Arrow::LargeListView(_) => array.as_list_view::<i64>().value(at),
        Arrow::FixedSizeList(..) => array.as_fixed_size_list().value(at),
        _ => return None,
    })
}

/// What no value of the model holds exactly comes as text.
fn scalar(array: &dyn Array, at: usize) -> Option<Value> {
    use TimeUnit::*;
    macro_rules! get {
        ($arrow:ty) => {
            array.as_primitive::<$arrow>().value(at)
        };
    }
    Some(match array.data_type() {
        Arrow::Boolean => array.as_boolean().value(at).into(),
        Arrow::Int8 => Value::Int(get!(Int8Type).into()),
        Arrow::Int16 => Value::Int(get!(Int16Type).into()),
        Arrow::Int32 => Value::Int(get!(Int32Type).into()),
        Arrow::Int64 => Value::Int(get!(Int64Type)),
        Arrow::UInt8 => Value::Int(get!(UInt8Type).into()),
        Arrow::UInt16 => Value::Int(get!(UInt16Type).into()),
        Arrow::UInt32 => Value::Int(get!(UInt32Type).into()),
        Arrow::UInt64 => Value::Decimal { unscaled: get!(UInt64Type).into(), scale: 0 },
        Arrow::Duration(Second) => Value::Int(get!(DurationSecondType)),
        Arrow::Duration(Millisecond) => Value::Int(get!(DurationMillisecondType)),
        Arrow::Duration(Microsecond) => Value::Int(get!(DurationMicrosecondType)),
        Arrow::Duration(Nanosecond) => Value::Int(get!(DurationNanosecondType)),
        Arrow::Float16 => get!(Float16Type).to_f32().into(),
        Arrow::Float32 => get!(Float32Type).into(),
        Arrow::Float64 => get!(Float64Type).into(),
        Arrow::Utf8 => array.as_string::<i32>().value(at).into(),
        Arrow::LargeUtf8 => array.as_string::<i64>().value(at).into(),
        Arrow::Utf8View => array.as_string_view().value(at).into(),
        Arrow::Binary => array.as_binary::<i32>().value(at).to_vec().into(),
        Arrow::LargeBinary => array.as_binary::<i64>().value(at).to_vec().into(),
        Arrow::BinaryView => array.as_binary_view().value(at).to_vec().into(),
        Arrow::FixedSizeBinary(_) => array.as_fixed_size_binary().value(at).to_vec().into(),
        Arrow::Decimal32(_, scale) => decimal(get!(Decimal32Type).into(), *scale),
        Arrow::Decimal64(_, scale) => decimal(get!(Decimal64Type).into(), *scale),
        Arrow::Decimal128(_, scale) => decimal(get!(Decimal128Type), *scale),
        Arrow::Decimal256(_, scale) => match get!(Decimal256Type).to_i128() {
            Some(unscaled) => decimal(unscaled, *scale),
            None => array.as_primitive::<Decimal256Type>().value_as_string(at).into(),
        },
        Arrow::Date32 => Value::Date(get!(Date32Type)),
        Arrow::Date64 => Value::Date(get!(Date64Type).div_euclid(MILLIS_PER_DAY).try_into().ok()?),
        Arrow::Time32(Second) => Value::Time(get!(Time32SecondType).checked_mul(1000)?),
        Arrow::Time32(_) => Value::Time(get!(Time32MillisecondType)),
        Arrow::Time64(Microsecond) => time(get!(Time64MicrosecondType).checked_mul(1000)?)?,
        Arrow::Time64(_) => time(get!(Time64NanosecondType))?,
        Arrow::Timestamp(Second, _) => timestamp(get!(TimestampSecondType).checked_mul(1000)?, 1),
        Arrow::Timestamp(Millisecond, _) => timestamp(get!(TimestampMillisecondType), 1),
        Arrow::Timestamp(Microsecond, _) => timestamp(get!(TimestampMicrosecondType), 1000),
        Arrow::Timestamp(Nanosecond, _) => timestamp(get!(TimestampNanosecondType), 1_000_000),
        _ => return None,
    })
}

fn decimal(unscaled: i128, scale: i8) -> Value {
    match u8::try_from(scale) {
        Ok(scale) => Value::Decimal { unscaled, scale },
        Err(_) => format!("{unscaled}e{}", scale.unsigned_abs()).into(),
    }
}

fn time(nanos_of_day: i64) -> Option<Value> {
    let (millis, nanos) = (nanos_of_day / 1_000_000, u32::try_from(nanos_of_day % 1_000_000).ok()?);
    Some(match nanos {
        0 => Value::Time(millis.try_into().ok()?),
        _ => text::date_time(millis, nanos)?.time().to_string().into(),
    })
}

fn timestamp(ticks: i64, ticks_per_milli: i64) -> Value {
    let nanos = ticks.rem_euclid(ticks_per_milli) * (1_000_000 / ticks_per_milli);
    Value::Timestamp { millis: ticks.div_euclid(ticks_per_milli), nanos: nanos as u32 }
}
