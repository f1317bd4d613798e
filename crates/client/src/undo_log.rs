//! Takes rows that were read later back to the moment of a scan, by the changelog's before-images.

use std::collections::BTreeMap;
use std::ops::Bound;

use bytes::Bytes;

use crate::TableClient;
use crate::model::{BucketId, ErrorCode, Offset, Result};
use crate::proto::LogPosition;
use crate::record::{ChangeBatch, Op};

const BYTES_MAX: usize = 16 << 20;
const ENTRY_BYTES: usize = 96;
const OFFSETS_AT_ONCE_MAX: u64 = 4 << 20;
/// Servers' clocks differ by less.
const CLOCK_MARGIN_MS: i64 = 600_000;

pub(crate) struct UndoLog {
    /// What keys held at the moment, if they have changed since. A missing row is empty.
    earlier: BTreeMap<Bytes, Bytes>,
    size_bytes: usize,
    reached: LogPosition,
}

/// The keys after `after`, in one bucket of the partition of this name.
#[derive(Clone, Copy)]
pub(crate) struct Unread<'a> {
    pub partition: &'a str,
    pub bucket: BucketId,
    pub after: &'a [u8],
    pub hides_expired: bool,
}

impl UndoLog {
    pub fn new(moment: LogPosition) -> Self {
        Self { earlier: BTreeMap::new(), size_bytes: 0, reached: moment }
    }

    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// Says whether rows that were read there can be taken back.
    pub async fn reach(&mut self, table: &TableClient, unread: Unread<'_>, goal: LogPosition) -> Result<bool> {
        while let Some(read) = self.earlier.first_entry().filter(|first| first.key() <= unread.after) {
            self.size_bytes -= read.key().len() + read.remove().len() + ENTRY_BYTES;
        }
        match self.follow(table, unread, goal).await {
            Err(error) if matches!(error.code, ErrorCode::OffsetOutOfRange | ErrorCode::PartitionNotExist) => Ok(false),
            followed => followed,
        }
    }

    async fn follow(&mut self, table: &TableClient, unread: Unread<'_>, goal: LogPosition) -> Result<bool> {
        // The partition has retired, and its changes go on in the historical one.
        if self.reached.partition_id == unread.bucket.partition && goal.partition_id != unread.bucket.partition {
            let end = table.log_span(unread.bucket).await?.end;
            if !self.read_until(table, unread, end).await? {
                return Ok(false);
            }
            let routes = table.router.fresh(&table.table).await?;
            let ended_ms = routes.expiry.ended.get(&unread.bucket.partition).map_or(0, |ended| ended.at_ms);
            let historical = BucketId { partition: goal.partition_id, ..unread.bucket };
            let log = table.offsets(historical, Some(ended_ms - CLOCK_MARGIN_MS)).await?;
            let offset = log.at_time.unwrap_or(0).min(goal.offset);
            self.reached = LogPosition { offset, epoch: log.epoch_before(offset).unwrap_or(0), ..goal };
        }
        let is_followed =
            self.reached.partition_id == goal.partition_id && self.read_until(table, unread, goal.offset).await?;
        Ok(is_followed && (self.reached == goal || self.reached.offset.max(goal.offset) == 0))
    }

    async fn read_until(&mut self, table: &TableClient, unread: Unread<'_>, end: Offset) -> Result<bool> {
        let log = BucketId { partition: self.reached.partition_id, ..unread.bucket };
        while (1..=OFFSETS_AT_ONCE_MAX).contains(&end.saturating_sub(self.reached.offset)) {
            let reply = table.fetch_committed(log, self.reached.offset, None).await?;
            if reply.epoch_before.is_some_and(|epoch| epoch != self.reached.epoch) {
                return Ok(false);
            }
            for batch in ChangeBatch::split(reply.batches)?.iter().filter(|batch| batch.header.base_offset < end) {
                if batch.original_partition().is_none_or(|name| name == unread.partition)
                    && !self.note(batch, unread)?
                {
                    return Ok(false);
                }
                (self.reached.offset, self.reached.epoch) = (batch.header.end_offset(), batch.header.leader_epoch.0);
            }
        }
        Ok(self.reached.offset == end)
    }

    fn note(&mut self, batch: &ChangeBatch, Unread { after, hides_expired, .. }: Unread) -> Result<bool> {
        for record in batch.records() {
            let record = record?;
            let key = batch.own_key(record.key);
            if key > after && !self.earlier.contains_key(key) {
                let value = match record.op {
                    Op::Insert => Vec::new(),
                    // The row may have expired before the moment.
                    Op::Delete if hides_expired => return Ok(false),
                    Op::UpdateBefore | Op::Delete => [&batch.header.schema_id.to_le_bytes(), record.row].concat(),
                    _ => return Ok(false),
                };
                self.size_bytes += key.len() + value.len() + ENTRY_BYTES;
                self.earlier.insert(Bytes::copy_from_slice(key), value.into());
            }
        }
        Ok(self.size_bytes <= BYTES_MAX)
    }

    /// The keys after `after` and up to `last`, which is empty for all.
    pub fn between<'a>(&'a self, after: &'a [u8], last: &'a [u8]) -> impl Iterator<Item = (&'a Bytes, &'a Bytes)> {
        let end = if last.is_empty() { Bound::Unbounded } else { Bound::Included(last) };
        self.earlier.range::<[u8], _>((Bound::Excluded(after), end))
    }
}
