//! `Tablet`: encoded batches, by bucket.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, join_all};
use futures::{FutureExt, StreamExt, TryStreamExt};
use tabletd_core::rows::{Terms, WriteMode};
use tonic::{Request, Streaming};

use super::{Answer, Stream, caller, respond};
use crate::model::{Need, Operation, Resource};
use crate::proto::tablet_server::Tablet;
use crate::proto::*;
use crate::record::ChangeBatch;
use crate::replica::{IfSealed, Receipt, Sequences};
use crate::service::{
    Address, Call, Caller, Hosted, IfExpired, PageRequest, Puts, Reach, Records, Scanned, Service, Wanted,
};
use crate::{model, wire};

const PUTS_IN_FLIGHT_PER_STREAM: usize = 8192;

#[derive(Clone)]
pub struct TabletDoor {
    pub service: Arc<Service>,
    pub hosted: Arc<Hosted>,
}

#[derive(Clone, Copy)]
enum Batches {
    Kv,
    Log,
}

fn reach(forward: bool) -> Reach {
    if forward { Reach::OneHop } else { Reach::Here }
}

fn call(method: &'static str, forward: bool) -> Call {
    Call { door: "grpc", method, reach: reach(forward) }
}

fn failure(service: &Service, call: Call, error: model::Error) -> Option<Error> {
    service.count_failure(call, format!("{:?}", error.code));
    Some(error.into())
}

fn address(bucket: Option<BucketId>, original_name: String) -> Address {
    Address { bucket: wire::bucket_id(bucket), original_name: Some(original_name).filter(|name| !name.is_empty()) }
}

impl TabletDoor {
    fn permit_reading<T>(
        &self,
        request: &Request<T>,
        buckets: impl IntoIterator<Item = Option<BucketId>>,
    ) -> model::Result<()> {
        let caller = caller(request.extensions());
        buckets
            .into_iter()
            .try_for_each(|id| self.service.permit_rows(&caller, Operation::Read, wire::bucket_id(id).table))
    }

    /// Returns once the writes are on their way, with the wait for their results.
    async fn submit(&self, caller: &Caller, request: PutKvRequest, kind: Batches) -> BoxFuture<'static, PutKvResponse> {
        let PutKvRequest { request_id, buckets, acks, timeout_ms, sparse_sequences, forward, overwrite } = request;
        let mode = if overwrite { WriteMode::Overwrite } else { WriteMode::Merge };
        let ids = Vec::from_iter(buckets.iter().map(|entry| entry.bucket));
        let batch = |entry: put_kv_request::Bucket| {
            let targets = entry.target_columns.into_iter().map(|columns| columns.positions).collect();
            let records = match (kind, entry.conditional) {
                (Batches::Log, _) => Records::Log(entry.records, None),
                (Batches::Kv, None) => {
                    Records::Kv { batch: entry.records, targets, mode, digest: entry.digest, terms: None }
                }
                (
                    Batches::Kv,
                    Some(put_kv_request::Conditional { records, conditions, atomic, return_rows, sharers }),
                ) => {
                    let terms = Some(Terms { conditions, is_atomic: atomic, returns_rows: return_rows, sharers });
                    Records::Kv { batch: records, targets, mode, digest: entry.digest, terms }
                }
            };
            let address = address(entry.bucket, entry.original_partition_name);
            let permitted = match &records {
                Records::Kv { terms: Some(terms), .. } if terms.reveals_rows() => {
                    self.service.permit_rows(caller, Operation::Read, address.bucket.table)
                }
                _ => Ok(()),
            };
            (address, permitted.map(|()| records))
        };
        let puts = Puts {
            batches: buckets.into_iter().map(batch).collect(),
            acks: acks.unwrap_or(-1),
            sequences: if sparse_sequences { Sequences::Sparse } else { Sequences::Consecutive },
            timeout_ms: timeout_ms.into(),
        };
        let method = if let Batches::Log = kind { "Tablet/ProduceLog" } else { "Tablet/PutKv" };
        let (call, service) = (call(method, forward), self.service.clone());
        let written = service.put_or_forward(call, caller, puts).await;
        let reply = move |(bucket, written): (_, model::Result<Receipt>)| match written {
            Ok(Receipt { offsets, outcomes }) => put_kv_response::Bucket {
                bucket,
                error: None,
                base_offset: offsets.start,
                end_offset: offsets.end,
                outcomes,
            },
            Err(error) => {
                put_kv_response::Bucket { bucket, error: failure(&service, call, error), ..Default::default() }
            }
        };
        written
            .map(move |results| PutKvResponse {
                request_id,
                buckets: ids.into_iter().zip(results).map(reply).collect(),
            })
            .boxed()
    }
}

#[tonic::async_trait]
impl Tablet for TabletDoor {
    async fn put_kv(&self, request: Request<PutKvRequest>) -> Answer<PutKvResponse> {
        respond(self.submit(&caller(request.extensions()), request.into_inner(), Batches::Kv).await.await)
    }

    async fn produce_log(&self, request: Request<PutKvRequest>) -> Answer<PutKvResponse> {
        respond(self.submit(&caller(request.extensions()), request.into_inner(), Batches::Log).await.await)
    }

    type PutKvStreamStream = Stream<PutKvResponse>;

    async fn put_kv_stream(&self, request: Request<Streaming<PutKvRequest>>) -> Answer<Self::PutKvStreamStream> {
        let (door, caller) = (self.clone(), caller(request.extensions()));
        let submitted = request.into_inner().and_then(move |request| {
            let (door, caller) = (door.clone(), caller.clone());
            async move { Ok(door.submit(&caller, request, Batches::Kv).await.map(Ok)) }
        });
        respond(submitted.try_buffer_unordered(PUTS_IN_FLIGHT_PER_STREAM).boxed())
    }

    /// Each permit is held until all the buckets have answered.
    async fn lookup(&self, request: Request<BucketLookupRequest>) -> Answer<BucketLookupResponse> {
        self.permit_reading(&request, request.get_ref().buckets.iter().map(|entry| entry.bucket))?;
        let call = call("Tablet/Lookup", request.get_ref().forward);
        let lookups = request.into_inner().buckets.into_iter().map(|entry| async move {
            let bucket = entry.bucket;
            match self.service.lookup(call, &address(bucket, entry.original_partition_name), entry.keys).await {
                Ok((values, permit)) => (bucket_lookup_response::Bucket { bucket, error: None, values }, Some(permit)),
                Err(error) => (
                    bucket_lookup_response::Bucket {
                        bucket,
                        error: failure(&self.service, call, error),
                        values: Vec::new(),
                    },
                    None,
                ),
            }
        });
        respond(BucketLookupResponse {
            buckets: join_all(lookups).await.into_iter().map(|(reply, _permit)| reply).collect(),
        })
    }

    async fn scan_kv(&self, request: Request<ScanKvRequest>) -> Answer<ScanKvResponse> {
        self.permit_reading(&request, [request.get_ref().bucket])?;
        let ScanKvRequest {
            bucket,
            prefix,
            after,
            limit,
            even_if_sealed,
            with_expired,
            forward,
            filter,
            with_keys,
            keep,
            kept_id,
            release,
        } = request.into_inner();
        let max_rows = if limit == 0 { usize::MAX } else { limit as usize };
        let if_sealed = if even_if_sealed { IfSealed::Serve } else { IfSealed::Refuse };
        let request = PageRequest {
            bucket: wire::bucket_id(bucket),
            prefix,
            after,
            max_rows,
            if_sealed,
            if_expired: if with_expired { IfExpired::Show } else { IfExpired::Hide },
            filter,
            keep,
            kept_id,
            release,
        };
        let Scanned { page, log, kept_id } = self.service.scan(reach(forward), &request).await?;
        let (keys, applied) = (if with_keys { page.keys } else { Vec::new() }, page.applied);
        let moment =
            log.map(|partition_id| LogPosition { partition_id, offset: applied.offset, epoch: applied.epoch.0 });
        respond(ScanKvResponse { values: page.values, resume_after: page.resume_after, keys, kept_id, moment })
    }

    async fn count_rows(&self, request: Request<CountRowsRequest>) -> Answer<CountRowsResponse> {
        self.permit_reading(&request, [request.get_ref().bucket])?;
        let CountRowsRequest { bucket, forward } = request.into_inner();
        respond(CountRowsResponse { rows: self.service.count(reach(forward), wire::bucket_id(bucket)).await? })
    }

    async fn fetch_log(&self, request: Request<FetchLogRequest>) -> Answer<FetchLogResponse> {
        self.permit_reading(&request, request.get_ref().buckets.iter().map(|entry| entry.bucket))?;
        let FetchLogRequest { buckets, max_wait_ms, forward, max_bytes } = request.into_inner();
        let max_bytes = max_bytes.map_or(usize::MAX, |bytes| bytes as usize);
        let wanted = |entry: &fetch_log_request::Bucket| Wanted {
            bucket: wire::bucket_id(entry.bucket),
            offset: Some(entry.offset),
            max_bytes: usize::MAX,
        };
        let (wanted, max_wait) =
            (Vec::from_iter(buckets.iter().map(wanted)), Duration::from_millis(max_wait_ms.into()));
        let fetched = self.service.fetch(reach(forward), &wanted, max_bytes, max_wait).await?;
        let buckets = buckets.iter().zip(fetched).map(|(entry, fetched)| match fetched {
            Ok(fetched) => fetch_log_response::Bucket {
                bucket: entry.bucket,
                error: None,
                batches: ChangeBatch::join(&fetched.batches),
                high_watermark: fetched.high_watermark,
                epoch_before: fetched.epoch_before.map(|epoch| epoch.0),
            },
            Err(error) => {
                fetch_log_response::Bucket { bucket: entry.bucket, error: Some(error.into()), ..Default::default() }
            }
        });
        respond(FetchLogResponse { buckets: buckets.collect() })
    }

    async fn list_offsets(&self, request: Request<ListOffsetsRequest>) -> Answer<ListOffsetsResponse> {
        self.permit_reading(&request, [request.get_ref().bucket])?;
        let ListOffsetsRequest { bucket, time_ms, forward } = request.into_inner();
        let offsets = self.service.offsets(reach(forward), wire::bucket_id(bucket), time_ms).await?;
        respond(ListOffsetsResponse {
            log_start: offsets.log_start,
            high_watermark: offsets.high_watermark,
            at_time: offsets.at_time,
            lost: wire::offset_spans(&offsets.lost),
            trimmed_until_ms: offsets.trimmed_until_ms,
            epoch_starts: offsets.epoch_starts,
        })
    }

    async fn list_original_partitions(
        &self,
        request: Request<ListOriginalPartitionsRequest>,
    ) -> Answer<ListOriginalPartitionsResponse> {
        self.permit_reading(&request, [request.get_ref().bucket])?;
        let ListOriginalPartitionsRequest { bucket, forward } = request.into_inner();
        let names = self.service.original_partitions(reach(forward), wire::bucket_id(bucket)).await?;
        respond(ListOriginalPartitionsResponse { names })
    }

    async fn digest_replica(&self, request: Request<DigestReplicaRequest>) -> Answer<DigestReplicaResponse> {
        self.service.permit(&caller(request.extensions()), || [Need::On(Operation::All, Resource::Cluster)])?;
        let request = request.into_inner();
        let digest =
            self.hosted.digest(wire::bucket_id(request.bucket), request.from_offset..request.to_offset).await?;
        respond(DigestReplicaResponse {
            log_start: digest.log_start,
            log_digest: digest.log,
            rows_digest: digest.rows,
            changelog_digest: digest.changelog,
        })
    }
}
