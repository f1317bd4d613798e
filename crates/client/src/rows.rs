//! Turns rows and keys into encoded records with their place, and writes a set of them once.

use std::collections::{BTreeMap, HashMap};

use futures::StreamExt;

use super::TableClient;
use super::lane::single_result;
use crate::model::{BucketId, PartitionId, Result, Table, Value, bail, limits};
use crate::proto::{PutKvRequest, put_kv_request};
use crate::record::{Cells, KeyEncoder, KvBatchBuilder, KvRecord, WriterSequence, encode_row};

const ROWS_PER_TURN: u64 = 256;

/// Reused from row to row.
#[derive(Default)]
pub(super) struct RowEncoder {
    row: Vec<u8>,
    cells: Cells,
    keys: KeyEncoder,
    /// Rows with no bucket key go round the buckets, starting from this count.
    turn: u64,
    /// The last row's partition, so that a name is seldom checked.
    accepted_partition: String,
}

pub(super) struct Encoded<'a> {
    pub partition: String,
    pub bucket: u32,
    pub record: KvRecord<'a>,
}

impl RowEncoder {
    /// The same seed sends the same rows to the same buckets, as a repeated write needs.
    pub fn seeded(seed: u32) -> Self {
        Self { turn: u64::from(seed) * ROWS_PER_TURN, ..Self::default() }
    }

    /// Only the `targets` columns are written, or all if there are none.
    pub fn upsert(&mut self, table: &Table, row: &[Value], targets: &[u32]) -> Result<Encoded<'_>> {
        if row.len() != table.columns().len() {
            bail!(
                InvalidRecord,
                "the row has {} values, but the table has {} columns",
                row.len(),
                table.columns().len()
            );
        }
        let cell = |column: usize| {
            let left_to_server = Some(column) == table.auto_increment && row[column].is_null();
            (!left_to_server && (targets.is_empty() || targets.binary_search(&(column as u32)).is_ok()))
                .then(|| &row[column])
        };
        encode_row(table.columns(), cell, &mut self.row, &mut self.cells)?;
        if let Some(column) = table.auto_increment.filter(|column| self.cells.get(&self.row, *column).is_some()) {
            return table.refuse_auto_increment(column);
        }
        let (key, bucket) = match (table.is_log(), table.bucket_key.is_empty()) {
            (false, _) => self.keys.key(table, &self.row, &self.cells)?,
            (true, false) => (&[][..], self.keys.key(table, &self.row, &self.cells)?.1),
            (true, true) => {
                self.turn += 1;
                (&[][..], (self.turn / ROWS_PER_TURN % u64::from(table.descriptor.bucket_count)) as u32)
            }
        };
        let partition = table.partition_name(|column| &row[column])?;
        if partition != self.accepted_partition {
            table.check_period(&partition)?;
            self.accepted_partition.clone_from(&partition);
        }
        Ok(Encoded { partition, bucket, record: KvRecord { key, row: Some(&self.row) } })
    }

    pub fn key(&mut self, table: &Table, key: &[Value]) -> Result<Encoded<'_>> {
        let partition = self.load(table, &table.primary_key, key)?;
        let (key, bucket) = self.keys.key(table, &self.row, &self.cells)?;
        Ok(Encoded { partition, bucket, record: KvRecord { key, row: None } })
    }

    pub fn prefix(&mut self, table: &Table, prefix: &[Value]) -> Result<Encoded<'_>> {
        let partition = self.load(table, &table.prefix_columns()?, prefix)?;
        let (key, bucket) = self.keys.prefix(table, &self.row, &self.cells)?;
        Ok(Encoded { partition, bucket, record: KvRecord { key, row: None } })
    }

    fn load(&mut self, table: &Table, columns: &[usize], values: &[Value]) -> Result<String> {
        table.check_keyed()?;
        if values.len() != columns.len() {
            bail!(InvalidRecord, "the key has {} values, but {} are needed", values.len(), columns.len());
        }
        let cell = |column| columns.iter().position(|given| *given == column).map(|index| &values[index]);
        encode_row(table.columns(), cell, &mut self.row, &mut self.cells)?;
        table.partition_name(|column| cell(column).unwrap_or(&Value::Null))
    }
}

#[doc(hidden)]
pub enum RowWrite {
    Upsert { row: Vec<Value>, targets: Vec<u32> },
    Delete { key: Vec<Value> },
}

impl RowWrite {
    /// Absent cells keep their values in a partial write, and otherwise become null.
    pub fn upsert(cells: Vec<Option<Value>>, partial: bool) -> Self {
        let targets =
            (0..).zip(&cells).filter(|(_, cell)| partial && cell.is_some()).map(|(column, _)| column).collect();
        Self::Upsert { row: cells.into_iter().map(|cell| cell.unwrap_or(Value::Null)).collect(), targets }
    }
}

#[derive(Default)]
struct Group {
    batch: KvBatchBuilder,
    targets: Vec<put_kv_request::Columns>,
    rows: Vec<usize>,
    upserts: bool,
}

impl TableClient {
    /// Sends one batch to each bucket, all under one sequence, and gives each row's outcome. If any
    /// row is invalid, nothing is sent.
    #[doc(hidden)]
    pub async fn write_once(&self, writes: Vec<RowWrite>, writer: WriterSequence) -> Result<Vec<Result<()>>> {
        let (table, mut encoder) =
            (&self.table, RowEncoder::seeded((writer.id as u32).wrapping_add(writer.sequence as u32)));
        let mut groups = BTreeMap::<(String, u32), Group>::new();
        for (index, write) in writes.iter().enumerate() {
            let mut add = || {
                let (encoded, positions) = match write {
                    RowWrite::Upsert { row, targets } => {
                        let targets = table.check_targets(targets.clone())?;
                        (encoder.upsert(table, row, &targets)?, targets)
                    }
                    RowWrite::Delete { key } => {
                        (table.check_delete().and_then(|()| encoder.key(table, key))?, Vec::new())
                    }
                };
                let group = groups.entry((encoded.partition, encoded.bucket)).or_default();
                group.batch.push(encoded.record);
                group.targets.push(put_kv_request::Columns { positions });
                group.rows.push(index);
                group.upserts |= encoded.record.row.is_some();
                if group.batch.size_bytes() > limits::REQUEST_BYTES - (1 << 20) {
                    bail!(TooLarge, "the rows take more than 100 MiB; send fewer at once");
                }
                Ok(())
            };
            add().map_err(|e| if writes.len() > 1 { e.context(format_args!("row {}", index + 1)) } else { e })?;
        }

        let mut partitions = HashMap::<&str, Result<Option<PartitionId>>>::new();
        for ((name, _), group) in &groups {
            if !partitions.contains_key(name.as_str()) || (group.upserts && partitions[name.as_str()] == Ok(None)) {
                let found = if group.upserts {
                    self.partition_for_write(name).await.map(Some)
                } else {
                    self.partition_for_delete(name).await
                };
                partitions.insert(name, found);
            }
        }
        let mut sends = Vec::new();
        for ((name, bucket), group) in &groups {
            let partition = partitions[name.as_str()].clone();
            sends.push(async move { (&group.rows, self.send_group(partition, *bucket, group, writer).await) });
        }
        let mut outcomes = vec![Ok(()); writes.len()];
        let mut sent = futures::stream::iter(sends).buffer_unordered(256);
        while let Some((rows, outcome)) = sent.next().await {
            rows.iter().for_each(|row| outcomes[*row] = outcome.clone());
        }
        Ok(outcomes)
    }

    async fn send_group(
        &self,
        partition: Result<Option<PartitionId>>,
        bucket: u32,
        group: &Group,
        writer: WriterSequence,
    ) -> Result<()> {
        // There is nothing to delete in a partition that does not exist.
        let Some(partition) = partition? else { return Ok(()) };
        let bucket = BucketId { table: self.table.id, partition, bucket };
        let uniform = group.targets.iter().all(|targets| *targets == group.targets[0]);
        let entry = put_kv_request::Bucket {
            bucket: Some(bucket.into()),
            records: group.batch.finish(self.table.schema_id, Some(writer)),
            digest: writer.digest,
            target_columns: group.targets[..if uniform { 1 } else { group.targets.len() }].to_vec(),
            ..Default::default()
        };
        let send = |route: super::router::Route| {
            let request = PutKvRequest {
                buckets: vec![entry.clone()],
                sparse_sequences: true,
                forward: route.forward,
                ..Default::default()
            };
            async move { single_result(route.connection.put(request).await?) }
        };
        self.router.on_leader(&self.table, bucket, send).await
    }
}
