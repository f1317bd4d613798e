//! Which table is big, hot or behind.

use std::collections::BTreeSet;
use std::time::Duration;

use super::planner::is_active;
use super::{ClusterState, Reports, Usage};
use crate::model::TableId;

/// `TableStats` in `admin.proto` explains the fields.
#[derive(Clone, Debug, Default)]
pub struct TableStats {
    pub table: String,
    pub rows: u64,
    pub size_bytes: u64,
    pub disk_bytes: u64,
    pub reads_per_second: f64,
    pub writes_per_second: f64,
    pub lake_lag: Option<Duration>,
    pub unmeasured_buckets: u32,
}

impl TableStats {
    pub fn of(cluster: &ClusterState, reports: &Reports, table: TableId) -> Self {
        let definition = &cluster.tables[&table].table;
        let (mut stats, mut is_all_tiered) = (Self { table: definition.path.to_string(), ..Self::default() }, true);
        for (id, bucket) in cluster.buckets_of(table).filter(|(_, bucket)| !bucket.state.is_closing()) {
            let (state, usage) = (&bucket.state, |server: &u32| reports.usage(cluster, *server, *id));
            stats.disk_bytes += state.replicas.iter().filter_map(usage).map(Usage::size_bytes).sum::<u64>();
            let Some(led) = state.leader.as_ref().and_then(usage).filter(|_| is_active(cluster, reports, *id, bucket))
            else {
                (stats.unmeasured_buckets, is_all_tiered) = (stats.unmeasured_buckets + 1, false);
                continue;
            };
            stats.rows += led.rows;
            stats.size_bytes += led.size_bytes();
            stats.reads_per_second += led.reads_per_second;
            stats.writes_per_second += led.writes_per_second;
            is_all_tiered &= led.high_watermark <= state.lifecycle.tiered_offset;
        }
        let tierer = cluster.lakes.get(&table).and_then(|lake| lake.tierer);
        let lag = tierer
            .and_then(|(server, _)| reports.vitals(cluster, server)?.lake_lags.get(&definition.public_id()).copied());
        stats.lake_lag = if is_all_tiered { Some(Duration::ZERO) } else { lag }.filter(|_| definition.options.lake);
        stats
    }

    /// The tables that are among the first `count` by any measure, largest first.
    pub fn of_notable(cluster: &ClusterState, reports: &Reports, count: usize) -> Vec<Self> {
        let mut all = Vec::from_iter(cluster.tables.keys().map(|table| Self::of(cluster, reports, *table)));
        let measures: [fn(&Self) -> f64; 5] = [
            |stats| stats.lake_lag.unwrap_or_default().as_secs_f64(),
            |stats| stats.reads_per_second,
            |stats| stats.writes_per_second,
            |stats| stats.rows as f64,
            |stats| stats.size_bytes as f64,
        ];
        let mut notable = BTreeSet::new();
        for measure in measures {
            all.sort_by(|a, b| measure(b).total_cmp(&measure(a)).then_with(|| a.table.cmp(&b.table)));
            notable.extend(all.iter().take(count).map(|stats| stats.table.clone()));
        }
        all.retain(|stats| notable.contains(&stats.table));
        all
    }
}
