use super::super::{Command, LakeMark, Registration, TieringReport};
use super::*;
use crate::model::{Edits, ErrorCode, SnapshotRef, TableChange};

const DAY_MS: i64 = 86_400_000;
/// 2026-03-10, at noon.
const NOW_MS: i64 = 1_773_144_000_000;

fn cluster(options: &[(&str, &str)]) -> (ClusterState, TableId) {
    let mut cluster = ClusterState::new("c".into());
    cluster
        .apply(Command::Register(Registration { server: 1, format_version: FormatLevel::NEWEST, ..Default::default() }))
        .unwrap();
    let mut descriptor = Table::example("id INT, day STRING", &["id", "day"], &[]).unwrap().descriptor;
    (descriptor.partition_key, descriptor.bucket_key) = (vec!["day".into()], vec!["id".into()]);
    let usual = [("table.auto-partition.enabled", "true"), ("table.auto-partition.num-retention", "3")];
    descriptor.options.extend(usual.iter().chain(options).map(|(key, value)| (key.to_string(), value.to_string())));
    cluster.apply(Command::CreateTable { path: path(), descriptor, if_not_exists: false, now_ms: NOW_MS }).unwrap();
    let table = cluster.table(&path()).unwrap().table.id;
    (cluster, table)
}

fn path() -> TablePath {
    "t".parse().unwrap()
}

fn create(cluster: &mut ClusterState, name: &str) -> Result<()> {
    cluster.apply(Command::CreatePartition { path: path(), name: name.into(), if_not_exists: true }).map(drop)
}

fn names(cluster: &ClusterState) -> Vec<&str> {
    cluster.table(&path()).unwrap().partitions.keys().map(String::as_str).collect()
}

fn alter(cluster: &mut ClusterState, key: &str, value: &str) {
    let options = Edits { set: [(key.into(), value.into())].into(), reset: Vec::new() };
    let change = TableChange { options, ..Default::default() };
    cluster.apply(Command::AlterTable { path: path(), change, now_ms: NOW_MS + DAY_MS }).unwrap();
}

#[test]
fn without_a_lake_an_expired_day_is_dropped() {
    let (mut cluster, table) = cluster(&[]);
    create(&mut cluster, "20260307").unwrap();
    assert!(create(&mut cluster, "20260306").unwrap_err().message.contains(TableOptions::HISTORICAL));
    assert_eq!(
        (names(&cluster), cluster.tables_to_advance(NOW_MS)),
        (vec!["20260307", "20260310", "20260311"], vec![])
    );
    cluster.apply(Command::AdvancePartitions { table, now_ms: NOW_MS + DAY_MS }).unwrap();
    assert_eq!(names(&cluster), ["20260310", "20260311", "20260312"]);
}

#[test]
fn with_a_lake_it_goes_only_once_tiered_and_sealed_and_never_comes_back() {
    let (mut cluster, table) = cluster(&[(TableOptions::LAKE, "true"), (TableOptions::HISTORICAL, "true")]);
    create(&mut cluster, "20260307").unwrap();
    cluster.apply(Command::AdvancePartitions { table, now_ms: NOW_MS + DAY_MS }).unwrap();
    let partition = cluster.tables[&table].partitions["20260307"];
    let finish = |cluster: &mut ClusterState| {
        cluster.apply(Command::FinishRetirement { table, partition, final_offsets: vec![9], now_ms: NOW_MS }).is_ok()
    };
    let report = |cluster: &mut ClusterState, epoch, offset| {
        let marks = vec![LakeMark { bucket: BucketId { table, partition, bucket: 0 }, offset, retier: BucketEpoch(0) }];
        let report =
            TieringReport { table, epoch, snapshot: offset, marks, cleared: Vec::new(), trouble: String::new() };
        cluster.apply(Command::ReportTiering(report)).map(drop).map_err(|error| error.code)
    };
    let epoch = cluster.lakes[&table].epoch;
    cluster.apply(Command::SealPartition { table, partition }).unwrap();
    assert_eq!((report(&mut cluster, epoch, 8), finish(&mut cluster)), (Ok(()), false));
    assert_eq!(
        (report(&mut cluster, crate::model::TieringEpoch(epoch.0 - 1), 9), finish(&mut cluster)),
        (Err(ErrorCode::FencedLeaderEpoch), false)
    );
    assert_eq!((report(&mut cluster, epoch, 9), finish(&mut cluster)), (Ok(()), true));
    assert_eq!(cluster.tables[&table].expiry.lake_snapshot, 9);
    alter(&mut cluster, "table.auto-partition.num-retention", "30");
    assert!(create(&mut cluster, "20260307").is_err() && create(&mut cluster, "20260301").is_err());

    alter(&mut cluster, TableOptions::LAKE, "false");
    let entry = &cluster.tables[&table];
    assert!(entry.expiry.frozen.contains(&entry.partitions[HISTORICAL]) && cluster.lakes[&table].tierer.is_some());
    cluster.apply(Command::AdvancePartitions { table, now_ms: NOW_MS + 31 * DAY_MS }).unwrap();
    assert_eq!(Vec::from_iter(cluster.tables[&table].expiry.retired.keys()), ["20260307", "20260310"]);
}

fn expiry(cluster: &ClusterState) -> (Vec<&String>, Vec<&String>) {
    let expiry = &cluster.table(&path()).unwrap().expiry;
    (expiry.retired.keys().collect(), expiry.dropped.values().collect())
}

#[test]
fn a_day_that_expires_while_the_lake_is_off_stays_in_it_at_either_level() {
    for level in [FormatLevel::FIRST, FormatLevel::SECOND] {
        let (mut cluster, _) = cluster(&[(TableOptions::LAKE, "true")]);
        cluster.format_level = level;
        create(&mut cluster, "20260307").unwrap();
        alter(&mut cluster, TableOptions::LAKE, "false");
        assert_eq!(expiry(&cluster).1.len(), usize::from(level == FormatLevel::FIRST), "as the first release has it");
        cluster.apply(Command::RaiseFormatLevel { level: FormatLevel::SECOND, now_ms: 0 }).unwrap();
        assert_eq!(expiry(&cluster), (vec![&"20260307".to_owned()], vec![]));
    }
}

#[test]
fn a_partition_that_never_met_the_lake_can_be_made_again() {
    let (mut cluster, _) = cluster(&[(TableOptions::LAKE, "true")]);
    alter(&mut cluster, TableOptions::LAKE, "false");
    create(&mut cluster, "20260320").unwrap();
    for (name, is_free) in [("20260320", true), ("20260310", false)] {
        cluster
            .apply(Command::DropPartition { path: path(), name: name.into(), if_exists: false, now_ms: NOW_MS })
            .unwrap();
        assert_eq!(create(&mut cluster, name).is_ok(), is_free, "{name}");
    }
}

fn drop_day(cluster: &mut ClusterState, name: &str, now_ms: i64) {
    cluster.apply(Command::DropPartition { path: path(), name: name.into(), if_exists: false, now_ms }).unwrap();
}

fn restored_days(cluster: &ClusterState, at_ms: i64) -> Result<Vec<String>> {
    let (mut cluster, new_path) = (cluster.clone(), "copy".parse::<TablePath>().unwrap());
    cluster.apply(Command::BeginRestoration {
        source: path(),
        at_ms,
        new_path: new_path.clone(),
        now_ms: NOW_MS + DAY_MS,
    })?;
    Ok(cluster.restoration_of(&new_path).unwrap().entry.partitions.keys().cloned().collect())
}

#[test]
fn an_undropped_day_stays_although_the_table_has_had_a_lake() {
    let (mut cluster, table) = cluster(&[(TableOptions::LAKE, "true")]);
    create(&mut cluster, "20260307").unwrap();
    alter(&mut cluster, TableOptions::LAKE, "false");
    alter(&mut cluster, "table.auto-partition.num-retention", "30");
    let now_ms = NOW_MS + DAY_MS;
    cluster.apply(Command::UndropPartition { path: path(), name: "20260307".into(), now_ms }).unwrap();
    cluster.apply(Command::AdvancePartitions { table, now_ms }).unwrap();
    assert_eq!(names(&cluster)[0], "20260307");
    cluster.apply(Command::AdvancePartitions { table, now_ms: now_ms + 27 * DAY_MS }).unwrap();
    assert_eq!(names(&cluster)[0], "20260310");
}

#[test]
fn a_restore_leaves_out_a_day_that_was_in_the_trash_then() {
    let (mut cluster, _) = cluster(&[]);
    create(&mut cluster, "20260309").unwrap();
    drop_day(&mut cluster, "20260309", NOW_MS + 10);
    cluster.apply(Command::UndropPartition { path: path(), name: "20260309".into(), now_ms: NOW_MS + 20 }).unwrap();
    let has_day = |later_ms| restored_days(&cluster, NOW_MS + later_ms).unwrap()[0] == "20260309";
    assert_eq!([5, 15, 25].map(has_day), [true, false, true]);
}

#[test]
fn a_restore_does_not_reach_back_to_the_first_format_level() {
    let (mut cluster, _) = cluster(&[]);
    cluster.format_level = FormatLevel::FIRST;
    cluster.apply(Command::RaiseFormatLevel { level: FormatLevel::SECOND, now_ms: NOW_MS + 20 }).unwrap();
    assert_eq!([10, 20].map(|later_ms| restored_days(&cluster, NOW_MS + later_ms).is_ok()), [false, true]);
}

#[test]
fn a_day_that_is_dropped_from_the_lake_is_kept_from_then_and_for_as_long_as_it_is_leased() {
    let (mut cluster, table) = cluster(&[(TableOptions::LAKE, "true")]);
    create(&mut cluster, "20260307").unwrap();
    let bucket = BucketId { table, partition: cluster.tables[&table].partitions["20260307"], bucket: 0 };
    Arc::make_mut(&mut cluster.buckets[&bucket]).state.snapshots.push(SnapshotRef { id: 5, ..Default::default() });
    alter(&mut cluster, TableOptions::LAKE, "false");
    alter(&mut cluster, TableOptions::LAKE, "true");
    let now_ms = NOW_MS + 4 * DAY_MS;
    cluster
        .apply(Command::DropPartitionFromLake { path: path(), name: "20260307".into(), if_exists: false, now_ms })
        .unwrap();
    let due = |cluster: &ClusterState, later_ms| cluster.due_discards(now_ms + later_ms, DAY_MS).len();
    assert_eq!([DAY_MS - 1, DAY_MS].map(|later_ms| due(&cluster, later_ms)), [0, 1]);
    cluster
        .apply(Command::LeaseSnapshots { lease: "reader".into(), expires_ms: i64::MAX, snapshots: vec![(bucket, 5)] })
        .unwrap();
    assert_eq!(due(&cluster, DAY_MS), 0);
}

#[test]
fn purging_a_restore_spares_the_dropped_table_of_that_name() {
    let (mut cluster, _) = cluster(&[]);
    let (descriptor, copy) = (cluster.table(&path()).unwrap().table.descriptor.clone(), || "copy".parse().unwrap());
    for command in [
        Command::CreateTable { path: copy(), descriptor, if_not_exists: false, now_ms: NOW_MS },
        Command::DropTable { path: copy(), if_exists: false, now_ms: NOW_MS },
        Command::BeginRestoration { source: path(), at_ms: NOW_MS, new_path: copy(), now_ms: NOW_MS },
        Command::PurgeTable { path: copy(), if_exists: false },
    ] {
        cluster.apply(command).unwrap();
    }
    assert_eq!((cluster.trash.len(), cluster.restorations.len()), (1, 0));
}

#[test]
fn after_a_restore_no_partition_is_made_until_the_servers_have_shown_theirs() {
    let mut cluster = cluster(&[]).0.restored(1, false, Default::default());
    assert_eq!(create(&mut cluster, "20260309").unwrap_err().code, ErrorCode::Unavailable);
    cluster.apply(Command::NoteHeard(1)).unwrap();
    create(&mut cluster, "20260309").unwrap();
}
