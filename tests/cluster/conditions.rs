//! Conditional and atomic writes, and their outcomes.

use proto::tables_client::TablesClient;
use proto::value::Kind::{IntValue, StringValue};
use serde_json::json;
use tabletd::{Comparison, Condition, ErrorCode, Mutation, Operator, Outcome, Value, WriteOptions};

use crate::feed::retire;
use crate::historical::{COLUMNS, OLD, drain_to_lake, get, put};
use crate::support::*;

#[test]
fn a_failed_condition_changes_nothing_and_prints_the_current_row() {
    let cluster = Cluster::dev(&[]);
    let tell = |line: &str| {
        let outcome = cluster.cli(line);
        (outcome.status, outcome.lines())
    };
    for (name, option) in [("full", "FULL"), ("wal", "WAL")] {
        cluster.create(name, "sku STRING, left INT", &format!("--key sku --option table.changelog.image={option}"));
        let (write, row) = (
            |left| format!(r#"put {name} {{"sku":"a","left":{left}}}"#),
            |left| vec![json!({"sku": "a", "left": left})],
        );
        assert_eq!(tell(&format!("{} --if left=10", write(9))), (1, vec![]));
        assert_eq!(tell(&format!("{} --if-absent", write(10))), (0, vec![]));
        assert_eq!(tell(&format!("{} --if-absent", write(11))), (1, row(10)));
        assert_eq!(tell(&format!("{} --if left=10 --returning", write(9))), (0, row(9)));
        assert_eq!(tell(&format!("{} --if left>0 --if left=10", write(8))), (1, row(9)));
        assert_eq!(tell(&format!("delete {name} sku=a --if left!=9")), (1, row(9)));
        assert_eq!(tell(&format!("delete {name} sku=a --if-present")), (0, vec![]));
        let ops = Vec::from_iter(tell(&format!("changes {name}")).1.iter().map(|change| change["op"].clone()));
        assert_eq!(ops, if name == "full" { &["+I", "-U", "+U", "-D"][..] } else { &["+I", "+U", "-D"] });
    }
    cluster.create("plain", "id INT", "--buckets 4");
    cluster.cli(r#"put plain {"id":1} --if-absent"#).fails_with("primary key");
    cluster.cli(&format!("put plain {} --atomic", json!(Vec::from_iter((0..600).map(|id| json!({"id": id})))))).ok();
    assert_eq!(
        Vec::from_iter(tell("changes plain").1.iter().map(|change| change["offset"].clone())),
        Vec::from_iter(0..600)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_order_and_its_lines_are_written_together_or_not_at_all() {
    let cluster = Cluster::dev(&[]);
    cluster.create(
        "t",
        "id INT, line INT, n TINYINT, serial INT",
        "--key id,line --bucket-key id --buckets 8 --auto-increment serial",
    );
    let (table, atomic) = (cluster.table("t").await, WriteOptions { atomic: true, return_rows: true });
    let row = |line: i32, n: i32, serial: Value| vec![1.into(), line.into(), n.into(), serial];
    let new = |line, n| Mutation::upsert(row(line, n, Value::Null)).when(Condition::Absent);
    let first = Some(row(0, 1, 1.into()));
    assert_eq!(table.write(vec![new(0, 1)], atomic).await.unwrap(), [Outcome::Applied(first.clone())]);

    let change = Mutation::upsert(row(0, 2, Value::Null));
    let outcomes = table.write(vec![new(1, 1), change.clone(), new(0, 3)], atomic).await.unwrap();
    assert_eq!(outcomes, [Outcome::Aborted(None), Outcome::Aborted(first.clone()), Outcome::ConditionFailed(first)]);
    assert_eq!(cluster.cli("changes t").ok().lines().len(), 1);

    let after =
        Mutation::delete(vec![1.into(), 0.into()]).when(Condition::All(vec![Comparison::new("n", Operator::Equal, 2)]));
    let outcomes = table.write(vec![new(1, 1), change, after], atomic).await.unwrap();
    assert_eq!(outcomes, [Some(row(1, 1, 2.into())), Some(row(0, 2, 1.into())), None].map(Outcome::Applied));
    let spread = Vec::from_iter((0..20).map(|id| json!({"id": id, "line": 0})));
    cluster.cli(&format!("put t {} --atomic", json!(spread))).fails_with("give all its rows the same \"id\"");
    assert_eq!(cluster.cli("scan t --count").json(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sum_is_a_counter_whose_every_value_is_given_once() {
    let cluster = Cluster::start(3, &[]);
    let (table, options) = (cluster.create_sums("").await, WriteOptions { return_rows: true, ..Default::default() });
    let add = |amount: i64| {
        let below = Condition::All(vec![Comparison::new("total", Operator::Less, 50)]);
        Mutation::upsert(vec![1.into(), amount.into()]).when(below)
    };
    crate::support::add(&table, 1, 0).await.unwrap();
    let outcomes = futures::future::try_join_all((0..80).map(|_| table.write(vec![add(1)], options))).await.unwrap();
    let given =
        |outcome: &Outcome| if let Outcome::Applied(Some(row)) = outcome { Some(number(&row[1])) } else { None };
    let mut values = Vec::from_iter(outcomes.iter().flatten().filter_map(given));
    values.sort();
    assert_eq!(values, Vec::from_iter(1..=50));

    let overflow = [i64::MAX, 1].map(|amount| Mutation::upsert(vec![1.into(), amount.into()]));
    let outcomes = table.write(overflow.into(), options).await.unwrap();
    assert!(matches!(&outcomes[0], Outcome::Failed(error) if error.code == ErrorCode::InvalidRecord), "{outcomes:?}");
    assert_eq!(given(&outcomes[1]), Some(51));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_gets_the_first_outcome_after_a_failover_a_restart_and_a_retirement() {
    let (mut cluster, day) = (Cluster::start(3, &[]), days_ago(1));
    cluster.create("t", COLUMNS, &format!("{HISTORICAL} --buckets 1"));
    let set = |id, day: &str, from| proto::Mutation {
        row: Some(crowd::row([("id", IntValue(id)), ("total", IntValue(from + 1)), ("day", StringValue(day.into()))])),
        if_all: vec![proto::Comparison {
            column: "total".into(),
            operator: 0,
            value: Some(proto::Value { kind: Some(IntValue(from)) }),
        }],
        ..Default::default()
    };
    for day in [OLD, &day] {
        (1..=2).for_each(|id| put(&cluster, "t", id, 10, day));
    }
    drain_to_lake(&cluster, "t");
    let mutations = Vec::from_iter([OLD, &day].iter().flat_map(|day| [set(1, day, 10), set(2, day, 20)]));
    let writer = Some(proto::Writer { id: 7, sequence: 0 });
    let request = proto::WriteRequest { table: "t".into(), mutations, writer, atomic: false, return_rows: true };
    let send = async |cluster: &Cluster| {
        let mut tables = TablesClient::connect(format!("http://{}", cluster.address(1))).await.unwrap();
        tables.write(request.clone()).await.unwrap().into_inner().outcomes
    };
    let first = send(&cluster).await;
    let told = |outcome: &proto::write_response::Outcome| {
        (outcome.error.as_ref().map(proto::Error::code), outcome.row.as_ref().unwrap().values["total"].kind.clone())
    };
    let expected = [(None, Some(IntValue(11))), (Some(proto::ErrorCode::ConditionFailed), Some(IntValue(10)))];
    assert_eq!(Vec::from_iter(first.iter().map(told)), [expected.clone(), expected].concat());

    // Judged afresh, each would now go the other way.
    [OLD, &day].iter().for_each(|day| put(&cluster, "t", 2, 20, day));
    for id in 1..=3 {
        cluster.node(id).kill().start();
        cluster.wait_green();
        assert_eq!(send(&cluster).await, first);
    }
    retire(&cluster, "t", &day);
    assert_eq!(send(&cluster).await, first);
    assert_eq!([OLD, &day].map(|day| [1, 2].map(|id| get(&cluster, "t", id, day))), [[Some(11), Some(20)]; 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_partial_update_may_leave_out_a_required_column_only_of_a_row_that_exists() {
    let cluster = Cluster::dev(&[]);
    cluster.create("t", "id INT, name STRING NOT NULL, a INT, b INT", "--key id");
    cluster
        .cli(r#"put t {"id":1,"a":1} --partial"#)
        .fails_with("column \"name\" cannot be null, and there is no row yet");
    cluster.cli(r#"put t {"id":1,"name":"x"} --partial"#).ok();
    cluster.cli(r#"put t {"id":1,"a":1} --partial"#).ok();
    cluster.cli(r#"put t {"id":1,"name":null} --partial"#).fails_with("cannot be null");
    let mut clearing = cluster.table("t").await.partial_writer(&["id", "name"]).unwrap();
    clearing.delete(&[1.into()]).await.unwrap();
    assert_eq!(clearing.flush().await.unwrap_err().code, ErrorCode::InvalidRecord);
    assert_eq!(cluster.cli("get t id=1").json(), json!({"id": 1, "name": "x", "a": 1, "b": null}));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_buckets_of_a_write_share_the_limit_on_what_it_returns() {
    let cluster = Cluster::dev(&[]);
    cluster.create("t", "id INT, blob BYTES", "--key id --buckets 16");
    crowd::fill(&cluster, "t", [vec![0.into(), vec![7u8; 9 << 20].into()]]).await;
    let claim = |id: i32| Mutation::upsert(vec![id.into(), Value::Null]).when(Condition::Absent);
    let table = cluster.table("t").await;
    let alone = table.write(vec![claim(0)], WriteOptions::default()).await.unwrap();
    assert!(matches!(alone[0], Outcome::ConditionFailed(Some(_))));
    let shared = table.write((0..200).map(claim).collect(), WriteOptions::default()).await.unwrap();
    assert!(matches!(&shared[0], Outcome::Failed(error) if error.code == ErrorCode::TooLarge));
}
