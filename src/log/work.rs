//! The blocking work that a log plans. It borrows nothing from the log, so it can run on any thread.

use std::fs::{self, File, OpenOptions};
use std::path::PathBuf;
use std::sync::Arc;

use tabletd_core::log::LogSummary;

use super::active_file::ActiveFile;
use super::index::{Extent, Index};
use super::syncs::Syncs;
use super::{bases_among, file_path, stored_summary};
use crate::model::{IoContext, Offset, Result};
use crate::runtime::files;

pub struct LogSync {
    pub(super) syncs: Arc<Syncs>,
    pub(super) file: Arc<ActiveFile>,
    /// A closed file has nothing to sync.
    pub(super) opened: Option<(Arc<File>, u64)>,
    pub(super) others: Vec<File>,
    pub(super) end: Offset,
}

impl LogSync {
    /// Gives the offset up to which the log is durable.
    pub fn run(self) -> Result<Offset> {
        self.syncs.check()?;
        if let Some((file, uses)) = &self.opened {
            self.syncs.data(file)?;
            self.file.close_if_unused_since(*uses);
        }
        self.others.iter().try_for_each(|other| self.syncs.all(other))?;
        Ok(self.end)
    }
}

pub struct LogRoll {
    pub(super) syncs: Arc<Syncs>,
    pub(super) file: Arc<ActiveFile>,
    pub(super) dir: PathBuf,
    pub(super) base: Offset,
    pub(super) extent: Extent,
    pub(super) index: Index,
    pub(super) summary: LogSummary,
}

pub struct NewSegment {
    pub(super) base: Offset,
    pub(super) file: Arc<ActiveFile>,
    pub(super) summary_bytes: u64,
    pub(super) unsynced_files: Vec<File>,
}

impl LogRoll {
    /// The sync here is short: earlier ones have written nearly all of the segment.
    pub fn run(self) -> Result<NewSegment> {
        let (dir, base) = (&self.dir, self.extent.end);
        let full = self.file.for_writing(self.extent.size_bytes)?;
        full.set_len(self.extent.size_bytes).at(dir)?;
        self.syncs.data(&full)?;
        self.index.save(&file_path(dir, self.base, "index"), self.extent)?;
        let (summary, encoded) = (file_path(dir, base, "summary"), self.summary.encode());
        fs::write(&summary, &encoded).at(&summary)?;
        let unsynced_files = vec![File::open(&summary).at(&summary)?, File::open(dir).at(dir)?];
        let path = file_path(dir, base, "segment");
        let file = OpenOptions::new().read(true).write(true).create(true).truncate(true).open(&path).at(&path)?;
        Ok(NewSegment { base, file: ActiveFile::new(path, file), summary_bytes: encoded.len() as u64, unsynced_files })
    }
}

pub struct LogTrim {
    pub(super) syncs: Arc<Syncs>,
    pub(super) dir: PathBuf,
    /// Of all that is to go.
    pub(super) summary: LogSummary,
}

impl LogTrim {
    /// Deletes the segments, oldest first, once what replaces them is durable.
    pub fn run(self) -> Result<()> {
        let start = self.summary.end;
        let path = file_path(&self.dir, start, "summary");
        // A power cut may have torn it. That went unnoticed for as long as an older one could stand in.
        if stored_summary(&self.dir, start).is_some() {
            self.syncs.path(&path)?;
        } else if start > 0 {
            files::replace(&path, &self.summary.encode())?;
        }
        // Also those that a failed trim has left, or there would be a gap behind them.
        for base in bases_among(&files::list(&self.dir)?).into_iter().take_while(|base| *base < start) {
            self.syncs.path(&self.dir)?;
            for extension in ["segment", "index", "summary"] {
                files::remove(&file_path(&self.dir, base, extension))?;
            }
        }
        Ok(())
    }
}
