//! The data files of one snapshot.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use paimon::spec::{DataFileMeta, ManifestFileMeta, Snapshot};

use super::keys::SliceId;
use super::manifest::{self, Manifest, net_entries};
use super::snapshots;
use super::store::{PARALLEL_REQUESTS, Store};
use super::tasks::blocking;
use crate::model::{ErrorCode, Result};

#[derive(Default)]
pub struct View {
    /// None before the first commit.
    pub snapshot: Option<Snapshot>,
    /// Oldest first.
    pub manifests: Vec<Arc<Manifest>>,
    /// Newest first. The sequence numbers of one slice's files do not interleave.
    pub slices: BTreeMap<SliceId, Vec<Arc<DataFileMeta>>>,
    /// By partition. All files of one agree.
    pub bucket_counts: BTreeMap<String, i32>,
}

impl View {
    pub async fn new(snapshot: Snapshot, manifests: Vec<Arc<Manifest>>) -> Result<Self> {
        blocking(move |_| {
            let (mut slices, mut bucket_counts) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
            for entry in net_entries(&manifests).filter(|entry| entry.added) {
                slices.entry(entry.slice.clone()).or_default().push(entry.file.clone());
                bucket_counts.insert(entry.slice.partition.clone(), entry.buckets);
            }
            slices.values_mut().for_each(|files| files.sort_by_key(|file| Reverse(file.max_sequence_number)));
            Ok(Self { snapshot: Some(snapshot), manifests, slices, bucket_counts })
        })
        .await
    }

    pub fn id(&self) -> u64 {
        self.snapshot.as_ref().map_or(0, |snapshot| snapshot.id() as u64)
    }

    pub fn files(&self) -> impl Iterator<Item = &Arc<DataFileMeta>> {
        self.slices.values().flatten()
    }

    /// Sorted. None for an unpartitioned table.
    pub fn partition_names(&self) -> Vec<String> {
        self.bucket_counts.keys().filter(|name| !name.is_empty()).cloned().collect()
    }

    /// `known` is any snapshot that has been committed.
    pub async fn latest(&self, store: &Store, known: Option<u64>) -> Result<Self> {
        let mut attempts = 1..snapshots::ATTEMPTS;
        loop {
            let Some(snapshot) = snapshots::latest(store, known).await? else {
                return Ok(Self::default());
            };
            match self.at(store, snapshot).await {
                Err(error) if error.code == ErrorCode::Damaged && attempts.next().is_some() => {}
                outcome => return outcome,
            }
        }
    }

    /// The view of another snapshot. The manifests that the two share are not read again.
    pub async fn at(&self, store: &Store, snapshot: Snapshot) -> Result<Self> {
        let metas = Lists::read(store, &snapshot).await?.into_all();
        let manifests = stream::iter(metas).map(|meta| self.manifest(store, meta)).buffered(PARALLEL_REQUESTS);
        Self::new(snapshot, manifests.try_collect().await?).await
    }

    pub async fn manifest(&self, store: &Store, meta: ManifestFileMeta) -> Result<Arc<Manifest>> {
        match self.manifests.iter().find(|known| known.meta.file_name() == meta.file_name()) {
            Some(known) => Ok(known.clone()),
            None => Manifest::read(store, meta).await,
        }
    }
}

/// The manifests of a snapshot: those that it inherits, and its own.
pub struct Lists {
    pub base: Vec<ManifestFileMeta>,
    pub delta: Vec<ManifestFileMeta>,
}

impl Lists {
    pub async fn read(store: &Store, snapshot: &Snapshot) -> Result<Self> {
        let base = manifest::read_list(store, snapshot.base_manifest_list());
        let (base, delta) = futures::try_join!(base, manifest::read_list(store, snapshot.delta_manifest_list()))?;
        Ok(Self { base, delta })
    }

    pub fn into_all(self) -> Vec<ManifestFileMeta> {
        [self.base, self.delta].concat()
    }
}
