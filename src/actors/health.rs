//! Answers health questions from state that is pushed to it, so that asking never touches a bucket
//! or holds up an election. In a coordinator it has the cluster's view; in a tablet server, that
//! server's own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use actix::prelude::*;
use tokio::sync::{Notify, watch};

use super::messages::{Reply, answer, ask};
use crate::cluster::health::Health;
use crate::cluster::health::ServerHealth;
use crate::cluster::{ClusterState, Reports};
use crate::model::{BucketId, BucketState, ReplicaReport, Result};

#[derive(Default)]
pub struct HealthAggregator {
    cluster: Option<ClusterView>,
    own: ServerHealth,
    replicas: BTreeMap<BucketId, (BucketState, ReplicaReport)>,
    /// Reports that no heartbeat has taken yet, and the bell that calls for one.
    unsent: BTreeSet<BucketId>,
    bell: Arc<Notify>,
}

struct ClusterView {
    state: watch::Receiver<Arc<ClusterState>>,
    reports: Reports,
    leaders_return: bool,
}

#[derive(Message)]
#[rtype(result = "()")]
pub enum HealthEvent {
    Describe(Reply<Health>),
    /// In a coordinator: what the servers have said.
    Reports(Reports),
    /// The rest is for a tablet server.
    Own(ServerHealth, Arc<Notify>),
    Replica(BucketId, Option<Box<(BucketState, ReplicaReport)>>),
    TakeReports {
        all: bool,
        reply: Reply<Vec<(BucketId, ReplicaReport)>>,
    },
}

impl Actor for HealthAggregator {
    type Context = Context<Self>;
}

impl HealthAggregator {
    pub fn for_server() -> Self {
        Self::default()
    }

    pub fn for_cluster(state: watch::Receiver<Arc<ClusterState>>, leaders_return: bool) -> Self {
        Self { cluster: Some(ClusterView { state, reports: Reports::default(), leaders_return }), ..Self::default() }
    }

    fn health(&self) -> Health {
        match &self.cluster {
            Some(view) => Health::of_cluster(&view.state.borrow().clone(), &view.reports, view.leaders_return),
            None => Health::of_server(
                self.own.clone(),
                self.replicas.iter().map(|(id, (state, report))| (id, state, report)),
            ),
        }
    }
}

pub async fn describe(aggregator: &Addr<HealthAggregator>) -> Result<Health> {
    ask(aggregator, HealthEvent::Describe).await
}

impl Handler<HealthEvent> for HealthAggregator {
    type Result = ();

    fn handle(&mut self, event: HealthEvent, _: &mut Context<Self>) {
        match event {
            HealthEvent::Describe(reply) => answer(reply, Ok(self.health())),
            HealthEvent::Reports(reports) => {
                if let Some(view) = &mut self.cluster {
                    view.reports = reports;
                }
            }
            HealthEvent::Own(own, bell) => (self.own, self.bell) = (own, bell),
            HealthEvent::Replica(id, None) => drop(self.replicas.remove(&id)),
            HealthEvent::Replica(id, Some(replica)) => {
                if self.replicas.get(&id).is_none_or(|(_, report)| *report != replica.1) {
                    self.unsent.insert(id);
                    self.bell.notify_one();
                }
                self.replicas.insert(id, *replica);
            }
            HealthEvent::TakeReports { all, reply } => {
                let mut ids = std::mem::take(&mut self.unsent);
                if all {
                    ids.extend(self.replicas.keys());
                }
                answer(
                    reply,
                    Ok(ids.into_iter().filter_map(|id| Some((id, self.replicas.get(&id)?.1.clone()))).collect()),
                );
            }
        }
    }
}
