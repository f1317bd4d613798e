//! Inputs that the tests of the codecs share.

use rand::Rng;
use rand::rngs::StdRng;
use serde_json::Value as Json;

use crate::model::{DataType, Field, TypeKind, Value};
use crate::record::{Cells, encode_row};

pub const SCALARS: &str = "id INT NOT NULL, truth BOOLEAN, tiny TINYINT, small SMALLINT, big BIGINT, single FLOAT, \
    wide DOUBLE, letters CHAR(12), words STRING, fixed BINARY(3), long_fixed BINARY(9), blob BYTES, \
    price DECIMAL(18, 2), fortune DECIMAL(38, 5), day DATE, t0 TIME(0), t3 TIME(3), t6 TIME(6), t9 TIME(9), \
    s0 TIMESTAMP(0), s3 TIMESTAMP(3), s6 TIMESTAMP(6), s9 TIMESTAMP(9), z2 TIMESTAMP_LTZ(2), z9 TIMESTAMP_LTZ(9)";

/// Each scalar alone, in an array and in a row, and the collections within each other.
pub fn every_type() -> Vec<Field> {
    let scalars = Field::parse_list(SCALARS).unwrap();
    let arrays = scalars.iter().map(|field| format!("{}_list ARRAY<{}>", field.name, field.data_type));
    let nested = "index MAP<STRING, ARRAY<INT>>, grid ARRAY<ARRAY<BOOLEAN NOT NULL>>, \
        deep ARRAY<ROW<a MAP<INT, ROW<b STRING NOT NULL>> NOT NULL, c ROW<d DOUBLE NOT NULL> NOT NULL>>";
    let arrays = arrays.collect::<Vec<_>>().join(", ");
    Field::parse_list(&format!("{SCALARS}, {arrays}, whole ROW<{SCALARS}>, {nested}")).unwrap()
}

pub fn vectors(section: &str) -> Vec<Json> {
    let all: Json = serde_json::from_str(include_str!("../../../tests/fluss-vectors.json")).unwrap();
    all[section].as_array().unwrap().clone()
}

pub fn row_of(fields: &[Field], values: &[Value]) -> Vec<u8> {
    let mut row = Vec::new();
    encode_row(fields, |column| Some(&values[column]), &mut row, &mut Cells::default()).unwrap();
    row
}

pub fn random_rows(fields: &[Field], count: usize, random: &mut StdRng) -> Vec<Vec<u8>> {
    (0..count).map(|_| row_of(fields, &random_values(fields, random))).collect()
}

pub fn borrowed(rows: &[Vec<u8>]) -> Vec<&[u8]> {
    rows.iter().map(Vec::as_slice).collect()
}

fn random_values(fields: &[Field], random: &mut StdRng) -> Vec<Value> {
    fields.iter().map(|field| random_value(&field.data_type, random)).collect()
}

pub fn random_value(data_type: &DataType, random: &mut StdRng) -> Value {
    use TypeKind as T;
    if data_type.nullable && random.random_ratio(1, 4) {
        return Value::Null;
    }
    let number = random.random::<i64>() >> random.random_range(0..64);
    let length = random.random_range(0..12);
    match &data_type.kind {
        T::Boolean => Value::Boolean(random.random()),
        T::TinyInt => Value::Int((number as i8).into()),
        T::SmallInt => Value::Int((number as i16).into()),
        T::Int => Value::Int((number as i32).into()),
        T::BigInt => Value::Int(number),
        T::Float => Value::Float(number as f32 / 8.0),
        T::Double => Value::Double(number as f64 / 8.0),
        T::Char(_) | T::String => Value::String("aé€😀bcdefghi".chars().take(length).collect()),
        T::Binary(length) => Value::Bytes((0..*length).map(|_| random.random()).collect()),
        T::Bytes => Value::Bytes((0..length).map(|_| random.random()).collect()),
        T::Decimal { precision, scale } => {
            let unscaled = (random.random::<i128>() >> random.random_range(0..128)) % 10i128.pow((*precision).into());
            Value::Decimal { unscaled, scale: *scale }
        }
        T::Date => Value::Date(number as i32),
        T::Time(0) => Value::Time(random.random_range(0..86_400) * 1000),
        T::Time(_) => Value::Time(random.random_range(0..86_400_000)),
        T::Timestamp(digits) | T::TimestampLtz(digits) => {
            let ticks = number - number % 10i64.pow(9 - u32::from(*digits));
            Value::Timestamp { millis: ticks.div_euclid(1_000_000), nanos: ticks.rem_euclid(1_000_000) as u32 }
        }
        T::Array(element) => Value::Array((0..length / 2).map(|_| random_value(element, random)).collect()),
        T::Map(key, value) => {
            Value::Map((0..length / 3).map(|_| (random_value(key, random), random_value(value, random))).collect())
        }
        T::Row(fields) => Value::Row(random_values(fields, random)),
    }
}

/// Changes a few bytes, often to values that make a length tiny, huge or negative.
pub fn mangle(bytes: &[u8], random: &mut StdRng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..random.random_range(1..4) {
        let position = random.random_range(0..bytes.len());
        let choices = [0, 0x7f, 0xff, bytes[position].wrapping_add(1), random.random()];
        bytes[position] = choices[random.random_range(0..choices.len())];
    }
    bytes
}
