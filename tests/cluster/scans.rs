//! Scans and prefix lookups: one moment, columns, filters and pages.

use proto::tables_client::TablesClient;
use proto::value::Kind;
use rand::prelude::*;
use serde_json::{Value as Json, json};
use tabletd::{Comparison, ErrorCode, Operator, Scan, Selection, Value};

use crate::feed::retire;
use crate::feed_snapshot::{COLUMNS, KEYS, churn, fill};
use crate::historical::{OLD, drain_to_lake};
use crate::support::*;

async fn rest(scan: &mut Scan) -> tabletd::Result<Vec<Vec<Value>>> {
    let mut rows = Vec::new();
    while let Some(page) = scan.next_page().await? {
        rows.extend(page);
    }
    Ok(rows)
}

/// Whether a scan that is disturbed after its first page gives the rows from before it.
async fn is_of_one_moment(
    cluster: &mut Cluster,
    day: &str,
    disturb: impl FnOnce(&mut Cluster),
) -> tabletd::Result<bool> {
    let (table, mut selection, mut random) = (cluster.table("t").await, Selection::default(), StdRng::seed_from_u64(2));
    selection.partition = table.table.is_partitioned().then(|| day.into());
    selection.filter = vec![Comparison::new("id", Operator::NotEqual, 300)];
    let (before, mut scan) = (rest(&mut table.select(&selection).await?).await?, table.select(&selection).await?);
    let mut rows = scan.next_page().await?.unwrap();
    assert!(rows.len() < before.len() / 2);
    churn(&table, &[day], &mut random).await;
    disturb(cluster);
    churn(&table, &[day], &mut random).await;
    rows.extend(rest(&mut scan).await?);
    Ok(rows == before)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bucket_is_read_as_of_one_moment_or_the_scan_says_that_it_cannot_be() {
    let mut cluster = Cluster::dev(&[]);
    let restart = |cluster: &mut Cluster| cluster.node(1).kill().start();
    for (image, after_a_restart) in [("FULL", Ok(true)), ("WAL", Err(ErrorCode::Aborted))] {
        cluster.create("t", COLUMNS, &format!("--key id --option table.changelog.image={image}"));
        fill(&cluster, &[OLD]).await;
        assert_eq!(is_of_one_moment(&mut cluster, OLD, |_| {}).await, Ok(true));
        fill(&cluster, &[OLD]).await;
        assert_eq!(is_of_one_moment(&mut cluster, OLD, restart).await.map_err(|error| error.code), after_a_restart);
        cluster.cli("table drop t --purge").ok();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn so_is_an_expired_day_and_one_that_retires_meanwhile() {
    let (mut cluster, day) = (Cluster::dev(&[]), days_ago(1));
    cluster.create("t", COLUMNS, &format!("{HISTORICAL} --buckets 1"));
    fill(&cluster, &[OLD, &day]).await;
    assert_eq!(is_of_one_moment(&mut cluster, OLD, |cluster| drain_to_lake(cluster, "t")).await, Ok(true));
    let retire = |cluster: &mut Cluster| {
        retire(cluster, "t", &day);
        cluster.node(1).kill().start();
    };
    assert_eq!(is_of_one_moment(&mut cluster, &day, retire).await, Ok(true));
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_scan_that_needs_a_checkpoint_has_one_and_not_for_longer() {
    let cluster = Cluster::start(1, &[]);
    cluster.create("t", COLUMNS, "--key id --replicas 1 --option table.changelog.image=WAL");
    fill(&cluster, &[OLD]).await;
    let (table, scratch) = (cluster.table("t").await, cluster.nodes[&1].data().join("scratch"));
    let checkpoints = || std::fs::read_dir(&scratch).unwrap().count();
    for (limit, count) in [(Some(10), 0), (Some(400), 1), (None, 1)] {
        let mut scan = table.scan(None, limit).await.unwrap();
        scan.next_page().await.unwrap();
        assert_eq!(checkpoints(), count);
        drop(scan);
        // An idle one would go after a minute anyway.
        wait_within(std::time::Duration::from_secs(45), "it to go", || (checkpoints() == 0).then_some(()));
    }
}

fn in_pages(cluster: &Cluster, line: &str) -> Vec<Json> {
    let (mut rows, mut token) = (Vec::new(), String::new());
    loop {
        let page = cluster.cli(&format!("{line} --limit 7{token}"));
        assert!(page.status < 2 && page.lines().len() <= 7, "{page:?}");
        rows.extend(page.lines());
        let Some((_, next)) = page.stderr.trim().split_once("For more, add") else { return rows };
        token = next.into();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_kind_of_table_takes_columns_a_filter_and_pages() {
    let cluster = Cluster::dev(&[]);
    let (columns, key) =
        ("g INT, id INT, n INT, day STRING", "--key g,id,day --bucket-key g --partition-by day --buckets 3");
    cluster.create("keyed", columns, key);
    cluster.create("expired", columns, &format!("{key} {}", HISTORICAL.split_once("--partition-by day").unwrap().1));
    cluster.create("plain", columns, "--bucket-key g --partition-by day --buckets 3");
    for name in ["keyed", "expired", "plain"] {
        let n = |id: i32| if id % 10 == 0 { Value::Null } else { (id - 50).into() };
        let rows =
            (0..100).map(|id| vec![(id % 4).into(), id.into(), n(id), [OLD, "20130102"][id as usize / 50].into()]);
        crowd::fill(&cluster, name, Vec::from_iter(rows)).await;
        let line = format!("scan {name} --columns n,ID --where n>=-20 --where n<25");
        let (whole, mut paged) = (cluster.cli(&line).ok().lines(), in_pages(&cluster, &line));
        assert!(name == "plain" || paged == whole);
        paged.sort_by_key(|row| row["id"].as_i64());
        assert_eq!(
            paged,
            Vec::from_iter((30..75).filter(|id| id % 10 != 0).map(|id| json!({"n": id - 50, "id": id}))),
            "{name}"
        );
        assert_eq!(cluster.run(&["scan", name, "--count", "--where", "n is null"]).json(), 10);
    }
    for name in ["keyed", "expired"] {
        assert_eq!(in_pages(&cluster, &format!("get {name} g=1 day={OLD} --where id>1")).len(), 12);
    }
    cluster.cli("scan keyed --where n=many").fails_with("column \"n\"");
    cluster.cli("scan keyed --where nn=1").fails_with("there is no column");
    let token = cluster.cli("scan keyed --limit 1").stderr;
    cluster
        .cli(&format!("scan plain --page-token {}", token.trim().rsplit(' ').next().unwrap()))
        .fails_with("another table");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_default_stub_reads_a_large_prefix_in_pages_or_as_a_stream() {
    let cluster = Cluster::dev(&[]);
    cluster.create("t", COLUMNS, "--key stamp,id --bucket-key stamp --buckets 2");
    fill(&cluster, &[OLD]).await;
    let mut tables = TablesClient::connect(format!("http://{}", cluster.address(1))).await.unwrap();
    let prefix = crowd::row([("stamp", Kind::IntValue(0))]);
    let mut request = proto::PrefixLookupRequest {
        table: "t".into(),
        prefixes: vec![prefix.clone()],
        limit: Some(1000),
        ..Default::default()
    };
    let mut paged = Vec::new();
    while paged.is_empty() || !request.page_token.is_empty() {
        let page = tables.prefix_lookup(request.clone()).await.unwrap().into_inner().results.remove(0);
        request.page_token = page.next_page_token;
        paged.extend(page.rows);
    }
    let request = proto::ScanRequest { table: "t".into(), prefix: Some(prefix), ..Default::default() };
    let (mut replies, mut streamed) = (tables.scan(request).await.unwrap().into_inner(), Vec::new());
    while let Some(reply) = replies.message().await.unwrap() {
        streamed.extend(reply.rows);
    }
    assert!(paged.len() == KEYS as usize && paged == streamed);
}
