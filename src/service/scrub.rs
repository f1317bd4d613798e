//! Reads every replica's log and table files against their checksums, slowly, so that rot is found while other
//! copies are whole. The replica is told of it as it would be by a client's read, and rebuilds what is damaged.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rand::seq::SliceRandom;
use tabletd_core::{Fault, FaultKind};
use tokio::time::{Instant, sleep, sleep_until};

use super::hosted::{Hosted, PAGE_BYTES};
use crate::actors::messages::BucketAddress;
use crate::kv::{TabletReader, integrity};
use crate::model::{BucketId, BucketState, Error, ErrorCode, IoContext, NodeId, Offset, Result, error};
use crate::replica::{Input, Inspection, LogView, Opening, Request};
use crate::store::{Disks, OnDisk};

/// Before the first pass, so that a start is left alone, and after one that has left damage.
const SHORT_PAUSE: Duration = Duration::from_secs(600);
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
    /// Damaged logs that cannot be spared for a repair, with what was found.
    unrepaired: Mutex<BTreeMap<BucketId, String>>,
}

/// A repair discards the whole log and copies another's. Old damage is no reason to stop a bucket for that.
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
            let table = self.hosted.membership.routes.table(id.table).map(|routes| routes.table.path.to_string());
            format!(
                "a log of {} is damaged ({cause}); its repair waits for enough other replicas in sync",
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
            for id in ids {
                if let Err(error) = self.check(id).await {
                    tracing::debug!(bucket = %id, "it is not checked in this pass: {error}");
                }
            }
            let is_clean = self.unrepaired.lock().is_empty();
            sleep_until(began + if is_clean { interval } else { interval.min(SHORT_PAUSE) }).await;
        }
    }

    async fn check(&self, id: BucketId) -> Result<()> {
        let bucket = self.hosted.bucket(id)?;
        let Inspection::<OnDisk> { log, rows, opening, .. } = bucket.ask(Request::Inspect).await?;
        if let Some(rows) = rows {
            self.check_rows(id, &bucket, rows, opening).await?;
        }
        let Some((opening, damage)) = self.find_in_log(&bucket, log).await? else {
            self.unrepaired.lock().remove(&id);
            return Ok(());
        };
        let now: Inspection<OnDisk> = bucket.ask(Request::Inspect).await?;
        if now.opening == opening {
            self.note_finding(id, &damage);
            if can_be_spared(&now.order, self.hosted.membership.id()) {
                self.unrepaired.lock().remove(&id);
                bucket.tell(Input::Fault(opening, damage));
            } else {
                self.unrepaired.lock().insert(id, damage.cause.message);
            }
        }
        Ok(())
    }

    async fn find_in_log(&self, bucket: &BucketAddress, mut span: Range<Offset>) -> Result<Option<(Opening, Fault)>> {
        while !span.is_empty() {
            let LogView::<OnDisk> { read, opening, .. } = bucket.ask(Request::InspectLog(span.clone())).await?;
            let (Some(read), mut permit) = (read, self.hosted.budget.reads.charge(PAGE_BYTES)) else { break };
            let page = self.hosted.disks.scanners.run(move || {
                let batches = read.run_charged(PAGE_BYTES, |size_bytes| permit.try_resize(size_bytes))?;
                let size_bytes = batches.iter().map(|batch| batch.stored().len() as u64).sum::<u64>();
                Ok::<_, Error>((batches.last().map(|batch| batch.header.end_offset()), size_bytes))
            });
            match page.await {
                Ok((end, size_bytes)) => {
                    span.start = end.unwrap_or(span.end);
                    self.pace(size_bytes, size_bytes).await;
                }
                Err(cause) if cause.code == ErrorCode::Damaged => {
                    return Ok(Some((opening, Fault::new(FaultKind::LogCorrupt, cause))));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    async fn check_rows(
        &self,
        id: BucketId,
        bucket: &BucketAddress,
        rows: TabletReader,
        opening: Opening,
    ) -> Result<()> {
        let (scanners, listed) = (&self.hosted.disks.scanners, rows.clone());
        for file in scanners.run(move || listed.table_files()).await? {
            let (disks, rows) = (self.hosted.disks.clone(), rows.clone());
            match scanners.run(move || check_file(&disks, &rows, file)).await {
                Ok(size_bytes) => self.pace(size_bytes, size_bytes.max(FILE_BYTES_MIN)).await,
                Err(damage) if damage.kind == FaultKind::RowsCorrupt => {
                    self.note_finding(id, &damage);
                    bucket.tell(Input::Fault(opening, damage));
                    break;
                }
                // A compaction has replaced it, most likely.
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn note_finding(&self, id: BucketId, damage: &Fault) {
        tracing::error!(bucket = %id, "the background check has found damage: {damage}");
        self.hosted.metrics.scrub_findings.inc();
    }

    async fn pace(&self, read_bytes: u64, charged_bytes: u64) {
        self.hosted.metrics.scrubbed_bytes.inc_by(read_bytes);
        sleep(Duration::from_secs_f64(charged_bytes as f64 / self.settings.bytes_per_second as f64)).await;
    }
}

/// Gives its size. The check does not say why it fails, so a file counts as damaged only if it fails twice, on a server
/// that lacks neither space nor descriptors, and is still in use.
fn check_file(disks: &Disks, rows: &TabletReader, file: PathBuf) -> Result<u64, Fault> {
    let (size_bytes, scratch) = (file.metadata().at(&file)?.len(), disks.scratch()?);
    let is_sound = || integrity::are_sound(std::slice::from_ref(&file), scratch.path());
    let is_in_doubt = || disks.disk.is_full() || disks.open_files.is_exhausted();
    if is_sound()? || is_in_doubt() || is_sound()? || is_in_doubt() || !rows.table_files()?.contains(&file) {
        return Ok(size_bytes);
    }
    Err(Fault::new(FaultKind::RowsCorrupt, error!(Damaged, "{} fails its checksums", file.display())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_is_repaired_only_if_the_bucket_can_do_without_it_or_never_could() {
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
