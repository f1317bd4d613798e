//! Data files: Parquet, sorted by key, with each key once. They are written and read on local disk,
//! so that a file of any size takes little memory and no blocking thread waits for remote storage.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use paimon::spec::{DataFileMeta, EMPTY_SERIALIZED_ROW};
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::basic::Compression;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::reader::ChunkReader;
use tempfile::TempPath;

use super::columns::{Columns, Record};
use super::keys::{SliceId, binary_row, key_values, sort_key};
use super::manifest::{Entry, statistics};
use super::row_groups::{self, Footer, RowGroup, Window};
use super::store::{Store, file_name};
use super::tasks::Interest;
use super::{failure, java_reader};
use crate::model::{IoContext, Result};
use crate::record::Cells;
use crate::remote::Fingerprint;

const BATCH_ROWS: usize = 1024;
const BATCH_BYTES: usize = 256 << 10;
/// What a batch may take if all of its rows are as large as the file's largest.
const WORST_BATCH_BYTES: usize = 8 << 20;
/// A merge holds a page and a dictionary of every column of every input.
const PAGE_BYTES: usize = 64 << 10;
/// A lookup in a file that is not cached reads one row group. In wide tables and in large files they are larger, since
/// the footer grows with the columns and the groups.
const GROUP_BYTES: usize = 1 << 20;
const GROUP_BYTES_PER_COLUMN: usize = 32 << 10;
const GROUPS_OF_ONE_SIZE: usize = 512;
/// Parquet keeps a zstd context for each column, which a very wide table cannot afford.
const ZSTD_COLUMNS: usize = 64;
/// Tells readers how many rows to decode at a time, which compressed sizes do not.
const BATCH_ROWS_KEY: &str = "tabletd.batch-rows";

/// Where new files go, and what they are for.
#[derive(Clone)]
pub struct Target {
    pub store: Store,
    pub columns: Arc<Columns>,
    pub schema_id: i64,
    pub snapshot: u64,
}

/// A finished file that has not been uploaded.
pub struct LocalFile {
    pub path: TempPath,
    pub meta: DataFileMeta,
}

impl LocalFile {
    pub async fn upload(self, store: &Store, slice: SliceId, buckets: i32) -> Result<Entry> {
        store.upload(&self.path, &slice.path(&store.table, &self.meta.file_name)?).await?;
        Ok(Entry { added: true, slice, buckets, file: Arc::new(self.meta) })
    }
}

#[derive(Default)]
struct Tally {
    rows: usize,
    deletes: usize,
    bytes: usize,
    largest_bytes: usize,
    sequences: Option<(i64, i64)>,
    first_row: Option<Vec<u8>>,
    last_row: Vec<u8>,
}

impl Tally {
    fn add(&mut self, batch: Vec<Record>) {
        for Record { sequence, deleted, row } in batch {
            self.rows += 1;
            self.deletes += usize::from(deleted);
            self.bytes += row.len();
            self.largest_bytes = self.largest_bytes.max(row.len());
            let (low, high) = self.sequences.unwrap_or((sequence, sequence));
            self.sequences = Some((low.min(sequence), high.max(sequence)));
            self.first_row.get_or_insert_with(|| row.clone());
            self.last_row = row;
        }
    }

    fn batch_rows(&self) -> usize {
        let typical = BATCH_BYTES / (self.bytes / self.rows.max(1)).max(1);
        typical.min(WORST_BATCH_BYTES / self.largest_bytes.max(1)).clamp(1, BATCH_ROWS)
    }
}

/// Writes records that are in key order. Without any there is no file.
pub fn write(
    target: &Target,
    records: impl Iterator<Item = Result<Record>>,
    interest: &Interest,
) -> Result<Option<LocalFile>> {
    let (site, columns) = (&target.store.site, &target.columns);
    let path = site.scratch_file()?;
    let mut writer = open_writer(&path, columns)?;
    let group_bytes = GROUP_BYTES.max(columns.schema.flattened_fields().len() * GROUP_BYTES_PER_COLUMN);
    let held_bytes_max = (site.memory_bytes / 16).clamp(4 << 20, 64 << 20);
    let (mut records, mut tally, mut groups) = (records.peekable(), Tally::default(), Vec::new());
    while let Some(first) = records.peek() {
        let first_key = sort_key(&columns.table, &first.as_ref().map_err(Clone::clone)?.row, &mut Cells::default())?;
        let (start, end_bytes) =
            (writer.bytes_written(), tally.bytes + group_bytes * (1 + groups.len() / GROUPS_OF_ONE_SIZE));
        while records.peek().is_some() && tally.bytes < end_bytes && writer.in_progress_size() < held_bytes_max {
            interest.check()?;
            let batch = take_batch(&mut records)?;
            writer.write(&columns.encode(&batch)?).map_err(failure)?;
            tally.add(batch);
        }
        writer.flush().map_err(failure)?;
        writer.sync().at(&path)?;
        let bounds = [first_key, sort_key(&columns.table, &tally.last_row, &mut Cells::default())?];
        groups.push(RowGroup::written(&path, bounds, start as u64..writer.bytes_written() as u64)?);
    }
    writer.append_key_value_metadata(KeyValue::new(BATCH_ROWS_KEY.into(), tally.batch_rows().to_string()));
    let is_divided = groups.len() > 2;
    if is_divided {
        writer.append_key_value_metadata(row_groups::note(&groups)?);
    }
    writer.close().map_err(failure)?;
    let (fingerprint, mut kind) =
        (File::open(&path).and_then(Fingerprint::of).at(&path)?, java_reader::FILE_PREFIX.to_owned());
    if is_divided {
        kind = format!("{kind}-{}", row_groups::footer_mark(&path, fingerprint.size_bytes)?);
    }
    Ok(describe(target, tally, (&kind, fingerprint))?.map(|meta| LocalFile { path, meta }))
}

fn take_batch(records: &mut impl Iterator<Item = Result<Record>>) -> Result<Vec<Record>> {
    let (mut batch, mut batch_bytes) = (Vec::new(), 0);
    while batch.len() < BATCH_ROWS && batch_bytes < BATCH_BYTES {
        let Some(record) = records.next().transpose()? else { break };
        batch_bytes += record.row.len();
        batch.push(record);
    }
    Ok(batch)
}

fn open_writer(path: &Path, columns: &Columns) -> Result<ArrowWriter<File>> {
    let narrow = columns.schema.flattened_fields().len() <= ZSTD_COLUMNS;
    let properties = WriterProperties::builder()
        .set_compression(if narrow { Compression::ZSTD(Default::default()) } else { Compression::SNAPPY })
        .set_max_row_group_row_count(None)
        .set_data_page_size_limit(PAGE_BYTES)
        .set_dictionary_page_size_limit(PAGE_BYTES)
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .build();
    let options = ArrowWriterOptions::new()
        .with_properties(properties)
        .with_parquet_schema(java_reader::parquet_schema(&columns.schema)?)
        .with_skip_arrow_metadata(true);
    ArrowWriter::try_new_with_options(File::create(path).at(path)?, columns.schema.clone(), options).map_err(failure)
}

fn describe(target: &Target, tally: Tally, (kind, fingerprint): (&str, Fingerprint)) -> Result<Option<DataFileMeta>> {
    let (Some(first_row), Some((min_sequence_number, max_sequence_number))) = (tally.first_row, tally.sequences) else {
        return Ok(None);
    };
    let (table, cells) = (&target.store.table, &mut Cells::default());
    let (first, last) = (key_values(table, &first_row, cells)?, key_values(table, &tally.last_row, cells)?);
    let key = |values| binary_row(table, &table.stored_key, values);
    // The first and last keys bound only the leading column. The others stay unknown.
    let bounded = usize::from(java_reader::trusts_key_bounds(table));
    Ok(Some(DataFileMeta {
        file_name: file_name(kind, fingerprint, target.snapshot, ".parquet"),
        file_size: fingerprint.size_bytes as i64,
        row_count: tally.rows as i64,
        min_key: key(&first)?,
        max_key: key(&last)?,
        key_stats: statistics(&key(&first[..bounded])?, &key(&last[..bounded])?, first.len())?,
        value_stats: statistics(&EMPTY_SERIALIZED_ROW, &EMPTY_SERIALIZED_ROW, 0)?,
        value_stats_cols: Some(Vec::new()),
        min_sequence_number,
        max_sequence_number,
        schema_id: target.schema_id,
        level: 0,
        creation_time: Some(std::time::SystemTime::now().into()),
        delete_row_count: Some(tally.deletes as i64),
        file_source: Some(0),
        extra_files: Vec::new(),
        embedded_index: None,
        external_path: None,
        first_row_id: None,
        write_cols: None,
        column_max_sequence_numbers: None,
    }))
}

/// The records of a local file, with rows in the table's present schema.
pub struct Records<'a> {
    columns: &'a Columns,
    interest: &'a Interest,
    batches: ParquetRecordBatchReader,
    decoded: std::vec::IntoIter<Record>,
}

impl<'a> Records<'a> {
    pub fn open(path: &Path, columns: &'a Columns, interest: &'a Interest) -> Result<Self> {
        let builder = ParquetRecordBatchReaderBuilder::try_new(File::open(path).at(path)?).map_err(failure)?;
        Self::build(builder, columns, interest)
    }

    pub fn of_group(
        footer: &Footer,
        group: usize,
        window: Window,
        columns: &'a Columns,
        interest: &'a Interest,
    ) -> Result<Self> {
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(window, footer.metadata.clone());
        Self::build(builder.with_row_groups(vec![group]), columns, interest)
    }

    fn build(
        builder: ParquetRecordBatchReaderBuilder<impl ChunkReader + 'static>,
        columns: &'a Columns,
        interest: &'a Interest,
    ) -> Result<Self> {
        let mut notes = builder.metadata().file_metadata().key_value_metadata().into_iter().flatten();
        let batch_rows = notes.find(|note| note.key == BATCH_ROWS_KEY).and_then(|n| n.value.as_ref()?.parse().ok());
        let after_key = columns.table.stored_key.len()..builder.schema().fields().len();
        let projection = ProjectionMask::roots(builder.parquet_schema(), after_key);
        let builder = builder.with_projection(projection).with_batch_size(batch_rows.unwrap_or(BATCH_ROWS));
        Ok(Self { columns, interest, batches: builder.build().map_err(failure)?, decoded: Vec::new().into_iter() })
    }

    pub fn read(&mut self) -> Result<Option<Record>> {
        while self.decoded.len() == 0 {
            self.interest.check()?;
            let Some(batch) = self.batches.next() else { break };
            self.decoded = self.columns.decode(&batch.map_err(failure)?)?.into_iter();
        }
        Ok(self.decoded.next())
    }
}
