//! Raft's messages over gRPC. Each names its cluster and its addressee, disk included, so that a
//! node which took over an address is never mistaken for the one before it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::client::transport::Channel;
use openraft::BasicNode;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{RPCOption, RaftNetworkFactory, v2::RaftNetworkV2};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse,
    VoteRequest, VoteResponse,
};
use openraft::storage::Snapshot;
use openraft::type_config::alias::VoteOf;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::machine::Image;
use super::{Quorum, Types, Voter, decode, encode, stopped};
use crate::client::transport;
use crate::cluster::{ClusterState, Reading};
use crate::model::{NodeId, Result, bail, error};
use crate::proto::quorum_client::QuorumClient;
use crate::proto::{RaftRequest, raft_request::Kind};
use crate::runtime::{DataDir, clock};

/// A reading is forgotten once its coordinator has been silent for this long.
const READING_LIFE: Duration = Duration::from_secs(3);

/// The other coordinators' addresses and clocks, from their last answers.
pub type Readings = Arc<Mutex<HashMap<NodeId, (String, Reading)>>>;

pub struct Network {
    pub dir: Arc<DataDir>,
    pub readings: Readings,
}

pub struct Peer {
    dir: Arc<DataDir>,
    readings: Readings,
    target: Voter,
    address: String,
    channel: Result<Channel>,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, target: Voter, node: &BasicNode) -> Peer {
        Peer {
            dir: self.dir.clone(),
            readings: self.readings.clone(),
            target,
            address: node.addr.clone(),
            channel: transport::channel(&node.addr),
        }
    }
}

impl Peer {
    async fn call<T: DeserializeOwned>(
        &self,
        kind: Kind,
        message: impl Serialize,
        option: RPCOption,
    ) -> Result<T, Unreachable<Types>> {
        let (cluster_id, target) = (self.dir.cluster_id(), self.target.to_string());
        let request = RaftRequest { cluster_id, target, kind: kind.into(), json: encode(&message).into() };
        let mut client = QuorumClient::new(self.channel.clone().map_err(|e| Unreachable::new(&e))?);
        let reply =
            transport::within(option.hard_ttl(), client.raft(request)).await.map_err(|e| Unreachable::new(&e))?;
        let reading = |time_ms| (self.target.id, (self.address.clone(), Reading { time_ms, heard_at: Instant::now() }));
        self.readings.lock().extend(reply.time_ms.map(reading));
        decode(&reply.json).map_err(|e| Unreachable::new(&e))
    }
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = Arc<ClusterState>;

    async fn append_entries(
        &mut self,
        rpc: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        // openraft allows one heartbeat interval, which a slow disk would never meet.
        let option = if rpc.entries.is_empty() { option } else { RPCOption::new(super::PATIENCE) };
        Ok(self.call(Kind::Append, rpc, option).await?)
    }

    async fn vote(
        &mut self,
        rpc: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(Kind::Vote, rpc, option).await?)
    }

    async fn pre_vote(
        &mut self,
        rpc: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(Kind::PreVote, rpc, option).await?)
    }

    async fn transfer_leader(
        &mut self,
        rpc: TransferLeaderRequest<Types>,
        option: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        Ok(self.call(Kind::TransferLeader, rpc, option).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        image: Image,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            reply = self.call(Kind::Snapshot, (vote, image.meta, image.snapshot), option) => Ok(reply?),
            closed = cancel => Err(closed.into()),
        }
    }
}

impl Quorum {
    /// This coordinator's clock and, if it leads, those of the others that are live.
    pub fn clock_readings(&self) -> Vec<(NodeId, String, Reading)> {
        let mut readings = self.readings.lock();
        readings.retain(|_, (_, reading)| reading.heard_at.elapsed() < READING_LIFE);
        readings
            .insert(self.me.id, (self.address.clone(), Reading { time_ms: clock::own_ms(), heard_at: Instant::now() }));
        readings.iter().map(|(id, (address, reading))| (*id, address.clone(), *reading)).collect()
    }

    pub async fn receive(&self, request: RaftRequest) -> Result<Vec<u8>> {
        if request.target != self.me.to_string() {
            bail!(VoterNotFound, "this is coordinator {}, not {}", self.me, request.target);
        }
        self.dir.join_cluster(&request.cluster_id)?;
        fn parse<T: DeserializeOwned>(request: &RaftRequest) -> Result<T> {
            decode(&request.json).map_err(|cause| error!(InvalidRequest, "a Raft message cannot be read: {cause}"))
        }
        Ok(match request.kind() {
            Kind::Append => {
                *self.heard_at.lock() = Instant::now();
                encode(&self.raft.append_entries(parse(&request)?).await.map_err(stopped)?)
            }
            Kind::Vote => encode(&self.raft.vote(parse(&request)?).await.map_err(stopped)?),
            Kind::PreVote => encode(&self.raft.pre_vote(parse(&request)?).await.map_err(stopped)?),
            Kind::TransferLeader => encode(&self.raft.handle_transfer_leader(parse(&request)?).await.map_err(stopped)?),
            Kind::Snapshot => {
                let (vote, meta, snapshot) = parse(&request)?;
                encode(&self.raft.install_full_snapshot(vote, Snapshot { meta, snapshot }).await.map_err(stopped)?)
            }
        })
    }
}
