//! Rows and values to and from their typed proto form.

use crate::model::text::{self, quote};
use crate::model::{DataType, Field, Result, Table, TypeKind, Value, bail, finder, position};
use crate::proto::{self, value::Kind};
use crate::record::{Comparison, Operator};

/// One cell for each field; `None` where the row does not name it.
pub fn to_cells(row: proto::Row, fields: &[Field]) -> Result<Vec<Option<Value>>> {
    let (mut cells, find) = (vec![None; fields.len()], finder(fields, row.values.len()));
    for (name, value) in row.values {
        let column = find(&name)?;
        cells[column] = Some(
            to_value(value, &fields[column].data_type)
                .map_err(|e| e.context(format_args!("column {}", quote(&name))))?,
        );
    }
    Ok(cells)
}

pub fn to_comparisons(comparisons: Vec<proto::Comparison>, fields: &[Field]) -> Result<Vec<Comparison>> {
    let convert = |proto::Comparison { column, operator, value }| {
        let value = to_value(value.unwrap_or_default(), &fields[position(fields, &column)?].data_type);
        let value = value.map_err(|e| e.context(format_args!("column {}", quote(&column))))?;
        Ok(Comparison { column, operator: Operator::from_number(operator)?, value })
    };
    comparisons.into_iter().map(convert).collect()
}

pub fn to_key(table: &Table, columns: &[usize], row: proto::Row) -> Result<Vec<Value>> {
    table.pick_key(columns, to_cells(row, table.columns())?)
}

fn to_value(value: proto::Value, data_type: &DataType) -> Result<Value> {
    use TypeKind as T;
    let Some(kind) = value.kind else { bail!(InvalidRecord, "the value has no kind; use null_value for null") };
    Ok(match (kind, &data_type.kind) {
        (Kind::NullValue(_), _) => Value::Null,
        (Kind::BoolValue(truth), _) => truth.into(),
        (Kind::IntValue(number), _) => number.into(),
        (Kind::DoubleValue(number), _) => number.into(),
        (Kind::StringValue(text), _) => text.into(),
        (Kind::BytesValue(bytes), _) => Value::Bytes(bytes.into()),
        (Kind::DecimalValue(text), _) if data_type.is_numeric() => text::parse(&text, data_type)?,
        (Kind::DateValue(text), T::Date)
        | (Kind::TimeValue(text), T::Time(_))
        | (Kind::TimestampValue(text), T::Timestamp(_) | T::TimestampLtz(_)) => text::parse(&text, data_type)?,
        (Kind::ArrayValue(array), T::Array(element)) => {
            Value::Array(array.items.into_iter().map(|item| to_value(item, element)).collect::<Result<_>>()?)
        }
        (Kind::MapValue(map), T::Map(key, value)) => {
            let entry = |entry: proto::value::map::Entry| {
                Ok((to_value(entry.key.unwrap_or_default(), key)?, to_value(entry.value.unwrap_or_default(), value)?))
            };
            Value::Map(map.entries.into_iter().map(entry).collect::<Result<_>>()?)
        }
        (Kind::RowValue(row), T::Row(fields)) => {
            Value::Row(to_cells(row, fields)?.into_iter().map(|cell| cell.unwrap_or(Value::Null)).collect())
        }
        (_, expected) => bail!(InvalidRecord, "expected {expected}, got another kind of value"),
    })
}

pub fn from_row(values: Vec<Value>, fields: &[Field]) -> proto::Row {
    proto::Row {
        values: fields
            .iter()
            .zip(values)
            .map(|(field, value)| (field.name.clone(), from_value(value, &field.data_type.kind)))
            .collect(),
    }
}

fn from_value(value: Value, kind: &TypeKind) -> proto::Value {
    let kind = match (value, kind) {
        (Value::Boolean(truth), _) => Kind::BoolValue(truth),
        (Value::Int(number), _) => Kind::IntValue(number),
        (Value::Float(number), _) => Kind::DoubleValue(number.into()),
        (Value::Double(number), _) => Kind::DoubleValue(number),
        (Value::String(text), _) => Kind::StringValue(text),
        (Value::Bytes(bytes), _) => Kind::BytesValue(bytes.into()),
        (value @ Value::Decimal { .. }, _) => Kind::DecimalValue(text::format(&value, kind)),
        (value @ Value::Date(_), _) => Kind::DateValue(text::format(&value, kind)),
        (value @ Value::Time(_), _) => Kind::TimeValue(text::format(&value, kind)),
        (value @ Value::Timestamp { .. }, _) => Kind::TimestampValue(text::format(&value, kind)),
        (Value::Array(items), TypeKind::Array(element)) => Kind::ArrayValue(proto::value::Array {
            items: items.into_iter().map(|item| from_value(item, &element.kind)).collect(),
        }),
        (Value::Map(entries), TypeKind::Map(key, value)) => {
            let entry = |(k, v)| proto::value::map::Entry {
                key: Some(from_value(k, &key.kind)),
                value: Some(from_value(v, &value.kind)),
            };
            Kind::MapValue(proto::value::Map { entries: entries.into_iter().map(entry).collect() })
        }
        (Value::Row(values), TypeKind::Row(fields)) => Kind::RowValue(from_row(values, fields)),
        _ => Kind::NullValue(true),
    };
    proto::Value { kind: Some(kind) }
}
