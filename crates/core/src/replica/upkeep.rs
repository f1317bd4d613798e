//! What a replica does by the clock, in any role: flushes and retention.

use super::context::Context;
use super::log_keeper::LogKeeper;
use super::open_rows::OpenRows;
use super::store::{Memtables, Store};
use crate::log::LogOps;
use crate::model::{BucketState, Offset, Table};

/// RocksDB only flushes the rows that are being written, so quiet ones must be told to make room.
pub(super) fn maybe_flush<S: Store>(rows: &mut OpenRows<S>, cx: &mut Context<S>) {
    if cx.env.memtables >= Memtables::WantFlushes && rows.is_worth_flushing() {
        rows.flush(cx);
    }
}

/// What may be deleted of a log: all that is older than `expired_ms`, up to `needed_from`.
#[derive(Clone, Copy)]
pub(super) struct Retention {
    expired_ms: i64,
    needed_from: Offset,
}

impl Retention {
    pub fn of(order: &BucketState, table: &Table, wall_ms: i64) -> Option<Self> {
        let ttl_ms = i64::try_from(table.options.log_ttl?.as_millis()).unwrap_or(i64::MAX);
        Some(Self { expired_ms: wall_ms.saturating_sub(ttl_ms), needed_from: order.log_needed_from(table) })
    }

    pub fn seal<S: Store>(self, log: &mut LogKeeper<S>, cx: &mut Context<S>) {
        if log.settled().is_some_and(|log| self.needed_from > log.start()) {
            log.seal_if_older(self.expired_ms, cx);
        }
    }

    /// Log goes only as far as any open rows are `flushed`. Says whether some waits for that.
    pub fn trim<S: Store>(self, log: &mut LogKeeper<S>, flushed: Option<Offset>, cx: &mut Context<S>) -> bool {
        let wanted = log.trim_point(self.expired_ms, self.needed_from);
        let flushed = flushed.map_or(self.needed_from, |flushed| flushed.min(self.needed_from));
        let possible = log.trim_point(self.expired_ms, flushed);
        if let Some(start) = possible {
            log.trim(start, cx);
        }
        possible < wanted
    }
}
