//! What a condition adds to an upsert through the Rust client.

use std::time::{Duration, Instant};

use rand::prelude::*;
use tabletd::{Comparison, Condition, Mutation, Operator, Outcome, TableClient, Value, WriteOptions};
use tabletd_harness::usage::{Spread, cpu_seconds, wait_until_quiet};
use tabletd_harness::{Cluster, crowd};

const KEYS: i64 = 200_000;
const CALLERS: usize = 16;
const TURN: Duration = Duration::from_secs(3);

fn row(id: i64) -> Vec<Value> {
    vec![id.into(), 1.into(), Value::Bytes(rand::random::<[u8; 90]>().into())]
}

/// Gives how many rows it has written.
async fn call(table: &TableClient, rows_per_call: usize, condition: &Option<Condition>) -> usize {
    let (began, mut count) = (Instant::now(), 0);
    while began.elapsed() < TURN {
        let upsert = |_| {
            condition.iter().cloned().fold(Mutation::upsert(row(rand::rng().random_range(0..KEYS))), Mutation::when)
        };
        let outcomes = table.write((0..rows_per_call).map(upsert).collect(), WriteOptions::default()).await.unwrap();
        assert!(outcomes.iter().all(|outcome| *outcome == Outcome::Applied(None)));
        count += outcomes.len();
    }
    count
}

pub async fn run() {
    let cluster = Cluster::empty(false, &["memory.budget=2GiB"]).with_nodes(1, 1);
    cluster.create("t", "id BIGINT, version INT, payload BYTES", "--key id --buckets 2 --replicas 1");
    crowd::fill(&cluster, "t", (0..KEYS).map(row)).await;
    let (table, server) = (cluster.table("t").await, cluster.nodes[&1].pid());
    let conditions = [None, Some(Condition::All(vec![Comparison::new("version", Operator::Equal, 1)]))];
    println!("| Rows a call | Condition | Thousand rows a second | Server CPU a row, µs |\n|---|---|---|---|");
    for rows_per_call in [1, 256] {
        let mut samples = [Vec::new(), Vec::new()];
        // The first round is for the caches.
        for turn in 0..16 {
            wait_until_quiet(&[server]);
            let (began, cpu_before) = (Instant::now(), cpu_seconds(server));
            let calls = (0..CALLERS).map(|_| call(&table, rows_per_call, &conditions[turn % 2]));
            let count = futures::future::join_all(calls).await.iter().sum::<usize>() as f64;
            let sample =
                (count / began.elapsed().as_secs_f64() / 1e3, (cpu_seconds(server) - cpu_before) * 1e6 / count);
            samples[turn % 2].extend((turn >= 2).then_some(sample));
        }
        for (condition, samples) in ["none", "one comparison"].iter().zip(samples) {
            let (rates, cpu): (Vec<_>, Vec<_>) = samples.into_iter().unzip();
            println!(
                "| {rows_per_call} | {condition} | {:.1} | {:.2} |",
                Spread::from_iter(rates),
                Spread::from_iter(cpu)
            );
        }
    }
}
