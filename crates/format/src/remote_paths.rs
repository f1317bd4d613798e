//! Where each table's snapshots lie in remote storage.

use crate::model::{BucketId, PartitionId, TableId};

pub fn table_prefix(table: TableId) -> String {
    format!("tables/{table}/")
}

pub fn partition_prefix(table: TableId, partition: PartitionId) -> String {
    format!("{}{partition}/", table_prefix(table))
}

pub fn bucket_prefix(id: BucketId) -> String {
    format!("{}{}/", partition_prefix(id.table, id.partition), id.bucket)
}
