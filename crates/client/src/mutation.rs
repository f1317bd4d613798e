//! Writes with conditions, and what becomes of them.

use std::sync::Arc;

use bytes::Bytes;

use crate::TableClient;
use crate::model::{Error, Field, Result, Table, Value};
use crate::record::{Condition, Verdict, decode_row};

/// One row's write.
#[derive(Clone, Debug)]
pub struct Mutation {
    pub(crate) action: Action,
    pub(crate) condition: Option<Condition>,
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    /// No targets means all columns.
    Upsert {
        row: Vec<Value>,
        targets: Vec<u32>,
    },
    Delete {
        key: Vec<Value>,
    },
}

impl Mutation {
    pub fn upsert(row: Vec<Value>) -> Self {
        Self::of_columns(row, Vec::new())
    }

    /// One cell for each column. Those that are `None` keep their values.
    pub fn partial(cells: Vec<Option<Value>>) -> Self {
        Self::of_cells(cells, true)
    }

    pub fn delete(key: Vec<Value>) -> Self {
        Self { action: Action::Delete { key }, condition: None }
    }

    /// Unless this holds of the key's row, nothing is written.
    pub fn when(self, condition: Condition) -> Self {
        Self { condition: Some(condition), ..self }
    }

    #[doc(hidden)]
    pub fn of_cells(cells: Vec<Option<Value>>, partial: bool) -> Self {
        let targets =
            (0..).zip(&cells).filter(|(_, cell)| partial && cell.is_some()).map(|(column, _)| column).collect();
        Self::of_columns(cells.into_iter().map(|cell| cell.unwrap_or(Value::Null)).collect(), targets)
    }

    #[doc(hidden)]
    pub fn of_columns(row: Vec<Value>, targets: Vec<u32>) -> Self {
        Self { action: Action::Upsert { row, targets }, condition: None }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct WriteOptions {
    /// All are applied, or none. Their rows must be in one bucket.
    pub atomic: bool,
    /// Each that is applied gives the row that resulted.
    pub return_rows: bool,
}

/// A row is `None` if the key has none.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// With the row that resulted, if that was asked for.
    Applied(Option<Vec<Value>>),
    /// With the key's current row.
    ConditionFailed(Option<Vec<Value>>),
    /// Another row of the atomic write has failed. With this key's current row.
    Aborted(Option<Vec<Value>>),
    /// If the error is retriable, the write may or may not have been applied.
    Failed(Error),
}

/// Those of a write, as its buckets gave them.
#[doc(hidden)]
pub struct Outcomes {
    /// It knows the schemas of their rows.
    pub(crate) knowing: Arc<Table>,
    pub(crate) table: TableClient,
    /// Empty unless the write was conditional.
    pub(crate) of_group: Vec<Result<Bytes>>,
    pub(crate) group_of_row: Vec<u32>,
}

impl Outcomes {
    pub fn size_bytes(&self) -> usize {
        self.of_group.iter().flatten().map(Bytes::len).sum()
    }

    pub fn columns(&self) -> &[Field] {
        self.table.table.columns()
    }

    /// One for each row, in order.
    pub fn each(&self) -> impl Iterator<Item = Result<Outcome>> {
        let mut lists = Vec::from_iter(self.of_group.iter().map(|list| Verdict::open_list(list.as_ref().ok()?).ok()));
        self.group_of_row.iter().map(move |group| {
            match (&self.of_group[*group as usize], &mut lists[*group as usize]) {
                (Err(error), _) => Ok(Outcome::Failed(error.clone())),
                (Ok(_), None) => Ok(Outcome::Applied(None)),
                (Ok(_), Some((schema_id, verdicts))) => self.decode(*schema_id, Verdict::next_in(verdicts)?),
            }
        })
    }

    fn decode(&self, schema_id: u16, verdict: Verdict) -> Result<Outcome> {
        let decode = |row| decode_row(self.knowing.columns_at(schema_id)?, row).map(|row| self.table.fit(row));
        Ok(match verdict {
            Verdict::Applied(row) => Outcome::Applied(row.map(decode).transpose()?),
            Verdict::ConditionFailed(row) => Outcome::ConditionFailed(row.map(decode).transpose()?),
            Verdict::Aborted(row) => Outcome::Aborted(row.map(decode).transpose()?),
            Verdict::Refused(error) => Outcome::Failed(error),
        })
    }
}
