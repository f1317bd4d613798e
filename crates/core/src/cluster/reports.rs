//! What servers say in their heartbeats. It is not replicated: a new coordinator is told everything again.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use imbl::OrdMap;

use super::ClusterState;
use crate::model::{BucketId, NodeId, Offset, ReplicaReport, SessionId, TableId};

/// How large and how busy one replica is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub log_bytes: u64,
    pub rows_bytes: u64,
    /// Only a leader gives the rest.
    pub rows: u64,
    pub high_watermark: Offset,
    pub reads_per_second: f64,
    pub writes_per_second: f64,
}

impl Usage {
    pub fn size_bytes(&self) -> u64 {
        self.log_bytes + self.rows_bytes
    }
}

/// How a server is, apart from its replicas.
#[derive(Clone, Debug, Default)]
pub struct Vitals {
    pub disk_free_bytes: u64,
    pub disk_total_bytes: u64,
    pub disk_min_free_bytes: u64,
    pub memory_resident_bytes: u64,
    pub memory_budget_bytes: u64,
    /// Of the tables that it tiers.
    pub lake_lags: BTreeMap<TableId, Duration>,
    /// What an operator should know, although buckets are served.
    pub troubles: Vec<String>,
}

impl Vitals {
    pub fn is_disk_full(&self) -> bool {
        self.disk_free_bytes < self.disk_min_free_bytes
    }
}

/// What a node's clock said, and when that was heard.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub time_ms: i64,
    pub heard_at: Instant,
}

/// What has changed since a server's last heartbeat.
#[derive(Default)]
pub struct News {
    pub replicas: Vec<(BucketId, ReplicaReport)>,
    pub usage: Vec<(BucketId, Usage)>,
    pub vitals: Option<Arc<Vitals>>,
}

/// Release 0.1 tells only of its replicas.
#[derive(Clone, Default)]
pub(super) struct Heard {
    pub replicas: OrdMap<BucketId, ReplicaReport>,
    pub usage: OrdMap<BucketId, Usage>,
    pub vitals: Option<Arc<Vitals>>,
    pub clock: Option<Reading>,
}

impl Heard {
    pub fn add(&mut self, news: News, cluster: &ClusterState) {
        merge(&mut self.replicas, news.replicas, cluster);
        merge(&mut self.usage, news.usage, cluster);
        self.vitals = news.vitals.or(self.vitals.take());
    }
}

/// Dropped buckets are forgotten once they are many.
fn merge<T: Clone>(known: &mut OrdMap<BucketId, T>, news: Vec<(BucketId, T)>, cluster: &ClusterState) {
    known.extend(news);
    if known.len() > 2 * cluster.buckets.len() {
        *known = std::mem::take(known).into_iter().filter(|(id, _)| cluster.buckets.contains_key(id)).collect();
    }
}

#[derive(Clone, Default)]
pub struct Reports(pub(super) HashMap<SessionId, Heard>);

impl Reports {
    pub(super) fn heard(&self, cluster: &ClusterState, server: NodeId) -> Option<&Heard> {
        self.0.get(&cluster.session(server)?)
    }

    pub fn of(&self, cluster: &ClusterState, server: NodeId, bucket: BucketId) -> Option<&ReplicaReport> {
        self.heard(cluster, server)?.replicas.get(&bucket)
    }

    pub fn usage(&self, cluster: &ClusterState, server: NodeId, bucket: BucketId) -> Option<&Usage> {
        self.heard(cluster, server)?.usage.get(&bucket)
    }

    pub fn vitals(&self, cluster: &ClusterState, server: NodeId) -> Option<&Vitals> {
        self.heard(cluster, server)?.vitals.as_deref()
    }
}
