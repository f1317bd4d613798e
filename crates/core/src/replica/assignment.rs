//! The coordinator's last order. It fences older ones at once, and is acted on once the ledger has it.

use std::sync::Arc;

use super::permission;
use crate::model::{BucketEpoch, BucketState, Error, LeaderEpoch, NodeId, Table};

pub(super) struct Assignment {
    server: NodeId,
    /// Blank while `standing` is `Unknown`.
    pub order: BucketState,
    pub standing: Standing,
    /// Why the replica could not become or stay leader under this order.
    pub failure: Option<Error>,
    /// The coordinator replaces a failed leader without waiting for its lease, so one that recovers in this leader
    /// epoch has none.
    pub failed_in: Option<LeaderEpoch>,
    /// It failed under this order with a change of the ISR proposed. Only a later order says who is in sync.
    pub unsettled_at: Option<BucketEpoch>,
}

pub(super) enum Standing {
    Unknown,
    /// It has come from the ledger, or from a stop.
    Remembered,
    /// It has come in this process, but is not durable yet, or the replica has been halted since.
    Idle,
    InForce(Arc<Table>),
}

impl Assignment {
    pub fn new(server: NodeId, remembered: Option<BucketState>) -> Self {
        let standing = if remembered.is_some() { Standing::Remembered } else { Standing::Unknown };
        Self {
            server,
            order: remembered.unwrap_or_default(),
            standing,
            failure: None,
            failed_in: None,
            unsettled_at: None,
        }
    }

    pub fn known(&self) -> Option<&BucketState> {
        (!matches!(self.standing, Standing::Unknown)).then_some(&self.order)
    }

    pub fn in_force(&self) -> Option<&BucketState> {
        self.table().map(|_| &self.order)
    }

    pub fn table(&self) -> Option<&Arc<Table>> {
        match &self.standing {
            Standing::InForce(table) => Some(table),
            _ => None,
        }
    }

    /// A log table's replica is its log alone.
    pub fn has_rows(&self) -> bool {
        self.table().is_some_and(|table| !table.is_log())
    }

    pub fn is_to_lead(&self) -> bool {
        self.in_force().is_some_and(|order| order.leader == Some(self.server))
    }

    pub fn is_standby(&self) -> bool {
        self.in_force().is_some_and(|order| order.standby == Some(self.server))
    }

    pub fn other_leader(&self) -> Option<NodeId> {
        self.in_force()?.leader.filter(|leader| *leader != self.server)
    }

    pub fn may_lose_data(&self) -> bool {
        self.in_force().is_some_and(|order| permission::may_lose_data(order, self.server))
    }
}
