//! Puts a tablet server's parts together, starts its replicas, and closes them.

use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, ArbiterHandle};
use futures::future::join_all;
use tokio::sync::mpsc;

use super::session;
use crate::actors::bucket::{Outlets, Starter};
use crate::actors::fetcher::Fetchers;
use crate::actors::health::HealthAggregator;
use crate::actors::messages::{Registry, ask};
use crate::actors::supervisor::{Transition, TransitionSupervisor};
use crate::actors::tiering::Tierings;
use crate::archive;
use crate::lake::{Lake, LakeAccess, LakeSettings};
use crate::model::Result;
use crate::peers::{Membership, Peers};
use crate::remote::Remote;
use crate::replica::{self, Input, Request, SyncPolicy};
use crate::runtime::{Background, Disk, DiskSettings, MemoryBudget, Metrics};
use crate::service::{
    Control, Gauger, Hosted, Monitor, Replication, ScrubSettings, Scrubber, Server, keep_bundling, keep_sweeping,
};
use crate::store::{Disks, JobRunner, Transfers};

const TICK: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct ServerSettings {
    pub memory_budget_bytes: usize,
    pub disk: DiskSettings,
    pub sync: SyncPolicy,
    pub segment_bytes: u64,
    /// `None` is never.
    pub upload_interval: Option<Duration>,
    pub lag_limit: Duration,
    pub writer_expiry: Duration,
    pub snapshot_interval: Duration,
    pub transitions_at_once: usize,
    pub downloads_at_once: usize,
    pub move_bytes_per_second: u64,
    pub lake: LakeSettings,
    pub scrub: ScrubSettings,
    /// How long running transitions get to finish at shutdown.
    pub transition_grace: Duration,
}

/// Opens the logs on disk in the background. They serve nothing until they get an order. Must be called on an actix
/// system.
pub fn start(
    settings: &ServerSettings,
    membership: Membership,
    remote: Remote,
    arbiters: Vec<ArbiterHandle>,
) -> Result<Server> {
    let (membership, registry) = (Arc::new(membership), Registry::default());
    let (budget, metrics, dir) =
        (MemoryBudget::new(settings.memory_budget_bytes), Metrics::default(), membership.dir.clone());
    let loader_count = 8.max(settings.transitions_at_once as u32 * 2);
    let disks = Arc::new(Disks::open(dir.clone(), settings.disk.clone(), &budget, loader_count)?);
    let lake = Lake::new(
        remote.clone(),
        &disks.engine,
        dir.path.join("scratch/lake"),
        settings.lake.cache_disk_bytes,
        budget.lake_bytes,
    );
    let lakes = Arc::new(LakeAccess::new(lake.with_grace(settings.lake.snapshot_grace), &settings.lake)?);
    let health = HealthAggregator::for_server().start();
    let supervisor = TransitionSupervisor::new(settings.transitions_at_once).start();
    let tierings = Arc::new(Tierings::new(lakes.clone(), membership.coordinators.clone(), arbiters[0].clone()));
    let archive_threads = Arc::new(Background::new("archive", 2)?);
    let archives = archive::Reader::new(remote.clone(), budget.archive_bytes, archive_threads.clone());
    let uploader = archive::Uploader::new(remote.clone(), budget.clone(), metrics.clone(), archive_threads);
    let (proposals, proposed) = mpsc::unbounded_channel();

    let outlets = Outlets {
        jobs: JobRunner {
            disks: disks.clone(),
            transfers: Arc::new(Transfers::new(remote.clone(), disks.clone(), settings.downloads_at_once)),
            transfer_threads: Background::new("transfer", 2)?,
            uploader: uploader.clone(),
            archives: archives.clone(),
            lakes: lakes.clone(),
            membership: membership.clone(),
            peers: Arc::new(Peers::new(membership.clone(), settings.move_bytes_per_second)),
            budget: budget.clone(),
            segment_bytes: settings.segment_bytes,
        },
        registry: registry.clone(),
        fetchers: Fetchers::new(membership.clone(), registry.clone()),
        health: health.clone().recipient(),
        supervisor: supervisor.clone().recipient(),
        proposals,
        metrics: metrics.clone(),
    };
    let replica_settings = replica::Settings {
        server: membership.id(),
        sync: settings.sync,
        lag_limit: settings.lag_limit,
        writer_expiry: settings.writer_expiry,
        snapshot_interval: settings.snapshot_interval,
        uploads_log: settings.upload_interval.is_some(),
        pending_bytes_max: budget.pending_bytes_per_bucket(),
        min_free_bytes: settings.disk.min_free_bytes,
        has_coordinator: !membership.coordinators.is_empty(),
        may_have_lost_writes: disks.may_have_lost_writes,
    };
    let starter = Starter::new(outlets, replica_settings, arbiters);
    disks.buckets_with_files()?.into_iter().for_each(|id| starter.start_found(id));
    for (id, _) in disks.ledger.entries().into_iter().filter(|(_, entry)| entry.deleted_at_ms.is_none()) {
        starter.get_or_start(id);
    }

    tokio::spawn(disks.disk.clone().watch());
    tokio::spawn(disks.open_files.clone().watch());
    tokio::spawn(disks.tablets.clone().watch());
    tokio::spawn(crate::runtime::allocator::give_back_freed_memory(settings.memory_budget_bytes));
    tokio::spawn(tick(disks.disk.clone(), registry.clone()));
    tokio::spawn(session::propose_isr_changes(membership.clone(), disks.clone(), registry.clone(), proposed));
    let hosted = Arc::new(Hosted {
        membership,
        registry: registry.clone(),
        disks,
        lakes,
        remote,
        archives,
        uploader,
        budget,
        writing: Default::default(),
        kept: Default::default(),
        metrics,
    });
    let control = Arc::new(Control::new(hosted.clone(), starter, supervisor.clone(), tierings.clone()));
    let monitor = Arc::new(Monitor { health, supervisor, tierings, registry: registry.clone() });
    let (scrubber, snapshot_interval) = (Scrubber::new(hosted.clone(), settings.scrub), settings.snapshot_interval);
    tokio::spawn(scrubber.clone().run());
    tokio::spawn(keep_sweeping(hosted.clone()));
    settings.upload_interval.inspect(|interval| drop(tokio::spawn(keep_bundling(hosted.clone(), *interval))));
    tokio::spawn(Gauger { hosted: hosted.clone(), monitor: monitor.clone(), scrubber, snapshot_interval }.run());
    Ok(Server { control, replication: Arc::new(Replication { dir, registry }), monitor, hosted })
}

/// One timer for all buckets, so that thousands of idle ones cost next to nothing.
async fn tick(disk: Arc<Disk>, registry: Registry) {
    loop {
        tokio::time::sleep(TICK).await;
        if !disk.is_hung() {
            registry.each(|_, listing| listing.address.tell(Input::Tick));
        }
    }
}

/// Refuses new orders, ends the transitions, and stops every replica from serving. The future that it gives back ends
/// once storage is closed, and says whether every log was synced.
pub async fn close(server: &Server, transition_grace: Duration) -> impl Future<Output = Result<()>> + use<> {
    let (disks, registry) = (server.hosted.disks.clone(), &server.hosted.registry);
    server.control.refuse_further_orders();
    let _ = ask(&server.monitor.supervisor, |reply| Transition::Shutdown { grace: transition_grace, reply }).await;
    disks.begin_closing();
    let closed = registry.each(|_, listing| listing.address.ask::<()>(Request::Close));
    join_all(registry.each(|_, listing| listing.address.ask::<()>(Request::Ping))).await;
    async move {
        let closed = join_all(closed).await;
        disks.drained().await;
        closed.into_iter().collect()
    }
}
