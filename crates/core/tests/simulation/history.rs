//! The promises, checked against all that has been committed.
//!
//! History is one line, except where loss was accepted. Each such election begins an era, which starts from whatever
//! its first leader has. Within an era nothing may be lost, doubled or read stale.

use std::collections::BTreeMap;

use bytes::Bytes;
use tabletd_format::model::{BucketId, LeaderEpoch, Offset};
use tabletd_format::record::{ChangeBatch, Op, WriterSequence};

use crate::table::{KEYS, KeyedRows, key_number, note};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Violation {
    TwoLeaders,
    ReplicasDisagree,
    CommittedRecordLost,
    AppliedTwice,
    AcknowledgedButNotApplied,
    RefusedWithoutCause,
    MergedWithWrongRow,
    WrongRows,
    WrongLake,
    WrongArchive,
    StaleRead,
    NoRecovery,
    Panic,
}

pub type Check = Result<(), (Violation, String)>;

/// Counts the batches that an era has committed.
pub type Version = usize;

#[derive(Default)]
struct CommittedLog {
    /// The rows are known from here on.
    inherited_end: Offset,
    end: Offset,
    batches: Vec<(ChangeBatch, Version)>,
    /// Of the last leader to commit.
    epoch: LeaderEpoch,
}

#[derive(Default)]
pub struct Era {
    pub first_epoch: LeaderEpoch,
    /// Whether a leader has shown what it starts from.
    pub has_start: bool,
    pub version: Version,
    /// The newest that any client has been told of.
    pub seen: Version,
    logs: BTreeMap<BucketId, CommittedLog>,
    /// Each key's rows, with the version that brought each.
    rows: [Vec<(Version, Option<Bytes>)>; KEYS],
    written: BTreeMap<(i64, i32), Version>,
    /// Its first leader's batches above the high watermark. A successor may have known better, and trimmed them.
    pub inherited_tail: Vec<ChangeBatch>,
}

pub fn show(rows: &KeyedRows) -> Vec<Option<String>> {
    rows.iter().map(|row| row.as_deref().map(note)).collect()
}

impl Era {
    pub fn awaiting_start(first_epoch: LeaderEpoch) -> Self {
        Self { first_epoch, ..Self::default() }
    }

    pub fn start_from(&mut self, id: BucketId, end: Offset, batches: Vec<ChangeBatch>, rows: KeyedRows) {
        let (batches, inherited_tail) =
            batches.into_iter().partition::<Vec<_>, _>(|batch| batch.header.end_offset() <= end);
        let batches = Vec::from_iter(batches.into_iter().map(|batch| (batch, 0)));
        let writers = batches.iter().filter_map(|(batch, _)| batch.header.writer);
        *self = Self {
            has_start: true,
            inherited_tail,
            written: writers.map(|writer| ((writer.id, writer.sequence), 0)).collect(),
            logs: [(id, CommittedLog { inherited_end: end, end, batches, epoch: self.first_epoch })].into(),
            rows: rows.map(|row| vec![(0, row)]),
            ..Self::awaiting_start(self.first_epoch)
        };
    }

    pub fn end(&self, id: BucketId) -> Offset {
        self.logs.get(&id).map_or(0, |log| log.end)
    }

    pub fn has(&self, id: BucketId, batch: &ChangeBatch) -> bool {
        self.batch_at(id, batch.header.base_offset).is_some_and(|own| own.bytes == batch.bytes)
    }

    pub fn has_placeholder_at(&self, id: BucketId, offset: Offset) -> bool {
        self.batch_at(id, offset).is_some_and(|batch| batch.header.is_placeholder)
    }

    fn batch_at(&self, id: BucketId, offset: Offset) -> Option<&ChangeBatch> {
        let batches = &self.logs.get(&id)?.batches;
        let (batch, _) = batches.get(batches.partition_point(|(batch, _)| batch.header.end_offset() <= offset))?;
        (batch.header.base_offset <= offset).then_some(batch)
    }

    fn row_at(&self, key: usize, version: Version) -> Option<Bytes> {
        self.rows[key].iter().rfind(|(since, _)| *since <= version).and_then(|(_, row)| row.clone())
    }

    pub fn latest_rows(&self) -> KeyedRows {
        std::array::from_fn(|key| self.row_at(key, self.version))
    }

    /// `None` where the era does not know them.
    pub fn rows_at(&self, id: BucketId, offset: Offset) -> Option<KeyedRows> {
        let log = self.logs.get(&id).filter(|log| offset >= log.inherited_end)?;
        let version = log
            .batches
            .iter()
            .rfind(|(batch, _)| batch.header.end_offset() <= offset)
            .map_or(0, |(_, version)| *version);
        Some(std::array::from_fn(|key| self.row_at(key, version)))
    }

    /// The batches are one replica's whole log.
    pub fn check_agrees(&self, id: BucketId, batches: &[ChangeBatch]) -> Check {
        let differs = |batch: &&ChangeBatch| {
            self.batch_at(id, batch.header.base_offset).is_some_and(|own| own.bytes != batch.bytes)
        };
        match batches.iter().find(differs) {
            Some(batch) if batch.header.is_placeholder => Err((
                Violation::CommittedRecordLost,
                format!("offset {} holds a placeholder", batch.header.base_offset),
            )),
            Some(batch) => Err((Violation::ReplicasDisagree, format!("{:?} is not what was committed", batch.header))),
            None => Ok(()),
        }
    }

    pub fn check_leader(&self, id: BucketId, epoch: LeaderEpoch, log_end: Offset, batches: &[ChangeBatch]) -> Check {
        // One whose order came late may have been overtaken already.
        let Some(log) = self.logs.get(&id).filter(|log| epoch >= log.epoch) else { return Ok(()) };
        if log_end < log.end {
            return Err((
                Violation::CommittedRecordLost,
                format!("it leads from {log_end}, and {} was committed", log.end),
            ));
        }
        self.check_agrees(id, batches)
    }

    pub fn commit(&mut self, id: BucketId, epoch: LeaderEpoch, batch: ChangeBatch) -> Check {
        let header = batch.header;
        if header.base_offset != self.end(id) {
            return Err((Violation::ReplicasDisagree, format!("{header:?} does not follow offset {}", self.end(id))));
        }
        self.version += 1;
        // An empty batch changes nothing. The historical partition adopts a writer with one.
        if let Some(WriterSequence { id, sequence, .. }) = header.writer
            && *self.written.entry((id, sequence)).or_insert(self.version) != self.version
            && header.count > 0
        {
            return Err((Violation::AppliedTwice, format!("{header:?} repeats a committed write")));
        }
        for record in batch.records().map(Result::unwrap).filter(|record| record.op != Op::Append) {
            let (key, row) = (key_number(record.key), batch.bytes.slice_ref(record.row));
            let (old, new) = match record.op {
                // An update's before-image has just taken the old row away.
                Op::Insert | Op::UpdateAfter => (None, Some(row)),
                _ => (Some(row), None),
            };
            if self.row_at(key, self.version) != old {
                let truth = self.row_at(key, self.version).as_deref().map(note);
                return Err((
                    Violation::MergedWithWrongRow,
                    format!("{header:?} has {:?} for key {key}, which was {truth:?}", record.op),
                ));
            }
            self.rows[key].pop_if(|(since, _)| *since == self.version);
            self.rows[key].push((self.version, new));
        }
        let log = self.logs.entry(id).or_default();
        log.end = header.end_offset();
        log.epoch = log.epoch.max(epoch);
        log.batches.push((batch, self.version));
        Ok(())
    }

    pub fn on_acknowledged(&mut self, id: BucketId, writer: WriterSequence, offset: Offset) -> Check {
        match self.written.get(&(writer.id, writer.sequence)) {
            Some(version) => self.seen = self.seen.max(*version),
            // A summary can remember a batch that was trimmed or lost before the era.
            None if self.logs.get(&id).is_some_and(|log| offset < log.inherited_end) => {}
            None => return Err((Violation::AcknowledgedButNotApplied, format!("{writer:?} is not committed"))),
        }
        Ok(())
    }

    /// The rows must have been their keys' at one time since `seen_before` was known.
    pub fn on_read(&mut self, read: &[(usize, Option<Bytes>)], seen_before: Version) -> Check {
        let held = |version: &Version| read.iter().all(|(key, row)| self.row_at(*key, *version) == *row);
        let Some(version) = (seen_before..=self.version).find(held) else {
            let show = |(key, row): &(usize, Option<Bytes>)| {
                let truth = self.row_at(*key, seen_before).as_deref().map(note);
                format!("key {key} gave {:?} after {truth:?} was known", row.as_deref().map(note))
            };
            return Err((Violation::StaleRead, Vec::from_iter(read.iter().map(show)).join(", and ")));
        };
        self.seen = self.seen.max(version);
        Ok(())
    }
}
