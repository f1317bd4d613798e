//! The faults, how they are drawn, and how they end.

use std::fs;

use rand::prelude::*;
use rustix::process::Signal;

use crate::support::*;

/// One more than a bucket has replicas, so that a server which is down can be replaced.
pub const SERVERS: u32 = 4;
const NODES: [u32; 7] = [1, 2, 3, 4, C1, C2, C3];
pub const KINDS: usize = 15;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Kill(u32),
    Terminate(u32),
    Pause(u32),
    /// From the other nodes, both ways. Clients still reach it.
    Isolate(u32),
    /// The same, and its port refuses them as if it had crashed.
    Firewall(u32),
    /// Its connections with the other nodes are closed whenever they are used.
    Reset(u32),
    Cut(u32, u32),
    /// Its own calls do not get through, but it answers those of others.
    Mute(u32),
    /// Its calls arrive, but their replies do not.
    Deafen(u32),
    /// It serves clients without their hearing of it, and then dies.
    LoseReplies(u32),
    Wipe(u32),
    /// Every node dies at once, or else this one, and loses what it has not synced.
    PowerCut(Option<u32>),
    FullDisk(u32),
    HungDisk(u32),
    StorageOutage,
}

impl Fault {
    pub fn draw(kind: usize, random: &mut StdRng) -> Self {
        let server = random.random_range(1..=SERVERS);
        let node = if random.random_ratio(2, 3) { server } else { random.random_range(C1..=C3) };
        let other = NODES.into_iter().filter(|other| *other != node).choose(random).unwrap();
        let faults: [Self; KINDS] = [
            Self::Kill(node),
            Self::Terminate(node),
            Self::Pause(node),
            Self::Isolate(node),
            Self::Firewall(node),
            Self::Reset(node),
            Self::Cut(node, other),
            Self::Mute(node),
            Self::Deafen(node),
            Self::LoseReplies(server),
            Self::Wipe(node),
            Self::PowerCut(random.random_bool(0.5).then_some(node)),
            Self::FullDisk(node),
            Self::HungDisk(server),
            Self::StorageOutage,
        ];
        faults[kind]
    }

    /// Faults overlap, so the node may already be down, paused or waiting to die.
    pub fn begin(self, cluster: &mut Cluster) {
        let to_others =
            |from, link| NODES.iter().filter(|to| **to != from).for_each(|to| cluster.network.set(from, *to, link));
        match self {
            Self::Kill(id) => _ = cluster.node(id).kill(),
            Self::Terminate(id) => signal(cluster.node(id), Signal::TERM),
            Self::Pause(id) => signal(cluster.node(id), Signal::STOP),
            Self::Isolate(id) => cluster.isolate(id),
            Self::Firewall(id) => cluster.firewall(id),
            Self::Reset(id) => {
                to_others(id, Link::Reset);
                NODES.iter().filter(|from| **from != id).for_each(|from| cluster.network.set(*from, id, Link::Reset));
            }
            Self::Cut(a, b) => cluster.cut(a, b),
            Self::Mute(id) => to_others(id, Link::Held),
            Self::Deafen(id) => to_others(id, Link::RepliesHeld),
            Self::LoseReplies(id) => cluster.network.set(CLIENT, id, Link::RepliesLost),
            Self::Wipe(id) => _ = cluster.node(id).wipe(),
            Self::PowerCut(only) => {
                let struck = Vec::from_iter(NODES.into_iter().filter(|id| only.is_none_or(|only| only == *id)));
                struck.iter().for_each(|id| signal(cluster.node(*id), Signal::KILL));
                struck.iter().for_each(|id| _ = cluster.node(*id).lose_unsynced_bytes());
            }
            Self::FullDisk(id) => fs::write(cluster.node(id).home.join("full"), "/data/").unwrap(),
            Self::HungDisk(id) => fs::write(cluster.node(id).home.join("hang"), "").unwrap(),
            Self::StorageOutage => NODES.iter().for_each(|id| cluster.network.set(*id, S3, Link::Held)),
        }
    }
}

fn signal(node: &mut Node, signal: Signal) {
    if node.exit_status().is_none() {
        node.signal(signal);
    }
}

/// Ends these faults and starts what they stopped. Gives the nodes that had no reason to have stopped.
pub fn heal(faults: &[Fault], cluster: &mut Cluster) -> Vec<u32> {
    for fault in faults {
        // A coordinator exits when it cannot write its log, and may be just about to.
        if let Fault::LoseReplies(id) | Fault::FullDisk(id @ C1..) = fault {
            cluster.node(*id).kill();
        }
    }
    cluster.network.heal();
    let mut died = Vec::new();
    for id in NODES {
        let node = cluster.node(id);
        ["full", "hang", "refuse"].iter().for_each(|plan| drop(fs::remove_file(node.home.join(plan))));
        signal(node, Signal::CONT);
    }
    for id in NODES {
        let (node, terminated) = (cluster.node(id), faults.contains(&Fault::Terminate(id)));
        let Some(status) = terminated.then(|| node.wait_exit()).or(node.exit_status()) else { continue };
        // Only a signal leaves no status, and a panic is an abort.
        if (status >= 0 && !terminated) || node.output().contains("panicked") {
            died.push(id);
        }
        node.spawn();
    }
    died
}
