//! Answers health questions from what has been reported, so that asking never touches a bucket
//! or holds up an election. In a coordinator it has the cluster's view; in a tablet server, that
//! server's own.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use actix::prelude::*;
use tokio::sync::Notify;

use super::messages::{Reply, answer, ask};
use crate::cluster::health::{Health, ServerHealth};
use crate::cluster::{News, Policy, Usage, Vitals};
use crate::coordination::Overview;
use crate::model::{BucketId, BucketState, ReplicaReport, Result};

#[derive(Default)]
pub struct HealthAggregator {
    cluster: Option<(Overview, Policy)>,
    own: ServerHealth,
    replicas: BTreeMap<BucketId, (BucketState, ReplicaReport)>,
    usage: HashMap<BucketId, Usage>,
    vitals: Option<Arc<Vitals>>,
    unsent: Unsent,
    /// Calls for a heartbeat.
    bell: Arc<Notify>,
}

/// What no heartbeat has taken yet.
#[derive(Default)]
struct Unsent {
    replicas: BTreeSet<BucketId>,
    usage: BTreeSet<BucketId>,
    vitals: bool,
}

#[derive(Message)]
#[rtype(result = "()")]
pub enum HealthEvent {
    Describe(Reply<Health>),
    /// The rest is for a tablet server.
    Own(Box<ServerHealth>, Arc<Notify>),
    Replica(BucketId, Option<Box<(BucketState, ReplicaReport)>>),
    Measured(Arc<Vitals>, HashMap<BucketId, Usage>),
    TakeNews {
        all: bool,
        reply: Reply<News>,
    },
}

impl Actor for HealthAggregator {
    type Context = Context<Self>;
}

impl HealthAggregator {
    pub fn for_server() -> Self {
        Self::default()
    }

    pub fn for_cluster(overview: Overview, policy: Policy) -> Self {
        Self { cluster: Some((overview, policy)), ..Self::default() }
    }

    fn health(&self) -> Health {
        let Some((overview, policy)) = &self.cluster else {
            let own = ServerHealth { vitals: self.vitals.as_deref().cloned(), ..self.own.clone() };
            return Health::of_server(own, self.replicas.iter().map(|(id, (state, report))| (id, state, report)));
        };
        let (mut health, backups) =
            (Health::of_cluster(&overview.quorum.state(), &overview.reports(), *policy), overview.backups());
        health.reasons.extend(overview.clocks().troubles());
        health.reasons.extend(backups.failure.map(|failure| format!("the metadata cannot be backed up ({failure})")));
        Health { last_backup_ms: backups.last_ms, ..health }
    }

    fn take_news(&mut self, all: bool) -> News {
        let Unsent { mut replicas, mut usage, vitals } = std::mem::take(&mut self.unsent);
        if all {
            replicas.extend(self.replicas.keys());
            usage.extend(self.usage.keys());
        }
        News {
            replicas: replicas.into_iter().filter_map(|id| Some((id, self.replicas.get(&id)?.1.clone()))).collect(),
            usage: usage.into_iter().filter_map(|id| Some((id, *self.usage.get(&id)?))).collect(),
            vitals: self.vitals.clone().filter(|_| all || vitals),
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
            HealthEvent::Own(own, bell) => (self.own, self.bell) = (*own, bell),
            HealthEvent::Replica(id, None) => drop(self.replicas.remove(&id)),
            HealthEvent::Replica(id, Some(replica)) => {
                if self.replicas.get(&id).is_none_or(|(_, report)| *report != replica.1) {
                    self.unsent.replicas.insert(id);
                    self.bell.notify_one();
                }
                self.replicas.insert(id, *replica);
            }
            HealthEvent::Measured(vitals, usage) => {
                let changed = usage.iter().filter(|(id, usage)| self.usage.get(id) != Some(usage));
                self.unsent.usage.extend(changed.map(|(id, _)| *id));
                (self.usage, self.vitals, self.unsent.vitals) = (usage, Some(vitals), true);
            }
            HealthEvent::TakeNews { all, reply } => answer(reply, Ok(self.take_news(all))),
        }
    }
}
