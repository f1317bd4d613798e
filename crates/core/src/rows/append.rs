//! Checks an append to a log table before it reaches the bucket.

use bytes::Bytes;

use super::Permit;
use super::write::RowChecker;
use crate::model::{BucketId, Result, RowFormat, Table, bail};
use crate::record::log_batch::{self, Produced};
use crate::record::{ChangeBatchBuilder, KvBatch, Op, WriterSequence, arrow, row_log_batch};

/// A batch that only lacks its place in the log.
pub struct CheckedAppend {
    pub changes: ChangeBatchBuilder,
    pub schema_id: u16,
    pub writer: Option<WriterSequence>,
}

impl CheckedAppend {
    /// From a KV batch whose keys are empty.
    pub fn of_rows(table: &Table, partition: &str, bucket: BucketId, records: Bytes) -> Result<Self> {
        let batch = KvBatch::parse(records)?;
        let mut checker = RowChecker::new(table, batch.schema_id, partition, bucket)?;
        let mut changes = ChangeBatchBuilder::with_capacity(batch.size_bytes());
        for (index, record) in batch.records().enumerate() {
            let Some(row) = record.row.filter(|_| record.key.is_empty()) else {
                bail!(NoPrimaryKey, "table {} has no primary key, so rows can only be appended", table.path);
            };
            checker.check(row).map_err(|e| e.context(format_args!("record {}", index + 1)))?;
            changes.push(Op::Append, &[], row);
        }
        if batch.count == 0 {
            bail!(InvalidRecord, "the batch has no rows");
        }
        Ok(Self { changes, schema_id: batch.schema_id, writer: batch.writer })
    }

    /// From one of Fluss's log batches that has rows instead of Arrow.
    pub fn of_row_batch(
        table: &Table,
        (partition, bucket): (&str, BucketId),
        (records, format): (Bytes, RowFormat),
        permit: &mut impl Permit,
    ) -> Result<Self> {
        let size_bytes = records.len();
        permit.try_resize(3 * size_bytes)?;
        let append = Self::of_rows(table, partition, bucket, row_log_batch::to_kv_batch(table, records, format)?)?;
        permit.try_resize(size_bytes)?;
        Ok(append)
    }

    /// From one of Fluss's log batches, whose Arrow message is stored as it came.
    pub fn of_log_batch(
        table: &Table,
        partition: &str,
        bucket: BucketId,
        records: Bytes,
        permit: &mut impl Permit,
    ) -> Result<Self> {
        let size_bytes = records.len();
        let produced = Produced::parse(records)?;
        let columns = table.columns_at(produced.schema_id)?;
        permit.try_resize(size_bytes + log_batch::decoded_bytes(&produced.payload)?)?;
        let decoded = produced.check(columns)?;
        if table.is_partitioned() || !table.bucket_key.is_empty() {
            let mut checker = RowChecker::new(table, produced.schema_id, partition, bucket)?;
            arrow::to_rows(columns, &decoded, |row| checker.check(row).map(drop))?;
        }
        permit.try_resize(size_bytes)?;
        let changes = ChangeBatchBuilder::of_arrow_message(&produced.payload, produced.count);
        Ok(Self { changes, schema_id: produced.schema_id, writer: produced.writer })
    }
}
