//! The historical partition's reads: local entries first, and the lake for what they do not know.
//!
//! A local entry is removed only after the table's floor has been raised to a lake snapshot that
//! holds it. So a reader who looks locally first, and at the floor afterwards, misses nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use dashmap::DashMap;
use tokio::runtime::{Handle, Runtime};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::task::AbortOnDropHandle;

use super::bucket::{Read, RowsView};
use super::serving::{PAGE_BYTES, READ_TIMEOUT, by_deadline};
use super::{LakeSettings, Replicas};
use crate::kv::{Page, historical};
use crate::lake::{Lake, Slice};
use crate::model::{BucketId, Result, Table, TableId, bail, error};
use crate::runtime::Permit;

/// The lake, behind a limit and on threads of its own, so that normal traffic never waits for it.
pub struct LakeAccess {
    pub store: Arc<Lake>,
    /// The oldest snapshot that reads of each table may use.
    floors: DashMap<TableId, u64>,
    requests: Arc<Semaphore>,
    reads: Arc<Semaphore>,
    threads: Handle,
    runtime: Option<Runtime>,
}

impl Drop for LakeAccess {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// One bucket of one expired partition.
#[derive(Clone)]
pub(super) struct Place {
    pub table: Arc<Table>,
    pub partition: String,
    /// Of the historical partition.
    pub bucket: BucketId,
}

impl LakeAccess {
    pub(super) fn new(store: Lake, settings: &LakeSettings) -> Result<Self> {
        let threads = std::thread::available_parallelism().map_or(2, usize::from).div_ceil(2).max(2);
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(threads)
            .thread_name("lake")
            .enable_all()
            .build()?;
        Ok(Self {
            store: Arc::new(store),
            floors: DashMap::new(),
            requests: Arc::new(Semaphore::new(settings.requests_at_once)),
            reads: Arc::new(Semaphore::new(settings.reads_at_once)),
            threads: runtime.handle().clone(),
            runtime: Some(runtime),
        })
    }

    pub(super) fn admit(&self) -> Result<OwnedSemaphorePermit> {
        let permit = self.requests.clone().try_acquire_owned();
        permit.map_err(|_| {
            error!(HistoricalPartitionThrottled, "the server has too many historical requests; try again shortly")
        })
    }

    pub(super) fn raise_floor(&self, table: TableId, snapshot: u64) {
        if snapshot > self.floor(table) {
            self.floors.entry(table).and_modify(|floor| *floor = snapshot.max(*floor)).or_insert(snapshot);
        }
    }

    fn floor(&self, table: TableId) -> u64 {
        self.floors.get(&table).map_or(0, |floor| *floor)
    }

    pub(super) fn forget(&self, table: TableId) {
        self.floors.remove(&table);
        self.store.forget(table);
    }

    /// Dropping the future ends the work.
    pub(super) fn run<T, F>(&self, work: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let task = AbortOnDropHandle::new(self.threads.spawn(work));
        async { task.await.unwrap_or_else(|_| Err(error!(Unavailable, "the server is stopping"))) }
    }

    fn read<T, R>(&self, place: Place, read: R) -> impl Future<Output = Result<T>> + use<T, R>
    where
        T: Send + 'static,
        R: for<'a> FnOnce(&'a Lake, Slice<'a>) -> futures::future::BoxFuture<'a, Result<T>> + Send + 'static,
    {
        let (store, turns, at_least) = (self.store.clone(), self.reads.clone(), self.floor(place.table.id));
        self.run(async move {
            let _turn = turns.acquire().await;
            read(
                &store,
                Slice { table: &place.table, at_least, partition: &place.partition, bucket: place.bucket.bucket },
            )
            .await
        })
    }

    pub(super) fn get(
        &self,
        place: Place,
        keys: Vec<Bytes>,
    ) -> futures::future::BoxFuture<'static, Result<Vec<Option<Bytes>>>> {
        Box::pin(self.read(place, |store, slice| Box::pin(async move { store.get(slice, &keys).await })))
    }
}

fn local_key(place: &Place, key: &[u8]) -> Bytes {
    let mut local = Vec::with_capacity(4 + place.partition.len() + key.len());
    historical::key(&place.partition, key, &mut local);
    local.into()
}

impl Replicas {
    pub(super) async fn lookup_historical(&self, place: Place, keys: Vec<Bytes>) -> Result<(Vec<Bytes>, Permit)> {
        let _admitted = self.host.lake.admit()?;
        let local_keys = keys.iter().map(|key| local_key(&place, key)).collect();
        let (mut values, mut permit) = self.lookup_local(place.bucket, local_keys).await?;
        let unknown: Vec<_> = (0..values.len()).filter(|index| values[*index].is_empty()).collect();
        values.iter_mut().for_each(|tagged| *tagged = tagged.slice_ref(historical::value(tagged).unwrap_or_default()));
        for indexes in unknown.chunks(1024) {
            let asked = self.host.lake.get(place.clone(), indexes.iter().map(|index| keys[*index].clone()).collect());
            let found = by_deadline(&self.host, READ_TIMEOUT, asked).await?;
            permit.try_grow(found.iter().flatten().map(Bytes::len).sum())?;
            indexes.iter().zip(found).for_each(|(index, value)| values[*index] = value.unwrap_or_default());
        }
        Ok((values, permit))
    }

    pub(super) async fn scan_historical(
        &self,
        place: Place,
        prefix: Bytes,
        after: Bytes,
        max_rows: usize,
    ) -> Result<Page> {
        let _admitted = self.host.lake.admit()?;
        let RowsView { reader, term, .. } = self.read(place.bucket, Read::Rows).await?;
        let (local_prefix, local_after) = (local_key(&place, &prefix), local_key(&place, &after));
        let local = self
            .offload(place.bucket, term, false, move || reader.entries(&local_prefix, &local_after, PAGE_BYTES))
            .await?;
        let lake = self.host.lake.read(place, move |store, slice| {
            Box::pin(async move { store.page(slice, &prefix, &after, max_rows.max(1024), PAGE_BYTES).await })
        });
        Ok(overlay(local, by_deadline(&self.host, READ_TIMEOUT, lake).await?, max_rows))
    }

    pub(super) async fn count_historical(&self, place: Place) -> Result<u64> {
        let (mut count, mut after) = (0, Bytes::new());
        loop {
            let page = self.scan_historical(place.clone(), Bytes::new(), after, usize::MAX).await?;
            (count, after) = (count + page.values.len() as u64, page.resume_after);
            if after.is_empty() {
                return Ok(count);
            }
        }
    }

    /// The expired partitions that may have rows in this bucket of the historical partition.
    pub async fn original_partitions(&self, bucket: BucketId) -> Result<Vec<String>> {
        let _admitted = self.host.lake.admit()?;
        let RowsView { reader, term, .. } = self.read(bucket, Read::Rows).await?;
        let routes =
            self.host.routes.table(bucket.table).filter(|routes| routes.historical_id() == Some(bucket.partition));
        let Some(routes) = routes else {
            bail!(UnknownTableOrBucket, "bucket {bucket} is not known here as historical")
        };
        self.host.lake.raise_floor(bucket.table, routes.expiry.lake_snapshot);
        let mut names = self.offload(bucket, term, false, move || reader.original_partitions()).await?;
        let place = Place { table: routes.table.clone(), partition: String::new(), bucket };
        let lake = self.host.lake.read(place, |store, slice| Box::pin(store.partitions(slice.table, slice.at_least)));
        names.extend(by_deadline(&self.host, READ_TIMEOUT, lake).await?);
        names.sort();
        names.dedup();
        Ok(names)
    }
}

/// Lays a page of local entries over one of the lake's rows, as far as both reach.
fn overlay(local: Vec<(Bytes, Bytes)>, lake: Vec<(Bytes, Bytes)>, max_rows: usize) -> Page {
    let own = |(key, tagged): (Bytes, Bytes)| {
        let key = key.slice_ref(historical::split_key(&key).unwrap_or_default().1);
        (key, tagged.slice_ref(historical::value(&tagged).unwrap_or_default()))
    };
    let local: Vec<_> = local.into_iter().map(own).collect();
    let reach = [&local, &lake].into_iter().filter_map(|page| page.last()).map(|(key, _)| key.clone()).min();
    let Some(mut resume_after) = reach else { return Page { values: Vec::new(), resume_after: Bytes::new() } };
    let (mut merged, mut values) = (BTreeMap::from_iter(lake), Vec::new());
    merged.extend(local);
    for (key, value) in merged.range(..=resume_after.clone()).filter(|(_, value)| !value.is_empty()) {
        values.push(value.clone());
        if values.len() == max_rows {
            resume_after = key.clone();
            break;
        }
    }
    Page { values, resume_after }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn local_entries_hide_the_lakes_rows() {
        let local = |key: &str, value: &str| {
            let mut local = Vec::new();
            historical::key("2013", key.as_bytes(), &mut local);
            (local.into(), [value.as_bytes(), &[0; 8]].concat().into())
        };
        let lake = ["a", "b", "c", "e"].map(|key| (Bytes::from(key), Bytes::from(format!("old {key}")))).to_vec();
        let page = overlay(vec![local("a", ""), local("b", "new b"), local("d", "new d")], lake.clone(), 9);
        assert_eq!(
            (page.values, page.resume_after),
            (vec!["new b".into(), "old c".into(), "new d".into()], "d".into())
        );
        assert_eq!(overlay(vec![local("a", "")], lake.clone(), 9).resume_after, "a");
        assert_eq!(overlay(Vec::new(), lake, 2).resume_after, "b");
    }
}
