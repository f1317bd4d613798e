//! The two passes over JSON Lines.

use std::collections::HashMap;

use serde_json::{Deserializer, Map, Value as Json};

use super::cell::{CellReader, Spelling, conformed, is_text};
use super::json_shape::{Context, ObjectShape, Shape};
use super::missing::Markers;
use super::profile::Presumption;
use super::source::Source;
use super::text_stream::{Line, TextStream, row_too_large};
use super::{Input, InputOptions, Reader, RowReader, Skip, Survey, names};
use crate::model::text::quote;
use crate::model::{DataType, Error, Field, Result, Schema, TypeKind, Value, bail, json, limits};

/// The top-level objects of a text: one a line, spread over lines, or in one array.
struct Objects {
    text: TextStream,
    in_array: bool,
    /// Of one object's text.
    bytes_max: usize,
    /// The line on which the last object starts.
    line: u64,
}

impl Objects {
    fn open(source: &Source, options: &InputOptions) -> Result<Self> {
        // An export's rows are known to fit, and JSON takes up to six characters for a byte.
        let bytes_max = limits::ROW_BYTES * if options.is_exported { 8 } else { 1 };
        Ok(Self { text: source.text(options)?, in_array: false, bytes_max, line: 0 })
    }

    /// serde_json finds where an object ends, but cannot hand out the items of an array one by one.
    fn read(&mut self) -> Result<Option<Map<String, Json>>> {
        loop {
            self.line = self.text.line;
            let (line, text) = (self.line, self.text.peek()?);
            match text.chars().next() {
                None if self.in_array => bail!(InvalidRecord, "line {line}: the file ends before its array is closed"),
                None => return Ok(None),
                Some('{') => return self.read_object().map(Some).map_err(|e| e.context(format_args!("line {line}"))),
                Some(c) if c.is_whitespace() || matches!(c, ',' | '\u{feff}') => self.text.consume(c.len_utf8()),
                Some(c) if c == if self.in_array { ']' } else { '[' } => {
                    self.in_array = !self.in_array;
                    self.text.consume(1);
                }
                Some(_) => {
                    let rest = quote(text.lines().next().unwrap_or_default());
                    bail!(InvalidRecord, "line {line}: expected a JSON object, found {rest}");
                }
            }
        }
    }

    fn read_object(&mut self) -> Result<Map<String, Json>> {
        loop {
            let text = self.text.peek()?;
            let mut stream = Deserializer::from_str(text).into_iter();
            match (stream.next(), stream.byte_offset(), text.len()) {
                (Some(Ok(object)), length, _) if length <= self.bytes_max => {
                    self.text.consume(length);
                    return Ok(object);
                }
                (Some(Err(error)), ..) if !error.is_eof() => {
                    bail!(InvalidRecord, "invalid JSON: {error} of the object")
                }
                (.., length) if length > self.bytes_max => return Err(row_too_large()),
                _ if self.text.extend()? => {}
                _ => bail!(InvalidRecord, "the JSON object is never closed"),
            }
        }
    }
}

#[derive(Default)]
pub(super) struct JsonFiles {
    top: ObjectShape,
    rows: u64,
    shapes: usize,
}

fn column_names(object: &ObjectShape) -> Vec<String> {
    object.members.iter().map(|member| &member.key).enumerate().map(names::of_field).collect()
}

impl Survey for JsonFiles {
    fn add(&mut self, source: &Source, options: &InputOptions, _: &[String], skip: Skip) -> Result<()> {
        let mut objects = Objects::open(source, options)?;
        skip(1..objects.text.line, "above the objects");
        let line = Line { file: source.name.clone(), number: 0 };
        let mut context = Context { options, line, shapes: &mut self.shapes };
        while let Some(object) = objects.read()? {
            context.line.number = objects.line;
            self.top.add(&object, &mut context);
            self.rows += 1;
            if self.top.overflowed {
                let limit =
                    format!("{} columns, with names of at most {} characters", limits::COLUMNS, limits::NAME_CHARS);
                bail!(TooLarge, "line {}: a table has at most {limit}", objects.line);
            }
        }
        Ok(())
    }

    fn infer(&self, Input { sources, options, .. }: &Input, key: &[String]) -> Result<Vec<Field>> {
        if self.top.members.is_empty() {
            bail!(InvalidRecord, "the file has no values to infer the columns from");
        }
        let names = column_names(&self.top);
        let mut fields = Vec::new();
        for ((name, member), is_key) in names.iter().zip(&self.top.members).zip(names::key_flags(&names, key)) {
            for source in sources.iter().filter(|_| is_key && member.shape.count < self.rows) {
                let mut objects = Objects::open(source, options)?;
                while let Some(object) = objects.read()? {
                    if object.get(&member.key).is_none_or(Json::is_null) {
                        let line = Line { file: source.name.clone(), number: objects.line };
                        bail!(InvalidRecord, "{line}, column {}: the key is missing", quote(name));
                    }
                }
            }
            fields.push(Field::new(name, member.shape.kind(name, is_key, 0, options)?));
        }
        Ok(fields)
    }

    fn rows<'a>(&'a self, input: &'a Input, part: usize, schema: &Schema) -> Result<(Reader<'a>, Vec<usize>)> {
        let (columns, options) = (names::required_columns(schema), &input.options);
        let plan = ObjectPlan::new(&self.top, if self.rows == 0 { &[] } else { &columns }, "", options)?;
        let mut counts = vec![0; columns.len()];
        for (key, (position, _)) in &plan.members {
            counts[*position] += self.top.members[self.top.positions[key]].count;
        }
        let own_columns = counts.iter().any(|count| (1..self.rows).contains(count)).then(Vec::new);
        let objects = Objects::open(&input.sources[part], options)?;
        let reader = JsonRows { objects, plan, own_columns, cells: CellReader::new(options) };
        Ok((Box::new(reader), (0..counts.len()).filter(|at| counts[*at] >= self.rows).collect()))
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
        if options.is_exported {
            return Ok(Self {
                data_type: data_type.clone(),
                spelling: Spelling::given(options),
                element: None,
                object: None,
            });
        }
        let spelling = shape.strings.spelling(path, &data_type.kind, Presumption::JSON, options)?;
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
            _ if cells.options.is_exported => json::to_value(json, data_type),
            (Json::Null, ..) => conformed(Value::Null, data_type),
            (Json::String(text), ..) if data_type.nullable && Markers::of(text, cells.options) == Markers::GIVEN => {
                Ok(Value::Null)
            }
            (Json::String(text), ..) => cells.read_string(text, data_type, self.spelling),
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
                return Err(names::extra_column(&path, fields).context(&member.first_line));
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
    objects: Objects,
    plan: ObjectPlan,
    own_columns: Option<Vec<usize>>,
    cells: CellReader<'a>,
}

impl RowReader for JsonRows<'_> {
    fn read(&mut self, row: &mut [Value]) -> Result<bool> {
        let Some(object) = self.objects.read()? else { return Ok(false) };
        if let Some(columns) = &mut self.own_columns {
            *columns = object.keys().filter_map(|key| Some(self.plan.members.get(key)?.0)).collect();
        }
        let read = self.plan.read(&object, row, "column", &mut self.cells);
        read.map(|()| true).map_err(|error| Error::new(error.code, format!("{}, {}", self.place(), error.message)))
    }

    fn place(&self) -> String {
        format!("line {}", self.objects.line)
    }

    fn own_columns(&self) -> Option<&[usize]> {
        self.own_columns.as_deref()
    }
}
