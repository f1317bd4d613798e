//! Finds the files of a slice in a recent enough snapshot, and has them cached or probed.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::try_join_all;
use paimon::spec::DataFileMeta;
use parking_lot::RwLock;
use tokio::sync::Semaphore;

use super::cache::{Cache, PARALLEL_LOADS, Run, RunKey, Source};
use super::keys::SliceId;
use super::probe::Prober;
use super::store::Site;
use super::tasks::{Loads, blocking};
use super::view::View;
use super::{Slice, failure, snapshots};
use crate::kv::Engine;
use crate::model::{ErrorCode, Result, Table, TableId, bail};

pub struct Reader {
    site: Arc<Site>,
    pub cache: Cache,
    views: RwLock<HashMap<TableId, Arc<View>>>,
    view_loads: Loads<TableId, Arc<View>>,
    run_loads: Loads<RunKey, Arc<Run>>,
    load_slots: Semaphore,
    prober: Prober,
}

struct File {
    slice: Arc<SliceId>,
    meta: Arc<DataFileMeta>,
    held: Option<Arc<Run>>,
}

impl Reader {
    pub fn new(site: Arc<Site>, engine: &Engine, cache_disk_bytes: u64) -> Self {
        Self {
            cache: Cache::new(site.clone(), engine, cache_disk_bytes),
            prober: Prober::new(site.memory_bytes / 2),
            site,
            views: RwLock::default(),
            view_loads: Loads::new(),
            run_loads: Loads::new(),
            load_slots: Semaphore::new(PARALLEL_LOADS),
        }
    }

    pub fn forget(&self, table: TableId) {
        let _view = self.views.write().remove(&table);
        self.cache.retain(|key| key.table != table);
    }

    pub async fn view(self: &Arc<Self>, table: &Arc<Table>, at_least: u64) -> Result<Arc<View>> {
        if let Some(view) = self.views.read().get(&table.stored_id()).filter(|view| view.id() >= at_least) {
            return Ok(view.clone());
        }
        // The first load may be one that began before that snapshot was made.
        for _ in 0..2 {
            let view =
                self.view_loads.share(table.stored_id(), self.clone().load_view(table.clone(), at_least)).await?;
            if view.id() >= at_least {
                return Ok(view);
            }
        }
        bail!(Storage, "{} has no snapshot {at_least} or later", super::path(table))
    }

    async fn load_view(self: Arc<Self>, table: Arc<Table>, at_least: u64) -> Result<Arc<View>> {
        let (id, known) = (table.stored_id(), self.views.read().get(&table.stored_id()).cloned().unwrap_or_default());
        // A caller who has met a damaged file asks for one that may not have been made yet.
        let committed = known.id().max(at_least.saturating_sub(1));
        let view = Arc::new(known.latest(&self.site.store(table), (committed > 0).then_some(committed)).await?);
        if view.id() < known.id() {
            return Ok(known);
        }
        self.views.write().insert(id, view.clone());
        blocking(move |_| {
            let live: HashSet<_> = view.files().map(|file| &file.file_name).collect();
            self.cache.retain(|key| key.table != id || live.contains(&key.file));
            Ok(view.clone())
        })
        .await
    }

    /// The cached files of a slice, newest first.
    pub async fn runs(self: &Arc<Self>, slice: Slice<'_>) -> Result<Vec<Arc<Run>>> {
        let run = |file: File| async move {
            match file.held {
                Some(run) => Ok(run),
                None => self.load(slice.table, &file).await,
            }
        };
        self.each_file(slice, run).await
    }

    /// Where to look these keys up, newest first.
    pub async fn sources(self: &Arc<Self>, slice: Slice<'_>, keys: &[Bytes]) -> Result<Vec<Source>> {
        self.each_file(slice, |file| self.source(slice.table, file, keys)).await
    }

    async fn source(self: &Arc<Self>, table: &Arc<Table>, file: File, keys: &[Bytes]) -> Result<Source> {
        if let Some(run) = file.held {
            return Ok(Source::Cached(run));
        }
        let (store, path) = (self.site.store(table.clone()), file.slice.path(table, &file.meta.file_name)?);
        let Some(plan) = self.prober.plan(&store, &path, &file.meta, keys).await?.filter(|plan| !plan.is_wasteful)
        else {
            return self.load(table, &file).await.map(Source::Cached);
        };
        if plan.is_file_popular {
            // A load outlives its callers, and one that fails is begun again by the next lookup.
            let _ = self.load(table, &file).now_or_never();
        }
        self.prober.read(&store, &path, plan).await.map(Source::Probed)
    }

    async fn each_file<T, F>(self: &Arc<Self>, slice: Slice<'_>, open: impl Fn(File) -> F) -> Result<Vec<T>>
    where
        F: Future<Output = Result<T>>,
    {
        let (table, id) = (slice.table, Arc::new(SliceId { partition: slice.partition.into(), bucket: slice.bucket }));
        let mut view = self.view(table, slice.at_least).await?;
        let mut attempts = 1..snapshots::ATTEMPTS;
        loop {
            let Some(metas) = view.slices.get(&id) else { return id.check(table).map(|()| Vec::new()) };
            // Those that are here are all held first, so that loading the others cannot evict them.
            let file = |meta: &Arc<DataFileMeta>| File {
                slice: id.clone(),
                meta: meta.clone(),
                held: self.cache.find(&RunKey::new(table, meta)),
            };
            let files = Vec::from_iter(metas.iter().map(file));
            match try_join_all(Vec::from_iter(files.into_iter().map(&open))).await {
                // A file is missing, so this snapshot has probably expired.
                Err(error) if error.code == ErrorCode::Damaged && attempts.next().is_some() => {
                    view = self.view(table, view.id() + 1).await.map_err(|_| error)?;
                }
                outcome => return outcome,
            }
        }
    }

    async fn load(self: &Arc<Self>, table: &Arc<Table>, File { slice, meta, .. }: &File) -> Result<Arc<Run>> {
        let (key, path) = (RunKey::new(table, meta), slice.path(table, &meta.file_name)?);
        let load = self.clone().load_run(table.clone(), key.clone(), path, meta.file_size as u64);
        self.run_loads.share(key, load).await
    }

    async fn load_run(
        self: Arc<Self>,
        table: Arc<Table>,
        key: RunKey,
        path: String,
        size_bytes: u64,
    ) -> Result<Arc<Run>> {
        // Another load may have ended since the caller looked.
        if let Some(run) = self.cache.find(&key) {
            return Ok(run);
        }
        let _slot = self.load_slots.acquire().await.map_err(failure)?;
        let local = self.site.store(table.clone()).download(&path, size_bytes).await?;
        let reader = self.clone();
        blocking(move |interest| reader.cache.load(key, table, &local, interest)).await
    }
}
