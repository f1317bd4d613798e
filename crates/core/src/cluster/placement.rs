//! Where replicas go: to servers that are not short of disk, over as many racks as there are, then to the least loaded.

use std::collections::HashMap;

use super::ClusterState;
use super::state::{Buckets, differences};
use crate::model::NodeId;

impl ClusterState {
    /// The servers that take new replicas.
    pub fn placeable_servers(&self) -> impl Iterator<Item = NodeId> {
        self.servers.iter().filter(|(_, s)| s.session.is_some() && !s.shutting_down && !s.draining).map(|(id, _)| *id)
    }
}

/// What each server will hold once the moves under way have ended.
#[derive(Clone, Debug, Default)]
pub(super) struct Tally {
    counted: Buckets,
    replicas: HashMap<NodeId, i64>,
    leaders: HashMap<NodeId, i64>,
    /// How often one server is second to another, and so inherits its leaders.
    heirs: HashMap<(NodeId, NodeId), i64>,
}

impl Tally {
    pub fn updated(&self, buckets: &Buckets) -> Self {
        let mut tally = Self { counted: buckets.clone(), ..self.clone() };
        for (_, old, new) in differences(&self.counted, buckets) {
            for (bucket, change) in old.map(|old| (old, -1)).into_iter().chain(new.map(|new| (new, 1))) {
                tally.count(bucket.target.as_ref().unwrap_or(&bucket.state.replicas), change);
            }
        }
        tally
    }

    pub fn replicas(&self, server: NodeId) -> i64 {
        load(&self.replicas, server)
    }

    fn count(&mut self, assignment: &[NodeId], change: i64) {
        for id in assignment {
            *self.replicas.entry(*id).or_default() += change;
        }
        if let Some(leader) = assignment.first() {
            *self.leaders.entry(*leader).or_default() += change;
        }
        if let [leader, heir, ..] = assignment {
            *self.heirs.entry((*leader, *heir)).or_default() += change;
        }
    }
}

/// The tally as it would be after the placements that are being planned.
pub(super) struct Loads<'a> {
    cluster: &'a ClusterState,
    servers: Vec<NodeId>,
    tally: Tally,
}

fn load<K: std::hash::Hash + Eq>(loads: &HashMap<K, i64>, key: K) -> i64 {
    loads.get(&key).copied().unwrap_or(0)
}

impl<'a> Loads<'a> {
    pub fn new(cluster: &'a ClusterState, servers: Vec<NodeId>) -> Self {
        Self { cluster, servers, tally: cluster.tally.updated(&cluster.buckets) }
    }

    pub fn count(&mut self, assignment: &[NodeId], change: i64) {
        self.tally.count(assignment, change);
    }

    fn rack_mates(&self, id: NodeId, others: &[NodeId]) -> usize {
        let rack =
            |id: &NodeId| self.cluster.servers.get(id).map(|s| &s.registration.rack).filter(|rack| !rack.is_empty());
        others.iter().filter(|other| **other != id && rack(&id).is_some() && rack(other) == rack(&id)).count()
    }

    fn is_short_of_disk(&self, id: NodeId) -> bool {
        self.cluster.servers[&id].is_short_of_disk
    }

    /// Extends `assignment` to `size` servers, or as far as there are any with room, and counts it.
    pub fn place(
        &mut self,
        mut assignment: Vec<NodeId>,
        size: usize,
        has_room: impl Fn(NodeId) -> bool,
    ) -> Vec<NodeId> {
        while assignment.len() < size {
            let rank = |id: &NodeId| match assignment.first() {
                None => (0, load(&self.tally.leaders, *id), load(&self.tally.replicas, *id)),
                Some(leader) => (
                    self.rack_mates(*id, &assignment),
                    load(&self.tally.replicas, *id),
                    load(&self.tally.heirs, (*leader, *id)),
                ),
            };
            let open = self.servers.iter().copied().filter(|id| !assignment.contains(id) && has_room(*id));
            let Some(best) = open.min_by_key(|id| (self.is_short_of_disk(*id), rank(id))) else { break };
            assignment.push(best);
        }
        self.count(&assignment, 1);
        assignment
    }

    /// Shortens `assignment` to `size`, dropping first the dead, then those that share a rack.
    pub fn shed(&self, assignment: &mut Vec<NodeId>, size: usize) {
        while assignment.len() > size {
            let rank = |index: &usize| {
                let id = assignment[*index];
                (
                    !self.servers.contains(&id),
                    *index > 0,
                    self.rack_mates(id, assignment),
                    load(&self.tally.replicas, id),
                )
            };
            assignment.remove((0..assignment.len()).max_by_key(rank).expect("it is not empty"));
        }
    }

    /// The assignment with one replica on a better server, if there is one. A server that is down keeps its place.
    pub fn even_out_replicas(&self, assignment: &[NodeId], has_room: impl Fn(NodeId) -> bool) -> Option<Vec<NodeId>> {
        let movable = (0..assignment.len()).filter(|index| self.servers.contains(&assignment[*index]));
        let swaps = movable.flat_map(|index| self.servers.iter().map(move |to| (index, *to)));
        let gain = |(index, to): (usize, NodeId)| {
            let (from, mut target) = (assignment[index], assignment.to_vec());
            target[index] = to;
            let racks = self.rack_mates(from, assignment) as i64 - self.rack_mates(to, &target) as i64;
            ((racks, load(&self.tally.replicas, from) - load(&self.tally.replicas, to)), target)
        };
        let best = swaps
            .filter(|(_, to)| !assignment.contains(to) && has_room(*to) && !self.is_short_of_disk(*to))
            .map(gain)
            .max()?;
        (best.0 >= (0, 2)).then_some(best.1)
    }

    /// The assignment with a less busy preferred leader, if it has one.
    pub fn even_out_leaders(&self, assignment: &[NodeId]) -> Option<Vec<NodeId>> {
        let leaders = |index: &usize| load(&self.tally.leaders, assignment[*index]);
        let idlest =
            (1..assignment.len()).filter(|index| self.servers.contains(&assignment[*index])).min_by_key(leaders)?;
        let mut target = assignment.to_vec();
        target.swap(0, idlest);
        (leaders(&0) - leaders(&idlest) >= 2).then_some(target)
    }
}
