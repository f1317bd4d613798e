//! Finds what is valid in a damaged log's segments, and fills each offset that cannot be read with a placeholder.

use std::ops::Range;

use bytes::Bytes;

use super::{EpochHistory, LogSummary, damage};
use crate::model::{Offset, Remains, Result};
use crate::record::{BatchHeader, ChangeBatchBuilder};

enum Piece {
    /// As it is stored: unpacked, a segment could take many times its size.
    Valid(BatchHeader, Bytes),
    Lost(Range<Offset>),
}

pub struct Sifted {
    pub base: Offset,
    pub is_damaged: bool,
    pieces: Vec<Piece>,
}

/// Takes the segments in order. Each is sifted, and then replayed.
pub struct Mender {
    /// How far the log is known to have reached.
    high_watermark: Offset,
    /// Placeholders take the epochs of what they replace, by which rows and snapshots know this log as theirs.
    known_epochs: EpochHistory,
    start: Offset,
    summary: LogSummary,
}

impl Mender {
    /// `newest` is the last of the summaries that are stored beside the segments.
    pub fn new(start: Offset, newest: Option<LogSummary>, high_watermark: Offset) -> Self {
        let summary = LogSummary { end: start, ..Default::default() };
        Self { high_watermark, known_epochs: newest.unwrap_or_default().epochs, start, summary }
    }

    /// Of what has been replayed.
    pub fn summary(&self) -> &LogSummary {
        &self.summary
    }

    pub fn remains(&self) -> Remains {
        let LogSummary { end, epochs, lost, .. } = &self.summary;
        Remains { last_epoch: epochs.last(), end: *end, lost: lost.within(self.start..*end) }
    }

    /// `stored` is the summary beside the segment.
    pub fn sift(
        &mut self,
        bytes: &Bytes,
        base: Offset,
        next_base: Option<Offset>,
        stored: Option<LogSummary>,
    ) -> Sifted {
        // It still knows the writers of the batches that are lost, and so their repeats.
        match stored {
            Some(stored) if base == self.start => self.summary = stored,
            Some(stored) => self.summary = LogSummary { lost: std::mem::take(&mut self.summary.lost), ..stored },
            None => {}
        }
        let (mut pieces, mut position, mut offset, mut valid_bytes) = (Vec::new(), 0, base, 0);
        while let Some((skipped, batch)) = damage::next_valid(&bytes.slice(position..), offset) {
            let may_be_torn = skipped > 0 && next_base.is_none() && offset >= self.high_watermark;
            if may_be_torn && damage::is_torn(&bytes.slice(position..), position, offset) {
                break;
            }
            position += skipped + batch.stored().len();
            if next_base.is_some_and(|next_base| batch.header.end_offset() > next_base) {
                continue;
            }
            if offset < batch.header.base_offset {
                pieces.push(Piece::Lost(offset..batch.header.base_offset));
            }
            offset = batch.header.end_offset();
            valid_bytes += batch.stored().len();
            pieces.push(Piece::Valid(batch.header, batch.stored().clone()));
        }
        let end = next_base.unwrap_or(self.high_watermark);
        if offset < end {
            pieces.push(Piece::Lost(offset..end));
        }
        let is_damaged = valid_bytes < bytes.len() || pieces.iter().any(|piece| matches!(piece, Piece::Lost(_)));
        Sifted { base, pieces, is_damaged }
    }

    /// Gives `each` the batches of the mended segment.
    pub fn replay(&mut self, segment: &Sifted, mut each: impl FnMut(&Bytes) -> Result<()>) -> Result<()> {
        for piece in &segment.pieces {
            match piece {
                Piece::Valid(header, stored) => {
                    self.summary.record(header);
                    each(stored)?;
                }
                Piece::Lost(offsets) => {
                    for offset in offsets.clone() {
                        let epoch = self.known_epochs.ending_at(offset + 1).max(self.summary.epochs.last());
                        let batch = ChangeBatchBuilder::placeholder(
                            offset,
                            epoch.unwrap_or_default(),
                            self.summary.last_time_ms,
                        );
                        self.summary.record(&batch.header);
                        each(batch.stored())?;
                    }
                }
            }
        }
        Ok(())
    }
}
