//! What heartbeats tell, and the health that comes of it.

use std::sync::Arc;
use std::time::Duration;

use crate::client::wire::{bucket_id, report};
use crate::cluster::health::{HealthStatus, ServerHealth};
use crate::cluster::stats::TableStats;
use crate::cluster::{News, Usage, Vitals};
use crate::model::BucketId;
use crate::proto;

pub fn sent_news(News { replicas, usage, vitals }: News) -> proto::HeartbeatRequest {
    let sent_usage = |(id, usage): (BucketId, Usage)| proto::ReplicaUsage {
        bucket: Some(id.into()),
        log_bytes: usage.log_bytes,
        rows_bytes: usage.rows_bytes,
        rows: usage.rows,
        high_watermark: usage.high_watermark,
        reads_per_second: usage.reads_per_second,
        writes_per_second: usage.writes_per_second,
    };
    let sent_vitals = |vitals: Vitals| proto::Vitals {
        disk_free_bytes: vitals.disk_free_bytes,
        disk_total_bytes: vitals.disk_total_bytes,
        disk_min_free_bytes: vitals.disk_min_free_bytes,
        memory_resident_bytes: vitals.memory_resident_bytes,
        memory_budget_bytes: vitals.memory_budget_bytes,
        lake_lag_ms: vitals.lake_lags.into_iter().map(|(table, lag)| (table, lag.as_millis() as u64)).collect(),
        troubles: vitals.troubles,
    };
    proto::HeartbeatRequest {
        reports: replicas.into_iter().map(|(id, replica)| report(id, replica)).collect(),
        usage: usage.into_iter().map(sent_usage).collect(),
        vitals: vitals.map(Arc::unwrap_or_clone).map(sent_vitals),
        ..Default::default()
    }
}

pub fn news(sent: proto::HeartbeatRequest) -> News {
    let usage = |sent: proto::ReplicaUsage| {
        let proto::ReplicaUsage {
            bucket,
            log_bytes,
            rows_bytes,
            rows,
            high_watermark,
            reads_per_second,
            writes_per_second,
        } = sent;
        (bucket_id(bucket), Usage { log_bytes, rows_bytes, rows, high_watermark, reads_per_second, writes_per_second })
    };
    let vitals = |sent: proto::Vitals| Vitals {
        disk_free_bytes: sent.disk_free_bytes,
        disk_total_bytes: sent.disk_total_bytes,
        disk_min_free_bytes: sent.disk_min_free_bytes,
        memory_resident_bytes: sent.memory_resident_bytes,
        memory_budget_bytes: sent.memory_budget_bytes,
        lake_lags: sent.lake_lag_ms.into_iter().map(|(table, ms)| (table, Duration::from_millis(ms))).collect(),
        troubles: sent.troubles,
    };
    News {
        replicas: sent.reports.into_iter().map(|report| (bucket_id(report.bucket), report.into())).collect(),
        usage: sent.usage.into_iter().map(usage).collect(),
        vitals: sent.vitals.map(vitals).map(Arc::new),
    }
}

pub fn table_stats(stats: TableStats) -> proto::TableStats {
    proto::TableStats {
        table: stats.table,
        rows: stats.rows,
        size_bytes: stats.size_bytes,
        disk_bytes: stats.disk_bytes,
        reads_per_second: stats.reads_per_second,
        writes_per_second: stats.writes_per_second,
        lake_lag_ms: stats.lake_lag.map(|lag| lag.as_millis() as u64),
        unmeasured_buckets: stats.unmeasured_buckets,
    }
}

pub fn health_status(status: HealthStatus) -> proto::HealthStatus {
    match status {
        HealthStatus::Green => proto::HealthStatus::Green,
        HealthStatus::Yellow => proto::HealthStatus::Yellow,
        HealthStatus::Red => proto::HealthStatus::Red,
    }
}

pub fn server_health(health: ServerHealth) -> proto::TabletServerHealth {
    let vitals = health.vitals.as_ref();
    proto::TabletServerHealth {
        server_id: health.server_id,
        address: health.address,
        rack: health.rack,
        version: health.version,
        live: health.live,
        shutting_down: health.shutting_down,
        draining: health.draining,
        green: health.green,
        num_replicas: health.num_replicas,
        in_sync_replicas: health.in_sync_replicas,
        num_leader_replicas: health.num_leader_replicas,
        active_leader_replicas: health.active_leader_replicas,
        leaderless_replicas: health.leaderless_replicas,
        standby_replicas: health.standby_replicas,
        ready_standby_replicas: health.ready_standby_replicas,
        refusing_leader_replicas: health.refusing_leader_replicas,
        disk_free_bytes: vitals.map(|vitals| vitals.disk_free_bytes),
        disk_total_bytes: vitals.map(|vitals| vitals.disk_total_bytes),
        memory_resident_bytes: vitals.map(|vitals| vitals.memory_resident_bytes),
        memory_budget_bytes: vitals.map(|vitals| vitals.memory_budget_bytes),
    }
}
