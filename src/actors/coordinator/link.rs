//! Brings one session of one server in line with the replicated state, through `Control`. It sends
//! differences, so a failed call needs no memory of its own: the difference is simply still there.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use crate::client::transport::Channel;
use actix::Addr;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::watch;
use tokio::time::sleep;

use super::{Coordinator, Event};
use crate::actors::Damage;
use crate::client::transport::{self, Backoff, REPLY_BYTES_MAX, within};
use crate::cluster::ClusterState;
use crate::cluster::logs::{LogReport, LogState};
use crate::model::{BucketId, Epoch, NodeId, Result, SessionId};
use crate::proto::assign_tiering_request::Assignment;
use crate::proto::stop_replica_request::{Reason, Replica};
use crate::proto::{self, Addressee, BucketResult, control_client::ControlClient};
use crate::quorum::Quorum;
use crate::wire;

const PATIENCE: Duration = Duration::from_secs(30);
const RETIRING_PATIENCE: Duration = Duration::from_secs(5);
/// A reply to an order waits for recovery, which can be long. Keep-alives notice a dead server.
const ORDER_PATIENCE: Duration = Duration::from_secs(3600);
const BUCKETS_PER_CALL: usize = 512;

/// Calls to one server in one session.
#[derive(Clone)]
pub(super) struct Control {
    client: ControlClient<Channel>,
    coordinator_epoch: Epoch,
    addressee: Option<Addressee>,
}

impl Control {
    pub fn new(cluster: &ClusterState, server: &proto::Server, coordinator_epoch: Epoch) -> Result<Self> {
        let address = if server.peer_address.is_empty() { &server.address } else { &server.peer_address };
        let client = ControlClient::new(transport::channel(address)?).max_decoding_message_size(REPLY_BYTES_MAX);
        let addressee =
            Addressee { cluster_id: cluster.cluster_id.clone(), server_id: server.id, session_id: server.session_id };
        Ok(Self { client, coordinator_epoch, addressee: Some(addressee) })
    }

    pub async fn freeze(self, bucket: BucketId) -> Result<proto::FreezeBucketResponse> {
        let Self { mut client, coordinator_epoch, addressee } = self;
        within(
            RETIRING_PATIENCE,
            client.freeze_bucket(proto::FreezeBucketRequest {
                coordinator_epoch,
                addressee,
                bucket: Some(bucket.into()),
            }),
        )
        .await
    }

    pub async fn adopt(
        self,
        bucket: BucketId,
        original: proto::Partition,
        writers: Vec<proto::WriterBatch>,
    ) -> Result<()> {
        let Self { mut client, coordinator_epoch, addressee } = self;
        let request = proto::AdoptWritersRequest {
            coordinator_epoch,
            addressee,
            bucket: Some(bucket.into()),
            original: Some(original),
            writers,
        };
        within(RETIRING_PATIENCE, client.adopt_writers(request)).await.map(drop)
    }

    pub async fn describe(self, damage: Damage) -> Result<Vec<(BucketId, LogReport)>> {
        self.replicas(PATIENCE, damage).await?.into_iter().map(wire::log_report).collect()
    }

    pub async fn replicas(
        self,
        patience: Duration,
        damage: Damage,
    ) -> Result<Vec<proto::describe_replicas_response::Replica>> {
        let Self { mut client, coordinator_epoch, addressee } = self;
        let request =
            proto::DescribeReplicasRequest { coordinator_epoch, addressee, survey_damage: damage == Damage::Survey };
        Ok(within(patience, client.describe_replicas(request)).await?.replicas)
    }
}

pub(super) async fn run(
    quorum: Arc<Quorum>,
    server: proto::Server,
    epoch: Epoch,
    routed: watch::Sender<u64>,
    coordinator: Addr<Coordinator>,
) {
    let Ok(control) = Control::new(&quorum.state(), &server, epoch) else { return };
    let (sent, hosted, stopping, calls) = Default::default();
    let orders =
        Orders { control: control.clone(), server: server.id, coordinator, sent, hosted, stopping, calls, failures: 0 };
    tokio::join!(
        push_tiering(control.clone(), quorum.subscribe(), (server.id, server.session_id)),
        push_routes(control, quorum.subscribe(), routed),
        orders.run(quorum.subscribe())
    );
}

async fn push_tiering(
    mut control: Control,
    mut state: watch::Receiver<Arc<ClusterState>>,
    tierer: (NodeId, SessionId),
) {
    let (mut sent, mut backoff) = (None, Backoff::default());
    loop {
        let cluster = state.borrow_and_update().clone();
        let own = cluster.lakes.iter().filter(|(_, lake)| lake.tierer == Some(tierer));
        let assignments =
            own.map(|(table, lake)| Assignment { table_id: *table, epoch: lake.epoch, nudges: lake.nudges }).collect();
        let request = proto::AssignTieringRequest {
            coordinator_epoch: control.coordinator_epoch,
            addressee: control.addressee.clone(),
            assignments,
        };
        if sent.as_ref() != Some(&request) {
            sent = within(PATIENCE, control.client.assign_tiering(request.clone())).await.ok().map(|_| request);
        }
        if sent.is_none() {
            backoff.pause().await;
        } else if state.changed().await.is_err() {
            return;
        }
    }
}

async fn push_routes(mut control: Control, mut state: watch::Receiver<Arc<ClusterState>>, routed: watch::Sender<u64>) {
    let (mut sent, mut backoff) = (None::<Arc<ClusterState>>, Backoff::default());
    loop {
        let cluster = state.borrow_and_update().clone();
        if let Some(update) = crate::wire::routes_since(&cluster, sent.as_deref()) {
            let request = proto::UpdateMetadataRequest {
                coordinator_epoch: control.coordinator_epoch,
                addressee: control.addressee.clone(),
                ..update
            };
            if within(PATIENCE, control.client.update_metadata(request)).await.is_err() {
                // It may or may not have arrived, so there is no known state to send a difference from.
                sent = None;
                backoff.pause().await;
                continue;
            }
        }
        routed.send_replace(cluster.version);
        (sent, backoff) = (Some(cluster), Backoff::default());
        if state.changed().await.is_err() {
            return;
        }
    }
}

enum Finished {
    Described(Result<Vec<(BucketId, LogReport)>>),
    /// Each order with its bucket epoch, and whether it told this server to step down.
    Notified(Vec<(BucketId, Epoch, bool)>, HashSet<BucketId>),
    Stopped(Vec<BucketId>, HashSet<BucketId>),
    /// The pause after a failure is over.
    Resend(Vec<(BucketId, Option<Epoch>)>),
}

struct Orders {
    control: Control,
    server: NodeId,
    coordinator: Addr<Coordinator>,
    /// The bucket epoch of each order that is answered, in flight or waiting to be resent.
    sent: HashMap<BucketId, Epoch>,
    hosted: HashSet<BucketId>,
    stopping: HashSet<BucketId>,
    calls: FuturesUnordered<BoxFuture<'static, Finished>>,
    failures: u32,
}

fn succeeded(results: Result<Vec<BucketResult>>) -> HashSet<BucketId> {
    results
        .into_iter()
        .flatten()
        .filter(|result| result.error.is_none())
        .map(|result| wire::bucket_id(result.bucket))
        .collect()
}

impl Orders {
    /// Several calls may be in flight, so a slow recovery holds up no later order. Epochs sort them out.
    async fn run(mut self, mut state: watch::Receiver<Arc<ClusterState>>) {
        self.calls.push(self.control.clone().describe(Damage::Mention).map(Finished::Described).boxed());
        loop {
            let cluster = state.borrow_and_update().clone();
            if cluster.coordinator_epoch != self.control.coordinator_epoch {
                return;
            }
            self.send_orders(&cluster);
            self.send_stops(&cluster);
            tokio::select! {
                Some(finished) = self.calls.next() => self.on_finished(finished),
                changed = state.changed() => if changed.is_err() { return },
            }
        }
    }

    fn send_orders(&mut self, cluster: &ClusterState) {
        let assigned = cluster
            .buckets
            .iter()
            .filter(|(_, bucket)| bucket.has_orders() && bucket.state.replicas.contains(&self.server));
        let due = assigned.filter(|(id, bucket)| {
            self.sent.get(id) != Some(&bucket.state.bucket_epoch) && !self.stopping.contains(id)
        });
        // A step-down's reply is awaited, so it does not share a call with anything slow.
        let (step_downs, others): (Vec<_>, Vec<_>) =
            due.partition(|(_, bucket)| bucket.state.step_down && bucket.state.leader == Some(self.server));
        for (chunk, step_down) in step_downs
            .chunks(BUCKETS_PER_CALL)
            .map(|c| (c, true))
            .chain(others.chunks(BUCKETS_PER_CALL).map(|c| (c, false)))
        {
            let tables: BTreeMap<_, _> =
                chunk.iter().map(|(id, _)| (id.table, &*cluster.tables[&id.table].table)).collect();
            let orders: Vec<_> =
                chunk.iter().map(|(id, bucket)| (**id, bucket.state.bucket_epoch, step_down)).collect();
            self.sent.extend(orders.iter().map(|(id, epoch, _)| (*id, *epoch)));
            self.hosted.extend(orders.iter().map(|(id, ..)| *id));
            let Control { mut client, coordinator_epoch, addressee } = self.control.clone();
            let buckets = chunk.iter().map(|(id, bucket)| wire::bucket_state(**id, &bucket.state)).collect();
            let request = proto::NotifyLeaderAndIsrRequest {
                coordinator_epoch,
                addressee,
                tables: tables.into_values().map(Into::into).collect(),
                buckets,
            };
            let call = async move {
                within(ORDER_PATIENCE, client.notify_leader_and_isr(request)).await.map(|reply| reply.results)
            };
            self.calls.push(call.map(|results| Finished::Notified(orders, succeeded(results))).boxed());
        }
    }

    /// A replica of a bucket that the state has never known is left alone.
    fn send_stops(&mut self, cluster: &ClusterState) {
        // Above every epoch of this generation, but below those of a restore that brings the table back.
        let last_epoch = cluster.coordinator_epoch | u64::from(u32::MAX);
        let stop = |id: &BucketId| match cluster.buckets.get(id) {
            Some(bucket) if bucket.has_orders() && !bucket.state.replicas.contains(&self.server) => {
                Some((*id, bucket.state.leader_epoch, bucket.state.bucket_epoch, Reason::Moved))
            }
            None if cluster.was_dropped(*id) => Some((*id, last_epoch, last_epoch, Reason::Dropped)),
            _ => None,
        };
        let stops: Vec<_> = self.hosted.difference(&self.stopping).filter_map(stop).collect();
        for chunk in stops.chunks(BUCKETS_PER_CALL) {
            let ids: Vec<_> = chunk.iter().map(|(id, ..)| *id).collect();
            self.stopping.extend(&ids);
            let replica = |&(id, leader_epoch, bucket_epoch, reason): &(BucketId, _, _, Reason)| Replica {
                bucket: Some(id.into()),
                leader_epoch,
                bucket_epoch: Some(bucket_epoch),
                reason: reason.into(),
            };
            let Control { mut client, coordinator_epoch, addressee } = self.control.clone();
            let request = proto::StopReplicaRequest {
                coordinator_epoch,
                addressee,
                replicas: chunk.iter().map(replica).collect(),
            };
            let call =
                async move { within(ORDER_PATIENCE, client.stop_replica(request)).await.map(|reply| reply.results) };
            self.calls.push(call.map(|results| Finished::Stopped(ids, succeeded(results))).boxed());
        }
    }

    fn on_finished(&mut self, finished: Finished) {
        match finished {
            Finished::Described(Ok(replicas)) => {
                let with_files = replicas.iter().filter(|(_, report)| report.log != LogState::Deleted);
                self.hosted.extend(with_files.map(|(id, _)| *id))
            }
            Finished::Described(Err(_)) => {
                let (pause, control) = (self.pause(), self.control.clone());
                self.calls.push(pause.then(|()| control.describe(Damage::Mention)).map(Finished::Described).boxed());
            }
            Finished::Notified(orders, done) => {
                let (done, failed): (Vec<_>, Vec<_>) = orders.into_iter().partition(|(id, ..)| done.contains(id));
                let stepped_down: Vec<_> =
                    done.into_iter().filter(|(.., step_down)| *step_down).map(|(id, epoch, _)| (id, epoch)).collect();
                if !stepped_down.is_empty() {
                    self.coordinator.do_send(Event::SteppedDown(stepped_down));
                }
                self.resend_later(failed.into_iter().map(|(id, epoch, _)| (id, Some(epoch))).collect());
            }
            Finished::Stopped(ids, done) => {
                for id in &done {
                    self.hosted.remove(id);
                    self.stopping.remove(id);
                    self.sent.remove(id);
                }
                self.resend_later(ids.into_iter().filter(|id| !done.contains(id)).map(|id| (id, None)).collect());
            }
            Finished::Resend(failed) => {
                for (id, order) in failed {
                    match order {
                        Some(epoch) if self.sent.get(&id) == Some(&epoch) => drop(self.sent.remove(&id)),
                        Some(_) => {}
                        None => drop(self.stopping.remove(&id)),
                    }
                }
            }
        }
    }

    fn resend_later(&mut self, failed: Vec<(BucketId, Option<Epoch>)>) {
        if failed.is_empty() {
            self.failures = 0;
        } else {
            let pause = self.pause();
            self.calls.push(pause.map(|()| Finished::Resend(failed)).boxed());
        }
    }

    fn pause(&mut self) -> tokio::time::Sleep {
        self.failures += 1;
        sleep(Duration::from_millis(5 << self.failures.min(8)))
    }
}
