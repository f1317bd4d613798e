//! The coordinators' Raft group, on openraft: its storage, its transport and its membership.

pub mod auto_join;
pub mod backup;
pub mod founding;
mod log_store;
mod machine;
mod membership;
mod network;
mod succession;
mod sync_mark;
#[cfg(test)]
mod tests;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use openraft::async_runtime::WatchReceiver;
use openraft::errors::{ClientWriteError, RaftError};
use openraft::{BasicNode, Raft, RaftMetrics, ReadPolicy, SnapshotPolicy};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use uuid::Uuid;

use crate::cluster::{ClusterState, Command, Outcome};
use crate::model::{Error, NodeId, Result, bail, error};
use crate::runtime::DataDir;

/// openraft also gives up on a heartbeat after this, so it bounds the round trip between coordinators. More are sent
/// than it says: see `succession`.
const HEARTBEAT_MS: u64 = 400;
/// A follower that hears nothing waits for the longest of these, and then for one of them.
const ELECTION_MS: std::ops::Range<u64> = 650..850;
/// Without a majority, nothing that needs one is waited for longer than this.
const PATIENCE: Duration = Duration::from_secs(5);

openraft::declare_raft_types!(pub Types: D = Command, R = Result<Outcome>, NodeId = Voter, Node = BasicNode);

/// A coordinator and its disk. With a new disk it has forgotten its votes, so it is someone else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Voter {
    pub id: NodeId,
    pub directory: Uuid,
}

impl fmt::Display for Voter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.id, self.directory)
    }
}

impl FromStr for Voter {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse =
            |(id, directory): (&str, &str)| Some(Self { id: id.parse().ok()?, directory: directory.parse().ok()? });
        text.split_once('/')
            .and_then(parse)
            .ok_or_else(|| error!(InvalidRequest, "{text:?} is not a node id and a directory id"))
    }
}

impl From<Voter> for String {
    fn from(voter: Voter) -> Self {
        voter.to_string()
    }
}

impl TryFrom<String> for Voter {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

pub struct Quorum {
    pub me: Voter,
    pub address: String,
    pub dir: Arc<DataDir>,
    raft: Raft<Types, machine::Machine>,
    state: watch::Receiver<Arc<ClusterState>>,
    /// Held for the whole of a membership change.
    changing: tokio::sync::Mutex<()>,
    adding: tokio::sync::Mutex<()>,
    /// When a leader last sent entries or a heartbeat.
    heard_at: parking_lot::Mutex<Instant>,
    readings: network::Readings,
}

impl Quorum {
    /// The log is compacted each `snapshot_entries`.
    pub async fn start(dir: Arc<DataDir>, address: String, snapshot_entries: u64) -> Result<Arc<Self>> {
        let config = openraft::Config {
            heartbeat_interval: HEARTBEAT_MS,
            election_timeout_min: ELECTION_MS.start,
            election_timeout_max: ELECTION_MS.end,
            install_snapshot_timeout: 30_000,
            enable_pre_vote: Some(true),
            // Entries are sent before they are synced. A leader that lost some would write others under their ids.
            enable_leader_restore: Some(false),
            snapshot_policy: SnapshotPolicy::LogsSinceLast(snapshot_entries),
            max_in_snapshot_log_to_keep: snapshot_entries / 4,
            max_payload_entries: 64,
            backoff: "100ms".into(),
            ..Default::default()
        };
        let config = Arc::new(config.validate().map_err(|cause| error!(InvalidConfig, "{cause}"))?);
        let me = Voter { id: dir.node_id, directory: dir.directory_id };
        let log = log_store::LogStore::open(&dir.path.join("raft"))?;
        let machine = machine::Machine::open(&dir.path.join("snapshot.json"))?;
        let state = machine.subscribe();
        let readings = network::Readings::default();
        let network = network::Network { dir: dir.clone(), readings: readings.clone() };
        let raft = Raft::new(me, config, network, log, machine).await.map_err(stopped)?;
        let (changing, adding) = Default::default();
        Ok(Arc::new(Self {
            me,
            address,
            dir,
            raft,
            state,
            changing,
            adding,
            heard_at: Instant::now().into(),
            readings,
        }))
    }

    /// This node's copy, which may be stale.
    pub fn state(&self) -> Arc<ClusterState> {
        self.state.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<ClusterState>> {
        self.state.clone()
    }

    fn metrics(&self) -> RaftMetrics<Types> {
        self.raft.metrics().borrow_watched().clone()
    }

    /// The Raft term, if this node believes that it leads.
    pub fn leading_term(&self) -> Option<u64> {
        let metrics = self.raft.server_metrics();
        let metrics = metrics.borrow_watched();
        metrics.state.is_leader().then_some(metrics.vote.leader_id.term)
    }

    pub fn leader_address(&self) -> Option<String> {
        let metrics = self.metrics();
        Some(metrics.membership_config.membership().get_node(&metrics.current_leader?)?.addr.clone())
    }

    pub fn voter_addresses(&self) -> Vec<String> {
        let membership = self.metrics().membership_config;
        let membership = membership.membership();
        membership.voter_ids().filter_map(|voter| Some(membership.get_node(&voter)?.addr.clone())).collect()
    }

    /// Resolves if Raft stops by itself, as it does when its disk fails.
    pub async fn failed(&self) -> Error {
        let mut metrics = self.raft.metrics();
        loop {
            if let Err(cause) = &metrics.borrow_watched().running_state {
                return stopped(cause);
            }
            if metrics.changed().await.is_err() {
                return stopped("it has been shut down");
            }
        }
    }

    /// Commands that add replicas take turns, so that each is judged with those before it.
    pub async fn propose_if_room(&self, command: Command) -> Result<Outcome> {
        if !command.may_add_replicas() {
            return self.propose(command).await;
        }
        let _turn = self.adding.lock().await;
        self.state().check_room_after(&command)?;
        self.propose(command).await
    }

    pub async fn propose(&self, command: Command) -> Result<Outcome> {
        self.committed(self.raft.client_write(command)).await?.data
    }

    async fn committed<T>(
        &self,
        write: impl Future<Output = Result<T, RaftError<Types, ClientWriteError<Types>>>>,
    ) -> Result<T> {
        match tokio::time::timeout(PATIENCE, write).await {
            Ok(Ok(reply)) => Ok(reply),
            Ok(Err(RaftError::APIError(ClientWriteError::ChangeMembershipError(cause)))) => {
                bail!(RequestTimedOut, "{cause}")
            }
            Ok(Err(_)) => Err(self.not_leader()),
            Err(_) => bail!(RequestTimedOut, "a majority of the coordinators does not answer"),
        }
    }

    /// Makes sure that this node led, and had applied everything committed, at some moment during the call.
    pub async fn confirm_leadership(&self) -> Result<()> {
        match tokio::time::timeout(Duration::from_secs(1), self.raft.ensure_linearizable(ReadPolicy::ReadIndex)).await {
            Ok(Ok(_)) => Ok(()),
            _ => Err(self.not_leader()),
        }
    }

    pub fn not_leader(&self) -> Error {
        error!(NotCoordinator, "coordinator {} is not the active one", self.me.id)
    }

    /// Hands leadership to the most caught-up voter first, so the others need not wait to miss us.
    pub async fn shutdown(&self) {
        let members = self.members().await.unwrap_or_default();
        let heir = members.iter().filter(|m| m.votes && m.live && m.voter != self.me).min_by_key(|m| m.lag);
        if let Some(heir) = heir {
            let _ = self.raft.trigger().transfer_leader(heir.voter).await;
            let replaced =
                |metrics: &RaftMetrics<Types>| metrics.current_leader.is_some_and(|leader| leader != self.me);
            let _ = self.raft.wait(Some(Duration::from_secs(2))).metrics(replaced, "a successor").await;
        }
        let _ = self.raft.shutdown().await;
    }
}

fn stopped(cause: impl fmt::Display) -> Error {
    error!(Unavailable, "Raft has stopped: {cause}")
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("plain data")
}

fn decode<T: serde::de::DeserializeOwned>(json: &[u8]) -> std::io::Result<T> {
    Ok(serde_json::from_slice(json)?)
}
