//! A tablet server's dealings with the other nodes: its standing with the coordinator, and its calls to other servers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::client::transport::{self, Channel, within};
use crate::client::{Coordinators, Routes};
use crate::model::{BucketId, LeaderEpoch, NodeId, Result, SessionId, error};
use crate::proto::{ConfirmEpochRequest, replication_client::ReplicationClient};
use crate::replica::Lease;
use crate::runtime::DataDir;

const CONFIRM_PATIENCE: Duration = Duration::from_secs(1);

/// This server's place in its cluster.
pub struct Membership {
    pub dir: Arc<DataDir>,
    pub coordinators: Arc<Coordinators>,
    pub routes: Arc<Routes>,
    pub lease: watch::Sender<Lease>,
}

impl Membership {
    pub fn new(dir: Arc<DataDir>, coordinators: Arc<Coordinators>) -> Self {
        Self { dir, coordinators, routes: Arc::default(), lease: Default::default() }
    }

    pub fn id(&self) -> NodeId {
        self.dir.node_id
    }

    pub fn session(&self) -> SessionId {
        self.lease.borrow().session
    }
}

/// What leaders need of the other servers.
pub struct Peers {
    membership: Arc<Membership>,
    channels: DashMap<NodeId, (String, Channel)>,
    move_bytes_per_second: u64,
    /// When the bytes sent so far to joining replicas will have been paid for.
    moves_paid_at: Mutex<Instant>,
}

impl Peers {
    pub fn new(membership: Arc<Membership>, move_bytes_per_second: u64) -> Self {
        Self { membership, channels: DashMap::new(), move_bytes_per_second, moves_paid_at: Mutex::new(Instant::now()) }
    }

    fn channel(&self, id: NodeId) -> Result<Channel> {
        let address =
            self.membership.routes.address(id, true).ok_or_else(|| error!(Unavailable, "server {id} is down"))?;
        if let Some(known) = self.channels.get(&id).filter(|known| known.0 == address) {
            return Ok(known.1.clone());
        }
        let channel = transport::channel(&address)?;
        self.channels.insert(id, (address, channel.clone()));
        Ok(channel)
    }

    pub async fn confirm_epoch(&self, id: BucketId, epoch: LeaderEpoch, servers: Vec<NodeId>) -> Result<()> {
        let confirm = async |follower_id| {
            let cluster_id = self.membership.dir.cluster_id();
            let request =
                ConfirmEpochRequest { cluster_id, follower_id, bucket: Some(id.into()), leader_epoch: epoch.0 };
            within(CONFIRM_PATIENCE, ReplicationClient::new(self.channel(follower_id)?).confirm_epoch(request)).await
        };
        try_join_all(servers.into_iter().map(confirm)).await.map(drop)
    }

    /// How long to pause after sending this much to a replica that a move is adding.
    pub fn throttle_move(&self, size_bytes: usize) -> Duration {
        let (mut paid_at, now) = (self.moves_paid_at.lock(), Instant::now());
        *paid_at = now.max(*paid_at) + Duration::from_secs_f64(size_bytes as f64 / self.move_bytes_per_second as f64);
        *paid_at - now
    }
}
