//! Writes, and what writers keep on the server.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::join_all;
use tabletd_core::rows::WriteMode;

use super::refusal::{self, Answer, split};
use super::{Call, bucket_id, partition_id, undo};
use crate::model::{Need, Offset, Operation, Result, Table, bail};
use crate::proto::{self, fluss};
use crate::record::WriterSequence;
use crate::replica::Sequences;
use crate::service::{Address, Puts, Records};
use crate::wire;

/// The first version of these requests would have such a table's keys encoded in another way.
pub fn check_key_version(call: &Call, table: &Table) -> Result<()> {
    if call.version == 0 && !table.is_log() && table.bucket_key != table.stored_key {
        bail!(UnsupportedVersion, "table {} needs a client that knows key format 2", table.path);
    }
    Ok(())
}

pub async fn init_writer(call: Call, _: fluss::Empty) -> Answer<fluss::WriterId> {
    call.service.permit(&call.caller, || [Need::Somewhere(Operation::Write)])?;
    Ok(fluss::WriterId { writer_id: WriterSequence::random_id() })
}

/// The writes are in their buckets' mailboxes when this returns.
fn submit<F: Fn(Bytes) -> Records>(
    call: &Call,
    api: &'static str,
    (table_id, acks, timeout_ms): (i64, i32, i32),
    mut buckets: Vec<fluss::BucketWrite>,
    records: Result<F>,
) -> impl Future<Output = Vec<(fluss::BucketWrite, Answer<Range<Offset>>)>> + use<F> {
    let id = move |entry: &fluss::BucketWrite| bucket_id(table_id, entry.partition_id, entry.bucket);
    let batch = |entry: &mut fluss::BucketWrite| {
        let address = Address { bucket: id(entry), original_name: entry.original_partition.clone() };
        let records = undo::check_write(call, &address).and(records.as_ref().map_err(Clone::clone));
        (address, records.map(|records| records(std::mem::take(&mut entry.records))))
    };
    let batches = buckets.iter_mut().map(batch).collect();
    let puts = Puts { batches, acks, sequences: Sequences::Consecutive, timeout_ms: timeout_ms.into() };
    let (written, call) = (call.service.put(&call.caller, puts), call.clone());
    async move {
        let call = &call;
        let settled = buckets.into_iter().zip(written.await).map(|(entry, written)| async move {
            let written = written
                .map(|receipt| receipt.offsets)
                .map_err(|error| refusal::of_write(error, call.version, entry.original_partition.is_some()));
            let settled = call.settle(api, id(&entry), written).await;
            (entry, settled)
        });
        join_all(Vec::from_iter(settled)).await
    }
}

pub fn put_kv(call: Call, request: fluss::PutKv) -> impl Future<Output = Answer<fluss::PutKvReply>> {
    let fluss::PutKv { acks, table_id, timeout_ms, targets, buckets, mode } = request;
    let check = || -> Result<_> {
        let table = call.table(table_id)?;
        table.check_keyed()?;
        check_key_version(&call, &table)?;
        let mode = if mode == Some(1) { WriteMode::Overwrite } else { WriteMode::MergeAsFluss };
        // Checked once, so that a long list is not copied for each bucket.
        let targets = table.check_targets(targets.iter().map(|column| *column as u32).collect())?;
        Ok(move |batch| Records::Kv { batch, targets: vec![targets.clone()], mode, digest: None, terms: None })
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
    let format = call.table(request.table_id).map(|table| call.log_rows(&table));
    let records = format.map(|format| move |batch| Records::Log(batch, format));
    submit(&call, "ProduceLog", (request.table_id, request.acks, request.timeout_ms), request.buckets, records).map(
        |written| {
            let reply = |(fluss::BucketWrite { partition_id, bucket, original_partition, .. }, outcome): (
                _,
                Answer<Range<Offset>>,
            )| {
                let (code, message, offset) = split(outcome.map(|offsets| offsets.start as i64));
                fluss::BucketProduced { partition_id, bucket, code, message, offset, original_partition }
            };
            Ok(fluss::ProduceLogReply { buckets: written.into_iter().map(reply).collect() })
        },
    )
}

pub async fn register_producer(call: Call, request: fluss::RegisterProducer) -> Answer<fluss::RegisterProducerReply> {
    let mut offsets = Vec::new();
    for table in &request.tables {
        call.service.permit_rows(&call.caller, Operation::Write, table.table_id as u64)?;
        if let Ok(table) = call.table(table.table_id) {
            undo::check_start(&call, &table).await?;
        }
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
    Ok(fluss::RegisterProducerReply { outcome: Some(ask!(call, register_producer, request).await?.existed.into()) })
}

pub async fn describe_producer(call: Call, fluss::OfId { id }: fluss::OfId) -> Answer<fluss::ProducerInfo> {
    let known = ask!(call, describe_producer, proto::ProducerRequest { producer_id: id.clone() }).await?;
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
    ask!(call, delete_producer, proto::ProducerRequest { producer_id: id }).await?;
    Ok(fluss::Empty {})
}
