//! A table's options as Fluss's clients are told them.

use std::collections::BTreeMap;

use super::Call;
use crate::model::{Table, TableDescriptor, TableOptions};
use crate::remote_paths;

/// Those of the Paimon catalogue. They are the cluster's, so no table stores them.
const CATALOGUE_PREFIX: &str = "table.datalake.paimon.";

/// Flink's `CREATE TABLE LIKE` sends back where the other table's lake is, along with any keys that its catalogue has.
pub fn drop_copied_options(descriptor: &mut TableDescriptor) {
    if descriptor.options.extract_if(.., |key, _| key.starts_with(CATALOGUE_PREFIX)).count() > 0 {
        descriptor.forget_lake_name();
    }
}

pub fn shown(call: &Call, table: &Table) -> BTreeMap<String, String> {
    let mut options = table.descriptor.options.clone();
    options.retain(|key, _| !key.starts_with("fields."));
    if call.log_rows(table).is_some() {
        // Flink would push filters down, which its client refuses for these formats.
        options.remove(TableOptions::STATISTICS);
    }
    for (key, value) in &mut options {
        *value = match key.as_str() {
            TableOptions::LOG_FORMAT if call.log_rows(table).is_none() => "ARROW".into(),
            // Clients read a snapshot's files by it, with no server in between to convert them.
            TableOptions::KV_FORMAT => "COMPACTED".into(),
            // We take these in any case, and the Rust client in only one.
            "table.log.arrow.compression.type" | TableOptions::LOG_FORMAT => value.trim().to_uppercase(),
            "table.datalake.format" => value.trim().to_lowercase(),
            _ => continue,
        };
    }
    if table.options.lake {
        let lake = table.lake_name().path;
        let names = [
            (TableOptions::LAKE_DATABASE, lake.database, &table.path.database),
            (TableOptions::LAKE_TABLE, lake.table, &table.path.table),
        ];
        options
            .extend(names.into_iter().filter(|(_, name, own)| name != *own).map(|(key, name, _)| (key.into(), name)));
        options
            .extend(catalogue(call, table).into_iter().map(|(key, value)| (format!("{CATALOGUE_PREFIX}{key}"), value)));
    }
    options
}

/// It has no keys. Readers bring their own.
fn catalogue(call: &Call, table: &Table) -> Vec<(&'static str, String)> {
    let (warehouse, s3) = (call.node.remote().url(remote_paths::warehouse(table)), &call.fluss.client_s3);
    let mut options = Vec::new();
    if warehouse.starts_with("s3://") {
        options.extend([("s3.endpoint", s3.endpoint.clone()), ("s3.endpoint.region", s3.region.clone())]);
        options.extend((!s3.endpoint.is_empty() && !s3.virtual_host).then(|| ("s3.path.style.access", "true".into())));
        options.retain(|(_, value)| !value.is_empty());
    }
    options.extend([("metastore", "filesystem".into()), ("warehouse", warehouse)]);
    options
}
