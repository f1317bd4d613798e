//! Drives one production replica, as the `Bucket` actor does.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use futures::channel::mpsc;
use futures::future::{AbortHandle, Abortable};
use tabletd_core::FaultKind;
use tabletd_core::cluster::{Command, IsrProposal, Outcome as Decided};
use tabletd_core::replica::{
    Answer, Attempt, Birth, Effect, Env, Input, Job, JobId, Memtables, News, Outcome, Proposal, Replica, Request,
    Settings, Update,
};
use tabletd_format::model::{BucketId, ErrorCode, FormatLevel, NodeId};

use crate::history::Violation;
use crate::observer::Milestone;
use crate::runtime::{instant, percent, sleep, spawn, wall_ms, within};
use crate::store::Memory;
use crate::world::{Running, World};
use crate::{jobs, network, raft};

pub fn start_if_absent(world: &Rc<World>, server: NodeId, id: BucketId, has_files: bool) {
    let mut process = world.process(server);
    if process.buckets.contains_key(&id) {
        return;
    }
    let settings = Settings {
        server,
        sync: world.setup.sync,
        lag_limit: Duration::from_millis(world.setup.lag_limit),
        writer_expiry: Duration::from_secs(3600),
        snapshot_interval: Duration::from_millis(world.setup.snapshot_interval),
        pending_bytes_max: 16 << 10,
        min_free_bytes: 1,
        has_coordinator: true,
        uploads_log: world.setup.uploads_log,
        may_have_lost_writes: process.may_have_lost_writes,
    };
    process.buckets_started += 1;
    let (entry, first_attempt) = (process.ledger.replicas.get(&id).cloned(), Attempt(process.buckets_started << 32));
    let birth = Birth { entry, has_files, first_attempt, snapshot_phase: within(50..100) as f64 / 100.0 };
    let ((mailbox, inputs), replica) = (mpsc::unbounded(), Rc::new(RefCell::new(Replica::new(id, settings, birth))));
    let running = Running { mailbox, replica, replied_in: Rc::default() };
    process.buckets.insert(id, running.clone());
    spawn(
        server,
        Driver { world: world.clone(), server, id, running, jobs: BTreeMap::new(), has_ended: false }.run(inputs),
    );
}

struct Driver {
    world: Rc<World>,
    server: NodeId,
    id: BucketId,
    running: Running,
    jobs: BTreeMap<JobId, AbortHandle>,
    has_ended: bool,
}

impl Driver {
    async fn run(mut self, mut inputs: mpsc::UnboundedReceiver<Input<Memory>>) {
        let mut effects = Vec::new();
        self.take_turn(None, &mut effects);
        while !self.has_ended {
            let input = inputs.next().await;
            self.take_turn(input, &mut effects);
        }
    }

    fn take_turn(&mut self, input: Option<Input<Memory>>, effects: &mut Vec<Effect<Memory>>) {
        let (lease, routes) = {
            let process = self.world.process(self.server);
            (process.lease, process.routes)
        };
        let env = Env {
            now: instant(),
            wall_ms: wall_ms(),
            is_time_confirmed: true,
            lease,
            format_level: FormatLevel::NEWEST,
            disk_free_bytes: u64::MAX,
            memtables: Memtables::Roomy,
            is_live: &|server, session| routes.live[server as usize] == Some(session),
        };
        let replica = self.running.replica.clone();
        let (mut replica, mut was_leading) = (replica.borrow_mut(), false);
        if let Some(input) = input {
            self.watch(&input);
            replica.handle(input, &env, effects);
            was_leading = replica.is_leading();
        }
        replica.flush(&env, effects);
        self.world.observer.borrow_mut().on_turn(self.server, self.id, &replica, was_leading);
        effects.drain(..).for_each(|effect| self.perform(effect, &replica));
    }

    fn watch(&mut self, input: &Input<Memory>) {
        let (world, server, id) = (&self.world, self.server, self.id);
        match input {
            Input::Done(job, outcome) => {
                self.jobs.remove(job);
                let (Outcome::Done(Err(fault))
                | Outcome::Reached(Err(fault))
                | Outcome::Log(Err(fault))
                | Outcome::Segment(Err(fault))
                | Outcome::Batches(Err(fault))
                | Outcome::RowsBack(_, Err(fault))
                | Outcome::Values(Err(fault))
                | Outcome::Download(Err(fault))
                | Outcome::Archived(Err(fault))
                | Outcome::Summary(Err(fault))
                | Outcome::Checkpoint(Err(fault))) = outcome
                else {
                    return;
                };
                world.note(|| format!("     {server} {id} job {job:?} fails: {:?}, {fault}", fault.kind));
                match fault.kind {
                    FaultKind::SyncFailed => world.reach(Milestone::SyncFailed),
                    FaultKind::LogCorrupt => world.reach(Milestone::LogRotMet),
                    FaultKind::RowsCorrupt => world.reach(Milestone::RowsRotMet),
                    FaultKind::SnapshotCorrupt => world.reach(Milestone::SnapshotPassedOver),
                    _ => {}
                }
            }
            Input::Position(link, position) => {
                world.note(|| format!(" {} > {server} {id} {position:?}", link.follower))
            }
            Input::Request(_, Request::Order(_, order)) => {
                world.note(|| format!("     {server} {id} order {}", order.bucket_epoch))
            }
            Input::Request(_, Request::Update(update)) => {
                world.note(|| format!("     {server} {id} {}", summary(update)))
            }
            _ => {}
        }
    }

    fn perform(&mut self, effect: Effect<Memory>, replica: &Replica<Memory>) {
        let (world, server, id) = (&self.world.clone(), self.server, self.id);
        match effect {
            Effect::Reply(caller, answer) => {
                if let Ok(Answer::Written(_) | Answer::Values(_)) = answer {
                    self.running.replied_in.set(replica.order().leader_epoch);
                }
                drop(caller.0.map(|reply| reply.send(answer)));
            }
            Effect::Start(job_id, job) => self.start(job_id, job, replica),
            Effect::Cancel(job) => self.jobs.remove(&job).iter().for_each(AbortHandle::abort),
            Effect::ToLeader(leader, position) => network::send_position(world, (server, leader), id, position),
            Effect::Unfollow(leader) => network::unfollow(world, (server, leader), id),
            Effect::ToFollower(stream, shipment) => network::ship(world, stream, id, shipment),
            Effect::Propose(proposal) => spawn(server, propose(world.clone(), server, id, proposal)),
            Effect::Report(report) => {
                let (mut process, (_, report)) = (world.process(server), *report);
                if process.reports.get(&id) != Some(&report) {
                    world.note(|| format!("     {server} {id} {report:?}"));
                    process.reports.insert(id, report);
                    process.has_news = true;
                    process.bell.take().map(|bell| bell.send(()));
                }
            }
            Effect::LakeFloor(snapshot) => {
                let floor = &mut world.process(server).lake_floor;
                *floor = snapshot.max(*floor);
            }
            Effect::Logged { .. } if replica.is_leading() => world.reach(Milestone::Appended),
            Effect::End => {
                self.has_ended = true;
                let mut process = world.process(server);
                process.buckets.remove(&id);
                process.reports.remove(&id);
            }
            Effect::Logged { .. }
            | Effect::Wake(_)
            | Effect::Table(_)
            | Effect::Withdraw(_)
            | Effect::Urgent(_)
            | Effect::Backlog(_) => {}
        }
    }

    fn start(&mut self, job_id: JobId, job: Job<Memory>, replica: &Replica<Memory>) {
        let (world, server, id, mailbox) = (self.world.clone(), self.server, self.id, self.running.mailbox.clone());
        let done = move |outcome| drop(mailbox.unbounded_send(Input::Done(job_id, outcome)));
        self.watch_job(job_id, &job, replica);
        if let Job::Record(line) = job {
            let durable = jobs::record(&world, server, line);
            return spawn(server, async move {
                durable.await;
                done(Outcome::Done(Ok(())));
            });
        }
        // A cancelled flush must not land in files that have been replaced. Other jobs may run on, and answer late.
        let may_be_aborted = matches!(job, Job::Flush(..) | Job::Checkpoint(_)) || percent(50);
        let (handle, registration) = AbortHandle::new_pair();
        if may_be_aborted {
            self.jobs.insert(job_id, handle);
        }
        spawn(server, async move {
            Abortable::new(jobs::run(&world, server, id, job), registration).await.into_iter().for_each(done);
        });
    }

    fn watch_job(&self, job_id: JobId, job: &Job<Memory>, replica: &Replica<Memory>) {
        let (mut observer, server, id, order) =
            (self.world.observer.borrow_mut(), self.server, self.id, replica.order());
        let milestone = match job {
            Job::Cut { log, end, permission } => {
                let is_committed = |batch| observer.eras.len() == 1 && observer.eras[0].has(id, batch);
                if log.files.batches_from(*end).first().is_some_and(is_committed) && order.counts_on(server) {
                    observer.judge(server, Err((Violation::CommittedRecordLost, format!("it cuts off offset {end}"))));
                }
                if permission.is_some() { Milestone::CutBelowWatermark } else { Milestone::Cut }
            }
            Job::Reset(..) => Milestone::Reset,
            Job::Salvage { .. } => Milestone::Salvaged,
            Job::Trim(_) => Milestone::Trimmed,
            Job::Download(_) => Milestone::SnapshotDownloaded,
            Job::Recount(_) => Milestone::Recounted,
            Job::ReadRows { .. } => Milestone::ColdRead,
            Job::ScanRows { .. } => Milestone::TieredEntriesSought,
            _ => return,
        };
        observer.note(|| format!("     {server} {id} job {job_id:?} {milestone:?}"));
        observer.reach(milestone);
    }
}

/// Sent until it is answered.
async fn propose(world: Rc<World>, server: NodeId, bucket: BucketId, proposal: Proposal) {
    let Proposal { leader_epoch, bucket_epoch, members, .. } = proposal;
    loop {
        let (session, coordinator_epoch) = {
            let process = world.process(server);
            (process.lease.session, process.ledger.coordinator_epoch)
        };
        let members = [(server, session)].into_iter().chain(members.iter().copied()).collect();
        let proposals = vec![IsrProposal { bucket, leader_epoch, bucket_epoch, members }];
        let command = Command::AdjustIsr { leader: server, session, coordinator_epoch, proposals };
        let Ok(Decided::Each(results)) = raft::execute(&world, server, command).await else {
            sleep(200).await;
            continue;
        };
        if results[0].as_ref().is_err_and(|error| error.code == ErrorCode::IneligibleReplica) {
            world.reach(Milestone::MemberRefused);
            world.tell(server, bucket, Input::IsrRefused(leader_epoch, bucket_epoch));
        }
        return;
    }
}

fn summary(update: &Update) -> String {
    let news = match &update.news {
        News::Batches(batches) => format!("{} bytes", batches.len()),
        News::Reset(_) => "reset".into(),
        other => format!("{other:?}"),
    };
    format!("update in epoch {}, committed {}: {news}", update.leader_epoch, update.high_watermark)
}
