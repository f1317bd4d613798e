//! Opens a log after any kind of stop, reading only what no summary covers.
//!
//! Damage is a torn tail, and is cut off, only if it lies above the known high watermark and a crash
//! explains it. Anything else fails with `Damaged` and leaves the files as they are.

use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytes::Bytes;
use tabletd_core::log::{LogOps, LogSummary, damage};

use super::active_file::ActiveFile;
use super::index::{Extent, Index};
use super::reader::Batches;
use super::syncs::{self, Syncs};
use super::trimmed::recorded_time;
use super::work::LogTrim;
use super::{Log, Sealed, bases_among, file_path, stored_summary};
use crate::model::{Error, ErrorCode, IoContext, Offset, Result, bail};
use crate::runtime::files;

impl Log {
    pub fn open(dir: &Path, segment_bytes: u64, high_watermark: Offset) -> Result<Self> {
        let syncs = Syncs::new(dir);
        finish_reset(dir, &syncs)?;
        syncs::check_not_poisoned(dir)?;
        let mut bases = segment_bases(dir)?;
        if bases.is_empty() && high_watermark == 0 {
            File::create(file_path(dir, 0, "segment")).at(dir)?;
            syncs.path(dir)?;
            bases.push(0);
        }
        let Some((&active_base, sealed_bases)) = bases.split_last() else {
            bail!(Damaged, "{} is empty, but offsets up to {high_watermark} were committed", dir.display());
        };
        let newest_stored = bases.iter().rev().find_map(|base| stored_summary(dir, *base));
        let mut summary = newest_stored.unwrap_or(LogSummary { end: bases[0], ..Default::default() });

        let mut sealed = Vec::new();
        for (&base, &next_base) in sealed_bases.iter().zip(&bases[1..]) {
            let extent = match base < summary.end {
                true => trusted_extent(dir, base, next_base)?,
                false => reindex(dir, base, next_base, &mut summary)?,
            };
            sealed.push(Sealed { base, extent });
        }

        let path = file_path(dir, active_base, "segment");
        let scanned = scan(&path, &mut summary)?;
        if summary.end < high_watermark {
            let (path, end) = (path.display(), summary.end);
            bail!(Damaged, "{path} is whole only to offset {end}, but {high_watermark} was committed");
        }
        if let Some(error) = scanned.damage {
            let rest = read_from(&scanned.file, scanned.size_bytes).at(&path)?;
            if !damage::is_torn(&rest, scanned.size_bytes as usize, summary.end) {
                return Err(error);
            }
            tracing::warn!("cutting a torn tail at offset {}: {error}", summary.end);
            // Synced even if nothing is left, or later pages of the old tail could come back behind new batches.
            scanned.file.set_len(scanned.size_bytes).at(&path)?;
            syncs.all(&scanned.file)?;
        }
        // What a crashed process left in the page cache must be durable before it counts.
        if scanned.size_bytes > 0 {
            syncs.data(&scanned.file)?;
        }
        if !sealed.is_empty() {
            syncs.path(dir)?;
        }
        Ok(Self {
            dir: dir.into(),
            segment_bytes,
            sealed,
            base: active_base,
            file: ActiveFile::new(path, scanned.file),
            size_bytes: scanned.size_bytes,
            unpacked_bytes: scanned.unpacked_bytes,
            index: scanned.index,
            first_time_ms: scanned.first_time_ms,
            unsynced_files: Vec::new(),
            syncs,
            summary,
            summary_bytes: fs::metadata(file_path(dir, active_base, "summary")).map_or(0, |facts| facts.len()),
            time_before_start_ms: recorded_time(&file_path(dir, bases[0], "summary")).unwrap_or(0),
        })
    }

    /// Like [`Self::open`], but damage costs it the sealed segments that remote storage has, in case it lies there.
    pub fn open_or_shed(dir: &Path, segment_bytes: u64, high_watermark: Offset, archived_end: Offset) -> Result<Self> {
        let damage = match Self::open(dir, segment_bytes, high_watermark) {
            Err(error) if error.code == ErrorCode::Damaged && syncs::check_not_poisoned(dir).is_ok() => error,
            opened => return opened,
        };
        let mut starts = segment_bases(dir)?.into_iter().skip(1).rev().filter(|base| *base <= archived_end);
        let Some(summary) = starts.find_map(|base| stored_summary(dir, base)) else { return Err(damage) };
        tracing::warn!("the log is damaged, so remote storage serves it below offset {}: {damage}", summary.end);
        LogTrim { syncs: Syncs::new(dir), dir: dir.into(), summary }.run()?;
        Self::open(dir, segment_bytes, high_watermark)
    }

    /// Drops everything from `end` on, newest segment first, so a crash leaves a contiguous log.
    pub fn truncate(self, end: Offset) -> Result<Self> {
        if end <= self.start() {
            return Self::reset(&self.dir, self.segment_bytes, &self.summary.rewound(end));
        }
        let mut bases = segment_bases(&self.dir)?;
        while let Some(base) = bases.pop_if(|base| *base >= end) {
            for extension in ["summary", "index", "segment"] {
                files::remove(&file_path(&self.dir, base, extension))?;
            }
            self.syncs.path(&self.dir)?;
        }
        let path = file_path(&self.dir, *bases.last().expect("the first segment starts below `end`"), "segment");
        let file = open_segment(&path)?;
        let mut batches = Batches::new(&file, 0, file.metadata().at(&path)?.len());
        let mut kept_bytes = 0;
        while let Some(batch) = batches.next()?.filter(|batch| batch.header.end_offset() <= end) {
            kept_bytes = batches.position;
            if batch.header.end_offset() == end {
                break;
            }
        }
        file.set_len(kept_bytes).at(&path)?;
        self.syncs.all(&file)?;
        Self::open(&self.dir, self.segment_bytes, 0)
    }

    /// Replaces the log with an empty one that continues `summary`. It is built aside and renamed
    /// into place, so a crash leaves the old log or the new one.
    pub fn reset(dir: &Path, segment_bytes: u64, summary: &LogSummary) -> Result<Self> {
        finish_reset(dir, &Syncs::new(dir))?;
        create(&dir.with_extension("new"), summary)?;
        fs::rename(dir, dir.with_extension("old")).at(dir)?;
        Self::open(dir, segment_bytes, 0)
    }
}

fn finish_reset(dir: &Path, syncs: &Syncs) -> Result<()> {
    let new = dir.with_extension("new");
    if !dir.exists() && new.exists() {
        fs::rename(&new, dir).at(dir)?;
        syncs.path(&dir.join(".."))?;
    }
    files::remove(&new)?;
    files::remove(&dir.with_extension("old"))?;
    // A directory whose name may not be durable must not pass for one that is.
    files::create_dir(dir).inspect_err(|_| drop(fs::remove_dir(dir)))
}

fn create(dir: &Path, summary: &LogSummary) -> Result<()> {
    files::create_dir(dir)?;
    if summary.end > 0 {
        files::replace(&file_path(dir, summary.end, "summary"), &summary.encode())?;
    }
    File::create(file_path(dir, summary.end, "segment")).at(dir)?;
    files::sync(dir)
}

/// Also removes what a crash left beside no segment.
pub(super) fn segment_bases(dir: &Path) -> Result<Vec<Offset>> {
    let names = files::list(dir)?;
    let bases = bases_among(&names);
    for name in &names {
        let base = name.split_once('.').and_then(|(base, _)| base.parse().ok());
        if base.is_some_and(|base| bases.binary_search(&base).is_err()) {
            files::remove(&dir.join(name))?;
        }
    }
    Ok(bases)
}

fn open_segment(path: &Path) -> Result<File> {
    OpenOptions::new().read(true).write(true).open(path).at(path)
}

fn trusted_extent(dir: &Path, base: Offset, next_base: Offset) -> Result<Extent> {
    let path = file_path(dir, base, "segment");
    let size_bytes = fs::metadata(&path).at(&path)?.len();
    match Index::load_extent(&file_path(dir, base, "index")) {
        Some(extent) if (extent.end, extent.size_bytes) == (next_base, size_bytes) => Ok(extent),
        _ => reindex(dir, base, next_base, &mut LogSummary { end: base, ..Default::default() }),
    }
}

fn reindex(dir: &Path, base: Offset, next_base: Offset, summary: &mut LogSummary) -> Result<Extent> {
    let path = file_path(dir, base, "segment");
    let scanned = scan(&path, summary)?;
    if let Some(damage) = scanned.damage {
        return Err(damage);
    }
    if summary.end != next_base {
        bail!(Damaged, "{} ends at offset {}, but the next segment starts at {next_base}", path.display(), summary.end);
    }
    let extent = Extent { end: summary.end, size_bytes: scanned.size_bytes, last_time_ms: summary.last_time_ms };
    if let Err(error) = scanned.index.save(&file_path(dir, base, "index"), extent) {
        tracing::warn!("a segment stays without an index: {error}");
    }
    Ok(extent)
}

struct Scanned {
    file: File,
    /// Of the valid batches.
    size_bytes: u64,
    unpacked_bytes: u64,
    index: Index,
    first_time_ms: Option<i64>,
    damage: Option<Error>,
}

fn scan(path: &Path, summary: &mut LogSummary) -> Result<Scanned> {
    let file = open_segment(path)?;
    let mut batches = Batches::new(&file, 0, file.metadata().at(path)?.len());
    let (mut index, mut size_bytes, mut unpacked_bytes, mut first_time_ms) = (Index::default(), 0, 0, None);
    let damage = loop {
        match batches
            .next()
            .and_then(|batch| batch.map(|b| summary.check_next(&b.header).map(|()| b.header)).transpose())
        {
            Ok(Some(header)) => {
                index.note(&header, size_bytes);
                summary.record(&header);
                first_time_ms.get_or_insert(header.time_ms);
                size_bytes = batches.position;
                unpacked_bytes += header.size_bytes as u64;
            }
            Ok(None) => break None,
            Err(error) if error.code == ErrorCode::Damaged => break Some(error.context(path.display())),
            Err(error) => return Err(error.context(path.display())),
        }
    };
    Ok(Scanned { file, size_bytes, unpacked_bytes, index, first_time_ms, damage })
}

fn read_from(file: &File, position: u64) -> std::io::Result<Bytes> {
    let mut rest = vec![0; (file.metadata()?.len() - position) as usize];
    file.read_exact_at(&mut rest, position)?;
    Ok(rest.into())
}
