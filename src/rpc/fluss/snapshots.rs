//! What a client needs to read a table from remote storage: snapshots, their leases, and the lake.

use std::collections::BTreeMap;

use serde_json::json;

use super::metadata::check_partitioned;
use super::refusal::{Answer, LAKE_SNAPSHOT_NOT_EXIST, SNAPSHOT_NOT_EXIST, refusal};
use super::{Call, bucket_id, partition_id};
use crate::kv::snapshot;
use crate::model::text::quote;
use crate::model::{BucketId, ErrorCode, Lifecycle, Need, Operation, PartitionId, Resource, Result, Table, error};
use crate::proto::{self, fluss};
use crate::{remote_paths, wire};

/// `pick` chooses among a bucket's snapshots.
async fn listing(
    call: &Call,
    table: &Table,
    partition: PartitionId,
    pick: fn(&[proto::Snapshot]) -> Vec<Option<&proto::Snapshot>>,
) -> Answer<fluss::SnapshotListing> {
    call.permit_reading(table.id as i64)?;
    table.check_keyed()?;
    let (mut buckets, mut snapshots) = (call.describe(table.id).await?.buckets, Vec::new());
    buckets.retain(|state| wire::bucket_id(state.bucket).partition == partition);
    let first =
        buckets.first().ok_or_else(|| error!(PartitionNotExist, "table {} has no such live partition", table.path))?;
    for state in &buckets {
        snapshots.extend(pick(&state.snapshots).into_iter().map(|snapshot| fluss::Snapshot {
            bucket: wire::bucket_id(state.bucket).bucket as i32,
            snapshot_id: snapshot.map(|snapshot| snapshot.id as i64),
            offset: snapshot.map(|snapshot| snapshot.offset as i64),
        }));
    }
    Ok(fluss::SnapshotListing {
        table_id: table.id as i64,
        partition_id: partition_id(wire::bucket_id(first.bucket)),
        snapshots,
    })
}

pub async fn latest(call: Call, request: fluss::LatestSnapshots) -> Answer<fluss::SnapshotListing> {
    let routes = call.routes(&request.name).await?;
    request.partition.iter().try_for_each(|_| check_partitioned(&routes.table))?;
    let name = request.partition.unwrap_or_default();
    let missing = || error!(PartitionNotExist, "table {} has no partition {}", routes.table.path, quote(&name));
    listing(&call, &routes.table, routes.partition_id(&name).ok_or_else(missing)?, |kept| vec![kept.last()]).await
}

pub async fn list(call: Call, request: fluss::ListSnapshots) -> Answer<fluss::SnapshotListing> {
    let table = call.table(request.table_id).map_err(|e| e.with_code(ErrorCode::TableNotExist))?;
    listing(&call, &table, request.partition_id.unwrap_or(0) as u64, |kept| kept.iter().map(Some).collect()).await
}

pub async fn files(call: Call, request: fluss::DescribeSnapshot) -> Answer<fluss::SnapshotFiles> {
    call.permit_reading(request.table_id)?;
    let (remote, bucket) = (call.node.remote(), bucket_id(request.table_id, request.partition_id, request.bucket));
    let bucket =
        call.service.router.routes.stored(bucket).ok_or_else(|| refusal(SNAPSHOT_NOT_EXIST, "the table is gone"))?;
    match snapshot::files(remote, bucket, request.snapshot_id as u64).await {
        Ok((offset, files)) => {
            let files = files.into_iter().map(|(path, name)| fluss::SnapshotFile { url: remote.url(&path), name });
            Ok(fluss::SnapshotFiles { offset: offset as i64, files: files.collect() })
        }
        Err(error) if error.code == ErrorCode::Damaged => Err(refusal(SNAPSHOT_NOT_EXIST, error)),
        Err(error) => Err(error.into()),
    }
}

/// The server's own keys are never handed out: only those that were set aside for clients.
pub async fn storage_token(call: Call, _: fluss::Empty) -> Answer<fluss::StorageToken> {
    let mut s3 = call.fluss.client_s3.clone();
    // They open every table's files.
    if !call.service.may_see(&call.caller, &Need::On(Operation::Read, Resource::Cluster)) {
        (s3.access_key, s3.secret_key) = Default::default();
    }
    if !call.node.remote().url("").starts_with("s3://") {
        return Ok(fluss::StorageToken { scheme: "file".into(), ..Default::default() });
    }
    // Fluss's parser needs every field, even if there are no keys.
    let token = json!({
        "version": 1,
        "access_key_id": s3.access_key,
        "access_key_secret": s3.secret_key,
        "security_token": null,
    });
    let path_style = if s3.endpoint.is_empty() || s3.virtual_host { "" } else { "true" };
    let settings = [
        ("fs.s3a.endpoint", s3.endpoint.as_str()),
        ("fs.s3a.region", &s3.region),
        ("fs.s3a.path.style.access", path_style),
    ];
    let mut settings = Vec::from_iter(settings.into_iter().filter(|(_, value)| !value.is_empty()));
    if s3.access_key.is_empty() {
        // Fluss's plugin would sign with the empty keys. With no provider named, Hadoop looks for the client's own.
        settings.push(("fs.s3a.aws.credentials.provider", ""));
    }
    let settings = settings.into_iter().map(|(key, value)| fluss::Pair { key: key.into(), value: value.into() });
    Ok(fluss::StorageToken { scheme: "s3".into(), token: token.to_string().into(), settings: settings.collect() })
}

pub async fn acquire_lease(call: Call, request: fluss::AcquireLease) -> Answer<fluss::AcquireLeaseReply> {
    let mut snapshots = Vec::new();
    for table in &request.tables {
        call.permit_reading(table.table_id)?;
        call.table(table.table_id).iter().try_for_each(|table| table.check_keyed())?;
        snapshots.extend(table.buckets.iter().map(|wanted| proto::BucketSnapshot {
            bucket: Some(bucket_id(table.table_id, wanted.partition_id, wanted.bucket).into()),
            snapshot_id: wanted.snapshot_id as u64,
        }));
    }
    let request = proto::LeaseSnapshotsRequest {
        lease_id: request.lease_id,
        duration_ms: request.duration_ms.max(0) as u64,
        snapshots,
    };
    let mut tables = BTreeMap::<_, Vec<_>>::new();
    for gone in ask!(call, lease_snapshots, request).await?.unavailable {
        let id = wire::bucket_id(gone.bucket);
        let bucket = fluss::LeasedBucket {
            partition_id: partition_id(id),
            bucket: id.bucket as i32,
            snapshot_id: gone.snapshot_id as i64,
        };
        tables.entry(id.table as i64).or_default().push(bucket);
    }
    Ok(fluss::AcquireLeaseReply {
        unavailable: tables.into_iter().map(|(table_id, buckets)| fluss::LeasedTable { table_id, buckets }).collect(),
    })
}

async fn release(call: Call, request: proto::ReleaseSnapshotsRequest) -> Result<fluss::Empty> {
    ask!(call, release_snapshots, request).await.map(|_| fluss::Empty {})
}

pub async fn release_lease(
    call: Call,
    fluss::ReleaseLease { lease_id, buckets }: fluss::ReleaseLease,
) -> Answer<fluss::Empty> {
    let buckets = buckets.iter().map(|id| bucket_id(id.table_id, id.partition_id, id.bucket).into()).collect();
    Ok(release(call, proto::ReleaseSnapshotsRequest { lease_id, buckets, all: false }).await?)
}

pub async fn drop_lease(call: Call, fluss::OfId { id }: fluss::OfId) -> Answer<fluss::Empty> {
    Ok(release(call, proto::ReleaseSnapshotsRequest { lease_id: id, buckets: Vec::new(), all: true }).await?)
}

/// Only the newest snapshot's offsets are on record.
pub async fn lake(call: Call, request: fluss::GetLakeSnapshot) -> Answer<fluss::LakeSnapshot> {
    let table = &call.routes(&request.name).await?.table;
    let described = call.describe(table.id).await?;
    let snapshot_id = described.lake.map_or(0, |lake| lake.snapshot as i64);
    if snapshot_id == 0 || request.snapshot_id.is_some_and(|wanted| wanted != snapshot_id) {
        return Err(refusal(LAKE_SNAPSHOT_NOT_EXIST, format_args!("table {} has no such lake snapshot", table.path)));
    }
    let names: BTreeMap<_, _> =
        described.partitions.into_iter().map(|partition| (partition.id, partition.name)).collect();
    let offset = |state: proto::BucketState| {
        let (id, offset) = (wire::bucket_id(state.bucket), state.lifecycle.unwrap_or_default().tiered_offset as i64);
        fluss::LakeOffset {
            partition_id: partition_id(id),
            bucket: id.bucket as i32,
            offset: Some(offset),
            partition: names.get(&id.partition).cloned(),
        }
    };
    Ok(fluss::LakeSnapshot {
        table_id: table.id as i64,
        snapshot_id,
        buckets: described.buckets.into_iter().map(offset).collect(),
    })
}

/// We have no manifests, so each path is that of the folder with the bucket's segments.
pub async fn remote_logs(call: Call, request: fluss::ListSnapshots) -> Answer<fluss::RemoteLogs> {
    let table = call.table(request.table_id).map_err(|e| e.with_code(ErrorCode::TableNotExist))?;
    let described =
        ask!(call, describe_table, proto::DescribeTableRequest { table_id: table.id, ..Default::default() }).await?;
    let log = |state: proto::BucketState| {
        let (id, lifecycle) = (wire::bucket_id(state.bucket), Lifecycle::from(state.lifecycle?));
        let end =
            lifecycle.archive.filter(|archive| archive.end > 0 && partition_id(id) == request.partition_id)?.end as i64;
        let path = call.node.remote().url(&remote_paths::log_prefix(BucketId { table: table.stored_id(), ..id }));
        let bucket = fluss::BucketRef {
            table_id: request.table_id,
            partition_id: request.partition_id,
            bucket: id.bucket as i32,
        };
        Some(fluss::RemoteLog { bucket, path, end })
    };
    Ok(fluss::RemoteLogs { logs: described.buckets.into_iter().filter_map(log).collect() })
}
