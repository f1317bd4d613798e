//! Reads of the rows of this server's buckets.

use bytes::Bytes;

use super::hosted::{Address, Hosted, OVERHEAD_BYTES, PAGE_BYTES};
use crate::kv::Page;
use crate::model::{BucketId, Result};
use crate::replica::{IfSealed, Read, RowsView};
use crate::runtime::Permit;
use crate::store::OnDisk;

/// The rows whose keys start with `prefix` and come after `after`.
#[derive(Clone)]
pub struct PageRequest {
    pub bucket: BucketId,
    pub prefix: Bytes,
    pub after: Bytes,
    pub max_rows: usize,
    /// Serving them means the bucket's own rows, which the historical partition never stands in for.
    pub if_sealed: IfSealed,
}

impl Hosted {
    /// A value for each key, empty if there is no row, with the permit to hold until they have been encoded.
    pub(super) async fn lookup(&self, address: &Address, keys: Vec<Bytes>) -> Result<(Vec<Bytes>, Permit)> {
        match self.resolve(address)? {
            // Boxed, so that the usual lookup's future stays small.
            Some((place, _)) => Box::pin(self.lookup_historical(place, keys)).await,
            None => self.lookup_local(address.bucket, keys).await,
        }
    }

    pub(super) async fn scan(&self, request: PageRequest) -> Result<Page> {
        let PageRequest { bucket: id, prefix, after, max_rows, if_sealed } = request;
        let mut permit = self.budget.reads.reserve(PAGE_BYTES / 4).await?;
        if if_sealed == IfSealed::Refuse
            && let Some((place, _)) = self.resolve(&id.into())?
        {
            return self.scan_historical(place, prefix, after, max_rows).await;
        }
        let RowsView::<OnDisk> { reader, opening, .. } = self.read(id, Read::Rows(if_sealed)).await?;
        // A failure is met again by the read, which tells the bucket.
        let ready = if reader.is_blank() { None } else { reader.ready().await.ok() };
        let read = move || {
            let (page, _ready) = (reader.page(&prefix, &after, max_rows, PAGE_BYTES)?, ready);
            // Here, so that only as many pages are uncharged as there are threads. Sending copies a large one twice.
            permit.try_resize(page.size_bytes() + 2 * page.size_bytes().saturating_sub(2 * PAGE_BYTES))?;
            Ok((page, permit))
        };
        self.offload(id, opening, read).await.map(|(page, _permit)| page)
    }

    /// Of a bucket of the historical partition itself, it counts the local entries.
    pub(super) async fn count(&self, id: BucketId) -> Result<u64> {
        let routes = self.membership.routes.table(id.table);
        if routes.as_ref().is_some_and(|routes| routes.table.is_log() && !routes.has_ended(id)) {
            return self
                .offsets(id, None)
                .await
                .map(|offsets| offsets.high_watermark - offsets.log_start - offsets.lost.count());
        }
        if routes.is_some_and(|routes| routes.physical(id) != id)
            && let Some((place, _)) = self.resolve(&id.into())?
        {
            return self.count_historical(place).await;
        }
        let _permit = self.budget.reads.reserve(OVERHEAD_BYTES).await?;
        match self.rows(id).await? {
            RowsView { count: Some(count), .. } => Ok(count),
            RowsView { reader, opening, .. } => self.offload(id, opening, move || reader.count_by_scanning()).await,
        }
    }
}
