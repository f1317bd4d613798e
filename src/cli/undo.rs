//! What the command line says of drops, and how it waits for what comes back. Notes go to standard error.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use super::Output;
use crate::client::{Client, TableClient, TableRoutes, admin};
use crate::model::text::utc;
use crate::model::{AutoPartition, ErrorCode, HISTORICAL, Result, TablePath};
use crate::proto::list_dropped_response::Dropped;
use crate::runtime::now_ms;
use crate::{proto, wire};

const BUCKETS_AT_ONCE: usize = 64;

/// What was kept before a command. `None` in a cluster that keeps nothing.
pub struct Trash(Option<proto::ListDroppedResponse>);

async fn list(client: &Client) -> Result<proto::ListDroppedResponse> {
    admin!(client.router, list_dropped, proto::ListDroppedRequest {}).await
}

fn until(kept_until_ms: Option<i64>) -> String {
    kept_until_ms.map_or("At any time".into(), |until_ms| format!("Until {}", utc(until_ms)))
}

impl Trash {
    pub async fn look(client: &Client) -> Result<Self> {
        match list(client).await {
            // Every role may ask, but a 0.1.0 node with logins denies the methods that it does not know.
            Err(error) if matches!(error.code, ErrorCode::UnsupportedVersion | ErrorCode::PermissionDenied) => {
                Ok(Self(None))
            }
            listed => listed.map(Some).map(Self),
        }
    }

    /// For tables and databases.
    pub async fn tell_of_drop(client: &Client, drop: impl Future<Output = Result<()>>) -> Result<()> {
        for Dropped { table, partition, kept_until_ms, .. } in Self::gained_by(client, drop).await?.unwrap_or_default()
        {
            if partition.is_empty() {
                eprintln!("Dropped {table}. {}, `tabletd table undrop {table}` brings it back.", until(kept_until_ms));
            }
        }
        Ok(())
    }

    /// `otherwise` is said if nothing has gone to the trash.
    pub async fn tell_of_partition_drop(
        client: &Client,
        table: &TableClient,
        drop: impl Future<Output = Result<()>>,
        otherwise: &str,
    ) -> Result<()> {
        if let Some(gained) = Self::gained_by(client, drop).await?
            && !tell_of_partitions(&*client.router.fresh(&table.table).await?, &gained)
        {
            eprintln!("{otherwise}");
        }
        Ok(())
    }

    /// In a cluster that keeps nothing, it says so and gives `None`.
    async fn gained_by(client: &Client, drop: impl Future<Output = Result<()>>) -> Result<Option<Vec<Dropped>>> {
        let before = Self::look(client).await?;
        drop.await?;
        if before.0.as_ref().is_none_or(|before| before.retention_ms == 0) {
            eprintln!("This cluster keeps nothing that is dropped, so that cannot be undone.");
            return Ok(None);
        }
        before.gained(client).await.map(Some)
    }

    async fn gained(&self, client: &Client) -> Result<Vec<Dropped>> {
        let Some(before) = &self.0 else { return Ok(Vec::new()) };
        let identity = |dropped: &Dropped| (dropped.table.clone(), dropped.partition.clone(), dropped.dropped_ms);
        let mut new = BTreeMap::from_iter(list(client).await?.dropped.into_iter().map(|each| (identity(&each), each)));
        before.dropped.iter().for_each(|known| drop(new.remove(&identity(known))));
        Ok(new.into_values().collect())
    }

    pub async fn tell_of_alter(self, client: &Client, before: &TableClient) -> Result<()> {
        let routes = client.router.fresh(&before.table).await?;
        let (old, new) = (&before.table.options, &routes.table.options);
        if let Some(ttl) = new.log_ttl.filter(|ttl| old.log_ttl.is_none_or(|was| *ttl < was)) {
            let what = if routes.table.is_log() { "Rows" } else { "Changes" };
            let undo = match self.0.as_ref().map(|trash| trash.retention_ms as i64).filter(|kept_ms| *kept_ms > 0) {
                Some(kept_ms) => {
                    format!("{}, raising table.log.ttl brings them back", until(now_ms().checked_add(kept_ms)))
                }
                None => "That cannot be undone".into(),
            };
            eprintln!("{what} older than {} go. {undo}.", humantime::format_duration(ttl));
        }
        let horizon = |rule: &Option<AutoPartition>| rule.as_ref().map(|rule| rule.horizon(now_ms()));
        if horizon(&new.auto_partition) > horizon(&old.auto_partition) {
            let gained = self.gained(client).await?;
            tell_of_partitions(&routes, &gained);
            for (name, _) in routes.partitions.iter().filter(|(_, id)| routes.expiry.frozen.contains(id)) {
                eprintln!("Partition {name} of {} takes no more writes, and moves to the lake.", routes.table.path);
            }
            match self.0 {
                _ if routes.partitions.contains_key(HISTORICAL) => {}
                Some(_) => {
                    eprintln!("To bring back a partition that is too old, first raise {}.", AutoPartition::RETENTION)
                }
                None => eprintln!("Partitions that are now too old go for good, unless a lake keeps them."),
            }
        }
        Ok(())
    }
}

/// Says whether any of these was the table's.
fn tell_of_partitions(routes: &TableRoutes, dropped: &[Dropped]) -> bool {
    let table = routes.table.path.to_string();
    let own = Vec::from_iter(dropped.iter().filter(|each| each.table == table && !each.partition.is_empty()));
    for Dropped { partition, kept_until_ms, .. } in &own {
        let undo = format!("{}, `tabletd partition undrop {table} {partition}` brings it back", until(*kept_until_ms));
        let fate = if routes.partitions.contains_key(HISTORICAL) && routes.table.is_expired(&routes.expiry, partition) {
            "has moved to the lake, where its rows can still be read and written".into()
        } else if routes.expiry.retired.contains_key(partition) {
            format!("is left to the lake. {undo}")
        } else {
            format!("is gone. {undo}")
        };
        eprintln!("Partition {partition} of {table} {fate}.");
    }
    !own.is_empty()
}

pub async fn list_tables(client: &Client, database: Option<String>, output: &mut Output) -> Result<()> {
    let prefix = database.map(|database| database + ".").unwrap_or_default();
    let tables = list(client)
        .await?
        .dropped
        .into_iter()
        .filter(|each| each.partition.is_empty() && each.table.starts_with(&prefix));
    output.records(tables.map(|each| record(&each.table, &each)));
    Ok(())
}

pub async fn list_partitions(client: &Client, name: &str, output: &mut Output) -> Result<()> {
    let path = client.table(name).await?.table.path.to_string();
    let partitions =
        list(client).await?.dropped.into_iter().filter(|each| !each.partition.is_empty() && each.table == path);
    output.records(partitions.map(|each| record(&each.partition, &each)));
    Ok(())
}

fn record(name: &str, dropped: &Dropped) -> serde_json::Value {
    let state = if dropped.is_stored { "stored" } else { "uploading" };
    json!({"name": name, "dropped": utc(dropped.dropped_ms), "kept_until": dropped.kept_until_ms.map(utc), "state": state})
}

/// A bar on a terminal, and otherwise a line for each tenth.
struct Progress {
    bar: ProgressBar,
    what: &'static str,
    tenths: Option<u64>,
}

impl Progress {
    fn new(what: &'static str) -> Self {
        let style = ProgressStyle::with_template("{msg}: {pos} of {len} {wide_bar}").expect("the template is valid");
        Self { bar: ProgressBar::new(0).with_style(style).with_message(what), what, tenths: None }
    }

    fn show(&mut self, done: u64, all: u64) {
        self.bar.set_length(all);
        self.bar.set_position(done);
        if self.tenths.replace(10 * done / all.max(1)) != self.tenths && !std::io::stderr().is_terminal() {
            eprintln!("{}: {done} of {all}", self.what);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// Until every bucket has loaded its rows, however long that takes.
pub async fn await_rows(client: &Client, name: &str) -> Result<()> {
    let table = &client.table(name).await?;
    let (buckets, mut progress, mut done) = (table.describe().await?.buckets, Progress::new("Buckets loaded"), 0);
    let served = async |state: &proto::BucketState| loop {
        match table.log_span(wire::bucket_id(state.bucket)).await {
            Err(error) if error.code.is_retriable() => eprintln!("Still waiting: {error}"),
            Err(error) if error.code != ErrorCode::PartitionNotExist => return Err(error),
            _ => return Ok(()),
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    };
    let mut loaded = stream::iter(&buckets).map(served).buffer_unordered(BUCKETS_AT_ONCE);
    while loaded.try_next().await?.is_some() {
        done += 1;
        progress.show(done, buckets.len() as u64);
    }
    Ok(())
}

pub async fn restore(client: &Client, name: &str, time_ms: i64, new_name: &str, output: &mut Output) -> Result<()> {
    let (source, mut progress) = (client.table(name).await?, Progress::new("Buckets copied"));
    client.restore_table(name, time_ms, new_name, |done, all| progress.show(done.into(), all.into())).await?;
    drop(progress);
    await_rows(client, new_name).await?;
    let (path, retention) = (new_name.parse::<TablePath>()?, |table: &TableClient| {
        table.descriptor().options.get(AutoPartition::RETENTION).cloned()
    });
    if retention(&client.table(new_name).await?) != retention(&source) {
        eprintln!(
            "{path} has {}=-1, since some of its partitions would have expired at once.",
            AutoPartition::RETENTION
        );
    }
    let (from, time) = (&source.table.path, utc(time_ms));
    output.report(
        json!({"table": path.to_string(), "source": from.to_string(), "time": time}),
        format_args!("Restored {from} as of {time} into {path}."),
    );
    Ok(())
}
