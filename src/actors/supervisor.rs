//! Runs make-leader transitions side by side, under a limit.
//!
//! Promoting a caught-up standby has a lane of its own, so that it never waits behind a restore.
//! Each transition has a cancellation token; shutdown cancels each one and resolves every waiter.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use actix::prelude::*;
use tokio_util::sync::CancellationToken;

use super::messages::{BucketAddress, Reply, answer};
use crate::model::{BucketId, Error, LeaderEpoch, Result, error};
use crate::replica::Lane;

const HOT_AT_ONCE: usize = 64;

#[derive(Message)]
#[rtype(result = "()")]
pub enum Transition {
    MakeLeader {
        id: BucketId,
        epoch: LeaderEpoch,
        bucket: BucketAddress,
        lane: Lane,
        reply: Reply<()>,
    },
    /// The bucket has had a newer order, or has been stopped.
    Cancel {
        id: BucketId,
        epoch: LeaderEpoch,
    },
    /// Answers with the numbers of running and of queued transitions.
    Count(Reply<(usize, usize)>),
    /// Answers once nothing runs any more.
    Shutdown {
        grace: Duration,
        reply: Reply<()>,
    },
}

struct Job {
    id: BucketId,
    epoch: LeaderEpoch,
    bucket: BucketAddress,
    lane: Lane,
    token: CancellationToken,
    waiters: Vec<Reply<()>>,
}

impl Job {
    fn resolve(self, result: &Result<()>) {
        self.waiters.into_iter().for_each(|waiter| answer(waiter, result.clone()));
    }
}

pub struct TransitionSupervisor {
    cold_at_once: usize,
    queued: VecDeque<Job>,
    running: HashMap<BucketId, Job>,
    stopping: bool,
    stopped: Vec<Reply<()>>,
}

impl Actor for TransitionSupervisor {
    type Context = Context<Self>;
}

fn shutting_down() -> Error {
    error!(Unavailable, "the server is shutting down")
}

impl TransitionSupervisor {
    pub fn new(cold_at_once: usize) -> Self {
        Self { cold_at_once, queued: VecDeque::new(), running: HashMap::new(), stopping: false, stopped: Vec::new() }
    }

    fn dispatch(&mut self, ctx: &mut Context<Self>) {
        for (lane, limit) in [(Lane::Hot, HOT_AT_ONCE), (Lane::Cold, self.cold_at_once)] {
            while self.running.values().filter(|job| job.lane == lane).count() < limit {
                let next = self.queued.iter().position(|job| job.lane == lane && !self.running.contains_key(&job.id));
                let Some(job) = next.and_then(|index| self.queued.remove(index)) else { break };
                let (id, epoch, token) = (job.id, job.epoch, job.token.clone());
                let outcome = job.bucket.make_leader(epoch, token);
                self.running.insert(id, job);
                ctx.spawn(outcome.into_actor(self).map(move |outcome, this, ctx| {
                    this.running.remove(&id).expect("it was running").resolve(&outcome);
                    this.dispatch(ctx);
                }));
            }
        }
        if self.running.is_empty() {
            self.stopped.drain(..).for_each(|reply| answer(reply, Ok(())));
        }
    }

    /// A running transition keeps its slot until its bucket has let go.
    fn cancel(&mut self, chosen: impl Fn(&Job) -> bool, reason: Error) {
        self.running.values().filter(|job| chosen(job)).for_each(|job| job.token.cancel());
        let (cancelled, kept) = self.queued.drain(..).partition::<VecDeque<_>, _>(chosen);
        self.queued = kept;
        for job in cancelled {
            job.token.cancel();
            job.resolve(&Err(reason.clone()));
        }
    }
}

impl Handler<Transition> for TransitionSupervisor {
    type Result = ();

    fn handle(&mut self, message: Transition, ctx: &mut Context<Self>) {
        match message {
            Transition::MakeLeader { reply, .. } if self.stopping => answer(reply, Err(shutting_down())),
            Transition::MakeLeader { id, epoch, bucket, lane, reply } => {
                let mut jobs = self.running.get_mut(&id).into_iter().chain(&mut self.queued);
                match jobs.find(|job| (job.id, job.epoch) == (id, epoch) && !job.token.is_cancelled()) {
                    Some(same) => same.waiters.push(reply),
                    None => self.queued.push_back(Job {
                        id,
                        epoch,
                        bucket,
                        lane,
                        token: CancellationToken::new(),
                        waiters: vec![reply],
                    }),
                }
            }
            Transition::Cancel { id, epoch } => {
                let reason = error!(FencedLeaderEpoch, "a later order replaced the one for leader epoch {epoch}");
                self.cancel(|job| job.id == id && job.epoch <= epoch, reason);
            }
            Transition::Count(reply) => answer(reply, Ok((self.running.len(), self.queued.len()))),
            Transition::Shutdown { grace, reply } => {
                self.stopping = true;
                self.stopped.push(reply);
                ctx.run_later(grace, |this, _| this.cancel(|_| true, shutting_down()));
            }
        }
        self.dispatch(ctx);
    }
}
