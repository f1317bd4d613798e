//! Arrays as an uncompressed message.

use arrow_array::{ArrayRef, RecordBatch, new_null_array};
use arrow_ipc::MetadataVersion;
use arrow_ipc::writer::{DictionaryTracker, IpcDataGenerator, IpcWriteOptions, write_message};
use arrow_schema::DataType as ArrowType;

use super::child_types;
use super::message::ALIGNMENT;
use crate::model::{Field, Result};
use crate::record::arrow::types::arrow_type;
use crate::record::arrow::{NullBudget, invalid};

/// There must be at least one column.
pub fn encode(columns: impl IntoIterator<Item = ArrayRef>) -> Result<Vec<u8>> {
    let encode = || {
        let batch = RecordBatch::try_from_iter(columns.into_iter().map(|column| ("", column)))?;
        let options = IpcWriteOptions::try_new(ALIGNMENT, false, MetadataVersion::V5)?;
        let mut dictionaries = DictionaryTracker::new(false);
        let (_, encoded) =
            IpcDataGenerator::default().encode(&batch, &mut dictionaries, &options, &mut Default::default())?;
        let mut message = Vec::new();
        write_message(&mut message, encoded, &options)?;
        Ok(message)
    };
    encode().map_err(invalid)
}

pub fn null_columns<'a>(fields: impl Iterator<Item = &'a Field>, row_count: usize) -> Result<Vec<ArrayRef>> {
    let mut budget = NullBudget::default();
    let column = |field: &Field| {
        let arrow_type = arrow_type(&field.data_type.kind);
        budget.spend(null_bytes(&arrow_type).saturating_mul(row_count))?;
        Ok(new_null_array(&arrow_type, row_count))
    };
    fields.map(column).collect()
}

fn null_bytes(arrow_type: &ArrowType) -> usize {
    match arrow_type {
        ArrowType::FixedSizeBinary(width) => *width as usize,
        ArrowType::Struct(_) => child_types(arrow_type).map(null_bytes).sum(),
        other => other.primitive_width().unwrap_or(size_of::<i32>()),
    }
}
