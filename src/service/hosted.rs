//! Clients' way to this server's buckets: which bucket serves a request, how long it may take, and where its slow
//! parts run.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tabletd_core::rows::Lifetime;
use tabletd_core::{Fault, FaultKind};

use super::kept_scans::KeptScans;
use super::shares::Shares;
use crate::actors::messages::{Answered, BucketAddress, Registry};
use crate::archive;
use crate::lake::{LakeAccess, Place};
use crate::model::text::quote;
use crate::model::{BucketId, Error, HISTORICAL, Original, Result, Table, bail, error};
use crate::peers::Membership;
use crate::remote::Remote;
use crate::replica::{IfSealed, Input, Opening, Read, Request, RowsView};
use crate::runtime::clock::confirmed_ms;
use crate::runtime::{MemoryBudget, Metrics, Permit};
use crate::store::{Disks, OnDisk};

pub(super) const READ_TIMEOUT: Duration = Duration::from_secs(10);
pub(super) const SCAN_TIMEOUT: Duration = Duration::from_secs(300);
pub(super) const PAGE_BYTES: usize = 1 << 20;
/// What a request costs besides its payload.
pub(super) const OVERHEAD_BYTES: usize = 512;

pub struct Hosted {
    pub membership: Arc<Membership>,
    pub registry: Registry,
    pub disks: Arc<Disks>,
    pub lakes: Arc<LakeAccess>,
    pub remote: Remote,
    pub archives: Arc<archive::Reader>,
    pub uploader: Arc<archive::Uploader>,
    pub budget: MemoryBudget,
    pub writing: Shares,
    pub kept: KeptScans,
    pub metrics: Metrics,
}

/// A bucket as a client names it. An expired partition is named either by its own id, or by the
/// historical partition's id together with its name.
#[derive(Clone)]
pub struct Address {
    pub bucket: BucketId,
    pub original_name: Option<String>,
}

/// What a read does with rows that have expired, while their deletes have yet to be logged.
#[derive(Clone, Copy, PartialEq)]
pub enum IfExpired {
    Hide,
    /// For a reader that will get those deletes.
    Show,
}

impl From<BucketId> for Address {
    fn from(bucket: BucketId) -> Self {
        Self { bucket, original_name: None }
    }
}

impl Hosted {
    pub(super) fn not_here(&self, id: BucketId) -> Error {
        let is_routed = self.membership.routes.table(id.table).map(|routes| routes.has_bucket(id));
        match is_routed.unwrap_or_else(|| self.find(id).is_some()) {
            true => error!(NotLeaderOrFollower, "server {} does not lead bucket {}", self.membership.id(), id.bucket),
            false => error!(UnknownTableOrBucket, "server {} knows no bucket {id}", self.membership.id()),
        }
    }

    /// By a client's id for it, with its table once it has had an order.
    pub(super) fn find(&self, id: BucketId) -> Option<(BucketAddress, Option<Arc<Table>>)> {
        self.registry.for_clients(self.membership.routes.stored(id)?, id.table)
    }

    pub(super) fn bucket(&self, id: BucketId) -> Result<BucketAddress> {
        self.find(id).map(|(bucket, _)| bucket).ok_or_else(|| self.not_here(id))
    }

    /// The id that orders and files have for a client's bucket.
    pub(super) fn stored(&self, id: BucketId) -> Result<BucketId> {
        self.membership.routes.stored(id).ok_or_else(|| self.not_here(id))
    }

    /// By that id.
    pub(super) fn replica(&self, id: BucketId) -> Result<BucketAddress> {
        self.registry.get(id).ok_or_else(|| self.not_here(id))
    }

    /// `None` for a bucket that serves itself.
    pub(super) fn resolve(&self, Address { bucket, original_name }: &Address) -> Result<Option<(Place, Original)>> {
        if bucket.partition == 0 && original_name.is_none() {
            return Ok(None);
        }
        let routes = self.membership.routes.table(bucket.table).filter(|routes| routes.has_bucket(*bucket));
        let routes = routes.ok_or_else(|| self.not_here(*bucket))?;
        let is_shared = routes.partitions.get(HISTORICAL) == Some(&bucket.partition);
        let original = match original_name {
            None if is_shared => bail!(InvalidPartition, "a request to {HISTORICAL} must name the original partition"),
            None => routes.original(bucket.partition),
            Some(_) if !is_shared => {
                bail!(InvalidPartition, "only {HISTORICAL} takes the name of an original partition")
            }
            Some(name) => {
                routes.table.check_partition_name(name)?;
                match routes.partitions.get(name) {
                    _ if routes.is_historical(name) => Some(Original { id: 0, name: name.clone() }),
                    Some(id) if routes.expiry.frozen.contains(id) => {
                        bail!(NotLeaderOrFollower, "partition {name} is being retired")
                    }
                    None if routes.table.is_expired(&routes.expiry, name) => return Err(routes.table.expired(name)),
                    _ => bail!(
                        InvalidPartition,
                        "partition {} has not expired, so {HISTORICAL} does not hold it",
                        quote(name)
                    ),
                }
            }
        };
        if let Some(Original { name, .. }) =
            original.as_ref().filter(|own| routes.expiry.dropped.values().any(|name| *name == own.name))
        {
            bail!(NotLeaderOrFollower, "partition {name} has been dropped, and is still being removed from the lake");
        }
        Ok(original.map(|original| {
            self.lakes.raise_floor(routes.table.stored_id(), routes.expiry.lake_snapshot);
            (
                Place {
                    table: routes.table.clone(),
                    partition: original.name.clone(),
                    bucket: routes.physical(*bucket),
                },
                original,
            )
        }))
    }

    pub(super) fn is_historical(&self, Address { bucket, .. }: &Address) -> bool {
        let routes = self.membership.routes.table(bucket.table);
        routes.is_some_and(|routes| routes.partitions.get(HISTORICAL) == Some(&routes.physical(*bucket).partition))
    }

    pub(super) async fn by_deadline<T>(&self, limit: Duration, answer: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            answer = answer => answer,
            () = tokio::time::sleep(limit) => Err(error!(RequestTimedOut, "the bucket did not answer within {limit:?}")),
            hung = self.disks.disk.hung() => Err(hung),
        }
    }

    pub(super) async fn read<T: Answered>(&self, id: BucketId, read: Read<OnDisk>) -> Result<T> {
        let answer = self.bucket(id)?.ask(Request::Read(read));
        self.by_deadline(READ_TIMEOUT, answer).await
    }

    /// Of the bucket's own entries.
    pub(super) async fn lookup_local(&self, id: BucketId, keys: Vec<Bytes>) -> Result<(Vec<Bytes>, Permit)> {
        let request_bytes = keys.iter().map(|key| key.len() + size_of::<Bytes>()).sum::<usize>() + OVERHEAD_BYTES;
        let permit = self.budget.reads.admit(request_bytes, request_bytes).await?;
        self.metrics.keys_looked_up.inc_by(keys.len() as u64);
        self.read(id, Read::Lookup { keys, permit }).await
    }

    /// To be asked once the bucket has answered: its table then knows the schemas of the rows.
    pub(super) fn lifetime(&self, id: BucketId, if_expired: IfExpired) -> Result<Option<Lifetime>> {
        let table = self.find(id).and_then(|(_, table)| table).ok_or_else(|| self.not_here(id))?;
        Ok(Lifetime::at(&table, || confirmed_ms().filter(|_| if_expired == IfExpired::Hide)))
    }

    pub(super) async fn rows(&self, id: BucketId) -> Result<RowsView<OnDisk>> {
        self.read(id, Read::Rows(IfSealed::Refuse)).await
    }

    /// Reads through a view on a worker, and tells the bucket if that meets a grave fault.
    pub(super) async fn offload<T: Send + 'static>(
        &self,
        id: BucketId,
        opening: Opening,
        work: impl FnOnce() -> Result<T, Fault> + Send + 'static,
    ) -> Result<T> {
        let outcome = self.by_deadline(SCAN_TIMEOUT, async { Ok(self.disks.scanners.run(work).await) }).await?;
        if let Some(fault) = outcome.as_ref().err().filter(|fault| fault.is_grave())
            && let Some((bucket, _)) = self.find(id)
        {
            bucket.tell(Input::Fault(opening, fault.clone()));
        }
        Ok(outcome?)
    }

    pub(super) async fn offload_log<T: Send + 'static>(
        &self,
        id: BucketId,
        opening: Opening,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.offload(id, opening, || work().map_err(Fault::damaging(FaultKind::LogCorrupt))).await
    }
}
