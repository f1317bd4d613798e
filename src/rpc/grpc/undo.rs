//! The `Admin` methods that bring tables and partitions back, as the active coordinator answers them.

use tabletd_core::cluster::clocks::TOLERANCE_MS;

use super::catalogue::{change, named};
use crate::cluster::Command;
use crate::model::text::utc;
use crate::model::{Ending, Result, TablePath, bail, millis};
use crate::proto::list_dropped_response::Dropped;
use crate::proto::*;
use crate::service::CoordinatorHandle as Coordinator;

pub async fn list_dropped(coordinator: Coordinator, _: ListDroppedRequest) -> Result<ListDroppedResponse> {
    let cluster = coordinator.current_for("keeping what is dropped").await?;
    let (trash_ms, now_ms) = (millis(coordinator.settings.trash_retention), crate::runtime::now_ms());
    let finite = |until_ms| Some(until_ms).filter(|until_ms| *until_ms < i64::MAX);
    let tables = cluster.trash.iter().map(|(id, dropped)| Dropped {
        table: dropped.entry.table.path.to_string(),
        dropped_ms: dropped.at_ms,
        kept_until_ms: finite(dropped.at_ms.saturating_add(trash_ms)),
        is_stored: cluster.buckets_of(*id).next().is_none(),
        ..Dropped::default()
    });
    let partitions = cluster.tables.values().flat_map(|entry| {
        entry.expiry.ended.values().map(move |ended| Dropped {
            table: entry.table.path.to_string(),
            partition: ended.name.clone(),
            dropped_ms: ended.gone_ms(),
            kept_until_ms: finite(entry.kept_until_ms(ended, now_ms, trash_ms)),
            expired: ended.how == Ending::Expired,
            is_stored: ended.is_stored,
        })
    });
    let mut dropped = Vec::from_iter(tables.chain(partitions));
    dropped.sort_by_key(|dropped| dropped.dropped_ms);
    Ok(ListDroppedResponse { dropped, retention_ms: trash_ms as u64 })
}

pub async fn undrop_table(coordinator: Coordinator, request: UndropTableRequest) -> Result<Table> {
    let path: TablePath = request.table.parse()?;
    let new_path = if request.new_name.is_empty() { path.clone() } else { request.new_name.parse()? };
    coordinator.current_for("bringing a table back").await?;
    Ok(named(
        &*coordinator.change_catalogue(Command::UndropTable { path, new_path: new_path.clone() }).await?,
        &new_path,
    ))
}

pub async fn undrop_partition(coordinator: Coordinator, request: UndropPartitionRequest) -> Result<Done> {
    coordinator.current_for("bringing a partition back").await?;
    let (path, now_ms) = (request.table.parse()?, coordinator.agreed_ms().await?);
    change(coordinator, Command::UndropPartition { path, name: request.partition, now_ms }).await
}

pub async fn rename_table(coordinator: Coordinator, request: RenameTableRequest) -> Result<Table> {
    let (path, new_path) = (request.table.parse()?, request.new_name.parse::<TablePath>()?);
    coordinator.current_for("renaming a table").await?;
    Ok(named(
        &*coordinator.change_catalogue(Command::RenameTable { path, new_path: new_path.clone() }).await?,
        &new_path,
    ))
}

pub async fn restore_table(coordinator: Coordinator, request: RestoreTableRequest) -> Result<Done> {
    let (source, new_path) = (request.table.parse()?, request.new_name.parse()?);
    coordinator.current_for("restoring a table").await?;
    let now_ms = coordinator.agreed_ms().await?;
    if request.time_ms > now_ms + TOLERANCE_MS as i64 {
        bail!(InvalidRequest, "{} is in the future; it is {} now", utc(request.time_ms), utc(now_ms));
    }
    change(coordinator, Command::BeginRestoration { source, at_ms: request.time_ms.min(now_ms), new_path, now_ms })
        .await
}

pub async fn describe_restore(
    coordinator: Coordinator,
    request: DescribeRestoreRequest,
) -> Result<DescribeRestoreResponse> {
    let (cluster, path) = (coordinator.current().await?, request.new_name.parse()?);
    match cluster.restoration_of(&path).filter(|_| cluster.table(&path).is_err()) {
        Some(restoration) => Ok(DescribeRestoreResponse {
            is_copied: false,
            buckets: restoration.bucket_ids().count() as u32,
            copied_buckets: restoration.bucket_ids().filter(|id| cluster.shelf.contains_key(id)).count() as u32,
            failure: restoration.failure.clone().map(Into::into),
        }),
        None => cluster.table(&path).map(|_| DescribeRestoreResponse { is_copied: true, ..Default::default() }),
    }
}
