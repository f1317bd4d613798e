use std::borrow::Cow;
use std::cmp::Ordering;

use super::text::{self, quote};
use super::{DataType, Result, TypeKind, bail, error};

/// One cell. Writers accept any value that converts to the column's type without loss.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value {
    Null,
    Boolean(bool),
    /// Any of the four integer types.
    Int(i64),
    Float(f32),
    Double(f64),
    String(String),
    Bytes(Vec<u8>),
    /// `unscaled` × 10^-`scale`.
    Decimal {
        unscaled: i128,
        scale: u8,
    },
    /// Days since 1970-01-01.
    Date(i32),
    /// Milliseconds since midnight.
    Time(i32),
    /// Milliseconds since 1970-01-01T00:00:00, and nanoseconds within that millisecond.
    Timestamp {
        millis: i64,
        nanos: u32,
    },
    Array(Vec<Value>),
    Map(Vec<(Value, Value)>),
    Row(Vec<Value>),
}

macro_rules! value_from {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

value_from!(bool => Boolean, i32 => Int, i64 => Int, f32 => Float, f64 => Double, &str => String, String => String, Vec<u8> => Bytes);

impl Value {
    pub fn is_null(&self) -> bool {
        matches!(self, Value::Null)
    }

    /// `None` unless both are scalars of one type.
    #[doc(hidden)]
    pub fn order(&self, other: &Self) -> Option<Ordering> {
        use Value::*;
        Some(match (self, other) {
            (Boolean(a), Boolean(b)) => a.cmp(b),
            (Int(a), Int(b)) => a.cmp(b),
            (Float(a), Float(b)) => a.total_cmp(b),
            (Double(a), Double(b)) => a.total_cmp(b),
            (String(a), String(b)) => a.cmp(b),
            (Bytes(a), Bytes(b)) => a.cmp(b),
            (Decimal { unscaled: a, .. }, Decimal { unscaled: b, .. }) => a.cmp(b),
            (Date(a), Date(b)) | (Time(a), Time(b)) => a.cmp(b),
            (Timestamp { millis: a, nanos: x }, Timestamp { millis: b, nanos: y }) => (a, x).cmp(&(b, y)),
            _ => return None,
        })
    }

    fn describe(&self) -> String {
        match self {
            Value::String(text) => format!("the text {}", quote(text)),
            Value::Bytes(bytes) => format!("{} bytes", bytes.len()),
            Value::Array(_) => "an array".into(),
            Value::Map(_) => "a map".into(),
            Value::Row(fields) => format!("a row of {} fields", fields.len()),
            other => text::format(other, &TypeKind::String),
        }
    }
}

impl DataType {
    /// Gives `value` in this type's own form, or says why it does not fit. Nothing is rounded,
    /// except to the nearest `FLOAT` or `DOUBLE`. Only the outermost level is looked at.
    #[doc(hidden)]
    pub fn conform<'a>(&self, value: &'a Value) -> Result<Cow<'a, Value>> {
        use TypeKind as T;
        use Value as V;
        let fits = match (&self.kind, value) {
            (_, V::Null) if self.nullable => true,
            (_, V::Null) => bail!(InvalidRecord, "it cannot be null"),
            (T::TinyInt, V::Int(n)) => i8::try_from(*n).is_ok(),
            (T::SmallInt, V::Int(n)) => i16::try_from(*n).is_ok(),
            (T::Int, V::Int(n)) => i32::try_from(*n).is_ok(),
            (T::BigInt, V::Int(_))
            | (T::Boolean, V::Boolean(_))
            | (T::Float, V::Float(_))
            | (T::Double, V::Double(_))
            | (T::String, V::String(_))
            | (T::Bytes, V::Bytes(_))
            | (T::Date, V::Date(_))
            | (T::Array(_), V::Array(_))
            | (T::Map(..), V::Map(_)) => true,
            (T::Row(fields), V::Row(values)) => fields.len() == values.len(),
            (T::Char(length), V::String(text)) => text.chars().count() <= *length as usize,
            (T::Binary(length), V::Bytes(bytes)) => bytes.len() == *length as usize,
            (T::Decimal { precision, scale }, V::Decimal { unscaled, scale: given }) if scale == given => {
                unscaled.unsigned_abs() < 10u128.pow((*precision).into())
            }
            (T::Time(digits), V::Time(millis)) => {
                (0..86_400_000).contains(millis) && keeps_digits((millis % 1000) as u32 * 1_000_000, *digits)
            }
            (T::Timestamp(digits) | T::TimestampLtz(digits), V::Timestamp { millis, nanos }) => {
                *nanos < 1_000_000 && keeps_digits(millis.rem_euclid(1000) as u32 * 1_000_000 + nanos, *digits)
            }
            _ => return self.convert(value).map(Cow::Owned),
        };
        if !fits {
            bail!(InvalidRecord, "{} does not fit {}", value.describe(), self.kind);
        }
        Ok(Cow::Borrowed(value))
    }

    fn convert(&self, value: &Value) -> Result<Value> {
        match value {
            Value::String(text) if !self.is_nested() => text::parse(text, self),
            Value::Float(number) if self.kind == TypeKind::Double => Ok(Value::Double((*number).into())),
            Value::Int(_) | Value::Float(_) | Value::Double(_) | Value::Decimal { .. } if self.is_numeric() => {
                text::parse(&text::format(value, &self.kind), self)
            }
            _ => Err(error!(InvalidRecord, "expected {}, got {}", self.kind, value.describe())),
        }
    }
}

fn keeps_digits(nanos_of_second: u32, digits: u8) -> bool {
    nanos_of_second.is_multiple_of(10u32.pow(9 - u32::from(digits)))
}
