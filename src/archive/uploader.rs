//! A server's uploads of its logs, a few at a time and on threads of their own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tabletd_core::archive::Span;
use tabletd_core::log::LogSummary;
use tabletd_core::{Fault, FaultKind};
use tokio::sync::Semaphore;

use super::allowance::Allowance;
use super::bundles;
use super::object::Writer;
use super::segments::Finished;
use super::spares::Spares;
use crate::log::LogRead;
use crate::model::{BucketId, Error, LeaderEpoch, Offset, Result};
use crate::record::BatchHeader;
use crate::remote::Remote;
use crate::runtime::{Background, MemoryBudget, Metrics, Permit, Workers};

const SEGMENTS_AT_ONCE: u32 = 3;
/// An upload that is still wanted has been tried again by then.
const FAILURE_LIFE: Duration = Duration::from_secs(200);

pub struct Uploader {
    remote: Remote,
    budget: MemoryBudget,
    metrics: Metrics,
    threads: Arc<Background>,
    packers: Workers,
    turns: Semaphore,
    spares: Spares,
    allowance: Mutex<Allowance>,
    /// Of the last upload.
    failure: Mutex<Option<(Error, Instant)>>,
}

/// Some of a bucket's committed batches, on the local disk.
pub struct Source {
    pub bucket: BucketId,
    pub era: LeaderEpoch,
    pub reads: Vec<LogRead>,
}

/// What became of a source that was given to a bundle: its last piece there, and whether that was all of it.
pub type Shared = Result<(Option<Span>, bool), Fault>;

impl Uploader {
    pub fn new(remote: Remote, budget: MemoryBudget, metrics: Metrics, threads: Arc<Background>) -> Arc<Self> {
        let (packers, turns) = (Workers::new(SEGMENTS_AT_ONCE + 1), Semaphore::new(SEGMENTS_AT_ONCE as usize));
        Arc::new(Self {
            remote,
            budget,
            metrics,
            threads,
            packers,
            turns,
            spares: Spares::default(),
            allowance: Mutex::default(),
            failure: Mutex::default(),
        })
    }

    /// To be called every few seconds.
    pub fn free_spare_memory(&self) {
        self.spares.free();
    }

    pub fn failure(&self) -> Option<Error> {
        self.failure.lock().clone().filter(|(_, at)| at.elapsed() < FAILURE_LIFE).map(|(error, _)| error)
    }

    /// `summary` is of the log's end, but has the time of the last batch before `start`.
    pub fn upload_segment(
        self: &Arc<Self>,
        (start, source): (Offset, Source),
        summary: LogSummary,
    ) -> impl Future<Output = Result<Span, Fault>> + use<> {
        let this = self.clone();
        self.threads.run(async move {
            let (_turn, bucket) = (this.turns.acquire().await, source.bucket);
            let (limit_bytes, mut permit) = (this.budget.archive_bytes, this.budget.reads.charge(0));
            let uploader = this.clone();
            let pack = move || {
                let mut writer = Writer::reusing(uploader.spares.clone())?;
                let fits = |writer: &Writer, next: &BatchHeader| {
                    writer.blocks().first().is_none_or(|first| first.span.epoch == next.leader_epoch)
                        && writer.size_bytes() < limit_bytes
                };
                uploader.within_allowance(&mut writer, |writer| source.pack(writer, fits, &mut permit))?;
                let last = writer.blocks().last().map(|last| (last.span.end, last.span.last_time_ms));
                let (end, last_time_ms) = last.unwrap_or((start, summary.last_time_ms));
                let summary = LogSummary { last_time_ms, ..summary.rewound(end) };
                Ok::<_, Fault>((Finished::new(writer, summary, source.era)?, permit))
            };
            let (finished, _permit) = this.packers.run(pack).await?;
            let size_bytes = finished.size_bytes();
            Ok(this.note(size_bytes, finished.store(&this.remote, bucket).await)?.span)
        })
    }

    /// One result for each source.
    pub async fn upload_bundle(self: &Arc<Self>, sources: Vec<Source>) -> Result<Vec<Shared>> {
        let this = self.clone();
        let upload = async move {
            let (limit_bytes, mut permit) = (this.budget.archive_bytes, this.budget.reads.charge(0));
            let uploader = this.clone();
            let pack = move || {
                let mut writer = Writer::new()?;
                let mut share = |writer: &mut Writer, source: &Source| {
                    let is_all = writer.size_bytes() < limit_bytes
                        && source.pack(writer, |writer, _| writer.size_bytes() < limit_bytes, &mut permit)?;
                    let last = writer.blocks().last().filter(|last| last.bucket == source.bucket);
                    Ok((last.map(|last| last.span), is_all))
                };
                let share_all =
                    |writer: &mut Writer| Vec::from_iter(sources.iter().map(|source| share(writer, source)));
                let shared = uploader.within_allowance(&mut writer, share_all);
                let object = (!writer.blocks().is_empty()).then(|| writer.finish(None)).transpose()?;
                Ok::<_, Error>((shared, object, permit))
            };
            let (shared, object, _permit) = this.packers.run(pack).await?;
            if let Some(object) = object {
                this.note(object.bytes.len(), bundles::store(&this.remote, object).await)?;
            }
            Ok(shared)
        };
        self.threads.run(upload).await
    }

    /// It is decided for a whole object, since a writer that meets packed batches compresses hastily for a while.
    fn within_allowance<T>(&self, writer: &mut Writer, fill: impl FnOnce(&mut Writer) -> T) -> T {
        writer.unpacked_bytes = self.allowance.lock().has_credit(Instant::now()).then_some(0);
        let filled = fill(writer);
        self.allowance.lock().spend(writer.unpacked_bytes.unwrap_or(0), Instant::now());
        filled
    }

    fn note<T>(&self, size_bytes: usize, outcome: Result<T>) -> Result<T> {
        let earlier = self.failure();
        *self.failure.lock() = outcome.as_ref().err().map(|error| (error.clone(), Instant::now()));
        match &outcome {
            Ok(_) => _ = (self.metrics.log_uploads.inc(), self.metrics.uploaded_log_bytes.inc_by(size_bytes as u64)),
            Err(error) if earlier.is_none() => {
                tracing::warn!("an upload of changes failed, and will be tried again: {error}")
            }
            Err(_) => {}
        }
        outcome
    }
}

impl Source {
    /// Says whether all of it fitted.
    fn pack(
        &self,
        writer: &mut Writer,
        fits: impl Fn(&Writer, &BatchHeader) -> bool,
        permit: &mut Permit,
    ) -> Result<bool, Fault> {
        for read in &self.reads {
            // A large batch is held as it was read, and as it is compressed.
            let charge = |size_bytes: usize| permit.try_resize_for_stored(permit.size_bytes().max(2 * size_bytes));
            let push = |header: &BatchHeader, stored: &[u8]| match fits(writer, header) {
                true => writer.push(self.bucket, self.era, header, stored).map(|()| true),
                false => Ok(false),
            };
            if !read.visit_stored(charge, push).map_err(Fault::damaging(FaultKind::LogCorrupt))? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
