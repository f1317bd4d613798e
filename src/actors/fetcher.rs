//! Replication from one leader. A single stream carries all the buckets that follow it here, and
//! the next frame is read only once the last has been appended.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use futures::channel::mpsc;
use futures::{StreamExt, future, stream};

use super::bucket::Event;
use super::{Host, ask};
use crate::client::transport::{self, REPLY_BYTES_MAX};
use crate::model::{BucketId, NodeId, Result, SessionId, error};
use crate::proto::follow_request::{Hello, Position};
use crate::proto::{FollowRequest, replication_client::ReplicationClient};
use crate::wire;

const RECONNECT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Message)]
#[rtype(result = "()")]
pub enum Fetch {
    Send(Position),
    Forget(BucketId),
}

pub struct Fetcher {
    leader: NodeId,
    host: Arc<Host>,
    buckets: HashSet<BucketId>,
    /// Set while a stream is open, being opened, or waiting to be opened again.
    stream: Option<(mpsc::UnboundedSender<Position>, SpawnHandle)>,
}

impl Actor for Fetcher {
    type Context = Context<Self>;
}

impl Handler<Fetch> for Fetcher {
    type Result = ();

    fn handle(&mut self, message: Fetch, ctx: &mut Context<Self>) {
        match message {
            Fetch::Send(position) => {
                self.buckets.insert(wire::bucket_id(position.bucket));
                if self.stream.is_none() {
                    self.connect(ctx);
                }
                // If the stream has failed, every bucket starts over on the next one.
                self.stream.iter().for_each(|(positions, _)| drop(positions.unbounded_send(position)));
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
    pub fn new(leader: NodeId, host: Arc<Host>) -> Self {
        Self { leader, host, buckets: HashSet::new(), stream: None }
    }

    fn connect(&mut self, ctx: &mut Context<Self>) {
        let (positions, outgoing) = mpsc::unbounded();
        let (host, leader) = (self.host.clone(), self.leader);
        let stream = async move {
            let terms = Terms::now(&host, leader);
            tokio::select! {
                Err(error) = follow(&host, leader, &terms, outgoing) => tracing::debug!("the stream from server {leader} ended: {error}"),
                () = terms.changed(&host, leader) => return,
            }
            // Buckets are not made to start over until the leader can be reached.
            let reachable = async { while !terms.is_reachable().await {} };
            future::select(std::pin::pin!(reachable), std::pin::pin!(terms.changed(&host, leader))).await;
        };
        let stream = ctx.spawn(stream.into_actor(self).map(|(), this, ctx| {
            this.connect(ctx);
            this.buckets
                .iter()
                .filter_map(|id| this.host.bucket(*id))
                .for_each(|bucket| bucket.do_send(Event::Reconnected));
        }));
        self.stream = Some((positions, stream));
    }
}

/// A stream is for one address of the leader and one session of ours.
#[derive(PartialEq)]
struct Terms {
    address: Option<String>,
    session: SessionId,
}

impl Terms {
    fn now(host: &Host, leader: NodeId) -> Self {
        Self { address: host.routes.address(leader, true), session: host.lease.borrow().session }
    }

    async fn changed(&self, host: &Host, leader: NodeId) {
        let (mut routes, mut lease) = (host.routes.changes(), host.lease.subscribe());
        while Self::now(host, leader) == *self {
            future::select(std::pin::pin!(routes.changed()), std::pin::pin!(lease.changed())).await;
        }
    }

    async fn is_reachable(&self) -> bool {
        tokio::time::sleep(RECONNECT_PAUSE).await;
        match &self.address {
            Some(address) => transport::is_listening(address.trim().trim_start_matches("http://")).await,
            None => false,
        }
    }
}

async fn follow(
    host: &Host,
    leader: NodeId,
    terms: &Terms,
    positions: mpsc::UnboundedReceiver<Position>,
) -> Result<()> {
    let address = terms.address.as_ref().ok_or_else(|| error!(Unavailable, "its address is unknown"))?;
    let hello = Hello {
        cluster_id: host.dir.cluster_id(),
        leader_id: leader,
        follower_id: host.id,
        follower_session_id: terms.session,
    };
    let requests = positions.ready_chunks(4096).map(|positions| FollowRequest { hello: None, positions });
    let requests = stream::iter([FollowRequest { hello: Some(hello), positions: Vec::new() }]).chain(requests);
    let mut client = ReplicationClient::new(transport::channel(address)?).max_decoding_message_size(REPLY_BYTES_MAX);
    let mut frames = client.follow(requests).await?.into_inner();
    while let Some(frame) = frames.message().await? {
        let deliver = |update: crate::proto::follow_response::Update| {
            Some(ask(&host.bucket(wire::bucket_id(update.bucket))?, |reply| Event::Replicate(update, reply)))
        };
        future::join_all(frame.updates.into_iter().filter_map(deliver)).await;
    }
    Err(error!(Unavailable, "the leader closed it"))
}
