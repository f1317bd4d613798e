//! The historical partition's reads: local entries first, and the lake for what they do not know.
//!
//! A local entry is removed only after the table's floor has been raised to a lake snapshot that
//! holds it. So a reader who looks locally first, and at the floor afterwards, misses nothing.

use std::collections::BTreeMap;

use bytes::Bytes;
use tabletd_core::rows::historical;

use super::hosted::{Hosted, PAGE_BYTES, READ_TIMEOUT};
use crate::kv::Page;
use crate::lake::Place;
use crate::model::{BucketId, Result, bail};
use crate::replica::RowsView;
use crate::runtime::Permit;

const ATTEMPTS: usize = 5;

fn local_key(place: &Place, key: &[u8]) -> Bytes {
    let mut local = Vec::with_capacity(4 + place.partition.len() + key.len());
    historical::key(&place.partition, key, &mut local);
    local.into()
}

impl Hosted {
    pub(super) async fn lookup_historical(&self, place: Place, keys: Vec<Bytes>) -> Result<(Vec<Bytes>, Permit)> {
        let _admitted = self.lakes.admit()?;
        let local_keys = keys.iter().map(|key| local_key(&place, key)).collect();
        let (mut values, mut permit) = self.lookup_local(place.bucket, local_keys).await?;
        let unknown: Vec<_> = (0..values.len()).filter(|index| values[*index].is_empty()).collect();
        values.iter_mut().for_each(|tagged| *tagged = tagged.slice_ref(historical::value(tagged).unwrap_or_default()));
        for indexes in unknown.chunks(1024) {
            let asked = self.lakes.get(place.clone(), indexes.iter().map(|index| keys[*index].clone()).collect());
            let found = self.by_deadline(READ_TIMEOUT, asked).await?;
            permit.try_grow(found.iter().map(Bytes::len).sum())?;
            indexes.iter().zip(found).for_each(|(index, value)| values[*index] = value);
        }
        Ok((values, permit))
    }

    pub(super) async fn scan_historical(
        &self,
        place: Place,
        prefix: Bytes,
        after: Bytes,
        max_rows: usize,
    ) -> Result<Page> {
        let (_admitted, table) = (self.lakes.admit()?, place.table.stored_id());
        // The lake first, so that it is no newer than the local entries. Those have all that it lacks, unless the floor rose.
        for _ in 0..ATTEMPTS {
            let (floor, local_prefix, local_after) =
                (self.lakes.floor(table), local_key(&place, &prefix), local_key(&place, &after));
            let (prefix, after) = (prefix.clone(), after.clone());
            let lake = self.lakes.read(place.clone(), move |store, slice| {
                Box::pin(async move { store.page(slice, &prefix, &after, max_rows.max(1024), PAGE_BYTES).await })
            });
            let lake = self.by_deadline(READ_TIMEOUT, lake).await?;
            let RowsView { reader, opening, applied, .. } = self.rows(place.bucket).await?;
            let read = move || reader.page(&local_prefix, &local_after, usize::MAX, PAGE_BYTES);
            let local = self.offload(place.bucket, opening, read).await?;
            if self.lakes.floor(table) == floor {
                let page = overlay(local.keys.into_iter().zip(local.values).collect(), lake, max_rows);
                return Ok(Page { applied: local.applied.or_later(applied), ..page });
            }
        }
        bail!(HistoricalPartitionThrottled, "the lake changes faster than it can be read")
    }

    pub(super) async fn count_historical(&self, place: Place) -> Result<u64> {
        let (mut count, mut after) = (0, Bytes::new());
        loop {
            let page = self.scan_historical(place.clone(), Bytes::new(), after, usize::MAX).await?;
            (count, after) = (count + page.values.len() as u64, page.resume_after);
            if after.is_empty() {
                return Ok(count);
            }
        }
    }

    /// The expired partitions that may have rows in this bucket of the historical partition.
    pub(super) async fn original_partitions(&self, bucket: BucketId) -> Result<Vec<String>> {
        let _admitted = self.lakes.admit()?;
        let RowsView { reader, opening, .. } = self.rows(bucket).await?;
        let routes = self
            .membership
            .routes
            .table(bucket.table)
            .filter(|routes| routes.historical_id() == Some(bucket.partition));
        let Some(routes) = routes else {
            bail!(UnknownTableOrBucket, "bucket {bucket} is not known here as historical")
        };
        self.lakes.raise_floor(routes.table.stored_id(), routes.expiry.lake_snapshot);
        let mut names = self.offload(bucket, opening, move || reader.original_partitions()).await?;
        let place = Place { table: routes.table.clone(), partition: String::new(), bucket };
        let lake = self.lakes.read(place, |store, slice| Box::pin(store.partitions(slice.table, slice.at_least)));
        names.extend(self.by_deadline(READ_TIMEOUT, lake).await?);
        names.sort();
        names.dedup();
        Ok(names)
    }
}

/// Lays a page of local entries over one of the lake's rows, as far as both reach.
fn overlay(local: Vec<(Bytes, Bytes)>, lake: Vec<(Bytes, Bytes)>, max_rows: usize) -> Page {
    let own = |(key, tagged): (Bytes, Bytes)| {
        let key = key.slice_ref(historical::split_key(&key).unwrap_or_default().1);
        (key, tagged.slice_ref(historical::value(&tagged).unwrap_or_default()))
    };
    let local: Vec<_> = local.into_iter().map(own).collect();
    let reach = [&local, &lake].into_iter().filter_map(|page| page.last()).map(|(key, _)| key.clone()).min();
    let Some(resume_after) = reach else { return Page::default() };
    let (mut merged, mut page) = (BTreeMap::from_iter(lake), Page { resume_after, ..Page::default() });
    merged.extend(local);
    for (key, value) in merged.range(..=page.resume_after.clone()).filter(|(_, value)| !value.is_empty()) {
        page.push(key.clone(), value.clone());
        if page.values.len() == max_rows {
            page.resume_after = key.clone();
            break;
        }
    }
    page
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn local_entries_hide_the_lakes_rows() {
        let local = |key: &str, value: &str| {
            let mut local = Vec::new();
            historical::key("2013", key.as_bytes(), &mut local);
            (local.into(), [value.as_bytes(), &[0; 8]].concat().into())
        };
        let lake = ["a", "b", "c", "e"].map(|key| (Bytes::from(key), Bytes::from(format!("old {key}")))).to_vec();
        let page = overlay(vec![local("a", ""), local("b", "new b"), local("d", "new d")], lake.clone(), 9);
        assert_eq!(
            (page.values, page.resume_after),
            (vec!["new b".into(), "old c".into(), "new d".into()], "d".into())
        );
        assert_eq!(overlay(vec![local("a", "")], lake.clone(), 9).resume_after, "a");
        assert_eq!(overlay(Vec::new(), lake, 2).resume_after, "b");
    }
}
