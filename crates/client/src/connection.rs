//! A connection to one node, with the stream on which its writes travel in order.

use std::collections::HashMap;
use std::sync::Arc;

use futures::channel::mpsc;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::transport::{Channel, Credentials, REPLY_BYTES_MAX};
use crate::model::{Error, ErrorCode, NodeId, Result, error};
use crate::proto::admin_client::AdminClient;
use crate::proto::tablet_client::TabletClient;
use crate::proto::{PutKvRequest, PutKvResponse};

/// Both ends of a stream keep a buffer as large as its largest message. After one above this, it is replaced.
const LARGE_BYTES: usize = 2 << 20;

pub struct Connection {
    pub address: String,
    channel: Channel,
    /// Which tablet server last answered here.
    pub(super) server: Mutex<Option<NodeId>>,
    puts: Arc<Mutex<Option<PutStream>>>,
}

/// `None` once the stream has ended.
type Waiters = Arc<Mutex<Option<HashMap<u64, Waiter>>>>;

struct Waiter {
    reply: oneshot::Sender<Result<PutKvResponse>>,
    size_bytes: usize,
}

struct PutStream {
    /// Unbounded, because whoever submits holds a permit for the bytes.
    requests: mpsc::UnboundedSender<PutKvRequest>,
    waiters: Waiters,
    last_id: u64,
    has_carried_large: bool,
}

impl PutStream {
    fn is_spent(&self) -> bool {
        self.has_carried_large && self.waiters.lock().as_ref().is_none_or(HashMap::is_empty)
    }
}

impl Connection {
    pub(super) fn new(address: &str, credentials: &Credentials) -> Result<Self> {
        Ok(Self {
            address: address.into(),
            channel: credentials.channel(address)?,
            server: Mutex::default(),
            puts: Arc::default(),
        })
    }

    pub fn admin(&self) -> AdminClient<Channel> {
        AdminClient::new(self.channel.clone()).max_decoding_message_size(REPLY_BYTES_MAX)
    }

    pub fn tablet(&self) -> TabletClient<Channel> {
        TabletClient::new(self.channel.clone()).max_decoding_message_size(REPLY_BYTES_MAX)
    }

    /// Queues the request before returning, so requests arrive in the order of these calls.
    pub fn put(&self, mut request: PutKvRequest) -> impl Future<Output = Result<PutKvResponse>> + use<> {
        let (reply, answer) = oneshot::channel();
        let mut puts = self.puts.lock();
        puts.take_if(|stream| stream.waiters.lock().is_none());
        let stream = puts.get_or_insert_with(|| self.open_put_stream());
        stream.last_id += 1;
        request.request_id = stream.last_id;
        let size_bytes = request.buckets.iter().map(|bucket| bucket.records.len()).sum();
        stream.has_carried_large |= size_bytes > LARGE_BYTES;
        if let Some(waiters) = &mut *stream.waiters.lock() {
            waiters.insert(request.request_id, Waiter { reply, size_bytes });
            let _ = stream.requests.unbounded_send(request);
        }
        async move { answer.await.unwrap_or_else(|_| Err(error!(Unavailable, "the connection was closed"))) }
    }

    fn open_put_stream(&self) -> PutStream {
        let (requests, outgoing) = mpsc::unbounded();
        let waiters: Waiters = Arc::new(Mutex::new(Some(HashMap::new())));
        let (mut tablet, waiting, puts) = (self.tablet(), waiters.clone(), Arc::downgrade(&self.puts));
        tokio::spawn(async move {
            let dispatch = async {
                let mut replies = tablet.put_kv_stream(outgoing).await?.into_inner();
                while let Some(reply) = replies.message().await? {
                    if let Some(waiter) = waiting.lock().as_mut().and_then(|waiters| waiters.remove(&reply.request_id))
                    {
                        let _ = waiter.reply.send(Ok(reply));
                    }
                    // Dropping it ends the requests, and with them the replies.
                    puts.upgrade().inspect(|puts| drop(puts.lock().take_if(|stream| stream.is_spent())));
                }
                Ok::<_, Error>(())
            };
            let ending = dispatch.await;
            let unanswered = waiting.lock().take().unwrap_or_default();
            let Err(error) = ending else { return };
            // Whatever ended the stream, it says nothing of the requests that had got through. But if one was too
            // large, then so is the largest.
            let largest_bytes = unanswered.values().map(|waiter| waiter.size_bytes).max();
            for Waiter { reply, size_bytes } in unanswered.into_values() {
                let is_bystander = error.code == ErrorCode::Overloaded
                    || (error.code == ErrorCode::TooLarge && Some(size_bytes) < largest_bytes);
                let _ = reply.send(Err(error.clone().with_code(if is_bystander {
                    ErrorCode::Unavailable
                } else {
                    error.code
                })));
            }
        });
        PutStream { requests, waiters, last_id: 0, has_carried_large: false }
    }
}
