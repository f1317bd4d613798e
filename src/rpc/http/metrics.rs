//! `/metrics`. `docs/monitoring.md` explains each one.

use std::sync::atomic::AtomicU64;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use prometheus_client::metrics::{family::Family, gauge::Gauge};
use prometheus_client::registry::Registry;

use crate::client::ConsumerLag;
use crate::cluster::health::ServerHealth;
use crate::cluster::stats::TableStats;
use crate::rpc::{Doors, Node};
use crate::runtime::{OpenFiles, allocator};
use crate::service::CoordinatorHandle;
use crate::service::Server;

type Counter = (&'static str, &'static str, fn(&ServerHealth) -> u32);

const HEALTH_COUNTERS: [Counter; 8] = [
    ("num_replicas", "Replicas assigned to the server", |s| s.num_replicas),
    ("in_sync_replicas", "Its replicas that are in their ISR", |s| s.in_sync_replicas),
    ("num_leader_replicas", "Buckets that name it leader", |s| s.num_leader_replicas),
    ("active_leader_replicas", "Its leaders that have finished recovery", |s| s.active_leader_replicas),
    ("refusing_leader_replicas", "Its active leaders that refuse writes", |s| s.refusing_leader_replicas),
    ("leaderless_replicas", "Its replicas whose bucket has no leader", |s| s.leaderless_replicas),
    ("standby_replicas", "Its standbys", |s| s.standby_replicas),
    ("ready_standby_replicas", "Its standbys that have caught up", |s| s.ready_standby_replicas),
];

type Measure = (&'static str, &'static str, fn(&TableStats) -> Option<f64>);

/// Only the tables that are among the first so many by some measure have series.
const TABLES_PER_MEASURE: usize = 20;
const TABLE_MEASURES: [Measure; 5] = [
    ("table_rows", "The table's rows", |t| Some(t.rows as f64)),
    ("table_size_bytes", "One copy of its logs and rows", |t| Some(t.size_bytes as f64)),
    ("table_reads_per_second", "Keys looked up and pages scanned", |t| Some(t.reads_per_second)),
    ("table_writes_per_second", "Rows sent to its leaders", |t| Some(t.writes_per_second)),
    ("table_lake_lag_seconds", "How far its lake is behind", |t| t.lake_lag.map(|lag| lag.as_secs_f64())),
];

type LagMeasure = (&'static str, &'static str, fn(&ConsumerLag) -> Option<f64>);

const CONSUMER_MEASURES: [LagMeasure; 4] = [
    ("consumer_lag_offsets", "Offsets that the consumer has yet to read", |c| {
        Some(c.lag.as_ref().ok()?.offsets as f64)
    }),
    ("consumer_lag_seconds", "The age of the oldest of those", |c| Some(c.lag.as_ref().ok()?.age.as_secs_f64())),
    ("consumer_retention_used", "That age, as a share of table.log.ttl", |c| Some(c.lag.as_ref().ok()?.retention_used)),
    ("consumer_lost", "Whether it can no longer resume", |c| Some(u8::from(c.is_lost()).into())),
];

fn gauge(registry: &mut Registry, name: &str, help: &str, value: impl TryInto<i64>) {
    let gauge: Gauge = Gauge::default();
    gauge.set(value.try_into().unwrap_or(i64::MAX));
    registry.register(name, help, gauge);
}

fn seconds(registry: &mut Registry, name: &str, help: &str, value: std::time::Duration) {
    let gauge = Gauge::<f64, AtomicU64>::default();
    gauge.set(value.as_secs_f64());
    registry.register(name, help, gauge);
}

pub async fn scrape(State(doors): State<Doors>) -> impl IntoResponse {
    let (mut registry, mut text) = (Registry::with_prefix("tabletd"), String::new());
    match &doors.node {
        Node::Server(server) => of_server(server, &mut registry).await,
        Node::Coordinator(coordinator) => {
            gauge(
                &mut registry,
                "quorum_has_leader",
                "Whether an active coordinator answers",
                super::has_leader(&doors).await,
            );
            of_coordinator(coordinator, &mut registry).await;
            if coordinator.quorum.leading_term().is_some() && !coordinator.quorum.state().consumers.is_empty() {
                of_consumers(&doors.consumers.recent().await, &mut registry);
            }
        }
    }
    let build = Family::<[(&str, &str); 1], Gauge>::default();
    build.get_or_create(&[("version", env!("CARGO_PKG_VERSION"))]).set(1);
    registry.register("build_info", "The release that is running", build);
    registry.register(
        "request_duration_seconds",
        "From a request's arrival to its reply",
        doors.service.metrics.request_seconds.clone(),
    );
    registry.register(
        "request_errors",
        "Requests that failed, and buckets of them",
        doors.service.metrics.request_errors.clone(),
    );
    gauge(&mut registry, "memory_resident_bytes", "The process's resident memory", allocator::resident_bytes());
    gauge(&mut registry, "open_files", "The process's open files and sockets", OpenFiles::count());
    gauge(&mut registry, "open_files_limit", "How many it may have", OpenFiles::limit());
    prometheus_client::encoding::text::encode(&mut text, &registry).expect("a string takes any text");
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}

async fn of_server(Server { hosted, monitor, .. }: &Server, registry: &mut Registry) {
    let (running, queued) = monitor.transitions().await.unwrap_or_default();
    let own = monitor.health().await.ok().and_then(|health| health.servers.into_values().next()).unwrap_or_default();
    HEALTH_COUNTERS.iter().for_each(|(name, help, count)| gauge(registry, name, help, count(&own)));
    let (budget, (standby_lag, snapshot_age)) = (&hosted.budget, monitor.worst_backlog());
    gauge(registry, "transitions_running", "Leader transitions under way", running);
    gauge(registry, "transitions_queued", "Leader transitions waiting for a slot", queued);
    gauge(registry, "standby_lag_offsets", "The most that a standby has yet to apply", standby_lag);
    gauge(registry, "memory_budget_bytes", "The memory budget", budget.total_bytes);
    gauge(
        registry,
        "memory_cache_bytes",
        "The row and block caches, memtables included",
        hosted.disks.engine.cache_bytes(),
    );
    gauge(registry, "memory_memtable_bytes", "Memtables", hosted.disks.engine.memtable_bytes());
    gauge(registry, "memory_write_bytes", "Writes that have not been applied yet", budget.writes.used_bytes());
    let in_flight = [&budget.arriving, &budget.reads, &budget.routed, &budget.followers]
        .iter()
        .map(|pool| pool.used_bytes())
        .sum::<usize>();
    gauge(registry, "memory_read_bytes", "Other requests and replies in flight", in_flight);
    gauge(registry, "open_tablets", "Tablets whose RocksDB instance is open", hosted.disks.tablets.awake_count());
    gauge(registry, "disk_free_bytes", "Free space on the data disk", hosted.disks.disk.free_bytes());
    gauge(registry, "lake_cache_bytes", "The lake's rows on the data disk", hosted.lakes.store.cache_bytes());
    seconds(registry, "snapshot_age_seconds", "The longest that changes have waited for a snapshot", snapshot_age);
    seconds(
        registry,
        "lake_lag_seconds",
        "How far the stalest lake that this server writes is behind",
        monitor.tierings.lags().into_values().max().unwrap_or_default(),
    );
    registry.register(
        "transition_duration_seconds",
        "From an order to lead until leading",
        hosted.metrics.transition_seconds.clone(),
    );
    registry.register("log_written_bytes", "Bytes logged, as leader or follower", hosted.metrics.log_bytes.clone());
    registry.register("log_uploads", "Objects with changes put in remote storage", hosted.metrics.log_uploads.clone());
    registry.register("log_uploaded_bytes", "Their size", hosted.metrics.uploaded_log_bytes.clone());
    registry.register("changes_written", "Changes logged as leader", hosted.metrics.changes.clone());
    registry.register("keys_looked_up", "Keys looked up", hosted.metrics.keys_looked_up.clone());
    registry.register(
        "scrubbed_bytes",
        "Bytes that the background check has read",
        hosted.metrics.scrubbed_bytes.clone(),
    );
    registry.register("scrub_findings", "Times that it has found damage", hosted.metrics.scrub_findings.clone());
}

/// Only the active coordinator has the counters, so that sums over coordinators are right.
async fn of_coordinator(coordinator: &CoordinatorHandle, registry: &mut Registry) {
    let health = coordinator.health().await.ok();
    gauge(registry, "coordinator_active", "Whether this is the active coordinator", health.is_some());
    gauge(
        registry,
        "coordinator_epoch",
        "Rises with each new active coordinator",
        coordinator.quorum.state().coordinator_epoch.0,
    );
    let (Some(health), Ok(members)) = (health, coordinator.quorum.members().await) else { return };
    let voters = || members.iter().filter(|member| member.votes);
    gauge(registry, "quorum_voters", "Coordinators that vote", voters().count());
    gauge(
        registry,
        "quorum_live_voters",
        "Those that the active one hears from",
        voters().filter(|voter| voter.live).count(),
    );
    of_tables(coordinator, registry);
    let live: Counter = ("server_live", "Whether the server has a session", |s| s.live.into());
    for (name, help, count) in HEALTH_COUNTERS.into_iter().chain([live]) {
        let family = Family::<[(&str, u32); 1], Gauge>::default();
        health
            .servers
            .values()
            .for_each(|server| _ = family.get_or_create(&[("server_id", server.server_id)]).set(count(server).into()));
        registry.register(name, help, family);
    }
}

fn of_tables(coordinator: &CoordinatorHandle, registry: &mut Registry) {
    let tables =
        TableStats::of_notable(&coordinator.quorum.state(), &coordinator.overview.reports(), TABLES_PER_MEASURE);
    for (name, help, measure) in TABLE_MEASURES {
        let family = Family::<[(&str, String); 1], Gauge<f64, AtomicU64>>::default();
        for (table, value) in tables.iter().filter_map(|stats| Some((stats.table.clone(), measure(stats)?))) {
            family.get_or_create(&[("table", table)]).set(value);
        }
        registry.register(name, help, family);
    }
}

fn of_consumers(consumers: &[ConsumerLag], registry: &mut Registry) {
    for (name, help, measure) in CONSUMER_MEASURES {
        let family = Family::<[(&str, String); 2], Gauge<f64, AtomicU64>>::default();
        for (ConsumerLag { table, name, .. }, value) in consumers.iter().filter_map(|lag| Some((lag, measure(lag)?))) {
            family.get_or_create(&[("table", table.clone()), ("consumer", name.clone())]).set(value);
        }
        registry.register(name, help, family);
    }
}
