//! What the buckets of one tablet server share.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::client::transport::Channel;
use actix::{Actor, Addr, ArbiterHandle};
use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, watch};

use super::bucket::Bucket;
use super::downloads::Downloads;
use super::fetcher::Fetcher;
use super::health::HealthAggregator;
use super::historical::LakeAccess;
use super::ledger::Ledger;
use super::supervisor::TransitionSupervisor;
use super::tiering::Tierings;
use crate::client::Routes;
use crate::client::{Coordinators, transport};
use crate::kv::Engine;
use crate::lake::Lake;
use crate::model::{BucketId, NodeId, Offset, Result, Table, error};
use crate::remote::Remote;
use crate::replica::{Lease, Proposal};
use crate::runtime::{DataDir, Disk, DiskSettings, MemoryBudget, Metrics, OpenFiles, Workers, files};

/// How long closing a tablet waits for its flush, and a shutdown for all of them together.
const FLUSH_PATIENCE: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub struct ServerSettings {
    pub memory_budget_bytes: usize,
    pub disk: DiskSettings,
    /// Whether only synced bytes count toward the high watermark.
    pub sync_always: bool,
    pub segment_bytes: u64,
    pub lag_limit: Duration,
    pub writer_expiry: Duration,
    pub snapshot_interval: Duration,
    pub transitions_at_once: usize,
    pub downloads_at_once: usize,
    pub move_bytes_per_second: u64,
    pub lake: LakeSettings,
    /// How long running transitions get to finish at shutdown.
    pub transition_grace: Duration,
}

#[derive(Clone)]
pub struct LakeSettings {
    /// Historical requests, queued and running.
    pub requests_at_once: usize,
    pub reads_at_once: usize,
    pub cache_disk_bytes: u64,
    pub snapshot_grace: Duration,
}

#[derive(Clone)]
pub(super) struct Hosted {
    pub actor: Addr<Bucket>,
    /// `None` until the replica has had an order in this process.
    pub table: Option<Arc<Table>>,
    pub progress: Progress,
}

/// How a replica stood at its last tick.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Progress {
    /// Committed offsets that a standby has yet to apply.
    pub standby_lag: Offset,
    /// Since when a leader has had changes that are in no snapshot.
    pub unsnapshotted_since: Option<Instant>,
}

pub struct Host {
    pub id: NodeId,
    pub dir: Arc<DataDir>,
    pub settings: ServerSettings,
    pub budget: MemoryBudget,
    pub metrics: Metrics,
    pub engine: Engine,
    pub disk: Arc<Disk>,
    pub routes: Arc<Routes>,
    pub coordinators: Arc<Coordinators>,
    pub health: Addr<HealthAggregator>,
    pub lease: watch::Sender<Lease>,
    pub remote: Remote,
    pub lake: LakeAccess,
    pub tierings: Tierings,
    /// As of the start: the last process crashed under `log.sync=interval`, or the ledger was damaged.
    pub(super) may_have_lost_writes: bool,
    pub(super) open_files: Arc<OpenFiles>,
    pub(super) closing_since: OnceLock<Instant>,
    pub(super) ledger: Ledger,
    pub(super) buckets: DashMap<BucketId, Hosted>,
    pub(super) supervisor: Addr<TransitionSupervisor>,
    pub(super) proposals: mpsc::UnboundedSender<(BucketId, Proposal)>,
    pub(super) downloads: Downloads,
    pub(super) uploads: Semaphore,
    /// Three sets, so that neither a scan nor a recovery ever stands in the way of a commit.
    pub(super) syncers: Workers,
    pub(super) readers: Workers,
    pub(super) loaders: Workers,
    pub(super) arbiters: Vec<ArbiterHandle>,
    fetchers: DashMap<NodeId, Addr<Fetcher>>,
    peers: DashMap<NodeId, (String, Channel)>,
    /// When the bytes sent so far to joining replicas will have been paid for.
    moves_paid_at: Mutex<Instant>,
}

pub(super) type Proposals = mpsc::UnboundedReceiver<(BucketId, Proposal)>;

impl Host {
    /// Must be called on an actix system.
    pub(super) fn new(
        dir: Arc<DataDir>,
        settings: ServerSettings,
        remote: Remote,
        coordinators: Arc<Coordinators>,
        arbiters: Vec<ArbiterHandle>,
    ) -> Result<(Arc<Self>, Proposals)> {
        files::remove(&dir.path.join("scratch"))?;
        let disk = Disk::new(&dir.path, settings.disk.clone());
        for name in ["scratch", "buckets"] {
            files::create_dir(&dir.path.join(name))?;
        }
        let budget = MemoryBudget::new(settings.memory_budget_bytes);
        let (proposals, proposed) = mpsc::unbounded_channel();
        let engine = Engine::new(&budget);
        let lake = Lake::new(
            remote.clone(),
            &engine,
            dir.path.join("scratch/lake"),
            settings.lake.cache_disk_bytes,
            budget.lake_bytes,
        );
        let marker = unsynced_marker(&dir);
        let ledger = Ledger::open(&dir.path.join("ledger"), disk.clone(), || files::replace(&marker, b""))?;
        let host = Self {
            id: dir.node_id,
            engine,
            lake: LakeAccess::new(lake.with_grace(settings.lake.snapshot_grace), &settings.lake)?,
            tierings: Tierings::default(),
            open_files: OpenFiles::new(),
            closing_since: OnceLock::new(),
            may_have_lost_writes: marker.exists(),
            ledger,
            health: HealthAggregator::for_server().start(),
            supervisor: TransitionSupervisor::new(settings.transitions_at_once).start(),
            downloads: Downloads::new(settings.downloads_at_once),
            uploads: Semaphore::new(2),
            syncers: Workers::new(16),
            readers: Workers::new(8),
            loaders: Workers::new(8.max(settings.transitions_at_once as u32 * 2)),
            moves_paid_at: Mutex::new(Instant::now()),
            routes: Arc::default(),
            metrics: Metrics::default(),
            lease: Default::default(),
            buckets: DashMap::new(),
            fetchers: DashMap::new(),
            peers: DashMap::new(),
            dir,
            settings,
            budget,
            disk,
            coordinators,
            remote,
            proposals,
            arbiters,
        };
        Ok((Arc::new(host), proposed))
    }

    /// The worst standby lag, and the longest that changes have waited for a snapshot.
    pub fn worst_progress(&self) -> (Offset, Duration) {
        self.buckets.iter().fold((0, Duration::ZERO), |(lag, age), hosted| {
            let Progress { standby_lag, unsnapshotted_since } = hosted.progress;
            (lag.max(standby_lag), age.max(unsnapshotted_since.map_or(Duration::ZERO, |since| since.elapsed())))
        })
    }

    /// Until when a tablet that is closed now may flush. A flush needs space and descriptors before the
    /// close frees any, and each one that fails holds one of RocksDB's few threads for a second.
    pub(super) fn flush_deadline(&self) -> Instant {
        match self.open_files.is_exhausted() || self.disk.is_full() {
            true => Instant::now(),
            false => self.closing_since.get().copied().unwrap_or_else(Instant::now) + FLUSH_PATIENCE,
        }
    }

    pub(super) fn bucket_dir(&self, id: BucketId) -> PathBuf {
        self.dir.path.join("buckets").join(id.to_string())
    }

    /// A directory on the data disk that is removed when dropped, or else at the next start.
    pub(super) fn scratch(&self) -> Result<tempfile::TempDir> {
        Ok(tempfile::tempdir_in(self.dir.path.join("scratch"))?)
    }

    pub(super) fn bucket(&self, id: BucketId) -> Option<Addr<Bucket>> {
        self.buckets.get(&id).map(|hosted| hosted.actor.clone())
    }

    pub(super) fn bucket_or_new(self: &Arc<Self>, id: BucketId) -> Addr<Bucket> {
        let start = || {
            // A table's buckets go round the arbiters by their number on this server.
            static STARTED: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
            let turn = STARTED.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
            let host = self.clone();
            Hosted {
                actor: Bucket::start_in_arbiter(&self.arbiters[turn % self.arbiters.len()], move |_| {
                    Bucket::new(id, host)
                }),
                table: None,
                progress: Progress::default(),
            }
        };
        self.buckets.entry(id).or_insert_with(start).actor.clone()
    }

    pub(super) fn fetcher(self: &Arc<Self>, leader: NodeId) -> Addr<Fetcher> {
        self.fetchers.entry(leader).or_insert_with(|| Fetcher::new(leader, self.clone()).start()).clone()
    }

    pub(super) fn peer(&self, id: NodeId) -> Result<Channel> {
        let address = self.routes.address(id, true).ok_or_else(|| error!(Unavailable, "server {id} is down"))?;
        if let Some(known) = self.peers.get(&id).filter(|known| known.0 == address) {
            return Ok(known.1.clone());
        }
        let channel = transport::channel(&address)?;
        self.peers.insert(id, (address, channel.clone()));
        Ok(channel)
    }

    /// How long to pause after sending this much to a replica that a move is adding.
    pub(super) fn throttle_move(&self, bytes: usize) -> Duration {
        let (mut paid_at, now) = (self.moves_paid_at.lock(), Instant::now());
        *paid_at =
            now.max(*paid_at) + Duration::from_secs_f64(bytes as f64 / self.settings.move_bytes_per_second as f64);
        *paid_at - now
    }
}

/// Exists while acknowledged records may be missing from the disk, and no coordinator has been told.
pub(super) fn unsynced_marker(dir: &DataDir) -> PathBuf {
    dir.path.join("unsynced")
}
