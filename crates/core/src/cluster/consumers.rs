//! The cursors that named readers of changelogs have committed.
//!
//! A consumer follows its table through renames. It also stays with the name, so that it is refused, and not started
//! afresh, when another table has taken that.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ClusterState;
use crate::model::text::quote;
use crate::model::{Result, TableId, TablePath, bail};

const CONSUMERS_MAX: usize = 1000;
const CURSOR_BYTES_MAX: usize = 32 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub struct Consumer {
    table: TableId,
    /// At its last commit.
    path: TablePath,
    pub name: String,
    pub cursor: String,
    pub committed_ms: i64,
}

impl ClusterState {
    /// Its table's present name, or its last.
    pub fn path_of<'a>(&'a self, consumer: &'a Consumer) -> &'a TablePath {
        self.tables.get(&consumer.table).map_or(&consumer.path, |entry| &entry.table.path)
    }

    /// Its place among the consumers.
    pub fn find_consumer(&self, path: &TablePath, name: &str) -> Option<usize> {
        let (table, mut consumers) = (self.table(path).ok().map(|entry| entry.table.id), self.consumers.iter());
        let own = consumers.clone().position(|consumer| consumer.name == name && Some(consumer.table) == table);
        own.or_else(|| consumers.position(|consumer| consumer.name == name && consumer.path == *path))
    }

    pub(super) fn save_consumer(&mut self, path: TablePath, name: String, cursor: String, now_ms: i64) -> Result<()> {
        TablePath::check_name("consumer", &name)?;
        let table = self.table(&path)?.table.id;
        let may_replace =
            |place: &usize| self.tables.get(&self.consumers[*place].table).is_none_or(|own| own.table.id == table);
        let place = self.find_consumer(&path, &name).filter(may_replace);
        let others = || self.consumers.iter().enumerate().filter(|(other, _)| Some(*other) != place);
        let size_bytes = cursor.len() + others().map(|(_, other)| other.cursor.len()).sum::<usize>();
        if others().count() >= CONSUMERS_MAX || size_bytes > CURSOR_BYTES_MAX {
            bail!(TooLarge, "the cluster keeps at most {CONSUMERS_MAX} consumers, with 32 MiB of cursors in all");
        }
        let consumer = Arc::new(Consumer { table, path, name, cursor, committed_ms: now_ms });
        match place {
            Some(place) => self.consumers[place] = consumer,
            None => self.consumers.push(consumer),
        }
        Ok(())
    }

    pub(super) fn delete_consumer(&mut self, path: &TablePath, name: &str) -> Result<()> {
        let Some(place) = self.find_consumer(path, name) else {
            bail!(InvalidRequest, "table {path} has no consumer {}", quote(name));
        };
        self.consumers.remove(place);
        Ok(())
    }
}
