//! A table's partitions, live and expired alike.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::try_join_all;

use super::{TableClient, admin};
use crate::model::text::quote;
use crate::model::{BucketId, ErrorCode, HISTORICAL, PartitionId, Result, Table, bail};
use crate::proto;

impl TableClient {
    /// Writing a row creates its partition too.
    pub async fn create_partition(&self, name: &str, if_not_exists: bool) -> Result<()> {
        let request =
            proto::CreatePartitionRequest { table: self.table.path.to_string(), partition: name.into(), if_not_exists };
        admin!(self.router, create_partition, request).await.map(drop)
    }

    /// If the table has a lake, that keeps the rows, and the name cannot be created again.
    pub async fn drop_partition(&self, name: &str, if_exists: bool) -> Result<()> {
        admin!(self.router, drop_partition, self.drop_request(name, if_exists)).await.map(drop)
    }

    /// Deletes the partition's rows from the lake too, and frees its name.
    pub async fn drop_partition_from_lake(&self, name: &str, if_exists: bool) -> Result<()> {
        let request = proto::DropPartitionRequest { from_lake: true, ..self.drop_request(name, if_exists) };
        admin!(self.router, drop_partition, request).await.map(drop)
    }

    fn drop_request(&self, name: &str, if_exists: bool) -> proto::DropPartitionRequest {
        proto::DropPartitionRequest {
            table: self.table.path.to_string(),
            partition: name.into(),
            if_exists,
            from_lake: false,
        }
    }

    /// The partitions that can be read, expired ones included.
    pub async fn list_partitions(&self) -> Result<Vec<String>> {
        Ok(self.partitions().await?.into_keys().filter(|name| !name.is_empty()).collect())
    }

    /// An unpartitioned table has one, whose name is empty.
    #[doc(hidden)]
    pub async fn partitions(&self) -> Result<BTreeMap<String, PartitionId>> {
        if !self.table.is_partitioned() {
            return Ok([(String::new(), 0)].into());
        }
        let (routes, mut names) = (self.router.fresh(&self.table).await?, BTreeSet::new());
        if let Some(historical) = routes.historical_id() {
            let listed =
                try_join_all(self.buckets_of(historical).map(|bucket| self.original_partitions(bucket))).await?;
            names.extend(listed.into_iter().flatten().chain(routes.expiry.retired.keys().cloned()));
        }
        names.extend(routes.partitions.keys().filter(|name| *name != HISTORICAL).cloned());
        Ok(names.into_iter().filter_map(|name| routes.partition_id(&name).map(|id| (name, id))).collect())
    }

    #[doc(hidden)]
    pub fn buckets_of(&self, partition: PartitionId) -> impl Iterator<Item = BucketId> + use<> {
        self.as_routed().buckets_of(partition)
    }

    /// The bucket count may have been altered since the table was opened. Routes that have a partition have its count.
    pub(super) fn as_routed(&self) -> Arc<Table> {
        let routes = self.table.is_partitioned().then(|| self.router.routes.table(self.table.id)).flatten();
        routes.map_or_else(|| self.table.clone(), |routes| routes.table.clone())
    }

    /// For `None`, what a partition would get that was made now.
    pub(super) fn bucket_count(&self, partition: Option<PartitionId>) -> u32 {
        self.as_routed().bucket_count(partition.unwrap_or(PartitionId::MAX))
    }

    /// One partition, or all.
    pub(super) async fn row_partitions(&self, only: Option<&str>) -> Result<BTreeMap<String, PartitionId>> {
        let Some(only) = only else { return self.partitions().await };
        self.table.check_partition_name(only)?;
        self.router.fresh(&self.table).await?;
        match self.partition_for_read(only)? {
            Some(id) => Ok([(only.into(), id)].into()),
            None => bail!(PartitionNotExist, "table {} has no partition {}", self.table.path, quote(only)),
        }
    }

    pub(super) fn known_partition(&self, name: &str) -> Option<PartitionId> {
        if self.table.is_partitioned() { self.router.routes.table(self.table.id)?.partition_id(name) } else { Some(0) }
    }

    pub(super) async fn find_partition(&self, name: &str) -> Result<Option<PartitionId>> {
        match self.known_partition(name) {
            Some(id) => Ok(Some(id)),
            None => Ok(self.router.fresh(&self.table).await?.partition_id(name)),
        }
    }

    /// By the known routes. `None` means that the partition has no rows anywhere.
    pub(super) fn partition_for_read(&self, name: &str) -> Result<Option<PartitionId>> {
        let found = self.known_partition(name);
        if let Some(routes) = self.router.routes.table(self.table.id).filter(|_| found.is_none()) {
            routes.table.check_not_left_to_lake(&routes.expiry, name)?;
        }
        Ok(found)
    }

    /// Fails for an expired partition that nothing stands in for, where a delete would be lost.
    pub(super) async fn partition_for_delete(&self, name: &str) -> Result<Option<PartitionId>> {
        let found = self.find_partition(name).await?;
        match self.router.routes.table(self.table.id).filter(|_| found.is_none()) {
            Some(routes) if routes.table.is_expired(&routes.expiry, name) => Err(routes.table.expired(name)),
            _ => Ok(found),
        }
    }

    pub(super) async fn partition_for_write(&self, name: &str) -> Result<PartitionId> {
        if let Some(id) = self.known_partition(name) {
            return Ok(id);
        }
        self.table.check_partition_name(name)?;
        match self.create_partition(name, true).await {
            // It has expired since our routes were fetched.
            Err(error) if error.code == ErrorCode::InvalidPartition => {
                self.router.fresh(&self.table).await?.historical_id().ok_or(error)?;
            }
            created => created?,
        }
        self.router.await_partition(&self.table, name).await
    }
}
