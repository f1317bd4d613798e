//! What servers and administrators ask of the coordinator.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, Addr};
use futures::future::join_all;
use futures::{StreamExt, stream};
use tabletd_core::control::{Damage, Description};

use crate::actors::coordinator::{Coordinator, CoordinatorSettings, Event};
use crate::actors::health::{self, HealthAggregator};
use crate::actors::messages::ask;
use crate::archive;
use crate::client::transport;
use crate::cluster::health::Health;
use crate::cluster::{ClusterState, Command, Heartbeat, Outcome, Registration, logs};
use crate::coordination::{self, Control, Overview};
use crate::kv::snapshot;
use crate::model::{
    BucketId, BucketState, CoordinatorEpoch, FormatLevel, NodeId, Result, SessionId, Table, TablePath, bail, error,
};
use crate::quorum::Quorum;
use crate::remote::Remote;
use crate::runtime::{clock, now_ms};
use crate::wire;

/// A change to the catalogue waits this long for the servers to hear of it.
const PROPAGATION_PATIENCE: Duration = Duration::from_millis(500);
/// Less than a node that has forwarded the request waits.
const RETIREMENT_PATIENCE: Duration = Duration::from_secs(5);
const BACKUP_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct CoordinatorHandle {
    pub quorum: Arc<Quorum>,
    pub settings: CoordinatorSettings,
    actor: Addr<Coordinator>,
    health: Addr<HealthAggregator>,
    pub overview: Overview,
    started_at: Instant,
    /// Names the request on whose behalf this handle changes the catalogue.
    request: Option<String>,
}

impl CoordinatorHandle {
    /// Must be called on an actix system.
    pub fn start(quorum: Arc<Quorum>, remote: Remote, settings: CoordinatorSettings) -> Result<Self> {
        let overview = Overview::new(quorum.clone(), remote)?;
        let health = HealthAggregator::for_cluster(overview.clone(), settings.policy).start();
        let actor = Coordinator::new(overview.clone(), settings.clone()).start();
        Ok(Self { quorum, settings, actor, health, overview, started_at: Instant::now(), request: None })
    }

    /// A handle whose change to the catalogue is applied once, however many handles for that request make it.
    pub fn for_request(&self, request: String) -> Self {
        Self { request: Some(request), ..self.clone() }
    }

    /// Whether the request is a repeat, whose change may no longer pass the checks that it passed.
    pub fn is_repeat(&self, cluster: &ClusterState) -> bool {
        self.request.as_ref().is_some_and(|request| cluster.answer_to(request).is_some())
    }

    /// The state as of some moment during the call. Only the active coordinator has it.
    pub async fn current(&self) -> Result<Arc<ClusterState>> {
        ask(&self.actor, Event::InOffice).await?;
        self.quorum.confirm_leadership().await?;
        Ok(self.quorum.state())
    }

    /// The same, for a feature of the second format level.
    pub async fn current_for(&self, feature: &str) -> Result<Arc<ClusterState>> {
        let cluster = self.current().await?;
        cluster.format_level.require(FormatLevel::SECOND, feature).map(|()| cluster)
    }

    pub async fn execute(&self, command: Command) -> Result<Outcome> {
        // Confirmed first, so that a command refused for want of a majority cannot take effect later.
        self.current().await?;
        self.quorum.propose(command).await
    }

    /// Servers that were started together with this coordinator get a session timeout to register.
    pub async fn await_servers(&self, count: usize) {
        let (mut state, deadline) = (self.quorum.subscribe(), self.started_at + self.settings.policy.session_timeout);
        let enough = async { drop(state.wait_for(|cluster| cluster.placeable_servers().count() >= count).await) };
        let _ = tokio::time::timeout_at(deadline.into(), enough).await;
    }

    /// For a change by which something expires, now or later.
    pub async fn agreed_ms(&self) -> Result<i64> {
        self.current().await?;
        clock::confirmed_ms()
            .ok_or_else(|| error!(Unavailable, "the nodes have not agreed on the time; see `tabletd status`"))
    }

    /// From when the trash keeps what is dropped now.
    pub async fn time_of_drop(&self) -> Result<i64> {
        if self.current().await?.format_level >= FormatLevel::SECOND { self.agreed_ms().await } else { Ok(now_ms()) }
    }

    /// For a change to this table. One with a calendar may end partitions by it.
    pub async fn time_for(&self, table: &Table) -> Result<i64> {
        if table.options.auto_partition.is_some() { self.agreed_ms().await } else { Ok(now_ms()) }
    }

    /// Returns once the servers route by the result, so the caller's next request meets it anywhere.
    pub async fn change_catalogue(&self, command: Command) -> Result<Arc<ClusterState>> {
        let cluster = self.current().await?;
        let now_ms = clock::confirmed_ms().or(cluster.last_answer_ms()).unwrap_or_else(now_ms);
        let command = match self.request.clone().filter(|_| cluster.format_level >= FormatLevel::SECOND) {
            Some(request) => Command::Once { request, now_ms, command: Box::new(command) },
            None => command,
        };
        self.quorum.propose_if_room(command).await?;
        Ok(self.routed().await)
    }

    /// Returns once the partition is not, or no longer, waiting for the lake. The error is retriable.
    pub async fn await_retirement(&self, path: &TablePath, name: &str) -> Result<()> {
        let is_frozen = |cluster: &ClusterState| {
            cluster
                .table(path)
                .is_ok_and(|entry| entry.partitions.get(name).is_some_and(|id| entry.expiry.frozen.contains(id)))
        };
        let mut state = self.quorum.subscribe();
        let retired = async { state.wait_for(|cluster| !is_frozen(cluster)).await.map(drop) };
        if !matches!(tokio::time::timeout(RETIREMENT_PATIENCE, retired).await, Ok(Ok(()))) {
            bail!(
                RequestTimedOut,
                "partition {name} takes no more writes, and goes once the lake has all of it; see `tabletd lake status {path}`"
            );
        }
        self.routed().await;
        Ok(())
    }

    /// Gives remote storage a moment to be rid of what has been dropped for good. That goes on in any case.
    pub async fn await_collection(&self) {
        let mut state = self.quorum.subscribe();
        let collected = async { drop(state.wait_for(|cluster| cluster.garbage.is_empty()).await) };
        let _ = tokio::time::timeout(RETIREMENT_PATIENCE, collected).await;
    }

    /// The present state, once the servers route by it.
    async fn routed(&self) -> Arc<ClusterState> {
        let cluster = self.quorum.state();
        let mut routed = ask(&self.actor, Event::RouteVersions).await.unwrap_or_default();
        let heard = routed
            .iter_mut()
            .map(|routed| async { drop(routed.wait_for(|version| *version >= cluster.version).await) });
        let _ = tokio::time::timeout(PROPAGATION_PATIENCE, join_all(heard)).await;
        cluster
    }

    pub async fn register(&self, cluster_id: &str, registration: Registration) -> Result<SessionId> {
        self.quorum.dir.check_cluster(cluster_id)?;
        transport::endpoint(&registration.address)?;
        // Refused here first, so that a server which keeps trying does not fill the log.
        self.current().await?.check_registration(&registration)?;
        match self.quorum.propose(Command::Register(registration)).await? {
            Outcome::Session(session) => Ok(session),
            other => bail!(Internal, "registering gave {other:?}"),
        }
    }

    /// Gives the coordinator epoch and the read lease. The session counts as heard from before
    /// leadership is confirmed, so losing a majority for a while expires nobody.
    pub async fn heartbeat(&self, heartbeat: Heartbeat) -> Result<(CoordinatorEpoch, Duration)> {
        let Heartbeat { server, session, .. } = heartbeat;
        let renewed = ask(&self.actor, |reply| Event::Heartbeat(heartbeat, reply)).await;
        let cluster = self.current().await?;
        let (epoch, lease) = renewed?;
        if epoch != cluster.coordinator_epoch {
            return Err(self.quorum.not_leader());
        }
        cluster.check_session(server, session)?;
        Ok((epoch, lease))
    }

    /// The buckets that the server still leads although they have other replicas.
    pub async fn controlled_shutdown(&self, server: NodeId, session: SessionId) -> Result<Vec<BucketId>> {
        let cluster = self.current().await?;
        cluster.check_session(server, session)?;
        if !cluster.servers[&server].shutting_down {
            self.quorum.propose(Command::BeginShutdown { server, session }).await?;
        }
        let cluster = self.quorum.state();
        let remaining = cluster
            .buckets
            .iter()
            .filter(|(_, bucket)| bucket.state.leader == Some(server) && bucket.state.replicas.len() > 1);
        Ok(remaining.map(|(id, _)| *id).collect())
    }

    pub async fn health(&self) -> Result<Health> {
        self.current().await?;
        health::describe(&self.health).await
    }

    /// Each replica as its server describes it. A server that is slow to answer is left out.
    pub async fn replicas(&self, cluster: &ClusterState) -> HashMap<(BucketId, NodeId), Description> {
        let describe = |server: crate::proto::Server| async move {
            let control = Control::new(cluster, &server, cluster.coordinator_epoch).ok()?;
            let replicas = control.describe(Duration::from_secs(1), Damage::Mention).await.ok()?;
            Some(replicas.into_iter().map(move |(id, description)| ((id, server.id), description)))
        };
        join_all(Vec::from_iter(wire::live_servers(cluster).into_iter().map(describe)))
            .await
            .into_iter()
            .flatten()
            .flatten()
            .collect()
    }

    pub async fn backup(&self) -> Result<String> {
        self.overview.back_up(&*self.current().await?).await
    }

    /// For a change that stands whether or not remote storage answers.
    pub async fn try_backup(&self) {
        let _ = tokio::time::timeout(BACKUP_PATIENCE, self.backup()).await;
    }

    /// Gives none while remote storage cannot be reached. The work outlasts its caller, so that asking again gets further.
    async fn recover_archives(
        &self,
        orders: BTreeMap<BucketId, BucketState>,
    ) -> Result<HashMap<BucketId, archive::Recovered>> {
        let (remote, local) = (self.overview.remote.clone(), self.quorum.dir.path.clone());
        let reach = tokio::time::timeout(BACKUP_PATIENCE, remote.check_reach());
        if orders.values().all(|order| order.lifecycle.archive.is_none()) || !matches!(reach.await, Ok(Ok(()))) {
            return Ok(HashMap::new());
        }
        let work = self.overview.threads.run(async move { archive::recover(&remote, &orders, &local).await });
        tokio::spawn(work).await.map_err(|_| error!(Unavailable, "the coordinator is stopping"))?
    }

    /// Says who would lead each leaderless bucket and what may be lost, and with `accept_loss` does it.
    pub async fn force_election(&self, table: Option<TablePath>, accept_loss: bool) -> Result<Vec<String>> {
        let cluster = self.current().await?;
        let table = table.map(|path| cluster.table(&path).map(|entry| entry.table.id)).transpose()?;
        let is_chosen = |id: &BucketId| table.is_none_or(|table| id.table == table);
        let leaderless =
            Vec::from_iter(cluster.buckets.iter().filter(|(id, b)| b.state.leader.is_none() && is_chosen(id)));
        if leaderless.is_empty() {
            return Ok(Vec::new());
        }
        // A server that is still reading a damaged log may have the best one.
        let (mut survey, completeness) =
            coordination::survey(&cluster, cluster.coordinator_epoch, Damage::Survey).await;
        completeness?;
        let no_reports = logs::Reports::new();
        let last_order = |id, bucket| logs::last_order(bucket, survey.get(id).unwrap_or(&no_reports)).clone();
        let archives = self
            .recover_archives(leaderless.iter().map(|(id, bucket)| (**id, last_order(id, bucket))).collect())
            .await?;
        let reaches =
            leaderless.iter().map(|(id, bucket)| snapshot::reach(&self.overview.remote, **id, &bucket.state.snapshots));
        let reaches: Vec<_> = stream::iter(Vec::from_iter(reaches)).buffered(16).collect().await;
        let (mut commands, mut outcomes) = (Vec::new(), Vec::new());
        for ((id, bucket), snapshot_end) in leaderless.into_iter().zip(reaches) {
            let reports = survey.remove(id).unwrap_or_default();
            let stored = logs::Stored { snapshot_end, archive: archives.get(id).map(|found| found.archive) };
            let (command, mut outcome) = logs::forced_choice(&cluster, *id, &reports, stored)?;
            if stored.archive.is_none() && bucket.state.lifecycle.archive.is_some() {
                outcome += ". Remote storage cannot be reached, and may have more";
            }
            commands.push((*id, bucket.state.bucket_epoch, command));
            outcomes.push(outcome);
        }
        if accept_loss && let Outcome::Each(results) = self.execute(Command::Buckets(commands)).await? {
            for (outcome, refusal) in
                outcomes.iter_mut().zip(results).filter_map(|(outcome, result)| Some((outcome, result.err()?)))
            {
                *outcome = format!("not done, because {refusal}: {outcome}");
            }
            // A bucket may be on other servers now, which a restore from an older backup would not wait for.
            let _ = tokio::time::timeout(BACKUP_PATIENCE, self.backup()).await;
        }
        Ok(outcomes)
    }
}
