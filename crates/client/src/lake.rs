//! Waiting for the lake.

use std::collections::HashMap;

use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::transport::Backoff;
use super::{TableClient, admin};
use crate::model::{ErrorCode, Result, error};
use crate::proto;
use crate::wire;

impl TableClient {
    #[doc(hidden)]
    pub async fn describe(&self) -> Result<proto::DescribeTableResponse> {
        admin!(
            self.router,
            describe_table,
            proto::DescribeTableRequest { table_id: self.table.id, ..Default::default() }
        )
        .await
    }

    /// Returns once the lake holds every write that was acknowledged before the call, with the id
    /// of such a snapshot. The round goes on even if the client's timeout ends the wait.
    pub async fn sync_lake(&self) -> Result<u64> {
        let ends = self.describe().await?.buckets.into_iter().map(|state| async move {
            match self.log_span(wire::bucket_id(state.bucket)).await {
                Err(error) if error.code == ErrorCode::PartitionNotExist => Ok((wire::bucket_id(state.bucket), 0)),
                span => span.map(|span| (wire::bucket_id(state.bucket), span.end)),
            }
        });
        let ends: HashMap<_, _> = stream::iter(ends).buffer_unordered(32).try_collect().await?;
        admin!(self.router, sync_lake, proto::SyncLakeRequest { table: self.table.path.to_string() }).await?;
        let is_tiered = |state: &proto::BucketState| {
            let lifecycle = state.lifecycle.unwrap_or_default();
            lifecycle.retier == 0
                && ends.get(&wire::bucket_id(state.bucket)).is_none_or(|end| *end <= lifecycle.tiered_offset)
        };
        self.await_lake(|described, lake| {
            lake.snapshot > 0
                && described.expiry.iter().all(|expiry| expiry.dropped.is_empty())
                && described.buckets.iter().all(is_tiered)
        })
        .await
    }

    /// Moves a past partition to the lake now, and returns once it is only there.
    pub async fn retire_partition(&self, name: &str) -> Result<()> {
        let request = proto::RetirePartitionRequest { table: self.table.path.to_string(), partition: name.into() };
        admin!(self.router, retire_partition, request).await?;
        self.await_lake(|described, _| described.partitions.iter().all(|partition| partition.name != name))
            .await
            .map(drop)
    }

    async fn await_lake(&self, is_done: impl Fn(&proto::DescribeTableResponse, &proto::Lake) -> bool) -> Result<u64> {
        let (deadline, mut backoff) = (Instant::now() + self.router.timeout, Backoff::default());
        loop {
            let mut described = self.describe().await?;
            let lake = described.lake.take().unwrap_or_default();
            if is_done(&described, &lake) {
                return Ok(lake.snapshot);
            }
            if Instant::now() >= deadline {
                return Err(self.router.gave_up(Some(match lake.trouble.as_str() {
                    "" => error!(RequestTimedOut, "tiering is still under way"),
                    trouble => error!(Storage, "tiering fails: {trouble}"),
                })));
            }
            backoff.pause().await;
        }
    }
}
