//! What a table does when nobody has told it otherwise: it never says "ok" or "no such row" wrongly.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use proto::admin_client::AdminClient;
use proto::tables_client::TablesClient;
use proto::value::Kind;
use serde_json::{Value as Json, json};
use tabletd::{ChangesFrom, ErrorCode, Field, Schema, TableDescriptor, Value};
use tonic::transport::Channel;

use crate::grpc::row;
use crate::support::*;

const DAILY: &str = "--partition-by day --option table.auto-partition.enabled=true";

async fn tables(cluster: &Cluster) -> TablesClient<Channel> {
    TablesClient::connect(format!("http://{}", cluster.address(1))).await.unwrap()
}

fn text(text: &str) -> Kind {
    Kind::StringValue(text.into())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_is_only_in_the_lake_gets_an_error_that_says_so() {
    const IN_LAKE: &str = "only in the lake";
    let (cluster, day) = (Cluster::dev(&[]), days_ago(3));
    let (columns, keys) = ("day STRING, id INT, item INT", format!("--key day,id,item --bucket-key id {DAILY}"));
    cluster.create("t", columns, &format!("{keys} --option table.datalake.enabled=true"));
    cluster.create("lakeless", columns, &keys);
    cluster.run(&["put", "t", &json!({"day": day, "id": 1, "item": 1}).to_string()]).ok();
    let (table, key) = (cluster.table("t").await, [[day.as_str().into(), 1.into(), 1.into()]]);
    assert!(table.lookup(&key).await.unwrap()[0].is_some());
    cluster.cli(&format!("partition retire t {day} --timeout 90s")).ok();
    wait_until("the routes to lose the day", || !cluster.cli("partition list t").ok().stdout.contains(&day));

    for command in ["get t id=1 item=1 day=", "get t id=1 day=", "scan t --partition "] {
        for day in [day.as_str(), "20130101"] {
            cluster.cli(&format!("{command}{day}")).fails_with(IN_LAKE);
        }
    }
    assert_eq!(cluster.cli(&format!("changes t --partition {day}")).json()["row"]["id"], 1);
    cluster.cli("changes t --partition 20130101").fails_with(IN_LAKE);
    assert!(table.lookup(&key).await.unwrap_err().message.contains(IN_LAKE));
    let prefix = [("day", text(&day)), ("id", Kind::IntValue(1))];
    let keys = vec![row(&[&prefix[..], &[("item", Kind::IntValue(1))]].concat())];
    let mut tables = tables(&cluster).await;
    let by_key = tables.lookup(proto::LookupRequest { table: "t".into(), keys }).await;
    let by_prefix = tables
        .prefix_lookup(proto::PrefixLookupRequest {
            table: "t".into(),
            prefixes: vec![row(&prefix)],
            ..Default::default()
        })
        .await;
    for refusal in [by_key.unwrap_err(), by_prefix.unwrap_err()] {
        assert!(refusal.message().contains(IN_LAKE), "{refusal}");
    }

    cluster.create("plain", "p STRING, id INT", "--key p,id --partition-by p --option table.datalake.enabled=true");
    cluster.cli(r#"put plain {"p":"a","id":1}"#).ok();
    cluster.cli("partition drop plain a --timeout 90s").ok();
    wait_until("the routes to lose the partition", || cluster.cli("partition list plain").ok().stdout.is_empty());
    cluster.cli("get plain p=a id=1").fails_with("has been dropped, and its rows are only in the lake");

    // These rows are nowhere.
    assert_eq!(cluster.cli(&format!("get t id=1 item=1 day={}", days_ago(2))).status, 1);
    assert_eq!(cluster.cli("get lakeless id=1 item=1 day=20130101").status, 1);

    cluster.cli("table alter t --option table.datalake.enabled=false").ok();
    cluster.cli(&format!("get t id=1 item=1 day={day}")).fails_with(IN_LAKE);
    cluster.cli("table alter t --option table.datalake.enabled=true --option table.datalake.historical-partition.enabled=true").ok();
    assert_eq!(cluster.cli(&format!("get t id=1 item=1 day={day}")).json()["day"], day);
}

#[test]
fn describe_shows_the_id_and_every_retention() {
    let cluster = Cluster::dev(&[]);
    cluster.create("log", "n INT", "");
    cluster.create("kept", "n INT", "--key n --option table.log.ttl=-1");
    cluster.create("daily", "n INT, day STRING", &format!("--key n,day {DAILY}"));
    let [log, kept, daily] = ["log", "kept", "daily"].map(|name| cluster.cli(&format!("table describe {name}")).json());
    assert_eq!(log["options"]["table.log.ttl"], "7d");
    assert_eq!(log["retention"], json!({"rows": "7days", "changes": "7days", "partitions": null}));
    assert_eq!(kept["retention"], json!({"rows": "for ever", "changes": "for ever", "partitions": null}));
    assert_eq!(daily["options"]["table.auto-partition.num-retention"], "7");
    assert_eq!(daily["retention"]["rows"], "until their partition expires");
    assert_eq!(daily["retention"]["partitions"], "7 past days");
    assert!(cluster.nodes[&1].data().join(format!("server-1/buckets/{}-0-0", log["id"])).exists());

    let for_people =
        Outcome::of(Command::new(binary()).args(["table", "describe", "log", "--endpoint", &cluster.address(1)]));
    let lines = Vec::from_iter(for_people.stdout.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")));
    for expected in [format!("id {}", log["id"]), "rows kept 7days".into(), "table.log.ttl 7d".into()] {
        assert!(lines.contains(&expected), "{for_people:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_delete_that_a_merge_engine_would_drop_fails_unless_the_table_ignores_deletes() {
    let cluster = Cluster::dev(&[]);
    let mut tables = tables(&cluster).await;
    for (name, engine) in [
        ("sums", "fields.n.agg=sum"),
        ("first", "table.merge-engine=first_row"),
        ("newest", "table.merge-engine=versioned --option table.merge-engine.versioned.ver-column=n"),
    ] {
        cluster.create(name, "id INT, n BIGINT", &format!("--key id --option {engine}"));
        cluster.cli(&format!(r#"put {name} {{"id":1,"n":1}}"#)).ok();
        cluster.cli(&format!("delete {name} id=1")).fails_with("set table.delete.behavior");
        let request =
            proto::DeleteRequest { table: name.into(), keys: vec![row(&[("id", Kind::IntValue(1))])], writer: None };
        assert_eq!(tables.delete(request).await.unwrap_err().code(), tonic::Code::FailedPrecondition);
        let refusal = cluster.table(name).await.writer().delete(&[1.into()]).await.unwrap_err();
        assert_eq!(refusal.code, ErrorCode::DeletionDisabled);

        let deaf = format!("deaf_{name}");
        cluster.create(
            &deaf,
            "id INT, n BIGINT",
            &format!("--key id --option {engine} --option table.delete.behavior=IGNORE"),
        );
        cluster.cli(&format!(r#"put {deaf} {{"id":1,"n":1}}"#)).ok();
        cluster.cli(&format!("delete {deaf} id=1")).ok();
        assert_eq!(cluster.cli(&format!("scan {deaf} --count")).json(), 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_delete_behaviour_can_be_altered_under_an_open_writer() {
    let cluster = Cluster::dev(&[]);
    let table = cluster.create_sums("").await;
    let delete = async || {
        let mut writer = table.writer();
        writer.delete(&[1.into()]).await?;
        writer.flush().await?;
        total(&table, 1).await
    };
    for (alteration, expected) in [
        ("--option table.delete.behavior=IGNORE", Ok(5)),
        ("--option table.delete.behavior=ALLOW", Ok(0)),
        ("--reset table.delete.behavior", Err(ErrorCode::DeletionDisabled)),
        ("--option table.delete.behavior=DISABLE", Err(ErrorCode::DeletionDisabled)),
    ] {
        if total(&table, 1).await.unwrap() == 0 {
            add(&table, 1, 5).await.unwrap();
        }
        cluster.cli(&format!("table alter sums {alteration}")).ok();
        assert_eq!(delete().await.map_err(|error| error.code), expected, "{alteration}");
    }
    cluster.create("first", "id INT", "--key id --option table.merge-engine=first_row");
    cluster
        .cli("table alter first --option table.delete.behavior=ALLOW")
        .fails_with("does not work with the first_row");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_impossible_day_is_an_invalid_row() {
    let (cluster, today) = (Cluster::dev(&[]), days_ago(0));
    cluster.create("t", "id INT, day STRING", &format!("--key id,day {DAILY}"));
    let rows = [today.as_str(), "20990230"].map(|day| row(&[("id", Kind::IntValue(1)), ("day", text(day))])).into();
    let request = proto::UpsertRequest { table: "t".into(), rows, ..Default::default() };
    let refusal = tables(&cluster).await.upsert(request).await.unwrap_err();
    assert!(refusal.message().contains("row 2: partition \"20990230\" is not a real time"), "{refusal}");
    assert_eq!(cluster.cli("scan t --count").json(), 0);

    let mut writer = cluster.table("t").await.writer();
    assert_eq!(writer.upsert(&[1.into(), "20990230".into()]).await.unwrap_err().code, ErrorCode::InvalidPartition);
    writer.upsert(&[1.into(), today.as_str().into()]).await.unwrap();
    writer.flush().await.unwrap();
    assert_eq!(cluster.cli("scan t --count").json(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_running_feed_gains_an_added_column() {
    let cluster = Cluster::dev(&[]);
    cluster.create("t", "id INT", "--key id");
    cluster.cli(r#"put t {"id":1}"#).ok();
    let mut from = ChangesFrom::default();
    from.follow = true;
    let mut library = cluster.table("t").await.changes(from).await.unwrap();
    let request = proto::ChangesRequest { table: "t".into(), follow: true, ..Default::default() };
    let mut stream = tables(&cluster).await.changes(request).await.unwrap().into_inner();
    let mut command = cluster.command(&["changes", "t", "--follow"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(command.stdout.take().unwrap()).lines();
    let mut printed = vec![lines.next()];

    cluster.run(&["table", "alter", "t", "--add-column", "note STRING"]).ok();
    cluster.cli(r#"put t {"id":2,"note":"new"}"#).ok();
    printed.push(lines.next());
    command.kill().and_then(|()| command.wait()).unwrap();
    let printed = printed.into_iter().map(|line| serde_json::from_str::<Json>(&line.unwrap().unwrap()).unwrap());
    assert_eq!(
        Vec::from_iter(printed.map(|change| change["row"].clone())),
        [json!({"id": 1}), json!({"id": 2, "note": "new"})]
    );

    let mut streamed = Vec::new();
    while streamed.len() < 2 {
        streamed.extend(stream.message().await.unwrap().unwrap().changes);
    }
    assert_eq!(streamed[1].row, Some(row(&[("id", Kind::IntValue(2)), ("note", text("new"))])));

    assert_eq!(library.next_batch().await.unwrap().unwrap()[0].row, [Value::Int(1)]);
    assert_eq!(library.next_batch().await.unwrap().unwrap()[0].row, [Value::Int(2), "new".into()]);
    assert_eq!(library.schema().columns[1].name, "note");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_start_time_fails_exactly_if_changes_since_then_are_trimmed() {
    let mut cluster = Cluster::start(3, &["trash.retention=0"]);
    cluster.create("sums", "n INT", "--option table.log.ttl=-1");
    cluster.cli(r#"put sums {"n":1}"#).ok();
    let mut changes = cluster.table("sums").await.changes(ChangesFrom::default()).await.unwrap();
    let trimmed_ms = changes.next_batch().await.unwrap().unwrap()[0].time_ms;
    let since = |cluster: &Cluster, time_ms: i64| cluster.cli(&format!("changes sums --from-time {time_ms}"));
    assert_eq!(since(&cluster, trimmed_ms - 1000).ok().lines().len(), 1);

    cluster.cli("table alter sums --option table.log.ttl=1s").ok();
    wait_until("every log to be empty", || cluster.nodes.values().all(|node| node.log_bytes() == 0));
    wait_until("the change to expire", || cluster.cli("changes sums").ok().stdout.is_empty());
    wait_until("it to be deleted", || {
        let is_kept =
            |path: &std::path::PathBuf| path.file_name().unwrap().to_str().unwrap().starts_with(&"0".repeat(20));
        !files(std::path::Path::new(&cluster.remote), ".log").iter().any(is_kept)
    });
    cluster.cli("table alter sums --option table.log.ttl=-1").ok();
    since(&cluster, trimmed_ms).fails_with("no longer has its changes up to");
    assert_eq!(since(&cluster, trimmed_ms + 1).ok().stdout, "");

    // The next leader is a replica that never had the trimmed part.
    cluster.node(2).wipe().start();
    cluster.wait_green();
    cluster.node(3).terminate();
    cluster.wait_isr(&[1, 2]);
    cluster.cli(r#"put sums {"n":2}"#).ok();
    cluster.node(1).terminate();
    cluster.wait_leader(2);
    cluster.node(3).start();
    since(&cluster, trimmed_ms).fails_with("no longer has its changes up to");
    assert_eq!(since(&cluster, trimmed_ms + 1).json()["row"]["n"], 2);
    assert_eq!(cluster.cli("changes sums --from-time 0 --from-offset 0=1").json()["row"]["n"], 2);
}

#[test]
fn a_number_that_is_hardly_milliseconds_is_no_start_time() {
    let cluster = Cluster::dev(&[]);
    cluster.create("t", "n INT", "");
    cluster.cli(r#"put t {"n":1}"#).ok();
    for time in ["4102444800", "20991231", "209912311030", "20991231103000", "4102444800000000"] {
        cluster.cli(&format!("changes t --from-time {time}")).fails_with("13 digits");
    }
    for (time, changes) in [("0", 1), ("1000000000000", 1), ("1h", 1), ("4102444800000", 0), ("2099-12-31", 0)] {
        assert_eq!(cluster.cli(&format!("changes t --from-time {time}")).ok().lines().len(), changes, "{time}");
    }
}

#[test]
fn a_table_that_never_had_a_partition_syncs_its_lake() {
    let cluster = Cluster::dev(&[]);
    cluster.create("t", "id INT, p STRING", "--key id,p --partition-by p --option table.datalake.enabled=true");
    assert_eq!(cluster.cli("lake sync t").json()["snapshot"], 1);
}

#[test]
fn a_time_zone_can_be_an_offset() {
    let cluster = Cluster::dev(&[]);
    for (name, zone, stored, minutes) in [("east", "GMT+08:00", "GMT+08:00", 480), ("west", "-0930", "GMT-09:30", -570)]
    {
        let hour =
            || (jiff::Timestamp::now() + jiff::SignedDuration::from_mins(minutes)).strftime("%Y%m%d%H").to_string();
        let hourly = "--option table.auto-partition.time-unit=HOUR";
        let before = hour();
        cluster.create(
            name,
            "n INT, day STRING",
            &format!("{DAILY} {hourly} --option table.auto-partition.time-zone={zone}"),
        );
        let first = cluster.cli(&format!("partition list {name}")).json();
        assert!(first["name"] == before || first["name"] == hour(), "{first}");
        assert_eq!(
            cluster.cli(&format!("table describe {name}")).json()["options"]["table.auto-partition.time-zone"],
            stored
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_paimon_option_is_refused_unless_the_lake_is_written_that_way() {
    let cluster = Cluster::dev(&[]);
    let client = cluster.client(PATIENCE).await;
    let mut admin = AdminClient::connect(format!("http://{}", cluster.address(1))).await.unwrap();
    let mut descriptor = TableDescriptor::new(Schema::new(Field::parse_list("id INT").unwrap(), vec!["id".into()]));
    descriptor.custom_properties =
        [("paimon.file.format".into(), "parquet".into()), ("owner".into(), "ada".into())].into();
    client.create_table("t", &descriptor, false).await.unwrap();
    for (key, value) in [("paimon.file.format", "orc"), ("paimon.snapshot.time-retained", "30d")] {
        descriptor.custom_properties = [(key.into(), value.into())].into();
        let refusal = client.create_table("other", &descriptor, false).await.unwrap_err();
        assert!(refusal.code == ErrorCode::InvalidConfig && refusal.message.contains(key), "{refusal}");
        let set_custom_properties = descriptor.custom_properties.clone();
        let request = proto::AlterTableRequest { table: "t".into(), set_custom_properties, ..Default::default() };
        assert!(admin.alter_table(request).await.unwrap_err().message().contains(key));
    }
}

#[test]
fn a_start_time_fails_if_the_partition_of_that_time_has_expired() {
    let mut cluster = Cluster::empty(true, &["trash.retention=0"]);
    cluster.node_env.insert("FAULTS_SKEW", (-10 * 86_400).to_string());
    cluster.define_as(1, &["dev"]).start();
    cluster.create("t", "id INT, day STRING", "--partition-by day --option table.auto-partition.enabled=true");
    cluster.node(1).terminate().env.remove("FAULTS_SKEW");
    cluster.node(1).start();
    wait_until("today's partition", || cluster.cli("partition list t").stdout.contains(&days_ago(0)));
    let since = |days| {
        let time_ms = (jiff::Timestamp::now() - jiff::SignedDuration::from_hours(24i64 * days)).as_millisecond();
        cluster.cli(&format!("changes t --from-time {time_ms}"))
    };
    since(9).ok();
    cluster.cli("table alter t --option table.log.ttl=1s").ok();
    wait_until("the expired partitions' changes to go", || since(9).status != 0);
    since(9).fails_with("has expired since that time");
    since(6).ok();
}
