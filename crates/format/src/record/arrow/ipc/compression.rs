//! The compression of single buffers. In a compressed message, each buffer that is not empty
//! starts with its size before compression, or with -1 if it was left as it is.

use std::io::{self, Read, Write};

use lz4_flex::frame::{BlockMode, BlockSize, FrameDecoder, FrameEncoder, FrameInfo};

use crate::model::{Result, bail, error, limits};
use crate::record::cursor::Cursor;

const LEFT_AS_IS: i64 = -1;
/// Below this size, a frame's own overhead eats the gain.
const COMPRESS_FROM_BYTES: usize = 64;
const LZ4_MAGIC: [u8; 4] = [0x04, 0x22, 0x4d, 0x18];
const LZ4_INDEPENDENT_BLOCKS: u8 = 0x20;
const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
const ZSTD_CONTEXT_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    None,
    Lz4,
    /// The number is the level.
    Zstd(i32),
}

/// One buffer as a message holds it.
pub enum Stored<'a> {
    Plain(&'a [u8]),
    Lz4 { frame: &'a [u8], size_bytes: usize, block_bytes: usize },
    Zstd { frame: &'a [u8], size_bytes: usize },
}

impl<'a> Stored<'a> {
    pub fn parse(compression: Compression, buffer: &'a [u8]) -> Result<Self> {
        if compression == Compression::None || buffer.is_empty() {
            return Ok(Self::Plain(buffer));
        }
        let mut cursor = Cursor::new(buffer);
        let size_bytes = match cursor.u64()? as i64 {
            LEFT_AS_IS => return Ok(Self::Plain(cursor.rest)),
            0 => return Ok(Self::Plain(&cursor.rest[..0])),
            size @ ..0 => bail!(InvalidRecord, "a compressed buffer announces {size} bytes"),
            size if size > limits::REQUEST_BYTES as i64 => {
                bail!(TooLarge, "a compressed buffer announces {size} bytes; the limit is 100 MiB")
            }
            size => size as usize,
        };
        let frame = cursor.rest;
        match (compression, cursor.array()?) {
            (Compression::Zstd(_), ZSTD_MAGIC) => Ok(Self::Zstd { frame, size_bytes }),
            (Compression::Lz4, LZ4_MAGIC) => {
                let [flags, block_size] = cursor.array()?;
                // Readers get the frame as it came, and Java's would be stuck at it for good.
                if flags & LZ4_INDEPENDENT_BLOCKS == 0 {
                    bail!(InvalidRecord, "the blocks of an LZ4 frame must be independent");
                }
                Ok(Self::Lz4 { frame, size_bytes, block_bytes: 256 << (2 * (block_size >> 4 & 7)) })
            }
            _ => bail!(InvalidRecord, "a compressed buffer does not hold a frame of its message's codec"),
        }
    }

    /// The announced size before compression.
    pub fn size_bytes(&self) -> usize {
        match self {
            Self::Plain(bytes) => bytes.len(),
            Self::Lz4 { size_bytes, .. } | Self::Zstd { size_bytes, .. } => *size_bytes,
        }
    }

    /// What the decompressor itself allocates.
    pub fn scratch_bytes(&self) -> usize {
        match self {
            Self::Plain(_) => 0,
            Self::Lz4 { block_bytes, .. } => 2 * block_bytes,
            Self::Zstd { .. } => ZSTD_CONTEXT_BYTES,
        }
    }
}

#[derive(Default)]
pub struct Decompressor {
    zstd: Option<zstd::bulk::Decompressor<'static>>,
}

impl Decompressor {
    /// Fills `out`, which has the announced size. The buffer must hold no more and no less.
    pub fn fill(&mut self, stored: &Stored, out: &mut [u8]) -> Result<()> {
        let exact = match stored {
            Stored::Plain(bytes) => {
                out.copy_from_slice(bytes);
                Ok(true)
            }
            Stored::Lz4 { frame, .. } => fill_from_lz4(frame, out),
            Stored::Zstd { frame, .. } => self.fill_from_zstd(frame, out),
        };
        let size_bytes = out.len();
        match exact {
            Ok(true) => Ok(()),
            Ok(false) => bail!(InvalidRecord, "a compressed buffer is not one frame of {size_bytes} bytes"),
            Err(error) => bail!(InvalidRecord, "a buffer does not decompress to {size_bytes} bytes: {error}"),
        }
    }

    fn fill_from_zstd(&mut self, frame: &[u8], out: &mut [u8]) -> io::Result<bool> {
        let is_one_frame = zstd::zstd_safe::find_frame_compressed_size(frame) == Ok(frame.len());
        Ok(is_one_frame && self.zstd.get_or_insert_default().decompress_to_buffer(frame, out)? == out.len())
    }
}

fn fill_from_lz4(frame: &[u8], out: &mut [u8]) -> io::Result<bool> {
    // The decoder forgives a missing end mark and Java's does not. Without one, it runs into this.
    let impossible_block: &[u8] = &[0xff; 4];
    let mut decoder = FrameDecoder::new(frame.chain(impossible_block));
    decoder.read_exact(out)?;
    Ok(decoder.read(&mut [0])? == 0 && decoder.get_ref().get_ref() == (&&[][..], &impossible_block))
}

pub struct Compressor {
    pub compression: Compression,
    zstd: Option<zstd::bulk::Compressor<'static>>,
}

impl Compressor {
    pub fn new(compression: Compression) -> Self {
        Self { compression, zstd: None }
    }

    /// Appends `bytes` as a message holds them.
    pub fn append(&mut self, bytes: &[u8], out: &mut Vec<u8>) -> Result<()> {
        if self.compression != Compression::None && !bytes.is_empty() {
            let frame = self.compress(bytes).map_err(|error| error!(Internal, "cannot compress a buffer: {error}"))?;
            if let Some(frame) = frame.filter(|frame| frame.len() < bytes.len()) {
                out.extend((bytes.len() as i64).to_le_bytes());
                out.extend_from_slice(&frame);
                return Ok(());
            }
            out.extend(LEFT_AS_IS.to_le_bytes());
        }
        out.extend_from_slice(bytes);
        Ok(())
    }

    fn compress(&mut self, bytes: &[u8]) -> io::Result<Option<Vec<u8>>> {
        match self.compression {
            Compression::Lz4 if bytes.len() >= COMPRESS_FROM_BYTES => {
                // Java's reader allocates a whole block for each buffer, so blocks are the smallest there are.
                let layout = FrameInfo::new().block_mode(BlockMode::Independent).block_size(BlockSize::Max64KB);
                let mut encoder = FrameEncoder::with_frame_info(layout, Vec::new());
                encoder.write_all(bytes)?;
                Ok(Some(encoder.finish()?))
            }
            Compression::Zstd(level) if bytes.len() >= COMPRESS_FROM_BYTES => {
                let context = match &mut self.zstd {
                    Some(context) => context,
                    None => self.zstd.insert(zstd::bulk::Compressor::new(level)?),
                };
                context.compress(bytes).map(Some)
            }
            _ => Ok(None),
        }
    }
}
