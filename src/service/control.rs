//! The coordinator's requests on their way to this server's replicas.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use actix::Addr;
use futures::future::{join_all, try_join_all};
use tabletd_core::control::{Damage, Description, Frozen, Stop};
use tokio::sync::Semaphore;

use super::hosted::Hosted;
use crate::actors::bucket::Starter;
use crate::actors::messages::ask;
use crate::actors::supervisor::{Transition, TransitionSupervisor};
use crate::actors::tiering::Tierings;
use crate::client::Router;
use crate::model::{BucketId, BucketState, CoordinatorEpoch, ErrorCode, Original, Result, Table, TableId, bail, error};
use crate::proto::assign_tiering_request::Assignment;
use crate::proto::{Addressee, Partition, UpdateMetadataRequest};
use crate::record::WriterSequence;
use crate::replica::ledger::{Contents, Line};
use crate::replica::{Acks, Content, Lane, Request, Sequences, Write, fencing};

/// Dropping thousands of tables must leave threads and sockets for elections.
const REMOVALS_AT_ONCE: usize = 4;

pub struct Control {
    hosted: Arc<Hosted>,
    starter: Starter,
    supervisor: Addr<TransitionSupervisor>,
    tierings: Arc<Tierings>,
    is_closing: AtomicBool,
    removals: Semaphore,
}

impl Control {
    pub fn new(
        hosted: Arc<Hosted>,
        starter: Starter,
        supervisor: Addr<TransitionSupervisor>,
        tierings: Arc<Tierings>,
    ) -> Self {
        Self {
            hosted,
            starter,
            supervisor,
            tierings,
            is_closing: AtomicBool::new(false),
            removals: Semaphore::new(REMOVALS_AT_ONCE),
        }
    }

    /// Registered and taking orders.
    pub fn is_ready(&self) -> bool {
        let membership = &self.hosted.membership;
        let is_registered = membership.session() != Default::default() && membership.routes.is_known();
        (is_registered || membership.coordinators.is_empty())
            && !self.is_closing.load(SeqCst)
            && !self.hosted.disks.disk.is_hung()
    }

    pub fn refuse_further_orders(&self) {
        self.is_closing.store(true, SeqCst);
        self.tierings.stop_all();
    }

    /// Lets a request through if it is meant for this server and its coordinator has not been replaced.
    pub async fn admit(&self, epoch: CoordinatorEpoch, addressee: Option<Addressee>) -> Result<()> {
        let (membership, ledger) = (&self.hosted.membership, &self.hosted.disks.ledger);
        let (id, session) = (membership.id(), membership.session());
        if self.is_closing.load(SeqCst) {
            bail!(Unavailable, "the server is shutting down");
        }
        if let Some(Addressee { server_id, session_id, cluster_id }) = addressee
            && ((server_id, session_id) != (id, session.0) || membership.dir.check_cluster(&cluster_id).is_err())
        {
            bail!(UnknownSession, "this is server {id} in session {session}, not {server_id} in {session_id}");
        }
        if epoch > ledger.coordinator_epoch() {
            ledger.record(Line::Coordinator(epoch)).await?;
        }
        fencing::check_coordinator(ledger.coordinator_epoch(), epoch)
    }

    /// One result for each distinct bucket. A failure of one neither cancels nor undoes the others.
    pub async fn notify(
        self: &Arc<Self>,
        tables: HashMap<TableId, Arc<Table>>,
        partitions: Vec<Partition>,
        orders: Vec<(BucketId, Result<BucketState>)>,
    ) -> Vec<(BucketId, Result<()>)> {
        // An archive shows format level 2, even before the routes do.
        if orders.iter().flat_map(|(_, order)| order).any(|order| order.lifecycle.archive.is_some()) {
            let names = partitions.into_iter().map(|named| Line::Partition(named.table_id, named.id, named.name));
            tables
                .values()
                .cloned()
                .map(Line::Table)
                .chain(names)
                .for_each(|line| self.hosted.disks.ledger.define(line));
        }
        let work = distinct(orders).into_iter().map(|(id, state)| {
            let (this, table) = (self.clone(), tables.get(&id.table).cloned());
            // A task, so that a caller who gives up does not leave a leader half made.
            let order = tokio::spawn(async move { this.order(id, table, state?).await });
            async move { (id, order.await.unwrap_or_else(|_| Err(error!(Unavailable, "the server is shutting down")))) }
        });
        join_all(work).await
    }

    fn last_order(&self, id: BucketId) -> Option<BucketState> {
        self.hosted.disks.ledger.entry(id).map(|entry| entry.order)
    }

    async fn order(&self, id: BucketId, table: Option<Arc<Table>>, state: BucketState) -> Result<()> {
        let table = table.filter(|table| {
            id.bucket < table.bucket_count(id.partition) && table.is_partitioned() == (id.partition != 0)
        });
        let table = table.ok_or_else(|| error!(UnknownTableOrBucket, "the request has no table with a bucket {id}"))?;
        // Checked here too, so that a refused order does not leave an actor behind.
        fencing::check_order(self.last_order(id).as_ref(), &state, self.hosted.membership.id())?;
        let (bucket, epoch) = (self.starter.get_or_start(id), state.leader_epoch);
        if let Some(lane) = bucket.ask::<Option<Lane>>(Request::Order(table, Box::new(state))).await? {
            let started = Instant::now();
            ask(&self.supervisor, |reply| Transition::MakeLeader { id, epoch, bucket, lane, reply }).await?;
            self.hosted.metrics.transition_seconds.observe(started.elapsed().as_secs_f64());
        }
        Ok(())
    }

    pub async fn stop(&self, stops: Vec<(BucketId, Result<Stop>)>) -> Vec<(BucketId, Result<()>)> {
        let stop = |id, stop: Result<Stop>| async move {
            let (stop, _turn) = (stop?, self.removals.acquire().await);
            fencing::check_epochs(self.last_order(id).as_ref(), stop.leader_epoch, stop.bucket_epoch)?;
            self.starter.get_or_start(id).ask(Request::Stop(stop)).await
        };
        join_all(distinct(stops).into_iter().map(|(id, how)| async move { (id, stop(id, how).await) })).await
    }

    pub async fn describe(&self, epoch: CoordinatorEpoch, damage: Damage) -> Result<Vec<(BucketId, Description)>> {
        let (registry, mut deleted) = (&self.hosted.registry, Vec::new());
        for (id, entry) in self.hosted.disks.ledger.entries().into_iter().filter(|(id, _)| registry.get(*id).is_none())
        {
            match entry.describe_deleted() {
                Some(description) => deleted.push((id, description)),
                None => drop(self.starter.get_or_start(id)),
            }
        }
        let asked = registry.each(|id, listing| {
            let description = listing.address.ask(Request::Describe(epoch, damage));
            async move { description.await.map(|description| (id, description)) }
        });
        Ok([try_join_all(asked).await?, deleted].concat())
    }

    pub fn remembered(&self) -> Contents {
        self.hosted.disks.ledger.contents()
    }

    pub fn update_routes(&self, update: UpdateMetadataRequest) -> Result<()> {
        let membership = &self.hosted.membership;
        let mut dropped = Vec::from_iter(update.dropped_tables.iter().filter_map(|id| membership.routes.table(*id)));
        // One that is only renamed keeps its lake.
        let renamed = update.metadata.iter().flat_map(|metadata| &metadata.tables).flat_map(|table| &table.renamed);
        renamed.for_each(|renamed| dropped.retain(|routes| routes.table.stored_id() != renamed.stored_id));
        membership.routes.update(update)?;
        membership.dir.raise_format_level(membership.routes.format_level())?;
        dropped.into_iter().for_each(|routes| self.hosted.lakes.forget(routes.table.stored_id()));
        Ok(())
    }

    pub fn assign_tiering(&self, router: &Arc<Router>, assignments: Vec<Assignment>) {
        self.tierings.assign(router, assignments);
    }

    pub async fn freeze(&self, id: BucketId) -> Result<Frozen> {
        self.hosted.replica(id)?.ask(Request::Freeze).await
    }

    /// Returns once the historical bucket has committed every one of the batches, or knows a later one.
    pub async fn adopt_writers(&self, id: BucketId, original: Original, batches: Vec<WriterSequence>) -> Result<()> {
        let bucket = self.hosted.replica(id)?;
        for batches in batches.chunks(1024) {
            let adopt = |batch: &WriterSequence| {
                let (content, permit) = (Content::Adopt(original.clone(), *batch), self.hosted.budget.writes.charge(0));
                let write = Write { content, acks: Acks::All, sequences: Sequences::Sparse, permit };
                bucket.ask::<crate::replica::Receipt>(Request::Write(Box::new(write)))
            };
            let failures = join_all(batches.iter().map(adopt)).await.into_iter().filter_map(Result::err);
            failures.filter(|error| error.code != ErrorCode::OutOfOrderSequence).try_for_each(Err)?;
        }
        Ok(())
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
