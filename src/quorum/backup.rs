//! Copies of the coordinators' state in remote storage, and the way back from one.

use std::collections::HashMap;
use std::ops::Range;

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::founding;
use crate::archive;
use crate::cluster::ClusterState;
use crate::kv::snapshot;
use crate::lake;
use crate::model::{BucketId, Error, ErrorCode, FormatLevel, Offset, Result, bail, error};
use crate::remote::{Remote, staged_for};
use crate::runtime::{DataDir, now_ms};

const BACKUPS: &str = "metadata/";
const BACKUPS_KEPT: usize = 10;

#[derive(Serialize, Deserialize)]
struct Backup<S> {
    format_version: FormatLevel,
    time_ms: i64,
    state: S,
}

/// Returns the new backup's path. Names sort by coordinator epoch first, so that a deposed
/// coordinator's late backup never passes for the newest.
pub async fn save(remote: &Remote, state: &ClusterState) -> Result<String> {
    // Nor may an earlier one of this process, when the clock has been set back since.
    static LAST_RANK: Mutex<i64> = Mutex::new(0);
    let time_ms = now_ms();
    let rank = {
        let mut last = LAST_RANK.lock();
        *last = time_ms.max(*last + 1);
        *last
    };
    let path = format!("{BACKUPS}{:020}-{rank:015}.json", state.coordinator_epoch);
    if !remote.create_json(&path, &Backup { format_version: state.format_level, time_ms, state }).await? {
        bail!(Storage, "the backup {path} exists already");
    }
    delete_old(remote).await?;
    Ok(path)
}

/// A staged file goes by the name that it was to get, since a recent one may still be being written.
async fn delete_old(remote: &Remote) -> Result<()> {
    let paths = remote.list(BACKUPS).await?;
    let mut whole_backups = paths.iter().filter(|path| staged_for(path).is_none());
    let Some(oldest_kept) = whole_backups.nth_back(BACKUPS_KEPT - 1) else { return Ok(()) };
    for path in &paths {
        if staged_for(path).as_ref().unwrap_or(path) < oldest_kept {
            remote.delete(path).await?;
        }
    }
    Ok(())
}

async fn newest(remote: &Remote) -> Result<Backup<ClusterState>> {
    for path in remote.list(BACKUPS).await?.iter().rev().filter(|path| staged_for(path).is_none()) {
        let version = remote.read_json::<Backup<serde::de::IgnoredAny>>(path).await;
        if version.is_ok_and(|backup| backup.is_some_and(|backup| backup.format_version > FormatLevel::NEWEST)) {
            bail!(UnsupportedVersion, "{path} was written by a newer release; upgrade tabletd");
        }
        match remote.read_json(path).await {
            Ok(Some(backup)) => return Ok(backup),
            Err(error) if error.code != ErrorCode::Damaged => return Err(error),
            _ => tracing::warn!("passing over the unreadable backup {path}"),
        }
    }
    Err(error!(InvalidConfig, "the remote storage holds no metadata backup"))
}

pub struct Restored {
    pub state: ClusterState,
    pub backup_time_ms: i64,
    /// Tables that have files but are not in the backup. Their files are left alone.
    pub unknown_tables: Vec<String>,
    /// From the middle of logs.
    pub missing_changes: Vec<(BucketId, Range<Offset>)>,
}

/// Readies an empty directory to found the cluster's next generation from its newest backup.
pub async fn restore(dir: &DataDir, remote: &Remote, servers_lost: bool) -> Result<Restored> {
    if !dir.cluster_id().is_empty() {
        bail!(InvalidConfig, "{} has been used by a coordinator; restore into an empty directory", dir.path.display());
    }
    let Backup { mut state, time_ms, .. } = newest(remote).await?;
    let generation =
        founding::latest_marker(remote).await?.map_or(0, |marker| marker.generation).max(state.generation) + 1;
    // The snapshots that the backup names may have been replaced since.
    let discover = |id| async move { Ok::<_, Error>((id, snapshot::discover(remote, id).await?)) };
    let snapshots: HashMap<_, _> =
        stream::iter(state.buckets.keys().copied()).map(discover).buffer_unordered(16).try_collect().await?;
    let known = |prefix: &String| {
        state.garbage.contains(prefix)
            || (state.tables.keys().chain(state.trash.keys()).chain(state.restorations.keys()))
                .any(|id| crate::remote_paths::table_prefix(*id) == *prefix)
    };
    let unknown_tables = remote.list("tables/").await?.into_iter().filter(|prefix| !known(prefix)).collect();

    let mut missing_changes = Vec::new();
    if servers_lost {
        let orders = state.buckets.iter().map(|(id, bucket)| (*id, bucket.state.clone())).collect();
        for (id, found) in archive::recover(remote, &orders, &dir.path).await? {
            state.note_recovered(id, found.archive);
            missing_changes.extend(found.holes.into_iter().map(|hole| (id, hole)));
        }
    }
    let mut state = state.restored(generation, servers_lost, snapshots);
    if state.format_level >= crate::model::FormatLevel::SECOND {
        state.learn_lake_names(lake::names(remote).await?);
    }
    for table in Vec::from_iter(state.lakes.keys().map(|id| state.tables[id].table.clone())) {
        // One broken lake must not keep every table down.
        match lake::partition_names(remote, table.clone()).await {
            Ok(names) => state.learn_lake_partitions(table.id, names),
            Err(error) => tracing::warn!("the partitions in the lake of {} are unknown: {error}", table.path),
        }
    }
    if founding::claim(dir, remote, &state).await?.founder.directory != dir.directory_id {
        bail!(InvalidConfig, "another restore has just founded generation {generation}");
    }
    dir.join_cluster(&state.cluster_id)?;
    Ok(Restored { state, backup_time_ms: time_ms, unknown_tables, missing_changes })
}
