//! Reads of the rows of this server's buckets.

use bytes::Bytes;

use super::hosted::{Address, Hosted, IfExpired, OVERHEAD_BYTES, PAGE_BYTES};
use crate::kv::Page;
use crate::model::{BucketId, ErrorCode, PartitionId, Result};
use crate::record::{Cells, Test};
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
    pub if_expired: IfExpired,
    /// An encoded condition.
    pub filter: Bytes,
    /// Whether to keep the rows as they are, if they take more than one page.
    pub keep: bool,
    /// Zero is none.
    pub kept_id: u64,
    /// Only stop keeping those rows.
    pub release: bool,
}

impl PageRequest {
    pub fn first(bucket: BucketId, prefix: Bytes, max_rows: usize) -> Self {
        let (after, filter, keep, kept_id, release) = Default::default();
        let (if_sealed, if_expired) = (IfSealed::Refuse, IfExpired::Hide);
        Self { bucket, prefix, after, max_rows, if_sealed, if_expired, filter, keep, kept_id, release }
    }
}

pub struct Scanned {
    pub page: Page,
    /// Whose log the page's offset is in. A leader of release 0.1 does not say.
    pub log: Option<PartitionId>,
    pub kept_id: u64,
}

impl Hosted {
    /// A value for each key, empty if there is no row, with the permit to hold until they have been encoded.
    pub(super) async fn lookup(&self, address: &Address, keys: Vec<Bytes>) -> Result<(Vec<Bytes>, Permit)> {
        if address.bucket.partition != 0 {
            self.check_keys_belong(address.bucket, &keys)?;
        }
        match self.resolve(address)? {
            // Boxed, so that the usual lookup's future stays small.
            Some((place, _)) => Box::pin(self.lookup_historical(place, keys)).await,
            None => self.lookup_visible(address.bucket, keys, IfExpired::Hide).await,
        }
    }

    /// A bucket that is not here refuses them later.
    fn check_keys_belong(&self, id: BucketId, keys: &[Bytes]) -> Result<()> {
        let table = self.find(id).and_then(|(_, table)| table).filter(|table| !table.options.historical);
        table.map_or(Ok(()), |table| crate::record::check_keys_belong(&table, id, keys))
    }

    pub(super) async fn lookup_visible(
        &self,
        id: BucketId,
        keys: Vec<Bytes>,
        if_expired: IfExpired,
    ) -> Result<(Vec<Bytes>, Permit)> {
        let (mut values, permit) = self.lookup_local(id, keys).await?;
        if let Some(lifetime) = self.lifetime(id, if_expired)? {
            let mut cells = Cells::default();
            for value in &mut values {
                value.truncate(lifetime.visible(value, &mut cells)?.len());
            }
        }
        Ok((values, permit))
    }

    pub(super) async fn scan(&self, request: PageRequest) -> Result<Scanned> {
        let mut scanned = self.scan_unfiltered(&request).await?;
        if !request.filter.is_empty() {
            // The caller or a row may be of a schema that has yet to be heard of here.
            let passing = |error: crate::model::Error| error.with_code(ErrorCode::UnknownTableOrBucket);
            let routes = self.membership.routes.table(request.bucket.table);
            let (table, filter) =
                (routes.ok_or_else(|| self.not_here(request.bucket))?.table.clone(), Test(&request.filter));
            filter.check(table.columns()).map_err(passing)?;
            let (page, mut cells) = (&mut scanned.page, Cells::default());
            for (key, value) in std::mem::take(&mut page.keys).into_iter().zip(std::mem::take(&mut page.values)) {
                if filter.holds_of_value(&table, &value, &mut cells).map_err(passing)? {
                    page.push(key, value);
                }
            }
        }
        Ok(scanned)
    }

    async fn scan_unfiltered(&self, request: &PageRequest) -> Result<Scanned> {
        if let Some(scanned) = self.kept.page(request).await? {
            return Ok(scanned);
        }
        let (id, PageRequest { prefix, after, max_rows, .. }) = (request.bucket, request.clone());
        let mut permit = self.budget.reads.reserve(PAGE_BYTES / 4).await?;
        if request.if_sealed == IfSealed::Refuse
            && let Some((place, _)) = self.resolve(&id.into())?
        {
            let log = Some(place.bucket.partition);
            return Ok(Scanned { page: self.scan_historical(place, prefix, after, max_rows).await?, log, kept_id: 0 });
        }
        let RowsView::<OnDisk> { reader, opening, applied, .. } = self.read(id, Read::Rows(request.if_sealed)).await?;
        // A failure is met again by the read, which tells the bucket.
        let ready = if reader.is_blank() { None } else { reader.ready().await.ok() };
        let lifetime = self.lifetime(id, request.if_expired)?;
        let read = move || {
            let page = reader.visible_page((&prefix, &after), lifetime.as_ref(), max_rows, PAGE_BYTES)?;
            let _ready = ready;
            // Here, so that only as many pages are uncharged as there are threads. Sending copies a large one twice.
            permit.try_resize(page.size_bytes() + 2 * page.size_bytes().saturating_sub(2 * PAGE_BYTES))?;
            Ok((page, permit))
        };
        let (mut page, permit) = self.offload(id, opening, read).await?;
        if request.keep && !page.resume_after.is_empty() && self.kept.has_room() && !self.disks.disk.is_full() {
            drop((page, permit));
            return self.kept.begin(self.scanner(id, request.if_expired).await?, request).await;
        }
        page.applied = page.applied.or_later(applied);
        Ok(Scanned { page, log: Some(id.partition), kept_id: 0 })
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
        match (self.rows(id).await?, self.lifetime(id, IfExpired::Hide)?) {
            (RowsView { count: Some(count), .. }, None) => Ok(count),
            (RowsView { reader, opening, .. }, lifetime) => {
                self.offload(id, opening, move || reader.count_visible(lifetime.as_ref())).await
            }
        }
    }
}
