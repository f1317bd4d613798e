//! One seed's run: found a cluster, batter it, leave it in peace, and see that it recovers.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use futures::future::join_all;
use futures::{FutureExt, join};
use tabletd_core::cluster::Command;
use tabletd_core::log::LogOps;
use tabletd_core::replica::Sequences;
use tabletd_core::replica::ledger::Entry;
use tabletd_format::model::{BucketEpoch, BucketId, HISTORICAL, ReplicaStatus, TableOptions};
use tabletd_format::record::WriterSequence;

use crate::clients::{self, Mood};
use crate::faults::{self, Harm, Nemesis};
use crate::history::{Violation, show};
use crate::observer::{Observer, describe};
use crate::requests::{self, Batch};
use crate::runtime::{self, Millis, OUTSIDE, SERVERS, now, percent, pick, sleep, spawn, timeout, wall_ms, within};
use crate::table::{KEYS, Shape, YESTERDAY};
use crate::weather::Weather;
use crate::world::{Setup, World};
use crate::{coordinator, lake, raft, server};

const FAULTS_LAST: Millis = 6000;
const RECOVERY_LIMIT: Millis = 30_000;
/// How long an operator leaves a harmed bucket without a leader.
const OPERATOR_PATIENCE: Millis = 2500;

/// Runs `play` on a new world until it ends or a promise is broken.
pub fn run_world<F: Future<Output = ()> + 'static>(
    seed: u64,
    trace: Option<Vec<String>>,
    setup: impl FnOnce() -> Setup,
    play: impl FnOnce(Rc<World>) -> F,
) -> Observer {
    runtime::reset(seed);
    Weather::default().set();
    let (world, has_ended) = (World::new(setup(), Observer::new(trace)), Rc::new(Cell::new(false)));
    let ended = has_ended.clone();
    spawn(OUTSIDE, play(world.clone()).map(move |()| ended.set(true)));
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        while !has_ended.get() && world.observer.borrow().violation.is_none() {
            runtime::step();
        }
    }));
    if let Err(panic) = outcome {
        let message =
            panic.downcast_ref::<String>().cloned().or(panic.downcast_ref::<&str>().map(|text| text.to_string()));
        world.observer.borrow_mut().judge(OUTSIDE, Err((Violation::Panic, message.unwrap_or_default())));
    }
    runtime::reset(0);
    // A replica's callers and streams point back at the world.
    SERVERS.for_each(|id| drop(world.server(id).process.take()));
    world.observer.replace(Observer::new(None))
}

pub fn run(seed: u64, trace: Option<Vec<String>>) -> Observer {
    run_world(seed, trace, Setup::random, async |world| {
        found(&world).await;
        let mut nemesis = Nemesis::new(world.clone(), now() + FAULTS_LAST);
        let clients = join_all(start_clients(&world)).shared();
        spawn(OUTSIDE, clients.clone().map(drop));
        nemesis.run().await;
        recover(&world, nemesis.harm, clients.map(drop)).await;
    })
}

/// Starts the nodes and creates the table.
pub async fn found(world: &Rc<World>) {
    let setup = &world.setup;
    world.note(|| format!("{setup:?}"));
    coordinator::replace(world, 0);
    sleep(10).await;
    SERVERS.for_each(|id| server::start(world, id));
    while SERVERS.into_iter().any(|id| world.process(id).lease.until.is_none()) {
        sleep(20).await;
    }
    let mut options = vec![
        (TableOptions::REPLICATION_FACTOR, setup.replicas.to_string()),
        ("table.log.ttl", format!("{}ms", setup.log_ttl)),
    ];
    options.extend(setup.needs_all_in_sync.then(|| (TableOptions::MIN_IN_SYNC, setup.replicas.to_string())));
    options.extend((setup.shape != Shape::Log).then(|| (TableOptions::STANDBY, setup.has_standby.to_string())));
    let (path, descriptor) = (setup.shape.table().path.clone(), setup.shape.descriptor(&options));
    raft::propose(
        world,
        Command::CreateTable { path: path.clone(), descriptor, if_not_exists: false, now_ms: wall_ms() },
    )
    .await
    .unwrap();
    if setup.shape == Shape::Retiring {
        raft::propose(world, Command::CreatePartition { path, name: YESTERDAY.into(), if_not_exists: false })
            .await
            .unwrap();
    }
    let (table, entry) = world.cluster().tables.iter().next().map(|(id, entry)| (*id, entry.clone())).unwrap();
    let bucket =
        |name| entry.partitions.get(name).map(|partition| BucketId { table, partition: *partition, bucket: 0 });
    world.data_bucket.set(bucket(YESTERDAY).unwrap_or(BucketId { table, partition: 0, bucket: 0 }));
    world.historical_bucket.set(bucket(HISTORICAL));
    coordinator::back_up(world);
    if setup.shape.has_lake() {
        spawn(OUTSIDE, lake::keep_tiering(world.clone(), pick(&[600, 2000])));
    }
    sleep(100).await;
}

fn start_clients(world: &Rc<World>) -> Vec<futures::future::LocalBoxFuture<'static, ()>> {
    // Writers that fall silent leave logs as the faults have made them.
    let until = now() + if percent(50) { FAULTS_LAST } else { within(0..FAULTS_LAST) };
    let mood = || Mood { longest_pause: pick(&[300, 800, 1500]), until };
    let mut clients = vec![clients::write_sparsely(world.clone(), 1, mood()).boxed_local()];
    if percent(60) {
        clients.push(clients::pipeline(world.clone(), 100, mood()).boxed_local());
    }
    if world.setup.shape != Shape::Log {
        clients.push(clients::read(world.clone(), Mood { until: now() + FAULTS_LAST, ..mood() }).boxed_local());
    }
    if world.setup.shape == Shape::Retiring {
        let (world, path) = (world.clone(), world.setup.shape.table().path.clone());
        clients.push(Box::pin(async move {
            sleep(within(0..FAULTS_LAST / 2)).await;
            let retire = Command::RetirePartition { path, name: YESTERDAY.into(), now_ms: wall_ms() };
            while raft::execute(&world, OUTSIDE, retire.clone()).await.is_err() {}
        }));
    }
    clients
}

async fn recover(world: &Rc<World>, harm: Harm, clients: impl Future<Output = ()>) {
    let (unmet, is_done) = (Cell::new("a client is unanswered"), Cell::new(false));
    let converge = async {
        clients.await;
        serve_once_more(world).await;
        while let Some(what) = shortcoming(world) {
            unmet.set(what);
            sleep(200).await;
        }
        check_everything(world);
        is_done.set(true);
    };
    let operate = async {
        let mut led_at = now();
        while !is_done.get() {
            SERVERS.for_each(|id| faults::relieve(world, id));
            let (id, leader) = (world.serving().0, world.serving().1.leader);
            if leader
                .and_then(|leader| world.running(leader, id))
                .is_some_and(|running| running.replica.borrow().is_leading())
            {
                led_at = now();
            } else if (harm > Harm::None || is_restore_in_doubt(world, id))
                && leader.is_none()
                && now() > led_at + OPERATOR_PATIENCE
            {
                faults::force_election(world.clone()).await;
            }
            sleep(200).await;
        }
    };
    let limit = if harm == Harm::Hopeless { RECOVERY_LIMIT / 4 } else { RECOVERY_LIMIT };
    if timeout(limit, async { join!(converge, operate) }).await.is_none() && harm < Harm::Hopeless {
        let detail = format!(
            "{}: {:?}",
            unmet.get(),
            Vec::from_iter(world.cluster().buckets.values().map(|bucket| describe(bucket)))
        );
        world.observer.borrow_mut().judge(OUTSIDE, Err((Violation::NoRecovery, detail)));
    }
}

/// The cases in which `docs/restore.md` sends the operator to `elect`, though every server has returned.
fn is_restore_in_doubt(world: &World, id: BucketId) -> bool {
    let entry_on = |server| world.disk(server).ledger.replicas.get(&id).cloned();
    let newest =
        SERVERS.filter_map(entry_on).max_by_key(|entry| (entry.order.bucket_epoch, entry.deleted_at_ms.is_none()));
    !world.cluster().buckets[&id].has_orders()
        && newest.is_some_and(|Entry { order, deleted_at_ms, .. }| {
            deleted_at_ms.is_some()
                || world.serving().1.forced_epoch > Some(order.leader_epoch)
                || !SERVERS.into_iter().any(|server| order.counts_on(server))
                || order.replicas.iter().any(|server| entry_on(*server).is_none())
        })
}

/// Every key is read before the last write, which could hide what is wrong with it.
async fn serve_once_more(world: &Rc<World>) {
    let (shape, leader) = (world.setup.shape, || world.serving().1.leader.unwrap_or(SERVERS.start));
    for key in (0..KEYS).filter(|_| shape != Shape::Log) {
        while requests::look_up(world, leader(), key, Vec::new()).await.is_err() {
            sleep(200).await;
        }
    }
    let batch = Batch::new(shape, WriterSequence::new(0, 0), Sequences::Sparse, &[(0, Some("last".into()))]);
    while requests::write(world, leader(), batch.clone()).await.is_err() {
        sleep(200).await;
    }
}

/// What is still missing from a full recovery.
fn shortcoming(world: &World) -> Option<&'static str> {
    let (cluster, mut observer) = (world.cluster(), world.observer.borrow_mut());
    if SERVERS.into_iter().any(|id| !world.is_running(id) || world.process(id).is_leaving) {
        return Some("a server is down");
    }
    if world.historical_bucket.get().is_some() && cluster.buckets.len() > 1 {
        return Some("the partition has not retired");
    }
    for (id, bucket) in &cluster.buckets {
        let state = &bucket.state;
        let (end, lifecycle) = (observer.era(state.leader_epoch).end(*id), state.lifecycle);
        let has_status = |server: Option<_>, status| {
            let report = server.and_then(|server| world.process(server).reports.get(id).cloned());
            report.is_some_and(|report| (report.leader_epoch, report.status) == (state.leader_epoch, status))
        };
        let is_complete = |server: &_| {
            world.running(*server, *id).is_some_and(|running| {
                let replica = running.replica.borrow();
                replica.high_watermark() == end && replica.log().is_some_and(|log| log.end() == end)
            })
        };
        let unmet = [
            (state.step_down || !has_status(state.leader, ReplicaStatus::Leading), "nobody leads"),
            (bucket.target.is_some(), "a move is unfinished"),
            (state.isr.len() < state.replicas.len(), "the ISR is not full"),
            (!state.replicas.iter().all(is_complete), "a replica lacks some of the log"),
            (
                state.standby.is_some() && !has_status(state.standby, ReplicaStatus::StandbyReady),
                "the standby is not ready",
            ),
            (
                world.setup.shape.has_lake()
                    && (lifecycle.tiered_offset < end || lifecycle.retier != BucketEpoch::ZERO),
                "the lake is behind",
            ),
        ];
        if let Some((_, what)) = unmet.into_iter().find(|(holds, _)| *holds) {
            return Some(what);
        }
    }
    None
}

fn check_everything(world: &World) {
    let (cluster, mut observer) = (world.cluster(), world.observer.borrow_mut());
    for (id, bucket) in &cluster.buckets {
        for (server, running) in
            bucket.state.replicas.iter().filter_map(|server| Some((*server, world.running(*server, *id)?)))
        {
            let replica = running.replica.borrow();
            let batches = replica.log().map(|log| log.files.batches_from(0)).unwrap_or_default();
            let check = observer
                .era(bucket.state.leader_epoch)
                .check_agrees(*id, &batches)
                .and(observer.check_rows(*id, &replica));
            observer.judge(server, check);
        }
        let check = crate::archive::check(&world.archives.borrow(), *id, &bucket.state, &mut observer);
        observer.judge(OUTSIDE, check);
    }
    // A row that the table has lost may stay in the lake.
    let (truth, lake) = (observer.eras.last().unwrap().latest_rows(), world.lake.borrow().last().unwrap().rows.clone());
    let may_differ = |row: &Option<_>| row.is_none() && observer.eras.len() > 1;
    if world.setup.shape.has_lake() && truth.iter().zip(&lake).any(|(row, in_lake)| row != in_lake && !may_differ(row))
    {
        observer.judge(
            OUTSIDE,
            Err((Violation::WrongLake, format!("it ends with {:?}, not {:?}", show(&lake), show(&truth)))),
        );
    }
}
