//! Rows as Arrow columns, and back.

mod from_rows;
pub(super) mod ipc;
#[cfg(any(test, feature = "samples"))]
pub mod samples;
#[cfg(test)]
mod tests;
mod to_rows;
mod types;

pub use from_rows::{from_rows, from_rows_clamped};
pub use to_rows::{stored_to_rows, to_rows};
pub use types::schema;

use super::row::in_column;
use crate::model::{Error, Result, bail, error};

/// A null takes a bit in a row but its full width in Arrow, so a few small rows could otherwise
/// ask for any amount of memory.
#[derive(Default)]
struct NullBudget {
    spent_bytes: usize,
}

impl NullBudget {
    fn spend(&mut self, size_bytes: usize) -> Result<()> {
        self.spent_bytes += size_bytes;
        if self.spent_bytes > 1 << 30 {
            bail!(TooLarge, "the nulls of one batch take more than 1 GiB as Arrow");
        }
        Ok(())
    }
}

fn invalid(error: arrow_schema::ArrowError) -> Error {
    error!(InvalidRecord, "{error}")
}
