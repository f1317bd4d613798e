use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures::future::join_all;
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::TableClient;
use super::lane::{Job, Lane};
use super::rows::{Encoded, RowEncoder};
use crate::model::{BucketId, Error, PartitionId, Result, Value, error};
use crate::record::{KvBatchBuilder, KvRecord, Spread};
use crate::{admin, proto};

const BATCH_BYTES: usize = 256 << 10;
const BUFFERED_BYTES_MAX: usize = 16 << 20;
const UNACKNOWLEDGED_BYTES_MAX: usize = 32 << 20;

/// Writes rows in batches, in bounded memory. Each write is applied exactly once, and the writes
/// to one key in the order in which they were made.
///
/// Rows are buffered: nothing is certain until [`Writer::flush`] has returned. An invalid row is
/// refused at once and the writer goes on; after any other failure it refuses everything.
pub struct Writer {
    table: TableClient,
    encoder: RowEncoder,
    targets: Vec<u32>,
    buffers: Buffers,
    unacknowledged: VecDeque<oneshot::Receiver<Result<()>>>,
    room: Arc<Semaphore>,
    acknowledged_rows: Arc<AtomicU64>,
    failure: Option<Error>,
}

#[derive(Default)]
struct Buffers {
    partitions: HashMap<String, Partition>,
    size_bytes: usize,
}

#[derive(Default)]
struct Partition {
    /// Its id and bucket count, once it exists or has failed to.
    found: Option<(Result<PartitionId>, u32)>,
    /// Rows that came before that.
    waiting: VecDeque<Waiting>,
    buckets: foldhash::HashMap<u32, Buffer>,
}

struct Waiting {
    spread: Spread,
    key: Vec<u8>,
    row: Option<Vec<u8>>,
}

impl Waiting {
    fn size_bytes(&self) -> usize {
        size_of::<Self>() + self.key.len() + self.row.as_ref().map_or(0, Vec::len)
    }
}

#[derive(Default)]
struct Buffer {
    batch: KvBatchBuilder,
    lane: Option<mpsc::UnboundedSender<Job>>,
}

impl TableClient {
    pub fn writer(&self) -> Writer {
        Writer {
            table: self.clone(),
            encoder: RowEncoder::seeded(rand::random()),
            targets: Vec::new(),
            buffers: Buffers::default(),
            unacknowledged: VecDeque::new(),
            room: Arc::new(Semaphore::new(UNACKNOWLEDGED_BYTES_MAX)),
            acknowledged_rows: Arc::default(),
            failure: None,
        }
    }

    /// A writer that changes only the named columns, which must include the primary key. Rows
    /// still have a value for every column; those of the others are ignored. Its deletes clear the
    /// named columns, and remove the row only if nothing else is set.
    pub fn partial_writer<S: AsRef<str>>(&self, columns: &[S]) -> Result<Writer> {
        let positions = columns.iter().map(|name| Ok(self.schema().position(name.as_ref())? as u32));
        let targets = self.table.check_targets(positions.collect::<Result<_>>()?)?;
        Ok(Writer { targets, ..self.writer() })
    }

    /// For a copy of another table, whose auto-increment values its rows keep. Later rows get higher ones than `last`.
    #[doc(hidden)]
    pub async fn copying_writer(&self, last: i64) -> Result<Writer> {
        let request = proto::SkipAutoIncrementRequest { table: self.table.path.to_string(), last };
        admin!(self.router, skip_auto_increment, request).await?;
        let mut writer = self.writer();
        writer.encoder.keeps_numbers = true;
        Ok(writer)
    }

    /// The table may have been altered since it was opened, so only its present options can refuse.
    async fn check_delete(&self) -> Result<()> {
        match self.router.routes.table(self.table.id) {
            Some(known) if known.table.check_delete().is_ok() => Ok(()),
            _ => self.router.fresh(&self.table).await?.table.check_delete(),
        }
    }
}

impl Partition {
    /// Returns how much the batch has grown, and its bucket if it is now full.
    fn deal(&mut self, bucket: u32, record: KvRecord) -> (usize, Option<u32>) {
        let batch = &mut self.buckets.entry(bucket).or_default().batch;
        let before = batch.size_bytes();
        batch.push(record);
        (batch.size_bytes() - before, (batch.size_bytes() >= BATCH_BYTES).then_some(bucket))
    }
}

impl Buffers {
    /// Returns the batch's place if it is now full.
    fn push(
        &mut self,
        table: &TableClient,
        Encoded { partition: name, spread, record }: Encoded,
    ) -> Option<(String, u32)> {
        if !self.partitions.contains_key(&name) {
            let found = table.known_partition(&name).map(|id| (Ok(id), table.bucket_count(Some(id))));
            self.partitions.insert(name.clone(), Partition { found, ..Partition::default() });
        }
        let partition = self.partitions.get_mut(&name)?;
        let Some((_, count)) = partition.found.as_ref().filter(|_| partition.waiting.is_empty()) else {
            let waiting = Waiting { spread, key: record.key.into(), row: record.row.map(Into::into) };
            self.size_bytes += waiting.size_bytes();
            partition.waiting.push_back(waiting);
            return None;
        };
        let (added_bytes, full) = partition.deal(spread.among(*count), record);
        self.size_bytes += added_bytes;
        full.map(|bucket| (name, bucket))
    }
}

impl Writer {
    /// In a log table it appends. An auto-increment column must be null. Waits only when too much is unacknowledged.
    pub async fn upsert(&mut self, row: &[Value]) -> Result<()> {
        self.check()?;
        let encoded = self.encoder.upsert(&self.table.table, row, &self.targets)?;
        let full = self.buffers.push(&self.table, encoded);
        self.make_room(full).await
    }

    /// With a merge engine it fails, unless the table sets `table.delete.behavior` to `ALLOW` or `IGNORE`.
    pub async fn delete(&mut self, key: &[Value]) -> Result<()> {
        self.check()?;
        self.table.check_delete().await?;
        let encoded = self.encoder.key(&self.table.table, key)?;
        if !self.buffers.partitions.contains_key(&encoded.partition)
            && self.table.partition_for_delete(&encoded.partition).await?.is_none()
        {
            self.acknowledged_rows.fetch_add(1, Relaxed);
            return Ok(());
        }
        let full = self.buffers.push(&self.table, encoded);
        self.make_room(full).await
    }

    /// Sends what is buffered, without waiting for it to be acknowledged. It waits for new partitions to be made.
    pub async fn send(&mut self) -> Result<()> {
        self.seal_all().await;
        self.find_partitions().await;
        self.deal_waiting().await;
        self.seal_all().await;
        self.buffers.size_bytes = 0;
        self.collect_acknowledgements()
    }

    async fn find_partitions(&mut self) {
        let (table, missing) = (&self.table, self.buffers.partitions.iter_mut().filter(|(_, own)| own.found.is_none()));
        let mut searches = Vec::new();
        for (name, partition) in missing {
            searches.push(async move {
                let id = table.partition_for_write(name).await;
                let count = table.bucket_count(id.as_ref().ok().copied());
                partition.found = Some((id, count));
            });
        }
        join_all(searches).await;
    }

    async fn deal_waiting(&mut self) {
        let behind = self.buffers.partitions.iter().filter(|(_, partition)| !partition.waiting.is_empty());
        for name in Vec::from_iter(behind.map(|(name, _)| name.clone())) {
            while let Some(partition) = self.buffers.partitions.get_mut(&name)
                && let Some((_, count)) = partition.found
                && let Some(Waiting { spread, key, row }) = partition.waiting.pop_front()
            {
                if let (_, Some(full)) =
                    partition.deal(spread.among(count), KvRecord { key: &key, row: row.as_deref() })
                {
                    self.seal(&name, full).await;
                }
            }
        }
    }

    async fn seal_all(&mut self) {
        let mut filled = Vec::new();
        for (name, partition) in &self.buffers.partitions {
            filled.extend(
                partition
                    .buckets
                    .iter()
                    .filter(|(_, b)| b.batch.count() > 0)
                    .map(|(bucket, _)| (name.clone(), *bucket)),
            );
        }
        filled.sort();
        for (partition, bucket) in filled {
            self.seal(&partition, bucket).await;
        }
    }

    /// Returns once every earlier write is acknowledged, or has failed.
    pub async fn flush(&mut self) -> Result<()> {
        if self.failure.is_none() {
            let _ = self.send().await;
        }
        while let Some(oldest) = self.unacknowledged.front_mut() {
            let outcome = oldest.await.unwrap_or_else(|_| Err(error!(Unavailable, "the runtime is shutting down")));
            self.settle_oldest(outcome);
        }
        self.check()
    }

    /// How many writes have been acknowledged so far.
    pub fn acknowledged_rows(&self) -> u64 {
        self.acknowledged_rows.load(Relaxed)
    }

    fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    async fn make_room(&mut self, full: Option<(String, u32)>) -> Result<()> {
        if let Some((partition, bucket)) = full {
            self.seal(&partition, bucket).await;
            self.collect_acknowledgements()?;
        }
        if self.buffers.size_bytes >= BUFFERED_BYTES_MAX { self.send().await } else { Ok(()) }
    }

    async fn seal(&mut self, partition: &str, bucket: u32) {
        let Partition { found, buckets, .. } =
            self.buffers.partitions.get_mut(partition).expect("it has buffered rows");
        let buffer = buckets.entry(bucket).or_default();
        let size_bytes = buffer.batch.size_bytes();
        let room = self.room.clone().acquire_many_owned((size_bytes + 1024).min(UNACKNOWLEDGED_BYTES_MAX) as u32);
        let _permit = room.await.expect("the semaphore is never closed");
        let lane = buffer.lane.get_or_insert_with(|| {
            let (sender, jobs) = mpsc::unbounded_channel();
            let (table, (partition, _)) = (self.table.table.id, found.clone().expect("its rows have been dealt"));
            let lane = Lane {
                table: self.table.clone(),
                targets: self.targets.clone(),
                overwrites: self.encoder.keeps_numbers,
                acknowledged_rows: self.acknowledged_rows.clone(),
                jobs,
            };
            tokio::spawn(lane.run(partition.map(|partition| BucketId { table, partition, bucket })));
            sender
        });
        let (done, acknowledgement) = oneshot::channel();
        let _ = lane.send(Job { batch: std::mem::take(&mut buffer.batch), done, _permit });
        self.buffers.size_bytes = self.buffers.size_bytes.saturating_sub(size_bytes);
        self.unacknowledged.push_back(acknowledgement);
    }

    fn collect_acknowledgements(&mut self) -> Result<()> {
        while let Some(Ok(outcome)) = self.unacknowledged.front_mut().map(oneshot::Receiver::try_recv) {
            self.settle_oldest(outcome);
        }
        self.check()
    }

    fn settle_oldest(&mut self, outcome: Result<()>) {
        self.unacknowledged.pop_front();
        self.failure = self.failure.take().or(outcome.err());
    }
}
