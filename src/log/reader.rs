//! Reads batches from segment files. A reader borrows nothing from its log, so it can run on any
//! thread.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;

use super::index::{Index, Seek};
use crate::model::{IoContext, Offset, Result, bail};
use crate::record::{BatchHeader, ChangeBatch};
use crate::runtime::files;

const CHUNK_BYTES: usize = 256 << 10;

/// The verified batches between two positions of one file.
pub(super) struct Batches<'a> {
    file: &'a File,
    /// Of the next batch, which `buffer` starts with.
    pub position: u64,
    end: u64,
    buffer: Bytes,
}

impl<'a> Batches<'a> {
    pub fn new(file: &'a File, position: u64, end: u64) -> Self {
        Self { file, position, end, buffer: Bytes::new() }
    }

    pub fn next(&mut self) -> Result<Option<ChangeBatch>> {
        if self.position == self.end {
            return Ok(None);
        }
        self.fill(BatchHeader::BYTES)?;
        if let Ok(header) = BatchHeader::peek(&self.buffer) {
            self.fill(header.size_bytes)?;
        }
        let batch =
            ChangeBatch::take(&mut self.buffer).map_err(|e| e.context(format_args!("at byte {}", self.position)))?;
        self.position += batch.header.size_bytes as u64;
        Ok(Some(batch))
    }

    fn fill(&mut self, wanted: usize) -> Result<()> {
        let left = (self.end - self.position) as usize;
        if self.buffer.len() < wanted && wanted <= left {
            let mut chunk = vec![0; (wanted + BatchHeader::BYTES).max(CHUNK_BYTES).min(left)];
            match self.file.read_exact_at(&mut chunk, self.position) {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => bail!(Damaged, "the file has been cut short"),
                other => other?,
            }
            self.buffer = chunk.into();
        }
        Ok(())
    }
}

/// Visits each batch of a segment file, or of all those under a directory, and changes nothing.
pub fn inspect(path: &Path, visit: &mut impl FnMut(&Path, ChangeBatch) -> Result<()>) -> Result<()> {
    let mut segments = Vec::new();
    find_segments(path, &mut segments)?;
    if segments.is_empty() {
        bail!(InvalidRequest, "{} is not a .segment file, and has none under it", path.display());
    }
    for path in segments {
        let file = File::open(&path).at(&path)?;
        let mut batches = Batches::new(&file, 0, file.metadata().at(&path)?.len());
        while let Some(batch) = batches.next().map_err(|e| e.context(path.display()))? {
            visit(&path, batch)?;
        }
    }
    Ok(())
}

fn find_segments(path: &Path, found: &mut Vec<PathBuf>) -> Result<()> {
    if std::fs::metadata(path).at(path)?.is_dir() {
        let mut names = files::list(path)?;
        names.sort();
        // A running server's other files come and go.
        let wanted = |path: &PathBuf| path.is_dir() || path.extension().is_some_and(|extension| extension == "segment");
        return names
            .iter()
            .map(|name| path.join(name))
            .filter(wanted)
            .try_for_each(|path| find_segments(&path, found));
    }
    found.extend(path.extension().is_some_and(|extension| extension == "segment").then(|| path.into()));
    Ok(())
}

/// A planned read of one segment.
pub struct LogRead {
    pub(super) path: PathBuf,
    pub(super) size_bytes: u64,
    /// The open file and the position to start at, if this is the segment being written.
    pub(super) active: Option<(Arc<File>, u64)>,
    /// A lower bound, roughly, on the log that lies after the position sought.
    pub backlog_bytes: u64,
    pub(super) seek: Seek,
    pub(super) end: Offset,
}

impl LogRead {
    /// Whether the read is of freshly written bytes, which are in the page cache.
    pub fn is_near_tail(&self) -> bool {
        self.active.is_some() && self.backlog_bytes <= 4 << 20
    }

    /// Whole batches from the one sought, until `max_bytes` is reached: at least one, if any.
    pub fn run(&self, max_bytes: usize) -> Result<Vec<ChangeBatch>> {
        let (file, position) = match &self.active {
            Some(active) => active.clone(),
            None => match File::open(&self.path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    bail!(OffsetOutOfRange, "the log has been trimmed")
                }
                file => (
                    Arc::new(file.at(&self.path)?),
                    Index::load(&self.path.with_extension("index")).position(self.seek),
                ),
            },
        };
        let mut batches = Batches::new(&file, position, self.size_bytes);
        let (mut found, mut found_bytes) = (Vec::new(), 0);
        while let Some(batch) = batches.next().map_err(|e| e.context(self.path.display()))? {
            let (end, size_bytes) = (batch.header.end_offset(), batch.header.size_bytes);
            let wanted = match self.seek {
                Seek::Offset(offset) => end > offset,
                Seek::Time(time_ms) => batch.header.time_ms >= time_ms,
            };
            if wanted && end <= self.end {
                found.push(batch);
                found_bytes += size_bytes;
            }
            if end >= self.end || found_bytes >= max_bytes {
                break;
            }
        }
        Ok(found)
    }
}
