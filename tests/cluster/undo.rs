//! Restoring a table as of a time, the trash, and renaming.

use std::io::{BufRead, BufReader};
use std::path::Path;

use crate::archive::{QUICK, create_both_kinds, lose_everything, sorted, write_notes};
use crate::historical::{COLUMNS, OLD, drain_to_lake, get, put};
use crate::support::*;

/// Later than every write so far, and earlier than every one to come.
pub fn moment() -> u128 {
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_millis();
    let moment = now() + 50;
    wait_until("the moment to pass", || now() > moment + 50);
    moment
}

#[test]
fn the_readme_undoes_a_bad_load_and_a_drop() {
    let cluster = Cluster::dev(&[]);
    std::fs::write(cluster.path("people.csv"), "id,name\n1,Ada\n2,Grace\n").unwrap();
    std::fs::write(cluster.path("bad.csv"), "id,name\n2,oops\n3,oops\n").unwrap();
    let run = |line: &str| Outcome::of(cluster.command(&Vec::from_iter(line.split(' '))).current_dir(cluster.path("")));
    run("load people people.csv --key id").ok();
    let (good, time) = (sorted(&cluster, "scan people"), moment().to_string());
    let section = include_str!("../../README.md").split_once("## Undo a mistake").unwrap().1;
    let commands = section.split("```").nth(1).unwrap().lines().filter_map(|line| line.strip_prefix("tabletd "));
    let commands =
        Vec::from_iter(commands.map(|line| line.split('#').next().unwrap().trim().replace("\"$good\"", &time)));
    assert_eq!(commands.len(), 6);
    commands.iter().for_each(|line| drop(run(line).ok()));
    assert_eq!(sorted(&cluster, "scan people"), good);
    assert_eq!(sorted(&cluster, "scan spoilt").len(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_gives_the_rows_and_the_schema_of_its_time() {
    let mut cluster = Cluster::start(3, &[QUICK, "snapshot.interval=200ms", "log.segment-size=4KiB"]);
    create_both_kinds(&cluster, "--buckets 2");
    cluster.create("wal", "id INT, note STRING", "--key id --buckets 2 --option table.changelog.image=WAL");
    let (names, mut states) = (["keyed", "wal", "plain"], Vec::new());
    for round in 0..4 {
        for name in names {
            write_notes(&cluster, name, round * 50..round * 50 + 100, &format!("round {round}")).await;
        }
        ["keyed", "wal"].iter().for_each(|name| drop(cluster.cli(&format!("delete {name} id={round}")).ok()));
        states.push((names.map(|name| sorted(&cluster, &format!("scan {name}"))), moment()));
    }
    names.iter().for_each(|name| drop(cluster.run(&["table", "alter", name, "--add-column", "extra INT"]).ok()));
    cluster.node(1).kill().start();
    for (round, (rows, time)) in states.iter().enumerate().step_by(2) {
        for (name, rows) in names.iter().zip(rows) {
            cluster.cli(&format!("table restore {name} --at {time} --as {name}{round} --timeout 60s")).ok();
            assert_eq!(&sorted(&cluster, &format!("scan {name}{round}")), rows, "{name} in round {round}");
        }
    }
    assert_eq!(cluster.cli("scan keyed --count").json(), 246);
    cluster.cli("table restore keyed --at 2001-01-01T00:00:00Z --as never").fails_with("earliest");
}

#[test]
fn a_restore_gives_expired_partitions_as_they_were() {
    let cluster = Cluster::dev(&[QUICK]);
    let options = ["auto-partition.enabled", "datalake.enabled", "datalake.historical-partition.enabled"];
    let options = String::from_iter(options.map(|option| format!(" --option table.{option}=true")));
    cluster.create("days", COLUMNS, &format!("--key id,day --partition-by day --buckets 1{options}"));
    let times = [1, 2, 3].map(|total| {
        put(&cluster, "days", 1, total, OLD);
        drain_to_lake(&cluster, "days");
        put(&cluster, "days", 2, total, OLD);
        put(&cluster, "days", 1, total, &days_ago(0));
        (total, moment())
    });
    for (total, time) in &times[..2] {
        let name = format!("days{total}");
        cluster.cli(&format!("table restore days --at {time} --as {name} --timeout 60s")).ok();
        let found = [(1, OLD), (2, OLD), (1, &days_ago(0))].map(|(id, day)| get(&cluster, &name, id, day));
        assert_eq!(found, [Some(*total); 3]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dropped_table_frees_the_disks_and_comes_back_whole_even_after_their_loss() {
    let mut cluster = Cluster::start(3, &[]);
    create_both_kinds(&cluster, "--buckets 2");
    for name in ["keyed", "plain"] {
        write_notes(&cluster, name, 0..100, "row").await;
    }
    let look = |cluster: &Cluster| ["scan keyed", "changes keyed", "changes plain"].map(|line| sorted(cluster, line));
    let (before, stale) = (look(&cluster), cluster.table("keyed").await);
    for name in ["keyed", "plain"] {
        let said = cluster.cli(&format!("table drop {name}")).ok().stderr;
        assert!(said.contains("Until 20") && said.contains(&format!("tabletd table undrop fluss.{name}")), "{said}");
    }
    wait_until("the disks to be freed", || (1..=3).all(|id| cluster.nodes[&id].logs().is_empty()));
    assert_eq!(cluster.cli("table list --dropped").ok().lines().len(), 2);
    cluster.cli("table undrop keyed").ok();
    assert!(stale.lookup(&[[tabletd::Value::from(1)]]).await.is_err(), "the old id is refused");

    cluster.cli("backup").ok();
    lose_everything(&mut cluster, 3);
    cluster.cli("table undrop plain").ok();
    assert_eq!(look(&cluster), before);
    assert!(cluster.cli("table list --dropped").ok().lines().is_empty());
}

#[test]
fn partitions_come_back_after_a_drop_and_after_a_shortened_retention() {
    let cluster = Cluster::dev(&[]);
    cluster.create("days", COLUMNS, "--key id,day --partition-by day --option table.auto-partition.enabled=true");
    let (recent, earlier) = (days_ago(1), days_ago(4));
    [&recent, &earlier].iter().for_each(|day| put(&cluster, "days", 1, 7, day));
    cluster.cli(&format!("partition drop days {recent}")).ok();
    let said = cluster.cli("table alter days --option table.auto-partition.num-retention=1").ok().stderr;
    assert!(said.contains(&format!("tabletd partition undrop fluss.days {earlier}")), "{said}");
    cluster.cli(&format!("partition undrop days {earlier}")).fails_with("num-retention");
    cluster.cli("table alter days --option table.auto-partition.num-retention=7").ok();
    for day in [&recent, &earlier] {
        cluster.cli(&format!("partition undrop days {day}")).ok();
        assert_eq!(get(&cluster, "days", 1, day), Some(7));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_purge_reaches_shared_objects_and_spares_the_rest_of_them() {
    let mut cluster = Cluster::start(1, &[]);
    create_both_kinds(&cluster, "--replicas 1 --buckets 1");
    let has = |remote: &str, word: &str| {
        let objects = [".bundle", ".log"].into_iter().flat_map(|suffix| files(Path::new(remote), suffix));
        objects.filter_map(|path| std::fs::read(path).ok()).any(|object| {
            // The decoder stops at the end of the last frame, and keeps what it has.
            let mut plain = Vec::new();
            let _ = zstd::stream::copy_decode(&object[..], &mut plain);
            plain.windows(word.len()).any(|window| window == word.as_bytes())
        })
    };
    write_notes(&cluster, "keyed", 0..10, "secret").await;
    write_notes(&cluster, "plain", 0..10, "public").await;
    wait_until("the uploads", || has(&cluster.remote, "secret") && has(&cluster.remote, "public"));
    cluster.cli("table drop keyed --purge").ok();
    wait_until("the purge", || !has(&cluster.remote, "secret"));
    cluster.cli("table undrop keyed").fails_with("keyed");
    lose_everything(&mut cluster, 1);
    assert_eq!(sorted(&cluster, "changes plain").len(), 10);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_from_before_a_swap_of_names_writes_to_neither_table() {
    let cluster = Cluster::start(3, &[]);
    for name in ["blue", "green"] {
        cluster.create(name, "id INT, note STRING", "--key id --buckets 2");
        write_notes(&cluster, name, 0..10, name).await;
    }
    let (stale, rows) = (cluster.table("blue").await, ["scan blue", "scan green"].map(|line| sorted(&cluster, line)));
    cluster.cli("table rename blue green").fails_with("exists");
    for names in ["blue spare", "green blue", "spare green"] {
        cluster.cli(&format!("table rename {names}")).ok();
    }
    let mut writer = stale.writer();
    assert!(writer.upsert(&[99.into(), "stale".into()]).await.and(writer.flush().await).is_err());
    assert_eq!(["scan green", "scan blue"].map(|line| sorted(&cluster, line)), rows);
    write_notes(&cluster, "blue", 10..20, "new").await;
    assert_eq!(cluster.cli("scan blue --count").json(), 20);
}

#[tokio::test(flavor = "multi_thread")]
async fn raising_a_shortened_ttl_brings_the_rows_back() {
    let cluster = Cluster::start(1, &[QUICK, "log.segment-size=4KiB"]);
    cluster.create("plain", "id INT, note STRING", "--replicas 1 --buckets 1");
    write_notes(&cluster, "plain", 0..500, "row").await;
    let said = cluster.cli("table alter plain --option table.log.ttl=1s").ok().stderr;
    assert!(said.contains("raising table.log.ttl brings them back"), "{said}");
    let count = || cluster.cli("changes plain").lines().len();
    wait_until("rows to expire", || (0..100).contains(&count()));
    cluster.cli("table alter plain --option table.log.ttl=7d").ok();
    wait_until("the rows to return", || count() == 500);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_outlasts_its_coordinator() {
    let (mut cluster, _minio) = Cluster::empty(true, &[]).with_s3();
    cluster = cluster.with_nodes(3, 1);
    cluster.create("keyed", "id INT, note STRING", "--key id --replicas 1 --buckets 4");
    write_notes(&cluster, "keyed", 0..100, "good").await;
    let (good, time) = (sorted(&cluster, "scan keyed"), moment());
    write_notes(&cluster, "keyed", 50..150, "bad").await;

    let active = 100 + cluster.quorum().unwrap()["leader"].as_u64().unwrap() as u32;
    cluster.cut(active, S3);
    let line = format!("table restore keyed --at {time} --as copy --timeout 90s");
    let mut command = cluster.command(&Vec::from_iter(line.split(' ')));
    let mut restore = command.stderr(std::process::Stdio::piped()).stdout(std::process::Stdio::null()).spawn().unwrap();
    let mut progress = BufReader::new(restore.stderr.take().unwrap()).lines();
    assert_eq!(progress.next().unwrap().unwrap(), "Buckets copied: 0 of 4");
    assert_eq!(cluster.cli("scan keyed --count").json(), 150, "the source serves meanwhile");
    cluster.node(active).kill();
    let said = Vec::from_iter(progress.map(Result::unwrap));
    assert!(restore.wait().unwrap().success(), "{said:?}");
    assert_eq!(sorted(&cluster, "scan copy"), good);
}

#[test]
fn a_restore_brings_the_days_that_only_the_lake_has() {
    let cluster = Cluster::dev(&[QUICK]);
    let options = "--option table.auto-partition.enabled=true --option table.datalake.enabled=true";
    cluster.create("days", COLUMNS, &format!("--key id,day --partition-by day --buckets 1 {options}"));
    let (retired, today) = (days_ago(3), days_ago(0));
    [&retired, &today].iter().for_each(|day| put(&cluster, "days", 1, 7, day));
    cluster.cli(&format!("partition retire days {retired} --timeout 60s")).ok();
    wait_until("the day to retire", || cluster.cli("partition list days --dropped").stdout.contains(&retired));
    let time = moment();
    put(&cluster, "days", 1, 8, &today);
    cluster.cli("lake sync days --timeout 60s").ok();
    cluster.cli(&format!("table restore days --at {time} --as copy --timeout 60s")).ok();
    cluster.cli(&format!("get copy id=1 day={retired}")).fails_with("only in the lake");
    cluster.cli("table alter copy --option table.datalake.historical-partition.enabled=true").ok();
    drain_to_lake(&cluster, "copy");
    assert_eq!([&retired, &today].map(|day| get(&cluster, "copy", 1, day)), [Some(7); 2]);
}
