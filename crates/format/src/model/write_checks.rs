//! What a table lets a write do.

use super::text::quote;
use super::{DeleteBehavior, MergeEngine, Result, Table, bail};

impl Table {
    pub fn refuse_auto_increment<T>(&self, column: usize) -> Result<T> {
        let name = quote(&self.columns()[column].name);
        bail!(InvalidTargetColumns, "column {name} is filled in by the server, so a write must leave it out")
    }

    pub fn check_delete(&self) -> Result<()> {
        self.check_keyed()?;
        let advice = match (self.options.delete_behavior, &self.options.merge_engine) {
            (DeleteBehavior::Allow | DeleteBehavior::Ignore, _) => return Ok(()),
            (DeleteBehavior::Disable, _) => {
                bail!(DeletionDisabled, "table {} has table.delete.behavior=DISABLE", self.path)
            }
            (DeleteBehavior::Unchosen, MergeEngine::Aggregation(_)) => "ALLOW to delete rows, or to IGNORE",
            (DeleteBehavior::Unchosen, _) => "IGNORE",
        };
        bail!(
            DeletionDisabled,
            "the merge engine of table {} keeps every row; \
             set table.delete.behavior to {advice} to have deletes succeed and do nothing",
            self.path
        )
    }

    /// Sorts the columns of a partial update. Naming every writable column is a full write, which is empty.
    pub fn check_targets(&self, mut columns: Vec<u32>) -> Result<Vec<u32>> {
        columns.sort_unstable();
        columns.dedup();
        if let Some(column) = columns.last().filter(|column| **column as usize >= self.columns().len()) {
            bail!(InvalidTargetColumns, "there is no column at position {column}");
        }
        if let Some(column) = self.auto_increment.filter(|column| columns.contains(&(*column as u32))) {
            return self.refuse_auto_increment(column);
        }
        if columns.is_empty() || columns.len() + self.auto_increment.iter().len() == self.columns().len() {
            return Ok(Vec::new());
        }
        self.check_keyed()?;
        if matches!(self.options.merge_engine, MergeEngine::FirstRow | MergeEngine::Versioned { .. }) {
            bail!(InvalidTargetColumns, "the first_row and versioned merge engines do not allow partial updates");
        }
        if let Some(column) = self.primary_key.iter().find(|key| columns.binary_search(&(**key as u32)).is_err()) {
            let name = quote(&self.columns()[*column].name);
            bail!(InvalidTargetColumns, "a partial update must include the key column {name}");
        }
        Ok(columns)
    }
}
