//! The HTTP port: probes, and metrics for Prometheus.

use std::sync::atomic::AtomicI64;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use prometheus_client::metrics::{family::Family, gauge::Gauge};
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;

use super::Node;
use crate::actors::health;
use crate::proto::TabletServerHealth;

type Counter = (&'static str, &'static str, fn(&TabletServerHealth) -> u32);

const HEALTH_COUNTERS: [Counter; 7] = [
    ("num_replicas", "Replicas assigned to the server", |s| s.num_replicas),
    ("in_sync_replicas", "Its replicas that are in their ISR", |s| s.in_sync_replicas),
    ("num_leader_replicas", "Buckets that name it leader", |s| s.num_leader_replicas),
    ("active_leader_replicas", "Its leaders that have finished recovery", |s| s.active_leader_replicas),
    ("leaderless_replicas", "Its replicas whose bucket has no leader", |s| s.leaderless_replicas),
    ("standby_replicas", "Its standbys", |s| s.standby_replicas),
    ("ready_standby_replicas", "Its standbys that have caught up", |s| s.ready_standby_replicas),
];

pub async fn serve(listener: TcpListener, node: Node) {
    let routes = axum::Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics));
    if let Err(error) = axum::serve(listener, routes.with_state(node)).await {
        tracing::error!("the HTTP port has failed: {error}");
    }
}

/// Ready means registered and taking orders. It does not mean green.
async fn ready(State(node): State<Node>) -> (StatusCode, &'static str) {
    let ready = match &node {
        Node::Server(replicas) => replicas.is_ready(),
        Node::Coordinator(coordinator) => {
            coordinator.quorum.leader_address().is_some() && coordinator.quorum.state().coordinator_epoch > 0
        }
    };
    if ready { (StatusCode::OK, "ready\n") } else { (StatusCode::SERVICE_UNAVAILABLE, "not ready\n") }
}

async fn metrics(State(node): State<Node>) -> impl IntoResponse {
    let mut registry = Registry::with_prefix("tabletd");
    let (health, gauges) = match &node {
        Node::Server(replicas) => {
            let (host, (running, queued)) = (&replicas.host, replicas.transitions().await.unwrap_or_default());
            let gauges = vec![
                ("transitions_running", "Leader transitions under way", running),
                ("transitions_queued", "Leader transitions waiting for a slot", queued),
                ("memory_budget_bytes", "The memory budget", host.budget.total_bytes),
                ("memory_cache_bytes", "The block cache, memtables included", host.engine.cache_bytes()),
                ("memory_memtable_bytes", "Memtables", host.engine.memtable_bytes()),
                ("memory_write_bytes", "Writes that have not been applied yet", host.budget.writes.used_bytes()),
                ("memory_read_bytes", "Reads in flight", host.budget.reads.used_bytes()),
                ("disk_free_bytes", "Free space on the data disk", host.disk.free_bytes() as usize),
            ];
            (health::describe(&host.health).await.ok(), gauges)
        }
        // Only the active coordinator has the counters, so that sums over coordinators are right.
        Node::Coordinator(coordinator) => {
            let health = coordinator.health().await.ok();
            let active = usize::from(health.is_some());
            (health, vec![("coordinator_active", "Whether this is the active coordinator", active)])
        }
    };
    for (name, help, value) in gauges {
        let gauge = Gauge::<i64, AtomicI64>::default();
        gauge.set(value as i64);
        registry.register(name, help, gauge);
    }
    for (name, help, count) in HEALTH_COUNTERS {
        let mut servers = health.iter().flat_map(|health| health.servers.values());
        if let Node::Server(_) = node {
            let gauge = Gauge::<i64, AtomicI64>::default();
            gauge.set(servers.next().map_or(0, count).into());
            registry.register(name, help, gauge);
        } else {
            let family = Family::<[(&str, u32); 1], Gauge>::default();
            servers.for_each(|server| {
                _ = family.get_or_create(&[("server_id", server.server_id)]).set(count(server).into())
            });
            registry.register(name, help, family);
        }
    }
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).expect("a string takes any text");
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}
