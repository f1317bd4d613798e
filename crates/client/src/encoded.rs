//! Reads of one bucket in its stored form, retried through failures.

use std::ops::Range;

use bytes::Bytes;

use super::TableClient;
use super::router::Route;
use crate::model::{BucketId, Offset, Result, error};
use crate::proto::{self, bucket_lookup_request, fetch_log_request};
use crate::record::ChangeBatch;
use crate::wire;

impl TableClient {
    #[doc(hidden)]
    pub async fn encoded_lookup(&self, bucket: BucketId, original: Option<&str>, keys: &[Bytes]) -> Result<Vec<Bytes>> {
        let call = |Route { connection, forward, .. }| async move {
            let original_partition_name = original.unwrap_or_default().into();
            let buckets = vec![bucket_lookup_request::Bucket {
                bucket: Some(bucket.into()),
                keys: keys.to_vec(),
                original_partition_name,
            }];
            let reply = connection.tablet().lookup(proto::BucketLookupRequest { buckets, forward }).await?;
            super::reads::answers(reply.into_inner().buckets.pop().unwrap_or_default(), keys.len())
        };
        self.router.on_leader(&self.table, bucket, call).await
    }

    /// A `limit` of zero means a page's worth.
    #[doc(hidden)]
    pub async fn encoded_page(
        &self,
        bucket: BucketId,
        prefix: Bytes,
        after: Bytes,
        limit: u32,
    ) -> Result<proto::ScanKvResponse> {
        self.scan_kv(&proto::ScanKvRequest { bucket: Some(bucket.into()), prefix, after, limit, ..Default::default() })
            .await
    }

    #[doc(hidden)]
    pub async fn scan_kv(&self, request: &proto::ScanKvRequest) -> Result<proto::ScanKvResponse> {
        let bucket = wire::bucket_id(request.bucket);
        let call = |Route { connection, forward, .. }| async move {
            Ok(connection.tablet().scan_kv(proto::ScanKvRequest { forward, ..request.clone() }).await?.into_inner())
        };
        self.router.on_leader(&self.table, bucket, call).await
    }

    #[doc(hidden)]
    pub async fn offsets(&self, bucket: BucketId, time_ms: Option<i64>) -> Result<proto::ListOffsetsResponse> {
        let call = |Route { connection, forward, .. }| async move {
            Ok(connection
                .tablet()
                .list_offsets(proto::ListOffsetsRequest { bucket: Some(bucket.into()), time_ms, forward })
                .await?
                .into_inner())
        };
        self.router.on_leader(&self.table, bucket, call).await
    }

    /// From the log's start to its high watermark.
    #[doc(hidden)]
    pub async fn log_span(&self, bucket: BucketId) -> Result<Range<Offset>> {
        self.offsets(bucket, None).await.map(|offsets| offsets.log_start..offsets.high_watermark)
    }

    /// At least one batch, from the one that holds `offset`, which must have been committed.
    #[doc(hidden)]
    pub async fn encoded_changes(&self, bucket: BucketId, offset: Offset) -> Result<Vec<ChangeBatch>> {
        let call = |Route { connection, forward, .. }| async move {
            let buckets = vec![fetch_log_request::Bucket { bucket: Some(bucket.into()), offset }];
            let reply =
                connection.tablet().fetch_log(proto::FetchLogRequest { buckets, max_wait_ms: 0, forward }).await?;
            let reply = reply.into_inner().buckets.pop().unwrap_or_default();
            wire::outcome(reply.error)?;
            Some(reply.batches)
                .filter(|batches| !batches.is_empty())
                .ok_or_else(|| error!(Unavailable, "the log ends at offset {offset}"))
        };
        ChangeBatch::split(self.router.on_leader(&self.table, bucket, call).await?)
    }

    #[doc(hidden)]
    pub async fn count_bucket(&self, bucket: BucketId) -> Result<u64> {
        let call = |Route { connection, forward, .. }| async move {
            Ok(connection
                .tablet()
                .count_rows(proto::CountRowsRequest { bucket: Some(bucket.into()), forward })
                .await?
                .into_inner()
                .rows)
        };
        self.router.on_leader(&self.table, bucket, call).await
    }

    pub(super) async fn original_partitions(&self, bucket: BucketId) -> Result<Vec<String>> {
        let call = |Route { connection, forward, .. }| async move {
            let request = proto::ListOriginalPartitionsRequest { bucket: Some(bucket.into()), forward };
            Ok(connection.tablet().list_original_partitions(request).await?.into_inner().names)
        };
        self.router.on_leader(&self.table, bucket, call).await
    }
}
