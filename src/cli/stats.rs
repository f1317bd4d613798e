//! `table stats`.

use std::time::Duration;

use bytesize::ByteSize;
use serde_json::{Value as Json, json};

use super::Output;
use crate::client::{Client, admin};
use crate::model::Result;
use crate::proto::{DescribeTableStatsRequest, TableStats};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Measure {
    Size,
    Rows,
    Reads,
    Writes,
    Lag,
}

impl Measure {
    fn of(self, stats: &TableStats) -> f64 {
        match self {
            Self::Size => stats.size_bytes as f64,
            Self::Rows => stats.rows as f64,
            Self::Reads => stats.reads_per_second,
            Self::Writes => stats.writes_per_second,
            Self::Lag => stats.lake_lag_ms.map_or(-1.0, |ms| ms as f64),
        }
    }
}

pub async fn print(client: &Client, name: Option<String>, by: Measure, output: &mut Output) -> Result<()> {
    let request = DescribeTableStatsRequest { table: name.unwrap_or_default(), top: 0 };
    let mut tables = admin!(client.router, describe_table_stats, request).await?.tables;
    tables.sort_by(|a, b| by.of(b).total_cmp(&by.of(a)));
    let record = if output.json { TableStats::to_json } else { for_people };
    output.records(tables.iter().map(record));
    for stats in tables.iter().filter(|stats| stats.unmeasured_buckets > 0) {
        eprintln!(
            "tabletd: {} is counted without {} buckets, whose leaders have not reported",
            stats.table, stats.unmeasured_buckets
        );
    }
    Ok(())
}

fn for_people(stats: &TableStats) -> Json {
    let lag =
        stats.lake_lag_ms.map(|ms| humantime::format_duration(Duration::from_secs(ms.div_ceil(1000))).to_string());
    json!({
        "table": stats.table,
        "rows": stats.rows,
        "size": ByteSize(stats.size_bytes).to_string(),
        "all replicas": ByteSize(stats.disk_bytes).to_string(),
        "reads/s": format!("{:.1}", stats.reads_per_second),
        "writes/s": format!("{:.1}", stats.writes_per_second),
        "lake lag": lag.unwrap_or("-".into()),
    })
}
