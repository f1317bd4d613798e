use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::sync::{Semaphore, mpsc, oneshot};

use super::TableClient;
use super::dealer::{self, Deal, Pile};
use super::lane::{Job, Lanes};
use super::rows::{Encoded, RowEncoder};
use crate::model::{Error, PartitionId, Result, Value};
use crate::record::KvBatchBuilder;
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

struct Partition {
    /// A guess, for one that is not known.
    bucket_count: u32,
    rows: Rows,
}

enum Rows {
    Known(PartitionId, foldhash::HashMap<u32, Buffer>),
    /// They keep going through the dealer, so that none overtakes another.
    Unknown(Pile, Option<mpsc::UnboundedSender<Deal>>),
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

impl Buffers {
    /// Returns the batch's place if it is now full. A pile counts as bucket 0.
    fn push(&mut self, table: &TableClient, Encoded { partition, spread, record }: Encoded) -> Option<(String, u32)> {
        if !self.partitions.contains_key(&partition) {
            let id = table.known_partition(&partition);
            let rows = id.map_or(Rows::Unknown(Pile::default(), None), |id| Rows::Known(id, Default::default()));
            self.partitions.insert(partition.clone(), Partition { bucket_count: table.bucket_count(id), rows });
        }
        let Partition { bucket_count, rows } = self.partitions.get_mut(&partition)?;
        let (bucket, before, after, full_bytes) = match rows {
            Rows::Known(_, buckets) => {
                let bucket = spread.among(*bucket_count);
                let batch = &mut buckets.entry(bucket).or_default().batch;
                let before = batch.size_bytes();
                batch.push(record);
                (bucket, before, batch.size_bytes(), BATCH_BYTES)
            }
            Rows::Unknown(pile, _) => {
                let before = pile.size_bytes();
                pile.push(spread, record);
                (0, before, pile.size_bytes(), BATCH_BYTES * *bucket_count as usize)
            }
        };
        self.size_bytes += after - before;
        (after >= full_bytes).then_some((partition, bucket))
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

    /// Sends what is buffered, without waiting for it to be acknowledged.
    pub async fn send(&mut self) -> Result<()> {
        let mut filled = Vec::new();
        for (name, partition) in &self.buffers.partitions {
            match &partition.rows {
                Rows::Known(_, buckets) => {
                    let used = buckets.iter().filter(|(_, buffer)| buffer.batch.count() > 0);
                    filled.extend(used.map(|(bucket, _)| (name.clone(), *bucket)));
                }
                Rows::Unknown(pile, _) => filled.extend((pile.size_bytes() > 0).then(|| (name.clone(), 0))),
            }
        }
        filled.sort();
        for (partition, bucket) in filled {
            self.seal(&partition, bucket).await;
        }
        self.buffers.size_bytes = 0;
        self.collect_acknowledgements()
    }

    /// Returns once every earlier write is acknowledged, or has failed. An error is about one batch, so whatever its
    /// code, others may have been written.
    pub async fn flush(&mut self) -> Result<()> {
        if self.failure.is_none() {
            let _ = self.send().await;
        }
        while let Some(oldest) = self.unacknowledged.front_mut() {
            let outcome = dealer::acknowledged(oldest.await);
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
        let rows = &mut self.buffers.partitions.get_mut(partition).expect("it has buffered rows").rows;
        let size_bytes = match rows {
            Rows::Known(_, buckets) => buckets[&bucket].batch.size_bytes(),
            Rows::Unknown(pile, _) => pile.size_bytes(),
        };
        let room = self.room.clone().acquire_many_owned((size_bytes + 1024).min(UNACKNOWLEDGED_BYTES_MAX) as u32);
        let permit = room.await.expect("the semaphore is never closed");
        let lanes = || Lanes {
            table: self.table.clone(),
            targets: self.targets.clone(),
            overwrites: self.encoder.keeps_numbers,
            acknowledged_rows: self.acknowledged_rows.clone(),
        };
        let (done, acknowledgement) = oneshot::channel();
        match rows {
            Rows::Known(id, buckets) => {
                let Buffer { batch, lane } = buckets.entry(bucket).or_default();
                let lane = lane.get_or_insert_with(|| lanes().open(*id, bucket));
                let _ = lane.send(Job { batch: std::mem::take(batch), done, _permit: permit });
            }
            Rows::Unknown(pile, dealer) => {
                let dealer = dealer.get_or_insert_with(|| dealer::start(lanes(), partition.into()));
                let _ = dealer.send(Deal { pile: std::mem::take(pile), done, permit });
            }
        }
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
