//! Looking past a batch that cannot be read: for the next valid one, and for signs of a torn write.

use bytes::Bytes;

use crate::model::Offset;
use crate::record::{BatchHeader, ChangeBatch};

/// The least that a disk writes at once.
const SECTOR_BYTES: usize = 512;

/// The first valid batch in `rest` that starts at or above `offset`, and its position there.
pub fn next_valid(rest: &Bytes, offset: Offset) -> Option<(usize, ChangeBatch)> {
    (0..rest.len())
        .filter(|start| BatchHeader::may_start(&rest[*start..]))
        .filter_map(|start| Some((start, ChangeBatch::take(&mut rest.slice(start..)).ok()?)))
        .find(|(_, batch)| batch.header.base_offset >= offset)
}

/// Whether a crash explains why the batch for `offset` cannot be read from `rest`, which lies at
/// `position` in its file. Either nothing valid follows, or later pages reached the disk before one
/// that did not, and that still reads as zeros. A sync writes every page before it, so none has passed this one.
pub fn is_torn(rest: &Bytes, position: usize, offset: Offset) -> bool {
    let Some((unreadable_bytes, _)) = next_valid(rest, offset) else { return true };
    let (first, later) = rest.split_at((SECTOR_BYTES - position % SECTOR_BYTES).min(rest.len()));
    let sectors = std::iter::once(first).chain(later.chunks(SECTOR_BYTES));
    let unreadable_sectors = (position % SECTOR_BYTES + unreadable_bytes).div_ceil(SECTOR_BYTES);
    sectors.take(unreadable_sectors).any(|sector| sector.iter().all(|byte| *byte == 0))
}
