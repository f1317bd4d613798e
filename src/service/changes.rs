//! Reads of changelogs: of this server's buckets, from their local logs or from remote storage, and of any partition
//! that has ended, which only remote storage has.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{OptionFuture, join_all};
use tabletd_core::archive::ArchiveRead;
use tabletd_core::log::LogOps;
use tokio::sync::Notify;

use super::hosted::{Hosted, OVERHEAD_BYTES, PAGE_BYTES, READ_TIMEOUT};
use crate::log::{Log, LogRead};
use crate::model::{
    Archive, BucketId, ErrorCode, HISTORICAL, LeaderEpoch, LostOffsets, Offset, Original, Result, bail,
};
use crate::record::{ChangeBatch, WriterSequence};
use crate::replica::{LogView, Opening, Read};
use crate::runtime::Permit;
use crate::store::{OnDisk, Sleeper};

const FETCH_BYTES: usize = 16 << 20;
const CROWDED_PAUSE: Duration = Duration::from_millis(500);
const POLL_BYTES: usize = 4 << 10;
/// However many buckets a poll names, a small server can take it.
const POLLED_BYTES_MAX: usize = 512 << 10;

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
    /// Of the change before the offset that was asked for.
    pub epoch_before: Option<LeaderEpoch>,
    pub(super) _permit: Permit,
}

pub struct Offsets {
    pub log_start: Offset,
    pub high_watermark: Offset,
    pub at_time: Option<Offset>,
    pub lost: LostOffsets,
    /// Set if batches from the time asked for may have been trimmed.
    pub trimmed_until_ms: Option<i64>,
    pub epoch_starts: BTreeMap<u64, Offset>,
}

type Page = (Vec<ChangeBatch>, Permit);

impl Hosted {
    async fn view(&self, id: BucketId, read: Read<OnDisk>) -> Result<LogView<OnDisk>> {
        let Some(routes) = self.membership.routes.table(id.table).filter(|_| id.partition != 0) else {
            return self.read(id, read).await;
        };
        match (routes.expiry.ended.get(&id.partition).filter(|_| routes.has_ended(id)), routes.original(id.partition)) {
            (Some(ended), _) if ended.is_stored => {
                let view = self.view_ended(id, ended.at_ms, routes.table.is_log(), read);
                Box::pin(self.by_deadline(READ_TIMEOUT, view)).await
            }
            (Some(ended), _) => bail!(Unavailable, "the last changes of partition {} are being uploaded", ended.name),
            (None, Some(Original { name, .. })) => {
                bail!(PartitionNotExist, "partition {name} has expired; its changes are now in {HISTORICAL}")
            }
            (None, None) => self.read(id, read).await,
        }
    }

    async fn view_ended(
        &self,
        id: BucketId,
        ended_ms: i64,
        is_log: bool,
        read: Read<OnDisk>,
    ) -> Result<LogView<OnDisk>> {
        let stored = self.archives.ended(self.stored(id)?, ended_ms).await?;
        let (Archive { start, end, time_before_start_ms, .. }, summary) = &*stored;
        let (from, until) = match read {
            Read::Changes { offset, .. } if is_log => (offset.unwrap_or(*start), *end),
            Read::Changes { offset, .. } => {
                (offset.unwrap_or(*start), summary.lost.unbroken_until(offset.unwrap_or(*start))?)
            }
            _ => (*start, *end),
        };
        if !(*start..=*end).contains(&from) {
            bail!(OffsetOutOfRange, "offset {from} is outside the log, which spans {start} to {end}");
        }
        Ok(LogView {
            read: None,
            archived: (from < *end).then(|| ArchiveRead { from, end: until.min(*end), epochs: summary.epochs.clone() }),
            log_start: *start,
            time_before_start_ms: Some(*time_before_start_ms),
            high_watermark: *end,
            lost: summary.lost.within(*start..*end),
            epochs: summary.epochs.clone(),
            opening: Opening::default(),
        })
    }

    /// Where a partition that has ended logged this batch, if remote storage still knows.
    pub(super) async fn offset_in_ended(&self, id: BucketId, writer: WriterSequence) -> Result<Option<Offset>> {
        let routes = self.membership.routes.table(id.table).ok_or_else(|| self.not_here(id))?;
        let Some(ended) = routes.expiry.ended.get(&id.partition) else { return Ok(None) };
        if !ended.is_stored {
            bail!(Unavailable, "the last changes of partition {} are being uploaded", ended.name);
        }
        let stored = self.stored(id)?;
        let summary = async { self.archives.summary(stored, self.archives.ended(stored, ended.at_ms).await?.0).await };
        let logged = self.by_deadline(READ_TIMEOUT, summary).await?.writers.judge(writer, true)?;
        Ok(logged.map(|offsets| offsets.start))
    }

    pub(super) async fn offsets(&self, id: BucketId, time_ms: Option<i64>) -> Result<Offsets> {
        let _permit = self.budget.reads.reserve(OVERHEAD_BYTES).await?;
        let LogView { read, archived, log_start, time_before_start_ms, high_watermark, lost, epochs, opening } =
            self.view(id, Read::Offsets { time_ms }).await?;
        let epoch_starts = epochs.starts().iter().map(|(epoch, start)| (epoch.0, *start)).collect();
        let Some(time_ms) = time_ms else {
            return Ok(Offsets {
                log_start,
                high_watermark,
                at_time: None,
                lost,
                trimmed_until_ms: None,
                epoch_starts,
            });
        };
        let read = read.map(Arc::new);
        let seek = read.clone().map(|read| self.offload_log(id, opening, move || read.run(1)));
        let first = OptionFuture::from(seek).await.transpose()?.and_then(|batches| batches.into_iter().next());
        let mut at_time = first.map_or(high_watermark, |batch| batch.header.base_offset);
        if let Some(archived) = archived.filter(|archived| at_time <= archived.end) {
            let _block = self.budget.reads.reserve(2 * PAGE_BYTES).await?;
            at_time =
                self.by_deadline(READ_TIMEOUT, self.archives.offset_at(self.stored(id)?, archived, time_ms)).await?;
        }
        let trimmed_until_ms = match (time_before_start_ms, read) {
            _ if at_time > log_start || log_start == 0 => None,
            (None, Some(read)) => Some(self.offload_log(id, opening, move || read.last_time_before_segment()).await?),
            (known, _) => known,
        };
        let trimmed_until_ms = trimmed_until_ms.filter(|until_ms| *until_ms >= time_ms);
        Ok(Offsets { log_start, high_watermark, at_time: Some(at_time), lost, trimmed_until_ms, epoch_starts })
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
                self.view(bucket, Read::Changes { offset, sleeper: Sleeper(Arc::downgrade(&sleeper)) })
            };
            let views = join_all(wanted.iter().map(look)).await;
            let is_quiet = |view: &LogView<OnDisk>| view.read.is_none() && view.archived.is_none();
            if !views.iter().all(|view| view.as_ref().is_ok_and(is_quiet))
                || tokio::time::timeout_at(deadline, sleeper.notified()).await.is_err()
            {
                break views;
            }
        };
        let (mut results, mut total_bytes) = (Vec::new(), 0);
        for (wanted, view) in wanted.iter().zip(views) {
            let fetch = async {
                let LogView { read, archived, log_start, high_watermark, epochs, opening, .. } = view?;
                let epoch_before = wanted.offset.and_then(|offset| epochs.ending_at(offset));
                let page_bytes =
                    wanted.max_bytes.clamp(1, PAGE_BYTES).min(max_bytes.min(FETCH_BYTES).saturating_sub(total_bytes));
                let page = self.read_page(wanted.bucket, (read, opening, archived), page_bytes, total_bytes == 0);
                let (batches, _permit) = match page.await {
                    Err(error) if error.code == ErrorCode::Overloaded && total_bytes > 0 => self.empty_page(),
                    page => page?,
                };
                total_bytes += batches.iter().map(|batch| batch.bytes.len()).sum::<usize>();
                Ok(Fetched { batches, log_start: Some(log_start), high_watermark, epoch_before, _permit })
            };
            results.push(fetch.await);
        }
        Ok(results)
    }

    fn empty_page(&self) -> Page {
        (Vec::new(), self.budget.reads.charge(0))
    }

    /// Only a fetch that has nothing yet waits for memory.
    async fn permit(&self, size_bytes: usize, may_wait: bool) -> Result<Permit> {
        if may_wait { self.budget.reads.reserve(size_bytes).await } else { self.budget.reads.try_acquire(size_bytes) }
    }

    /// A local segment may turn out to be damaged, or to have just been trimmed.
    async fn read_page(
        &self,
        id: BucketId,
        (read, opening, archived): (Option<LogRead>, Opening, Option<ArchiveRead>),
        max_bytes: usize,
        may_wait: bool,
    ) -> Result<Page> {
        let local =
            read.filter(|_| max_bytes > 0).map(|read| self.read_log(id, Some(opening), read, max_bytes, may_wait));
        match (OptionFuture::from(local).await, archived.filter(|_| max_bytes > 0)) {
            (Some(Err(error)), Some(archived))
                if matches!(error.code, ErrorCode::Damaged | ErrorCode::OffsetOutOfRange) =>
            {
                Box::pin(self.read_archived(id, archived, max_bytes, may_wait)).await
            }
            (Some(page), _) => page,
            (None, Some(archived)) => Box::pin(self.read_archived(id, archived, max_bytes, may_wait)).await,
            (None, None) => Ok(self.empty_page()),
        }
    }

    async fn read_archived(&self, id: BucketId, read: ArchiveRead, max_bytes: usize, may_wait: bool) -> Result<Page> {
        let stored = self.stored(id)?;
        let located = self.by_deadline(READ_TIMEOUT, self.archives.locate(stored, &read)).await?;
        let largest_bytes = self.budget.reads.charge(0).largest_bytes();
        let fetching = self.permit(located.size_bytes().min(largest_bytes), may_wait).await?;
        let block = self.by_deadline(READ_TIMEOUT, self.archives.open(stored, read, located)).await?;
        // Readers who waited for their pages with this in hand could all be waiting for each other.
        drop(fetching);
        self.read_log(id, None, block, max_bytes, may_wait).await
    }

    /// `opening` is of the local log, if that is what is read.
    async fn read_log(
        &self,
        id: BucketId,
        opening: Option<Opening>,
        read: LogRead,
        max_bytes: usize,
        may_wait: bool,
    ) -> Result<Page> {
        let read = Arc::new(read);
        // Packed batches take more, which shows only once they have been read.
        let (mut likely_bytes, mut is_guess) = (max_bytes.min(Log::backlog_bytes(&read) as usize), true);
        loop {
            let (mut permit, read) = (self.permit(likely_bytes, may_wait).await?, read.clone());
            let read = move || {
                let mut batches = read.run_charged(max_bytes, |bytes| permit.try_resize_for_stored(bytes))?;
                let size_bytes = batches.iter().map(|batch| batch.bytes.len()).sum();
                let packed_count = batches.iter_mut().filter_map(|batch| batch.packed.take()).count();
                if is_guess && packed_count > 0 && permit.try_resize(size_bytes).is_err() {
                    return Ok(Err(size_bytes));
                }
                permit.force(size_bytes);
                Ok(Ok((batches, permit)))
            };
            let outcome = match opening {
                Some(opening) => self.offload_log(id, opening, read).await,
                None => self.disks.scanners.run(read).await,
            };
            match outcome? {
                Ok(found) => return Ok(found),
                Err(size_bytes) => (likely_bytes, is_guess) = (size_bytes, false),
            }
        }
    }
}
