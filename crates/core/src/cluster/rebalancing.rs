//! Beginning and ending a rebalance, and the record of what the last one has moved.

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::{Bucket, ClusterState};
use crate::model::{BucketId, FormatLevel, NodeId};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Rebalancing {
    pub id: u64,
    pub is_cancelled: bool,
    /// The replicas that each moved bucket had before.
    pub from: OrdMap<BucketId, Vec<NodeId>>,
}

impl ClusterState {
    /// Moves that a drain or a replica count still calls for start again by themselves.
    pub(super) fn rebalance(&mut self, on: bool) {
        if self.rebalancing && !on {
            self.change_each(|_, bucket| bucket.target.is_some(), Bucket::cancel_move);
        }
        if on && !self.rebalancing && self.format_level >= FormatLevel::SECOND {
            self.last_rebalance = Some(Rebalancing { id: self.version, ..Rebalancing::default() });
        }
        self.rebalancing = on;
        let served =
            self.servers.values_mut().filter(|server| !on && server.session.is_some() && !server.shutting_down);
        served.for_each(|server| server.lacks_share = false);
    }

    pub(super) fn cancel_rebalance(&mut self) {
        self.last_rebalance.iter_mut().for_each(|last| last.is_cancelled |= self.rebalancing);
        self.rebalance(false);
    }

    pub(super) fn note_move(&mut self, id: BucketId) {
        if let Some((last, bucket)) =
            self.last_rebalance.as_mut().filter(|_| self.rebalancing).zip(self.buckets.get(&id))
        {
            last.from.entry(id).or_insert_with(|| bucket.state.replicas.clone());
        }
    }
}
