//! Checks a write against its table before it reaches the bucket, so that nothing unreadable or
//! misplaced is ever stored.

use bytes::Bytes;

use crate::model::text::quote;
use crate::model::{DeleteBehavior, MergeEngine, Result, Table, bail, limits};
use crate::record::{Cells, KeyEncoder, KvBatch, KvRecord};

pub struct CheckedWrite {
    pub batch: KvBatch,
    /// Empty, one entry for the whole batch, or one for each record. Each is sorted, and is empty
    /// for a full write.
    targets: Vec<Vec<u32>>,
}

impl CheckedWrite {
    pub fn new(table: &Table, bucket: u32, records: Bytes, targets: Vec<Vec<u32>>) -> Result<Self> {
        let batch = KvBatch::parse(records)?;
        table.check_schema_id(batch.schema_id)?;
        if targets.len() > 1 && targets.len() != batch.count {
            bail!(InvalidTargetColumns, "there are {} column lists for {} records", targets.len(), batch.count);
        }
        let targets = targets.into_iter().map(|columns| table.check_targets(columns)).collect::<Result<_>>()?;
        let write = Self { batch, targets };
        let required: Vec<_> = (0..table.columns().len()).filter(|c| !table.columns()[*c].data_type.nullable).collect();
        let (mut cells, mut keys) = (Cells::default(), KeyEncoder::default());
        let mut check = |KvRecord { key, row }: KvRecord| {
            if key.is_empty() || key.len() > limits::KEY_BYTES {
                bail!(InvalidRecord, "the key takes {} bytes; 1 byte to 64 KiB is allowed", key.len());
            }
            let Some(row) = row else { return table.check_delete() };
            cells.check(table.columns(), row)?;
            if let Some(column) = required.iter().find(|column| cells.get(row, **column).is_none()) {
                bail!(InvalidRecord, "column {} cannot be null", quote(&table.columns()[*column].name));
            }
            match keys.key(table, row, &cells)? {
                (own_key, _) if own_key != key => bail!(InvalidRecord, "the key is not that of the row"),
                (_, own_bucket) if own_bucket != bucket => {
                    bail!(InvalidRecord, "the row belongs in bucket {own_bucket}, not {bucket}")
                }
                _ => Ok(()),
            }
        };
        for (index, record) in write.batch.records().enumerate() {
            check(record).map_err(|e| e.context(format_args!("record {}", index + 1)))?;
        }
        Ok(write)
    }

    /// Refuses rows that belong to another partition than the one they were sent to.
    pub fn check_partition(&self, table: &Table, partition: &str) -> Result<()> {
        let (mut cells, mut accepted) = (Cells::default(), Vec::new());
        for row in self.batch.records().filter_map(|record| record.row) {
            cells.locate(table.columns(), row)?;
            let spelled = || table.partition_key.iter().map(|column| cells.get(row, *column));
            if !spelled().eq(accepted.iter().copied()) {
                let values = crate::record::decode_row(table.columns(), row)?;
                let own = table.partition_name(|column| &values[column])?;
                if own != partition {
                    bail!(InvalidPartition, "a row of partition {} was sent to {}", quote(&own), quote(partition));
                }
                accepted = spelled().collect();
            }
        }
        Ok(())
    }

    /// The columns that a record writes; `None` for all.
    pub(super) fn targets(&self, record: usize) -> Option<&[u32]> {
        self.targets.get(record).or(self.targets.first()).map(Vec::as_slice).filter(|columns| !columns.is_empty())
    }
}

impl Table {
    pub fn check_delete(&self) -> Result<()> {
        if self.options.delete_behavior == DeleteBehavior::Disable {
            bail!(DeletionDisabled, "table {} has table.delete.behavior=DISABLE", self.path);
        }
        Ok(())
    }

    /// Sorts the columns of a partial update. Naming every column is a full write, which is empty.
    pub fn check_targets(&self, mut columns: Vec<u32>) -> Result<Vec<u32>> {
        columns.sort_unstable();
        columns.dedup();
        if let Some(column) = columns.last().filter(|column| **column as usize >= self.columns().len()) {
            bail!(InvalidTargetColumns, "there is no column at position {column}");
        }
        if columns.is_empty() || columns.len() == self.columns().len() {
            return Ok(Vec::new());
        }
        if matches!(self.options.merge_engine, MergeEngine::FirstRow | MergeEngine::Versioned { .. }) {
            bail!(InvalidTargetColumns, "the first_row and versioned merge engines do not allow partial updates");
        }
        for (position, column) in self.columns().iter().enumerate() {
            let in_key = self.primary_key.contains(&position);
            if in_key && columns.binary_search(&(position as u32)).is_err() {
                bail!(InvalidTargetColumns, "a partial update must include the key column {}", quote(&column.name));
            }
            if !in_key && !column.data_type.nullable {
                bail!(InvalidTargetColumns, "partial updates need column {} to be nullable", quote(&column.name));
            }
        }
        Ok(columns)
    }
}
