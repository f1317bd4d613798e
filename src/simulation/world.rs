//! What the parties share: virtual time, chance, the network, and the observer of them all.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::checks::Observer;
use super::messages::{CallId, Event};
use crate::model::NodeId;

pub type Millis = u64;
pub type StreamId = usize;

pub const COORDINATOR: NodeId = 0;
pub const SERVERS: Range<NodeId> = 1..5;
pub const CLIENTS: Range<NodeId> = 5..9;
/// Its ticks bring the faults.
pub const FATE: NodeId = 9;
pub const PARTIES: usize = 10;

pub const SESSION_TIMEOUT: Millis = 3000;

/// SplitMix64, so that a seed means the same schedule whatever a library's version.
pub struct Dice(u64);

impl Dice {
    pub fn within(&mut self, range: Range<u64>) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        range.start + (mixed ^ (mixed >> 31)) % (range.end - range.start)
    }

    pub fn percent(&mut self, chance: u64) -> bool {
        chance > 0 && self.within(0..100) < chance
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.within(0..choices.len() as u64) as usize]
    }

    pub fn server(&mut self) -> NodeId {
        self.within(SERVERS.start.into()..SERVERS.end.into()) as NodeId
    }
}

pub struct Settings {
    pub sync_always: bool,
    pub leaders_return: bool,
    pub lag_limit: Duration,
}

/// How often, in percent, each mishap strikes. The default is fair weather.
#[derive(Debug, Default)]
pub struct Weather {
    pub drops: u64,
    pub duplicates: u64,
    pub delays: u64,
    pub slow_work: u64,
    pub failed_promotions: u64,
}

#[derive(Clone)]
pub struct Envelope {
    pub from: NodeId,
    pub to: NodeId,
    pub event: Event,
    /// Timers and streams die with the process that they belong to.
    process: Option<u32>,
    stream: Option<StreamId>,
}

struct Stream {
    ends: [NodeId; 2],
    /// Of the last message to each end, which no later one may overtake.
    arrivals: [Millis; 2],
    broken: bool,
}

pub struct World {
    pub now: Millis,
    pub dice: Dice,
    pub settings: Settings,
    pub weather: Weather,
    pub observer: Observer,
    /// By sender, then by receiver.
    pub cut_until: [[Millis; PARTIES]; PARTIES],
    /// What has come for each paused party, in order.
    held: [Option<Vec<Envelope>>; PARTIES],
    /// Only differences from it are ever used.
    origin: Instant,
    /// The next to happen is last.
    agenda: Vec<(Millis, Box<Envelope>)>,
    processes: [u32; PARTIES],
    streams: Vec<Stream>,
    last_call: CallId,
}

impl World {
    pub fn new(seed: u64, observer: Observer) -> Self {
        let mut dice = Dice(seed);
        let settings = Settings {
            sync_always: dice.percent(65),
            leaders_return: dice.percent(60),
            lag_limit: Duration::from_millis(dice.pick(&[1000, 2000, 10_000])),
        };
        Self {
            now: 0,
            dice,
            settings,
            weather: Weather::default(),
            observer,
            cut_until: Default::default(),
            held: Default::default(),
            origin: Instant::now(),
            agenda: Vec::new(),
            processes: Default::default(),
            streams: Vec::new(),
            last_call: 0,
        }
    }

    pub fn instant_at(&self, time: Millis) -> Instant {
        self.origin + Duration::from_millis(time)
    }

    pub fn instant(&self) -> Instant {
        self.instant_at(self.now)
    }

    pub fn new_call(&mut self) -> CallId {
        self.last_call += 1;
        self.last_call
    }

    /// Advances the time to the next event that somebody is there to take.
    pub fn next_event(&mut self) -> Envelope {
        loop {
            let (time, envelope) = self.agenda.pop().expect("ticks never end");
            let to = envelope.to as usize;
            self.now = time;
            if envelope.process.is_some_and(|process| process != self.processes[to]) {
                envelope.stream.into_iter().for_each(|stream| self.break_stream(stream));
            } else if let Some(held) = &mut self.held[to] {
                held.push(*envelope);
            } else {
                return *envelope;
            }
        }
    }

    fn schedule(&mut self, time: Millis, envelope: Envelope) {
        let place = self.agenda.partition_point(|(other, _)| *other > time);
        self.agenda.insert(place, (time, Box::new(envelope)));
    }

    pub fn after(&mut self, delay: Millis, party: NodeId, event: Event) {
        let process = Some(self.processes[party as usize]);
        self.schedule(self.now + delay, Envelope { from: party, to: party, event, process, stream: None });
    }

    /// For a disk write, a recovery or a round of Raft.
    pub fn after_work(&mut self, party: NodeId, event: Event) {
        let longest = if self.dice.percent(self.weather.slow_work) { 800 } else { 8 };
        let delay = self.dice.within(1..longest);
        self.after(delay, party, event);
    }

    fn arrival(&mut self) -> Millis {
        let longest = if self.dice.percent(self.weather.delays) { self.dice.pick(&[100, 700, 5000]) } else { 6 };
        self.now + self.dice.within(1..longest)
    }

    fn loses(&mut self, from: NodeId, to: NodeId) -> bool {
        self.now < self.cut_until[from as usize][to as usize] || self.dice.percent(self.weather.drops)
    }

    /// A request or a reply: it may come late, twice or never.
    pub fn send(&mut self, from: NodeId, to: NodeId, event: Event) {
        if self.loses(from, to) {
            return;
        }
        let envelope = Envelope { from, to, event, process: None, stream: None };
        if self.dice.percent(self.weather.duplicates) {
            let time = self.arrival();
            self.schedule(time, envelope.clone());
        }
        let time = self.arrival();
        self.schedule(time, envelope);
    }

    pub fn open_stream(&mut self, follower: NodeId, leader: NodeId) -> StreamId {
        self.streams.push(Stream { ends: [follower, leader], arrivals: [0; 2], broken: false });
        self.streams.len() - 1
    }

    /// A stream keeps its order, and breaks where it would lose a message.
    pub fn send_on(&mut self, id: StreamId, from: NodeId, event: Event) {
        let end = usize::from(self.streams[id].ends[0] == from);
        let to = self.streams[id].ends[end];
        if self.streams[id].broken || self.loses(from, to) {
            return self.break_stream(id);
        }
        let time = self.arrival().max(self.streams[id].arrivals[end]);
        self.streams[id].arrivals[end] = time;
        let process = Some(self.processes[to as usize]);
        self.schedule(time, Envelope { from, to, event, process, stream: Some(id) });
    }

    /// What is on its way still arrives. Each end notices in its own time.
    pub fn break_stream(&mut self, id: StreamId) {
        if !std::mem::replace(&mut self.streams[id].broken, true) {
            for end in self.streams[id].ends {
                let delay = self.dice.within(50..900);
                self.after(delay, end, Event::StreamClosed(id));
            }
        }
    }

    /// The party's process has ended, or a new one has begun.
    pub fn change_process(&mut self, party: NodeId) {
        for id in 0..self.streams.len() {
            if self.streams[id].ends.contains(&party) {
                self.break_stream(id);
            }
        }
        self.processes[party as usize] += 1;
        self.resume(party);
    }

    pub fn pause(&mut self, party: NodeId) {
        self.held[party as usize].get_or_insert_default();
    }

    pub fn resume(&mut self, party: NodeId) {
        let held = self.held[party as usize].take().unwrap_or_default();
        self.agenda.extend(held.into_iter().rev().map(|envelope| (self.now, Box::new(envelope))));
    }
}
