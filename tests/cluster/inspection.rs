//! What an operator can see: metrics, settings, logs, and whether the replicas agree.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::{Value as Json, json};

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn the_manual_lists_exactly_the_metrics_and_no_label_names_a_bucket() {
    let mut cluster = Cluster::start(3, &["log.format=json"]);
    add(&cluster.create_sums("--option table.datalake.enabled=true").await, 1, 1).await.unwrap();
    cluster.cli("changes sums --consumer audit").ok();
    cluster.cli("get missing id=1").fails_with("does not exist");
    let scrape = |cluster: &Cluster| [1, C1].map(|id| cluster.nodes[&id].get("/metrics").unwrap()).concat();
    let name = |line: &str| {
        let (name, kind) = line.strip_prefix("# TYPE ")?.split_once(' ')?;
        Some(format!("{name}{}", if kind == "counter" { "_total" } else { "" }))
    };
    wait_until("the lake to be measured", || scrape(&cluster).contains("tabletd_table_lake_lag_seconds{"));
    wait_until("the consumer to be measured", || scrape(&cluster).contains("tabletd_consumer_lost{"));
    let served = BTreeSet::from_iter(scrape(&cluster).lines().filter_map(name));
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/monitoring.md")).unwrap();
    let manual = manual.lines().filter(|line| line.starts_with("| `tabletd_"));
    let listed =
        manual.flat_map(|row| row.split('|').nth(1).unwrap().split('`').filter(|word| word.starts_with("tabletd_")));
    assert_eq!(served, listed.map(|name| name.split('{').next().unwrap().to_owned()).collect());

    cluster.create("wide", "id INT", "--key id --buckets 24");
    cluster.wait_green();
    let labels = scrape(&cluster);
    let labels = labels
        .lines()
        .filter_map(|line| line.split_once('{')?.1.split_once('}'))
        .flat_map(|(labels, _)| labels.split(','));
    let labels = BTreeSet::from_iter(labels.map(|label| label.split('=').next().unwrap()));
    assert_eq!(labels, ["code", "consumer", "door", "le", "method", "server_id", "table", "version"].into());

    cluster.node(3).kill();
    wait_until("the dead server to be shown", || scrape(&cluster).contains("tabletd_server_live{server_id=\"3\"} 0"));
    assert!(scrape(&cluster).contains("tabletd_num_replicas{server_id=\"3\"} 25"));
    let output = cluster.nodes[&C1].output();
    let logs = Vec::from_iter(
        output
            .lines()
            .filter(|line| !line.starts_with("coordinator 1:"))
            .map(|line| serde_json::from_str::<Json>(line).unwrap()),
    );
    assert!(logs.iter().any(|line| line["message"] == "this is the active coordinator" && line["level"] == "INFO"));
    assert_eq!(cluster.cli("format-level").json(), json!({"in_use": 2, "supported": 2}));
    cluster.cli("format-level --raise-to 3").fails_with("supports only format 2");
    cluster.cli("remove 3").fails_with("still has replicas");
}

#[tokio::test(flavor = "multi_thread")]
async fn verify_finds_rows_that_the_changelog_does_not_give() {
    // Two servers, so that each has rows of every table, whatever roles a restart deals out.
    let mut cluster =
        Cluster::start(2, &["default.replication.factor=2", "snapshot.interval=500ms", "log.segment-size=4KiB"]);
    let table = cluster.create_sums("").await;
    cluster.create("twin", "id INT, total BIGINT", "--key id --option fields.total.agg=sum");
    add(&table, 1, 5).await.unwrap();
    add(&cluster.table("twin").await, 1, 6).await.unwrap();
    cluster.wait_green();
    assert_eq!(cluster.cli("verify sums").json()["compared"], json!(["logs", "rows", "changelog"]));
    let dumped = cluster.run(&["log", "dump", cluster.nodes[&2].data().to_str().unwrap()]).ok().lines();
    assert_eq!(
        Vec::from_iter(dumped.iter().map(|batch| (&batch["offset"], &batch["changes"]))),
        [(&json!(0), &json!(1)); 2]
    );

    // Under load, and from a snapshot once the log is trimmed.
    cluster.create(
        "busy",
        "id INT, total BIGINT",
        "--key id --option fields.total.agg=sum --option table.log.ttl=2s --buckets 2",
    );
    let workload = Workload::start(&cluster.table("busy").await);
    wait_until("the busy table's log to be trimmed", || {
        files(&cluster.nodes[&1].data(), "/00000000000000000000.segment").len() == 2
    });
    wait_until("a check against a snapshot", || {
        let verdict = cluster.cli("verify busy");
        assert_ne!(verdict.status, 1, "{verdict:?}");
        verdict.stdout.contains("changelog")
    });
    workload.stop().await;

    // Both tables are at the same offset, so the swap passes for sound.
    cluster.nodes.values_mut().rev().for_each(|node| _ = node.terminate());
    let tablets: Vec<_> = files(&cluster.nodes[&2].data().join("buckets"), "kv/CURRENT");
    let [one, other] = [0, 1].map(|index| tablets[index].parent().unwrap());
    let aside = cluster.path("aside");
    [(one, &*aside), (other, one), (&aside, other)]
        .into_iter()
        .for_each(|(from, to)| std::fs::rename(from, to).unwrap());
    cluster.nodes.values_mut().for_each(|node| _ = node.spawn());
    cluster.wait_green();
    let verdict = cluster.cli("verify sums");
    assert!(
        verdict.status == 1 && verdict.stdout.contains("the rows of server 2 are not what its changelog gives"),
        "{verdict:?}"
    );
}

#[test]
fn config_shows_each_source_and_no_secret() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "rack = 'r1'\n[s3]\nsecret-key = 'hunter2'").unwrap();
    let mut command = Command::new(binary());
    command
        .args(["config", "--json", "--set", "log.sync=interval", "--config"])
        .arg(file.path())
        .env("TABLETD_MOVE_LIMIT", "9");
    let shown = Outcome::of(&mut command).ok().lines();
    for (key, value, source) in [
        ("rack", "r1", "file"),
        ("s3.secret-key", "(hidden)", "file"),
        ("move.limit", "9", "variable"),
        ("log.sync", "interval", "flag"),
        ("session.timeout", "3s", "default"),
    ] {
        assert!(shown.contains(&json!({"key": key, "value": value, "source": source})), "{key}");
    }
    let script = Outcome::of(Command::new(binary()).args(["completions", "bash"])).ok().stdout;
    let ask = format!(
        "{script}\nCOMP_WORDS=(tabletd ver); COMP_CWORD=1; _tabletd tabletd ver tabletd; echo ${{COMPREPLY[@]}}"
    );
    std::fs::write(&file, ask).unwrap();
    assert_eq!(Outcome::of(Command::new("bash").arg(file.path())).ok().stdout, "verify\n");
}
