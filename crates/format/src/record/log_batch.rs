//! Fluss's log batch: a header, a change type for each record unless all are appends, and one
//! Arrow message. Magics 0, 1 and 2 are read; 0 is written.

use arrow_array::RecordBatch;
use bytes::Bytes;

use super::arrow::ipc::{self, Message, Splicer};
pub use super::arrow::ipc::{Compression, decode_payload, decoded_bytes};
use super::arrow::{from_rows, to_rows};
use super::cursor::Cursor;
use super::{WriterSequence, crc32c};
use crate::model::{Field, Result, bail};

#[cfg(test)]
mod tests;

const HEADER_BYTES: usize = 48;
const LENGTH_FROM: usize = 12;
const CHECKED_FROM: usize = 25;
const APPEND_ONLY_ATTRIBUTE: u8 = 1;
pub(super) const APPEND_CHANGE: u8 = 0;

/// A batch from a producer, whose checksum and framing are right. Its payload has not been looked at.
#[derive(Clone, Debug)]
pub struct Produced {
    pub schema_id: u16,
    pub writer: Option<WriterSequence>,
    pub count: u32,
    /// The bare Arrow message.
    pub payload: Bytes,
}

impl Produced {
    /// Reads exactly one batch, which must hold appends only.
    pub fn parse(bytes: Bytes) -> Result<Self> {
        let (produced, is_append_only) = Self::parse_header(bytes)?;
        let mut cursor = Cursor::new(&produced.payload);
        if !is_append_only && cursor.take(produced.count as usize)?.iter().any(|&change| change != APPEND_CHANGE) {
            bail!(InvalidRecord, "only appends can be written to a log table");
        }
        Ok(Self { payload: produced.payload.slice_ref(cursor.rest), ..produced })
    }

    /// The payload is all that follows the header. Also gives whether the batch says that it has appends only.
    pub(super) fn parse_header(bytes: Bytes) -> Result<(Self, bool)> {
        let mut cursor = Cursor::new(&bytes);
        let _base_offset = cursor.u64()?;
        let length = cursor.u32()? as usize;
        if length != cursor.rest.len() {
            bail!(InvalidRecord, "the batch announces {length} bytes but has {}", cursor.rest.len());
        }
        let [magic] = cursor.array()?;
        if magic > 2 {
            bail!(InvalidRecord, "the batch has the unknown magic {magic}");
        }
        let _time_ms = cursor.u64()?;
        if magic == 2 {
            let _leader_epoch = cursor.u32()?;
        }
        if cursor.u32()? != crc32c(cursor.rest) {
            bail!(InvalidRecord, "the batch fails its checksum");
        }
        let schema_id = u16::from_le_bytes(cursor.array()?);
        let [attributes @ (0 | APPEND_ONLY_ATTRIBUTE)] = cursor.array()? else {
            bail!(InvalidRecord, "the batch has unknown attributes");
        };
        let last_offset_delta = cursor.u32()?;
        let writer = WriterSequence::read(&mut cursor)?;
        let count = cursor.u32()?;
        if count == 0 {
            bail!(InvalidRecord, "the batch has no records");
        }
        if last_offset_delta != count - 1 {
            bail!(InvalidRecord, "the batch has {count} records but a last offset delta of {last_offset_delta}");
        }
        if magic > 0 {
            let statistics_bytes = cursor.u32()?;
            cursor.take(statistics_bytes as usize)?;
        }
        Ok((Self { schema_id, writer, count, payload: bytes.slice_ref(cursor.rest) }, attributes != 0))
    }

    /// Decodes the payload and makes sure that each record is a valid row of `fields`. Besides
    /// [`decoded_bytes`], this takes the memory to build one row at a time.
    pub fn check(&self, fields: &[Field]) -> Result<RecordBatch> {
        check_count(self.count, Message::parse(&self.payload)?.row_count)?;
        let batch = decode_payload(fields, &self.payload)?;
        to_rows(fields, &batch, |_| Ok(()))?;
        Ok(batch)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub base_offset: u64,
    pub time_ms: i64,
    pub schema_id: u16,
    pub writer: Option<WriterSequence>,
    pub count: u32,
}

/// The columns that a reader asks for. Clients decode every projected batch with the same columns,
/// whatever its schema id, so those added after a batch was written are sent as nulls.
#[derive(Clone, Copy, Debug)]
pub struct Projection<'a> {
    /// In ascending order, as clients send them.
    pub positions: &'a [usize],
    /// The table's newest columns, which give the types of those that a batch lacks.
    pub latest_fields: &'a [Field],
}

impl<'a> Projection<'a> {
    /// The positions that a batch with `fields` has, and the columns that it lacks.
    fn split(self, fields: &[Field]) -> Result<(&'a [usize], impl Iterator<Item = &'a Field> + use<'a>)> {
        let Self { positions, latest_fields } = self;
        let count = latest_fields.len().max(fields.len());
        if !positions.is_sorted_by(|a, b| a < b) || positions.last().is_none_or(|&last| last >= count) {
            bail!(InvalidRequest, "a projection must list some of the {count} columns, in ascending order");
        }
        let (present, added) = positions.split_at(positions.partition_point(|&position| position < fields.len()));
        Ok((present, added.iter().map(move |&position| &latest_fields[position])))
    }
}

/// Appends one batch of compacted rows, or nothing on an error. Without change types it is
/// append-only, and without rows it is only a header.
pub fn write_changes(
    out: &mut Vec<u8>,
    header: &Header,
    fields: &[Field],
    change_types: Option<&[u8]>,
    rows: &[&[u8]],
    projection: Option<Projection>,
    compression: Compression,
) -> Result<()> {
    check_count(header.count, rows.len())?;
    check_count(header.count, change_types.map_or(rows.len(), <[u8]>::len))?;
    let (present, added) = projection.map(|projection| projection.split(fields)).transpose()?.unzip();
    if rows.is_empty() {
        return write_batch(out, header, change_types, |_| {});
    }
    let stored = from_rows(fields, rows, present)?;
    let added = ipc::null_columns(added.into_iter().flatten(), rows.len())?;
    let message = ipc::encode(stored.columns().iter().cloned().chain(added))?;
    if compression == Compression::None {
        return write_batch(out, header, change_types, |out| out.extend_from_slice(&message));
    }
    let mut splicer = Splicer::new(rows.len(), compression);
    splicer.take_all(&message)?;
    write_batch(out, header, change_types, |out| splicer.finish(out))
}

/// Appends one append-only batch around a checked payload, or nothing on an error. The payload's
/// buffers are never decompressed.
pub fn write_payload(
    out: &mut Vec<u8>,
    header: &Header,
    fields: &[Field],
    payload: &Bytes,
    projection: Option<Projection>,
) -> Result<()> {
    let Some(projection) = projection else {
        return write_batch(out, header, None, |out| out.extend_from_slice(payload));
    };
    let (present, added) = projection.split(fields)?;
    let mut source = Message::parse(payload)?;
    check_count(header.count, source.row_count)?;
    let mut splicer = Splicer::new(source.row_count, source.compression);
    for (position, field) in fields.iter().enumerate() {
        match present.binary_search(&position) {
            Ok(_) => splicer.take_column(&mut source, field)?,
            Err(_) => ipc::skip_column(&mut source, field)?,
        }
    }
    let added = ipc::null_columns(added, source.row_count)?;
    source.finish()?;
    if !added.is_empty() {
        splicer.take_all(&ipc::encode(added)?)?;
    }
    write_batch(out, header, None, |out| splicer.finish(out))
}

fn write_batch(
    out: &mut Vec<u8>,
    header: &Header,
    change_types: Option<&[u8]>,
    write_message: impl FnOnce(&mut Vec<u8>),
) -> Result<()> {
    frame(out, header, change_types.is_none(), |out| {
        out.extend_from_slice(change_types.unwrap_or_default());
        write_message(out);
    })
}

pub(super) fn frame(
    out: &mut Vec<u8>,
    header: &Header,
    is_append_only: bool,
    write_records: impl FnOnce(&mut Vec<u8>),
) -> Result<()> {
    let start = out.len();
    out.resize(start + HEADER_BYTES, 0);
    write_records(out);
    let batch = &mut out[start..];
    let Ok(size_bytes) = i32::try_from(batch.len()) else {
        out.truncate(start);
        bail!(TooLarge, "the batch takes more than 2 GiB");
    };
    batch[..8].copy_from_slice(&header.base_offset.to_le_bytes());
    batch[8..12].copy_from_slice(&(size_bytes - LENGTH_FROM as i32).to_le_bytes());
    batch[13..21].copy_from_slice(&header.time_ms.to_le_bytes());
    batch[25..27].copy_from_slice(&header.schema_id.to_le_bytes());
    batch[27] = if is_append_only { APPEND_ONLY_ATTRIBUTE } else { 0 };
    // A batch without records still uses one offset.
    batch[28..32].copy_from_slice(&header.count.saturating_sub(1).to_le_bytes());
    WriterSequence::write(header.writer, &mut batch[32..]);
    batch[44..48].copy_from_slice(&header.count.to_le_bytes());
    let checksum = crc32c(&batch[CHECKED_FROM..]);
    batch[21..CHECKED_FROM].copy_from_slice(&checksum.to_le_bytes());
    Ok(())
}

fn check_count(announced: u32, actual: usize) -> Result<()> {
    if announced as usize != actual {
        bail!(InvalidRecord, "the batch announces {announced} records but has {actual}");
    }
    Ok(())
}
