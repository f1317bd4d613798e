//! The `Admin` methods for snapshot leases and producer offsets, as the active coordinator answers them.

use crate::cluster::{Command, Outcome};
use crate::model::{Result, bail, limits};
use crate::proto::*;
use crate::service::CoordinatorHandle as Coordinator;
use crate::wire;

const DAY_MS: u64 = 24 * 3600 * 1000;

/// A lease keeps logs from being trimmed, and any reader may take one.
async fn expiry(coordinator: &Coordinator, duration_ms: u64) -> Result<i64> {
    if duration_ms > 30 * DAY_MS {
        bail!(InvalidRequest, "a lease or a producer's record lasts at most 30 days; renew it instead");
    }
    Ok(coordinator.agreed_ms().await? + duration_ms as i64)
}

fn check_size(buckets: usize) -> Result<()> {
    if buckets > limits::BUCKETS_PER_TABLE {
        bail!(TooLarge, "the request names more than {} buckets", limits::BUCKETS_PER_TABLE);
    }
    Ok(())
}

pub async fn lease_snapshots(
    coordinator: Coordinator,
    request: LeaseSnapshotsRequest,
) -> Result<LeaseSnapshotsResponse> {
    check_size(request.snapshots.len())?;
    let cluster = coordinator.current().await?;
    let stored = |wanted: &BucketSnapshot| (cluster.stored_bucket(wire::bucket_id(wanted.bucket)), wanted.snapshot_id);
    let snapshots = request.snapshots.iter().map(stored).collect();
    let command = Command::LeaseSnapshots {
        lease: request.lease_id,
        expires_ms: expiry(&coordinator, request.duration_ms).await?,
        snapshots,
    };
    let Outcome::Each(results) = coordinator.execute(command).await? else {
        bail!(Internal, "the lease got no results")
    };
    let gone = request.snapshots.into_iter().zip(results).filter(|(_, result)| result.is_err());
    Ok(LeaseSnapshotsResponse { unavailable: gone.map(|(wanted, _)| wanted).collect() })
}

pub async fn release_snapshots(coordinator: Coordinator, request: ReleaseSnapshotsRequest) -> Result<Done> {
    check_size(request.buckets.len())?;
    let cluster = coordinator.current().await?;
    let stored = |bucket| cluster.stored_bucket(wire::bucket_id(Some(bucket)));
    let buckets = (!request.all).then(|| request.buckets.into_iter().map(stored).collect());
    coordinator.execute(Command::ReleaseSnapshots { lease: request.lease_id, buckets }).await.map(|_| Done {})
}

pub async fn register_producer(
    coordinator: Coordinator,
    request: RegisterProducerRequest,
) -> Result<RegisterProducerResponse> {
    check_size(request.offsets.len())?;
    let offsets = request.offsets.iter().map(|at| (wire::bucket_id(at.bucket), at.offset)).collect();
    let expires_ms = expiry(&coordinator, if request.ttl_ms == 0 { DAY_MS } else { request.ttl_ms }).await?;
    let outcome =
        coordinator.execute(Command::RegisterProducer { producer: request.producer_id, expires_ms, offsets }).await?;
    Ok(RegisterProducerResponse { existed: matches!(outcome, Outcome::Existed) })
}

pub async fn describe_producer(coordinator: Coordinator, request: ProducerRequest) -> Result<DescribeProducerResponse> {
    let cluster = coordinator.current().await?;
    let Some(producer) = cluster.producers.get(&request.producer_id) else { return Ok(Default::default()) };
    let offsets = producer.offsets.iter().map(|&(bucket, offset)| BucketOffset { bucket: Some(bucket.into()), offset });
    Ok(DescribeProducerResponse { expires_ms: Some(producer.expires_ms), offsets: offsets.collect() })
}

pub async fn delete_producer(coordinator: Coordinator, request: ProducerRequest) -> Result<Done> {
    coordinator.execute(Command::DeleteProducer(request.producer_id)).await.map(|_| Done {})
}
