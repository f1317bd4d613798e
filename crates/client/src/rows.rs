//! Turns rows and keys into encoded records with their place.

use crate::model::{Result, Table, Value, bail};
use crate::record::{Cells, KeyEncoder, KvRecord, Spread, encode_row};

const ROWS_PER_TURN: u64 = 256;

/// Reused from row to row.
#[derive(Default)]
pub(super) struct RowEncoder {
    row: Vec<u8>,
    cells: Cells,
    keys: KeyEncoder,
    /// Rows with no bucket key go round the buckets, starting from this count.
    turn: u64,
    /// The last row's partition, so that a name is seldom checked.
    accepted_partition: String,
    pub stays_in_one_bucket: bool,
    /// Rows may have auto-increment values.
    pub keeps_numbers: bool,
}

pub(super) struct Encoded<'a> {
    pub partition: String,
    pub spread: Spread,
    pub record: KvRecord<'a>,
}

impl RowEncoder {
    /// The same seed sends the same rows to the same buckets, as a repeated write needs.
    pub fn seeded(seed: u32) -> Self {
        Self { turn: u64::from(seed) * ROWS_PER_TURN, ..Self::default() }
    }

    /// Only the `targets` columns are written, or all if there are none.
    pub fn upsert(&mut self, table: &Table, row: &[Value], targets: &[u32]) -> Result<Encoded<'_>> {
        if row.len() != table.columns().len() {
            bail!(
                InvalidRecord,
                "the row has {} values, but the table has {} columns",
                row.len(),
                table.columns().len()
            );
        }
        let cell = |column: usize| {
            let left_to_server = Some(column) == table.auto_increment && row[column].is_null();
            (!left_to_server && (targets.is_empty() || targets.binary_search(&(column as u32)).is_ok()))
                .then(|| &row[column])
        };
        encode_row(table.columns(), cell, &mut self.row, &mut self.cells)?;
        if let Some(column) =
            table.auto_increment.filter(|column| !self.keeps_numbers && self.cells.get(&self.row, *column).is_some())
        {
            return table.refuse_auto_increment(column);
        }
        let (key, spread) = match (table.is_log(), table.bucket_key.is_empty()) {
            (false, _) => self.keys.key(table, &self.row, &self.cells)?,
            (true, false) => (&[][..], self.keys.key(table, &self.row, &self.cells)?.1),
            (true, true) => {
                self.turn += u64::from(!self.stays_in_one_bucket);
                (&[][..], Spread((self.turn / ROWS_PER_TURN) as u32))
            }
        };
        let partition = table.partition_name(|column| &row[column])?;
        if partition != self.accepted_partition {
            table.check_period(&partition)?;
            self.accepted_partition.clone_from(&partition);
        }
        Ok(Encoded { partition, spread, record: KvRecord { key, row: Some(&self.row) } })
    }

    pub fn key(&mut self, table: &Table, key: &[Value]) -> Result<Encoded<'_>> {
        let partition = self.load(table, &table.primary_key, key)?;
        let (key, spread) = self.keys.key(table, &self.row, &self.cells)?;
        Ok(Encoded { partition, spread, record: KvRecord { key, row: None } })
    }

    pub fn prefix(&mut self, table: &Table, prefix: &[Value]) -> Result<Encoded<'_>> {
        let partition = self.load(table, &table.prefix_columns()?, prefix)?;
        let (key, spread) = self.keys.prefix(table, &self.row, &self.cells)?;
        Ok(Encoded { partition, spread, record: KvRecord { key, row: None } })
    }

    fn load(&mut self, table: &Table, columns: &[usize], values: &[Value]) -> Result<String> {
        table.check_keyed()?;
        if values.len() != columns.len() {
            bail!(InvalidRecord, "the key has {} values, but {} are needed", values.len(), columns.len());
        }
        let cell = |column| columns.iter().position(|given| *given == column).map(|index| &values[index]);
        encode_row(table.columns(), cell, &mut self.row, &mut self.cells)?;
        table.partition_name(|column| cell(column).unwrap_or(&Value::Null))
    }
}
