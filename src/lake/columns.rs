//! The columns of a data file: copies of the key, a sequence number, the kind of change, then the row.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int8Type, Int64Type};
use arrow_array::{Array, ArrayRef, BinaryArray, Int8Array, Int64Array, RecordBatch};
use arrow_schema::{DataType as ArrowType, Field as ArrowField, Schema, SchemaRef};
use paimon::spec::{self, RowKind};
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;

use super::{failure, schema};
use crate::model::{Field, Result, Table, TypeKind, bail};
use crate::record::arrow::{self, from_rows_clamped, to_rows};
use crate::record::widen_row;

pub const KEY_PREFIX: &str = "_KEY_";
pub const SEQUENCE: &str = spec::SEQUENCE_NUMBER_FIELD_NAME;
pub const KIND: &str = spec::VALUE_KIND_FIELD_NAME;
/// The encoded row, where Parquet's microseconds cannot hold a timestamp that release 0.1.0 accepted.
/// It is in no schema, so only we read it.
pub const EXACT: &str = "_TABLETD_ROW";
const KEY_FIELD_IDS_START: i32 = i32::MAX / 2;
const EXACT_FIELD_ID: i32 = KEY_FIELD_IDS_START - 1;

/// One version of one row.
pub struct Record {
    pub sequence: i64,
    pub deleted: bool,
    pub row: Vec<u8>,
}

impl Record {
    /// A schema id and the row. A delete has none.
    pub fn value(&self, table: &Table) -> Vec<u8> {
        if self.deleted { Vec::new() } else { [&table.schema_id.to_le_bytes(), &self.row[..]].concat() }
    }
}

pub struct Columns {
    pub table: Arc<Table>,
    pub schema: SchemaRef,
    /// The table's columns, with types that encode alike in a row and give Paimon's types in Arrow.
    fields: Vec<Field>,
    may_round: bool,
}

impl Columns {
    pub fn new(table: Arc<Table>) -> Result<Self> {
        let (mut fields, mut may_round) = (schema::relaxed_columns(&table), false);
        fields.iter_mut().for_each(|field| adapt(&mut field.data_type.kind, &mut may_round));
        let (values, paimon_fields) = (arrow::schema(&fields), schema::paimon_fields(&table)?);
        let key = |&column: &usize| {
            let name = format!("{KEY_PREFIX}{}", fields[column].name);
            (values.field(column).clone().with_name(name), KEY_FIELD_IDS_START + paimon_fields[column].id())
        };
        let mut all: Vec<_> = table.stored_key.iter().map(key).collect();
        all.push((ArrowField::new(SEQUENCE, ArrowType::Int64, false), spec::SEQUENCE_NUMBER_FIELD_ID));
        all.push((ArrowField::new(KIND, ArrowType::Int8, false), spec::VALUE_KIND_FIELD_ID));
        all.extend(values.fields().iter().zip(&paimon_fields).map(|(field, paimon)| ((**field).clone(), paimon.id())));
        all.extend(may_round.then(|| (ArrowField::new(EXACT, ArrowType::Binary, true), EXACT_FIELD_ID)));
        let identified = |(field, id): (ArrowField, i32)| {
            field.with_metadata(HashMap::from([(PARQUET_FIELD_ID_META_KEY.into(), id.to_string())]))
        };
        let schema = Arc::new(Schema::new(all.into_iter().map(identified).collect::<Vec<_>>()));
        Ok(Self { table, schema, fields, may_round })
    }

    pub fn encode(&self, records: &[Record]) -> Result<RecordBatch> {
        let rows: Vec<_> = records.iter().map(|record| &record.row[..]).collect();
        let values = from_rows_clamped(&self.fields, &rows)?;
        let kind = |record: &Record| if record.deleted { RowKind::Delete } else { RowKind::Insert }.to_value();
        let mut arrays: Vec<ArrayRef> = self.table.stored_key.iter().map(|c| values.column(*c).clone()).collect();
        arrays.push(Arc::new(Int64Array::from_iter_values(records.iter().map(|record| record.sequence))));
        arrays.push(Arc::new(Int8Array::from_iter_values(records.iter().map(kind))));
        arrays.extend_from_slice(values.columns());
        if self.may_round {
            let mut exact = Vec::with_capacity(rows.len());
            to_rows(&self.fields, &values, |rounded| {
                exact.push(rows.get(exact.len()).copied().filter(|row| *row != rounded));
                Ok(())
            })?;
            arrays.push(Arc::new(BinaryArray::from(exact)));
        }
        RecordBatch::try_new(self.schema.clone(), arrays).map_err(failure)
    }

    /// Takes a batch without the copies of the key. Columns that were added since are null.
    pub fn decode(&self, batch: &RecordBatch) -> Result<Vec<Record>> {
        let sequences = batch.column_by_name(SEQUENCE).and_then(|array| array.as_primitive_opt::<Int64Type>());
        let kinds = batch.column_by_name(KIND).and_then(|array| array.as_primitive_opt::<Int8Type>());
        let (Some(sequences), Some(kinds)) = (sequences, kinds) else { bail!(Storage, "a data file has no sequence") };
        let exact = batch.column_by_name(EXACT).and_then(|array| array.as_binary_opt::<i32>());
        let positions: Vec<_> = (2..batch.num_columns() - usize::from(exact.is_some())).collect();
        let Some(fields) = self.fields.get(..positions.len()) else {
            bail!(Storage, "it has columns of {} that this server does not know yet", self.table.path);
        };
        let mut records = Vec::with_capacity(batch.num_rows());
        to_rows(fields, &batch.project(&positions).map_err(failure)?, |row| {
            let index = records.len();
            let row = exact.filter(|exact| exact.is_valid(index)).map_or(row, |exact| exact.value(index));
            let deleted = kinds.value(index) == RowKind::Delete.to_value();
            let mut record = Record { sequence: sequences.value(index), deleted, row: Vec::with_capacity(row.len()) };
            widen_row(row, fields.len(), self.fields.len(), &mut record.row);
            records.push(record);
            Ok(())
        })?;
        Ok(records)
    }
}

fn adapt(kind: &mut TypeKind, may_round: &mut bool) {
    use TypeKind as T;
    match kind {
        T::Binary(_) => *kind = T::Bytes,
        T::Time(digits) | T::Timestamp(digits @ ..=3) | T::TimestampLtz(digits @ ..=3) => *digits = 3,
        T::Timestamp(_) | T::TimestampLtz(_) => *may_round = true,
        T::Array(element) => adapt(&mut element.kind, may_round),
        T::Map(key, value) => [key, value].into_iter().for_each(|side| adapt(&mut side.kind, may_round)),
        T::Row(fields) => fields.iter_mut().for_each(|field| adapt(&mut field.data_type.kind, may_round)),
        _ => {}
    }
}
