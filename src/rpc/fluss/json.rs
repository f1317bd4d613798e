//! Tables, schemas, types and databases in Fluss's JSON.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};

use crate::model::text::quote;
use crate::model::{DataType, Field, Result, Schema, Table, TableDescriptor, TypeKind, bail, error, limits};

type Properties = BTreeMap<String, String>;

/// Room for the most columns, each with a comment. Parsed JSON takes many times its size.
const JSON_BYTES_MAX: usize = 4 * limits::PROPERTY_BYTES;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct DatabaseJson {
    pub comment: Option<String>,
    pub custom_properties: Properties,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TableJson {
    schema: SchemaJson,
    comment: Option<String>,
    partition_key: Vec<String>,
    bucket_key: Vec<String>,
    bucket_count: Option<i64>,
    properties: Properties,
    custom_properties: Properties,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SchemaJson {
    columns: Vec<FieldJson>,
    primary_key: Vec<String>,
    auto_increment_column: Vec<String>,
}

#[derive(Deserialize)]
struct FieldJson {
    name: String,
    #[serde(alias = "field_type")]
    data_type: TypeJson,
    #[serde(alias = "description")]
    comment: Option<String>,
    agg_function: Option<AggregateJson>,
}

#[derive(Deserialize)]
struct AggregateJson {
    r#type: String,
    #[serde(default)]
    parameters: Properties,
}

#[derive(Deserialize)]
struct TypeJson {
    r#type: String,
    nullable: Option<bool>,
    length: Option<u32>,
    precision: Option<u8>,
    scale: Option<u8>,
    element_type: Option<Box<TypeJson>>,
    key_type: Option<Box<TypeJson>>,
    value_type: Option<Box<TypeJson>>,
    #[serde(default)]
    fields: Vec<FieldJson>,
}

pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    if json.len() > JSON_BYTES_MAX {
        bail!(TooLarge, "a definition may take at most 4 MiB");
    }
    serde_json::from_slice(json).map_err(|cause| error!(InvalidTable, "the definition cannot be read: {cause}"))
}

impl TypeJson {
    fn into_type(self) -> Result<DataType> {
        let lacks = |what| error!(InvalidTable, "the type {} lacks its {what}", quote(&self.r#type));
        let inner = |json: Option<Box<Self>>, what| json.ok_or_else(|| lacks(what))?.into_type().map(Box::new);
        let (length, precision) =
            (|| self.length.ok_or_else(|| lacks("length")), || self.precision.ok_or_else(|| lacks("precision")));
        let kind = match self.r#type.as_str() {
            "BOOLEAN" => TypeKind::Boolean,
            "TINYINT" => TypeKind::TinyInt,
            "SMALLINT" => TypeKind::SmallInt,
            "INTEGER" => TypeKind::Int,
            "BIGINT" => TypeKind::BigInt,
            "FLOAT" => TypeKind::Float,
            "DOUBLE" => TypeKind::Double,
            "STRING" => TypeKind::String,
            "BYTES" => TypeKind::Bytes,
            "DATE" => TypeKind::Date,
            "CHAR" => TypeKind::Char(length()?),
            "BINARY" => TypeKind::Binary(length()?),
            "DECIMAL" => TypeKind::Decimal { precision: precision()?, scale: self.scale.unwrap_or(0) },
            "TIME_WITHOUT_TIME_ZONE" => TypeKind::Time(precision()?),
            "TIMESTAMP_WITHOUT_TIME_ZONE" => TypeKind::Timestamp(precision()?),
            "TIMESTAMP_WITH_LOCAL_TIME_ZONE" => TypeKind::TimestampLtz(precision()?),
            "ARRAY" => TypeKind::Array(inner(self.element_type, "element type")?),
            "MAP" => TypeKind::Map(inner(self.key_type, "key type")?, inner(self.value_type, "value type")?),
            "ROW" => TypeKind::Row(self.fields.into_iter().map(FieldJson::into_field).collect::<Result<_>>()?),
            other => bail!(InvalidTable, "the type {} is not supported", quote(other)),
        };
        Ok(DataType { kind, nullable: self.nullable.unwrap_or(true) })
    }
}

impl FieldJson {
    fn into_field(self) -> Result<Field> {
        Ok(Field::new(self.name, self.data_type.into_type()?).with_comment(self.comment.unwrap_or_default()))
    }
}

pub fn parse_type(json: &[u8]) -> Result<DataType> {
    parse::<TypeJson>(json)?.into_type()
}

/// We keep a column's aggregate among the table's options.
pub fn aggregate_options(column: &str, function: &str, parameters: Properties) -> Properties {
    let function = function.to_lowercase();
    let parameters = parameters.into_iter().map(|(key, value)| (format!("fields.{column}.{function}.{key}"), value));
    parameters.chain([(format!("fields.{column}.agg"), function.clone())]).collect()
}

pub fn parse_table(json: &[u8]) -> Result<TableDescriptor> {
    let TableJson {
        mut schema,
        comment,
        partition_key,
        bucket_key,
        bucket_count,
        properties: mut options,
        custom_properties,
    } = parse(json)?;
    for column in &mut schema.columns {
        if let Some(AggregateJson { r#type, parameters }) = column.agg_function.take() {
            options.extend(aggregate_options(&column.name, &r#type, parameters));
        }
    }
    if schema.auto_increment_column.len() > 1 {
        bail!(InvalidTable, "a table can have only one auto-increment column");
    }
    if bucket_count.is_some_and(|count| count < 1) {
        bail!(InvalidTable, "the bucket count must be at least 1");
    }
    let columns = schema.columns.into_iter().map(FieldJson::into_field).collect::<Result<_>>()?;
    let mut descriptor = TableDescriptor::new(Schema::new(columns, schema.primary_key));
    descriptor.schema.auto_increment = schema.auto_increment_column.pop();
    descriptor.bucket_count = bucket_count.unwrap_or(0).try_into().unwrap_or(u32::MAX);
    descriptor.comment = comment.unwrap_or_default();
    descriptor.partition_key = partition_key;
    descriptor.bucket_key = bucket_key;
    descriptor.options = options;
    descriptor.custom_properties = custom_properties;
    Ok(descriptor)
}

/// Columns and the fields inside them are numbered together, depth first.
struct FieldIds(i32);

impl FieldIds {
    fn field(&mut self, field: &Field, [type_key, id_key, comment_key]: [&str; 3]) -> Json {
        self.0 += 1;
        let mut json = json!({"name": field.name, id_key: self.0});
        json[type_key] = self.data_type(&field.data_type);
        with_text(json, comment_key, &field.comment)
    }

    fn data_type(&mut self, data_type: &DataType) -> Json {
        let mut json = match &data_type.kind {
            TypeKind::Int => json!({"type": "INTEGER"}),
            TypeKind::Char(length) => json!({"type": "CHAR", "length": length}),
            TypeKind::Binary(length) => json!({"type": "BINARY", "length": length}),
            TypeKind::Decimal { precision, scale } => {
                json!({"type": "DECIMAL", "precision": precision, "scale": scale})
            }
            TypeKind::Time(digits) => json!({"type": "TIME_WITHOUT_TIME_ZONE", "precision": digits}),
            TypeKind::Timestamp(digits) => json!({"type": "TIMESTAMP_WITHOUT_TIME_ZONE", "precision": digits}),
            TypeKind::TimestampLtz(digits) => json!({"type": "TIMESTAMP_WITH_LOCAL_TIME_ZONE", "precision": digits}),
            TypeKind::Array(element) => json!({"type": "ARRAY", "element_type": self.data_type(element)}),
            TypeKind::Map(key, value) => {
                json!({"type": "MAP", "key_type": self.data_type(key), "value_type": self.data_type(value)})
            }
            TypeKind::Row(fields) => {
                let fields = fields.iter().map(|field| self.field(field, ["field_type", "field_id", "description"]));
                json!({"type": "ROW", "fields": Vec::from_iter(fields)})
            }
            plain => json!({"type": plain.to_string()}),
        };
        if !data_type.nullable {
            json["nullable"] = false.into();
        }
        json
    }
}

pub fn column_ids(columns: &[Field]) -> Vec<i32> {
    let mut ids = FieldIds(-1);
    let next = |column| {
        let own = ids.0 + 1;
        ids.field(column, ["data_type", "id", "comment"]);
        own
    };
    columns.iter().map(next).collect()
}

fn with_text(mut json: Json, key: &str, text: &str) -> Json {
    if !text.is_empty() {
        json[key] = text.into();
    }
    json
}

/// `columns` are those of one of the table's schemas.
pub fn schema(table: &Table, columns: &[Field]) -> Json {
    let (TableDescriptor { schema, options, .. }, mut ids) = (&table.descriptor, FieldIds(-1));
    let column = |column: &Field| {
        let mut json = ids.field(column, ["data_type", "id", "comment"]);
        if let Some(function) =
            options.get(&format!("fields.{}.agg", column.name)).map(|name| name.trim().to_lowercase())
        {
            json["agg_function"] = json!({"type": function});
            if let Some(delimiter) = options.get(&format!("fields.{}.{function}.delimiter", column.name)) {
                json["agg_function"]["parameters"] = json!({"delimiter": delimiter});
            }
        }
        json
    };
    let columns = Vec::from_iter(columns.iter().map(column));
    let mut json = json!({"version": 1, "columns": columns, "highest_field_id": ids.0});
    if !table.is_log() {
        json["primary_key"] = json!(schema.primary_key);
    }
    if let Some(column) = &schema.auto_increment {
        json["auto_increment_column"] = json!([column]);
    }
    json
}

pub fn table(table: &Table, properties: &Properties) -> Bytes {
    let TableDescriptor { partition_key, bucket_key, bucket_count, comment, custom_properties, .. } = &table.descriptor;
    let json = json!({
        "version": 1, "schema": schema(table, table.columns()), "partition_key": partition_key, "bucket_key": bucket_key,
        "bucket_count": bucket_count, "properties": properties, "custom_properties": custom_properties,
    });
    with_text(json, "comment", comment).to_string().into()
}

pub fn database(comment: &str, custom_properties: &Properties) -> Bytes {
    with_text(json!({"version": 1, "custom_properties": custom_properties}), "comment", comment).to_string().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_survives_the_round_trip_and_nested_fields_take_ids() {
        let columns = "id INT, at ROW<x DECIMAL(5, 2) NOT NULL COMMENT 'east', y ARRAY<ROW<z TIME(3)>>>, m MAP<CHAR(2), BYTES>, s STRING";
        let options = [("fields.s.agg", "listagg"), ("fields.s.listagg.delimiter", "; ")];
        let original = Table::example(columns, &["id"], &options).unwrap();
        assert_eq!(parse_table(&table(&original, &original.descriptor.options)).unwrap(), original.descriptor);
        let json = schema(&original, original.columns());
        assert_eq!((&json["columns"][2]["id"], &json["highest_field_id"]), (&json!(5), &json!(6)));
    }
}
