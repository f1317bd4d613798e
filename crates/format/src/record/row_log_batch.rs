//! Fluss's log batch in its formats other than Arrow. After the header, each record is a length, a change type and a row.

use bytes::Bytes;

use super::cursor::Cursor;
use super::log_batch::{self, APPEND_CHANGE, Produced};
use super::{ChangeBatch, KvBatchBuilder, KvRecord, indexed_row};
use crate::model::{Field, Result, RowFormat, Table, bail};

/// A short `CHAR` takes its full width when indexed, so a small batch could otherwise ask for any amount of memory.
const GROWTH_BYTES_MAX: usize = 64 << 20;

/// A producer's appends as a KV batch without keys. Its rows have yet to be checked.
pub fn to_kv_batch(table: &Table, batch: Bytes, format: RowFormat) -> Result<Bytes> {
    let (produced, _) = Produced::parse_header(batch)?;
    let (fields, mut cursor) = (table.columns_at(produced.schema_id)?, Cursor::new(&produced.payload));
    let (mut builder, mut compacted) = (KvBatchBuilder::default(), Vec::new());
    let mut convert_next = || {
        let length = cursor.u32()? as usize;
        let [APPEND_CHANGE, row @ ..] = cursor.take(length)? else {
            bail!(InvalidRecord, "only appends can be written to a log table");
        };
        let row = match format {
            RowFormat::Compacted => row,
            RowFormat::Indexed => indexed_row::to_compacted(fields, row, &mut compacted).map(|()| &compacted)?,
        };
        builder.push(KvRecord { key: &[], row: Some(row) });
        Ok(())
    };
    (1..=produced.count)
        .try_for_each(|number| convert_next().map_err(|e| e.context(format_args!("record {number}"))))?;
    cursor.finish()?;
    Ok(builder.finish(produced.schema_id, produced.writer))
}

/// Appends one batch, or nothing on an error. `fields` are those of its schema.
pub fn write(out: &mut Vec<u8>, table: &Table, fields: &[Field], batch: &ChangeBatch, format: RowFormat) -> Result<()> {
    let stored_bytes = batch.arrow_message().map_or(Ok(batch.bytes.len()), |arrow| log_batch::decoded_bytes(&arrow))?;
    let (mut records, mut indexed) = (Vec::with_capacity(batch.bytes.len()), Vec::new());
    batch.each_row(fields, |op, row| {
        let row = match format {
            RowFormat::Compacted => row,
            RowFormat::Indexed => indexed_row::from_compacted(fields, row, &mut indexed).map(|()| &indexed)?,
        };
        if records.len() + row.len() > stored_bytes + GROWTH_BYTES_MAX {
            bail!(InvalidRecord, "a batch grows by more than 64 MiB in the table's log format");
        }
        records.extend((1 + row.len() as u32).to_le_bytes());
        records.push(op.fluss_change_type());
        records.extend_from_slice(row);
        Ok(())
    })?;
    log_batch::frame(out, &batch.header.for_fluss(), table.is_log(), |out| out.extend_from_slice(&records))
}
