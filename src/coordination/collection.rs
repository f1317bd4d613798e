//! Deletes from remote storage what nothing needs any more: dropped data, old snapshots, bundles and segments.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use tabletd_core::archive::is_garbage;

use crate::archive::bundles::Collector;
use crate::archive::segments::{self, Finished, Segment};
use crate::cluster::{Bucket, ClusterState, Command};
use crate::kv::snapshot;
use crate::model::{BucketEpoch, BucketId, ErrorCode, FormatLevel, LeaderEpoch, Result, SnapshotRef};
use crate::quorum::Quorum;
use crate::remote::Remote;
use crate::runtime::clock;

const BUNDLE_PAUSE: Duration = Duration::from_secs(5);
/// An upload that was under way can land after its prefix has been deleted.
const SWEEP_DELAYS: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(200)];
const BUCKETS_AT_ONCE: usize = 4;
/// A replaced leader's upload may land after any look.
const UNSEEN_MS_MAX: i64 = 24 * 3_600_000;
const PAUSES_MS: (i64, i64) = (200, 3_600_000);
/// A change stays this share of `table.log.ttl` longer, at most, to spare requests.
const PAUSES_PER_TTL: i64 = 16;

#[derive(Default)]
pub struct Bundles {
    collector: Collector,
    collected_at: Option<Instant>,
    /// Prefixes to delete once more, and when.
    sweeps: BTreeSet<(Instant, String)>,
}

impl Bundles {
    /// What is dropped for good counts as collected only once no bundle has any of it either.
    pub async fn collect(&mut self, quorum: &Quorum, remote: &Remote) -> Result<()> {
        let cluster = quorum.state();
        let prefixes = Vec::from_iter(cluster.garbage.iter().take(1024).cloned());
        for prefix in &prefixes {
            remote.delete(prefix).await?;
            self.collector.forget();
            self.sweeps.extend(SWEEP_DELAYS.map(|delay| (Instant::now() + delay, prefix.clone())));
        }
        while let Some((_, prefix)) = self.sweeps.first().filter(|(due, _)| *due <= Instant::now()) {
            remote.delete(prefix).await?;
            self.sweeps.pop_first();
        }
        let is_due = !prefixes.is_empty() || self.collected_at.is_none_or(|at| at.elapsed() > BUNDLE_PAUSE);
        if is_due && cluster.format_level >= FormatLevel::SECOND {
            self.collector.run(remote, &cluster).await?;
            self.collected_at = Some(Instant::now());
        }
        if !prefixes.is_empty() {
            quorum.propose(Command::Collected(prefixes)).await?;
        }
        Ok(())
    }
}

/// `collected` holds each bucket's kept snapshots as of its last collection.
pub async fn collect_snapshots(
    cluster: &ClusterState,
    remote: &Remote,
    collected: &mut HashMap<BucketId, Vec<SnapshotRef>>,
) -> Result<()> {
    collected.retain(|id, _| cluster.buckets.contains_key(id));
    for (id, _) in
        cluster.buckets.iter().filter(|(_, bucket)| bucket.has_orders() && !bucket.state.snapshots.is_empty())
    {
        let kept = cluster.kept_snapshots(*id);
        if collected.get(id) == Some(&kept) {
            continue;
        }
        match snapshot::collect_garbage(remote, *id, &kept).await {
            // Without a kept snapshot's manifest, nothing is known to be unused.
            Err(error) if error.code != ErrorCode::Damaged => return Err(error),
            _ => collected.insert(*id, kept),
        };
    }
    Ok(())
}

/// When each bucket's segments are worth listing again.
#[derive(Default)]
pub struct Segments(HashMap<BucketId, Look>);

struct Look {
    /// Another leader may have left garbage, and another `table.log.ttl` changes what is.
    circumstances: (LeaderEpoch, i64),
    not_before_ms: i64,
    /// When more will have expired.
    due_ms: i64,
    /// Set if something waits for a commit, a snapshot or the lake.
    waits_since: Option<BucketEpoch>,
}

fn circumstances(cluster: &ClusterState, id: BucketId, bucket: &Bucket) -> (LeaderEpoch, i64) {
    (bucket.state.leader_epoch, cluster.entry(id.table).log_ttl_ms())
}

impl Segments {
    pub async fn collect(&mut self, quorum: &Quorum, remote: &Remote, trash_ms: i64) -> Result<()> {
        let (cluster, Some(now_ms)) = (quorum.state(), clock::confirmed_ms()) else { return Ok(()) };
        self.0.retain(|id, _| cluster.buckets.contains_key(id));
        let is_due = |id: BucketId, bucket: &Bucket| {
            let has_segments = bucket.state.lifecycle.archive.is_some_and(|archive| archive.end > 0);
            let is_stale = |look: &Look| {
                let has_changed = look.waits_since.is_some_and(|epoch| epoch != bucket.state.bucket_epoch);
                look.circumstances != circumstances(&cluster, id, bucket)
                    || (now_ms >= look.not_before_ms && (now_ms >= look.due_ms || has_changed))
            };
            has_segments && bucket.has_orders() && cluster.may_expire(id) && self.0.get(&id).is_none_or(is_stale)
        };
        let due = Vec::from_iter(cluster.buckets.iter().filter(|(id, bucket)| is_due(**id, bucket)).map(|(id, _)| *id));
        let look = |id| async move { (id, collect_segments(quorum, remote, id, trash_ms).await) };
        let (mut looks, mut outcome) = (stream::iter(due).map(look).buffer_unordered(BUCKETS_AT_ONCE), Ok(()));
        while let Some((id, look)) = looks.next().await {
            match look {
                Ok(look) => self.0.extend(look.map(|look| (id, look))),
                Err(error) if error.code == ErrorCode::InvalidUpdateVersion => {}
                Err(error) if error.code == ErrorCode::Damaged => outcome = Err(error),
                Err(error) => return Err(error),
            }
        }
        outcome
    }
}

async fn collect_segments(quorum: &Quorum, remote: &Remote, id: BucketId, trash_ms: i64) -> Result<Option<Look>> {
    let (cluster, Some(now_ms)) = (quorum.state(), clock::confirmed_ms()) else { return Ok(None) };
    let Some(bucket) = cluster.buckets.get(&id) else { return Ok(None) };
    let (archive, listing) = (bucket.state.lifecycle.archive.unwrap_or_default(), segments::list(remote, id).await?);
    let (segments, summary) = (&listing.segments, listing.summary(remote, id, &archive).await?);
    let Some(expiration) = cluster.plan_expiration(id, (segments, &summary), now_ms, trash_ms) else { return Ok(None) };
    if expiration.start != archive.start || bucket.older_snapshots.iter().any(|old| old.offset < expiration.kept_from) {
        quorum.propose(Command::ExpireLog(id, expiration)).await?;
    }
    // The summary must outlast the last batches.
    let is_last_expired = |Segment { span, .. }: &Segment| {
        span.ends(&archive) && span.start < span.end && expiration.kept_from == archive.end
    };
    if segments.iter().any(is_last_expired) {
        Finished::empty(summary.clone(), archive.era)?.store(remote, id).await?;
    }
    let mut kept = Vec::new();
    for (place, segment) in segments.iter().enumerate() {
        match is_last_expired(segment) || is_garbage(place, segments, (&archive, &summary), expiration.kept_from) {
            true => remote.delete(&segment.path(id)).await?,
            false => kept.extend(Some(segment.span).filter(|span| span.start < span.end)),
        }
    }
    for (path, _) in listing.staged.iter().filter(|(_, span)| span.end <= archive.end) {
        remote.delete(path).await?;
    }

    let entry = cluster.entry(id.table);
    let ttls_ms = [entry.log_ttl_ms(), entry.kept_log_ms(now_ms, trash_ms)];
    let expiries = kept.iter().flat_map(|span| ttls_ms.map(|ttl_ms| span.last_time_ms.saturating_add(ttl_ms)));
    let grace_end = entry.past.former_ttl.map(|former| former.until_ms.saturating_add(trash_ms));
    let is_overdue =
        kept.iter().any(|span| span.end > expiration.start && span.last_time_ms < now_ms.saturating_sub(ttls_ms[0]));
    let has_uncommitted =
        kept.iter().chain(listing.staged.iter().map(|(_, span)| span)).any(|span| span.end > archive.end);
    let pause_ms = (ttls_ms[0] / PAUSES_PER_TTL).clamp(PAUSES_MS.0, PAUSES_MS.1);
    let soonest_ms =
        expiries.chain(grace_end).filter(|at_ms| *at_ms >= now_ms).map(|at_ms| at_ms.saturating_add(1)).min();
    // The historical partition keeps a margin, whose end no order marks.
    let margin_ms = (is_overdue && bucket.state.lifecycle.historical).then_some(now_ms + 10 * pause_ms);
    Ok(Some(Look {
        circumstances: circumstances(&cluster, id, bucket),
        not_before_ms: now_ms + pause_ms,
        due_ms: soonest_ms.into_iter().chain(margin_ms).fold(now_ms + UNSEEN_MS_MAX, i64::min),
        waits_since: (is_overdue || has_uncommitted || expiration.start == archive.end)
            .then_some(bucket.state.bucket_epoch),
    }))
}
