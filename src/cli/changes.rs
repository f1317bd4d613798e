//! `changes` and `consumers`.

use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use clap::{Args, Subcommand};
use serde_json::{Value as Json, json};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};

use super::{Output, time};
use crate::client::{Change, Changes, ChangesFrom, Client, ConsumerLag, Event, TableClient};
use crate::model::{Field, Result, Table, bail, json as rows};
use crate::runtime::files;

/// What is printed within this time before a `kill -9` is printed again.
const SAVE_PAUSE: Duration = Duration::from_millis(250);

#[derive(Subcommand)]
pub enum Command {
    /// Print a table's changelog
    Changes(ChangesArgs),
    /// Show how far behind the named consumers are
    Consumers {
        /// Only this table's
        name: Option<String>,
        /// Forget this consumer of that table
        #[arg(long, value_name = "C", requires = "name")]
        delete: Option<String>,
    },
}

#[derive(Args)]
pub struct ChangesArgs {
    name: String,
    /// Start with every row, and then print every later change
    #[arg(long, conflicts_with_all = ["from_time", "from_offset"])]
    snapshot: bool,
    /// Keep waiting for new changes
    #[arg(long)]
    follow: bool,
    /// Go on from the cursor in this file, if it exists, and keep it there
    #[arg(long, value_name = "F")]
    cursor_file: Option<PathBuf>,
    /// The same with a cursor that the cluster keeps under this name
    #[arg(long, value_name = "C", conflicts_with = "cursor_file")]
    consumer: Option<String>,
    /// Start at a time: ISO 8601 (UTC unless it has a zone), milliseconds since 1970, `now`, or an age like 5m
    #[arg(long, value_name = "T", value_parser = time::parse)]
    from_time: Option<i64>,
    /// Start one bucket at an offset; may be repeated
    #[arg(long, value_name = "BUCKET=N", value_delimiter = ',', value_parser = offset)]
    from_offset: Vec<(u32, u64)>,
    /// Only this partition
    #[arg(long, value_name = "P")]
    partition: Option<String>,
}

fn offset(text: &str) -> Result<(u32, u64), &'static str> {
    text.split_once('=')
        .and_then(|(bucket, offset)| bucket.parse().ok().zip(offset.parse().ok()))
        .ok_or("expected BUCKET=OFFSET, as in 0=120")
}

/// Where a cursor is kept.
enum Keeper {
    File(PathBuf),
    Consumer(String),
}

impl Keeper {
    async fn load(&self, table: &TableClient) -> Result<Option<String>> {
        match self {
            Self::File(path) => {
                let text = |bytes: Vec<u8>| encoding_rs::UTF_8.decode(&bytes).0.trim().to_owned();
                Ok(files::read_if_present(path)?.map(text).filter(|text| !text.is_empty()))
            }
            Self::Consumer(name) => table.committed(name).await,
        }
    }

    async fn save(&self, table: &TableClient, cursor: &str) -> Result<()> {
        // The changes must outlast a power cut if their cursor does. Only a file can be synced.
        let _ = rustix::fs::fsync(std::io::stdout());
        match self {
            Self::File(path) => files::replace(path, format!("{cursor}\n").as_bytes()),
            Self::Consumer(name) => table.commit(name, cursor).await,
        }
    }
}

/// Saves cursors whose changes have been written out, but not too often.
struct Saver {
    keeper: Keeper,
    table: TableClient,
    saved: Option<String>,
    unsaved: Option<String>,
    due: Instant,
}

impl Saver {
    async fn save(&mut self) -> Result<()> {
        if let Some(cursor) = self.unsaved.take().filter(|cursor| Some(cursor) != self.saved.as_ref()) {
            self.keeper.save(&self.table, &cursor).await?;
            (self.saved, self.due) = (Some(cursor), Instant::now() + SAVE_PAUSE);
        }
        Ok(())
    }

    async fn meanwhile<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = pin!(work);
        if self.due > Instant::now() {
            tokio::select! {
                done = &mut work => return done,
                () = sleep_until(self.due) => {}
            }
        }
        self.save().await?;
        work.await
    }
}

pub async fn run(command: Command, client: &Client, output: &mut Output) -> Result<()> {
    match command {
        Command::Changes(args) => changes(client.table(&args.name).await?, args, output).await,
        Command::Consumers { name: Some(name), delete: Some(consumer) } => {
            client.delete_consumer(&name, &consumer).await
        }
        Command::Consumers { name, .. } => {
            output.records(client.consumers(name.as_deref()).await?.iter().map(ConsumerLag::to_json));
            Ok(())
        }
    }
}

async fn changes(table: TableClient, args: ChangesArgs, output: &mut Output) -> Result<()> {
    let ChangesArgs { snapshot, follow, cursor_file, consumer, from_time, from_offset, partition, .. } = args;
    if table.table.is_partitioned() && partition.is_none() && !from_offset.is_empty() {
        bail!(InvalidRequest, "each partition has its own offsets, so --from-offset needs --partition");
    }
    let (keeper, mut from) = (cursor_file.map(Keeper::File).or(consumer.map(Keeper::Consumer)), ChangesFrom::default());
    let place = |(bucket, offset)| ((partition.clone().unwrap_or_default(), bucket), offset);
    from.offsets = from_offset.into_iter().map(place).collect();
    (from.partition, from.follow, from.time_ms, from.snapshot) = (partition, follow, from_time, snapshot);
    let Some(keeper) = keeper else {
        let mut changes = table.changes(from).await?;
        while let Some(event) = changes.next_event().await? {
            print(event, (&table.table, &changes), snapshot, output);
        }
        return Ok(());
    };
    from.cursor = keeper.load(&table).await?;
    let (saved, mut changes) = (from.cursor.clone(), table.changes(from).await?);
    // The first is saved before anything is printed, so that a second run starts at the same place.
    let mut saver = Saver { keeper, table, saved, unsaved: Some(changes.cursor()), due: Instant::now() };
    let (mut interrupts, mut terminations) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let stop = async {
        futures::future::select(pin!(interrupts.recv()), pin!(terminations.recv())).await;
    };
    let (mut stop, table) = (pin!(stop), saver.table.table.clone());
    let outcome = loop {
        let next = async {
            tokio::select! {
                biased;
                () = &mut stop => Ok(None),
                event = changes.next_event() => event,
            }
        };
        match saver.meanwhile(next).await {
            Ok(Some(event)) => print(event, (&table, &changes), true, output),
            ended => break ended.map(drop),
        }
        saver.unsaved = Some(changes.cursor());
    };
    let saved = saver.save().await;
    outcome.and(saved)
}

/// Scripts that ask for neither a snapshot nor a cursor get only changes on standard output.
fn print(event: Event, (table, changes): (&Table, &Changes), with_drops: bool, output: &mut Output) {
    let as_json = output.json;
    let shown = |mut record: Json| {
        let is_shown = |field: &str| match field {
            "partition" => table.is_partitioned(),
            "historical" => table.options.historical,
            _ => true,
        };
        record.as_object_mut().into_iter().for_each(|fields| fields.retain(|field, _| as_json || is_shown(field)));
        record
    };
    match event {
        Event::Changes(batch) => {
            output.records(batch.into_iter().map(|change| shown(record(change, table, &changes.schema().columns))))
        }
        Event::PartitionDropped(name) if with_drops => output.records([shown(
            json!({"partition": name, "historical": false, "bucket": null, "offset": null, "op": "DROP", "row": null}),
        )]),
        Event::PartitionDropped(name) => eprintln!("All rows of partition {name} have left the table."),
        _ => {}
    }
    output.flush();
}

fn record(change: Change, table: &Table, columns: &[Field]) -> Json {
    json!({
        "partition": table.is_partitioned().then_some(change.partition), "historical": change.historical,
        "bucket": change.bucket, "offset": change.offset, "op": change.op.symbol(), "row": rows::from_row(&change.row, columns),
    })
}
