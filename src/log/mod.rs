//! A bucket's changelog, which is also its write-ahead log.
//!
//! Each segment `N.segment` starts at offset N, with `N.summary` for everything before it and,
//! once sealed, `N.index`. A segment is synced before the next one is created, so only the last
//! can be torn.

mod active_file;
mod index;
mod ledger;
mod reader;
mod recovery;
mod salvage;
mod syncs;
#[cfg(test)]
mod tests;
mod trimmed;
mod work;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use active_file::ActiveFile;
use index::{Extent, Index, Seek};
pub use ledger::Ledger;
pub use reader::{LogRead, inspect};
pub use salvage::survey;
use syncs::Syncs;
use tabletd_core::log::{LogOps, LogSummary};
use work::{LogRoll, LogSync, LogTrim, NewSegment};

use crate::model::{IoContext, Offset, Result};
use crate::record::ChangeBatch;

/// Each segment has a summary of all recent writers. Where those are many, segments grow, or summaries would outweigh them.
const SEGMENT_TO_SUMMARY_MIN: u64 = 8;
const USUAL_SUMMARY_BYTES: u64 = 16 << 10;

struct Sealed {
    base: Offset,
    extent: Extent,
}

pub struct Log {
    dir: PathBuf,
    segment_bytes: u64,
    sealed: Vec<Sealed>,
    /// This and the next five describe the segment being written.
    base: Offset,
    file: Arc<ActiveFile>,
    size_bytes: u64,
    /// What fills it, since a restart unpacks it all.
    unpacked_bytes: u64,
    index: Index,
    first_time_ms: Option<i64>,
    /// What the last roll has left for the next sync. They are open, so that it needs no descriptor.
    unsynced_files: Vec<File>,
    syncs: Arc<Syncs>,
    summary: LogSummary,
    /// Of the one that the last roll stored.
    summary_bytes: u64,
    time_before_start_ms: i64,
}

fn file_path(dir: &Path, base: Offset, extension: &str) -> PathBuf {
    dir.join(format!("{base:020}.{extension}"))
}

fn stored_summary(dir: &Path, base: Offset) -> Option<LogSummary> {
    summary_in(&file_path(dir, base, "summary"))
}

fn summary_in(file: &Path) -> Option<LogSummary> {
    LogSummary::decode(&std::fs::read(file).ok()?).ok()
}

fn bases_among(file_names: &[String]) -> Vec<Offset> {
    file_names.iter().filter_map(|name| name.strip_suffix(".segment")?.parse().ok()).collect()
}

impl Log {
    fn plan(&self, segment: usize, seek: Seek, end: Offset) -> LogRead {
        let (base, size_bytes, active) = match self.sealed.get(segment) {
            Some(sealed) => (sealed.base, sealed.extent.size_bytes, None),
            None => (
                self.base,
                self.size_bytes,
                Some((self.file.if_open().map(|(file, _)| file), self.index.position(seek))),
            ),
        };
        let later_bytes = self.sealed.iter().skip(segment + 1).map(|sealed| sealed.extent.size_bytes).sum::<u64>();
        let backlog_bytes =
            active.as_ref().map_or(later_bytes + self.size_bytes, |(_, position)| size_bytes - position);
        LogRead {
            block: None,
            backlog_bytes,
            path: file_path(&self.dir, base, "segment"),
            size_bytes,
            active,
            seek,
            end,
        }
    }

    pub fn size_bytes(&self) -> u64 {
        self.sealed.iter().map(|sealed| sealed.extent.size_bytes).sum::<u64>() + self.size_bytes
    }

    fn extent(&self) -> Extent {
        Extent { end: self.end(), size_bytes: self.size_bytes, last_time_ms: self.summary.last_time_ms }
    }
}

impl LogOps for Log {
    type Read = LogRead;
    type Sync = LogSync;
    type Roll = LogRoll;
    type Segment = NewSegment;
    type Trim = LogTrim;

    fn start(&self) -> Offset {
        self.sealed.first().map_or(self.base, |segment| segment.base)
    }

    fn summary(&self) -> &LogSummary {
        &self.summary
    }

    fn time_before_start_ms(&self) -> i64 {
        self.time_before_start_ms
    }

    /// Writes to the page cache.
    fn append(&mut self, batch: &ChangeBatch) -> Result<()> {
        let file = self.file.for_writing(self.size_bytes)?;
        if let Err(error) = file.write_all_at(batch.stored(), self.size_bytes) {
            // If this fails too, the next append overwrites the remains or recovery cuts them.
            let _ = file.set_len(self.size_bytes);
            return Err(error).at(&self.dir);
        }
        self.index.note(&batch.header, self.size_bytes);
        self.first_time_ms.get_or_insert(batch.header.time_ms);
        self.size_bytes += batch.stored().len() as u64;
        self.unpacked_bytes += batch.bytes.len() as u64;
        self.summary.record(&batch.header);
        Ok(())
    }

    fn expire_writers(&mut self, idle_since_ms: i64) {
        self.summary.writers.expire(idle_since_ms);
    }

    fn plan_read(&self, from: Offset, end: Offset) -> LogRead {
        self.plan(self.sealed.partition_point(|segment| segment.extent.end <= from), Seek::Offset(from), end)
    }

    fn plan_read_from_time(&self, time_ms: i64, end: Offset) -> LogRead {
        self.plan(
            self.sealed.partition_point(|segment| segment.extent.last_time_ms < time_ms),
            Seek::Time(time_ms),
            end,
        )
    }

    fn backlog_bytes(read: &LogRead) -> u64 {
        read.backlog_bytes
    }

    fn read_cached(&self, read: &LogRead, max_bytes: usize) -> Option<Vec<ChangeBatch>> {
        read.run_from_page_cache(max_bytes)
    }

    fn plan_sync(&mut self) -> LogSync {
        let others = std::mem::take(&mut self.unsynced_files);
        LogSync {
            syncs: self.syncs.clone(),
            file: self.file.clone(),
            opened: self.file.if_open(),
            others,
            end: self.end(),
        }
    }

    fn is_segment_full(&self) -> bool {
        let outweighed_bytes = SEGMENT_TO_SUMMARY_MIN * self.summary_bytes.saturating_sub(USUAL_SUMMARY_BYTES);
        self.unpacked_bytes >= self.segment_bytes && self.size_bytes >= outweighed_bytes
    }

    fn segment_time_ms(&self) -> Option<i64> {
        self.first_time_ms
    }

    fn plan_roll(&self) -> LogRoll {
        LogRoll {
            syncs: self.syncs.clone(),
            file: self.file.clone(),
            dir: self.dir.clone(),
            base: self.base,
            extent: self.extent(),
            index: self.index.clone(),
            summary: self.summary.clone(),
        }
    }

    fn finish_roll(&mut self, NewSegment { base, file, summary_bytes, unsynced_files }: NewSegment) {
        assert_eq!(base, self.end(), "a batch was appended during a roll");
        self.sealed.push(Sealed { base: self.base, extent: self.extent() });
        self.base = base;
        self.file = file;
        self.summary_bytes = summary_bytes;
        (self.size_bytes, self.unpacked_bytes) = (0, 0);
        self.index = Index::default();
        self.first_time_ms = None;
        self.unsynced_files = unsynced_files;
    }

    fn sealed(&self) -> impl Iterator<Item = (Offset, i64)> {
        self.sealed.iter().map(|segment| (segment.extent.end, segment.extent.last_time_ms))
    }

    fn plan_trim(&mut self, start: Offset) -> LogTrim {
        let count = self.sealed.partition_point(|segment| segment.extent.end <= start);
        let last = self.sealed.drain(..count).next_back();
        self.time_before_start_ms = last.map_or(self.time_before_start_ms, |last| last.extent.last_time_ms);
        LogTrim { syncs: self.syncs.clone(), dir: self.dir.clone(), summary: self.summary_at_start() }
    }
}
