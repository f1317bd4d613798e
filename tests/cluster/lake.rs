//! Tiering and retirement under faults.

use std::path::Path;

use rustix::process::Signal;
use serde_json::{Value as Json, json};

use crate::historical::{COLUMNS, OLD, changes, drain_to_lake, get, put};
use crate::snapshots::wait_trimmed;
use crate::support::*;

const SUMMING: &str = "--option fields.total.agg=sum --option table.delete.behavior=ALLOW";

fn create(cluster: &Cluster, flags: &str) {
    cluster.create("sums", COLUMNS, &format!("{HISTORICAL} {SUMMING} {flags}"));
    cluster.wait_green();
}

fn lake(cluster: &Cluster) -> Json {
    cluster.cli("lake status sums").json()
}

fn tierer(cluster: &Cluster) -> u32 {
    lake(cluster)["server"].as_u64().unwrap() as u32
}

fn historical_leader(cluster: &Cluster) -> u32 {
    let buckets = cluster.cli("buckets sums").ok().lines();
    buckets.iter().find(|bucket| bucket["partition"] == "__historical__").unwrap()["leader"].as_u64().unwrap() as u32
}

/// The lake's rows as Paimon's own Python reader sees them, sorted.
pub fn paimon_rows(lake_path: &Json) -> Vec<Json> {
    let script = "import json, pathlib, sys, pypaimon
path = pathlib.Path(sys.argv[1])
table = pypaimon.CatalogFactory.create({'warehouse': str(path.parents[1])}).get_table(f'{path.parent.stem}.{path.name}')
reader = table.new_read_builder()
rows = reader.new_read().to_arrow(reader.new_scan().plan().splits()).to_pylist()
print(*sorted(map(json.dumps, rows)), sep='\\n', end='')";
    Outcome::of(tool("python").args(["-c", script, lake_path.as_str().unwrap()])).ok().lines()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retired_day_is_updated_from_the_lake_through_a_failover() {
    let (mut cluster, day) = (Cluster::start(3, &["log.segment-size=1KiB"]), days_ago(3));
    create(&cluster, "");
    (1..=3).for_each(|id| put(&cluster, "sums", id, 10, &day));
    cluster.cli(&format!("partition retire sums {day}")).ok();
    assert!(cluster.cli("partition list sums").ok().lines().contains(&json!({"name": day, "state": "historical"})));
    cluster.cli(&format!("partition create sums {day}")).fails_with("has expired");
    put(&cluster, "sums", 1, 1, &day);
    cluster.cli(&format!("delete sums id=2 day={day}")).ok();
    let leader = historical_leader(&cluster);
    cluster.node(leader).kill();
    put(&cluster, "sums", 3, 3, &day);
    assert_eq!(changes(&cluster, "sums", &day), ["-U 1=10", "+U 1=11", "-D 2=10", "-U 3=10", "+U 3=13"]);
    let totals = |cluster: &Cluster| [1, 2, 3].map(|id| get(cluster, "sums", id, &day));
    assert_eq!(totals(&cluster), [Some(11), None, Some(13)]);
    drain_to_lake(&cluster, "sums");
    assert_eq!(totals(&cluster), [Some(11), None, Some(13)]);
    assert_eq!(
        paimon_rows(&lake(&cluster)["path"]),
        [(1, 11), (3, 13)].map(|(id, total)| json!({"id": id, "total": total, "day": day}))
    );

    // A replica with an empty disk needs no snapshot: the lake is its base.
    cluster.cli("table alter sums --option table.log.ttl=1s").ok();
    wait_until("the tiered log to be trimmed", || {
        cluster.nodes.iter().all(|(id, node)| *id == leader || node.log_bytes() == 0)
    });
    put(&cluster, "sums", 1, 1, &day);
    cluster.node(leader).wipe().start();
    cluster.wait_green();
    for _ in 0..4 {
        let current = historical_leader(&cluster);
        if current != leader {
            cluster.node(current).terminate().start();
            cluster.wait_green();
        }
    }
    assert_eq!(historical_leader(&cluster), leader);
    assert_eq!(totals(&cluster), [Some(12), None, Some(13)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn while_the_lake_is_unreachable_nothing_untiered_is_dropped_and_no_row_is_called_missing() {
    let ((mut cluster, _minio), day) =
        (Cluster::empty(true, &["log.segment-size=1KiB", "default.replication.factor=1"]).on_s3(1), days_ago(3));
    create(&cluster, "--option table.log.ttl=1s");
    put(&cluster, "sums", 1, 1, OLD);
    drain_to_lake(&cluster, "sums");
    cluster.node(1).terminate().start();
    // The server learns that this day is empty, and has none of the other's rows.
    assert_eq!(get(&cluster, "sums", 1, "20130102"), None);
    cluster.network.set(1, S3, Link::Held);
    put(&cluster, "sums", 1, 1, "20130102");
    put(&cluster, "sums", 1, 5, &day);

    cluster.cli("table alter sums --option table.auto-partition.num-retention=1").ok();
    cluster.cli(&format!("get sums id=1 day={OLD} --timeout 3s")).fails_with("gave up");
    cluster.cli(&format!(r#"put sums {{"id":1,"total":1,"day":"{day}"}} --timeout 1s"#)).fails_with("frozen");
    put(&cluster, "sums", 1, 1, &days_ago(0));
    assert_eq!((get(&cluster, "sums", 1, &day), get(&cluster, "sums", 1, &days_ago(0))), (Some(5), Some(1)));
    assert_eq!(changes(&cluster, "sums", "20130102"), ["+I 1=1"]);
    assert!(cluster.cli("buckets sums").ok().stdout.contains(&day));

    cluster.network.heal();
    put(&cluster, "sums", 1, 1, &day);
    assert_eq!([OLD, "20130102", &day].map(|day| get(&cluster, "sums", 1, day)), [Some(1), Some(1), Some(6)]);
    assert!(!cluster.cli("buckets sums").ok().stdout.contains(&day));

    // A day that is dropped from the lake as it expires is not served from the lake in the meantime.
    let day = days_ago(1);
    put(&cluster, "sums", 1, 5, &day);
    drain_to_lake(&cluster, "sums");
    cluster.network.set(1, S3, Link::Held);
    cluster.cli(&format!("partition drop sums {day} --from-lake")).ok();
    cluster.cli("table alter sums --option table.auto-partition.num-retention=0").ok();
    cluster.cli(&format!("get sums id=1 day={day} --timeout 1s")).fails_with("still being removed");
    cluster.network.heal();
    assert_eq!(get(&cluster, "sums", 1, &day), None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_committer_that_crashes_or_is_paused_before_its_commit_overwrites_nothing() {
    let mut cluster = Cluster::start(3, &[]);
    create(&cluster, "");
    put(&cluster, "sums", 1, 1, OLD);
    drain_to_lake(&cluster, "sums");
    let snapshots = |cluster: &Cluster| {
        let all = files(Path::new(&cluster.remote), "")
            .into_iter()
            .filter(|path| path.to_str().unwrap().contains("/snapshot/snapshot-"));
        Vec::from_iter(all.map(|path| (std::fs::read(&path).unwrap(), path)))
    };
    for (plan, total) in [("crash", 2), ("pause", 3)] {
        // It meets the fault at its next commit, once it has uploaded the rows and the snapshot.
        let doomed = tierer(&cluster);
        std::fs::write(cluster.nodes[&doomed].home.join(plan), "-snapshot-").unwrap();
        put(&cluster, "sums", 1, 1, OLD);
        cluster.cli("lake sync sums --timeout 90s").ok();
        assert_ne!(tierer(&cluster), doomed);
        put(&cluster, "sums", total, 1, OLD);
        drain_to_lake(&cluster, "sums");
        let before = snapshots(&cluster);
        match plan {
            "crash" => cluster.node(doomed).kill().start(),
            _ => cluster.nodes[&doomed].signal(Signal::CONT),
        }
        cluster.wait_green();
        wait_until("the paused commit to end", || {
            files(Path::new(&cluster.remote), "")
                .iter()
                .filter(|path| path.to_str().unwrap().contains(".staged-"))
                .count()
                <= 1
        });
        assert!(before.iter().all(|kept| snapshots(&cluster).contains(kept)));
    }
    drain_to_lake(&cluster, "sums");
    assert_eq!(
        paimon_rows(&lake(&cluster)["path"]),
        [(1, 3), (2, 1), (3, 1)].map(|(id, total)| json!({"id": id, "total": total, "day": OLD}))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn writers_roll_over_to_a_day_whose_leader_is_late() {
    let cluster = Cluster::start(3, &[]);
    cluster.create(
        "sums",
        "id INT, trail STRING, day STRING",
        &format!("{HISTORICAL} --option fields.trail.agg=listagg"),
    );
    cluster.wait_green();
    let (table, days) = (cluster.table("sums").await, [0, -5].map(days_ago));
    let mut writer = table.writer();
    for n in 0..40 {
        if n == 10 {
            (1..=3).for_each(|server| cluster.network.set(C1, server, Link::Held));
        }
        for day in &days[..if n < 10 { 1 } else { 2 }] {
            writer.upsert(&[1.into(), n.to_string().into(), day.as_str().into()]).await.unwrap();
        }
        writer.send().await.unwrap();
    }
    wait_until("the new day to be waiting for its leader", || cluster.cli("status").stdout.contains(&days[1]));
    cluster.network.heal();
    writer.flush().await.unwrap();
    for (day, first) in days.iter().zip([0, 10]) {
        let trail = Vec::from_iter((first..40).map(|n| n.to_string())).join(",");
        assert_eq!(cluster.cli(&format!("get sums id=1 day={day}")).json()["trail"], trail);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_is_sent_again_after_its_day_has_retired_counts_once() {
    let (mut cluster, day) = (Cluster::start(3, &[]), days_ago(3));
    create(&cluster, "");
    let value = |kind| proto::Value { kind: Some(kind) };
    let cells = [
        ("id", proto::value::Kind::IntValue(1)),
        ("total", proto::value::Kind::IntValue(1)),
        ("day", proto::value::Kind::StringValue(day.clone())),
    ];
    let row = proto::Row { values: cells.map(|(name, kind)| (name.into(), value(kind))).into() };
    let send = async |address: String, sequence| {
        let request = proto::UpsertRequest {
            table: "sums".into(),
            rows: vec![row.clone()],
            partial: false,
            writer: Some(proto::Writer { id: 7, sequence }),
        };
        let mut tables = proto::tables_client::TablesClient::connect(format!("http://{address}")).await.unwrap();
        assert_eq!(tables.upsert(request).await.unwrap().into_inner().outcomes[0].error, None);
    };
    send(cluster.address(1), 4).await;
    cluster.cli(&format!("partition retire sums {day}")).ok();
    send(cluster.address(1), 4).await;
    let leader = historical_leader(&cluster);
    cluster.node(leader).kill();
    send(cluster.address(leader % 3 + 1), 4).await;
    assert_eq!(get(&cluster, "sums", 1, &day), Some(1));

    // A writer that is under way while its day retires sees no error either.
    let (day, mut writer) = (days_ago(4), cluster.table("sums").await.writer());
    put(&cluster, "sums", 1, 0, &day);
    let mut retiring = cluster.command(&["partition", "retire", "sums", &day]).spawn().unwrap();
    let (mut rounds, mut rounds_after) = (0, 0);
    while rounds_after < 5 {
        for _ in 0..3 {
            writer.upsert(&[1.into(), 1.into(), day.as_str().into()]).await.unwrap();
            writer.send().await.unwrap();
        }
        writer.flush().await.unwrap();
        (rounds, rounds_after) = (rounds + 3, rounds_after + i32::from(retiring.try_wait().unwrap().is_some()));
    }
    assert!(retiring.wait().unwrap().success());
    assert_eq!(get(&cluster, "sums", 1, &day), Some(rounds));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_made_anew_never_meets_the_old_ones_lake() {
    let mut cluster = Cluster::start(3, &["session.timeout=1m"]);
    create(&cluster, "");
    put(&cluster, "sums", 1, 1, OLD);
    drain_to_lake(&cluster, "sums");
    let (old_lake, held) = (lake(&cluster), tierer(&cluster));
    let old_id = cluster.table("sums").await.table.id;
    put(&cluster, "sums", 2, 2, OLD);
    let pause = cluster.nodes[&held].home.join("pause");
    std::fs::write(&pause, "-snapshot-").unwrap();
    let mut new_days = (2..).map(|ahead| days_ago(-ahead));
    wait_until("the commit to be held", || {
        // A new partition calls for a commit even if a round has already taken the row.
        cluster.cli(&format!("partition create sums {} --timeout 2s", new_days.next().unwrap()));
        cluster.cli("lake sync sums --timeout 300ms");
        !pause.exists()
    });
    let on_coordinator = format!("--endpoint {}", cluster.address(C1));
    cluster.cli(&format!("table drop sums {on_coordinator}")).ok();
    cluster.create("sums", COLUMNS, &format!("{HISTORICAL} {on_coordinator}"));
    cluster.node(held).signal(Signal::CONT);

    let mut coordinator =
        proto::coordinator_client::CoordinatorClient::connect(format!("http://{}", cluster.address(C1))).await.unwrap();
    let late = coordinator
        .report_tiering(proto::ReportTieringRequest { table_id: old_id, lake_snapshot: 9, ..Default::default() })
        .await;
    assert!(late.unwrap_err().message().contains("is gone"));
    cluster.wait_green();
    put(&cluster, "sums", 3, 3, OLD);
    drain_to_lake(&cluster, "sums");
    assert_eq!([1, 2, 3].map(|id| get(&cluster, "sums", id, OLD)), [None, None, Some(3)]);
    assert_eq!(paimon_rows(&lake(&cluster)["path"]), [json!({"id": 3, "total": 3, "day": OLD})]);
    assert_eq!(paimon_rows(&old_lake["path"])[0], json!({"id": 1, "total": 1, "day": OLD}));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_lake_mirrors_a_table_whose_log_was_trimmed_while_it_was_off() {
    let cluster =
        Cluster::empty(false, &["snapshot.interval=300ms", "log.segment-size=1KiB", "default.replication.factor=1"])
            .with_nodes(1, 1);
    cluster.create("sums", COLUMNS, "--key id,day --partition-by day --option table.log.ttl=1s");
    let mirror = |switch: &str| {
        cluster.cli("table alter sums --option table.datalake.enabled=true").ok();
        cluster.cli("lake sync sums").ok();
        let mut rows = cluster.cli("scan sums").ok().lines();
        rows.sort_by_key(Json::to_string);
        assert_eq!(paimon_rows(&cluster.cli("table describe sums").json()["lake_path"]), rows);
        cluster.cli(&format!("table alter sums --option table.datalake.enabled={switch}")).ok();
        rows.len()
    };
    [(1, "a"), (2, "a"), (3, "b")].into_iter().for_each(|(id, day)| put(&cluster, "sums", id, 1, day));
    wait_trimmed(&cluster, 1);
    assert_eq!(mirror("false"), 3);
    cluster.cli("delete sums id=1 day=a").ok();
    cluster.run(&["table", "alter", "sums", "--add-column", "note STRING"]).ok();
    cluster.cli(r#"put sums {"id":4,"day":"a","note":"new"}"#).ok();
    wait_until("the log to be trimmed again", || cluster.nodes[&1].log_bytes() == 0);
    assert_eq!(mirror("true"), 3);
    cluster.cli("partition drop sums b --from-lake").ok();
    put(&cluster, "sums", 5, 1, "b");
    assert_eq!(mirror("true"), 3);
    cluster.run(&["table", "alter", "sums", "--add-column", "at TIMESTAMP(9)"]).fails_with("\"at\"");
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_that_reuse_offsets_after_a_power_cut_reach_the_lake() {
    let mut cluster = Cluster::start(1, &["log.sync=interval", "default.replication.factor=1"]);
    create(&cluster, "");
    put(&cluster, "sums", 1, 1, OLD);
    drain_to_lake(&cluster, "sums");
    // As if none of the log had been synced, although the lake has it.
    let data = cluster.node(1).kill().data();
    [".segment", "ledger"]
        .iter()
        .flat_map(|suffix| files(&data, suffix))
        .for_each(|path| std::fs::write(path, "").unwrap());
    cluster.node(1).start();
    put(&cluster, "sums", 2, 2, OLD);
    assert_eq!(changes(&cluster, "sums", OLD), ["+I 2=2"]);
    drain_to_lake(&cluster, "sums");
    assert_eq!([1, 2].map(|id| get(&cluster, "sums", id, OLD)), [Some(1), Some(2)]);
}
