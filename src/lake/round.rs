//! One round of tiering: read each bucket's changelog from where the lake has it, write the rows,
//! commit them with their offsets, and tell the coordinator. A crash before the commit leaves only
//! unreferenced files. One after it is repaired by the next round, which reads the offsets back
//! from the lake.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use tabletd_core::tiering::{self, LogSpan, Step};

use super::{Committer, Lake, Slice};
use crate::client::{Coordinators, Router, TableClient, admin};
use crate::model::{
    BucketEpoch, BucketId, Ending, Error, Expiry, Lifecycle, Offset, PartitionId, Result, Table, TableId, TieringEpoch,
    bail,
};
use crate::proto::report_tiering_request::Mark;
use crate::proto::{self, ReportTieringRequest, coordinator_client::CoordinatorClient};
use crate::record::{Cursor, Op, widen_row};
use crate::wire;

/// A frozen partition's writers are waiting.
const PERIOD_WHILE_FROZEN: Duration = Duration::from_millis(500);
const LATE_WRITE_PAUSE: Duration = Duration::from_secs(3);
const PERIOD_MIN: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Round {
    pub lake: Arc<Lake>,
    pub coordinators: Arc<Coordinators>,
    pub router: Arc<Router>,
    pub table: TableId,
    pub epoch: TieringEpoch,
}

/// What follows a round.
pub struct Rest {
    /// From the start of this round to that of the next.
    pub period: Duration,
    /// How far the lake has each bucket of the historical partition.
    pub historical: Vec<(BucketId, Offset)>,
}

impl Round {
    /// Union reads find an expired partition's rows only in the lake, so writes to one do not wait for the period.
    pub async fn await_late_write(self, tiered: Vec<(BucketId, Offset)>) {
        while !tiered.is_empty() {
            tokio::time::sleep(LATE_WRITE_PAUSE).await;
            let Some(routes) = self.router.routes.table(tiered[0].0.table) else { return };
            let source = &TableClient::new(self.router.clone(), routes.table.clone());
            let has_grown = |(id, offset)| async move { source.log_span(id).await.is_ok_and(|log| log.end > offset) };
            if stream::iter(tiered.clone()).map(has_grown).buffer_unordered(64).any(std::future::ready).await {
                return;
            }
        }
        std::future::pending().await
    }

    pub async fn run(self) -> Result<Rest> {
        let outcome = self.tier().await;
        if let Err(error) = &outcome {
            let trouble = error.message[..error.message.floor_char_boundary(500)].into();
            let _ = self.report(ReportTieringRequest { trouble, ..Default::default() }).await;
        }
        outcome
    }

    async fn report(&self, report: ReportTieringRequest) -> Result<()> {
        let report = &ReportTieringRequest { table_id: self.table, epoch: self.epoch.0, ..report };
        let call = |channel| async move { CoordinatorClient::new(channel).report_tiering(report.clone()).await };
        self.coordinators.call(Duration::from_secs(5), call).await.map(drop)
    }

    async fn tier(&self) -> Result<Rest> {
        let request = proto::DescribeTableRequest { table_id: self.table, ..Default::default() };
        let described = admin!(self.router, describe_table, request).await?;
        let (table, lake) =
            (Arc::new(Table::try_from(described.table.unwrap_or_default())?), described.lake.unwrap_or_default());
        let Expiry { frozen, mut dropped, retired, ended, departed, .. } = described.expiry.unwrap_or_default().into();
        let names: BTreeMap<PartitionId, String> = described.partitions.into_iter().map(|p| (p.id, p.name)).collect();
        // A lake that is off is tiered only for its frozen partitions. It is cleared only where rows would mix.
        dropped.retain(|_, name| table.options.lake || names.values().any(|live| live == name));
        let buckets: Vec<(BucketId, Lifecycle)> = described
            .buckets
            .into_iter()
            .map(|state| (wire::bucket_id(state.bucket), state.lifecycle.unwrap_or_default().into()))
            .collect();

        let mut committer = self.lake.committer(table.clone(), self.epoch).await?;
        committer.keep_snapshots_for(Duration::from_millis(lake.restorable_ms));
        let (before, source) = (committer.position().clone(), TableClient::new(self.router.clone(), table.clone()));
        if before.snapshot < lake.snapshot {
            bail!(Storage, "the lake table {} has lost snapshot {}; put its files back", lake.path, lake.snapshot);
        }
        for (id, name) in names.iter().filter(|_| !table.is_log()) {
            committer.size_partition(name, table.bucket_count(*id));
        }
        let mut copier = Copier {
            lake: &self.lake,
            source: source.clone(),
            committer,
            rows: Vec::new(),
            epochs: before.epochs.clone(),
        };
        // The commit that brought a new partition of that name has cleared the old one.
        let has_successor =
            |id: &PartitionId, name: &String| before.partitions.iter().any(|(new, own)| new > id && own == name);
        for (_, name) in dropped.iter().filter(|(id, name)| !has_successor(id, name)) {
            if table.is_log() {
                copier.committer.remove_files(name);
                continue;
            }
            for bucket in 0..copier.committer.buckets_to_clear(name) {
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
                    if tiering::is_news(&lifecycle, offset) {
                        marks.push(Mark { bucket: Some(id.into()), offset, retier: lifecycle.retier.0 });
                    }
                }
                Err(error) => {
                    offsets.extend(known.map(|offset| (id, offset)));
                    unreached = Some(error);
                }
            }
        }

        let historical = buckets.iter().filter(|(_, lifecycle)| lifecycle.historical);
        let historical = historical.filter_map(|(id, _)| Some((*id, *offsets.get(id)?))).collect();
        // If one of these is undropped, the lake has its rows already.
        let retired = HashSet::<_>::from_iter(retired.into_values());
        let may_return = |id: &PartitionId| {
            let is_kept = ended.contains_key(id) || departed.get(id).is_some_and(|gone| gone.how == Ending::Dropped);
            table.is_log() && retired.contains(id) && is_kept
        };
        offsets.extend(before.offsets.iter().filter(|(id, _)| may_return(&id.partition)));
        let (mut committer, mut epochs) = (copier.committer, copier.epochs);
        epochs.retain(|id, _| offsets.contains_key(id));
        // A commit also keeps a replaced committer from landing the rows of a partition that was dropped since.
        // The first makes the lake a table that can be read, even if there is no bucket yet.
        let changed = !dropped.is_empty()
            || before.snapshot == 0
            || (&offsets, &names, &epochs) != (&before.offsets, &before.partitions, &before.epochs)
            || buckets.iter().any(|(_, l)| l.retier != BucketEpoch::ZERO);
        if changed {
            committer.note_epochs(epochs);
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
        unreached.map_or(Ok(Rest { period, historical }), Err)
    }
}

struct Copier<'a> {
    lake: &'a Lake,
    source: TableClient,
    committer: Committer,
    /// Whether each is deleted, and the row in the present schema.
    rows: Vec<(bool, Bytes)>,
    /// See `Position::epochs`.
    epochs: BTreeMap<BucketId, u64>,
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
        let (epoch_starts, lost) = (&log.epoch_starts, wire::lost_offsets(&log.lost));
        let log = LogSpan { start: log.log_start, high_watermark: log.high_watermark, lost };
        if self.source.table.is_log() {
            let from = tiering::next_append(known.zip(self.epochs.get(&id).copied()), epoch_starts, &log);
            return self.copy_appends(id, name, from..log.high_watermark).await;
        }
        let mut reached = 0;
        for step in tiering::plan(&lifecycle, known, &log) {
            match step {
                Step::Changes(offsets) => reached = self.copy_log(id, name, offsets).await?,
                Step::Clear => self.clear(name, id.bucket).await?,
                Step::Rows { then_changes_from } => {
                    self.copy_rows(id, name).await?;
                    let end = self.source.log_span(id).await?.end;
                    reached = self.copy_log(id, name, then_changes_from..end).await?;
                }
            }
        }
        Ok(reached)
    }

    async fn copy_appends(
        &mut self,
        id: BucketId,
        name: &str,
        Range { mut start, end }: Range<Offset>,
    ) -> Result<Offset> {
        let table = self.source.table.clone();
        while start < end {
            for batch in self.source.encoded_changes(id, start).await? {
                let header = &batch.header;
                if !header.is_placeholder {
                    let push = |_, row: &[u8]| self.push(false, header.schema_id, Bytes::copy_from_slice(row));
                    batch.each_row(table.columns_at(header.schema_id)?, push)?;
                }
                self.flush(name, id.bucket).await?;
                self.epochs.insert(id, header.leader_epoch.0);
                start = header.end_offset();
            }
        }
        Ok(start)
    }

    async fn copy_rows(&mut self, id: BucketId, name: &str) -> Result<()> {
        let mut request = proto::ScanKvRequest {
            bucket: Some(id.into()),
            even_if_sealed: true,
            with_expired: true,
            ..Default::default()
        };
        loop {
            let page = self.source.scan_kv(&request).await?;
            page.values.iter().try_for_each(|value| self.push_value(false, value))?;
            self.flush(name, id.bucket).await?;
            request.after = page.resume_after;
            if request.after.is_empty() {
                return Ok(());
            }
        }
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
                .lake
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
