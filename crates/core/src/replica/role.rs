//! What a replica is doing.

use super::base::Base;
use super::context::{Context, Task};
use super::follower::Follower;
use super::leader::Leader;
use super::open_rows::OpenRows;
use super::promotion::Promotion;
use super::rows_keeper::Need;
use super::store::Store;
use crate::model::{Error, ReplicaReport, ReplicaStatus};

pub(super) enum Role<S: Store> {
    Idle,
    Following(Follower<S>),
    Promoting(Promotion<S>),
    Leading(Box<Leader<S>>),
}

impl<S: Store> Role<S> {
    pub fn is_leading(&self) -> bool {
        matches!(self, Self::Leading(_))
    }

    /// Ends the role's jobs, and releases whoever waits on it.
    pub fn abandon(&mut self, reason: Error, base: &mut Base<S>, cx: &mut Context<S>) {
        cx.cancel(|task| matches!(task, Task::Role(_)));
        match std::mem::replace(self, Self::Idle) {
            Self::Idle => {}
            Self::Following(follower) => follower.resign(cx),
            Self::Promoting(promotion) => cx.reply(promotion.caller, Err(reason)),
            Self::Leading(leader) => leader.resign(base, cx),
        }
    }

    /// A leader reports why it gives up, so that the coordinator elects another.
    pub fn fail(&mut self, cause: Error, base: &mut Base<S>, cx: &mut Context<S>) {
        if matches!(self, Self::Promoting(_) | Self::Leading(_)) {
            base.assignment.failure = Some(cause.clone());
            base.assignment.failed_in = Some(base.order().leader_epoch);
        }
        self.abandon(cause, base, cx);
    }

    /// The rows that are in use, whoever holds them.
    pub fn rows<'a>(&'a mut self, base: &'a mut Base<S>) -> Option<&'a mut OpenRows<S>> {
        match self {
            Self::Leading(leader) => leader.rows_mut(),
            _ => base.rows.usable(&base.log),
        }
    }

    pub fn peek_rows<'a>(&'a self, base: &'a Base<S>) -> Option<&'a OpenRows<S>> {
        match self {
            Self::Leading(leader) => leader.rows(),
            _ => base.rows.peek(),
        }
    }

    pub fn need(&self, base: &Base<S>) -> Need {
        let assignment = &base.assignment;
        match self {
            Self::Promoting(promotion) if promotion.is_log_final() && assignment.has_rows() => Need::Promotion,
            _ if assignment.is_standby() && assignment.has_rows() => {
                Need::Standby { heard: matches!(self, Self::Following(follower) if follower.has_heard) }
            }
            _ if assignment.other_leader().is_some() => Need::Nothing,
            _ => Need::Undecided,
        }
    }

    pub fn report(&self, base: &Base<S>) -> ReplicaReport {
        let Base { assignment, log, rows } = base;
        let status = match self {
            _ if log.is_damaged() => ReplicaStatus::Damaged,
            Self::Leading(_) => ReplicaStatus::Leading,
            Self::Promoting(_) => ReplicaStatus::Promoting,
            _ if assignment.failure.is_some() => ReplicaStatus::Failed,
            _ if assignment.is_standby() && rows.is_caught_up => ReplicaStatus::StandbyReady,
            _ if assignment.is_standby() => ReplicaStatus::StandbyLoading,
            _ => ReplicaStatus::Following,
        };
        let own_trouble = if let Self::Following(follower) = self { follower.trouble.as_ref() } else { None };
        let trouble = log.failure().or(assignment.failure.as_ref()).or(rows.trouble.as_ref()).or(own_trouble);
        let kept = assignment.order.snapshots.iter().map(|snapshot| snapshot.id);
        ReplicaReport {
            leader_epoch: assignment.order.leader_epoch,
            status,
            reason: trouble.map(|error| error.message.clone()).unwrap_or_default(),
            broken_snapshot: kept.rev().find(|id| rows.broken_snapshots.contains(id)),
            lacks_room: status == ReplicaStatus::StandbyLoading && rows.lacks_room(),
        }
    }
}
