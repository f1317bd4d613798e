//! Decides a conditional batch's records, in order, and lists their outcomes.

use bytes::Bytes;

use super::Terms;
use crate::model::{Result, Table, bail};
use crate::record::{Cells, Cursor, Test, Verdict};

const OUTCOMES_BYTES_MAX: usize = 64 << 20;
const SHARE_BYTES_MIN: usize = 8 << 10;

pub(super) struct Judge<'a> {
    table: &'a Table,
    conditions: Cursor<'a>,
    returns_rows: bool,
    cells: Cells,
    outcomes: Vec<u8>,
    bytes_max: usize,
    pub has_failures: bool,
}

impl<'a> Judge<'a> {
    pub fn new(table: &'a Table, terms: &'a Terms) -> Self {
        Self {
            table,
            conditions: Cursor::new(&terms.conditions),
            returns_rows: terms.returns_rows,
            cells: Cells::default(),
            outcomes: Verdict::begin_list(table.schema_id),
            bytes_max: (OUTCOMES_BYTES_MAX / (1 + terms.sharers as usize))
                .max(SHARE_BYTES_MIN + 2 * terms.conditions.len()),
            has_failures: false,
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.outcomes.len()
    }

    /// Whether the next record's condition holds of its key's row. If so, its outcome has yet to be noted.
    pub fn admits(&mut self, row: Option<&[u8]>) -> Result<bool> {
        let holds = Test::next_in(&mut self.conditions)?.holds(self.table.columns(), row, &mut self.cells)?;
        if !holds {
            self.note(Verdict::ConditionFailed(row))?;
        }
        Ok(holds)
    }

    pub fn note(&mut self, verdict: Verdict) -> Result<()> {
        self.has_failures |= !matches!(verdict, Verdict::Applied(_));
        match verdict {
            Verdict::Applied(_) if !self.returns_rows => Verdict::Applied(None).append_to(&mut self.outcomes),
            verdict => verdict.append_to(&mut self.outcomes),
        }
        if self.outcomes.len() > self.bytes_max {
            bail!(TooLarge, "the rows to return take more than their bucket's share of 64 MiB; send fewer at once");
        }
        Ok(())
    }

    /// Takes back what was applied. `row_before` gives a record's row as it was before the batch.
    pub fn abort(&mut self, mut row_before: impl FnMut(usize) -> Result<Option<Vec<u8>>>) -> Result<()> {
        let earlier = std::mem::replace(&mut self.outcomes, Verdict::begin_list(self.table.schema_id));
        let (mut verdicts, mut record) = (Verdict::open_list(&earlier)?.1, 0);
        while !verdicts.rest.is_empty() {
            let row = row_before(record)?;
            self.note(match Verdict::next_in(&mut verdicts)? {
                Verdict::Applied(_) | Verdict::Aborted(_) => Verdict::Aborted(row.as_deref()),
                Verdict::ConditionFailed(_) => Verdict::ConditionFailed(row.as_deref()),
                refused => refused,
            })?;
            record += 1;
        }
        Ok(())
    }

    pub fn finish(self) -> Bytes {
        self.outcomes.into()
    }
}
