use super::*;
use crate::model::ErrorCode;
use crate::model::TieringEpoch;

fn daily() -> Arc<Table> {
    define("day INT, id BIGINT", &["day", "id"], &["day"], &[], 1)
}

fn day(day: i32, id: i64) -> Row {
    Row::new(&daily(), &[day.into(), id.into()])
}

#[tokio::test]
async fn warm_reads_make_no_requests_and_stay_warm_across_commits() {
    let (fixture, table) = (Fixture::new(), daily());
    let (lake, requests) = fixture.watched_lake(1 << 30, 1 << 20);
    assert_eq!(day(1, 1).look_up(&lake, &table, 0).await.unwrap(), None);
    requests.take_count("");
    assert_eq!(day(1, 1).look_up(&lake, &table, 0).await.unwrap(), None);
    assert_eq!(requests.take_count(""), 0, "a missing table is remembered");

    let mut committer = fixture.lake().committer(table.clone(), TieringEpoch(1)).await.unwrap();
    round(&mut committer, &[day(1, 1)], 1).await;
    assert!(day(1, 1).look_up(&lake, &table, 1).await.unwrap().is_some());
    requests.take_count("");
    assert!(day(1, 1).look_up(&lake, &table, 1).await.unwrap().is_some());
    assert_eq!(day(2, 1).look_up(&lake, &table, 1).await.unwrap(), None);
    assert_eq!(requests.take_count(""), 0);

    round(&mut committer, &[day(2, 1)], 2).await;
    assert!(day(1, 1).look_up(&lake, &table, 2).await.unwrap().is_some());
    assert_eq!(requests.take_count("download"), 0);
    assert!(lake.cache_bytes() > 0);
    lake.forget(table.id);
    assert_eq!(lake.cache_bytes(), 0);
}

#[tokio::test]
async fn misses_share_a_load_that_outlives_a_cancelled_caller() {
    let fixture = Fixture::new();
    round(&mut fixture.lake().committer(notes(), TieringEpoch(1)).await.unwrap(), &[note(1, "a")], 1).await;
    let (lake, requests) = fixture.watched_lake(1 << 30, 1 << 20);
    let (lake, held) = (Arc::new(lake), requests.hold_next("download"));
    let look_up = |lake: Arc<Lake>| tokio::spawn(async move { note(1, "").look_up(&lake, &notes(), 1).await });
    let first = look_up(lake.clone());
    let release = held.await.unwrap();
    let others: Vec<_> = (0..5).map(|_| look_up(lake.clone())).collect();
    tokio::task::yield_now().await;
    first.abort();
    drop(release);
    for other in others {
        assert_eq!(other.await.unwrap().unwrap(), Some(note(1, "a").value));
    }
    assert_eq!(requests.take_count("download"), 1);
}

#[tokio::test]
async fn a_read_moves_on_from_an_expired_snapshot() {
    let (fixture, table) = (Fixture::new(), notes());
    let (lake, mut committer) = (fixture.lake(), fixture.lake().committer(notes(), TieringEpoch(1)).await.unwrap());
    round(&mut committer, &[note(1, "old")], 1).await;
    lake.partitions(&table, 1).await.unwrap();
    for end in 2..=8 {
        round(&mut committer, &[note(1, "new")], end).await;
    }
    assert_eq!(note(1, "").look_up(&lake, &table, 1).await.unwrap(), Some(note(1, "new").value));
}

#[tokio::test]
async fn a_missing_or_damaged_lake_is_an_error_until_it_is_back() {
    let (fixture, table) = (Fixture::new(), notes());
    round(&mut fixture.lake().committer(notes(), TieringEpoch(1)).await.unwrap(), &[note(1, "a")], 1).await;
    let code = async |lake: &Lake, at_least| note(1, "").look_up(lake, &table, at_least).await.unwrap_err().code;
    assert_eq!(code(&fixture.lake(), 2).await, ErrorCode::Storage);
    for file in ["bucket-0/", "manifest/", "snapshot/"].into_iter().flat_map(|prefix| fixture.files(prefix)) {
        let (lake, path) = (fixture.lake(), fixture.table_dir().join(file));
        let contents = std::fs::read(&path).unwrap();
        std::fs::write(&path, &contents[..contents.len() - 1]).unwrap();
        assert_eq!(code(&lake, 1).await, ErrorCode::Storage);
        std::fs::remove_file(&path).unwrap();
        assert_eq!(code(&lake, 1).await, ErrorCode::Storage);
        std::fs::write(&path, contents).unwrap();
        assert!(note(1, "").look_up(&lake, &table, 1).await.unwrap().is_some());
    }
}

#[tokio::test]
async fn the_least_recently_used_file_is_evicted_from_disk() {
    let (fixture, table) = (Fixture::new(), daily());
    let writer = fixture.lake();
    let rows: Vec<_> = (1..=9).map(|number| day(number, 1)).collect();
    round(&mut writer.committer(table.clone(), TieringEpoch(1)).await.unwrap(), &rows, 1).await;
    rows[0].look_up(&writer, &table, 1).await.unwrap();
    let limit = writer.cache_bytes() * 5 / 2;
    let (lake, requests) = fixture.watched_lake(limit, 1 << 20);
    for row in &rows[1..] {
        for row in [&rows[0], row] {
            assert!(row.look_up(&lake, &table, 1).await.unwrap().is_some());
        }
    }
    assert_eq!(requests.take_count("download"), 9);
    assert!(lake.cache_bytes() <= limit);
    let on_disk = || crate::runtime::files::list(&lake.site.local.join("rows")).unwrap();
    // Two files are cached. RocksDB keeps one that was evicted during a read until the next eviction.
    let freed = async {
        while on_disk().iter().filter(|name| name.ends_with(".sst")).count() > 4 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), freed).await.unwrap();
}

#[tokio::test]
async fn every_call_can_move_between_threads() {
    let fixture = Fixture::new();
    let calls = async move {
        let (lake, table) = (fixture.lake(), notes());
        round(&mut lake.committer(table.clone(), TieringEpoch(1)).await.unwrap(), &[note(1, "a")], 1).await;
        assert!(lake.partitions(&table, 1).await.unwrap().is_empty());
        lake.page(Slice { table: &table, at_least: 1, partition: "", bucket: 0 }, &[], &[], 1, 1).await
    };
    assert_eq!(tokio::spawn(calls).await.unwrap().unwrap(), [(note(1, "a").key, note(1, "a").value)]);
}

/// Even ids on both sides of zero, in about eight row groups.
fn large_notes() -> Vec<Row> {
    (-2000..2000).map(|id| note(2 * id, &format!("{id:2000}"))).collect()
}

#[tokio::test]
async fn a_large_file_is_read_by_row_group_until_that_has_cost_as_much_as_copying_it() {
    let (fixture, table, rows) = (Fixture::new(), notes(), large_notes());
    let (writer, _) = fixture.watched_lake(1 << 30, 64 << 20);
    let mut committer = writer.committer(notes(), TieringEpoch(1)).await.unwrap();
    round(&mut committer, &rows, 1).await;
    rows[1].write(&mut committer, true).await;
    round(&mut committer, &[note(-3996, "new")], 2).await;

    let (lake, requests) = fixture.watched_lake(1 << 30, 8 << 20);
    let slice = Slice { table: &table, at_least: 2, partition: "", bucket: 0 };
    let keys = [-4000, -3999, -3998, -3996, -4002, 3998, 4000, -4000].map(|id| note(id, "").key);
    let [first, new, last] = [&rows[0], &note(-3996, "new"), &rows[3999]].map(|row| Some(row.value.clone()));
    let found = lake.get(slice, &[&keys[..], &["malformed".into()]].concat()).await.unwrap();
    assert_eq!(found, [first.clone(), None, None, new, None, last, None, first, None]);
    assert_eq!(requests.take_count("read part"), 3, "the footer, and the first and the last group");

    assert_eq!(lake.get(slice, &[keys[4].clone(), keys[6].clone()]).await.unwrap(), [None, None]);
    assert_eq!(requests.take_count(""), 0, "no group can have a key that is outside the file");

    let (held, small_bytes) = (requests.hold_next("download"), lake.cache_bytes());
    for row in rows[3..].iter().step_by(131) {
        assert_eq!(row.look_up(&lake, &table, 2).await.unwrap(), Some(row.value.clone()));
    }
    assert_eq!(lake.cache_bytes(), small_bytes);
    drop(held.await.unwrap());
    lake.page(slice, &[], &[], 1, 1).await.unwrap();
    assert_eq!(requests.take_count("download"), 1);
    assert_eq!(lake.get(slice, &keys).await.unwrap(), found[..keys.len()]);
    assert_eq!(requests.take_count(""), 0);
}

#[tokio::test]
async fn every_key_is_in_the_row_group_that_is_read_for_it_and_damage_there_is_an_error() {
    let (fixture, table, rows) = (Fixture::new(), notes(), large_notes());
    let (writer, _) = fixture.watched_lake(1 << 30, 64 << 20);
    round(&mut writer.committer(notes(), TieringEpoch(1)).await.unwrap(), &rows, 1).await;
    let slice = Slice { table: &table, at_least: 1, partition: "", bucket: 0 };
    for rows in rows.chunks(1000) {
        let (lake, keys) = (fixture.lake(), Vec::from_iter(rows.iter().map(|row| row.key.clone())));
        let found = lake.get(slice, &keys).await.unwrap();
        assert!(found.into_iter().eq(rows.iter().map(|row| Some(row.value.clone()))) && lake.cache_bytes() == 0);
    }
    let path = fixture.table_dir().join(fixture.files("bucket-0/").remove(0));
    let contents = std::fs::read(&path).unwrap();
    for place in [100, contents.len() - 100] {
        let mut damaged = contents.clone();
        damaged[place] ^= 1;
        std::fs::write(&path, damaged).unwrap();
        let error = rows[0].look_up(&fixture.lake(), &table, 1).await.unwrap_err();
        assert!(error.code == ErrorCode::Storage && error.message.contains("fails its checksum"), "{error}");
    }
}
