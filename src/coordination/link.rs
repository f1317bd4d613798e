//! Brings one session of one server in line with the replicated state: its orders, its routes and its tiering.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder, Retryable};
use futures::future::{BoxFuture, OptionFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tabletd_core::control::{Damage, Stop, StopReason};
use tokio::sync::watch;

use super::adoption::adopt;
use super::control::{Control, PATIENCE};
use crate::client::transport::Backoff;
use crate::cluster::ClusterState;
use crate::cluster::orders::{Call, Orders, Receipt};
use crate::model::{BucketEpoch, BucketId, CoordinatorEpoch, ErrorCode, SessionId};
use crate::proto::{self, assign_tiering_request::Assignment};
use crate::quorum::Quorum;
use crate::remote::Remote;
use crate::{remote_paths, wire};

const ADOPTION_PATIENCE: Duration = Duration::from_secs(2);

pub struct Link {
    pub quorum: Arc<Quorum>,
    pub remote: Remote,
    pub server: proto::Server,
    pub epoch: CoordinatorEpoch,
}

enum Finished {
    Answered(Call, BTreeSet<BucketId>),
    /// The pause after a failure is over.
    Paused(Call),
}

fn pauses() -> ExponentialBuilder {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(10))
        .with_max_delay(Duration::from_millis(1280))
        .without_max_times()
}

impl Link {
    /// `routed` follows the version of the state by which the server routes.
    pub async fn run(self, routed: watch::Sender<u64>, on_stepped_down: impl Fn(Vec<(BucketId, BucketEpoch)>)) {
        let Ok(control) = Control::new(&self.quorum.state(), &self.server, self.epoch) else { return };
        let routes = async {
            // Readers would find no rows in a partition that was missing from the routes.
            let mut adopted = self.adopt(&control).boxed();
            let rest = tokio::time::timeout(ADOPTION_PATIENCE, &mut adopted).await.is_err().then_some(adopted);
            tokio::join!(self.push_routes(&control, routed), OptionFuture::from(rest))
        };
        tokio::join!(self.push_tiering(&control), routes, self.push_orders(&control, on_stepped_down));
    }

    async fn adopt(&self, control: &Control) {
        let attempt = || adopt(&self.quorum, &self.remote, (self.server.id, control));
        let warn = |error: &_, _| tracing::warn!("server {} has yet to show what it holds: {error}", self.server.id);
        let _ = attempt.retry(pauses()).notify(warn).await;
    }

    async fn push_tiering(&self, control: &Control) {
        let (mut state, mut sent, mut backoff) = (self.quorum.subscribe(), None, Backoff::default());
        let tierer = Some((self.server.id, SessionId(self.server.session_id)));
        loop {
            let cluster = state.borrow_and_update().clone();
            let own = cluster.lakes.iter().filter(|(_, lake)| lake.tierer == tierer);
            let assignments = own.map(|(table, lake)| Assignment {
                table_id: cluster.tables[table].table.public_id(),
                epoch: lake.epoch.0,
                nudges: lake.nudges,
            });
            let assignments = Vec::from_iter(assignments);
            if sent.as_ref() != Some(&assignments) {
                sent = control.clone().assign_tiering(assignments.clone()).await.ok().map(|()| assignments);
            }
            if sent.is_none() {
                backoff.pause().await;
            } else if state.changed().await.is_err() {
                return;
            }
        }
    }

    async fn push_routes(&self, control: &Control, routed: watch::Sender<u64>) {
        let (mut state, mut sent, mut backoff) =
            (self.quorum.subscribe(), None::<Arc<ClusterState>>, Backoff::default());
        loop {
            let cluster = state.borrow_and_update().clone();
            if let Some(update) = wire::routes_since(&cluster, sent.as_deref())
                && let Err(error) = control.clone().update_routes(update).await
            {
                // A server that has only just registered may not have its session yet.
                if !error.code.is_retriable() && error.code != ErrorCode::UnknownSession {
                    tracing::warn!("server {} has refused its routes: {error}", self.server.id);
                }
                // It may or may not have arrived, so there is no known state to send a difference from.
                sent = None;
                backoff.pause().await;
                continue;
            }
            routed.send_replace(cluster.version);
            sent = Some(cluster);
            backoff = Backoff::default();
            if state.changed().await.is_err() {
                return;
            }
        }
    }

    async fn push_orders(&self, control: &Control, on_stepped_down: impl Fn(Vec<(BucketId, BucketEpoch)>)) {
        let (mut state, mut orders) = (self.quorum.subscribe(), Orders::new(self.server.id));
        let (mut calls, mut next_pauses) = (FuturesUnordered::new(), pauses().build());
        let describe = || control.clone().describe(PATIENCE, Damage::Mention);
        let mut described = std::pin::pin!(describe.retry(pauses()).fuse());
        loop {
            let cluster = state.borrow_and_update().clone();
            if cluster.coordinator_epoch != self.epoch {
                return;
            }
            calls.extend(orders.due(&cluster).into_iter().map(|call| self.make(call, control.clone(), &cluster)));
            tokio::select! {
                Ok(replicas) = &mut described => orders.on_described(&replicas),
                Some(finished) = calls.next() => match finished {
                    Finished::Paused(failed) => orders.retry(failed),
                    Finished::Answered(call, done) => {
                        let Receipt { stepped_down, failed } = orders.on_answer(call, &done);
                        if !stepped_down.is_empty() {
                            on_stepped_down(stepped_down);
                        }
                        match failed {
                            Some(failed) => {
                                let pause = tokio::time::sleep(next_pauses.next().expect("there is no limit on attempts"));
                                calls.push(pause.map(|()| Finished::Paused(failed)).boxed());
                            }
                            None => next_pauses = pauses().build(),
                        }
                    }
                },
                changed = state.changed() => if changed.is_err() { return },
            }
        }
    }

    fn make(&self, call: Call, control: Control, cluster: &ClusterState) -> BoxFuture<'static, Finished> {
        let done = match &call {
            Call::Order(orders) | Call::StepDown(orders) => control.order(cluster, orders).boxed(),
            Call::Stop(stops) => stop(control, self.remote.clone(), stops.clone()).boxed(),
        };
        done.map(|done| Finished::Answered(call, done)).boxed()
    }
}

/// A leader may have finished an upload after its dropped table's files were deleted. It uploads no more once it has
/// stopped, so whatever is there then is deleted, and only then does the stop count as done.
async fn stop(control: Control, remote: Remote, stops: Vec<(BucketId, Stop)>) -> BTreeSet<BucketId> {
    let mut done = control.stop(&stops).await;
    for (id, _) in stops.iter().filter(|(_, stop)| stop.reason == StopReason::Dropped) {
        if done.contains(id) && remote.delete(&remote_paths::bucket_prefix(*id)).await.is_err() {
            done.remove(id);
        }
    }
    done
}
