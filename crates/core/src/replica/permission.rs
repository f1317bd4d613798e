//! Leave to destroy committed data. Only an order that is in force yields it, and the job that takes it uses it up.

use super::fencing;
use crate::model::{BucketState, LeaderEpoch, NodeId, Offset, Result};

#[derive(Debug)]
pub struct Permission(());

impl Permission {
    /// For a stop that has passed the fence.
    pub(super) fn to_delete() -> Self {
        Self(())
    }

    /// `None` if the cut needs none. `committed_epoch` is that of the batch which ends at the high watermark.
    pub(super) fn to_cut(
        order: &BucketState,
        end: Offset,
        high_watermark: Offset,
        committed_epoch: LeaderEpoch,
    ) -> Result<Option<Self>> {
        fencing::check_cut(order, end, high_watermark, committed_epoch)?;
        Ok((end < high_watermark).then_some(Self(())))
    }

    /// For a follower whose leader has said that none of its log is of use.
    pub(super) fn to_copy_leader(order: &BucketState, server: NodeId) -> Self {
        assert!(order.leader.is_some_and(|leader| leader != server), "only another replica's log can be copied");
        Self(())
    }

    /// For a leader whose log lacks the archive's end, and so has nothing committed beyond where the two part.
    pub(super) fn to_follow_archive(order: &BucketState, server: NodeId) -> Self {
        assert!(order.leader == Some(server), "a follower copies its leader");
        Self(())
    }

    /// Only once the coordinator has stopped counting on the replica, and another leads.
    pub(super) fn to_discard_damaged(order: &BucketState, server: NodeId) -> Option<Self> {
        let another_leads = order.leader.is_some_and(|leader| leader != server);
        (another_leads && order.offline.contains(&server) && !order.counts_on(server)).then_some(Self(()))
    }
}

/// Whether an operator has accepted loss for this replica. That holds for the one whom the election chose, even if
/// it has been taken offline since.
pub(super) fn may_lose_data(order: &BucketState, server: NodeId) -> bool {
    order.accept_loss && order.isr == [server]
}

/// What an accepted loss allows for one purpose: a single permission in each leader epoch.
#[derive(Default)]
pub(super) struct Allowance {
    used_in: Option<LeaderEpoch>,
}

impl Allowance {
    pub fn is_left(&self, order: &BucketState, server: NodeId) -> bool {
        may_lose_data(order, server) && self.used_in != Some(order.leader_epoch)
    }

    pub fn take(&mut self, order: &BucketState, server: NodeId) -> Option<Permission> {
        if !self.is_left(order, server) {
            return None;
        }
        self.forfeit(order);
        Some(Permission(()))
    }

    pub fn forfeit(&mut self, order: &BucketState) {
        self.used_in = Some(order.leader_epoch);
    }
}
