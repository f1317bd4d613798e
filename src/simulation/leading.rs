//! A leader's writes, commits and feeds. It stands in for `actors::bucket::{leading, writing, shipping}`.

use super::checks::Milestone;
use super::messages::{CallId, Event, Link, Position, Receipt, Update, Write};
use super::reading::{Question, ReadGate};
use super::replica::Role;
use super::server::Server;
use super::world::{COORDINATOR, Millis, StreamId, World};
use crate::model::{NodeId, Offset};
use crate::record::WriterSequence;
use crate::replica::{Leadership, Progress, Proposal};

const DRAIN_LIMIT: Millis = 100;
/// Small, so that a follower is often caught halfway through catching up.
const CHUNK_RECORDS: Offset = 8;

pub struct Leader {
    pub rules: Leadership,
    pub gate: ReadGate,
    waiters: Vec<Waiter>,
    feeds: Vec<Feed>,
    stepping_down: Vec<Receipt>,
}

struct Waiter {
    client: NodeId,
    writer: WriterSequence,
    offset: Offset,
}

struct Feed {
    follower: NodeId,
    stream: StreamId,
    attempt: CallId,
    sent_end: Offset,
    sent_watermark: Option<Offset>,
    closed: bool,
}

impl Leader {
    /// Whoever waits for an answer.
    pub fn clients(&self) -> impl Iterator<Item = NodeId> {
        self.waiters.iter().map(|waiter| waiter.client).chain(self.gate.clients())
    }

    pub fn on_stream_closed(&mut self, stream: StreamId) {
        self.feeds.iter_mut().for_each(|feed| feed.closed |= feed.stream == stream);
    }
}

impl Server {
    pub fn become_leader(&mut self, world: &mut World) {
        let (replica, log) = (&mut self.replica, &self.disk.log);
        let Some(order) = replica.order.clone() else { return };
        world.observer.on_leading(self.id, order.leader_epoch, &log.records);
        let (lag_limit, now) = (world.settings.lag_limit, world.instant());
        let rules = Leadership::new(self.id, order, log.end(), replica.high_watermark, lag_limit, now);
        let (gate, waiters, feeds, stepping_down) = Default::default();
        replica.role = Role::Leading(Box::new(Leader { rules, gate, waiters, feeds, stepping_down }));
        for (follower, link, position) in std::mem::take(&mut replica.early_followers) {
            self.on_position(follower, link, position, world);
        }
        self.commit(world);
    }

    pub fn on_leader_state(&mut self, world: &mut World) {
        let (Role::Leading(leader), Some(order)) = (&mut self.replica.role, &self.replica.order) else { return };
        leader.rules.on_state(order.clone(), world.instant());
        leader.feeds.retain(|feed| order.replicas.contains(&feed.follower));
        self.commit(world);
    }

    pub fn step_down(&mut self, receipt: Receipt, world: &mut World) {
        match &mut self.replica.role {
            Role::Leading(leader) if self.replica.high_watermark < self.disk.log.end() => {
                leader.stepping_down.push(receipt);
                world.after(DRAIN_LIMIT, self.id, Event::DrainOver { term: self.replica.term });
            }
            _ => world.send(self.id, COORDINATOR, Event::Obeyed(receipt)),
        }
    }

    pub fn confirm_step_down(&mut self, world: &mut World) {
        if let Role::Leading(leader) = &mut self.replica.role {
            while let Some(receipt) = leader.stepping_down.pop() {
                world.send(self.id, COORDINATOR, Event::Obeyed(receipt));
            }
        }
    }

    pub fn on_write(&mut self, client: NodeId, write: Write, world: &mut World) {
        let (Role::Leading(leader), Some(order)) = (&mut self.replica.role, &self.replica.order) else {
            return world.send(self.id, client, Event::Refused);
        };
        let (log, open) = (&mut self.disk.log, !order.step_down && !order.below_min_in_sync());
        let offset = match open.then(|| log.summary.writers.judge(write.writer, write.sparse)) {
            None => return world.send(self.id, client, Event::Refused),
            Some(Err(_)) => return self.on_read((client, Question::OutOfOrder(write.writer)), world),
            Some(Ok(Some(repeated))) => {
                world.observer.reach(Milestone::DuplicateRecognised);
                repeated.start
            }
            Some(Ok(None)) => {
                log.append(log.merge(write, order.leader_epoch)).expect("a leader's epoch is its log's newest");
                leader.rules.on_append(log.end(), world.instant());
                log.end() - 1
            }
        };
        leader.waiters.push(Waiter { client, writer: write.writer, offset });
        self.maybe_sync(world);
        self.commit(world);
    }

    /// Advances the high watermark, and does all that follows from it.
    pub fn commit(&mut self, world: &mut World) {
        let stored_end = self.stored_end(world);
        let Role::Leading(leader) = &mut self.replica.role else { return };
        let now = world.instant();
        self.session.proposals.extend(leader.rules.propose(now));
        let high_watermark = leader.rules.advance(stored_end, now);
        self.raise_watermark(high_watermark, world);
        self.answer_writes(world);
        if high_watermark == self.disk.log.end() {
            self.confirm_step_down(world);
        }
        self.ship(world);
        self.release_deferred_reads(world);
    }

    fn answer_writes(&mut self, world: &mut World) {
        let (Role::Leading(leader), Some(order)) = (&mut self.replica.role, &self.replica.order) else { return };
        let (too_few, high_watermark) = (order.below_min_in_sync(), self.replica.high_watermark);
        for Waiter { client, writer, offset } in
            leader.waiters.extract_if(.., |waiter| too_few || waiter.offset < high_watermark)
        {
            world.send(self.id, client, if too_few { Event::Refused } else { Event::Written(writer, offset) });
        }
    }

    fn ship(&mut self, world: &mut World) {
        let (Role::Leading(leader), log) = (&mut self.replica.role, &self.disk.log) else { return };
        let high_watermark = self.replica.high_watermark;
        for feed in &mut leader.feeds {
            while feed.sent_end < log.end() || feed.sent_watermark != Some(high_watermark) {
                let end = log.end().min(feed.sent_end + CHUNK_RECORDS);
                let records = log.records[feed.sent_end as usize..end as usize].to_vec();
                (feed.sent_end, feed.sent_watermark) = (end, Some(high_watermark));
                let update = Update::Records { records, high_watermark };
                world.send_on(feed.stream, self.id, Event::Update { attempt: feed.attempt, update });
            }
        }
    }

    pub fn on_position(&mut self, follower: NodeId, link: Link, position: Position, world: &mut World) {
        let (id, replica, log, now) = (self.id, &mut self.replica, &self.disk.log, world.instant());
        let Position { attempt, stored_end, .. } = position;
        let mut tell = |update| world.send_on(link.stream, id, Event::Update { attempt, update });
        let epoch = replica.order.as_ref().map(|order| order.leader_epoch);
        let (Role::Leading(leader), Some(order), true) =
            (&mut replica.role, &replica.order, epoch == Some(position.leader_epoch))
        else {
            if !self.disk.has_data || epoch > Some(position.leader_epoch) {
                tell(Update::Refused);
            } else if position.start {
                replica.early_followers.retain(|(early, ..)| *early != follower);
                replica.early_followers.push((follower, link, position));
            }
            return;
        };
        if position.start {
            leader.feeds.retain(|feed| feed.follower != follower);
            leader.rules.on_lost_track(follower, now);
            if !order.replicas.contains(&follower) {
                return tell(Update::Refused);
            } else if let Some(ours) = log.summary.epochs.divergence(log.end(), position.log_end) {
                return tell(Update::Diverged(ours));
            }
            let (stream, sent_end) = (link.stream, position.log_end.end);
            leader.feeds.push(Feed { follower, stream, attempt, sent_end, sent_watermark: None, closed: false });
        }
        let Some(feed) = leader.feeds.iter().find(|feed| feed.attempt == attempt) else {
            // Its start was dropped, or displaced by a late one from an older stream. It must start over.
            return tell(Update::Refused);
        };
        if stored_end <= feed.sent_end {
            leader.rules.on_progress(Progress { follower, session: link.session, stored_end }, now);
            leader.rules.refresh_liveness(|id, session| self.session.live[id as usize] == Some(session));
            self.commit(world);
        }
    }

    pub fn check_followers(&mut self, world: &mut World) {
        let Role::Leading(leader) = &mut self.replica.role else { return };
        for feed in leader.feeds.extract_if(.., |feed| feed.closed) {
            leader.rules.on_lost_track(feed.follower, world.instant());
        }
        leader.rules.refresh_liveness(|id, session| self.session.live[id as usize] == Some(session));
        self.commit(world);
    }

    pub fn on_isr_refused(&mut self, proposal: &Proposal, world: &mut World) {
        if let (Role::Leading(leader), Some(order)) = (&mut self.replica.role, &self.replica.order)
            && order.leader_epoch == proposal.leader_epoch
        {
            world.observer.reach(Milestone::MemberRefused);
            leader.rules.on_ineligible(proposal.bucket_epoch, world.instant());
            self.commit(world);
        }
    }
}
