//! The server's parsers, and the inputs that the targets give them.

pub use tabletd_format::record::arrow::samples;
pub use tabletd_format::{frame, model, record};

use model::{Field, Schema, Table, TableDescriptor};
use rand::SeedableRng;
use rand::rngs::StdRng;

/// Valid bytes, and what is needed to read them.
pub struct Sample<T> {
    pub context: T,
    pub bytes: Vec<u8>,
}

/// The first byte of `input` picks a sample. If the second is odd, the rest replaces the sample's
/// bytes; otherwise it lists edits to them, each a 16-bit position and a new byte.
pub fn edited<'a, T>(samples: &'a [Sample<T>], input: &[u8]) -> Option<(&'a T, Vec<u8>)> {
    let [choice, mode, rest @ ..] = input else { return None };
    let sample = &samples[usize::from(*choice) % samples.len()];
    if mode % 2 == 1 {
        return Some((&sample.context, rest.to_vec()));
    }
    let mut bytes = sample.bytes.clone();
    for &[low, high, byte] in rest.as_chunks().0 {
        bytes[usize::from(u16::from_le_bytes([low, high])) % sample.bytes.len()] = byte;
    }
    Some((&sample.context, bytes))
}

/// Narrow schemas that together have every type, each with valid rows.
pub fn schemas_with_rows(row_count: usize) -> impl Iterator<Item = (Vec<Field>, Vec<Vec<u8>>)> {
    let mut random = StdRng::seed_from_u64(1);
    let schemas: Vec<_> = samples::every_type().chunks(2).map(<[Field]>::to_vec).collect();
    schemas.into_iter().map(move |fields| {
        let rows = samples::random_rows(&fields, row_count, &mut random);
        (fields, rows)
    })
}

/// A table whose key is all of `columns`, and whose bucket key is the first `bucket_columns` of them.
pub fn keyed_table(columns: &[Field], bucket_columns: usize) -> Table {
    let key: Vec<_> = columns.iter().map(|column| column.name.clone()).collect();
    let mut descriptor = TableDescriptor::new(Schema::new(columns.to_vec(), key.clone()));
    descriptor.bucket_key = key[..bucket_columns].to_vec();
    Table::new(1, "fuzz".parse().unwrap(), 1, descriptor.with_defaults(1)).unwrap()
}

/// Writes the checksum of `bytes[from..]` just before it, if the bytes reach that far.
pub fn repair_checksum(bytes: &mut [u8], from: usize) {
    if let Some((head, checked)) = bytes.split_at_mut_checked(from) {
        head[from - 4..].copy_from_slice(&record::crc32c(checked).to_le_bytes());
    }
}

/// Writes the length of `bytes[from..]` just before it, if the bytes reach that far.
pub fn repair_length(bytes: &mut [u8], from: usize) {
    if let Some((head, rest)) = bytes.split_at_mut_checked(from) {
        head[from - 4..].copy_from_slice(&(rest.len() as u32).to_le_bytes());
    }
}
