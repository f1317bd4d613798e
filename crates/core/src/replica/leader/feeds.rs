//! The leader's side of replication. A bucket only announces that it has something for a follower; that follower's
//! stream pulls it when the network has room. So nothing queues up in between.

use std::collections::BTreeMap;

use crate::Fault;
use crate::archive;
use crate::log::{LogOps, LogSummary};
use crate::model::{Archive, Error, NodeId, Offset, Result, error};
use crate::record::ChangeBatch;
use crate::replica::base::Base;
use crate::replica::context::{Context, RoleTask, Task, mismatched};
use crate::replica::jobs::{Job, Outcome};
use crate::replica::leadership::{Leadership, Progress};
use crate::replica::messages::{Answer, Attempt, Effect, Link, News, Position, Shipment, Update};
use crate::replica::store::{Listener, Store};
use crate::rows::Pending;

const CHUNK_BYTES: usize = 512 << 10;

pub struct Feeds<S: Store>(BTreeMap<NodeId, Feed<S>>);

struct Feed<S: Store> {
    stream: S::Stream,
    start: Position,
    sent_end: Offset,
    sent_watermark: Option<Offset>,
    state: State<S>,
}

enum State<S: Store> {
    Idle,
    Announced,
    Reading(S::Caller),
    /// It waits for the server's limit on bytes to joining replicas.
    Throttled,
    /// The follower has been told to start a new one.
    Broken,
}

/// Answers a position.
pub fn tell<S: Store>(stream: S::Stream, position: &Position, news: News, cx: &mut Context<S>) {
    cx.emit(Effect::ToFollower(stream, Shipment::Update(position.answer(news))));
}

impl<S: Store> Feeds<S> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn retain(&mut self, is_kept: impl Fn(NodeId) -> bool, cx: &mut Context<S>) {
        for (follower, feed) in self.0.extract_if(.., |follower, _| !is_kept(*follower)) {
            cx.cancel(|task| task == Task::Role(RoleTask::Ship(follower)));
            if let State::Reading(caller) = feed.state {
                cx.reply(caller, Ok(Answer::Update(None)));
            }
        }
    }

    /// Makes each follower start over. An idle one would otherwise never learn that it has to.
    pub fn refuse_all(&self, error: &Error, cx: &mut Context<S>) {
        self.0.values().for_each(|feed| tell(feed.stream.clone(), &feed.start, News::Refused(error.clone()), cx));
    }

    pub fn forget_closed(&mut self, rules: &mut Leadership, cx: &mut Context<S>) {
        let closed = Vec::from_iter(self.0.iter().filter(|(_, feed)| feed.stream.is_gone()).map(|(id, _)| *id));
        closed.iter().for_each(|follower| rules.on_lost_track(*follower, cx.env.now));
        self.retain(|follower| !closed.contains(&follower), cx);
    }

    fn current(&mut self, link: &Link<S>, attempt: Attempt) -> Option<&mut Feed<S>> {
        self.0.get_mut(&link.follower).filter(|feed| feed.start.attempt == attempt && feed.stream == link.stream)
    }

    pub fn on_position(
        &mut self,
        link: Link<S>,
        position: Position,
        rules: &mut Leadership,
        base: &Base<S>,
        cx: &mut Context<S>,
    ) {
        let Link { follower, session, .. } = link;
        if position.start {
            self.retain(|other| other != follower, cx);
            rules.on_lost_track(follower, cx.env.now);
            if let Some(objection) = objection(follower, &position, base) {
                return tell(link.stream, &position, objection, cx);
            }
            let (stream, sent_end) = (link.stream.clone(), position.log.end);
            self.0
                .insert(follower, Feed { stream, start: position, sent_end, sent_watermark: None, state: State::Idle });
        }
        let Some(feed) = self.current(&link, position.attempt) else {
            // Its start was dropped, or displaced by a late one from an older stream.
            let unknown = error!(NotLeaderOrFollower, "the leader does not know this attempt");
            return tell(link.stream, &position, News::Refused(unknown), cx);
        };
        if position.stored_end <= feed.sent_end {
            let Position { stored_end, bucket_epoch, .. } = position;
            rules.on_progress(Progress { follower, session, stored_end, bucket_epoch }, cx.env.now);
            rules.refresh_liveness(cx.env.is_live);
        }
    }

    pub fn announce(&mut self, base: &Base<S>, cx: &mut Context<S>) {
        let (log_end, high_watermark) = (base.log.held().end(), base.log.high_watermark());
        for feed in self.0.values_mut().filter(|feed| matches!(feed.state, State::Idle)) {
            if feed.sent_end < log_end || feed.sent_watermark < Some(high_watermark) {
                feed.state = State::Announced;
                cx.emit(Effect::ToFollower(feed.stream.clone(), Shipment::Ready(feed.start.attempt)));
            }
        }
    }

    pub fn on_pull(
        &mut self,
        caller: S::Caller,
        (link, attempt): (Link<S>, Attempt),
        pending: &Pending<S::Permit>,
        base: &Base<S>,
        cx: &mut Context<S>,
    ) -> Result<(), Fault> {
        let Some(feed) = self.current(&link, attempt).filter(|feed| matches!(feed.state, State::Announced)) else {
            cx.reply(caller, Ok(Answer::Update(None)));
            return Ok(());
        };
        if let Some(batches) = pending.starting_at(feed.sent_end, CHUNK_BYTES) {
            return feed.ship(link.follower, caller, Ok(batches), base, cx);
        }
        let log = base.log.held();
        let batches = match log.read(feed.sent_end, Offset::MAX) {
            Ok(Some(read)) => match log.read_cached(&read, CHUNK_BYTES) {
                Some(batches) => Ok(batches),
                None => {
                    feed.state = State::Reading(caller);
                    cx.start(Task::Role(RoleTask::Ship(link.follower)), Job::ReadLog { read, max_bytes: CHUNK_BYTES });
                    return Ok(());
                }
            },
            Ok(None) => Ok(Vec::new()),
            Err(error) => Err(error.into()),
        };
        feed.ship(link.follower, caller, batches, base, cx)
    }

    pub fn on_done(
        &mut self,
        follower: NodeId,
        outcome: Outcome<S>,
        base: &Base<S>,
        cx: &mut Context<S>,
    ) -> Result<(), Fault> {
        let feed = self.0.get_mut(&follower).expect("a feed's jobs end with it");
        match (std::mem::replace(&mut feed.state, State::Idle), outcome) {
            (State::Reading(caller), Outcome::Batches(batches)) => feed.ship(follower, caller, batches, base, cx),
            (State::Throttled, Outcome::Done(_)) => Ok(()),
            _ => mismatched(RoleTask::Ship(follower)),
        }
    }
}

/// Why a follower cannot simply go on from where its log ends.
fn objection<S: Store>(follower: NodeId, position: &Position, base: &Base<S>) -> Option<News> {
    let (order, log) = (base.order(), base.log.held());
    // It copies nothing that remote storage has.
    let archive = archive::adjoining(order, log).filter(|archive| archive.end > log.start());
    let reset = || {
        let at_end = |Archive { end, last_time_ms, .. }| LogSummary { last_time_ms, ..log.summary().rewound(end) };
        Some(News::Reset(archive.map_or_else(|| log.summary_at_start(), at_end).encode().into()))
    };
    if !order.replicas.contains(&follower) {
        return Some(News::Refused(error!(UnknownTableOrBucket, "server {follower} is not a replica")));
    }
    if position.log.end < log.start() || (position.log.end == 0 && archive.is_some()) {
        return reset();
    }
    if let Some(ours) = log.summary().epochs.divergence(log.end(), position.log) {
        return Some(News::Diverged(ours));
    }
    // It may have been away when this log was salvaged, which epochs do not show.
    let lost_offsets = log.summary().lost.within(0..position.log.end).count();
    if position.lost_offsets.is_some_and(|theirs| theirs != lost_offsets) && !order.counts_on(follower) {
        return reset();
    }
    None
}

impl<S: Store> Feed<S> {
    fn ship(
        &mut self,
        follower: NodeId,
        caller: S::Caller,
        batches: Result<Vec<ChangeBatch>, Fault>,
        base: &Base<S>,
        cx: &mut Context<S>,
    ) -> Result<(), Fault> {
        let batches = match batches {
            Ok(batches) => batches,
            Err(fault) => {
                self.state = State::Broken;
                tell(self.stream.clone(), &self.start, News::Refused(Error::from(fault.clone())), cx);
                cx.reply(caller, Ok(Answer::Update(None)));
                return fault.escalate();
            }
        };
        let (order, high_watermark, bytes) =
            (base.order(), base.log.high_watermark(), ChangeBatch::join_stored(&batches));
        self.sent_end = batches.last().map_or(self.sent_end, |batch| batch.header.end_offset());
        self.sent_watermark = Some(high_watermark);
        self.state = State::Idle;
        if order.joining.contains(&follower) && !order.isr.contains(&follower) {
            self.state = State::Throttled;
            cx.start(Task::Role(RoleTask::Ship(follower)), Job::Throttle { size_bytes: bytes.len() });
        }
        let update = Update { high_watermark, ..self.start.answer(News::Batches(bytes)) };
        cx.reply(caller, Ok(Answer::Update(Some(update))));
        Ok(())
    }
}
