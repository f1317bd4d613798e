use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{
    ArrayRef, BinaryArray, BooleanArray, Decimal128Array, Int32Array, LargeStringArray, ListArray, MapArray,
    RecordBatch, StringArray, StructArray, Time32MillisecondArray, Time32SecondArray, Time64MicrosecondArray,
    Time64NanosecondArray, TimestampMicrosecondArray, TimestampSecondArray,
};
use arrow_buffer::{BooleanBuffer, OffsetBuffer};
use arrow_cast::display::array_value_to_string;
use arrow_schema::Field as ArrowField;
use rand::SeedableRng;
use rand::rngs::StdRng;

use super::samples::{borrowed, every_type, mangle, random_rows, row_of};
use super::*;
use crate::model::{ErrorCode, Field, Value, limits, text};
use crate::record::{Cells, decode_row};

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

/// The type alone, and in each place of each collection, with a value that has the given one there.
fn nestings(data_type: &str, value: &Value) -> Vec<(Vec<Field>, Value)> {
    let nested = [
        (data_type.to_owned(), value.clone()),
        (format!("ARRAY<{data_type}>"), Value::Array(vec![Value::Null, value.clone()])),
        (format!("MAP<{data_type}, INT>"), Value::Map(vec![(value.clone(), 1.into())])),
        (format!("MAP<INT, {data_type}>"), Value::Map(vec![(1.into(), value.clone())])),
        (format!("ARRAY<ROW<t {data_type}>>"), Value::Array(vec![Value::Row(vec![value.clone()])])),
    ];
    nested
        .into_iter()
        .map(|(data_type, value)| (Field::parse_list(&format!("c {data_type}")).unwrap(), value))
        .collect()
}

#[test]
fn a_timestamp_outside_the_range_of_arrow_is_an_error() {
    for data_type in ["TIMESTAMP(7)", "TIMESTAMP(9)", "TIMESTAMP_LTZ(9)"] {
        for shown in ["9999-12-31T00:00:00", "2262-04-12T00:00:00", "1677-09-21T00:00:00"] {
            for (fields, value) in nestings(data_type, &text::parse(shown, &data_type.parse().unwrap()).unwrap()) {
                let row = row_of(&fields, &[value]);
                Cells::default().check(&fields, &row).unwrap();
                let error = from_rows(&fields, &[&row], None).unwrap_err();
                assert!(error.message.contains(shown) && error.message.contains("column \"c\""), "{error}");
                from_rows(&fields, &[&row], Some(&[])).unwrap();
            }
        }
    }
    let fields = Field::parse_list("c TIMESTAMP(9)").unwrap();
    for edge in ["2262-04-11T23:47:16.854775807", "1677-09-21T00:12:43.145224192"] {
        let row = row_of(&fields, &[edge.into()]);
        assert_eq!(rows_of(&fields, &from_rows(&fields, &[&row], None).unwrap()).unwrap(), [row]);
    }
}

#[test]
fn a_row_whose_time_arrow_would_change_is_refused_but_stays_readable_if_stored() {
    let instant = |millis, nanos| Value::Timestamp { millis, nanos };
    // The second type encodes as the first does, and lets the value through.
    for (data_type, finer, value) in [
        ("TIME(0)", "TIME(3)", Value::Time(1999)),
        ("TIMESTAMP(0)", "TIMESTAMP(3)", instant(-1, 0)),
        ("TIMESTAMP_LTZ(0)", "TIMESTAMP_LTZ(3)", instant(1500, 0)),
        ("TIMESTAMP(6)", "TIMESTAMP(9)", instant(0, 1)),
        ("TIMESTAMP_LTZ(4)", "TIMESTAMP_LTZ(9)", instant(0, 999_999)),
    ] {
        for ((fields, value), (written, _)) in nestings(data_type, &value).into_iter().zip(nestings(finer, &value)) {
            let row = row_of(&written, std::slice::from_ref(&value));
            let error = Cells::default().check(&fields, &row).unwrap_err();
            assert!(error.message.ends_with(&format!("does not fit {data_type}")), "{error}");
            assert_eq!(decode_row(&fields, &row).unwrap(), [value]);
            from_rows(&fields, &[&row], None).unwrap();
        }
    }
    for (fields, value) in nestings("TIMESTAMP(6)", &instant(i64::MAX, 0)) {
        let row = row_of(&fields, &[value]);
        assert_eq!(Cells::default().check(&fields, &row).unwrap_err().code, ErrorCode::InvalidRecord);
        assert_eq!(from_rows(&fields, &[&row], None).unwrap_err().code, ErrorCode::InvalidRecord);
    }
}

#[test]
fn part_of_a_millisecond_that_a_row_cannot_hold_is_refused() {
    let micros = || Arc::new(Time64MicrosecondArray::from(vec![123_456]));
    let in_row = StructArray::try_from(vec![("t", micros() as ArrayRef)]).unwrap();
    let cases: [(_, ArrayRef); 6] = [
        ("TIME(6)", micros()),
        ("TIME(9)", Arc::new(Time64NanosecondArray::from(vec![1]))),
        ("TIMESTAMP(3)", Arc::new(TimestampMicrosecondArray::from(vec![-1]))),
        ("ARRAY<TIME(6)>", one_list(micros())),
        ("ARRAY<ROW<t TIME(6)>>", one_list(Arc::new(in_row))),
        ("MAP<STRING, TIME(6)>", Arc::new(MapArray::new_from_strings(["k"].into_iter(), &*micros(), &[0, 1]).unwrap())),
    ];
    for (data_type, array) in cases {
        let error = first_value(data_type, array).unwrap_err();
        assert!(error.message.contains("holds whole milliseconds"), "{data_type}: {error}");
    }

    let fields = Field::parse_list("c TIME(6)").unwrap();
    let stored = RecordBatch::try_from_iter([("c", micros() as ArrayRef)]).unwrap();
    let mut values = Vec::new();
    stored_to_rows(&fields, &stored, |row| decode_row(&fields, row).map(|row| values.extend(row))).unwrap();
    assert_eq!(values, [Value::Time(123)]);
}

#[test]
fn other_units_and_child_names_are_accepted() {
    let micros = || Arc::new(TimestampMicrosecondArray::from(vec![-1]).with_timezone("+02:00"));
    let list = ListArray::from_iter_primitive::<Int32Type, _, _>([Some([Some(1), None])]);
    let cases: [(_, ArrayRef, _); 6] = [
        ("TIME(0)", Arc::new(Time32MillisecondArray::from(vec![2000])), Value::Time(2000)),
        ("TIMESTAMP(9)", micros(), Value::Timestamp { millis: -1, nanos: 999_000 }),
        (
            "TIMESTAMP_LTZ(3)",
            Arc::new(TimestampMicrosecondArray::from(vec![-1000])),
            Value::Timestamp { millis: -1, nanos: 0 },
        ),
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
            let excused =
                |error: Error| error.message.contains("outside the range") || decode_row(fields, &row).is_err();
            assert!(converted.err().is_none_or(excused), "{}", hex::encode(&row));
        }
    }
}
