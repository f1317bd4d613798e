//! Stored keys back to values: the reverse of `key.rs`.

use super::cursor::Cursor;
use super::row::decode_row;
use super::slots::{VariableArea, decode_raw};
use crate::model::text::quote;
use crate::model::{Field, Result, Table, Value, bail, limits};

/// The values of `table.stored_key`, in that order, from an untrusted key.
pub fn decode_key(table: &Table, key: &[u8]) -> Result<Vec<Value>> {
    if key.len() > limits::KEY_BYTES {
        bail!(TooLarge, "the key takes {} bytes; the limit is 64 KiB", key.len());
    }
    let fields: Vec<_> = table.stored_key.iter().map(|&column| table.columns()[column].clone()).collect();
    if table.bucket_key == table.stored_key {
        return decode_paimon_key(&fields, key);
    }
    // A compacted key is a row without its null bits.
    decode_row(&fields, &[&vec![0; fields.len().div_ceil(8)], key].concat())
}

fn decode_paimon_key(fields: &[Field], key: &[u8]) -> Result<Vec<Value>> {
    let is_zero = |bytes: &[u8]| bytes.iter().all(|&byte| byte == 0);
    let mut cursor = Cursor::new(key);
    if !is_zero(cursor.take((fields.len() + 71) / 64 * 8)?) {
        bail!(InvalidRecord, "the key has a null column or an unknown header");
    }
    let slots = cursor.take(8 * fields.len())?;
    let mut area = VariableArea { unread: cursor, end: key.len() };
    let decode = |(field, slot): (&Field, _)| {
        let raw = area.read_slot(&field.data_type.kind, slot);
        raw.and_then(|raw| decode_raw(&field.data_type, Some(raw), true))
            .map_err(|e| e.context(format_args!("column {}", quote(&field.name))))
    };
    let values = fields.iter().zip(slots.chunks_exact(8)).map(decode).collect::<Result<_>>()?;
    // The most padding follows a one-byte DECIMAL in its 16 reserved bytes.
    let padding = area.unread.rest;
    if padding.len() >= 16 || !is_zero(padding) || !key.len().is_multiple_of(8) {
        bail!(InvalidRecord, "the key does not end where its columns do");
    }
    Ok(values)
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::StdRng;

    use super::*;
    use crate::model::{ErrorCode, Schema, TableDescriptor};
    use crate::record::arrow::samples::{SCALARS, mangle, random_value, vectors};
    use crate::record::{Cells, KeyEncoder, encode_row};

    /// Tables with Paimon and with compacted keys, whose key order is not their column order.
    fn tables() -> [Table; 2] {
        let columns = Field::parse_list(SCALARS).unwrap();
        let key: Vec<_> = columns.iter().rev().map(|column| column.name.clone()).collect();
        [Vec::new(), key[..1].to_vec()].map(|bucket_key| {
            let mut descriptor = TableDescriptor::new(Schema::new(columns.clone(), key.clone()));
            descriptor.bucket_key = bucket_key;
            Table::new(1, "t".parse().unwrap(), 1, descriptor.with_defaults(1)).unwrap()
        })
    }

    fn random_key(table: &Table, random: &mut StdRng) -> (Vec<Value>, Vec<u8>) {
        let values: Vec<_> = table.columns().iter().map(|column| random_value(&column.data_type, random)).collect();
        let (mut row, mut cells) = (Vec::new(), Cells::default());
        encode_row(table.columns(), |column| Some(&values[column]), &mut row, &mut cells).unwrap();
        let key = KeyEncoder::default().key(table, &row, &cells).unwrap().0.to_vec();
        (table.stored_key.iter().map(|&column| values[column].clone()).collect(), key)
    }

    #[test]
    fn keys_of_every_type_decode_to_their_values() {
        let mut random = StdRng::seed_from_u64(1);
        for table in tables() {
            for _ in 0..200 {
                let (values, key) = random_key(&table, &mut random);
                assert_eq!(decode_key(&table, &key).unwrap(), values);
            }
        }
    }

    #[test]
    fn the_clients_keys_decode_to_their_inputs() {
        for case in vectors("bucketing").iter().filter(|case| case["lake_format"] == "paimon") {
            let table = Table::example(&format!("k {}", case["type"].as_str().unwrap()), &["k"], &[]).unwrap();
            let input = crate::model::json::to_value(&case["input"], &table.columns()[0].data_type).unwrap();
            assert_eq!(decode_key(&table, &hex::decode(case["key"].as_str().unwrap()).unwrap()).unwrap(), [input]);
        }
    }

    #[test]
    fn a_mangled_key_is_refused_or_else_decodes() {
        let mut random = StdRng::seed_from_u64(2);
        for table in tables() {
            let (_, key) = random_key(&table, &mut random);
            assert!(
                (0..key.len()).all(|length| decode_key(&table, &key[..length]).is_err() || length + 8 == key.len())
            );
            assert!(decode_key(&table, &[&key[..], &[1; 8]].concat()).is_err());
            assert_eq!(decode_key(&table, &vec![0; limits::KEY_BYTES + 8]).unwrap_err().code, ErrorCode::TooLarge);
            let refused = (0..3000).filter(|_| decode_key(&table, &mangle(&key, &mut random)).is_err()).count();
            assert!((300..2900).contains(&refused), "{refused}");
        }
    }
}
