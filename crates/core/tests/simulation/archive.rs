//! The logs in remote storage: uploads, reads, expiry and recovery, all by the production rules.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use tabletd_core::Fault;
use tabletd_core::archive::{ArchiveRead, Recovery, Span, is_garbage, whole_from};
use tabletd_core::cluster::Command;
use tabletd_core::log::LogSummary;
use tabletd_core::replica::{Answer, Input, Request, Tail};
use tabletd_format::model::{Archive, BucketId, BucketState, LeaderEpoch, NodeId, Offset, Result, error};
use tabletd_format::record::ChangeBatch;

use crate::history::{Check, Violation};
use crate::jobs::by_luck;
use crate::observer::{Milestone, Observer};
use crate::raft;
use crate::runtime::{below, sleep, wall_ms, within};
use crate::store::Memory;
use crate::weather::work_time;
use crate::world::World;

#[derive(Clone)]
pub struct Object {
    span: Span,
    batches: Vec<ChangeBatch>,
    /// Where it ends. A piece of a shared object has none.
    summary: LogSummary,
}

impl AsRef<Span> for Object {
    fn as_ref(&self) -> &Span {
        &self.span
    }
}

/// What remote storage has of one bucket.
#[derive(Clone, Default)]
pub struct Stored {
    /// Sorted.
    segments: Vec<Object>,
    pieces: Vec<Object>,
}

impl Stored {
    fn add_segment(&mut self, batches: Vec<ChangeBatch>, summary: LogSummary, era: LeaderEpoch) -> Span {
        let span = if batches.is_empty() { Span::at_end_of(&summary, era) } else { span_of(&batches, era) };
        if let Err(place) = self.segments.binary_search_by_key(&span, |segment| segment.span) {
            self.segments.insert(place, Object { span, batches, summary });
        }
        span
    }

    fn summary(&self, archive: &Archive) -> Option<LogSummary> {
        let last = self.segments.iter().rfind(|segment| segment.span.ends(archive));
        last.map(|segment| segment.summary.clone()).or((archive.end == 0).then(LogSummary::default))
    }

    fn read(&self, read: &ArchiveRead) -> Option<Vec<ChangeBatch>> {
        let (place, end) = read.find(&self.segments)?;
        let is_wanted = |batch: &&ChangeBatch| (read.from + 1..=end).contains(&batch.header.end_offset());
        Some(self.segments[place].batches.iter().filter(is_wanted).cloned().collect())
    }
}

fn span_of(batches: &[ChangeBatch], era: LeaderEpoch) -> Span {
    let (first, last) = (&batches[0].header, &batches[batches.len() - 1].header);
    let last_time_ms = batches.iter().map(|batch| batch.header.time_ms).max().unwrap();
    Span { start: first.base_offset, end: last.end_offset(), epoch: first.leader_epoch, era, last_time_ms }
}

fn stored(world: &World, id: BucketId) -> std::cell::RefMut<'_, Stored> {
    std::cell::RefMut::map(world.archives.borrow_mut(), |all| all.entry(id).or_default())
}

/// Some batches from the start of the tail, all of one epoch.
fn first_of(tail: &Tail<Memory>) -> Result<Vec<ChangeBatch>, Fault> {
    let mut batches = tail.reads.first().map_or(Ok(Vec::new()), |read| read.run())?;
    let epoch = batches.first().map(|batch| batch.header.leader_epoch);
    batches.retain(|batch| Some(batch.header.leader_epoch) == epoch);
    Ok(batches)
}

/// The object may be stored though the upload fails, and long after the batches were read.
pub async fn upload(world: &World, id: BucketId, tail: Tail<Memory>, summary: LogSummary) -> Result<Span, Fault> {
    let batches = by_luck().and_then(|()| first_of(&tail))?;
    sleep(work_time()).await;
    let last = (!batches.is_empty()).then(|| span_of(&batches, tail.era));
    let (end, last_time_ms) = last.map_or((tail.start, summary.last_time_ms), |span| (span.end, span.last_time_ms));
    let span = stored(world, id).add_segment(batches, LogSummary { last_time_ms, ..summary.rewound(end) }, tail.era);
    world.reach(Milestone::SegmentUploaded);
    by_luck().map(|()| span)
}

pub fn read(world: &World, id: BucketId, read: &ArchiveRead) -> Result<Vec<ChangeBatch>, Fault> {
    by_luck()?;
    let mut batches = stored(world, id).read(read).ok_or_else(|| error!(Storage, "no segment has {}", read.from))?;
    batches.truncate(1 + below(8));
    world.reach(Milestone::ArchiveRead);
    Ok(batches)
}

pub fn read_end(world: &World, id: BucketId, archive: &Archive) -> Result<LogSummary, Fault> {
    by_luck()?;
    Ok(stored(world, id).summary(archive).ok_or_else(|| error!(Storage, "no segment ends at {}", archive.end))?)
}

/// A server's uploads of shared objects.
pub async fn keep_sharing(world: Rc<World>, server: NodeId) {
    let mut last_pieces = HashMap::new();
    loop {
        sleep(within(200..800)).await;
        let ids = Vec::from_iter(world.process(server).buckets.keys().copied());
        for id in ids {
            let asked = world.ask(server, id, Request::Tail(last_pieces.get(&id).copied())).await;
            let Ok(Answer::Tail(Some((tail, opening)))) = asked else { continue };
            match by_luck().and_then(|()| first_of(&tail)) {
                Err(fault) => _ = world.tell(server, id, Input::Fault(opening, fault)),
                Ok(batches) => {
                    sleep(work_time()).await;
                    let span = span_of(&batches, tail.era);
                    stored(&world, id).pieces.push(Object { span, batches, summary: LogSummary::default() });
                    last_pieces.insert(id, span);
                }
            }
        }
    }
}

/// The coordinator's expiry and deletions. It acts on a state and a listing that have since grown old.
pub async fn keep_collecting(world: Rc<World>) {
    loop {
        sleep(within(200..800)).await;
        let cluster = world.cluster().clone();
        for (id, bucket) in cluster.buckets.iter().filter(|(_, bucket)| bucket.has_orders()) {
            let (listed, Some(archive)) = (stored(&world, *id).clone(), bucket.state.lifecycle.archive) else {
                continue;
            };
            let Some(summary) = listed.summary(&archive) else { continue };
            let Some(expiration) = cluster.plan_expiration(*id, (&listed.segments, &summary), wall_ms(), 0) else {
                continue;
            };
            if expiration.start != archive.start
                && raft::propose(&world, Command::ExpireLog(*id, expiration)).await.is_err()
            {
                continue;
            }
            sleep(work_time()).await;
            let goes = |place: &usize| is_garbage(*place, &listed.segments, (&archive, &summary), expiration.kept_from);
            for place in (0..listed.segments.len()).filter(goes) {
                stored(&world, *id).segments.retain(|segment| segment.span != listed.segments[place].span);
                world.reach(Milestone::SegmentDeleted);
            }
            stored(&world, *id).pieces.retain(|piece| cluster.needs_piece(*id, &piece.span));
        }
    }
}

/// Makes segments of what only shared objects have, as before a restore or a forced election.
pub fn recover(world: &World, id: BucketId, order: &BucketState) -> Option<Archive> {
    let (known, mut stored) = (order.lifecycle.archive?, stored(world, id));
    let recovery = Recovery::plan(order, &stored.segments, &stored.pieces);
    let mut summary = recovery.base.map(|base| stored.segments[base].summary.clone()).unwrap_or_default();
    for place in &recovery.pieces {
        let mut batches = stored.pieces[*place].batches.clone();
        batches.retain(|batch| batch.header.base_offset >= summary.end);
        for batch in &batches {
            summary.check_next(&batch.header).expect("the pieces are of one history");
            summary.record(&batch.header);
        }
        stored.add_segment(batches, summary.clone(), recovery.era);
        world.reach(Milestone::PieceRecovered);
    }
    Some(recovery.archive(known, &stored.segments, &summary))
}

/// All that the order says is in remote storage can be read there, and is what was committed.
pub fn check(all: &BTreeMap<BucketId, Stored>, id: BucketId, order: &BucketState, observer: &mut Observer) -> Check {
    let Some((archive, stored)) = order.lifecycle.archive.zip(all.get(&id)) else { return Ok(()) };
    let missing = |offset: Offset| (Violation::WrongArchive, format!("{archive:?} lacks offset {offset}"));
    let summary = stored.summary(&archive).ok_or_else(|| missing(archive.end))?;
    let mut read = ArchiveRead { from: archive.start, end: archive.end, epochs: summary.epochs.clone() };
    // A restore may forget that the oldest changes have expired, until the coordinator next lists the segments.
    if order.leader_epoch.generation() > 0 {
        read.from = read.from.max(whole_from(&stored.segments, &summary));
    }
    while read.from < archive.end {
        if let Some(lost) = summary.lost.spans().iter().find(|lost| lost.contains(&read.from)) {
            read.from = lost.end;
            continue;
        }
        let batches = stored.read(&read).filter(|batches| !batches.is_empty()).ok_or_else(|| missing(read.from))?;
        // Where a salvaged log has a placeholder, remote storage may still have the original.
        let era = observer.era(order.leader_epoch);
        let kept = batches.iter().filter(|batch| !era.has_placeholder_at(id, batch.header.base_offset));
        let agreement = era.check_agrees(id, &Vec::from_iter(kept.cloned()));
        agreement.map_err(|(_, detail)| (Violation::WrongArchive, detail))?;
        read.from = batches[batches.len() - 1].header.end_offset();
    }
    Ok(())
}
