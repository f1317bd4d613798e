//! The rules for reading and writing rows that hold at every door.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{self, BoxFuture, join_all};
use tabletd_core::rows::{Applied, WriteMode};

use super::changes::{Fetched, Offsets, Wanted};
use super::guard::Caller;
use super::hosted::{Address, Hosted, IfExpired, OVERHEAD_BYTES, READ_TIMEOUT, SCAN_TIMEOUT};
use super::reads::{PageRequest, Scanned};
use super::scanner::Scanner;
use super::writes::{Manner, Records, Written};
use crate::client::transport::within;
use crate::client::{Needs, Route, Router, TableClient};
use crate::kv::Page;
use crate::model::{BucketId, ErrorCode, LeaderEpoch, Operation, Result, bail, error, limits};
use crate::record::ChangeBatch;
use crate::replica::{Acks, IfSealed, Receipt, Sequences};
use crate::runtime::{MemoryBudget, Metrics, Permit};
use crate::{proto, wire};

const USUAL_TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(300);
const LONGEST_FETCH_WAIT: Duration = Duration::from_secs(10);
const GATHERING_PAUSE: Duration = Duration::from_millis(50);
/// The leader has deadlines of its own, and keep-alives notice its death.
const FORWARD_PATIENCE: Duration = SCAN_TIMEOUT.saturating_add(READ_TIMEOUT);

pub struct Service {
    /// Makes the node a client of its own cluster.
    pub router: Arc<Router>,
    pub budget: MemoryBudget,
    pub metrics: Metrics,
    /// `None` in a coordinator.
    pub hosted: Option<Arc<Hosted>>,
}

/// One request's circumstances.
#[derive(Clone, Copy)]
pub struct Call {
    pub door: &'static str,
    pub method: &'static str,
    pub reach: Reach,
}

/// What to do about a bucket that another server leads.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// Refuse. The caller finds the leader itself.
    Here,
    /// Pass the request on, once.
    OneHop,
    /// Find the leader, and wait out an election. For callers that would ask the same node again.
    Leader,
    /// The same after any failure that may pass. For callers that do not retry.
    Persistently,
}

pub struct Puts {
    /// A door may have refused some already.
    pub batches: Vec<(Address, Result<Records>)>,
    pub acks: i32,
    pub sequences: Sequences,
    /// Zero or less is the default.
    pub timeout_ms: i64,
}

/// A reply that is gathered piece by piece: held to the limit, and charged until it is dropped.
pub struct Gathering {
    pub permit: Permit,
    size_bytes: usize,
}

impl Gathering {
    pub async fn add(&mut self, size_bytes: usize) -> Result<()> {
        self.size_bytes += size_bytes;
        if self.size_bytes > limits::REQUEST_BYTES {
            bail!(TooLarge, "the rows take more than 100 MiB; ask for fewer at once, or scan");
        }
        self.permit.cover(self.permit.size_bytes() + size_bytes).await
    }
}

fn timeout(timeout_ms: i64) -> Duration {
    u64::try_from(timeout_ms)
        .ok()
        .filter(|ms| *ms > 0)
        .map_or(USUAL_TIMEOUT, Duration::from_millis)
        .min(LONGEST_TIMEOUT)
}

/// Results are told apart by bucket and original partition.
fn check_distinct(batches: &[(Address, Result<Records>)]) -> Result<()> {
    let mut seen = HashSet::new();
    let mut named = batches.iter().filter_map(|(address, _)| Some((address.bucket, address.original_name.as_ref()?)));
    if !named.all(|name| seen.insert(name)) {
        bail!(InvalidPartition, "the request names one bucket of one partition twice");
    }
    Ok(())
}

impl Service {
    fn hosted(&self) -> Result<&Arc<Hosted>> {
        self.hosted.as_ref().ok_or_else(|| error!(NotLeaderOrFollower, "this is a coordinator, not a tablet server"))
    }

    /// For a reply that this node puts together from the leaders' answers. It shares a permit with its request.
    pub async fn gathering(&self, request_bytes: usize) -> Result<Gathering> {
        let permit = self.budget.routed.admit(request_bytes + OVERHEAD_BYTES, request_bytes).await?;
        Ok(Gathering { permit, size_bytes: 0 })
    }

    /// A bucket's failure, which that of no whole request would show. `code` is what the caller is told.
    pub fn count_failure(&self, call: Call, code: String) {
        self.metrics.error(call.door, call.method, code);
    }

    pub fn client(&self, bucket: BucketId) -> Result<TableClient> {
        let routes = self
            .router
            .routes
            .table(bucket.table)
            .filter(|routes| routes.has_bucket(bucket) || routes.has_ended(bucket));
        let routes = routes.ok_or_else(|| error!(UnknownTableOrBucket, "there is no bucket {bucket}"))?;
        Ok(TableClient::new(self.router.clone(), routes.table.clone()))
    }

    /// Where to pass a request on to before trying it here.
    async fn next_hop(&self, reach: Reach, bucket: BucketId) -> Result<Option<Route>> {
        let is_other = |leader| self.hosted.as_ref().is_none_or(|hosted| hosted.membership.id() != leader);
        if reach != Reach::OneHop || !self.router.routes.leader(bucket).is_some_and(is_other) {
            return Ok(None);
        }
        self.router.route(bucket).await.map(Some)
    }

    /// Runs a request that is safe to repeat, `here` or `there`.
    async fn reach<T, F: Future<Output = Result<T>>>(
        &self,
        reach: Reach,
        (bucket, needs): (BucketId, Needs),
        here: impl Future<Output = Result<T>>,
        there: impl Fn(Route) -> F,
    ) -> Result<T> {
        // The ways to another server are boxed, or every call's future would be as large as they are.
        if let Some(route) = self.next_hop(reach, bucket).await? {
            let late = |_| Err(error!(RequestTimedOut, "the leader did not answer within {FORWARD_PATIENCE:?}"));
            return tokio::time::timeout(FORWARD_PATIENCE, Box::pin(there(route))).await.unwrap_or_else(late);
        }
        match (here.await, reach) {
            (Err(error), Reach::Leader) if error.code == ErrorCode::NotLeaderOrFollower => {}
            (Err(error), Reach::Persistently) if error.code.is_retriable() => {}
            (outcome, _) => return outcome,
        }
        Box::pin(self.router.on_leader(&self.client(bucket)?.table, (bucket, needs), there)).await
    }

    /// The writes are in their buckets' mailboxes when this returns, so calls keep their order. One result for each.
    pub fn put(&self, caller: &Caller, puts: Puts) -> BoxFuture<'static, Vec<Result<Receipt>>> {
        self.put_by(caller, puts, std::iter::repeat(Ok(None)))
    }

    /// Like [`Self::put`], for a call that may be passed on.
    pub async fn put_or_forward(
        &self,
        call: Call,
        caller: &Caller,
        puts: Puts,
    ) -> BoxFuture<'static, Vec<Result<Receipt>>> {
        let mut hops = Vec::with_capacity(puts.batches.len());
        for (address, _) in &puts.batches {
            hops.push(self.next_hop(call.reach, address.bucket).await);
        }
        self.put_by(caller, puts, hops)
    }

    fn put_by(
        &self,
        caller: &Caller,
        puts: Puts,
        hops: impl IntoIterator<Item = Result<Option<Route>>>,
    ) -> BoxFuture<'static, Vec<Result<Receipt>>> {
        let admit = || {
            check_distinct(&puts.batches)?;
            Ok(Manner {
                acks: Acks::from_number(puts.acks)?,
                sequences: puts.sequences,
                timeout: timeout(puts.timeout_ms),
            })
        };
        let manner: Result<Manner> = admit();
        let start = |((address, records), hop): ((Address, Result<Records>), Result<Option<Route>>)| {
            self.permit_rows(caller, Operation::Write, address.bucket.table)?;
            let (manner, records) = (manner.clone()?, records?);
            match hop? {
                Some(route) => Ok(forward(&route, address, records, manner)),
                None => self.hosted()?.put(&address, records, manner),
            }
        };
        let started = puts.batches.into_iter().zip(hops).map(start);
        join_all(started.map(|started| started.unwrap_or_else(|error| future::err(error).boxed()))).boxed()
    }

    /// A value for each key, empty if there is no row, with the permit to hold until they have been encoded.
    pub async fn lookup(&self, call: Call, address: &Address, keys: Vec<Bytes>) -> Result<(Vec<Bytes>, Permit)> {
        // Only a call that may go elsewhere needs its keys twice.
        let kept = &if call.reach == Reach::Here { Vec::new() } else { keys.clone() };
        let there = |route: Route| async move {
            let values = route.lookup(address.bucket, address.original_name.as_deref(), kept).await?;
            let permit = self.budget.routed.charge(values.iter().map(Bytes::len).sum());
            Ok((values, permit))
        };
        self.reach(
            call.reach,
            (address.bucket, Needs::Rows),
            async { self.hosted()?.lookup(address, keys).await },
            there,
        )
        .await
    }

    /// Gives each key that has no row one with nothing but the key, and any auto-increment value.
    pub async fn lookup_or_insert(
        &self,
        caller: &Caller,
        address: &Address,
        keys: Vec<Bytes>,
        (acks, timeout_ms): (i32, i64),
    ) -> Result<(Vec<Bytes>, Permit)> {
        self.permit_rows(caller, Operation::Write, address.bucket.table)?;
        Acks::from_number(acks)?;
        self.hosted()?.lookup_or_insert(address, keys, timeout(timeout_ms)).await
    }

    pub async fn scan(&self, reach: Reach, request: &PageRequest) -> Result<Scanned> {
        let there = |route: Route| async move {
            let request = proto::ScanKvRequest {
                bucket: Some(request.bucket.into()),
                prefix: request.prefix.clone(),
                after: request.after.clone(),
                limit: request.max_rows.try_into().unwrap_or(0),
                even_if_sealed: request.if_sealed == IfSealed::Serve,
                with_expired: request.if_expired == IfExpired::Show,
                filter: request.filter.clone(),
                with_keys: true,
                keep: request.keep,
                kept_id: request.kept_id,
                release: request.release,
                forward: false,
            };
            let proto::ScanKvResponse { keys, values, resume_after, kept_id, moment } = route.scan_kv(request).await?;
            let applied = moment.map(|at| Applied { offset: at.offset, epoch: LeaderEpoch(at.epoch), rows: 0 });
            let page = Page { keys, values, resume_after, applied: applied.unwrap_or_default() };
            Ok(Scanned { page, log: moment.map(|at| at.partition_id), kept_id })
        };
        self.reach(reach, (request.bucket, Needs::Rows), async { self.hosted()?.scan(request.clone()).await }, there)
            .await
    }

    /// The first `max_rows` rows whose keys start with `prefix`.
    pub async fn gather_rows(
        &self,
        reach: Reach,
        (bucket, prefix): (BucketId, Bytes),
        max_rows: usize,
        reply: &mut Gathering,
    ) -> Result<Vec<Bytes>> {
        let mut request = PageRequest::first(bucket, prefix, max_rows);
        let mut values = Vec::new();
        while request.max_rows > 0 {
            let page = self.scan(reach, &request).await?.page;
            reply.add(page.size_bytes()).await?;
            request.max_rows = request.max_rows.saturating_sub(page.values.len());
            request.after = page.resume_after;
            values.extend(page.values);
            if request.after.is_empty() {
                break;
            }
        }
        Ok(values)
    }

    /// It cannot be passed on, but waits for a promotion here that may be under way.
    pub async fn scanner(&self, bucket: BucketId) -> Result<Scanner> {
        match self.hosted()?.scanner(bucket, IfExpired::Hide).await {
            Err(error) if error.code == ErrorCode::NotLeaderOrFollower => {
                self.offsets(Reach::Persistently, bucket, None).await?;
                self.hosted()?.scanner(bucket, IfExpired::Hide).await
            }
            outcome => outcome,
        }
    }

    pub async fn count(&self, reach: Reach, bucket: BucketId) -> Result<u64> {
        self.reach(reach, (bucket, Needs::Rows), async { self.hosted()?.count(bucket).await }, |route| {
            route.count(bucket)
        })
        .await
    }

    pub async fn original_partitions(&self, reach: Reach, bucket: BucketId) -> Result<Vec<String>> {
        let here = async { self.hosted()?.original_partitions(bucket).await };
        self.reach(reach, (bucket, Needs::Rows), here, |route| route.original_partitions(bucket)).await
    }

    pub async fn offsets(&self, reach: Reach, bucket: BucketId, time_ms: Option<i64>) -> Result<Offsets> {
        let there = |route: Route| async move {
            let proto::ListOffsetsResponse { log_start, high_watermark, at_time, lost, trimmed_until_ms, epoch_starts } =
                route.offsets(bucket, time_ms).await?;
            Ok(Offsets {
                log_start,
                high_watermark,
                at_time,
                lost: wire::lost_offsets(&lost),
                trimmed_until_ms,
                epoch_starts,
            })
        };
        self.reach(reach, (bucket, Needs::Changes), async { self.hosted()?.offsets(bucket, time_ms).await }, there)
            .await
    }

    /// Of this server's buckets. It waits, up to `max_wait`, for the logs to have grown by the least of `bytes`.
    pub async fn fetch_at_least(
        &self,
        wanted: &[Wanted],
        bytes: std::ops::Range<usize>,
        max_wait: Duration,
    ) -> Result<Vec<Result<Fetched>>> {
        let deadline = tokio::time::Instant::now() + max_wait.min(LONGEST_FETCH_WAIT);
        let left = || deadline.saturating_duration_since(tokio::time::Instant::now());
        loop {
            let results = self.fetch(Reach::Here, wanted, bytes.end, left()).await?;
            let batches = results.iter().flatten().flat_map(|fetched| &fetched.batches);
            let size_bytes: usize = batches.map(|batch| batch.bytes.len()).sum();
            let is_cut = |fetched: &Fetched| {
                fetched.batches.last().is_some_and(|last| last.header.end_offset() < fetched.high_watermark)
            };
            let is_final = results.iter().any(|result| result.as_ref().map_or(true, is_cut));
            if is_final || size_bytes == 0 || size_bytes >= bytes.start.min(bytes.end) || left().is_zero() {
                return Ok(results);
            }
            // Nothing is held meanwhile.
            drop(results);
            tokio::time::sleep(left().min(GATHERING_PAUSE)).await;
        }
    }

    /// One result for each position. A client asks for buckets together only if it believes that they have one leader.
    pub async fn fetch(
        &self,
        reach: Reach,
        wanted: &[Wanted],
        max_bytes: usize,
        max_wait: Duration,
    ) -> Result<Vec<Result<Fetched>>> {
        let max_wait = max_wait.min(LONGEST_FETCH_WAIT);
        let here = async { self.hosted()?.fetch(wanted, max_bytes, max_wait).await };
        let Some(first) = wanted.first() else { return here.await };
        let there = |route: Route| async move {
            let position = |wanted: &Wanted| proto::fetch_log_request::Bucket {
                bucket: Some(wanted.bucket.into()),
                offset: wanted.offset.unwrap_or(0),
            };
            let fetched = |proto::fetch_log_response::Bucket { batches, high_watermark, epoch_before, .. }| {
                let (_permit, epoch_before) = (self.budget.routed.charge(batches.len()), epoch_before.map(LeaderEpoch));
                let batches = ChangeBatch::split(batches)?;
                Ok(Fetched { batches, log_start: None, high_watermark, epoch_before, _permit })
            };
            let results =
                route.fetch_log(wanted.iter().map(position).collect(), max_wait.as_millis() as u32, None).await?;
            Ok(results.into_iter().map(|result| result.and_then(fetched)).collect())
        };
        self.reach(reach, (first.bucket, Needs::Changes), here, there).await
    }
}

/// A keyed write is queued before this returns, so calls keep their order.
fn forward(route: &Route, address: Address, records: Records, manner: Manner) -> Written {
    let (bucket, original_partition_name) = (Some(address.bucket.into()), address.original_name.unwrap_or_default());
    let entry = proto::put_kv_request::Bucket { bucket, original_partition_name, ..Default::default() };
    let request = |entry| proto::PutKvRequest {
        buckets: vec![entry],
        acks: Some(if manner.acks == Acks::All { -1 } else { 1 }),
        timeout_ms: manner.timeout.as_millis() as u32,
        sparse_sequences: manner.sequences == Sequences::Sparse,
        ..Default::default()
    };
    let reply = match records {
        Records::Kv { batch, targets, mode, digest, terms } => {
            let target_columns =
                targets.into_iter().map(|positions| proto::put_kv_request::Columns { positions }).collect();
            let mut entry = proto::put_kv_request::Bucket { records: batch, target_columns, digest, ..entry };
            entry.conditional = terms.map(|terms| proto::put_kv_request::Conditional {
                records: std::mem::take(&mut entry.records),
                conditions: terms.conditions,
                atomic: terms.is_atomic,
                return_rows: terms.returns_rows,
                sharers: terms.sharers,
            });
            route
                .connection
                .put(proto::PutKvRequest { overwrite: mode == WriteMode::Overwrite, ..request(entry) })
                .boxed()
        }
        Records::Log(_, Some(_)) => future::err(error!(Internal, "only a log batch in Arrow can be passed on")).boxed(),
        Records::Log(batch, None) => {
            let (mut tablet, request) =
                (route.connection.tablet(), request(proto::put_kv_request::Bucket { records: batch, ..entry }));
            async move { within(manner.timeout, tablet.produce_log(request)).await }.boxed()
        }
    };
    Box::pin(async {
        let written =
            reply.await?.buckets.pop().ok_or_else(|| error!(Internal, "the leader's reply names no bucket"))?;
        wire::outcome(written.error)
            .map(|()| Receipt { offsets: written.base_offset..written.end_offset, outcomes: written.outcomes })
    })
}
