//! Reads a table's changelog, with one long poll for all the buckets that a server leads.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt, stream};
use tokio::time::Instant;

use super::TableClient;
use super::partitions::LogBucket;
use super::router::{Needs, Route};
use super::transport::within;
use crate::model::text::{self, quote};
use crate::model::{BucketId, ErrorCode, HISTORICAL, NodeId, Offset, Result, Schema, Value, bail};
use crate::proto::{self, fetch_log_request, fetch_log_response};
use crate::record::{ChangeBatch, Op, decode_row};
use crate::wire;

const POLL: Duration = Duration::from_millis(500);
/// Long, since a server may have thousands. They end as soon as there is news.
const SPARING_POLL: Duration = Duration::from_secs(2);
const SPARING_FETCH_PATIENCE: Duration = Duration::from_secs(25);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);
const SPARING_FETCH_BYTES: u32 = 512 << 10;

/// Which changes to read.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ChangesFrom {
    /// Only this partition.
    pub partition: Option<String>,
    /// Keep waiting for new changes, and new partitions. Otherwise stop at what is committed now.
    pub follow: bool,
    /// Where buckets start, by partition name (empty if there are none) and bucket. The changes that were made to
    /// partitions after they had expired are under `__historical__`.
    pub offsets: BTreeMap<(String, u32), u64>,
    /// Where the other buckets start, in milliseconds since 1970. It fails if changes since then have
    /// been trimmed. Without it, they start at the oldest change kept.
    pub time_ms: Option<i64>,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Change {
    /// Empty in an unpartitioned table.
    pub partition: String,
    /// The partition has expired, so the bucket and the offset are those of `__historical__`.
    pub historical: bool,
    pub bucket: u32,
    pub offset: u64,
    pub time_ms: i64,
    pub op: Op,
    /// One value for each column of [`Changes::schema`].
    pub row: Vec<Value>,
}

struct Position {
    partition: String,
    next: Offset,
    end: Offset,
    /// As last heard.
    high_watermark: Offset,
    /// Its partition has expired or retired.
    has_ended: bool,
}

/// What a poll brings for a bucket: its reply, or `None` to be asked again by itself.
type Polled = Vec<(BucketId, Option<Result<fetch_log_response::Bucket>>)>;

/// Changes, in order within each bucket. Rows gain the columns that are added meanwhile.
pub struct Changes {
    /// With the newest schema met so far.
    table: TableClient,
    from: ChangesFrom,
    /// Whether it reads partitions that had ended before it met them.
    with_ended: bool,
    positions: BTreeMap<BucketId, Position>,
    idle: Vec<BucketId>,
    polls: FuturesUnordered<BoxFuture<'static, Polled>>,
    fetched: VecDeque<(BucketId, ChangeBatch, Offset)>,
    discovered_at: Instant,
    /// When idle buckets were last asked, or a poll was last answered.
    polled_at: Instant,
    is_sparing: bool,
    /// Buckets whose polls have told of changes without bringing them.
    behind: VecDeque<BucketId>,
}

impl TableClient {
    /// A partition's changes outlast its expiry by `table.log.ttl`, and come before those that were made to it since.
    pub async fn changes(&self, from: ChangesFrom) -> Result<Changes> {
        // With the name of an expired partition, offsets are those of the historical one.
        let routes = self.router.routes.table(self.table.id);
        let is_historical =
            from.partition.as_ref().zip(routes).is_some_and(|(name, routes)| routes.is_historical(name));
        let with_ended = from.offsets.is_empty() || !is_historical;
        self.read_logs(from, with_ended).await
    }

    pub(super) async fn read_logs(&self, from: ChangesFrom, with_ended: bool) -> Result<Changes> {
        let (positions, idle, polls, fetched, is_sparing, behind) = Default::default();
        let mut changes = Changes {
            table: self.clone(),
            from,
            with_ended,
            positions,
            idle,
            polls,
            fetched,
            discovered_at: Instant::now(),
            polled_at: Instant::now(),
            is_sparing,
            behind,
        };
        changes.discover().await?;
        self.check_no_partition_expired_since(&changes.from)?;
        let is_read = |(name, bucket): &(String, u32)| {
            let is_only = changes.from.partition.as_ref() == Some(name);
            changes.positions.iter().any(|(id, at)| id.bucket == *bucket && (is_only || at.partition == *name))
        };
        match changes.from.offsets.keys().find(|place| !is_read(place)) {
            Some((name, bucket)) if name.is_empty() && !self.table.is_partitioned() => {
                bail!(InvalidRequest, "there is no bucket {bucket}")
            }
            Some((name, bucket)) => {
                bail!(InvalidRequest, "bucket {bucket} of partition {} is not being read", quote(name))
            }
            None => Ok(changes),
        }
    }

    /// A partition takes its changelog with it, some time after it has expired.
    fn check_no_partition_expired_since(&self, from: &ChangesFrom) -> Result<()> {
        let (Some(time_ms), Some(rule), Some(routes)) =
            (from.time_ms, &self.table.options.auto_partition, self.router.routes.table(self.table.id))
        else {
            return Ok(());
        };
        let (time_ms, now_ms) = (time_ms.max(self.table.history.created_ms), jiff::Timestamp::now().as_millisecond());
        let first_period = rule.current(time_ms.min(now_ms));
        let mut kept = routes.expiry.ended.values().filter_map(|ended| rule.period(&ended.name).ok());
        let is_missed = match &from.partition {
            None => first_period < routes.expiry.horizon && kept.all(|period| period > first_period),
            Some(name) => {
                routes.is_historical(name)
                    && rule.period(name)? >= first_period
                    && routes.expiry.ended.values().all(|ended| ended.name != *name)
            }
        };
        if is_missed {
            bail!(
                OffsetOutOfRange,
                "partition {} has expired since that time, and its changes are no longer kept; start later, \
                 or give no time to start at the oldest change that is kept",
                from.partition.clone().unwrap_or_else(|| rule.name(first_period))
            );
        }
        Ok(())
    }

    async fn position(&self, log: LogBucket, from: &ChangesFrom) -> Result<(BucketId, Position)> {
        let LogBucket { id: bucket, partition, has_ended } = log;
        let asked = |name: &String| from.offsets.get(&(name.clone(), bucket.bucket));
        let asked = asked(&partition).or_else(|| asked(from.partition.as_ref()?)).copied();
        let proto::ListOffsetsResponse { log_start, high_watermark, at_time, trimmed_until_ms, lost } =
            self.offsets(bucket, from.time_ms.filter(|_| asked.is_none())).await?;
        if let Some(millis) = trimmed_until_ms {
            let place = if partition.is_empty() { String::new() } else { format!(" of partition {partition}") };
            bail!(
                OffsetOutOfRange,
                "bucket {}{place} no longer has its changes up to {} (see table.log.ttl); start after that, \
                 or give no time to start at the oldest change that is kept",
                bucket.bucket,
                text::utc(millis)
            );
        }
        let next = asked.or(at_time).unwrap_or(log_start);
        if !(log_start..=high_watermark).contains(&next) {
            bail!(
                OffsetOutOfRange,
                "bucket {} holds offsets {log_start} to {high_watermark}, not {next}",
                bucket.bucket
            );
        }
        let lost = wire::lost_offsets(&lost).within(next..high_watermark);
        // The reader of a table with a key gets an error there instead.
        if self.table.is_log() && !lost.is_empty() {
            tracing::warn!("bucket {} of {} has lost {lost} to damage", bucket.bucket, self.table.path);
        }
        let end = if from.follow && !has_ended { Offset::MAX } else { high_watermark };
        Ok((bucket, Position { partition, next, high_watermark, end, has_ended }))
    }
}

impl Changes {
    /// The columns of the rows that [`Self::next_batch`] gave last.
    pub fn schema(&self) -> &Schema {
        self.table.schema()
    }

    async fn discover(&mut self) -> Result<()> {
        let buckets = match self.table.log_buckets(self.from.partition.as_deref(), self.with_ended).await {
            Err(error) if error.code == ErrorCode::PartitionNotExist && self.from.follow => Vec::new(),
            buckets => buckets?,
        };
        let mut starts = Vec::new();
        for log in buckets {
            match self.positions.get_mut(&log.id) {
                Some(position) if log.has_ended && !position.has_ended => {
                    // Its leader's last word may not have been heard.
                    position.end = self.table.log_span(log.id).await?.end;
                    (position.high_watermark, position.has_ended) = (position.end, true);
                }
                // It has been brought back.
                Some(position) if !log.has_ended && position.has_ended => {
                    let is_parked = position.next >= position.end && !self.idle.contains(&log.id);
                    self.idle.extend(is_parked.then_some(log.id));
                    (position.end, position.has_ended) = (Offset::MAX, false);
                }
                Some(_) => {}
                None => starts.push(self.table.position(log, &self.from)),
            }
        }
        for started in stream::iter(starts).buffered(32).collect::<Vec<_>>().await {
            let (bucket, position) = match started {
                Err(error) if error.code == ErrorCode::PartitionNotExist && self.from.follow => continue,
                started => started?,
            };
            self.idle.push(bucket);
            self.positions.insert(bucket, position);
        }
        self.discovered_at = Instant::now();
        Ok(())
    }

    /// For a server that reads on others' behalf. Waiting then takes no memory: only [`Self::fetch`] does,
    /// and little at a time.
    #[doc(hidden)]
    pub fn spare_memory(&mut self) {
        self.is_sparing = true;
    }

    /// What has been fetched and not given out.
    #[doc(hidden)]
    pub fn held_bytes(&self) -> usize {
        self.fetched.iter().map(|(_, batch, _)| batch.bytes.len()).sum()
    }

    #[doc(hidden)]
    pub fn bucket_count(&self) -> usize {
        self.positions.len()
    }

    /// The next changes, at least one; `None` at the end, which a follower never reaches.
    pub async fn next_batch(&mut self) -> Result<Option<Vec<Change>>> {
        while self.has_more().await? {
            let changes = self.next_piece().await?;
            if !changes.is_empty() {
                return Ok(Some(changes));
            }
        }
        Ok(None)
    }

    /// It does not wait for changes, and may give none.
    #[doc(hidden)]
    pub async fn next_piece(&mut self) -> Result<Vec<Change>> {
        self.fetch().await?;
        let Some(schema_id) = self.fetched.front().map(|(_, batch, _)| batch.header.schema_id) else {
            return Ok(Vec::new());
        };
        self.table.table = self.table.knowing(schema_id).await?;
        let (bucket, batch, from) = self.fetched.pop_front().expect("it was just seen");
        let until = from.max(batch.header.base_offset) + self.table.rows_at_once() as u64;
        let changes = self.decode(bucket, &batch, from..until)?;
        if until < batch.header.end_offset() {
            self.fetched.push_front((bucket, batch, until));
        }
        Ok(changes)
    }

    /// Forgets what has been fetched, so that it is fetched again.
    #[doc(hidden)]
    pub fn put_back(&mut self) {
        while let Some((bucket, _, from)) = self.fetched.pop_back() {
            self.positions.get_mut(&bucket).expect("it was polled").next = from;
            if let Some(place) = self.idle.iter().position(|idle| *idle == bucket) {
                self.behind.push_front(self.idle.remove(place));
            }
        }
    }

    /// Unless something is in hand: from the first bucket that is behind, and others that have its leader.
    #[doc(hidden)]
    pub async fn fetch(&mut self) -> Result<()> {
        let Some(&first) = self.behind.front().filter(|_| self.fetched.is_empty()) else { return Ok(()) };
        let router = self.table.router.clone();
        let leader = router.routes.leader(first);
        let together = self.behind.iter().filter(|id| **id == first || router.routes.leader(**id) == leader);
        let (buckets, max_bytes) = (Vec::from_iter(together.map(|id| self.request(*id))), Some(SPARING_FETCH_BYTES));
        let call = async {
            let route = router.route(first).await?;
            let request = proto::FetchLogRequest { buckets, max_wait_ms: 0, forward: route.forward, max_bytes };
            let mut replies =
                within(SPARING_FETCH_PATIENCE, route.connection.tablet().fetch_log(request)).await?.buckets;
            wire::outcome(replies.first_mut().and_then(|reply| reply.error.take())).map(|()| replies)
        };
        let replies = match call.await {
            Ok(replies) => {
                BTreeMap::from_iter(replies.into_iter().map(|reply| (wire::bucket_id(reply.bucket), Ok(reply))))
            }
            // Its leader is waited for apart, since the caller has set memory aside for this call.
            Err(error) if error.code.is_retriable() => {
                self.behind.pop_front();
                self.poll_alone(first, PAUSE_AFTER_FAILURE);
                return Ok(());
            }
            Err(error) => BTreeMap::from([(first, Err(error))]),
        };
        // The others' failures are met again when they come first.
        let is_usable = |reply: &fetch_log_response::Bucket| reply.error.is_none() && !reply.batches.is_empty();
        let taken = replies.into_iter().filter(|(id, reply)| *id == first || reply.as_ref().is_ok_and(is_usable));
        let taken = BTreeMap::from_iter(taken);
        self.behind.retain(|id| !taken.contains_key(id));
        taken.into_iter().try_for_each(|(id, reply)| self.take(id, Some(reply)))
    }

    /// Waits until there is something for [`Self::next_piece`], or the end has come.
    #[doc(hidden)]
    pub async fn has_more(&mut self) -> Result<bool> {
        loop {
            if !self.fetched.is_empty() {
                return Ok(true);
            }
            if self.from.follow && self.table.table.is_partitioned() && self.discovered_at.elapsed() >= POLL {
                self.discover().await?;
            }
            self.poll_idle_buckets().await;
            let polled = match self.behind.is_empty() {
                true => self.polls.next().await,
                // A backlog must not keep the other buckets from being heard.
                false => match self.polls.next().now_or_never().flatten() {
                    None => return Ok(true),
                    polled => polled,
                },
            };
            self.polled_at = Instant::now();
            match polled {
                Some(polled) => polled.into_iter().try_for_each(|(bucket, reply)| self.take(bucket, reply))?,
                None if self.from.follow => tokio::time::sleep(POLL).await,
                None => return Ok(false),
            }
        }
    }

    fn request(&self, bucket: BucketId) -> fetch_log_request::Bucket {
        fetch_log_request::Bucket { bucket: Some(bucket.into()), offset: self.positions[&bucket].next }
    }

    /// Those that carry on where an ended partition stops, while that has yet to be read.
    fn take_waiting(&mut self) -> Vec<BucketId> {
        let mut unread = BTreeMap::<_, Vec<_>>::new();
        for (id, position) in self.positions.iter().filter(|(_, at)| at.has_ended && at.next < at.end) {
            unread.entry(id.bucket).or_default().push((id.partition, &position.partition));
        }
        let waits = |id: &mut BucketId| {
            let own = &self.positions[id].partition;
            let precedes =
                |(earlier, name): &(_, &String)| if *name == own { *earlier < id.partition } else { own == HISTORICAL };
            unread.get(&id.bucket).is_some_and(|unread| unread.iter().any(precedes))
        };
        self.idle.extract_if(.., waits).collect()
    }

    async fn poll_idle_buckets(&mut self) {
        let waiting = self.take_waiting();
        self.poll_ready_buckets().await;
        self.idle.extend(waiting);
    }

    async fn poll_ready_buckets(&mut self) {
        let is_behind = |id: &mut BucketId| {
            let Position { next, end, high_watermark, .. } = self.positions[id];
            self.is_sparing && next < end.min(high_watermark)
        };
        self.behind.extend(self.idle.extract_if(.., is_behind));
        // The others wait for those, or each bucket would end up with a long poll of its own.
        let has_backlog = !self.behind.is_empty();
        if has_backlog && self.polled_at.elapsed() < POLL {
            return;
        }
        self.polled_at = Instant::now();
        let mut calls = BTreeMap::<NodeId, (Route, Vec<BucketId>)>::new();
        for bucket in std::mem::take(&mut self.idle) {
            if self.positions[&bucket].next < self.positions[&bucket].end {
                match self.table.router.route(bucket).await {
                    Ok(route) => calls.entry(route.leader).or_insert((route, Vec::new())).1.push(bucket),
                    Err(_) => self.poll_alone(bucket, Duration::ZERO),
                }
            }
        }
        for (route, ids) in calls.into_values() {
            let buckets = ids.iter().map(|bucket| self.request(*bucket)).collect();
            // New partitions are looked for between polls.
            let wait = if self.is_sparing && !self.table.table.is_partitioned() { SPARING_POLL } else { POLL };
            let (max_wait_ms, max_bytes) =
                (if has_backlog { 0 } else { wait.as_millis() as u32 }, self.is_sparing.then_some(0));
            let request = proto::FetchLogRequest { buckets, max_wait_ms, forward: route.forward, max_bytes };
            // A task, so that its clock does not depend on how fast the caller consumes.
            let call =
                tokio::spawn(
                    async move { within(wait + POLL * 3, route.connection.tablet().fetch_log(request)).await },
                );
            let poll = call.map(|reply| {
                let replies = reply.ok().and_then(Result::ok).unwrap_or_default().buckets.into_iter();
                let mut replies: BTreeMap<BucketId, _> =
                    replies.map(|reply| (wire::bucket_id(reply.bucket), reply)).collect();
                ids.into_iter()
                    .map(|id| (id, replies.remove(&id).filter(|reply| reply.error.is_none()).map(Ok)))
                    .collect()
            });
            self.polls.push(poll.boxed());
        }
    }

    /// With retries, and an error that says what is wrong.
    fn poll_alone(&mut self, bucket: BucketId, pause: Duration) {
        let (TableClient { router, table }, entry) = (self.table.clone(), self.request(bucket));
        let max_bytes = self.is_sparing.then_some(0);
        let call = move |route: Route| async move {
            let request =
                proto::FetchLogRequest { buckets: vec![entry], max_wait_ms: 0, forward: route.forward, max_bytes };
            let mut reply =
                route.connection.tablet().fetch_log(request).await?.into_inner().buckets.pop().unwrap_or_default();
            wire::outcome(reply.error.take()).map(|()| reply)
        };
        let retries = tokio::spawn(async move {
            tokio::time::sleep(pause).await;
            router.on_leader(&table, (bucket, Needs::Changes), call).await
        });
        self.polls.push(retries.map(move |reply| vec![(bucket, reply.ok())]).boxed());
    }

    fn take(&mut self, bucket: BucketId, reply: Option<Result<fetch_log_response::Bucket>>) -> Result<()> {
        match reply {
            None => self.poll_alone(bucket, Duration::ZERO),
            Some(Err(error)) if error.code == ErrorCode::PartitionNotExist && self.from.follow => {
                let position = self.positions.get_mut(&bucket).expect("it was polled");
                let Position { partition, next, high_watermark, has_ended, .. } = position;
                let routes = self.table.router.routes.table(bucket.table);
                let has_expired = *has_ended || routes.is_some_and(|r| r.table.is_expired(&r.expiry, partition));
                if has_expired && next < high_watermark {
                    bail!(
                        OffsetOutOfRange,
                        "partition {partition} has expired before its changes from offset {next} were read"
                    );
                }
                (position.end, position.has_ended) = (position.next, true);
            }
            Some(reply) => {
                let position = self.positions.get_mut(&bucket).expect("it was polled");
                let reply = reply?;
                let batches = ChangeBatch::split(reply.batches)?;
                position.high_watermark = reply.high_watermark;
                // Buckets that got nothing go first next time, in case the reply was full.
                self.idle.insert(if batches.is_empty() { 0 } else { self.idle.len() }, bucket);
                for batch in batches {
                    let from = std::mem::replace(&mut position.next, batch.header.end_offset());
                    self.fetched.push_back((bucket, batch, from));
                }
            }
        }
        Ok(())
    }

    fn decode(&self, id: BucketId, batch: &ChangeBatch, wanted: Range<Offset>) -> Result<Vec<Change>> {
        let (position, header, original) = (&self.positions[&id], &batch.header, batch.original_partition());
        let partition = original.unwrap_or(&position.partition);
        let (columns, mut offsets, mut changes) =
            (self.table.table.columns_at(header.schema_id)?, header.base_offset.., Vec::new());
        if self.from.partition.as_deref().is_some_and(|only| only != partition && only != HISTORICAL) {
            return Ok(changes);
        }
        batch.each_row(columns, |op, row| {
            if let Some(offset) = offsets.next().filter(|offset| wanted.contains(offset) && *offset < position.end) {
                let (partition, historical, row) =
                    (partition.into(), original.is_some(), self.table.fit(decode_row(columns, row)?));
                changes.push(Change {
                    partition,
                    historical,
                    bucket: id.bucket,
                    offset,
                    time_ms: header.time_ms,
                    op,
                    row,
                });
            }
            Ok(())
        })?;
        Ok(changes)
    }
}
