//! The command line, as a user meets it.

use std::fmt::Write;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::json;

use crate::support::*;

#[test]
fn a_file_loads_in_order_and_survives_a_kill() {
    let mut cluster = Cluster::dev(&[]);
    let mut csv = String::from("Flights of the year\r\n\r\nCarrier;Flight No;Zip;Distance\r\n");
    (0..3000).for_each(|n| {
        write!(csv, "C{};{};007;{}\r\n", n % 7, n % 100, if n == 5 { "NA".into() } else { n.to_string() }).unwrap()
    });
    std::fs::write(cluster.path("f.csv"), csv).unwrap();
    let load = |flags: &str| {
        Outcome::of(
            cluster
                .command(&Vec::from_iter(format!("load {flags}").split(' ')))
                .stdin(std::fs::File::open(cluster.path("f.csv")).unwrap()),
        )
    };
    assert_eq!(load("flights - --key carrier,flight_no --buckets 4").json()["rows"], 3000);
    load("sums - --key carrier --option fields.distance.agg=sum").ok();
    load("days - --key carrier,flight_no --partition-by carrier").ok();
    load("flights - --key zip").fails_with("does not match --key");
    load("other - --key carier").fails_with("did you mean \"Carrier\"?");
    std::fs::write(cluster.path("bad.csv"), "carrier,flight no,distance\nX,1,10\nX,2,far\n").unwrap();
    let bad = cluster.run(&["load", "sums", cluster.path("bad.csv").to_str().unwrap()]);
    assert!(bad.status == 2 && bad.stderr.contains("line 3") && bad.stderr.contains("loaded"), "{bad:?}");

    for _ in 0..2 {
        assert_eq!(cluster.cli("scan flights --count").json(), 700);
        assert_eq!(
            cluster.cli("get flights carrier=C0 flight_no=99").json(),
            json!({"Carrier": "C0", "Flight No": 99, "Zip": "007", "Distance": 2499})
        );
        let changes = cluster.cli("changes flights").ok().lines();
        assert_eq!(
            ["+I", "-U", "+U"].map(|op| changes.iter().filter(|change| change["op"] == op).count()),
            [700, 2300, 2300]
        );
        assert_eq!(cluster.cli("get sums carrier=C5").json()["Distance"], (12..3000).step_by(7).sum::<i64>());
        assert_eq!(
            (
                cluster.cli("partition list days").ok().lines().len(),
                cluster.cli("scan days --count --partition C3").json()
            ),
            (7, 100.into())
        );
        assert_eq!(cluster.cli("table list").ok().lines().len(), 3);
        cluster.node(1).kill().start();
    }
}

#[test]
fn every_type_comes_back_as_it_was_put() {
    let cluster = Cluster::dev(&[]);
    let columns = "k STRING, b BOOLEAN, i8 TINYINT, i16 SMALLINT, i INT, l BIGINT, f FLOAT, d DOUBLE, c CHAR(2), y BYTES, n BINARY(2), \
        small DECIMAL(5,2), big DECIMAL(38,10), day DATE, t TIME(3), ts TIMESTAMP(9), z TIMESTAMP_LTZ(3), a ARRAY<ARRAY<STRING>>, \
        m MAP<INT, DECIMAL(30,1)>, r ROW<x INT, y ARRAY<ROW<z TIMESTAMP(6)>>>, nothing INT";
    cluster.create("t", columns, "--key k --buckets 3");
    let row = json!({
        "k": "é\u{1b}=\n", "b": true, "i8": -128, "i16": 300, "i": -1, "l": i64::MIN, "f": 0.1f32, "d": "NaN", "c": "éé", "y": "AP8=", "n": "AQI=",
        "small": "-0.01", "big": "1234567890123456789012345678.0123456789", "day": "1969-12-31", "t": "23:59:59.999",
        "ts": "1969-12-31T23:59:58.123456789", "z": "2026-01-23T10:13:47.123Z", "a": [["longer than seven", null, ""], null, []],
        "m": {"1": "-1.5", "2": null}, "r": {"x": null, "y": [{"z": "2026-01-23T10:13:47.000001"}]}, "nothing": null,
    });
    cluster.run(&["put", "t", &row.to_string()]).ok();
    assert_eq!(cluster.run(&["get", "t", "k=é\u{1b}=\n"]).json(), row);
    assert_eq!(cluster.cli("changes t").json()["row"], row);
    let shown =
        Outcome::of(std::process::Command::new(binary()).args(["scan", "t", "--endpoint", &cluster.address(1)]))
            .ok()
            .stdout;
    assert!(shown.lines().count() == 2 && !shown.contains('\u{1b}'), "{shown}");
}

#[test]
fn bad_requests_name_their_cause_and_change_nothing() {
    let cluster = Cluster::dev(&[]);
    cluster.create("t", "id INT, name STRING, n TINYINT", "--key id --option fields.n.agg=sum");
    cluster.create("s", "id STRING", "--key id --option table.delete.behavior=DISABLE");
    cluster.cli(r#"put t {"id":1,"n":127}"#).ok();
    for (line, message) in [
        (r#"put t {"id":"one"}"#, "column \"id\": \"one\" is not a valid INT"),
        (r#"put t {"id":null}"#, "column \"id\": it cannot be null"),
        (r#"put t [{"id":2},{"name":"a"}]"#, "row 2: column \"id\": it cannot be null"),
        (r#"put t {"id":2,"nme":"a"}"#, "did you mean \"name\"?"),
        (r#"put t [{"id":2},{"id":1,"n":1}]"#, "the Sum overflows TINYINT"),
        (r#"put t {"name":"a"} --partial"#, "must include the key column"),
        ("put t {", "not valid JSON"),
        (r#"put nope {"id":1}"#, "table fluss.nope does not exist"),
        (&format!(r#"put s {{"id":"{}"}}"#, "k".repeat(70_000)), "the limit is 64 KiB"),
        ("delete s id=a", "DISABLE"),
        ("get t name=a", "exactly the columns \"id\""),
        ("changes t --from-offset 0=9", "holds offsets 0 to 1, not 9"),
        ("table drop ../t", "not a valid"),
        ("table alter t --replicas 2", "needs 2 replicas, but 1 servers are live"),
        ("scan t --partition p", "not partitioned"),
    ] {
        cluster.cli(line).fails_with(message);
    }
    assert_eq!(cluster.cli("changes t").ok().lines().len(), 1);
    assert_eq!(cluster.cli("get t id=2").status, 1);
}

#[test]
fn a_follower_sees_new_partitions_and_a_prefix_finds_its_rows() {
    let cluster = Cluster::dev(&[]);
    cluster.create(
        "t",
        "day DATE, user STRING, item INT",
        "--key day,user,item --partition-by day --bucket-key user --buckets 2",
    );
    cluster.cli(r#"put t {"day":"2026-01-01","user":"old","item":0}"#).ok();
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() + 1;
    let mut follower = cluster
        .command(&["changes", "t", "--follow", "--from-time", &now.to_string()])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    for (day, user, item) in
        [("2026-01-01", "a", 1), ("2026-01-02", "a", 1), ("2026-01-02", "a", 2), ("2026-01-02", "ab", 3)]
    {
        let row = json!({"day": day, "user": user, "item": item});
        cluster.run(&["put", "t", &row.to_string()]).ok();
        let change: serde_json::Value = serde_json::from_str(&lines.next().unwrap().unwrap()).unwrap();
        assert_eq!((&change["partition"], &change["row"]), (&day.into(), &row));
    }
    follower.kill().and_then(|()| follower.wait()).unwrap();
    assert_eq!(cluster.cli("get t day=2026-01-02 user=a").ok().lines().len(), 2);
    assert_eq!(cluster.cli("get t day=2030-01-01 user=a item=1").status, 1);
    cluster.cli("partition drop t 2026-01-02").ok();
    assert_eq!(cluster.cli("scan t --count").json(), 2);
    cluster.cli("table drop t").ok();
    wait_until("the files to go", || files(&cluster.nodes[&1].data(), ".segment").is_empty());
}

#[test]
fn a_client_that_cannot_reach_the_leader_works_through_its_endpoint() {
    let cluster = Cluster::start(2, &[]);
    cluster.create("t", "id INT", "--key id --replicas 1 --buckets 2");
    cluster.network.set(CLIENT, 2, Link::Held);
    let via_one = |line: &str| cluster.cli(&format!("{line} --endpoint {}", cluster.address(1)));
    via_one(r#"put t [{"id":1},{"id":2},{"id":3},{"id":4},{"id":5}]"#).ok();
    assert!(cluster.nodes[&2].log_bytes() > 0);
    assert_eq!([via_one("scan t"), via_one("changes t")].map(|outcome| outcome.ok().lines().len()), [5, 5]);
    (1..=5).for_each(|id| assert_eq!(via_one(&format!("get t id={id}")).json()["id"], id));
}

#[test]
fn the_http_port_has_probes_and_counters() {
    let mut cluster = Cluster::start(1, &[]);
    cluster.create("t", "id INT", "--key id --buckets 3 --replicas 1");
    cluster.wait_green();
    let counters =
        ["num_replicas", "in_sync_replicas", "num_leader_replicas", "active_leader_replicas", "leaderless_replicas"];
    assert_eq!(counters.map(|name| cluster.nodes[&1].metric(name)), [3, 3, 3, 3, 0]);
    cluster.node(1).terminate();
    assert_eq!(counters.map(|name| cluster.nodes[&C1].metric(&format!("{name}{{server_id=\"1\"}}"))), [3, 3, 0, 0, 3]);
    assert_eq!(cluster.cli("status").status, 1);
    cluster.node(C1).kill();
    let server = cluster.node(1).spawn();
    wait_until("the server to listen", || server.get("/healthz").is_some_and(|reply| reply.contains(" 200 ")));
    assert!(server.get("/readyz").unwrap().contains(" 503 "));
}

#[test]
fn a_table_can_be_created_the_moment_dev_is_started() {
    let mut cluster = Cluster::empty(false, &[]);
    cluster.define_as(1, &["dev", "--servers", "3"]).spawn();
    cluster.create("t", "id INT", "--key id");
    assert_eq!(cluster.cli("buckets t").json()["replicas"], json!([1, 2, 3]));
}

#[test]
fn a_long_cell_is_printed_whole_and_pads_no_other_row() {
    let cluster = Cluster::dev(&[]);
    cluster.create("t", "id INT, text STRING, n INT", "");
    let long = "x".repeat(70_000);
    let rows = serde_json::json!([{"id": 1, "text": "表", "n": 7}, {"id": 2, "text": long, "n": 8}, {"id": 3, "n": 9}]);
    cluster.run(&["put", "t", &rows.to_string()]).ok();
    let scan = ["scan", "t", "--endpoint", &cluster.address(1)];
    let printed = Outcome::of(std::process::Command::new(binary()).args(scan)).ok().stdout;
    let (after_four, after_two) = (" ".repeat(56), " ".repeat(58));
    assert!(
        printed == format!("id  text{after_four}  n\n1   表{after_two}  7\n2   {long}  8\n3   NULL{after_four}  9\n")
    );
}
