//! Cursors and named consumers: resuming gives exactly the rest, or says what was lost.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use proto::tables_client::TablesClient;
use serde_json::Value as Json;
use tabletd::{ErrorCode, Value};

use crate::archive::{QUICK, write_notes};
use crate::historical::{COLUMNS, put};
use crate::support::*;

const NOTES: &str = "id INT, note STRING";
const DAILY: &str = "--key id,day --partition-by day --buckets 2 --option table.auto-partition.enabled=true";

/// What the command prints that it has not printed before.
fn resume(cluster: &Cluster, arguments: &str) -> Outcome {
    cluster.cli(&format!("changes {arguments} --cursor-file {}", cluster.path("cursor").display()))
}

fn ops(outcome: Outcome) -> Vec<String> {
    outcome.ok().lines().iter().map(|line| line["op"].as_str().unwrap().into()).collect()
}

pub fn retire(cluster: &Cluster, table: &str, day: &str) {
    cluster.cli(&format!("partition retire {table} {day} --timeout 90s")).ok();
    let state = serde_json::json!({"name": day, "state": "historical"});
    wait_until("the day to retire", || cluster.cli(&format!("partition list {table}")).ok().lines().contains(&state));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cursor_follows_its_table_through_a_rename_and_is_refused_by_its_successor() {
    let cluster = Cluster::dev(&[]);
    cluster.create("t", NOTES, "--key id --buckets 2");
    write_notes(&cluster, "t", 0..60, "first").await;
    assert_eq!([(); 2].map(|()| ops(resume(&cluster, "t")).len()), [60, 0]);
    write_notes(&cluster, "t", 60..70, "first").await;
    cluster.cli("table rename t u").ok();
    assert_eq!(ops(resume(&cluster, "u")).len(), 10);

    cluster.cli("table drop u").ok();
    cluster.create("u", NOTES, "--key id --buckets 2");
    write_notes(&cluster, "u", 0..100, "second").await;
    resume(&cluster, "u").fails_with("the cursor is of another table");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cursor_file_may_be_saved_by_an_editor_but_not_cut_short() {
    let (cluster, saved) =
        (Cluster::dev(&[]), |cluster: &Cluster| std::fs::read_to_string(cluster.path("cursor")).unwrap());
    cluster.create("t", NOTES, "--buckets 4");
    write_notes(&cluster, "t", 0..10, "row").await;
    let mut unread = cluster.command(&["changes", "t", "--cursor-file", cluster.path("cursor").to_str().unwrap()]);
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    assert_eq!(unread.stdout(full).stderr(Stdio::null()).status().unwrap().code(), Some(2));
    assert_eq!(ops(resume(&cluster, "t")).len(), 10, "what was not written out is not passed");

    let cursor = saved(&cluster);
    std::fs::write(cluster.path("cursor"), format!("\u{feff}{}\r\n\r\n", cursor.trim())).unwrap();
    assert_eq!(ops(resume(&cluster, "t")).len(), 0);
    std::fs::write(cluster.path("cursor"), &cursor[..cursor.len() - 9]).unwrap();
    resume(&cluster, "t").fails_with("cut short");
}

#[test]
fn a_reloaded_partition_is_a_drop_and_then_all_its_new_changes() {
    let cluster = Cluster::dev(&[]);
    cluster.create("t", COLUMNS, "--key id,day --partition-by day");
    (0..10).for_each(|id| put(&cluster, "t", id, 1, "a"));
    assert_eq!(ops(resume(&cluster, "t")).len(), 10);
    put(&cluster, "t", 1, 1, "brief");
    ["a", "brief"].iter().for_each(|day| drop(cluster.cli(&format!("partition drop t {day}")).ok()));
    (0..15).for_each(|id| put(&cluster, "t", id, 2, "a"));
    assert_eq!(ops(resume(&cluster, "t")), [&["DROP"; 2][..], &["+I"; 15]].concat());

    cluster.cli("partition undrop t brief").ok();
    assert_eq!(ops(resume(&cluster, "t")), ["+I"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cursor_from_before_a_forced_election_says_what_was_undone() {
    let mut cluster = Cluster::start(2, &["log.upload-interval=0"]);
    cluster.create("sums", NOTES, "--key id --replicas 2");
    cluster.wait_green();
    write_notes(&cluster, "sums", 0..5, "kept").await;
    let (table, mut early, mut late) = (cluster.table("sums").await, Mirror::default(), Mirror::default());
    early.catch_up(&table).await.unwrap();
    cluster.node(2).terminate();
    cluster.wait_isr(&[1]);
    write_notes(&cluster, "sums", 5..15, "lost").await;
    late.catch_up(&table).await.unwrap();
    let mut follower = late.open(&table, true).await.unwrap();
    late.step(&mut follower).await.unwrap();

    cluster.node(1).wipe();
    cluster.node(2).start();
    cluster.wait_for_reason("tabletd elect");
    cluster.cli("elect --accept-data-loss").ok();
    write_notes(&cluster, "sums", 100..115, "new").await;
    for error in [late.catch_up(&table).await.unwrap_err(), follower.next_batch().await.unwrap_err()] {
        assert!(error.code == ErrorCode::OffsetOutOfRange && error.message.contains("from offset 5 on"), "{error}");
    }
    early.check(&table).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn readers_go_through_a_retirement_with_each_keys_changes_in_order() {
    let cluster = Cluster::dev(&[]);
    cluster.create("t", COLUMNS, &format!("{HISTORICAL} --buckets 2"));
    let (table, day) = (cluster.table("t").await, days_ago(2));
    let write = async |day: &str, total: i64| {
        crowd::fill(&cluster, "t", Vec::from_iter((0..50).map(|id| vec![id.into(), total.into(), day.into()]))).await
    };
    write(&day, 1).await;
    let [mut stopped, mut slow] = [(); 2].map(|()| Mirror::default());
    stopped.catch_up(&table).await.unwrap();
    slow.catch_up(&table).await.unwrap();
    let mut follower = slow.open(&table, true).await.unwrap();
    slow.step(&mut follower).await.unwrap();

    // Neither reader has met the second day, which comes and retires while they are away.
    for day in [&day, &days_ago(3)] {
        write(day, 2).await;
        retire(&cluster, "t", day);
        write(day, 3).await;
    }
    while slow.changes < 400 {
        slow.step(&mut follower).await.unwrap();
    }
    for mirror in [&mut stopped, &mut slow] {
        mirror.check(&table).await;
        assert_eq!((mirror.changes, mirror.dropped.len()), (400, 0));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_day_that_is_undropped_and_expires_while_the_reader_is_away_is_read_again() {
    let (cluster, day) = (Cluster::dev(&[]), days_ago(2));
    cluster.create("t", COLUMNS, DAILY);
    put(&cluster, "t", 1, 1, &day);
    let (table, mut mirror) = (cluster.table("t").await, Mirror::default());
    cluster.cli(&format!("partition drop t {day}")).ok();
    mirror.check(&table).await;
    cluster.cli(&format!("partition undrop t {day}")).ok();
    cluster.cli("table alter t --option table.auto-partition.num-retention=1").ok();
    wait_until("the day to expire", || !cluster.cli("partition list t").ok().stdout.contains(&day));
    mirror.check(&table).await;
    assert_eq!((mirror.changes, mirror.dropped), (1, vec![day]));
}

#[tokio::test(flavor = "multi_thread")]
async fn once_an_expired_partition_is_gone_only_a_reader_that_had_read_it_all_resumes() {
    let cluster = Cluster::dev(&[QUICK, "trash.retention=3s"]);
    cluster.create("t", COLUMNS, &format!("{DAILY} --option table.log.ttl=3s"));
    let (table, day, [mut before, mut behind, mut caught_up]) =
        (cluster.table("t").await, days_ago(2), [(); 3].map(|()| Mirror::default()));
    before.catch_up(&table).await.unwrap();
    put(&cluster, "t", 1, 1, &day);
    behind.catch_up(&table).await.unwrap();
    (2..5).for_each(|id| put(&cluster, "t", id, 1, &day));
    caught_up.catch_up(&table).await.unwrap();
    cluster.cli("table alter t --option table.auto-partition.num-retention=1").ok();
    wait_until("the day to be gone", || cluster.cli("partition list t --dropped").ok().stdout.is_empty());

    caught_up.check(&table).await;
    assert_eq!(caught_up.dropped, [day]);
    assert!(behind.catch_up(&table).await.unwrap_err().message.contains("its last 3 changes are no longer kept"));
    assert!(before.catch_up(&table).await.unwrap_err().message.contains("its last 4 changes are no longer kept"));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_cursor_of_a_reader_that_began_now_covers_quiet_and_future_buckets() {
    let cluster = Cluster::dev(&[]);
    cluster.create("t", COLUMNS, "--key id,day --partition-by day --buckets 4");
    (0..8).for_each(|id| put(&cluster, "t", id, 1, "a"));
    let mut tables = TablesClient::connect(format!("http://{}", cluster.address(1))).await.unwrap();
    let (now_ms, request) =
        (crate::undo::moment() as i64, proto::ChangesRequest { table: "t".into(), ..Default::default() });
    let mut idle = tables
        .changes(proto::ChangesRequest { follow: true, from_time_ms: Some(now_ms), ..request.clone() })
        .await
        .unwrap()
        .into_inner();
    let first = idle.message().await.unwrap().unwrap();
    cluster.cli("partition create t b").ok();
    let second = idle.message().await.unwrap().unwrap();
    assert!(first.changes.is_empty() && second.changes.is_empty() && first.cursor != second.cursor);

    ["a", "b", "c"].iter().for_each(|day| (8..16).for_each(|id| put(&cluster, "t", id, 1, day)));
    let (mut replies, mut ids) = (
        tables.changes(proto::ChangesRequest { cursor: first.cursor, ..request }).await.unwrap().into_inner(),
        Vec::new(),
    );
    while let Some(reply) = replies.message().await.unwrap() {
        assert!(!reply.cursor.is_empty());
        ids.extend(reply.changes.into_iter().map(|change| change.row.unwrap().values["id"].kind.clone()));
    }
    assert!(ids.len() == 24 && ids.iter().all(|id| matches!(id, Some(proto::value::Kind::IntValue(8..)))), "{ids:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn replies_fit_a_default_stub_and_a_larger_row_comes_alone() {
    let cluster = Cluster::dev(&[]);
    let long = "c".repeat(180);
    cluster.create("t", &format!("id INT, blob BYTES, {long} ARRAY<ROW<{long} BOOLEAN>>"), "--key id");
    let row = |id: i32, size_bytes| {
        vec![id.into(), vec![7; size_bytes].into(), Value::Array(vec![Value::Row(vec![true.into()]); 50])]
    };
    crowd::fill(
        &cluster,
        "t",
        Vec::from_iter((0..1000).map(|id| row(id, 1)).chain([row(1000, 5 << 20), row(1001, 1)])),
    )
    .await;
    let tables = TablesClient::connect(format!("http://{}", cluster.address(1))).await.unwrap();
    let (mut request, mut count) = (proto::ChangesRequest { table: "t".into(), ..Default::default() }, 0);
    let mut replies = tables.clone().changes(request.clone()).await.unwrap().into_inner();
    while let Ok(Some(reply)) = replies.message().await {
        (count, request.cursor) = (count + reply.changes.len(), reply.cursor);
    }
    assert_eq!(count, 1000);
    let mut replies = tables.max_decoding_message_size(usize::MAX).changes(request).await.unwrap().into_inner();
    assert_eq!(replies.message().await.unwrap().unwrap().changes.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_consumer_goes_on_where_it_stopped_and_shows_its_lag_until_retention_overtakes_it() {
    let mut cluster = Cluster::start(1, &[QUICK, "log.segment-size=4KiB"]);
    cluster.create("t", NOTES, "--replicas 1 --buckets 1");
    write_notes(&cluster, "t", 0..10, "row").await;
    let mut follower =
        cluster.command(&["changes", "t", "--follow", "--consumer", "billing"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut printed = BufReader::new(follower.stdout.take().unwrap()).lines();
    assert_eq!(printed.by_ref().take(10).count(), 10);
    rustix::process::kill_process(rustix::process::Pid::from_child(&follower), rustix::process::Signal::TERM).unwrap();
    assert!(follower.wait().unwrap().success());
    cluster.node(C1).kill().start();

    write_notes(&cluster, "t", 10..17, "row").await;
    let shown = cluster.cli("consumers").json();
    assert!(shown["consumer"] == "billing" && shown["lag_offsets"] == 7 && shown["state"] == "ok", "{shown}");
    let series = "tabletd_consumer_lag_offsets{table=\"fluss.t\",consumer=\"billing\"} 7";
    wait_until("the metric", || cluster.nodes[&C1].get("/metrics").is_some_and(|text| text.contains(series)));
    wait_until("the status page", || {
        cluster.nodes[&1].get("/status.json").is_some_and(|text| text.contains("\"lag_offsets\":7"))
    });
    assert_eq!(ops(cluster.cli("changes t --consumer billing")).len(), 7);

    write_notes(&cluster, "t", 17..500, "row").await;
    let state = |cluster: &Cluster| -> Json { cluster.cli("consumers t").json()["state"].clone() };
    cluster.cli("table alter t --option table.log.ttl=10s").ok();
    wait_until("a warning", || state(&cluster) == "at risk");
    wait_until("the loss", || state(&cluster) == "lost");
    cluster.cli("changes t --consumer billing").fails_with("no longer has its changes from offset 17 to");
    cluster.cli("consumers t --delete billing").ok();
    assert!(cluster.cli("consumers").ok().stdout.is_empty());
}
