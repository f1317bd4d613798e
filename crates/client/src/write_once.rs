//! A set of rows that is written as one batch to each bucket, all under one sequence.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use futures::{StreamExt, stream};

use super::TableClient;
use super::doubt::{leaves_doubt, unanswered, with_doubt};
use super::lane::single_result;
use super::mutation::{Action, Mutation, Outcome, Outcomes, WriteOptions};
use super::router::{Needs, Route};
use super::rows::RowEncoder;
use crate::model::text::quote;
use crate::model::{BucketId, Error, ErrorCode, PartitionId, Result, bail, limits};
use crate::proto::{PutKvRequest, put_kv_request};
use crate::record::{KvBatchBuilder, Test, WriterSequence};

const BUCKETS_AT_ONCE: usize = 256;
/// What sending to a bucket takes besides its rows.
const GROUP_BYTES: usize = 1 << 10;

/// Each partition's id, if it exists.
type Found = HashMap<String, Result<Option<PartitionId>>>;

/// The rows for one bucket.
#[derive(Default)]
struct Group {
    batch: KvBatchBuilder,
    /// One for all rows while they agree, or else one for each.
    targets: Vec<put_kv_request::Columns>,
    /// Whether it needs its partition to exist.
    upserts: bool,
    conditions: Vec<u8>,
}

/// Rows that have been checked and encoded. Nothing is sent until all have been added.
#[doc(hidden)]
pub struct WriteOnce<'a> {
    client: &'a TableClient,
    writer: WriterSequence,
    /// The writer goes back to the router afterwards.
    is_lent: bool,
    /// Set if each row is to get an outcome of its own.
    options: Option<WriteOptions>,
    encoder: RowEncoder,
    /// By partition name and bucket, each with its number.
    groups: BTreeMap<(String, u32), (u32, Group)>,
    group_of_row: Vec<u32>,
    /// What each partition's rows were dealt by. It is a guess for one that the routes lacked.
    bucket_counts: foldhash::HashMap<String, u32>,
    size_bytes: usize,
}

impl TableClient {
    /// Gives each one's outcome, once that is durable. Each sees the rows as those before it have left them, and the
    /// client's own retries get the first outcome. If any is invalid, nothing is sent.
    pub async fn write(&self, mutations: Vec<Mutation>, options: WriteOptions) -> Result<Vec<Outcome>> {
        let is_plain = !options.atomic && !options.return_rows && mutations.iter().all(|each| each.condition.is_none());
        let fill = async || {
            let mut once = self.begin_write(None, (!is_plain).then_some(options)).await?;
            for (number, mutation) in (1..).zip(&mutations) {
                let placed = |e: Error| if mutations.len() > 1 { e.context(format_args!("row {number}")) } else { e };
                once.add(mutation).map_err(placed)?;
            }
            Ok::<_, Error>(once)
        };
        let mut once = fill().await?;
        let mut partitions = once.find_partitions().await;
        if once.check_bucket_counts(&partitions).is_err() {
            once = fill().await?;
            partitions = once.find_partitions().await;
        }
        drop(mutations);
        once.send_to(partitions, None).await?.each().collect()
    }

    /// A write that its caller may repeat must be given the same writer each time.
    #[doc(hidden)]
    pub async fn begin_write(
        &self,
        own: Option<WriterSequence>,
        options: Option<WriteOptions>,
    ) -> Result<WriteOnce<'_>> {
        if options.is_some() {
            self.require_second_level("a conditional write").await?;
        }
        let writer = own.or_else(|| self.router.idle_writers.lock().pop()).unwrap_or_else(WriterSequence::first);
        let mut encoder = RowEncoder::seeded((writer.id as u32).wrapping_add(writer.sequence as u32));
        encoder.stays_in_one_bucket = options.is_some_and(|options| options.atomic);
        let (groups, group_of_row, bucket_counts, size_bytes) = Default::default();
        Ok(WriteOnce {
            client: self,
            writer,
            is_lent: own.is_none(),
            options,
            encoder,
            groups,
            group_of_row,
            bucket_counts,
            size_bytes,
        })
    }

    async fn send_group(
        &self,
        partition: Result<Option<PartitionId>>,
        bucket: u32,
        Group { batch, targets, conditions, .. }: Group,
        (writer, options, sharers, answered): (WriterSequence, Option<WriteOptions>, u32, &AtomicUsize),
    ) -> Result<Bytes> {
        // There is nothing to delete in a partition that does not exist.
        let Some(partition) = partition? else { return Ok(Bytes::new()) };
        let bucket = BucketId { table: self.table.id, partition, bucket };
        let mut entry = put_kv_request::Bucket {
            bucket: Some(bucket.into()),
            records: batch.finish(self.table.schema_id, Some(writer)),
            digest: writer.digest,
            target_columns: targets,
            ..Default::default()
        };
        drop(batch);
        // A log table's batch is all or nothing as it is.
        entry.conditional = options.filter(|_| !self.table.is_log()).map(|WriteOptions { atomic, return_rows }| {
            let records = std::mem::take(&mut entry.records);
            put_kv_request::Conditional { records, conditions: conditions.into(), atomic, return_rows, sharers }
        });
        // An attempt counts from when it is sent, since it may be abandoned with no answer.
        let unrefused = &AtomicUsize::new(0);
        let send = |route: Route| {
            let request = PutKvRequest {
                buckets: vec![entry.clone()],
                sparse_sequences: true,
                forward: route.forward,
                ..Default::default()
            };
            async move {
                unrefused.fetch_add(1, Relaxed);
                let outcome = route.connection.put(request).await.and_then(single_result);
                outcome.inspect_err(|error| _ = unrefused.fetch_sub(usize::from(!leaves_doubt(error)), Relaxed))
            }
        };
        loop {
            let answered_before = answered.load(Relaxed);
            match self.router.on_leader(&self.table, (bucket, Needs::Rows), &send).await {
                // A server that takes the other groups is busy, not gone, and this one's turn will come.
                Err(error) if error.code == ErrorCode::Overloaded && answered.load(Relaxed) > answered_before => {}
                Err(error) if unrefused.load(Relaxed) > 0 => return Err(with_doubt(error)),
                outcome => return outcome.inspect(|_| _ = answered.fetch_add(1, Relaxed)),
            }
        }
    }
}

impl WriteOnce<'_> {
    pub fn add(&mut self, Mutation { action, condition }: &Mutation) -> Result<()> {
        let table = &self.client.table;
        let (encoded, positions) = match action {
            Action::Upsert { row, targets } => {
                let targets = table.check_targets(targets.clone())?;
                (self.encoder.upsert(table, row, &targets)?, targets)
            }
            Action::Delete { key } => (table.check_delete().and_then(|()| self.encoder.key(table, key))?, Vec::new()),
        };
        let condition =
            condition.as_ref().map(|condition| table.check_keyed().and_then(|()| condition.encode(table.columns())));
        let condition = condition.transpose()?.unwrap_or_default();
        if !self.bucket_counts.contains_key(&encoded.partition) {
            let count = self.client.bucket_count(self.client.known_partition(&encoded.partition));
            self.bucket_counts.insert(encoded.partition.clone(), count);
        }
        let own_bucket = encoded.spread.among(self.bucket_counts[&encoded.partition]);
        if let Some(((partition, bucket), _)) = self.groups.first_key_value()
            && self.options.is_some_and(|options| options.atomic)
            && (partition, *bucket) != (&encoded.partition, own_bucket)
        {
            let parts = table.descriptor.partition_key.iter().chain(&table.descriptor.bucket_key);
            bail!(
                InvalidRequest,
                "an atomic write must stay in one bucket, and this row is in another than the first; give all its rows the same {}",
                Vec::from_iter(parts.map(|name| quote(name).to_string())).join(" and ")
            );
        }
        let count = self.groups.len() as u32;
        let (number, group) = self.groups.entry((encoded.partition, own_bucket)).or_insert_with(|| {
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
        // An outcome must be logged, even that of a delete.
        group.upserts |= encoded.record.row.is_some() || self.options.is_some();
        if self.options.is_some() {
            Test(&condition).append_to(&mut group.conditions);
            self.size_bytes += condition.len() + 1;
        }
        self.group_of_row.push(*number);
        self.size_bytes += group.batch.size_bytes() - earlier_bytes + size_of::<u32>();
        if group.batch.size_bytes() + group.conditions.len() > limits::REQUEST_BYTES - (1 << 20) {
            bail!(TooLarge, "the rows take more than 100 MiB; send fewer at once");
        }
        Ok(())
    }

    /// What it holds. Sending takes as much again.
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    async fn find_partitions(&self) -> Found {
        let mut partitions = Found::new();
        for ((name, _), (_, group)) in &self.groups {
            if partitions.get(name).is_none_or(|found| group.upserts && *found == Ok(None)) {
                let found = match group.upserts {
                    true => self.client.partition_for_write(name).await.map(Some),
                    false => self.client.partition_for_delete(name).await,
                };
                partitions.insert(name.clone(), found);
            }
        }
        partitions
    }

    fn check_bucket_counts(&self, partitions: &Found) -> Result<()> {
        for (name, found) in partitions {
            if let Ok(id @ Some(_)) = found
                && self.client.bucket_count(*id) != self.bucket_counts[name]
            {
                bail!(Unavailable, "the bucket count has just been altered, and nothing was written; send it again");
            }
        }
        Ok(())
    }

    /// See [`WriterSequence::digest`].
    pub async fn send(self, digest: Option<u64>) -> Result<Outcomes> {
        let partitions = self.find_partitions().await;
        self.send_to(partitions, digest).await
    }

    async fn send_to(self, partitions: Found, digest: Option<u64>) -> Result<Outcomes> {
        self.check_bucket_counts(&partitions)?;
        let Self { client, writer, is_lent, options, groups, group_of_row, encoder, .. } = self;
        let writer = WriterSequence { digest, ..writer };
        drop(encoder);
        let (mut of_group, answered) = (vec![Ok(Bytes::new()); groups.len()], &AtomicUsize::new(0));
        let sharers = groups.len().saturating_sub(1) as u32;
        let send = |((name, bucket), (number, group)): ((String, u32), (u32, Group))| {
            let partition = partitions[&name].clone();
            async move { (number, client.send_group(partition, bucket, group, (writer, options, sharers, answered)).await) }
        };
        let mut sent = stream::iter(groups).map(send).buffer_unordered(BUCKETS_AT_ONCE);
        while let Some((number, outcome)) = sent.next().await {
            of_group[number as usize] = outcome;
        }
        client.router.idle_writers.lock().extend(Some(writer.next()).filter(|next| is_lent && next.sequence > 0));
        let knowing = client.knowing_all(of_group.iter().flatten()).await.map_err(unanswered)?;
        Ok(Outcomes { knowing, table: client.clone(), of_group, group_of_row })
    }
}
