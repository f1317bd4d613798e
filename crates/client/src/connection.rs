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
type Waiters = Arc<Mutex<Option<HashMap<u64, oneshot::Sender<Result<PutKvResponse>>>>>>;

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
        stream.has_carried_large |=
            request.buckets.iter().map(|bucket| bucket.records.len()).sum::<usize>() > LARGE_BYTES;
        if let Some(waiters) = &mut *stream.waiters.lock() {
            waiters.insert(request.request_id, reply);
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
                        let _ = waiter.send(Ok(reply));
                    }
                    // Dropping it ends the requests, and with them the replies.
                    puts.upgrade().inspect(|puts| drop(puts.lock().take_if(|stream| stream.is_spent())));
                }
                Ok::<_, Error>(())
            };
            let ending = dispatch.await;
            let unanswered = waiting.lock().take().unwrap_or_default();
            // Whatever ended the stream, it says nothing of the requests that had got through.
            if let Err(error) = ending
                .map_err(|e| if e.code == ErrorCode::Overloaded { e.with_code(ErrorCode::Unavailable) } else { e })
            {
                unanswered.into_values().for_each(|waiter| drop(waiter.send(Err(error.clone()))));
            }
        });
        PutStream { requests, waiters, last_id: 0, has_carried_large: false }
    }
}
