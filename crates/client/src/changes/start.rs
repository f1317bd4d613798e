//! Where a reader without a cursor starts.

use futures::{StreamExt, stream};

use super::ChangesFrom;
use super::place::Place;
use crate::model::text::{self, quote};
use crate::model::{BucketId, ErrorCode, HISTORICAL, Offset, PartitionId, Result, bail};
use crate::{TableClient, TableRoutes, proto};

impl TableClient {
    /// Also gives what it has learnt of each log.
    pub(super) async fn first_place(
        &self,
        from: &ChangesFrom,
    ) -> Result<(Place, Vec<(BucketId, proto::ListOffsetsResponse)>)> {
        if from.snapshot && (from.time_ms.is_some() || !from.offsets.is_empty()) {
            bail!(InvalidRequest, "a snapshot starts at no time or offset");
        }
        let routes = self.router.fresh(&self.table).await?;
        let mut place = self.choose_partitions(from, &routes)?;
        self.check_no_partition_expired_since(from)?;
        let buckets = place.partitions.keys().flat_map(|id| self.buckets_of(*id));
        let asks = Vec::from_iter(buckets.map(|id| {
            let asked = asked_offset(from, &routes, &place.partitions[&id.partition].name, id.bucket);
            async move { (id, asked, self.offsets(id, from.time_ms.filter(|_| asked.is_none())).await) }
        }));
        let (mut logs, mut gone) = (Vec::new(), Vec::new());
        for (id, asked, log) in stream::iter(asks).buffered(32).collect::<Vec<_>>().await {
            match log {
                Err(error) if error.code == ErrorCode::PartitionNotExist => gone.push(id.partition),
                log => {
                    let (log, name) = (log?, &place.partitions[&id.partition].name);
                    // A live partition has no changes in the historical one yet.
                    let is_ahead = name == HISTORICAL
                        && from
                            .partition
                            .as_ref()
                            .is_some_and(|only| only != HISTORICAL && !routes.is_historical(only));
                    let is_at_end = is_ahead || (from.snapshot && !self.table.is_log());
                    let next = if is_at_end { log.high_watermark } else { first_offset(&place.name(id), asked, &log)? };
                    place.advance(id, next, log.epoch_before(next));
                    logs.push((id, log));
                }
            }
        }
        place.partitions.retain(|id, _| !gone.contains(id));
        logs.retain(|(id, _)| !gone.contains(&id.partition));
        Ok((place, logs))
    }

    fn choose_partitions(&self, from: &ChangesFrom, routes: &TableRoutes) -> Result<Place> {
        let (mut place, only) = (Place::new(routes, from.partition.clone()), from.partition.as_deref());
        only.filter(|only| *only != HISTORICAL).iter().try_for_each(|only| self.table.check_partition_name(only))?;
        if !self.table.is_partitioned() && only.is_none() {
            place.add(&self.table, 0, "", false);
        }
        // With the name of an expired partition, offsets are those of the historical one.
        let is_historical = only.is_some_and(|name| routes.is_historical(name));
        let with_ended = !from.snapshot && (from.offsets.is_empty() || !is_historical);
        let ended = routes
            .expiry
            .ended
            .iter()
            .filter(|(_, ended)| with_ended && from.time_ms.is_none_or(|time_ms| time_ms <= ended.at_ms));
        let ended = ended.map(|(id, ended)| (&ended.name, *id, true));
        for (name, id, has_ended) in ended.chain(routes.partitions.iter().map(|(name, id)| (name, *id, false))) {
            if place.wants(name) {
                place.add(&routes.table, id, name, has_ended);
            }
        }
        let is_known = |name: &str| {
            routes.partitions.contains_key(name)
                || routes.expiry.ended.values().any(|ended| with_ended && ended.name == name)
        };
        if let Some(only) = only.filter(|only| !is_historical && !is_known(only)) {
            routes.table.check_not_left_to_lake(&routes.expiry, only)?;
            if !from.follow {
                bail!(PartitionNotExist, "table {} has no partition {}", self.table.path, quote(only));
            }
        }
        let is_read = |(name, bucket): &(String, u32)| {
            let has_bucket = |id: PartitionId| *bucket < routes.table.bucket_count(id);
            (is_historical && only == Some(name) && routes.historical_id().is_some_and(has_bucket))
                || place.partitions.iter().any(|(id, read)| read.name == *name && has_bucket(*id))
        };
        match from.offsets.keys().find(|place| !is_read(place)) {
            Some((name, bucket)) if name.is_empty() && !self.table.is_partitioned() => {
                bail!(InvalidRequest, "there is no bucket {bucket}")
            }
            Some((name, bucket)) => {
                bail!(InvalidRequest, "bucket {bucket} of partition {} is not being read", quote(name))
            }
            None => Ok(place),
        }
    }

    /// A partition takes its changelog with it, some time after it has expired.
    fn check_no_partition_expired_since(&self, from: &ChangesFrom) -> Result<()> {
        let (Some(time_ms), Some(rule), Some(routes)) =
            (from.time_ms, &self.table.options.auto_partition, self.router.routes.table(self.table.id))
        else {
            return Ok(());
        };
        let (time_ms, now_ms) = (time_ms.max(self.table.history.created_ms), jiff::Timestamp::now().as_millisecond());
        let first_period = rule.current(time_ms.min(now_ms));
        let mut kept = routes.expiry.ended.values().filter_map(|ended| rule.period(&ended.name).ok());
        let is_missed = match &from.partition {
            None => first_period < routes.expiry.horizon && kept.all(|period| period > first_period),
            Some(name) => {
                routes.is_historical(name)
                    && rule.period(name)? >= first_period
                    && routes.expiry.ended.values().all(|ended| ended.name != *name)
            }
        };
        if is_missed {
            bail!(
                OffsetOutOfRange,
                "partition {} has expired since that time, and its changes are no longer kept; start later, \
                 or give no time to start at the oldest change that is kept",
                from.partition.clone().unwrap_or_else(|| rule.name(first_period))
            );
        }
        Ok(())
    }
}

fn asked_offset(from: &ChangesFrom, routes: &TableRoutes, partition: &str, bucket: u32) -> Option<Offset> {
    let asked = |name: &str| from.offsets.get(&(name.into(), bucket)).copied();
    asked(partition).or_else(|| asked(from.partition.as_ref().filter(|only| routes.is_historical(only))?))
}

fn first_offset(bucket: &str, asked: Option<Offset>, log: &proto::ListOffsetsResponse) -> Result<Offset> {
    let proto::ListOffsetsResponse { log_start, high_watermark, at_time, trimmed_until_ms, .. } = *log;
    if let Some(millis) = trimmed_until_ms {
        bail!(
            OffsetOutOfRange,
            "{bucket} no longer has its changes up to {} (see table.log.ttl); start after that, \
             or give no time to start at the oldest change that is kept",
            text::utc(millis)
        );
    }
    let next = asked.or(at_time).unwrap_or(log_start);
    if !(log_start..=high_watermark).contains(&next) {
        bail!(OffsetOutOfRange, "{bucket} holds offsets {log_start} to {high_watermark}, not {next}");
    }
    Ok(next)
}
