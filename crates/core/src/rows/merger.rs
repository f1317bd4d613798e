//! The merge engines' rules for one record.

use super::write::is_target;
use super::{WriteMode, aggregate};
use crate::model::text::quote;
use crate::model::{Aggregate, Field, MergeEngine, Result, Table, bail};
use crate::record::{Cells, join_cells};

pub(super) enum Outcome<'a> {
    Keep,
    Put(&'a [u8]),
    Delete,
}

pub(super) struct RowMerger<'t> {
    table: &'t Table,
    mode: WriteMode,
    has_bitmaps: bool,
    old_cells: Cells,
    new_cells: Cells,
    merged: Vec<u8>,
}

fn functions(table: &Table) -> &[Aggregate] {
    if let MergeEngine::Aggregation(functions) = &table.options.merge_engine { functions } else { &[] }
}

impl<'t> RowMerger<'t> {
    pub fn new(table: &'t Table, mode: WriteMode) -> Self {
        let has_bitmaps =
            functions(table).iter().any(|function| matches!(function, Aggregate::Bitmap32 | Aggregate::Bitmap64));
        Self { table, mode, has_bitmaps, old_cells: Cells::default(), new_cells: Cells::default(), merged: Vec::new() }
    }

    pub fn merge<'a>(
        &'a mut self,
        old: Option<&[u8]>,
        new: Option<&'a [u8]>,
        targets: Option<&[u32]>,
    ) -> Result<Outcome<'a>> {
        let Some(new) = new else { return self.delete(old, targets) };
        let (table, columns) = (self.table, self.table.columns());
        if self.has_bitmaps {
            self.check_cells(new)?;
        }
        let engine = match self.mode {
            WriteMode::Merge | WriteMode::MergeAsFluss => &table.options.merge_engine,
            WriteMode::Overwrite => &MergeEngine::LastRow,
            WriteMode::IfAbsent | WriteMode::Expire => &MergeEngine::FirstRow,
        };
        match (engine, old, targets) {
            (_, None, None) | (MergeEngine::LastRow, _, None) => return Ok(Outcome::Put(new)),
            (MergeEngine::FirstRow, ..) => return Ok(Outcome::Keep),
            (_, Some(_), Some(targets)) if targets.len() == table.primary_key.len() => return Ok(Outcome::Keep),
            _ => {}
        }
        self.new_cells.locate(columns, new)?;
        match old {
            Some(old) => self.old_cells.locate(columns, old)?,
            None => self.check_nullable("there is no row yet", |column| !is_target(targets, column))?,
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

    fn check_cells(&mut self, row: &[u8]) -> Result<()> {
        self.new_cells.locate(self.table.columns(), row)?;
        functions(self.table).iter().zip(self.table.columns()).enumerate().try_for_each(
            |(column, (function, field))| {
                let checked = aggregate::check(function, &field.data_type, self.new_cells.get(row, column));
                checked.map_err(|e| e.context(format_args!("column {}", quote(&field.name))))
            },
        )
    }

    fn check_nullable(&self, reason: &str, becomes_null: impl Fn(usize) -> bool) -> Result<()> {
        let Table { primary_key, auto_increment, .. } = self.table;
        let is_lacking = |(column, field): &(usize, &Field)| {
            let is_kept = primary_key.contains(column) || Some(*column) == *auto_increment;
            !field.data_type.nullable && !is_kept && becomes_null(*column)
        };
        match self.table.columns().iter().enumerate().find(is_lacking) {
            Some((_, field)) => bail!(InvalidRecord, "column {} cannot be null, and {reason}", quote(&field.name)),
            None => Ok(()),
        }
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
        self.check_nullable("the delete leaves other columns", |column| is_target(targets, column))?;
        join_cells(table.columns().len(), &mut self.merged, |column, out| {
            let cell =
                if table.primary_key.contains(&column) { self.old_cells.get(old, column) } else { untouched(column) };
            out.extend_from_slice(cell.unwrap_or_default());
            Ok(())
        })?;
        Ok(Outcome::Put(&self.merged))
    }
}
