//! Keeps Flink's sink from writing what it could not undo.
//!
//! After a restore, the sink of an aggregation table takes back its later writes, from the before-images in the
//! changelogs of the partitions that it can list. Then it sends them again. What it has not taken back counts twice.
//! Listing expired partitions would not help: retirement deletes their logs, and the sink takes back all of a listed
//! bucket that its checkpoint does not name, whoever wrote it.

use super::Call;
use crate::model::{Aggregate, MergeEngine, Result, Table, bail};
use crate::proto;
use crate::service::Address;

/// A custom property and its value, which says that Flink has no rows for expired partitions.
const WRITES_PROPERTY: &str = "tabletd.flink-writes";
const LIVE_ONLY: &str = "live-partitions";
/// Fluss 0.9, whose client is in the connector, sends no later version of PutKv.
const CONNECTOR_PUT_VERSION: i16 = 1;

/// Whether a write that is applied again changes the row again.
fn counts_repeats(table: &Table) -> bool {
    let MergeEngine::Aggregation(functions) = &table.options.merge_engine else { return false };
    functions.iter().any(|function| matches!(function, Aggregate::Sum | Aggregate::Product | Aggregate::ListAgg { .. }))
}

fn is_live_only(table: &Table) -> bool {
    table.descriptor.custom_properties.get(WRITES_PROPERTY).is_some_and(|value| value == LIVE_ONLY)
}

/// A sink that starts without a checkpoint registers its offsets before it writes.
pub async fn check_start(call: &Call, table: &Table) -> Result<()> {
    if !counts_repeats(table) || is_live_only(table) {
        return Ok(());
    }
    if table.options.historical {
        bail!(
            InvalidConfig,
            "Flink's sink cannot undo its writes to an expired partition of {0}, so a restore would count them twice; \
             if the job has no such rows, say so with ALTER TABLE {0} SET ('{WRITES_PROPERTY}' = '{LIVE_ONLY}')",
            table.path
        );
    }
    // The table may gain a historical partition while the job runs.
    if table.partition_key.len() == 1 {
        let request = proto::AlterTableRequest {
            table: table.path.to_string(),
            set_custom_properties: [(WRITES_PROPERTY.into(), LIVE_ONLY.into())].into(),
            ..Default::default()
        };
        let request = &request;
        call.service.router.on_any_node(|node| async move { node.admin().alter_table(request.clone()).await }).await?;
    }
    Ok(())
}

/// Holds a sink to its word, and stops one that came from a checkpoint or began before the historical partition did.
/// Nothing tells its writes from those of another program with the same client.
pub fn check_write(call: &Call, address: &Address) -> Result<()> {
    let routes = call.is_java.then(|| call.service.router.routes.table(address.bucket.table)).flatten();
    let Some(routes) = routes.filter(|routes| counts_repeats(&routes.table)) else { return Ok(()) };
    if call.version > CONNECTOR_PUT_VERSION && !is_live_only(&routes.table) {
        return Ok(());
    }
    let mapped = routes.original(address.bucket.partition).map(|original| original.name);
    if let Some(name) = mapped.as_ref().or(address.original_name.as_ref()) {
        bail!(
            InvalidPartition,
            "Flink's sink cannot undo its writes to the expired partition {name} of {}, so a restore would count them \
             twice; leave such rows out of the job, and write them with another client",
            routes.table.path
        );
    }
    Ok(())
}
