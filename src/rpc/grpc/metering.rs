//! Charges gRPC messages to the memory budget while they are on the wire: a request as it
//! arrives and until it is decoded, and a reply until the socket has taken it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::Frame;
use tokio::time::Sleep;
use tonic::Status;
use tonic::body::Body;

use super::fields::Fields;
use crate::model::{Result, error};
use crate::runtime::{Permit, Pool, keep_with};

/// A sender that stalls within a message must not keep its memory.
const ARRIVAL_LIMIT: Duration = Duration::from_secs(60);
/// A reply leaves in pieces, so that a reader who is slow can be told from one who has stopped.
const PIECE_BYTES: usize = 256 << 10;
const PREFIX_BYTES: usize = 5;

/// The decoder of a stream keeps a buffer as large as its largest message. One above this is charged.
const KEPT_BUFFER_BYTES: usize = 2 << 20;
/// The message shares that buffer, and has this long to be charged for it by itself.
const KEPT_BUFFER_GRACE: Duration = Duration::from_secs(1);
/// A stream may keep it for so long, and then until its memory is wanted.
const KEPT_BUFFER_PATIENCE: Duration = Duration::from_secs(10);

/// Smaller messages cannot take much once decoded.
const COUNTED_FROM_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Decoding {
    /// So a request is also charged for what its fields will take.
    AtOnce,
    RowByRow,
}

/// A request that does not fit is refused rather than held back: unread streams would use up their
/// connection's window, and starve the ones that were let in.
pub fn request(body: Body, pool: Pool, decoding: Decoding) -> Body {
    Body::new(Arriving::new(body, pool, decoding))
}

/// What `note_unsent` gives is kept until a frame has been sent and the next one asked for: the stream behind it may
/// hold memory too.
pub fn reply<T: Send + Sync + 'static>(
    body: Body,
    pool: Pool,
    note_unsent: impl Fn(&Pool) -> T + Send + Unpin + 'static,
) -> Body {
    Body::new(Leaving { body, pool, note_unsent, rest: Bytes::new(), last: None })
}

struct Leaving<F, T> {
    body: Body,
    pool: Pool,
    note_unsent: F,
    /// Of the frame that is being given out in pieces.
    rest: Bytes,
    last: Option<Arc<T>>,
}

impl<F: Fn(&Pool) -> T + Unpin, T: Send + Sync + 'static> http_body::Body for Leaving<F, T> {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let this = &mut *self;
        this.last = None;
        if this.rest.is_empty() {
            match ready!(Pin::new(&mut this.body).poll_frame(cx)).transpose()?.map(Frame::into_data) {
                Some(Ok(data)) => this.rest = this.pool.charge_for(data),
                other => return Poll::Ready(other.and_then(Result::err).map(Ok)),
            }
        }
        let piece = match this.rest.len() {
            ..=PIECE_BYTES => std::mem::take(&mut this.rest),
            _ => this.rest.split_to(PIECE_BYTES),
        };
        let unsent = this.last.insert(Arc::new((this.note_unsent)(&this.pool))).clone();
        Poll::Ready(Some(Ok(Frame::data(keep_with(piece, unsent)))))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.body.is_end_stream()
    }
}

/// Follows the length prefixes in a stream of chunks.
#[derive(Default)]
struct Messages {
    prefix: Vec<u8>,
    /// Of the last message to have begun.
    size_bytes: usize,
    missing_bytes: usize,
    /// Of those that have ended since it was last taken.
    largest_ended_bytes: usize,
    fields: Fields,
}

impl Messages {
    /// Says whether a message begins in this chunk and does not end in it.
    fn advance(&mut self, mut chunk: &[u8], decoding: Decoding) -> bool {
        let mut has_begun = false;
        while !chunk.is_empty() {
            let wanted = if self.missing_bytes > 0 { self.missing_bytes } else { PREFIX_BYTES - self.prefix.len() };
            let (taken, rest) = chunk.split_at(wanted.min(chunk.len()));
            chunk = rest;
            if self.missing_bytes > 0 {
                self.missing_bytes -= taken.len();
                if self.missing_bytes == 0 {
                    self.largest_ended_bytes = self.largest_ended_bytes.max(self.size_bytes);
                }
                if decoding == Decoding::AtOnce && self.size_bytes >= COUNTED_FROM_BYTES {
                    self.fields.advance(taken);
                }
                continue;
            }
            self.prefix.extend_from_slice(taken);
            if let [_compressed, a, b, c, d] = self.prefix[..] {
                self.prefix.clear();
                self.missing_bytes = u32::from_be_bytes([a, b, c, d]) as usize;
                self.size_bytes = self.missing_bytes;
                self.fields = Fields::default();
                has_begun = true;
            }
        }
        has_begun && self.missing_bytes > 0
    }
}

struct Arriving {
    body: Body,
    pool: Pool,
    decoding: Decoding,
    messages: Messages,
    admitted: Option<(Permit, Pin<Box<Sleep>>)>,
    buffer: Option<KeptBuffer>,
}

struct KeptBuffer {
    size_bytes: usize,
    /// `None` during its grace.
    permit: Option<Permit>,
    next_look: Pin<Box<Sleep>>,
}

impl Arriving {
    fn new(body: Body, pool: Pool, decoding: Decoding) -> Self {
        Self { body, pool, decoding, messages: Messages::default(), admitted: None, buffer: None }
    }

    fn admit(&mut self, chunk: &[u8]) -> Result<()> {
        if self.messages.advance(chunk, self.decoding) {
            self.admitted = Some((self.pool.charge(0), Box::pin(tokio::time::sleep(ARRIVAL_LIMIT))));
        }
        // The decoder reserves the announced size, but only what it has written to is resident.
        let arrived_bytes = self.messages.size_bytes - self.messages.missing_bytes + self.messages.fields.decoded_bytes;
        let kept_bytes = self.buffer.as_ref().and_then(|kept| kept.permit.as_ref()).map_or(0, Permit::size_bytes);
        self.admitted.as_mut().map_or(Ok(()), |(permit, _)| permit.try_resize(arrived_bytes.saturating_sub(kept_bytes)))
    }

    fn keep_buffer(&mut self) {
        let size_bytes = std::mem::take(&mut self.messages.largest_ended_bytes);
        if size_bytes > KEPT_BUFFER_BYTES {
            let size_bytes = size_bytes.max(self.buffer.as_ref().map_or(0, |kept| kept.size_bytes));
            let next_look = Box::pin(tokio::time::sleep(KEPT_BUFFER_GRACE));
            self.buffer = Some(KeptBuffer { size_bytes, permit: None, next_look });
        }
    }

    fn must_give_buffer_up(&mut self, cx: &mut Context<'_>) -> bool {
        while let Some(KeptBuffer { size_bytes, permit, next_look }) = &mut self.buffer
            && next_look.as_mut().poll(cx).is_ready()
        {
            if permit.is_some() && self.pool.is_short() {
                return true;
            }
            next_look.set(tokio::time::sleep(if permit.is_some() { KEPT_BUFFER_GRACE } else { KEPT_BUFFER_PATIENCE }));
            permit.get_or_insert_with(|| self.pool.charge(*size_bytes));
        }
        false
    }
}

impl http_body::Body for Arriving {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let this = &mut *self;
        // The decoder asks for more only once it has handed on every whole message.
        this.admitted.take_if(|_| this.messages.missing_bytes == 0);
        this.keep_buffer();
        if this.must_give_buffer_up(cx) {
            let wanted =
                error!(Overloaded, "the memory that this stream keeps from a large request is wanted; open another");
            return Poll::Ready(Some(Err(wanted.into())));
        }
        if this.admitted.as_mut().is_some_and(|(_, deadline)| deadline.as_mut().poll(cx).is_ready()) {
            let late = error!(RequestTimedOut, "the request did not arrive whole within {ARRIVAL_LIMIT:?}");
            return Poll::Ready(Some(Err(late.into())));
        }
        let frame = ready!(Pin::new(&mut this.body).poll_frame(cx)).transpose()?;
        if let Some(chunk) = frame.as_ref().and_then(Frame::data_ref) {
            this.admit(chunk)?;
        }
        Poll::Ready(frame.map(Ok))
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, StreamExt, stream};
    use http_body_util::{BodyExt, Full, StreamBody};

    use super::*;
    use crate::model::{Error, ErrorCode};
    use crate::runtime::MemoryBudget;

    fn stalled_after(chunks: &[&[u8]], pool: &Pool) -> Body {
        let frames = Vec::from_iter(chunks.iter().map(|c| Ok::<_, Status>(Frame::data(Bytes::copy_from_slice(c)))));
        request(
            Body::new(StreamBody::new(stream::iter(frames).chain(stream::pending()))),
            pool.clone(),
            Decoding::AtOnce,
        )
    }

    fn drain(body: &mut (impl http_body::Body<Error = Status> + Unpin)) -> Result<()> {
        while let Some(Some(frame)) = body.frame().now_or_never() {
            frame.map_err(Error::from)?;
        }
        Ok(())
    }

    #[tokio::test]
    async fn a_request_is_charged_for_what_has_come_until_it_is_whole() {
        let pool = MemoryBudget::new(20_000).arriving;
        let mut first = stalled_after(&[&[0, 0, 0, 0, 1, 7, 0, 0], &[0, 3, 0, 9]], &pool);
        drain(&mut first).unwrap();
        assert_eq!(pool.used_bytes(), 1);
        let mut second = stalled_after(&[&[0, 0, 0, 3, 0], &[7; 700]], &pool);
        drain(&mut second).unwrap();
        let refused = drain(&mut stalled_after(&[&[0, 0, 0, 3, 0], &[7; 700]], &pool));
        assert_eq!(refused.unwrap_err().code, ErrorCode::Overloaded);
        drop((first, second));
        let mut whole = stalled_after(&[&[0, 0, 0, 0, 2, 1], &[1]], &pool);
        drain(&mut whole).unwrap();
        assert_eq!(pool.used_bytes(), 0);
    }

    #[tokio::test]
    async fn a_stream_pays_for_its_largest_message_and_ends_once_that_memory_is_wanted() {
        let pool = MemoryBudget::new(256 << 20).arriving;
        let frames = [vec![0, 0, 0x50, 0, 0], vec![7; 5 << 20], vec![0, 0, 0, 0, 1, 7]];
        let frames = stream::iter(frames).map(|chunk| Ok::<_, Status>(Frame::data(Bytes::from(chunk))));
        let body = Body::new(StreamBody::new(frames.chain(stream::pending())));
        let mut idle = Arriving::new(body, pool.clone(), Decoding::RowByRow);
        drain(&mut idle).unwrap();
        assert_eq!(pool.used_bytes(), 0, "the write would pay twice");
        while pool.used_bytes() == 0 {
            tokio::time::sleep(KEPT_BUFFER_GRACE / 10).await;
            drain(&mut idle).unwrap();
        }
        idle.buffer.as_mut().unwrap().next_look.set(tokio::time::sleep(Duration::ZERO));
        assert_eq!(pool.used_bytes(), 5 << 20);
        let _other = pool.try_acquire(5 << 20).unwrap();
        assert!(pool.try_acquire(5 << 20).is_err());
        assert_eq!(Error::from(idle.frame().await.unwrap().unwrap_err()).code, ErrorCode::Overloaded);
    }

    #[tokio::test]
    async fn a_reply_is_charged_until_its_bytes_are_gone() {
        let pool = MemoryBudget::new(20_000).reads;
        let frame = reply(Body::new(Full::new(Bytes::from(vec![0; 5000]))), pool.clone(), |_| ()).frame().await;
        assert!(pool.try_acquire(1).is_err());
        drop(frame);
        assert_eq!(pool.used_bytes(), 0);
    }
}
