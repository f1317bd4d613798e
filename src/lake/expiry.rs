//! Expiry: delete the oldest snapshot, then the files that only it used. A crash in between leaves
//! orphans, which a later sweep finds. Only files that the genuine chain has dropped for good are
//! deleted, so a committer that has been replaced does no harm here.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use paimon::spec::{CommitKind, Snapshot};

use super::store::{Store, intended_snapshot};
use super::view::{Lists, View};
use super::{manifest, snapshots};
use crate::model::Result;
use crate::runtime::clock;

/// Keeps one call short after a long backlog.
const SNAPSHOTS_PER_RUN: usize = 32;
/// With more snapshots than this, their numbers are not listed.
const LISTED_MAX: u64 = 100;
/// Besides when the committer's epoch changes, orphans are swept once in this many snapshots.
const SWEEP_PERIOD: i64 = 1000;

/// A snapshot expires when it is outside both limits.
#[derive(Clone, Copy)]
pub struct Retention {
    pub snapshots: usize,
    /// Counted from when it stopped being the newest, so a reader that has just begun has this long.
    pub grace: Duration,
}

impl Retention {
    pub const DEFAULT: Self = Self { snapshots: 10, grace: Duration::from_secs(10 * 60) };
}

pub struct Expiry {
    retention: Retention,
    /// The snapshots that may exist, oldest first.
    ids: VecDeque<u64>,
}

impl Expiry {
    pub async fn new(store: &Store, retention: Retention, head: u64) -> Result<Self> {
        let earliest = snapshots::earliest_hint(store).await?;
        let ids = match earliest + LISTED_MAX < head && snapshots::read(store, earliest).await?.is_some() {
            // A crash may have left the one before it.
            true => (earliest.max(2) - 1..=head).collect(),
            false => store.list_numbered("snapshot").await?.into_iter().filter(|id| *id <= head).collect(),
        };
        Ok(Self { retention, ids })
    }

    pub fn keep_for(&mut self, grace: Duration) {
        self.retention.grace = self.retention.grace.max(grace);
    }

    pub async fn run(&mut self, store: &Store, head: &View) -> Result<()> {
        self.ids.extend(self.ids.back().map_or(1, |id| id + 1)..=head.id());
        let Some(now_ms) = clock::confirmed_ms() else { return Ok(()) };
        let cutoff_ms = (now_ms as u64).saturating_sub(crate::model::millis(self.retention.grace) as u64);
        // The newest snapshot is believed only while its parent exists.
        let surplus = self.ids.len().saturating_sub(self.retention.snapshots.max(2));
        for _ in 0..surplus.min(SNAPSHOTS_PER_RUN) {
            let Some(&id) = self.ids.front() else { break };
            // In this order, finding the parent shows that the child is genuine.
            let child = snapshots::read(store, id + 1).await?;
            if child.as_ref().is_some_and(|child| child.time_millis() > cutoff_ms) {
                break;
            }
            match (snapshots::read(store, id).await?, child) {
                (Some(oldest), Some(child)) if snapshots::follows(&child, &oldest)? => {
                    expire(store, head, oldest, child).await?;
                }
                // A stray, whose manifests say nothing about what is in use.
                (Some(_), _) => store.delete(vec![snapshots::path(id)]).await?,
                (None, _) => {}
            }
            self.ids.pop_front();
        }
        Ok(())
    }
}

async fn expire(store: &Store, head: &View, oldest: Snapshot, child: Snapshot) -> Result<()> {
    let (old, new) = futures::try_join!(Lists::read(store, &oldest), Lists::read(store, &child))?;
    let mut unused = vec![manifest::path(oldest.base_manifest_list()), manifest::path(oldest.delta_manifest_list())];
    for meta in old.into_all() {
        if !new.base.iter().any(|kept| kept.file_name() == meta.file_name()) {
            unused.push(manifest::path(meta.file_name()));
        }
    }
    if *child.commit_kind() != CommitKind::APPEND {
        for meta in new.delta {
            for entry in head.manifest(store, meta).await?.entries.iter().filter(|entry| !entry.added) {
                unused.push(entry.slice.path(&store.table, &entry.file.file_name)?);
            }
        }
    }
    let path = snapshots::path(oldest.id() as u64);
    snapshots::mark_earliest(store, child.id() as u64).await?;
    store.delete(vec![path.clone()]).await?;
    store.sync_directories(&[path]).await?;
    store.delete(unused).await?;
    if snapshots::epoch_of(&child)? != snapshots::epoch_of(&oldest)? || child.id() % SWEEP_PERIOD == 0 {
        sweep(store, &head.at(store, child).await?).await?;
    }
    Ok(())
}

/// A file can be added only by the snapshot that it is named for. So if that is no later than the earliest
/// one, and the earliest does not use the file, no snapshot ever will.
async fn sweep(store: &Store, earliest: &View) -> Result<()> {
    let Some(snapshot) = &earliest.snapshot else { return Ok(()) };
    let own_name = format!("snapshot-{}", snapshot.id());
    let mut used = HashSet::from([&own_name, snapshot.base_manifest_list(), snapshot.delta_manifest_list()]);
    used.extend(earliest.manifests.iter().map(|manifest| manifest.meta.file_name()));
    used.extend(earliest.files().map(|file| file.file_name.as_str()));
    let is_orphan = |path: &str| {
        let name = path.rsplit('/').next().unwrap_or_default();
        intended_snapshot(name).is_some_and(|id| id <= earliest.id()) && !used.contains(name)
    };
    store.delete(store.find(is_orphan).await?).await
}
