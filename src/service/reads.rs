//! Reads of this server's buckets.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::{OptionFuture, join_all};
use tabletd_core::log::LogOps;
use tokio::sync::Notify;

use super::hosted::{Address, Hosted, OVERHEAD_BYTES, PAGE_BYTES};
use crate::kv::Page;
use crate::log::{Log, LogRead};
use crate::model::{BucketId, ErrorCode, HISTORICAL, LostOffsets, Offset, Original, Result, bail};
use crate::record::ChangeBatch;
use crate::replica::{IfSealed, LogView, Opening, Read, RowsView};
use crate::runtime::Permit;
use crate::store::{OnDisk, Sleeper};

const FETCH_BYTES: usize = 16 << 20;
const CROWDED_PAUSE: Duration = Duration::from_millis(500);
const POLL_BYTES: usize = 4 << 10;
/// However many buckets a poll names, a small server can take it.
const POLLED_BYTES_MAX: usize = 512 << 10;

/// The rows whose keys start with `prefix` and come after `after`.
#[derive(Clone)]
pub struct PageRequest {
    pub bucket: BucketId,
    pub prefix: Bytes,
    pub after: Bytes,
    pub max_rows: usize,
    /// Serving them means the bucket's own rows, which the historical partition never stands in for.
    pub if_sealed: IfSealed,
}

/// Where to fetch from.
pub struct Wanted {
    pub bucket: BucketId,
    /// `None` is the log's start.
    pub offset: Option<Offset>,
    pub max_bytes: usize,
}

pub struct Fetched {
    pub batches: Vec<ChangeBatch>,
    /// Another server does not say.
    pub log_start: Option<Offset>,
    pub high_watermark: Offset,
    pub(super) _permit: Permit,
}

pub struct Offsets {
    pub log_start: Offset,
    pub high_watermark: Offset,
    pub at_time: Option<Offset>,
    pub lost: LostOffsets,
    /// Set if batches from the time asked for may have been trimmed.
    pub trimmed_until_ms: Option<i64>,
}

impl Hosted {
    /// A value for each key, empty if there is no row, with the permit to hold until they have been encoded.
    pub(super) async fn lookup(&self, address: &Address, keys: Vec<Bytes>) -> Result<(Vec<Bytes>, Permit)> {
        match self.resolve(address)? {
            // Boxed, so that the usual lookup's future stays small.
            Some((place, _)) => Box::pin(self.lookup_historical(place, keys)).await,
            None => self.lookup_local(address.bucket, keys).await,
        }
    }

    pub(super) async fn scan(&self, request: PageRequest) -> Result<Page> {
        let PageRequest { bucket: id, prefix, after, max_rows, if_sealed } = request;
        let mut permit = self.budget.reads.reserve(PAGE_BYTES / 4).await?;
        if if_sealed == IfSealed::Refuse
            && let Some((place, _)) = self.resolve(&id.into())?
        {
            return self.scan_historical(place, prefix, after, max_rows).await;
        }
        let RowsView::<OnDisk> { reader, opening, .. } = self.read(id, Read::Rows(if_sealed)).await?;
        // A failure is met again by the read, which tells the bucket.
        let ready = if reader.is_blank() { None } else { reader.ready().await.ok() };
        let read = move || {
            let (page, _ready) = (reader.page(&prefix, &after, max_rows, PAGE_BYTES)?, ready);
            // Here, so that only as many pages are uncharged as there are threads. Sending copies a large one twice.
            permit.try_resize(page.size_bytes() + 2 * page.size_bytes().saturating_sub(2 * PAGE_BYTES))?;
            Ok((page, permit))
        };
        self.offload(id, opening, read).await.map(|(page, _permit)| page)
    }

    /// Of a bucket of the historical partition itself, it counts the local entries.
    pub(super) async fn count(&self, id: BucketId) -> Result<u64> {
        let routes = self.membership.routes.table(id.table);
        if routes.as_ref().is_some_and(|routes| routes.table.is_log()) {
            return self
                .offsets(id, None)
                .await
                .map(|offsets| offsets.high_watermark - offsets.log_start - offsets.lost.count());
        }
        if routes.is_some_and(|routes| routes.physical(id) != id)
            && let Some((place, _)) = self.resolve(&id.into())?
        {
            return self.count_historical(place).await;
        }
        let _permit = self.budget.reads.reserve(OVERHEAD_BYTES).await?;
        match self.rows(id).await? {
            RowsView { count: Some(count), .. } => Ok(count),
            RowsView { reader, opening, .. } => self.offload(id, opening, move || reader.count_by_scanning()).await,
        }
    }

    fn check_has_log(&self, id: BucketId) -> Result<()> {
        match self.membership.routes.table(id.table).and_then(|routes| routes.original(id.partition)) {
            Some(Original { name, .. }) => {
                bail!(PartitionNotExist, "partition {name} has expired; its changes are now in {HISTORICAL}")
            }
            None => Ok(()),
        }
    }

    pub(super) async fn offsets(&self, id: BucketId, time_ms: Option<i64>) -> Result<Offsets> {
        self.check_has_log(id)?;
        let _permit = self.budget.reads.reserve(OVERHEAD_BYTES).await?;
        let LogView::<OnDisk> { read, log_start, high_watermark, lost, opening } =
            self.read(id, Read::Offsets { time_ms }).await?;
        let Some((read, time_ms)) = read.zip(time_ms) else {
            return Ok(Offsets { log_start, high_watermark, at_time: None, lost, trimmed_until_ms: None });
        };
        let seek = move || {
            let at_time = read.run(1)?.first().map_or(high_watermark, |batch| batch.header.base_offset);
            let follows_a_gap = at_time == log_start && log_start > 0;
            let trimmed_until_ms = follows_a_gap.then(|| read.last_time_before_segment()).transpose()?;
            let trimmed_until_ms = trimmed_until_ms.filter(|until_ms| *until_ms >= time_ms);
            Ok(Offsets { log_start, high_watermark, at_time: Some(at_time), lost, trimmed_until_ms })
        };
        self.offload_log(id, opening, seek).await
    }

    /// One result for each position. It waits, up to `max_wait`, while no bucket has anything to say.
    pub(super) async fn fetch(
        &self,
        wanted: &[Wanted],
        max_bytes: usize,
        max_wait: Duration,
    ) -> Result<Vec<Result<Fetched>>> {
        let poll_bytes = POLL_BYTES + (wanted.len() * OVERHEAD_BYTES).min(POLLED_BYTES_MAX);
        let (_permit, max_wait) = match (!max_wait.is_zero()).then(|| self.budget.followers.try_acquire(poll_bytes)) {
            Some(Ok(permit)) => (permit, max_wait),
            // With no room to wait for news, it looks once, after a pause that keeps its caller from spinning.
            _ => {
                OptionFuture::from((!max_wait.is_zero()).then(|| tokio::time::sleep(max_wait.min(CROWDED_PAUSE))))
                    .await;
                (self.budget.reads.reserve(poll_bytes).await?, Duration::ZERO)
            }
        };
        let (sleeper, deadline) = (Arc::new(Notify::new()), tokio::time::Instant::now() + max_wait);
        let views = loop {
            let look = |&Wanted { bucket, offset, .. }| {
                let sleeper = Sleeper(Arc::downgrade(&sleeper));
                async move {
                    self.check_has_log(bucket)?;
                    self.read::<LogView<OnDisk>>(bucket, Read::Changes { offset, sleeper }).await
                }
            };
            let views = join_all(wanted.iter().map(look)).await;
            let quiet = views.iter().all(|view| view.as_ref().is_ok_and(|view| view.read.is_none()));
            if !quiet || tokio::time::timeout_at(deadline, sleeper.notified()).await.is_err() {
                break views;
            }
        };
        let (mut results, mut total_bytes) = (Vec::new(), 0);
        for (wanted, view) in wanted.iter().zip(views) {
            let fetch = async {
                let LogView { read, log_start, high_watermark, opening, .. } = view?;
                let page_bytes =
                    wanted.max_bytes.clamp(1, PAGE_BYTES).min(max_bytes.min(FETCH_BYTES).saturating_sub(total_bytes));
                let nothing = || (Vec::new(), self.budget.reads.charge(0));
                let (batches, _permit) = match read.filter(|_| page_bytes > 0) {
                    None => nothing(),
                    Some(read) => match self.read_log(wanted.bucket, opening, read, page_bytes, total_bytes == 0).await
                    {
                        Err(error) if error.code == ErrorCode::Overloaded && total_bytes > 0 => nothing(),
                        read => read?,
                    },
                };
                total_bytes += batches.iter().map(|batch| batch.bytes.len()).sum::<usize>();
                Ok(Fetched { batches, log_start: Some(log_start), high_watermark, _permit })
            };
            results.push(fetch.await);
        }
        Ok(results)
    }

    /// Only a fetch that has nothing yet waits for memory.
    async fn read_log(
        &self,
        id: BucketId,
        opening: Opening,
        read: LogRead,
        max_bytes: usize,
        may_wait: bool,
    ) -> Result<(Vec<ChangeBatch>, Permit)> {
        let (pool, read) = (&self.budget.reads, Arc::new(read));
        // Packed batches take more, which shows only once they have been read.
        let (mut likely_bytes, mut is_guess) = (max_bytes.min(Log::backlog_bytes(&read) as usize), true);
        loop {
            let mut permit = if may_wait { pool.reserve(likely_bytes).await } else { pool.try_acquire(likely_bytes) }?;
            let read = read.clone();
            let read = move || {
                let mut batches = read.run_charged(max_bytes, |bytes| match permit.try_resize(bytes) {
                    // What has been logged can be read, even by a server with less memory than its writer had.
                    Err(error) if error.code == ErrorCode::TooLarge => {
                        permit.try_resize(permit.largest_bytes()).map(|()| permit.force(bytes))
                    }
                    outcome => outcome,
                })?;
                let size_bytes = batches.iter().map(|batch| batch.bytes.len()).sum();
                let packed_count = batches.iter_mut().filter_map(|batch| batch.packed.take()).count();
                if is_guess && packed_count > 0 && permit.try_resize(size_bytes).is_err() {
                    return Ok(Err(size_bytes));
                }
                permit.force(size_bytes);
                Ok(Ok((batches, permit)))
            };
            match self.offload_log(id, opening, read).await? {
                Ok(found) => return Ok(found),
                Err(size_bytes) => (likely_bytes, is_guess) = (size_bytes, false),
            }
        }
    }
}
