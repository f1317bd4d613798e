//! The leader's end of one follower's stream: it hands positions to buckets, and pulls from those
//! that have something to send as fast as the network takes it.

use std::sync::Arc;

use futures::{Stream, StreamExt, future, stream};
use tokio::sync::mpsc;

use super::bucket::{Event, FeedLink};
use super::{Host, Replicas, ask};
use crate::model::{BucketId, Epoch, NodeId, Result, bail, error};
use crate::proto::follow_response::Update;
use crate::proto::{FollowRequest, FollowResponse};
use crate::wire;

const BUCKETS_PER_FRAME: usize = 16;

/// A bucket has at most one `Ready` outstanding, and an `Update` only in answer to a position.
pub enum Outgoing {
    Ready(BucketId, u64),
    Update(Update),
}

impl Replicas {
    /// Addresses can change hands, so a peer says whom it means to reach.
    fn check_addressee(&self, cluster_id: &str, server: NodeId) -> Result<()> {
        self.host.dir.check_cluster(cluster_id)?;
        if server != self.host.id {
            bail!(Unavailable, "this is server {}, not {server}", self.host.id);
        }
        Ok(())
    }

    pub async fn confirm_epoch(&self, cluster_id: &str, server: NodeId, id: BucketId, epoch: Epoch) -> Result<()> {
        self.check_addressee(cluster_id, server)?;
        let bucket =
            self.host.bucket(id).ok_or_else(|| error!(UnknownTableOrBucket, "server {server} has no bucket {id}"))?;
        ask(&bucket, |reply| Event::ConfirmEpoch(epoch, reply)).await
    }

    pub async fn feed<S>(&self, mut requests: S) -> Result<impl Stream<Item = FollowResponse> + Send + use<S>>
    where
        S: Stream<Item = FollowRequest> + Send + Unpin + 'static,
    {
        let hello = requests.next().await.and_then(|first| first.hello);
        let hello = hello.ok_or_else(|| error!(InvalidRequest, "the stream must begin with a hello"))?;
        self.check_addressee(&hello.cluster_id, hello.leader_id)?;
        let (outgoing, announced) = mpsc::unbounded_channel();
        let link = FeedLink { follower: hello.follower_id, session: hello.follower_session_id, outgoing };
        let listening = tokio::spawn(deliver_positions(self.host.clone(), link.clone(), requests));
        let frames = stream::unfold((self.host.clone(), link, announced), |(host, link, mut announced)| async move {
            let mut batch = Vec::new();
            announced.recv_many(&mut batch, BUCKETS_PER_FRAME).await;
            let updates = future::join_all(batch.into_iter().map(|outgoing| pull(&host, &link, outgoing))).await;
            Some((FollowResponse { updates: updates.into_iter().flatten().collect() }, (host, link, announced)))
        });
        Ok(frames.take_until(listening))
    }
}

async fn deliver_positions(host: Arc<Host>, link: FeedLink, mut requests: impl Stream<Item = FollowRequest> + Unpin) {
    while let Some(request) = requests.next().await {
        for position in request.positions {
            match host.bucket(wire::bucket_id(position.bucket)) {
                Some(bucket) => bucket.do_send(Event::Position(link.clone(), position)),
                None => {
                    link.refuse(&position, error!(UnknownTableOrBucket, "server {} has no such bucket yet", host.id))
                }
            }
        }
    }
}

async fn pull(host: &Host, link: &FeedLink, outgoing: Outgoing) -> Option<Update> {
    match outgoing {
        Outgoing::Update(update) => Some(update),
        Outgoing::Ready(id, attempt) => {
            ask(&host.bucket(id)?, |reply| Event::Pull { link: link.clone(), attempt, reply }).await.ok()?
        }
    }
}
