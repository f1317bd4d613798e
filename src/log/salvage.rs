//! Saves what is valid in a damaged log, once an operator has accepted the loss of the rest.
//!
//! Each segment with damage is copied, with a placeholder for every offset that cannot be read, and the
//! original is kept aside. The log stays poisoned until all is done, so a crash means starting again.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytes::Bytes;

use super::recovery::{segment_bases, stored_summary};
use super::{EpochHistory, Log, LogSummary, damage, file_path, syncs};
use crate::model::{IoContext, Offset, Remains, Result};
use crate::record::{ChangeBatch, ChangeBatchBuilder};
use crate::runtime::files;

const PAGE_BYTES: usize = 4096;

/// Reads the whole log. `high_watermark` is how far it is known to have reached.
pub fn survey(dir: &Path, high_watermark: Offset) -> Result<Remains> {
    let mut walk = Walk::new(dir, high_watermark)?;
    for place in 0..walk.bases.len() {
        let segment = walk.read(place)?;
        walk.replay(&segment, |_| Ok(()))?;
    }
    let (start, LogSummary { end, epochs, lost, .. }) = (walk.bases.first().copied().unwrap_or(0), walk.summary);
    Ok(Remains { last_epoch: epochs.last(), end, lost: lost.within(start..end) })
}

impl Log {
    /// Damaged segments go to `aside`, under names that end in `.damaged`.
    pub fn salvage(dir: &Path, segment_bytes: u64, high_watermark: Offset, aside: &Path) -> Result<Self> {
        let mut walk = Walk::new(dir, high_watermark)?;
        syncs::poison(dir)?;
        for place in 0..walk.bases.len() {
            let segment = walk.read(place)?;
            if segment.base > 0 && stored_summary(dir, segment.base).as_ref() != Some(&walk.summary) {
                files::replace(&file_path(dir, segment.base, "summary"), &walk.summary.encode())?;
            }
            let path = file_path(dir, segment.base, "segment");
            if segment.is_damaged {
                files::create_dir(aside)?;
                fs::hard_link(&path, file_path(aside, segment.base, "damaged")).at(&path)?;
                files::sync(aside)?;
            }
            // After a failed sync, the last segment may be whole in memory alone.
            if segment.is_damaged || place + 1 == walk.bases.len() {
                files::remove(&file_path(dir, segment.base, "index"))?;
                walk.rewrite(&segment, &path)?;
            } else {
                walk.replay(&segment, |_| Ok(()))?;
            }
        }
        files::sync(dir)?;
        syncs::cure(dir)?;
        Self::open(dir, segment_bytes, 0)
    }
}

/// A page that the disk cannot read is damage like any other. It is not zeros, which would pass for a torn write.
pub(super) fn read_around_bad_pages(
    size_bytes: usize,
    read_at: impl Fn(&mut [u8], u64) -> io::Result<()>,
) -> io::Result<Bytes> {
    let mut bytes = vec![0; size_bytes];
    for (page, position) in bytes.chunks_mut(PAGE_BYTES).zip((0..).step_by(PAGE_BYTES)) {
        match read_at(page, position) {
            Err(error) if error.raw_os_error() == Some(libc::EIO) => page.fill(0xff),
            other => other?,
        }
    }
    Ok(bytes.into())
}

enum Piece {
    Valid(ChangeBatch),
    Lost(Range<Offset>),
}

struct Segment {
    base: Offset,
    pieces: Vec<Piece>,
    is_damaged: bool,
}

/// Goes through the segments in order.
struct Walk<'a> {
    dir: &'a Path,
    bases: Vec<Offset>,
    high_watermark: Offset,
    /// Placeholders take the epochs of what they replace, by which rows and snapshots know this log as theirs.
    known_epochs: EpochHistory,
    summary: LogSummary,
}

impl<'a> Walk<'a> {
    fn new(dir: &'a Path, high_watermark: Offset) -> Result<Self> {
        let bases = segment_bases(dir)?;
        let known_epochs = bases.iter().rev().find_map(|base| stored_summary(dir, *base)).unwrap_or_default().epochs;
        let start = bases.first().copied().unwrap_or(0);
        let summary = stored_summary(dir, start).unwrap_or(LogSummary { end: start, ..Default::default() });
        Ok(Self { dir, bases, high_watermark, known_epochs, summary })
    }

    fn read(&mut self, place: usize) -> Result<Segment> {
        let (base, next_base) = (self.bases[place], self.bases.get(place + 1).copied());
        // A stored summary still knows the writers of the batches that are lost, and so their repeats.
        if let Some(stored) = stored_summary(self.dir, base) {
            self.summary = LogSummary { lost: std::mem::take(&mut self.summary.lost), ..stored };
        }
        let path = file_path(self.dir, base, "segment");
        let file = File::open(&path).at(&path)?;
        let size_bytes = file.metadata().at(&path)?.len() as usize;
        let bytes = read_around_bad_pages(size_bytes, |page, position| file.read_exact_at(page, position)).at(&path)?;
        let (mut pieces, mut position, mut offset, mut valid_bytes) = (Vec::new(), 0, base, 0);
        while let Some((skipped, batch)) = damage::next_valid(&bytes.slice(position..), offset) {
            let may_be_torn = skipped > 0 && next_base.is_none() && offset >= self.high_watermark;
            if may_be_torn && damage::is_torn(&bytes.slice(position..), position, offset) {
                break;
            }
            position += skipped + batch.bytes.len();
            if next_base.is_some_and(|next_base| batch.header.end_offset() > next_base) {
                continue;
            }
            if offset < batch.header.base_offset {
                pieces.push(Piece::Lost(offset..batch.header.base_offset));
            }
            offset = batch.header.end_offset();
            valid_bytes += batch.bytes.len();
            pieces.push(Piece::Valid(batch));
        }
        let end = next_base.unwrap_or(self.high_watermark);
        if offset < end {
            pieces.push(Piece::Lost(offset..end));
        }
        let is_damaged = valid_bytes < bytes.len() || pieces.iter().any(|piece| matches!(piece, Piece::Lost(_)));
        Ok(Segment { base, pieces, is_damaged })
    }

    /// Gives `each` the batches of the mended segment.
    fn replay(&mut self, segment: &Segment, mut each: impl FnMut(&ChangeBatch) -> Result<()>) -> Result<()> {
        for piece in &segment.pieces {
            match piece {
                Piece::Valid(batch) => {
                    self.summary.record(&batch.header);
                    each(batch)?;
                }
                Piece::Lost(offsets) => {
                    for offset in offsets.clone() {
                        let epoch = self.known_epochs.ending_at(offset + 1).max(self.summary.epochs.last());
                        let batch =
                            ChangeBatchBuilder::placeholder(offset, epoch.unwrap_or(0), self.summary.last_time_ms);
                        self.summary.record(&batch.header);
                        each(&batch)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn rewrite(&mut self, segment: &Segment, path: &Path) -> Result<()> {
        let staged = path.with_extension("mended");
        let mut file = BufWriter::new(File::create(&staged).at(&staged)?);
        self.replay(segment, |batch| file.write_all(&batch.bytes).at(&staged))?;
        file.flush().and_then(|()| file.get_ref().sync_all()).at(&staged)?;
        fs::rename(&staged, path).at(path)
    }
}
