//! How far each bucket's log is in remote storage, and how long that and its older snapshots are kept.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Bucket, ClusterState, TableEntry};
use crate::archive::{Commit, Cutoff, Span, held_from};
use crate::log::LogSummary;
use crate::model::{Archive, BucketEpoch, BucketId, LeaderEpoch, Offset, Result, SnapshotRef, bail, error, millis};

/// Two older snapshots may be this many times as far apart as the later one is old.
const GAP_TO_AGE: u64 = 3;

/// Where an archive is to start.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Expiration {
    pub era: LeaderEpoch,
    pub start: Offset,
    pub time_before_start_ms: i64,
    /// What lies between this and the start is hidden, but comes back if `table.log.ttl` is raised again.
    pub kept_from: Offset,
    /// Nothing before this is left. A state that was restored from a backup may not know that.
    pub held_from: Offset,
}

impl TableEntry {
    /// How long changes stay in remote storage. For a while after the option was shortened, that is its earlier value.
    pub fn kept_log_ms(&self, now_ms: i64, trash_ms: i64) -> i64 {
        let former = self.past.former_ttl.filter(|former| now_ms < former.until_ms.saturating_add(trash_ms));
        self.log_ttl_ms().max(former.map_or(0, |former| former.ttl_ms))
    }

    pub fn log_ttl_ms(&self) -> i64 {
        self.table.options.log_ttl.map_or(i64::MAX, millis)
    }
}

impl Bucket {
    /// Those from which earlier rows can be rebuilt, oldest first.
    pub fn all_snapshots(&self) -> Vec<SnapshotRef> {
        [&self.older_snapshots[..], &self.state.snapshots].concat()
    }

    /// The older they are, the fewer stay. One is then never much further from a time than that time is from now.
    pub(super) fn thin_out_snapshots(&mut self, ttl_ms: i64) {
        let (all, mut kept) = (self.all_snapshots(), Vec::<SnapshotRef>::new());
        // Otherwise they expire with the segments.
        let has_no_segments = self.state.lifecycle.archive.is_none_or(|archive| archive.end == 0);
        for (snapshot, next) in self.older_snapshots.iter().zip(all.iter().skip(1)) {
            let age_ms = all[all.len() - 1].id.saturating_sub(next.id);
            if has_no_segments && age_ms > ttl_ms as u64 {
                continue;
            }
            let gap_max_ms = (GAP_TO_AGE * age_ms).min(ttl_ms as u64 / 2);
            if kept.last().is_none_or(|before| next.id.saturating_sub(before.id) > gap_max_ms) {
                kept.push(*snapshot);
            }
        }
        self.older_snapshots = kept;
    }
}

impl ClusterState {
    pub(super) fn commit_segment(&mut self, id: BucketId, commit: Commit) -> Result<()> {
        self.change(id, |bucket, _| {
            let state = &mut bucket.state;
            if commit.leader_epoch != state.leader_epoch {
                bail!(FencedLeaderEpoch, "leader epoch {} is not {}", commit.leader_epoch, state.leader_epoch);
            }
            let archive = state.lifecycle.archive.as_mut();
            commit.apply(
                archive.ok_or_else(|| error!(UnsupportedVersion, "the cluster keeps no log in remote storage"))?,
            );
            Ok(())
        })?;
        self.shelve_if_flushed(id);
        Ok(())
    }

    /// Not while its table is in the trash, or a restore reads it.
    pub fn may_expire(&self, id: BucketId) -> bool {
        self.buckets.get(&id).is_some_and(|bucket| !bucket.state.is_closing()) && !self.is_being_copied(id.table)
    }

    /// `summary` is of the archive's end.
    pub fn plan_expiration(
        &self,
        id: BucketId,
        (segments, summary): (&[impl AsRef<Span>], &LogSummary),
        now_ms: i64,
        trash_ms: i64,
    ) -> Option<Expiration> {
        let (entry, bucket) = (self.tables.get(&id.table)?, self.buckets.get(&id)?);
        let (lifecycle, snapshots) = (bucket.state.lifecycle, bucket.all_snapshots());
        let archive = lifecycle.archive.filter(|_| self.may_expire(id))?;
        // The lake's last snapshot before a time is about one round older.
        let margin_ms = if lifecycle.historical { 2 * millis(entry.table.options.freshness) } else { 0 };
        let start_for = |kept_ms: i64| {
            let cutoff = Cutoff {
                time_ms: now_ms.saturating_sub(kept_ms.saturating_add(margin_ms)),
                needed_from: bucket.state.log_needed_from(&entry.table),
                known_start: archive.start,
                snapshots: (!entry.table.is_log() && !lifecycle.historical).then_some(&snapshots),
            };
            cutoff.start(segments, summary)
        };
        let (start, time_before_start_ms) = start_for(entry.log_ttl_ms());
        let (kept_from, _) = start_for(entry.kept_log_ms(now_ms, trash_ms));
        let moves = start > archive.start || (start < archive.start && entry.past.former_ttl.is_some());
        let (start, time_before_start_ms) =
            if moves { (start, time_before_start_ms) } else { (archive.start, archive.time_before_start_ms) };
        let held_from = held_from(segments, summary, archive.start);
        Some(Expiration { era: archive.era, start, time_before_start_ms, kept_from: kept_from.min(start), held_from })
    }

    pub(super) fn expire_log(&mut self, id: BucketId, expiration: Expiration) -> Result<()> {
        let Expiration { era, start, time_before_start_ms, kept_from, held_from } = expiration;
        if !self.may_expire(id) {
            bail!(InvalidUpdateVersion, "the bucket has been dropped, or a restore reads it");
        }
        let table = self.entry(id.table).table.clone();
        self.change(id, |bucket, _| {
            // A lake that is copied again would ask for what is gone for ever. It does without once it knows.
            let gone_before = if bucket.state.lifecycle.retier == BucketEpoch::ZERO { 0 } else { held_from };
            let needed_from = bucket.state.log_needed_from(&table).max(gone_before);
            let is_current =
                |archive: &&mut Archive| archive.era == era && start <= archive.end.min(needed_from.max(archive.start));
            let Some(archive) = bucket.state.lifecycle.archive.as_mut().filter(is_current) else {
                bail!(InvalidUpdateVersion, "the bucket needs more of its log than when this was decided");
            };
            (archive.start, archive.time_before_start_ms) = (start, time_before_start_ms);
            bucket.older_snapshots.retain(|snapshot| snapshot.offset >= kept_from);
            Ok(())
        })
    }

    /// Before [`Self::restored`]: this is what remote storage turns out to have of the bucket.
    pub fn note_recovered(&mut self, id: BucketId, archive: Archive) {
        self.buckets.get_mut(&id).into_iter().for_each(|b| Arc::make_mut(b).state.lifecycle.archive = Some(archive));
    }

    /// Whether a piece of a shared object is all that remote storage has of some changes.
    pub fn needs_piece(&self, id: BucketId, piece: &Span) -> bool {
        match self.live_or_shelved(id).map(|bucket| bucket.state.lifecycle.archive.unwrap_or_default()) {
            Some(archive) => piece.era > archive.era || (piece.era == archive.era && piece.end > archive.end),
            None => !self.was_dropped(id),
        }
    }
}
