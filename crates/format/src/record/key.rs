//! Keys and buckets. Every table hashes as Paimon does, the one way on which Fluss's clients agree.

use super::row::Cells;
use super::slots;
use crate::model::text::quote;
use crate::model::{BucketId, Field, Result, Table, bail, error, limits};

/// Picks a row's bucket among however many its partition has.
#[derive(Clone, Copy, Debug)]
pub struct Spread(pub u32);

impl Spread {
    pub fn among(self, bucket_count: u32) -> u32 {
        self.0 % bucket_count
    }

    pub fn check(self, table: &Table, id: BucketId) -> Result<()> {
        let count = table.bucket_count(id.partition);
        match self.among(count) {
            own if own == id.bucket => Ok(()),
            own => {
                bail!(InvalidRecord, "the row belongs in bucket {own}, not {}, of its partition's {count}", id.bucket)
            }
        }
    }
}

/// Refuses stored keys that a client has hashed with another partition's bucket count.
pub fn check_keys_belong<K: AsRef<[u8]>>(table: &Table, id: BucketId, keys: impl IntoIterator<Item = K>) -> Result<()> {
    check_belong(table, id, &table.stored_key, keys)
}

pub fn check_prefix_belongs(table: &Table, id: BucketId, prefix: &[u8]) -> Result<()> {
    check_belong(table, id, &table.bucket_key, [prefix])
}

fn check_belong<K: AsRef<[u8]>>(
    table: &Table,
    id: BucketId,
    columns: &[usize],
    keys: impl IntoIterator<Item = K>,
) -> Result<()> {
    // Not only once it has been resized, since a client may hear of that before this server does.
    if !table.is_partitioned() {
        return Ok(());
    }
    if table.bucket_key == table.stored_key {
        return keys.into_iter().try_for_each(|key| spread_of(key.as_ref()).check(table, id));
    }
    let fields: Vec<Field> = columns.iter().map(|column| table.columns()[*column].clone()).collect();
    let places = Vec::from_iter(table.bucket_key.iter().filter_map(|own| columns.iter().position(|at| at == own)));
    let (mut row, mut cells, mut bucket_key) = (vec![0; fields.len().div_ceil(8)], Cells::default(), Vec::new());
    for key in keys {
        // A compacted key is a row without its null bits.
        row.truncate(fields.len().div_ceil(8));
        row.extend_from_slice(key.as_ref());
        cells.check(&fields, &row)?;
        paimon_key(&fields, &places, &row, &cells, &mut bucket_key)?;
        spread_of(&bucket_key).check(table, id)?;
    }
    Ok(())
}

/// Derives keys from encoded rows. Reused from row to row.
#[derive(Default)]
pub struct KeyEncoder {
    key: Vec<u8>,
    bucket_key: Vec<u8>,
}

impl KeyEncoder {
    /// The row's stored key, and what picks its bucket.
    pub fn key(&mut self, table: &Table, row: &[u8], cells: &Cells) -> Result<(&[u8], Spread)> {
        self.encode(table, &table.stored_key, row, cells)
    }

    /// The bytes that start the stored key of every row with this bucket key.
    pub fn prefix(&mut self, table: &Table, row: &[u8], cells: &Cells) -> Result<(&[u8], Spread)> {
        self.encode(table, &table.bucket_key, row, cells)
    }

    fn encode(&mut self, table: &Table, columns: &[usize], row: &[u8], cells: &Cells) -> Result<(&[u8], Spread)> {
        paimon_key(table.columns(), &table.bucket_key, row, cells, &mut self.bucket_key)?;
        let key = if table.bucket_key == table.stored_key || table.is_log() {
            &self.bucket_key
        } else {
            compacted_key(table, columns, row, cells, &mut self.key)?;
            &self.key
        };
        if key.len() > limits::KEY_BYTES {
            bail!(TooLarge, "the key takes {} bytes; the limit is 64 KiB", key.len());
        }
        Ok((key, spread_of(&self.bucket_key)))
    }
}

pub fn supports_prefix_lookup(table: &Table) -> bool {
    table.stored_key.starts_with(&table.bucket_key)
}

fn key_cell<'a>(fields: &[Field], column: usize, row: &'a [u8], cells: &Cells) -> Result<&'a [u8]> {
    let name = &fields[column].name;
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
        out.extend_from_slice(key_cell(table.columns(), column, row, cells)?);
    }
    Ok(())
}

fn paimon_key(fields: &[Field], columns: &[usize], row: &[u8], cells: &Cells, out: &mut Vec<u8>) -> Result<()> {
    let header = (columns.len() + 71) / 64 * 8;
    out.clear();
    out.resize(header + 8 * columns.len(), 0);
    for (index, &column) in columns.iter().enumerate() {
        let kind = &fields[column].data_type.kind;
        slots::put_slot(kind, key_cell(fields, column, row, cells)?, header + 8 * index, out)?;
    }
    Ok(())
}

/// Murmur3 x86-32 with seed 42. A Paimon key is whole words, so there is no tail to mix.
pub(super) fn spread_of(paimon_key: &[u8]) -> Spread {
    let mut hash = 42u32;
    for word in paimon_key.as_chunks().0 {
        let mixed = u32::from_le_bytes(*word).wrapping_mul(0xcc9e_2d51).rotate_left(15).wrapping_mul(0x1b87_3593);
        hash = (hash ^ mixed).rotate_left(13).wrapping_mul(5).wrapping_add(0xe654_6b64);
    }
    hash ^= paimon_key.len() as u32;
    hash = (hash ^ (hash >> 16)).wrapping_mul(0x85eb_ca6b);
    hash = (hash ^ (hash >> 13)).wrapping_mul(0xc2b2_ae35);
    Spread(((hash ^ (hash >> 16)) as i32).unsigned_abs())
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
