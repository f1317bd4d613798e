use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::text::quote;
use super::{Field, Result, TypeKind, bail, error, nearest};

/// Fluss's connectors add columns with these names.
const RESERVED_NAMES: [&str; 6] =
    ["__offset", "__timestamp", "__bucket", "_change_type", "_log_offset", "_commit_timestamp"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Schema {
    pub columns: Vec<Field>,
    /// Empty for a log table, which only takes appends.
    pub primary_key: Vec<String>,
    /// An `INT` or `BIGINT` column that is filled in when a row is inserted.
    #[serde(default)]
    pub auto_increment: Option<String>,
}

impl Schema {
    pub fn new(columns: Vec<Field>, primary_key: Vec<String>) -> Self {
        Self { columns, primary_key, auto_increment: None }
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

    pub(super) fn auto_increment_position(&self) -> Result<Option<usize>> {
        let Some(name) = &self.auto_increment else { return Ok(None) };
        let column = self.position(name).map_err(|e| error!(InvalidTable, "auto-increment: {e}"))?;
        if self.primary_key.is_empty() || self.primary_key.contains(name) {
            bail!(
                InvalidTable,
                "the auto-increment column {} must be outside the key of a table that has one",
                quote(name)
            );
        }
        if !matches!(self.columns[column].data_type.kind, TypeKind::Int | TypeKind::BigInt) {
            bail!(InvalidTable, "the auto-increment column {} must be an INT or a BIGINT", quote(name));
        }
        Ok(Some(column))
    }

    pub(super) fn check(&self) -> Result<()> {
        Field::check_all(&self.columns, 0)?;
        if let Some(column) = self.columns.iter().find(|column| RESERVED_NAMES.contains(&column.name.as_str())) {
            bail!(InvalidTable, "the column name {} is reserved", quote(&column.name));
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

/// Finds `count` columns by name, in time that grows with the columns and not with their square.
pub fn finder<'a>(fields: &'a [Field], count: usize) -> impl Fn(&str) -> Result<usize> + 'a {
    let indexed = if count > 32 { fields } else { &[] };
    let index: HashMap<_, _> = indexed.iter().map(|field| field.name.as_str()).zip(0..).collect();
    move |name| index.get(name).map_or_else(|| position(fields, name), |position| Ok(*position))
}
