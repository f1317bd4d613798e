//! What a replica does by the clock: lag checks, flushes, snapshots and retention.

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;

use super::{Bucket, Event, Role};
use crate::actors::host::Progress;
use crate::actors::{Host, ask};
use crate::kv::{TabletReader, integrity, snapshot};
use crate::model::{BucketId, ErrorCode, Result, SnapshotRef};
use crate::proto::{CommitSnapshotRequest, coordinator_client::CoordinatorClient};
use crate::runtime::now_ms;

/// Flushing less than this frees nothing: an empty memtable is as large.
const FLUSH_BYTES_MIN: usize = 128 << 10;
const SNAPSHOT_RETRY_MS: i64 = 2000;

impl Bucket {
    pub(super) fn on_tick(&mut self, ctx: &mut Context<Self>) {
        if self.ending.is_some() {
            return;
        }
        let now_ms = now_ms();
        if let Role::Leading(leader) = &mut self.role {
            leader
                .feeds
                .extract_if(.., |_, feed| feed.is_closed())
                .for_each(|(follower, _)| leader.rules.on_lost_track(follower, Instant::now()));
            leader.rules.refresh_liveness(|id, session| self.host.routes.is_live(id, session));
            leader.waiters.retain(|(_, reply)| !reply.is_closed());
            leader.sleepers.retain(|sleeper| sleeper.strong_count() > 0);
            leader.gate.forget_abandoned();
            leader.line.forget_abandoned();
            self.commit(ctx);
            self.maybe_snapshot(now_ms, ctx);
        }
        if let Some(log) = &mut self.storage.log {
            log.expire_writers(now_ms - self.host.settings.writer_expiry.as_millis() as i64);
        }
        if self.rows.tablet.as_ref().is_some_and(|tablet| tablet.unflushed_bytes() > FLUSH_BYTES_MIN)
            && self.host.engine.wants_flushes()
        {
            self.flush();
        }
        self.remind_leader();
        self.sync(ctx);
        self.record_watermark();
        if let Err(error) = self.maybe_trim(now_ms, ctx) {
            tracing::warn!(bucket = %self.id, "the log stays untrimmed: {error}");
        }
        self.yield_open_files(ctx);
        self.discard_closed_rows(ctx);
        self.cleanup.resting = false;
        self.note_progress();
        self.step(ctx);
    }

    fn note_progress(&mut self) {
        let Some(order) = &self.order else { return };
        let (newest, (before, newest_before)) = (order.snapshots.last(), self.progress);
        let takes_snapshots = matches!(self.role, Role::Leading(_)) && self.has_rows() && !order.lifecycle.historical;
        let waiting = takes_snapshots && newest.map_or(0, |snapshot| snapshot.offset) < self.high_watermark;
        let newest = newest.map(|snapshot| snapshot.id);
        let progress = Progress {
            standby_lag: if self.is_standby() {
                self.high_watermark.saturating_sub(self.rows.applied_offset())
            } else {
                0
            },
            unsnapshotted_since: waiting
                .then(|| before.unsnapshotted_since.filter(|_| newest == newest_before).unwrap_or_else(Instant::now)),
        };
        self.progress = (progress, newest);
        if progress != before {
            self.host.buckets.entry(self.id).and_modify(|hosted| hosted.progress = progress);
        }
    }

    fn flush(&mut self) {
        if let Some(tablet) = &mut self.rows.tablet {
            tokio::spawn(self.host.readers.run(tablet.flush_in_background()));
        }
    }

    /// Log goes only when it is past its TTL, needed by nobody, and flushed to any open tablet.
    fn maybe_trim(&mut self, now_ms: i64, ctx: &mut Context<Self>) -> Result<()> {
        let rows_at_rest = !self.rows.is_busy() && (self.rows.tablet.is_some() || !self.is_standby());
        let covered =
            self.standing_order().zip(self.table.as_ref()).map_or(0, |(order, table)| order.log_needed_from(table));
        let may_trim = rows_at_rest
            && !self.storage.trimming
            && self.storage.settled_log().is_some()
            && !matches!(self.role, Role::Promoting(_));
        let ttl = self.table.as_ref().and_then(|table| table.options.log_ttl).filter(|_| may_trim);
        let (Some(ttl), Some(log)) = (ttl, self.storage.log.as_mut().filter(|log| covered > log.start())) else {
            return Ok(());
        };
        let wanted = log
            .expire_before(now_ms.saturating_sub(ttl.as_millis().min(i64::MAX as u128) as i64))?
            .min(covered)
            .min(self.high_watermark);
        if !log.can_trim(wanted) {
            return Ok(());
        }
        let flushed = self.rows.tablet.as_ref().map_or(Ok(wanted), |tablet| tablet.flushed_offset())?;
        if let Some(delete) = log.trim(wanted.min(flushed)) {
            self.storage.trimming = true;
            let delete = self.host.loaders.run(delete);
            self.after(ctx, delete, |this, deleted, _| {
                this.storage.trimming = false;
                deleted.unwrap_or_else(|error| tracing::warn!(bucket = %this.id, "old segments stay on disk: {error}"));
            });
        }
        if flushed < wanted {
            self.flush();
        }
        Ok(())
    }

    fn maybe_snapshot(&mut self, now_ms: i64, ctx: &mut Context<Self>) {
        let (Role::Leading(leader), Some(order), Some(log), Some(tablet)) =
            (&mut self.role, &self.order, &self.storage.log, &self.rows.tablet)
        else {
            return;
        };
        let newest = order.snapshots.last().copied();
        let covered = newest.map_or(0, |snapshot| snapshot.offset);
        if order.lifecycle.historical {
            return;
        }
        // With a gap between snapshot and log, no other replica could be rebuilt.
        let due = now_ms >= leader.snapshot_due_ms
            || (covered < log.whole_from() && now_ms >= leader.last_snapshot_id as i64 + SNAPSHOT_RETRY_MS);
        if !due
            || leader.snapshot.is_some()
            || covered >= self.high_watermark
            || self.host.coordinators.is_empty()
            || self.host.disk.is_full()
        {
            return;
        }
        let (host, id, reader, bucket, term) =
            (self.host.clone(), self.id, tablet.reader().clone(), ctx.address(), self.term);
        leader.last_snapshot_id =
            (now_ms as u64).max(leader.last_snapshot_id + 1).max(newest.map_or(0, |snapshot| snapshot.id + 1));
        let attempt =
            SnapshotRef { id: leader.last_snapshot_id, leader_epoch: order.leader_epoch, ..Default::default() };
        // A gap means that a later snapshot was broken, perhaps in a file that it shared with this one.
        let base = newest.filter(|_| covered >= log.start());
        let upload =
            self.after(ctx, take_snapshot(host, id, reader, attempt, base, bucket), move |this, outcome, ctx| {
                let (Role::Leading(leader), true) = (&mut this.role, term == this.term) else { return };
                let interval_ms = this.host.settings.snapshot_interval.as_millis() as i64;
                let pause_ms = match outcome {
                    Ok(()) => interval_ms,
                    Err(error) if error.code == ErrorCode::Damaged => return this.on_rows_damage(error, ctx),
                    Err(error) => {
                        tracing::warn!(bucket = %this.id, "a snapshot failed: {error}");
                        (interval_ms / 10).max(SNAPSHOT_RETRY_MS).min(interval_ms)
                    }
                };
                (leader.snapshot, leader.snapshot_due_ms) = (None, crate::runtime::now_ms() + pause_ms);
            });
        if let Role::Leading(leader) = &mut self.role {
            leader.snapshot = Some(upload);
        }
    }
}

/// Whatever the outcome, it deletes nothing remote: only the coordinator knows what was committed.
/// `Damaged` means that the rows are.
async fn take_snapshot(
    host: Arc<Host>,
    id: BucketId,
    reader: TabletReader,
    attempt: SnapshotRef,
    base: Option<SnapshotRef>,
    bucket: Addr<Bucket>,
) -> Result<()> {
    let turn = host.uploads.acquire().await;
    let (scratch, shared) = (host.scratch()?, host.clone());
    let checkpoint = host.loaders.run(move || {
        let lineage = snapshot::lineage(&shared.bucket_dir(id).join("kv"))?;
        reader.checkpoint(&shared.engine, &scratch.path().join("kv")).map(|applied| (scratch, lineage, applied))
    });
    let (scratch, lineage, applied) = checkpoint.await?;
    let log = ask(&bucket, Event::Summarize).await?.rewound(applied.offset);
    let format_version = host.dir.format_level();
    let checkpoint = snapshot::Checkpoint { dir: &scratch.path().join("kv"), format_version, lineage, applied, log };
    let upload = snapshot::plan_upload(&host.remote, id, &checkpoint, base).await?;
    let (shared, dir, new) = (host.clone(), checkpoint.dir.to_owned(), upload.new.clone());
    host.loaders.run(move || integrity::check_files(&shared.engine, &dir, &new)).await?;
    let (snapshot, base_snapshot) = snapshot::upload(&host.remote, id, attempt, checkpoint, upload).await?;
    drop((scratch, turn));

    // Retried for as long as this replica leads, so that no uploads pile up while no coordinator answers.
    let request = CommitSnapshotRequest { bucket: Some(id.into()), snapshot: Some(snapshot.into()), base_snapshot };
    let commit = |channel| async move { CoordinatorClient::new(channel).commit_snapshot(request).await };
    let mut warned = false;
    loop {
        match host.coordinators.call(Duration::from_secs(5), commit).await {
            Err(error)
                if matches!(
                    error.code,
                    ErrorCode::Unavailable | ErrorCode::NotCoordinator | ErrorCode::RequestTimedOut
                ) =>
            {
                if !std::mem::replace(&mut warned, true) {
                    tracing::warn!(bucket = %id, "a snapshot's commit is unanswered: {error}");
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            outcome => return outcome.map(drop),
        }
    }
}
