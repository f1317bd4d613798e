use serde::{Deserialize, Serialize};

use super::text::quote;
use super::{Field, Result, bail, nearest};

/// Fluss's connectors add columns with these names.
const RESERVED_NAMES: [&str; 6] =
    ["__offset", "__timestamp", "__bucket", "_change_type", "_log_offset", "_commit_timestamp"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Schema {
    pub columns: Vec<Field>,
    pub primary_key: Vec<String>,
}

impl Schema {
    pub fn new(columns: Vec<Field>, primary_key: Vec<String>) -> Self {
        Self { columns, primary_key }
    }

    /// The position of a column. The error suggests the nearest name.
    pub fn position(&self, name: &str) -> Result<usize> {
        position(&self.columns, name)
    }

    pub(super) fn positions(&self, role: &str, names: &[String]) -> Result<Vec<usize>> {
        let mut positions = Vec::new();
        for name in names {
            let position = self.position(name).map_err(|e| e.context(role))?;
            if positions.contains(&position) {
                bail!(InvalidTable, "the {role} names {} twice", quote(name));
            }
            if self.columns[position].data_type.is_nested() {
                bail!(InvalidTable, "column {} is nested, so it cannot be in the {role}", quote(name));
            }
            positions.push(position);
        }
        Ok(positions)
    }

    pub(super) fn check(&self) -> Result<()> {
        Field::check_all(&self.columns, 0)?;
        if let Some(column) = self.columns.iter().find(|column| RESERVED_NAMES.contains(&column.name.as_str())) {
            bail!(InvalidTable, "the column name {} is reserved", quote(&column.name));
        }
        if self.primary_key.is_empty() {
            bail!(InvalidTable, "a table needs a primary key; log tables are not supported");
        }
        Ok(())
    }
}

pub fn position(fields: &[Field], name: &str) -> Result<usize> {
    match fields.iter().position(|field| field.name == name) {
        Some(position) => Ok(position),
        None => {
            let hint = nearest(name, fields.iter().map(|field| field.name.as_str()));
            bail!(InvalidRecord, "there is no column {}{hint}", quote(name))
        }
    }
}
