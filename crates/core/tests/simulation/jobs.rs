//! Carries out a replica's jobs on the simulated disk, network and remote storage.

use std::rc::Rc;

use bytes::Bytes;
use futures::future::try_join_all;
use tabletd_core::cluster::Command;
use tabletd_core::replica::ledger::Line;
use tabletd_core::replica::{Job, Outcome, Request, SnapshotPoint, Source, Unflushed, Uploaded};
use tabletd_core::rows::{Edits, RowOps};
use tabletd_core::{Fault, FaultKind};
use tabletd_format::model::{BucketId, NodeId, SnapshotRef, error};

use crate::network::call;
use crate::observer::Milestone;
use crate::rows::{Contents, Files, Rows};
use crate::runtime::{below, percent, sleep, within};
use crate::store::{Memory, Unmetered};
use crate::table::key_number;
use crate::weather::{strikes, work_time};
use crate::world::{BucketFiles, StoredSnapshot, World};
use crate::{archive, raft};

/// The line takes effect at once. The future makes it durable, with all before it.
pub fn record(world: &Rc<World>, server: NodeId, line: Line) -> impl Future<Output = ()> + use<> {
    let (mut process, world) = (world.process(server), world.clone());
    process.lines_recorded += 1;
    let number = process.lines_recorded;
    process.ledger.apply(line.clone());
    process.unwritten.push((number, line));
    async move {
        sleep(work_time()).await;
        for (_, line) in world.process(server).unwritten.extract_if(.., |(earlier, _)| *earlier <= number) {
            world.disk(server).ledger.apply(line);
        }
    }
}

pub fn by_luck() -> Result<(), Fault> {
    if strikes(|weather| weather.failed_jobs) { Err(error!(Storage, "it fails for now").into()) } else { Ok(()) }
}

/// A job reads at some time within its run, so what it brings back may be out of date.
pub async fn run(world: &Rc<World>, server: NodeId, id: BucketId, job: Job<Memory>) -> Outcome<Memory> {
    match job {
        Job::Wait(pause) => sleep(pause.as_millis() as u64).await,
        Job::Throttle { .. } => sleep(within(0..30)).await,
        Job::CommitSnapshot(Uploaded { snapshot, base }) => {
            let committed = raft::execute(world, server, Command::CommitSnapshot { bucket: id, snapshot, base }).await;
            return Outcome::Done(committed.map(drop).map_err(Fault::from));
        }
        Job::UploadSegment(tail, summary) => return Outcome::Archived(archive::upload(world, id, tail, summary).await),
        Job::CommitSegment(commit) => {
            let committed = raft::execute(world, server, Command::CommitSegment(id, commit)).await;
            return Outcome::Done(committed.map(drop).map_err(Fault::from));
        }
        Job::Confirm { rivals, epoch } => {
            let confirm =
                |rival| {
                    let shared = world.clone();
                    call(world, (server, rival), 500, async move {
                        shared.ask(rival, id, Request::ConfirmEpoch(epoch)).await
                    })
                };
            let confirmed =
                try_join_all(rivals.into_iter().map(confirm)).await.inspect(|_| world.reach(Milestone::ReadConfirmed));
            return Outcome::Done(confirmed.map(drop).map_err(Fault::from));
        }
        job @ (Job::ReadRows { .. }
        | Job::ScanRows { .. }
        | Job::AskLake { .. }
        | Job::Checkpoint(_)
        | Job::ReadLog { .. }) => {
            let outcome = perform(world, server, id, job);
            sleep(work_time()).await;
            return outcome;
        }
        job => {
            sleep(work_time()).await;
            return perform(world, server, id, job);
        }
    }
    Outcome::Done(Ok(()))
}

fn perform(world: &World, server: NodeId, id: BucketId, job: Job<Memory>) -> Outcome<Memory> {
    let BucketFiles { log, rows: row_files } = world.disk(server).buckets.entry(id).or_default().clone();
    let segment_batches = world.setup.segment_batches;
    match job {
        Job::OpenLog { committed_end, archived_end } => {
            Outcome::Log(by_luck().and_then(|()| log.open_or_shed(segment_batches, committed_end, archived_end)))
        }
        Job::Cut { log, end, .. } => Outcome::Log(by_luck().and_then(|()| log.truncate(end))),
        Job::Reset(summary, _) => Outcome::Log(by_luck().and_then(|()| {
            log.reset(summary);
            log.open(segment_batches, 0)
        })),
        Job::Salvage { committed_end, .. } => Outcome::Log(by_luck().and_then(|()| {
            log.salvage(committed_end);
            log.open(segment_batches, 0)
        })),
        Job::Survey { committed_end } => Outcome::Remains(Ok(log.survey(committed_end))),
        Job::Sync(end) => Outcome::Reached(log.sync(end)),
        Job::Roll(summary) => Outcome::Segment(by_luck().and_then(|()| log.roll(summary))),
        Job::Trim(start) => Outcome::Done(by_luck().map(|()| log.trim(start))),
        Job::ReadLog { read, .. } => Outcome::Batches(by_luck().and_then(|()| read.run())),

        Job::OpenRows(source) => Outcome::Rows(by_luck().map(|()| {
            let replacement = match source {
                Source::Local => None,
                Source::Empty => Some(Contents::default()),
                Source::Snapshot(contents) => Some(contents),
            };
            if replacement.is_some() {
                *row_files.borrow_mut() = Files { flushed: replacement, ..Files::default() };
            }
            Rows::open(&row_files)
        })),
        Job::Replay { mut rows, stamp, read, .. } => {
            let replayed =
                read.run().and_then(|batches| rows.apply_patiently(&Edits::of(rows.applied(), stamp, &batches)?));
            Outcome::RowsBack(rows, replayed)
        }
        Job::ReplayArchived { mut rows, stamp, read } => {
            let batches = archive::read(world, id, &read);
            let replayed =
                batches.and_then(|batches| rows.apply_patiently(&Edits::of(rows.applied(), stamp, &batches)?));
            Outcome::RowsBack(rows, replayed)
        }
        Job::ReadArchiveEnd(known) => Outcome::Summary(archive::read_end(world, id, &known)),
        Job::Recount(mut rows) => {
            let counted = rows.reader().read().map(|_| {
                rows.recount();
                rows.reader().flush();
            });
            Outcome::RowsBack(rows, counted)
        }
        Job::Flush(reader, wanted) => {
            let flushed = reader.flushed_offset();
            if flushed < wanted {
                reader.flush();
            }
            Outcome::Reached(Ok(flushed))
        }
        Job::CloseRows(rows, unflushed) => {
            // RocksDB also flushes when it likes.
            if percent(if unflushed == Unflushed::Flush { 90 } else { 20 }) {
                rows.reader().flush();
            }
            Outcome::Reached(Ok(rows.reader().flushed_offset()))
        }
        Job::DeleteRows => Outcome::Done(by_luck().map(|()| *row_files.borrow_mut() = Files::default())),
        Job::ReadRows { reader, keys, .. } => Outcome::Values(by_luck().and_then(|()| reader.read()).map(|contents| {
            (keys.iter().map(|key| contents.entries.get(key).cloned().unwrap_or_default()).collect(), Unmetered)
        })),
        Job::ScanRows { reader, after } => {
            Outcome::Entries(reader.read().map(|contents| {
                contents.entries.into_iter().filter(|(key, _)| *key > after).take(1 + below(4)).collect()
            }))
        }
        Job::AskLake { keys, .. } => {
            let rows = world.lake_rows(server);
            let value = |key: &Bytes| rows[key_number(key)].as_ref().map(|row| [&[1, 0], &row[..]].concat().into());
            Outcome::LakeValues(Ok(keys.iter().map(|key| value(key).unwrap_or_default()).collect()))
        }

        Job::ReadManifest(wanted) => Outcome::Manifest(with_snapshot(world, id, wanted, |stored| {
            Ok(SnapshotPoint { applied: stored.contents.applied, log: stored.log.clone() })
        })),
        Job::Download(wanted) => Outcome::Download(with_snapshot(world, id, wanted, |stored| match stored.is_rotten {
            true => Err(Fault::new(FaultKind::SnapshotCorrupt, error!(Damaged, "a file fails its checksum"))),
            false => Ok(stored.contents.clone()),
        })),
        Job::Checkpoint(reader) => Outcome::Checkpoint(reader.read().map(|contents| {
            reader.flush();
            let applied = contents.applied;
            (contents, applied)
        })),
        Job::Upload { checkpoint, attempt, base, log } => Outcome::Uploaded(by_luck().map(|()| {
            let snapshot = SnapshotRef { offset: checkpoint.applied.offset, ..attempt };
            world
                .snapshots
                .borrow_mut()
                .push((id, StoredSnapshot { snapshot, contents: checkpoint, log, is_rotten: false }));
            Uploaded { snapshot, base: base.map(|base| base.id) }
        })),
        Job::Delete(_) => Outcome::Done(by_luck().map(|()| drop(world.disk(server).buckets.remove(&id)))),
        Job::Warm(_) | Job::Compact(_) => Outcome::Done(Ok(())),
        Job::ReserveIds(_) => unreachable!("the table has no auto-increment column"),
        Job::Wait(_)
        | Job::Throttle { .. }
        | Job::Record(_)
        | Job::CommitSnapshot(_)
        | Job::Confirm { .. }
        | Job::UploadSegment(..)
        | Job::CommitSegment(_) => {
            unreachable!("it takes no disk")
        }
    }
}

fn with_snapshot<T>(
    world: &World,
    id: BucketId,
    wanted: SnapshotRef,
    read: impl FnOnce(&StoredSnapshot) -> Result<T, Fault>,
) -> Result<T, Fault> {
    by_luck()?;
    let snapshots = world.snapshots.borrow();
    let (_, stored) =
        snapshots.iter().rfind(|(own, stored)| (*own, stored.snapshot) == (id, wanted)).expect("it was uploaded");
    read(stored)
}
