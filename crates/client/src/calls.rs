//! One attempt at each read of a bucket in its stored form.

use bytes::Bytes;

use crate::model::{BucketId, Result, error};
use crate::proto::{self, bucket_lookup_request, fetch_log_request, fetch_log_response};
use crate::router::Route;
use crate::wire;

impl Route {
    pub async fn lookup(self, bucket: BucketId, original: Option<&str>, keys: &[Bytes]) -> Result<Vec<Bytes>> {
        let (bucket, original_partition_name) = (Some(bucket.into()), original.unwrap_or_default().into());
        let buckets = vec![bucket_lookup_request::Bucket { bucket, keys: keys.to_vec(), original_partition_name }];
        let reply =
            self.connection.tablet().lookup(proto::BucketLookupRequest { buckets, forward: self.forward }).await?;
        crate::reads::answers(reply.into_inner().buckets.pop().unwrap_or_default(), keys.len())
    }

    pub async fn scan_kv(self, request: proto::ScanKvRequest) -> Result<proto::ScanKvResponse> {
        Ok(self
            .connection
            .tablet()
            .scan_kv(proto::ScanKvRequest { forward: self.forward, ..request })
            .await?
            .into_inner())
    }

    pub async fn offsets(self, bucket: BucketId, time_ms: Option<i64>) -> Result<proto::ListOffsetsResponse> {
        let request = proto::ListOffsetsRequest { bucket: Some(bucket.into()), time_ms, forward: self.forward };
        Ok(self.connection.tablet().list_offsets(request).await?.into_inner())
    }

    pub async fn fetch_log(
        self,
        buckets: Vec<fetch_log_request::Bucket>,
        max_wait_ms: u32,
        max_bytes: Option<u32>,
    ) -> Result<Vec<Result<fetch_log_response::Bucket>>> {
        let (count, request) =
            (buckets.len(), proto::FetchLogRequest { buckets, max_wait_ms, forward: self.forward, max_bytes });
        let replies = self.connection.tablet().fetch_log(request).await?.into_inner().buckets;
        if replies.len() != count {
            return Err(error!(Internal, "the reply does not answer each bucket"));
        }
        Ok(replies.into_iter().map(|mut reply| wire::outcome(reply.error.take()).map(|()| reply)).collect())
    }

    pub(crate) async fn fetch_one(
        self,
        bucket: BucketId,
        offset: u64,
        max_bytes: Option<u32>,
    ) -> Result<fetch_log_response::Bucket> {
        self.fetch_log(vec![fetch_log_request::Bucket { bucket: Some(bucket.into()), offset }], 0, max_bytes)
            .await?
            .remove(0)
    }

    pub async fn count(self, bucket: BucketId) -> Result<u64> {
        let request = proto::CountRowsRequest { bucket: Some(bucket.into()), forward: self.forward };
        Ok(self.connection.tablet().count_rows(request).await?.into_inner().rows)
    }

    pub async fn original_partitions(self, bucket: BucketId) -> Result<Vec<String>> {
        let request = proto::ListOriginalPartitionsRequest { bucket: Some(bucket.into()), forward: self.forward };
        Ok(self.connection.tablet().list_original_partitions(request).await?.into_inner().names)
    }
}
