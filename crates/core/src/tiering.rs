//! What one round of tiering copies of one bucket.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::model::{BucketEpoch, Lifecycle, LostOffsets, Offset, Safeguard};

/// The committed part of a leader's log.
#[derive(Clone, Debug)]
pub struct LogSpan {
    pub start: Offset,
    pub high_watermark: Offset,
    /// Between those two.
    pub lost: LostOffsets,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Copy these changes. Copying may go on past their end.
    Changes(Range<Offset>),
    /// Delete what the lake's last commit holds of the bucket.
    Clear,
    /// Copy the rows. They are read at different moments, and become exact once the changes from this offset
    /// until after the last are laid over them.
    Rows { then_changes_from: Offset },
}

/// `known` is how far the lake has had the bucket. It will have it as far as the last step gets.
pub fn plan(lifecycle: &Lifecycle, known: Option<Offset>, log: &LogSpan) -> Vec<Step> {
    // After a loss, the lake's offset may be one in another history.
    let from = known.filter(|_| lifecycle.retier == BucketEpoch::ZERO).unwrap_or(0);
    let whole_from = log.start.max(log.lost.end_up_to(Offset::MAX));
    let has_strays = lifecycle.untended && lifecycle.retier != BucketEpoch::ZERO;
    if lifecycle.historical || (from >= whole_from && !has_strays) {
        return retained_changes(from, log);
    }
    let mut steps = match known {
        _ if has_strays => vec![Step::Clear],
        None => Vec::new(),
        // Only their absence shows which rows were deleted meanwhile.
        Some(known) if known < log.start => vec![Step::Clear],
        Some(_) if Safeguard::RetainedLogRetiered.is_off() => Vec::new(),
        // The lake has met every delete that has been trimmed, but perhaps none that the log still has.
        Some(_) => retained_changes(from, log),
    };
    steps.push(Step::Rows { then_changes_from: log.high_watermark });
    steps
}

/// Where a log table's bucket goes on, whose lake must get no row twice. `known` is how far the lake has it, with the epoch
/// of the row before that. A forced election uses offsets again, but no epoch.
pub fn next_append(known: Option<(Offset, u64)>, epoch_starts: &BTreeMap<u64, Offset>, log: &LogSpan) -> Offset {
    let Some((offset, epoch)) = known else { return log.start };
    let later_from = epoch_starts.range(epoch + 1..).next().map_or(log.high_watermark, |(_, start)| *start);
    offset.min(later_from).max(log.start)
}

fn retained_changes(from: Offset, log: &LogSpan) -> Vec<Step> {
    let (mut from, mut steps) = (from.max(log.start), Vec::new());
    for lost in log.lost.spans() {
        steps.push(Step::Changes(from..lost.start));
        from = from.max(lost.end);
    }
    steps.push(Step::Changes(from..log.high_watermark));
    steps
}

/// Whether the coordinator must be told that the lake has the bucket up to `offset`.
pub fn is_news(lifecycle: &Lifecycle, offset: Offset) -> bool {
    offset != lifecycle.tiered_offset || lifecycle.retier != BucketEpoch::ZERO
}
