//! `Coordinator` and `Quorum`: what other nodes ask of a coordinator.

use std::time::Duration;

use tonic::{Request, Status};

use super::{Answer, respond};
use crate::client::transport::COORDINATOR_KEY;
use crate::cluster::{Command, Heartbeat, IsrProposal, LakeMark, Outcome, Registration, TieringReport};
use crate::model::{
    BucketEpoch, CoordinatorEpoch, ErrorCode, FormatLevel, LeaderEpoch, Result, SessionId, TieringEpoch, error,
};
use crate::proto::{self, coordinator_server::Coordinator, quorum_server::Quorum};
use crate::runtime::clock;
use crate::service::CoordinatorHandle;
use crate::wire;

pub struct CoordinatorDoor(pub CoordinatorHandle);

/// Names the active coordinator, if this one is not it and knows which is.
pub(super) fn or_redirect<T>(coordinator: &CoordinatorHandle, result: Result<T>) -> Result<T, Status> {
    result.map_err(|error| {
        let leader = coordinator.quorum.leader_address().filter(|_| error.code == ErrorCode::NotCoordinator);
        let mut status = Status::from(error);
        if let Some(leader) = leader.and_then(|address| address.parse().ok()) {
            status.metadata_mut().insert(COORDINATOR_KEY, leader);
        }
        status
    })
}

#[tonic::async_trait]
impl Coordinator for CoordinatorDoor {
    async fn register(&self, request: Request<proto::RegisterRequest>) -> Answer<proto::RegisterResponse> {
        let proto::RegisterRequest {
            server_id,
            cluster_id,
            directory_id,
            address,
            peer_address,
            rack,
            version,
            format_version,
            may_have_lost_writes,
            fluss_address,
            attempt,
            replicas_max,
        } = request.into_inner();
        let registration = Registration {
            server: server_id,
            fluss_address,
            directory_id,
            address,
            peer_address,
            rack,
            version,
            format_version: FormatLevel(format_version),
            may_have_lost_writes,
            attempt,
            replicas_max,
        };
        let session_id = or_redirect(&self.0, self.0.register(&cluster_id, registration).await)?;
        let heartbeat_interval_ms = self.0.settings.policy.heartbeat_interval().as_millis() as u32;
        respond(proto::RegisterResponse {
            cluster_id: self.0.quorum.dir.cluster_id(),
            session_id: session_id.0,
            heartbeat_interval_ms,
        })
    }

    async fn heartbeat(&self, request: Request<proto::HeartbeatRequest>) -> Answer<proto::HeartbeatResponse> {
        let request = request.into_inner();
        // The server goes on to its other addresses.
        self.0.quorum.dir.check_cluster(&request.cluster_id).map_err(|e| e.with_code(ErrorCode::Unavailable))?;
        let heartbeat = Heartbeat {
            server: request.server_id,
            session: SessionId(request.session_id),
            number: request.number,
            wanted_lease: request.wanted_lease_ms.map(|ms| Duration::from_millis(ms.into())),
            time_ms: request.time_ms,
            news: wire::news(request),
        };
        let (coordinator_epoch, lease) = or_redirect(&self.0, self.0.heartbeat(heartbeat).await)?;
        respond(proto::HeartbeatResponse {
            coordinator_epoch: coordinator_epoch.0,
            read_lease_ms: lease.as_millis() as u32,
            coordinators: self.0.quorum.voter_addresses(),
            agreed_time_ms: Some(self.0.overview.agreed_ms().unwrap_or(0)),
        })
    }

    async fn adjust_isr(&self, request: Request<proto::AdjustIsrRequest>) -> Answer<proto::AdjustIsrResponse> {
        let proto::AdjustIsrRequest { server_id, session_id, coordinator_epoch, proposals } = request.into_inner();
        let proposal = |p: &proto::adjust_isr_request::Proposal| IsrProposal {
            bucket: wire::bucket_id(p.bucket),
            leader_epoch: LeaderEpoch(p.leader_epoch),
            bucket_epoch: BucketEpoch(p.bucket_epoch),
            members: p.isr.iter().map(|member| (member.server_id, SessionId(member.session_id))).collect(),
        };
        let command = Command::AdjustIsr {
            leader: server_id,
            session: SessionId(session_id),
            coordinator_epoch: CoordinatorEpoch(coordinator_epoch),
            proposals: proposals.iter().map(proposal).collect(),
        };
        let Outcome::Each(results) = or_redirect(&self.0, self.0.execute(command).await)? else {
            return Err(error!(Internal, "the proposals got no results").into());
        };
        respond(proto::AdjustIsrResponse {
            results: proposals
                .iter()
                .zip(results)
                .map(|(p, result)| wire::bucket_result(wire::bucket_id(p.bucket), result))
                .collect(),
        })
    }

    async fn commit_snapshot(
        &self,
        request: Request<proto::CommitSnapshotRequest>,
    ) -> Answer<proto::CommitSnapshotResponse> {
        let request = request.into_inner();
        let snapshot = request.snapshot.ok_or_else(|| error!(InvalidRequest, "the request has no snapshot"))?.into();
        or_redirect(
            &self.0,
            self.0
                .execute(Command::CommitSnapshot {
                    bucket: wire::bucket_id(request.bucket),
                    snapshot,
                    base: request.base_snapshot,
                })
                .await,
        )?;
        respond(proto::CommitSnapshotResponse {})
    }

    async fn commit_segment(
        &self,
        request: Request<proto::CommitSegmentRequest>,
    ) -> Answer<proto::CommitSegmentResponse> {
        let request = request.into_inner();
        let command = Command::CommitSegment(wire::bucket_id(request.bucket), wire::commit(request));
        or_redirect(&self.0, self.0.execute(command).await)?;
        respond(proto::CommitSegmentResponse {})
    }

    async fn controlled_shutdown(
        &self,
        request: Request<proto::ControlledShutdownRequest>,
    ) -> Answer<proto::ControlledShutdownResponse> {
        let request = request.into_inner();
        let remaining =
            or_redirect(&self.0, self.0.controlled_shutdown(request.server_id, SessionId(request.session_id)).await)?;
        respond(proto::ControlledShutdownResponse { remaining: remaining.into_iter().map(Into::into).collect() })
    }

    async fn reserve_ids(&self, request: Request<proto::ReserveIdsRequest>) -> Answer<proto::ReserveIdsResponse> {
        let proto::ReserveIdsRequest { table_id: table, count } = request.into_inner();
        match or_redirect(&self.0, self.0.execute(Command::ReserveIds { table, count }).await)? {
            Outcome::FirstId(first) => respond(proto::ReserveIdsResponse { first }),
            other => Err(error!(Internal, "reserving gave {other:?}").into()),
        }
    }

    async fn report_tiering(
        &self,
        request: Request<proto::ReportTieringRequest>,
    ) -> Answer<proto::ReportTieringResponse> {
        let request = request.into_inner();
        let cluster = or_redirect(&self.0, self.0.current().await)?;
        let marks = request.marks.iter().map(|mark| LakeMark {
            bucket: cluster.stored_bucket(wire::bucket_id(mark.bucket)),
            offset: mark.offset,
            retier: BucketEpoch(mark.retier),
        });
        let report = TieringReport {
            table: cluster.public_table(request.table_id).map_or(request.table_id, |entry| entry.table.id),
            epoch: TieringEpoch(request.epoch),
            snapshot: request.lake_snapshot,
            marks: marks.collect(),
            cleared: request.cleared_partitions,
            trouble: request.trouble,
        };
        or_redirect(&self.0, self.0.execute(Command::ReportTiering(report)).await)?;
        respond(proto::ReportTieringResponse {})
    }

    async fn end_session(&self, request: Request<proto::EndSessionRequest>) -> Answer<proto::EndSessionResponse> {
        let request = request.into_inner();
        or_redirect(
            &self.0,
            self.0.execute(Command::EndSessions(vec![(request.server_id, SessionId(request.session_id))])).await,
        )?;
        respond(proto::EndSessionResponse {})
    }
}

#[tonic::async_trait]
impl Quorum for CoordinatorDoor {
    async fn raft(&self, request: Request<proto::RaftRequest>) -> Answer<proto::RaftResponse> {
        let json = self.0.quorum.receive(request.into_inner()).await?.into();
        respond(proto::RaftResponse { json, time_ms: Some(clock::own_ms()) })
    }

    async fn observe(&self, request: Request<proto::ChangeVoterRequest>) -> Answer<proto::ObserveResponse> {
        or_redirect(&self.0, self.0.quorum.observe(request.into_inner()).await)?;
        respond(proto::ObserveResponse {})
    }

    async fn declare_format(&self, request: Request<proto::ChangeVoterRequest>) -> Answer<proto::AutoChangeResponse> {
        let proto::ChangeVoterRequest { id: coordinator, cluster_id, format_version, .. } = request.into_inner();
        self.0.quorum.dir.check_cluster(&cluster_id)?;
        let note = Command::NoteCoordinatorFormat { coordinator, format_version: FormatLevel(format_version) };
        or_redirect(&self.0, self.0.execute(note).await)?;
        respond(proto::AutoChangeResponse {})
    }

    async fn auto_add_voter(&self, request: Request<proto::ChangeVoterRequest>) -> Answer<proto::AutoChangeResponse> {
        or_redirect(&self.0, self.0.quorum.add_voter(request.into_inner(), true).await)?;
        respond(proto::AutoChangeResponse {})
    }

    async fn auto_remove_voter(
        &self,
        request: Request<proto::ChangeVoterRequest>,
    ) -> Answer<proto::AutoChangeResponse> {
        or_redirect(&self.0, self.0.quorum.remove_voter(request.into_inner(), true).await)?;
        respond(proto::AutoChangeResponse {})
    }
}
