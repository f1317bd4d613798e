//! A scan of one bucket as of one moment. It reads a checkpoint of its own, so it holds up neither
//! the bucket nor a change of leader.

use std::sync::Arc;

use bytes::Bytes;
use tempfile::TempDir;

use super::bucket::{Read, RowsView};
use super::serving::PAGE_BYTES;
use super::{Address, Host, Replicas};
use crate::kv::Tablet;
use crate::model::{BucketId, Offset, Result, bail};
use crate::runtime::Permit;

pub struct Scanner {
    host: Arc<Host>,
    /// Taken only to be dropped.
    copy: Option<(Tablet, TempDir)>,
    after: Bytes,
    /// The rows are those that the changelog gives up to here.
    pub offset: Offset,
    _permit: Permit,
}

impl Replicas {
    pub async fn scanner(&self, id: BucketId) -> Result<Scanner> {
        if self.is_historical(&Address::from(id)) {
            bail!(InvalidPartition, "an expired partition cannot be scanned as of one moment; read it from the lake");
        }
        let (_permit, host) = (self.host.budget.reads.try_acquire(PAGE_BYTES / 4)?, self.host.clone());
        let RowsView { reader, term, .. } = self.read(id, Read::Rows).await?;
        self.offload(id, term, false, move || {
            let scratch = host.scratch()?;
            let offset = reader.checkpoint(&host.engine, &scratch.path().join("kv"))?.offset;
            let copy = Some((Tablet::open_read_only(&host.engine, &scratch.path().join("kv"))?, scratch));
            Ok(Scanner { host, copy, after: Bytes::new(), offset, _permit })
        })
        .await
    }
}

impl Scanner {
    /// The next values, and whether there may be more.
    pub async fn next(&mut self, max_rows: usize, max_bytes: usize) -> Result<(Vec<Bytes>, bool)> {
        let (reader, after) = (self.copy.as_ref().expect("it is open").0.reader().clone(), self.after.clone());
        let page =
            self.host.readers.run(move || reader.page(&[], &after, max_rows, max_bytes.min(4 * PAGE_BYTES))).await?;
        self.after = page.resume_after;
        Ok((page.values, !self.after.is_empty()))
    }
}

impl Drop for Scanner {
    fn drop(&mut self) {
        let copy = self.copy.take();
        tokio::task::spawn_blocking(move || drop(copy));
    }
}
