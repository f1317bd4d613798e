//! Undoing drops, and going back to earlier rows. A [`TableClient`] from before a rename or a drop stays refused.

use std::time::Duration;

use super::{Client, TableClient, admin};
use crate::model::Result;
use crate::{proto, wire};

const POLL: Duration = Duration::from_millis(200);

impl Client {
    /// Drops a table for good. If none has the name, it deletes the dropped ones that had it.
    pub async fn purge_table(&self, name: &str, if_exists: bool) -> Result<()> {
        let request = proto::DropTableRequest { table: name.into(), if_exists, purge: true };
        admin!(self.router, drop_table, request).await.map(drop)
    }

    /// Brings back the last table that was dropped under `name`. Requests wait while it loads its rows.
    pub async fn undrop_table(&self, name: &str, new_name: Option<&str>) -> Result<()> {
        let request = proto::UndropTableRequest { table: name.into(), new_name: new_name.unwrap_or_default().into() };
        admin!(self.router, undrop_table, request).await.map(drop)
    }

    pub async fn rename_table(&self, name: &str, new_name: &str) -> Result<()> {
        let request = proto::RenameTableRequest { table: name.into(), new_name: new_name.into() };
        admin!(self.router, rename_table, request).await.map(drop)
    }

    /// Makes a new table with the rows that `name` had at a time, in milliseconds since 1970, and returns once it exists.
    /// `progress` is told how many buckets have been copied, and of how many. The cluster goes on if the caller does not.
    pub async fn restore_table(
        &self,
        name: &str,
        time_ms: i64,
        new_name: &str,
        mut progress: impl FnMut(u32, u32),
    ) -> Result<()> {
        let request = proto::RestoreTableRequest { table: name.into(), time_ms, new_name: new_name.into() };
        admin!(self.router, restore_table, request).await?;
        loop {
            let request = proto::DescribeRestoreRequest { new_name: new_name.into() };
            let restore = admin!(self.router, describe_restore, request).await?;
            wire::outcome(restore.failure)?;
            if restore.is_copied {
                return Ok(());
            }
            progress(restore.copied_buckets, restore.buckets);
            tokio::time::sleep(POLL).await;
        }
    }
}

impl TableClient {
    /// Brings back the last partition that was dropped, or has expired, under this name.
    pub async fn undrop_partition(&self, name: &str) -> Result<()> {
        let request = proto::UndropPartitionRequest { table: self.table.path.to_string(), partition: name.into() };
        admin!(self.router, undrop_partition, request).await.map(drop)
    }
}
