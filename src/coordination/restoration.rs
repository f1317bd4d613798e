//! Copies what a table that is being restored needs of its source. Every step is safe to repeat, so a new coordinator
//! carries on.

use futures::{StreamExt, TryStreamExt, stream};
use tabletd_core::archive::ArchiveRead;
use tabletd_core::log::LogSummary;

use super::Overview;
use crate::archive::{self, segments};
use crate::cluster::restoration::{Copied, Restoration};
use crate::cluster::{Bucket, ClusterState, Command};
use crate::kv::snapshot;
use crate::lake::{self, Wanted};
use crate::model::{Archive, BucketId, ErrorCode, Offset, Result, SnapshotRef, bail, error};
use crate::remote::Remote;
use crate::runtime::now_ms;

const BUCKETS_AT_ONCE: usize = 4;
const CACHE_BYTES: usize = 2 << 20;

pub async fn advance(overview: &Overview) -> Result<()> {
    let (cluster, mut outcome) = (overview.quorum.state(), Ok(()));
    for (table, restoration) in cluster.restorations.iter().filter(|(_, restoration)| restoration.failure.is_none()) {
        let mut states = overview.quorum.subscribe();
        let copied = tokio::select! {
            copied = copy(overview, &cluster, restoration) => copied,
            _ = states.wait_for(|now| now.was_given_up(*table)) => continue,
        };
        match copied {
            Err(error) if error.code == ErrorCode::Damaged || !error.code.is_retriable() => {
                drop(overview.quorum.propose(Command::FailRestoration(*table, error)).await)
            }
            copied => outcome = outcome.and(copied),
        }
    }
    outcome
}

async fn copy(overview: &Overview, cluster: &ClusterState, restoration: &Restoration) -> Result<()> {
    let (remote, table) = (&overview.remote, &restoration.entry.table);
    let mut ready = Vec::new();
    let left = Vec::from_iter(restoration.bucket_ids().filter(|id| !cluster.shelf.contains_key(id)));
    for id in &left {
        ready.extend(cluster.flushed_source(restoration, *id)?.map(|source| (*id, source)));
    }
    if ready.is_empty() && !left.is_empty() {
        return Ok(());
    }
    let source = cluster.tables.get(&restoration.source).or(cluster.trash.get(&restoration.source).map(|t| &t.entry));
    let source = source.ok_or_else(|| error!(TableNotExist, "the source has been purged"))?;
    let retired = source.expiry.retired.keys().filter(|name| !restoration.entry.partitions.contains_key(*name));
    let wanted = match table.options.historical {
        true => Wanted::AllAsOf(restoration.at_ms),
        false => Wanted::Partitions(retired.cloned().collect()),
    };
    let lake = match table.history.lake {
        Some(_) => lake::copy(remote, source.table.clone(), wanted, table.clone()).await?,
        None => lake::Position::default(),
    };
    let lake_partitions =
        if lake.snapshot > 0 { lake::partition_names(remote, table.clone()).await? } else { Vec::new() };
    let (reader, is_last) =
        (archive::Reader::new(remote.clone(), CACHE_BYTES, overview.threads.clone()), ready.len() == left.len());
    let copy_one = async |(id, source): (BucketId, &Bucket)| {
        let tiered_offset = lake.offsets.get(&id).copied().unwrap_or(0);
        let copied = copy_bucket((remote, &reader), restoration, (id, source), tiered_offset).await;
        let name = || cluster.bucket_name(BucketId { table: restoration.source, ..id });
        overview.quorum.propose(Command::NoteCopied(copied.map_err(|error| error.context(name()))?)).await.map(drop)
    };
    let copies = Vec::from_iter(ready.into_iter().map(copy_one));
    stream::iter(copies).buffer_unordered(BUCKETS_AT_ONCE).try_collect::<()>().await?;
    if is_last {
        let finish = Command::FinishRestoration { table: table.id, lake_partitions, now_ms: now_ms() };
        // Too few servers may be live for now, which is no reason to give up.
        let passing = |error: crate::model::Error| match error.code {
            ErrorCode::InvalidReplicationFactor => error.with_code(ErrorCode::Unavailable),
            _ => error,
        };
        overview.quorum.propose_if_room(finish).await.map_err(passing)?;
    }
    Ok(())
}

async fn copy_bucket(
    (remote, reader): (&Remote, &archive::Reader),
    restoration: &Restoration,
    (id, source): (BucketId, &Bucket),
    tiered_offset: Offset,
) -> Result<Copied> {
    let (from, lifecycle) = (BucketId { table: restoration.source, ..id }, source.state.lifecycle);
    let (archive, is_log) = (lifecycle.archive.unwrap_or_default(), restoration.entry.table.is_log());
    if archive.end == 0 {
        return Ok(Copied { id, archive: Archive::default(), snapshot: None, tiered_offset: 0 });
    }
    let listing = segments::list(remote, from).await?;
    let summary = listing.summary(remote, from, &archive).await?;
    let whole = ArchiveRead { from: archive.start, end: archive.end, epochs: summary.epochs.clone() };
    let end = reader.offset_at(from, whole, restoration.at_ms + 1).await?.max(tiered_offset).min(archive.end);
    let candidates =
        source.all_snapshots().into_iter().filter(|snapshot| (archive.start..=end).contains(&snapshot.offset));
    let snapshot = copy_snapshot(remote, (from, id), candidates.collect(), &summary).await?;
    let start = match snapshot {
        Some(snapshot) => snapshot.offset,
        None if is_log => archive.start,
        None if lifecycle.historical => tiered_offset.min(end),
        None => 0,
    };
    let lost = summary.lost.within(start..end);
    if start < archive.start {
        bail!(OffsetOutOfRange, "the changes from offset {start} are no longer kept; choose a later time");
    } else if !is_log && !lost.is_empty() {
        bail!(OffsetOutOfRange, "the changelog has lost {lost}; choose a time before that, or after the next snapshot");
    }
    let copied = archive::copy_log(remote, (from, id), (&archive, &listing.segments, &summary), start..end).await?;
    let time_before_start_ms = if start == archive.start { archive.time_before_start_ms } else { restoration.at_ms };
    Ok(Copied {
        id,
        archive: Archive { time_before_start_ms, ..copied },
        snapshot,
        tiered_offset: tiered_offset.min(end),
    })
}

/// The newest that is whole and belongs to the log.
async fn copy_snapshot(
    remote: &Remote,
    (from, to): (BucketId, BucketId),
    candidates: Vec<SnapshotRef>,
    summary: &LogSummary,
) -> Result<Option<SnapshotRef>> {
    for candidate in candidates.into_iter().rev() {
        let copied = match snapshot::manifest(remote, from, &candidate).await {
            Ok(found) if summary.epochs.ending_at(candidate.offset) != Some(found.applied.epoch) => continue,
            Ok(found) => snapshot::copy(remote, found, to).await,
            Err(error) => Err(error),
        };
        match copied {
            Err(error) if error.code == ErrorCode::Damaged => {}
            copied => return copied.map(|()| Some(candidate)),
        }
    }
    Ok(None)
}
