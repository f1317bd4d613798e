//! Servers that have been down for so long that their replicas are rebuilt elsewhere.

use super::{Bucket, ClusterState, Policy};
use crate::model::NodeId;

impl ClusterState {
    /// Then the network is likelier at fault than the servers, and the rest could not hold their replicas.
    /// A server that holds nothing is not missed.
    pub(super) fn are_most_servers_down(&self) -> bool {
        let tally = self.tally.updated(&self.buckets);
        let live = self.servers.values().filter(|entry| entry.session.is_some()).count();
        self.servers.iter().filter(|(id, entry)| entry.session.is_none() && tally.replicas(**id) > 0).count() > live
    }

    pub(super) fn may_give_up(&self, id: NodeId) -> bool {
        self.servers.get(&id).is_some_and(|entry| entry.session.is_none() && !entry.given_up)
    }

    pub(super) fn give_up(&mut self, id: NodeId) {
        if self.may_give_up(id) {
            self.servers.entry(id).or_default().given_up = true;
        }
    }

    /// The servers whose replicas are to be rebuilt now.
    pub(super) fn lost_servers(&self, policy: Policy) -> Vec<NodeId> {
        let lost = Vec::from_iter(self.servers.iter().filter(|(_, entry)| entry.given_up).map(|(id, _)| *id));
        if lost.is_empty() || policy.replace_after.is_none() || self.are_most_servers_down() {
            Vec::new()
        } else {
            lost
        }
    }

    /// A server that returns with its disk keeps each replica whose replacement has not taken over yet.
    pub(super) fn take_back(&mut self, id: NodeId, has_new_disk: bool) {
        let entry = self.servers.entry(id).or_default();
        entry.lacks_share |= entry.given_up;
        if std::mem::take(&mut entry.given_up) && !entry.draining && !has_new_disk {
            self.change_each(|_, bucket| bucket.is_moving_off(id), Bucket::cancel_move);
        }
    }

    /// Whether a server waits for its share. That is put off while another is expected back.
    pub(super) fn is_share_due(&self) -> bool {
        let is_expected = |id: &NodeId| self.may_give_up(*id) && self.tally.updated(&self.buckets).replicas(*id) > 0;
        !self.rebalancing
            && self.placeable_servers().any(|id| self.servers[&id].lacks_share)
            && !self.servers.keys().any(is_expected)
    }
}
