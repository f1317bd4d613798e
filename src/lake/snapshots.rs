//! The chain of snapshot files, and the fencing that it gives.
//!
//! A snapshot is created only if its number is free, and names its parent. Expiry frees numbers, so a
//! committer that was paused for long can create a stray one in the past. Snapshots expire oldest
//! first, so one that has been read is genuine if its parent exists afterwards.

use std::collections::HashMap;

use paimon::spec::Snapshot;
use serde::de::DeserializeOwned;

use super::store::Store;
use super::{Position, failure};
use crate::model::{Error, Result, TieringEpoch, bail, error};

const EPOCH: &str = "tabletd.epoch";
const PARENT: &str = "tabletd.parent";
const OFFSETS: &str = "tabletd.offsets";
const LOG_EPOCHS: &str = "tabletd.log-epochs";
const PARTITIONS: &str = "tabletd.partitions";
/// Written before any snapshot expires. There is no `LATEST` hint: readers trust that one, and a paused
/// committer could set it back.
const EARLIEST: &str = "snapshot/EARLIEST";
/// How often a reader starts again because expiry overtook it.
pub const ATTEMPTS: usize = 4;

pub fn path(id: u64) -> String {
    format!("snapshot/snapshot-{id}")
}

pub fn properties(
    epoch: TieringEpoch,
    parent: Option<&Snapshot>,
    position: &Position,
) -> Result<HashMap<String, String>> {
    let mut properties = HashMap::from([
        (EPOCH.into(), epoch.to_string()),
        (PARENT.into(), parent.and_then(Snapshot::uuid).unwrap_or_default().into()),
        (OFFSETS.into(), serde_json::to_string(&position.offsets).map_err(failure)?),
        (PARTITIONS.into(), serde_json::to_string(&position.partitions).map_err(failure)?),
    ]);
    if !position.epochs.is_empty() {
        properties.insert(LOG_EPOCHS.into(), serde_json::to_string(&position.epochs).map_err(failure)?);
    }
    Ok(properties)
}

fn property<'a>(snapshot: &'a Snapshot, key: &str) -> Result<&'a str> {
    let value = snapshot.properties().and_then(|properties| properties.get(key)).map(String::as_str);
    value.ok_or_else(|| error!(Storage, "snapshot {} was written by another program", snapshot.id()))
}

fn parsed<T: DeserializeOwned>(snapshot: &Snapshot, key: &str) -> Result<T> {
    serde_json::from_str(property(snapshot, key)?)
        .map_err(|e| error!(Storage, "snapshot {}, {key}: {e}", snapshot.id()))
}

pub fn position(snapshot: &Snapshot) -> Result<Position> {
    let (offsets, partitions) = (parsed(snapshot, OFFSETS)?, parsed(snapshot, PARTITIONS)?);
    let epochs = property(snapshot, LOG_EPOCHS).map_or(Ok(Default::default()), |_| parsed(snapshot, LOG_EPOCHS))?;
    Ok(Position { snapshot: snapshot.id() as u64, offsets, partitions, epochs })
}

pub fn epoch_of(snapshot: &Snapshot) -> Result<TieringEpoch> {
    parsed(snapshot, EPOCH)
}

pub fn check_epoch(snapshot: &Snapshot, epoch: TieringEpoch) -> Result<()> {
    let found = epoch_of(snapshot)?;
    if found > epoch {
        bail!(FencedLeaderEpoch, "the committer of epoch {epoch} has been replaced by that of epoch {found}");
    }
    Ok(())
}

pub fn follows(child: &Snapshot, parent: &Snapshot) -> Result<bool> {
    Ok(Some(property(child, PARENT)?) == parent.uuid())
}

pub async fn read(store: &Store, id: u64) -> Result<Option<Snapshot>> {
    store.read_json(&path(id)).await
}

pub async fn mark_earliest(store: &Store, id: u64) -> Result<()> {
    store.replace(EARLIEST, id.to_string()).await
}

pub async fn none_has_expired(store: &Store) -> Result<bool> {
    Ok(store.read(EARLIEST).await?.is_none())
}

/// A paused committer can have set it back.
pub async fn earliest_hint(store: &Store) -> Result<u64> {
    Ok(store.read(EARLIEST).await?.and_then(|hint| str::from_utf8(&hint).ok()?.parse().ok()).unwrap_or(1))
}

async fn parent_exists(store: &Store, snapshot: &Snapshot) -> Result<bool> {
    match snapshot.id() {
        ..=1 => none_has_expired(store).await,
        id => read(store, id as u64 - 1).await?.map_or(Ok(false), |parent| follows(snapshot, &parent)),
    }
}

/// The last of the snapshots that follow `id` without a gap, or else that one.
async fn last_from(store: &Store, mut id: u64) -> Result<Option<Snapshot>> {
    let (mut last, mut step) = (None, 1);
    while let Some(later) = read(store, id + step).await? {
        (last, id, step) = (Some(later), id + step, 2 * step);
    }
    while step > 1 {
        step /= 2;
        if let Some(later) = read(store, id + step).await? {
            (last, id) = (Some(later), id + step);
        }
    }
    if last.is_some() { Ok(last) } else { read(store, id).await }
}

/// The newest snapshot. A lake that keeps days of them is too slow to list, so the search starts at one that is
/// `known`, unless that has expired. Neither way is atomic, so what it finds is checked.
pub async fn latest(store: &Store, known: Option<u64>) -> Result<Option<Snapshot>> {
    // While its parent exists, the next one is missing because it has not been made, and not because it has expired.
    if let Some(known) = known
        && let Some(snapshot) = last_from(store, known).await?
        && parent_exists(store, &snapshot).await?
    {
        return Ok(Some(snapshot));
    }
    for _ in 0..ATTEMPTS {
        let Some(&id) = store.list_numbered("snapshot").await?.last() else {
            if none_has_expired(store).await? {
                return Ok(None);
            }
            continue;
        };
        if let Some(snapshot) = read(store, id).await?
            && parent_exists(store, &snapshot).await?
        {
            return Ok(Some(snapshot));
        }
    }
    bail!(Storage, "the newest snapshot of {} cannot be found", super::path(&store.table))
}

/// Succeeds only if `snapshot` has become the one that follows its parent.
pub async fn append(store: &Store, snapshot: &Snapshot, epoch: TieringEpoch) -> Result<()> {
    let id = snapshot.id() as u64;
    if !parent_exists(store, snapshot).await? {
        return Err(overtaken(store, epoch).await);
    }
    // A request that was retried finds the file that its first attempt made.
    let created = store.create_json(&path(id), snapshot).await?
        || read(store, id).await?.is_some_and(|found| found.uuid() == snapshot.uuid());
    if !created {
        return Err(overtaken(store, epoch).await);
    }
    if parent_exists(store, snapshot).await? {
        return Ok(());
    }
    // The parent has expired, so others have committed since. Unless they built on this, it is a stray.
    if !read(store, id + 1).await?.map_or(Ok(false), |child| follows(&child, snapshot))? {
        store.delete(vec![path(id)]).await?;
    }
    Err(overtaken(store, epoch).await)
}

async fn overtaken(store: &Store, epoch: TieringEpoch) -> Error {
    let fenced =
        latest(store, None).await.and_then(|latest| latest.iter().try_for_each(|found| check_epoch(found, epoch)));
    fenced.err().unwrap_or_else(|| error!(Storage, "the table has changed since this committer read it"))
}
