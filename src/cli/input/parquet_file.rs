//! Reads Parquet, a batch at a time.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::TimestampMillisecondType;
use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{DataType as Arrow, Schema as ArrowSchema, TimeUnit};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::Type as PhysicalType;

use super::arrow_values::{self, ArrowReader};
use super::source::{Progress, Source};
use super::text_stream::row_too_large;
use super::{InputOptions, RowReader, Rows, Survey, names};
use crate::model::text::quote;
use crate::model::{DataType, Field, Result, Schema, TypeKind, Value, bail, error, limits};

const BATCH_BYTES: i64 = 4 << 20;
const BATCH_ROWS: i64 = 1024;

pub(super) struct ParquetFile {
    file: File,
    metadata: ArrowReaderMetadata,
}

/// The decoder panics on some damaged files, where it should fail.
fn decode<T, E: std::fmt::Display>(step: impl FnOnce() -> Result<T, E>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(step)) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(cause)) => bail!(InvalidRecord, "the Parquet file is damaged or cut short ({cause})"),
        Err(_) => bail!(InvalidRecord, "the Parquet file is damaged"),
    }
}

impl ParquetFile {
    pub fn survey(source: &Source) -> Result<Self> {
        let file = source.unpacked()?;
        let metadata = decode(|| ArrowReaderMetadata::load(&file, ArrowReaderOptions::new()))?;
        let mut parquet = Self { file, metadata };
        let leaves = parquet.metadata.parquet_schema();
        let legacy_times =
            (0..leaves.num_columns()).filter(|at| leaves.column(*at).physical_type() == PhysicalType::INT96);
        for column in legacy_times.map(|leaf| leaves.get_column_root_idx(leaf)).collect::<Vec<_>>() {
            parquet.widen_legacy_times(column)?;
        }
        Ok(parquet)
    }

    /// INT96 times are read as nanoseconds, which wrap around outside the years 1677 to 2262.
    /// A column that goes beyond, as for 9999-12-31, is read as microseconds.
    fn widen_legacy_times(&mut self, column: usize) -> Result<()> {
        let Arrow::Timestamp(TimeUnit::Nanosecond, zone) = self.metadata.schema().field(column).data_type() else {
            return Ok(());
        };
        let in_unit = |unit| {
            let mut fields = self.metadata.schema().fields().to_vec();
            fields[column] = Arc::new((*fields[column]).clone().with_data_type(Arrow::Timestamp(unit, zone.clone())));
            let options = ArrowReaderOptions::new().with_schema(Arc::new(ArrowSchema::new(fields)));
            decode(|| ArrowReaderMetadata::try_new(self.metadata.metadata().clone(), options))
        };
        let mut batches = self.batches(in_unit(TimeUnit::Millisecond)?, &[column])?;
        while let Some(batch) = decode(|| batches.next().transpose())? {
            let mut times = batch.column(0).as_primitive::<TimestampMillisecondType>().iter().flatten();
            if times.any(|millis| millis.unsigned_abs() >= i64::MAX as u64 / 1_000_000) {
                self.metadata = in_unit(TimeUnit::Microsecond)?;
                break;
            }
        }
        Ok(())
    }

    fn batches(&self, metadata: ArrowReaderMetadata, columns: &[usize]) -> Result<ParquetRecordBatchReader> {
        let row_bytes =
            metadata.metadata().row_groups().iter().map(|g| g.total_byte_size() / g.num_rows().max(1)).max();
        let batch_rows = (BATCH_BYTES / row_bytes.unwrap_or(0).max(1)).clamp(1, BATCH_ROWS);
        let mask = ProjectionMask::roots(metadata.parquet_schema(), columns.iter().copied());
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(self.file.try_clone()?, metadata);
        decode(|| builder.with_projection(mask).with_batch_size(batch_rows as usize).build())
    }

    fn names(&self) -> Vec<String> {
        let fields = self.metadata.schema().fields().iter().enumerate();
        let cleaned = fields.map(|(at, field)| (at, names::clean(field.name())));
        cleaned.map(|(at, name)| if name.is_empty() { names::numbered(at) } else { name }).collect()
    }

    fn holds_every_value(&self, column: usize, data_type: &DataType, options: &InputOptions) -> Result<bool> {
        let mut batches = self.batches(self.metadata.clone(), &[column])?;
        let mut reader = ArrowReader::new(options);
        while let Some(batch) = decode(|| batches.next().transpose())? {
            if (0..batch.num_rows()).any(|row| reader.read(batch.column(0), row, data_type).is_err()) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Survey for ParquetFile {
    fn infer(&self, _: &Source, options: &InputOptions, _: &[String]) -> Result<Vec<Field>> {
        let mut fields = Vec::new();
        for (column, name) in self.names().into_iter().enumerate() {
            let arrow = self.metadata.schema().field(column).data_type();
            let with_times_as = |fine_time| {
                arrow_values::kind(arrow, &fine_time).map_err(|e| e.context(format_args!("column {}", quote(&name))))
            };
            // TIME ends at milliseconds, so finer times are kept as text.
            let (usual, as_text) =
                (DataType::from(with_times_as(TypeKind::Time(3))?), with_times_as(TypeKind::String)?);
            let fits = usual.kind == as_text || self.holds_every_value(column, &usual, options)?;
            fields.push(Field::new(name, if fits { usual.kind } else { as_text }));
        }
        Ok(fields)
    }

    fn rows<'a>(&'a self, source: &Source, options: &'a InputOptions, schema: &Schema) -> Result<Rows<'a>> {
        let fields = names::required_columns(schema);
        let positions = names::bind(&self.names(), &fields, options.ignore_extra_columns)?;
        let columns: Vec<_> = (0..positions.len()).filter(|column| positions[*column].is_some()).collect();
        let total = self.metadata.metadata().file_metadata().num_rows().max(0) as u64;
        source.progress.set(0, total);
        let reader = ParquetRows {
            batches: self.batches(self.metadata.clone(), &columns)?,
            targets: positions.iter().flatten().map(|position| (*position, fields[*position].clone())).collect(),
            arrays: Vec::new(),
            indexes: 0..0,
            row: 0,
            values: ArrowReader::new(options),
            progress: source.progress.clone(),
        };
        Ok(Rows::new(reader, schema, positions.into_iter().flatten()))
    }
}

struct ParquetRows<'a> {
    batches: ParquetRecordBatchReader,
    targets: Vec<(usize, Field)>,
    arrays: Vec<ArrayRef>,
    /// The rows of `arrays` that are still to come.
    indexes: std::ops::Range<usize>,
    row: u64,
    values: ArrowReader<'a>,
    progress: Progress,
}

impl ParquetRows<'_> {
    fn next_index(&mut self) -> Result<Option<usize>> {
        while self.indexes.is_empty() {
            self.progress.set(self.row, self.progress.total());
            let batch: Option<RecordBatch> = decode(|| self.batches.next().transpose())
                .map_err(|error| error.context(format_args!("after row {}", self.row)))?;
            let Some(batch) = batch else { break };
            (self.indexes, self.arrays) = (0..batch.num_rows(), batch.columns().to_vec());
        }
        Ok(self.indexes.next())
    }
}

impl RowReader for ParquetRows<'_> {
    fn read(&mut self, row: &mut [Value]) -> Result<bool> {
        let Some(index) = self.next_index()? else { return Ok(false) };
        self.row += 1;
        for (array, (position, field)) in self.arrays.iter().zip(&self.targets) {
            row[*position] = (self.values.read(array, index, &field.data_type))
                .map_err(|e| error!(InvalidRecord, "row {}, column {}: {e}", self.row, quote(&field.name)))?;
        }
        if row.iter().map(least_bytes).sum::<usize>() > limits::ROW_BYTES {
            return Err(row_too_large().context(self.place()));
        }
        Ok(true)
    }

    fn place(&self) -> String {
        format!("row {}", self.row)
    }
}

fn least_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Bytes(bytes) => bytes.len(),
        Value::Array(items) | Value::Row(items) => items.iter().map(least_bytes).sum(),
        Value::Map(entries) => entries.iter().map(|(key, value)| least_bytes(key) + least_bytes(value)).sum(),
        _ => 1,
    }
}
