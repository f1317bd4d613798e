//! Our tables as Paimon schemas.

use paimon::spec::{self, DataField, TableSchema};
use serde_json::json;

use super::store::Store;
use super::{columns, failure, keys};
use crate::model::text::quote;
use crate::model::{DataType, Field, Result, Table, TypeKind, bail};
use crate::runtime::now_ms;

/// Paimon's own columns, and the one that we add to some files.
const RESERVED_NAMES: [&str; 6] = [columns::SEQUENCE, columns::KIND, columns::EXACT, "_LEVEL", "_ROW_ID", "rowkind"];
/// An option of the Paimon table.
const OWNER: &str = "tabletd.table-id";
/// With `=` and the longest partition value, this fills a file system's 255 bytes.
const PARTITION_COLUMN_BYTES: usize = 54;

/// Refuses a table that the lake cannot hold faithfully.
pub fn check_table(table: &Table) -> Result<()> {
    for (column, field) in table.columns().iter().enumerate() {
        if let Some(reason) = obstacle(table, column, field) {
            bail!(InvalidConfig, "the lake cannot hold column {}: {reason}", quote(&field.name));
        }
    }
    Ok(())
}

fn obstacle(table: &Table, column: usize, Field { name, data_type, .. }: &Field) -> Option<&'static str> {
    use TypeKind as T;
    let (in_key, partitions) = (table.primary_key.contains(&column), table.partition_key.contains(&column));
    let in_option = !table.is_log() && table.bucket_key != table.stored_key && table.bucket_key.contains(&column);
    Some(match data_type.kind {
        _ if RESERVED_NAMES.contains(&name.as_str()) || name.starts_with(columns::KEY_PREFIX) => "its name is reserved",
        T::Float | T::Double if in_key => "Paimon's readers disagree on how FLOAT and DOUBLE keys compare",
        _ if is_finer_than_micros(&data_type.kind) => {
            "a timestamp can have at most 6 digits, as pypaimon drops the rest"
        }
        T::Bytes | T::Binary(_) if partitions => "Paimon has no directory name for a binary partition",
        _ if partitions && keys::escape(name).len() > PARTITION_COLUMN_BYTES => {
            "its name is too long for a partition directory"
        }
        _ if in_option && (name.contains(',') || name.trim() != name) => {
            "the name of a bucket key column cannot have a comma or outer spaces"
        }
        _ => return None,
    })
}

fn is_finer_than_micros(kind: &TypeKind) -> bool {
    match kind {
        TypeKind::Timestamp(digits) | TypeKind::TimestampLtz(digits) => *digits > 6,
        TypeKind::Array(element) => is_finer_than_micros(&element.kind),
        TypeKind::Map(key, value) => is_finer_than_micros(&key.kind) || is_finer_than_micros(&value.kind),
        TypeKind::Row(fields) => fields.iter().any(|field| is_finer_than_micros(&field.data_type.kind)),
        _ => false,
    }
}

/// The id of the lake's schema for this table, which is written if it is missing.
pub async fn ensure(store: &Store) -> Result<i64> {
    let fields = paimon_fields(&store.table)?;
    let mut id = store.list_numbered("schema").await?.last().copied().unwrap_or(0);
    loop {
        let path = format!("schema/schema-{id}");
        let Some(stored) = store.read_json::<TableSchema>(&path).await? else {
            if store.create_json(&path, &schema_file(&store.table, id, &fields)).await? {
                return Ok(id as i64);
            }
            bail!(Storage, "another committer is writing {path}");
        };
        let same = |(a, b): (&DataField, &DataField)| a.name() == b.name() && a.data_type() == b.data_type();
        let has_count = stored.options().get("bucket") == Some(&bucket_count(&store.table).to_string());
        let is_own = stored.options().get(OWNER) == owner(&store.table).as_ref();
        if !is_own || !stored.fields().iter().zip(&fields).all(same) || !(has_count || store.table.is_partitioned()) {
            bail!(Storage, "{} holds a different table", super::path(&store.table));
        }
        if stored.fields().len() > fields.len() {
            bail!(Storage, "it has columns of {} that this server does not know yet", store.table.path);
        }
        if stored.fields().len() == fields.len() && has_count {
            return Ok(id as i64);
        }
        id += 1;
    }
}

/// A log table's lake has no buckets, and keeps its files under the number 0.
pub fn bucket_count(table: &Table) -> i32 {
    if table.is_log() { -1 } else { table.descriptor.bucket_count as i32 }
}

/// Gives the table at `store` a schema of the one at `source`.
pub async fn copy(source: &Store, store: &Store, id: i64) -> Result<()> {
    let path = format!("schema/schema-{id}");
    let Some(mut schema) = source.read_json::<serde_json::Value>(&path).await? else {
        bail!(Damaged, "{} has lost {path}", super::path(&source.table));
    };
    if let Some((options, owner)) = schema["options"].as_object_mut().zip(owner(&store.table)) {
        options.insert(OWNER.into(), owner.into());
    }
    store.create_json(&path, &schema).await.map(drop)
}

/// The lakes of release 0.1 have it in their names instead.
fn owner(table: &Table) -> Option<String> {
    table.history.lake.as_ref().map(|_| table.stored_id().to_string())
}

fn schema_file(table: &Table, id: u64, fields: &[DataField]) -> serde_json::Value {
    let descriptor = &table.descriptor;
    let mut options = json!({"bucket": bucket_count(table).to_string(), "file.format": "parquet"});
    if let Some(owner) = owner(table) {
        options[OWNER] = owner.into();
    }
    if !table.is_log() && table.bucket_key != table.stored_key {
        options["bucket-key"] = descriptor.bucket_key.join(",").into();
    }
    json!({
        "version": TableSchema::CURRENT_VERSION,
        "id": id,
        "fields": fields,
        "highestFieldId": TableSchema::current_highest_field_id(fields),
        "partitionKeys": descriptor.partition_key,
        "primaryKeys": descriptor.schema.primary_key,
        "options": options,
        "comment": descriptor.comment,
        "timeMillis": now_ms(),
    })
}

/// Only key columns are NOT NULL, as the row of a delete may hold nothing else.
pub fn relaxed_columns(table: &Table) -> Vec<Field> {
    let mut fields = table.columns().to_vec();
    for (column, field) in fields.iter_mut().enumerate() {
        field.data_type.nullable = !table.primary_key.contains(&column);
    }
    fields
}

/// Ids follow the order of declaration, so an added column changes none.
pub fn paimon_fields(table: &Table) -> Result<Vec<DataField>> {
    numbered(&relaxed_columns(table), &mut 0).map_err(failure)
}

fn numbered(fields: &[Field], next_id: &mut i32) -> paimon::Result<Vec<DataField>> {
    let convert = |field: &Field| {
        let id = *next_id;
        *next_id += 1;
        let comment = Some(field.comment.clone()).filter(|comment| !comment.is_empty());
        Ok(DataField::new(id, field.name.clone(), paimon_type(&field.data_type, next_id)?).with_description(comment))
    };
    fields.iter().map(convert).collect()
}

pub fn paimon_type(data_type: &DataType, next_id: &mut i32) -> paimon::Result<spec::DataType> {
    use TypeKind as T;
    use spec::DataType as P;
    let nullable = data_type.nullable;
    // Release 0.1.0 let milliseconds into a column of whole seconds, and those tell keys apart.
    let kept = |digits: u8| if digits == 0 { 3 } else { u32::from(digits) };
    let text = |length| spec::VarCharType::with_nullable(nullable, length).map(P::VarChar);
    Ok(match &data_type.kind {
        T::Boolean => P::Boolean(spec::BooleanType::with_nullable(nullable)),
        T::TinyInt => P::TinyInt(spec::TinyIntType::with_nullable(nullable)),
        T::SmallInt => P::SmallInt(spec::SmallIntType::with_nullable(nullable)),
        T::Int => P::Int(spec::IntType::with_nullable(nullable)),
        T::BigInt => P::BigInt(spec::BigIntType::with_nullable(nullable)),
        T::Float => P::Float(spec::FloatType::with_nullable(nullable)),
        T::Double => P::Double(spec::DoubleType::with_nullable(nullable)),
        T::Char(length @ ..=255) => P::Char(spec::CharType::with_nullable(nullable, *length as usize)?),
        T::Char(length) => text(*length)?,
        T::String => text(spec::VarCharType::MAX_LENGTH)?,
        T::Binary(length) => P::Binary(spec::BinaryType::with_nullable(nullable, *length as usize)?),
        T::Bytes => P::VarBinary(spec::VarBinaryType::try_new(nullable, spec::VarBinaryType::MAX_LENGTH)?),
        T::Decimal { precision, scale } => {
            P::Decimal(spec::DecimalType::with_nullable(nullable, (*precision).into(), (*scale).into())?)
        }
        T::Date => P::Date(spec::DateType::with_nullable(nullable)),
        T::Time(digits) => P::Time(spec::TimeType::with_nullable(nullable, (*digits).into())?),
        T::Timestamp(digits) => P::Timestamp(spec::TimestampType::with_nullable(nullable, kept(*digits))?),
        T::TimestampLtz(digits) => {
            P::LocalZonedTimestamp(spec::LocalZonedTimestampType::with_nullable(nullable, kept(*digits))?)
        }
        T::Array(element) => P::Array(spec::ArrayType::with_nullable(nullable, paimon_type(element, next_id)?)),
        T::Map(key, value) => {
            P::Map(spec::MapType::with_nullable(nullable, paimon_type(key, next_id)?, paimon_type(value, next_id)?))
        }
        T::Row(fields) => P::Row(spec::RowType::with_nullable(nullable, numbered(fields, next_id)?)),
        other => return Err(paimon::Error::Unsupported { message: format!("the type {other}") }),
    })
}
