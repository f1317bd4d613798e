//! Gives a new table's bucket a part of another's log.

use std::ops::Range;

use tabletd_core::archive::{ArchiveRead, Span};
use tabletd_core::log::LogSummary;

use super::object::{self, Writer};
use super::segments::{Finished, Segment};
use crate::log::LogRead;
use crate::model::{Archive, BucketId, Offset, Result, error};
use crate::remote::Remote;

/// `summary` is of the end of the source's archive. The copy knows no writers: they count afresh in another table. It is
/// safe to repeat, and blocks now and then.
pub async fn copy_log(
    remote: &Remote,
    (from, to): (BucketId, BucketId),
    (archive, segments, summary): (&Archive, &[Segment], &LogSummary),
    offsets: Range<Offset>,
) -> Result<Archive> {
    let mut read = ArchiveRead { from: offsets.start, end: offsets.end, epochs: summary.epochs.clone() };
    let mut writer = Writer::new()?;
    while read.from < read.end {
        let missing = || error!(Damaged, "remote storage has no change at offset {} of bucket {from}", read.from);
        let (segment, end) = read.find(segments).map(|(place, end)| (segments[place], end)).ok_or_else(missing)?;
        let path = segment.path(from);
        if end < read.end {
            remote.copy(&path, &segment.path(to)).await?;
        } else {
            let is_wanted = |span: Span| span.end > read.from && span.start < end;
            for block in segment.index(remote, from).await?.blocks.iter().filter(|block| is_wanted(block.span)) {
                let plain = block.decompress(&path, &object::fetch(remote, &path, block.place.clone()).await?)?;
                let push = |header: &_, stored: &[u8]| writer.push(to, archive.era, header, stored).map(|()| true);
                LogRead::of_block(&path, plain, read.from..end).visit_stored(|_| Ok(()), push)?;
            }
        }
        read.from = end;
    }
    let last_time_ms = writer.blocks().last().map_or(0, |last| last.span.last_time_ms);
    let summary = LogSummary { last_time_ms, writers: Default::default(), ..summary.rewound(offsets.end) };
    let last = Span::at_end_of(&summary, archive.era);
    if last.end > 0 {
        Finished::new(writer, summary, archive.era)?.store(remote, to).await?;
    }
    Ok(Archive {
        start: offsets.start,
        end: last.end,
        last_epoch: last.epoch,
        last_time_ms,
        era: last.era,
        ..Archive::default()
    })
}
