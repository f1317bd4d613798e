//! A table's changes, as a feed that can be resumed and never skips in silence.

mod lag;
mod logs;
mod place;
mod snapshot;
mod start;

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
pub use lag::Lag;
use logs::{Logs, PAUSE_AFTER_FAILURE, POLL};
pub(crate) use place::Place;
use place::{Mark, START_AGAIN};
use tokio::time::{Instant, sleep};

use crate::TableClient;
use crate::model::{BucketId, Field, HISTORICAL, PartitionId, Result, Schema, Value, bail};
use crate::record::{Cells, ChangeBatch, Op, Test, decode_row};
use crate::walk::{Spot, Walk};

/// A follower that has heard nothing for so long is told that all is well.
const QUIET_MAX: Duration = Duration::from_secs(5);

/// Which changes to read.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ChangesFrom {
    /// Only this partition.
    pub partition: Option<String>,
    /// Keep waiting for new changes, and new partitions. Otherwise stop at what is committed now.
    pub follow: bool,
    /// Where buckets start, by partition name (empty if there are none) and bucket. The changes that were made to
    /// partitions after they had expired are under `__historical__`.
    pub offsets: BTreeMap<(String, u32), u64>,
    /// Where the other buckets start, in milliseconds since 1970. It fails if changes since then have
    /// been trimmed. Without it, they start at the oldest change kept.
    pub time_ms: Option<i64>,
    /// Start with every row, as an insert, and then give every later change. A log table's rows are its changes.
    pub snapshot: bool,
    /// Go on from a [`Changes::cursor`], whatever the three fields above say. Reading fails with `OffsetOutOfRange` if
    /// that cannot give exactly the rest.
    pub cursor: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Change {
    /// Empty in an unpartitioned table.
    pub partition: String,
    /// The partition has expired, so the bucket and the offset are those of `__historical__`.
    pub historical: bool,
    pub bucket: u32,
    pub offset: u64,
    pub time_ms: i64,
    pub op: Op,
    /// One value for each column of [`Changes::schema`].
    pub row: Vec<Value>,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// At least one.
    Changes(Vec<Change>),
    /// All rows of this partition have left the table: it was dropped, or has expired with nothing to stand in for it.
    PartitionDropped(String),
    /// No row has changed, but the cursor may have.
    Progress,
}

#[doc(hidden)]
pub enum Ready {
    /// For [`Changes::give`], which may yet find none.
    Changes,
    Event(Event),
    End,
}

/// Changes, in order for each key and within each bucket. Rows gain the columns that are added meanwhile.
pub struct Changes {
    /// With the newest schema met so far.
    table: TableClient,
    follows: bool,
    /// Even a log table's reader then stops at what was lost to damage.
    is_resumed: bool,
    /// An encoded condition.
    filter: Bytes,
    place: Place,
    logs: Logs,
    /// Over a snapshot's rows.
    walk: Option<Box<Walk>>,
    /// `None` if it must look at the routes before it reads on.
    discovered_at: Option<Instant>,
    /// `None` if the place has moved since the caller last heard of it.
    told_at: Option<Instant>,
}

impl TableClient {
    /// A partition's changes outlast its expiry by `table.log.ttl`, and come before those that were made to it since.
    pub async fn changes(&self, from: ChangesFrom) -> Result<Changes> {
        if from.cursor.is_some() || (from.snapshot && !self.table.is_log()) {
            self.require_second_level("a cursor or a snapshot").await?;
        }
        let (mut logs, is_resumed) = (Logs::new(self.clone(), from.follow), from.cursor.is_some());
        let mut place = match &from.cursor {
            Some(cursor) => Place::open(cursor, self).await?,
            None => {
                let (mut place, known) = self.first_place(&from).await?;
                match from.snapshot && !self.table.is_log() {
                    true => (place.scanning, place.is_mirror) = (Some(Spot::default()), true),
                    false => known.iter().for_each(|(id, log)| logs.learn(&place, *id, log)),
                }
                place
            }
        };
        if from.partition.is_some() && from.partition != place.only {
            bail!(InvalidRequest, "the cursor is not of that partition");
        }
        let walk = match place.scanning.clone() {
            Some(spot) => Some(Box::new(self.walk_snapshot(&mut place, spot).await?)),
            None => None,
        };
        let discovered_at = (!is_resumed && walk.is_none()).then(Instant::now);
        let (table, follows, filter) = (self.clone(), from.follow, Bytes::new());
        Ok(Changes { table, follows, is_resumed, filter, place, logs, walk, discovered_at, told_at: None })
    }
}

impl Changes {
    /// The columns of the rows that were given last.
    pub fn schema(&self) -> &Schema {
        self.table.schema()
    }

    /// Resumes after the last event. It covers every bucket, also of partitions that are yet to be made.
    pub fn cursor(&self) -> String {
        self.place.cursor()
    }

    /// Whether rows of the snapshot may still follow.
    pub fn is_in_snapshot(&self) -> bool {
        self.walk.is_some()
    }

    /// `None` at the end, which a follower never reaches. After an error, go on from the last cursor.
    pub async fn next_event(&mut self) -> Result<Option<Event>> {
        loop {
            match self.ready().await? {
                Ready::Changes => {}
                Ready::Event(event) => return Ok(Some(event)),
                Ready::End => return Ok(None),
            }
            let (mut changes, at_once) = (Vec::new(), self.table.rows_at_once());
            self.give(&mut |change, _| (changes.len() < at_once).then(|| changes.push(change)).is_some()).await?;
            if !changes.is_empty() {
                return Ok(Some(Event::Changes(changes)));
            }
        }
    }

    /// Like [`Self::next_event`], for a caller that wants only the changes.
    pub async fn next_batch(&mut self) -> Result<Option<Vec<Change>>> {
        while let Some(event) = self.next_event().await? {
            if let Event::Changes(changes) = event {
                return Ok(Some(changes));
            }
        }
        Ok(None)
    }

    pub(crate) fn only_where(self, filter: Bytes) -> Self {
        Self { filter, ..self }
    }

    /// Stops at a partition whose rows have left the table, and names it.
    async fn discover(&mut self) -> Result<Option<String>> {
        if self.table.table.is_partitioned() {
            let routes = self.table.router.await_version(&self.table.table, self.place.version).await?;
            let known = (self.place.newest, self.place.partitions.len());
            if let Some(name) = self.place.follow(&routes)? {
                self.discovered_at = None;
                return Ok(Some(name));
            }
            self.told_at.take_if(|_| known != (self.place.newest, self.place.partitions.len()));
        }
        self.logs.survey(&self.place).await?;
        self.discovered_at = Some(Instant::now());
        Ok(None)
    }

    async fn on_missing(&mut self, id: PartitionId) -> Result<Option<Event>> {
        sleep(PAUSE_AFTER_FAILURE).await;
        self.discovered_at = None;
        if self.walk.is_some() {
            return self.abandon_rows().await;
        }
        let routes = self.table.router.fresh(&self.table.table).await?;
        // Below format level 2, the routes do not say what has become of it.
        let Some(partition) = self.place.partitions.get(&id).filter(|_| routes.expiry.version == 0) else {
            return Ok(None);
        };
        if routes.table.is_expired(&routes.expiry, &partition.name)
            && self.logs.unread(&self.place).any(|(log, _)| log.partition == id)
        {
            bail!(OffsetOutOfRange, "partition {} has expired before all its changes were read", partition.name);
        }
        Ok(self.place.finish(id, &routes)?.map(Event::PartitionDropped))
    }

    /// What has become of partitions.
    async fn news(&mut self) -> Result<Option<Event>> {
        loop {
            let is_due = |at: Instant| self.follows && self.table.table.is_partitioned() && at.elapsed() >= POLL;
            let event = if let Some(id) = self.logs.missing.take() {
                self.on_missing(id).await?
            } else if let Some(walk) = &self.walk {
                if walk.partition_id().is_some() {
                    return Ok(None);
                }
                (self.walk, self.place.scanning) = (None, None);
                Some(Event::Progress)
            } else if self.discovered_at.is_none_or(is_due) {
                self.discover().await?.map(Event::PartitionDropped)
            } else if let Some(id) = self.logs.exhausted(&self.place) {
                let routes = self.table.router.await_version(&self.table.table, self.place.version).await?;
                Some(self.place.finish(id, &routes)?.map_or(Event::Progress, Event::PartitionDropped))
            } else {
                return Ok(None);
            };
            if event.is_some() {
                return Ok(event);
            }
        }
    }

    /// Says whether all of the batch was taken.
    fn give_batch(
        &mut self,
        id: BucketId,
        batch: &ChangeBatch,
        take: &mut impl FnMut(Change, &[Field]) -> bool,
    ) -> Result<bool> {
        let (header, original, next) = (&batch.header, batch.original_partition(), self.place.next(id).unwrap_or(0));
        if self.is_resumed && (header.is_placeholder || header.base_offset > next) {
            bail!(
                OffsetOutOfRange,
                "{} has lost changes from offset {next} on to damage; {START_AGAIN}",
                self.place.name(id)
            );
        }
        let own = &self.place.partitions[&id.partition];
        let (name, epoch) = (original.unwrap_or(&own.name), header.leader_epoch.0);
        let marks = own.marks.iter().filter(|mark| mark.from.bucket == id.bucket);
        if marks.clone().any(|mark| mark.excludes(header.end_offset(), epoch)) {
            return Err(logs::forked(&self.place, id, header.base_offset));
        }
        let in_snapshot = in_snapshot(batch, &Vec::from_iter(marks.filter(|mark| mark.from.partition == name)))?;
        let (table, mut offsets, mut refused, mut cells) = (&self.table, header.base_offset.., None, Cells::default());
        let (columns, historical) = (table.table.columns_at(header.schema_id)?, original.is_some());
        if self.place.only.as_deref().is_none_or(|only| only == name || only == HISTORICAL) {
            batch.each_row(columns, |op, row| {
                let offset = offsets.next().expect("it has no end");
                let is_new = offset >= next && in_snapshot.get((offset - header.base_offset) as usize) != Some(&true);
                if is_new && refused.is_none() && Test(&self.filter).holds(columns, Some(row), &mut cells)? {
                    let (partition, row) = (name.into(), table.fit(decode_row(columns, row)?));
                    let change =
                        Change { partition, historical, bucket: id.bucket, offset, time_ms: header.time_ms, op, row };
                    refused = (!take(change, table.table.columns())).then_some(offset);
                }
                Ok(())
            })?;
        }
        if refused.is_none_or(|offset| offset > next) {
            self.place.advance(id, refused.unwrap_or(header.end_offset()), Some(epoch));
        }
        Ok(refused.is_none())
    }

    fn give_changes(&mut self, take: &mut impl FnMut(Change, &[Field]) -> bool) -> Result<()> {
        let schema_id = self.table.table.schema_id;
        while let Some((id, batch)) = self.logs.fetched.pop_front_if(|(_, batch)| batch.header.schema_id <= schema_id) {
            if let Some(unread) = self.place.preceding(id, &batch) {
                self.logs.fetched.retain(|(other, _)| *other != id);
                self.logs.missing = Some(unread);
            } else if batch.header.base_offset < self.logs.end(id) && !self.give_batch(id, &batch, take)? {
                self.logs.fetched.push_front((id, batch));
                break;
            }
        }
        Ok(())
    }
}

/// For a server that reads on others' behalf.
#[doc(hidden)]
impl Changes {
    /// Waiting then takes no memory: only [`Self::fetch`] does, and little at a time.
    pub fn spare_memory(&mut self) {
        self.logs.is_sparing = true;
        self.walk.iter_mut().for_each(|walk| walk.may_put_back = true);
    }

    /// What has been fetched and not given out.
    pub fn held_bytes(&self) -> usize {
        let of_rows = self.walk.as_ref().map_or(0, |walk| walk.held_bytes());
        of_rows + self.logs.fetched.iter().map(|(_, batch)| batch.bytes.len()).sum::<usize>()
    }

    pub fn bucket_count(&self) -> usize {
        self.place.partitions.keys().map(|id| self.table.bucket_count(Some(*id)) as usize).sum()
    }

    /// Forgets what has been fetched, so that it is fetched again.
    pub fn put_back(&mut self) {
        self.walk.iter_mut().for_each(|walk| walk.put_back());
        self.logs.fetched.clear();
    }

    pub async fn ready(&mut self) -> Result<Ready> {
        let event = loop {
            if !self.logs.fetched.is_empty() {
                return Ok(Ready::Changes);
            }
            if let Some(event) = Box::pin(self.news()).await? {
                break event;
            }
            if self.walk.is_some() {
                return Ok(Ready::Changes);
            }
            let has_backlog = self.logs.poll(&self.place).await;
            // A backlog must not keep the other buckets from being heard.
            if has_backlog && !self.logs.hear(&self.place, false).await? {
                return Ok(Ready::Changes);
            }
            match self.told_at.filter(|at| at.elapsed() < QUIET_MAX) {
                _ if has_backlog => {}
                None => break Event::Progress,
                Some(_) if self.logs.is_polling() => drop(self.logs.hear(&self.place, true).await?),
                Some(_) if self.follows => sleep(POLL).await,
                Some(_) => return Ok(Ready::End),
            }
        };
        self.told_at = Some(Instant::now());
        Ok(Ready::Event(event))
    }

    pub async fn fetch(&mut self) -> Result<()> {
        if self.walk.is_some() { Box::pin(self.fetch_rows()).await } else { self.logs.fetch(&self.place).await }
    }

    /// Gives out changes, possibly none, until one is refused. It does not wait for any.
    pub async fn give(&mut self, take: &mut impl FnMut(Change, &[Field]) -> bool) -> Result<()> {
        self.fetch().await?;
        if self.walk.is_some() {
            return self.give_rows(take);
        }
        let Some(schema_id) = self.logs.fetched.front().map(|(_, batch)| batch.header.schema_id) else {
            return Ok(());
        };
        self.table.table = self.table.knowing(schema_id).await?;
        let mut is_told = false;
        self.give_changes(&mut |change, columns| {
            is_told = true;
            take(change, columns)
        })?;
        self.told_at = is_told.then(Instant::now);
        Ok(())
    }
}

/// For each of a batch's changes, whether the snapshot's row had it already. It is empty if there are no marks.
fn in_snapshot(batch: &ChangeBatch, marks: &[&Mark]) -> Result<Vec<bool>> {
    let records = (batch.header.base_offset..).zip(batch.records()).take_while(|_| !marks.is_empty());
    let is_in = |offset, key| {
        marks.iter().rfind(|mark| *mark.from.after < *batch.own_key(key)).is_some_and(|mark| offset < mark.offset)
    };
    records.map(|(offset, record)| Ok(is_in(offset, record?.key))).collect()
}
