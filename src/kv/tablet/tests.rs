use std::collections::BTreeMap;
use std::time::Duration;

use rand::prelude::*;

use super::*;
use crate::record::{ChangeBatchBuilder, Op};
use crate::runtime::MemoryBudget;

const AMPLE: Duration = Duration::from_secs(60);

fn tablets(budget: &MemoryBudget) -> Home {
    instance::Tablets::new(Engine::new(budget), 100).home(1)
}

/// An empty row deletes.
fn put<K: AsRef<[u8]>, R: AsRef<[u8]>>(
    tablet: &mut Tablet,
    rows: impl IntoIterator<Item = (K, R)>,
) -> Result<(), Fault> {
    let mut changes = ChangeBatchBuilder::with_capacity(0);
    for (key, row) in rows {
        changes.push(if row.as_ref().is_empty() { Op::Delete } else { Op::Insert }, key.as_ref(), row.as_ref());
    }
    let batch = changes.finish(1, tablet.applied().offset, Default::default(), 0, None);
    tablet.apply_patiently(&Edits::of(tablet.applied(), tabletd_core::rows::Stamp::None, [&batch])?)
}

fn cached(tablet: &Tablet, key: &[u8]) -> Option<Vec<u8>> {
    let mut found = None;
    let visit = |_, value: &[u8]| {
        found = Some(value.to_vec());
        Ok(())
    };
    assert_eq!(tablet.visit_cached(&[key], visit).unwrap().is_empty(), found.is_some());
    found
}

fn values(reader: &TabletReader, keys: &[Bytes]) -> Vec<Bytes> {
    reader.values(keys, usize::MAX, &mut MemoryBudget::new(64 << 20).reads.charge(0)).unwrap()
}

/// As a leader reads: from the caches, or else from the disk.
fn read(tablet: &mut Tablet, key: &[u8]) -> Vec<u8> {
    cached(tablet, key).unwrap_or_else(|| {
        let keys = [Bytes::copy_from_slice(key)];
        let values = values(&tablet.reader(), &keys);
        tablet.remember(&keys, &values);
        values[0].to_vec()
    })
}

#[tokio::test]
async fn rows_that_are_only_on_disk_are_unknown_until_a_job_has_read_them() {
    let root = tempfile::tempdir().unwrap();
    let open = || Tablet::open(&tablets(&MemoryBudget::new(64 << 20)), root.path()).unwrap();
    let mut tablet = open();
    put(&mut tablet, (0..200).map(|key| ([key], [key; 500]))).unwrap();
    tablet.close(Instant::now() + AMPLE).unwrap();

    let mut tablet = open();
    let known = |tablet: &Tablet| {
        let rows = (0..200).filter_map(|key| Some((key, cached(tablet, &[key])?)));
        rows.inspect(|(key, value)| assert_eq!(value[2..], [*key; 500])).count()
    };
    assert_eq!([known(&tablet), known(&tablet)], [0, 0], "asking reads nothing from the disk");
    assert_eq!(read(&mut tablet, &[100])[2], 100);
    assert!((1..20).contains(&known(&tablet)), "at most one block is cached");
    (0..200).for_each(|key| assert_eq!(read(&mut tablet, &[key])[2], key));
    assert_eq!(known(&tablet), 200);
}

#[tokio::test]
async fn closing_flushes_only_if_there_is_time_and_says_how_far_the_files_reach() {
    let (shared, root) = (tablets(&MemoryBudget::new(64 << 20)), tempfile::tempdir().unwrap());
    for (patience, reached) in [(AMPLE, 1), (Duration::ZERO, 1), (AMPLE, 2)] {
        let mut tablet = Tablet::open(&shared, root.path()).unwrap();
        let key = tablet.applied().offset.to_le_bytes();
        put(&mut tablet, [(key, b"row")]).unwrap();
        assert_eq!(tablet.close(Instant::now() + patience), Ok(reached));
        assert_eq!(shared.tablets.engine.room.used_bytes(), 0);
        let reopened = Tablet::open_read_only(&shared.tablets.engine, root.path()).unwrap();
        assert_eq!((reopened.applied().offset, reopened.reader().count_by_scanning()), (reached, Ok(reached)));
    }
}

#[tokio::test]
async fn a_tablet_that_dozes_keeps_its_rows_and_notices_if_its_files_go() {
    let (shared, root) = (tablets(&MemoryBudget::new(64 << 20)), tempfile::tempdir().unwrap());
    let mut tablet = Tablet::blank(&shared, root.path()).unwrap();
    assert!(tablet.reader().page(&[], &[], 10, 100).unwrap().values.is_empty() && shared.tablets.awake_count() == 0);
    for key in 0..3 {
        put(&mut tablet, [([key], [key; 5000])]).unwrap();
        let in_use = tablet.instance.if_awake();
        assert!(!tablet.instance.doze(Duration::ZERO));
        drop(in_use);
        assert!(!tablet.instance.doze(AMPLE) && tablet.instance.doze(Duration::ZERO));
        assert_eq!(tablet.reader().flushed_offset(), Ok(u64::from(key) + 1));
    }
    assert_eq!([0, 1, 2].map(|key| read(&mut tablet, &[key])[2]), [0, 1, 2]);
    assert!(tablet.instance.doze(Duration::ZERO));
    std::fs::remove_file(root.path().join("CURRENT")).unwrap();
    assert_eq!(tablet.reader().count_by_scanning().unwrap_err().kind, tabletd_core::FaultKind::RowsCorrupt);
}

#[tokio::test]
async fn a_spill_that_fails_loses_no_row_and_fails_the_next_write() {
    let (shared, root) = (tablets(&MemoryBudget::new(64 << 20)), tempfile::tempdir().unwrap());
    Tablet::open(&shared, root.path()).unwrap().close(Instant::now() + AMPLE).unwrap();
    let mut read_only = Tablet::open_read_only(&shared.tablets.engine, root.path()).unwrap();
    put(&mut read_only, [(b"key", [1])]).unwrap();
    read_only.remember(&["key".into()], &[vec![1, 0, 1].into()]);
    assert!(read_only.reader().start_flush().is_err());
    assert!(put(&mut read_only, [(b"key", [2])]).unwrap_err().is_grave());
    assert_eq!(read(&mut read_only, b"key")[2], 1);
    assert_eq!(read_only.reader().page(&[], &[], 10, 100).unwrap().values, [&[1, 0, 1][..]]);
}

#[tokio::test]
async fn large_rows_are_known_of_after_a_restart() {
    let (shared, root) = (tablets(&MemoryBudget::new(64 << 20)), tempfile::tempdir().unwrap());
    for (size_bytes, had_large) in [(100, false), (LARGE_ROW_BYTES, false), (100, true), (100, true)] {
        let mut tablet = Tablet::open(&shared, root.path()).unwrap();
        assert_eq!(tablet.instance.wake().unwrap().has_large_rows(), had_large);
        put(&mut tablet, [(size_bytes.to_le_bytes(), vec![1; size_bytes])]).unwrap();
        tablet.close(Instant::now() + AMPLE).unwrap();
    }
}

/// With spills on other threads all the while.
#[tokio::test(flavor = "multi_thread")]
async fn lookups_scans_and_checkpoints_match_a_map_wherever_the_rows_are() {
    let budget = MemoryBudget { row_cache_bytes: 16 << 10, memtable_bytes: 256 << 10, ..MemoryBudget::new(64 << 20) };
    let (shared, root, mut random) = (tablets(&budget), tempfile::tempdir().unwrap(), StdRng::seed_from_u64(1));
    let (mut tablet, mut model) = (Tablet::open(&shared, &root.path().join("rows")).unwrap(), BTreeMap::new());
    // Some are told apart only by a trailing zero, or after their first sixteen bytes.
    let key = |random: &mut StdRng| {
        let [first, last] = [random.random_range(0..4), random.random_range(0..8)];
        [vec![first; *[1, 2, 16, 20].choose(random).unwrap()], vec![last; random.random_range(0..2)]].concat()
    };
    for round in 0..1000 {
        let row = |random: &mut StdRng| vec![random.random(); *[0, 1, 40, 90, 5000].choose(random).unwrap()];
        let (rows, since) = ([(); 3].map(|()| (key(&mut random), row(&mut random))), tablet.applied().offset);
        put(&mut tablet, rows.clone()).unwrap();
        assert!(tablet.may_have_changed(&[rows[0].0.clone().into()], since));
        model.extend(rows.map(|(key, row)| (key, [&[1, 0], &row[..]].concat())));
        model.retain(|_, value| value.len() > 2);

        let (sought, after) = (key(&mut random), key(&mut random));
        assert_eq!(read(&mut tablet, &sought), model.get(&sought).cloned().unwrap_or_default());
        let scan = |reader: TabletReader, prefix: &[u8], after: &[u8]| {
            let found = reader.entries(prefix, after, usize::MAX).unwrap();
            let wanted = model.iter().filter(|(key, _)| key.starts_with(prefix) && &key[..] > after);
            assert!(found.iter().map(|(key, value)| (&key[..], &value[..])).eq(wanted.map(|(k, v)| (&k[..], &v[..]))));
        };
        if round % 20 == 0 {
            scan(tablet.reader(), &sought[..random.random_range(0..2)], &after);
        }
        if round % 200 == 0 {
            let dir = root.path().join(round.to_string());
            tablet.reader().checkpoint(&dir).unwrap();
            let copy = Tablet::open_read_only(&shared.tablets.engine, &dir).unwrap();
            assert_eq!(copy.applied(), tablet.applied());
            scan(copy.reader(), &[], &[]);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_never_sees_half_of_a_write() {
    let budget = MemoryBudget { memtable_bytes: 256 << 10, ..MemoryBudget::new(64 << 20) };
    let (shared, root) = (tablets(&budget), tempfile::tempdir().unwrap());
    let mut tablet = Tablet::open(&shared, root.path()).unwrap();
    // Each write sets the first key and one of the others, so the first always has the highest number of all.
    let write = move |tablet: &mut Tablet, number: u32| {
        let row = [&number.to_be_bytes()[..], &[0; 1000]].concat();
        put(tablet, [([0], &row), ([1 + (number % 50) as u8], &row)]).unwrap();
    };
    (0..50).for_each(|number| write(&mut tablet, number));
    let (reader, keys) = (tablet.reader(), Vec::from_iter((0..=50).map(|key| Bytes::from(vec![key]))));
    let writes = tokio::task::spawn_blocking(move || (50..3000).for_each(|number| write(&mut tablet, number)));
    while !writes.is_finished() {
        for found in [values(&reader, &keys), reader.page(&[], &[], 100, usize::MAX).unwrap().values] {
            let mut numbers =
                Vec::from_iter(found.iter().map(|value| u32::from_be_bytes(value[2..6].try_into().unwrap())));
            let newest = numbers.remove(0);
            numbers.sort();
            assert_eq!(numbers, Vec::from_iter(newest - 49..=newest));
        }
    }
    writes.await.unwrap();
}

#[tokio::test]
async fn a_large_write_that_comes_during_a_spill_is_spilled_without_another_write() {
    let budget = MemoryBudget { memtable_bytes: 256 << 10, ..MemoryBudget::new(64 << 20) };
    let (shared, root) = (tablets(&budget), tempfile::tempdir().unwrap());
    let mut tablet = Tablet::open(&shared, root.path()).unwrap();
    // On this runtime, the first one's spill begins only after both.
    [1, 2].into_iter().for_each(|key| put(&mut tablet, [([key], vec![key; 200_000])]).unwrap());
    let spilled = async {
        while shared.tablets.engine.room.used_bytes() > 0 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    tokio::time::timeout(AMPLE, spilled).await.unwrap();
    assert_eq!([1, 2].map(|key| read(&mut tablet, &[key])[2]), [1, 2]);
}

#[tokio::test]
async fn a_large_row_is_charged_until_it_has_been_flushed() {
    let (budget, root) = (MemoryBudget::new(256 << 20), tempfile::tempdir().unwrap());
    let mut tablet = Tablet::open(&tablets(&budget), root.path()).unwrap();
    put(&mut tablet, [([1], vec![1; 8 << 20])]).unwrap();
    assert!(budget.writes.used_bytes() >= 40 << 20);
    let given_back = async {
        while budget.writes.used_bytes() > 0 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    tokio::time::timeout(AMPLE, given_back).await.unwrap();
    assert_eq!(tablet.reader().flushed_offset(), Ok(1));
}

#[tokio::test]
async fn a_read_that_was_queued_before_a_close_is_refused_and_lets_it_end() {
    let (budget, root) = (MemoryBudget::new(64 << 20), tempfile::tempdir().unwrap());
    let tablet = Tablet::open(&tablets(&budget), root.path()).unwrap();
    let (reader, (answer, answered)) = (tablet.reader(), std::sync::mpsc::channel());
    let ready = reader.ready().await.unwrap();
    let closing = std::thread::spawn(|| tablet.close(Instant::now()));
    std::thread::spawn(move || {
        let _ready = ready;
        while reader.0.peek().is_ok() {
            std::thread::yield_now();
        }
        answer.send(reader.values(&[Bytes::from("key")], usize::MAX, &mut budget.reads.charge(0)))
    });
    let refusal = answered.recv_timeout(AMPLE).expect("the read and the close wait for each other").unwrap_err();
    assert_eq!(refusal.cause.code, crate::model::ErrorCode::NotLeaderOrFollower);
    assert_eq!(closing.join().unwrap(), Ok(0));
}
