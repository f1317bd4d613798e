//! Drives the production coordinator rules, as the `Coordinator` actor and its links and chores do.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use futures::StreamExt;
use futures::channel::mpsc;
use futures::future::join_all;
use tabletd_core::cluster::logs::{self, Survey};
use tabletd_core::cluster::orders::{Call, Orders, Receipt};
use tabletd_core::cluster::retirement::{self, Adoption, Step};
use tabletd_core::cluster::{ClusterState, Command, Office};
use tabletd_core::control::Damage;
use tabletd_core::replica::{Acks, Answer, Content, Request, Sequences, Write};
use tabletd_format::model::{BucketId, ErrorCode, NodeId, Result, SessionId, error};

use crate::observer::Milestone;
use crate::runtime::{
    self, COORDINATOR, Millis, SERVERS, instant, now, percent, sleep, spawn, spawn_at, timeout, within,
};
use crate::server::{self, Addressee, control};
use crate::store::{Memory, Unmetered};
use crate::weather::{transit_time, work_time};
use crate::world::World;
use crate::{archive, bucket, raft};

const TICK: Millis = 250;

/// Another coordinator takes over after the vacancy. The commands in flight survive, or none of them does.
pub fn replace(world: &Rc<World>, vacancy: Millis) {
    runtime::kill(COORDINATOR);
    let mut coordinator = world.coordinator.borrow_mut();
    coordinator.office = None;
    coordinator.raft_term += u32::from(percent(50));
    spawn_at(COORDINATOR, now() + vacancy, hold_office(world.clone()));
}

pub fn back_up(world: &World) {
    let mut coordinator = world.coordinator.borrow_mut();
    coordinator.backup = Some(coordinator.cluster.clone());
}

/// Every coordinator has been lost. A new one starts from the last backup, and the snapshots that it finds.
pub fn restore(world: &Rc<World>, are_servers_lost: bool, vacancy: Millis) {
    replace(world, vacancy);
    let mut snapshots = HashMap::<_, Vec<_>>::new();
    for (id, stored) in world.snapshots.borrow().iter() {
        let found = snapshots.entry(*id).or_default();
        found.push(stored.snapshot);
        found.sort_by_key(|snapshot| (snapshot.id, snapshot.leader_epoch));
    }
    let mut coordinator = world.coordinator.borrow_mut();
    coordinator.raft_term += 1;
    let mut backup = coordinator.backup.clone().unwrap();
    for (id, bucket) in backup.buckets.clone().iter().filter(|_| are_servers_lost) {
        archive::recover(world, *id, &bucket.state).into_iter().for_each(|found| backup.note_recovered(*id, found));
    }
    coordinator.cluster = backup.restored(coordinator.cluster.generation + 1, are_servers_lost, snapshots);
}

struct Link {
    to: Addressee,
    orders: RefCell<Orders>,
}

async fn hold_office(world: Rc<World>) {
    while raft::propose(&world, Command::Activate).await.is_err() {}
    let (changes, mut changed) = mpsc::unbounded();
    {
        let mut coordinator = world.coordinator.borrow_mut();
        coordinator.office = Some(Office::take(&coordinator.cluster, world.setup.policy, instant()));
        coordinator.changes = Some(changes);
    }
    spawn(COORDINATOR, do_chores(world.clone()));
    spawn(COORDINATOR, archive::keep_collecting(world.clone()));
    let (mut links, mut ticks_at) = (BTreeMap::<SessionId, Rc<Link>>::new(), now());
    loop {
        with_office(&world, |office, cluster| office.on_state(cluster, instant()));
        links.retain(|session, link| world.cluster().session(link.to.server) == Some(*session));
        for to in SERVERS.filter_map(|server| addressee(&world, server)) {
            let link = links.entry(to.session).or_insert_with(|| {
                let link = Rc::new(Link { to, orders: RefCell::new(Orders::new(to.server)) });
                spawn(COORDINATOR, learn_replicas(world.clone(), link.clone()));
                link
            });
            send_due(&world, link);
        }
        loop {
            if now() >= ticks_at {
                ticks_at = now() + TICK;
                if let Some(end_sessions) = with_office(&world, |office, _| office.on_tick(instant())) {
                    drop(raft::propose(&world, end_sessions));
                }
                for (server, session) in with_office(&world, |office, _| office.take_dials(instant())) {
                    spawn(COORDINATOR, dial(world.clone(), server, session));
                }
            }
            plan(&world);
            if timeout(ticks_at - now(), changed.next()).await.is_some() {
                break;
            }
        }
    }
}

/// A server that is down may refuse, or its host may be gone too.
async fn dial(world: Rc<World>, server: NodeId, session: SessionId) {
    let is_refusing =
        now() < world.refusing_until.borrow()[server as usize] || (!world.is_running(server) && percent(70));
    sleep(transit_time()).await;
    if is_refusing {
        world.reach(Milestone::PortRefused);
        with_office(&world, |office, _| office.on_refusal(session));
    }
}

fn with_office<T>(world: &World, act: impl FnOnce(&mut Office, &ClusterState) -> T) -> T {
    let coordinator = &mut *world.coordinator.borrow_mut();
    act(coordinator.office.as_mut().expect("its tasks die with the office"), &coordinator.cluster)
}

fn plan(world: &Rc<World>) {
    if let Some(command) = with_office(world, |office, cluster| office.plan(cluster, instant())) {
        let world = world.clone();
        spawn(COORDINATOR, async move {
            let _ = raft::propose(&world, command).await;
            with_office(&world, |office, _| office.on_plan_settled());
            plan(&world);
        });
    }
}

fn addressee(world: &World, server: NodeId) -> Option<Addressee> {
    let cluster = world.cluster();
    Some(Addressee { server, session: cluster.session(server)?, epoch: cluster.coordinator_epoch })
}

fn is_current(world: &World, link: &Link) -> bool {
    world.cluster().session(link.to.server) == Some(link.to.session)
}

async fn learn_replicas(world: Rc<World>, link: Rc<Link>) {
    while is_current(&world, &link) {
        if let Ok(replicas) = server::describe(&world, link.to, Damage::Mention).await {
            link.orders.borrow_mut().on_described(&replicas);
            return send_due(&world, &link);
        }
        sleep(100).await;
    }
}

fn send_due(world: &Rc<World>, link: &Rc<Link>) {
    if !is_current(world, link) {
        return;
    }
    let cluster = world.cluster();
    for call in link.orders.borrow_mut().due(&cluster) {
        let order = |id: &BucketId| {
            Request::Order(cluster.tables[&id.table].table.clone(), Box::new(cluster.buckets[id].state.clone()))
        };
        let requests = match &call {
            Call::Order(orders) | Call::StepDown(orders) => orders.iter().map(|(id, _)| (*id, order(id))).collect(),
            Call::Stop(stops) => stops.iter().map(|(id, stop)| (*id, Request::Stop(*stop))).collect(),
        };
        spawn(COORDINATOR, make_call(world.clone(), link.clone(), call, requests));
    }
}

async fn make_call(world: Rc<World>, link: Rc<Link>, call: Call, requests: Vec<(BucketId, Request<Memory>)>) {
    let server = link.to.server;
    let done = control(&world, link.to, async move |world| {
        let obeyed = join_all(requests.into_iter().map(|(id, request)| obey(&world, server, id, request))).await;
        Ok(BTreeSet::from_iter(obeyed.into_iter().flatten()))
    });
    let done = done.await.unwrap_or_default();
    let Receipt { stepped_down, failed } = link.orders.borrow_mut().on_answer(call, &done);
    if !stepped_down.is_empty() {
        with_office(&world, |office, _| office.on_stepped_down(stepped_down));
        plan(&world);
    }
    if let Some(failed) = failed {
        sleep(within(10..300)).await;
        link.orders.borrow_mut().retry(failed);
    }
    send_due(&world, &link);
}

/// On the server. The wait before a promotion is the supervisor's queue.
async fn obey(world: &Rc<World>, server: NodeId, id: BucketId, request: Request<Memory>) -> Result<BucketId> {
    let epoch = if let Request::Order(_, order) = &request { order.leader_epoch } else { Default::default() };
    bucket::start_if_absent(world, server, id, false);
    if let Answer::Lane(Some(_)) = world.ask(server, id, request).await? {
        sleep(work_time()).await;
        world.ask(server, id, Request::Promote(epoch)).await?;
    }
    Ok(id)
}

/// What the live servers have on disk, and whether all of them have said.
async fn survey(world: &Rc<World>, damage: Damage) -> (Survey, bool) {
    let servers = Vec::from_iter(SERVERS.filter_map(|server| addressee(world, server)));
    let replies = join_all(servers.iter().map(|to| server::describe(world, *to, damage))).await;
    let (mut survey, is_complete) = (Survey::new(), replies.iter().all(Result::is_ok));
    for (to, replicas) in servers.iter().zip(replies) {
        for (id, description) in replicas.into_iter().flatten() {
            survey.entry(id).or_default().insert(to.server, description.into());
        }
    }
    (survey, is_complete)
}

async fn do_chores(world: Rc<World>) {
    loop {
        sleep(2 * TICK).await;
        if world.cluster().buckets.values().any(|bucket| bucket.awaits_logs()) {
            let cluster = world.cluster().clone();
            if let Some(choices) = logs::safe_choices(&cluster, &survey(&world, Damage::Mention).await.0) {
                let _ = raft::propose(&world, choices).await;
            }
        }
        while retirement::frozen_partitions(&world.cluster()).next().is_some() && retire(&world).await.is_ok() {}
    }
}

async fn ask_leader(world: &Rc<World>, id: BucketId, request: Request<Memory>) -> Result<Answer<Memory>> {
    let leader = world.cluster().buckets.get(&id).and_then(|bucket| bucket.state.leader);
    let to = leader
        .and_then(|leader| addressee(world, leader))
        .ok_or_else(|| error!(NotLeaderOrFollower, "nobody leads"))?;
    control(world, to, async move |world| world.ask(to.server, id, request).await).await
}

async fn retire(world: &Rc<World>) -> Result<()> {
    let (id, cluster) = (world.data_bucket.get(), world.cluster().clone());
    let Answer::Frozen(frozen) = ask_leader(world, id, Request::Freeze).await? else { unreachable!("it is frozen") };
    let step = retirement::next_step(&cluster, id.table, id.partition, vec![frozen], runtime::wall_ms());
    let Step { adoptions, command } = step.ok_or_else(|| error!(Unavailable, "the lake has yet to catch up"))?;
    for Adoption { heir, original, writers } in adoptions {
        let adopt = async |writer| {
            let content = Content::Adopt(original.clone(), writer);
            let write = Write { content, acks: Acks::All, sequences: Sequences::Sparse, permit: Unmetered };
            match ask_leader(world, heir, Request::Write(Box::new(write))).await {
                Err(error) if error.code != ErrorCode::OutOfOrderSequence => Err(error),
                _ => Ok(()),
            }
        };
        // One after the other, as a single call has them in order.
        for writer in writers {
            adopt(writer).await?;
        }
        world.reach(Milestone::WriterAdopted);
    }
    let is_last = matches!(command, Command::FinishRetirement { .. });
    raft::propose(world, command).await?;
    if is_last {
        world.reach(Milestone::Retired);
    }
    Ok(())
}

/// What `tabletd elect --accept-data-loss` has the coordinator do. It gives what the operator is told.
pub async fn force_election(world: Rc<World>) -> Result<String> {
    let (id, cluster) = (world.data_bucket.get(), world.cluster().clone());
    if cluster.buckets.get(&id).is_none_or(|bucket| bucket.state.leader.is_some()) {
        return Ok("there is a leader".into());
    }
    let (mut survey, is_complete) = survey(&world, Damage::Survey).await;
    if !is_complete {
        return Err(error!(Unavailable, "a server has not shown its logs"));
    }
    let state = &cluster.buckets[&id].state;
    let snapshot_end = state.snapshots.last().map_or(0, |snapshot| snapshot.offset);
    let reports = survey.remove(&id).unwrap_or_default();
    let archive = archive::recover(&world, id, logs::last_order(&cluster.buckets[&id], &reports));
    let (command, outcome) = logs::forced_choice(&cluster, id, &reports, logs::Stored { snapshot_end, archive })?;
    raft::propose(&world, Command::Buckets(vec![(id, state.bucket_epoch, command)])).await?;
    back_up(&world);
    Ok(outcome)
}
