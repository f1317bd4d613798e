//! The coordinator's requests to a replica: orders, stops and descriptions.

use std::sync::Arc;

use super::assignment::Standing;
use super::base::Base;
use super::context::{Context, Task};
use super::ending::{self, Ending};
use super::fencing;
use super::jobs::{Job, JobId};
use super::ledger::{Entry, Line};
use super::messages::{Answer, Effect, Lane};
use super::permission::Permission;
use super::promotion::Promotion;
use super::role::Role;
use super::store::Store;
use crate::control::{Damage, Description, LogDescription, Stop, StopReason};
use crate::log::LogOps;
use crate::model::{BucketState, CoordinatorEpoch, Error, LeaderEpoch, Result, Safeguard, Table, bail, error};

pub(super) struct Control<S: Store> {
    /// Orders that the ledger is writing.
    recording: Vec<(JobId, S::Caller)>,
    /// The table as the newest of those has it.
    table: Option<Arc<Table>>,
    /// Orders that are durable. They are answered once the replica has acted on them.
    recorded: Vec<S::Caller>,
    /// They wait for a log that is being opened or surveyed.
    describing: Vec<(S::Caller, Damage)>,
    pub ending: Option<Ending<S>>,
}

fn replaced() -> Error {
    error!(FencedLeaderEpoch, "a later order replaced this one")
}

impl<S: Store> Control<S> {
    pub fn new() -> Self {
        Self { recording: Vec::new(), table: None, recorded: Vec::new(), describing: Vec::new(), ending: None }
    }

    /// Stops acting on the order.
    fn halt(&mut self, role: &mut Role<S>, base: &mut Base<S>, cx: &mut Context<S>) {
        if base.assignment.is_to_lead() && !role.is_leading() {
            cx.emit(Effect::Withdraw(base.order().leader_epoch));
        }
        role.abandon(replaced(), base, cx);
        cx.cancel(|task| task == Task::RecordOrder);
        cx.refuse(self.recording.drain(..).map(|(_, caller)| caller).chain(self.recorded.drain(..)), &replaced());
        (base.assignment.failure, base.assignment.unsettled_at) = (None, None);
        if let Standing::InForce(_) = base.assignment.standing {
            base.assignment.standing = Standing::Idle;
        }
    }

    fn check_running(&self) -> Result<()> {
        self.ending.as_ref().map_or(Ok(()), |_| Err(ending::refusal()))
    }

    pub fn on_order(
        &mut self,
        caller: S::Caller,
        (table, order): (Arc<Table>, BucketState),
        role: &mut Role<S>,
        base: &mut Base<S>,
        cx: &mut Context<S>,
    ) {
        if let Err(refusal) =
            fencing::check_order(base.assignment.known(), &order, cx.server()).and(self.check_running())
        {
            return cx.reply(caller, Err(refusal));
        }
        if (base.order().leader_epoch, base.order().leader) != (order.leader_epoch, order.leader) {
            self.halt(role, base, cx);
        }
        if order.lifecycle.historical {
            cx.emit(Effect::LakeFloor(order.lifecycle.lake_snapshot));
        }
        cx.emit(Effect::Table(table.clone()));
        base.assignment.order = order.clone();
        base.assignment.standing = match base.assignment.standing {
            Standing::InForce(_) => Standing::InForce(table.clone()),
            _ => Standing::Idle,
        };
        if let Role::Leading(leader) = role {
            leader.on_order(table.clone(), base, cx);
        }
        self.table = Some(table);
        let entry = Entry { order, high_watermark: base.log.recorded_watermark(), deleted_at_ms: None };
        let job = cx.start(Task::RecordOrder, Job::Record(Line::Replica(cx.id, Box::new(entry))));
        self.recording.push((job, caller));
    }

    pub fn on_recorded(&mut self, job: JobId, outcome: Result<()>, base: &mut Base<S>, cx: &mut Context<S>) {
        let place = self.recording.iter().position(|(own, _)| *own == job).expect("each job has its order");
        let (_, caller) = self.recording.remove(place);
        if let Err(error) = outcome {
            return cx.reply(caller, Err(error));
        }
        base.assignment.standing = Standing::InForce(self.table.clone().expect("an order comes with its table"));
        base.log.create();
        self.recorded.push(caller);
    }

    pub fn on_promote(
        &mut self,
        caller: S::Caller,
        epoch: LeaderEpoch,
        role: &mut Role<S>,
        base: &mut Base<S>,
        cx: &mut Context<S>,
    ) {
        if !base.assignment.is_to_lead() || base.order().leader_epoch != epoch {
            return cx.reply(
                caller,
                Err(error!(FencedLeaderEpoch, "a later order replaced the one for leader epoch {epoch}")),
            );
        }
        if role.is_leading() {
            return cx.reply(caller, Ok(Answer::Done));
        }
        if base.assignment.unsettled_at == Some(base.order().bucket_epoch) {
            return cx.reply(caller, Err(base.not_leader(cx)));
        }
        role.abandon(error!(Unavailable, "the transition has begun again"), base, cx);
        *role = Role::Promoting(Promotion::new(caller));
        base.assignment.failure = None;
        base.rows.end_pause(cx);
    }

    pub fn on_stop(
        &mut self,
        caller: S::Caller,
        stop: Stop,
        role: &mut Role<S>,
        base: &mut Base<S>,
        cx: &mut Context<S>,
    ) {
        let fenced = fencing::check_epochs(base.assignment.known(), stop.leader_epoch, stop.bucket_epoch);
        if let Err(refusal) = fenced.and(self.check_running()) {
            return cx.reply(caller, Err(refusal));
        }
        self.halt(role, base, cx);
        let deletes = stop.reason != StopReason::Offline || !base.log.exists();
        if let Standing::Unknown = base.assignment.standing {
            base.assignment.standing = Standing::Remembered;
        }
        let order = &mut base.assignment.order;
        if stop.leader_epoch > order.leader_epoch {
            order.leader_epoch = stop.leader_epoch;
            order.leader = None;
            order.standby = None;
        }
        order.bucket_epoch = stop.bucket_epoch.unwrap_or(order.bucket_epoch);
        if deletes && !Safeguard::RemovedReplicasIgnored.is_off() {
            // So that nobody takes the old assignment, under these epochs, for the newest.
            order.replicas.retain(|server| *server != cx.server());
        }
        self.ending.insert(Ending::new(deletes.then(Permission::to_delete))).callers.push(caller);
    }

    pub fn on_close(&mut self, caller: S::Caller, role: &mut Role<S>, base: &mut Base<S>, cx: &mut Context<S>) {
        self.halt(role, base, cx);
        // One that has never had an order in force is left on record as deleted.
        let deletion = (!base.log.exists()).then(Permission::to_delete);
        self.ending.get_or_insert(Ending::new(deletion)).callers.push(caller);
    }

    pub fn on_describe(
        &mut self,
        caller: S::Caller,
        (epoch, damage): (CoordinatorEpoch, Damage),
        role: &mut Role<S>,
        base: &mut Base<S>,
        cx: &mut Context<S>,
    ) {
        if base.order().leader_epoch.generation() < epoch.generation() {
            self.halt(role, base, cx);
        }
        self.describing.push((caller, damage));
    }

    /// Answers whoever has waited for the replica to take its steps.
    pub fn answer(&mut self, role: &mut Role<S>, base: &mut Base<S>, cx: &mut Context<S>) {
        for caller in self.recorded.drain(..) {
            match role {
                Role::Leading(leader) if base.order().step_down => leader.step_down(caller, cx),
                _ if !base.assignment.is_to_lead() || role.is_leading() || base.order().step_down => {
                    cx.reply(caller, Ok(Answer::Lane(None)))
                }
                _ if base.rows.is_caught_up || !base.assignment.has_rows() => {
                    cx.reply(caller, Ok(Answer::Lane(Some(Lane::Hot))))
                }
                _ => cx.reply(caller, Ok(Answer::Lane(Some(Lane::Cold)))),
            }
        }
        for (caller, damage) in std::mem::take(&mut self.describing) {
            let wants_survey = damage == Damage::Survey && self.ending.is_none();
            if wants_survey {
                base.log.survey(cx);
            }
            let may_learn_more =
                base.log.open().is_none() && base.log.is_busy(cx) && (wants_survey || !base.log.is_damaged());
            if may_learn_more {
                self.describing.push((caller, damage));
            } else {
                let description = Description { order: base.order().clone(), log: describe_log(role, base, cx) };
                cx.reply(caller, Ok(Answer::Description(Box::new(description))));
            }
        }
    }
}

fn describe_log<S: Store>(role: &Role<S>, base: &mut Base<S>, cx: &Context<S>) -> LogDescription {
    let Some(log) = base.log.open() else {
        let cause = base.log.failure().cloned().unwrap_or_else(ending::refusal);
        return LogDescription::Unusable { cause, remains: base.log.remains(cx) };
    };
    LogDescription::Open {
        start: log.start(),
        end: log.end(),
        last_epoch: log.summary().epochs.last(),
        high_watermark: base.log.high_watermark(),
        applied: role.peek_rows(base).map_or(base.rows.applied_offset(), |rows| rows.applied_offset()),
    }
}

/// An order from before this process counts only if the ledger cannot have lost a later one.
pub(super) fn confirm_epoch<S: Store>(epoch: LeaderEpoch, base: &Base<S>, cx: &Context<S>) -> Result<()> {
    let is_trusted = match base.assignment.standing {
        Standing::Unknown => false,
        Standing::Remembered => !cx.settings.may_have_lost_writes,
        Standing::Idle | Standing::InForce(_) => true,
    };
    if !is_trusted || base.order().leader_epoch != epoch {
        bail!(FencedLeaderEpoch, "server {} is not at leader epoch {epoch}", cx.server());
    }
    Ok(())
}
