//! The KV batch: the upserts and deletes that a writer sends to one bucket.

use bytes::Bytes;

use super::crc32c;
use super::cursor::{Cursor, put_prefixed};
use crate::model::{Result, bail};

const HEADER_BYTES: usize = 28;
const CHECKED_FROM: usize = 9;

/// A batch's place in its writer's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WriterSequence {
    pub id: i64,
    pub sequence: i32,
    /// Of the request that the batch is part of, if the sender wants a retry told from a reused sequence.
    /// It travels beside a KV batch, not in it.
    pub digest: Option<u64>,
}

impl WriterSequence {
    pub const fn new(id: i64, sequence: i32) -> Self {
        Self { id, sequence, digest: None }
    }

    /// The first batch of a new writer.
    pub fn first() -> Self {
        Self::new(Self::random_id(), 0)
    }

    pub fn random_id() -> i64 {
        rand::random_range(1..=i64::MAX)
    }

    pub fn next(self) -> Self {
        Self::new(self.id, self.sequence.checked_add(1).unwrap_or(0))
    }

    /// A writer has a sequence for each original partition of a historical bucket, so there it goes
    /// by another id in each. Ids are random, so these collide no more often than they do.
    pub fn within(self, original_partition: u64) -> Self {
        Self { id: self.id ^ (original_partition.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 1) as i64, ..self }
    }

    /// A writer id of -1 means that there is none.
    pub(super) fn read(cursor: &mut Cursor) -> Result<Option<Self>> {
        let (id, sequence) = (cursor.u64()? as i64, cursor.u32()? as i32);
        if id < -1 || (id >= 0 && sequence < 0) {
            bail!(InvalidRecord, "writer {id} with sequence {sequence}: neither may be negative");
        }
        Ok((id >= 0).then_some(Self::new(id, sequence)))
    }

    pub(super) fn write(writer: Option<Self>, out: &mut [u8]) {
        let Self { id, sequence, .. } = writer.unwrap_or(Self::new(-1, -1));
        out[..8].copy_from_slice(&id.to_le_bytes());
        out[8..12].copy_from_slice(&sequence.to_le_bytes());
    }
}

#[derive(Clone, Copy)]
pub struct KvRecord<'a> {
    pub key: &'a [u8],
    /// `None` deletes.
    pub row: Option<&'a [u8]>,
}

/// A batch whose checksum and framing are right. Its rows have not been looked at.
pub struct KvBatch {
    pub schema_id: u16,
    pub writer: Option<WriterSequence>,
    pub count: usize,
    records: Bytes,
}

impl KvBatch {
    pub fn parse(bytes: Bytes) -> Result<Self> {
        let mut cursor = Cursor::new(&bytes);
        let length = cursor.u32()? as usize;
        if length != cursor.rest.len() {
            bail!(InvalidRecord, "the batch announces {length} bytes but has {}", cursor.rest.len());
        }
        if let [magic @ 1..=u8::MAX] = cursor.array()? {
            bail!(InvalidRecord, "the batch has the unknown magic {magic}");
        }
        if cursor.u32()? != crc32c(cursor.rest) {
            bail!(InvalidRecord, "the batch fails its checksum");
        }
        let schema_id = u16::from_le_bytes(cursor.array()?);
        if cursor.array()? != [0] {
            bail!(InvalidRecord, "the batch has unknown attributes");
        }
        let writer = WriterSequence::read(&mut cursor)?;
        let count = cursor.u32()? as usize;
        for _ in 0..count {
            read_record(&mut cursor)?;
        }
        cursor.finish()?;
        Ok(Self { schema_id, writer, count, records: bytes.slice(HEADER_BYTES..) })
    }

    /// The same batch, with each record pushed anew by `rewrite`.
    pub fn rewritten(&self, schema_id: u16, mut rewrite: impl FnMut(KvRecord, &mut KvBatchBuilder)) -> Self {
        let mut builder = KvBatchBuilder::default();
        self.records().for_each(|record| rewrite(record, &mut builder));
        Self {
            schema_id,
            writer: self.writer,
            count: builder.count(),
            records: Bytes::from(builder.bytes).slice(HEADER_BYTES..),
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.records.len()
    }

    /// A key or a row of this batch, without a copy.
    pub fn share(&self, part: &[u8]) -> Bytes {
        self.records.slice_ref(part)
    }

    pub fn records(&self) -> impl Iterator<Item = KvRecord<'_>> {
        let mut cursor = Cursor::new(&self.records);
        (0..self.count).map(move |_| read_record(&mut cursor).expect("parse() walked these records"))
    }
}

#[inline]
fn read_record<'a>(cursor: &mut Cursor<'a>) -> Result<KvRecord<'a>> {
    let length = cursor.u32()? as usize;
    let mut record = Cursor::new(cursor.take(length)?);
    let key = record.prefixed()?;
    Ok(KvRecord { key, row: (!record.rest.is_empty()).then_some(record.rest) })
}

#[derive(Clone)]
pub struct KvBatchBuilder {
    bytes: Vec<u8>,
    count: u32,
}

impl Default for KvBatchBuilder {
    fn default() -> Self {
        Self { bytes: vec![0; HEADER_BYTES], count: 0 }
    }
}

impl KvBatchBuilder {
    pub fn push(&mut self, KvRecord { key, row }: KvRecord) {
        let start = self.bytes.len();
        self.bytes.extend([0; 4]);
        put_prefixed(&mut self.bytes, key);
        self.bytes.extend_from_slice(row.unwrap_or_default());
        let length = (self.bytes.len() - start - 4) as u32;
        self.bytes[start..start + 4].copy_from_slice(&length.to_le_bytes());
        self.count += 1;
    }

    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn count(&self) -> usize {
        self.count as usize
    }

    /// The finished batch. It can be finished again under another writer.
    pub fn finish(&self, schema_id: u16, writer: Option<WriterSequence>) -> Bytes {
        let mut bytes = self.bytes.clone();
        let length = bytes.len() as u32 - 4;
        bytes[..4].copy_from_slice(&length.to_le_bytes());
        bytes[9..11].copy_from_slice(&schema_id.to_le_bytes());
        WriterSequence::write(writer, &mut bytes[12..]);
        bytes[24..28].copy_from_slice(&self.count.to_le_bytes());
        let checksum = crc32c(&bytes[CHECKED_FROM..]);
        bytes[5..9].copy_from_slice(&checksum.to_le_bytes());
        bytes.into()
    }
}
