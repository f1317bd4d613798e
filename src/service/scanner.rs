//! A scan of one bucket as of one moment. It reads a checkpoint of its own, so it holds up neither
//! the bucket nor a change of leader. That is open only while a page is read: clients begin the scans
//! of all buckets at once.

use std::sync::Arc;

use bytes::Bytes;
use tabletd_core::rows::{Applied, Lifetime, RowOps};

use super::hosted::{Hosted, IfExpired, PAGE_BYTES};
use crate::kv::Page;
use crate::model::{BucketId, Result, bail};
use crate::replica::RowsView;
use crate::runtime::Pool;
use crate::store::{Disks, Scratch};

#[derive(Clone)]
pub struct Scanner {
    disks: Arc<Disks>,
    pool: Pool,
    copy: Arc<Scratch>,
    lifetime: Option<Lifetime>,
    after: Bytes,
    /// The rows are those that the changelog gives up to here.
    pub applied: Applied,
}

impl Hosted {
    pub(super) async fn scanner(&self, id: BucketId, if_expired: IfExpired) -> Result<Scanner> {
        if self.is_historical(&id.into()) {
            bail!(InvalidPartition, "an expired partition cannot be scanned as of one moment; read it from the lake");
        }
        let (RowsView { reader, opening, applied: viewed, .. }, disks) = (self.rows(id).await?, self.disks.clone());
        let (copy, applied) = self.offload(id, opening, move || disks.copy_rows(&reader)).await?;
        let (disks, pool) = (self.disks.clone(), self.budget.reads.clone());
        let (copy, lifetime) = (Arc::new(copy), self.lifetime(id, if_expired)?);
        Ok(Scanner { disks, pool, copy, lifetime, after: Bytes::new(), applied: applied.or_later(viewed) })
    }
}

impl Scanner {
    /// The next values, and whether there may be more.
    pub async fn next(&mut self, max_rows: usize, max_bytes: usize) -> Result<(Vec<Bytes>, bool)> {
        loop {
            let page = self.page(Bytes::new(), self.after.clone(), max_rows, max_bytes.min(PAGE_BYTES)).await?;
            self.after = page.resume_after;
            if !page.values.is_empty() || self.after.is_empty() {
                return Ok((page.values, !self.after.is_empty()));
            }
        }
    }

    pub(super) async fn page(&self, prefix: Bytes, after: Bytes, max_rows: usize, max_bytes: usize) -> Result<Page> {
        let (disks, copy, mut permit) = (self.disks.clone(), self.copy.clone(), self.pool.reserve(max_bytes).await?);
        let lifetime = self.lifetime.clone();
        let read = move || {
            let rows = disks.open_copy(&copy)?;
            let page = rows.reader().visible_page((&prefix, &after), lifetime.as_ref(), max_rows, max_bytes)?;
            permit.try_resize(page.size_bytes()).map(|()| page)
        };
        Ok(Page { applied: self.applied, ..self.disks.scanners.run(read).await? })
    }
}
