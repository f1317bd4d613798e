//! Blocks of stored batches, each a zstd frame, and then their index. An object's name says where the index begins.

use std::io::{BufReader, BufWriter, Cursor, IntoInnerError};
use std::ops::Range;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tabletd_core::archive::Span;
use tabletd_core::log::LogSummary;
use zstd::bulk::Compressor;

use super::spares::Spares;
use crate::model::{BucketId, LeaderEpoch, Result, error};
use crate::record::{BatchHeader, ChangeBatch, crc32c};
use crate::remote::Remote;

/// What one request fetches for a reader.
const BLOCK_BYTES: usize = 1 << 20;
const LEVEL: i32 = 1;
/// It does little more than copy.
const HASTY_LEVEL: i32 = -10_000;
/// So many blocks get that level after a full one that did not shrink by a quarter.
const HASTY_BLOCKS: u32 = 64;

/// Batches of one bucket and one epoch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Block {
    pub bucket: BucketId,
    pub span: Span,
    pub place: Range<u64>,
    pub plain_bytes: usize,
}

/// A summary grows with the log's writers, so its JSON is never held whole, and a reader of blocks passes over it.
#[derive(Serialize, Deserialize)]
pub struct Index<S = serde::de::IgnoredAny> {
    pub blocks: Vec<Block>,
    /// Of the log at a segment's end.
    pub summary: Option<S>,
}

pub struct Object {
    pub bytes: Bytes,
    pub index_at: u64,
}

pub struct Writer {
    bytes: Vec<u8>,
    blocks: Vec<Block>,
    /// The batches of the last block, until it is compressed.
    open: Vec<u8>,
    compressor: Compressor<'static>,
    hasty_blocks: u32,
    /// How much it has unpacked, or `None` if packed batches stay as they are.
    pub unpacked_bytes: Option<usize>,
    spares: Spares,
}

impl AsRef<Span> for Block {
    fn as_ref(&self) -> &Span {
        &self.span
    }
}

impl Block {
    /// The batches have checksums of their own.
    pub fn decompress(&self, path: &str, compressed: &[u8]) -> Result<Bytes> {
        let plain = zstd::bulk::decompress(compressed, self.plain_bytes).ok();
        let whole = plain.filter(|plain| plain.len() == self.plain_bytes);
        whole.map(Bytes::from).ok_or_else(|| error!(Damaged, "remote file {path} has a damaged block"))
    }

    pub fn range(&self) -> Range<usize> {
        self.place.start as usize..self.place.end as usize
    }
}

/// `Damaged` if it is missing.
pub async fn fetch(remote: &Remote, path: &str, place: impl std::ops::RangeBounds<u64>) -> Result<Bytes> {
    remote.read_part(path, place).await?.ok_or_else(|| error!(Damaged, "remote file {path} is missing"))
}

impl<S: DeserializeOwned> Index<S> {
    pub async fn read(remote: &Remote, path: &str, index_at: u64) -> Result<Self> {
        let bytes = fetch(remote, path, index_at..).await?;
        let checked = bytes.split_last_chunk().filter(|(frame, checksum)| **checksum == crc32c(frame).to_le_bytes());
        let json = checked.and_then(|(frame, _)| zstd::Decoder::with_buffer(frame).ok());
        let index = json.and_then(|json| serde_json::from_reader(BufReader::new(json)).ok());
        index.ok_or_else(|| error!(Damaged, "remote file {path} has a damaged index"))
    }
}

impl Writer {
    pub fn new() -> Result<Self> {
        Self::reusing(Spares::default())
    }

    pub fn reusing(spares: Spares) -> Result<Self> {
        let (bytes, compressor) = (spares.take(), Compressor::new(LEVEL)?);
        Ok(Self {
            bytes,
            blocks: Vec::new(),
            open: Vec::new(),
            compressor,
            hasty_blocks: 0,
            unpacked_bytes: Some(0),
            spares,
        })
    }

    pub fn size_bytes(&self) -> usize {
        self.bytes.len() + self.open.len()
    }

    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    pub fn push(&mut self, bucket: BucketId, era: LeaderEpoch, header: &BatchHeader, stored: &[u8]) -> Result<()> {
        let size_bytes = ChangeBatch::size_in_memory(stored);
        let unpacked = match &mut self.unpacked_bytes {
            Some(unpacked_bytes) if stored.len() < size_bytes && size_bytes <= BLOCK_BYTES => {
                *unpacked_bytes += size_bytes;
                Some(ChangeBatch::take(&mut Bytes::copy_from_slice(stored))?)
            }
            _ => None,
        };
        let stored = unpacked.as_ref().map_or(stored, |batch| &batch.bytes);
        let (start, end, epoch) = (header.base_offset, header.end_offset(), header.leader_epoch);
        let has_room = !self.open.is_empty() && self.open.len() + stored.len() <= BLOCK_BYTES;
        match self.blocks.last_mut().filter(|last| has_room && (last.bucket, last.span.epoch) == (bucket, epoch)) {
            Some(last) => (last.span.end, last.span.last_time_ms) = (end, header.time_ms),
            None => {
                self.close_block()?;
                let span = Span { start, end, epoch, era, last_time_ms: header.time_ms };
                self.blocks.push(Block { bucket, span, place: 0..0, plain_bytes: 0 });
            }
        }
        if stored.len() > BLOCK_BYTES {
            return self.compress_as_last_block(stored);
        }
        self.open.extend_from_slice(stored);
        Ok(())
    }

    pub fn push_compressed(&mut self, block: &Block, compressed: &[u8]) -> Result<()> {
        self.close_block()?;
        let start = self.bytes.len() as u64;
        self.bytes.extend_from_slice(compressed);
        self.blocks.push(Block { place: start..self.bytes.len() as u64, ..block.clone() });
        Ok(())
    }

    fn close_block(&mut self) -> Result<()> {
        let mut open = std::mem::take(&mut self.open);
        if !open.is_empty() {
            self.compress_as_last_block(&open)?;
        }
        open.clear();
        self.open = open;
        Ok(())
    }

    fn compress_as_last_block(&mut self, plain: &[u8]) -> Result<()> {
        self.compressor.set_compression_level(if self.hasty_blocks > 0 { HASTY_LEVEL } else { LEVEL })?;
        let start = self.bytes.len() as u64;
        self.bytes.reserve(zstd::zstd_safe::compress_bound(plain.len()));
        let mut end = Cursor::new(&mut self.bytes);
        end.set_position(start);
        self.compressor.compress_to_buffer(plain, &mut end)?;
        let place = start..self.bytes.len() as u64;
        let was_futile = plain.len() > BLOCK_BYTES / 2 && place.end - place.start > plain.len() as u64 / 4 * 3;
        self.hasty_blocks = self.hasty_blocks.checked_sub(1).unwrap_or(if was_futile { HASTY_BLOCKS } else { 0 });
        let last = self.blocks.last_mut().expect("a block has been begun");
        (last.place, last.plain_bytes) = (place, plain.len());
        Ok(())
    }

    pub fn finish(mut self, summary: Option<LogSummary>) -> Result<Object> {
        self.close_block()?;
        self.compressor.set_compression_level(LEVEL)?;
        let index_at = self.bytes.len() as u64;
        let mut json = BufWriter::new(zstd::Encoder::with_context(&mut self.bytes, self.compressor.context_mut()));
        serde_json::to_writer(&mut json, &Index { blocks: self.blocks, summary }).map_err(std::io::Error::from)?;
        json.into_inner().map_err(IntoInnerError::into_error)?.finish()?;
        let checksum = crc32c(&self.bytes[index_at as usize..]);
        self.bytes.extend_from_slice(&checksum.to_le_bytes());
        Ok(Object { bytes: self.spares.lend(self.bytes), index_at })
    }
}
