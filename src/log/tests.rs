use std::fs;

use super::*;
use crate::model::{ErrorCode, LeaderEpoch, LostOffsets};
use crate::record::{ChangeBatchBuilder, Op, WriterSequence};
use crate::runtime::files;

/// Batch number `n` of writer 7: one record at offset `n`, committed at time `10 * n`.
fn batch(n: u64) -> ChangeBatch {
    let mut builder = ChangeBatchBuilder::with_capacity(0);
    builder.push(Op::Insert, &n.to_le_bytes(), b"a row");
    builder.finish(1, n, LeaderEpoch(n / 10), 10 * n as i64, Some(WriterSequence::new(7, n as i32)))
}

fn roll(log: &mut Log) {
    let segment = log.plan_roll().run().unwrap();
    log.finish_roll(segment);
}

fn append(log: &mut Log, n: u64) {
    if log.is_segment_full() {
        roll(log);
    }
    log.append(&batch(n)).unwrap();
}

const BATCH_BYTES: u64 = 78;

struct Fixture {
    root: tempfile::TempDir,
    segment_bytes: u64,
}

impl Fixture {
    fn new(batches: u64, per_segment: u64) -> Self {
        let fixture = Self { root: tempfile::tempdir().unwrap(), segment_bytes: per_segment * BATCH_BYTES };
        let mut log = fixture.open(0).unwrap();
        (0..batches).for_each(|n| append(&mut log, n));
        assert_eq!(batch(0).bytes.len() as u64, BATCH_BYTES);
        fixture
    }

    fn open(&self, high_watermark: Offset) -> Result<Log> {
        Log::open(&self.root.path().join("log"), self.segment_bytes, high_watermark)
    }

    fn file(&self, base: Offset, extension: &str) -> PathBuf {
        file_path(&self.root.path().join("log"), base, extension)
    }

    fn flip_bit(&self, base: Offset, position: u64) {
        let mut bytes = fs::read(self.file(base, "segment")).unwrap();
        bytes[position as usize] ^= 1;
        fs::write(self.file(base, "segment"), bytes).unwrap();
    }
}

fn offsets(log: &Log, mut from: Offset) -> Result<Vec<Offset>> {
    let mut found = Vec::new();
    while let Some(read) = log.read(from, log.end())? {
        for batch in read.run(200)? {
            found.push(batch.header.base_offset);
            from = batch.header.end_offset();
        }
    }
    Ok(found)
}

fn assert_whole(log: &mut Log, end: Offset) {
    assert_eq!(offsets(log, log.start()).unwrap(), Vec::from_iter(log.start()..end));
    let judge = |sequence| log.summary().writers.judge(WriterSequence::new(7, sequence), false).unwrap();
    assert_eq!((judge(end as i32 - 1), judge(end as i32)), (Some(end - 1..end), None));
    assert_eq!(log.summary().epochs.last(), Some(LeaderEpoch((end - 1) / 10)));
}

#[test]
fn a_tail_cut_at_any_byte_or_zero_filled_loses_only_that_batch() {
    let fixture = Fixture::new(8, 5);
    let whole = fs::read(fixture.file(5, "segment")).unwrap();
    for kept in 2 * BATCH_BYTES as usize..whole.len() {
        for zeros in [0, 4096] {
            fs::write(fixture.file(5, "segment"), [&whole[..kept], &vec![0; zeros]].concat()).unwrap();
            let mut log = fixture.open(7).unwrap();
            assert_whole(&mut log, 7);
            append(&mut log, 7);
            assert_eq!(fs::read(fixture.file(5, "segment")).unwrap(), whole);
        }
    }
}

#[test]
fn lost_indexes_and_summaries_are_rebuilt() {
    let fixture = Fixture::new(16, 5);
    fs::remove_file(fixture.file(0, "index")).unwrap();
    fs::write(fixture.file(5, "index"), "").unwrap();
    fs::write(fixture.file(15, "summary"), "").unwrap();
    assert_whole(&mut fixture.open(16).unwrap(), 16);
    assert!(Index::load_extent(&fixture.file(0, "index")).is_some());
}

#[test]
fn damage_that_is_not_a_torn_tail_keeps_the_files() {
    for (damaged_batch, high_watermark) in [(1, 0), (2, 3)] {
        for byte in 0..BATCH_BYTES {
            let fixture = Fixture::new(3, 5);
            fixture.flip_bit(0, damaged_batch * BATCH_BYTES + byte);
            assert_eq!(fixture.open(high_watermark).err().unwrap().code, ErrorCode::Damaged);
            assert_eq!(fs::metadata(fixture.file(0, "segment")).unwrap().len(), 3 * BATCH_BYTES);
        }
    }
}

#[test]
fn opening_reads_only_the_tail_and_older_damage_is_found_on_reading() {
    let fixture = Fixture::new(402, 2);
    (0..200).for_each(|segment| fixture.flip_bit(segment * 2, 70));
    let log = fixture.open(402).unwrap();
    assert_eq!((log.sealed.len(), offsets(&log, 400).unwrap()), (200, vec![400, 401]));
    assert_eq!(offsets(&log, 0).unwrap_err().code, ErrorCode::Damaged);
}

#[test]
fn truncation_cuts_writer_state_and_epochs_too() {
    for end in [22, 20, 13, 5, 1] {
        let fixture = Fixture::new(23, 5);
        assert_whole(&mut fixture.open(0).unwrap().truncate(end).unwrap(), end);
        assert_whole(&mut fixture.open(end).unwrap(), end);
    }
}

#[test]
fn reads_seek_by_offset_and_by_time() {
    let log = Fixture::new(2500, 1000);
    let log = (log.open(0).unwrap(), log);
    for n in [0, 1, 999, 1000, 1517, 2499] {
        assert_eq!(log.0.read(n, 2500).unwrap().unwrap().run(1).unwrap()[0].header.base_offset, n);
        assert_eq!(log.0.plan_read_from_time(10 * n as i64 - 9, 2500).run(1).unwrap()[0].header.base_offset, n);
    }
    assert!(log.0.plan_read_from_time(25_000, 2500).run(1).unwrap().is_empty());
    assert_eq!(log.0.read(0, 3).unwrap().unwrap().run(1 << 20).unwrap().len(), 3);
    assert_eq!(log.0.read(2501, 2600).err().unwrap().code, ErrorCode::OffsetOutOfRange);
}

#[test]
fn a_trim_restores_a_summary_that_a_power_cut_has_emptied() {
    for start in [10, 12] {
        let fixture = Fixture::new(12, 5);
        let mut log = fixture.open(0).unwrap();
        roll(&mut log);
        let before = log.summary().clone();
        for base in [10, 12] {
            fs::write(fixture.file(base, "summary"), "").unwrap();
        }
        fixture.open(12).unwrap().plan_trim(start).run().unwrap();
        let log = fixture.open(12).unwrap();
        assert_eq!((log.start(), log.time_before_start_ms()), (start, 10 * (start as i64 - 1)));
        assert_eq!(log.summary(), &before);
    }
}

#[test]
fn a_trim_also_deletes_what_an_earlier_one_has_failed_to() {
    let fixture = Fixture::new(12, 5);
    let mut log = fixture.open(0).unwrap();
    drop(log.plan_trim(5));
    log.plan_trim(10).run().unwrap();
    assert_eq!(fixture.open(12).unwrap().start(), 10);
}

#[test]
fn a_wholly_trimmed_log_still_knows_its_end_and_writers() {
    let fixture = Fixture::new(12, 5);
    let mut log = fixture.open(0).unwrap();
    roll(&mut log);
    assert_eq!(log.sealed().last(), Some((12, 110)));
    log.plan_trim(12).run().unwrap();
    assert_eq!([&log, &fixture.open(12).unwrap()].map(Log::time_before_start_ms), [110; 2]);
    let mut log = fixture.open(12).unwrap();
    assert_eq!(log.start(), 12);
    assert_whole(&mut log, 12);
}

#[test]
fn pages_that_reached_the_disk_out_of_order_are_a_torn_tail_only_above_the_watermark() {
    // A whole page, and the rest of one that an earlier sync had begun.
    for (unwritten, end) in [(4096..8192, 52), (60 * BATCH_BYTES as usize..8192, 60)] {
        let fixture = Fixture::new(200, 1000);
        let mut bytes = fs::read(fixture.file(0, "segment")).unwrap();
        bytes[unwritten].fill(0);
        fs::write(fixture.file(0, "segment"), bytes).unwrap();
        assert_eq!(fixture.open(end + 1).err().unwrap().code, ErrorCode::Damaged);
        assert_whole(&mut fixture.open(end).unwrap(), end);
    }
}

#[test]
fn salvage_keeps_every_valid_batch_and_names_the_offsets_that_are_lost() {
    type Harm = fn(&Fixture);
    let cases: [(Harm, &[(Offset, Offset)]); 6] = [
        (|_| {}, &[]),
        (|log| log.flip_bit(0, 0), &[(0, 1)]),
        (|log| log.flip_bit(5, 2 * BATCH_BYTES + 70), &[(7, 8)]),
        (|log| fs::remove_file(log.file(10, "segment")).unwrap(), &[(10, 15)]),
        (|log| fs::write(log.file(20, "segment"), "").unwrap(), &[(20, 23)]),
        (
            |log| [(5, 4), (10, 0), (20, 1)].into_iter().for_each(|(base, n)| log.flip_bit(base, n * BATCH_BYTES + 9)),
            &[(9, 11), (21, 22)],
        ),
    ];
    for (harm, expected) in cases {
        let (fixture, lost) =
            (Fixture::new(23, 5), LostOffsets::from_iter(expected.iter().map(|(from, to)| *from..*to)));
        let (dir, aside) = (fixture.root.path().join("log"), fixture.root.path().join("aside"));
        let epochs = fixture.open(23).unwrap().summary().epochs.before(20);
        harm(&fixture);
        let before = Vec::from_iter([0, 5, 10, 15, 20].map(|base| fs::read(fixture.file(base, "segment")).ok()));
        let remains = survey(&dir, 23).unwrap();
        assert_eq!((remains.end, &remains.lost), (23, &lost));
        drop(Log::salvage(&dir, fixture.segment_bytes, 23, &aside).unwrap());

        let log = fixture.open(23).unwrap();
        assert_eq!((&log.summary().lost, log.summary().epochs.before(20)), (&lost, epochs));
        for offset in 0..23 {
            let found = log.read(offset, 23).unwrap().unwrap().run(1).unwrap().remove(0);
            let is_lost = lost.unbroken_until(offset).is_err();
            assert!(if is_lost { found.header.is_placeholder } else { found.bytes == batch(offset).bytes });
        }
        let kept = files::list(&aside).unwrap_or_default();
        assert_eq!(kept.is_empty(), lost.is_empty());
        assert!(kept.iter().all(|name| before.contains(&fs::read(aside.join(name)).ok())));
        assert_eq!(survey(&dir, 23).unwrap(), remains);
    }
}

#[test]
fn salvage_reads_on_past_a_page_that_the_disk_cannot_read() {
    let read = |errno| {
        salvage::read_around_bad_pages(9000, |page, position| {
            page.fill(7);
            if position == 4096 { Err(std::io::Error::from_raw_os_error(errno)) } else { Ok(()) }
        })
    };
    assert_eq!(read(libc::EIO).unwrap(), [&[7; 4096][..], &[0xff; 4096], &[7; 808]].concat());
    assert!(read(libc::ENOMEM).is_err(), "a passing failure is no damage");
}
