//! Begins a new table's lake with the files that another's had at some time.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use paimon::spec::Snapshot;

use super::expiry::Retention;
use super::manifest::net_entries;
use super::store::{PARALLEL_REQUESTS, Site, Store};
use super::view::View;
use super::{Committer, Position, snapshots};
use crate::model::text::utc;
use crate::model::{Result, Table, TieringEpoch, bail, error};
use crate::remote::Remote;

pub enum Wanted {
    AllAsOf(i64),
    /// They have retired, and take no writes.
    Partitions(BTreeSet<String>),
}

/// Gives how far the copy has each bucket. It is safe to repeat. `Damaged` means that those files are gone.
pub async fn copy(remote: &Remote, source: Arc<Table>, wanted: Wanted, table: Arc<Table>) -> Result<Position> {
    let site = Site::without_rows(remote);
    let (source, store) = (site.store(source), site.store(table));
    if let Some(copied) = snapshots::latest(&store, None).await? {
        return snapshots::position(&copied);
    }
    let snapshot = match &wanted {
        Wanted::AllAsOf(time_ms) => last_until(&source, *time_ms).await?,
        Wanted::Partitions(names) if names.is_empty() => None,
        Wanted::Partitions(_) => snapshots::latest(&source, None).await?,
    };
    let Some(snapshot) = snapshot else { return Ok(Position::default()) };
    let Position { offsets, partitions, .. } = match wanted {
        Wanted::AllAsOf(_) => snapshots::position(&snapshot)?.of_table(store.table.id),
        Wanted::Partitions(_) => Position::default(),
    };
    for id in 0..=snapshot.schema_id() {
        super::schema::copy(&source, &store, id).await?;
    }
    let mut paths = Vec::new();
    let view = View::default().at(&source, snapshot).await?;
    let mut entries = Vec::from_iter(net_entries(&view.manifests).filter(|entry| entry.added).cloned());
    if let Wanted::Partitions(names) = &wanted {
        entries.retain(|entry| names.contains(&entry.slice.partition));
    }
    for entry in &entries {
        paths.push(entry.slice.path(&store.table, &entry.file.file_name)?);
    }
    let copies = Vec::from_iter(paths.iter().map(|path| store.copy_from(&source, path)));
    stream::iter(copies).buffer_unordered(PARALLEL_REQUESTS).try_collect::<()>().await?;
    let mut committer = Committer::open(store, TieringEpoch::ZERO, None, Retention::DEFAULT).await?;
    committer.add_files(entries.into_iter());
    committer.commit(offsets, partitions).await.cloned()
}

/// `None` if the lake had no snapshot yet.
async fn last_until(store: &Store, time_ms: i64) -> Result<Option<Snapshot>> {
    let (ids, mut found) = (store.list_numbered("snapshot").await?, None);
    let mut unseen = &ids[..];
    while let Some(id) = unseen.get(unseen.len() / 2) {
        let snapshot =
            snapshots::read(store, *id).await?.ok_or_else(|| error!(Storage, "snapshot {id} has just expired"))?;
        if snapshot.time_millis() as i64 <= time_ms {
            (found, unseen) = (Some(snapshot), &unseen[unseen.len() / 2 + 1..]);
        } else {
            unseen = &unseen[..unseen.len() / 2];
        }
    }
    if found.is_none()
        && !snapshots::none_has_expired(store).await?
        && let Some(oldest) = snapshots::read(store, ids.first().copied().unwrap_or(0)).await?
    {
        let earliest = utc(oldest.time_millis() as i64);
        bail!(
            OffsetOutOfRange,
            "the lake has no snapshot that old; the earliest time that can be restored is {earliest}"
        );
    }
    Ok(found)
}
