//! Carries out a replica's jobs, each on the threads that are meant for its kind.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tabletd_core::archive::{ArchiveRead, Commit};
use tabletd_core::rows::{Edits, RowOps, Stamp};
use tabletd_core::{Fault, FaultKind};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::disks::Disks;
use super::transfers::Transfers;
use super::types::OnDisk;
use crate::archive;
use crate::kv::Tablet;
use crate::lake::{LakeAccess, Place};
use crate::log::{self, Log, LogRead};
use crate::model::{BucketId, Error, Result, error};
use crate::peers::{Membership, Peers};
use crate::proto::{CommitSnapshotRequest, ReserveIdsRequest, coordinator_client::CoordinatorClient};
use crate::replica::{Env, Job, Memtables, Outcome, RowsFor, Source, Tail, Unflushed, Uploaded};
use crate::runtime::{Background, FilesFor, MemoryBudget, Permit, Workers, clock, now_ms};
use crate::wire;

const FETCH_PATIENCE: Duration = Duration::from_secs(20);
const ARCHIVED_REPLAY_BYTES: usize = 4 << 20;
const SCAN_BYTES: usize = 256 << 10;

pub struct JobRunner {
    pub disks: Arc<Disks>,
    pub transfers: Arc<Transfers>,
    /// They read and write files between their calls to remote storage.
    pub transfer_threads: Background,
    pub uploader: Arc<archive::Uploader>,
    pub archives: Arc<archive::Reader>,
    pub lakes: Arc<LakeAccess>,
    pub membership: Arc<Membership>,
    pub peers: Arc<Peers>,
    pub budget: MemoryBudget,
    pub segment_bytes: u64,
}

type Work = LocalBoxFuture<'static, Outcome<OnDisk>>;

fn of_log(cause: Error) -> Fault {
    Fault::damaging(FaultKind::LogCorrupt)(cause)
}

fn of_remote(cause: Error) -> Fault {
    Fault::damaging(FaultKind::SnapshotCorrupt)(cause)
}

fn of_sync(cause: Error) -> Fault {
    Fault::damaging(FaultKind::SyncFailed)(cause)
}

fn done(outcome: Result<()>) -> Outcome<OnDisk> {
    Outcome::Done(outcome.map_err(Fault::from))
}

impl JobRunner {
    /// Samples the world for a replica.
    pub fn with_env<T>(&self, use_it: impl FnOnce(&Env) -> T) -> T {
        let memtables = match &self.disks.engine {
            engine if !engine.wants_flushes() => Memtables::Roomy,
            engine if engine.is_over_budget() => Memtables::OverBudget,
            _ => Memtables::WantFlushes,
        };
        let (lease, confirmed_ms) = (*self.membership.lease.borrow(), clock::confirmed_ms());
        use_it(&Env {
            now: Instant::now(),
            wall_ms: confirmed_ms.unwrap_or_else(now_ms),
            is_time_confirmed: confirmed_ms.is_some(),
            lease,
            format_level: self.disks.dir.format_level(),
            disk_free_bytes: self.disks.disk.free_bytes(),
            memtables,
            is_live: &|server, session| self.membership.routes.is_live(server, session),
        })
    }

    /// Dropping the future cancels the job, as far as it can be. `urgent` says whether a promotion is waiting.
    pub fn start(&self, id: BucketId, job: Job<OnDisk>, urgent: &Arc<AtomicBool>) -> Work {
        let Disks { syncers, seekers, readers, scanners, loaders, ledger, open_files, .. } = &*self.disks;
        let segment_bytes = self.segment_bytes;
        let files_for = if urgent.load(Relaxed) { FilesFor::Leader } else { FilesFor::Standby };
        match job {
            Job::Wait(pause) => sleep(pause).map(|()| done(Ok(()))).boxed_local(),
            Job::Throttle { size_bytes } => self.start(id, Job::Wait(self.peers.throttle_move(size_bytes)), urgent),
            Job::Record(line) => ledger.record(line).map(done).boxed_local(),

            Job::OpenLog { committed_end, archived_end } => self.open_log(move |disks| {
                disks.open_files.check_room(1, FilesFor::Leader)?;
                Log::open_or_shed(&disks.log_dir(id), segment_bytes, committed_end, archived_end)
            }),
            Job::Cut { log, end, .. } => self.open_log(move |_| log.truncate(end)),
            Job::Reset(summary, _) => {
                self.open_log(move |disks| Log::reset(&disks.log_dir(id), segment_bytes, &summary))
            }
            Job::Salvage { committed_end, .. } => self.open_log(move |disks| {
                let aside = disks.bucket_dir(id).join("damaged").join(now_ms().to_string());
                Log::salvage(&disks.log_dir(id), segment_bytes, committed_end, &aside)
            }),
            Job::Survey { committed_end } => {
                self.on(loaders, move |disks| Outcome::Remains(log::survey(&disks.log_dir(id), committed_end)))
            }
            Job::Sync(sync) => self.on(syncers, |_| Outcome::Reached(sync.run().map_err(of_sync))),
            Job::Roll(roll) => self.on(syncers, |_| Outcome::Segment(roll.run().map_err(of_sync))),
            Job::Trim(trim) => self.on(loaders, |_| Outcome::Done(trim.run().map_err(of_sync))),
            Job::ReadLog { read, max_bytes } => {
                self.on(seekers, move |_| Outcome::Batches(read.run(max_bytes).map_err(of_log)))
            }

            Job::OpenRows(source) => {
                self.on(loaders, move |disks| Outcome::Rows(open_rows(disks, id, source, files_for)))
            }
            Job::Warm(reader) => {
                let token = CancellationToken::new();
                let until_dropped = token.clone().drop_guard();
                let warm = self.on(loaders, move |_| Outcome::Done(reader.warm(|| !token.is_cancelled())));
                warm.inspect(move |_| drop(until_dropped)).boxed_local()
            }
            Job::Replay { mut rows, stamp, read, max_bytes } => {
                let mut permit = self.budget.writes.charge(0);
                self.on(loaders, move |_| {
                    let replayed = replay((&mut rows, stamp), &read, max_bytes, &mut permit, of_log);
                    Outcome::RowsBack(rows, replayed)
                })
            }
            Job::ReplayArchived { rows, stamp, read } => self.replay_archived(id, rows, stamp, read),
            Job::Recount(mut rows) => self.on(loaders, |_| {
                let counted = rows.recount();
                Outcome::RowsBack(rows, counted)
            }),
            Job::Flush(reader, wanted) => self.on(&self.disks.engine.flushers, move |_| {
                let flushed = reader.flushed_offset();
                let is_due = !flushed.as_ref().is_ok_and(|flushed| *flushed >= wanted);
                Outcome::Reached(if is_due { reader.start_flush().and(flushed) } else { flushed })
            }),
            Job::Compact(reader) => self.on(loaders, move |_| {
                reader.compact();
                done(Ok(()))
            }),
            Job::CloseRows(rows, unflushed) => self.on(self.disks.closers(), move |disks| {
                let deadline = if unflushed == Unflushed::Flush { disks.flush_deadline() } else { Instant::now() };
                Outcome::Reached(rows.close(deadline))
            }),
            Job::DeleteRows => self.on(loaders, move |disks| done(disks.delete_rows(id))),
            Job::ReadRows { reader, keys, purpose } => {
                let pool = if purpose == RowsFor::Lookup { &self.budget.reads } else { &self.budget.writes };
                let (mut permit, readers) = (pool.charge(0), readers.clone());
                let read = async move {
                    let ready = reader.ready().await?;
                    let read = move || {
                        let _ready = ready;
                        Ok((reader.values(&keys, purpose.limit_bytes(), &mut permit)?, permit))
                    };
                    readers.run(read).await
                };
                read.map(Outcome::Values).boxed_local()
            }
            Job::ScanRows { reader, after } => {
                self.on(scanners, move |_| Outcome::Entries(reader.entries(&[], &after, SCAN_BYTES)))
            }
            Job::AskLake { table, partition, keys } => {
                in_time(self.lakes.get(Place { table, partition, bucket: id }, keys))
                    .map(Outcome::LakeValues)
                    .boxed_local()
            }

            Job::ReadManifest(snapshot) => {
                self.transfer(Outcome::Manifest, |transfers| async move { transfers.read_manifest(id, snapshot).await })
            }
            Job::Download(snapshot) => {
                // So that nothing is downloaded that could not be opened.
                let (admitted, urgent) = (open_files.check_room(Tablet::USUAL_OPEN_FILES, files_for), urgent.clone());
                self.transfer(Outcome::Download, |transfers| async move {
                    admitted?;
                    transfers.download(id, snapshot, urgent).await
                })
            }
            Job::Checkpoint(reader) => {
                self.transfer(Outcome::Checkpoint, |transfers| async move { transfers.checkpoint(id, reader).await })
            }
            Job::Upload { checkpoint, attempt, base, log } => self
                .transfer(Outcome::Uploaded, |transfers| async move {
                    transfers.upload(id, checkpoint, (attempt, base), log).await
                }),
            Job::CommitSnapshot(uploaded) => {
                commit_snapshot(self.membership.clone(), id, uploaded).map(done).boxed_local()
            }
            Job::UploadSegment(Tail { start, reads, era }, summary) => {
                let source = archive::Source { bucket: id, era, reads };
                self.uploader.upload_segment((start, source), summary).map(Outcome::Archived).boxed_local()
            }
            Job::CommitSegment(commit) => commit_segment(self.membership.clone(), id, commit).map(done).boxed_local(),
            Job::ReadArchiveEnd(archive) => {
                let archives = self.archives.clone();
                self.transfer(
                    Outcome::Summary,
                    |_| async move { archives.summary(id, archive).await.map_err(of_remote) },
                )
            }

            Job::Confirm { rivals, epoch } => {
                let peers = self.peers.clone();
                async move { done(peers.confirm_epoch(id, epoch, rivals).await) }.boxed_local()
            }
            Job::ReserveIds(count) => {
                in_time(reserve_ids(self.membership.clone(), id, count)).map(Outcome::Ids).boxed_local()
            }
            Job::Delete(_) => self.on(loaders, move |disks| done(disks.delete_bucket(id))),
        }
    }

    fn replay_archived(&self, id: BucketId, mut rows: Tablet, stamp: Stamp, read: ArchiveRead) -> Work {
        let (archives, loaders, mut permit) =
            (self.archives.clone(), self.disks.loaders.clone(), self.budget.writes.charge(0));
        let fetched = self.transfer_threads.run(async move {
            let located = archives.locate(id, &read).await?;
            archives.open(id, read, located).await
        });
        let work = async move {
            let fetched = in_time(fetched).await.map_err(of_remote);
            let replay = move || {
                let replayed = fetched
                    .and_then(|read| replay((&mut rows, stamp), &read, ARCHIVED_REPLAY_BYTES, &mut permit, of_remote));
                Outcome::RowsBack(rows, replayed)
            };
            loaders.run(replay).await
        };
        work.boxed_local()
    }

    fn on(&self, workers: &Workers, work: impl FnOnce(&Disks) -> Outcome<OnDisk> + Send + 'static) -> Work {
        let disks = self.disks.clone();
        workers.run(move || work(&disks)).boxed_local()
    }

    fn open_log(&self, open: impl FnOnce(&Disks) -> Result<Log> + Send + 'static) -> Work {
        self.on(&self.disks.loaders, |disks| Outcome::Log(open(disks).map_err(of_log)))
    }

    fn transfer<T, F>(
        &self,
        outcome: fn(Result<T, Fault>) -> Outcome<OnDisk>,
        work: impl FnOnce(Arc<Transfers>) -> F,
    ) -> Work
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Fault>> + Send + 'static,
    {
        self.transfer_threads.run(work(self.transfers.clone())).map(outcome).boxed_local()
    }
}

fn open_rows(disks: &Disks, id: BucketId, source: Source<OnDisk>, purpose: FilesFor) -> Result<Option<Tablet>, Fault> {
    match source {
        Source::Local => disks.open_rows(id, purpose),
        Source::Empty => disks.empty_rows(id, purpose).map(Some),
        Source::Snapshot(files) => disks.replace_rows(id, files, purpose).map(Some),
    }
}

/// It is never refused memory, but clients are in its place.
fn replay(
    (rows, stamp): (&mut Tablet, Stamp),
    read: &LogRead,
    max_bytes: usize,
    permit: &mut Permit,
    of_source: fn(Error) -> Fault,
) -> Result<(), Fault> {
    let charge = |bytes| {
        permit.force(2 * bytes);
        Ok(())
    };
    let batches = read.run_charged(max_bytes, charge).map_err(of_source)?;
    rows.apply_patiently(&Edits::of(rows.applied(), stamp, &batches).map_err(of_source)?)
}

async fn in_time<T>(fetch: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Err(error!(Storage, "remote storage or the coordinator does not answer; nothing was written"));
    tokio::time::timeout(FETCH_PATIENCE, fetch).await.unwrap_or_else(late)
}

async fn commit_snapshot(membership: Arc<Membership>, id: BucketId, uploaded: Uploaded) -> Result<()> {
    let (bucket, snapshot) = (Some(id.into()), Some(uploaded.snapshot.into()));
    let request = CommitSnapshotRequest { bucket, snapshot, base_snapshot: uploaded.base };
    let commit = |channel| async move { CoordinatorClient::new(channel).commit_snapshot(request).await };
    membership.coordinators.call(Duration::from_secs(5), commit).await.map(drop)
}

async fn commit_segment(membership: Arc<Membership>, id: BucketId, commit: Commit) -> Result<()> {
    let request = wire::sent_commit(id, commit);
    let commit = |channel| async move { CoordinatorClient::new(channel).commit_segment(request).await };
    membership.coordinators.call(Duration::from_secs(5), commit).await.map(drop)
}

async fn reserve_ids(membership: Arc<Membership>, id: BucketId, count: u32) -> Result<Range<i64>> {
    let request = ReserveIdsRequest { table_id: id.table, count };
    let reserve = |channel| async move { CoordinatorClient::new(channel).reserve_ids(request).await };
    let reply =
        membership.coordinators.call(Duration::from_secs(3), reserve).await.map_err(|e| e.context("auto-increment"))?;
    Ok(reply.first..reply.first.saturating_add(count.into()))
}
