//! The Arrow type that Fluss gives each column type.

use std::sync::Arc;

use arrow_schema::{DataType as ArrowType, Field as ArrowField, Fields, Schema, SchemaRef, TimeUnit};

use crate::model::{DataType, Field, TypeKind};

pub fn schema(fields: &[Field]) -> SchemaRef {
    Arc::new(Schema::new(arrow_fields(fields)))
}

fn arrow_fields(fields: &[Field]) -> Fields {
    fields.iter().map(|field| arrow_field(&field.name, &field.data_type)).collect()
}

fn arrow_field(name: &str, data_type: &DataType) -> ArrowField {
    ArrowField::new(name, arrow_type(&data_type.kind), data_type.nullable)
}

pub(super) fn arrow_type(kind: &TypeKind) -> ArrowType {
    use TypeKind as T;
    match kind {
        T::Boolean => ArrowType::Boolean,
        T::TinyInt => ArrowType::Int8,
        T::SmallInt => ArrowType::Int16,
        T::Int => ArrowType::Int32,
        T::BigInt => ArrowType::Int64,
        T::Float => ArrowType::Float32,
        T::Double => ArrowType::Float64,
        T::Char(_) | T::String => ArrowType::Utf8,
        T::Binary(length) => ArrowType::FixedSizeBinary(*length as i32),
        T::Bytes => ArrowType::Binary,
        T::Decimal { precision, scale } => ArrowType::Decimal128(*precision, *scale as i8),
        T::Date => ArrowType::Date32,
        T::Time(digits @ ..=3) => ArrowType::Time32(time_unit(*digits)),
        T::Time(digits) => ArrowType::Time64(time_unit(*digits)),
        T::Timestamp(digits) => ArrowType::Timestamp(time_unit(*digits), None),
        T::TimestampLtz(digits) => ArrowType::Timestamp(time_unit(*digits), Some("UTC".into())),
        T::Array(element) => ArrowType::List(arrow_field("item", element).into()),
        T::Map(key, value) => {
            let entry = vec![arrow_field("key", key).with_nullable(false), arrow_field("value", value)];
            ArrowType::Map(ArrowField::new_struct("entries", entry, false).into(), false)
        }
        T::Row(fields) => ArrowType::Struct(arrow_fields(fields)),
    }
}

pub(super) fn time_unit(digits: u8) -> TimeUnit {
    match digits {
        0 => TimeUnit::Second,
        1..=3 => TimeUnit::Millisecond,
        4..=6 => TimeUnit::Microsecond,
        _ => TimeUnit::Nanosecond,
    }
}

/// Rounds down to the unit. `None` for an instant outside the unit's range, which for nanoseconds
/// is the years 1677 to 2262.
pub(super) fn to_ticks(unit: TimeUnit, millis: i64, nanos: u32) -> Option<i64> {
    match unit {
        TimeUnit::Second => Some(millis.div_euclid(1000)).filter(|seconds| seconds.checked_mul(1000).is_some()),
        TimeUnit::Millisecond => Some(millis),
        TimeUnit::Microsecond => (i128::from(millis) * 1000 + i128::from(nanos / 1000)).try_into().ok(),
        TimeUnit::Nanosecond => (i128::from(millis) * 1_000_000 + i128::from(nanos)).try_into().ok(),
    }
}

/// Milliseconds, and nanoseconds within the last of them. `None` if the milliseconds overflow.
pub(super) fn from_ticks(unit: TimeUnit, ticks: i64) -> Option<(i64, u32)> {
    Some(match unit {
        TimeUnit::Second => (ticks.checked_mul(1000)?, 0),
        TimeUnit::Millisecond => (ticks, 0),
        TimeUnit::Microsecond => (ticks.div_euclid(1000), ticks.rem_euclid(1000) as u32 * 1000),
        TimeUnit::Nanosecond => (ticks.div_euclid(1_000_000), ticks.rem_euclid(1_000_000) as u32),
    })
}
