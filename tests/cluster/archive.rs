//! The log in remote storage.

use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use serde_json::Value as Json;
use tabletd::Value;

use crate::historical::{COLUMNS, drain_to_lake, get, put};
use crate::restore::restore;
use crate::support::*;

pub const QUICK: &str = "log.upload-interval=200ms";
const SMALL_SEGMENTS: &str = "log.segment-size=4KiB";

pub fn sorted(cluster: &Cluster, line: &str) -> Vec<String> {
    let mut lines = Vec::from_iter(cluster.cli(line).ok().lines().iter().map(Json::to_string));
    lines.sort();
    lines
}

/// One batch for each ten rows.
pub async fn write_notes(cluster: &Cluster, name: &str, ids: Range<i32>, note: &str) {
    let table = cluster.table(name).await;
    let mut writer = table.writer();
    for id in ids {
        let row = [Value::from(id), format!("{note} {id:0>40}").as_str().into()];
        writer.upsert(&row).await.unwrap();
        if id % 10 == 9 {
            writer.flush().await.unwrap();
        }
    }
    writer.flush().await.unwrap();
}

pub fn create_both_kinds(cluster: &Cluster, flags: &str) {
    cluster.create("keyed", "id INT, note STRING", &format!("--key id {flags}"));
    cluster.create("plain", "id INT, note STRING", flags);
}

fn uploads(cluster: &Cluster) -> u64 {
    cluster.nodes.iter().filter(|(id, _)| **id < C1).map(|(_, node)| node.metric("log_uploads_total")).sum()
}

/// Until uploads have ceased for longer than they may lag.
fn wait_uploaded(cluster: &Cluster, lag: Duration) {
    let mut last = (uploads(cluster), std::time::Instant::now());
    wait_until("uploads to cease", || {
        let count = uploads(cluster);
        last = if count == last.0 { last } else { (count, std::time::Instant::now()) };
        count > 0 && last.1.elapsed() > lag
    });
}

pub fn lose_everything(cluster: &mut Cluster, servers: u32) -> String {
    cluster.node(C1).kill();
    (1..=servers).for_each(|id| _ = cluster.node(id).wipe());
    let said = restore(cluster, &["--servers-lost"]);
    (1..=servers).for_each(|id| cluster.node(id).start());
    cluster.wait_green();
    said
}

fn local_start(cluster: &Cluster, server: u32) -> u64 {
    let base = |path: &std::path::PathBuf| path.file_stem().unwrap().to_str().unwrap().parse().unwrap();
    files(&cluster.nodes[&server].data(), ".segment").iter().map(base).min().unwrap_or(0)
}

async fn survives_the_loss_of_every_disk(cluster: &mut Cluster) {
    create_both_kinds(cluster, "--buckets 3");
    for name in ["keyed", "plain"] {
        write_notes(cluster, name, 0..300, "first").await;
        write_notes(cluster, name, 200..400, "second").await;
    }
    cluster.cli("delete keyed id=7").ok();
    let look = |cluster: &Cluster| ["scan keyed", "changes keyed", "changes plain"].map(|line| sorted(cluster, line));
    let before = look(cluster);
    assert_eq!(before.each_ref().map(Vec::len), [399, 601, 500]);
    wait_uploaded(cluster, Duration::from_secs(10));
    let said = lose_everything(cluster, 3);
    assert!(said.contains("fluss.keyed bucket 2: changes from offset"), "{said}");
    assert_eq!(look(cluster), before);
    write_notes(cluster, "keyed", 400..410, "third").await;
    assert_eq!(cluster.cli("scan keyed --count").json(), 409);
    cluster.cli("verify keyed").ok();
}

#[tokio::test(flavor = "multi_thread")]
async fn with_every_disk_wiped_both_kinds_of_table_come_back_from_a_folder() {
    survives_the_loss_of_every_disk(&mut Cluster::start(3, &[])).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn with_every_disk_wiped_both_kinds_of_table_come_back_from_s3() {
    let (mut cluster, _minio) = Cluster::empty(true, &[]).on_s3(3);
    survives_the_loss_of_every_disk(&mut cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_local_log_is_bounded_and_a_new_replica_takes_only_its_end() {
    let mut cluster = Cluster::start(3, &[QUICK, SMALL_SEGMENTS]);
    cluster.create("plain", "id INT, note STRING", "--buckets 1");
    write_notes(&cluster, "plain", 0..2000, "row").await;
    wait_until("old segments to go", || (1..=3).all(|server| local_start(&cluster, server) > 1500));
    let all = cluster.cli("changes plain").ok().lines();
    assert_eq!(Vec::from_iter(all.iter().map(|line| line["row"]["id"].as_i64().unwrap())), Vec::from_iter(0..2000));
    assert_eq!(cluster.cli("changes plain --from-time 0").ok().lines(), all);
    assert_eq!(cluster.cli("changes plain --from-offset 0=15").ok().lines(), all[15..]);

    cluster.node(3).wipe().start();
    cluster.wait_green();
    assert!(local_start(&cluster, 3) > 1500);
    (1..=2).for_each(|id| _ = cluster.node(id).terminate());
    assert_eq!(cluster.cli("changes plain").ok().lines(), all);
}

#[tokio::test(flavor = "multi_thread")]
async fn with_storage_down_writes_go_on_and_nothing_is_trimmed() {
    let (cluster, _minio) = Cluster::empty(true, &[QUICK, SMALL_SEGMENTS]).on_s3(1);
    cluster.create("plain", "id INT, note STRING", "--replicas 1 --buckets 1");
    cluster.wait_green();
    cluster.isolate(S3);
    write_notes(&cluster, "plain", 0..1000, "row").await;
    assert_eq!((local_start(&cluster, 1), sorted(&cluster, "changes plain").len()), (0, 1000));
    cluster.network.heal();
    wait_within(Duration::from_secs(120), "old segments to go", || (local_start(&cluster, 1) > 500).then_some(()));
    assert_eq!(sorted(&cluster, "changes plain").len(), 1000);
    cluster.wait_green();
}

#[tokio::test(flavor = "multi_thread")]
async fn many_trickling_buckets_share_their_uploads() {
    let cluster = Cluster::start(1, &[]);
    cluster.create("keyed", "id INT, note STRING", "--key id --replicas 1 --buckets 100");
    crowd::fill(&cluster, "keyed", (0..2000).map(|id| vec![id.into(), "row".into()])).await;
    wait_uploaded(&cluster, Duration::from_secs(6));
    let objects = files(Path::new(&cluster.remote), ".bundle").len() + files(Path::new(&cluster.remote), ".log").len();
    assert!((1..20).contains(&objects), "{objects} objects");
}

#[tokio::test(flavor = "multi_thread")]
async fn damage_in_a_sole_replicas_old_segment_costs_no_change() {
    let mut cluster = Cluster::start(1, &[QUICK, SMALL_SEGMENTS]);
    cluster.create(
        "plain",
        "id INT, note STRING",
        "--replicas 1 --buckets 1 --option table.log.tiered.local-segments=100",
    );
    write_notes(&cluster, "plain", 0..500, "row").await;
    let all = sorted(&cluster, "changes plain");
    wait_uploaded(&cluster, Duration::from_secs(3));
    flip_bit(&files(&cluster.node(1).terminate().data(), ".segment")[1], 200);
    cluster.node(1).start();
    assert_eq!(sorted(&cluster, "changes plain"), all);
    cluster.wait_green();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retired_partition_keeps_its_changes_and_its_rows_through_the_loss_of_every_disk() {
    let mut cluster = Cluster::start(1, &[QUICK]);
    let options = ["auto-partition.enabled=true", "auto-partition.num-retention=5", "datalake.enabled=true"];
    let options = String::from_iter(options.map(|option| format!(" --option table.{option}")));
    let historical = "--option table.datalake.historical-partition.enabled=true";
    cluster.create(
        "days",
        COLUMNS,
        &format!("--key id,day --partition-by day --replicas 1 --buckets 1{options} {historical}"),
    );
    let day = days_ago(3);
    (0..5).for_each(|id| put(&cluster, "days", id, 10, &day));
    cluster.cli("table alter days --option table.auto-partition.num-retention=1").ok();
    wait_until("the partition to retire", || {
        cluster
            .cli("partition list days")
            .ok()
            .lines()
            .contains(&serde_json::json!({"name": day, "state": "historical"}))
    });
    put(&cluster, "days", 0, 11, &day);
    drain_to_lake(&cluster, "days");
    let changes = sorted(&cluster, &format!("changes days --partition {day}"));
    assert_eq!(changes.len(), 7, "{changes:?}");

    wait_uploaded(&cluster, Duration::from_secs(2));
    lose_everything(&mut cluster, 1);
    assert_eq!((get(&cluster, "days", 0, &day), get(&cluster, "days", 4, &day)), (Some(11), Some(10)));
    assert_eq!(sorted(&cluster, &format!("changes days --partition {day}")), changes);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_disk_that_runs_low_drops_uploaded_segments_and_takes_writes() {
    let mut cluster = Cluster::start(1, &[QUICK, SMALL_SEGMENTS]);
    let flags = "--replicas 1 --buckets 1 --option table.log.tiered.local-segments=100";
    cluster.create("plain", "id INT, note STRING", flags);
    write_notes(&cluster, "plain", 0..1000, "row").await;
    wait_uploaded(&cluster, Duration::from_secs(1));
    assert_eq!(local_start(&cluster, 1), 0);
    let min_free_bytes = cluster.nodes[&1].metric("disk_free_bytes") / 10 * 7;
    cluster.node(1).terminate().set(&format!("disk.min-free={min_free_bytes}")).start();
    wait_until("old segments to go", || local_start(&cluster, 1) > 800);
    write_notes(&cluster, "plain", 1000..1010, "row").await;
    assert_eq!(sorted(&cluster, "changes plain").len(), 1010);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_missing_or_cut_object_is_reported_and_costs_only_its_own_changes() {
    let mut cluster = Cluster::start(1, &[QUICK, SMALL_SEGMENTS]);
    cluster.create("plain", "id INT, note STRING", "--replicas 1 --buckets 1");
    let objects = || files(Path::new(&cluster.remote), ".log");
    for (round, start) in (0..600).step_by(200).enumerate() {
        write_notes(&cluster, "plain", start..start + 200, "row").await;
        wait_until("a segment", || objects().len() > round);
    }
    wait_uploaded(&cluster, Duration::from_secs(1));
    let (first, second) = (objects().remove(0), objects().remove(1));
    let name = second.file_name().unwrap().to_str().unwrap();
    let [end, start] = [0, 1].map(|place| name.split('-').nth(place).unwrap().parse::<usize>().unwrap());
    std::fs::remove_file(&second).unwrap();
    std::fs::create_dir_all(Path::new(&cluster.remote).join("logs")).unwrap();
    std::fs::write(Path::new(&cluster.remote).join("logs/000000000000001-cut-500.bundle"), "short").unwrap();
    let said = lose_everything(&mut cluster, 1);
    assert!(said.contains(&format!("the changelog from offset {start} to {}, whose files", end - 1)), "{said}");
    assert_eq!(sorted(&cluster, &format!("changes plain --from-offset 0={end}")).len(), 600 - end);
    assert_eq!(cluster.cli("scan plain --limit 5").ok().lines()[0]["id"], 0);
    assert!(first.exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_time_is_found_among_the_segments_on_s3() {
    let (cluster, _minio) = Cluster::empty(true, &[QUICK, SMALL_SEGMENTS]).on_s3(1);
    cluster.create("plain", "id INT, note STRING", "--replicas 1 --buckets 1");
    write_notes(&cluster, "plain", 0..1000, "row").await;
    wait_until("old segments to go", || local_start(&cluster, 1) > 700);
    let (mut changes, mut all) = (cluster.table("plain").await.changes(Default::default()).await.unwrap(), Vec::new());
    while let Some(batch) = changes.next_batch().await.unwrap() {
        all.extend(batch);
    }
    for time_ms in [5, 333, 650, 999].map(|place| all[place].time_ms) {
        let first = all.iter().position(|change| change.time_ms == time_ms).unwrap();
        assert_eq!(cluster.cli(&format!("changes plain --from-time {time_ms}")).ok().lines()[0]["offset"], first);
    }
}
