//! Leading: wait for the high watermark, apply, answer. Rows are applied before the high watermark is
//! published, so whatever has been acknowledged or seen in the changelog can be looked up.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Weak;
use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::Notify;

use super::reading::ReadGate;
use super::shipping::Feed;
use super::writing::Line;
use super::{Bucket, Role};
use crate::actors::supervisor::Lane;
use crate::actors::{Reply, answer};
use crate::kv::Pending;
use crate::model::{Epoch, Error, ErrorCode, NodeId, Offset, error};
use crate::replica::Leadership;
use crate::runtime::now_ms;

const APPLY_RETRY: Duration = Duration::from_millis(5);
/// How long a leader that is stepping down waits for its last writes to commit.
const DRAIN_LIMIT: Duration = Duration::from_millis(100);

pub(super) struct Leader {
    pub rules: Leadership,
    pub pending: Pending,
    pub line: Line,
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
        self.line.refuse_all(not_leader, ctx);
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
            line: Line::default(),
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

    /// Advances the high watermark, and does all that follows from it.
    pub(super) fn commit(&mut self, ctx: &mut Context<Self>) {
        let (stored_end, now) = (self.stored_end(), Instant::now());
        let (Role::Leading(leader), Some(order)) = (&mut self.role, &self.order) else { return };
        if let Some(proposal) = leader.rules.propose(now) {
            let _ = self.host.proposals.send((self.id, proposal));
        }
        match leader.pending.apply(self.rows.tablet.as_mut(), leader.rules.advance(stored_end, now)) {
            Ok(None) => {}
            Ok(Some(end)) => {
                self.high_watermark = end;
                leader.wake_sleepers();
            }
            Err(error) if error.code == ErrorCode::Damaged => return self.on_rows_damage(error, ctx),
            Err(error) if error.code == ErrorCode::Storage => return self.on_rows_stopped(error, ctx),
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
