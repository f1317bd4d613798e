//! Reads of one bucket in its stored form, retried through failures.

use std::ops::Range;

use bytes::Bytes;

use super::TableClient;
use super::router::{Needs, Route};
use crate::model::{BucketId, Offset, Result, error};
use crate::proto::{self, fetch_log_response};
use crate::record::ChangeBatch;
use crate::wire;

#[doc(hidden)]
impl TableClient {
    pub async fn encoded_lookup(&self, bucket: BucketId, original: Option<&str>, keys: &[Bytes]) -> Result<Vec<Bytes>> {
        self.router.on_leader(&self.table, (bucket, Needs::Rows), |route| route.lookup(bucket, original, keys)).await
    }

    pub async fn scan_kv(&self, request: &proto::ScanKvRequest) -> Result<proto::ScanKvResponse> {
        self.router
            .on_leader(&self.table, (wire::bucket_id(request.bucket), Needs::Rows), |route| {
                route.scan_kv(request.clone())
            })
            .await
    }

    pub async fn offsets(&self, bucket: BucketId, time_ms: Option<i64>) -> Result<proto::ListOffsetsResponse> {
        self.router.on_leader(&self.table, (bucket, Needs::Changes), |route| route.offsets(bucket, time_ms)).await
    }

    /// From the log's start to its high watermark.
    pub async fn log_span(&self, bucket: BucketId) -> Result<Range<Offset>> {
        self.offsets(bucket, None).await.map(|offsets| offsets.log_start..offsets.high_watermark)
    }

    /// At least one batch, from the one that holds `offset`, which must have been committed.
    pub async fn encoded_changes(&self, bucket: BucketId, offset: Offset) -> Result<Vec<ChangeBatch>> {
        ChangeBatch::split(self.fetch_committed(bucket, offset, None).await?.batches)
    }

    pub(crate) async fn fetch_committed(
        &self,
        bucket: BucketId,
        offset: Offset,
        max_bytes: Option<u32>,
    ) -> Result<fetch_log_response::Bucket> {
        let call = |route: Route| async move {
            let reply = route.fetch_one(bucket, offset, max_bytes).await?;
            Some(reply)
                .filter(|reply| !reply.batches.is_empty())
                .ok_or_else(|| error!(Unavailable, "the log ends at offset {offset}"))
        };
        self.router.on_leader(&self.table, (bucket, Needs::Changes), call).await
    }

    pub async fn count_bucket(&self, bucket: BucketId) -> Result<u64> {
        self.router.on_leader(&self.table, (bucket, Needs::Rows), |route| route.count(bucket)).await
    }

    pub(crate) async fn original_partitions(&self, bucket: BucketId) -> Result<Vec<String>> {
        self.router.on_leader(&self.table, (bucket, Needs::Rows), |route| route.original_partitions(bucket)).await
    }
}

impl proto::ListOffsetsResponse {
    /// The leader epoch of the change before this offset, if it is known.
    pub(crate) fn epoch_before(&self, offset: Offset) -> Option<u64> {
        self.epoch_starts.iter().rfind(|(_, start)| **start < offset).map(|(epoch, _)| *epoch)
    }
}
