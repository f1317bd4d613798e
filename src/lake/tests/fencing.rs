use super::*;
use crate::model::ErrorCode;
use crate::model::TieringEpoch;

/// Starts a commit of `note(1, "stale")` and holds it just before the request that starts with `before`.
async fn pause_commit(
    fixture: &Fixture,
    before: &'static str,
) -> (oneshot::Sender<()>, tokio::task::JoinHandle<Result<u64>>, Requests) {
    let (lake, requests) = fixture.watched_lake(0, 1 << 20);
    let mut committer = lake.committer(notes(), TieringEpoch(1)).await.unwrap();
    note(1, "stale").write(&mut committer, false).await;
    let held = requests.hold_next(before);
    let commit = tokio::spawn(async move { Ok(committer.commit(offsets(999), BTreeMap::new()).await?.snapshot) });
    (held.await.unwrap(), commit, requests)
}

async fn commit_times(fixture: &Fixture, epoch: u64, times: u64) -> Committer {
    let mut committer = fixture.lake().committer(notes(), TieringEpoch(epoch)).await.unwrap();
    for end in 1..=times {
        round(&mut committer, &[note(1, "fresh")], end).await;
    }
    committer
}

async fn assert_fresh(fixture: &Fixture, committer: &Committer) {
    let lake = fixture.lake();
    assert_eq!(lake.committer(notes(), TieringEpoch(9)).await.unwrap().position(), committer.position());
    let (store, head) = (lake.site.store(notes()), committer.position().snapshot);
    for known in 1..=head + 1 {
        assert_eq!(crate::lake::snapshots::latest(&store, Some(known)).await.unwrap().unwrap().id() as u64, head);
    }
    assert_eq!(note(1, "").look_up(&lake, &notes(), 0).await.unwrap(), Some(note(1, "fresh").value));
    assert_eq!(model::read_with_paimon(fixture, &notes()).await, [note(1, "fresh").encoded]);
}

#[tokio::test]
async fn a_paused_committer_is_fenced_even_if_its_snapshot_number_has_expired() {
    for before in ["upload", "create snapshot"] {
        for (earlier, meanwhile) in [(0, 1), (2, 1), (0, 8), (2, 8), (2, 3)] {
            let fixture = Fixture::new();
            commit_times(&fixture, 1, earlier).await;
            let (release, commit, _) = pause_commit(&fixture, before).await;
            let successor = commit_times(&fixture, 2, meanwhile).await;
            let contents = || {
                let read = |file: String| (std::fs::read(fixture.table_dir().join(&file)).unwrap(), file);
                fixture.files("snapshot/").into_iter().map(read).collect::<Vec<_>>()
            };
            let snapshots = contents();
            drop(release);
            assert_eq!(commit.await.unwrap().unwrap_err().code, ErrorCode::FencedLeaderEpoch);
            assert_eq!(contents(), snapshots);
            assert_fresh(&fixture, &successor).await;
        }
    }
}

#[tokio::test]
async fn an_older_epoch_cannot_start_and_a_lost_race_is_retried_from_the_new_position() {
    let fixture = Fixture::new();
    let mut newer = fixture.lake().committer(notes(), TieringEpoch(2)).await.unwrap();
    commit_times(&fixture, 1, 1).await;
    assert_eq!(newer.commit(offsets(5), BTreeMap::new()).await.unwrap_err().code, ErrorCode::Storage);
    let mut newer = fixture.lake().committer(notes(), TieringEpoch(2)).await.unwrap();
    assert_eq!(newer.position().offsets, offsets(1));
    assert_eq!(round(&mut newer, &[], 5).await, 2);
    let refused = fixture.lake().committer(notes(), TieringEpoch(1)).await.err().unwrap();
    assert_eq!(refused.code, ErrorCode::FencedLeaderEpoch);
    assert_fresh(&fixture, &newer).await;
}

#[tokio::test]
async fn a_new_epoch_that_knows_an_old_snapshot_does_not_commit_into_a_gap() {
    let fixture = Fixture::new();
    let lake = fixture.lake();
    let mut committer = lake.committer(notes(), TieringEpoch(1)).await.unwrap();
    for end in 1..=6 {
        if end == 3 {
            committer = lake.committer(notes(), TieringEpoch(1)).await.unwrap();
        }
        committer.commit(offsets(end), BTreeMap::new()).await.unwrap();
    }
    std::fs::remove_file(fixture.table_dir().join("snapshot/snapshot-3")).unwrap();
    assert_eq!(lake.committer(notes(), TieringEpoch(2)).await.unwrap().position().snapshot, 6);
}

#[tokio::test]
async fn a_stray_snapshot_left_by_a_crash_misleads_nobody_and_is_removed() {
    let fixture = Fixture::new();
    commit_times(&fixture, 1, 2).await;
    let (release, commit, requests) = pause_commit(&fixture, "create snapshot").await;
    let successor = commit_times(&fixture, 2, 8).await;
    let held = requests.hold_next("delete snapshot/snapshot-3");
    drop(release);
    let _never_released = held.await.unwrap();
    commit.abort();
    assert!(fixture.files("snapshot/").contains(&"snapshot/snapshot-3".into()));
    assert_fresh(&fixture, &successor).await;

    let successor = commit_times(&fixture, 3, 1).await;
    assert_eq!(fixture.files("snapshot/snapshot-").len(), 3);
    assert_fresh(&fixture, &successor).await;
}

#[tokio::test]
async fn a_crash_between_upload_and_commit_leaves_orphans_that_are_swept() {
    let fixture = Fixture::new();
    let first = commit_times(&fixture, 1, 2).await;
    let before = fixture.files("");
    let (_never_released, commit, _) = pause_commit(&fixture, "create snapshot").await;
    commit.abort();
    let orphans: Vec<_> = fixture.files("").into_iter().filter(|file| !before.contains(file)).collect();
    assert_eq!(orphans.len(), 4, "a data file, a manifest and two lists");
    assert_fresh(&fixture, &first).await;

    let successor = commit_times(&fixture, 2, 4).await;
    assert!(fixture.files("").iter().all(|file| !orphans.contains(file)));
    assert_fresh(&fixture, &successor).await;
}

#[tokio::test]
async fn a_replaced_committer_that_resumes_expiry_deletes_nothing_in_use() {
    for before in ["download", "replace snapshot/EARLIEST", "delete"] {
        let fixture = Fixture::new();
        let (lake, requests) = fixture.watched_lake(0, 1 << 20);
        let mut committer = lake.committer(notes(), TieringEpoch(1)).await.unwrap();
        for end in 1..=5 {
            note(1, "stale").write(&mut committer, false).await;
            committer.commit(offsets(end), BTreeMap::new()).await.unwrap();
        }
        let held = requests.hold_next(before);
        let tidy = tokio::spawn(async move { committer.tidy().await.map(drop) });
        let release = held.await.unwrap();
        let successor = commit_times(&fixture, 2, 8).await;
        drop(release);
        let _either_outcome = tidy.await.unwrap();
        assert_fresh(&fixture, &successor).await;
    }
}
