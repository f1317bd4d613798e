//! A table's lake.

use clap::Subcommand;
use serde_json::json;

use super::Output;
use crate::client::Client;
use crate::model::{Result, TableOptions, bail};
use crate::wire;

#[derive(Subcommand)]
pub enum Command {
    /// Write everything that is committed to the lake now, and wait for that
    Sync { name: String },
    /// Show where the lake is, and what it lacks
    Status { name: String },
}

pub async fn run(command: Command, client: &Client, output: &mut Output) -> Result<()> {
    match command {
        Command::Sync { name } => {
            let snapshot = client.table(&name).await?.sync_lake().await?;
            output.report(
                json!({"snapshot": snapshot}),
                format_args!("The lake is up to date, as of its snapshot {snapshot}."),
            );
        }
        Command::Status { name } => {
            let table = client.table(&name).await?;
            let (described, mut untiered, mut local_entries) = (table.describe().await?, 0, 0);
            let Some(lake) = described.lake else {
                bail!(InvalidConfig, "table {name} has no lake; set {}=true", TableOptions::LAKE)
            };
            for state in described.buckets {
                let (id, lifecycle) = (wire::bucket_id(state.bucket), state.lifecycle.unwrap_or_default());
                untiered += table.log_span(id).await?.end.saturating_sub(lifecycle.tiered_offset);
                local_entries += if lifecycle.historical { table.count_bucket(id).await? } else { 0 };
            }
            output.records([json!({
                "path": lake.path, "snapshot": lake.snapshot, "server": lake.server_id, "untiered_offsets": untiered,
                "local_historical_rows": local_entries, "trouble": Some(lake.trouble).filter(|trouble| !trouble.is_empty()),
            })]);
        }
    }
    Ok(())
}
