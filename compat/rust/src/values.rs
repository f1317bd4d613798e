//! Rows to and from their JSON spelling.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, Timelike};
use fluss::metadata::{DataType, DataTypes, RowType};
use fluss::row::{
    ArrayView, DataGetters, Date, Datum, Decimal, FlussMapWriter, GenericRow, InternalArray, InternalMap, Time,
    TimestampLtz, TimestampNtz,
};
use serde_json::{Map, Value as Json, json};

pub fn to_row(object: &Json, row_type: &RowType) -> Result<GenericRow<'static>> {
    let cells = row_type.fields().iter().map(|field| to_datum(&object[field.name()], field.data_type()));
    Ok(GenericRow::from_data(cells.collect::<Result<Vec<_>>>()?))
}

fn to_datum(json: &Json, data_type: &DataType) -> Result<Datum<'static>> {
    if json.is_null() {
        return Ok(Datum::Null);
    }
    // Map keys are strings whatever their type, so every scalar is read from its text.
    let text = json.as_str().map_or_else(|| json.to_string(), String::from);
    let instant = || -> Result<_> {
        let time = text.trim_end_matches('Z').parse::<NaiveDateTime>()?.and_utc();
        Ok((time.timestamp_millis(), (time.nanosecond() % 1_000_000) as i32))
    };
    Ok(match data_type {
        DataType::Boolean(_) => Datum::Bool(text.parse()?),
        DataType::TinyInt(_) => Datum::Int8(text.parse()?),
        DataType::SmallInt(_) => Datum::Int16(text.parse()?),
        DataType::Int(_) => Datum::Int32(text.parse()?),
        DataType::BigInt(_) => Datum::Int64(text.parse()?),
        DataType::Float(_) => Datum::Float32(text.parse::<f32>()?.into()),
        DataType::Double(_) => Datum::Float64(text.parse::<f64>()?.into()),
        DataType::Char(_) | DataType::String(_) => Datum::String(text.into()),
        DataType::Bytes(_) | DataType::Binary(_) => Datum::Blob(BASE64_STANDARD.decode(text)?.into()),
        DataType::Decimal(t) => Datum::Decimal(Decimal::from_big_decimal(text.parse()?, t.precision(), t.scale())?),
        DataType::Date(_) => Datum::Date(Date::new(text.parse::<NaiveDate>()?.to_epoch_days())),
        DataType::Time(_) => {
            Datum::Time(Time::new((text.parse::<NaiveTime>()? - NaiveTime::MIN).num_milliseconds() as i32))
        }
        DataType::Timestamp(_) => {
            let (millis, nanos) = instant()?;
            Datum::TimestampNtz(TimestampNtz::from_millis_nanos(millis, nanos)?)
        }
        DataType::TimestampLTz(_) => {
            let (millis, nanos) = instant()?;
            Datum::TimestampLtz(TimestampLtz::from_millis_nanos(millis, nanos)?)
        }
        DataType::Array(t) => {
            // The map writer is the client's only way to build an array from datums of any type.
            let items = json.as_array().context("expected an array")?;
            let mut writer = FlussMapWriter::new(items.len(), &DataTypes::int(), t.get_element_type());
            for (index, item) in (0..).zip(items) {
                writer.write_entry(Datum::Int32(index), to_datum(item, t.get_element_type())?)?;
            }
            Datum::Array(writer.complete()?.value_array().clone())
        }
        DataType::Map(t) => {
            let entries = json.as_object().context("expected an object")?;
            let mut writer = FlussMapWriter::new(entries.len(), t.key_type(), t.value_type());
            for (key, value) in entries {
                writer.write_entry(to_datum(&json!(key), t.key_type())?, to_datum(value, t.value_type())?)?;
            }
            Datum::Map(writer.complete()?)
        }
        DataType::Row(t) => Datum::Row(Box::new(to_row(json, t)?)),
    })
}

pub fn from_row(row: &dyn DataGetters, row_type: &RowType) -> Result<Json> {
    let fields = row_type.fields().iter().enumerate();
    let cells = fields.map(|(at, field)| Ok((field.name().to_string(), from_cell(row, at, field.data_type())?)));
    Ok(cells.collect::<Result<Map<_, _>>>()?.into())
}

fn from_array(array: &dyn InternalArray, element: &DataType) -> Result<Vec<Json>> {
    (0..array.size()).map(|at| from_cell(array, at, element)).collect()
}

fn from_cell(cells: &dyn DataGetters, at: usize, data_type: &DataType) -> Result<Json> {
    if cells.is_null_at(at)? {
        return Ok(Json::Null);
    }
    Ok(match data_type {
        DataType::Boolean(_) => cells.get_boolean(at)?.into(),
        DataType::TinyInt(_) => cells.get_byte(at)?.into(),
        DataType::SmallInt(_) => cells.get_short(at)?.into(),
        DataType::Int(_) => cells.get_int(at)?.into(),
        DataType::BigInt(_) => cells.get_long(at)?.into(),
        DataType::Float(_) => float(cells.get_float(at)?.into()),
        DataType::Double(_) => float(cells.get_double(at)?),
        DataType::Char(t) => cells.get_char(at, t.length() as usize)?.into(),
        DataType::String(_) => cells.get_string(at)?.into(),
        DataType::Bytes(_) => BASE64_STANDARD.encode(cells.get_bytes(at)?).into(),
        DataType::Binary(t) => BASE64_STANDARD.encode(cells.get_binary(at, t.length())?).into(),
        DataType::Decimal(t) => {
            let number = cells.get_decimal(at, t.precision() as usize, t.scale() as usize)?.to_big_decimal();
            number.with_scale(t.scale().into()).to_plain_string().into()
        }
        DataType::Date(_) => {
            date_time(i64::from(cells.get_date(at)?.get_inner()) * 86_400_000, 0)?.date().to_string().into()
        }
        DataType::Time(_) => date_time(cells.get_time(at)?.get_inner().into(), 0)?.time().to_string().into(),
        DataType::Timestamp(t) => {
            let time = cells.get_timestamp_ntz(at, t.precision())?;
            format!("{:?}", date_time(time.get_millisecond(), time.get_nano_of_millisecond())?).into()
        }
        DataType::TimestampLTz(t) => {
            let time = cells.get_timestamp_ltz(at, t.precision())?;
            format!("{:?}Z", date_time(time.get_epoch_millisecond(), time.get_nano_of_millisecond())?).into()
        }
        DataType::Array(t) => {
            match (cells.get_array(at)?, t.get_element_type()) {
                // Only this form of an array needs to be told the type of its rows.
                (ArrayView::Binary(array), DataType::Row(fields)) => (0..array.size())
                    .map(|at| {
                        if array.is_null_at(at) {
                            Ok(Json::Null)
                        } else {
                            from_row(&array.get_row(at, fields)?, fields)
                        }
                    })
                    .collect::<Result<_>>()?,
                (array, element) => from_array(&array, element)?.into(),
            }
        }
        DataType::Map(t) => {
            let map = cells.get_map(at)?;
            let keys = from_array(map.key_array(), t.key_type())?;
            let names = keys.iter().map(|key| key.as_str().map_or_else(|| key.to_string(), String::from));
            Map::from_iter(names.zip(from_array(map.value_array(), t.value_type())?)).into()
        }
        DataType::Row(t) => from_row(&cells.get_row(at)?, t)?,
    })
}

fn float(number: f64) -> Json {
    if number.is_finite() { number.into() } else { number.to_string().into() }
}

fn date_time(millis: i64, nanos: i32) -> Result<NaiveDateTime> {
    let time = DateTime::from_timestamp_millis(millis).context("a time out of range")?;
    Ok(time.naive_utc() + chrono::TimeDelta::nanoseconds(nanos.into()))
}
