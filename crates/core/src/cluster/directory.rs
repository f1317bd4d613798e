//! Finds tables by name and by public id, and knows the size of all their definitions, without going through them.

use std::sync::Arc;

use imbl::OrdMap;

use super::state::{ClusterState, TableEntry, differences};
use crate::model::{BucketId, Result, TableId, TablePath, error};

/// It follows from the tables, so it is not stored.
#[derive(Clone, Debug, Default)]
pub(super) struct Directory {
    listed: OrdMap<TableId, Arc<TableEntry>>,
    ids: OrdMap<TablePath, TableId>,
    by_public_id: OrdMap<TableId, TableId>,
    pub size_bytes: usize,
}

impl ClusterState {
    /// It costs as much as has changed since the last command.
    pub(super) fn current_directory(&self) -> Directory {
        let mut directory = Directory { listed: self.tables.clone(), ..self.directory.clone() };
        for (id, old, new) in differences(&self.directory.listed, &self.tables) {
            if let Some(TableEntry { table, .. }) = old.map(|old| &**old) {
                directory.size_bytes -= table.descriptor.size_bytes();
                directory.by_public_id.remove(&table.public_id());
                if directory.ids.get(&table.path) == Some(&id) {
                    directory.ids.remove(&table.path);
                }
            }
            if let Some(TableEntry { table, .. }) = new.map(|new| &**new) {
                directory.size_bytes += table.descriptor.size_bytes();
                directory.ids.insert(table.path.clone(), id);
                directory.by_public_id.insert(table.public_id(), id);
            }
        }
        directory
    }

    /// By the id that clients know it by.
    pub fn public_table(&self, id: TableId) -> Result<&Arc<TableEntry>> {
        let found = self.current_directory().by_public_id.get(&id).and_then(|id| self.tables.get(id));
        found.ok_or_else(|| error!(TableNotExist, "table {id} does not exist"))
    }

    /// An id that is no longer valid gives a bucket that does not exist.
    pub fn stored_bucket(&self, public: BucketId) -> BucketId {
        BucketId { table: self.public_table(public.table).map_or(0, |entry| entry.table.id), ..public }
    }

    pub fn table(&self, path: &TablePath) -> Result<&Arc<TableEntry>> {
        let found = self.current_directory().ids.get(path).and_then(|id| self.tables.get(id));
        found.ok_or_else(|| error!(TableNotExist, "table {path} does not exist"))
    }
}
