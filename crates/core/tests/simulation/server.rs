//! A server's process: its start and its ends, its session, and the way in for the coordinator's calls.

use std::rc::Rc;

use futures::channel::oneshot;
use futures::future::{join_all, try_join_all};
use tabletd_core::cluster::{Command, Heartbeat, News, Outcome, Registration};
use tabletd_core::control::{Damage, Description};
use tabletd_core::replica::ledger::Line;
use tabletd_core::replica::{Answer, Input, Lease, Request, SyncPolicy, fencing};
use tabletd_format::model::{
    BucketId, CoordinatorEpoch, ErrorCode, FormatLevel, NodeId, Result, SessionId, bail, error,
};

use crate::network::{self, call};
use crate::observer::Milestone;
use crate::runtime::{self, COORDINATOR, Millis, OUTSIDE, SERVERS, below, instant, now, sleep, spawn, timeout, within};
use crate::table::YESTERDAY;
use crate::world::{Disk, Process, Routes, World};
use crate::{archive, bucket, jobs, raft};

const TICK: Millis = 500;
const HEARTBEAT: Millis = 500;

pub fn start(world: &Rc<World>, server: NodeId) {
    if world.is_running(server) {
        return;
    }
    world.note(|| format!("     {server} starts"));
    let mut disk = world.disk(server);
    let process =
        Process { ledger: disk.ledger.clone(), may_have_lost_writes: disk.is_marked_unsynced, ..Process::default() };
    disk.is_marked_unsynced |= world.setup.sync == SyncPolicy::Interval;
    *world.server(server).process.borrow_mut() = Some(process);
    disk.buckets.keys().for_each(|id| bucket::start_if_absent(world, server, *id, true));
    for (id, _) in disk.ledger.replicas.iter().filter(|(_, entry)| entry.deleted_at_ms.is_none()) {
        bucket::start_if_absent(world, server, *id, false);
    }
    spawn(server, keep_session(world.clone(), server));
    spawn(server, tick(world.clone(), server));
    if world.setup.uploads_log {
        spawn(server, archive::keep_sharing(world.clone(), server));
    }
}

/// The page cache survives, with some of the ledger's last lines.
pub fn kill(world: &Rc<World>, server: NodeId) {
    network::break_streams(world, server);
    let Some(mut process) = world.server(server).process.take() else { return };
    runtime::kill(server);
    process.unwritten.truncate(below(process.unwritten.len() + 1));
    process.unwritten.drain(..).for_each(|(_, line)| world.disk(server).ledger.apply(line));
}

pub fn cut_power(world: &Rc<World>, server: NodeId) {
    kill(world, server);
    for files in world.disk(server).buckets.values() {
        let ((has_lost, is_reordered), mut observer) = (files.log.cut_power(), world.observer.borrow_mut());
        observer.has_lost_unsynced |= has_lost && world.setup.sync == SyncPolicy::Interval;
        observer.reached[Milestone::TailLost as usize] += u64::from(has_lost);
        observer.reached[Milestone::PagesReordered as usize] += u64::from(is_reordered);
    }
}

pub fn wipe(world: &Rc<World>, server: NodeId) {
    kill(world, server);
    let mut disk = world.disk(server);
    *disk = Disk { serial: disk.serial + 1, ..Disk::default() };
    world.reach(Milestone::DiskWiped);
}

/// Leadership moves first, then the buckets close, and then the session ends.
pub fn shut_down(world: &Rc<World>, server: NodeId) {
    if !world.is_running(server) || std::mem::replace(&mut world.process(server).is_leaving, true) {
        return;
    }
    let world = world.clone();
    spawn(server, async move {
        let session = world.process(server).lease.session;
        let hand_over = async {
            let _ = raft::execute(&world, server, Command::BeginShutdown { server, session }).await;
            while world
                .cluster()
                .buckets
                .values()
                .any(|bucket| bucket.state.leader == Some(server) && bucket.state.replicas.len() > 1)
            {
                sleep(50).await;
            }
        };
        timeout(1000, hand_over).await;
        world.process(server).is_closing = true;
        let ids = Vec::from_iter(world.process(server).buckets.keys().copied());
        let closed = join_all(ids.into_iter().map(|id| world.ask(server, id, Request::Close))).await;
        let _ = raft::execute(&world, server, Command::EndSessions(vec![(server, session)])).await;
        if closed.iter().all(Result::is_ok) && !world.process(server).has_unreported_crash() {
            world.disk(server).is_marked_unsynced = false;
            world.reach(Milestone::CleanShutdown);
        }
        spawn(OUTSIDE, async move { kill(&world, server) });
    });
}

async fn tick(world: Rc<World>, server: NodeId) {
    sleep(within(0..TICK)).await;
    loop {
        world.process(server).buckets.values().for_each(|running| drop(running.mailbox.unbounded_send(Input::Tick)));
        sleep(TICK).await;
    }
}

async fn keep_session(world: Rc<World>, server: NodeId) {
    while !world.process(server).is_leaving {
        let registration = Registration {
            server,
            directory_id: world.disk(server).serial.to_string(),
            format_version: FormatLevel::NEWEST,
            may_have_lost_writes: world.process(server).has_unreported_crash(),
            attempt: now() + 1,
            ..Registration::default()
        };
        let Ok(Outcome::Session(session)) = raft::execute(&world, server, Command::Register(registration)).await else {
            sleep(150).await;
            continue;
        };
        world.process(server).has_registered = true;
        world.process(server).lease = Lease { session, until: None };
        network::break_streams_to_leaders(&world, server);
        send_heartbeats(&world, server, session).await;
        world.process(server).lease = Lease::default();
    }
}

/// Returns when the coordinator says that the session is over.
async fn send_heartbeats(world: &Rc<World>, server: NodeId, session: SessionId) {
    let mut told_epoch = None;
    for number in 1.. {
        let (sent_at, shared) = (instant(), world.clone());
        let has_news = std::mem::take(&mut world.process(server).has_news) || told_epoch.is_none();
        let reports = if has_news { Vec::from_iter(world.process(server).reports.clone()) } else { Vec::new() };
        let heartbeat = async move {
            let coordinator = &mut *shared.coordinator.borrow_mut();
            let office = coordinator.office.as_mut().ok_or_else(|| error!(NotCoordinator, "the office is vacant"))?;
            let (wanted_lease, news) = (shared.setup.wanted_lease, News { replicas: reports, ..News::default() });
            let heartbeat = Heartbeat { server, session, number, wanted_lease, time_ms: None, news };
            let lease = office.on_heartbeat(&coordinator.cluster, heartbeat, instant())?;
            coordinator.cluster.check_session(server, session)?;
            let expiry = coordinator.cluster.tables.values().next().map(|entry| &entry.expiry);
            let retired_at =
                expiry.filter(|expiry| expiry.retired.contains_key(YESTERDAY)).map(|expiry| expiry.lake_snapshot);
            let mut routes = Routes { retired_at, ..Routes::default() };
            for id in SERVERS {
                routes.live[id as usize] = coordinator
                    .cluster
                    .servers
                    .get(&id)
                    .filter(|entry| !entry.shutting_down)
                    .and_then(|entry| entry.session);
            }
            Ok((office.epoch, lease, routes))
        };
        match call(world, (server, COORDINATOR), 400, heartbeat).await {
            Ok((epoch, lease, routes)) => {
                told_epoch = Some(epoch).filter(|epoch| has_news || told_epoch == Some(*epoch));
                let (bell, rung) = oneshot::channel();
                let is_quiet = {
                    let mut process = world.process(server);
                    process.lease.renew(sent_at, lease);
                    process.routes = routes;
                    process.bell = Some(bell);
                    !process.has_news && told_epoch.is_some()
                };
                if is_quiet {
                    timeout(HEARTBEAT.min(lease.as_millis() as Millis / 2), rung).await;
                }
            }
            Err(error) if error.code == ErrorCode::UnknownSession => return,
            Err(_) => told_epoch = None,
        }
    }
}

/// Whom the coordinator means to reach, and in which of its epochs.
#[derive(Clone, Copy)]
pub struct Addressee {
    pub server: NodeId,
    pub session: SessionId,
    pub epoch: CoordinatorEpoch,
}

/// A call from the coordinator, which the server lets in only if it is meant for it.
pub async fn control<T: 'static, F: Future<Output = Result<T>>>(
    world: &Rc<World>,
    Addressee { server, session, epoch }: Addressee,
    work: impl FnOnce(Rc<World>) -> F + 'static,
) -> Result<T> {
    let shared = world.clone();
    let admitted = async move {
        if shared.process(server).lease.session != session {
            bail!(UnknownSession, "this is another session");
        }
        if epoch > shared.process(server).ledger.coordinator_epoch {
            jobs::record(&shared, server, Line::Coordinator(epoch)).await;
        }
        if shared.process(server).is_closing {
            bail!(Unavailable, "the server is shutting down");
        }
        fencing::check_coordinator(shared.process(server).ledger.coordinator_epoch, epoch)?;
        work(shared).await
    };
    call(world, (COORDINATOR, server), 1500, admitted).await
}

pub async fn describe(world: &Rc<World>, to: Addressee, damage: Damage) -> Result<Vec<(BucketId, Description)>> {
    let Addressee { server, epoch, .. } = to;
    control(world, to, async move |world| {
        let (entries, mut deleted) = (world.process(server).ledger.replicas.clone(), Vec::new());
        for (id, entry) in entries.into_iter().filter(|(id, _)| world.running(server, *id).is_none()) {
            match entry.describe_deleted() {
                Some(description) => deleted.push((id, description)),
                None => bucket::start_if_absent(&world, server, id, false),
            }
        }
        let ids = Vec::from_iter(world.process(server).buckets.keys().copied());
        let describe = async |id| match world.ask(server, id, Request::Describe(epoch, damage)).await? {
            Answer::Description(description) => Ok::<_, tabletd_format::model::Error>((id, *description)),
            _ => unreachable!("it is a description"),
        };
        Ok([try_join_all(ids.into_iter().map(describe)).await?, deleted].concat())
    })
    .await
}
