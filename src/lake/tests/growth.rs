//! What must not grow with the number of commits or the amount of data.

use super::*;
use crate::model::TieringEpoch;

#[tokio::test]
async fn files_and_requests_stay_flat_and_a_large_bucket_is_not_rewritten() {
    let (fixture, table) = (Fixture::new(), notes());
    let (lake, requests) = fixture.watched_lake(1 << 30, 64 << 20);
    let mut committer = lake.committer(table.clone(), TieringEpoch(1)).await.unwrap();
    let noise = |id: i64| format!("{:032x}", (id as u128 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835));
    let bulk: Vec<_> = (0..20_000).map(|id| Row::new(&table, &[id.into(), noise(id).into()])).collect();
    round(&mut committer, &bulk, 0).await;
    let large = fixture.files("bucket-0/");

    let mut periods = Vec::new();
    for period in 0..3 {
        let mut most_files = 0;
        for step in 0..90 {
            let row = note(step, &period.to_string());
            let snapshot = round(&mut committer, std::slice::from_ref(&row), 1).await;
            assert_eq!(row.look_up(&lake, &table, snapshot).await.unwrap(), Some(row.value));
            most_files = most_files.max(fixture.files("").len());
        }
        periods.push((most_files, requests.take_count(""), lake.cache_bytes()));
    }
    let (first, last) = (periods[0], periods[2]);
    assert!(last.0 <= first.0 + 2 && last.0 < 40, "{periods:?}");
    assert!(last.1 <= first.1 * 21 / 20 && last.2 <= first.2 * 21 / 20, "{periods:?}");
    assert!(fixture.files("bucket-0/").contains(&large[0]));
}

#[tokio::test]
async fn a_lake_with_many_snapshots_is_committed_to_expired_and_read_without_listing_them() {
    let fixture = Fixture::new();
    let (mut lake, requests) = fixture.watched_lake(1 << 30, 1 << 20);
    lake.retention.snapshots = 110;
    round(&mut lake.committer(notes(), TieringEpoch(1)).await.unwrap(), &[], 0).await;
    for end in 1..=120 {
        if end == 105 {
            requests.take_count("");
        }
        let snapshot = round(&mut lake.committer(notes(), TieringEpoch(1)).await.unwrap(), &[], end).await;
        lake.partitions(&notes(), snapshot).await.unwrap();
    }
    assert_eq!(fixture.files("snapshot/snapshot-").len(), 110);
    let store = lake.site.store(notes());
    for known in [12, 13, 58, 120] {
        assert_eq!(crate::lake::snapshots::latest(&store, Some(known)).await.unwrap().unwrap().id(), 121);
    }
    let made = std::mem::take(&mut requests.0.lock().made);
    assert_eq!(made.iter().find(|request| request.starts_with("list") && *request != "list schema/"), None);

    // An idle table's last snapshot stays that of the epoch before.
    for listings in [1, 0, 0] {
        assert_eq!(lake.committer(notes(), TieringEpoch(2)).await.unwrap().position().snapshot, 121);
        assert_eq!(requests.take_count("list snapshot/"), listings);
    }

    // The hint is ahead after a crash, and behind after a pause.
    for (end, hint) in [(121, "13"), (122, "2"), (123, "garbled")] {
        std::fs::write(fixture.table_dir().join("snapshot/EARLIEST"), hint).unwrap();
        round(&mut lake.committer(notes(), TieringEpoch(2)).await.unwrap(), &[], end).await;
        assert_eq!(fixture.files("snapshot/snapshot-").len(), 110);
    }
}

#[tokio::test]
async fn snapshots_stay_for_their_grace() {
    let fixture = Fixture::new();
    let mut lake = fixture.lake();
    lake.retention.grace = Retention::DEFAULT.grace;
    let mut committer = lake.committer(notes(), TieringEpoch(1)).await.unwrap();
    for end in 1..=6 {
        round(&mut committer, &[], end).await;
    }
    assert_eq!(fixture.files("snapshot/").len(), 6);
}

#[tokio::test]
async fn a_commit_larger_than_memory_is_uploaded_as_it_goes() {
    let fixture = Fixture::new();
    let (lake, requests) = fixture.watched_lake(1 << 30, 64 << 10);
    let mut committer = lake.committer(notes(), TieringEpoch(1)).await.unwrap();
    let (table, text) = (notes(), |id: i64| id.to_string());
    let rows: Vec<_> = (0..6000).map(|id| Row::new(&table, &[(id % 1000).into(), text(id).into()])).collect();
    committer.write("", 0, &rows.iter().map(|row| (false, &row.encoded[..])).collect::<Vec<_>>()).await.unwrap();
    assert!(requests.take_count("upload") > 20);
    let snapshot = round(&mut committer, &[], 1).await;
    for row in rows[5000..].iter().step_by(37) {
        assert_eq!(row.look_up(&lake, &table, snapshot).await.unwrap().as_ref(), Some(&row.value));
    }
    assert_eq!(requests.take_count("upload"), 2, "the last rows, and one file for them all");
}
