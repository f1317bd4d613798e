//! A write's way to a bucket of this server: admitted against the memory budget, checked, and given a deadline.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use tabletd_core::rows::{self, CheckedAppend, CheckedWrite, Terms, WriteMode};

use super::changes::Wanted;
use super::hosted::{Address, Hosted, IfExpired, OVERHEAD_BYTES};
use crate::model::{BucketId, ErrorCode, FormatLevel, Offset, Original, Result, RowFormat, Table, bail, error};
use crate::record::{ChangeBatch, WriterSequence};
use crate::replica::{Acks, Content, Receipt, Request, Sequences, Write};
use crate::runtime::Permit;

pub enum Records {
    Kv {
        batch: Bytes,
        targets: Vec<Vec<u32>>,
        mode: WriteMode,
        /// See [`WriterSequence::digest`].
        digest: Option<u64>,
        terms: Option<Terms>,
    },
    /// One of Fluss's log batches, in Arrow unless a format is given.
    Log(Bytes, Option<RowFormat>),
}

impl Records {
    fn size_bytes(&self) -> usize {
        match self {
            Self::Kv { batch, terms: Some(terms), .. } => batch.len() + terms.conditions.len(),
            Self::Kv { batch, .. } | Self::Log(batch, _) => batch.len(),
        }
    }
}

/// How each batch of one request is written.
#[derive(Clone, Copy)]
pub(super) struct Manner {
    pub acks: Acks,
    pub sequences: Sequences,
    pub timeout: Duration,
}

pub(super) type Written = BoxFuture<'static, Result<Receipt>>;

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
        let (pool, size_bytes) = (&self.budget.writes, records.size_bytes() + OVERHEAD_BYTES);
        let share = self.writing.take(id.table, size_bytes);
        let mut permit =
            if share.is_modest { pool.try_acquire(size_bytes) } else { pool.try_acquire_in_bulk(size_bytes) }?;
        let is_conditional = matches!(records, Records::Kv { terms: Some(_), .. });
        if is_conditional {
            self.disks.dir.format_level().require(FormatLevel::SECOND, "a conditional write")?;
            if manner.acks != Acks::All {
                bail!(InvalidRequiredAcks, "a conditional write is answered only after its commit, so acks must be -1");
            }
        }
        if let Records::Kv { digest, .. } = &mut records {
            digest.take_if(|_| self.disks.dir.format_level() < FormatLevel::SECOND);
        }
        let content = check(records, &table, (partition, id), original.clone(), &mut permit);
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
        let writer = writer.map(|writer| {
            *writer = if id.table == table.id { *writer } else { writer.within(id.table) };
            *writer
        });
        let write = Write { content, acks: manner.acks, sequences: manner.sequences, permit };
        let (this, receipt) = (self.clone(), bucket.ask_admitted(Request::Write(Box::new(write)), admitted.clone()));
        Ok(Box::pin(async move {
            let _held = (admitted, share);
            let mut receipt: Receipt = this.by_deadline(manner.timeout, receipt).await?;
            if let Some(writer) = writer.filter(|_| is_conditional && receipt.outcomes.is_empty()) {
                receipt.outcomes = Box::pin(this.first_outcomes(id, receipt.offsets.start, original, writer)).await?;
            }
            Ok(receipt)
        }))
    }

    /// Of the batch that a conditional write repeats. If a partition took that before it retired, its own log has them.
    async fn first_outcomes(
        &self,
        id: BucketId,
        offset: Offset,
        original: Option<Original>,
        writer: WriterSequence,
    ) -> Result<Bytes> {
        let mut outcomes = self.logged_outcomes(id, offset).await?;
        if let Some(original) = original.filter(|_| outcomes.is_none()) {
            let retired = BucketId { partition: original.id, ..id };
            if let Some(offset) = self.offset_in_ended(retired, writer).await? {
                outcomes = self.logged_outcomes(retired, offset).await?;
            }
        }
        outcomes
            .ok_or_else(|| error!(OffsetOutOfRange, "the write was decided before, and its outcome is no longer kept"))
    }

    async fn logged_outcomes(&self, bucket: BucketId, offset: Offset) -> Result<Option<Bytes>> {
        let wanted = [Wanted { bucket, offset: Some(offset), max_bytes: 1 }];
        match self.fetch(&wanted, 1, Duration::ZERO).await?.remove(0) {
            Err(error) if error.code == ErrorCode::OffsetOutOfRange => Ok(None),
            fetched => Ok(fetched?.batches.first().and_then(ChangeBatch::outcomes)),
        }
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
        let mut found = self.lookup(address, keys.clone()).await?;
        loop {
            let (values, permit) = found;
            let missing =
                Vec::from_iter(keys.iter().zip(&values).filter(|(_, value)| value.is_empty()).map(|(key, _)| key));
            if missing.is_empty() {
                return Ok((values, permit));
            }
            let batch = rows::key_only_batch(&routes.table, routes.partition_names.get(&id.partition), &missing)?;
            let records =
                Records::Kv { batch, targets: Vec::new(), mode: WriteMode::IfAbsent, digest: None, terms: None };
            drop((values, permit));
            self.put(address, records, manner)?.await?;
            // A row whose time is in its key may have expired as it was made.
            found = self.lookup_visible(id, keys.clone(), IfExpired::Show).await?;
        }
    }
}

fn check(
    records: Records,
    table: &Table,
    (partition, bucket): (&str, BucketId),
    original: Option<Original>,
    permit: &mut Permit,
) -> Result<Content> {
    let with_digest = |writer: Option<WriterSequence>, digest| writer.map(|writer| WriterSequence { digest, ..writer });
    match records {
        Records::Log(..) if !table.is_log() => {
            bail!(InvalidTable, "table {} has a primary key, so it takes no appends", table.path)
        }
        Records::Log(batch, Some(format)) => {
            CheckedAppend::of_row_batch(table, (partition, bucket), (batch, format), permit).map(Content::Append)
        }
        Records::Log(batch, None) => {
            CheckedAppend::of_log_batch(table, partition, bucket, batch, permit).map(Content::Append)
        }
        Records::Kv { batch, digest, terms, .. } if table.is_log() => {
            terms.iter().try_for_each(|_| table.check_keyed())?;
            let append = CheckedAppend::of_rows(table, partition, bucket, batch)?;
            Ok(Content::Append(CheckedAppend { writer: with_digest(append.writer, digest), ..append }))
        }
        Records::Kv { batch, targets, mode, digest, terms } => {
            let mut write = CheckedWrite::new(table, partition, bucket, batch, targets, mode)?;
            if let Some(original) = original {
                write = write.for_original(original);
            }
            write.batch.writer = with_digest(write.batch.writer, digest);
            Ok(Content::Merge(if let Some(terms) = terms { write.on_terms(table, terms)? } else { write }))
        }
    }
}
