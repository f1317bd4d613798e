//! A write's way to a bucket of this server: admitted against the memory budget, checked, and given a deadline.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use tabletd_core::rows::{self, CheckedAppend, CheckedWrite, WriteMode};

use super::hosted::{Address, Hosted, OVERHEAD_BYTES};
use crate::model::{ErrorCode, FormatLevel, Offset, Original, Result, Table, bail};
use crate::record::WriterSequence;
use crate::replica::{Acks, Content, Request, Sequences, Write};
use crate::runtime::Permit;

pub enum Records {
    Kv {
        batch: Bytes,
        targets: Vec<Vec<u32>>,
        mode: WriteMode,
        /// See [`WriterSequence::digest`].
        digest: Option<u64>,
    },
    /// One of Fluss's log batches.
    Log(Bytes),
}

/// How each batch of one request is written.
#[derive(Clone, Copy)]
pub(super) struct Manner {
    pub acks: Acks,
    pub sequences: Sequences,
    pub timeout: Duration,
}

pub(super) type Written = BoxFuture<'static, Result<Range<Offset>>>;

impl Hosted {
    /// The write is in the bucket's mailbox when this returns, so calls keep their order.
    pub(super) fn put(self: &Arc<Self>, address: &Address, mut records: Records, manner: Manner) -> Result<Written> {
        let (id, original) =
            self.resolve(address)?.map_or((address.bucket, None), |(place, original)| (place.bucket, Some(original)));
        let (bucket, table) =
            self.find(id).and_then(|(bucket, table)| Some((bucket, table?))).ok_or_else(|| self.not_here(id))?;
        let admitted = original.as_ref().map(|_| self.lakes.admit().map(Arc::new)).transpose()?;
        let routes = self.membership.routes.table(id.table);
        let partition = match &original {
            Some(original) => &original.name,
            None if id.partition == 0 => "",
            None => routes
                .as_ref()
                .and_then(|routes| routes.partition_names.get(&id.partition))
                .ok_or_else(|| self.not_here(id))?,
        };
        let (Records::Kv { batch, .. } | Records::Log(batch)) = &records;
        let (pool, size_bytes) = (&self.budget.writes, batch.len() + OVERHEAD_BYTES);
        let share = self.writing.take(id.table, size_bytes);
        let mut permit =
            if share.is_modest { pool.try_acquire(size_bytes) } else { pool.try_acquire_in_bulk(size_bytes) }?;
        if let Records::Kv { digest, .. } = &mut records {
            digest.take_if(|_| self.disks.dir.format_level() < FormatLevel::SECOND);
        }
        let content = check(records, &table, (partition, id.bucket), original.clone(), &mut permit);
        // The routes can hear of an added column before the bucket does.
        let is_late = routes.as_ref().is_some_and(|routes| routes.table.schema_id > table.schema_id);
        let mut content =
            content.map_err(|e| if is_late { e.with_code(ErrorCode::UnknownTableOrBucket) } else { e })?;
        // A writer begins its sequences anew under each id of the table.
        let writer = match &mut content {
            Content::Merge(merge) => merge.batch.writer.as_mut(),
            Content::Append(append) => append.writer.as_mut(),
            Content::Adopt(..) => None,
        };
        writer.filter(|_| id.table != table.id).into_iter().for_each(|writer| *writer = writer.within(id.table));
        let write = Write { content, acks: manner.acks, sequences: manner.sequences, permit };
        let (this, offsets) = (self.clone(), bucket.ask_admitted(Request::Write(Box::new(write)), admitted.clone()));
        Ok(Box::pin(async move {
            let _held = (admitted, share);
            this.by_deadline(manner.timeout, offsets).await
        }))
    }

    /// Gives each key that has no row one with nothing but the key, and any auto-increment value.
    pub(super) async fn lookup_or_insert(
        self: &Arc<Self>,
        address: &Address,
        keys: Vec<Bytes>,
        timeout: Duration,
    ) -> Result<(Vec<Bytes>, Permit)> {
        let id = address.bucket;
        if self.is_historical(address) {
            bail!(InvalidPartition, "a lookup in an expired partition cannot insert missing rows");
        }
        let routes = self.membership.routes.table(id.table).ok_or_else(|| self.not_here(id))?;
        // A row can be read back only once it is committed.
        let manner = Manner { acks: Acks::All, sequences: Sequences::Consecutive, timeout };
        loop {
            let (values, permit) = self.lookup(address, keys.clone()).await?;
            let missing =
                Vec::from_iter(keys.iter().zip(&values).filter(|(_, value)| value.is_empty()).map(|(key, _)| key));
            if missing.is_empty() {
                return Ok((values, permit));
            }
            let batch = rows::key_only_batch(&routes.table, routes.partition_names.get(&id.partition), &missing)?;
            let records = Records::Kv { batch, targets: Vec::new(), mode: WriteMode::IfAbsent, digest: None };
            self.put(address, records, manner)?.await?;
        }
    }
}

fn check(
    records: Records,
    table: &Table,
    (partition, bucket): (&str, u32),
    original: Option<Original>,
    permit: &mut Permit,
) -> Result<Content> {
    let with_digest = |writer: Option<WriterSequence>, digest| writer.map(|writer| WriterSequence { digest, ..writer });
    match records {
        Records::Log(_) if !table.is_log() => {
            bail!(InvalidTable, "table {} has a primary key, so it takes no appends", table.path)
        }
        Records::Log(batch) => {
            CheckedAppend::of_log_batch(table, partition, bucket, batch, permit).map(Content::Append)
        }
        Records::Kv { batch, digest, .. } if table.is_log() => {
            let append = CheckedAppend::of_rows(table, partition, bucket, batch)?;
            Ok(Content::Append(CheckedAppend { writer: with_digest(append.writer, digest), ..append }))
        }
        Records::Kv { batch, targets, mode, digest } => {
            let mut write = CheckedWrite::new(table, partition, bucket, batch, targets, mode)?;
            if let Some(original) = original {
                write = write.for_original(original);
            }
            write.batch.writer = with_digest(write.batch.writer, digest);
            Ok(Content::Merge(write))
        }
    }
}
