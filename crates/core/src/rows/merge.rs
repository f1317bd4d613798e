//! Turns a write into changes, against pending and committed rows. It alters neither, so a write
//! that fails here or in the log leaves nothing to roll back.

use std::ops::Range;

use bytes::Bytes;
use foldhash::{HashMap, HashMapExt};

use super::{CheckedWrite, Ids, Pending, RowOps, WriteMode, aggregate, historical};
use crate::Fault;
use crate::model::text::quote;
use crate::model::{Aggregate, DeleteBehavior, MergeEngine, Result, Table, Value, error};
use crate::record::{Cells, ChangeBatchBuilder, Op, encode_cell, join_cells, widen_row};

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
    /// With its schema id.
    Stored(u16, &'a [u8]),
    /// Written by an earlier record, to this place in the changes.
    Changed(Range<usize>),
}

impl<'a> Current<'a> {
    fn size_bytes(&self) -> usize {
        match self {
            Self::Absent => 0,
            Self::Stored(_, row) => row.len(),
            Self::Changed(place) => place.len(),
        }
    }

    fn of(value: &'a [u8]) -> Self {
        value.split_first_chunk().map_or(Self::Absent, |(id, row)| Self::Stored(u16::from_le_bytes(*id), row))
    }
}

/// Old values that jobs have fetched. A missing row is empty.
pub struct Fetched<'a> {
    pub from_disk: &'a HashMap<Bytes, Bytes>,
    pub from_lake: &'a HashMap<Bytes, Bytes>,
}

pub enum Merged {
    /// With the auto-increment values that are left.
    Changes(ChangeBatchBuilder, Ids),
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
    fetched: Fetched,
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
    let deletes = options.delete_behavior == DeleteBehavior::Allow || write.mode == WriteMode::Overwrite;
    if !deletes && write.batch.records().any(|record| record.row.is_none()) {
        // The table may have been altered since the write was checked.
        write.mode.check_delete(table)?;
    }
    let records = || write.batch.records().enumerate().filter(|(_, record)| deletes || record.row.is_some());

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
                    .and_then(|known| Some(Current::Stored(known.schema_id, known.row.as_deref()?)))
                    .unwrap_or(Current::Absent),
            );
            current.len() - 1
        }));
    }
    // Fetched values are believed first, so that a cache that keeps forgetting cannot hold a write up for ever.
    let (mut local, mut unfetched_slots, mut unfetched) = (Vec::with_capacity(unknown.len()), Vec::new(), Vec::new());
    for (slot, key) in unknown {
        match fetched.from_disk.get(key) {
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
            [] => match fetched.from_lake.get(key) {
                Some(value) => value,
                None => {
                    in_lake.push(write.batch.share(key));
                    continue;
                }
            },
            tagged => historical::value(tagged).unwrap_or_default(),
        };
        current[slot] = Current::of(value);
        stored_bytes += value.len() + 32;
    }
    if !in_lake.is_empty() {
        return Ok(Merged::NeedsLake(in_lake));
    }

    let size_bytes = write.batch.size_bytes() + stored_bytes;
    let mut changes = match &write.original {
        Some(original) => ChangeBatchBuilder::for_original(original, size_bytes),
        None => ChangeBatchBuilder::with_capacity(size_bytes),
    };
    let (mut merger, mut earlier) = (RowMerger::new(table, write.mode), Vec::new());
    let mut numbering = Numbering { table, ids: ids.clone(), lacking: 0, cells: Default::default(), row: Vec::new() };
    for ((index, record), slot) in records().zip(slots) {
        // The old row and the new one, each as it is worked on and as it is logged.
        take(copies.len() + changes.bytes().len() + 4 * current[slot].size_bytes())?;
        let old = match current[slot].clone() {
            Current::Absent => None,
            Current::Stored(schema_id, row) if schema_id == table.schema_id => Some(row),
            Current::Stored(schema_id, row) => {
                widen_row(row, table.columns_at(schema_id)?.len(), table.columns().len(), &mut earlier);
                Some(&earlier[..])
            }
            Current::Changed(place) => {
                changes.bytes()[place].clone_into(&mut earlier);
                Some(&earlier[..])
            }
        };
        let outcome = merger.merge(old, record.row, write.targets(index));
        match (outcome.map_err(|e| e.context(format_args!("record {}", index + 1)))?, old) {
            (Outcome::Put(row), old) => {
                if let Some(old) = old.filter(|_| options.full_image) {
                    changes.push(Op::UpdateBefore, record.key, old);
                }
                let op = if old.is_some() || is_blind(index, record) { Op::UpdateAfter } else { Op::Insert };
                current[slot] = Current::Changed(changes.push(op, record.key, numbering.fill(old, row)?));
            }
            (Outcome::Delete, Some(old)) => {
                changes.push(Op::Delete, record.key, old);
                current[slot] = Current::Absent;
            }
            (Outcome::Delete | Outcome::Keep, _) => {}
        }
        if changes.bytes().len() > CHANGES_BYTES_MAX {
            return Err(
                error!(TooLarge, "the batch would log more than 256 MiB of changes; send fewer rows at once").into()
            );
        }
    }
    Ok(if numbering.lacking > 0 {
        Merged::NeedsIds(numbering.lacking)
    } else {
        Merged::Changes(changes, numbering.ids)
    })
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

enum Outcome<'a> {
    Keep,
    Put(&'a [u8]),
    Delete,
}

/// The merge engines' rules for one record.
struct RowMerger<'t> {
    table: &'t Table,
    mode: WriteMode,
    old_cells: Cells,
    new_cells: Cells,
    merged: Vec<u8>,
}

impl<'t> RowMerger<'t> {
    fn new(table: &'t Table, mode: WriteMode) -> Self {
        Self { table, mode, old_cells: Cells::default(), new_cells: Cells::default(), merged: Vec::new() }
    }

    fn merge<'a>(
        &'a mut self,
        old: Option<&[u8]>,
        new: Option<&'a [u8]>,
        targets: Option<&[u32]>,
    ) -> Result<Outcome<'a>> {
        let Some(new) = new else { return self.delete(old, targets) };
        let (table, columns) = (self.table, self.table.columns());
        let engine = match self.mode {
            WriteMode::Merge | WriteMode::MergeAsFluss => &table.options.merge_engine,
            WriteMode::Overwrite => &MergeEngine::LastRow,
            WriteMode::IfAbsent => &MergeEngine::FirstRow,
        };
        match (engine, old, targets) {
            (_, None, None) | (MergeEngine::LastRow, _, None) => return Ok(Outcome::Put(new)),
            (MergeEngine::FirstRow, ..) => return Ok(Outcome::Keep),
            (_, Some(_), Some(targets)) if targets.len() == table.primary_key.len() => return Ok(Outcome::Keep),
            _ => {}
        }
        self.new_cells.locate(columns, new)?;
        if let Some(old) = old {
            self.old_cells.locate(columns, old)?;
        }
        let cells = |column| (old.and_then(|old| self.old_cells.get(old, column)), self.new_cells.get(new, column));
        if let MergeEngine::Versioned { column } = *engine {
            let (old_version, new_version) = cells(column);
            let newer = aggregate::compare(&columns[column].data_type, new_version, old_version)?.is_ge();
            return Ok(if newer { Outcome::Put(new) } else { Outcome::Keep });
        }
        join_cells(columns.len(), &mut self.merged, |column, out| {
            let (old_cell, new_cell) = cells(column);
            let (function, new_cell) = match engine {
                _ if !is_target(targets, column) => (&Aggregate::LastValue, old_cell),
                MergeEngine::Aggregation(functions) if old.is_some() => (&functions[column], new_cell),
                _ => (&Aggregate::LastValue, new_cell),
            };
            let folded = aggregate::fold(function, &columns[column].data_type, old_cell, new_cell, out);
            folded.map_err(|e| e.context(format_args!("column {}", quote(&columns[column].name))))
        })?;
        Ok(Outcome::Put(&self.merged))
    }

    /// With target columns, only those are cleared, unless nothing else is left.
    fn delete(&mut self, old: Option<&[u8]>, targets: Option<&[u32]>) -> Result<Outcome<'_>> {
        let table = self.table;
        let Some(old) = old else {
            return Ok(Outcome::Keep);
        };
        if targets.is_none() {
            return Ok(Outcome::Delete);
        }
        self.old_cells.locate(table.columns(), old)?;
        let untouched = |column| self.old_cells.get(old, column).filter(|_| !is_target(targets, column));
        if (0..table.columns().len()).all(|column| untouched(column).is_none() || Some(column) == table.auto_increment)
        {
            return Ok(Outcome::Delete);
        }
        join_cells(table.columns().len(), &mut self.merged, |column, out| {
            let cell =
                if table.primary_key.contains(&column) { self.old_cells.get(old, column) } else { untouched(column) };
            out.extend_from_slice(cell.unwrap_or_default());
            Ok(())
        })?;
        Ok(Outcome::Put(&self.merged))
    }
}

fn is_target(targets: Option<&[u32]>, column: usize) -> bool {
    targets.is_none_or(|targets| targets.binary_search(&(column as u32)).is_ok())
}
