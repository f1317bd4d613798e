//! A log in memory, with what a disk can do to one. Its bytes are judged by the production rules.

use std::cell::RefCell;
use std::rc::Rc;

use bytes::Bytes;
use tabletd_core::log::salvage::{Mender, Sifted};
use tabletd_core::log::{LogOps, LogSummary, damage};
use tabletd_core::{Fault, FaultKind};
use tabletd_format::model::{Offset, Remains, Result, error};
use tabletd_format::record::ChangeBatch;

use crate::runtime::{below, percent};
use crate::weather::strikes;

const SECTOR_BYTES: usize = 512;

#[derive(Clone, Default)]
struct Segment {
    /// Of everything before it.
    summary: LogSummary,
    batches: Vec<ChangeBatch>,
    synced_count: usize,
    /// The first batch that fails its checksum, and the byte of it that is wrong.
    rot: Option<(usize, usize)>,
    /// What a power cut has left after the batches.
    torn: Vec<u8>,
}

impl Segment {
    fn base(&self) -> Offset {
        self.summary.end
    }

    fn image(&self) -> Bytes {
        let mut image = Vec::new();
        for (place, batch) in self.batches.iter().enumerate() {
            image.extend_from_slice(batch.stored());
            if let Some((_, byte)) = self.rot.filter(|(rotten, _)| *rotten == place) {
                let position = image.len() - batch.stored().len() + byte;
                image[position] ^= 0x10;
            }
        }
        image.extend_from_slice(&self.torn);
        image.into()
    }
}

#[derive(Default)]
struct Files {
    segments: Vec<Segment>,
    is_poisoned: bool,
    fails_next_sync: bool,
}

/// What outlives the process.
#[derive(Clone, Default)]
pub struct LogFiles(Rc<RefCell<Files>>);

fn corrupt(what: &str) -> Fault {
    Fault::new(FaultKind::LogCorrupt, error!(Damaged, "{what}"))
}

impl LogFiles {
    /// The batches as they were written, whatever has become of their bytes.
    pub fn batches_from(&self, offset: Offset) -> Vec<ChangeBatch> {
        let files = self.0.borrow();
        let all = files.segments.iter().rev().flat_map(|segment| segment.batches.iter().rev());
        let mut batches = Vec::from_iter(all.take_while(|batch| batch.header.end_offset() > offset).cloned());
        batches.reverse();
        batches
    }

    pub fn fail_next_sync(&self) {
        self.0.borrow_mut().fails_next_sync = true;
    }

    /// Flips a bit in the synced batch at `offset`, if there is one.
    pub fn rot(&self, offset: Offset) -> bool {
        let mut files = self.0.borrow_mut();
        let Some(segment) = files.segments.iter_mut().rfind(|segment| segment.base() <= offset) else { return false };
        let place = segment.batches[..segment.synced_count].iter().position(|batch| batch.header.end_offset() > offset);
        segment.rot = segment.rot.or(place.map(|place| (place, below(segment.batches[place].stored().len()))));
        place.is_some()
    }

    /// Of the unsynced bytes, some length has reached the disk, and any of its sectors may not have. Says whether
    /// there were any, and whether sectors were reordered.
    pub fn cut_power(&self) -> (bool, bool) {
        let mut files = self.0.borrow_mut();
        let Some(last) = files.segments.last_mut().filter(|last| last.synced_count < last.batches.len()) else {
            return (false, false);
        };
        let unsynced = ChangeBatch::join_stored(&last.batches.split_off(last.synced_count));
        last.torn = unsynced[..if percent(50) { unsynced.len() } else { below(unsynced.len()) }].to_vec();
        let start: usize = last.batches.iter().map(|batch| batch.stored().len()).sum();
        let first_bytes = (SECTOR_BYTES - start % SECTOR_BYTES).min(last.torn.len());
        let (first, later) = last.torn.split_at_mut(first_bytes);
        let (mut has_hole, mut is_reordered) = (false, false);
        for sector in [first].into_iter().chain(later.chunks_mut(SECTOR_BYTES)) {
            if percent(40) {
                sector.fill(0);
                has_hole = true;
            } else {
                is_reordered |= has_hole;
            }
        }
        (true, is_reordered)
    }

    /// Like the real log, it reads only the last segment.
    pub fn open(&self, segment_batches: usize, committed_end: Offset) -> Result<Log, Fault> {
        let mut files = self.0.borrow_mut();
        if files.is_poisoned {
            return Err(corrupt("a sync failed"));
        }
        if files.segments.is_empty() {
            files.segments.push(Segment::default());
        }
        let last = files.segments.last_mut().unwrap();
        let mut summary = last.summary.clone();
        let (mut batches, mut is_torn) = (last.batches.clone(), true);
        if last.rot.is_some() || !last.torn.is_empty() {
            let (image, mut rest) = (last.image(), last.image());
            batches = Vec::from_iter(std::iter::from_fn(|| ChangeBatch::take(&mut rest).ok()));
            let end = batches.last().map_or(summary.end, |batch| batch.header.end_offset());
            is_torn = damage::is_torn(&rest, image.len() - rest.len(), end);
        }
        batches.iter().for_each(|batch| summary.record(&batch.header));
        if summary.end < committed_end || !is_torn {
            return Err(corrupt("a batch fails its checksum"));
        }
        *last = Segment { summary: last.summary.clone(), synced_count: batches.len(), batches, ..Segment::default() };
        Ok(Log { files: self.clone(), start: files.segments[0].base(), summary, segment_batches })
    }

    pub fn reset(&self, summary: LogSummary) {
        *self.0.borrow_mut() = Files { segments: vec![Segment { summary, ..Segment::default() }], ..Files::default() };
    }

    fn mend(&self, committed_end: Offset, mut each: impl FnMut(&mut Mender, &Sifted)) -> Remains {
        let segments = self.0.borrow().segments.clone();
        let (start, newest) =
            (segments.first().map_or(0, Segment::base), segments.last().map(|last| last.summary.clone()));
        let mut mender = Mender::new(start, newest, committed_end);
        for (place, segment) in segments.iter().enumerate() {
            let (next_base, stored) = (segments.get(place + 1).map(Segment::base), Some(segment.summary.clone()));
            let sifted = mender.sift(&segment.image(), segment.base(), next_base, stored);
            each(&mut mender, &sifted);
        }
        mender.remains()
    }

    pub fn survey(&self, committed_end: Offset) -> Remains {
        self.mend(committed_end, |mender, sifted| mender.replay(sifted, |_| Ok(())).unwrap())
    }

    pub fn salvage(&self, committed_end: Offset) {
        let mut segments = Vec::new();
        self.mend(committed_end, |mender, sifted| {
            let (summary, mut batches) = (mender.summary().clone(), Vec::new());
            let keep = |stored: &Bytes| {
                batches.push(ChangeBatch::take(&mut stored.clone())?);
                Ok(())
            };
            mender.replay(sifted, keep).unwrap();
            segments.push(Segment { summary, synced_count: batches.len(), batches, ..Segment::default() });
        });
        *self.0.borrow_mut() = Files { segments, ..Files::default() };
    }

    pub fn sync(&self, end: Offset) -> Result<Offset, Fault> {
        let files = &mut *self.0.borrow_mut();
        files.is_poisoned |= std::mem::take(&mut files.fails_next_sync);
        if files.is_poisoned {
            return Err(Fault::new(FaultKind::SyncFailed, error!(Damaged, "a sync failed")));
        }
        let last = files.segments.last_mut().unwrap();
        last.synced_count =
            last.synced_count.max(last.batches.partition_point(|batch| batch.header.end_offset() <= end));
        Ok(end)
    }

    pub fn roll(&self, summary: LogSummary) -> Result<(), Fault> {
        self.sync(summary.end)?;
        self.0.borrow_mut().segments.push(Segment { summary, ..Segment::default() });
        Ok(())
    }

    /// Damage costs it the sealed segments that remote storage has, in case it lies there.
    pub fn open_or_shed(
        &self,
        segment_batches: usize,
        committed_end: Offset,
        archived_end: Offset,
    ) -> Result<Log, Fault> {
        self.open(segment_batches, committed_end).or_else(|damage| {
            if self.0.borrow().is_poisoned {
                return Err(damage);
            }
            let start = self.0.borrow().segments.iter().map(Segment::base).rfind(|base| *base <= archived_end);
            self.trim(start.unwrap_or(0));
            self.open(segment_batches, committed_end)
        })
    }

    pub fn trim(&self, start: Offset) {
        self.0.borrow_mut().segments.retain(|segment| segment.base() >= start);
    }
}

pub struct Log {
    pub files: LogFiles,
    start: Offset,
    summary: LogSummary,
    segment_batches: usize,
}

impl Log {
    pub fn truncate(self, end: Offset) -> Result<Self, Fault> {
        if end <= self.start {
            self.files.reset(self.summary.rewound(end));
        } else {
            let mut files = self.files.0.borrow_mut();
            files.segments.retain(|segment| segment.base() < end);
            let last = files.segments.last_mut().unwrap();
            let count = last.batches.partition_point(|batch| batch.header.end_offset() <= end);
            if last.rot.is_some_and(|(place, _)| place < count) {
                return Err(corrupt("a batch before the cut fails its checksum"));
            }
            last.batches.truncate(count);
            last.rot = None;
            last.synced_count = count;
        }
        self.files.open(self.segment_batches, 0)
    }

    fn with_active<T>(&self, look: impl FnOnce(&Segment) -> T) -> T {
        let files = self.files.0.borrow();
        look(files.segments.last().unwrap())
    }
}

pub struct LogRead {
    files: LogFiles,
    from: Offset,
    end: Offset,
}

impl LogRead {
    /// A reader starts at its segment's beginning, so it meets any rot before what it wants.
    pub fn run(&self) -> Result<Vec<ChangeBatch>, Fault> {
        let files = self.files.0.borrow();
        let Some(segment) = files.segments.iter().rfind(|segment| segment.base() <= self.from) else {
            return Err(error!(OffsetOutOfRange, "the log has been trimmed").into());
        };
        let first = segment.batches.partition_point(|batch| batch.header.end_offset() <= self.from);
        let count = segment.batches.partition_point(|batch| batch.header.end_offset() <= self.end);
        let count = count.min(first + 1 + below(8));
        if segment.rot.is_some_and(|(place, _)| place < count) || first >= count {
            return Err(corrupt("a batch fails its checksum, or the file has been cut short"));
        }
        Ok(segment.batches[first..count].to_vec())
    }
}

impl LogOps for Log {
    type Read = LogRead;
    type Sync = Offset;
    type Roll = LogSummary;
    type Segment = ();
    type Trim = Offset;

    fn start(&self) -> Offset {
        self.start
    }

    fn summary(&self) -> &LogSummary {
        &self.summary
    }

    fn time_before_start_ms(&self) -> i64 {
        0
    }

    fn append(&mut self, batch: &ChangeBatch) -> Result<()> {
        if strikes(|weather| weather.failed_jobs / 4) {
            return Err(error!(DiskFull, "no space is left"));
        }
        self.files.0.borrow_mut().segments.last_mut().unwrap().batches.push(batch.clone());
        self.summary.record(&batch.header);
        Ok(())
    }

    fn expire_writers(&mut self, idle_since_ms: i64) {
        self.summary.writers.expire(idle_since_ms);
    }

    fn plan_read(&self, from: Offset, end: Offset) -> LogRead {
        LogRead { files: self.files.clone(), from, end: end.min(self.end()) }
    }

    fn plan_read_from_time(&self, _: i64, _: Offset) -> LogRead {
        unreachable!("no simulated client reads from a time")
    }

    fn backlog_bytes(read: &LogRead) -> u64 {
        100 * (read.end - read.from)
    }

    fn read_cached(&self, read: &LogRead, _: usize) -> Option<Vec<ChangeBatch>> {
        if strikes(|weather| weather.cold_reads) { None } else { read.run().ok() }
    }

    fn plan_sync(&mut self) -> Offset {
        self.end()
    }

    fn is_segment_full(&self) -> bool {
        self.with_active(|segment| segment.batches.len() >= self.segment_batches)
    }

    fn segment_time_ms(&self) -> Option<i64> {
        self.with_active(|segment| segment.batches.first().map(|batch| batch.header.time_ms))
    }

    fn plan_roll(&self) -> LogSummary {
        self.summary.clone()
    }

    fn finish_roll(&mut self, (): ()) {}

    fn sealed(&self) -> impl Iterator<Item = (Offset, i64)> {
        let files = self.files.0.borrow();
        let successors = files.segments.iter().filter(|segment| segment.base() > self.start);
        Vec::from_iter(successors.map(|next| (next.base(), next.summary.last_time_ms))).into_iter()
    }

    fn plan_trim(&mut self, start: Offset) -> Offset {
        self.start = start;
        start
    }
}
