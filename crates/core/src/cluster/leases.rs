//! What the cluster keeps, for a time, on behalf of outside jobs: the snapshots that one is reading,
//! and the offsets at which one began writing.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{ClusterState, Outcome};
use crate::model::{BucketId, Offset, Result, SnapshotRef, bail, error};

const HOLDERS_MAX: usize = 10_000;
const ID_BYTES_MAX: usize = 512;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Lease {
    pub expires_ms: i64,
    pub snapshots: BTreeMap<BucketId, SnapshotRef>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Producer {
    pub expires_ms: i64,
    pub offsets: Vec<(BucketId, Offset)>,
}

fn check_holder<T>(kind: &str, id: &str, holders: &BTreeMap<String, T>) -> Result<()> {
    if !(1..=ID_BYTES_MAX).contains(&id.len()) {
        bail!(InvalidRequest, "a {kind} id takes 1 to {ID_BYTES_MAX} bytes");
    }
    if holders.len() >= HOLDERS_MAX && !holders.contains_key(id) {
        bail!(TooLarge, "the cluster keeps at most {HOLDERS_MAX} {kind}s");
    }
    Ok(())
}

impl ClusterState {
    fn leased(&self, id: BucketId) -> impl Iterator<Item = &SnapshotRef> {
        self.leases.values().filter_map(move |lease| lease.snapshots.get(&id))
    }

    /// The bucket's snapshots whose files must stay, oldest first.
    pub fn kept_snapshots(&self, id: BucketId) -> Vec<SnapshotRef> {
        let committed = self.live_or_shelved(id).map(|bucket| bucket.all_snapshots()).unwrap_or_default();
        let kept =
            BTreeMap::from_iter(committed.iter().chain(self.leased(id)).map(|snapshot| (snapshot.id, *snapshot)));
        kept.into_values().collect()
    }

    pub(super) fn retain_leased_logs(&mut self, buckets: impl IntoIterator<Item = BucketId>) {
        for id in buckets {
            let oldest = self.leased(id).map(|snapshot| snapshot.offset).min();
            // The bucket may have been dropped.
            let _ = self.change(id, |bucket, _| {
                bucket.state.lifecycle.leased_offset = oldest;
                Ok(())
            });
        }
    }

    /// One result for each snapshot.
    pub(super) fn lease_snapshots(
        &mut self,
        id: String,
        expires_ms: i64,
        wanted: &[(BucketId, u64)],
    ) -> Result<Vec<Result<()>>> {
        check_holder("lease", &id, &self.leases)?;
        let mut lease =
            Lease { expires_ms, ..self.leases.get(&id).map(|lease| Lease::clone(lease)).unwrap_or_default() };
        let take = |&(bucket, snapshot_id): &(BucketId, u64)| {
            let snapshot = self.kept_snapshots(bucket).into_iter().find(|snapshot| snapshot.id == snapshot_id);
            lease
                .snapshots
                .insert(bucket, snapshot.ok_or_else(|| error!(InvalidUpdateVersion, "the snapshot is gone"))?);
            Ok(())
        };
        let results = wanted.iter().map(take).collect();
        if !lease.snapshots.is_empty() {
            self.leases.insert(id, Arc::new(lease));
        }
        self.retain_leased_logs(wanted.iter().map(|(bucket, _)| *bucket));
        Ok(results)
    }

    pub(super) fn release_snapshots(&mut self, id: &str, buckets: Option<Vec<BucketId>>) {
        let Some(lease) = self.leases.get_mut(id).map(Arc::make_mut) else { return };
        let buckets = buckets.unwrap_or_else(|| lease.snapshots.keys().copied().collect());
        buckets.iter().for_each(|bucket| _ = lease.snapshots.remove(bucket));
        if lease.snapshots.is_empty() {
            self.leases.remove(id);
        }
        self.retain_leased_logs(buckets);
    }

    pub(super) fn register_producer(&mut self, id: String, producer: Producer) -> Result<Outcome> {
        check_holder("producer", &id, &self.producers)?;
        if self.producers.contains_key(&id) {
            return Ok(Outcome::Existed);
        }
        self.producers.insert(id, Arc::new(producer));
        Ok(Outcome::Done)
    }

    pub fn has_expired_leases(&self, now_ms: i64) -> bool {
        let expiries = self.leases.values().map(|lease| lease.expires_ms);
        expiries.chain(self.producers.values().map(|producer| producer.expires_ms)).any(|at| at <= now_ms)
    }

    pub(super) fn expire_leases(&mut self, now_ms: i64) {
        self.producers.retain(|_, producer| producer.expires_ms > now_ms);
        let expired = self.leases.iter().filter(|(_, lease)| lease.expires_ms <= now_ms).map(|(id, _)| id.clone());
        expired.collect::<Vec<_>>().iter().for_each(|id| self.release_snapshots(id, None));
    }
}
