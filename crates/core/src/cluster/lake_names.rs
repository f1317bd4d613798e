//! Which names lakes have. A lake outlives its table, so no name is given twice.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::ClusterState;
use crate::model::{FormatLevel, LakeName, Result, Table, TableId, TableOptions, TablePath, bail};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct LakeNames {
    given: BTreeSet<TablePath>,
    /// A table up to this id may have left a lake whose name ends with its id.
    pub last_of_first_level: TableId,
}

impl LakeNames {
    pub fn is_blank(&self) -> bool {
        self.given.is_empty() && self.last_of_first_level == 0
    }

    fn is_taken(&self, path: &TablePath) -> bool {
        let id = path.table.rsplit_once('_').and_then(|(_, id)| id.parse().ok());
        self.given.contains(path) || id.is_some_and(|id| (1..=self.last_of_first_level).contains(&id))
    }

    pub fn note(&mut self, table: &Table) {
        self.given.extend(table.history.lake.clone().filter(|name| !name.is_apart).map(|name| name.path));
    }
}

impl ClusterState {
    fn lacks_lake_name(&self, table: &Table) -> bool {
        self.format_level >= FormatLevel::SECOND && table.history.lake.is_none() && !self.lakes.contains_key(&table.id)
    }

    /// Those in remote storage, of which a backup may lack the newest.
    pub fn learn_lake_names(&mut self, found: Vec<TablePath>) {
        self.lake_names.given.extend(found);
    }

    pub(super) fn check_lake_name(&self, table: &Table) -> Result<()> {
        let keys = [TableOptions::LAKE_DATABASE, TableOptions::LAKE_TABLE];
        let Some(key) = keys.into_iter().find(|key| table.descriptor.options.contains_key(*key)) else { return Ok(()) };
        let wanted = table.wanted_lake_path();
        match table.history.lake {
            None if !self.lacks_lake_name(table) => {
                bail!(InvalidAlter, "{key} cannot be altered once the table has had a lake")
            }
            None if self.lake_names.is_taken(&wanted) && table.options.lake => {
                bail!(
                    InvalidConfig,
                    "another table has had the lake {wanted}; choose another {}",
                    TableOptions::LAKE_TABLE
                )
            }
            _ => Ok(()),
        }
    }

    /// Unless it has a name.
    pub(super) fn name_lake(&mut self, table: &mut Table) {
        if self.lacks_lake_name(table) {
            let wanted = table.wanted_lake_path();
            let is_apart = self.lake_names.is_taken(&wanted);
            table.history.lake =
                Some(LakeName { path: if is_apart { table.path_with_id() } else { wanted }, is_apart });
            self.lake_names.note(table);
        }
    }
}
