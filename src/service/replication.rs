//! What other servers ask of this one. The leader's end of a follower's stream hands positions to buckets, and pulls
//! from those that have something to send as fast as the network takes it.

use std::sync::Arc;

use futures::{Stream, StreamExt, future, stream};
use tokio::sync::mpsc;

use crate::actors::messages::Registry;
use crate::model::{BucketId, LeaderEpoch, NodeId, Result, SessionId, bail, error};
use crate::proto::{FollowRequest, FollowResponse, follow_response};
use crate::replica::{Input, Link, News, Request, Shipment, Update};
use crate::runtime::DataDir;
use crate::store::{FollowerStream, OnDisk};
use crate::{follow_pieces, wire};

const BUCKETS_PER_FRAME: usize = 16;

pub struct Replication {
    pub dir: Arc<DataDir>,
    pub registry: Registry,
}

impl Replication {
    /// Addresses can change hands, so a peer says whom it means to reach.
    fn check_addressee(&self, cluster_id: &str, server: NodeId) -> Result<()> {
        self.dir.check_cluster(cluster_id)?;
        if server != self.dir.node_id {
            bail!(Unavailable, "this is server {}, not {server}", self.dir.node_id);
        }
        Ok(())
    }

    pub async fn confirm_epoch(
        &self,
        cluster_id: &str,
        server: NodeId,
        id: BucketId,
        epoch: LeaderEpoch,
    ) -> Result<()> {
        self.check_addressee(cluster_id, server)?;
        let bucket =
            self.registry.get(id).ok_or_else(|| error!(UnknownTableOrBucket, "server {server} has no bucket {id}"))?;
        bucket.ask(Request::ConfirmEpoch(epoch)).await
    }

    pub async fn feed<S>(self: Arc<Self>, mut requests: S) -> Result<impl Stream<Item = FollowResponse> + Send + use<S>>
    where
        S: Stream<Item = FollowRequest> + Send + Unpin + 'static,
    {
        let hello = requests.next().await.and_then(|first| first.hello);
        let hello = hello.ok_or_else(|| error!(InvalidRequest, "the stream must begin with a hello"))?;
        self.check_addressee(&hello.cluster_id, hello.leader_id)?;
        let (outgoing, announced) = mpsc::unbounded_channel();
        let link = Link {
            follower: hello.follower_id,
            session: SessionId(hello.follower_session_id),
            stream: FollowerStream(outgoing),
        };
        let listening = tokio::spawn(self.clone().deliver_positions(link.clone(), requests));
        let piece_bytes = if hello.takes_pieces { follow_pieces::PIECE_BYTES } else { usize::MAX };
        let frames = stream::unfold((self, link, announced), move |(this, link, mut announced)| async move {
            let mut shipments = Vec::new();
            announced.recv_many(&mut shipments, BUCKETS_PER_FRAME).await;
            let updates =
                future::join_all(shipments.into_iter().map(|(id, shipment)| this.pull(&link, id, shipment))).await;
            let messages = follow_pieces::split(updates.into_iter().flatten().collect(), piece_bytes);
            Some((stream::iter(messages), (this, link, announced)))
        });
        Ok(frames.flatten().take_until(listening))
    }

    async fn deliver_positions(
        self: Arc<Self>,
        link: Link<OnDisk>,
        mut requests: impl Stream<Item = FollowRequest> + Unpin,
    ) {
        while let Some(request) = requests.next().await {
            for (id, position) in request.positions.into_iter().map(wire::position) {
                match self.registry.get(id) {
                    Some(bucket) => bucket.tell(Input::Position(link.clone(), position)),
                    None => {
                        let unknown =
                            error!(UnknownTableOrBucket, "server {} has no such bucket yet", self.dir.node_id);
                        let _ = link.stream.0.send((id, Shipment::Update(position.answer(News::Refused(unknown)))));
                    }
                }
            }
        }
    }

    async fn pull(&self, link: &Link<OnDisk>, id: BucketId, shipment: Shipment) -> Option<follow_response::Update> {
        let update = match shipment {
            Shipment::Update(update) => update,
            Shipment::Ready(attempt) => {
                self.registry.get(id)?.ask::<Option<Update>>(Request::Pull(link.clone(), attempt)).await.ok()??
            }
        };
        Some(wire::sent_update(id, update))
    }
}
