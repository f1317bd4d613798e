//! Rows as Arrow columns, and back.

mod from_rows;
mod to_rows;
mod types;

pub use from_rows::from_rows;
pub use to_rows::to_rows;
pub use types::schema;

use crate::model::text::quote;
use crate::model::{Error, Field, error};

fn invalid(error: arrow_schema::ArrowError) -> Error {
    error!(InvalidRecord, "{error}")
}

fn in_column(error: Error, field: &Field) -> Error {
    error.context(format_args!("column {}", quote(&field.name)))
}
