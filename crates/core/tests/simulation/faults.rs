//! What goes wrong, to whom, and for how long.

use std::rc::Rc;

use futures::FutureExt;
use futures::channel::oneshot;
use tabletd_core::cluster::Command;
use tabletd_core::replica::{Input, SyncPolicy};
use tabletd_format::model::{NodeId, TableChange, TableOptions};

use crate::network::{break_streams, call};
use crate::observer::Milestone;
use crate::runtime::{
    self, COORDINATOR, Millis, OUTSIDE, SERVERS, any_server, now, percent, pick, sleep, spawn, spawn_at, timeout,
    within,
};
use crate::table::Shape;
use crate::weather::Weather;
use crate::world::World;
use crate::{coordinator, raft, server};

macro_rules! faults {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Fault { $($(#[$doc])* $name),* }

        const FAULTS: &[Fault] = &[$(Fault::$name),*];
    };
}

faults! {
    Kill,
    PowerCut,
    Blackout,
    Shutdown,
    Pause,
    Wipe,
    FailedSync,
    LogRot,
    RowsRot,
    SnapshotRot,
    RowsStop,
    ShortOfFiles,
    CancelledPromotion,
    Isolation,
    /// An isolation in which the server's port refuses, as if it had crashed.
    Firewall,
    ConnectionsReset,
    CutFromCoordinator,
    CutFromPeers,
    CutOneWay,
    CoordinatorUnreachable,
    CoordinatorPause,
    CoordinatorChange,
    Backup,
    Restore,
    /// A restore after the loss of every server too.
    Disaster,
    /// An operator does not wait for a leaderless bucket's replicas.
    HastyElection,
    /// Every complete replica dies, and an operator elects another before they return.
    Desertion,
    Drain,
    ReplicaCount,
    WeatherChange,
}

/// Right after one of these, a fault finds the most unfinished work.
const MOMENTS: &[Milestone] = {
    use Milestone::*;
    &[
        Appended,
        Appended,
        Appended,
        Leading,
        Election,
        IsrShrunk,
        IsrGrown,
        Cut,
        Reset,
        Salvaged,
        SnapshotCommitted,
        Tiered,
    ]
};

/// How far the faults so far may have left the bucket beyond its own help.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Harm {
    #[default]
    None,
    NeedsOperator,
    /// Every copy of some rows may be gone.
    Hopeless,
}

pub struct Nemesis {
    world: Rc<World>,
    /// Each schedule has only some kinds, so that those meet often.
    kinds: Vec<Fault>,
    ends_at: Millis,
    pub harm: Harm,
    has_destroyed_a_log: bool,
}

impl Nemesis {
    pub fn new(world: Rc<World>, ends_at: Millis) -> Self {
        let mut kinds = Vec::from_iter((0..within(2..7)).map(|_| pick(FAULTS)));
        // Leaders must change often for anything else to matter.
        kinds.extend((0..within(0..3)).map(|_| pick(&[Fault::Kill, Fault::RowsStop, Fault::PowerCut])));
        Self { world, kinds, ends_at, harm: Harm::None, has_destroyed_a_log: false }
    }

    pub async fn run(&mut self) {
        self.world.note(|| format!("FAULTS {:?}", self.kinds));
        Weather::random().set();
        // One fault may last throughout.
        if percent(30) {
            let victim = self.world.serving().1.standby.filter(|_| percent(50)).unwrap_or_else(any_server);
            self.inflict(
                pick(&[Fault::CutFromPeers, Fault::CutFromPeers, Fault::CutOneWay, Fault::Kill]),
                victim,
                self.ends_at.saturating_sub(now()),
            );
        }
        let (longest_pause, ambushes) = (pick(&[600, 1500, 2500]), pick(&[0, 50, 100]));
        loop {
            let pause = within(0..longest_pause);
            if now() + pause >= self.ends_at {
                break;
            }
            if percent(ambushes) {
                sleep(pause / 4).await;
                let (ambush, sprung) = oneshot::channel();
                self.world.observer.borrow_mut().ambush = Some((pick(MOMENTS), ambush));
                timeout(pause - pause / 4, sprung).await;
                sleep(within(0..12)).await;
            } else {
                sleep(pause).await;
            }
            let leader = self.world.serving().1.leader;
            let victim = leader.filter(|_| percent(60)).unwrap_or_else(any_server);
            self.inflict(pick(&self.kinds), victim, within(1..pick(&[200, 200, 2000, 4000])));
        }
        runtime::sleep_until(self.ends_at).await;
        // Often the last blow, when the replicas are furthest apart.
        if percent(if self.kinds.contains(&Fault::Restore) { 60 } else { 10 }) {
            self.inflict(Fault::Restore, any_server(), 1);
        }
        Weather::default().set();
    }

    /// No operator can help a retiring table, since its two buckets and its lake share one history. So it loses at
    /// most one log of three.
    fn may_destroy_a_log(&mut self) -> bool {
        let is_first = !std::mem::replace(&mut self.has_destroyed_a_log, true);
        if self.world.setup.shape != Shape::Retiring {
            self.harm = if self.harm == Harm::None { Harm::NeedsOperator } else { self.harm };
            return true;
        }
        is_first
            && self.world.setup.sync == SyncPolicy::Always
            && self.world.cluster().buckets.values().all(|bucket| bucket.state.isr.len() == 3)
    }

    fn inflict(&mut self, fault: Fault, victim: NodeId, duration: Millis) {
        let (world, until) = (&self.world.clone(), self.ends_at.min(now() + duration));
        world.note(|| format!("FAULT {fault:?}, server {victim}, until {until}"));
        let (id, is_retiring) = (world.serving().0, world.setup.shape == Shape::Retiring);
        let files = world.disk(victim).buckets.get(&id).cloned().unwrap_or_default();
        match fault {
            Fault::Kill => server::kill(world, victim),
            Fault::PowerCut => self.cut_power(victim),
            Fault::Blackout => SERVERS.for_each(|id| self.cut_power(id)),
            Fault::Shutdown => server::shut_down(world, victim),
            Fault::Pause => runtime::pause(victim),
            Fault::Wipe if self.may_destroy_a_log() => server::wipe(world, victim),
            Fault::FailedSync if self.may_destroy_a_log() => files.log.fail_next_sync(),
            // Only where the ledger vouches for the batch: rot in the very last one would pass for a torn write.
            Fault::LogRot if self.may_destroy_a_log() => {
                let vouched_end = world.disk(victim).ledger.replicas.get(&id).map_or(0, |entry| entry.high_watermark);
                if vouched_end > 0 {
                    files.log.rot(vouched_end - 1 - within(0..vouched_end.min(12)));
                }
            }
            Fault::RowsRot => files.rows.borrow_mut().is_rotten = true,
            Fault::SnapshotRot if !is_retiring => {
                if let Some((_, newest)) = world.snapshots.borrow_mut().last_mut() {
                    newest.is_rotten = true;
                    self.harm = Harm::Hopeless;
                }
            }
            Fault::RowsStop => files.rows.borrow_mut().is_stopped = true,
            Fault::ShortOfFiles if world.is_running(victim) => _ = world.tell(victim, id, Input::YieldRows),
            Fault::CancelledPromotion if world.is_running(victim) => {
                let epoch = world.serving().1.leader_epoch;
                world.tell(victim, id, Input::CancelPromotion(epoch));
            }
            Fault::Isolation => cut(world, victim, COORDINATOR..SERVERS.end, until),
            Fault::Firewall => {
                world.refusing_until.borrow_mut()[victim as usize] = until;
                cut(world, victim, COORDINATOR..SERVERS.end, until);
            }
            Fault::ConnectionsReset => break_streams(world, victim),
            Fault::CutFromCoordinator => cut(world, victim, [COORDINATOR], until),
            Fault::CutFromPeers => cut(world, victim, SERVERS, until),
            Fault::CoordinatorUnreachable => cut(world, COORDINATOR, SERVERS, until),
            Fault::CutOneWay => {
                let is_outward = percent(50);
                for other in (COORDINATOR..SERVERS.end).filter(|_| percent(50)) {
                    let (from, to) = if is_outward { (victim, other) } else { (other, victim) };
                    world.cut_until.borrow_mut()[from as usize][to as usize] = until;
                }
            }
            Fault::CoordinatorPause => runtime::pause(COORDINATOR),
            Fault::CoordinatorChange => {
                coordinator::replace(world, duration / 4);
                world.reach(Milestone::CoordinatorChanged);
            }
            Fault::Backup => coordinator::back_up(world),
            Fault::Restore if !is_retiring => coordinator::restore(world, false, duration / 4),
            Fault::Disaster if !is_retiring && self.may_destroy_a_log() => {
                SERVERS.for_each(|id| server::wipe(world, id));
                coordinator::restore(world, true, duration / 4);
            }
            Fault::HastyElection if !is_retiring && self.may_destroy_a_log() => {
                spawn(OUTSIDE, force_election(world.clone()))
            }
            Fault::Desertion if !is_retiring && self.may_destroy_a_log() => desert(world, self.ends_at),
            Fault::Drain => {
                let draining =
                    SERVERS.into_iter().find(|id| world.cluster().servers.get(id).is_some_and(|entry| entry.draining));
                order(world, Command::Drain { server: draining.unwrap_or(victim), cancel: draining.is_some() });
            }
            Fault::ReplicaCount if !is_retiring => order(world, set_replicas(world, pick(&[1, 2, 2, 3]))),
            Fault::WeatherChange => Weather::random().set(),
            // This table or this moment does not allow it.
            _ => {}
        }
        let struck = match fault {
            Fault::Blackout | Fault::Disaster => SERVERS,
            Fault::Kill | Fault::PowerCut | Fault::Shutdown | Fault::Pause | Fault::Wipe => victim..victim + 1,
            Fault::CoordinatorPause => COORDINATOR..COORDINATOR + 1,
            _ => return,
        };
        for party in struck {
            let world = world.clone();
            spawn_at(OUTSIDE, until, async move { relieve(&world, party) });
        }
    }

    fn cut_power(&mut self, victim: NodeId) {
        if self.world.setup.sync == SyncPolicy::Always || self.may_destroy_a_log() {
            server::cut_power(&self.world, victim)
        } else {
            server::kill(&self.world, victim)
        }
    }
}

/// One replica falls behind first.
fn desert(world: &Rc<World>, ends_at: Millis) {
    let (world, behind) = (world.clone(), world.serving().1.replicas.last().copied().unwrap());
    spawn(
        OUTSIDE,
        timeout(ends_at.saturating_sub(now()), async move {
            server::kill(&world, behind);
            sleep(within(0..2500)).await;
            SERVERS.filter(|id| world.serving().1.counts_on(*id)).for_each(|id| server::kill(&world, id));
            relieve(&world, behind);
            sleep(1900).await;
            force_election(world.clone()).await;
            sleep(within(0..500)).await;
            SERVERS.for_each(|id| relieve(&world, id));
        })
        .map(drop),
    );
}

pub fn cut(world: &World, one: NodeId, others: impl IntoIterator<Item = NodeId>, until: Millis) {
    let mut cut_until = world.cut_until.borrow_mut();
    for other in others {
        for (from, to) in [(one, other), (other, one)] {
            cut_until[from as usize][to as usize] = until.max(cut_until[from as usize][to as usize]);
        }
    }
}

pub fn relieve(world: &Rc<World>, party: NodeId) {
    runtime::resume(party);
    if party != COORDINATOR {
        server::start(world, party);
    }
}

pub fn set_replicas(world: &World, count: u32) -> Command {
    let mut change = TableChange::default();
    change.options.set.insert(TableOptions::REPLICATION_FACTOR.into(), count.to_string());
    if world.setup.needs_all_in_sync {
        change.options.set.insert(TableOptions::MIN_IN_SYNC.into(), pick(&[1, count]).to_string());
    }
    Command::AlterTable { path: world.setup.shape.table().path.clone(), change, now_ms: runtime::wall_ms() }
}

/// An operator's command, which may not get through.
pub fn order(world: &Rc<World>, command: Command) {
    let world = world.clone();
    spawn(OUTSIDE, async move { drop(raft::execute(&world, OUTSIDE, command).await) });
}

pub async fn force_election(world: Rc<World>) {
    let outcome = call(&world, (OUTSIDE, COORDINATOR), 3000, coordinator::force_election(world.clone())).await;
    world.note(|| format!("OPERATOR {outcome:?}"));
}
