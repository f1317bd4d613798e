//! Lookups and counts.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, future, stream};

use super::TableClient;
use super::router::Route;
use super::rows::RowEncoder;
use super::transport::within;
use crate::wire;

use crate::model::{BucketId, ErrorCode, NodeId, Result, Value, error};
use crate::proto::{self, bucket_lookup_request, bucket_lookup_response};

const BUCKETS_AT_ONCE: usize = 32;
const KEYS_PER_REQUEST: usize = 8192;
/// What each reply should come to, once a lookup has proved too large for one.
const SPLIT_REPLY_BYTES: usize = 8 << 20;

#[derive(Default)]
struct Wanted {
    keys: Vec<Bytes>,
    /// Where each key's answer goes.
    places: Vec<usize>,
    values: Option<Vec<Bytes>>,
}

impl TableClient {
    /// One answer for each key, in order. It fails for a key whose partition is only in the lake.
    pub async fn lookup<K: AsRef<[Value]>>(&self, keys: &[K]) -> Result<Vec<Option<Vec<Value>>>> {
        let mut rows = Vec::with_capacity(keys.len());
        for keys in keys.chunks(KEYS_PER_REQUEST) {
            rows.extend(self.decode(&self.lookup_stored(keys, &|_| future::ok(())).await?).await?);
        }
        Ok(rows)
    }

    /// The rows as they are stored. `charge` is told the size of each reply, and may end the lookup.
    #[doc(hidden)]
    pub async fn lookup_stored<K: AsRef<[Value]>, F: Future<Output = Result<()>>>(
        &self,
        keys: &[K],
        charge: &impl Fn(usize) -> F,
    ) -> Result<Vec<Bytes>> {
        match self.lookup_by_known_routes(keys, charge).await {
            // The routes are fresh now, and the name may belong to a new partition.
            Err(error) if error.code == ErrorCode::PartitionNotExist => self.lookup_by_known_routes(keys, charge).await,
            values => values,
        }
    }

    async fn lookup_by_known_routes<K: AsRef<[Value]>, F: Future<Output = Result<()>>>(
        &self,
        keys: &[K],
        charge: &impl Fn(usize) -> F,
    ) -> Result<Vec<Bytes>> {
        let mut wanted = self.group_keys(keys).await?;
        self.ask_each_leader_once(&mut wanted).await;
        charge(wanted.values().flat_map(|wanted| wanted.values.iter().flatten()).map(Bytes::len).sum()).await?;
        let mut retries = Vec::new();
        for (bucket, wanted) in wanted.iter_mut().filter(|(_, wanted)| wanted.values.is_none()) {
            retries.push(async move {
                self.lookup_bucket(*bucket, &wanted.keys, charge).await.map(|values| wanted.values = Some(values))
            });
        }
        stream::iter(retries).buffer_unordered(BUCKETS_AT_ONCE).try_collect::<()>().await?;
        let mut stored = vec![Bytes::new(); keys.len()];
        for Wanted { places, values, .. } in wanted.into_values() {
            places.into_iter().zip(values.unwrap_or_default()).for_each(|(place, value)| stored[place] = value);
        }
        Ok(stored)
    }

    async fn group_keys<K: AsRef<[Value]>>(&self, keys: &[K]) -> Result<BTreeMap<BucketId, Wanted>> {
        let (mut wanted, mut encoder, mut refreshed) = (BTreeMap::<_, Wanted>::new(), RowEncoder::default(), false);
        for (place, key) in keys.iter().enumerate() {
            let encoded = encoder.key(&self.table, key.as_ref())?;
            let mut partition = self.known_partition(&encoded.partition);
            if partition.is_none() {
                if !std::mem::replace(&mut refreshed, true) {
                    self.router.fresh(&self.table).await?;
                }
                partition = self.partition_for_read(&encoded.partition)?;
            }
            if let Some(partition) = partition {
                let bucket = encoded.spread.among(self.bucket_count(Some(partition)));
                let entry = wanted.entry(BucketId { table: self.table.id, partition, bucket }).or_default();
                entry.keys.push(Bytes::copy_from_slice(encoded.record.key));
                entry.places.push(place);
            }
        }
        Ok(wanted)
    }

    /// The usual case: one call to each server. What it leaves unanswered is retried by bucket.
    async fn ask_each_leader_once(&self, wanted: &mut BTreeMap<BucketId, Wanted>) {
        let mut calls = BTreeMap::<NodeId, (Route, Vec<_>)>::new();
        for (bucket, wanted) in wanted.iter() {
            if let Ok(route) = self.router.route(*bucket).await {
                let entry = bucket_lookup_request::Bucket {
                    bucket: Some((*bucket).into()),
                    keys: wanted.keys.clone(),
                    ..Default::default()
                };
                calls.entry(route.leader).or_insert((route, Vec::new())).1.push(entry);
            }
        }
        let patience = self.router.timeout.min(Duration::from_millis(500));
        let replies = calls.into_values().map(|(route, buckets)| async move {
            within(
                patience,
                route.connection.tablet().lookup(proto::BucketLookupRequest { buckets, forward: route.forward }),
            )
            .await
        });
        for reply in future::join_all(replies).await.into_iter().flatten().flat_map(|reply| reply.buckets) {
            if let Some(wanted) = wanted.get_mut(&wire::bucket_id(reply.bucket)) {
                wanted.values = answers(reply, wanted.keys.len()).ok();
            }
        }
    }

    async fn lookup_bucket<F: Future<Output = Result<()>>>(
        &self,
        bucket: BucketId,
        keys: &[Bytes],
        charge: &impl Fn(usize) -> F,
    ) -> Result<Vec<Bytes>> {
        let (mut values, mut at_once) = (Vec::new(), keys.len());
        while values.len() < keys.len() {
            let keys = &keys[values.len()..keys.len().min(values.len() + at_once)];
            match self.encoded_lookup(bucket, None, keys).await {
                Err(error) if error.code == ErrorCode::TooLarge && at_once > 1 => at_once = at_once.div_ceil(16),
                Err(error) => return Err(error),
                Ok(answered) => {
                    let size_bytes: usize = answered.iter().map(Bytes::len).sum();
                    charge(size_bytes).await?;
                    at_once = at_once.min((keys.len() * SPLIT_REPLY_BYTES / size_bytes.max(1)).max(1));
                    values.extend(answered);
                }
            }
        }
        Ok(values)
    }

    /// The exact number of rows in one partition, or in all.
    pub async fn count(&self, partition: Option<&str>) -> Result<u64> {
        let buckets = self.row_partitions(partition).await?.into_values().flat_map(|id| self.buckets_of(id));
        let counts = Vec::from_iter(buckets.map(|bucket| self.count_bucket(bucket)));
        Ok(stream::iter(counts).buffer_unordered(BUCKETS_AT_ONCE).try_collect::<Vec<_>>().await?.iter().sum())
    }
}

pub(super) fn answers(reply: bucket_lookup_response::Bucket, keys: usize) -> Result<Vec<Bytes>> {
    wire::outcome(reply.error)?;
    Some(reply.values)
        .filter(|values| values.len() == keys)
        .ok_or_else(|| error!(Internal, "the reply does not answer each key"))
}
