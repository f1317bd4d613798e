//! What a tablet server says of itself. None of it waits for a bucket.

use std::sync::Arc;
use std::time::Duration;

use actix::Addr;

use crate::actors::health::{self, HealthAggregator};
use crate::actors::messages::{Registry, ask};
use crate::actors::supervisor::{Transition, TransitionSupervisor};
use crate::actors::tiering::Tierings;
use crate::cluster::health::Health;
use crate::model::{Offset, Result};

pub struct Monitor {
    pub health: Addr<HealthAggregator>,
    pub supervisor: Addr<TransitionSupervisor>,
    pub tierings: Arc<Tierings>,
    pub registry: Registry,
}

impl Monitor {
    pub async fn health(&self) -> Result<Health> {
        health::describe(&self.health).await
    }

    /// The numbers of running and of queued leader transitions.
    pub async fn transitions(&self) -> Result<(usize, usize)> {
        ask(&self.supervisor, Transition::Count).await
    }

    /// The worst standby lag, and the longest that changes have waited for a snapshot.
    pub fn worst_backlog(&self) -> (Offset, Duration) {
        let backlogs = self.registry.each(|_, listing| listing.backlog);
        let oldest = backlogs.iter().filter_map(|backlog| backlog.unsnapshotted_since).min();
        let lag = backlogs.iter().map(|backlog| backlog.standby_lag).max();
        (lag.unwrap_or(0), oldest.map_or(Duration::ZERO, |since| since.elapsed()))
    }
}
