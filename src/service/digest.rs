//! Sums a replica up, so that it can be compared with its peers and its rows with its changelog.
//!
//! The digest of rows is the sum of their hashes. A changelog with before-images says what each change
//! adds to that sum and takes from it, so the sum can be carried to any offset without holding a row.

use std::num::Wrapping;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use sha2::{Digest as _, Sha256};
use tabletd_core::Fault;
use tabletd_core::rows::{RowOps, Stamp};

use super::hosted::{Hosted, PAGE_BYTES};
use crate::kv::{Tablet, snapshot};
use crate::model::{BucketId, Offset, Result, Table, bail, error};
use crate::record::{Cursor, Op, widen_row};
use crate::replica::{Inspection, LogView, Request};
use crate::store::OnDisk;

type Sum = Wrapping<u64>;

pub struct Digest {
    pub log_start: Offset,
    pub log: u64,
    pub rows: Option<u64>,
    pub changelog: Option<u64>,
}

fn hash(parts: &[&[u8]]) -> Sum {
    let digest = parts.iter().fold(Sha256::new(), |digest, part| digest.chain_update(part)).finalize();
    Wrapping(u64::from_le_bytes(*digest.first_chunk().expect("it has 32 bytes")))
}

/// A row hashes the same in every schema.
fn hash_row(table: &Table, key: &[u8], schema_id: u16, row: &[u8]) -> Result<Sum> {
    let mut wide = Vec::new();
    widen_row(row, table.columns_at(schema_id)?.len(), table.columns().len(), &mut wide);
    Ok(hash(&[key, &wide]))
}

fn sum_rows(table: &Table, tablet: &Tablet) -> Result<(Offset, Sum), Fault> {
    let (mut sum, mut after) = (Wrapping(0), Bytes::new());
    loop {
        let entries = tablet.reader().entries(&[], &after, PAGE_BYTES)?;
        let Some((last, _)) = entries.last() else { return Ok((tablet.applied().offset, sum)) };
        after = last.clone();
        for (key, value) in &entries {
            let mut value = Cursor::new(Stamp::of(table).split(value).0);
            sum += hash_row(table, key, u16::from_le_bytes(value.array()?), value.rest)?;
        }
    }
}

impl Hosted {
    pub async fn digest(&self, id: BucketId, span: Range<Offset>) -> Result<Digest> {
        let _permit = self.budget.reads.reserve(2 * PAGE_BYTES).await?;
        let table = self
            .membership
            .routes
            .table(id.table)
            .ok_or_else(|| error!(UnknownTableOrBucket, "the table is not known here"))?
            .table
            .clone();
        let Inspection::<OnDisk> { order, log, rows, opening } = self.bucket(id)?.ask(Request::Inspect).await?;
        let mut digest = Digest { log_start: log.start, log: 0, rows: None, changelog: None };
        if span.end == 0 {
            return Ok(digest);
        }
        if log.end < span.end {
            bail!(Unavailable, "server {} has committed only up to offset {}", self.membership.id(), log.end);
        }
        digest.log = self.sum_log(id, &table, span.clone()).await?.0.0;
        let Some(rows) = rows.filter(|_| table.options.full_image && !order.lifecycle.historical) else {
            return Ok(digest);
        };
        let (disks, own) = (self.disks.clone(), table.clone());
        let copy = move || {
            let (copy, _) = disks.copy_rows(&rows)?;
            drop(rows);
            sum_rows(&own, &disks.open_copy(&copy)?)
        };
        digest.rows = Some(self.carry(id, &table, self.offload(id, opening, copy).await?, span.end).await?.0);
        let base = match order.snapshots.last() {
            _ if log.start == 0 => (0, Wrapping(0)),
            Some(newest) if order.leader == Some(self.membership.id()) && newest.offset >= log.start => {
                let (disks, files, own) = (self.disks.clone(), self.disks.scratch()?, table.clone());
                let manifest = snapshot::manifest(&self.remote, self.stored(id)?, newest).await?;
                snapshot::download(&self.remote, &manifest, files.path()).await?;
                self.disks
                    .scanners
                    .run(move || sum_rows(&own, &Tablet::open_read_only(&disks.engine, files.path())?))
                    .await?
            }
            _ => return Ok(digest),
        };
        digest.changelog = Some(self.carry(id, &table, base, span.end).await?.0);
        Ok(digest)
    }

    /// Takes the digest of rows from one offset to another, in either direction.
    async fn carry(&self, id: BucketId, table: &Arc<Table>, (from, sum): (Offset, Sum), to: Offset) -> Result<Sum> {
        let change = self.sum_log(id, table, from.min(to)..from.max(to)).await?.1;
        Ok(if from <= to { sum + change } else { sum - change })
    }

    /// The digest of the batches, and what they do to that of the rows.
    async fn sum_log(&self, id: BucketId, table: &Arc<Table>, mut span: Range<Offset>) -> Result<(Sum, Sum)> {
        let (mut batches, mut change) = (Wrapping(0), Wrapping(0));
        while !span.is_empty() {
            let LogView::<OnDisk> { read, opening, .. } =
                self.bucket(id)?.ask(Request::InspectLog(span.clone())).await?;
            let read = read.ok_or_else(|| error!(Unavailable, "the log has been cut"))?;
            let table = table.clone();
            let sum = move || {
                let mut end = None;
                for batch in read.run(PAGE_BYTES)? {
                    (batches, end) = (batches + hash(&[&batch.bytes]), Some(batch.header.end_offset()));
                    for record in batch.records() {
                        let record = record?;
                        let row = hash_row(&table, record.key, batch.header.schema_id, record.row)?;
                        change += if matches!(record.op, Op::UpdateBefore | Op::Delete) { -row } else { row };
                    }
                }
                Ok((batches, change, end.ok_or_else(|| error!(InvalidRequest, "an offset lies inside a batch"))?))
            };
            (batches, change, span.start) = self.offload_log(id, opening, sum).await?;
        }
        Ok((batches, change))
    }
}
