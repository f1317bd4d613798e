//! What a table's lake is called.

use serde::{Deserialize, Serialize};

use super::{Table, TableOptions, TablePath};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LakeName {
    pub path: TablePath,
    /// An earlier lake has the table's own name. Fluss 0.9 would read that one, so this is in another warehouse.
    pub is_apart: bool,
}

impl Table {
    /// Release 0.1 gave its lakes the table's id, and noted no name.
    pub fn lake_name(&self) -> LakeName {
        let of_first_level = || LakeName { path: self.path_with_id(), is_apart: false };
        self.history.lake.clone().unwrap_or_else(of_first_level)
    }

    /// No other table ever has it.
    pub fn path_with_id(&self) -> TablePath {
        let TablePath { database, table } = self.first_path().clone();
        TablePath { database, table: format!("{table}_{}", self.stored_id()) }
    }

    pub fn wanted_lake_path(&self) -> TablePath {
        let named = |key, own: &String| self.descriptor.options.get(key).unwrap_or(own).clone();
        TablePath {
            database: named(TableOptions::LAKE_DATABASE, &self.path.database),
            table: named(TableOptions::LAKE_TABLE, &self.path.table),
        }
    }
}
