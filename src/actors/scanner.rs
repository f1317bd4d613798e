//! A scan of one bucket as of one moment. It reads a checkpoint of its own, so it holds up neither
//! the bucket nor a change of leader. That is open only while a page is read: clients begin the scans
//! of all buckets at once.

use std::sync::Arc;

use bytes::Bytes;
use tempfile::TempDir;

use super::bucket::{Read, RowsView};
use super::serving::PAGE_BYTES;
use super::{Address, Host, Replicas};
use crate::kv::Tablet;
use crate::model::{BucketId, Offset, Result, bail};

pub struct Scanner {
    host: Arc<Host>,
    scratch: Arc<TempDir>,
    after: Bytes,
    /// The rows are those that the changelog gives up to here.
    pub offset: Offset,
}

impl Replicas {
    pub async fn scanner(&self, id: BucketId) -> Result<Scanner> {
        if self.is_historical(&Address::from(id)) {
            bail!(InvalidPartition, "an expired partition cannot be scanned as of one moment; read it from the lake");
        }
        let (RowsView { reader, term, .. }, host) = (self.read(id, Read::Rows).await?, self.host.clone());
        self.offload(id, term, false, move || {
            let scratch = Arc::new(host.scratch()?);
            let offset = reader.checkpoint(&host.engine, &scratch.path().join("kv"))?.offset;
            Ok(Scanner { host, scratch, after: Bytes::new(), offset })
        })
        .await
    }
}

impl Scanner {
    /// The next values, and whether there may be more.
    pub async fn next(&mut self, max_rows: usize, max_bytes: usize) -> Result<(Vec<Bytes>, bool)> {
        let (host, scratch, after, max_bytes) =
            (self.host.clone(), self.scratch.clone(), self.after.clone(), max_bytes.min(PAGE_BYTES));
        let mut permit = host.budget.reads.charge(0);
        permit.grow_patiently(max_bytes).await?;
        let read = move || {
            Tablet::open_read_only(&host.engine, &scratch.path().join("kv"))?.reader().page(
                &[],
                &after,
                max_rows,
                max_bytes,
            )
        };
        let page = self.host.readers.run(read).await?;
        self.after = page.resume_after;
        Ok((page.values, !self.after.is_empty()))
    }
}
