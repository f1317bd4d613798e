//! The follower's side of replication: say where the log ends, cut it until the leader agrees, then append what
//! comes and report what is stored.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;

use super::base::Base;
use super::context::{Context, RoleTask, Task};
use super::jobs::Job;
use super::log_keeper::Rework;
use super::messages::{Answer, Attempt, Effect, News, Position, Update};
use super::permission::Permission;
use super::store::{SpaceFor, Store};
use crate::log::{EpochEnd, LogOps, LogSummary};
use crate::model::{Error, ErrorCode, LeaderEpoch, NodeId, Offset, Result, bail};
use crate::record::ChangeBatch;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(640);

pub(super) struct Follower<S: Store> {
    leader: NodeId,
    /// `None` between attempts.
    attempt: Option<Attempt>,
    /// Updates wait here while a segment is rolled.
    inbox: VecDeque<(S::Caller, Update)>,
    next_pause: Duration,
    /// Its last position.
    told: Option<Position>,
    /// Whether the leader has accepted this attempt, and told us its high watermark.
    pub has_heard: bool,
    pub trouble: Option<Error>,
}

enum Taken {
    Stored,
    /// The rest of the update waits for a roll.
    Partly,
    /// The log is to be cut or replaced.
    Reworking,
}

impl<S: Store> Follower<S> {
    pub fn new(leader: NodeId) -> Self {
        let inbox = VecDeque::new();
        Self { leader, attempt: None, inbox, next_pause: FIRST_PAUSE, told: None, has_heard: false, trouble: None }
    }

    pub fn resign(self, cx: &mut Context<S>) {
        self.inbox.into_iter().for_each(|(caller, _)| cx.reply(caller, Ok(Answer::Done)));
        cx.emit(Effect::Unfollow(self.leader));
    }

    pub fn on_update(&mut self, caller: S::Caller, update: Update) {
        self.inbox.push_back((caller, update));
    }

    pub fn on_reconnected(&mut self, cx: &mut Context<S>) {
        self.attempt = None;
        cx.cancel(|task| task == Task::Role(RoleTask::FollowerPause));
    }

    /// A leader forgets a follower that leaves the ISR or is offline, and an idle one has no progress to report.
    pub fn on_tick(&mut self, base: &Base<S>, cx: &mut Context<S>) {
        if let Some(attempt) = self.attempt.filter(|_| !base.order().isr.contains(&cx.server())) {
            self.tell(self.position(attempt, base, cx), cx);
        }
    }

    pub fn step(&mut self, base: &mut Base<S>, last_attempt: &mut Attempt, cx: &mut Context<S>) {
        while let Some((caller, mut update)) = self.inbox.pop_front() {
            if self.attempt == Some(update.attempt) {
                match take(&mut update, base, cx) {
                    Ok(Taken::Stored) => {
                        self.has_heard = true;
                        self.next_pause = FIRST_PAUSE;
                        self.trouble = None;
                    }
                    Ok(Taken::Partly) => {
                        self.inbox.push_front((caller, update));
                        break;
                    }
                    Ok(Taken::Reworking) => self.attempt = None,
                    Err(error) => self.pause(error, cx),
                }
            }
            cx.reply(caller, Ok(Answer::Done));
        }
        if self.attempt.is_some() && self.has_heard && has_doubtful_rows(base, cx) {
            base.rows.erase(cx);
        }
        match self.attempt {
            Some(attempt) if self.has_news(base, cx) => self.tell(self.position(attempt, base, cx), cx),
            None if base.log.settled().is_some() && !cx.is_running(Task::Role(RoleTask::FollowerPause)) => {
                last_attempt.0 += 1;
                self.attempt = Some(*last_attempt);
                self.has_heard = false;
                self.tell(Position { start: true, ..self.position(*last_attempt, base, cx) }, cx);
            }
            _ => {}
        }
    }

    fn has_news(&self, base: &Base<S>, cx: &Context<S>) -> bool {
        let (order, told) = (base.order(), self.told.expect("an attempt begins with a position"));
        told.stored_end < reportable_end(base, cx)
            || (told.bucket_epoch != Some(order.bucket_epoch) && !order.isr.contains(&cx.server()))
    }

    fn pause(&mut self, error: Error, cx: &mut Context<S>) {
        self.attempt = None;
        self.trouble = matches!(error.code, ErrorCode::DiskFull | ErrorCode::Storage).then_some(error);
        cx.start(Task::Role(RoleTask::FollowerPause), Job::Wait(self.next_pause));
        self.next_pause = LONGEST_PAUSE.min(self.next_pause * 2);
    }

    fn position(&self, attempt: Attempt, base: &Base<S>, cx: &Context<S>) -> Position {
        let summary = base.log.held().summary();
        Position {
            leader_epoch: base.order().leader_epoch,
            attempt,
            start: false,
            log: EpochEnd { epoch: summary.epochs.last(), end: summary.end },
            stored_end: reportable_end(base, cx),
            lost_offsets: Some(summary.lost.count()),
            bucket_epoch: Some(base.order().bucket_epoch),
        }
    }

    fn tell(&mut self, position: Position, cx: &mut Context<S>) {
        self.told = Some(position);
        cx.emit(Effect::ToLeader(self.leader, position));
    }
}

/// A forced leader may have replayed across the log's gaps, so rows from before its election may differ from its own.
/// They go once it is seen to lead: until then they may be the best that are left.
fn has_doubtful_rows<S: Store>(base: &Base<S>, cx: &Context<S>) -> bool {
    let (order, summary) = (base.order(), base.log.held().summary());
    !summary.lost.is_empty()
        && summary.epochs.last() < order.forced_epoch
        && !order.counts_on(cx.server())
        && !base.rows.is_erased()
}

/// Doubtful rows must keep their replica out of the ISR.
fn reportable_end<S: Store>(base: &Base<S>, cx: &Context<S>) -> Offset {
    if has_doubtful_rows(base, cx) { 0 } else { base.log.stored_end() }
}

fn take<S: Store>(update: &mut Update, base: &mut Base<S>, cx: &mut Context<S>) -> Result<Taken> {
    let rework = match &mut update.news {
        News::Batches(_) if has_doubtful_rows(base, cx) && !base.rows.erase(cx) => {
            // Waiting here would hold up the other buckets of the stream.
            bail!(Unavailable, "the old rows are being erased")
        }
        News::Batches(batches) => {
            let taken = store(batches, update.leader_epoch, base, cx)?;
            base.log.raise_watermark(update.high_watermark.min(base.log.held().end()));
            return Ok(taken);
        }
        News::Diverged(leaders) => cut(*leaders, base, cx)?,
        News::Reset(summary) => {
            Rework::Reset(LogSummary::decode(summary)?, Permission::to_copy_leader(base.order(), cx.server()))
        }
        News::Refused(error) => return Err(error.clone()),
    };
    base.log.request(rework);
    Ok(Taken::Reworking)
}

fn store<S: Store>(batches: &mut Bytes, epoch: LeaderEpoch, base: &mut Base<S>, cx: &mut Context<S>) -> Result<Taken> {
    while !batches.is_empty() {
        cx.check_space(SpaceFor::Copies)?;
        if !base.log.make_room(cx)? {
            return Ok(Taken::Partly);
        }
        let batch = ChangeBatch::take(batches)?;
        if batch.header.leader_epoch > epoch {
            bail!(FencedLeaderEpoch, "a batch is of a later epoch than its sender");
        }
        base.log.append(&batch, 0, cx)?;
    }
    Ok(Taken::Stored)
}

fn cut<S: Store>(leaders: EpochEnd, base: &Base<S>, cx: &Context<S>) -> Result<Rework> {
    let (log, high_watermark) = (base.log.held(), base.log.high_watermark());
    let end = log.summary().epochs.truncation_point(log.end(), leaders);
    let permission = Permission::to_cut(base.order(), end, high_watermark, log.outline().epoch_at(high_watermark))?;
    tracing::info!(bucket = %cx.id, "cutting the log back to offset {end}");
    Ok(match permission {
        // If the logs part before ours starts, none of it is of use.
        Some(permission) if end < log.start() => Rework::Reset(LogSummary::default(), permission),
        permission => Rework::Cut(end, permission),
    })
}
