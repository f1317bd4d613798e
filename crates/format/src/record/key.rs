//! Keys and buckets. Every table hashes as Paimon does, the one way on which Fluss's clients agree.

use super::row::Cells;
use super::slots;
use crate::model::text::quote;
use crate::model::{Result, Table, bail, error, limits};

/// Derives keys from encoded rows. Reused from row to row.
#[derive(Default)]
pub struct KeyEncoder {
    key: Vec<u8>,
    bucket_key: Vec<u8>,
}

impl KeyEncoder {
    /// The row's stored key and bucket.
    pub fn key(&mut self, table: &Table, row: &[u8], cells: &Cells) -> Result<(&[u8], u32)> {
        self.encode(table, &table.stored_key, row, cells)
    }

    /// The bytes that start the stored key of every row with this bucket key, and their bucket.
    pub fn prefix(&mut self, table: &Table, row: &[u8], cells: &Cells) -> Result<(&[u8], u32)> {
        self.encode(table, &table.bucket_key, row, cells)
    }

    fn encode(&mut self, table: &Table, columns: &[usize], row: &[u8], cells: &Cells) -> Result<(&[u8], u32)> {
        paimon_key(table, &table.bucket_key, row, cells, &mut self.bucket_key)?;
        let key = if table.bucket_key == table.stored_key || table.is_log() {
            &self.bucket_key
        } else {
            compacted_key(table, columns, row, cells, &mut self.key)?;
            &self.key
        };
        if key.len() > limits::KEY_BYTES {
            bail!(TooLarge, "the key takes {} bytes; the limit is 64 KiB", key.len());
        }
        Ok((key, bucket_of(&self.bucket_key, table.descriptor.bucket_count)))
    }
}

pub fn supports_prefix_lookup(table: &Table) -> bool {
    table.stored_key.starts_with(&table.bucket_key)
}

fn key_cell<'a>(table: &Table, column: usize, row: &'a [u8], cells: &Cells) -> Result<&'a [u8]> {
    let name = &table.columns()[column].name;
    cells.get(row, column).ok_or_else(|| error!(InvalidRecord, "the key column {} is missing or null", quote(name)))
}

pub(super) fn compacted_key(
    table: &Table,
    columns: &[usize],
    row: &[u8],
    cells: &Cells,
    out: &mut Vec<u8>,
) -> Result<()> {
    out.clear();
    for &column in columns {
        out.extend_from_slice(key_cell(table, column, row, cells)?);
    }
    Ok(())
}

fn paimon_key(table: &Table, columns: &[usize], row: &[u8], cells: &Cells, out: &mut Vec<u8>) -> Result<()> {
    let header = (columns.len() + 71) / 64 * 8;
    out.clear();
    out.resize(header + 8 * columns.len(), 0);
    for (index, &column) in columns.iter().enumerate() {
        let kind = &table.columns()[column].data_type.kind;
        slots::put_slot(kind, key_cell(table, column, row, cells)?, header + 8 * index, out)?;
    }
    Ok(())
}

/// Murmur3 x86-32 with seed 42. A Paimon key is whole words, so there is no tail to mix.
pub(super) fn bucket_of(paimon_key: &[u8], bucket_count: u32) -> u32 {
    let mut hash = 42u32;
    for word in paimon_key.as_chunks().0 {
        let mixed = u32::from_le_bytes(*word).wrapping_mul(0xcc9e_2d51).rotate_left(15).wrapping_mul(0x1b87_3593);
        hash = (hash ^ mixed).rotate_left(13).wrapping_mul(5).wrapping_add(0xe654_6b64);
    }
    hash ^= paimon_key.len() as u32;
    hash = (hash ^ (hash >> 16)).wrapping_mul(0x85eb_ca6b);
    hash = (hash ^ (hash >> 13)).wrapping_mul(0xc2b2_ae35);
    ((hash ^ (hash >> 16)) as i32).unsigned_abs() % bucket_count
}

impl Table {
    /// What a prefix lookup names: the partition and bucket key columns, in primary key order.
    pub fn prefix_columns(&self) -> Result<Vec<usize>> {
        self.check_keyed()?;
        if !supports_prefix_lookup(self) {
            bail!(
                InvalidRequest,
                "prefix lookups need the bucket key of {} to be a prefix of its primary key",
                self.path
            );
        }
        Ok(self
            .primary_key
            .iter()
            .copied()
            .filter(|c| self.bucket_key.contains(c) || self.partition_key.contains(c))
            .collect())
    }
}
