//! Fetches from the logs that a place names, with one long poll for all the buckets that a server leads.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt, stream};
use tokio::time::Instant;

use super::place::{Place, START_AGAIN};
use crate::model::{BucketId, Error, ErrorCode, NodeId, Offset, PartitionId, Result, bail, error};
use crate::proto::{self, fetch_log_request, fetch_log_response};
use crate::record::ChangeBatch;
use crate::router::{Needs, Route};
use crate::transport::within;
use crate::{TableClient, wire};

pub(super) const POLL: Duration = Duration::from_millis(500);
pub(super) const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);
/// Long, since a server may have thousands. They end as soon as there is news.
const SPARING_POLL: Duration = Duration::from_secs(2);
const SPARING_FETCH_PATIENCE: Duration = Duration::from_secs(25);
const SPARING_FETCH_BYTES: u32 = 512 << 10;

/// What a poll brings for a bucket and an offset: its reply, or `None` to be asked again by itself.
type Polled = Vec<(BucketId, Offset, Option<Result<fetch_log_response::Bucket>>)>;

struct Log {
    end: Offset,
    /// As last heard.
    high_watermark: Offset,
    had_ended: bool,
    is_asked: bool,
    /// Those that have waited longest go first, in case a reply is full.
    served_at: Instant,
}

pub(super) struct Logs {
    table: TableClient,
    follows: bool,
    /// Polls then bring no changes, and only tell of them.
    pub is_sparing: bool,
    logs: BTreeMap<BucketId, Log>,
    polls: FuturesUnordered<BoxFuture<'static, Polled>>,
    /// When idle buckets were last asked, or a poll was last answered.
    polled_at: Instant,
    /// While it has any, nothing more is fetched.
    pub fetched: VecDeque<(BucketId, ChangeBatch)>,
    /// A partition that has turned out not to exist.
    pub missing: Option<PartitionId>,
}

impl Logs {
    pub fn new(table: TableClient, follows: bool) -> Self {
        let (is_sparing, logs, polls, fetched, missing) = Default::default();
        Self { table, follows, is_sparing, logs, polls, polled_at: Instant::now(), fetched, missing }
    }

    pub fn learn(&mut self, place: &Place, id: BucketId, log: &proto::ListOffsetsResponse) {
        let (high_watermark, had_ended) = (log.high_watermark, place.partitions[&id.partition].has_ended);
        let lost = wire::lost_offsets(&log.lost).within(place.next(id).unwrap_or(0)..high_watermark);
        // The reader of a table with a key gets an error there instead.
        if self.table.table.is_log() && !lost.is_empty() {
            tracing::warn!("bucket {} of {} has lost {lost} to damage", id.bucket, self.table.table.path);
        }
        let end = if self.follows && !had_ended { Offset::MAX } else { high_watermark };
        self.logs.insert(id, Log { end, high_watermark, had_ended, is_asked: false, served_at: Instant::now() });
    }

    /// Asks where the logs stand that are new to it, or have ended.
    pub async fn survey(&mut self, place: &Place) -> Result<()> {
        self.logs
            .retain(|id, log| place.partitions.get(&id.partition).is_some_and(|read| read.has_ended == log.had_ended));
        let (table, all) = (self.table.clone(), place.partitions.keys().flat_map(|id| self.table.buckets_of(*id)));
        let table = &table;
        let asks = Vec::from_iter(
            all.filter(|id| !self.logs.contains_key(id)).map(|id| async move { (id, table.offsets(id, None).await) }),
        );
        let mut answers = stream::iter(asks).buffer_unordered(32);
        while let Some((id, log)) = answers.next().await {
            match log {
                Err(error) if error.code == ErrorCode::PartitionNotExist => self.missing = Some(id.partition),
                log => {
                    let log = log?;
                    check_goes_on(place, id, &log)?;
                    self.learn(place, id, &log);
                }
            }
        }
        Ok(())
    }

    pub fn end(&self, id: BucketId) -> Offset {
        self.logs.get(&id).map_or(0, |log| log.end)
    }

    /// The logs that are known to have more, each with how many offsets.
    pub fn unread<'a>(&'a self, place: &'a Place) -> impl Iterator<Item = (BucketId, u64)> {
        let unread = |(id, log): (&BucketId, &Log)| {
            Some((*id, log.high_watermark.min(log.end).saturating_sub(place.next(*id)?)))
        };
        self.logs.iter().filter_map(unread).filter(|(_, count)| *count > 0)
    }

    /// A partition that has ended, and of which nothing is left to read.
    pub fn exhausted(&self, place: &Place) -> Option<PartitionId> {
        let is_read = |id| self.logs.get(&id).is_some_and(|log| log.had_ended && place.next(id) >= Some(log.end));
        let ended = place.partitions.iter().filter(|(_, partition)| partition.has_ended).map(|(id, _)| *id);
        ended.filter(|id| !place.is_waiting(*id)).find(|id| self.table.buckets_of(*id).all(is_read))
    }

    /// Those that can be asked for more, each with its offset: first the ones that a sparing reader has to fetch from.
    fn idle(&self, place: &Place) -> [Vec<(BucketId, Offset)>; 2] {
        let mut idle = Vec::new();
        for partition in place.partitions.keys().filter(|id| !place.is_waiting(**id)) {
            let logs =
                self.table.buckets_of(*partition).filter_map(|id| Some((id, self.logs.get(&id)?, place.next(id)?)));
            idle.extend(logs.filter(|(_, log, next)| !log.is_asked && *next < log.end));
        }
        idle.sort_by_key(|(_, log, _)| log.served_at);
        let (behind, rest): (Vec<_>, _) =
            idle.into_iter().partition(|(_, log, next)| self.is_sparing && *next < log.high_watermark);
        [behind, rest].map(|logs| logs.into_iter().map(|(id, _, next)| (id, next)).collect())
    }

    /// Starts polls, and says whether there is something for [`Self::fetch`].
    pub async fn poll(&mut self, place: &Place) -> bool {
        let [behind, idle] = self.idle(place);
        // The others wait for those, or each bucket would end up with a long poll of its own.
        if !behind.is_empty() && self.polled_at.elapsed() < POLL {
            return true;
        }
        self.polled_at = Instant::now();
        let mut calls = BTreeMap::<NodeId, (Route, Vec<_>)>::new();
        for (id, offset) in idle {
            self.logs.entry(id).and_modify(|log| log.is_asked = true);
            match self.table.router.route(id).await {
                Ok(route) => calls.entry(route.leader).or_insert((route, Vec::new())).1.push((id, offset)),
                Err(_) => self.poll_alone(id, offset, Duration::ZERO),
            }
        }
        // New partitions are looked for between polls.
        let wait = if self.is_sparing && !self.table.table.is_partitioned() { SPARING_POLL } else { POLL };
        let (max_wait_ms, max_bytes) =
            (if behind.is_empty() { wait.as_millis() as u32 } else { 0 }, self.is_sparing.then_some(0));
        for (route, asked) in calls.into_values() {
            // A task, so that its clock does not depend on how fast the caller consumes.
            let call = tokio::spawn(tokio::time::timeout(
                wait + POLL * 3,
                route.fetch_log(requests(&asked), max_wait_ms, max_bytes),
            ));
            let poll = call.map(|replies| {
                let mut replies =
                    replies.ok().and_then(Result::ok).and_then(Result::ok).unwrap_or_default().into_iter();
                asked.into_iter().map(|(id, offset)| (id, offset, replies.next().filter(Result::is_ok))).collect()
            });
            self.polls.push(poll.boxed());
        }
        !behind.is_empty()
    }

    /// With retries, and an error that says what is wrong.
    fn poll_alone(&mut self, id: BucketId, offset: Offset, pause: Duration) {
        let (TableClient { router, table }, max_bytes) = (self.table.clone(), self.is_sparing.then_some(0));
        self.logs.entry(id).and_modify(|log| log.is_asked = true);
        let retries = tokio::spawn(async move {
            tokio::time::sleep(pause).await;
            router.on_leader(&table, (id, Needs::Changes), |route| route.fetch_one(id, offset, max_bytes)).await
        });
        self.polls.push(retries.map(move |reply| vec![(id, offset, reply.ok())]).boxed());
    }

    pub fn is_polling(&self) -> bool {
        !self.polls.is_empty()
    }

    /// Takes in one poll's answer, and says whether there was one.
    pub async fn hear(&mut self, place: &Place, may_wait: bool) -> Result<bool> {
        let polled = if may_wait { self.polls.next().await } else { self.polls.next().now_or_never().flatten() };
        let Some(polled) = polled else { return Ok(false) };
        self.polled_at = Instant::now();
        for (id, offset, reply) in polled {
            self.take(place, (id, offset), reply).await?;
        }
        Ok(true)
    }

    /// Unless something is in hand: from the first bucket that is behind, and others that have its leader.
    pub async fn fetch(&mut self, place: &Place) -> Result<()> {
        if !self.fetched.is_empty() || !self.is_sparing {
            return Ok(());
        }
        let ([mut behind, _], router) = (self.idle(place), self.table.router.clone());
        let Some(&first) = behind.first() else { return Ok(()) };
        let leader = router.routes.leader(first.0);
        behind.retain(|(id, _)| *id == first.0 || router.routes.leader(*id) == leader);
        let call = async {
            let fetch = router.route(first.0).await?.fetch_log(requests(&behind), 0, Some(SPARING_FETCH_BYTES));
            let replies =
                within(SPARING_FETCH_PATIENCE, fetch.map(|replies| Ok(tonic::Response::new(replies?)))).await?;
            replies[0].as_ref().map_err(Clone::clone)?;
            Ok::<_, Error>(replies)
        };
        match call.await {
            // Its leader is waited for apart, since the caller has set memory aside for this call.
            Err(error) if error.code.is_retriable() => self.poll_alone(first.0, first.1, PAUSE_AFTER_FAILURE),
            Err(error) => self.take(place, first, Some(Err(error))).await?,
            // The others' failures are met again when they come first.
            Ok(replies) => {
                for (asked, reply) in behind.into_iter().zip(replies).filter(|(_, reply)| reply.is_ok()) {
                    self.take(place, asked, Some(reply)).await?;
                }
            }
        }
        Ok(())
    }

    async fn take(
        &mut self,
        place: &Place,
        (id, offset): (BucketId, Offset),
        reply: Option<Result<fetch_log_response::Bucket>>,
    ) -> Result<()> {
        let Some(log) = self.logs.get_mut(&id) else { return Ok(()) };
        log.is_asked = false;
        let is_forked = |reply: &fetch_log_response::Bucket| {
            reply.epoch_before.zip(place.epoch(id)).is_some_and(|(now, was)| now != was)
        };
        let loss = match reply {
            _ if place.next(id) != Some(offset) => return Ok(()),
            None => {
                self.poll_alone(id, offset, Duration::ZERO);
                return Ok(());
            }
            Some(Ok(reply)) if is_forked(&reply) => forked(place, id, offset),
            Some(Ok(reply)) => {
                log.high_watermark = reply.high_watermark;
                log.served_at = if reply.batches.is_empty() { log.served_at } else { Instant::now() };
                self.fetched.extend(ChangeBatch::split(reply.batches)?.into_iter().map(|batch| (id, batch)));
                return Ok(());
            }
            Some(Err(error)) if error.code == ErrorCode::PartitionNotExist => {
                self.missing = Some(id.partition);
                return Ok(());
            }
            Some(Err(error)) if error.code == ErrorCode::OffsetOutOfRange => error.context(place.name(id)),
            Some(Err(error)) => return Err(error),
        };
        // That can say more exactly what has been lost.
        check_goes_on(place, id, &Box::pin(self.table.offsets(id, None)).await?).and(Err(loss))
    }
}

fn requests(asked: &[(BucketId, Offset)]) -> Vec<fetch_log_request::Bucket> {
    asked.iter().map(|&(id, offset)| fetch_log_request::Bucket { bucket: Some(id.into()), offset }).collect()
}

pub(super) fn forked(place: &Place, id: BucketId, from: Offset) -> Error {
    error!(
        OffsetOutOfRange,
        "{} has lost changes that were already read, at least from offset {from} on, to a forced election or a restore; {START_AGAIN}",
        place.name(id)
    )
}

fn check_goes_on(place: &Place, id: BucketId, log: &proto::ListOffsetsResponse) -> Result<()> {
    let (next, epoch) = (place.next(id).unwrap_or(0), place.epoch(id));
    if next > log.high_watermark || log.epoch_before(next).zip(epoch).is_some_and(|(now, was)| now != was) {
        let replaced = log.epoch_starts.iter().find(|(later, _)| Some(**later) > epoch).map(|(_, start)| *start);
        return Err(forked(place, id, replaced.unwrap_or(log.high_watermark).min(next - 1)));
    }
    let marks = place.partitions[&id.partition].marks.iter().filter(|mark| mark.from.bucket == id.bucket);
    for mark in marks.filter(|mark| mark.offset != Offset::MAX) {
        if mark.offset > log.high_watermark || log.epoch_before(mark.offset).is_some_and(|now| now != mark.epoch) {
            return Err(forked(place, id, (mark.offset - 1).min(log.high_watermark)));
        }
    }
    if next < log.log_start {
        let (bucket, last) = (place.name(id), log.log_start - 1);
        bail!(
            OffsetOutOfRange,
            "{bucket} no longer has its changes from offset {next} to {last} (see table.log.ttl); {START_AGAIN}"
        );
    }
    Ok(())
}
