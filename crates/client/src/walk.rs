//! Goes through stored rows by partition name, bucket and key, with each bucket as of one moment.
//!
//! The leader keeps a checkpoint for that where it can. Where it cannot, the changelog makes up for it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;

use crate::TableClient;
use crate::model::{BucketId, PartitionId, Result, Table, Value};
use crate::proto::{LogPosition, ScanKvRequest, ScanKvResponse};
use crate::record::{Cells, Test, decode_stored_value};
use crate::undo_log::{UndoLog, Unread};

/// A checkpoint costs a flush, so a short walk makes do with the changelog while little has changed.
const SHORT_WALK_PAGES: u64 = 16;
const SHORT_UNDO_BYTES: usize = 1 << 20;

/// Where a walk stands.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Spot {
    #[prost(string, tag = 1)]
    pub partition: String,
    #[prost(uint32, tag = 2)]
    pub bucket: u32,
    /// The last key that has been given out.
    #[prost(bytes = "bytes", tag = 3)]
    pub after: Bytes,
    /// Set once the bucket has been begun.
    #[prost(message, optional, tag = 4)]
    pub moment: Option<LogPosition>,
}

#[derive(Default)]
pub(crate) struct Scope {
    /// A bucket, and what the keys in it start with. Its pages are each of their own moment.
    pub prefix: Option<(u32, Bytes)>,
    /// An encoded condition.
    pub filter: Bytes,
    /// For a reader that will get the deletes of expired rows.
    pub with_expired: bool,
}

impl Scope {
    fn hides_rows(&self, table: &Table) -> bool {
        !self.with_expired && table.options.row_ttl.is_some()
    }
}

pub(crate) struct Walk {
    scope: Scope,
    /// The first is that of the spot.
    partitions: VecDeque<(String, PartitionId)>,
    pub spot: Spot,
    /// Then the last page may be asked for twice.
    pub may_put_back: bool,
    kept: Option<Kept>,
    undo: Option<UndoLog>,
    page: Option<Page>,
}

/// A checkpoint that a leader keeps, until this is dropped.
struct Kept {
    client: TableClient,
    bucket: BucketId,
    /// Zero once it is gone.
    id: u64,
}

impl Drop for Kept {
    fn drop(&mut self) {
        let Some(runtime) = tokio::runtime::Handle::try_current().ok().filter(|_| self.id != 0) else { return };
        let (client, bucket, kept_id) = (self.client.clone(), Some(self.bucket.into()), self.id);
        runtime.spawn(async move {
            client.scan_kv(&ScanKvRequest { bucket, kept_id, release: true, ..Default::default() }).await
        });
    }
}

struct Page {
    /// With the newest schema of the rows.
    table: Arc<Table>,
    rows: VecDeque<(Bytes, Bytes)>,
    size_bytes: usize,
    is_of_last_bucket: bool,
    resume_after: Bytes,
}

impl Walk {
    pub fn new(mut partitions: BTreeMap<String, PartitionId>, scope: Scope, spot: Spot) -> Self {
        let partitions = VecDeque::from_iter(partitions.split_off(&spot.partition));
        let is_there = partitions.front().is_some_and(|(name, _)| *name == spot.partition);
        let undo = spot.moment.map(UndoLog::new);
        let mut walk = Self { scope, partitions, spot, may_put_back: false, kept: None, undo, page: None };
        if !is_there || walk.scope.prefix.as_ref().is_some_and(|(bucket, _)| *bucket != walk.spot.bucket) {
            walk.begin(0);
        }
        walk
    }

    fn begin(&mut self, bucket: u32) {
        let partition = self.partitions.front().map(|(name, _)| name.clone()).unwrap_or_default();
        let bucket = self.scope.prefix.as_ref().map_or(bucket, |(only, _)| *only);
        (self.spot, self.kept, self.undo, self.page) =
            (Spot { partition, bucket, ..Spot::default() }, None, None, None);
    }

    /// `None` at the end.
    pub fn partition_id(&self) -> Option<PartitionId> {
        self.partitions.front().map(|(_, id)| *id)
    }

    pub fn unfinished(&self) -> Option<Spot> {
        self.partition_id().map(|_| self.spot.clone())
    }

    pub fn skip_partition(&mut self) {
        self.partitions.pop_front();
        self.begin(0);
    }

    pub fn held_bytes(&self) -> usize {
        self.page.as_ref().map_or(0, |page| page.size_bytes) + self.undo.as_ref().map_or(0, UndoLog::size_bytes)
    }

    pub fn put_back(&mut self) {
        self.page = None;
    }

    /// With the schemas of all rows that are in hand.
    pub fn table(&self) -> Option<&Arc<Table>> {
        self.page.as_ref().map(|page| &page.table)
    }

    async fn read(&mut self, client: &TableClient, bucket: BucketId, wanted_rows: u64) -> Result<ScanKvResponse> {
        let (Scope { prefix, filter, with_expired }, at_once) = (&self.scope, client.rows_at_once() as u64);
        let is_long = wanted_rows > SHORT_WALK_PAGES * at_once
            || self.undo.as_ref().is_some_and(|undo| undo.size_bytes() > SHORT_UNDO_BYTES);
        let mut request = ScanKvRequest {
            bucket: Some(bucket.into()),
            prefix: prefix.as_ref().map(|(_, prefix)| prefix.clone()).unwrap_or_default(),
            after: self.spot.after.clone(),
            limit: if filter.is_empty() { wanted_rows.min(at_once) } else { at_once } as u32,
            filter: filter.clone(),
            with_keys: true,
            with_expired: *with_expired,
            keep: if self.kept.is_some() { self.may_put_back } else { prefix.is_none() && is_long },
            kept_id: self.kept.as_ref().map_or(0, |kept| kept.id),
            ..Default::default()
        };
        let mut reply = client.scan_kv(&request).await?;
        let goes_on = !reply.resume_after.is_empty() && (reply.values.len() as u64) < wanted_rows;
        // Without before-images, or with rows that expire, only a checkpoint keeps the moment.
        let needs_checkpoint = !client.table.options.full_image || self.scope.hides_rows(&client.table);
        if goes_on && needs_checkpoint && prefix.is_none() && !request.keep && self.undo.is_none() {
            request.keep = true;
            reply = client.scan_kv(&request).await?;
        }
        self.kept.iter_mut().for_each(|replaced| replaced.id = 0);
        self.kept = (reply.kept_id != 0).then(|| Kept { client: client.clone(), bucket, id: reply.kept_id });
        Ok(reply)
    }

    /// Unless a page is in hand. The spot's moment moves on if the rows cannot be had as of it any more.
    pub async fn fetch(&mut self, client: &TableClient, wanted_rows: u64) -> Result<()> {
        let Some(partition) = self.partition_id().filter(|_| self.page.is_none()) else { return Ok(()) };
        let bucket = BucketId { table: client.table.id, partition, bucket: self.spot.bucket };
        let (reply, Scope { prefix, filter, .. }) = (self.read(client, bucket, wanted_rows).await?, &self.scope);
        if let Some(read_at) = reply.moment.filter(|_| prefix.is_none()) {
            let hides_expired = self.scope.hides_rows(&client.table);
            let unread = Unread { partition: &self.spot.partition, bucket, after: &self.spot.after, hides_expired };
            let is_reached = match &mut self.undo {
                Some(undo) => Box::pin(undo.reach(client, unread, read_at)).await?,
                None => false,
            };
            if !is_reached {
                (self.spot.moment, self.undo) = (Some(read_at), Some(UndoLog::new(read_at)));
            }
        }
        // A leader of release 0.1 gives no keys.
        let keys = reply.keys.into_iter().chain(std::iter::repeat_with(Bytes::new));
        let mut rows = VecDeque::from_iter(keys.zip(reply.values));
        let earlier =
            Vec::from_iter(self.undo.iter().flat_map(|undo| undo.between(&self.spot.after, &reply.resume_after)));
        let values = rows.iter().map(|(_, value)| value).chain(earlier.iter().map(|(_, value)| *value));
        let table = client.knowing_all(values).await?;
        if !earlier.is_empty() {
            let (mut merged, mut cells) = (BTreeMap::from_iter(rows), Cells::default());
            for (key, value) in earlier {
                match !value.is_empty() && Test(filter).holds_of_value(&table, value, &mut cells)? {
                    true => merged.insert(key.clone(), value.clone()),
                    false => merged.remove(key),
                };
            }
            rows = merged.into_iter().collect();
        }
        let size_bytes = 1 + rows.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>();
        let is_of_last_bucket = prefix.is_some() || bucket.bucket + 1 >= client.bucket_count(Some(partition));
        self.page = Some(Page { table, rows, size_bytes, is_of_last_bucket, resume_after: reply.resume_after });
        Ok(())
    }

    /// Gives out the rows in hand until one is refused. Each has the columns of its own schema.
    pub fn give(&mut self, mut take: impl FnMut(Vec<Value>) -> bool) -> Result<()> {
        let Some(page) = &mut self.page else { return Ok(()) };
        while let Some((key, value)) = page.rows.front() {
            if !take(decode_stored_value(&page.table, value)?) {
                self.spot.after = Bytes::copy_from_slice(&self.spot.after);
                return Ok(());
            }
            self.spot.after = if key.is_empty() { self.spot.after.clone() } else { key.clone() };
            page.rows.pop_front();
        }
        match (page.resume_after.is_empty(), page.is_of_last_bucket) {
            (false, _) => (self.spot.after, self.page) = (Bytes::copy_from_slice(&page.resume_after), None),
            (true, false) => self.begin(self.spot.bucket + 1),
            (true, true) => self.skip_partition(),
        }
        Ok(())
    }
}
