//! Clients' requests on their way to a bucket: admitted against the memory budget, checked, given
//! a deadline, and run off the actor where they are slow.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use actix::Addr;
use bytes::Bytes;
use futures::future::{BoxFuture, join_all};
use tokio::sync::Notify;

use super::bucket::{Acks, Bucket, Event, LogView, Read, RowsView, Write};
use super::{Host, Replicas, Reply, ask};
use crate::kv::{CheckedWrite, Page};
use crate::model::{BucketId, Error, ErrorCode, Offset, Result, error};
use crate::record::ChangeBatch;

const READ_TIMEOUT: Duration = Duration::from_secs(10);
const PAGE_BYTES: usize = 1 << 20;
const FETCH_BYTES: usize = 16 << 20;
/// What a request costs besides its payload.
const OVERHEAD_BYTES: usize = 512;

pub struct Put {
    pub bucket: BucketId,
    pub records: Bytes,
    pub targets: Vec<Vec<u32>>,
    pub acks: Acks,
    pub sparse_sequences: bool,
    pub timeout: Duration,
}

pub struct Fetched {
    pub batches: Bytes,
    pub high_watermark: Offset,
}

pub struct Offsets {
    pub log_start: Offset,
    pub high_watermark: Offset,
    pub at_time: Option<Offset>,
}

async fn by_deadline<T>(host: &Host, limit: Duration, answer: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        answer = answer => answer,
        () = tokio::time::sleep(limit) => Err(error!(RequestTimedOut, "the bucket did not answer within {limit:?}")),
        hung = host.disk.hung() => Err(hung),
    }
}

impl Replicas {
    fn not_here(&self, id: BucketId) -> Error {
        match self.host.routes.table(id.table).is_some_and(|routes| routes.has_bucket(id))
            || self.host.buckets.contains_key(&id)
        {
            true => error!(NotLeaderOrFollower, "server {} does not lead bucket {}", self.host.id, id.bucket),
            false => error!(UnknownTableOrBucket, "server {} knows no bucket {id}", self.host.id),
        }
    }

    fn bucket(&self, id: BucketId) -> Result<Addr<Bucket>> {
        self.host.bucket(id).ok_or_else(|| self.not_here(id))
    }

    /// The write is in the bucket's mailbox when this returns, so calls keep their order.
    pub fn put(&self, put: Put) -> Result<BoxFuture<'static, Result<Range<Offset>>>> {
        let Put { bucket: id, records, targets, acks, sparse_sequences, timeout } = put;
        let hosted = self.host.buckets.get(&id).and_then(|hosted| Some((hosted.actor.clone(), hosted.table.clone()?)));
        let (bucket, table) = hosted.ok_or_else(|| self.not_here(id))?;
        let permit = self.host.budget.writes.try_acquire(records.len() + OVERHEAD_BYTES)?;
        let checked = CheckedWrite::new(&table, id.bucket, records, targets)?;
        if table.is_partitioned() {
            let routes = self.host.routes.table(id.table);
            let name = routes.as_ref().and_then(|routes| routes.partition_names.get(&id.partition));
            checked.check_partition(
                &table,
                name.ok_or_else(|| error!(UnknownTableOrBucket, "the partition is not known here"))?,
            )?;
        }
        let (host, offsets) = (
            self.host.clone(),
            ask(&bucket, |reply| Event::Write(Write { checked, acks, sparse_sequences, permit }, reply)),
        );
        Ok(Box::pin(async move { by_deadline(&host, timeout, offsets).await }))
    }

    async fn read<T: Send + 'static>(&self, id: BucketId, read: impl FnOnce(Reply<T>) -> Read) -> Result<T> {
        let answer = ask(&self.bucket(id)?, |reply| Event::Read(read(reply)));
        by_deadline(&self.host, READ_TIMEOUT, answer).await
    }

    /// The values, with the permit to hold until they have been sent.
    pub async fn lookup(&self, id: BucketId, keys: Vec<Bytes>) -> Result<(Vec<Bytes>, crate::runtime::Permit)> {
        let permit = self
            .host
            .budget
            .reads
            .try_acquire(keys.iter().map(|key| key.len() + 32).sum::<usize>() + OVERHEAD_BYTES)?;
        self.read(id, |reply| Read::Lookup { keys, permit, reply }).await
    }

    /// Runs a read on a worker, and tells the bucket if it meets corruption.
    async fn offload<T: Send + 'static>(
        &self,
        id: BucketId,
        term: u64,
        in_log: bool,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let outcome = by_deadline(&self.host, Duration::from_secs(300), self.host.readers.run(work)).await;
        if let (Err(error), Some(bucket)) = (&outcome, self.host.bucket(id))
            && error.code == ErrorCode::Damaged
        {
            bucket.do_send(Event::Corrupt { term, in_log, error: error.clone() });
        }
        outcome
    }

    pub async fn scan(&self, id: BucketId, prefix: Bytes, after: Bytes, max_rows: usize) -> Result<Page> {
        let _permit = self.host.budget.reads.try_acquire(PAGE_BYTES / 4)?;
        let RowsView { reader, term, .. } = self.read(id, Read::Rows).await?;
        self.offload(id, term, false, move || reader.page(&prefix, &after, max_rows, PAGE_BYTES)).await
    }

    pub async fn count(&self, id: BucketId) -> Result<u64> {
        let _permit = self.host.budget.reads.try_acquire(OVERHEAD_BYTES)?;
        match self.read(id, Read::Rows).await? {
            RowsView { count: Some(count), .. } => Ok(count),
            RowsView { reader, term, .. } => self.offload(id, term, false, move || reader.count_by_scanning()).await,
        }
    }

    pub async fn offsets(&self, id: BucketId, time_ms: Option<i64>) -> Result<Offsets> {
        let _permit = self.host.budget.reads.try_acquire(OVERHEAD_BYTES)?;
        let LogView { read, log_start, high_watermark, term } =
            self.read(id, |reply| Read::Offsets { time_ms, reply }).await?;
        let mut at_time = None;
        if let Some(read) = read {
            let first = self.offload(id, term, true, move || read.run(1)).await?;
            at_time = Some(first.first().map_or(high_watermark, |batch| batch.header.base_offset));
        }
        Ok(Offsets { log_start, high_watermark, at_time })
    }

    /// One result for each position. It waits, up to `max_wait`, while no bucket has anything to say.
    pub async fn fetch(&self, positions: &[(BucketId, Offset)], max_wait: Duration) -> Result<Vec<Result<Fetched>>> {
        let mut permit = self.host.budget.reads.try_acquire(positions.len() * OVERHEAD_BYTES)?;
        let (sleeper, deadline) = (Arc::new(Notify::new()), tokio::time::Instant::now() + max_wait);
        let views = loop {
            let look = |&(id, offset)| {
                let sleeper = Arc::downgrade(&sleeper);
                self.read(id, move |reply| Read::Changes { offset, sleeper, reply })
            };
            let views = join_all(positions.iter().map(look)).await;
            let quiet = views.iter().all(|view| view.as_ref().is_ok_and(|view| view.read.is_none()));
            if !quiet || tokio::time::timeout_at(deadline, sleeper.notified()).await.is_err() {
                break views;
            }
        };
        let (mut results, mut total_bytes) = (Vec::new(), 0);
        for ((id, _), view) in positions.iter().zip(views) {
            let fetch = async {
                let LogView { read, high_watermark, term, .. } = view?;
                let mut batches = Bytes::new();
                if let Some(read) = read.filter(|_| total_bytes < FETCH_BYTES) {
                    permit.try_resize(total_bytes + PAGE_BYTES)?;
                    batches =
                        self.offload(*id, term, true, move || Ok(ChangeBatch::join(&read.run(PAGE_BYTES)?))).await?;
                    total_bytes += batches.len();
                }
                Ok(Fetched { batches, high_watermark })
            };
            results.push(fetch.await);
        }
        Ok(results)
    }
}
