//! Replication from one leader. A single stream carries all the buckets that follow it here, and
//! the next frame is read only once the last has been appended.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use dashmap::DashMap;
use futures::channel::mpsc;
use futures::{StreamExt, future, stream};

use super::messages::Registry;
use crate::client::transport::{self, REPLY_BYTES_MAX};
use crate::follow_pieces::Joiner;
use crate::model::{BucketId, NodeId, Result, SessionId, error};
use crate::peers::Membership;
use crate::proto::follow_request::{self, Hello};
use crate::proto::{FollowRequest, replication_client::ReplicationClient};
use crate::replica::{Input, Position, Request};
use crate::wire;

const RECONNECT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Message)]
#[rtype(result = "()")]
pub enum Fetch {
    Send(BucketId, Position),
    Forget(BucketId),
}

/// One actor for each leader, started when it is first followed.
pub struct Fetchers {
    membership: Arc<Membership>,
    registry: Registry,
    running: DashMap<NodeId, Addr<Fetcher>>,
}

impl Fetchers {
    pub fn new(membership: Arc<Membership>, registry: Registry) -> Self {
        Self { membership, registry, running: DashMap::new() }
    }

    pub(super) fn send(&self, leader: NodeId, message: Fetch) {
        let start = || {
            let (membership, registry) = (self.membership.clone(), self.registry.clone());
            Fetcher { leader, membership, registry, buckets: HashSet::new(), stream: None }.start()
        };
        self.running.entry(leader).or_insert_with(start).do_send(message);
    }
}

struct Fetcher {
    leader: NodeId,
    membership: Arc<Membership>,
    registry: Registry,
    buckets: HashSet<BucketId>,
    /// Set while a stream is open, being opened, or waiting to be opened again.
    stream: Option<(mpsc::UnboundedSender<follow_request::Position>, SpawnHandle)>,
}

impl Actor for Fetcher {
    type Context = Context<Self>;
}

impl Handler<Fetch> for Fetcher {
    type Result = ();

    fn handle(&mut self, message: Fetch, ctx: &mut Context<Self>) {
        match message {
            Fetch::Send(id, position) => {
                self.buckets.insert(id);
                if self.stream.is_none() {
                    self.connect(ctx);
                }
                // If the stream has failed, every bucket starts over on the next one.
                self.stream
                    .iter()
                    .for_each(|(positions, _)| drop(positions.unbounded_send(wire::sent_position(id, position))));
            }
            Fetch::Forget(id) => {
                self.buckets.remove(&id);
                if let Some((_, stream)) = self.stream.take_if(|_| self.buckets.is_empty()) {
                    ctx.cancel_future(stream);
                }
            }
        }
    }
}

impl Fetcher {
    fn connect(&mut self, ctx: &mut Context<Self>) {
        let (positions, outgoing) = mpsc::unbounded();
        let (membership, registry, leader) = (self.membership.clone(), self.registry.clone(), self.leader);
        let stream = async move {
            let basis = Basis::now(&membership, leader);
            tokio::select! {
                Err(error) = follow(&membership, &registry, leader, &basis, outgoing) => tracing::debug!("the stream from server {leader} ended: {error}"),
                () = basis.changed(&membership, leader) => return,
            }
            // Buckets are not made to start over until the leader can be reached.
            let reachable = async { while !basis.is_reachable().await {} };
            future::select(std::pin::pin!(reachable), std::pin::pin!(basis.changed(&membership, leader))).await;
        };
        let stream = ctx.spawn(stream.into_actor(self).map(|(), this, ctx| {
            this.connect(ctx);
            this.buckets
                .iter()
                .filter_map(|id| this.registry.get(*id))
                .for_each(|bucket| bucket.tell(Input::Reconnected));
        }));
        self.stream = Some((positions, stream));
    }
}

/// A stream is for one address of the leader and one session of ours.
#[derive(PartialEq)]
struct Basis {
    address: Option<String>,
    session: SessionId,
}

impl Basis {
    fn now(membership: &Membership, leader: NodeId) -> Self {
        Self { address: membership.routes.address(leader, true), session: membership.session() }
    }

    async fn changed(&self, membership: &Membership, leader: NodeId) {
        let (mut routes, mut lease) = (membership.routes.changes(), membership.lease.subscribe());
        while Self::now(membership, leader) == *self {
            future::select(std::pin::pin!(routes.changed()), std::pin::pin!(lease.changed())).await;
        }
    }

    async fn is_reachable(&self) -> bool {
        tokio::time::sleep(RECONNECT_PAUSE).await;
        match &self.address {
            Some(address) => transport::is_listening(address).await,
            None => false,
        }
    }
}

async fn follow(
    membership: &Membership,
    registry: &Registry,
    leader: NodeId,
    basis: &Basis,
    positions: mpsc::UnboundedReceiver<follow_request::Position>,
) -> Result<()> {
    let address = basis.address.as_ref().ok_or_else(|| error!(Unavailable, "its address is unknown"))?;
    let hello = Hello {
        cluster_id: membership.dir.cluster_id(),
        leader_id: leader,
        follower_id: membership.id(),
        follower_session_id: basis.session.0,
        takes_pieces: true,
    };
    let requests = positions.ready_chunks(4096).map(|positions| FollowRequest { hello: None, positions });
    let requests = stream::iter([FollowRequest { hello: Some(hello), positions: Vec::new() }]).chain(requests);
    let mut client = ReplicationClient::new(transport::channel(address)?).max_decoding_message_size(REPLY_BYTES_MAX);
    let (mut frames, mut joiner) = (client.follow(requests).await?.into_inner(), Joiner::default());
    while let Some(frame) = frames.message().await? {
        let deliver = |update| {
            let (id, update) = wire::update(update);
            Some(registry.get(id)?.ask::<()>(Request::Update(update)))
        };
        future::join_all(joiner.take(frame).into_iter().filter_map(deliver)).await;
    }
    Err(error!(Unavailable, "the leader closed it"))
}
