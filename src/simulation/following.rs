//! The follower's side of replication. It stands in for `actors::bucket::following` and `actors::fetcher`.

use super::messages::{CallId, Event, Link, Position, Update};
use super::replica::Role;
use super::server::Server;
use super::world::{StreamId, World};
use crate::model::{Epoch, NodeId, Offset};

pub struct Following {
    leader: NodeId,
    leader_epoch: Epoch,
    pub link: Link,
    /// `None` between attempts.
    attempt: Option<CallId>,
    pausing: bool,
    failures: u32,
    pub heard: bool,
    reported_end: Offset,
}

impl Server {
    fn open_link(&self, leader: NodeId, world: &mut World) -> Link {
        Link { stream: world.open_stream(self.id, leader), session: self.session.lease.session }
    }

    pub fn step_following(&mut self, world: &mut World) {
        let ready = self.replica.in_force && self.replica.cut.is_none();
        let (true, Some(order)) = (ready, &self.replica.order) else { return };
        if let (Role::Idle, Some(leader)) = (&self.replica.role, order.leader)
            && leader != self.id
        {
            self.replica.role = Role::Following(Following {
                leader,
                leader_epoch: order.leader_epoch,
                link: self.open_link(leader, world),
                attempt: None,
                pausing: false,
                failures: 0,
                heard: false,
                reported_end: 0,
            });
            self.replica.early_followers.retain(|(.., position)| position.leader_epoch > order.leader_epoch);
        }
        if let Role::Following(following @ Following { attempt: None, pausing: false, .. }) = &mut self.replica.role {
            (following.attempt, following.heard) = (Some(world.new_call()), false);
            self.send_position(true, world);
        }
    }

    /// A stream is for one session of the follower's.
    pub fn reconnect(&mut self, world: &mut World) {
        let Role::Following(Following { leader, link, .. }) = self.replica.role else { return };
        world.break_stream(link.stream);
        let link = self.open_link(leader, world);
        if let Role::Following(following) = &mut self.replica.role {
            (following.link, following.attempt) = (link, None);
        }
    }

    pub fn on_stream_closed(&mut self, stream: StreamId, world: &mut World) {
        match &mut self.replica.role {
            Role::Following(following) if following.link.stream == stream => self.reconnect(world),
            Role::Leading(leader) => leader.on_stream_closed(stream),
            _ => {}
        }
    }

    pub fn end_pause(&mut self) {
        if let Role::Following(following) = &mut self.replica.role {
            following.pausing = false;
        }
    }

    pub fn report_progress(&mut self, world: &mut World) {
        if matches!(&self.replica.role, Role::Following(following) if following.reported_end < self.stored_end(world)) {
            self.send_position(false, world);
        }
    }

    /// A leader forgets a follower that leaves the ISR or is offline, and an idle one has no progress to report.
    pub fn remind_leader(&mut self, world: &mut World) {
        if self.replica.order.as_ref().is_some_and(|order| !order.isr.contains(&self.id)) {
            self.send_position(false, world);
        }
    }

    fn send_position(&mut self, start: bool, world: &mut World) {
        let (stored_end, log_end) = (self.stored_end(world), self.disk.log.epoch_end());
        let Role::Following(following) = &mut self.replica.role else { return };
        let Some(attempt) = following.attempt else { return };
        following.reported_end = stored_end;
        let position = Position { leader_epoch: following.leader_epoch, attempt, start, log_end, stored_end };
        world.send_on(following.link.stream, self.id, Event::Position(following.link, position));
    }

    pub fn on_update(&mut self, attempt: CallId, update: Update, world: &mut World) {
        let (Role::Following(following), log) = (&mut self.replica.role, &mut self.disk.log) else { return };
        if following.attempt != Some(attempt) {
            return;
        }
        match update {
            Update::Records { records, high_watermark } if records.iter().all(|record| log.append(*record).is_ok()) => {
                (following.heard, following.failures) = (true, 0);
                self.maybe_sync(world);
                self.raise_watermark(high_watermark.min(self.disk.log.end()), world);
                self.report_progress(world);
            }
            Update::Diverged(theirs) => {
                following.attempt = None;
                self.replica.cut = Some(log.summary.epochs.truncation_point(log.end(), theirs));
            }
            Update::Records { .. } | Update::Refused => {
                world.after(10 << following.failures.min(6), self.id, Event::FetchAgain { term: self.replica.term });
                (following.attempt, following.pausing, following.failures) = (None, true, following.failures + 1);
            }
        }
    }
}
