//! A segment's sparse index. It can always be rebuilt, so it is checksummed but never synced.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::model::{IoContext, Offset, Result};
use crate::record::{BatchHeader, Cursor, crc32c};

const BYTES_BETWEEN_ENTRIES: u64 = 16 << 10;
const EXTENT_BYTES: usize = 28;

/// How far a segment reaches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Extent {
    pub end: Offset,
    pub size_bytes: u64,
    pub last_time_ms: i64,
}

/// What a reader is looking for.
#[derive(Clone, Copy)]
pub enum Seek {
    Offset(Offset),
    Time(i64),
}

#[derive(Clone, Default)]
pub struct Index {
    /// Base offset, commit time and file position of some batches.
    entries: Vec<(Offset, i64, u64)>,
}

impl Index {
    pub fn note(&mut self, header: &BatchHeader, position: u64) {
        if position >= self.entries.last().map_or(0, |entry| entry.2) + BYTES_BETWEEN_ENTRIES {
            self.entries.push((header.base_offset, header.time_ms, position));
        }
    }

    /// The position of a batch that is not after the one sought.
    pub fn position(&self, seek: Seek) -> u64 {
        let count = self.entries.partition_point(|(offset, time_ms, _)| match seek {
            Seek::Offset(sought) => *offset <= sought,
            Seek::Time(sought) => *time_ms < sought,
        });
        self.entries[..count].last().map_or(0, |entry| entry.2)
    }

    pub fn save(&self, path: &Path, extent: Extent) -> Result<()> {
        let triple = |a: u64, b: i64, c: u64| [a.to_le_bytes(), b.to_le_bytes(), c.to_le_bytes()].into_iter().flatten();
        let head: Vec<u8> = triple(extent.end, extent.last_time_ms, extent.size_bytes).collect();
        let body: Vec<u8> = self.entries.iter().flat_map(|&(a, b, c)| triple(a, b, c)).collect();
        let bytes = [&crc32c(&head).to_le_bytes()[..], &head, &crc32c(&body).to_le_bytes(), &body].concat();
        std::fs::write(path, bytes).at(path)
    }

    pub fn load_extent(path: &Path) -> Option<Extent> {
        let mut head = [0; EXTENT_BYTES];
        File::open(path).ok()?.read_exact(&mut head).ok()?;
        let (end, last_time_ms, size_bytes) = triples(&head)?.pop()?;
        Some(Extent { end, size_bytes, last_time_ms })
    }

    /// An unreadable index is empty, which only makes the reader start at the segment's beginning.
    pub fn load(path: &Path) -> Self {
        let bytes = std::fs::read(path).unwrap_or_default();
        Self { entries: bytes.get(EXTENT_BYTES..).and_then(triples).unwrap_or_default() }
    }
}

fn triples(checked: &[u8]) -> Option<Vec<(u64, i64, u64)>> {
    let mut cursor = Cursor::new(checked);
    let intact = cursor.u32().ok()? == crc32c(cursor.rest);
    let next = || Some((cursor.u64().ok()?, cursor.u64().ok()? as i64, cursor.u64().ok()?));
    intact.then(|| std::iter::from_fn(next).collect())
}
