//! `bench`: throughput and latency from a client's side. Keys take 16 bytes and rows 100.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use clap::{Args, ValueEnum, value_parser};
use serde_json::json;

use super::Output;
use crate::client::{Client, TableClient};
use crate::model::{Field, Result, Schema, TableDescriptor, Value, bail};

const PAYLOAD_BYTES: usize = 92;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    Upsert,
    Lookup,
}

#[derive(Args, Clone, Copy)]
pub struct BenchArgs {
    kind: Kind,
    /// How many distinct keys; each is visited once, in scattered order
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = value_parser!(u64).range(1..1 << 31))]
    rows: u64,
    /// Keys in each call
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u64).range(1..=1 << 20))]
    batch: u64,
    /// Calls in flight
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u64).range(1..=4096))]
    callers: u64,
    /// Buckets, if the table has to be created
    #[arg(long, value_name = "N", default_value_t = 2)]
    buckets: u32,
}

pub async fn run(args: BenchArgs, client: &Client, output: &mut Output) -> Result<()> {
    let schema = Schema::new(Field::parse_list("id BIGINT NOT NULL, payload BYTES")?, vec!["id".into()]);
    let mut descriptor = TableDescriptor::new(schema.clone());
    descriptor.bucket_count = args.buckets;
    client.create_table("bench", &descriptor, true).await?;
    let table = client.table("bench").await?;
    if *table.schema() != schema {
        bail!(InvalidTable, "the table `bench` has other columns than the benchmark's, so it is left alone");
    }
    if args.kind == Kind::Lookup && table.count(None).await? < args.rows {
        eprintln!("writing the rows first");
        measure(BenchArgs { kind: Kind::Upsert, batch: 256, ..args }, &table).await?;
    }
    // The first read waits for the leaders of a new table, which is not what is being measured.
    table.count(None).await?;
    let (elapsed, latencies) = measure(args, &table).await?;
    let millis =
        |share: f64| (latencies[((latencies.len() - 1) as f64 * share) as usize].as_secs_f64() * 1e5).round() / 100.0;
    let (rate, p50, p99) = ((args.rows as f64 / elapsed.as_secs_f64()) as u64, millis(0.5), millis(0.99));
    let (kind, BenchArgs { rows, batch, callers, .. }) =
        (if args.kind == Kind::Upsert { "upsert" } else { "lookup" }, args);
    output.report(
        json!({"kind": kind, "rows": rows, "batch": batch, "callers": callers, "keys_per_second": rate, "p50_ms": p50, "p99_ms": p99}),
        format_args!("{rate} {kind}s a second over {rows} keys, {batch} a call from {callers} callers; a call took {p50} ms at p50, {p99} ms at p99"),
    );
    Ok(())
}

async fn measure(args: BenchArgs, table: &TableClient) -> Result<(Duration, Vec<Duration>)> {
    let (next, started) = (Arc::new(AtomicU64::new(0)), Instant::now());
    let callers: Vec<_> = (0..args.callers).map(|_| tokio::spawn(call(args, table.clone(), next.clone()))).collect();
    let mut latencies = Vec::new();
    for caller in callers {
        latencies.extend(caller.await.expect("callers do not panic")?);
    }
    latencies.sort();
    Ok((started.elapsed(), latencies))
}

async fn call(args: BenchArgs, table: TableClient, next: Arc<AtomicU64>) -> Result<Vec<Duration>> {
    let (mut writer, mut latencies) = (table.writer(), Vec::new());
    let mut row = [Value::Null, Value::Bytes(vec![0; PAYLOAD_BYTES])];
    loop {
        let (first, began) = (next.fetch_add(args.batch, Relaxed), Instant::now());
        if first >= args.rows {
            return Ok(latencies);
        }
        // Multiplying by a prime above the row count visits every key once.
        let ids =
            (first..args.rows.min(first + args.batch)).map(|n| Value::Int((n * 2_654_435_761 % args.rows) as i64));
        if args.kind == Kind::Upsert {
            for id in ids {
                row[0] = id;
                if let Value::Bytes(payload) = &mut row[1] {
                    rand::fill(&mut payload[..]);
                }
                writer.upsert(&row).await?;
            }
            writer.flush().await?;
        } else if table.lookup(&ids.map(|id| [id]).collect::<Vec<_>>()).await?.contains(&None) {
            bail!(Internal, "a row that was written is missing");
        }
        latencies.push(began.elapsed());
    }
}
