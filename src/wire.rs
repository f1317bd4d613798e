//! The core's types to and from their proto forms. The client's module has those of the model.

mod health;

use tabletd_core::archive::{Commit, Span};
use tabletd_core::control::{Description, Frozen, LogDescription, Stop, StopReason};
use tabletd_core::log::EpochEnd;

use crate::cluster::{Bucket, ClusterState, TableEntry, differences};
use crate::model::{BucketEpoch, BucketId, ErrorCode, LeaderEpoch, Remains, Result, bail, error};
use crate::proto::follow_response::update::Kind;
use crate::proto::stop_replica_request::{self, Reason};
use crate::proto::{self, describe_replicas_response as described, follow_request, follow_response};
use crate::record::WriterSequence;
use crate::replica::{Attempt, News, Position, Update};

pub use crate::client::wire::*;
pub use health::*;

pub fn described_replica(id: BucketId, Description { order, log }: Description) -> described::Replica {
    let blank = described::Replica { state: Some(bucket_state(id, &order)), ..Default::default() };
    match log {
        LogDescription::Open { start, end, last_epoch, high_watermark, applied } => described::Replica {
            log_start: start,
            log_end: end,
            last_batch_epoch: last_epoch.map(|epoch| epoch.0),
            high_watermark,
            applied_offset: applied,
            ..blank
        },
        LogDescription::Unusable { cause, remains } => {
            described::Replica { error: Some(cause.into()), remains: remains.as_ref().map(Into::into), ..blank }
        }
        LogDescription::Deleted => described::Replica {
            error: Some(error!(UnknownTableOrBucket, "the replica has been deleted").into()),
            ..blank
        },
    }
}

pub fn description(replica: described::Replica) -> Result<(BucketId, Description)> {
    let remains = |remains: described::Remains| Remains {
        last_epoch: remains.last_batch_epoch.map(LeaderEpoch),
        end: remains.log_end,
        lost: lost_offsets(&remains.lost),
    };
    let log = match outcome(replica.error) {
        Ok(()) => LogDescription::Open {
            start: replica.log_start,
            end: replica.log_end,
            last_epoch: replica.last_batch_epoch.map(LeaderEpoch),
            high_watermark: replica.high_watermark,
            applied: replica.applied_offset,
        },
        Err(cause) if cause.code == ErrorCode::UnknownTableOrBucket => LogDescription::Deleted,
        Err(cause) => LogDescription::Unusable { cause, remains: replica.remains.map(remains) },
    };
    let state = replica.state.unwrap_or_default();
    Ok((bucket_id(state.bucket), Description { order: state.try_into()?, log }))
}

pub fn stopped_replica(id: BucketId, stop: Stop) -> stop_replica_request::Replica {
    let reason = match stop.reason {
        StopReason::Offline => Reason::Offline,
        StopReason::Moved => Reason::Moved,
        StopReason::Dropped => Reason::Dropped,
    };
    let (leader_epoch, bucket_epoch) = (stop.leader_epoch.0, stop.bucket_epoch.map(|epoch| epoch.0));
    stop_replica_request::Replica { bucket: Some(id.into()), leader_epoch, bucket_epoch, reason: reason.into() }
}

pub fn stop(replica: &stop_replica_request::Replica) -> Result<Stop> {
    let reason = match Reason::try_from(replica.reason) {
        Ok(Reason::Offline) => StopReason::Offline,
        Ok(Reason::Moved) => StopReason::Moved,
        Ok(Reason::Dropped) => StopReason::Dropped,
        Err(_) => bail!(InvalidRequest, "the reason {} is unknown", replica.reason),
    };
    Ok(Stop {
        leader_epoch: LeaderEpoch(replica.leader_epoch),
        bucket_epoch: replica.bucket_epoch.map(BucketEpoch),
        reason,
    })
}

pub fn writer_batches(writers: Vec<WriterSequence>) -> Vec<proto::WriterBatch> {
    let batch = |WriterSequence { id, sequence, digest }| proto::WriterBatch { writer_id: id, sequence, digest };
    writers.into_iter().map(batch).collect()
}

pub fn writers(batches: Vec<proto::WriterBatch>) -> Vec<WriterSequence> {
    let writer =
        |proto::WriterBatch { writer_id, sequence, digest }| WriterSequence { id: writer_id, sequence, digest };
    batches.into_iter().map(writer).collect()
}

pub fn sent_commit(id: BucketId, commit: Commit) -> proto::CommitSegmentRequest {
    let Span { start, end, epoch, era, last_time_ms } = commit.span;
    proto::CommitSegmentRequest {
        bucket: Some(id.into()),
        leader_epoch: commit.leader_epoch.0,
        start,
        end,
        epoch: epoch.0,
        era: era.0,
        last_time_ms,
        restart_after_ms: commit.restart_after_ms,
        flushed: commit.flushed.0,
    }
}

pub fn commit(sent: proto::CommitSegmentRequest) -> Commit {
    let proto::CommitSegmentRequest { start, end, last_time_ms, restart_after_ms, .. } = sent;
    let span = Span { start, end, epoch: LeaderEpoch(sent.epoch), era: LeaderEpoch(sent.era), last_time_ms };
    Commit { leader_epoch: LeaderEpoch(sent.leader_epoch), span, restart_after_ms, flushed: BucketEpoch(sent.flushed) }
}

pub fn frozen(reply: proto::FreezeBucketResponse) -> Frozen {
    Frozen { final_offset: reply.final_offset, sealed: reply.sealed, writers: writers(reply.writers) }
}

pub fn sent_position(id: BucketId, position: Position) -> follow_request::Position {
    follow_request::Position {
        bucket: Some(id.into()),
        leader_epoch: position.leader_epoch.0,
        attempt: position.attempt.0,
        start: position.start,
        log_end: position.log.end,
        last_batch_epoch: position.log.epoch.map(|epoch| epoch.0),
        stored_end: position.stored_end,
        lost_offsets: position.lost_offsets,
        bucket_epoch: position.bucket_epoch.map(|epoch| epoch.0),
    }
}

pub fn position(sent: follow_request::Position) -> (BucketId, Position) {
    let position = Position {
        leader_epoch: LeaderEpoch(sent.leader_epoch),
        attempt: Attempt(sent.attempt),
        start: sent.start,
        log: EpochEnd { epoch: sent.last_batch_epoch.map(LeaderEpoch), end: sent.log_end },
        stored_end: sent.stored_end,
        lost_offsets: sent.lost_offsets,
        bucket_epoch: sent.bucket_epoch.map(BucketEpoch),
    };
    (bucket_id(sent.bucket), position)
}

pub fn sent_update(id: BucketId, update: Update) -> follow_response::Update {
    let kind = match update.news {
        News::Batches(batches) => Kind::Batches(batches),
        News::Diverged(EpochEnd { epoch, end }) => {
            Kind::Diverged(follow_response::Diverged { epoch: epoch.map(|epoch| epoch.0), end })
        }
        News::Reset(summary) => Kind::Reset(summary),
        News::Refused(error) => Kind::Error(error.into()),
    };
    follow_response::Update {
        bucket: Some(id.into()),
        leader_epoch: update.leader_epoch.0,
        attempt: update.attempt.0,
        high_watermark: update.high_watermark,
        kind: Some(kind),
    }
}

pub fn update(sent: follow_response::Update) -> (BucketId, Update) {
    let news = match sent.kind.unwrap_or(Kind::Batches(Default::default())) {
        Kind::Batches(batches) => News::Batches(batches),
        Kind::Diverged(ours) => News::Diverged(EpochEnd { epoch: ours.epoch.map(LeaderEpoch), end: ours.end }),
        Kind::Reset(summary) => News::Reset(summary),
        Kind::Error(error) => News::Refused(error.into()),
    };
    let (leader_epoch, attempt) = (LeaderEpoch(sent.leader_epoch), Attempt(sent.attempt));
    (bucket_id(sent.bucket), Update { leader_epoch, attempt, high_watermark: sent.high_watermark, news })
}

pub fn live_servers(cluster: &ClusterState) -> Vec<proto::Server> {
    let live = cluster.servers.iter().filter_map(|(id, server)| {
        Some(proto::Server {
            id: *id,
            session_id: server.session?.0,
            address: server.registration.address.clone(),
            peer_address: server.registration.peer_address.clone(),
            fluss_address: server.registration.fluss_address.clone(),
            shutting_down: server.shutting_down,
            rack: server.registration.rack.clone(),
        })
    });
    live.collect()
}

pub fn metadata_of_no_table(cluster: &ClusterState) -> proto::ClusterMetadata {
    proto::ClusterMetadata {
        servers: live_servers(cluster),
        format_level: cluster.format_level.0,
        ..Default::default()
    }
}

/// A table's buckets as clients know them.
pub fn public_buckets<'a>(
    cluster: &'a ClusterState,
    entry: &TableEntry,
) -> impl Iterator<Item = (BucketId, &'a Bucket)> {
    let table = entry.table.public_id();
    let open = cluster.buckets_of(entry.table.id).filter(|(_, bucket)| !bucket.state.is_closing());
    open.map(move |(id, bucket)| (BucketId { table, ..*id }, &**bucket))
}

/// All that routes say of one table.
pub fn add_routes(metadata: &mut proto::ClusterMetadata, cluster: &ClusterState, entry: &TableEntry) {
    metadata.tables.push(public_table(&entry.table));
    metadata.expiries.push(expiry(entry.table.public_id(), &entry.expiry));
    metadata.partitions.extend(partitions(entry.table.public_id(), &entry.partitions));
    metadata.leaders.extend(public_buckets(cluster, entry).map(|(id, bucket)| leader(id, &bucket.state)));
}

/// The update that takes a server's routes from `sent` to `cluster`; `None` if none is needed.
pub fn routes_since(cluster: &ClusterState, sent: Option<&ClusterState>) -> Option<proto::UpdateMetadataRequest> {
    let nothing = ClusterState::default();
    let before = sent.unwrap_or(&nothing);
    let mut update = proto::UpdateMetadataRequest { replace: sent.is_none(), ..Default::default() };
    update.rights = (cluster.rights != before.rights).then(|| (&*cluster.rights).into());
    let mut metadata = metadata_of_no_table(cluster);
    let public_id = |state: &ClusterState, table| state.tables.get(&table).map(|entry| entry.table.public_id());
    for (table, old, new) in differences(&before.tables, &cluster.tables) {
        let id = public_id(cluster, table);
        let Some(((old, new), id)) = old.zip(new).zip(id).filter(|_| public_id(before, table) == id) else {
            update.dropped_tables.extend(public_id(before, table));
            new.inspect(|new| add_routes(&mut metadata, cluster, new));
            continue;
        };
        let is_in = |entry: &TableEntry, partition: &proto::Partition| {
            entry.partitions.get(&partition.name) == Some(&partition.id)
        };
        metadata.tables.push(public_table(&new.table));
        metadata.expiries.push(expiry(id, &new.expiry));
        metadata.partitions.extend(partitions(id, &new.partitions).filter(|partition| !is_in(old, partition)));
        update.dropped_partitions.extend(partitions(id, &old.partitions).filter(|partition| !is_in(new, partition)));
    }
    for (id, old, new) in differences(&before.buckets, &cluster.buckets) {
        let Some(table) = public_id(cluster, id.table).filter(|table| public_id(before, id.table) == Some(*table))
        else {
            continue;
        };
        let open = [old, new].map(|bucket| bucket.filter(|bucket| !bucket.state.is_closing()));
        let [old, new] = open.map(|bucket| bucket.map(|bucket| leader(BucketId { table, ..id }, &bucket.state)));
        metadata.leaders.extend(new.filter(|_| new != old));
    }
    let unchanged = update == Default::default() && metadata == metadata_of_no_table(before);
    (!unchanged).then_some(proto::UpdateMetadataRequest { metadata: Some(metadata), ..update })
}
