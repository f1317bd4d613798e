//! What makes reads linearizable. A leader answers once its high watermark has reached its epoch's start, and then
//! only under its lease or after everyone who could have replaced it has confirmed its epoch.

use crate::model::{Error, Offset, Result, error};
use crate::replica::base::Base;
use crate::replica::context::{Context, RoleTask, Task};
use crate::replica::jobs::Job;
use crate::replica::leadership::Leadership;
use crate::replica::messages::Read;
use crate::replica::store::{Listener, Store};

pub enum Question<S: Store> {
    Read(Read<S>),
    /// A write's final refusal. It was read from the log and the rows up to `judged_at`, which must be committed
    /// first, and a deposed leader's are stale.
    Refusal {
        error: Error,
        judged_at: Offset,
    },
}

pub type Asked<S> = (<S as Store>::Caller, Question<S>);

pub struct Gate<S: Store> {
    /// Waiting for the high watermark.
    deferred: Vec<Asked<S>>,
    /// Waiting for the next round of confirmations, which must begin after they arrived.
    unconfirmed: Vec<Asked<S>>,
    /// Waiting for the round that is under way.
    confirming: Vec<Asked<S>>,
}

impl<S: Store> Gate<S> {
    pub fn new() -> Self {
        Self { deferred: Vec::new(), unconfirmed: Vec::new(), confirming: Vec::new() }
    }

    pub fn refuse_all(self, error: &Error, cx: &mut Context<S>) {
        let waiting = [self.deferred, self.unconfirmed, self.confirming].into_iter().flatten();
        cx.refuse(waiting.map(|(caller, _)| caller), error);
    }

    pub fn forget_abandoned(&mut self) {
        self.deferred.retain(|(caller, _)| !caller.is_gone());
    }

    /// Gives the question back if it may be answered now.
    pub fn admit(
        &mut self,
        asked: Asked<S>,
        rules: &Leadership,
        base: &Base<S>,
        cx: &mut Context<S>,
    ) -> Option<Asked<S>> {
        let order = base.order();
        let judged_at = if let Question::Refusal { judged_at, .. } = asked.1 { judged_at } else { 0 };
        let is_committed = base.log.high_watermark() >= rules.epoch_start().max(judged_at);
        let has_lease = base.assignment.failed_in != Some(order.leader_epoch)
            && cx.env.lease.covers(order.leader_session, cx.env.now);
        if order.step_down {
            cx.reply(asked.0, Err(base.not_leader(cx)));
        } else if is_committed && (has_lease || rules.rivals().is_some_and(|rivals| rivals.is_empty())) {
            return Some(asked);
        } else if order.below_min_in_sync() {
            let bucket = cx.id.bucket;
            let too_few =
                error!(NotEnoughReplicas, "too few replicas of bucket {bucket} are in sync to be sure of its rows");
            cx.reply(asked.0, Err(too_few));
        } else if is_committed {
            self.unconfirmed.push(asked);
        } else {
            self.deferred.push(asked);
        }
        None
    }

    /// Gives the questions that have waited and may now be answered, and starts any round that is due.
    pub fn release(&mut self, rules: &Leadership, base: &Base<S>, cx: &mut Context<S>) -> Vec<Asked<S>> {
        let is_idle = !cx.is_running(Task::Role(RoleTask::Confirm));
        let mut waiting = std::mem::take(&mut self.deferred);
        if is_idle {
            waiting.append(&mut self.unconfirmed);
        }
        let admitted = waiting.into_iter().filter_map(|asked| self.admit(asked, rules, base, cx)).collect();
        if is_idle && !self.unconfirmed.is_empty() {
            let rivals = rules.rivals().expect("below the minimum, no question waits");
            cx.start(Task::Role(RoleTask::Confirm), Job::Confirm { rivals, epoch: base.order().leader_epoch });
            self.confirming = std::mem::take(&mut self.unconfirmed);
        }
        admitted
    }

    pub fn on_confirmed(&mut self, outcome: Result<()>, cx: &mut Context<S>) -> Vec<Asked<S>> {
        let asked = std::mem::take(&mut self.confirming);
        let Err(cause) = outcome else { return asked };
        let unsure = error!(NotLeaderOrFollower, "server {} cannot confirm that it still leads: {cause}", cx.server());
        cx.refuse(asked.into_iter().map(|(caller, _)| caller), &unsure);
        Vec::new()
    }
}
