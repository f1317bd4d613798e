//! `changes --snapshot`, above all when it is resumed inside its first scan.

use rand::prelude::*;
use tabletd::{TableClient, Value};

use crate::feed::retire;
use crate::historical::{OLD, drain_to_lake};
use crate::support::*;

pub const COLUMNS: &str = "id INT, stamp BIGINT, filler BYTES, day STRING";
/// They take several pages.
pub const KEYS: i32 = 600;

pub fn row(id: i32, stamp: i64, day: &str) -> Vec<Value> {
    vec![id.into(), stamp.into(), vec![id as u8; 10_000].into(), day.into()]
}

pub async fn fill(cluster: &Cluster, days: &[&str]) {
    crowd::fill(cluster, "t", Vec::from_iter(days.iter().flat_map(|day| (0..KEYS).map(|id| row(id, 0, day))))).await;
}

/// Inserts, updates and deletes, all over the keys.
pub async fn churn(table: &TableClient, days: &[&str], random: &mut StdRng) {
    let mut writer = table.writer();
    for _ in 0..30 {
        let (id, day) = (random.random_range(0..KEYS + 50), *days.choose(random).unwrap());
        let key = [id.into(), day.into()];
        match random.random_ratio(1, 4) {
            true => writer.delete(&key[..table.schema().primary_key.len()]).await.unwrap(),
            false => writer.upsert(&row(id, random.random(), day)).await.unwrap(),
        }
    }
    writer.flush().await.unwrap();
}

/// Writes between any two events, and resumes after most. `disturb` is told how many events there have been.
async fn mirror(cluster: &mut Cluster, days: &[&str], mut disturb: impl FnMut(&mut Cluster, usize)) -> Mirror {
    let (table, mut random, mut mirror) = (cluster.table("t").await, StdRng::seed_from_u64(1), Mirror::default());
    mirror.is_blind = !table.table.options.full_image;
    let (mut changes, mut events) = (mirror.open(&table, true).await.unwrap(), 0);
    while changes.is_in_snapshot() {
        churn(&table, days, &mut random).await;
        mirror.step(&mut changes).await.unwrap();
        events += 1;
        disturb(cluster, events);
        if events % 3 != 0 {
            changes = mirror.open(&table, true).await.unwrap();
        }
    }
    assert!(events > 5, "the snapshot took only {events} events");
    // The changes that follow the snapshot are resumed too.
    for _ in 0..5 {
        churn(&table, days, &mut random).await;
        mirror.step(&mut changes).await.unwrap();
        changes = mirror.open(&table, true).await.unwrap();
    }
    mirror.check(&table).await;
    mirror
}

#[tokio::test(flavor = "multi_thread")]
async fn it_has_no_gap_or_repeat_under_writes_and_failovers_with_either_changelog() {
    let mut cluster = Cluster::start(3, &[]);
    for image in ["FULL", "WAL"] {
        cluster.create("t", COLUMNS, &format!("--key id --buckets 2 --option table.changelog.image={image}"));
        fill(&cluster, &[OLD]).await;
        let fail_over = |cluster: &mut Cluster, events: usize| {
            if events.is_multiple_of(3) {
                cluster.wait_green();
                cluster.node(events as u32 / 3 % 3 + 1).kill().start();
            }
        };
        mirror(&mut cluster, &[OLD], fail_over).await;
        cluster.cli("table drop t --purge").ok();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn it_covers_expired_days_and_those_that_retire_before_during_and_after_their_turn() {
    for image in ["FULL", "WAL"] {
        let mut cluster = Cluster::dev(&[]);
        cluster.create("t", COLUMNS, &format!("{HISTORICAL} --buckets 1 --option table.changelog.image={image}"));
        let [first, second, third] = [3, 2, 1].map(days_ago);
        let days = [OLD, &first, &second, &third];
        fill(&cluster, &days).await;
        // A day takes six or seven events.
        let disturb = |cluster: &mut Cluster, events| match events {
            2 => drain_to_lake(cluster, "t"),
            4 => retire(cluster, "t", &third),
            16 => [&first, &second].iter().for_each(|day| retire(cluster, "t", day)),
            _ => {}
        };
        assert!(mirror(&mut cluster, &days, disturb).await.dropped.is_empty());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_cursor_that_it_gives_leads_to_exactly_the_rest() {
    let cluster = Cluster::dev(&[]);
    cluster.create("t", COLUMNS, "--key id,day --partition-by day --buckets 2");
    fill(&cluster, &["a", "b"]).await;
    let (table, mut mirror) = (cluster.table("t").await, Mirror::default());
    let mut changes = mirror.open(&table, false).await.unwrap();
    while mirror.step(&mut changes).await.unwrap() {
        let mut resumed = mirror.clone();
        resumed.catch_up(&table).await.unwrap();
        assert_eq!(resumed.changes, 2 * KEYS as usize);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn it_fails_when_rows_come_or_go_with_the_historical_partition() {
    let (cluster, day) = (Cluster::dev(&[]), days_ago(1));
    cluster.create("t", COLUMNS, &format!("{HISTORICAL} --buckets 1"));
    fill(&cluster, &[&day]).await;
    retire(&cluster, "t", &day);
    for (is_on, word) in [(false, "switched off"), (true, "switched on")] {
        let (table, mut mirror) = (cluster.table("t").await, Mirror::default());
        mirror.catch_up(&table).await.unwrap();
        cluster.cli(&format!("table alter t --option table.datalake.historical-partition.enabled={is_on}")).ok();
        wait_until("the switch", || cluster.cli("buckets t").ok().stdout.contains("__historical__") == is_on);
        let error = mirror.catch_up(&table).await.unwrap_err();
        assert!(error.message.contains(word), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn partitions_may_be_dropped_and_made_again_meanwhile() {
    let mut cluster = Cluster::dev(&[]);
    cluster.create("t", COLUMNS, "--key id,day --partition-by day");
    fill(&cluster, &["b", "c", "d", "e"]).await;
    let disturb = |cluster: &mut Cluster, events| {
        for day in ["b", "c", "e"].iter().filter(|_| events == 9) {
            cluster.cli(&format!("partition drop t {day}")).ok();
            cluster.cli(&format!(r#"put t {{"id":1,"day":"{day}"}}"#)).ok();
        }
    };
    let mut dropped = mirror(&mut cluster, &["a", "d"], disturb).await.dropped;
    dropped.sort();
    assert_eq!(dropped, ["b", "c", "e"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_is_waiting_for_a_replica_when_it_begins_follows_it() {
    let cluster = Cluster::start(2, &["session.timeout=60s"]);
    let table = cluster.create_sums("--replicas 2").await;
    add(&table, 1, 5).await.unwrap();
    let (logged, writer) = (cluster.nodes[&1].log_bytes(), table.clone());
    cluster.cut(1, 2);
    let waiting = tokio::spawn(async move { add(&writer, 2, 7).await });
    wait_until("the leader to log it", || cluster.nodes[&1].log_bytes() > logged);
    let line = format!("changes sums --snapshot --cursor-file {}", cluster.path("cursor").display());
    let first = cluster.cli(&line).json();
    assert!(first["op"] == "+I" && first["row"]["id"] == 1, "{first}");
    cluster.network.heal();
    waiting.await.unwrap().unwrap();
    assert_eq!(cluster.cli(&line).json()["row"]["total"], 7);
}
