//! Finds the expired rows of the buckets that this server leads, and has their deletes logged. A bucket judges each
//! row again in its line of writes, so one that has been renewed meanwhile stays.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tabletd_core::Fault;
use tabletd_core::rows::{CheckedWrite, Lifetime, WriteMode};

use super::hosted::{Hosted, PAGE_BYTES, READ_TIMEOUT};
use crate::actors::messages::BucketAddress;
use crate::kv::TabletReader;
use crate::model::{BucketId, Offset, Result, Stage, Table, error};
use crate::record::{Cells, KvBatchBuilder, KvRecord};
use crate::replica::{Acks, Content, IfSealed, Input, Inspection, Read, Receipt, Request, RowsView, Sequences, Write};
use crate::runtime::clock::confirmed_ms;
use crate::store::OnDisk;

const SHORTEST_REST: Duration = Duration::from_secs(1);
/// A pass reads the whole bucket, so it rests this many times as long as it read, up to a tenth of a row's life.
const REST_FACTOR: u32 = 100;
/// So that a bucket that takes no writes does not hold the others up.
const FAILED_REST_FACTOR: u32 = 10;
const FAILED_REST_MAX: Duration = Duration::from_secs(600);

/// What a bucket's last pass found.
struct Pass {
    /// How far the rows were as it began.
    offset: Offset,
    rests_until: Instant,
    /// Of the rows that it left.
    first_expiry: Option<Instant>,
}

impl Pass {
    fn is_current(&self, offset: Offset) -> bool {
        let now = Instant::now();
        now < self.rests_until || (offset == self.offset && self.first_expiry.is_none_or(|expiry| now < expiry))
    }
}

#[derive(Default)]
struct Sifted {
    expired: Vec<Bytes>,
    least_left_ms: Option<i64>,
    /// `None` at the end.
    last_key: Option<Bytes>,
}

pub async fn keep_sweeping(hosted: Arc<Hosted>) {
    let mut passes = HashMap::new();
    loop {
        tokio::time::sleep(SHORTEST_REST).await;
        let expiring = hosted.registry.each(|id, listing| listing.table.as_ref()?.options.row_ttl.map(|_| id));
        let mut earlier = std::mem::take(&mut passes);
        for id in expiring.into_iter().flatten().filter(|_| confirmed_ms().is_some()) {
            let began = Instant::now();
            match sweep_if_due(&hosted, id, earlier.remove(&id)).await {
                Ok(pass) => passes.extend(pass.map(|pass| (id, pass))),
                Err(error) => {
                    tracing::debug!(bucket = %id, "its expired rows stay for now: {error}");
                    let again = Instant::now() + (began.elapsed() * FAILED_REST_FACTOR).min(FAILED_REST_MAX);
                    passes.insert(id, Pass { offset: 0, rests_until: again, first_expiry: Some(again) });
                }
            }
        }
    }
}

/// `None` unless this server leads the bucket.
async fn sweep_if_due(hosted: &Hosted, id: BucketId, last: Option<Pass>) -> Result<Option<Pass>> {
    let bucket = hosted.replica(id)?;
    let Inspection::<OnDisk> { order, log, .. } =
        hosted.by_deadline(READ_TIMEOUT, bucket.ask(Request::Inspect)).await?;
    if order.leader != Some(hosted.membership.id()) || order.lifecycle.stage != Stage::Open {
        return Ok(None);
    }
    if last.as_ref().is_some_and(|last| last.is_current(log.end)) {
        return Ok(last);
    }
    let view = bucket.ask(Request::Read(Read::Rows(IfSealed::Refuse)));
    let RowsView::<OnDisk> { reader: rows, applied, opening, .. } = hosted.by_deadline(READ_TIMEOUT, view).await?;
    let (mut after, mut reading, mut first_expiry) = (Bytes::new(), Duration::ZERO, None);
    loop {
        let (_, table) = hosted.registry.with_table(id).ok_or_else(|| error!(Unavailable, "the replica has gone"))?;
        let Some((ttl, lifetime)) = table.options.row_ttl.zip(Lifetime::at(&table, confirmed_ms)) else {
            return Ok(None);
        };
        let (began, rows, _permit) = (Instant::now(), rows.clone(), hosted.budget.reads.charge(PAGE_BYTES));
        let sifted = hosted.disks.scanners.run(move || sift(&rows, &after, &lifetime)).await;
        if let Some(fault) = sifted.as_ref().err().filter(|fault| fault.is_grave()) {
            bucket.tell(Input::Fault(opening, fault.clone()));
        }
        let Sifted { expired, least_left_ms, last_key } = sifted?;
        reading += began.elapsed();
        let expiry = least_left_ms.and_then(|left_ms| began.checked_add(Duration::from_millis(left_ms as u64)));
        first_expiry = first_expiry.into_iter().chain(expiry).min();
        if !expired.is_empty() {
            log_deletes(hosted, (&bucket, id), &table, &expired).await?;
        }
        let Some(last_key) = last_key else {
            let rests_until = Instant::now() + (REST_FACTOR * reading).min(ttl.duration / 10).max(reading);
            return Ok(Some(Pass { offset: applied.offset, rests_until, first_expiry }));
        };
        after = last_key;
    }
}

fn sift(rows: &TabletReader, after: &[u8], lifetime: &Lifetime) -> Result<Sifted, Fault> {
    let (mut sifted, mut cells) = (Sifted::default(), Cells::default());
    for (key, stored) in rows.entries(&[], after, PAGE_BYTES)? {
        match lifetime.stored_left_ms(&stored, &mut cells)? {
            Some(..0) => sifted.expired.push(key.clone()),
            left_ms => sifted.least_left_ms = sifted.least_left_ms.into_iter().chain(left_ms).min(),
        }
        sifted.last_key = Some(key);
    }
    Ok(sifted)
}

async fn log_deletes(
    hosted: &Hosted,
    (bucket, id): (&BucketAddress, BucketId),
    table: &Table,
    keys: &[Bytes],
) -> Result<()> {
    let mut batch = KvBatchBuilder::default();
    keys.iter().for_each(|key| batch.push(KvRecord { key, row: None }));
    let batch = batch.finish(table.schema_id, None);
    let permit = hosted.budget.writes.charge(batch.len());
    // A delete has no row whose partition could be checked.
    let content = Content::Merge(CheckedWrite::new(table, "", id, batch, Vec::new(), WriteMode::Expire)?);
    let write = Write { content, acks: Acks::All, sequences: Sequences::Sparse, permit };
    hosted.by_deadline(READ_TIMEOUT, bucket.ask::<Receipt>(Request::Write(Box::new(write)))).await.map(drop)
}
