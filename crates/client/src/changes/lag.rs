//! How far behind a cursor is.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};

use super::ChangesFrom;
use crate::TableClient;
use crate::model::{Error, Result};
use crate::record::BatchHeader;

#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Lag {
    /// Those yet to be read, over all buckets. An update takes two.
    pub offsets: u64,
    /// Of the oldest of them.
    pub age: Duration,
    /// That age, as a share of `table.log.ttl`.
    pub retention_used: f64,
}

impl TableClient {
    /// It fails as resuming would.
    pub async fn lag(&self, cursor: &str) -> Result<Lag> {
        let mut changes = self.changes(ChangesFrom { cursor: Some(cursor.into()), ..Default::default() }).await?;
        while changes.discover().await?.is_some() {}
        let unread = Vec::from_iter(changes.logs.unread(&changes.place));
        let time_of_next = Vec::from_iter(unread.iter().map(|&(id, _)| {
            let first = self.fetch_committed(id, changes.place.next(id).unwrap_or(0), Some(1));
            async { Ok::<_, Error>(BatchHeader::peek(&first.await?.batches)?.time_ms) }
        }));
        let oldest_ms =
            stream::iter(time_of_next).buffer_unordered(16).try_collect::<Vec<_>>().await?.into_iter().min();
        let age_ms = oldest_ms.map_or(0, |oldest_ms| jiff::Timestamp::now().as_millisecond() - oldest_ms);
        let (age, offsets) = (Duration::from_millis(age_ms.max(0) as u64), unread.iter().map(|(_, count)| count).sum());
        Ok(Lag {
            offsets,
            age,
            retention_used: self.table.options.log_ttl.map_or(0.0, |ttl| age.div_duration_f64(ttl)),
        })
    }
}
