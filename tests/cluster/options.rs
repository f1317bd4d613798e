//! The options and settings that users bring from Fluss.

use serde_json::json;

use crate::historical::{COLUMNS, OLD, put};
use crate::lake::paimon_rows;
use crate::support::*;

const LAKE: &str = "--key id --option table.datalake.enabled=true";

#[test]
fn a_lake_has_its_tables_name_unless_another_has_had_that() {
    let cluster = Cluster::dev(&[]);
    let lake_of = |name: &str, id: i32| {
        cluster.cli(&format!(r#"put {name} {{"id":{id}}}"#)).ok();
        cluster.cli(&format!("lake sync {name}")).ok();
        cluster.cli(&format!("lake status {name}")).json()["path"].clone()
    };
    cluster.create("t", "id INT", LAKE);
    let first = lake_of("t", 1);
    assert!(first.as_str().unwrap().ends_with("/lake/fluss.db/t"), "{first}");
    cluster.cli("table drop t --purge").ok();
    cluster.create("t", "id INT", LAKE);
    assert_eq!([lake_of("t", 2), first].map(|path| paimon_rows(&path)), [[json!({"id": 2})], [json!({"id": 1})]]);

    cluster.create("u", "id INT", "--key id --option table.datalake.table-name=t");
    cluster
        .cli("table alter u --option table.datalake.enabled=true")
        .fails_with("another table has had the lake fluss.t");
    cluster.cli("table alter u --option table.datalake.enabled=true --option table.datalake.database-name=ice").ok();
    assert!(lake_of("u", 3).as_str().unwrap().ends_with("/lake/ice.db/t"));
    cluster.cli("table alter u --option table.datalake.table-name=v").fails_with("once the table has had a lake");
}

#[test]
fn a_write_to_an_expired_day_reaches_the_lake_without_waiting_for_its_freshness() {
    let cluster = Cluster::dev(&[]);
    cluster.create("t", COLUMNS, &format!("{HISTORICAL} --option table.datalake.freshness=1h"));
    cluster.cli("lake sync t").ok();
    put(&cluster, "t", 1, 5, OLD);
    wait_until("the lake to have it", || cluster.cli("lake status t").json()["untiered_offsets"] == 0);
    assert_eq!(paimon_rows(&cluster.cli("lake status t").json()["path"]).len(), 1);
}

#[test]
fn a_lake_can_be_left_uncompacted_and_keep_its_snapshots() {
    let cluster = Cluster::dev(&["lake.snapshot-grace=1ms"]);
    let off = "--option table.datalake.auto-compaction=false --option table.datalake.auto-expire-snapshot=false";
    cluster.create("t", "id INT", &format!("{LAKE} {off}"));
    let commit = |id: i32| {
        cluster.cli(&format!(r#"put t {{"id":{id}}}"#)).ok();
        cluster.cli("lake sync t").ok();
    };
    (0..14).for_each(commit);
    let count = |suffix| files(&std::path::Path::new(&cluster.remote).join("lake"), suffix).len();
    assert_eq!([".parquet", "/snapshot-1"].map(count), [14, 1]);
    cluster.cli("table alter t --option table.datalake.auto-expire-snapshot=true").ok();
    commit(14);
    wait_until("the first snapshot to expire", || count("/snapshot-1") == 0);
}

#[test]
fn auto_partitioning_is_switched_on_and_off_and_keeps_to_its_format() {
    let cluster = Cluster::dev(&[]);
    let (switch, today) = ("table alter t --option table.auto-partition.enabled", days_ago(0));
    let listed = || cluster.cli("partition list t").ok().stdout;
    cluster.create("t", COLUMNS, "--key id,day --partition-by day");
    ["other", OLD].iter().for_each(|day| put(&cluster, "t", 1, 1, day));
    cluster.cli(&format!("{switch}=true")).fails_with("\"other\" is not a real time");
    cluster.cli("partition drop t other").ok();
    cluster.cli(&format!("{switch}=true")).ok();
    wait_until("today to come and the old day to go", || listed().contains(&today) && !listed().contains(OLD));
    cluster.cli(&format!("{switch}=false")).ok();
    ["other", OLD].iter().for_each(|day| put(&cluster, "t", 1, 1, day));

    cluster.create("f", COLUMNS, &format!("{HISTORICAL} --option table.auto-partition.time-format=yyyy-MM-dd"));
    put(&cluster, "f", 1, 7, "2013-01-01");
    cluster.cli(&format!(r#"put f {{"id":1,"day":"{OLD}"}}"#)).fails_with("yyyy-MM-dd");
    assert!(cluster.cli("partition list f").ok().stdout.contains(&format!(
        "{}-{}-{}",
        &today[..4],
        &today[4..6],
        &today[6..]
    )));
    assert_eq!(cluster.cli("get f id=1 day=2013-01-01").json()["total"], 7);
}

#[test]
fn a_day_that_is_only_in_the_lake_stays_expired_when_auto_partitioning_is_off() {
    let cluster = Cluster::dev(&[]);
    cluster.create("t", COLUMNS, HISTORICAL);
    put(&cluster, "t", 1, 7, OLD);
    let off = "table alter t --option table.auto-partition.enabled=false";
    cluster.cli(off).fails_with("historical-partition.enabled needs");
    cluster.cli(&format!("{off} --option table.datalake.historical-partition.enabled=false")).ok();
    cluster.cli(&format!("partition create t {OLD}")).fails_with("expired");
}

#[test]
fn bitmaps_are_united_and_other_bytes_are_refused() {
    let cluster = Cluster::dev(&["default.bucket.number=5"]);
    cluster.create(
        "t",
        "id INT, narrow BYTES, wide BYTES",
        "--key id --option fields.narrow.agg=rbm32 --option fields.wide.agg=rbm64",
    );
    assert_eq!(cluster.cli("buckets t").ok().lines().len(), 5);
    // The portable form: one array of 16-bit numbers, and for 64 bits a tree of one leaf before that array.
    let row = |numbers: &[u8]| {
        let array = Vec::from_iter(numbers.iter().flat_map(|number| [*number, 0]));
        let narrow =
            [&[0x3a, 0x30, 0, 0, 1, 0, 0, 0, 0, 0, numbers.len() as u8 - 1, 0, 16, 0, 0, 0], &array[..]].concat();
        let tree = [1, 1, 0, 0, 0, 0, 0, 0, 0, 4, 0, 0, 0, 0, 0, 0, 9, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        let list = [1, 0, 0, 0, 0xfe, 1, 0, 0, 0, 1, 2, numbers.len() as u8, 0, 0, 0];
        let wide = [&tree[..], &list, &array, &[1], &[0; 15]].concat();
        let [narrow, wide] =
            [narrow, wide].map(|bytes| base64::Engine::encode(&base64::prelude::BASE64_STANDARD, bytes));
        json!({"id": 1, "narrow": narrow, "wide": wide})
    };
    cluster.run(&["put", "t", &json!([row(&[1, 5]), row(&[5, 9]), {"id": 1}]).to_string()]).ok();
    cluster.cli(r#"put t {"id":2,"wide":"AAAA"}"#).fails_with("no Roaring bitmap of 64 bits");
    assert_eq!(cluster.cli("scan t").json(), row(&[1, 5, 9]));
}

#[test]
fn a_server_gives_up_its_leaders_and_keeps_its_replicas() {
    let cluster = Cluster::start(3, &["leader.auto-return=true"]);
    cluster.create("t", "id INT", "--key id --buckets 6");
    let leads = || cluster.cli("buckets t").ok().lines().iter().filter(|bucket| bucket["leader"] == 1).count();
    cluster.wait_green();
    cluster.cli("drain 1 --leaders-only").ok();
    cluster.wait_green();
    assert_eq!(leads(), 0);
    assert!(
        cluster
            .cli("buckets t")
            .ok()
            .lines()
            .iter()
            .all(|bucket| bucket["isr"].as_array().unwrap().contains(&json!(1)))
    );
    cluster.cli("drain 1 --leaders-only --cancel").ok();
    wait_until("its leaders to return", || leads() == 2);
}
