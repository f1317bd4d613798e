//! The replica's log: opening it, syncing it with group commit, and cutting or replacing it.

use std::time::{Duration, Instant};

use actix::Context;

use super::Bucket;
use crate::actors::ledger::Line;
use crate::log::{Log, LogSummary};
use crate::model::{Error, ErrorCode, Offset, Result};
use crate::record::ChangeBatch;

/// With `log.sync=interval`, this much starts a sync before the next tick does.
const UNSYNCED_BYTES_MAX: usize = 4 << 20;
const REOPEN_PAUSE: Duration = Duration::from_secs(1);

pub(super) enum Rework {
    Truncate(Offset),
    Reset(LogSummary),
}

#[derive(Default)]
pub(super) struct Storage {
    /// Whether the replica exists on disk, or should.
    pub has_data: bool,
    /// `None` while it is being opened or reworked, and after a failure.
    pub log: Option<Log>,
    failure: Option<(Error, Instant)>,
    pub synced_end: Offset,
    unsynced_bytes: usize,
    /// The high watermark in the ledger.
    pub recorded_watermark: Offset,
    rework: Option<Rework>,
    reopening: bool,
    syncing: bool,
    pub trimming: bool,
}

impl Storage {
    pub fn new(has_data: bool, recorded_watermark: Offset) -> Self {
        Self { has_data, recorded_watermark, ..Self::default() }
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref().map(|(error, _)| error)
    }

    pub fn is_busy(&self) -> bool {
        self.reopening || self.syncing || self.trimming
    }

    /// The log, unless it is about to be cut or replaced.
    pub fn settled_log(&self) -> Option<&Log> {
        self.log.as_ref().filter(|_| self.rework.is_none())
    }

    pub fn request(&mut self, rework: Rework) {
        self.rework = Some(rework);
    }

    /// What may go into the ledger: a log that ends below this has lost committed records.
    pub fn durable_watermark(&self, high_watermark: Offset) -> Offset {
        self.recorded_watermark.max(high_watermark.min(self.synced_end))
    }
}

impl Bucket {
    /// How far this replica's log counts toward the high watermark.
    pub(super) fn stored_end(&self) -> Offset {
        match &self.storage.log {
            Some(log) if !self.host.settings.sync_always => log.end(),
            _ => self.storage.synced_end,
        }
    }

    pub(super) fn step_storage(&mut self, ctx: &mut Context<Self>) {
        if !self.storage.has_data || self.storage.is_busy() {
            return;
        }
        let damaged = self.storage.failure().is_some_and(|error| error.code == ErrorCode::Damaged);
        if damaged && self.may_discard_log() {
            tracing::warn!(bucket = %self.id, "discarding the damaged log, to rebuild the replica");
            self.storage.request(Rework::Reset(LogSummary::default()));
        }
        let may_retry = self.storage.failure.as_ref().is_none_or(|(_, at)| !damaged && at.elapsed() >= REOPEN_PAUSE);
        if self.storage.rework.is_some() || (self.storage.log.is_none() && may_retry) {
            self.reopen_log(ctx);
        }
    }

    /// Only once the coordinator has stopped counting on it and someone else leads, or on an operator's word.
    fn may_discard_log(&self) -> bool {
        let own = self.host.id;
        self.standing_order().is_some_and(|order| match order.leader {
            Some(leader) if leader == own => order.accept_loss,
            leader => leader.is_some() && order.offline.contains(&own) && !order.counts_on(own),
        })
    }

    fn reopen_log(&mut self, ctx: &mut Context<Self>) {
        let (log, rework) = (self.storage.log.take(), self.storage.rework.take());
        let kept = match &rework {
            Some(Rework::Truncate(end)) => *end,
            Some(Rework::Reset(_)) => 0,
            None => Offset::MAX,
        };
        // The ledger is lowered first, or a crash would make the cut look like damage.
        let lowered = (kept < self.storage.recorded_watermark)
            .then(|| self.host.ledger.record(Line::HighWatermark(self.id, kept)));
        self.high_watermark = self.high_watermark.min(kept);
        self.storage.recorded_watermark = self.storage.recorded_watermark.min(kept);
        self.storage.synced_end = 0;
        self.storage.reopening = true;
        let (dir, segment_bytes) = (self.host.bucket_dir(self.id).join("log"), self.host.settings.segment_bytes);
        let known_watermark = self.storage.recorded_watermark;
        let host = self.host.clone();
        let reopen = self.host.loaders.run(move || match (rework, log) {
            (Some(Rework::Reset(summary)), _) => Log::reset(&dir, segment_bytes, &summary),
            (Some(Rework::Truncate(end)), Some(log)) => log.truncate(end),
            _ => host.open_files.admit(1, false).and_then(|()| Log::open(&dir, segment_bytes, known_watermark)),
        });
        let work = async move {
            futures::future::OptionFuture::from(lowered).await.transpose()?;
            reopen.await
        };
        self.after(ctx, work, |this, opened: Result<Log>, ctx| {
            this.storage.reopening = false;
            match opened {
                Ok(log) => {
                    this.high_watermark = this.high_watermark.clamp(log.start(), log.end());
                    (this.storage.synced_end, this.storage.log, this.storage.failure) = (log.end(), Some(log), None);
                    this.rows.recheck();
                }
                Err(error) => this.on_log_failure(error, ctx),
            }
        });
    }

    fn on_log_failure(&mut self, error: Error, ctx: &mut Context<Self>) {
        tracing::error!(bucket = %self.id, "the log cannot be used: {error}");
        (self.storage.log, self.storage.failure) = (None, Some((error.clone(), Instant::now())));
        self.fail(error, ctx);
    }

    pub(super) fn on_log_damage(&mut self, error: Error, ctx: &mut Context<Self>) {
        self.on_log_failure(error.with_code(ErrorCode::Damaged), ctx);
        self.step(ctx);
    }

    pub(super) fn append(&mut self, batch: &ChangeBatch) -> Result<()> {
        self.storage.log.as_mut().expect("a replica with a role has its log").append(batch)?;
        self.storage.unsynced_bytes += batch.bytes.len();
        self.host.metrics.log_bytes.inc_by(batch.bytes.len() as u64);
        Ok(())
    }

    pub(super) fn maybe_sync(&mut self, ctx: &mut Context<Self>) {
        if self.host.settings.sync_always || self.storage.unsynced_bytes > UNSYNCED_BYTES_MAX {
            self.sync(ctx);
        }
    }

    /// One sync at a time: whatever is appended meanwhile shares the next.
    pub(super) fn sync(&mut self, ctx: &mut Context<Self>) {
        let storage = &mut self.storage;
        let wanted = !storage.syncing && storage.rework.is_none() && self.ending.is_none();
        let Some(log) = storage.log.as_mut().filter(|log| wanted && log.end() > storage.synced_end) else { return };
        let sync = self.host.syncers.run(log.sync());
        (storage.syncing, storage.unsynced_bytes) = (true, 0);
        self.after(ctx, sync, |this, synced, ctx| {
            this.storage.syncing = false;
            match synced {
                Ok(end) => {
                    this.storage.synced_end = end;
                    this.maybe_sync(ctx);
                    this.report_progress();
                    this.commit(ctx);
                }
                // The kernel may have dropped the pages, so a second sync would prove nothing.
                Err(error) => this.on_log_damage(error.context("a sync failed"), ctx),
            }
        });
    }

    pub(super) fn record_watermark(&mut self) {
        let durable = self.storage.durable_watermark(self.high_watermark);
        if std::mem::replace(&mut self.storage.recorded_watermark, durable) != durable {
            drop(self.host.ledger.record(Line::HighWatermark(self.id, durable)));
        }
    }
}
