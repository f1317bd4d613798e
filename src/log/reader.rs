//! Reads batches from segment files. A reader borrows nothing from its log, so it can run on any
//! thread.

use std::fs::File;
use std::io::{self, ErrorKind, IoSliceMut};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use rustix::io::{ReadWriteFlags, preadv2};

use super::index::{Index, Seek};
use crate::model::{Error, IoContext, Offset, Result, bail};
use crate::record::{BatchHeader, ChangeBatch};
use crate::runtime::files;

const CHUNK_BYTES: usize = 256 << 10;
/// Such a batch is read by itself.
const LARGE_BATCH_BYTES: usize = 2 << 20;
const TAIL_BYTES: u64 = 4 << 20;

/// The verified batches between two positions of one file.
pub(super) struct Batches<'a> {
    /// `None` if `buffer` has them all.
    file: Option<&'a File>,
    /// Of the next batch, which `buffer` starts with.
    pub position: u64,
    end: u64,
    buffer: Bytes,
    read_at: ReadAt,
}

type ReadAt = fn(&File, &mut [u8], u64) -> io::Result<()>;

/// Fails where the read would have to wait for the disk.
fn read_from_page_cache(file: &File, buffer: &mut [u8], position: u64) -> io::Result<()> {
    let wanted = buffer.len();
    let read = preadv2(file, &mut [IoSliceMut::new(buffer)], position, ReadWriteFlags::NOWAIT)?;
    if read == wanted { Ok(()) } else { Err(ErrorKind::WouldBlock.into()) }
}

impl<'a> Batches<'a> {
    pub fn new(file: &'a File, position: u64, end: u64) -> Self {
        Self { file: Some(file), position, end, buffer: Bytes::new(), read_at: File::read_exact_at }
    }

    pub fn next(&mut self) -> Result<Option<ChangeBatch>> {
        self.take(ChangeBatch::take)
    }

    fn take<T>(&mut self, take: fn(&mut Bytes) -> Result<T>) -> Result<Option<T>> {
        if self.position == self.end {
            return Ok(None);
        }
        let size_bytes = self.next_size_bytes()?;
        self.fill(size_bytes)?;
        let taken = take(&mut self.buffer).map_err(|e| e.context(format_args!("at byte {}", self.position)))?;
        self.position += size_bytes as u64;
        Ok(Some(taken))
    }

    /// Zero if no whole batch follows.
    fn next_size_bytes(&mut self) -> Result<usize> {
        self.fill(ChangeBatch::HEAD_BYTES.min((self.end - self.position) as usize))?;
        let size_bytes = BatchHeader::peek(&self.buffer).map_or(0, |header| header.size_bytes);
        Ok(if size_bytes as u64 <= self.end - self.position { size_bytes } else { 0 })
    }

    fn next_size_in_memory(&mut self) -> Result<usize> {
        Ok(if self.next_size_bytes()? > 0 { ChangeBatch::size_in_memory(&self.buffer) } else { 0 })
    }

    fn fill(&mut self, wanted: usize) -> Result<()> {
        let left = (self.end - self.position) as usize;
        if let Some(file) = self.file.filter(|_| self.buffer.len() < wanted && wanted <= left) {
            let mut chunk = vec![0; (wanted + ChangeBatch::HEAD_BYTES).max(CHUNK_BYTES).min(left)];
            match (self.read_at)(file, &mut chunk, self.position) {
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

/// A planned read of one segment, or of a block from remote storage.
pub struct LogRead {
    pub(super) block: Option<Bytes>,
    pub(super) path: PathBuf,
    pub(super) size_bytes: u64,
    /// The file, if it is open, and the position to start at, if this is the segment being written.
    pub(super) active: Option<(Option<Arc<File>>, u64)>,
    /// A lower bound, roughly, on the log that lies after the position sought.
    pub(super) backlog_bytes: u64,
    pub(super) seek: Seek,
    pub(super) end: Offset,
}

impl LogRead {
    /// `name` is for errors.
    pub fn of_block(name: &str, block: Bytes, offsets: Range<Offset>) -> Self {
        let (size_bytes, seek, end) = (block.len() as u64, Seek::Offset(offsets.start), offsets.end);
        Self { block: Some(block), path: name.into(), size_bytes, active: None, backlog_bytes: size_bytes, seek, end }
    }

    /// Like [`Self::run`], for freshly written bytes. A reader that is far behind is left to a job even if its
    /// pages are cached, since it would keep the actor busy.
    pub(super) fn run_from_page_cache(&self, max_bytes: usize) -> Option<Vec<ChangeBatch>> {
        let (_, position) = self.active.as_ref().filter(|_| self.backlog_bytes <= TAIL_BYTES)?;
        let file = self.file().ok()?;
        let batches = Batches { read_at: read_from_page_cache, ..Batches::new(&file, *position, self.size_bytes) };
        self.collect(batches, max_bytes, |_| bail!(TooLarge, "it is left to a job")).ok()
    }

    /// Whole batches from the one sought, until `max_bytes` is reached: at least one, if any.
    pub fn run(&self, max_bytes: usize) -> Result<Vec<ChangeBatch>> {
        self.run_charged(max_bytes, |_| Ok(()))
    }

    /// Before it reads a large batch, it tells `charge` how much it will then hold.
    pub fn run_charged(&self, max_bytes: usize, charge: impl FnMut(usize) -> Result<()>) -> Result<Vec<ChangeBatch>> {
        self.with_batches(|batches| self.collect(batches, max_bytes, charge))
    }

    /// Visits the batches as they are stored, for as long as `visit` says. Says whether it got to the end.
    pub fn visit_stored(
        &self,
        mut charge: impl FnMut(usize) -> Result<()>,
        mut visit: impl FnMut(&BatchHeader, &[u8]) -> Result<bool>,
    ) -> Result<bool> {
        let in_file = |error: Error| error.context(self.path.display());
        self.with_batches(|mut batches| {
            loop {
                let size_bytes = batches.next_size_bytes().map_err(in_file)?;
                if size_bytes > LARGE_BATCH_BYTES {
                    charge(size_bytes)?;
                }
                let Some((header, stored)) = batches.take(ChangeBatch::take_stored).map_err(in_file)? else {
                    return Ok(true);
                };
                if self.wants(header) && !visit(&header, &stored)? {
                    return Ok(false);
                }
                if header.end_offset() >= self.end {
                    return Ok(true);
                }
            }
        })
    }

    fn with_batches<T>(&self, read: impl FnOnce(Batches) -> Result<T>) -> Result<T> {
        if let Some(buffer) = self.block.clone() {
            return read(Batches {
                file: None,
                position: 0,
                end: self.size_bytes,
                buffer,
                read_at: File::read_exact_at,
            });
        }
        let file = self.file()?;
        let position = match &self.active {
            Some((_, position)) => *position,
            None => Index::load(&self.path.with_extension("index")).position(self.seek),
        };
        read(Batches::new(&file, position, self.size_bytes))
    }

    fn wants(&self, header: BatchHeader) -> bool {
        match self.seek {
            _ if header.end_offset() > self.end => false,
            Seek::Offset(offset) => header.end_offset() > offset,
            Seek::Time(time_ms) => header.time_ms >= time_ms,
        }
    }

    fn file(&self) -> Result<Arc<File>> {
        if let Some((Some(file), _)) = &self.active {
            return Ok(file.clone());
        }
        match File::open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => bail!(OffsetOutOfRange, "the log has been trimmed"),
            file => file.map(Arc::new).at(&self.path),
        }
    }

    fn collect(
        &self,
        mut batches: Batches,
        max_bytes: usize,
        mut charge: impl FnMut(usize) -> Result<()>,
    ) -> Result<Vec<ChangeBatch>> {
        let (mut found, mut found_bytes) = (Vec::new(), 0);
        let in_file = |error: Error| error.context(self.path.display());
        loop {
            let next_bytes = batches.next_size_in_memory().map_err(in_file)?;
            if next_bytes > LARGE_BATCH_BYTES {
                if !found.is_empty() {
                    break;
                }
                charge(next_bytes)?;
            }
            let header = BatchHeader::peek(&batches.buffer).ok();
            let header = if header.is_some_and(|header| self.wants(header)) {
                let Some(batch) = batches.next().map_err(in_file)? else { break };
                found_bytes += batch.bytes.len();
                found.push(batch);
                found[found.len() - 1].header
            } else {
                let Some((header, _)) = batches.take(ChangeBatch::take_stored).map_err(in_file)? else { break };
                header
            };
            if header.end_offset() >= self.end || found_bytes >= max_bytes {
                break;
            }
        }
        Ok(found)
    }
}
