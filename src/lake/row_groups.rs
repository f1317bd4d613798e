//! What lets one row group of a data file be read by itself. The footer lists each group's keys and checksum, and
//! the file's name has the footer's size and checksum.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use base64::prelude::*;
use bytes::{Buf, Bytes};
use parquet::arrow::arrow_reader::ArrowReaderMetadata;
use parquet::errors::ParquetError;
use parquet::file::metadata::KeyValue;
use parquet::file::reader::{ChunkReader, Length};

use super::failure;
use crate::model::{IoContext, Result, error};
use crate::record::crc32c;
use crate::remote::Fingerprint;

const NOTE_KEY: &str = "tabletd.row-groups";
/// The footer's length and Parquet's magic.
const TRAILER_BYTES: u64 = 8;

#[derive(serde::Serialize, serde::Deserialize)]
struct Listed([String; 2], u64, u64, u32);

pub struct RowGroup {
    /// The first sort key and the last.
    pub bounds: [Vec<u8>; 2],
    pub place: Range<u64>,
    pub checksum: u32,
}

fn checksum_of(path: &Path, place: &Range<u64>) -> Result<u32> {
    let mut contents = vec![0; (place.end - place.start) as usize];
    File::open(path).and_then(|file| file.read_exact_at(&mut contents, place.start)).at(path)?;
    Ok(crc32c(&contents))
}

impl RowGroup {
    pub fn written(path: &Path, bounds: [Vec<u8>; 2], place: Range<u64>) -> Result<Self> {
        Ok(Self { bounds, checksum: checksum_of(path, &place)?, place })
    }
}

/// For the footer.
pub fn note(groups: &[RowGroup]) -> Result<KeyValue> {
    let listed = |RowGroup { bounds, place, checksum }: &RowGroup| {
        Listed(bounds.each_ref().map(|key| BASE64_STANDARD.encode(key)), place.start, place.end, *checksum)
    };
    Ok(KeyValue::new(
        NOTE_KEY.into(),
        serde_json::to_string(&Vec::from_iter(groups.iter().map(listed))).map_err(failure)?,
    ))
}

/// The part of a finished file's name that vouches for its footer.
pub fn footer_mark(path: &Path, size_bytes: u64) -> Result<String> {
    let mut length = [0; 4];
    File::open(path).and_then(|file| file.read_exact_at(&mut length, size_bytes - TRAILER_BYTES)).at(path)?;
    let footer_bytes = u64::from(u32::from_le_bytes(length)) + TRAILER_BYTES;
    Ok(format!("{footer_bytes}x{:08x}", checksum_of(path, &(size_bytes - footer_bytes..size_bytes))?))
}

/// `None` for a file that can only be read whole.
pub fn footer_of(file_name: &str) -> Option<Fingerprint> {
    let (size_bytes, checksum) = file_name.split('-').nth(2)?.split_once('x')?;
    Some(Fingerprint { size_bytes: size_bytes.parse().ok()?, crc32c: u32::from_str_radix(checksum, 16).ok()? })
}

pub struct Footer {
    pub metadata: ArrowReaderMetadata,
    pub groups: Vec<RowGroup>,
}

impl Footer {
    pub fn parse(footer: &Bytes) -> Result<Self> {
        let metadata = ArrowReaderMetadata::load(footer, Default::default()).map_err(failure)?;
        let mut notes = metadata.metadata().file_metadata().key_value_metadata().into_iter().flatten();
        let note = notes.find(|note| note.key == NOTE_KEY).and_then(|note| note.value.as_deref());
        let note = note.ok_or_else(|| error!(Storage, "a data file does not list its row groups"))?;
        let group = |Listed(bounds, start, end, checksum)| {
            let [first, last] = bounds.map(|key| BASE64_STANDARD.decode(key).map_err(failure));
            Ok(RowGroup { bounds: [first?, last?], place: start..end, checksum })
        };
        let groups = serde_json::from_str::<Vec<Listed>>(note).map_err(failure)?.into_iter().map(group);
        Ok(Self { groups: groups.collect::<Result<_>>()?, metadata })
    }

    /// The only group that can have this sort key.
    pub fn group_of(&self, key: &[u8]) -> Option<usize> {
        let group = self.groups.partition_point(|group| group.bounds[1][..] < *key);
        self.groups.get(group).filter(|found| found.bounds[0][..] <= *key).map(|_| group)
    }
}

/// Part of a file, read by the file's own positions.
pub struct Window {
    pub start: u64,
    pub contents: Bytes,
}

impl Length for Window {
    fn len(&self) -> u64 {
        self.start + self.contents.len() as u64
    }
}

impl ChunkReader for Window {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        self.get_bytes(start, self.len().saturating_sub(start) as usize).map(Buf::reader)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        let outside = || ParquetError::EOF("a column lies outside its row group".into());
        self.contents.get_bytes(start.checked_sub(self.start).ok_or_else(outside)?, length)
    }
}
