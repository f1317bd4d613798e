//! Scans and counts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::fetch::{Layout, write_batch};
use super::refusal::{Answer, INVALID_SCAN, TOO_MANY_SCANNERS, UNKNOWN_SCANNER, refusal, split};
use super::{Call, bucket_id};
use crate::model::{BucketId, Result};
use crate::proto::fluss;
use crate::service::{Reach, Scanner};

const SCANNERS_MAX: usize = 8192;
const SCANNER_IDLE_LIMIT: Duration = Duration::from_secs(600);

/// A length, a magic byte and a count; then each value after its length.
fn value_batch(values: &[Bytes]) -> Bytes {
    let size_bytes = 5 + values.iter().map(|value| 4 + value.len()).sum::<usize>();
    let mut batch = Vec::with_capacity(4 + size_bytes);
    batch.extend((size_bytes as u32).to_le_bytes().into_iter().chain([0]).chain((values.len() as u32).to_le_bytes()));
    for value in values {
        batch.extend((value.len() as u32).to_le_bytes());
        batch.extend_from_slice(value);
    }
    batch.into()
}

/// The first rows in key order or, of a log table, the last appended. Says which.
async fn limited(call: &Call, id: BucketId, limit: usize) -> Result<(bool, Bytes)> {
    call.permit_reading(id.table as i64)?;
    let (client, mut gathering) = (call.service.client(id)?, call.service.gathering(0).await?);
    if client.table.is_log() {
        let (log, mut out) = (client.log_span(id).await?, Vec::new());
        let mut next = log.end.saturating_sub(limit as u64).max(log.start);
        while next < log.end {
            for batch in
                client.encoded_changes(id, next).await?.iter().filter(|batch| batch.header.base_offset < log.end)
            {
                let charged_bytes = out.len() + batch.bytes.len();
                gathering.add(batch.bytes.len()).await?;
                write_batch(&mut out, &*call.table(id.table as i64)?, batch, &Layout::whole(call, &client.table))?;
                gathering.add(out.len().saturating_sub(charged_bytes)).await?;
                next = batch.header.end_offset();
            }
        }
        return Ok((true, out.into()));
    }
    let values = call.service.gather_rows(Reach::Persistently, (id, Bytes::new()), limit, &mut gathering).await?;
    Ok((false, value_batch(&values)))
}

pub async fn limit_scan(call: Call, request: fluss::LimitScan) -> Answer<fluss::LimitScanReply> {
    let id = bucket_id(request.table_id, request.partition_id, request.bucket);
    let scan = async {
        call.check_bucket_count(request.table_id, request.partition_id, request.bucket_count)?;
        Ok(limited(&call, id, request.limit.max(0) as usize).await?)
    };
    let (code, message, found) = split(scan.await);
    let (is_log, records) = found.unzip();
    Ok(fluss::LimitScanReply { code, message, is_log, records })
}

pub async fn table_stats(call: Call, request: fluss::TableStats) -> Answer<fluss::TableStatsReply> {
    call.permit_reading(request.table_id)?;
    let (call, mut buckets) = (&call, Vec::new());
    for chunk in request.buckets.chunks(64) {
        let count = |fluss::PartitionBucket { partition_id, bucket, bucket_count }| async move {
            let id = bucket_id(request.table_id, partition_id, bucket);
            let counted = async {
                call.check_bucket_count(request.table_id, partition_id, bucket_count)?;
                Ok(call.service.count(Reach::Persistently, id).await? as i64)
            };
            let (code, message, rows) = split(counted.await);
            fluss::BucketStats { code, message, partition_id, bucket, rows }
        };
        buckets.extend(join_all(Vec::from_iter(chunk.iter().copied().map(count))).await);
    }
    Ok(fluss::TableStatsReply { buckets })
}

/// The scans that are between two calls.
pub struct Scanners {
    resting: Mutex<HashMap<Bytes, Open>>,
    slots: Arc<Semaphore>,
}

struct Open {
    table: i64,
    scanner: Scanner,
    rows_left: usize,
    last_call: Option<i32>,
    used_at: Instant,
    _slot: OwnedSemaphorePermit,
}

impl Default for Scanners {
    fn default() -> Self {
        Self { resting: Mutex::default(), slots: Arc::new(Semaphore::new(SCANNERS_MAX)) }
    }
}

impl Scanners {
    pub async fn expire(&self) {
        loop {
            tokio::time::sleep(SCANNER_IDLE_LIMIT / 10).await;
            self.resting.lock().retain(|_, open| open.used_at.elapsed() < SCANNER_IDLE_LIMIT);
        }
    }
}

/// A scan that fails is over.
async fn scan(call: &Call, request: fluss::ScanKv) -> Answer<fluss::ScanKvReply> {
    let scanners = &call.door.scanners;
    let (id, mut open, offset) = match (request.scanner, request.start) {
        (Some(id), None) => {
            let open = scanners.resting.lock().remove(&id);
            if request.close == Some(true) {
                return Ok(fluss::ScanKvReply { scanner: Some(id), more: Some(false), ..Default::default() });
            }
            (
                Bytes::copy_from_slice(&id),
                open.ok_or_else(|| refusal(UNKNOWN_SCANNER, "the scan has ended or expired"))?,
                None,
            )
        }
        (None, Some(start)) => {
            call.permit_reading(start.table_id)?;
            call.check_bucket_count(start.table_id, start.partition_id, start.bucket_count)?;
            let full = |_| refusal(TOO_MANY_SCANNERS, format_args!("a server keeps at most {SCANNERS_MAX} scans open"));
            let _slot = scanners.slots.clone().try_acquire_owned().map_err(full)?;
            let bucket = bucket_id(start.table_id, start.partition_id, start.bucket);
            let scanner = call.service.scanner(bucket).await?;
            let (rows_left, offset) = (
                start.limit.filter(|limit| *limit > 0).map_or(usize::MAX, |limit| limit as usize),
                scanner.applied.offset,
            );
            let id = Bytes::copy_from_slice(uuid::Uuid::new_v4().as_bytes());
            (
                id,
                Open { table: start.table_id, scanner, rows_left, last_call: None, used_at: Instant::now(), _slot },
                Some(offset as i64),
            )
        }
        _ => return Err(refusal(INVALID_SCAN, "a request either starts a scan or continues one")),
    };
    call.permit_reading(open.table)?;
    if open.last_call.zip(request.call).is_some_and(|(last, call)| call != last.wrapping_add(1)) {
        return Err(refusal(INVALID_SCAN, "a scan's calls must be numbered one after the other"));
    }
    let max_bytes = request.max_bytes.filter(|bytes| *bytes > 0).map_or(usize::MAX, |bytes| bytes as usize);
    let (values, more) = open.scanner.next(open.rows_left, max_bytes).await?;
    (open.rows_left, open.last_call, open.used_at) = (open.rows_left - values.len(), request.call, Instant::now());
    let more = more && open.rows_left > 0;
    if more {
        scanners.resting.lock().insert(id.clone(), open);
    }
    let records = (!values.is_empty()).then(|| value_batch(&values));
    Ok(fluss::ScanKvReply { scanner: Some(id), more: Some(more), records, offset, ..Default::default() })
}

pub async fn scan_kv(call: Call, request: fluss::ScanKv) -> Answer<fluss::ScanKvReply> {
    let (code, message, reply) = split(scan(&call, request).await);
    Ok(fluss::ScanKvReply { code, message, ..reply.unwrap_or_default() })
}
