//! Checks a write against its table before it reaches the bucket, so that nothing unreadable or
//! misplaced is ever stored.

use bytes::Bytes;

use super::historical;
use crate::model::text::quote;
use crate::model::{BucketId, DeleteBehavior, Field, MergeEngine, Original, Result, Table, Value, bail, limits};
use crate::record::{
    Cells, Cursor, KeyEncoder, KvBatch, KvBatchBuilder, KvRecord, Test, check_keys_belong, decode_cell, decode_key,
    encode_row, widen_row,
};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum WriteMode {
    #[default]
    Merge,
    /// Like `Merge`, but a merge engine ignores deletes unless the table says otherwise.
    MergeAsFluss,
    /// Bypasses the merge engine and the delete behaviour, to put back an earlier state.
    Overwrite,
    /// Leaves a row that exists as it is.
    IfAbsent,
    /// Its deletes remove only rows that have expired, whatever the delete behaviour.
    Expire,
}

impl WriteMode {
    pub(super) fn check_delete(self, table: &Table) -> Result<()> {
        match self {
            Self::MergeAsFluss if table.options.delete_behavior == DeleteBehavior::Unchosen => Ok(()),
            Self::Merge | Self::MergeAsFluss => table.check_delete(),
            Self::Overwrite | Self::IfAbsent | Self::Expire => Ok(()),
        }
    }
}

/// Checks untrusted rows, and that they belong where they were sent.
pub(super) struct RowChecker<'a> {
    table: &'a Table,
    columns: &'a [Field],
    required: Vec<usize>,
    partition: &'a str,
    bucket: BucketId,
    cells: Cells,
    keys: KeyEncoder,
    /// The partition cells of the last row, so that a name is seldom spelled.
    accepted: Vec<Vec<u8>>,
}

impl<'a> RowChecker<'a> {
    pub fn new(table: &'a Table, schema_id: u16, partition: &'a str, bucket: BucketId) -> Result<Self> {
        let columns = table.columns_at(schema_id)?;
        let required =
            (0..columns.len()).filter(|c| !columns[*c].data_type.nullable && Some(*c) != table.auto_increment);
        let (cells, keys, accepted) = Default::default();
        Ok(Self { table, columns, required: required.collect(), partition, bucket, cells, keys, accepted })
    }

    /// Gives the row's key.
    pub fn check(&mut self, row: &[u8]) -> Result<&[u8]> {
        self.check_part(row, None)
    }

    /// Of a row that writes only its `targets`.
    fn check_part(&mut self, row: &[u8], targets: Option<&[u32]>) -> Result<&[u8]> {
        let Self { table, columns, cells, bucket, .. } = self;
        cells.check(columns, row)?;
        let is_lacking = |column: &&usize| cells.get(row, **column).is_none() && is_target(targets, **column);
        if let Some(column) = self.required.iter().find(is_lacking) {
            bail!(InvalidRecord, "column {} cannot be null", quote(&columns[*column].name));
        }
        let spelled = || table.partition_key.iter().map(|column| cells.get(row, *column).unwrap_or_default());
        if !spelled().eq(self.accepted.iter().map(Vec::as_slice)) {
            let own = partition_of(table, row, cells)?;
            if own != self.partition {
                bail!(InvalidPartition, "a row of partition {} was sent to {}", quote(&own), quote(self.partition));
            }
            self.accepted = spelled().map(<[u8]>::to_vec).collect();
        }
        if table.bucket_key.is_empty() {
            return Ok(&[]);
        }
        let (key, spread) = self.keys.key(table, row, cells)?;
        spread.check(table, *bucket).map(|()| key)
    }
}

pub(super) fn is_target(targets: Option<&[u32]>, column: usize) -> bool {
    targets.is_none_or(|targets| targets.binary_search(&(column as u32)).is_ok())
}

/// What makes a batch conditional. Each of its records gets an outcome, which is logged.
#[derive(Clone)]
pub struct Terms {
    /// One for each record.
    pub conditions: Bytes,
    pub is_atomic: bool,
    pub returns_rows: bool,
    /// How many other batches share the limit on the rows that their request returns.
    pub sharers: u32,
}

impl Terms {
    pub fn reveals_rows(&self) -> bool {
        // A record with no condition has a zero in the list.
        self.returns_rows || self.is_atomic || self.conditions.iter().any(|byte| *byte != 0)
    }
}

pub struct CheckedWrite {
    pub batch: KvBatch,
    /// Empty, one entry for the whole batch, or one for each record. Each is sorted, and is empty
    /// for a full write.
    targets: Vec<Vec<u32>>,
    pub(super) mode: WriteMode,
    pub original: Option<Original>,
    pub(super) terms: Option<Terms>,
}

impl CheckedWrite {
    pub fn new(
        table: &Table,
        partition: &str,
        bucket: BucketId,
        records: Bytes,
        targets: Vec<Vec<u32>>,
        mode: WriteMode,
    ) -> Result<Self> {
        let batch = KvBatch::parse(records)?;
        let mut checker = RowChecker::new(table, batch.schema_id, partition, bucket)?;
        if targets.len() > 1 && targets.len() != batch.count {
            bail!(InvalidTargetColumns, "there are {} column lists for {} records", targets.len(), batch.count);
        }
        let targets = targets.into_iter().map(|columns| table.check_targets(columns)).collect::<Result<_>>()?;
        let write = Self { batch, targets, mode, original: None, terms: None };
        let mut check = |index, KvRecord { key, row }: KvRecord| {
            match key.len() {
                0 => bail!(InvalidRecord, "the key is empty"),
                1..=limits::KEY_BYTES => {}
                size_bytes => bail!(TooLarge, "the key takes {size_bytes} bytes; the limit is 64 KiB"),
            }
            let Some(row) = row else { return mode.check_delete(table) };
            if checker.check_part(row, write.targets(index))? != key {
                bail!(InvalidRecord, "the key is not that of the row");
            }
            let merges = matches!(mode, WriteMode::Merge | WriteMode::MergeAsFluss);
            match table.auto_increment.filter(|_| merges && write.targets(index).is_none()) {
                Some(column) if checker.cells.get(row, column).is_some() => table.refuse_auto_increment(column),
                _ => Ok(()),
            }
        };
        for (index, record) in write.batch.records().enumerate() {
            check(index, record).map_err(|e| e.context(format_args!("record {}", index + 1)))?;
        }
        let deleted = write.batch.records().filter(|record| record.row.is_none()).map(|record| record.key);
        check_keys_belong(table, bucket, deleted).map(|()| write)
    }

    pub fn on_terms(mut self, table: &Table, terms: Terms) -> Result<Self> {
        let (columns, mut conditions) = (table.columns_at(self.batch.schema_id)?, Cursor::new(&terms.conditions));
        (0..self.batch.count).try_for_each(|_| Test::next_in(&mut conditions)?.check(columns))?;
        conditions.finish()?;
        let Some(writer) = &mut self.batch.writer else { bail!(InvalidRequest, "a conditional batch needs a writer") };
        // The outcomes are found by the digest that follows them.
        writer.digest.get_or_insert(0);
        Ok(Self { terms: Some(terms), ..self })
    }

    /// Makes it a write to the historical partition.
    pub fn for_original(self, original: Original) -> Self {
        let mut key = Vec::new();
        let batch = self.batch.rewritten(self.batch.schema_id, |record, out| {
            historical::key(&original.name, record.key, &mut key);
            out.push(KvRecord { key: &key, ..record });
        });
        Self { batch, original: Some(original), ..self }
    }

    /// Brings the rows of a writer with an older schema to the table's present one.
    pub fn widen(&mut self, table: &Table) -> Result<()> {
        if self.batch.schema_id != table.schema_id {
            let (width, mut wide) = (table.columns_at(self.batch.schema_id)?.len(), Vec::new());
            self.batch = self.batch.rewritten(table.schema_id, |KvRecord { key, row }, out| {
                row.inspect(|row| widen_row(row, width, table.columns().len(), &mut wide));
                out.push(KvRecord { key, row: row.map(|_| &wide[..]) });
            });
        }
        Ok(())
    }

    /// Whether the record replaces a row that nobody needs to see.
    pub(super) fn is_blind(&self, table: &Table, index: usize, record: KvRecord) -> bool {
        !table.options.full_image
            && table.options.merge_engine == MergeEngine::LastRow
            && table.auto_increment.is_none()
            && self.mode != WriteMode::IfAbsent
            && self.terms.is_none()
            && record.row.is_some()
            && self.targets(index).is_none()
    }

    /// The columns that a record writes; `None` for all.
    pub(super) fn targets(&self, record: usize) -> Option<&[u32]> {
        self.targets.get(record).or(self.targets.first()).map(Vec::as_slice).filter(|columns| !columns.is_empty())
    }
}

/// A batch of rows that have nothing but these stored keys and their partition's values.
pub fn key_only_batch(table: &Table, partition: Option<&String>, keys: &[&Bytes]) -> Result<Bytes> {
    let partition_values = partition.map(|name| table.partition_values(name)).transpose()?.unwrap_or_default();
    let (mut batch, mut row, mut cells) = (KvBatchBuilder::default(), Vec::new(), Cells::default());
    for key in keys {
        let key_values = decode_key(table, key)?;
        let known =
            || table.stored_key.iter().zip(&key_values).chain(table.partition_key.iter().zip(&partition_values));
        encode_row(
            table.columns(),
            |column| known().find(|(own, _)| **own == column).map(|(_, value)| value),
            &mut row,
            &mut cells,
        )?;
        batch.push(KvRecord { key, row: Some(&row) });
    }
    Ok(batch.finish(table.schema_id, None))
}

fn partition_of(table: &Table, row: &[u8], cells: &Cells) -> Result<String> {
    let mut values = vec![Value::Null; table.columns().len()];
    for &column in &table.partition_key {
        if let Some(cell) = cells.get(row, column) {
            values[column] = decode_cell(&table.columns()[column].data_type, cell)?;
        }
    }
    table.partition_name(|column| &values[column])
}
