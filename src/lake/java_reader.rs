//! Where Paimon's Java reader expects more of a data file than the format says.

use std::sync::Arc;

use arrow_schema::Schema;
use paimon::spec::DataFileMeta;
use parquet::arrow::ArrowSchemaConverter;
use parquet::basic::{LogicalType, Type as PhysicalType};
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};

use super::failure;
use crate::model::{Result, Table, TypeKind};

/// How the name of a file starts that meets these expectations. Those of release 0.1.0 start with `data` alone.
pub const FILE_PREFIX: &str = "data-v2";

/// The reader sorts binary keys as unsigned bytes but compares their bounds as signed ones, and would skip files.
pub fn trusts_key_bounds(table: &Table) -> bool {
    let is_binary =
        |column: usize| matches!(table.columns()[column].data_type.kind, TypeKind::Bytes | TypeKind::Binary(_));
    table.stored_key.first().is_some_and(|column| !is_binary(*column))
}

/// Whether the file must be written again before the reader gets it right.
pub fn misreads(table: &Table, file: &DataFileMeta) -> bool {
    let has_decimal = || table.columns().iter().any(|field| has_one_digit_decimal(&field.data_type.kind));
    !file.file_name.starts_with(FILE_PREFIX) && (!trusts_key_bounds(table) || has_decimal())
}

fn has_one_digit_decimal(kind: &TypeKind) -> bool {
    match kind {
        TypeKind::Decimal { precision, .. } => *precision == 1,
        TypeKind::Array(element) => has_one_digit_decimal(&element.kind),
        TypeKind::Map(key, value) => has_one_digit_decimal(&key.kind) || has_one_digit_decimal(&value.kind),
        TypeKind::Row(fields) => fields.iter().any(|field| has_one_digit_decimal(&field.data_type.kind)),
        _ => false,
    }
}

pub fn parquet_schema(schema: &Schema) -> Result<SchemaDescriptor> {
    // Coercion gives the parts of lists and maps their standard names.
    let usual = ArrowSchemaConverter::new().with_coerce_types(true).convert(schema).map_err(failure)?;
    Ok(SchemaDescriptor::new(narrow_decimals(&usual.root_schema_ptr())))
}

/// The `parquet` crate puts a decimal of one digit in 64 bits. The reader expects 32, as for two to nine digits.
fn narrow_decimals(node: &TypePtr) -> TypePtr {
    let info = node.get_basic_info();
    let narrowed = match (&**node, info.logical_type_ref()) {
        (Type::GroupType { fields, .. }, _) => {
            let fields = fields.iter().map(narrow_decimals).collect();
            Type::GroupType { basic_info: info.clone(), fields }
        }
        (_, Some(&LogicalType::Decimal { precision: precision @ 1, scale })) => Type::PrimitiveType {
            basic_info: info.clone(),
            physical_type: PhysicalType::INT32,
            type_length: -1,
            scale,
            precision,
        },
        _ => return node.clone(),
    };
    Arc::new(narrowed)
}
