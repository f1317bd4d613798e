//! What a replica does by the clock, in any role: flushes and retention.

use super::context::Context;
use super::log_keeper::LogKeeper;
use super::open_rows::OpenRows;
use super::store::{Memtables, SpaceFor, Store};
use crate::archive;
use crate::log::LogOps;
use crate::model::{BucketState, Offset, Table, millis};

/// On a disk that runs low, a segment is sealed at this age, so that it can be uploaded and dropped.
const CRAMPED_SEAL_MS: i64 = 60_000;

/// RocksDB only flushes the rows that are being written, so quiet ones must be told to make room.
pub(super) fn maybe_flush<S: Store>(rows: &mut OpenRows<S>, cx: &mut Context<S>) {
    if cx.env.memtables >= Memtables::WantFlushes && rows.is_worth_flushing() {
        rows.flush(Offset::MAX, cx);
    }
}

/// What may be deleted of a local log: up to `needed_from`, the sealed segments that are older than `expired_ms` or not
/// among the last `sealed_max`.
#[derive(Clone, Copy)]
pub(super) struct Retention {
    expired_ms: i64,
    sealed_max: usize,
    needed_from: Offset,
    /// Whether sealing a segment that has begun to expire would let it go.
    is_worth_sealing: bool,
}

impl Retention {
    pub fn of<S: Store>(order: &BucketState, table: &Table, log: &S::Log, cx: &Context<S>) -> Self {
        let before = |age_ms: Option<i64>| age_ms.map_or(i64::MIN, |age_ms| cx.env.wall_ms.saturating_sub(age_ms));
        if !cx.settings.uploads_log || order.lifecycle.archive.is_none() {
            let (expired_ms, needed_from) = (before(table.options.log_ttl.map(millis)), order.log_needed_from(table));
            return Self {
                expired_ms,
                sealed_max: usize::MAX,
                needed_from,
                is_worth_sealing: needed_from > log.start(),
            };
        }
        let is_cramped = cx.check_space(SpaceFor::Standby).is_err();
        let expired_ms = before(table.options.local_log_ttl.map(millis));
        Self {
            expired_ms: expired_ms.max(before(is_cramped.then_some(CRAMPED_SEAL_MS))),
            sealed_max: if is_cramped { 0 } else { table.options.local_segments - 1 },
            needed_from: archive::adjoining(order, log).map_or(0, |archive| archive.end),
            // Not while uploads fail, or a quiet log would gain a segment with each batch.
            is_worth_sealing: log.sealed().last().zip(order.lifecycle.archive).is_none_or(|((end, _), a)| end <= a.end),
        }
    }

    pub fn seal<S: Store>(self, log: &mut LogKeeper<S>, cx: &mut Context<S>) {
        if self.is_worth_sealing {
            log.seal_if_older(self.expired_ms, cx);
        }
    }

    /// Log goes only as far as any open rows are `flushed`. Gives how far they have yet to be, if some waits for that.
    pub fn trim<S: Store>(
        self,
        log: &mut LogKeeper<S>,
        flushed: Option<Offset>,
        cx: &mut Context<S>,
    ) -> Option<Offset> {
        let wanted = self.trim_point(log, Offset::MAX);
        let possible = self.trim_point(log, flushed.unwrap_or(Offset::MAX));
        if let Some(start) = possible {
            log.trim(start, cx);
        }
        wanted.filter(|_| possible < wanted)
    }

    fn trim_point<S: Store>(self, keeper: &LogKeeper<S>, limit: Offset) -> Option<Offset> {
        let (log, limit) = (keeper.settled()?, limit.min(self.needed_from).min(keeper.high_watermark()));
        let surplus = log.sealed().count().saturating_sub(self.sealed_max);
        let may_go = |(place, (end, last_ms)): &(usize, (Offset, i64))| {
            *end <= limit && (*place < surplus || *last_ms < self.expired_ms)
        };
        log.sealed().enumerate().take_while(may_go).last().map(|(_, (end, _))| end)
    }
}
