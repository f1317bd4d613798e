//! The status page, and the facts that it polls for.

use std::time::Duration;

use axum::extract::State;
use axum::http::header;
use axum::response::{Html, IntoResponse};
use serde_json::{Value as Json, json};

use crate::client::{ConsumerLag, admin};
use crate::model::Result;
use crate::proto::{self, describe_buckets_response::Bucket, describe_quorum_response::Member};
use crate::rpc::{Doors, Node};
use crate::runtime::now_ms;
use crate::wire;

const PATIENCE: Duration = Duration::from_secs(3);
const TABLES_PER_MEASURE: u32 = 50;
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'; frame-ancestors 'none'";

pub async fn page() -> impl IntoResponse {
    ([(header::CONTENT_SECURITY_POLICY, POLICY)], Html(include_str!("status.html")))
}

pub async fn facts(State(doors): State<Doors>) -> impl IntoResponse {
    let unknown = |error: String| {
        let quorum = json!({"leader": null, "voters": [], "observers": []});
        json!({"error": error, "status": "UNKNOWN", "reasons": [], "servers": [], "quorum": quorum, "buckets": [], "buckets_omitted": 0,
            "settled": false, "tables": [], "tables_omitted": 0, "consumers": [], "last_backup_ms": null})
    };
    let mut facts = match tokio::time::timeout(PATIENCE, gather(&doors)).await {
        Ok(facts) => facts.unwrap_or_else(|error| unknown(error.message)),
        Err(_) => unknown("no active coordinator answers".into()),
    };
    let role = if matches!(doors.node, Node::Server(_)) { "server" } else { "coordinator" };
    facts["time_ms"] = now_ms().into();
    facts["node"] = json!({"role": role, "id": doors.node.id(), "version": env!("CARGO_PKG_VERSION")});
    (
        [
            (header::CONTENT_TYPE, "application/json"),
            (header::CACHE_CONTROL, "no-store"),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        ],
        facts.to_string(),
    )
}

async fn gather(doors: &Doors) -> Result<Json> {
    let router = &doors.service.router;
    // A coordinator of release 0.1 has none.
    let stats = admin!(
        router,
        describe_table_stats,
        proto::DescribeTableStatsRequest { top: TABLES_PER_MEASURE, ..Default::default() }
    );
    let (consumers, stats, health, quorum, buckets) = tokio::try_join!(
        async { Ok(doors.consumers.recent().await) },
        async { Ok(stats.await.unwrap_or_default()) },
        admin!(router, describe_tablet_servers, proto::DescribeTabletServersRequest::default()),
        admin!(router, describe_quorum, proto::DescribeQuorumRequest {}),
        admin!(router, describe_buckets, proto::DescribeBucketsRequest {}),
    )?;
    let members = |members: &[Member]| {
        Vec::from_iter(members.iter().map(|m| json!({"id": m.id, "address": m.address, "live": m.live, "lag": m.lag})))
    };
    let bucket = |Bucket { table, partition, state, high_watermark, follower_lag, standby_lag, refuses_writes }| {
        let state: proto::BucketState = state.unwrap_or_default();
        json!({
            "table": table, "partition": Some(partition).filter(|name| !name.is_empty()), "bucket": wire::bucket_id(state.bucket).bucket,
            "leader": state.leader, "standby": state.standby_replicas.first(), "isr": state.isr, "replicas": state.replicas,
            "high_watermark": high_watermark, "follower_lag": follower_lag, "standby_lag": standby_lag,
            "refuses_writes": refuses_writes,
        })
    };
    Ok(json!({
        "error": null, "status": health.status().as_str_name(), "reasons": health.reasons,
        "servers": Vec::from_iter(health.servers.iter().map(proto::TabletServerHealth::to_json)),
        "quorum": {"leader": quorum.leader, "voters": members(&quorum.voters), "observers": members(&quorum.observers)},
        "buckets": Vec::from_iter(buckets.buckets.into_iter().map(bucket)), "buckets_omitted": buckets.omitted,
        "tables": Vec::from_iter(stats.tables.iter().map(proto::TableStats::to_json)), "tables_omitted": stats.omitted,
        "consumers": Vec::from_iter(consumers.iter().map(ConsumerLag::to_json)),
        "settled": health.settled, "last_backup_ms": health.last_backup_ms,
    }))
}
