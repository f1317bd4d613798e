//! What one session of one server has yet to be told. That is a difference from the replicated state, so a failed
//! call needs no memory of its own: the difference is simply still there.

use std::collections::{BTreeMap, BTreeSet};

use super::ClusterState;
use crate::control::{Description, LogDescription, Stop, StopReason};
use crate::model::{BucketEpoch, BucketId, LeaderEpoch, NodeId};

const BUCKETS_PER_CALL: usize = 512;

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
}

impl Orders {
    pub fn new(server: NodeId) -> Self {
        Self { server, sent: BTreeMap::new(), hosted: BTreeSet::new(), stopping: BTreeSet::new() }
    }

    /// The server has said what it has from earlier sessions.
    pub fn on_described(&mut self, replicas: &[(BucketId, Description)]) {
        let with_files = replicas.iter().filter(|(_, replica)| !matches!(replica.log, LogDescription::Deleted));
        self.hosted.extend(with_files.map(|(id, _)| *id));
    }

    /// The calls to make now. They count as sent.
    pub fn due(&mut self, cluster: &ClusterState) -> Vec<Call> {
        let (mut step_downs, mut orders) = (Vec::new(), Vec::new());
        for (id, bucket) in &cluster.buckets {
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
        let running = self.hosted.difference(&self.stopping);
        let stops = Vec::from_iter(running.filter_map(|id| Some((*id, self.stop(cluster, *id)?))));
        self.stopping.extend(stops.iter().map(|(id, _)| *id));

        let step_downs = step_downs.chunks(BUCKETS_PER_CALL).map(|chunk| Call::StepDown(chunk.into()));
        let orders = orders.chunks(BUCKETS_PER_CALL).map(|chunk| Call::Order(chunk.into()));
        step_downs.chain(orders).chain(stops.chunks(BUCKETS_PER_CALL).map(|chunk| Call::Stop(chunk.into()))).collect()
    }

    /// A replica of a bucket that the state has never known is left alone.
    fn stop(&self, cluster: &ClusterState, id: BucketId) -> Option<Stop> {
        match cluster.buckets.get(&id) {
            Some(bucket) if bucket.has_orders() && !bucket.state.replicas.contains(&self.server) => Some(Stop {
                leader_epoch: bucket.state.leader_epoch,
                bucket_epoch: Some(bucket.state.bucket_epoch),
                reason: StopReason::Moved,
            }),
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
                    }
                }
            }
            Call::Stop(stops) => {
                for (id, _) in stops {
                    self.stopping.remove(&id);
                }
            }
        }
    }
}
