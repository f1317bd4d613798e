//! A leader's reads: under its lease, or once its rivals have confirmed its epoch. It stands in for
//! `actors::bucket::reading`.

use super::checks::Milestone;
use super::messages::{CallId, Event};
use super::replica::Role;
use super::server::Server;
use super::world::{Millis, World};
use crate::model::NodeId;
use crate::record::WriterSequence;

const CONFIRM_PATIENCE: Millis = 1000;

/// The client, and what it waits for.
type Read = (NodeId, Question);

pub enum Question {
    Total(CallId),
    /// The verdict on a write, which is only as fresh as the log that it was read from.
    OutOfOrder(WriterSequence),
}

#[derive(Default)]
pub struct ReadGate {
    deferred: Vec<Read>,
    /// Waiting for the next round, which must begin after they arrived.
    unconfirmed: Vec<Read>,
    round: Option<Round>,
}

struct Round {
    id: CallId,
    reads: Vec<Read>,
    awaited: Vec<NodeId>,
}

impl ReadGate {
    pub fn clients(&self) -> impl Iterator<Item = NodeId> {
        let confirming = self.round.iter().flat_map(|round| &round.reads);
        self.deferred.iter().chain(&self.unconfirmed).chain(confirming).map(|(client, _)| *client)
    }
}

impl Server {
    pub fn on_read(&mut self, read: Read, world: &mut World) {
        let serving = self.replica.order.as_ref().filter(|order| !order.step_down);
        let (Role::Leading(leader), Some(order)) = (&mut self.replica.role, serving) else {
            return world.send(self.id, read.0, Event::Refused);
        };
        if self.replica.high_watermark < leader.rules.epoch_start() {
            if order.below_min_in_sync() {
                return world.send(self.id, read.0, Event::Refused);
            }
            world.observer.reach(Milestone::ReadDeferred);
            return leader.gate.deferred.push(read);
        }
        if self.replica.failed_in != Some(order.leader_epoch)
            && self.session.lease.covers(order.leader_session, world.instant())
        {
            world.observer.reach(Milestone::ReadUnderLease);
            return self.serve(read, world);
        }
        match leader.rules.rivals() {
            None => world.send(self.id, read.0, Event::Refused),
            Some(rivals) if rivals.is_empty() => self.serve(read, world),
            Some(_) if leader.gate.round.is_some() => leader.gate.unconfirmed.push(read),
            Some(rivals) => self.confirm(vec![read], rivals, world),
        }
    }

    pub fn release_deferred_reads(&mut self, world: &mut World) {
        if let (Role::Leading(leader), Some(order)) = (&mut self.replica.role, &self.replica.order)
            && !leader.gate.deferred.is_empty()
            && (self.replica.high_watermark >= leader.rules.epoch_start() || order.below_min_in_sync())
        {
            std::mem::take(&mut leader.gate.deferred).into_iter().for_each(|read| self.on_read(read, world));
        }
    }

    fn confirm(&mut self, reads: Vec<Read>, rivals: Vec<NodeId>, world: &mut World) {
        let (Role::Leading(leader), Some(order)) = (&mut self.replica.role, &self.replica.order) else { return };
        let id = world.new_call();
        rivals.iter().for_each(|rival| world.send(self.id, *rival, Event::ConfirmEpoch(id, order.leader_epoch)));
        world.after(CONFIRM_PATIENCE, self.id, Event::ConfirmationOverdue(id));
        leader.gate.round = Some(Round { id, reads, awaited: rivals });
    }

    pub fn on_confirmation(&mut self, id: CallId, rival: NodeId, confirmed: bool, world: &mut World) {
        let Role::Leading(leader) = &mut self.replica.role else { return };
        let Some(round) = leader.gate.round.as_mut().filter(|round| round.id == id) else { return };
        round.awaited.retain(|awaited| *awaited != rival);
        let Some(round) = leader.gate.round.take_if(|round| !confirmed || round.awaited.is_empty()) else { return };
        let (next, rivals) = (std::mem::take(&mut leader.gate.unconfirmed), leader.rules.rivals());
        if !confirmed && rival != self.id {
            world.observer.reach(Milestone::ConfirmationDenied);
        }
        for read in round.reads {
            if confirmed {
                world.observer.reach(Milestone::ReadConfirmed);
                self.serve(read, world);
            } else {
                world.send(self.id, read.0, Event::Refused);
            }
        }
        match rivals {
            Some(rivals) if !next.is_empty() => self.confirm(next, rivals, world),
            _ => next.into_iter().for_each(|read| self.on_read(read, world)),
        }
    }

    fn serve(&self, (client, question): Read, world: &mut World) {
        let answer = match question {
            Question::Total(call) => Event::Total(call, self.disk.log.total_at(self.replica.high_watermark)),
            Question::OutOfOrder(writer) => Event::OutOfOrder(writer),
        };
        world.send(self.id, client, answer);
    }
}
