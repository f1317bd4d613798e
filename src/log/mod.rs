//! A bucket's changelog, which is also its write-ahead log.
//!
//! Each segment `N.segment` starts at offset N, with `N.summary` for everything before it and,
//! once sealed, `N.index`. A segment is synced before the next one is created, so only the last
//! can be torn.

mod index;
mod reader;
mod recovery;
mod salvage;
mod syncs;
#[cfg(test)]
mod tests;
mod trimmed;

use std::fs::{File, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use crate::model::{LostOffsets, Remains};
use index::{Extent, Index, Seek};
pub use reader::{LogRead, inspect};
pub use salvage::survey;
use syncs::Syncs;
pub use tabletd_core::log::{EpochEnd, EpochHistory, LogSummary, damage};

use crate::model::{Epoch, Error, IoContext, Offset, Result, bail};
use crate::record::ChangeBatch;
use crate::runtime::files;

struct Sealed {
    base: Offset,
    extent: Extent,
}

pub struct Log {
    dir: PathBuf,
    segment_bytes: u64,
    sealed: Vec<Sealed>,
    /// This and the next four describe the segment being written.
    base: Offset,
    file: Arc<File>,
    size_bytes: u64,
    index: Index,
    first_time_ms: Option<i64>,
    /// What the last roll has left for the next sync. They are open, so that it needs no descriptor.
    unsynced_files: Vec<File>,
    syncs: Arc<Syncs>,
    summary: LogSummary,
}

/// Enough of a log to tell whether some copy of its rows can be continued from it.
#[derive(Clone)]
pub struct Outline {
    pub start: Offset,
    pub end: Offset,
    epochs: EpochHistory,
}

impl Outline {
    /// The epoch of the batch that ends at `offset`.
    pub fn epoch_at(&self, offset: Offset) -> Epoch {
        self.epochs.ending_at(offset).unwrap_or(0)
    }

    /// Whether this log goes on from a batch of `epoch` that ended at `offset`.
    pub fn continues(&self, offset: Offset, epoch: Epoch) -> bool {
        (self.start..=self.end).contains(&offset) && self.epochs.ending_at(offset).is_none_or(|own| own == epoch)
    }
}

fn file_path(dir: &Path, base: Offset, extension: &str) -> PathBuf {
    dir.join(format!("{base:020}.{extension}"))
}

impl Log {
    pub fn start(&self) -> Offset {
        self.sealed.first().map_or(self.base, |segment| segment.base)
    }

    pub fn end(&self) -> Offset {
        self.summary.end
    }

    pub fn outline(&self) -> Outline {
        Outline { start: self.start(), end: self.end(), epochs: self.summary.epochs.clone() }
    }

    pub fn summary(&self) -> &LogSummary {
        &self.summary
    }

    /// From here on, the log has every change.
    pub fn whole_from(&self) -> Offset {
        self.start().max(self.summary.lost.end_up_to(Offset::MAX))
    }

    /// A sync has failed, so the log must not be used any more.
    pub fn failure(&self) -> Option<&Error> {
        self.syncs.failure()
    }

    /// Writes to the page cache. A failed append leaves the log as it was.
    pub fn append(&mut self, batch: &ChangeBatch) -> Result<()> {
        self.summary.check_next(&batch.header)?;
        if self.size_bytes >= self.segment_bytes {
            self.roll()?;
        }
        if let Err(error) = self.file.write_all_at(&batch.bytes, self.size_bytes) {
            // If this fails too, the next append overwrites the remains or recovery cuts them.
            let _ = self.file.set_len(self.size_bytes);
            return Err(error).at(&self.dir);
        }
        self.index.note(&batch.header, self.size_bytes);
        self.first_time_ms.get_or_insert(batch.header.time_ms);
        self.size_bytes += batch.bytes.len() as u64;
        self.summary.record(&batch.header);
        Ok(())
    }

    /// The sync here is short: background syncs have already written nearly all of the segment.
    fn roll(&mut self) -> Result<()> {
        let extent = Extent { end: self.end(), size_bytes: self.size_bytes, last_time_ms: self.summary.last_time_ms };
        self.file.set_len(self.size_bytes).at(&self.dir)?;
        self.syncs.data(&self.file)?;
        self.index.save(&file_path(&self.dir, self.base, "index"), extent)?;
        let summary_path = file_path(&self.dir, extent.end, "summary");
        std::fs::write(&summary_path, self.summary.encode()).at(&summary_path)?;
        let unsynced_files = vec![File::open(&summary_path).at(&summary_path)?, File::open(&self.dir).at(&self.dir)?];
        let path = file_path(&self.dir, extent.end, "segment");
        let file = OpenOptions::new().read(true).write(true).create(true).truncate(true).open(&path).at(&path)?;
        self.unsynced_files = unsynced_files;
        self.sealed.push(Sealed { base: self.base, extent });
        (self.base, self.file, self.size_bytes) = (extent.end, Arc::new(file), 0);
        (self.index, self.first_time_ms) = (Index::default(), None);
        Ok(())
    }

    /// Blocking work that makes everything appended so far durable, and gives the offset reached.
    pub fn sync(&mut self) -> impl FnOnce() -> Result<Offset> + Send + use<> {
        let (file, others, end) = (self.file.clone(), std::mem::take(&mut self.unsynced_files), self.end());
        let syncs = self.syncs.clone();
        move || {
            syncs.data(&file)?;
            others.iter().try_for_each(|other| syncs.all(other))?;
            Ok(end)
        }
    }

    /// Plans a read of the batches that hold `from` and what follows it, below `end`. `None` if
    /// there are none. It stops at the end of a segment.
    pub fn read(&self, from: Offset, end: Offset) -> Result<Option<LogRead>> {
        if !(self.start()..=self.end()).contains(&from) {
            bail!(OffsetOutOfRange, "offset {from} is outside the log, which spans {} to {}", self.start(), self.end());
        }
        let segment = self.sealed.partition_point(|segment| segment.extent.end <= from);
        Ok((from < end.min(self.end())).then(|| self.plan(segment, Seek::Offset(from), end)))
    }

    /// Plans a read from the first batch committed at or after `time_ms`.
    pub fn read_from_time(&self, time_ms: i64, end: Offset) -> LogRead {
        self.plan(
            self.sealed.partition_point(|segment| segment.extent.last_time_ms < time_ms),
            Seek::Time(time_ms),
            end,
        )
    }

    fn plan(&self, segment: usize, seek: Seek, end: Offset) -> LogRead {
        let (base, size_bytes, active) = match self.sealed.get(segment) {
            Some(sealed) => (sealed.base, sealed.extent.size_bytes, None),
            None => (self.base, self.size_bytes, Some((self.file.clone(), self.index.position(seek)))),
        };
        let later_bytes = self.sealed.iter().skip(segment + 1).map(|sealed| sealed.extent.size_bytes).sum::<u64>();
        let backlog_bytes =
            active.as_ref().map_or(later_bytes + self.size_bytes, |(_, position)| size_bytes - position);
        LogRead { backlog_bytes, path: file_path(&self.dir, base, "segment"), size_bytes, active, seek, end }
    }

    /// Seals the last segment if it has begun to expire, so that a quiet log can be trimmed too.
    /// Returns the offset below which every segment is older than `time_ms`.
    pub fn expire_before(&mut self, time_ms: i64) -> Result<Offset> {
        if self.first_time_ms.is_some_and(|first| first < time_ms) {
            self.roll()?;
        }
        let expired = self.sealed.iter().take_while(|segment| segment.extent.last_time_ms < time_ms);
        Ok(expired.last().map_or(self.start(), |segment| segment.extent.end))
    }

    pub fn can_trim(&self, offset: Offset) -> bool {
        self.sealed.first().is_some_and(|segment| segment.extent.end <= offset)
    }

    /// Forgets the segments that lie wholly below `offset`. The blocking work deletes them, oldest
    /// first, once what replaces them is durable.
    pub fn trim(&mut self, offset: Offset) -> Option<impl FnOnce() -> Result<()> + Send + use<>> {
        let count = self.sealed.partition_point(|segment| segment.extent.end <= offset);
        let bases: Vec<_> = self.sealed.drain(..count).map(|segment| segment.base).collect();
        let (dir, start, syncs) = (self.dir.clone(), self.start(), self.syncs.clone());
        (count > 0).then_some(move || {
            let summary = file_path(&dir, start, "summary");
            if summary.exists() {
                syncs.path(&summary)?;
            }
            for base in bases {
                syncs.path(&dir)?;
                for extension in ["segment", "index", "summary"] {
                    files::remove(&file_path(&dir, base, extension))?;
                }
            }
            Ok(())
        })
    }

    pub fn expire_writers(&mut self, idle_since_ms: i64) {
        self.summary.writers.expire(idle_since_ms);
    }
}
