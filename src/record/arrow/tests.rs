use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, Time32SecondType, TimestampNanosecondType, TimestampSecondType};
use arrow_array::{
    ArrayRef, BinaryArray, BooleanArray, Decimal128Array, Int32Array, LargeStringArray, ListArray, RecordBatch,
    StringArray, Time32MillisecondArray, Time32SecondArray, TimestampMicrosecondArray, TimestampSecondArray,
};
use arrow_buffer::{BooleanBuffer, OffsetBuffer};
use arrow_cast::display::array_value_to_string;
use arrow_schema::Field as ArrowField;
use rand::SeedableRng;
use rand::rngs::StdRng;

use super::samples::{borrowed, every_type, mangle, random_rows, row_of};
use super::*;
use crate::model::{ErrorCode, Value, limits, text};
use crate::record::decode_row;

fn rows_of(fields: &[Field], batch: &RecordBatch) -> Result<Vec<Vec<u8>>> {
    let mut rows = Vec::new();
    to_rows(fields, batch, |row| {
        rows.push(row.to_vec());
        Ok(())
    })?;
    Ok(rows)
}

fn first_value(data_type: &str, array: ArrayRef) -> Result<Value> {
    let fields = Field::parse_list(&format!("c {data_type}")).unwrap();
    let rows = rows_of(&fields, &RecordBatch::try_from_iter([("other", array)]).unwrap())?;
    Ok(decode_row(&fields, &rows[0]).unwrap().remove(0))
}

fn one_list(elements: ArrayRef) -> ArrayRef {
    let field = ArrowField::new("element", elements.data_type().clone(), true);
    Arc::new(ListArray::new(field.into(), OffsetBuffer::from_lengths([elements.len()]), elements, None))
}

#[test]
fn rows_of_every_type_survive_the_round_trip() {
    let fields = every_type();
    for count in [0, 1, 200] {
        let rows = random_rows(&fields, count, &mut StdRng::seed_from_u64(1));
        let batch = from_rows(&fields, &borrowed(&rows), None).unwrap();
        assert_eq!(batch.schema(), schema(&fields));
        assert_eq!(rows_of(&fields, &batch).unwrap(), rows);
        assert_eq!(rows_of(&fields, &batch.slice(count / 3, count / 2)).unwrap(), rows[count / 3..][..count / 2]);
        for positions in [&[][..], &[52, 8, 8, 0]] {
            assert_eq!(
                from_rows(&fields, &borrowed(&rows), Some(positions)).unwrap(),
                batch.project(positions).unwrap()
            );
        }
    }
    assert_eq!(from_rows(&fields, &[], Some(&[fields.len()])).unwrap_err().code, ErrorCode::InvalidRequest);
}

#[test]
fn arrow_shows_the_values_that_went_in() {
    for (data_type, shown) in [
        ("TINYINT", "-3"),
        ("INT", "-70000"),
        ("DECIMAL(10, 2)", "-12.34"),
        ("DECIMAL(30, 2)", "-1234567890123456789012.34"),
        ("DATE", "1969-12-31"),
        ("TIME(0)", "23:59:58"),
        ("TIME(6)", "23:59:58.125"),
        ("TIME(9)", "00:00:01.500"),
        ("TIMESTAMP(0)", "1960-01-02T03:04:05"),
        ("TIMESTAMP(6)", "1960-01-02T03:04:05.123456"),
        ("TIMESTAMP(9)", "2026-01-02T03:04:05.123456789"),
    ] {
        let fields = Field::parse_list(&format!("c {data_type}")).unwrap();
        let row = row_of(&fields, &[text::parse(shown, &fields[0].data_type).unwrap()]);
        let batch = from_rows(&fields, &[&row], None).unwrap();
        assert_eq!(array_value_to_string(batch.column(0), 0).unwrap(), shown);
    }
}

#[test]
fn times_that_arrow_cannot_hold_do_not_fail() {
    let written = Field::parse_list("a TIME(3), b TIMESTAMP(3), c TIMESTAMP(9)").unwrap();
    let fields = Field::parse_list("a TIME(0), b TIMESTAMP(0), c TIMESTAMP(9)").unwrap();
    let instant = |millis| Value::Timestamp { millis, nanos: 0 };
    let row = row_of(&written, &[Value::Time(1999), instant(-1), instant(253_402_300_799_000)]);
    let batch = from_rows(&fields, &[&row], None).unwrap();
    assert_eq!(batch.column(0).as_primitive::<Time32SecondType>().value(0), 1);
    assert_eq!(batch.column(1).as_primitive::<TimestampSecondType>().value(0), -1);
    assert_eq!(batch.column(2).as_primitive::<TimestampNanosecondType>().value(0), i64::MAX);

    let earliest = row_of(&written, &[Value::Null, instant(i64::MIN), instant(i64::MIN)]);
    rows_of(&fields, &from_rows(&fields, &[&earliest], None).unwrap()).unwrap();
}

#[test]
fn other_units_and_child_names_are_accepted() {
    let micros = || Arc::new(TimestampMicrosecondArray::from(vec![-1]).with_timezone("+02:00"));
    let list = ListArray::from_iter_primitive::<Int32Type, _, _>([Some([Some(1), None])]);
    let cases: [(_, ArrayRef, _); 6] = [
        ("TIME(0)", Arc::new(Time32MillisecondArray::from(vec![2000])), Value::Time(2000)),
        ("TIMESTAMP(9)", micros(), Value::Timestamp { millis: -1, nanos: 999_000 }),
        ("TIMESTAMP_LTZ(3)", micros(), Value::Timestamp { millis: -1, nanos: 0 }),
        ("BINARY(2)", Arc::new(BinaryArray::from_vec(vec![b"ab"])), b"ab".to_vec().into()),
        ("STRING", Arc::new(LargeStringArray::from(vec!["ab"])), "ab".into()),
        ("ARRAY<INT>", one_list(list.values().clone()), Value::Array(vec![1.into(), Value::Null])),
    ];
    for (data_type, array, expected) in cases {
        assert_eq!(first_value(data_type, array).unwrap(), expected, "{data_type}");
    }
}

#[test]
fn values_that_do_not_fit_their_column_are_refused() {
    use ErrorCode::{InvalidRecord, TooLarge};
    let null = || Arc::new(Int32Array::from(vec![None]));
    let hundred = || Arc::new(Decimal128Array::from(vec![100]).with_precision_and_scale(2, 0).unwrap());
    let truths = BooleanArray::new(BooleanBuffer::new_set(limits::ROW_BYTES), None);
    let cases: [(_, ArrayRef, _); 11] = [
        ("INT NOT NULL", null(), InvalidRecord),
        ("ARRAY<INT NOT NULL>", one_list(null()), InvalidRecord),
        ("BIGINT", null(), InvalidRecord),
        ("DECIMAL(2, 0)", hundred(), InvalidRecord),
        ("DECIMAL(9, 1)", hundred(), InvalidRecord),
        ("CHAR(2)", Arc::new(StringArray::from(vec!["abc"])), InvalidRecord),
        ("BINARY(3)", Arc::new(BinaryArray::from_vec(vec![b"ab"])), InvalidRecord),
        ("TIME(0)", Arc::new(Time32SecondArray::from(vec![86_400])), InvalidRecord),
        ("TIMESTAMP(0)", Arc::new(TimestampSecondArray::from(vec![i64::MAX])), InvalidRecord),
        ("BYTES", Arc::new(BinaryArray::from_vec(vec![&vec![0; limits::ROW_BYTES]])), TooLarge),
        ("ARRAY<BOOLEAN>", one_list(Arc::new(truths)), TooLarge),
    ];
    for (data_type, array, code) in cases {
        assert_eq!(first_value(data_type, array).unwrap_err().code, code, "{data_type}");
    }
}

#[test]
fn a_mangled_row_converts_whenever_it_decodes() {
    let mut random = StdRng::seed_from_u64(2);
    for fields in every_type().chunks(3) {
        for row in random_rows(fields, 200, &mut random) {
            let row = mangle(&row, &mut random);
            let converted = from_rows(fields, &[&row], None);
            assert!(converted.is_ok() || decode_row(fields, &row).is_err(), "{}", hex::encode(&row));
        }
    }
}
