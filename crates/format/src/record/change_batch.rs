//! The change batch: what one KV batch did to its bucket. It is the unit of the log, of
//! replication and of the changelog. Its records carry the key and the whole row, so a standby
//! applies them without merging. In a log table it holds rows with no key, or a producer's Arrow message.

use std::ops::Range;

use bytes::Bytes;

use super::cursor::{Cursor, put_prefixed};
use super::{WriterSequence, arrow, crc32c, log_batch, packing};
use crate::model::{ErrorCode, Field, LeaderEpoch, Offset, Original, PartitionId, Result, bail};

const VERSION: u8 = 1;
pub(super) const KIND_AT: usize = 9;
pub(super) const KEYED_CHANGES: u8 = 0;
const ARROW_MESSAGE: u8 = 1;
pub(super) const PACKED_CHANGES: u8 = 2;
const CHECKED_FROM: usize = 8;
/// A batch with no writer has this as its sequence if it stands in for a lost change.
const PLACEHOLDER: WriterSequence = WriterSequence::new(-1, -2);
/// Ends a batch whose records are followed by its writer's digest. The header has no room for that, and readers
/// that know nothing of it stop at the last record.
const DIGEST_MARK: &[u8] = b"DGST";

/// The kind of a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    Insert = 1,
    UpdateBefore = 2,
    UpdateAfter = 3,
    Delete = 4,
    /// A row of a log table.
    Append = 5,
}

impl Op {
    pub fn fluss_change_type(self) -> u8 {
        if self == Self::Append { log_batch::APPEND_CHANGE } else { self as u8 }
    }

    /// `+I`, `-U`, `+U`, `-D` or `+A`.
    pub fn symbol(self) -> &'static str {
        ["+I", "-U", "+U", "-D", "+A"][self as usize - 1]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchHeader {
    pub size_bytes: usize,
    pub schema_id: u16,
    pub count: u32,
    pub base_offset: Offset,
    pub leader_epoch: LeaderEpoch,
    pub time_ms: i64,
    pub writer: Option<WriterSequence>,
    /// It has no records, and takes the offset of a change that was lost to damage.
    pub is_placeholder: bool,
    is_arrow: bool,
    original_partition: PartitionId,
    /// Where the records begin: after the original partition's name, if there is one.
    records_start: usize,
}

impl BatchHeader {
    pub fn for_fluss(&self) -> log_batch::Header {
        let Self { base_offset, time_ms, schema_id, writer, count, .. } = *self;
        log_batch::Header { base_offset, time_ms, schema_id, writer, count }
    }

    pub const BYTES: usize = 62;

    /// A quick test, for searching damaged files.
    pub fn may_start(bytes: &[u8]) -> bool {
        matches!(bytes.get(8..10), Some([VERSION, KEYED_CHANGES | ARROW_MESSAGE | PACKED_CHANGES]))
    }

    /// Reads the header without verifying the checksum. The writer lacks its digest.
    pub fn peek(bytes: &[u8]) -> Result<Self> {
        let mut cursor = Cursor::new(bytes);
        let size_bytes = cursor.u32()? as usize;
        cursor.u32()?;
        let [VERSION, kind @ (KEYED_CHANGES | ARROW_MESSAGE | PACKED_CHANGES)] = cursor.array()? else {
            bail!(Damaged, "the batch has an unknown version");
        };
        let schema_id = u16::from_le_bytes(cursor.array()?);
        let (count, base_offset, leader_epoch) = (cursor.u32()?, cursor.u64()?, cursor.u64()?);
        let time_ms = cursor.u64()? as i64;
        let writer = WriterSequence::read(&mut cursor)?;
        let is_placeholder = writer.is_none() && bytes[48..52] == PLACEHOLDER.sequence.to_le_bytes();
        let (original_partition, is_arrow) = (cursor.u64()?, kind == ARROW_MESSAGE);
        let records_start = Self::BYTES + usize::from(u16::from_le_bytes(cursor.array()?));
        let least_bytes = if kind == PACKED_CHANGES { packing::HEAD_BYTES } else { records_start };
        if size_bytes < least_bytes || base_offset > i64::MAX as u64 {
            bail!(Damaged, "the batch has an impossible length or offset");
        }
        Ok(Self {
            size_bytes,
            schema_id,
            count,
            base_offset,
            leader_epoch: LeaderEpoch(leader_epoch),
            time_ms,
            writer,
            is_placeholder,
            is_arrow,
            original_partition,
            records_start,
        })
    }

    /// The writer as the bucket tells it from others.
    pub fn scoped_writer(&self) -> Option<WriterSequence> {
        self.writer.map(|writer| writer.within(self.original_partition))
    }

    /// A batch that changed nothing still uses one offset.
    pub fn end_offset(&self) -> Offset {
        self.base_offset + u64::from(self.count.max(1))
    }
}

pub struct ChangeRecord<'a> {
    pub op: Op,
    pub key: &'a [u8],
    pub row: &'a [u8],
}

/// A batch whose checksum is right.
#[derive(Clone, Debug)]
pub struct ChangeBatch {
    pub header: BatchHeader,
    pub bytes: Bytes,
    /// The compressed form that logs have in its place, if any. Clients never get that.
    pub packed: Option<Bytes>,
}

impl ChangeBatch {
    /// Verifies the batch at the front of `bytes` and takes it off, without unpacking it.
    pub fn take_stored(bytes: &mut Bytes) -> Result<(BatchHeader, Bytes)> {
        let header = BatchHeader::peek(bytes).map_err(|e| e.with_code(ErrorCode::Damaged))?;
        let intact = |batch: &[u8]| batch[4..CHECKED_FROM] == crc32c(&batch[CHECKED_FROM..]).to_le_bytes();
        if !bytes.get(..header.size_bytes).is_some_and(intact) {
            bail!(Damaged, "a batch is cut short or fails its checksum");
        }
        Ok((header, bytes.split_to(header.size_bytes)))
    }

    /// Verifies the batch at the front of `bytes` and takes it off.
    pub fn take(bytes: &mut Bytes) -> Result<Self> {
        let (header, stored) = Self::take_stored(bytes)?;
        let mut batch = Self { header, bytes: stored, packed: None };
        if batch.bytes[KIND_AT] == PACKED_CHANGES {
            let plain = packing::unpack(&batch.bytes)?;
            batch = Self { header: BatchHeader::peek(&plain)?, bytes: plain, packed: Some(batch.bytes) };
        }
        batch.header.writer =
            header.writer.map(|writer| WriterSequence { digest: batch.trailer().map(|(_, digest)| digest), ..writer });
        Ok(batch)
    }

    /// As a log has it.
    pub fn stored(&self) -> &Bytes {
        self.packed.as_ref().unwrap_or(&self.bytes)
    }

    /// Enough of a batch's start for [`Self::size_in_memory`].
    pub const HEAD_BYTES: usize = packing::HEAD_BYTES;

    /// What taking the batch at the front of `stored` would hold. Nothing has been verified.
    pub fn size_in_memory(stored: &[u8]) -> usize {
        packing::unpacked_bytes(stored)
            .unwrap_or_else(|| BatchHeader::peek(stored).map_or(0, |header| header.size_bytes))
    }

    /// Of a conditional batch. They lie between its records and its digest.
    pub fn outcomes(&self) -> Option<Bytes> {
        self.trailer().filter(|(outcomes, _)| !outcomes.is_empty()).map(|(outcomes, _)| self.bytes.slice_ref(outcomes))
    }

    pub fn original_partition_id(&self) -> PartitionId {
        self.header.original_partition
    }

    fn trailer(&self) -> Option<(&[u8], u64)> {
        let payload = self.bytes[self.header.records_start..].strip_suffix(DIGEST_MARK);
        // A row can end like the mark too, so only the end of the records tells.
        let mut cursor = Cursor::new(payload.filter(|_| !self.header.is_arrow)?);
        for _ in 0..self.header.count {
            read_record(&mut cursor).ok()?;
        }
        cursor.rest.split_last_chunk().map(|(outcomes, digest)| (outcomes, u64::from_le_bytes(*digest)))
    }

    /// Verifies batches that lie back to back.
    pub fn split(mut bytes: Bytes) -> Result<Vec<Self>> {
        std::iter::from_fn(|| (!bytes.is_empty()).then(|| Self::take(&mut bytes))).collect()
    }

    /// For a client.
    pub fn join(batches: &[Self]) -> Bytes {
        concat(batches.iter().map(|batch| &batch.bytes).collect())
    }

    /// For another log.
    pub fn join_stored(batches: &[Self]) -> Bytes {
        concat(batches.iter().map(Self::stored).collect())
    }

    /// In the historical partition: the name of the one that the rows belong to.
    pub fn original_partition(&self) -> Option<&str> {
        str::from_utf8(&self.bytes[BatchHeader::BYTES..self.header.records_start]).ok().filter(|name| !name.is_empty())
    }

    /// A record's key, without the original partition that it starts with in the historical one.
    pub fn own_key<'a>(&self, key: &'a [u8]) -> &'a [u8] {
        let name_bytes = self.header.records_start - BatchHeader::BYTES;
        if name_bytes == 0 { key } else { key.get(size_of::<u32>() + name_bytes..).unwrap_or_default() }
    }

    /// What a producer sent, if the batch has that in place of records.
    pub fn arrow_message(&self) -> Option<Bytes> {
        self.header.is_arrow.then(|| self.bytes.slice(self.header.records_start..))
    }

    /// Each change with its row, whatever the payload. `columns` are those of the batch's schema.
    pub fn each_row(&self, columns: &[Field], mut each: impl FnMut(Op, &[u8]) -> Result<()>) -> Result<()> {
        match self.arrow_message() {
            Some(message) => {
                let decoded = log_batch::decode_payload(columns, &message)?;
                arrow::stored_to_rows(columns, &decoded, |row| each(Op::Append, row))
            }
            None => self.records().try_for_each(|record| record.and_then(|record| each(record.op, record.row))),
        }
    }

    /// None for an Arrow message.
    pub fn records(&self) -> impl Iterator<Item = Result<ChangeRecord<'_>>> {
        let mut cursor = Cursor::new(&self.bytes[self.header.records_start..]);
        (0..if self.header.is_arrow { 0 } else { self.header.count }).map(move |_| read_record(&mut cursor))
    }
}

fn concat(parts: Vec<&Bytes>) -> Bytes {
    match parts[..] {
        [only] => only.clone(),
        _ => Vec::from_iter(parts.iter().map(|part| &part[..])).concat().into(),
    }
}

/// Fills in the length and the checksum.
pub(super) fn seal(batch: &mut [u8]) {
    let (size_bytes, checksum) = (batch.len() as u32, crc32c(&batch[CHECKED_FROM..]));
    batch[..4].copy_from_slice(&size_bytes.to_le_bytes());
    batch[4..CHECKED_FROM].copy_from_slice(&checksum.to_le_bytes());
}

#[inline(always)]
fn read_record<'a>(cursor: &mut Cursor<'a>) -> Result<ChangeRecord<'a>> {
    let op = match cursor.array()? {
        [1] => Op::Insert,
        [2] => Op::UpdateBefore,
        [3] => Op::UpdateAfter,
        [4] => Op::Delete,
        [5] => Op::Append,
        [other] => bail!(Damaged, "a change has the unknown kind {other}"),
    };
    Ok(ChangeRecord { op, key: cursor.prefixed()?, row: cursor.prefixed()? })
}

pub struct ChangeBatchBuilder {
    bytes: Vec<u8>,
    count: u32,
}

impl ChangeBatchBuilder {
    pub fn with_capacity(size_bytes: usize) -> Self {
        let mut bytes = Vec::with_capacity(BatchHeader::BYTES + size_bytes);
        bytes.resize(BatchHeader::BYTES, 0);
        Self { bytes, count: 0 }
    }

    /// For the historical partition.
    pub fn for_original(original: &Original, size_bytes: usize) -> Self {
        let mut builder = Self::with_capacity(original.name.len() + size_bytes);
        builder.bytes[52..60].copy_from_slice(&original.id.to_le_bytes());
        builder.bytes[60..62].copy_from_slice(&(original.name.len() as u16).to_le_bytes());
        builder.bytes.extend_from_slice(original.name.as_bytes());
        builder
    }

    pub fn of_arrow_message(message: &[u8], count: u32) -> Self {
        let mut bytes = Self::with_capacity(message.len()).bytes;
        bytes[KIND_AT] = ARROW_MESSAGE;
        bytes.extend_from_slice(message);
        Self { bytes, count }
    }

    pub fn placeholder(offset: Offset, leader_epoch: LeaderEpoch, time_ms: i64) -> ChangeBatch {
        Self::with_capacity(0).finish(1, offset, leader_epoch, time_ms, Some(PLACEHOLDER))
    }

    /// Returns where the row lies in [`Self::bytes`].
    pub fn push(&mut self, op: Op, key: &[u8], row: &[u8]) -> Range<usize> {
        self.bytes.push(op as u8);
        put_prefixed(&mut self.bytes, key);
        put_prefixed(&mut self.bytes, row);
        self.count += 1;
        self.bytes.len() - row.len()..self.bytes.len()
    }

    /// After the last record. The batch's writer must have a digest.
    pub fn push_outcomes(&mut self, outcomes: &[u8]) {
        self.bytes.extend_from_slice(outcomes);
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn finish(
        self,
        schema_id: u16,
        base_offset: Offset,
        leader_epoch: LeaderEpoch,
        time_ms: i64,
        writer: Option<WriterSequence>,
    ) -> ChangeBatch {
        let Self { mut bytes, count } = self;
        if let Some(digest) = writer.and_then(|writer| writer.digest) {
            assert_eq!(bytes[KIND_AT], KEYED_CHANGES, "an Arrow message runs to the end of its batch");
            bytes.extend_from_slice(&digest.to_le_bytes());
            bytes.extend_from_slice(DIGEST_MARK);
        }
        bytes[8] = VERSION;
        bytes[10..12].copy_from_slice(&schema_id.to_le_bytes());
        bytes[12..16].copy_from_slice(&count.to_le_bytes());
        bytes[16..24].copy_from_slice(&base_offset.to_le_bytes());
        bytes[24..32].copy_from_slice(&leader_epoch.0.to_le_bytes());
        bytes[32..40].copy_from_slice(&time_ms.to_le_bytes());
        WriterSequence::write(writer, &mut bytes[40..]);
        seal(&mut bytes);
        let header = BatchHeader::peek(&bytes).expect("the header was just written");
        ChangeBatch {
            header: BatchHeader { writer: header.writer.and(writer), ..header },
            bytes: bytes.into(),
            packed: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_digest_is_read_back_and_no_row_passes_for_one() {
        for digest in [None, Some(0), Some(u64::MAX)] {
            for rows in [&[][..], &[&b"plain"[..], b"12345678DGST"]] {
                let mut builder = ChangeBatchBuilder::with_capacity(0);
                rows.iter().for_each(|row| _ = builder.push(Op::Insert, b"key", row));
                let writer = Some(WriterSequence { id: 7, sequence: 1, digest });
                let built = builder.finish(1, 0, LeaderEpoch(0), 0, writer);
                let read = ChangeBatch::take(&mut built.bytes.clone()).unwrap();
                assert_eq!([built.header.writer, read.header.writer], [writer; 2]);
                assert_eq!(Vec::from_iter(read.records().map(|record| record.unwrap().row)), rows);
            }
        }
    }
}
