//! A copy of a table that is kept by its feed, and notices any gap or repeat in that.

use std::collections::BTreeMap;

use tabletd_client::{Changes, ChangesFrom, Event, Op, Result, TableClient, Value};

use super::number;

/// For a table whose first column is an integer key.
#[derive(Clone, Default)]
pub struct Mirror {
    /// By partition and key.
    pub rows: BTreeMap<(String, i64), Vec<Value>>,
    pub cursor: Option<String>,
    pub dropped: Vec<String>,
    pub changes: usize,
    /// Without before-images, it can only notice an update that changes nothing.
    pub is_blind: bool,
}

impl Mirror {
    /// From its cursor, or else with a snapshot.
    pub async fn open(&self, table: &TableClient, follow: bool) -> Result<Changes> {
        let mut from = ChangesFrom::default();
        (from.snapshot, from.follow, from.cursor) = (true, follow, self.cursor.clone());
        table.changes(from).await
    }

    /// Says whether there was another event.
    pub async fn step(&mut self, changes: &mut Changes) -> Result<bool> {
        let Some(event) = changes.next_event().await? else { return Ok(false) };
        self.apply(event, changes.cursor());
        Ok(true)
    }

    pub fn apply(&mut self, event: Event, cursor: String) {
        self.cursor = Some(cursor);
        if let Event::PartitionDropped(name) = &event {
            self.rows.retain(|(partition, _), _| partition != name);
            self.dropped.push(name.clone());
        }
        let Event::Changes(changes) = event else { return };
        self.changes += changes.len();
        for change in changes {
            let key = (change.partition.clone(), number(&change.row[0]));
            match change.op {
                Op::UpdateAfter if self.is_blind => {
                    assert_ne!(self.rows.insert(key, change.row.clone()), Some(change.row))
                }
                Op::Insert | Op::UpdateAfter => {
                    assert_eq!(self.rows.insert(key, change.row.clone()), None, "{change:?}")
                }
                _ => assert_eq!(self.rows.remove(&key).as_ref(), Some(&change.row), "{change:?}"),
            }
        }
    }

    pub async fn catch_up(&mut self, table: &TableClient) -> Result<()> {
        let mut changes = self.open(table, false).await?;
        while self.step(&mut changes).await? {}
        Ok(())
    }

    /// For a table that nobody writes to.
    pub async fn check(&mut self, table: &TableClient) {
        self.catch_up(table).await.unwrap();
        let (mut scan, mut count) = (table.scan(None, None).await.unwrap(), 0);
        while let Some(page) = scan.next_page().await.unwrap() {
            for row in &page {
                let partition = table.table.partition_name(|column| &row[column]).unwrap();
                assert_eq!(self.rows.get(&(partition, number(&row[0]))), Some(row));
            }
            count += page.len();
        }
        assert_eq!(self.rows.len(), count);
    }
}
