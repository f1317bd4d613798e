//! The two passes over JSON Lines.

use std::collections::HashMap;

use serde_json::{Map, Value as Json};

use super::cell::{CellReader, Spelling, conformed, is_text};
use super::json_objects::JsonObjects;
use super::json_shape::{Context, Member, ObjectShape, POINTS_ARE_DECIMAL, Shape};
use super::missing::Markers;
use super::source::Source;
use super::{InputOptions, RowReader, Rows, Survey, names};
use crate::model::text::quote;
use crate::model::{DataType, Error, Field, Result, Schema, TypeKind, Value, bail, json, limits};

pub(super) struct JsonFile {
    top: ObjectShape,
    rows: u64,
}

impl JsonFile {
    pub fn survey(source: &Source, options: &InputOptions) -> Result<Self> {
        let mut objects = JsonObjects::new(source.text(options)?);
        let mut file = Self { top: ObjectShape::default(), rows: 0 };
        let mut context = Context { options, line: 0, shapes: 0 };
        while let Some(object) = objects.read()? {
            context.line = objects.line;
            file.top.add(&object, &mut context);
            file.rows += 1;
            if file.top.overflowed {
                bail!(
                    TooLarge,
                    "line {}: a table has at most {} columns, with names of at most {} characters",
                    objects.line,
                    limits::COLUMNS,
                    limits::NAME_CHARS
                );
            }
        }
        Ok(file)
    }
}

fn column_names(object: &ObjectShape) -> Vec<String> {
    let name = |(at, member): (_, &Member)| match names::clean(&member.key) {
        name if name.is_empty() => names::numbered(at),
        name => name,
    };
    object.members.iter().enumerate().map(name).collect()
}

impl Survey for JsonFile {
    fn infer(&self, source: &Source, options: &InputOptions, key: &[String]) -> Result<Vec<Field>> {
        if self.top.members.is_empty() {
            bail!(InvalidRecord, "the file has no values to infer the columns from");
        }
        let names = column_names(&self.top);
        let mut fields = Vec::new();
        for ((name, member), is_key) in names.iter().zip(&self.top.members).zip(names::key_flags(&names, key)) {
            if is_key && member.shape.count < self.rows {
                let mut objects = JsonObjects::new(source.text(options)?);
                while objects.read()?.is_some_and(|object| object.get(&member.key).is_some_and(|key| !key.is_null())) {}
                bail!(InvalidRecord, "line {}, column {}: the key is missing", objects.line, quote(name));
            }
            fields.push(Field::new(name, member.shape.kind(name, is_key, 0, options)?));
        }
        Ok(fields)
    }

    fn rows<'a>(&'a self, source: &Source, options: &'a InputOptions, schema: &Schema) -> Result<Rows<'a>> {
        let columns = names::required_columns(schema);
        let plan = ObjectPlan::new(&self.top, if self.rows == 0 { &[] } else { &columns }, "", options)?;
        let reader =
            JsonRows { objects: JsonObjects::new(source.text(options)?), plan, cells: CellReader::new(options) };
        Ok(Rows::new(reader, schema, 0..columns.len()))
    }
}

/// How the values at one place become values of a type.
struct Plan {
    data_type: DataType,
    spelling: Spelling,
    element: Option<Box<Plan>>,
    object: Option<ObjectPlan>,
}

struct ObjectPlan {
    /// By key. Several keys may spell one field's name.
    members: HashMap<String, (usize, Plan)>,
    required: Vec<(usize, String)>,
}

impl Plan {
    fn new(shape: &Shape, data_type: &DataType, path: &str, options: &InputOptions) -> Result<Self> {
        let spelling = shape.strings.spelling(path, &data_type.kind, POINTS_ARE_DECIMAL, options)?;
        let mut plan = Self { data_type: data_type.clone(), spelling, element: None, object: None };
        match (&data_type.kind, &shape.element, &shape.object) {
            (TypeKind::Array(element), Some(shape), _) => {
                plan.element = Some(Box::new(Self::new(shape, element, path, options)?));
            }
            (TypeKind::Row(fields), _, Some(shape)) if !shape.overflowed => {
                plan.object = Some(ObjectPlan::new(shape, fields, &format!("{path}."), options)?);
            }
            _ => {}
        }
        Ok(plan)
    }

    fn read(&self, json: &Json, cells: &mut CellReader) -> Result<Value> {
        let data_type = &self.data_type;
        match (json, &data_type.kind, &self.element, &self.object) {
            (Json::Null, ..) => conformed(Value::Null, data_type),
            (Json::String(text), ..) if data_type.nullable && Markers::of(text, cells.options) == Markers::GIVEN => {
                Ok(Value::Null)
            }
            (Json::String(text), ..) => cells.read(text, data_type, self.spelling),
            (Json::Array(items), _, Some(element), _) => {
                items.iter().map(|item| element.read(item, cells)).collect::<Result<_>>().map(Value::Array)
            }
            (Json::Object(entries), TypeKind::Row(fields), _, Some(object)) => {
                let mut values = vec![Value::Null; fields.len()];
                object.read(entries, &mut values, "field", cells).map(|()| Value::Row(values))
            }
            (_, kind, ..) if is_text(kind) => conformed(Value::String(json.to_string()), data_type),
            (Json::Number(number), TypeKind::Boolean, ..) => cells.read(number.as_str(), data_type, self.spelling),
            _ => json::to_value(json, data_type),
        }
    }
}

impl ObjectPlan {
    fn new(shape: &ObjectShape, fields: &[Field], prefix: &str, options: &InputOptions) -> Result<Self> {
        let names = column_names(shape);
        let mut members = HashMap::new();
        for (name, member) in names.iter().zip(&shape.members) {
            let path = format!("{prefix}{name}");
            if let Some(position) = names::find_column(fields, name) {
                let plan = Plan::new(&member.shape, &fields[position].data_type, &path, options)?;
                members.insert(member.key.clone(), (position, plan));
            } else if !options.ignore_extra_columns {
                return Err(names::extra_column(&path, fields).context(format_args!("line {}", member.first_line)));
            }
        }
        let required = fields.iter().enumerate().filter(|(_, field)| !field.data_type.nullable);
        let required: Vec<_> = required.map(|(position, field)| (position, field.name.clone())).collect();
        if let Some((_, name)) = required.iter().find(|(at, _)| members.values().all(|(position, _)| position != at)) {
            return Err(names::lacking_column(&format!("{prefix}{name}"), &names));
        }
        Ok(Self { members, required })
    }

    fn read(&self, entries: &Map<String, Json>, row: &mut [Value], noun: &str, cells: &mut CellReader) -> Result<()> {
        for (key, json) in entries {
            let Some((position, plan)) = self.members.get(key) else { continue };
            if !row[*position].is_null() {
                bail!(InvalidRecord, "{noun} {}: the object has this name twice, in different spellings", quote(key));
            }
            row[*position] = plan.read(json, cells).map_err(|e| e.context(format_args!("{noun} {}", quote(key))))?;
        }
        match self.required.iter().find(|(position, _)| row[*position].is_null()) {
            Some((_, name)) => bail!(InvalidRecord, "{noun} {}: it is missing, and cannot be null", quote(name)),
            None => Ok(()),
        }
    }
}

struct JsonRows<'a> {
    objects: JsonObjects,
    plan: ObjectPlan,
    cells: CellReader<'a>,
}

impl RowReader for JsonRows<'_> {
    fn read(&mut self, row: &mut [Value]) -> Result<bool> {
        let Some(object) = self.objects.read()? else { return Ok(false) };
        let read = self.plan.read(&object, row, "column", &mut self.cells);
        read.map(|()| true).map_err(|error| Error::new(error.code, format!("{}, {}", self.place(), error.message)))
    }

    fn place(&self) -> String {
        format!("line {}", self.objects.line)
    }
}
