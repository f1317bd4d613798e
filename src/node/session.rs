//! A tablet server's dealings with its coordinator: registering, heartbeats and the read lease,
//! ISR proposals, and leaving.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use actix::Addr;
use backon::{ConstantBuilder, Retryable};
use tokio::sync::{Notify, mpsc};
use tokio::time::{sleep, timeout};

use crate::actors::health::{HealthAggregator, HealthEvent};
use crate::actors::messages::{Registry, ask};
use crate::cluster::health::ServerHealth;
use crate::model::{BucketId, Error, ErrorCode, FormatLevel, Result, SessionId};
use crate::peers::Membership;
use crate::proto::adjust_isr_request::{self, Member};
use crate::proto::{self, coordinator_client::CoordinatorClient};
use crate::replica::{Input, Lease, Proposal, Renewal, SyncPolicy};
use crate::runtime::clock;
use crate::store::Disks;
use crate::wire;

const HEARTBEAT_PATIENCE: Duration = Duration::from_millis(800);
const PATIENCE: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// Reports that come in a burst share a heartbeat.
const REPORT_PAUSE: Duration = Duration::from_millis(5);
/// A handover is given up when nothing has moved for this long, or after the second limit in all.
const HANDOVER_LIMITS: (Duration, Duration) = (Duration::from_secs(3), Duration::from_secs(8));

macro_rules! call {
    ($membership:expr, $patience:expr, $method:ident, $request:expr) => {{
        let request = &$request;
        $membership.coordinators.call($patience, move |channel| async move {
            CoordinatorClient::new(channel).$method(Clone::clone(request)).await
        })
    }};
}

/// How a server introduces itself.
#[derive(Clone, Default)]
pub struct Profile {
    pub address: String,
    pub peer_address: String,
    pub fluss_address: String,
    pub rack: String,
    pub replicas_max: u32,
    /// The shortest lease that it asks for.
    pub read_lease: Duration,
}

pub struct Session {
    membership: Arc<Membership>,
    disks: Arc<Disks>,
    health: Addr<HealthAggregator>,
    profile: Profile,
    sync: SyncPolicy,
    /// Rung when there is something to report.
    bell: Arc<Notify>,
    may_have_lost_writes: bool,
    last_attempt: u64,
    heartbeats_sent: AtomicU64,
}

impl Session {
    pub fn new(
        membership: Arc<Membership>,
        disks: Arc<Disks>,
        health: Addr<HealthAggregator>,
        profile: Profile,
        sync: SyncPolicy,
    ) -> Result<Self> {
        let may_have_lost_writes = disks.may_have_lost_writes;
        if sync == SyncPolicy::Interval {
            disks.mark_unsynced()?;
        }
        let session = Self {
            membership,
            disks,
            health,
            profile,
            sync,
            bell: Arc::default(),
            may_have_lost_writes,
            last_attempt: 0,
            heartbeats_sent: AtomicU64::new(0),
        };
        session.publish(false);
        Ok(session)
    }

    fn publish(&self, shutting_down: bool) {
        let (Profile { address, rack, .. }, version) = (self.profile.clone(), env!("CARGO_PKG_VERSION").into());
        let own = ServerHealth {
            server_id: self.membership.id(),
            address,
            rack,
            version,
            live: true,
            shutting_down,
            ..Default::default()
        };
        self.health.do_send(HealthEvent::Own(Box::new(own), self.bell.clone()));
    }

    /// Keeps a session. It ends only if the cluster will never have this server.
    pub async fn keep(&mut self) -> Error {
        if self.membership.coordinators.is_empty() {
            return std::future::pending().await;
        }
        let (mut last_refusal, started) = (None, Instant::now());
        loop {
            match self.register().await {
                Ok((session, interval)) => {
                    tracing::info!(server = self.membership.id(), %session, "registered");
                    self.send_heartbeats(session, interval).await;
                    tracing::warn!(server = self.membership.id(), %session, "the session has lapsed");
                    self.membership.lease.send_replace(Lease::default());
                }
                Err(error)
                    if matches!(error.code, ErrorCode::InconsistentClusterId | ErrorCode::UnsupportedVersion) =>
                {
                    return error;
                }
                Err(error) => {
                    if started.elapsed() > PATIENCE && last_refusal.replace(error.code) != Some(error.code) {
                        tracing::warn!("cannot register yet: {error}");
                    }
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    async fn register(&mut self) -> Result<(SessionId, Duration)> {
        let (membership, Profile { address, peer_address, fluss_address, rack, replicas_max, .. }) =
            (&self.membership, self.profile.clone());
        while self.disks.disk.is_hung() {
            sleep(RETRY_PAUSE).await;
        }
        // The clock carries the count across restarts. If it has gone back, the old session must lapse first.
        self.last_attempt = (self.last_attempt + 1).max(clock::own_ms() as u64);
        let request = proto::RegisterRequest {
            server_id: membership.id(),
            cluster_id: membership.dir.cluster_id(),
            directory_id: membership.dir.directory_id.to_string(),
            fluss_address,
            address,
            peer_address,
            rack,
            version: env!("CARGO_PKG_VERSION").into(),
            format_version: FormatLevel::NEWEST.0,
            may_have_lost_writes: self.may_have_lost_writes,
            attempt: self.last_attempt,
            replicas_max: Some(replicas_max),
        };
        let reply = call!(membership, PATIENCE, register, request).await?;
        membership.dir.join_cluster(&reply.cluster_id)?;
        if std::mem::take(&mut self.may_have_lost_writes) && self.sync == SyncPolicy::Always {
            self.disks.mark_synced()?;
        }
        membership.lease.send_replace(Lease { session: SessionId(reply.session_id), until: None });
        let interval_ms = if reply.heartbeat_interval_ms == 0 { 500 } else { reply.heartbeat_interval_ms };
        Ok((SessionId(reply.session_id), Duration::from_millis(interval_ms.into())))
    }

    /// Returns when the coordinator says that the session is over.
    async fn send_heartbeats(&self, session_id: SessionId, interval: Duration) {
        let (membership, mut told_epoch, mut renewal) = (&self.membership, None, Renewal::new(self.profile.read_lease));
        loop {
            // A server that cannot write must not keep its leaders.
            if self.disks.disk.is_hung() {
                sleep(RETRY_PAUSE).await;
                continue;
            }
            let all = told_epoch.is_none();
            let news = ask(&self.health, |reply| HealthEvent::TakeNews { all, reply }).await.unwrap_or_default();
            let request = proto::HeartbeatRequest {
                server_id: membership.id(),
                session_id: session_id.0,
                cluster_id: membership.dir.cluster_id(),
                number: self.heartbeats_sent.fetch_add(1, Ordering::Relaxed) + 1,
                wanted_lease_ms: renewal.wanted().as_millis().try_into().ok(),
                time_ms: Some(clock::own_ms()),
                ..wire::sent_news(news)
            };
            let sent_at = Instant::now();
            match call!(membership, HEARTBEAT_PATIENCE, heartbeat, request).await {
                Ok(reply) => {
                    let granted = Duration::from_millis(reply.read_lease_ms.into());
                    membership.lease.send_modify(|lease| lease.renew(sent_at, granted));
                    renewal.note_round_trip(sent_at.elapsed());
                    match reply.agreed_time_ms {
                        None => clock::trust_own(),
                        // After a pause of this process, the time in the reply is long past.
                        Some(time_ms @ 1..) if sent_at.elapsed() < PATIENCE => clock::follow(time_ms),
                        Some(_) => {}
                    }
                    reply.coordinators.iter().for_each(|address| membership.coordinators.learn(address));
                    told_epoch = Some(reply.coordinator_epoch).filter(|epoch| all || told_epoch == Some(*epoch));
                    if told_epoch.is_some() {
                        let pause = Renewal::pause(granted, interval).saturating_sub(sent_at.elapsed());
                        let _ = timeout(pause, self.bell.notified()).await;
                        sleep(REPORT_PAUSE.saturating_sub(sent_at.elapsed())).await;
                    }
                }
                Err(error) if error.code == ErrorCode::UnknownSession => return,
                Err(_) => {
                    told_epoch = None;
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    /// Has the coordinator move this server's leaders away, while the heartbeats go on.
    pub async fn hand_over(&self) {
        let (membership, session_id) = (&self.membership, self.membership.session());
        self.publish(true);
        if session_id == SessionId::ZERO {
            return;
        }
        let request = proto::ControlledShutdownRequest { server_id: membership.id(), session_id: session_id.0 };
        let (mut remaining, mut moved_at) = (usize::MAX, Instant::now());
        let ask_until_done = async {
            while remaining > 0 && moved_at.elapsed() < HANDOVER_LIMITS.0 {
                match call!(membership, HEARTBEAT_PATIENCE, controlled_shutdown, request).await {
                    Ok(reply) if reply.remaining.len() < remaining => {
                        (remaining, moved_at) = (reply.remaining.len(), Instant::now())
                    }
                    Err(error) if error.code == ErrorCode::UnknownSession => return,
                    _ => {}
                }
                sleep(RETRY_PAUSE).await;
            }
        };
        tokio::select! {
            () = ask_until_done => {}
            () = self.send_heartbeats(session_id, Duration::from_millis(200)) => {}
            () = sleep(HANDOVER_LIMITS.1) => {}
        }
        if remaining > 0 {
            tracing::warn!("stopping although not every leader could be handed over");
        }
    }

    /// To be called once the replicas serve no more.
    pub async fn end(&self) {
        let session_id = self.membership.lease.send_replace(Lease::default()).session;
        let request = proto::EndSessionRequest { server_id: self.membership.id(), session_id: session_id.0 };
        if session_id != SessionId::ZERO {
            let _ = call!(self.membership, HEARTBEAT_PATIENCE, end_session, request).await;
        }
    }

    /// To be called once every log is synced. An earlier crash that has yet to be reported is not forgotten.
    pub fn mark_clean(&self) -> Result<()> {
        if self.may_have_lost_writes { Ok(()) } else { self.disks.mark_synced() }
    }
}

/// Sends leaders' ISR proposals, in batches and until they are answered.
pub(super) async fn propose_isr_changes(
    membership: Arc<Membership>,
    disks: Arc<Disks>,
    registry: Registry,
    mut proposed: mpsc::UnboundedReceiver<(BucketId, Proposal)>,
) {
    let mut waiting = Vec::new();
    while proposed.recv_many(&mut waiting, 1024).await > 0 {
        let send = || async {
            let (server_id, session) = (membership.id(), membership.session());
            let proposal = |(id, proposal): &(BucketId, Proposal)| {
                let members = [(server_id, session)].into_iter().chain(proposal.members.iter().copied());
                adjust_isr_request::Proposal {
                    bucket: Some((*id).into()),
                    leader_epoch: proposal.leader_epoch.0,
                    bucket_epoch: proposal.bucket_epoch.0,
                    isr: members.map(|(server_id, session)| Member { server_id, session_id: session.0 }).collect(),
                    standby_replicas: proposal.standby.into_iter().collect(),
                }
            };
            let (coordinator_epoch, proposals) =
                (disks.ledger.coordinator_epoch().0, waiting.iter().map(proposal).collect());
            let request = proto::AdjustIsrRequest { server_id, session_id: session.0, coordinator_epoch, proposals };
            call!(membership, PATIENCE, adjust_isr, request).await
        };
        let pauses = ConstantBuilder::new().with_delay(RETRY_PAUSE * 2).without_max_times();
        let reply = send.retry(pauses).when(|_| !membership.coordinators.is_empty()).await.unwrap_or_default();
        for ((id, proposal), result) in waiting.drain(..).zip(reply.results) {
            if wire::outcome(result.error).is_err_and(|error| error.code == ErrorCode::IneligibleReplica)
                && let Some(bucket) = registry.get(id)
            {
                bucket.tell(Input::IsrRefused(proposal.leader_epoch, proposal.bucket_epoch));
            }
        }
    }
}
