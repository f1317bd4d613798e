//! Writes, and what writers keep on the server.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use futures::future::{self, join_all};
use futures::{FutureExt, TryFutureExt};

use super::refusal::{self, Answer, UNSUPPORTED_VERSION, split};
use super::{Call, bucket_id, partition_id, undo};
use crate::actors::{Acks, Address, Put, Records};
use crate::client::admin;
use crate::kv::WriteMode;
use crate::model::{Offset, Table, error};
use crate::proto::{self, fluss};
use crate::record::WriterSequence;
use crate::runtime::Privilege;
use crate::wire;

pub fn timeout(timeout_ms: i32) -> Duration {
    Duration::from_millis(if timeout_ms <= 0 { 30_000 } else { timeout_ms.min(300_000) as u64 })
}

/// Older clients would encode such a table's keys in another way.
pub fn check_key_version(call: &Call, table: &Table) -> Answer<()> {
    if call.version == 0 && !table.is_log() && table.bucket_key != table.stored_key {
        return Err(refusal::refusal(
            UNSUPPORTED_VERSION,
            format_args!("table {} needs a client that knows key format 2", table.path),
        ));
    }
    Ok(())
}

pub async fn init_writer(_: Call, _: fluss::Empty) -> Answer<fluss::WriterId> {
    Ok(fluss::WriterId { writer_id: WriterSequence::random_id() })
}

/// The writes are in their buckets' mailboxes when this returns.
fn submit<F: Fn(Bytes) -> Records>(
    call: &Call,
    api: &'static str,
    (table_id, acks, timeout_ms): (i64, i32, i32),
    buckets: Vec<fluss::BucketWrite>,
    records: Answer<F>,
) -> impl Future<Output = Vec<(fluss::BucketWrite, Answer<Range<Offset>>)>> + use<F> {
    let mut seen = HashSet::new();
    let repeats =
        !buckets.iter().all(|entry| seen.insert((entry.partition_id, entry.bucket, entry.original_partition.clone())));
    let start = |mut entry: fluss::BucketWrite| {
        let (version, names_original) = (call.version, entry.original_partition.is_some());
        let failure = move |error| refusal::of_write(error, version, names_original);
        let mut submit = || {
            call.privilege.check(Privilege::Writer)?;
            if repeats {
                return Err(error!(InvalidPartition, "the request names one bucket of one partition twice").into());
            }
            let address = Address {
                bucket: bucket_id(table_id, entry.partition_id, entry.bucket),
                original_name: entry.original_partition.clone(),
            };
            undo::check_write(call, &address)?;
            let records = records.as_ref().map_err(Clone::clone)?(std::mem::take(&mut entry.records));
            let put = Put {
                address,
                records,
                acks: Acks::from_number(acks)?,
                sparse_sequences: false,
                timeout: timeout(timeout_ms),
            };
            call.replicas()?.put(put).map_err(failure)
        };
        let written = submit()
            .map_or_else(|refused| future::err(refused).right_future(), |put| put.map_err(failure).left_future());
        let call = call.clone();
        async move {
            let outcome = call.settle(bucket_id(table_id, entry.partition_id, entry.bucket), written.await).await;
            (entry, outcome.inspect_err(|failure| call.metrics.error("fluss", api, failure.code)))
        }
    };
    join_all(Vec::from_iter(buckets.into_iter().map(start)))
}

pub fn put_kv(call: Call, request: fluss::PutKv) -> impl Future<Output = Answer<fluss::PutKvReply>> {
    let fluss::PutKv { acks, table_id, timeout_ms, targets, buckets, mode } = request;
    let check = || -> Answer<_> {
        let table = call.table(table_id)?;
        table.check_keyed()?;
        check_key_version(&call, &table)?;
        let mode = if mode == Some(1) { WriteMode::Overwrite } else { WriteMode::MergeAsFluss };
        // Checked once, so that a long list is not copied for each bucket.
        let targets = table.check_targets(targets.iter().map(|column| *column as u32).collect())?;
        Ok(move |batch| Records::Kv { batch, targets: vec![targets.clone()], mode, digest: None })
    };
    submit(&call, "PutKv", (table_id, acks, timeout_ms), buckets, check()).map(|written| {
        let reply = |(fluss::BucketWrite { partition_id, bucket, original_partition, .. }, outcome): (
            _,
            Answer<Range<Offset>>,
        )| {
            let (code, message, offset) = split(outcome.map(|offsets| offsets.end as i64));
            fluss::BucketPut { partition_id, bucket, code, message, offset, original_partition }
        };
        Ok(fluss::PutKvReply { buckets: written.into_iter().map(reply).collect() })
    })
}

pub fn produce_log(call: Call, request: fluss::ProduceLog) -> impl Future<Output = Answer<fluss::ProduceLogReply>> {
    submit(&call, "ProduceLog", (request.table_id, request.acks, request.timeout_ms), request.buckets, Ok(Records::Log))
        .map(|written| {
            let reply = |(fluss::BucketWrite { partition_id, bucket, original_partition, .. }, outcome): (
                _,
                Answer<Range<Offset>>,
            )| {
                let (code, message, offset) = split(outcome.map(|offsets| offsets.start as i64));
                fluss::BucketProduced { partition_id, bucket, code, message, offset, original_partition }
            };
            Ok(fluss::ProduceLogReply { buckets: written.into_iter().map(reply).collect() })
        })
}

pub async fn register_producer(call: Call, request: fluss::RegisterProducer) -> Answer<fluss::RegisterProducerReply> {
    let mut offsets = Vec::new();
    for table in &request.tables {
        call.table(table.table_id).iter().try_for_each(|table| undo::check_start(table))?;
        offsets.extend(table.buckets.iter().map(|at| proto::BucketOffset {
            bucket: Some(bucket_id(table.table_id, at.partition_id, at.bucket).into()),
            offset: at.offset.unwrap_or(0) as u64,
        }));
    }
    let request = proto::RegisterProducerRequest {
        producer_id: request.producer_id,
        offsets,
        ttl_ms: request.ttl_ms.unwrap_or(0).max(0) as u64,
    };
    Ok(fluss::RegisterProducerReply {
        outcome: Some(admin!(call.router, register_producer, request).await?.existed.into()),
    })
}

pub async fn describe_producer(call: Call, fluss::OfId { id }: fluss::OfId) -> Answer<fluss::ProducerInfo> {
    let known = admin!(call.router, describe_producer, proto::ProducerRequest { producer_id: id.clone() }).await?;
    let mut tables = BTreeMap::<_, Vec<_>>::new();
    for at in known.offsets {
        let id = wire::bucket_id(at.bucket);
        let offset = fluss::ProducerOffset {
            partition_id: partition_id(id),
            bucket: id.bucket as i32,
            offset: Some(at.offset as i64),
        };
        tables.entry(id.table as i64).or_default().push(offset);
    }
    let tables = tables.into_iter().map(|(table_id, buckets)| fluss::ProducerTable { table_id, buckets }).collect();
    Ok(fluss::ProducerInfo { producer_id: known.expires_ms.map(|_| id), expires_ms: known.expires_ms, tables })
}

pub async fn delete_producer(call: Call, fluss::OfId { id }: fluss::OfId) -> Answer<fluss::Empty> {
    admin!(call.router, delete_producer, proto::ProducerRequest { producer_id: id }).await?;
    Ok(fluss::Empty {})
}
