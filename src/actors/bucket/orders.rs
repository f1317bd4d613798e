//! Taking the coordinator's orders. An order fences older ones at once, and is acted on once the
//! ledger has it.

use std::sync::Arc;
use std::time::Instant;

use actix::prelude::*;

use super::{Bucket, Role};
use crate::actors::health::HealthEvent;
use crate::actors::ledger::{Entry, Line};
use crate::actors::supervisor::{Lane, Transition};
use crate::actors::{Reply, answer};
use crate::model::{BucketState, Epoch, Error, Result, Table, bail, error};
use crate::proto::describe_replicas_response::Replica;
use crate::replica::fencing;
use crate::runtime::{files, now_ms};
use crate::wire;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Removal {
    Nothing,
    Local,
    LocalAndRemote,
}

/// What a description says of a damaged log.
#[derive(Clone, Copy, PartialEq)]
pub enum Damage {
    Mention,
    /// Read it whole, to tell what can be salvaged.
    Survey,
}

/// The actor is on its way out: it waits for its slow work, closes its storage and stops.
pub(super) struct Ending {
    delete: bool,
    underway: bool,
    waiters: Vec<Reply<()>>,
}

fn ending() -> Error {
    error!(Unavailable, "the replica is being closed")
}

impl Bucket {
    fn record(&self, deleted: bool) -> impl Future<Output = Result<()>> + use<> {
        let (order, high_watermark) =
            (self.order.clone().unwrap_or_default(), if deleted { 0 } else { self.storage.recorded_watermark });
        self.host
            .ledger
            .record(Line::Replica(self.id, Entry { order, high_watermark, deleted_at_ms: deleted.then(now_ms) }))
    }

    pub(super) fn on_order(
        &mut self,
        table: Arc<Table>,
        state: BucketState,
        reply: Reply<Option<Lane>>,
        ctx: &mut Context<Self>,
    ) {
        if let Err(refusal) = fencing::check_order(self.order.as_ref(), &state, self.host.id) {
            return answer(reply, Err(refusal));
        }
        if self.ending.is_some() {
            return answer(reply, Err(ending()));
        }
        if self
            .order
            .as_ref()
            .is_none_or(|known| (known.leader_epoch, known.leader) != (state.leader_epoch, state.leader))
        {
            self.halt(ctx);
        }
        if state.lifecycle.historical {
            self.host.lake.raise_floor(table.id, state.lifecycle.lake_snapshot);
        }
        self.host.buckets.entry(self.id).and_modify(|hosted| hosted.table = Some(table.clone()));
        (self.table, self.order) = (Some(table), Some(state));
        self.on_leader_state(ctx);
        let (term, recorded) = (self.term, self.record(false));
        self.after(ctx, recorded, move |this, recorded, ctx| match recorded {
            Err(error) => answer(reply, Err(error)),
            Ok(()) if term != this.term => {
                answer(reply, Err(error!(FencedLeaderEpoch, "a later order replaced this one")))
            }
            Ok(()) => {
                (this.in_force, this.storage.has_data) = (true, true);
                this.step(ctx);
                this.answer_order(reply, ctx);
            }
        });
    }

    fn answer_order(&mut self, reply: Reply<Option<Lane>>, ctx: &mut Context<Self>) {
        match self.standing_order().filter(|order| order.leader == Some(self.host.id)) {
            Some(order) if order.step_down => self.step_down(reply, ctx),
            Some(_) if !matches!(self.role, Role::Leading(_)) => {
                answer(reply, Ok(Some(if self.rows.caught_up || !self.has_rows() { Lane::Hot } else { Lane::Cold })));
            }
            _ => answer(reply, Ok(None)),
        }
    }

    /// Stops acting on the order.
    pub(super) fn halt(&mut self, ctx: &mut Context<Self>) {
        if let Some(order) = self.standing_order().filter(|order| order.leader == Some(self.host.id))
            && !matches!(self.role, Role::Leading(_))
        {
            self.host.supervisor.do_send(Transition::Cancel { id: self.id, epoch: order.leader_epoch });
        }
        self.abandon_role(error!(FencedLeaderEpoch, "a later order replaced this one"), ctx);
        (self.in_force, self.failure) = (false, None);
    }

    /// Stops leading, being promoted or fetching, and releases whoever waits on that.
    pub(super) fn abandon_role(&mut self, reason: Error, ctx: &mut Context<Self>) {
        self.term += 1;
        match std::mem::replace(&mut self.role, Role::Idle) {
            Role::Idle | Role::Following(_) => {}
            Role::Promoting(promotion) => promotion.finish(Err(reason), ctx),
            Role::Leading(leader) => leader.resign(&self.not_leader(), ctx),
        }
    }

    /// An order from before this process counts only if the ledger cannot have lost a later one.
    pub(super) fn confirm_epoch(&self, epoch: Epoch) -> Result<()> {
        match self.order.as_ref().filter(|_| self.table.is_some() || !self.host.may_have_lost_writes) {
            Some(order) if order.leader_epoch == epoch => Ok(()),
            _ => bail!(FencedLeaderEpoch, "server {} is not at leader epoch {epoch}", self.host.id),
        }
    }

    pub(super) fn on_stop(
        &mut self,
        leader_epoch: Epoch,
        bucket_epoch: Option<Epoch>,
        removal: Removal,
        reply: Reply<()>,
        ctx: &mut Context<Self>,
    ) {
        if let Err(refusal) = fencing::check_epochs(self.order.as_ref(), leader_epoch, bucket_epoch) {
            return answer(reply, Err(refusal));
        }
        if self.ending.is_some() {
            return answer(reply, Err(ending()));
        }
        self.halt(ctx);
        let order = self.order.get_or_insert_default();
        if leader_epoch > order.leader_epoch {
            (order.leader_epoch, order.leader, order.standby) = (leader_epoch, None, None);
        }
        order.bucket_epoch = bucket_epoch.unwrap_or(order.bucket_epoch);
        let delete = removal != Removal::Nothing || !self.storage.has_data;
        if delete {
            // So that nobody takes the old assignment, under these epochs, for the newest.
            order.replicas.retain(|server| *server != self.host.id);
        }
        self.ending = Some(Ending { delete, underway: false, waiters: vec![reply] });
        self.step(ctx);
    }

    pub(super) fn on_close(&mut self, halted: Reply<()>, closed: Reply<()>, ctx: &mut Context<Self>) {
        self.halt(ctx);
        answer(halted, Ok(()));
        let delete = !self.storage.has_data;
        self.ending.get_or_insert(Ending { delete, underway: false, waiters: Vec::new() }).waiters.push(closed);
        self.step(ctx);
    }

    /// The ledger marks a replica deleted before its files go. After a crash in between, it is removed again.
    pub(super) fn step_ending(&mut self, ctx: &mut Context<Self>) {
        self.rows.cancel_load();
        let busy = self.rows.is_busy() || self.storage.is_busy();
        let Some(ending) = self.ending.as_mut().filter(|ending| !busy && !ending.underway) else { return };
        ending.underway = true;
        let delete = ending.delete;
        let (host, dir, tablet, log) =
            (self.host.clone(), self.host.bucket_dir(self.id), self.rows.tablet.take(), self.storage.log.take());
        let sync = log.filter(|log| !delete && log.end() > self.storage.synced_end).map(|mut log| log.sync());
        let shared = host.clone();
        let close = host.syncers.run(move || {
            let synced = sync.map(|sync| sync()).transpose();
            if let Some(tablet) = tablet {
                tablet.close(if delete { Instant::now() } else { shared.flush_deadline() });
            }
            synced
        });
        self.after(ctx, close, move |this, synced, ctx| {
            this.storage.synced_end = synced.clone().ok().flatten().unwrap_or(this.storage.synced_end);
            this.storage.recorded_watermark = this.storage.durable_watermark(this.high_watermark);
            let recorded = this.order.is_some().then(|| this.record(delete));
            let finish = async move {
                futures::future::OptionFuture::from(recorded).await.transpose()?;
                if delete { host.loaders.run(move || files::remove(&dir)).await } else { synced.map(drop) }
            };
            this.after(ctx, finish, move |this, outcome, ctx| {
                this.host.buckets.remove(&this.id);
                this.host.health.do_send(HealthEvent::Replica(this.id, None));
                this.ending
                    .iter_mut()
                    .flat_map(|ending| ending.waiters.drain(..))
                    .for_each(|waiter| answer(waiter, outcome.clone()));
                ctx.stop();
            });
        });
    }

    pub(super) fn on_describe(
        &mut self,
        coordinator_epoch: Epoch,
        damage: Damage,
        reply: Reply<Replica>,
        ctx: &mut Context<Self>,
    ) {
        if self.order.as_ref().is_some_and(|order| order.leader_epoch >> 32 < coordinator_epoch >> 32) {
            self.halt(ctx);
            self.step(ctx);
        }
        let wants_survey = damage == Damage::Survey && self.storage.is_damaged() && self.ending.is_none();
        if wants_survey && self.storage.remains.is_none() && !self.storage.is_busy() {
            self.survey_damage(ctx);
        }
        if self.storage.log.is_none() && self.storage.is_busy() && (wants_survey || !self.storage.is_damaged()) {
            let pause = tokio::time::sleep(std::time::Duration::from_millis(10));
            self.after(ctx, pause, move |this, (), ctx| this.on_describe(coordinator_epoch, damage, reply, ctx));
            return;
        }
        let mut replica = Replica {
            state: Some(wire::bucket_state(self.id, &self.order.clone().unwrap_or_default())),
            ..Default::default()
        };
        match &self.storage.log {
            Some(log) => {
                (replica.log_start, replica.log_end, replica.high_watermark) =
                    (log.start(), log.end(), self.high_watermark);
                replica.last_batch_epoch = log.summary().epochs.last();
                replica.applied_offset = self.rows.applied_offset();
            }
            None => {
                replica.error = Some(self.storage.failure().cloned().unwrap_or_else(ending).into());
                // A survey that has failed is made again for the next who asks.
                if let Some(Err(error)) = self.storage.remains.take_if(|remains| wants_survey && remains.is_err()) {
                    tracing::warn!(bucket = %self.id, "the damaged log cannot be surveyed: {error}");
                }
                replica.remains = self.storage.remains.iter().flatten().map(Into::into).next();
            }
        }
        answer(reply, Ok(replica));
    }
}
