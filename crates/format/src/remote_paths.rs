//! Where each table's snapshots, logs and lake lie in remote storage.

use crate::model::{BucketId, PartitionId, Table, TableId, TablePath};

pub fn table_prefix(table: TableId) -> String {
    format!("tables/{table}/")
}

pub fn partition_prefix(table: TableId, partition: PartitionId) -> String {
    format!("{}{partition}/", table_prefix(table))
}

pub fn bucket_prefix(id: BucketId) -> String {
    format!("{}{}/", partition_prefix(id.table, id.partition), id.bucket)
}

/// It sorts after the bucket's snapshots.
pub fn log_prefix(id: BucketId) -> String {
    format!("{}log/", bucket_prefix(id))
}

pub fn warehouse(table: &Table) -> &'static str {
    if table.lake_name().is_apart { "lake/reused-names" } else { "lake" }
}

pub fn lake(table: &Table) -> String {
    let TablePath { database, table: name } = table.lake_name().path;
    format!("{}/{database}.db/{name}", warehouse(table))
}
