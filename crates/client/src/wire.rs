//! The model's types to and from their proto forms.

use std::collections::BTreeMap;

use crate::model::text::quote;
use crate::model::{
    Account, Acl, Archive, BucketEpoch, BucketId, BucketState, DataType, Departed, Ended, Ending, Error, ErrorCode,
    Expiry, Field, FormatLevel, HISTORICAL, History, LakeName, LeaderEpoch, Lifecycle, LostOffsets, NodeId,
    PartitionId, Remains, Renamed, ReplicaReport, ReplicaStatus, Result, Rights, Schema, SessionId, SnapshotRef, Stage,
    Table, TableDescriptor, TableId, TablePath, bail,
};
use crate::proto::describe_replicas_response as described;
use crate::proto::{self, replica_report::Status};

impl From<Error> for proto::Error {
    fn from(error: Error) -> Self {
        Self { code: error.code as i32, retriable: error.code.is_retriable(), message: error.message }
    }
}

impl From<proto::Error> for Error {
    fn from(error: proto::Error) -> Self {
        Self::new(ErrorCode::from_number(error.code), error.message)
    }
}

/// The outcome that an optional error field stands for.
pub fn outcome(error: Option<proto::Error>) -> Result<()> {
    error.map_or(Ok(()), |error| Err(error.into()))
}

pub fn bucket_result(id: BucketId, result: Result<()>) -> proto::BucketResult {
    proto::BucketResult { bucket: Some(id.into()), error: result.err().map(Into::into) }
}

impl From<BucketId> for proto::BucketId {
    fn from(id: BucketId) -> Self {
        Self { table_id: id.table, partition_id: id.partition, bucket: id.bucket }
    }
}

/// A missing id names no bucket.
pub fn bucket_id(id: Option<proto::BucketId>) -> BucketId {
    let id = id.unwrap_or_default();
    BucketId { table: id.table_id, partition: id.partition_id, bucket: id.bucket }
}

impl From<Field> for proto::Column {
    fn from(field: Field) -> Self {
        Self { name: field.name, r#type: field.data_type.into(), comment: field.comment }
    }
}

impl TryFrom<proto::Column> for Field {
    type Error = Error;

    fn try_from(proto::Column { name, r#type, comment }: proto::Column) -> Result<Self> {
        let data_type: DataType =
            r#type.parse().map_err(|e: Error| e.context(format_args!("column {}", quote(&name))))?;
        Ok(Self::new(name, data_type).with_comment(comment))
    }
}

impl From<&TableDescriptor> for proto::TableDescriptor {
    fn from(descriptor: &TableDescriptor) -> Self {
        let TableDescriptor {
            schema,
            partition_key,
            bucket_key,
            bucket_count,
            options,
            comment,
            custom_properties,
            ..
        } = descriptor.clone();
        Self {
            columns: schema.columns.into_iter().map(Into::into).collect(),
            primary_key: schema.primary_key,
            auto_increment: schema.auto_increment.unwrap_or_default(),
            partition_key,
            bucket_key,
            bucket_count,
            options,
            comment,
            custom_properties,
        }
    }
}

impl TryFrom<proto::TableDescriptor> for TableDescriptor {
    type Error = Error;

    fn try_from(descriptor: proto::TableDescriptor) -> Result<Self> {
        let columns = descriptor.columns.into_iter().map(Field::try_from).collect::<Result<_>>()?;
        let mut own = Self::new(Schema::new(columns, descriptor.primary_key));
        own.schema.auto_increment = Some(descriptor.auto_increment).filter(|name| !name.is_empty());
        own.partition_key = descriptor.partition_key;
        own.bucket_key = descriptor.bucket_key;
        own.bucket_count = descriptor.bucket_count;
        own.options = descriptor.options;
        own.comment = descriptor.comment;
        own.custom_properties = descriptor.custom_properties;
        Ok(own)
    }
}

impl From<&Table> for proto::Table {
    fn from(table: &Table) -> Self {
        let History { earlier_widths, earlier_buckets, created_ms, modified_ms, renamed, lake } = table.history.clone();
        let renamed = renamed.map(|Renamed { public_id, stored_id, first_path }| proto::Renamed {
            public_id,
            stored_id,
            first_name: first_path.to_string(),
        });
        let (name, definition) = (table.path.to_string(), Some((&table.descriptor).into()));
        Self {
            id: table.id,
            name,
            schema_id: table.schema_id.into(),
            definition,
            earlier_widths,
            earlier_bucket_counts: earlier_buckets,
            created_ms,
            modified_ms,
            renamed,
            lake: lake.map(|LakeName { path, is_apart }| proto::LakeName {
                database: path.database,
                table: path.table,
                is_apart,
            }),
        }
    }
}

impl proto::Table {
    /// A coordinator of release 0.1 passes over a new bucket count in silence.
    pub fn check_resized_to(&self, count: Option<u32>) -> Result<()> {
        match self.definition.as_ref().zip(count) {
            Some((own, count)) if own.bucket_count != count => {
                FormatLevel::FIRST.require(FormatLevel::SECOND, "altering the bucket count")
            }
            _ => Ok(()),
        }
    }
}

impl From<&Acl> for proto::Acl {
    fn from(acl: &Acl) -> Self {
        let [user, resource, operation, host] = acl.spell();
        Self { user, resource, operation, host }
    }
}

impl TryFrom<&proto::Acl> for Acl {
    type Error = Error;

    fn try_from(acl: &proto::Acl) -> Result<Self> {
        Self::parse(&acl.user, &acl.resource, &acl.operation, &acl.host)
    }
}

impl From<&Rights> for proto::Rights {
    fn from(Rights { users, acls }: &Rights) -> Self {
        let user = |(name, Account { role, hash })| proto::User { name, role, hash };
        Self { users: users.clone().into_iter().map(user).collect(), acls: acls.iter().map(Into::into).collect() }
    }
}

impl TryFrom<proto::Rights> for Rights {
    type Error = Error;

    fn try_from(proto::Rights { users, acls }: proto::Rights) -> Result<Self> {
        let users = users.into_iter().map(|proto::User { name, role, hash }| (name, Account { role, hash })).collect();
        Ok(Self { users, acls: acls.iter().map(Acl::try_from).collect::<Result<_>>()? })
    }
}

/// As clients know it.
pub fn public_table(table: &Table) -> proto::Table {
    proto::Table { id: table.public_id(), ..table.into() }
}

impl TryFrom<proto::Table> for Table {
    type Error = Error;

    fn try_from(table: proto::Table) -> Result<Self> {
        let Ok(schema_id) = u16::try_from(table.schema_id.max(1)) else {
            bail!(InvalidTable, "schema id {} is out of range", table.schema_id);
        };
        // Another coordinator may have left the defaults to us.
        let descriptor = TableDescriptor::try_from(table.definition.unwrap_or_default())?.with_defaults(1);
        let renamed = |proto::Renamed { public_id, stored_id, first_name }| {
            first_name.parse().map(|first_path| Renamed { public_id, stored_id, first_path })
        };
        let lake =
            |proto::LakeName { database, table, is_apart }| LakeName { path: TablePath { database, table }, is_apart };
        let history = History {
            lake: table.lake.map(lake),
            renamed: table.renamed.map(renamed).transpose()?,
            earlier_widths: table.earlier_widths,
            earlier_buckets: table.earlier_bucket_counts,
            created_ms: table.created_ms,
            modified_ms: table.modified_ms,
        };
        Self::new(table.id, table.name.parse()?, schema_id, descriptor)?.with_history(history)
    }
}

pub fn expiry(table_id: TableId, expiry: &Expiry) -> proto::Expiry {
    let Expiry { horizon, frozen, retired, lake_snapshot, dropped, ended, departed, undropped, forgotten, version } =
        expiry.clone();
    let departure = |(id, Departed { name, how, offsets, .. })| {
        (id, proto::DepartedPartition { name, was_dropped: how == Ending::Dropped, offsets })
    };
    let departed = departed.into_iter().map(departure).collect();
    let readable = |(id, Ended { name, at_ms, how, is_stored, .. })| {
        (how == Ending::Expired).then_some((id, proto::EndedPartition { name, ended_ms: at_ms, is_stored }))
    };
    let (frozen, ended) = (frozen.into_iter().collect(), ended.into_iter().filter_map(readable).collect());
    proto::Expiry {
        table_id,
        horizon,
        frozen,
        retired,
        lake_snapshot,
        dropped,
        ended,
        departed,
        undropped,
        forgotten,
        version,
    }
}

impl From<proto::Expiry> for Expiry {
    fn from(expiry: proto::Expiry) -> Self {
        let proto::Expiry {
            horizon,
            frozen,
            retired,
            lake_snapshot,
            dropped,
            ended,
            departed,
            undropped,
            forgotten,
            version,
            ..
        } = expiry;
        let departure = |(id, proto::DepartedPartition { name, was_dropped, offsets })| {
            (
                id,
                Departed {
                    name,
                    how: if was_dropped { Ending::Dropped } else { Ending::Expired },
                    offsets,
                    version: 0,
                },
            )
        };
        let departed = departed.into_iter().map(departure).collect();
        let own = |(id, proto::EndedPartition { name, ended_ms, is_stored })| {
            (id, Ended { name, at_ms: ended_ms, how: Ending::Expired, is_stored, erased_ms: None })
        };
        let (frozen, ended) = (frozen.into_iter().collect(), ended.into_iter().map(own).collect());
        Self { horizon, frozen, retired, lake_snapshot, dropped, ended, departed, undropped, forgotten, version }
    }
}

impl From<Lifecycle> for proto::Lifecycle {
    fn from(lifecycle: Lifecycle) -> Self {
        let Lifecycle { historical, stage, tiered_offset, lake_snapshot, retier, untended, leased_offset, archive } =
            lifecycle;
        let (stage, retier, archive) = (stage as i32, retier.0, archive.map(Into::into));
        Self { historical, stage, tiered_offset, lake_snapshot, retier, untended, leased_offset, archive }
    }
}

impl From<proto::Lifecycle> for Lifecycle {
    fn from(lifecycle: proto::Lifecycle) -> Self {
        let proto::Lifecycle {
            historical,
            stage,
            tiered_offset,
            lake_snapshot,
            retier,
            untended,
            leased_offset,
            archive,
        } = lifecycle;
        let stage = [Stage::Open, Stage::Frozen].get(stage as usize).copied().unwrap_or(Stage::Sealed);
        let (retier, archive) = (BucketEpoch(retier), archive.map(Into::into));
        Self { historical, stage, tiered_offset, lake_snapshot, retier, untended, leased_offset, archive }
    }
}

impl From<Archive> for proto::Archive {
    fn from(archive: Archive) -> Self {
        let Archive { start, end, last_epoch, last_time_ms, time_before_start_ms, era, flush, is_final } = archive;
        let (last_epoch, era, flush) = (last_epoch.0, era.0, flush.0);
        Self { start, end, last_epoch, last_time_ms, time_before_start_ms, era, flush, is_final }
    }
}

impl From<proto::Archive> for Archive {
    fn from(archive: proto::Archive) -> Self {
        let proto::Archive { start, end, last_epoch, last_time_ms, time_before_start_ms, era, flush, is_final } =
            archive;
        let (last_epoch, era, flush) = (LeaderEpoch(last_epoch), LeaderEpoch(era), BucketEpoch(flush));
        Self { start, end, last_epoch, last_time_ms, time_before_start_ms, era, flush, is_final }
    }
}

impl From<SnapshotRef> for proto::Snapshot {
    fn from(SnapshotRef { id, leader_epoch, offset, size_bytes }: SnapshotRef) -> Self {
        Self { id, leader_epoch: leader_epoch.0, offset, size_bytes }
    }
}

impl From<proto::Snapshot> for SnapshotRef {
    fn from(proto::Snapshot { id, leader_epoch, offset, size_bytes }: proto::Snapshot) -> Self {
        Self { id, leader_epoch: LeaderEpoch(leader_epoch), offset, size_bytes }
    }
}

pub fn bucket_state(id: BucketId, state: &BucketState) -> proto::BucketState {
    let state = state.clone();
    proto::BucketState {
        bucket: Some(id.into()),
        replicas: state.replicas,
        leader: state.leader,
        leader_session_id: state.leader_session.0,
        isr: state.isr,
        standby_replicas: state.standby.into_iter().collect(),
        leader_epoch: state.leader_epoch.0,
        bucket_epoch: state.bucket_epoch.0,
        min_in_sync: state.min_in_sync,
        eligible_replicas: state.eligible,
        offline_replicas: state.offline,
        joining_replicas: state.joining,
        step_down: state.step_down,
        accept_loss: state.accept_loss,
        forced_epoch: state.forced_epoch.map(|epoch| epoch.0),
        snapshots: state.snapshots.into_iter().map(Into::into).collect(),
        lifecycle: Some(state.lifecycle.into()),
    }
}

impl TryFrom<proto::BucketState> for BucketState {
    type Error = Error;

    fn try_from(state: proto::BucketState) -> Result<Self> {
        if state.standby_replicas.len() > 1 {
            bail!(InvalidRequest, "a bucket has at most one standby");
        }
        let repeats = |ids: &[NodeId]| ids.len() > 64 || (1..ids.len()).any(|i| ids[..i].contains(&ids[i]));
        if repeats(&state.replicas) || repeats(&state.isr) {
            bail!(InvalidRequest, "the replicas and the ISR must each be at most 64 distinct servers");
        }
        Ok(Self {
            min_in_sync: if state.min_in_sync == 0 {
                state.replicas.len().div_ceil(2) as u32
            } else {
                state.min_in_sync
            },
            replicas: state.replicas,
            leader: state.leader,
            leader_session: SessionId(state.leader_session_id),
            standby: state.standby_replicas.first().copied(),
            isr: state.isr,
            eligible: state.eligible_replicas,
            offline: state.offline_replicas,
            joining: state.joining_replicas,
            leader_epoch: LeaderEpoch(state.leader_epoch),
            bucket_epoch: BucketEpoch(state.bucket_epoch),
            step_down: state.step_down,
            accept_loss: state.accept_loss,
            forced_epoch: state.forced_epoch.map(LeaderEpoch),
            snapshots: state.snapshots.into_iter().map(Into::into).collect(),
            lifecycle: state.lifecycle.unwrap_or_default().into(),
        })
    }
}

pub fn offset_spans(lost: &LostOffsets) -> Vec<proto::OffsetSpan> {
    lost.spans().iter().map(|span| proto::OffsetSpan { start: span.start, end: span.end }).collect()
}

pub fn lost_offsets(spans: &[proto::OffsetSpan]) -> LostOffsets {
    spans.iter().map(|span| span.start..span.end).collect()
}

impl From<&Remains> for described::Remains {
    fn from(Remains { last_epoch, end, lost }: &Remains) -> Self {
        Self { last_batch_epoch: (*last_epoch).map(|epoch| epoch.0), log_end: *end, lost: offset_spans(lost) }
    }
}

const STATUSES: [(ReplicaStatus, Status); 7] = [
    (ReplicaStatus::Following, Status::Following),
    (ReplicaStatus::Promoting, Status::Promoting),
    (ReplicaStatus::Leading, Status::Leading),
    (ReplicaStatus::StandbyLoading, Status::StandbyLoading),
    (ReplicaStatus::StandbyReady, Status::StandbyReady),
    (ReplicaStatus::Failed, Status::Failed),
    (ReplicaStatus::Damaged, Status::Damaged),
];

pub fn report(
    id: BucketId,
    ReplicaReport { leader_epoch, status, reason, broken_snapshot, lacks_room }: ReplicaReport,
) -> proto::ReplicaReport {
    let status = STATUSES.iter().find(|(own, _)| *own == status).map_or(0, |(_, status)| *status as i32);
    proto::ReplicaReport {
        bucket: Some(id.into()),
        leader_epoch: leader_epoch.0,
        status,
        reason,
        broken_snapshot,
        lacks_room,
    }
}

impl From<proto::ReplicaReport> for ReplicaReport {
    fn from(report: proto::ReplicaReport) -> Self {
        let status =
            STATUSES.iter().find(|(_, status)| *status == report.status()).map(|(own, _)| *own).unwrap_or_default();
        Self {
            leader_epoch: LeaderEpoch(report.leader_epoch),
            status,
            reason: report.reason,
            broken_snapshot: report.broken_snapshot,
            lacks_room: report.lacks_room,
        }
    }
}

impl proto::DescribeTableResponse {
    /// Whether the bucket exists, or has retired to a historical partition that does.
    pub fn serves(&self, bucket: BucketId) -> bool {
        let retired = self.expiry.iter().any(|expiry| expiry.retired.values().any(|id| *id == bucket.partition));
        let heir = self.partitions.iter().find(|partition| retired && partition.name == HISTORICAL);
        let heir = heir.filter(|heir| self.expiry.iter().all(|expiry| !expiry.frozen.contains(&heir.id)));
        let wanted = BucketId { partition: heir.map_or(bucket.partition, |heir| heir.id), ..bucket };
        self.buckets.iter().any(|state| bucket_id(state.bucket) == wanted)
    }
}

impl proto::TabletServerHealth {
    /// As `status --json` and the status page have it.
    pub fn to_json(&self) -> serde_json::Value {
        serde_json::json!({
            "id": self.server_id, "address": self.address, "rack": self.rack, "version": self.version, "live": self.live,
            "green": self.green, "draining": self.draining, "standby_replicas": self.standby_replicas,
            "ready_standby_replicas": self.ready_standby_replicas, "num_replicas": self.num_replicas,
            "in_sync_replicas": self.in_sync_replicas, "num_leader_replicas": self.num_leader_replicas,
            "active_leader_replicas": self.active_leader_replicas, "leaderless_replicas": self.leaderless_replicas,
            "refusing_leader_replicas": self.refusing_leader_replicas, "disk_free_bytes": self.disk_free_bytes,
            "disk_total_bytes": self.disk_total_bytes, "memory_resident_bytes": self.memory_resident_bytes,
            "memory_budget_bytes": self.memory_budget_bytes,
        })
    }
}

impl proto::TableStats {
    /// As `table stats --json` and the status page have it.
    pub fn to_json(&self) -> serde_json::Value {
        serde_json::json!({
            "table": self.table, "rows": self.rows, "size_bytes": self.size_bytes, "disk_bytes": self.disk_bytes,
            "reads_per_second": self.reads_per_second, "writes_per_second": self.writes_per_second,
            "lake_lag_ms": self.lake_lag_ms, "unmeasured_buckets": self.unmeasured_buckets,
        })
    }
}

pub fn leader(id: BucketId, state: &BucketState) -> proto::BucketLeader {
    proto::BucketLeader { bucket: Some(id.into()), leader: state.leader, leader_epoch: Some(state.leader_epoch.0) }
}

pub fn partitions(
    table_id: TableId,
    partitions: &BTreeMap<String, PartitionId>,
) -> impl Iterator<Item = proto::Partition> {
    partitions.iter().map(move |(name, id)| proto::Partition { table_id, id: *id, name: name.clone() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn error_codes_have_the_protos_numbers() {
        let codes: Vec<_> = (1..).map_while(|number| proto::ErrorCode::try_from(number).ok()).collect();
        assert_eq!(codes.len(), ErrorCode::Aborted as usize);
        for code in codes {
            assert_eq!(format!("{:?}", ErrorCode::from_number(code as i32)), format!("{code:?}"));
        }
    }
}
