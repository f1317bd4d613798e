//! The rows with which a feed begins.

use super::place::Place;
use super::{Change, Changes, Event};
use crate::TableClient;
use crate::model::{BucketId, ErrorCode, Field, HISTORICAL, Result};
use crate::record::Op;
use crate::routes::MADE_UP;
use crate::walk::{Scope, Spot, Walk};

impl TableClient {
    /// Over the partitions that there were when the snapshot began. Later ones are read from their first changes.
    pub(super) async fn walk_snapshot(&self, place: &mut Place, spot: Spot) -> Result<Walk> {
        let routes = self.router.await_version(&self.table, place.version).await?;
        place.meet_undropped(&routes);
        let mut partitions = self.partitions().await?;
        partitions.retain(|name, id| routes.is_historical(name) && (*id <= place.newest || *id >= MADE_UP));
        partitions.extend(place.partitions.iter().map(|(id, partition)| (partition.name.clone(), *id)));
        partitions.retain(|name, _| {
            name != HISTORICAL && place.only.as_ref().is_none_or(|only| only == name || only == HISTORICAL)
        });
        Ok(Walk::new(partitions, Scope { with_expired: true, ..Scope::default() }, spot))
    }
}

impl Changes {
    pub(super) async fn fetch_rows(&mut self) -> Result<()> {
        let Some((partition, walk)) = self.walk.as_mut().and_then(|walk| Some((walk.partition_id()?, walk))) else {
            return Ok(());
        };
        let earlier = walk.spot.moment;
        match walk.fetch(&self.table, u64::MAX).await {
            Err(error) if error.code == ErrorCode::PartitionNotExist => self.logs.missing = Some(partition),
            fetched => fetched?,
        }
        if let Some(moment) = walk.spot.moment.filter(|moment| Some(*moment) != earlier) {
            let id = BucketId { table: self.table.table.id, partition, bucket: walk.spot.bucket };
            self.place.note_moment(&self.table.table, id, &walk.spot, moment);
            self.place.scanning = Some(walk.spot.clone());
        }
        Ok(())
    }

    pub(super) fn give_rows(&mut self, take: &mut impl FnMut(Change, &[Field]) -> bool) -> Result<()> {
        let Some(walk) = &mut self.walk else { return Ok(()) };
        if let Some(newer) = walk.table().filter(|table| table.schema_id > self.table.table.schema_id) {
            self.table.table = newer.clone();
        }
        let (Spot { partition, bucket, moment, .. }, table) = (walk.spot.clone(), &self.table);
        let (moment, time_ms) = (moment.unwrap_or_default(), jiff::Timestamp::now().as_millisecond());
        let (historical, offset) = (Some(moment.partition_id) != walk.partition_id(), moment.offset);
        let given = walk.give(|row| {
            let (partition, row) = (partition.clone(), table.fit(row));
            take(Change { partition, historical, bucket, offset, time_ms, op: Op::Insert, row }, table.table.columns())
        });
        self.place.scanning = walk.unfinished();
        given
    }

    /// Passes over the partition being read, which has turned out to be gone, once the routes agree.
    pub(super) async fn abandon_rows(&mut self) -> Result<Option<Event>> {
        let routes = self.table.router.await_version(&self.table.table, self.place.version).await?;
        let Some(walk) =
            self.walk.as_mut().filter(|walk| routes.partition_id(&walk.spot.partition) != walk.partition_id())
        else {
            return Ok(None);
        };
        let name = walk.spot.partition.clone();
        self.place.partitions.retain(|id, _| Some(*id) != walk.partition_id());
        walk.skip_partition();
        self.place.scanning = walk.unfinished();
        self.place.meet_undropped(&routes);
        Ok(Some(Event::PartitionDropped(name)))
    }
}
