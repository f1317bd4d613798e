//! Idempotent writers: the last batches of each, so that a repeat is answered but not applied.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::{Offset, Result, Safeguard, bail};
use crate::record::{BatchHeader, WriterSequence};

const REMEMBERED_BATCHES: usize = 5;

/// Copies share the writers that have not changed, since each upload and snapshot takes one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Writers(BTreeMap<i64, Arc<Writer>>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Writer {
    last_time_ms: i64,
    /// Sequence, base offset and end offset; oldest first.
    batches: VecDeque<(i32, Offset, Offset)>,
    /// Of those batches that have one, by sequence.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    digests: BTreeMap<i32, u64>,
}

impl Writer {
    fn drop_stale_digests(&mut self) {
        self.digests.retain(|sequence, _| self.batches.iter().any(|(kept, ..)| kept == sequence));
    }
}

impl Writers {
    /// `None` for a new batch, or the offsets of the one that it repeats. Only a leader judges:
    /// what is in the log is never judged again.
    pub fn judge(&self, batch: WriterSequence, sparse: bool) -> Result<Option<Range<Offset>>> {
        if Safeguard::DuplicateDetection.is_off() {
            return Ok(None);
        }
        let known = self.0.get(&batch.id).map(|writer| &writer.batches);
        if let Some((_, base, end)) = known.into_iter().flatten().find(|(sequence, ..)| *sequence == batch.sequence) {
            let logged = self.0[&batch.id].digests.get(&batch.sequence);
            if logged.zip(batch.digest).is_some_and(|(logged, sent)| *logged != sent) {
                bail!(
                    OutOfOrderSequence,
                    "the writer has used sequence {} for another request; give each new request a higher one",
                    batch.sequence
                );
            }
            return Ok(Some(*base..*end));
        }
        let last = known.and_then(VecDeque::back).map(|(sequence, ..)| WriterSequence { sequence: *sequence, ..batch });
        let expected = last.map_or(0, |last| last.next().sequence);
        let is_new =
            if sparse { last.is_none_or(|last| batch.sequence > last.sequence) } else { batch.sequence == expected };
        if !is_new {
            bail!(
                OutOfOrderSequence,
                "writer {} sent sequence {}, but the next is {expected}",
                batch.id,
                batch.sequence
            );
        }
        Ok(None)
    }

    pub(super) fn record(&mut self, header: &BatchHeader) {
        let Some(WriterSequence { id, sequence, digest }) = header.scoped_writer() else { return };
        let writer = Arc::make_mut(self.0.entry(id).or_default());
        // The leader had forgotten this writer, which then started over.
        if writer.batches.back().is_some_and(|(last, ..)| sequence <= *last && *last != i32::MAX) {
            writer.batches.clear();
        }
        if writer.batches.len() == REMEMBERED_BATCHES {
            writer.batches.pop_front();
        }
        writer.drop_stale_digests();
        // Most writers send only one batch.
        writer.batches.reserve_exact(1);
        writer.batches.push_back((sequence, header.base_offset, header.end_offset()));
        writer.digests.extend(digest.map(|digest| (sequence, digest)));
        writer.last_time_ms = header.time_ms;
    }

    /// The batches that are remembered, each writer's in order.
    pub fn remembered(&self) -> impl Iterator<Item = WriterSequence> {
        self.0.iter().flat_map(|(&id, writer)| {
            let batch = move |sequence| WriterSequence { id, sequence, digest: writer.digests.get(&sequence).copied() };
            writer.batches.iter().map(move |(sequence, ..)| batch(*sequence))
        })
    }

    pub fn expire(&mut self, idle_since_ms: i64) {
        self.0.retain(|_, writer| writer.last_time_ms >= idle_since_ms);
    }

    pub(super) fn before(&self, end: Offset) -> Self {
        let mut earlier = self.clone();
        earlier.0.retain(|_, writer| {
            if writer.batches.back().is_some_and(|(.., last_end)| *last_end > end) {
                let writer = Arc::make_mut(writer);
                writer.batches.retain(|(.., batch_end)| *batch_end <= end);
                writer.drop_stale_digests();
            }
            !writer.batches.is_empty()
        });
        earlier
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::LeaderEpoch;
    use crate::record::ChangeBatchBuilder;

    fn writers_after(sequences: &[i32]) -> Writers {
        let mut writers = Writers::default();
        for (offset, &sequence) in sequences.iter().enumerate() {
            let writer = Some(WriterSequence::new(7, sequence));
            writers.record(
                &ChangeBatchBuilder::with_capacity(0).finish(1, offset as u64, LeaderEpoch(0), 0, writer).header,
            );
        }
        writers
    }

    #[test]
    fn a_stored_summary_tells_a_retry_from_a_reused_sequence() {
        let batch = |sequence, digest| WriterSequence { id: 7, sequence, digest };
        let mut writers = writers_after(&[0]);
        for sequence in 1..=4 {
            let writer = Some(batch(sequence, Some(u64::MAX)));
            writers.record(
                &ChangeBatchBuilder::with_capacity(0).finish(1, sequence as u64, LeaderEpoch(0), 0, writer).header,
            );
        }
        let stored: Writers = serde_json::from_slice(&serde_json::to_vec(&writers.before(4)).unwrap()).unwrap();
        assert_eq!(stored.judge(batch(3, Some(u64::MAX)), true), Ok(Some(3..4)));
        assert!(stored.judge(batch(3, Some(1)), true).is_err());
        assert_eq!(stored.judge(batch(4, Some(1)), true), Ok(None), "that batch was cut off");
        assert_eq!(stored.judge(batch(0, Some(1)), true), Ok(Some(0..1)), "that batch was logged without a digest");
    }

    #[test]
    fn a_copy_shares_a_writer_until_they_differ() {
        let mut writers = writers_after(&[0, 1]);
        let (whole, cut) = (writers.before(2), writers.before(1));
        assert!(Arc::ptr_eq(&writers.0[&7], &whole.0[&7]));
        let next = Some(WriterSequence::new(7, 2));
        writers.record(&ChangeBatchBuilder::with_capacity(0).finish(1, 2, LeaderEpoch(0), 0, next).header);
        assert_eq!([cut, whole, writers], [&[0][..], &[0, 1], &[0, 1, 2]].map(writers_after));
    }

    #[test]
    fn sequences_are_judged() {
        let (new, refused, repeat) = (Some(None), None, |offset| Some(Some(offset..offset + 1)));
        for (history, sequence, sparse, expected) in [
            (&[][..], 0, false, new.clone()),
            (&[], 1, false, refused.clone()),
            (&[0, 1, 2, 3, 4, 5], 6, false, new.clone()),
            (&[0, 1, 2, 3, 4, 5], 7, false, refused.clone()),
            (&[0, 1, 2, 3, 4, 5], 1, false, repeat(1)),
            (&[0, 1, 2, 3, 4, 5], 0, false, refused.clone()),
            (&[i32::MAX], 0, false, new.clone()),
            (&[i32::MAX, 0], i32::MAX, false, repeat(0)),
            (&[0, 1, 0], 1, false, new.clone()),
            (&[], 9, true, new.clone()),
            (&[3, 9], 20, true, new.clone()),
            (&[3, 9], 9, true, repeat(1)),
            (&[3, 9], 5, true, refused.clone()),
        ] {
            let verdict = writers_after(history).judge(WriterSequence::new(7, sequence), sparse);
            assert_eq!(verdict.ok(), expected, "{sequence} after {history:?}");
        }
    }
}
