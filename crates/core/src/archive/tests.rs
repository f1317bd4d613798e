use super::*;
use crate::model::{Lifecycle, SnapshotRef};
use crate::record::ChangeBatchBuilder;

/// Its time is its end.
fn span(offsets: Range<Offset>, epoch: u64, era: u64) -> Span {
    let (epoch, era) = (LeaderEpoch(epoch), LeaderEpoch(era));
    Span { start: offsets.start, end: offsets.end, epoch, era, last_time_ms: offsets.end as i64 }
}

/// Epoch 1 wrote offsets 0 to 14, and epoch 7, after a forced election, 15 to 29.
fn forked() -> (Vec<Span>, Archive, LogSummary) {
    let mut summary = LogSummary::default();
    for offset in 0..30 {
        let epoch = LeaderEpoch(if offset < 15 { 1 } else { 7 });
        summary.record(&ChangeBatchBuilder::with_capacity(0).finish(1, offset, epoch, offset as i64 + 1, None).header);
    }
    let segments = vec![
        span(0..8, 1, 0),
        span(0..10, 1, 0),
        span(10..20, 1, 0),
        span(15..25, 7, 7),
        span(20..40, 2, 0),
        span(25..30, 7, 7),
        span(30..35, 7, 7),
    ];
    (segments, Archive { end: 30, last_epoch: LeaderEpoch(7), era: LeaderEpoch(7), ..Archive::default() }, summary)
}

#[test]
fn a_reader_gets_only_its_own_history() {
    let (segments, _, summary) = forked();
    let find = |from| ArchiveRead { from, end: 30, epochs: summary.epochs.clone() }.find(&segments);
    assert_eq!([3, 12, 17, 22, 27].map(find), [(1, 10), (2, 15), (3, 25), (3, 25), (5, 30)].map(Some));
    assert_eq!((whole_from(&segments, &summary), whole_from(&segments[3..], &summary)), (0, 15));
}

#[test]
fn repeats_other_histories_and_expired_segments_are_garbage_and_uncommitted_ones_are_not() {
    let (segments, archive, summary) = forked();
    let garbage = |kept_from| {
        Vec::from_iter(
            (0..segments.len()).filter(|place| is_garbage(*place, &segments, (&archive, &summary), kept_from)),
        )
    };
    assert_eq!([garbage(0), garbage(16), garbage(30)], [vec![0, 4], vec![0, 1, 2, 4], vec![0, 1, 2, 3, 4]]);
}

#[test]
fn the_log_is_kept_from_a_snapshot_that_is_older_than_the_cutoff() {
    let (segments, _, summary) = forked();
    let snapshots = [5, 12, 28].map(|offset| SnapshotRef { offset, ..SnapshotRef::default() });
    let start = |time_ms, needed_from, snapshots| {
        Cutoff { time_ms, needed_from, known_start: 0, snapshots }.start(&segments, &summary).0
    };
    assert_eq!([start(22, 30, None), start(22, 9, None), start(99, 30, None), start(1, 30, None)], [15, 9, 30, 0]);
    assert_eq!([start(22, 30, Some(&snapshots)), start(22, 30, Some(&snapshots[2..]))], [12, 0]);
}

#[test]
fn a_recovery_follows_the_newest_era_until_the_first_hole() {
    let (segments, archive, _) = forked();
    let pieces = [span(50..60, 7, 7), span(38..45, 7, 7), span(30..40, 7, 7), span(40..70, 2, 0)];
    let plan = |forced_epoch| {
        let lifecycle = Lifecycle { archive: Some(archive), ..Lifecycle::default() };
        let order = BucketState { forced_epoch: Some(LeaderEpoch(forced_epoch)), lifecycle, ..BucketState::default() };
        let Recovery { base, pieces, .. } = Recovery::plan(&order, &segments, &pieces);
        (base, pieces)
    };
    assert_eq!([plan(0), plan(7)], [(Some(6), vec![2, 1]), (Some(6), vec![2, 1])]);
    assert_eq!(plan(9), (Some(5), vec![]), "that election has given up what the archive lacked");
}

#[test]
fn a_missing_segment_is_a_hole_and_those_before_it_stay_until_they_expire() {
    let (mut segments, archive, summary) = forked();
    assert_eq!(holes(&segments, &summary, 0), []);
    segments.remove(3);
    assert_eq!(holes(&segments, &summary, 0), [Range { start: 15, end: 25 }]);
    let start =
        |time_ms| Cutoff { time_ms, needed_from: 30, known_start: 0, snapshots: None }.start(&segments, &summary).0;
    assert_eq!([start(1), start(12), start(22)], [0, 10, 25]);
    let recovery = Recovery { era: archive.era, base: None, pieces: Vec::new() };
    assert_eq!(recovery.archive(archive, &segments, &summary).start, 0);
}
