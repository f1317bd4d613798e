//! What one session of one server has yet to be told. That is a difference from the replicated state, so a failed
//! call needs no memory of its own: the difference is simply still there.

use std::collections::{BTreeMap, BTreeSet};

use super::ClusterState;
use super::state::{Buckets, differences};
use crate::control::{Description, LogDescription, Stop, StopReason};
use crate::model::{BucketEpoch, BucketId, LeaderEpoch, NodeId};

const BUCKETS_PER_CALL: usize = 512;
/// An order comes with its table's definition.
const TABLE_BYTES_PER_CALL: usize = 2 << 20;

/// Several may be in flight, so a slow recovery holds up no later order. Epochs sort them out.
#[derive(Clone, Debug)]
pub enum Call {
    /// Send these buckets' states, which are at these epochs.
    Order(Vec<(BucketId, BucketEpoch)>),
    /// The same, for buckets whose leader here is to step down. Its reply is awaited, so it shares no call with
    /// anything slow.
    StepDown(Vec<(BucketId, BucketEpoch)>),
    Stop(Vec<(BucketId, Stop)>),
}

/// What came of a call.
pub struct Receipt {
    pub stepped_down: Vec<(BucketId, BucketEpoch)>,
    /// To be handed to [`Orders::retry`] after a pause.
    pub failed: Option<Call>,
}

pub struct Orders {
    server: NodeId,
    /// The bucket epoch of each order that is answered, in flight or waiting to be resent.
    sent: BTreeMap<BucketId, BucketEpoch>,
    hosted: BTreeSet<BucketId>,
    stopping: BTreeSet<BucketId>,
    /// Only buckets that differ from these, or are `unsettled`, can have anything due.
    seen: Buckets,
    unsettled: BTreeSet<BucketId>,
}

impl Orders {
    pub fn new(server: NodeId) -> Self {
        let (sent, hosted, stopping, seen, unsettled) = Default::default();
        Self { server, sent, hosted, stopping, seen, unsettled }
    }

    /// The server has said what it has from earlier sessions.
    pub fn on_described(&mut self, replicas: &[(BucketId, Description)]) {
        let with_files = replicas.iter().filter(|(_, replica)| !matches!(replica.log, LogDescription::Deleted));
        self.hosted.extend(with_files.map(|(id, _)| *id));
        self.unsettled.extend(&self.hosted);
    }

    /// The calls to make now. They count as sent.
    pub fn due(&mut self, cluster: &ClusterState) -> Vec<Call> {
        let (mut step_downs, mut orders) = (Vec::new(), Vec::new());
        let mut candidates = std::mem::take(&mut self.unsettled);
        candidates.extend(differences(&self.seen, &cluster.buckets).map(|(id, ..)| id));
        self.seen = cluster.buckets.clone();
        for (id, bucket) in candidates.iter().filter_map(|id| cluster.buckets.get_key_value(id)) {
            let state = &bucket.state;
            if bucket.has_orders()
                && state.replicas.contains(&self.server)
                && !self.stopping.contains(id)
                && self.sent.insert(*id, state.bucket_epoch) != Some(state.bucket_epoch)
            {
                self.hosted.insert(*id);
                let steps_down = state.step_down && state.leader == Some(self.server);
                (if steps_down { &mut step_downs } else { &mut orders }).push((*id, state.bucket_epoch));
            }
        }
        candidates.retain(|id| self.hosted.contains(id) && !self.stopping.contains(id));
        let stops = Vec::from_iter(candidates.iter().filter_map(|id| Some((*id, self.stop(cluster, *id)?))));
        self.stopping.extend(stops.iter().map(|(id, _)| *id));
        // The state may come to know that these were dropped.
        self.unsettled.extend(candidates.iter().filter(|id| !cluster.buckets.contains_key(*id)));

        let step_downs = in_pieces(step_downs, cluster).into_iter().map(Call::StepDown);
        let orders = in_pieces(orders, cluster).into_iter().map(Call::Order);
        step_downs.chain(orders).chain(stops.chunks(BUCKETS_PER_CALL).map(|chunk| Call::Stop(chunk.into()))).collect()
    }

    /// A replica of a bucket that the state has never known is left alone.
    fn stop(&self, cluster: &ClusterState, id: BucketId) -> Option<Stop> {
        match cluster.live_or_shelved(id) {
            Some(bucket)
                if (bucket.has_orders() || cluster.shelf.contains_key(&id))
                    && !bucket.state.replicas.contains(&self.server) =>
            {
                Some(Stop {
                    leader_epoch: bucket.state.leader_epoch,
                    bucket_epoch: Some(bucket.state.bucket_epoch),
                    reason: StopReason::Moved,
                })
            }
            // Above every epoch so far, but below those of a restore that brings the table back.
            None if cluster.was_dropped(id) => Some(Stop {
                leader_epoch: LeaderEpoch::last_of(cluster.generation),
                bucket_epoch: Some(BucketEpoch::last_of(cluster.generation)),
                reason: StopReason::Dropped,
            }),
            _ => None,
        }
    }

    /// `done` holds the buckets for which the call succeeded.
    pub fn on_answer(&mut self, mut call: Call, done: &BTreeSet<BucketId>) -> Receipt {
        let mut stepped_down = Vec::new();
        let has_failures = match &mut call {
            Call::Order(orders) => {
                orders.retain(|(id, _)| !done.contains(id));
                !orders.is_empty()
            }
            Call::StepDown(orders) => {
                stepped_down.extend(orders.extract_if(.., |(id, _)| done.contains(id)));
                !orders.is_empty()
            }
            Call::Stop(stops) => {
                for (id, _) in stops.extract_if(.., |(id, _)| done.contains(id)) {
                    self.hosted.remove(&id);
                    self.stopping.remove(&id);
                    self.sent.remove(&id);
                    self.unsettled.insert(id);
                }
                !stops.is_empty()
            }
        };
        Receipt { stepped_down, failed: has_failures.then_some(call) }
    }

    /// Makes what failed due again.
    pub fn retry(&mut self, failed: Call) {
        match failed {
            Call::Order(orders) | Call::StepDown(orders) => {
                for (id, epoch) in orders {
                    if self.sent.get(&id) == Some(&epoch) {
                        self.sent.remove(&id);
                        self.unsettled.insert(id);
                    }
                }
            }
            Call::Stop(stops) => {
                for (id, _) in stops {
                    self.stopping.remove(&id);
                    self.unsettled.insert(id);
                }
            }
        }
    }
}

/// The orders are sorted, so those of one table come together.
fn in_pieces(orders: Vec<(BucketId, BucketEpoch)>, cluster: &ClusterState) -> Vec<Vec<(BucketId, BucketEpoch)>> {
    let (mut pieces, mut table_bytes) = (Vec::<Vec<(BucketId, BucketEpoch)>>::new(), 0);
    for order @ (id, _) in orders {
        if pieces.last().is_none_or(|piece| piece.len() == BUCKETS_PER_CALL) {
            pieces.push(Vec::new());
            table_bytes = 0;
        }
        let last_table = pieces.last().and_then(|piece| piece.last()).map(|(last, _)| last.table);
        if last_table != Some(id.table) {
            let added_bytes = cluster.entry(id.table).table.descriptor.size_bytes();
            if last_table.is_some() && table_bytes + added_bytes > TABLE_BYTES_PER_CALL {
                pieces.push(Vec::new());
                table_bytes = 0;
            }
            table_bytes += added_bytes;
        }
        pieces.last_mut().expect("one has been begun").push(order);
    }
    pieces
}
