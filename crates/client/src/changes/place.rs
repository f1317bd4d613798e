//! Where a reader stands in a table's changelog. This is all that a cursor holds.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;

use crate::model::{BucketId, Departed, Ending, HISTORICAL, Offset, PartitionId, Result, Table, bail};
use crate::proto::LogPosition;
use crate::record::ChangeBatch;
use crate::routes::MADE_UP;
use crate::token::{self, Identity};
use crate::walk::Spot;
use crate::{TableClient, TableRoutes};

const CURSOR: &str = "cursor";
pub(super) const START_AGAIN: &str = "start again, with a snapshot";

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Place {
    #[prost(message, required, tag = 1)]
    table: Identity,
    #[prost(string, optional, tag = 2)]
    pub(super) only: Option<String>,
    /// Of the newest routes that it has followed.
    #[prost(uint64, tag = 3)]
    pub(super) version: u64,
    /// A partition with a higher id is yet to be met.
    #[prost(uint64, tag = 4)]
    pub(super) newest: PartitionId,
    /// Those that may have more changes.
    #[prost(btree_map = "uint64, message", tag = 5)]
    pub(super) partitions: BTreeMap<PartitionId, Partition>,
    /// Set while a snapshot's rows are being read.
    #[prost(message, optional, tag = 6)]
    pub(super) scanning: Option<Spot>,
    /// It began with a snapshot, so its reader may count on having every row.
    #[prost(bool, tag = 7)]
    pub(super) is_mirror: bool,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Partition {
    #[prost(string, tag = 1)]
    pub name: String,
    /// It has expired or retired, so its logs get no longer.
    #[prost(bool, tag = 2)]
    pub has_ended: bool,
    /// Each bucket's next.
    #[prost(uint64, repeated, tag = 3)]
    offsets: Vec<Offset>,
    /// Of the change before that, plus one. A forced election uses offsets again, but no epoch.
    #[prost(uint64, repeated, tag = 4)]
    epochs: Vec<u64>,
    #[prost(message, repeated, tag = 5)]
    pub marks: Vec<Mark>,
}

/// The snapshot's rows from here on were read later than the log has got, so they have its changes up to that moment.
#[derive(Clone, PartialEq, Message)]
pub(super) struct Mark {
    #[prost(message, required, tag = 1)]
    pub from: Spot,
    #[prost(uint64, tag = 2)]
    pub offset: Offset,
    #[prost(uint64, tag = 3)]
    pub epoch: u64,
}

impl Mark {
    /// Whether a log that ends with this offset and epoch cannot lead to the mark's moment.
    pub fn excludes(&self, end: Offset, epoch: u64) -> bool {
        self.offset != Offset::MAX && (epoch > self.epoch || (self.offset <= end && epoch != self.epoch))
    }
}

impl Place {
    /// It has no partition yet, and will pass over those that have ended.
    pub(super) fn new(routes: &TableRoutes, only: Option<String>) -> Self {
        let (table, version) = (Identity::of(&routes.table), routes.expiry.version);
        Self {
            table,
            only,
            version,
            newest: newest(routes),
            partitions: BTreeMap::new(),
            scanning: None,
            is_mirror: false,
        }
    }

    pub async fn open(cursor: &str, client: &TableClient) -> Result<Self> {
        let place: Self = token::open(CURSOR, cursor)?;
        place.table.check(CURSOR, &client.table)?;
        let fits = |table: &Table| {
            let has_all = |(id, own): (&PartitionId, &Partition)| {
                [own.offsets.len(), own.epochs.len()] == [table.bucket_count(*id) as usize; 2]
            };
            place.partitions.iter().all(has_all)
        };
        // It may have partitions whose bucket count the routes have yet to hear of.
        if !fits(&client.as_routed()) && !fits(&client.router.await_version(&client.table, place.version).await?.table)
        {
            bail!(InvalidRequest, "the cursor does not have the buckets of {}", client.table.path);
        }
        Ok(place)
    }

    pub(super) fn cursor(&self) -> String {
        token::seal(CURSOR, self)
    }

    pub(super) fn wants(&self, name: &str) -> bool {
        self.only.as_deref().is_none_or(|only| name == only || name == HISTORICAL)
    }

    /// From its first change.
    pub(super) fn add(&mut self, table: &Table, id: PartitionId, name: &str, has_ended: bool) {
        let zeros = vec![0; table.bucket_count(id) as usize];
        let new =
            || Partition { name: name.into(), has_ended, offsets: zeros.clone(), epochs: zeros, marks: Vec::new() };
        self.partitions.entry(id).or_insert_with(new);
    }

    pub(super) fn next(&self, id: BucketId) -> Option<Offset> {
        Some(self.partitions.get(&id.partition)?.offsets[id.bucket as usize])
    }

    pub(super) fn epoch(&self, id: BucketId) -> Option<u64> {
        self.partitions.get(&id.partition)?.epochs[id.bucket as usize].checked_sub(1)
    }

    pub(super) fn advance(&mut self, id: BucketId, offset: Offset, epoch: Option<u64>) {
        let (partition, bucket) =
            (self.partitions.get_mut(&id.partition).expect("it is being read"), id.bucket as usize);
        partition.offsets[bucket] = offset;
        partition.epochs[bucket] = epoch.filter(|_| offset > 0).map_or(0, |epoch| epoch + 1);
        partition.marks.retain(|mark| mark.from.bucket != id.bucket || mark.offset > offset);
    }

    /// For people.
    pub(super) fn name(&self, id: BucketId) -> String {
        match self.partitions.get(&id.partition).filter(|partition| !partition.name.is_empty()) {
            Some(partition) => format!("bucket {} of partition {}", id.bucket, partition.name),
            None => format!("bucket {}", id.bucket),
        }
    }

    /// The snapshot reads the rows of `id` from this spot on as of `moment`.
    pub(super) fn note_moment(&mut self, table: &Table, id: BucketId, spot: &Spot, moment: LogPosition) {
        let from = Spot { after: Bytes::copy_from_slice(&spot.after), moment: None, ..spot.clone() };
        if moment.partition_id != id.partition {
            self.add(table, moment.partition_id, HISTORICAL, false);
            // It has retired, so the rows have all that is in its own log.
            let all = Mark { from: from.clone(), offset: Offset::MAX, epoch: 0 };
            self.partitions.entry(id.partition).and_modify(|own| own.marks.push(all));
        } else if spot.after.is_empty() {
            return self.advance(id, moment.offset, Some(moment.epoch));
        }
        let log = self.partitions.get_mut(&moment.partition_id).expect("it is being read");
        if moment.offset > log.offsets[id.bucket as usize] {
            log.marks.push(Mark { from, offset: moment.offset, epoch: moment.epoch });
        }
    }

    /// Whether it carries on where a partition stops that has yet to be read.
    pub(super) fn is_waiting(&self, id: PartitionId) -> bool {
        let own = &self.partitions[&id];
        let precedes = |(other_id, other): (&PartitionId, &Partition)| match other.name == own.name {
            true => !own.has_ended || *other_id < id,
            false => own.name == HISTORICAL,
        };
        self.partitions.iter().filter(|(_, other)| other.has_ended).any(precedes)
    }

    /// For a batch of the historical partition: the one that it was made to, if that has yet to be read.
    pub(super) fn preceding(&self, log: BucketId, batch: &ChangeBatch) -> Option<PartitionId> {
        let name = batch.original_partition().filter(|_| self.version > 0)?;
        match batch.original_partition_id() {
            // Fluss's writers give only the name, which is free again once the historical partition has ended.
            0 => {
                let is_over = self.partitions[&log.partition].has_ended;
                let is_it = |own: &Partition| own.name == name && (own.has_ended || !is_over);
                self.partitions.iter().find(|(_, own)| is_it(own)).map(|(id, _)| *id)
            }
            id => (id < MADE_UP && (id > self.newest || self.partitions.contains_key(&id))).then_some(id),
        }
    }

    /// All its changes have been read. Gives its name if its rows have left the table.
    pub(super) fn finish(&mut self, id: PartitionId, routes: &TableRoutes) -> Result<Option<String>> {
        let Some(name) = self.partitions.get(&id).map(|partition| partition.name.clone()) else { return Ok(None) };
        let has_rows = if name == HISTORICAL { routes.historical_id().is_some() } else { routes.is_historical(&name) };
        if name == HISTORICAL && !has_rows && self.is_mirror {
            bail!(
                OffsetOutOfRange,
                "{HISTORICAL} was switched off, so expired rows have left the table; {START_AGAIN}"
            );
        }
        self.partitions.remove(&id);
        Ok((!has_rows).then_some(name))
    }

    /// They are read from their first changes again, even if they have since expired.
    pub(super) fn meet_undropped(&mut self, routes: &TableRoutes) {
        let (expiry, since) = (&routes.expiry, std::mem::replace(&mut self.version, routes.expiry.version));
        for (id, _) in expiry.undropped.iter().filter(|(_, version)| **version > since) {
            let expired = expiry.departed.get(id).filter(|gone| gone.how == Ending::Expired).map(|gone| &gone.name);
            let name = routes.partition_names.get(id).or(expiry.ended.get(id).map(|ended| &ended.name)).or(expired);
            if let Some(name) = name.filter(|name| *id <= self.newest && self.wants(name)) {
                self.add(&routes.table, *id, name, !routes.partition_names.contains_key(id));
            }
        }
    }

    /// Switching it on brings back the rows that the lake has, with no change to tell of them.
    fn check_no_rows_are_back(&self, historical: PartitionId, routes: &TableRoutes) -> Result<()> {
        let takes_over = self.partitions.iter().any(|(id, other)| *id != historical && other.name == HISTORICAL);
        if self.is_mirror && !takes_over && routes.expiry.lake_snapshot > 0 {
            bail!(
                OffsetOutOfRange,
                "{HISTORICAL} was switched on, so expired rows are back in the table; {START_AGAIN}"
            );
        }
        Ok(())
    }

    /// Takes in what has come and gone, up to the first partition whose rows have left the table, which it names.
    pub(super) fn follow(&mut self, routes: &TableRoutes) -> Result<Option<String>> {
        self.meet_undropped(routes);
        for id in Vec::from_iter(self.partitions.keys().copied()) {
            if let Some(name) = self.follow_known(id, routes)? {
                return Ok(Some(name));
            }
        }
        let expiry = &routes.expiry;
        if expiry.forgotten > self.newest {
            bail!(
                OffsetOutOfRange,
                "partitions have come and expired, and their changes are no longer kept; {START_AGAIN}"
            );
        }
        let mut all = BTreeMap::from_iter(routes.partition_names.iter().map(|(id, name)| (*id, name)));
        all.extend(expiry.ended.iter().map(|(id, ended)| (*id, &ended.name)));
        all.extend(expiry.departed.iter().map(|(id, departed)| (*id, &departed.name)));
        all.retain(|id, name| *id > self.newest && self.wants(name));
        for (id, name) in all {
            if name == HISTORICAL {
                self.check_no_rows_are_back(id, routes)?;
            }
            match expiry.departed.get(&id) {
                None => self.add(&routes.table, id, name, !routes.partition_names.contains_key(&id)),
                Some(Departed { how: Ending::Expired, offsets, .. }) => check_all_read(name, 0, *offsets)?,
                Some(_) if self.partitions.values().any(|other| other.name == *name) => {}
                Some(_) => {
                    self.newest = id;
                    return Ok(Some(name.clone()));
                }
            }
        }
        self.newest = self.newest.max(newest(routes));
        Ok(None)
    }

    fn follow_known(&mut self, id: PartitionId, routes: &TableRoutes) -> Result<Option<String>> {
        let partition = self.partitions.get_mut(&id).expect("it is being read");
        partition.has_ended = routes.expiry.ended.contains_key(&id);
        match routes.expiry.departed.get(&id) {
            _ if partition.has_ended || routes.partition_names.contains_key(&id) || self.version == 0 => Ok(None),
            Some(Departed { how: Ending::Dropped, .. }) => Ok(self.partitions.remove(&id).map(|gone| gone.name)),
            departed => {
                check_all_read(
                    &partition.name,
                    partition.offsets.iter().sum(),
                    departed.and_then(|gone| gone.offsets),
                )?;
                self.finish(id, routes)
            }
        }
    }
}

fn check_all_read(name: &str, read: u64, all: Option<u64>) -> Result<()> {
    match all.and_then(|all| all.checked_sub(read)) {
        Some(0) => Ok(()),
        Some(unread) => bail!(
            OffsetOutOfRange,
            "partition {name} has expired, and its last {unread} changes are no longer kept; {START_AGAIN}"
        ),
        None => bail!(OffsetOutOfRange, "partition {name} is gone, with any changes that were not read; {START_AGAIN}"),
    }
}

fn newest(TableRoutes { partitions, expiry, .. }: &TableRoutes) -> PartitionId {
    let ids =
        partitions.values().chain(expiry.retired.values()).chain(expiry.ended.keys()).chain(expiry.departed.keys());
    ids.copied().fold(expiry.forgotten, PartitionId::max)
}
