//! One seed's run: found a cluster, batter it, leave it in peace, and see that it recovers.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::checks::{Observer, Violation};
use super::clients::{Client, Habit};
use super::coordinator::Coordinator;
use super::faults::Faults;
use super::messages::Event;
use super::replica::Role;
use super::server::Server;
use super::world::{CLIENTS, COORDINATOR, Envelope, FATE, Millis, SERVERS, World};
use crate::cluster::Command;
use crate::model::{NodeId, Table, TableOptions};

const TICK: Millis = 200;
const FAULTS_BEGIN: Millis = 3 * TICK;
const FAULTS_END: Millis = 90 * TICK;
const RECOVERY_LIMIT: Millis = 40_000;

pub struct Schedule {
    pub world: World,
    pub coordinator: Coordinator,
    pub servers: Vec<Server>,
    pub faults: Faults,
    clients: Vec<Client>,
    recovered: bool,
}

pub fn run(seed: u64, traced: bool) -> Observer {
    let mut observer = Observer::default();
    observer.trace = traced.then(Vec::new);
    let mut schedule = Schedule::new(World::new(seed, observer));
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        while !schedule.recovered && schedule.world.observer.violation.is_none() {
            schedule.step();
        }
    }));
    if outcome.is_err() {
        schedule.world.observer.fail(Violation::Panic, "its message is above".into());
    }
    schedule.world.observer
}

impl Schedule {
    fn new(mut world: World) -> Self {
        let coordinator = Coordinator::start(&mut world);
        let servers = SERVERS.map(|id| Server { id, ..Server::default() }).collect();
        let habits = [Habit::Pipelines, Habit::WritesSparsely, Habit::Reads, Habit::Reads];
        let clients = CLIENTS.zip(habits).map(|(id, habit)| Client::start(id, habit, &mut world)).collect();
        world.after(TICK, FATE, Event::Tick);
        Self { world, coordinator, servers, faults: Faults::default(), clients, recovered: false }
    }

    pub fn leader(&self) -> Option<NodeId> {
        self.coordinator.bucket()?.1.state.leader
    }

    fn step(&mut self) {
        let Envelope { from, to, event, .. } = self.world.next_event();
        let now = self.world.now;
        if !matches!(event, Event::Tick | Event::Pulse | Event::Commit) {
            self.world.observer.note(|| format!("{now:>7} {from} > {to} {event:?}"));
        }
        match (to, event) {
            (FATE, _) => self.on_tick(),
            (COORDINATOR, event) => self.coordinator.handle(from, event, &mut self.world),
            (_, event) if to < SERVERS.end => {
                let server = &mut self.servers[to as usize - 1];
                if server.running {
                    server.handle(from, event, &mut self.world);
                }
            }
            (_, Event::Tick) => {
                let leader = self.leader();
                self.clients[(to - CLIENTS.start) as usize].on_tick(leader, now > FAULTS_END, &mut self.world);
            }
            (_, event) => self.clients[(to - CLIENTS.start) as usize].handle(from, event, &mut self.world),
        }
    }

    fn on_tick(&mut self) {
        self.world.after(TICK, FATE, Event::Tick);
        match self.world.now {
            now if now == 2 * TICK => self.create_table(),
            ..FAULTS_BEGIN => {}
            FAULTS_BEGIN => self.begin_faults(),
            now if now < FAULTS_END => self.maybe_inflict_fault(),
            FAULTS_END => self.end_faults(),
            now => match self.shortcoming() {
                None => self.recovered = true,
                Some(what) if now > FAULTS_END + RECOVERY_LIMIT => {
                    let detail = format!("{what}: {:?}", self.coordinator.bucket());
                    self.world.observer.fail(Violation::NoRecovery, detail);
                }
                Some(_) => {}
            },
        }
        self.relieve();
    }

    fn create_table(&mut self) {
        let standby = if self.world.dice.percent(80) { "true" } else { "false" };
        let options = [(TableOptions::REPLICATION_FACTOR, "3"), (TableOptions::STANDBY, standby)];
        let Table { path, mut descriptor, .. } = Table::example("id INT, total BIGINT", &["id"], &options).unwrap();
        descriptor.bucket_count = 1;
        let command = Command::CreateTable { path, descriptor, if_not_exists: false, now_ms: 0 };
        self.coordinator.execute(command, &mut self.world);
    }

    /// What is still missing from a full recovery.
    fn shortcoming(&self) -> Option<&'static str> {
        let Some((_, bucket)) = self.coordinator.bucket() else { return Some("there is no bucket") };
        let (state, committed) = (&bucket.state, &self.world.observer.committed);
        let server = |id: NodeId| &self.servers[id as usize - 1];
        let is_complete = |id: &NodeId| {
            server(*id).replica.high_watermark == committed.len() as u64 && server(*id).disk.log.records == *committed
        };
        if self.servers.iter().any(|server| !server.running || server.is_leaving()) {
            Some("a server is down")
        } else if state.step_down || !state.leader.is_some_and(|id| matches!(server(id).replica.role, Role::Leading(_)))
        {
            Some("nobody leads")
        } else if bucket.target.is_some() {
            Some("a move is unfinished")
        } else if state.isr.len() < state.replicas.len() {
            Some("the ISR is not full")
        } else if !self.clients.iter().all(Client::is_done) {
            Some("a client is unanswered")
        } else if !state.replicas.iter().all(is_complete) {
            Some("a replica's log is not the committed one")
        } else {
            None
        }
    }
}
