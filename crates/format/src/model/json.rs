//! Values and rows as JSON. Scalars that JSON lacks are strings in their standard text form.

use serde_json::{Map, Value as Json};

use super::text::{self, quote};
use super::{DataType, Field, Result, TypeKind, Value, bail, schema};

pub fn to_value(json: &Json, data_type: &DataType) -> Result<Value> {
    let value = match (json, &data_type.kind) {
        (Json::Null, _) => Value::Null,
        (Json::Bool(truth), _) => Value::Boolean(*truth),
        (Json::Number(number), _) if data_type.is_numeric() => return text::parse(number.as_str(), data_type),
        (Json::String(text), _) if !data_type.is_nested() => return text::parse(text, data_type),
        (Json::Array(items), TypeKind::Array(element)) => {
            Value::Array(items.iter().map(|item| to_value(item, element)).collect::<Result<_>>()?)
        }
        (Json::Object(entries), TypeKind::Map(key, value)) => {
            let entry = |(k, v): (&String, &Json)| Ok((text::parse(k, key)?, to_value(v, value)?));
            Value::Map(entries.iter().map(entry).collect::<Result<_>>()?)
        }
        (Json::Array(pairs), TypeKind::Map(key, value)) => {
            let entry = |pair: &Json| match pair.as_array().map(Vec::as_slice) {
                Some([k, v]) => Ok((to_value(k, key)?, to_value(v, value)?)),
                _ => bail!(InvalidRecord, "a MAP is an object, or an array of [key, value] pairs"),
            };
            Value::Map(pairs.iter().map(entry).collect::<Result<_>>()?)
        }
        (Json::Object(entries), TypeKind::Row(fields)) => {
            Value::Row(to_cells(entries, fields)?.into_iter().map(|cell| cell.unwrap_or(Value::Null)).collect())
        }
        _ => bail!(InvalidRecord, "expected {}, got {}", data_type.kind, describe(json)),
    };
    data_type.conform(&value)?;
    Ok(value)
}

fn describe(json: &Json) -> String {
    match json {
        Json::Array(_) => "an array".into(),
        Json::Object(_) => "an object".into(),
        Json::String(text) => format!("the text {}", quote(text)),
        other => format!("the number {other}"),
    }
}

/// One cell for each field; `None` where the object does not name it.
pub fn to_cells(object: &Map<String, Json>, fields: &[Field]) -> Result<Vec<Option<Value>>> {
    let (mut cells, find) = (vec![None; fields.len()], schema::finder(fields, object.len()));
    for (name, json) in object {
        let position = find(name)?;
        let value = to_value(json, &fields[position].data_type);
        cells[position] = Some(value.map_err(|e| e.context(format_args!("column {}", quote(name))))?);
    }
    Ok(cells)
}

pub fn from_value(value: &Value, kind: &TypeKind) -> Json {
    match (value, kind) {
        (Value::Null, _) => Json::Null,
        (Value::Boolean(truth), _) => Json::Bool(*truth),
        (Value::Int(number), _) => Json::from(*number),
        (Value::Float(number), _) if number.is_finite() => Json::from(*number),
        (Value::Double(number), _) if number.is_finite() => Json::from(*number),
        (Value::Array(items), TypeKind::Array(element)) => {
            items.iter().map(|item| from_value(item, &element.kind)).collect()
        }
        (Value::Map(entries), TypeKind::Map(key, value)) if !fits_an_object(entries, key) => entries
            .iter()
            .map(|(k, v)| Json::Array(vec![from_value(k, &key.kind), from_value(v, &value.kind)]))
            .collect(),
        (Value::Map(entries), TypeKind::Map(key, value)) => {
            entries.iter().map(|(k, v)| (text::format(k, &key.kind), from_value(v, &value.kind))).collect()
        }
        (Value::Row(values), TypeKind::Row(fields)) => from_row(values, fields),
        (Value::Array(_) | Value::Map(_) | Value::Row(_), _) => Json::Null,
        _ => Json::String(text::format(value, kind)),
    }
}

/// An object cannot hold nested keys, or one key twice.
fn fits_an_object(entries: &[(Value, Value)], key: &DataType) -> bool {
    let mut seen = std::collections::HashSet::new();
    !key.is_nested() && entries.iter().all(|(k, _)| seen.insert(text::format(k, &key.kind)))
}

pub fn from_row(values: &[Value], fields: &[Field]) -> Json {
    let cell = |(field, value): (&Field, _)| (field.name.clone(), from_value(value, &field.data_type.kind));
    fields.iter().zip(values).map(cell).collect()
}
