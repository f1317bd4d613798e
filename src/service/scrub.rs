//! Reads every replica's log and table files against their checksums, slowly, so that rot is found while other
//! copies are whole. The replica is told of it as it would be by a client's read, and rebuilds what is damaged.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rand::seq::SliceRandom;
use tabletd_core::{Fault, FaultKind};
use tokio::time::{Instant, sleep, sleep_until};

use super::hosted::{Hosted, PAGE_BYTES};
use crate::actors::messages::BucketAddress;
use crate::kv::{TabletReader, integrity};
use crate::model::{BucketId, BucketState, Error, ErrorCode, NodeId, Offset, Result, error};
use crate::replica::{Input, Inspection, LogView, Request};
use crate::store::{Disks, OnDisk};

/// Before the first pass, so that a start is left alone, and between attempts at a repair.
const SHORT_PAUSE: Duration = Duration::from_secs(600);
const SECOND_LOOK: Duration = Duration::from_secs(2);
/// Checking a file costs some syncs, however small it is.
const FILE_BYTES_MIN: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub struct ScrubSettings {
    /// From the start of one pass to that of the next. `None` is never.
    pub interval: Option<Duration>,
    pub bytes_per_second: u64,
}

pub struct Scrubber {
    hosted: Arc<Hosted>,
    settings: ScrubSettings,
    /// Damaged replicas that cannot be spared for a repair, with what was found.
    unrepaired: Mutex<BTreeMap<BucketId, String>>,
}

/// A repair takes the replica out of service, and discards all of its log or rows. Damage that no client has met is no
/// reason to stop a bucket for that.
fn can_be_spared(order: &BucketState, server: NodeId) -> bool {
    let others = order.isr.iter().filter(|member| **member != server).count();
    let is_as_good_as_it_gets = others + 1 == order.replicas.len();
    order.leader.is_some() && others > 0 && (others >= order.min_in_sync as usize || is_as_good_as_it_gets)
}

impl Scrubber {
    pub fn new(hosted: Arc<Hosted>, settings: ScrubSettings) -> Arc<Self> {
        Arc::new(Self { hosted, settings, unrepaired: Mutex::default() })
    }

    pub fn troubles(&self) -> Vec<String> {
        let mut unrepaired = self.unrepaired.lock();
        unrepaired.retain(|id, _| self.hosted.registry.get(*id).is_some());
        let explain = |(id, cause): (&BucketId, &String)| {
            let table = self.hosted.registry.with_table(*id).map(|(_, table)| table.path.to_string());
            format!(
                "a replica of {} is damaged ({cause}), and too few others are in sync to repair it",
                table.unwrap_or_default()
            )
        };
        unrepaired.iter().take(3).map(explain).collect()
    }

    pub async fn run(self: Arc<Self>) {
        let Some(interval) = self.settings.interval else { return };
        sleep(interval.min(SHORT_PAUSE)).await;
        loop {
            let (began, mut ids) = (Instant::now(), self.hosted.registry.each(|id, _| id));
            // A server that restarts before a pass has ended would otherwise never get to the last ones.
            ids.shuffle(&mut rand::rng());
            while !ids.is_empty() {
                for id in ids {
                    if let Err(error) = self.check(id).await {
                        tracing::debug!(bucket = %id, "it is not checked in this pass: {error}");
                    }
                }
                sleep_until((began + interval).min(Instant::now() + SHORT_PAUSE)).await;
                ids = self.unrepaired.lock().keys().copied().filter(|_| began.elapsed() < interval).collect();
            }
            sleep_until(began + interval).await;
        }
    }

    /// The log comes first: rows are rebuilt from it, so they must stay while it is damaged.
    async fn check(&self, id: BucketId) -> Result<()> {
        let (bucket, server) = (self.hosted.replica(id)?, self.hosted.membership.id());
        let Inspection::<OnDisk> { log, rows, opening, .. } = bucket.ask(Request::Inspect).await?;
        let damage = match (self.find_in_log(&bucket, log).await?, rows) {
            (None, Some(rows)) => self.find_in_rows(rows).await?,
            (damage, _) => damage,
        };
        let now: Inspection<OnDisk> = bucket.ask(Request::Inspect).await?;
        let Some(damage) = damage.filter(|_| now.opening == opening) else {
            self.unrepaired.lock().remove(&id);
            return Ok(());
        };
        if self.unrepaired.lock().remove(&id).is_none() {
            tracing::error!(bucket = %id, "the background check has found damage: {damage}");
            self.hosted.metrics.scrub_findings.inc();
        }
        if damage.ruins_log() {
            bucket.tell(Input::ShedLog);
            if bucket.ask::<Inspection<OnDisk>>(Request::Inspect).await?.opening != opening {
                return Box::pin(self.check(id)).await;
            }
        }
        let is_of_a_standby = !damage.ruins_log() && now.order.leader != Some(server);
        if is_of_a_standby || can_be_spared(&now.order, server) {
            bucket.tell(Input::Fault(opening, damage));
        } else {
            self.unrepaired.lock().insert(id, damage.cause.message);
        }
        Ok(())
    }

    /// A segment that is missing or cannot be read is damaged too, if it fails twice and has not been trimmed.
    async fn find_in_log(&self, bucket: &BucketAddress, mut span: Range<Offset>) -> Result<Option<Fault>> {
        let mut failed_at = None;
        while !span.is_empty() {
            let cause = match self.read_page(bucket, span.clone()).await {
                Ok(end) => {
                    span.start = end;
                    continue;
                }
                Err(cause) => cause,
            };
            let now: Inspection<OnDisk> = bucket.ask(Request::Inspect).await?;
            let is_of_the_file =
                matches!(cause.code, ErrorCode::Damaged | ErrorCode::Storage | ErrorCode::OffsetOutOfRange);
            if now.log.start > span.start || now.log.end < span.end {
                span = span.start.max(now.log.start)..span.end.min(now.log.end);
            } else if !is_of_the_file || is_hard_pressed(&self.hosted.disks) {
                return Err(cause);
            } else if failed_at.replace(span.start) == Some(span.start) {
                let cause = error!(Damaged, "the log cannot be read from offset {}: {cause}", span.start);
                return Ok(Some(Fault::new(FaultKind::LogCorrupt, cause)));
            } else {
                sleep(SECOND_LOOK).await;
            }
        }
        Ok(None)
    }

    /// Gives where it ends.
    async fn read_page(&self, bucket: &BucketAddress, span: Range<Offset>) -> Result<Offset> {
        let LogView::<OnDisk> { read, .. } = bucket.ask(Request::InspectLog(span.clone())).await?;
        let (Some(read), mut permit) = (read, self.hosted.budget.reads.charge(PAGE_BYTES)) else { return Ok(span.end) };
        let page = self.hosted.disks.scanners.run(move || {
            let batches = read.run_charged(PAGE_BYTES, |size_bytes| permit.try_resize(size_bytes))?;
            let size_bytes = batches.iter().map(|batch| batch.stored().len() as u64).sum::<u64>();
            Ok::<_, Error>((batches.last().map(|batch| batch.header.end_offset()), size_bytes))
        });
        let (end, size_bytes) = page.await?;
        self.pace(size_bytes, size_bytes).await;
        Ok(end.unwrap_or(span.end))
    }

    /// The check does not say why it fails, so a file counts as damaged only if it fails twice and is still in use.
    async fn find_in_rows(&self, rows: TabletReader) -> Result<Option<Fault>> {
        let disks = &self.hosted.disks;
        let table_files = || {
            let rows = rows.clone();
            disks.scanners.run(move || rows.table_files())
        };
        for file in table_files().await? {
            if self.is_sound(&file).await? {
                continue;
            }
            sleep(SECOND_LOOK).await;
            if !self.is_sound(&file).await? && !is_hard_pressed(disks) && table_files().await?.contains(&file) {
                let cause = error!(Damaged, "{} is missing or fails its checksums", file.display());
                return Ok(Some(Fault::new(FaultKind::RowsCorrupt, cause)));
            }
        }
        Ok(None)
    }

    async fn is_sound(&self, file: &Path) -> Result<bool> {
        let (disks, file) = (self.hosted.disks.clone(), file.to_owned());
        let check = move || {
            let (size_bytes, scratch) = (file.metadata().map_or(0, |facts| facts.len()), disks.scratch()?);
            let is_sound = match integrity::are_sound(std::slice::from_ref(&file), scratch.path()) {
                Err(_) if !file.exists() => false,
                outcome => outcome?,
            };
            Ok::<_, Error>((is_sound, size_bytes))
        };
        let (is_sound, size_bytes) = self.hosted.disks.scanners.run(check).await?;
        self.pace(size_bytes, size_bytes.max(FILE_BYTES_MIN)).await;
        Ok(is_sound)
    }

    async fn pace(&self, read_bytes: u64, charged_bytes: u64) {
        self.hosted.metrics.scrubbed_bytes.inc_by(read_bytes);
        sleep(Duration::from_secs_f64(charged_bytes as f64 / self.settings.bytes_per_second as f64)).await;
    }
}

/// Then a read may fail whatever the file holds.
fn is_hard_pressed(disks: &Disks) -> bool {
    disks.disk.is_full() || disks.open_files.is_exhausted()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_is_repaired_only_if_the_bucket_can_do_without_it_or_never_could() {
        for (replicas, isr, min_in_sync, expected) in [
            (3, &[1, 2, 3][..], 2, true),
            (3, &[1, 2], 2, false),
            (3, &[2, 3], 2, true),
            (3, &[1, 2, 3], 3, true),
            (2, &[1], 1, false),
            (1, &[1], 1, false),
        ] {
            let (replicas, leader) = ((1..=replicas).collect(), Some(isr[0]));
            let order = BucketState { replicas, leader, isr: isr.into(), min_in_sync, ..Default::default() };
            assert_eq!(can_be_spared(&order, 1), expected, "{order:?}");
        }
    }
}
