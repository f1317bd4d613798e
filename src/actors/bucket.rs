//! The actor that owns one replica, with its log and its tablet. The replica decides; the actor performs its effects.
//!
//! Clients' reads and writes are served in turns. Between two turns, jobs' outcomes, orders and the other buckets of
//! this thread get theirs; and the writes of one turn share a sync and a RocksDB write.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use actix::prelude::*;
use foldhash::HashMap;
use tabletd_core::rows::RowOps;
use tokio::sync::mpsc;

use super::fetcher::{Fetch, Fetchers};
use super::health::HealthEvent;
use super::messages::{BucketAddress, Counts, Listing, Registry, ToBucket, answer};
use super::supervisor::Transition;
use crate::kv::Tablet;
use crate::log::Log;
use crate::model::BucketId;
use crate::replica::{Attempt, Birth, Content, Effect, Input, JobId, Proposal, Read, Replica, Request, Settings};
use crate::runtime::Metrics;
use crate::store::{JobRunner, OnDisk};

const TURN: Duration = Duration::from_micros(500);

/// Where a bucket's effects go.
pub struct Outlets {
    pub jobs: JobRunner,
    pub registry: Registry,
    pub fetchers: Fetchers,
    pub health: Recipient<HealthEvent>,
    pub supervisor: Recipient<Transition>,
    pub proposals: mpsc::UnboundedSender<(BucketId, Proposal)>,
    pub metrics: Metrics,
}

/// Starts bucket actors, spread over the arbiters.
pub struct Starter {
    outlets: Arc<Outlets>,
    settings: Settings,
    arbiters: Vec<ArbiterHandle>,
    started: AtomicU64,
}

impl Starter {
    pub fn new(outlets: Outlets, settings: Settings, arbiters: Vec<ArbiterHandle>) -> Self {
        Self { outlets: Arc::new(outlets), settings, arbiters, started: AtomicU64::new(0) }
    }

    pub fn get_or_start(&self, id: BucketId) -> BucketAddress {
        self.start(id, Birth::default())
    }

    /// For a bucket whose directory the server has found at its start.
    pub fn start_found(&self, id: BucketId) {
        self.start(id, Birth { has_files: true, ..Birth::default() });
    }

    fn start(&self, id: BucketId, birth: Birth) -> BucketAddress {
        let start = || {
            let (number, outlets) = (self.started.fetch_add(1, Relaxed), self.outlets.clone());
            let birth = Birth {
                entry: outlets.jobs.disks.ledger.entry(id),
                first_attempt: Attempt(number << 32),
                snapshot_phase: rand::random_range(0.5..1.0),
                ..birth
            };
            let (settings, arbiter) = (self.settings.clone(), &self.arbiters[number as usize % self.arbiters.len()]);
            let actor =
                Bucket::start_in_arbiter(arbiter, move |_| Bucket::new(id, Replica::new(id, settings, birth), outlets));
            Listing {
                address: BucketAddress::new(actor.recipient()),
                table: None,
                backlog: Default::default(),
                counts: Counts::default(),
            }
        };
        self.outlets.registry.0.entry(id).or_insert_with(start).address.clone()
    }
}

struct Bucket {
    id: BucketId,
    replica: Replica<OnDisk>,
    outlets: Arc<Outlets>,
    /// Clients' requests. A turn is due whenever it is not empty.
    waiting: VecDeque<Input<OnDisk>>,
    /// Empty between calls; kept for its capacity.
    effects: Vec<Effect<OnDisk>>,
    jobs: HashMap<JobId, SpawnHandle>,
    /// Whether a promotion waits for this bucket's jobs.
    urgent: Arc<AtomicBool>,
    /// Waits for the token of the latest promotion.
    watchdog: Option<SpawnHandle>,
    /// Its reads and writes so far.
    counts: Counts,
}

impl Actor for Bucket {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.run(None, ctx);
    }
}

impl Handler<ToBucket> for Bucket {
    type Result = ();

    fn handle(&mut self, message: ToBucket, ctx: &mut Context<Self>) {
        match message {
            ToBucket::Input(input @ Input::Request(_, Request::Write(_) | Request::Read(_))) => {
                self.count(&input);
                if self.waiting.is_empty() {
                    ctx.spawn(fut::ready(()).map(|(), this: &mut Self, ctx| this.take_turn(ctx)));
                }
                self.waiting.push_back(input);
            }
            ToBucket::Input(Input::Tick) => {
                self.publish_counts();
                let open_files = &self.outlets.jobs.disks.open_files;
                let is_asked_to_yield = self.replica.has_spare_rows() && open_files.reclaim(Tablet::USUAL_OPEN_FILES);
                self.run([Input::Tick].into_iter().chain(is_asked_to_yield.then_some(Input::YieldRows)), ctx);
            }
            ToBucket::Input(input) => self.run([input], ctx),
            ToBucket::MakeLeader { caller, epoch, token } => {
                let cancelled = token.cancelled_owned().into_actor(self);
                let watchdog =
                    ctx.spawn(cancelled.map(move |(), this, ctx| this.run([Input::CancelPromotion(epoch)], ctx)));
                if let Some(earlier) = self.watchdog.replace(watchdog) {
                    ctx.cancel_future(earlier);
                }
                self.run([Input::Request(caller, Request::Promote(epoch))], ctx);
            }
        }
    }
}

impl Bucket {
    fn new(id: BucketId, replica: Replica<OnDisk>, outlets: Arc<Outlets>) -> Self {
        let (waiting, effects, jobs, urgent) = Default::default();
        Self { id, replica, outlets, waiting, effects, jobs, urgent, watchdog: None, counts: Counts::default() }
    }

    fn count(&mut self, input: &Input<OnDisk>) {
        match input {
            _ if !self.replica.is_leading() => {}
            Input::Request(_, Request::Read(Read::Lookup { keys, .. })) => self.counts.reads += keys.len() as u64,
            Input::Request(_, Request::Read(Read::Rows(_))) => self.counts.reads += 1,
            Input::Request(_, Request::Write(write)) => {
                self.counts.writes += match &write.content {
                    Content::Merge(merge) => merge.batch.count as u64,
                    Content::Append(append) => append.changes.count().into(),
                    Content::Adopt(..) => 0,
                }
            }
            _ => {}
        }
    }

    fn publish_counts(&mut self) {
        let (replica, high_watermark) = (&self.replica, self.replica.high_watermark());
        let rows = match (replica.rows(), replica.log_start()) {
            _ if !replica.is_leading() || replica.order().lifecycle.historical => 0,
            (Some(rows), _) => rows.applied().rows,
            (None, start) => start.map_or(0, |start| high_watermark.saturating_sub(start)),
        };
        let (log_bytes, has_rows_open) = (replica.log().map_or(0, Log::size_bytes), replica.rows().is_some());
        let counts = Counts { log_bytes, rows, high_watermark, has_rows_open, ..self.counts };
        self.outlets.registry.0.entry(self.id).and_modify(|listing| listing.counts = counts);
    }

    fn take_turn(&mut self, ctx: &mut Context<Self>) {
        let (began, mut waiting) = (Instant::now(), std::mem::take(&mut self.waiting));
        let first = waiting.pop_front();
        let later = std::iter::from_fn(|| waiting.pop_front_if(|_| began.elapsed() < TURN));
        self.run(first.into_iter().chain(later), ctx);
        self.waiting = waiting;
        if !self.waiting.is_empty() {
            ctx.spawn(tokio::task::yield_now().into_actor(self).map(|(), this, ctx| this.take_turn(ctx)));
        }
    }

    fn run(&mut self, inputs: impl IntoIterator<Item = Input<OnDisk>>, ctx: &mut Context<Self>) {
        let (outlets, mut effects) = (self.outlets.clone(), std::mem::take(&mut self.effects));
        outlets.jobs.with_env(|env| {
            for input in inputs {
                self.replica.handle(input, env, &mut effects);
            }
            self.replica.flush(env, &mut effects);
        });
        effects.drain(..).for_each(|effect| self.perform(effect, ctx));
        self.effects = effects;
    }

    fn perform(&mut self, effect: Effect<OnDisk>, ctx: &mut Context<Self>) {
        let (id, Outlets { jobs, registry, fetchers, health, supervisor, proposals, metrics }) =
            (self.id, &*self.outlets);
        match effect {
            Effect::Reply(caller, result) => answer(caller.reply, result),
            Effect::Start(job_id, job) => {
                let work = jobs.start(id, job, &self.urgent).into_actor(self).map(move |outcome, this, ctx| {
                    this.jobs.remove(&job_id);
                    this.run([Input::Done(job_id, outcome)], ctx);
                });
                self.jobs.insert(job_id, ctx.spawn(work));
            }
            Effect::Cancel(job_id) => {
                if let Some(work) = self.jobs.remove(&job_id) {
                    ctx.cancel_future(work);
                }
            }
            Effect::ToLeader(leader, position) => fetchers.send(leader, Fetch::Send(id, position)),
            Effect::Unfollow(leader) => fetchers.send(leader, Fetch::Forget(id)),
            Effect::ToFollower(stream, shipment) => drop(stream.0.send((id, shipment))),
            Effect::Wake(sleeper) => sleeper.wake(),
            Effect::Propose(proposal) => drop(proposals.send((id, proposal))),
            Effect::Report(report) => health.do_send(HealthEvent::Replica(id, Some(report))),
            Effect::Table(table) => drop(registry.0.entry(id).and_modify(|listing| listing.table = Some(table))),
            Effect::Backlog(backlog) => drop(registry.0.entry(id).and_modify(|listing| listing.backlog = backlog)),
            Effect::LakeFloor(snapshot) => jobs.lakes.raise_floor(id.table, snapshot),
            Effect::Withdraw(epoch) => supervisor.do_send(Transition::Cancel { id, epoch }),
            Effect::Urgent(is_urgent) => self.urgent.store(is_urgent, Relaxed),
            Effect::Logged { size_bytes, changes } => {
                jobs.disks.disk.note_written(size_bytes as u64);
                metrics.log_bytes.inc_by(size_bytes as u64);
                metrics.changes.inc_by(changes.into());
            }
            Effect::End => {
                // Before it leaves the registry, where a successor could take its place and report.
                health.do_send(HealthEvent::Replica(id, None));
                registry.0.remove(&id);
                ctx.stop();
            }
        }
    }
}
