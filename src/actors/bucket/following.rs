//! The follower's side of replication: say where the log ends, cut it until the leader agrees,
//! then append what comes and report what is stored.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use actix::prelude::*;
use bytes::Bytes;

use super::storage::Rework;
use super::{Bucket, Role};
use crate::actors::fetcher::{Fetch, Fetcher};
use crate::log::{EpochEnd, LogSummary};
use crate::model::{BucketId, Epoch, Error, ErrorCode, Offset, Result, bail};
use crate::proto::follow_request::Position;
use crate::proto::follow_response::{Update, update::Kind};
use crate::record::ChangeBatch;
use crate::replica::fencing;

/// Numbers attempts across all buckets, so that not even a replica that was removed and added back repeats one.
static ATTEMPTS: AtomicU64 = AtomicU64::new(1);

pub(super) struct Following {
    id: BucketId,
    fetcher: Addr<Fetcher>,
    leader_epoch: Epoch,
    /// `None` between attempts.
    attempt: Option<u64>,
    pausing: bool,
    failures: u32,
    /// Whether the leader has accepted this attempt, and told us its high watermark.
    heard: bool,
    reported_end: Offset,
    trouble: Option<Error>,
}

impl Drop for Following {
    fn drop(&mut self) {
        self.fetcher.do_send(Fetch::Forget(self.id));
    }
}

impl Bucket {
    pub(super) fn step_following(&mut self) {
        let Some(order) = self.standing_order().filter(|_| self.storage.settled_log().is_some()) else { return };
        if let (Role::Idle, Some(leader)) = (&self.role, order.leader.filter(|leader| *leader != self.host.id)) {
            let leader_epoch = order.leader_epoch;
            self.role = Role::Following(Following {
                id: self.id,
                fetcher: self.host.fetcher(leader),
                leader_epoch,
                attempt: None,
                pausing: false,
                failures: 0,
                heard: false,
                reported_end: 0,
                trouble: None,
            });
            self.early_followers.retain(|(_, position)| position.leader_epoch > leader_epoch);
        }
        if matches!(&self.role, Role::Following(following) if following.attempt.is_none() && !following.pausing) {
            self.fetch_from_log_end();
        }
    }

    pub(super) fn has_heard_from_leader(&self) -> bool {
        matches!(&self.role, Role::Following(following) if following.heard)
    }

    pub(super) fn following_trouble(&self) -> Option<&Error> {
        if let Role::Following(following) = &self.role { following.trouble.as_ref() } else { None }
    }

    /// Begins a new attempt.
    pub(super) fn fetch_from_log_end(&mut self) {
        if let (Role::Following(following), Some(_)) = (&mut self.role, self.storage.settled_log()) {
            (following.attempt, following.heard) = (Some(ATTEMPTS.fetch_add(1, Relaxed)), false);
            self.send_position(true);
        }
    }

    pub(super) fn report_progress(&mut self) {
        if matches!(&self.role, Role::Following(following) if following.reported_end < self.stored_end()) {
            self.send_position(false);
        }
    }

    /// A leader forgets a follower that leaves the ISR or is offline, and an idle one has no progress to report.
    pub(super) fn remind_leader(&mut self) {
        if self.standing_order().is_some_and(|order| !order.isr.contains(&self.host.id)) {
            self.send_position(false);
        }
    }

    fn send_position(&mut self, start: bool) {
        let stored_end = self.stored_end();
        let (Role::Following(following), Some(log)) = (&mut self.role, &self.storage.log) else { return };
        let Some(attempt) = following.attempt else { return };
        following.reported_end = stored_end;
        following.fetcher.do_send(Fetch::Send(Position {
            bucket: Some(self.id.into()),
            leader_epoch: following.leader_epoch,
            attempt,
            start,
            log_end: log.end(),
            last_batch_epoch: log.summary().epochs.last(),
            stored_end,
            lost_offsets: Some(log.summary().lost.count()),
        }));
    }

    pub(super) fn on_replicate(&mut self, update: Update, ctx: &mut Context<Self>) {
        let (Role::Following(following), Some(log), Some(order)) = (&mut self.role, &self.storage.log, &self.order)
        else {
            return;
        };
        if following.attempt != Some(update.attempt) {
            return;
        }
        let outcome = match update.kind.unwrap_or(Kind::Batches(Bytes::new())) {
            Kind::Batches(batches) => self.store(batches, update.leader_epoch, update.high_watermark, ctx),
            Kind::Diverged(theirs) => {
                let (epochs, start) = (&log.summary().epochs, log.start());
                let end = epochs.truncation_point(log.end(), EpochEnd { epoch: theirs.epoch, end: theirs.end });
                let committed_epoch = epochs.ending_at(self.high_watermark).unwrap_or(0);
                fencing::check_cut(order, end, self.high_watermark, committed_epoch).map(|()| self.cut(end, start))
            }
            Kind::Reset(summary) => LogSummary::decode(&summary).map(|summary| self.start_over(summary)),
            Kind::Error(error) => Err(error.into()),
        };
        let Role::Following(following) = &mut self.role else { return };
        match outcome {
            Ok(()) if self.storage.settled_log().is_none() => following.attempt = None,
            Ok(()) => (following.heard, following.failures, following.trouble) = (true, 0, None),
            Err(error) => {
                let pause = Duration::from_millis(10 << following.failures.min(6));
                (following.attempt, following.pausing, following.failures) = (None, true, following.failures + 1);
                following.trouble = matches!(error.code, ErrorCode::DiskFull | ErrorCode::Storage).then_some(error);
                self.after(ctx, tokio::time::sleep(pause), |this, (), _| {
                    if let Role::Following(following) = &mut this.role {
                        following.pausing = false;
                    }
                });
            }
        }
    }

    fn cut(&mut self, end: Offset, log_start: Offset) {
        tracing::info!(bucket = %self.id, "cutting the log back to offset {end}");
        // If the logs part before ours starts, none of it is of use.
        if end < log_start {
            self.start_over(LogSummary::default())
        } else {
            self.storage.request(Rework::Truncate(end))
        }
    }

    fn store(
        &mut self,
        batches: Bytes,
        leader_epoch: Epoch,
        leader_watermark: Offset,
        ctx: &mut Context<Self>,
    ) -> Result<()> {
        if !batches.is_empty() {
            self.host.disk.admit(batches.len(), true)?;
        }
        for batch in ChangeBatch::split(batches)? {
            if batch.header.leader_epoch > leader_epoch {
                bail!(FencedLeaderEpoch, "a batch is of a later epoch than its sender");
            }
            self.append(&batch)?;
        }
        self.maybe_sync(ctx);
        let log_end = self.storage.log.as_ref().map_or(0, |log| log.end());
        self.high_watermark = self.high_watermark.max(leader_watermark.min(log_end));
        self.report_progress();
        Ok(())
    }
}
