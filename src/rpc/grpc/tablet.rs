//! `Tablet`: encoded batches, by bucket.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{self, BoxFuture, join_all};
use futures::{FutureExt, StreamExt, TryStreamExt};
use tonic::{Request, Streaming};

use super::{Answer, Stream, respond};
use crate::actors::{Acks, Address, Put, Records, Replicas, Wanted};
use crate::client::transport::within;
use crate::client::{Connection, Router};
use crate::kv::WriteMode;
use crate::model::{BucketId, Result, error};
use crate::proto::tablet_server::Tablet;
use crate::proto::*;
use crate::record::ChangeBatch;
use crate::wire;

const PUTS_IN_FLIGHT_PER_STREAM: usize = 8192;
const FORWARD_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct TabletDoor {
    pub replicas: Replicas,
    pub router: Arc<Router>,
}

impl TabletDoor {
    /// Where to pass a request on to, if it asks for that and another server leads.
    async fn elsewhere(&self, forward: bool, bucket: BucketId) -> Result<Option<Arc<Connection>>> {
        if !forward || self.router.routes.leader(bucket).is_none_or(|leader| leader == self.replicas.host.id) {
            return Ok(None);
        }
        Ok(Some(self.router.route(bucket).await?.connection))
    }

    /// Returns once the writes are on their way, with the wait for their results.
    async fn submit(&self, request: PutKvRequest, log_batches: bool) -> BoxFuture<'static, PutKvResponse> {
        let PutKvRequest { request_id, buckets, acks, timeout_ms, sparse_sequences, forward } = request;
        let timeout = Duration::from_millis(if timeout_ms == 0 { 30_000 } else { timeout_ms.min(300_000).into() });
        let (mut results, mut seen) = (Vec::new(), HashSet::new());
        let mut historical = buckets.iter().filter(|entry| !entry.original_partition_name.is_empty());
        let repeats = !historical
            .all(|entry| seen.insert((wire::bucket_id(entry.bucket), entry.original_partition_name.clone())));
        for entry in buckets {
            let bucket = entry.bucket;
            let submit = async {
                if repeats {
                    return Err(error!(InvalidPartition, "the request names one bucket of one partition twice"));
                }
                let required = Acks::from_number(acks.unwrap_or(-1))?;
                if let Some(leader) = self.elsewhere(forward, wire::bucket_id(bucket)).await? {
                    let request =
                        PutKvRequest { buckets: vec![entry], acks, timeout_ms, sparse_sequences, ..Default::default() };
                    let reply = match log_batches {
                        true => async move { within(timeout, leader.tablet().produce_log(request)).await }.boxed(),
                        false => leader.put(request).boxed(),
                    };
                    return Ok(reply.map(|reply| only(reply?.buckets)).boxed());
                }
                let targets = entry.target_columns.into_iter().map(|columns| columns.positions).collect();
                let records = match log_batches {
                    true => Records::Log(entry.records),
                    false => {
                        Records::Kv { batch: entry.records, targets, mode: WriteMode::Merge, digest: entry.digest }
                    }
                };
                let put = Put {
                    address: address(bucket, entry.original_partition_name),
                    records,
                    acks: required,
                    sparse_sequences,
                    timeout,
                };
                let written = self.replicas.put(put)?;
                Ok(written
                    .map(move |offsets| {
                        offsets.map(|o| put_kv_response::Bucket {
                            bucket,
                            error: None,
                            base_offset: o.start,
                            end_offset: o.end,
                        })
                    })
                    .boxed())
            };
            let result = submit.await.unwrap_or_else(|error| future::err(error).boxed());
            let host = self.replicas.host.clone();
            results.push(result.map(move |result| {
                let method = if log_batches { "Tablet/ProduceLog" } else { "Tablet/PutKv" };
                result.inspect_err(|error| host.metrics.error("grpc", method, error.code)).unwrap_or_else(|error| {
                    put_kv_response::Bucket { bucket, error: Some(error.into()), ..Default::default() }
                })
            }));
        }
        join_all(results).map(move |buckets| PutKvResponse { request_id, buckets }).boxed()
    }
}

fn address(bucket: Option<crate::proto::BucketId>, original_name: String) -> Address {
    Address { bucket: wire::bucket_id(bucket), original_name: Some(original_name).filter(|name| !name.is_empty()) }
}

fn only<T>(mut buckets: Vec<T>) -> Result<T> {
    buckets.pop().ok_or_else(|| error!(Internal, "the leader's reply names no bucket"))
}

#[tonic::async_trait]
impl Tablet for TabletDoor {
    async fn put_kv(&self, request: Request<PutKvRequest>) -> Answer<PutKvResponse> {
        respond(self.submit(request.into_inner(), false).await.await)
    }

    async fn produce_log(&self, request: Request<PutKvRequest>) -> Answer<PutKvResponse> {
        respond(self.submit(request.into_inner(), true).await.await)
    }

    async fn digest_replica(&self, request: Request<DigestReplicaRequest>) -> Answer<DigestReplicaResponse> {
        let request = request.into_inner();
        let digest =
            self.replicas.digest(wire::bucket_id(request.bucket), request.from_offset..request.to_offset).await?;
        respond(DigestReplicaResponse {
            log_start: digest.log_start,
            log_digest: digest.log,
            rows_digest: digest.rows,
            changelog_digest: digest.changelog,
        })
    }

    async fn list_original_partitions(
        &self,
        request: Request<ListOriginalPartitionsRequest>,
    ) -> Answer<ListOriginalPartitionsResponse> {
        let request = request.into_inner();
        match self.elsewhere(request.forward, wire::bucket_id(request.bucket)).await? {
            Some(leader) => {
                leader
                    .tablet()
                    .list_original_partitions(ListOriginalPartitionsRequest { forward: false, ..request })
                    .await
            }
            None => respond(ListOriginalPartitionsResponse {
                names: self.replicas.original_partitions(wire::bucket_id(request.bucket)).await?,
            }),
        }
    }

    type PutKvStreamStream = Stream<PutKvResponse>;

    async fn put_kv_stream(&self, request: Request<Streaming<PutKvRequest>>) -> Answer<Self::PutKvStreamStream> {
        let door = self.clone();
        let submitted = request.into_inner().and_then(move |request| {
            let door = door.clone();
            async move { Ok(door.submit(request, false).await.map(Ok)) }
        });
        respond(submitted.try_buffer_unordered(PUTS_IN_FLIGHT_PER_STREAM).boxed())
    }

    async fn lookup(&self, request: Request<BucketLookupRequest>) -> Answer<BucketLookupResponse> {
        let BucketLookupRequest { buckets, forward } = request.into_inner();
        let lookups = buckets.into_iter().map(|entry| async move {
            let bucket = entry.bucket;
            let lookup = async {
                if let Some(leader) = self.elsewhere(forward, wire::bucket_id(bucket)).await? {
                    let request = BucketLookupRequest { buckets: vec![entry], forward: false };
                    return Ok((only(within(FORWARD_PATIENCE, leader.tablet().lookup(request)).await?.buckets)?, None));
                }
                let (values, permit) =
                    self.replicas.lookup(address(bucket, entry.original_partition_name), entry.keys).await?;
                Ok((bucket_lookup_response::Bucket { bucket, error: None, values }, Some(permit)))
            };
            let failed = |error: crate::model::Error| bucket_lookup_response::Bucket {
                bucket,
                error: Some(error.into()),
                values: Vec::new(),
            };
            let count =
                |error: &crate::model::Error| self.replicas.host.metrics.error("grpc", "Tablet/Lookup", error.code);
            lookup.await.inspect_err(count).unwrap_or_else(|error| (failed(error), None))
        });
        respond(BucketLookupResponse {
            buckets: join_all(lookups).await.into_iter().map(|(reply, _permit)| reply).collect(),
        })
    }

    async fn scan_kv(&self, request: Request<ScanKvRequest>) -> Answer<ScanKvResponse> {
        let request = request.into_inner();
        if let Some(leader) = self.elsewhere(request.forward, wire::bucket_id(request.bucket)).await? {
            return leader.tablet().scan_kv(ScanKvRequest { forward: false, ..request }).await;
        }
        let max_rows = if request.limit == 0 { usize::MAX } else { request.limit as usize };
        let ScanKvRequest { bucket, prefix, after, .. } = request;
        let page = match request.even_if_sealed {
            true => self.replicas.scan_even_if_sealed(wire::bucket_id(bucket), prefix, after, max_rows).await?,
            false => self.replicas.scan(wire::bucket_id(bucket), prefix, after, max_rows).await?,
        };
        respond(ScanKvResponse { values: page.values, resume_after: page.resume_after })
    }

    async fn count_rows(&self, request: Request<CountRowsRequest>) -> Answer<CountRowsResponse> {
        let request = request.into_inner();
        match self.elsewhere(request.forward, wire::bucket_id(request.bucket)).await? {
            Some(leader) => leader.tablet().count_rows(CountRowsRequest { forward: false, ..request }).await,
            None => respond(CountRowsResponse { rows: self.replicas.count(wire::bucket_id(request.bucket)).await? }),
        }
    }

    async fn fetch_log(&self, request: Request<FetchLogRequest>) -> Answer<FetchLogResponse> {
        let request = request.into_inner();
        // A client asks for buckets together only if it believes that they have one leader.
        if let Some(first) = request.buckets.first()
            && let Some(leader) = self.elsewhere(request.forward, wire::bucket_id(first.bucket)).await?
        {
            return leader.tablet().fetch_log(FetchLogRequest { forward: false, ..request }).await;
        }
        let wanted = |entry: &fetch_log_request::Bucket| Wanted {
            bucket: wire::bucket_id(entry.bucket),
            offset: Some(entry.offset),
            max_bytes: usize::MAX,
        };
        let (wanted, max_wait) = (Vec::from_iter(request.buckets.iter().map(wanted)), request.max_wait_ms.min(10_000));
        let fetched = self.replicas.fetch(&wanted, usize::MAX, Duration::from_millis(max_wait.into())).await?;
        let buckets = request.buckets.iter().zip(fetched).map(|(entry, fetched)| match fetched {
            Ok(fetched) => fetch_log_response::Bucket {
                bucket: entry.bucket,
                error: None,
                batches: ChangeBatch::join(&fetched.batches),
                high_watermark: fetched.high_watermark,
            },
            Err(error) => {
                fetch_log_response::Bucket { bucket: entry.bucket, error: Some(error.into()), ..Default::default() }
            }
        });
        respond(FetchLogResponse { buckets: buckets.collect() })
    }

    async fn list_offsets(&self, request: Request<ListOffsetsRequest>) -> Answer<ListOffsetsResponse> {
        let request = request.into_inner();
        if let Some(leader) = self.elsewhere(request.forward, wire::bucket_id(request.bucket)).await? {
            return leader.tablet().list_offsets(ListOffsetsRequest { forward: false, ..request }).await;
        }
        let offsets = self.replicas.offsets(wire::bucket_id(request.bucket), request.time_ms).await?;
        respond(ListOffsetsResponse {
            log_start: offsets.log_start,
            high_watermark: offsets.high_watermark,
            at_time: offsets.at_time,
            lost: wire::offset_spans(&offsets.lost),
            trimmed_until_ms: offsets.trimmed_until_ms,
        })
    }
}
