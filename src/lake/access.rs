//! A server's way to the lake.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use dashmap::DashMap;
use futures::future::BoxFuture;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Lake, Slice};
use crate::model::{BucketId, Result, Table, TableId, error};
use crate::runtime::{Background, cores};

#[derive(Clone)]
pub struct LakeSettings {
    /// Historical requests, queued and running.
    pub requests_at_once: usize,
    pub reads_at_once: usize,
    pub cache_disk_bytes: u64,
    pub snapshot_grace: Duration,
}

/// The lake, behind a limit and on threads of its own, so that normal traffic never waits for it.
pub struct LakeAccess {
    pub store: Arc<Lake>,
    /// The oldest snapshot that reads of each table may use, by its stored id.
    floors: DashMap<TableId, u64>,
    requests: Arc<Semaphore>,
    reads: Arc<Semaphore>,
    threads: Background,
}

/// One bucket of one expired partition.
#[derive(Clone)]
pub struct Place {
    pub table: Arc<Table>,
    pub partition: String,
    /// Of the historical partition.
    pub bucket: BucketId,
}

impl LakeAccess {
    pub fn new(store: Lake, settings: &LakeSettings) -> Result<Self> {
        let threads = cores().div_ceil(2).max(2);
        Ok(Self {
            store: Arc::new(store),
            floors: DashMap::new(),
            requests: Arc::new(Semaphore::new(settings.requests_at_once)),
            reads: Arc::new(Semaphore::new(settings.reads_at_once)),
            threads: Background::new("lake", threads)?,
        })
    }

    pub fn admit(&self) -> Result<OwnedSemaphorePermit> {
        let permit = self.requests.clone().try_acquire_owned();
        permit.map_err(|_| {
            error!(HistoricalPartitionThrottled, "the server has too many historical requests; try again shortly")
        })
    }

    pub fn raise_floor(&self, table: TableId, snapshot: u64) {
        if snapshot > self.floor(table) {
            self.floors.entry(table).and_modify(|floor| *floor = snapshot.max(*floor)).or_insert(snapshot);
        }
    }

    pub fn floor(&self, table: TableId) -> u64 {
        self.floors.get(&table).map_or(0, |floor| *floor)
    }

    pub fn forget(&self, table: TableId) {
        self.floors.remove(&table);
        self.store.forget(table);
    }

    /// Dropping the future ends the work.
    pub fn run<T, F>(&self, work: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.threads.run(work)
    }

    pub fn read<T, R>(&self, place: Place, read: R) -> impl Future<Output = Result<T>> + use<T, R>
    where
        T: Send + 'static,
        R: for<'a> FnOnce(&'a Lake, Slice<'a>) -> BoxFuture<'a, Result<T>> + Send + 'static,
    {
        let (store, turns, at_least) = (self.store.clone(), self.reads.clone(), self.floor(place.table.stored_id()));
        self.run(async move {
            let _turn = turns.acquire().await;
            read(
                &store,
                Slice { table: &place.table, at_least, partition: &place.partition, bucket: place.bucket.bucket },
            )
            .await
        })
    }

    /// A missing row is empty.
    pub fn get(&self, place: Place, keys: Vec<Bytes>) -> BoxFuture<'static, Result<Vec<Bytes>>> {
        let found = self.read(place, |store, slice| Box::pin(async move { store.get(slice, &keys).await }));
        Box::pin(async { Ok(found.await?.into_iter().map(Option::unwrap_or_default).collect()) })
    }
}
