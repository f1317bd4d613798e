//! One round of tiering: read each bucket's changelog from where the lake has it, write the rows,
//! commit them with their offsets, and tell the coordinator. A crash before the commit leaves only
//! unreferenced files. One after it is repaired by the next round, which reads the offsets back
//! from the lake.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};

use crate::actors::Host;
use crate::client::{Router, TableClient, admin};
use crate::lake::{Committer, Slice};
use crate::model::{BucketId, Epoch, Error, Expiry, Lifecycle, Offset, PartitionId, Result, Table, TableId, bail};
use crate::proto::report_tiering_request::Mark;
use crate::proto::{self, ReportTieringRequest, coordinator_client::CoordinatorClient};
use crate::record::{Cursor, Op, widen_row};
use crate::wire;

/// A frozen partition's writers are waiting.
const PERIOD_WHILE_FROZEN: Duration = Duration::from_millis(500);
const PERIOD_MIN: Duration = Duration::from_millis(100);

pub(super) struct Round {
    pub host: Arc<Host>,
    pub router: Arc<Router>,
    pub table: TableId,
    pub epoch: Epoch,
}

impl Round {
    /// Gives the time from the start of this round to that of the next.
    pub async fn run(self) -> Result<Duration> {
        let outcome = self.tier().await;
        if let Err(error) = &outcome {
            let trouble = error.message[..error.message.floor_char_boundary(500)].into();
            let _ = self.report(ReportTieringRequest { trouble, ..Default::default() }).await;
        }
        outcome
    }

    async fn report(&self, report: ReportTieringRequest) -> Result<()> {
        let report = &ReportTieringRequest { table_id: self.table, epoch: self.epoch, ..report };
        let call = |channel| async move { CoordinatorClient::new(channel).report_tiering(report.clone()).await };
        self.host.coordinators.call(Duration::from_secs(5), call).await.map(drop)
    }

    async fn tier(&self) -> Result<Duration> {
        let request = proto::DescribeTableRequest { table_id: self.table, ..Default::default() };
        let described = admin!(self.router, describe_table, request).await?;
        let (table, lake) =
            (Arc::new(Table::try_from(described.table.unwrap_or_default())?), described.lake.unwrap_or_default());
        let Expiry { frozen, mut dropped, .. } = described.expiry.unwrap_or_default().into();
        let names: BTreeMap<PartitionId, String> = described.partitions.into_iter().map(|p| (p.id, p.name)).collect();
        // A lake that is off is tiered only for its frozen partitions. It is cleared only where rows would mix.
        dropped.retain(|_, name| table.options.lake || names.values().any(|live| live == name));
        let buckets: Vec<(BucketId, Lifecycle)> = described
            .buckets
            .into_iter()
            .map(|state| (wire::bucket_id(state.bucket), state.lifecycle.unwrap_or_default().into()))
            .collect();

        let committer = self.host.lake.store.committer(table.clone(), self.epoch).await?;
        let (before, source) = (committer.position().clone(), TableClient::new(self.router.clone(), table.clone()));
        if before.snapshot < lake.snapshot {
            bail!(Storage, "the lake table {} has lost snapshot {}; put its files back", lake.path, lake.snapshot);
        }
        let mut copier = Copier { host: &self.host, source: source.clone(), committer, rows: Vec::new() };
        // The commit that brought a new partition of that name has cleared the old one.
        let has_successor =
            |id: &PartitionId, name: &String| before.partitions.iter().any(|(new, own)| new > id && own == name);
        for (_, name) in dropped.iter().filter(|(id, name)| !has_successor(id, name)) {
            for bucket in 0..table.descriptor.bucket_count {
                copier.clear(name, bucket).await?;
            }
        }
        let logs = Vec::from_iter(buckets.iter().map(|(id, _)| source.offsets(*id, None)));
        let logs: Vec<_> = stream::iter(logs).buffered(256).collect().await;
        // A bucket without a leader does not keep the others out of the lake.
        let (mut offsets, mut marks, mut unreached) = (BTreeMap::new(), Vec::new(), None::<Error>);
        for (&(id, lifecycle), log) in buckets.iter().zip(logs) {
            let known = before.offsets.get(&id).copied();
            let name = names.get(&id.partition).map_or("", String::as_str);
            match log {
                Ok(log) => {
                    let offset = copier.copy(id, name, lifecycle, known, &log).await?;
                    offsets.insert(id, offset);
                    if offset != lifecycle.tiered_offset || lifecycle.retier != 0 {
                        marks.push(Mark { bucket: Some(id.into()), offset, retier: lifecycle.retier });
                    }
                }
                Err(error) => {
                    offsets.extend(known.map(|offset| (id, offset)));
                    unreached = Some(error);
                }
            }
        }

        let mut committer = copier.committer;
        // A commit also keeps a replaced committer from landing the rows of a partition that was dropped since.
        // The first makes the lake a table that can be read, even if there is no bucket yet.
        let changed = !dropped.is_empty()
            || before.snapshot == 0
            || (&offsets, &names) != (&before.offsets, &before.partitions)
            || buckets.iter().any(|(_, l)| l.retier != 0);
        if changed {
            committer.commit(offsets, names).await?;
        }
        let report = ReportTieringRequest {
            lake_snapshot: committer.position().snapshot,
            marks,
            cleared_partitions: dropped.into_keys().collect(),
            ..Default::default()
        };
        let is_news = report != ReportTieringRequest { lake_snapshot: lake.snapshot, ..Default::default() };
        if is_news || (!lake.trouble.is_empty() && unreached.is_none()) {
            self.report(report).await?;
        }
        if changed || committer.needs_repair() {
            committer.tidy().await?;
        }
        let period = if frozen.is_empty() { table.options.freshness.max(PERIOD_MIN) } else { PERIOD_WHILE_FROZEN };
        unreached.map_or(Ok(period), Err)
    }
}

struct Copier<'a> {
    host: &'a Host,
    source: TableClient,
    committer: Committer,
    /// Whether each is deleted, and the row in the present schema.
    rows: Vec<(bool, Bytes)>,
}

impl Copier<'_> {
    /// Gives the offset up to which the lake will have the bucket. `known` is how far it has had it.
    async fn copy(
        &mut self,
        id: BucketId,
        name: &str,
        lifecycle: Lifecycle,
        known: Option<Offset>,
        log: &proto::ListOffsetsResponse,
    ) -> Result<Offset> {
        // After a loss, the lake's offset may be one in another history.
        let from = known.filter(|_| lifecycle.retier == 0).unwrap_or(0);
        let whole_from = log.lost.last().map_or(log.log_start, |lost| lost.end);
        if lifecycle.historical || from >= whole_from {
            return self.copy_retained(id, name, from, log).await;
        }
        // The log lacks changes, so the rows are scanned. They are read at different moments, and become
        // exact once the changes from before the first until after the last are laid over them.
        match known {
            None => {}
            // Only their absence shows which rows were deleted meanwhile.
            Some(known) if known < log.log_start || (lifecycle.untended && log.log_start > 0) => {
                self.clear(name, id.bucket).await?
            }
            // The lake has met every delete that has been trimmed, but perhaps none that the log still has.
            Some(_) => _ = self.copy_retained(id, name, from, log).await?,
        }
        let mut request = proto::ScanKvRequest { bucket: Some(id.into()), even_if_sealed: true, ..Default::default() };
        loop {
            let page = self.source.scan_kv(&request).await?;
            page.values.iter().try_for_each(|value| self.push_value(false, value))?;
            self.flush(name, id.bucket).await?;
            request.after = page.resume_after;
            if request.after.is_empty() {
                break;
            }
        }
        let end = self.source.log_span(id).await?.end;
        self.copy_log(id, name, log.high_watermark..end).await
    }

    /// Copies whatever the log still has from `from` on.
    async fn copy_retained(
        &mut self,
        id: BucketId,
        name: &str,
        mut from: Offset,
        log: &proto::ListOffsetsResponse,
    ) -> Result<Offset> {
        from = from.max(log.log_start);
        for lost in &log.lost {
            from = self.copy_log(id, name, from..lost.start).await?.max(lost.end);
        }
        self.copy_log(id, name, from..log.high_watermark).await
    }

    async fn copy_log(&mut self, id: BucketId, name: &str, Range { mut start, end }: Range<Offset>) -> Result<Offset> {
        while start < end {
            // A key is in one partition, so only the order within each matters.
            let mut partitions = HashMap::<String, Vec<_>>::new();
            for batch in self.source.encoded_changes(id, start).await? {
                for record in batch.records() {
                    let record = record?;
                    if record.op != Op::UpdateBefore {
                        self.push(record.op == Op::Delete, batch.header.schema_id, batch.bytes.slice_ref(record.row))?;
                    }
                }
                partitions.entry(batch.original_partition().unwrap_or(name).into()).or_default().append(&mut self.rows);
                start = batch.header.end_offset();
            }
            for (name, rows) in partitions {
                self.rows = rows;
                self.flush(&name, id.bucket).await?;
            }
        }
        Ok(start)
    }

    /// Deletes what the last commit holds of one bucket.
    async fn clear(&mut self, partition: &str, bucket: u32) -> Result<()> {
        let (table, at_least, mut after) =
            (self.source.table.clone(), self.committer.position().snapshot, Bytes::new());
        loop {
            let page = self
                .host
                .lake
                .store
                .page(Slice { table: &table, at_least, partition, bucket }, &[], &after, usize::MAX, 1 << 20)
                .await?;
            let Some((last, _)) = page.last() else { return Ok(()) };
            after = last.clone();
            page.iter().try_for_each(|(_, value)| self.push_value(true, value))?;
            self.flush(partition, bucket).await?;
        }
    }

    fn push_value(&mut self, deleted: bool, value: &Bytes) -> Result<()> {
        self.push(deleted, u16::from_le_bytes(Cursor::new(value).array()?), value.slice(2..))
    }

    fn push(&mut self, deleted: bool, schema_id: u16, mut row: Bytes) -> Result<()> {
        let table = &self.source.table;
        if schema_id != table.schema_id {
            let mut wide = Vec::new();
            widen_row(&row, table.columns_at(schema_id)?.len(), table.columns().len(), &mut wide);
            row = wide.into();
        }
        self.rows.push((deleted, row));
        Ok(())
    }

    async fn flush(&mut self, partition: &str, bucket: u32) -> Result<()> {
        let rows = std::mem::take(&mut self.rows);
        let rows: Vec<_> = rows.iter().map(|(deleted, row)| (*deleted, &row[..])).collect();
        if rows.is_empty() { Ok(()) } else { self.committer.write(partition, bucket, &rows).await }
    }
}
