//! The write path: check the sequence, merge, append, wait for the high watermark, apply, answer.
//! Rows are applied before the high watermark is published, so whatever has been acknowledged or
//! seen in the changelog can be looked up.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Weak;
use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::Notify;

use super::reading::ReadGate;
use super::shipping::Feed;
use super::{Bucket, Role};
use crate::actors::supervisor::Lane;
use crate::actors::{Reply, answer};
use crate::kv::{self, CheckedWrite, Pending};
use crate::model::{Epoch, Error, ErrorCode, NodeId, Offset, Result, bail, error};
use crate::replica::Leadership;
use crate::runtime::{Permit, now_ms};

const APPLY_RETRY: Duration = Duration::from_millis(5);
/// How long a leader that is stepping down waits for its last writes to commit.
const DRAIN_LIMIT: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub enum Acks {
    Leader,
    All,
}

pub struct Write {
    pub checked: CheckedWrite,
    pub acks: Acks,
    pub sparse_sequences: bool,
    pub permit: Permit,
}

pub(super) struct Leader {
    pub rules: Leadership,
    pub pending: Pending,
    /// By end offset.
    pub waiters: VecDeque<(Range<Offset>, Reply<Range<Offset>>)>,
    pub feeds: BTreeMap<NodeId, Feed>,
    pub gate: ReadGate,
    /// Changelog readers to wake when the high watermark rises.
    pub sleepers: Vec<Weak<Notify>>,
    pub snapshot: Option<SpawnHandle>,
    pub snapshot_due_ms: i64,
    pub last_snapshot_id: u64,
    stepping_down: Vec<Reply<Option<Lane>>>,
    apply_retry_set: bool,
}

impl Leader {
    pub fn resign(mut self, not_leader: &Error, ctx: &mut Context<Bucket>) {
        let unknown =
            error!(RequestTimedOut, "the leader changed before the write was committed; its outcome is unknown");
        self.waiters.drain(..).for_each(|(_, reply)| answer(reply, Err(unknown.clone())));
        self.gate.refuse_all(not_leader);
        self.wake_sleepers();
        self.confirm_step_down();
        self.snapshot.map(|upload| ctx.cancel_future(upload));
    }

    fn wake_sleepers(&mut self) {
        self.sleepers.drain(..).filter_map(|sleeper| sleeper.upgrade()).for_each(|sleeper| sleeper.notify_one());
    }

    fn confirm_step_down(&mut self) {
        self.stepping_down.drain(..).for_each(|reply| answer(reply, Ok(None)));
    }
}

impl Bucket {
    pub(super) fn become_leader(&mut self, pending: Pending, ctx: &mut Context<Self>) {
        let (Some(order), Some(log), settings) = (&self.order, &self.storage.log, &self.host.settings) else { return };
        tracing::debug!(bucket = %self.id, epoch = order.leader_epoch, "leading from offset {}", log.end());
        // Spread out, so that buckets which began together do not all upload together.
        let first_snapshot_in = settings.snapshot_interval.mul_f64(rand::random_range(0.5..1.0));
        self.role = Role::Leading(Box::new(Leader {
            rules: Leadership::new(
                self.host.id,
                order.clone(),
                log.end(),
                self.high_watermark,
                settings.lag_limit,
                Instant::now(),
            ),
            pending,
            waiters: VecDeque::new(),
            feeds: BTreeMap::new(),
            gate: ReadGate::default(),
            sleepers: Vec::new(),
            snapshot: None,
            snapshot_due_ms: now_ms() + first_snapshot_in.as_millis() as i64,
            last_snapshot_id: 0,
            stepping_down: Vec::new(),
            apply_retry_set: false,
        }));
        (self.rows.caught_up, self.rows.trouble) = (true, None);
        for (link, position) in std::mem::take(&mut self.early_followers) {
            self.on_position(link, position, ctx);
        }
        self.commit(ctx);
    }

    /// A new order has come in the same leader epoch.
    pub(super) fn on_leader_state(&mut self, ctx: &mut Context<Self>) {
        let (Role::Leading(leader), Some(order)) = (&mut self.role, &self.order) else { return };
        leader.rules.on_state(order.clone(), Instant::now());
        leader.feeds.retain(|follower, _| order.replicas.contains(follower));
        self.commit(ctx);
    }

    /// The order has already stopped reads and writes. Confirming can wait for those in flight.
    pub(super) fn step_down(&mut self, reply: Reply<Option<Lane>>, ctx: &mut Context<Self>) {
        match &mut self.role {
            Role::Leading(leader) if leader.pending.size_bytes() > 0 => {
                leader.stepping_down.push(reply);
                ctx.run_later(DRAIN_LIMIT, |this, _| {
                    if let Role::Leading(leader) = &mut this.role {
                        leader.confirm_step_down();
                    }
                });
            }
            _ => answer(reply, Ok(None)),
        }
    }

    pub(super) fn is_serving(&self) -> bool {
        matches!(self.role, Role::Leading(_)) && self.order.as_ref().is_some_and(|order| !order.step_down)
    }

    pub(super) fn on_write(&mut self, write: Write, reply: Reply<Range<Offset>>, ctx: &mut Context<Self>) {
        let acks = write.acks;
        match (self.log_write(write, ctx), &mut self.role) {
            (Ok(offsets), Role::Leading(leader)) if acks == Acks::All => {
                let place = leader.waiters.partition_point(|(waiting, _)| waiting.end <= offsets.end);
                leader.waiters.insert(place, (offsets, reply));
            }
            (Err(error), _) if error.code == ErrorCode::Damaged => {
                answer(reply, Err(error.clone()));
                self.on_rows_damage(error, ctx);
            }
            (outcome, _) => answer(reply, outcome),
        }
        self.commit(ctx);
    }

    /// Gives the batch's offsets, which for a repeat are the original's.
    fn log_write(
        &mut self,
        Write { checked, acks, sparse_sequences, mut permit }: Write,
        ctx: &mut Context<Self>,
    ) -> Result<Range<Offset>> {
        let serving = self.is_serving();
        let (true, Role::Leading(leader), Some(order), Some(table), Some(log), Some(tablet)) =
            (serving, &mut self.role, &self.order, &self.table, &self.storage.log, &self.rows.tablet)
        else {
            return Err(self.not_leader());
        };
        if acks == Acks::All && order.below_min_in_sync() {
            bail!(
                NotEnoughReplicas,
                "{} replicas of bucket {} are in sync, but {} must be",
                order.isr.len(),
                self.id.bucket,
                order.min_in_sync
            );
        }
        let writer = checked.batch.writer;
        if let Some(original) =
            writer.map(|writer| log.summary().writers.judge(writer, sparse_sequences)).transpose()?.flatten()
        {
            return Ok(original);
        }
        if leader.pending.size_bytes() > self.host.budget.pending_bytes_per_bucket()
            || self.host.engine.is_over_budget()
        {
            bail!(Overloaded, "bucket {} has too many writes waiting to be replicated or flushed", self.id.bucket);
        }
        let changes = kv::merge(table, &checked, &mut leader.pending, tablet.reader())?;
        let time_ms = now_ms().max(log.summary().last_time_ms);
        let batch = changes.finish(table.schema_id, log.end(), order.leader_epoch, time_ms, writer);
        permit.try_resize(Pending::cost_bytes(&batch))?;
        self.host.disk.admit(batch.bytes.len(), false)?;
        self.append(&batch)?;
        self.maybe_sync(ctx);

        let offsets = batch.header.base_offset..batch.header.end_offset();
        if let Role::Leading(leader) = &mut self.role {
            leader.rules.on_append(offsets.end, Instant::now());
            leader.pending.push(batch, Some(permit));
        }
        Ok(offsets)
    }

    /// Advances the high watermark, and does all that follows from it.
    pub(super) fn commit(&mut self, ctx: &mut Context<Self>) {
        let (stored_end, now) = (self.stored_end(), Instant::now());
        let (Role::Leading(leader), Some(order), Some(tablet)) = (&mut self.role, &self.order, &mut self.rows.tablet)
        else {
            return;
        };
        if let Some(proposal) = leader.rules.propose(now) {
            let _ = self.host.proposals.send((self.id, proposal));
        }
        match leader.pending.apply(tablet, leader.rules.advance(stored_end, now)) {
            Ok(()) => {}
            Err(error) if error.code == ErrorCode::Damaged => return self.on_rows_damage(error, ctx),
            Err(_) if leader.apply_retry_set => {}
            // RocksDB is stalled or out of space. The batches stay pending, which pushes back on writers.
            Err(error) => {
                leader.apply_retry_set = true;
                ctx.run_later(APPLY_RETRY * if error.code == ErrorCode::Overloaded { 1 } else { 50 }, |this, ctx| {
                    if let Role::Leading(leader) = &mut this.role {
                        leader.apply_retry_set = false;
                    }
                    this.commit(ctx);
                });
            }
        }
        if std::mem::replace(&mut self.high_watermark, tablet.applied().offset) < self.high_watermark {
            leader.wake_sleepers();
        }
        // Below the minimum the watermark is frozen, so waiting would be in vain.
        let too_few = order.below_min_in_sync();
        while let Some((offsets, reply)) =
            leader.waiters.pop_front_if(|(offsets, _)| too_few || offsets.end <= self.high_watermark)
        {
            let refusal =
                || error!(NotEnoughReplicasAfterAppend, "too few replicas of bucket {} stayed in sync", self.id.bucket);
            answer(reply, if too_few { Err(refusal()) } else { Ok(offsets) });
        }
        if leader.pending.size_bytes() == 0 {
            leader.confirm_step_down();
        }
        self.offer_to_followers();
        self.release_deferred_reads(ctx);
    }

    pub(super) fn on_isr_refused(&mut self, leader_epoch: Epoch, bucket_epoch: Epoch, ctx: &mut Context<Self>) {
        if let (Role::Leading(leader), Some(order)) = (&mut self.role, &self.order)
            && order.leader_epoch == leader_epoch
        {
            leader.rules.on_ineligible(bucket_epoch, Instant::now());
            self.commit(ctx);
        }
    }
}
