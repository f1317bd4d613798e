//! Limits the connections of all ports together, so that they leave files for storage, and closes those that
//! are silent or do not take their replies.
//!
//! A newcomer is never turned away, since it may be a peer or a probe. The connection that will be missed least makes room.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::Notify;

use crate::runtime::{OpenFiles, Pool};

const SEATS_MIN: u64 = 64;
const SEATS_MAX: u64 = 16_384;
const SILENCE_BEFORE_ANSWER: Duration = Duration::from_secs(10);
const SILENCE: Duration = Duration::from_secs(600);
/// How long a reply may lie unsent while others want its memory. Otherwise it may for as long as a silence.
const STALL_WHILE_SHORT: Duration = Duration::from_secs(10);
const ROUND: Duration = Duration::from_secs(1);
/// A connection closes only when its task next touches it.
const CLOSING_PATIENCE: Duration = Duration::from_millis(20);

/// One for the process, like its limit on files.
static HALL: LazyLock<Hall> = LazyLock::new(|| {
    tokio::spawn(close_silent());
    Hall { seats: Mutex::default(), last_number: AtomicU64::new(0), vacated: Notify::new(), opened: Instant::now() }
});

struct Hall {
    seats: Mutex<HashMap<u64, Arc<Seat>>>,
    last_number: AtomicU64,
    vacated: Notify,
    opened: Instant,
}

#[derive(Default)]
struct Seat {
    has_spoken: AtomicBool,
    /// Something has been written since it spoke, so it is more than a port scan or a leaked socket.
    is_answered: AtomicBool,
    active_at_ms: AtomicU64,
    is_evicted: AtomicBool,
    reader: AtomicWaker,
    writer: AtomicWaker,
    /// Since when, and in which pool, each reply that the socket has yet to take holds memory.
    unsent: Mutex<BTreeMap<u64, (u64, Pool)>>,
    last_reply: AtomicU64,
}

/// Lets a connection's replies say that they wait for it.
#[derive(Clone)]
pub struct Outbox(Arc<Seat>);

impl Outbox {
    pub fn note_unsent(&self, pool: &Pool) -> Unsent {
        let number = self.0.last_reply.fetch_add(1, SeqCst);
        self.0.unsent.lock().insert(number, (now_ms(), pool.clone()));
        Unsent { seat: self.0.clone(), number }
    }
}

pub struct Unsent {
    seat: Arc<Seat>,
    number: u64,
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.seat.unsent.lock().remove(&self.number);
    }
}

fn now_ms() -> u64 {
    HALL.opened.elapsed().as_millis() as u64
}

impl Seat {
    fn evict(&self) {
        self.is_evicted.store(true, SeqCst);
        self.reader.wake();
        self.writer.wake();
    }

    fn has_stalled(&self, now_ms: u64) -> bool {
        let unsent = self.unsent.lock();
        let waits =
            unsent.values().map(|(since_ms, pool)| (Duration::from_millis(now_ms.saturating_sub(*since_ms)), pool));
        waits.take_while(|(wait, _)| *wait > STALL_WHILE_SHORT).any(|(wait, pool)| wait > SILENCE || pool.is_short())
    }

    fn check(&self, waker: &AtomicWaker, cx: &Context<'_>) -> io::Result<()> {
        waker.register(cx.waker());
        if self.is_evicted.load(SeqCst) { Err(io::ErrorKind::ConnectionAborted.into()) } else { Ok(()) }
    }

    fn note_written(&self, written: &Poll<io::Result<usize>>) {
        if let Poll::Ready(Ok(1..)) = written {
            self.is_answered.store(self.has_spoken.load(SeqCst), SeqCst);
            self.active_at_ms.store(now_ms(), SeqCst);
        }
    }
}

async fn close_silent() {
    loop {
        let began = Instant::now();
        tokio::time::sleep(ROUND).await;
        let (now_ms, was_stopped) = (now_ms(), began.elapsed() > 2 * ROUND);
        // After this process has been stopped, what its callers said meanwhile is still unread.
        for seat in HALL.seats.lock().values().filter(|_| !was_stopped) {
            let limit = if seat.is_answered.load(SeqCst) { SILENCE } else { SILENCE_BEFORE_ANSWER };
            if now_ms.saturating_sub(seat.active_at_ms.load(SeqCst)) > limit.as_millis() as u64
                || seat.has_stalled(now_ms)
            {
                seat.evict();
            }
        }
    }
}

/// Says whether there was room. If not, one connection has been told to go.
fn make_room() -> bool {
    let seats = HALL.seats.lock();
    if (seats.len() as u64) < (OpenFiles::limit() / 4).clamp(SEATS_MIN, SEATS_MAX) {
        return true;
    }
    let staying = seats.iter().filter(|(_, seat)| !seat.is_evicted.load(SeqCst));
    let least_missed =
        staying.min_by_key(|(number, seat)| (seat.is_answered.load(SeqCst), seat.active_at_ms.load(SeqCst), **number));
    least_missed.inspect(|(_, seat)| seat.evict());
    false
}

pub async fn seat(stream: TcpStream) -> Seated {
    let vacated = HALL.vacated.notified();
    if !make_room() {
        let _ = tokio::time::timeout(CLOSING_PATIENCE, vacated).await;
    }
    let (number, seat) =
        (HALL.last_number.fetch_add(1, SeqCst), Arc::new(Seat { active_at_ms: now_ms().into(), ..Seat::default() }));
    HALL.seats.lock().insert(number, seat.clone());
    Seated { stream, number, seat }
}

pub struct Seated {
    stream: TcpStream,
    number: u64,
    seat: Arc<Seat>,
}

impl Seated {
    pub fn host(&self) -> Option<std::net::IpAddr> {
        self.stream.peer_addr().ok().map(|address| address.ip().to_canonical())
    }

    pub fn outbox(&self) -> Outbox {
        Outbox(self.seat.clone())
    }
}

impl Drop for Seated {
    fn drop(&mut self) {
        HALL.seats.lock().remove(&self.number);
        HALL.vacated.notify_waiters();
    }
}

impl AsyncRead for Seated {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.seat.check(&self.seat.reader, cx)?;
        let read = Pin::new(&mut self.stream).poll_read(cx, buffer);
        if read.is_ready() {
            self.seat.has_spoken.store(true, SeqCst);
            self.seat.active_at_ms.store(now_ms(), SeqCst);
        }
        read
    }
}

impl AsyncWrite for Seated {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.seat.check(&self.seat.writer, cx)?;
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, parts);
        self.seat.note_written(&written);
        written
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
