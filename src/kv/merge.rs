//! Turns a write into changes, against pending and committed rows. It alters neither, so a write
//! that fails here or in the log leaves nothing to roll back.

use std::ops::Range;

use foldhash::{HashMap, HashMapExt};

use super::{CheckedWrite, Pending, TabletReader, aggregate};
use crate::model::text::quote;
use crate::model::{Aggregate, DeleteBehavior, MergeEngine, Result, Table, bail};
use crate::record::{Cells, ChangeBatchBuilder, KvRecord, Op, join_cells};

/// Small updates of huge rows could otherwise log gigabytes at once.
const CHANGES_BYTES_MAX: usize = 256 << 20;

/// A key's row as the batch goes along.
#[derive(Clone)]
enum Current<'a> {
    Absent,
    Stored(&'a [u8]),
    /// Written by an earlier record, to this place in the changes.
    Changed(Range<usize>),
}

pub fn merge(
    table: &Table,
    write: &CheckedWrite,
    pending: &mut Pending,
    tablet: &TabletReader,
) -> Result<ChangeBatchBuilder> {
    let options = &table.options;
    let is_blind = |index, record: KvRecord| {
        !options.full_image
            && options.merge_engine == MergeEngine::LastRow
            && record.row.is_some()
            && write.targets(index).is_none()
    };

    // Each distinct key gets a slot, and is read at most once.
    let mut slot_of_key = HashMap::with_capacity(write.batch.count);
    let (mut slots, mut current, mut unknown) = (Vec::with_capacity(write.batch.count), Vec::new(), Vec::new());
    let pending = pending.rows()?;
    for (index, record) in write.batch.records().enumerate() {
        slots.push(*slot_of_key.entry(record.key).or_insert_with(|| {
            let known = pending.get(record.key);
            if known.is_none() && !is_blind(index, record) {
                unknown.push((current.len(), record.key));
            }
            current.push(known.and_then(|(row, _)| row.as_deref()).map_or(Current::Absent, Current::Stored));
            current.len() - 1
        }));
    }
    let stored = tablet.get(unknown.iter().map(|(_, key)| *key))?;
    let mut stored_bytes = 0;
    for ((slot, _), value) in unknown.iter().zip(&stored) {
        if let Some(value) = value {
            current[*slot] = Current::Stored(&value[2..]);
            stored_bytes += value.len() + 32;
        }
    }

    let mut changes = ChangeBatchBuilder::with_capacity(write.batch.size_bytes() + stored_bytes);
    let (mut merger, mut earlier) = (RowMerger::new(table), Vec::new());
    for ((index, record), slot) in write.batch.records().enumerate().zip(slots) {
        let old = match current[slot].clone() {
            Current::Absent => None,
            Current::Stored(row) => Some(row),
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
                current[slot] = Current::Changed(changes.push(op, record.key, row));
            }
            (Outcome::Delete, Some(old)) => {
                changes.push(Op::Delete, record.key, old);
                current[slot] = Current::Absent;
            }
            (Outcome::Delete | Outcome::Keep, _) => {}
        }
        if changes.bytes().len() > CHANGES_BYTES_MAX {
            bail!(TooLarge, "the batch would log more than 256 MiB of changes; send fewer rows at once");
        }
    }
    Ok(changes)
}

enum Outcome<'a> {
    Keep,
    Put(&'a [u8]),
    Delete,
}

/// The merge engines' rules for one record.
struct RowMerger<'t> {
    table: &'t Table,
    old_cells: Cells,
    new_cells: Cells,
    merged: Vec<u8>,
}

impl<'t> RowMerger<'t> {
    fn new(table: &'t Table) -> Self {
        Self { table, old_cells: Cells::default(), new_cells: Cells::default(), merged: Vec::new() }
    }

    fn merge<'a>(
        &'a mut self,
        old: Option<&[u8]>,
        new: Option<&'a [u8]>,
        targets: Option<&[u32]>,
    ) -> Result<Outcome<'a>> {
        let Some(new) = new else { return self.delete(old, targets) };
        let (table, columns) = (self.table, self.table.columns());
        match (&table.options.merge_engine, old, targets) {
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
        if let MergeEngine::Versioned { column } = table.options.merge_engine {
            let (old_version, new_version) = cells(column);
            let newer = aggregate::compare(&columns[column].data_type, new_version, old_version)?.is_ge();
            return Ok(if newer { Outcome::Put(new) } else { Outcome::Keep });
        }
        join_cells(columns.len(), &mut self.merged, |column, out| {
            let function = match &table.options.merge_engine {
                _ if !is_target(targets, column) => &Aggregate::FirstValue,
                MergeEngine::Aggregation(functions) if old.is_some() => &functions[column],
                _ => &Aggregate::LastValue,
            };
            let (old, new) = cells(column);
            let folded = aggregate::fold(function, &columns[column].data_type, old, new, out);
            folded.map_err(|e| e.context(format_args!("column {}", quote(&columns[column].name))))
        })?;
        Ok(Outcome::Put(&self.merged))
    }

    /// With target columns, only those are cleared, unless nothing else is left.
    fn delete(&mut self, old: Option<&[u8]>, targets: Option<&[u32]>) -> Result<Outcome<'_>> {
        let table = self.table;
        let Some(old) = old.filter(|_| table.options.delete_behavior == DeleteBehavior::Allow) else {
            return Ok(Outcome::Keep);
        };
        if targets.is_none() {
            return Ok(Outcome::Delete);
        }
        self.old_cells.locate(table.columns(), old)?;
        let untouched = |column| self.old_cells.get(old, column).filter(|_| !is_target(targets, column));
        if (0..table.columns().len()).all(|column| untouched(column).is_none()) {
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
