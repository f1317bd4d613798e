//! A set of rows that is written as one batch to each bucket, all under one sequence.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures::{StreamExt, stream};

use super::TableClient;
use super::lane::single_result;
use super::router::{Needs, Route};
use super::rows::RowEncoder;
use crate::model::{BucketId, ErrorCode, PartitionId, Result, Value, bail, limits};
use crate::proto::{PutKvRequest, put_kv_request};
use crate::record::{KvBatchBuilder, WriterSequence};

const BUCKETS_AT_ONCE: usize = 256;
/// What sending to a bucket takes besides its rows.
const GROUP_BYTES: usize = 1 << 10;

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

/// The rows for one bucket.
#[derive(Default)]
struct Group {
    batch: KvBatchBuilder,
    /// One for all rows while they agree, or else one for each.
    targets: Vec<put_kv_request::Columns>,
    upserts: bool,
}

/// Rows that have been checked and encoded. Nothing is sent until all have been added.
#[doc(hidden)]
pub struct WriteOnce<'a> {
    client: &'a TableClient,
    encoder: RowEncoder,
    /// By partition name and bucket, each with its number.
    groups: BTreeMap<(String, u32), (u32, Group)>,
    group_of_row: Vec<u32>,
    size_bytes: usize,
}

/// Rows that went to one bucket share their fate.
#[doc(hidden)]
pub struct Outcomes {
    pub of_group: Vec<Result<()>>,
    pub group_of_row: Vec<u32>,
}

impl TableClient {
    /// A write that is repeated must be given the same writer here.
    #[doc(hidden)]
    pub fn begin_write(&self, writer: WriterSequence) -> WriteOnce<'_> {
        let encoder = RowEncoder::seeded((writer.id as u32).wrapping_add(writer.sequence as u32));
        WriteOnce { client: self, encoder, groups: BTreeMap::new(), group_of_row: Vec::new(), size_bytes: 0 }
    }

    /// Gives each row's outcome. If any row is invalid, nothing is sent.
    #[doc(hidden)]
    pub async fn write_once(&self, writes: Vec<RowWrite>, writer: WriterSequence) -> Result<Vec<Result<()>>> {
        let (mut once, are_several) = (self.begin_write(writer), writes.len() > 1);
        for (number, write) in (1..).zip(writes) {
            once.add(write).map_err(|e| if are_several { e.context(format_args!("row {number}")) } else { e })?;
        }
        let Outcomes { of_group, group_of_row } = once.send(writer).await;
        Ok(group_of_row.into_iter().map(|group| of_group[group as usize].clone()).collect())
    }

    async fn send_group(
        &self,
        partition: Result<Option<PartitionId>>,
        bucket: u32,
        Group { batch, targets, .. }: Group,
        (writer, answered): (WriterSequence, &AtomicUsize),
    ) -> Result<()> {
        // There is nothing to delete in a partition that does not exist.
        let Some(partition) = partition? else { return Ok(()) };
        let bucket = BucketId { table: self.table.id, partition, bucket };
        let entry = put_kv_request::Bucket {
            bucket: Some(bucket.into()),
            records: batch.finish(self.table.schema_id, Some(writer)),
            digest: writer.digest,
            target_columns: targets,
            ..Default::default()
        };
        drop(batch);
        let send = |route: Route| {
            let request = PutKvRequest {
                buckets: vec![entry.clone()],
                sparse_sequences: true,
                forward: route.forward,
                ..Default::default()
            };
            async move { single_result(route.connection.put(request).await?) }
        };
        loop {
            let answered_before = answered.load(Relaxed);
            match self.router.on_leader(&self.table, (bucket, Needs::Rows), &send).await {
                // A server that takes the other groups is busy, not gone, and this one's turn will come.
                Err(error) if error.code == ErrorCode::Overloaded && answered.load(Relaxed) > answered_before => {}
                outcome => return outcome.inspect(|()| _ = answered.fetch_add(1, Relaxed)),
            }
        }
    }
}

impl WriteOnce<'_> {
    pub fn add(&mut self, write: RowWrite) -> Result<()> {
        let table = &self.client.table;
        let (encoded, positions) = match write {
            RowWrite::Upsert { row, targets } => {
                let targets = table.check_targets(targets)?;
                (self.encoder.upsert(table, &row, &targets)?, targets)
            }
            RowWrite::Delete { key } => {
                (table.check_delete().and_then(|()| self.encoder.key(table, &key))?, Vec::new())
            }
        };
        let count = self.groups.len() as u32;
        let (number, group) = self.groups.entry((encoded.partition, encoded.bucket)).or_insert_with(|| {
            self.size_bytes += GROUP_BYTES;
            (count, Group::default())
        });
        let (targets, earlier_bytes) = (put_kv_request::Columns { positions }, group.batch.size_bytes());
        if group.targets.len() != 1 || group.targets[0] != targets {
            let size_bytes =
                |targets: &put_kv_request::Columns| size_of_val(targets) + size_of_val(&*targets.positions);
            if let [shared] = &group.targets[..] {
                let count = group.batch.count();
                self.size_bytes += count * size_bytes(shared);
                group.targets = vec![shared.clone(); count];
            }
            self.size_bytes += size_bytes(&targets);
            group.targets.push(targets);
        }
        group.batch.push(encoded.record);
        group.upserts |= encoded.record.row.is_some();
        self.group_of_row.push(*number);
        self.size_bytes += group.batch.size_bytes() - earlier_bytes + size_of::<u32>();
        if group.batch.size_bytes() > limits::REQUEST_BYTES - (1 << 20) {
            bail!(TooLarge, "the rows take more than 100 MiB; send fewer at once");
        }
        Ok(())
    }

    /// What it holds. Sending takes as much again.
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    pub async fn send(self, writer: WriterSequence) -> Outcomes {
        let Self { client, groups, group_of_row, encoder, .. } = self;
        drop(encoder);
        let mut partitions = HashMap::<String, Result<Option<PartitionId>>>::new();
        for ((name, _), (_, group)) in &groups {
            if partitions.get(name).is_none_or(|found| group.upserts && *found == Ok(None)) {
                let found = match group.upserts {
                    true => client.partition_for_write(name).await.map(Some),
                    false => client.partition_for_delete(name).await,
                };
                partitions.insert(name.clone(), found);
            }
        }
        let (mut of_group, answered) = (vec![Ok(()); groups.len()], &AtomicUsize::new(0));
        let send = |((name, bucket), (number, group)): ((String, u32), (u32, Group))| {
            let partition = partitions[&name].clone();
            async move { (number, client.send_group(partition, bucket, group, (writer, answered)).await) }
        };
        let mut sent = stream::iter(groups).map(send).buffer_unordered(BUCKETS_AT_ONCE);
        while let Some((number, outcome)) = sent.next().await {
            of_group[number as usize] = outcome;
        }
        Outcomes { of_group, group_of_row }
    }
}
