//! What goes wrong, and for how long.
//!
//! Acknowledged records are destroyed, by a wipe or by a power cut under `log.sync=interval`, on
//! only one server at a time: with a minimum of two in sync, that is all that is promised.

use super::checks::Milestone;
use super::schedule::Schedule;
use super::world::{COORDINATOR, Millis, SERVERS, Weather};
use crate::cluster::Command;
use crate::model::NodeId;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    PowerCut,
    Blackout,
    Wipe,
    Shutdown,
    Pause,
    LeaderFailure,
    Isolation,
    CutFromCoordinator,
    CutFromPeers,
    CutOneWay,
    CoordinatorUnreachable,
    CoordinatorPause,
    CoordinatorChange,
    Drain,
    WeatherChange,
}

const FAULTS: [Fault; 16] = {
    use Fault::*;
    [
        Kill,
        PowerCut,
        Blackout,
        Wipe,
        Shutdown,
        Pause,
        LeaderFailure,
        Isolation,
        CutFromCoordinator,
        CutFromPeers,
        CutOneWay,
        CoordinatorUnreachable,
        CoordinatorPause,
        CoordinatorChange,
        Drain,
        WeatherChange,
    ]
};

#[derive(Default)]
pub struct Faults {
    /// Each schedule has only some kinds, so that those meet often.
    kinds: Vec<Fault>,
    next_at: Millis,
    /// When each party is resumed or started again.
    relief_at: [Millis; SERVERS.end as usize],
    /// The server that has lost acknowledged records, until it has them again.
    bereft: Option<NodeId>,
}

impl Schedule {
    pub fn begin_faults(&mut self) {
        let dice = &mut self.world.dice;
        self.faults.kinds = (0..dice.within(3..10)).map(|_| dice.pick(&FAULTS)).collect();
        self.inflict(Fault::WeatherChange);
    }

    pub fn maybe_inflict_fault(&mut self) {
        if self.world.now >= self.faults.next_at {
            self.faults.next_at = self.world.now + self.world.dice.within(0..2200);
            let fault = self.world.dice.pick(&self.faults.kinds);
            self.inflict(fault);
        }
    }

    pub fn end_faults(&mut self) {
        (self.world.weather, self.world.cut_until, self.faults.relief_at) = Default::default();
    }

    pub fn relieve(&mut self) {
        for party in COORDINATOR..SERVERS.end {
            if self.world.now >= self.faults.relief_at[party as usize] {
                self.world.resume(party);
                if party != COORDINATOR && !self.servers[party as usize - 1].running {
                    self.world.observer.note(|| format!("        server {party} starts"));
                    self.servers[party as usize - 1].start(&mut self.world);
                }
            }
        }
    }

    fn inflict(&mut self, fault: Fault) {
        let (leader, dice) = (self.leader(), &mut self.world.dice);
        let victim = leader.filter(|_| dice.percent(50)).unwrap_or_else(|| dice.server());
        let longest = dice.pick(&[400, 4000, 8000]);
        let (duration, now) = (dice.within(1..longest), self.world.now);
        self.world.observer.note(|| format!("{now:>7} FAULT {fault:?}, server {victim}, {duration} ms"));
        let (until, may_lose) = (now + duration, self.may_lose_records(victim));
        let (server, world) = (&mut self.servers[victim as usize - 1], &mut self.world);
        let mut cut = |one: NodeId, other: NodeId| {
            world.cut_until[one as usize][other as usize] = until;
            world.cut_until[other as usize][one as usize] = until;
        };
        match fault {
            Fault::Isolation => (COORDINATOR..SERVERS.end).for_each(|other| cut(victim, other)),
            Fault::CutFromCoordinator => cut(victim, COORDINATOR),
            Fault::CutFromPeers => SERVERS.for_each(|other| cut(victim, other)),
            Fault::CoordinatorUnreachable => SERVERS.for_each(|other| cut(COORDINATOR, other)),
            Fault::CutOneWay => {
                let outward = world.dice.percent(50);
                for other in (COORDINATOR..SERVERS.end).filter(|_| world.dice.percent(50)) {
                    let (from, to) = if outward { (victim, other) } else { (other, victim) };
                    world.cut_until[from as usize][to as usize] = until;
                }
            }
            Fault::Kill => server.kill(world),
            Fault::PowerCut => self.cut_power(victim),
            Fault::Blackout => {
                for id in SERVERS {
                    self.cut_power(id);
                    self.faults.relief_at[id as usize] = now + self.world.dice.within(0..duration);
                }
            }
            Fault::Wipe if may_lose => {
                server.wipe(world);
                world.observer.reach(Milestone::DiskWiped);
                self.faults.bereft = Some(victim);
            }
            Fault::Wipe => server.kill(world),
            Fault::Shutdown if server.running => server.begin_shutdown(world),
            Fault::Shutdown => {}
            Fault::Pause => world.pause(victim),
            Fault::LeaderFailure => server.fail(world),
            Fault::CoordinatorPause => {
                world.pause(COORDINATOR);
                self.faults.relief_at[COORDINATOR as usize] = until;
            }
            Fault::CoordinatorChange => self.coordinator.change_leader(duration / 2, world),
            Fault::Drain => {
                let draining = SERVERS.into_iter().find(|id| self.coordinator.cluster.servers[id].draining);
                let command = Command::Drain { server: draining.unwrap_or(victim), cancel: draining.is_some() };
                self.coordinator.execute(command, world);
            }
            Fault::WeatherChange => {
                let dice = &mut world.dice;
                world.weather = Weather {
                    drops: dice.pick(&[0, 0, 2, 10]),
                    duplicates: dice.pick(&[0, 3, 10]),
                    delays: dice.pick(&[0, 3, 10, 25]),
                    slow_work: dice.pick(&[0, 5, 30]),
                    failed_promotions: dice.pick(&[0, 0, 25]),
                };
            }
        }
        if matches!(fault, Fault::Kill | Fault::PowerCut | Fault::Wipe | Fault::Shutdown | Fault::Pause) {
            self.faults.relief_at[victim as usize] = until;
        }
    }

    fn cut_power(&mut self, id: NodeId) {
        let harmless = self.world.settings.sync_always;
        let allowed = harmless || self.may_lose_records(id);
        let (server, world) = (&mut self.servers[id as usize - 1], &mut self.world);
        if !allowed {
            server.kill(world);
        } else if server.lose_power(world) {
            world.observer.reach(Milestone::TailLost);
            if !harmless {
                self.faults.bereft = Some(id);
            }
        }
    }

    fn may_lose_records(&self, victim: NodeId) -> bool {
        let Some((_, bucket)) = self.coordinator.bucket() else { return false };
        let is_whole_again = |id: NodeId| {
            let session = self.servers[id as usize - 1].session.lease.session;
            self.coordinator.cluster.session(id) == Some(session)
                && !bucket.state.below_min_in_sync()
                && bucket.last_known.is_empty()
        };
        self.faults.bereft.is_none_or(is_whole_again)
            && SERVERS.into_iter().any(|other| other != victim && bucket.state.counts_on(other))
    }
}
