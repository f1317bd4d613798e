//! Reading and writing rows.

use std::ops::Range;

use clap::Subcommand;
use serde_json::{Value as Json, json};

use super::{Output, Verdict, key_value};
use crate::client::{ChangesFrom, Client, RowWrite, Scan, TableClient};
use crate::model::text::{self, quote};
use crate::model::{Result, Table, Value, bail, error, json as rows};
use crate::record::WriterSequence;

#[derive(Subcommand)]
pub enum Command {
    /// Write a row, given as a JSON object, or several as an array
    Put {
        name: String,
        row: String,
        /// Columns that are left out keep their values, instead of becoming null
        #[arg(long)]
        partial: bool,
    },
    /// Look a row up by its key, or rows by their bucket key
    Get {
        name: String,
        #[arg(value_name = "COLUMN=VALUE", required = true, value_parser = key_value)]
        key: Vec<(String, String)>,
    },
    /// Delete a row
    Delete {
        name: String,
        #[arg(value_name = "COLUMN=VALUE", required = true, value_parser = key_value)]
        key: Vec<(String, String)>,
    },
    /// Print a table's rows
    Scan {
        name: String,
        /// Print only their exact number
        #[arg(long)]
        count: bool,
        /// Stop after this many
        #[arg(long, value_name = "N")]
        limit: Option<u64>,
        /// Only this partition
        #[arg(long, value_name = "P")]
        partition: Option<String>,
    },
    /// Print a table's changelog
    Changes {
        name: String,
        /// Keep waiting for new changes
        #[arg(long)]
        follow: bool,
        /// Start at a time: ISO 8601 (UTC unless it has a zone), milliseconds since 1970, `now`, or an age like 5m
        #[arg(long, value_name = "T", value_parser = time)]
        from_time: Option<i64>,
        /// Start one bucket at an offset; may be repeated
        #[arg(long, value_name = "BUCKET=N", value_delimiter = ',', value_parser = offset)]
        from_offset: Vec<(u32, u64)>,
        /// Only this partition
        #[arg(long, value_name = "P")]
        partition: Option<String>,
    },
}

pub fn time(text: &str) -> Result<i64, &'static str> {
    // From 2001 to 2286. A number of another length is far more likely to be in another unit, or a date.
    const MILLISECONDS: Range<i64> = 1_000_000_000_000..10_000_000_000_000;
    if let Ok(number) = text.parse() {
        let refusal = "a number must be milliseconds since 1970, which have 13 digits; \
            add 000 to seconds, and write a date like 2026-12-31";
        return if number == 0 || MILLISECONDS.contains(&number) { Ok(number) } else { Err(refusal) };
    }
    let age = if text == "now" {
        Some(Default::default())
    } else {
        humantime::parse_duration(text.trim_end_matches(" ago")).ok()
    };
    let instant = text::parse_instant(text).map(text::epoch_millis);
    let before_now = age.and_then(|age| crate::runtime::now_ms().checked_sub(age.as_millis().try_into().ok()?));
    instant
        .or(before_now)
        .ok_or("expected a time like 2026-01-23T10:13:47Z, milliseconds since 1970, or an age like 5m")
}

fn offset(text: &str) -> Result<(u32, u64), &'static str> {
    text.split_once('=')
        .and_then(|(bucket, offset)| bucket.parse().ok().zip(offset.parse().ok()))
        .ok_or("expected BUCKET=OFFSET, as in 0=120")
}

fn key_cells(table: &Table, key: &[(String, String)]) -> Result<Vec<Option<Value>>> {
    let mut cells = vec![None; table.columns().len()];
    for (name, text) in key {
        let column = super::input::find_column(table.columns(), name)
            .map_or_else(|| table.descriptor.schema.position(name), Ok)?;
        let value = text::parse(text, &table.columns()[column].data_type)
            .map_err(|e| e.context(format_args!("column {}", quote(name))))?;
        if cells[column].replace(value).is_some() {
            bail!(InvalidRequest, "column {} is given twice", quote(name));
        }
    }
    Ok(cells)
}

async fn write(table: &TableClient, writes: Vec<RowWrite>) -> Verdict {
    let outcomes = table.write_once(writes, WriterSequence::first()).await?;
    let written = outcomes.iter().filter(|outcome| outcome.is_ok()).count();
    let failure = |error: crate::model::Error| {
        if written == 0 { error } else { error.context(format_args!("only {written} of the rows were written")) }
    };
    outcomes.into_iter().collect::<Result<()>>().map(|()| true).map_err(failure)
}

/// Says whether there were any.
async fn print_rows(mut scan: Scan, table: &Table, output: &mut Output) -> Verdict {
    let mut any = false;
    while let Some(page) = scan.next_page().await? {
        output.records(page.iter().map(|row| rows::from_row(row, table.columns())));
        any = true;
    }
    Ok(any)
}

pub async fn run(command: Command, client: &Client, output: &mut Output) -> Verdict {
    let (Command::Put { name, .. }
    | Command::Get { name, .. }
    | Command::Delete { name, .. }
    | Command::Scan { name, .. }
    | Command::Changes { name, .. }) = &command;
    let client = client.table(name).await?;
    let table = &client.table;
    match command {
        Command::Put { row, partial, .. } => {
            let json: Json = serde_json::from_str(&row)
                .map_err(|cause| error!(InvalidRecord, "the row is not valid JSON: {cause}"))?;
            let upsert = |row: &Json| match row.as_object() {
                Some(object) => Ok(RowWrite::upsert(rows::to_cells(object, table.columns())?, partial)),
                None => bail!(InvalidRecord, "a row is a JSON object, like {{\"id\": 1}}"),
            };
            write(
                &client,
                json.as_array()
                    .map_or(std::slice::from_ref(&json), Vec::as_slice)
                    .iter()
                    .map(upsert)
                    .collect::<Result<_>>()?,
            )
            .await
        }
        Command::Delete { key, .. } => {
            write(&client, vec![RowWrite::Delete { key: table.pick_key(&table.primary_key, key_cells(table, &key)?)? }])
                .await
        }
        Command::Get { key, .. } => {
            let cells = key_cells(table, &key)?;
            let prefix = table.prefix_columns().and_then(|columns| table.pick_key(&columns, cells.clone()));
            let found = match (table.pick_key(&table.primary_key, cells), prefix) {
                (Ok(key), _) => {
                    let row = client.lookup(&[key]).await?.pop().flatten();
                    output.records(row.iter().map(|row| rows::from_row(row, table.columns())));
                    row.is_some()
                }
                (Err(_), Ok(prefix)) => print_rows(client.prefix_lookup(&prefix).await?, table, output).await?,
                (Err(error), Err(_)) => return Err(error),
            };
            if !found && !output.json {
                eprintln!("no such row");
            }
            Ok(found)
        }
        Command::Scan { count: true, limit, partition, .. } => {
            output.line(client.count(partition.as_deref()).await?.min(limit.unwrap_or(u64::MAX)));
            Ok(true)
        }
        Command::Scan { limit, partition, .. } => {
            print_rows(client.scan(partition.as_deref(), limit).await?, table, output).await.map(|_| true)
        }
        Command::Changes { follow, from_time, from_offset, partition, .. } => {
            if table.is_partitioned() && partition.is_none() && !from_offset.is_empty() {
                bail!(InvalidRequest, "each partition has its own offsets, so --from-offset needs --partition");
            }
            let mut from = ChangesFrom::default();
            let place = |(bucket, offset)| ((partition.clone().unwrap_or_default(), bucket), offset);
            from.offsets = from_offset.into_iter().map(place).collect();
            from.partition = partition;
            from.follow = follow;
            from.time_ms = from_time;
            let (mut changes, as_json) = (client.changes(from).await?, output.json);
            while let Some(batch) = changes.next_batch().await? {
                output.records(batch.into_iter().map(|change| {
                    let (row, partition) = (rows::from_row(&change.row, &changes.schema().columns), table.is_partitioned().then_some(change.partition));
                    let (bucket, offset, op) = (change.bucket, change.offset, change.op.symbol());
                    match (as_json, partition) {
                        (true, partition) => json!({"partition": partition, "historical": change.historical, "bucket": bucket, "offset": offset, "op": op, "row": row}),
                        (false, Some(partition)) if table.options.historical => json!({"partition": partition, "historical": change.historical, "bucket": bucket, "offset": offset, "op": op, "row": row}),
                        (false, Some(partition)) => json!({"partition": partition, "bucket": bucket, "offset": offset, "op": op, "row": row}),
                        (false, None) => json!({"bucket": bucket, "offset": offset, "op": op, "row": row}),
                    }
                }));
                if follow {
                    output.flush();
                }
            }
            Ok(true)
        }
    }
}
