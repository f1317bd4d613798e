//! A tablet server's replicas as a whole: starting them, passing orders to them, closing them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use actix::ArbiterHandle;
use futures::future::{join_all, try_join_all};
use tokio::sync::{Semaphore, oneshot};

use super::bucket::{Acks, Content, Damage, Event, Frozen, Removal, Write};
use super::ledger::Line;
use super::supervisor::Transition;
use super::{Host, ServerSettings, ask, session};
use crate::client::Coordinators;
use crate::model::{BucketId, BucketState, Epoch, ErrorCode, Original, Result, Table, TableId, bail, error};
use crate::proto::{Addressee, UpdateMetadataRequest, describe_replicas_response::Replica};
use crate::record::WriterSequence;
use crate::remote::Remote;
use crate::remote_paths;
use crate::replica::fencing;
use crate::runtime::{DataDir, files};
use crate::wire;

const TICK: Duration = Duration::from_secs(1);

/// The leader epoch, the bucket epoch if it is to be checked, and what to delete.
type Stop = (Epoch, Option<Epoch>, Removal);

#[derive(Clone)]
pub struct Replicas {
    pub host: Arc<Host>,
    closing: Arc<AtomicBool>,
    /// Dropping thousands of tables must leave threads and sockets for elections.
    removals: Arc<Semaphore>,
}

impl Replicas {
    /// Opens the logs on disk in the background. They serve nothing until they get an order.
    pub fn start(
        dir: Arc<DataDir>,
        settings: ServerSettings,
        remote: Remote,
        coordinators: Arc<Coordinators>,
        arbiters: Vec<ArbiterHandle>,
    ) -> Result<Self> {
        let (host, proposals) = Host::new(dir, settings, remote, coordinators, arbiters)?;
        let recorded = host.ledger.entries().into_iter().filter(|(_, entry)| entry.deleted_at_ms.is_none());
        let on_disk =
            files::list(&host.dir.path.join("buckets"))?.into_iter().filter_map(|name| BucketId::try_from(name).ok());
        for id in on_disk.chain(recorded.map(|(id, _)| id)) {
            host.bucket_or_new(id);
        }
        tokio::spawn(host.disk.clone().watch());
        tokio::spawn(host.open_files.clone().watch());
        tokio::spawn(session::propose_isr_changes(host.clone(), proposals));
        tokio::spawn(tick(host.clone()));
        Ok(Self { host, closing: Arc::default(), removals: Arc::new(Semaphore::new(4)) })
    }

    /// Registered and taking orders.
    pub fn is_ready(&self) -> bool {
        let registered = self.host.lease.borrow().session != 0 && self.host.routes.is_known();
        (registered || self.host.coordinators.is_empty()) && !self.closing.load(SeqCst) && !self.host.disk.is_hung()
    }

    /// Lets an order through if it is meant for this server and its coordinator has not been replaced.
    pub async fn admit_order(&self, coordinator_epoch: Epoch, addressee: Option<Addressee>) -> Result<()> {
        let (host, session) = (&self.host, self.host.lease.borrow().session);
        if self.closing.load(SeqCst) {
            bail!(Unavailable, "the server is shutting down");
        }
        if let Some(addressee) = addressee.filter(|a| {
            (a.server_id, a.session_id) != (host.id, session) || host.dir.check_cluster(&a.cluster_id).is_err()
        }) {
            bail!(
                UnknownSession,
                "this is server {} in session {session}, not {} in {}",
                host.id,
                addressee.server_id,
                addressee.session_id
            );
        }
        if coordinator_epoch > host.ledger.coordinator_epoch() {
            host.ledger.record(Line::Coordinator(coordinator_epoch)).await?;
        }
        fencing::check_coordinator(host.ledger.coordinator_epoch(), coordinator_epoch)
    }

    /// One result for each distinct bucket. A failure of one neither cancels nor undoes the others.
    pub async fn notify(
        &self,
        tables: HashMap<TableId, Arc<Table>>,
        orders: Vec<(BucketId, Result<BucketState>)>,
    ) -> Vec<(BucketId, Result<()>)> {
        let work = distinct(orders).into_iter().map(|(id, state)| {
            let (this, table) = (self.clone(), tables.get(&id.table).cloned());
            // A task, so that a caller who gives up does not leave a leader half made.
            let order = tokio::spawn(async move { this.order(id, table, state?).await });
            async move { (id, order.await.unwrap_or_else(|_| Err(error!(Unavailable, "the server is shutting down")))) }
        });
        join_all(work).await
    }

    async fn order(&self, id: BucketId, table: Option<Arc<Table>>, state: BucketState) -> Result<()> {
        let table = table
            .filter(|table| id.bucket < table.descriptor.bucket_count && table.is_partitioned() == (id.partition != 0));
        let table = table.ok_or_else(|| error!(UnknownTableOrBucket, "the request has no table with a bucket {id}"))?;
        // Checked here too, so that a refused order does not leave an actor behind.
        fencing::check_order(self.host.ledger.entry(id).map(|entry| entry.order).as_ref(), &state, self.host.id)?;
        let (bucket, epoch) = (self.host.bucket_or_new(id), state.leader_epoch);
        match ask(&bucket, |reply| Event::Order { table, state, reply }).await? {
            Some(lane) => {
                let started = Instant::now();
                ask(&self.host.supervisor, |reply| Transition::MakeLeader { id, epoch, bucket, lane, reply }).await?;
                self.host.metrics.transition_seconds.observe(started.elapsed().as_secs_f64());
                Ok(())
            }
            None => Ok(()),
        }
    }

    pub async fn stop(&self, stops: Vec<(BucketId, Result<Stop>)>) -> Vec<(BucketId, Result<()>)> {
        let stop = |id, (leader_epoch, bucket_epoch, removal)| async move {
            let _turn = self.removals.acquire().await;
            fencing::check_epochs(
                self.host.ledger.entry(id).map(|entry| entry.order).as_ref(),
                leader_epoch,
                bucket_epoch,
            )?;
            ask(&self.host.bucket_or_new(id), |reply| Event::Stop { leader_epoch, bucket_epoch, removal, reply })
                .await?;
            drop(_turn);
            match removal {
                Removal::LocalAndRemote => {
                    let _turn = self.host.uploads.acquire().await;
                    self.host.remote.delete(&remote_paths::bucket_prefix(id)).await
                }
                _ => Ok(()),
            }
        };
        join_all(distinct(stops).into_iter().map(|(id, how)| async move { (id, async { stop(id, how?).await }.await) }))
            .await
    }

    pub async fn describe(&self, coordinator_epoch: Epoch, damage: Damage) -> Result<Vec<Replica>> {
        let (mut deleted, mut entries) = (Vec::new(), self.host.ledger.entries());
        entries.retain(|id, _| !self.host.buckets.contains_key(id));
        for (id, entry) in entries {
            match entry.deleted_at_ms {
                None => drop(self.host.bucket_or_new(id)),
                Some(_) => {
                    let error = Some(error!(UnknownTableOrBucket, "the replica has been deleted").into());
                    deleted.push(Replica {
                        state: Some(wire::bucket_state(id, &entry.order)),
                        error,
                        ..Default::default()
                    });
                }
            }
        }
        let asked: Vec<_> = self
            .host
            .buckets
            .iter()
            .map(|hosted| ask(&hosted.actor, |reply| Event::Describe { coordinator_epoch, damage, reply }))
            .collect();
        Ok([try_join_all(asked).await?, deleted].concat())
    }

    pub fn update_routes(&self, update: UpdateMetadataRequest) -> Result<()> {
        let dropped = update.dropped_tables.clone();
        self.host.routes.update(update)?;
        self.host.dir.raise_format_level(self.host.routes.format_level())?;
        dropped.into_iter().for_each(|table| self.host.lake.forget(table));
        Ok(())
    }

    pub async fn freeze(&self, id: BucketId) -> Result<Frozen> {
        ask(&self.bucket(id)?, Event::Freeze).await
    }

    /// Returns once the historical bucket has committed every one of the batches, or knows a later one.
    pub async fn adopt_writers(&self, id: BucketId, original: Original, batches: Vec<WriterSequence>) -> Result<()> {
        let bucket = self.bucket(id)?;
        for batches in batches.chunks(1024) {
            let adopt = |batch: &WriterSequence| {
                let (content, permit) = (Content::Adopt(original.clone(), *batch), self.host.budget.writes.charge(0));
                let write = Write { content, acks: Acks::All, sparse_sequences: true, permit, _admitted: None };
                ask(&bucket, |reply| Event::Write(Box::new(write), reply))
            };
            let failures = join_all(batches.iter().map(adopt)).await.into_iter().filter_map(Result::err);
            failures.filter(|error| error.code != ErrorCode::OutOfOrderSequence).try_for_each(Err)?;
        }
        Ok(())
    }

    /// The numbers of running and of queued leader transitions.
    pub async fn transitions(&self) -> Result<(usize, usize)> {
        ask(&self.host.supervisor, Transition::Count).await
    }

    /// Refuses new orders, ends the transitions, and stops every replica from serving. The future
    /// that it gives back ends once storage is closed, and says whether every log was synced.
    pub async fn close(&self) -> impl Future<Output = Result<()>> + use<> {
        self.closing.store(true, SeqCst);
        let host = self.host.clone();
        host.tierings.stop_all();
        let _ =
            ask(&host.supervisor, |reply| Transition::Shutdown { grace: host.settings.transition_grace, reply }).await;
        host.closing_since.get_or_init(Instant::now);
        let close = |bucket: &actix::Addr<_>| {
            let (halted, has_halted) = oneshot::channel();
            (has_halted, ask(bucket, |closed| Event::Close { halted, closed }))
        };
        let (halted, closed): (Vec<_>, Vec<_>) = host.buckets.iter().map(|hosted| close(&hosted.actor)).unzip();
        join_all(halted).await;
        async move {
            let closed = join_all(closed).await;
            join_all([&host.loaders, &host.readers, &host.syncers].map(|workers| workers.drained())).await;
            closed.into_iter().collect()
        }
    }
}

/// A bucket that a request names twice is refused, untouched.
fn distinct<T>(items: Vec<(BucketId, Result<T>)>) -> BTreeMap<BucketId, Result<T>> {
    let mut distinct = BTreeMap::new();
    for (id, item) in items {
        distinct
            .entry(id)
            .and_modify(|item| *item = Err(error!(InvalidRequest, "the request names bucket {id} twice")))
            .or_insert(item);
    }
    distinct
}

/// One timer for all buckets, so that thousands of idle ones cost next to nothing.
async fn tick(host: Arc<Host>) {
    loop {
        tokio::time::sleep(TICK).await;
        if !host.disk.is_hung() {
            host.buckets.iter().for_each(|hosted| hosted.actor.do_send(Event::Tick));
        }
    }
}
