//! Turns a write into changes, against pending and committed rows. It alters neither, so a write
//! that fails here or in the log leaves nothing to roll back.

use std::ops::Range;

use bytes::Bytes;
use foldhash::{HashMap, HashMapExt};

use super::judge::Judge;
use super::merger::{Outcome, RowMerger};
use super::{CheckedWrite, Ids, Lifetime, Pending, RowOps, Stamp, WriteMode, historical};
use crate::Fault;
use crate::model::{DeleteBehavior, Result, Table, Value, error};
use crate::record::{Cells, ChangeBatchBuilder, Op, Verdict, encode_cell, join_cells, widen_row};

/// Small updates of huge rows could otherwise log gigabytes at once.
pub const CHANGES_BYTES_MAX: usize = 256 << 20;

/// Up to this, a merge's memory goes uncharged: each thread runs only one at a time.
const UNCHARGED_BYTES: usize = 8 << 20;
/// What finding a record's old row takes.
const RECORD_BYTES: usize = 128;

/// A key's row as the batch goes along.
#[derive(Clone)]
enum Current<'a> {
    Absent,
    /// With its schema id, and when it was written if that matters.
    Stored(u16, &'a [u8], Option<i64>),
    /// Written by an earlier record, to this place in the changes.
    Changed(Range<usize>),
}

impl<'a> Current<'a> {
    fn size_bytes(&self) -> usize {
        match self {
            Self::Absent => 0,
            Self::Stored(_, row, _) => row.len(),
            Self::Changed(place) => place.len(),
        }
    }

    fn of(stored: &'a [u8], stamp: Stamp) -> Self {
        let (value, written_ms) = stamp.split(stored);
        value
            .split_first_chunk()
            .map_or(Self::Absent, |(id, row)| Self::Stored(u16::from_le_bytes(*id), row, written_ms))
    }

    /// `row` is its own, in the table's present schema.
    fn has_expired(&self, table: &Table, row: &[u8], lifetime: Option<&Lifetime>, cells: &mut Cells) -> Result<bool> {
        let Some(lifetime) = lifetime else { return Ok(false) };
        let written_ms = if let Self::Stored(_, _, written_ms) = self { *written_ms } else { None };
        Ok(lifetime.left_ms((table.schema_id, row), written_ms, cells)?.is_some_and(i64::is_negative))
    }

    /// In the table's present schema. `room` takes it if it has to be copied.
    fn row<'b>(&self, table: &Table, changes: &ChangeBatchBuilder, room: &'b mut Vec<u8>) -> Result<Option<&'b [u8]>>
    where
        'a: 'b,
    {
        match self {
            Self::Absent => return Ok(None),
            Self::Stored(schema_id, row, _) if *schema_id == table.schema_id => return Ok(Some(row)),
            Self::Stored(schema_id, row, _) => {
                widen_row(row, table.columns_at(*schema_id)?.len(), table.columns().len(), room)
            }
            Self::Changed(place) => changes.bytes()[place.clone()].clone_into(room),
        }
        Ok(Some(room))
    }
}

/// Old values that jobs have fetched, where a missing row is empty, and which rows have expired.
pub struct Known<'a> {
    pub from_disk: &'a HashMap<Bytes, Bytes>,
    pub from_lake: &'a HashMap<Bytes, Bytes>,
    pub lifetime: Option<&'a Lifetime>,
}

pub struct Changes {
    pub batch: ChangeBatchBuilder,
    /// The auto-increment values that are left.
    pub ids: Ids,
    /// Of a conditional write. The batch has them too.
    pub outcomes: Bytes,
}

pub enum Merged {
    Changes(Changes),
    /// Merge again once these keys have been read from the disk.
    NeedsDisk(Vec<Bytes>),
    /// Merge again once the lake has been asked for these keys.
    NeedsLake(Vec<Bytes>),
    /// Merge again with this many more auto-increment values.
    NeedsIds(u32),
}

/// The keys whose old rows a merge of `write` would now need from the disk.
pub fn unknown_keys<P>(
    table: &Table,
    write: &CheckedWrite,
    pending: &mut Pending<P>,
    rows: &impl RowOps,
) -> Result<Vec<Bytes>, Fault> {
    let pending = pending.rows()?;
    let needed = write.batch.records().enumerate().filter(|(index, record)| !write.is_blind(table, *index, *record));
    let keys = Vec::from_iter(needed.map(|(_, record)| record.key).filter(|key| !pending.contains_key(*key)));
    Ok(rows.visit_cached(&keys, |_, _| Ok(()))?.into_iter().map(|place| write.batch.share(keys[place])).collect())
}

/// `write` must have the table's present schema. `charge` is told of the memory that a large merge takes, as it grows.
pub fn merge<P>(
    table: &Table,
    write: &CheckedWrite,
    pending: &mut Pending<P>,
    rows: &impl RowOps,
    Known { from_disk, from_lake, lifetime }: Known,
    ids: &Ids,
    mut charge: impl FnMut(usize) -> Result<()>,
) -> Result<Merged, Fault> {
    let mut charged_bytes = 0;
    let mut take = |changes_bytes: usize| {
        let taken_bytes = write.batch.count * RECORD_BYTES + changes_bytes;
        if taken_bytes > charged_bytes + UNCHARGED_BYTES {
            charged_bytes = taken_bytes;
            return charge(taken_bytes);
        }
        Ok(())
    };
    take(0)?;
    let options = &table.options;
    let is_blind = |index, record| write.is_blind(table, index, record);
    let deletes = options.delete_behavior == DeleteBehavior::Allow
        || matches!(write.mode, WriteMode::Overwrite | WriteMode::Expire);
    if !deletes && write.batch.records().any(|record| record.row.is_none()) {
        // The table may have been altered since the write was checked.
        write.mode.check_delete(table)?;
    }
    let is_wanted = |row: Option<&[u8]>| deletes || row.is_some() || write.terms.is_some();
    let records = || write.batch.records().enumerate().filter(|(_, record)| is_wanted(record.row));

    // Each distinct key gets a slot, and is read at most once.
    let mut slot_of_key = HashMap::with_capacity(write.batch.count);
    let (mut slots, mut current, mut unknown) = (Vec::with_capacity(write.batch.count), Vec::new(), Vec::new());
    let pending = pending.rows()?;
    for (index, record) in records() {
        slots.push(*slot_of_key.entry(record.key).or_insert_with(|| {
            let known = pending.get(record.key);
            if known.is_none() && !is_blind(index, record) {
                unknown.push((current.len(), record.key));
            }
            current.push(
                known
                    .and_then(|known| {
                        Some(Current::Stored(known.schema_id, known.row.as_deref()?, Some(known.written_ms)))
                    })
                    .unwrap_or(Current::Absent),
            );
            current.len() - 1
        }));
    }
    // Fetched values are believed first, so that a cache that keeps forgetting cannot hold a write up for ever.
    let (mut local, mut unfetched_slots, mut unfetched) = (Vec::with_capacity(unknown.len()), Vec::new(), Vec::new());
    for (slot, key) in unknown {
        match from_disk.get(key) {
            Some(value) => local.push((slot, key, &value[..])),
            None => {
                unfetched_slots.push(slot);
                unfetched.push(key);
            }
        }
    }
    let (mut copies, mut copied) = (Vec::new(), Vec::with_capacity(unfetched.len()));
    let on_disk = rows.visit_cached(&unfetched, |place, value| {
        take(copies.len() + value.len())?;
        if copies.is_empty() && !value.is_empty() {
            copies.reserve(write.batch.size_bytes());
        }
        copied.push((place, copies.len()..copies.len() + value.len()));
        copies.extend_from_slice(value);
        Ok(())
    })?;
    if !on_disk.is_empty() {
        return Ok(Merged::NeedsDisk(on_disk.into_iter().map(|place| write.batch.share(unfetched[place])).collect()));
    }
    local.extend(copied.into_iter().map(|(place, copy)| (unfetched_slots[place], unfetched[place], &copies[copy])));
    let (mut stored_bytes, mut in_lake) = (0, Vec::new());
    for (slot, key, local) in local {
        let value = match local {
            local if write.original.is_none() => local,
            [] => match from_lake.get(key) {
                Some(value) => value,
                None => {
                    in_lake.push(write.batch.share(key));
                    continue;
                }
            },
            tagged => historical::value(tagged).unwrap_or_default(),
        };
        current[slot] = Current::of(value, Stamp::of(table));
        stored_bytes += value.len() + 32;
    }
    if !in_lake.is_empty() {
        return Ok(Merged::NeedsLake(in_lake));
    }

    let begin_batch = |size_bytes| match &write.original {
        Some(original) => ChangeBatchBuilder::for_original(original, size_bytes),
        None => ChangeBatchBuilder::with_capacity(size_bytes),
    };
    let mut changes = begin_batch(write.batch.size_bytes() + stored_bytes);
    let (mut merger, mut room, mut cells) = (RowMerger::new(table, write.mode), Vec::new(), Cells::default());
    let mut numbering = Numbering { table, ids: ids.clone(), lacking: 0, cells: Default::default(), row: Vec::new() };
    let mut judge = write.terms.as_ref().map(|terms| Judge::new(table, terms));
    let initial = write.terms.as_ref().filter(|terms| terms.is_atomic).map(|_| current.clone());
    for ((index, record), &slot) in records().zip(&slots) {
        let logged_bytes = changes.bytes().len() + judge.as_ref().map_or(0, Judge::size_bytes);
        // The old row and the new one, each as it is worked on and as it is logged.
        take(copies.len() + logged_bytes + 4 * current[slot].size_bytes())?;
        let mut old = current[slot].row(table, &changes, &mut room)?;
        if let Some(row) = old
            && current[slot].has_expired(table, row, lifetime, &mut cells)?
        {
            changes.push(Op::Delete, record.key, row);
            (old, current[slot]) = (None, Current::Absent);
        }
        if let Some(judge) = &mut judge
            && !judge.admits(old)?
        {
            continue;
        }
        let merged = match write.mode != WriteMode::Expire && (deletes || record.row.is_some()) {
            true => merger.merge(old, record.row, write.targets(index)),
            false => Ok(Outcome::Keep),
        };
        let resulting = match (merged, old, &mut judge) {
            (Err(error), _, Some(judge)) => {
                judge.note(Verdict::Refused(error))?;
                continue;
            }
            (Err(error), _, None) => return Err(error.context(format_args!("record {}", index + 1)).into()),
            (Ok(Outcome::Put(row)), ..) => {
                if let Some(old) = old.filter(|_| options.full_image) {
                    changes.push(Op::UpdateBefore, record.key, old);
                }
                let op = if old.is_some() || is_blind(index, record) { Op::UpdateAfter } else { Op::Insert };
                let place = changes.push(op, record.key, numbering.fill(old, row)?);
                current[slot] = Current::Changed(place.clone());
                Some(&changes.bytes()[place])
            }
            (Ok(Outcome::Delete), Some(old), _) => {
                changes.push(Op::Delete, record.key, old);
                current[slot] = Current::Absent;
                None
            }
            (Ok(Outcome::Delete | Outcome::Keep), ..) => old,
        };
        judge.iter_mut().try_for_each(|judge| judge.note(Verdict::Applied(resulting)))?;
        if changes.bytes().len() > CHANGES_BYTES_MAX {
            return Err(
                error!(TooLarge, "the batch would log more than 256 MiB of changes; send fewer rows at once").into()
            );
        }
    }
    // Conditions may have been decided against the zeros that stood in for them.
    if numbering.lacking > 0 {
        return Ok(Merged::NeedsIds(numbering.lacking));
    }
    if let Some((judge, initial)) = judge.as_mut().filter(|judge| judge.has_failures).zip(initial) {
        (changes, numbering.ids) = (begin_batch(0), ids.clone());
        judge.abort(|record| {
            let before = &initial[slots[record]];
            let Some(row) = before.row(table, &changes, &mut room)? else { return Ok(None) };
            Ok((!before.has_expired(table, row, lifetime, &mut cells)?).then(|| row.to_vec()))
        })?;
    }
    let outcomes = judge.map(Judge::finish).unwrap_or_default();
    changes.push_outcomes(&outcomes);
    Ok(Merged::Changes(Changes { batch: changes, ids: numbering.ids, outcomes }))
}

/// Fills in the auto-increment column.
struct Numbering<'t> {
    table: &'t Table,
    ids: Ids,
    lacking: u32,
    cells: [Cells; 2],
    row: Vec<u8>,
}

impl Numbering<'_> {
    fn fill<'a>(&'a mut self, old: Option<&[u8]>, new: &'a [u8]) -> Result<&'a [u8]> {
        let (Some(numbered), columns, [old_cells, new_cells]) =
            (self.table.auto_increment, self.table.columns(), &mut self.cells)
        else {
            return Ok(new);
        };
        new_cells.locate(columns, new)?;
        old.map(|old| old_cells.locate(columns, old)).transpose()?;
        join_cells(columns.len(), &mut self.row, |column, out| {
            let inherited = || old_cells.get(old.filter(|_| column == numbered)?, column);
            match new_cells.get(new, column).or_else(inherited) {
                None if column == numbered => {
                    let id = self.ids.take();
                    self.lacking += u32::from(id.is_none());
                    let cell = encode_cell(&columns[column].data_type, &Value::Int(id.unwrap_or(0)), out);
                    return cell.map_err(|e| e.context("the auto-increment column has run out of values"));
                }
                cell => out.extend_from_slice(cell.unwrap_or_default()),
            }
            Ok(())
        })?;
        Ok(&self.row)
    }
}
