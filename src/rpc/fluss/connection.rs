//! One client's connection. Requests are started in the order read and answered in any order. The
//! clients have no timeouts, so whatever cannot be answered closes the connection.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{BufMut, Bytes};
use futures::future::{self, BoxFuture, OptionFuture};
use futures::{FutureExt, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, BufWriter, ReadHalf, WriteHalf};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::time::timeout;

use super::refusal::Answer;
use super::{API_VERSIONS, AUTHENTICATE, Call, FlussDoor, api_ranges, decode, encode, find_api};
use crate::model::{Error, Result, bail, error, limits};
use crate::proto::fluss::{self, Failure};
use crate::rpc::seats::{Outbox, Seated};
use crate::rpc::{Doors, listener};
use crate::runtime::users::Stored;
use crate::runtime::{Login, Permit, Privilege, Users, keep_with};
use crate::service::Caller;
use tabletd_format::frame::{self, Reply, Request};

const IDLE_LIMIT: Duration = Duration::from_secs(600);
/// For a frame to arrive or leave, and for a client to log in.
const TRANSFER_LIMIT: Duration = Duration::from_secs(60);

const ANSWER_LIMIT: Duration = Duration::from_secs(320);
const IN_FLIGHT_MAX: usize = 1024;
const FRAME_BYTES_BEFORE_LOGIN: usize = 64 << 10;
/// Memory follows the bytes that have come, not those that were announced.
const READ_STEP_BYTES: usize = 4 << 10;
const DECODED_FIELD_BYTES: usize = 96;
/// The work in progress for one bucket of a request.
const ENTRY_BYTES: usize = 4 << 10;

pub async fn serve(listener: TcpListener, doors: Doors) {
    let door = Arc::new(FlussDoor { doors, scanners: Default::default() });
    let accept = listener::connections(listener).for_each(|stream| {
        tokio::spawn(converse(stream, door.clone()));
        future::ready(())
    });
    tokio::join!(accept, door.scanners.expire());
}

async fn converse(stream: Seated, door: Arc<FlussDoor>) {
    let (outbox, host) = (stream.outbox(), stream.host());
    let ((incoming, outgoing), (replies, queued)) = (tokio::io::split(stream), mpsc::channel(16));
    let (users, logins) = (door.doors.access.users.clone(), watch::Sender::new(None));
    let user_changed = until_user_changed(users, door.doors.service.router.routes.rights(), logins.subscribe());
    let connection = Connection {
        door,
        outbox,
        host,
        incoming: BufReader::with_capacity(32 << 10, incoming),
        login: logins,
        is_java: false,
    };
    // The writer ends once the listener and every request have.
    let listening = connection.listen(replies).then(|()| future::pending());
    tokio::select! {
        biased;
        // No reason is sent: clients connect again, and that login settles what the user may still do.
        () = user_changed => {}
        () = listening => {}
        () = write_replies(outgoing, queued) => {}
    }
}

/// Resolves once the connection's user is changed or removed.
async fn until_user_changed(users: Option<Arc<Users>>, stored: Stored, mut logins: watch::Receiver<Option<Login>>) {
    let Some(users) = users else { return future::pending().await };
    loop {
        let login = logins.borrow_and_update().clone();
        let changed = OptionFuture::from(login.as_ref().map(|login| users.until_changed(login, stored.clone())));
        tokio::select! {
            Some(()) = changed => return,
            Ok(()) = logins.changed() => {}
            else => future::pending().await,
        }
    }
}

/// An empty frame closes the connection.
async fn write_replies(outgoing: WriteHalf<Seated>, mut queued: mpsc::Receiver<Bytes>) {
    let (mut outgoing, mut frames) = (BufWriter::new(outgoing), Vec::new());
    while queued.recv_many(&mut frames, 64).await > 0 {
        let write = async {
            for frame in &frames {
                outgoing.write_all(frame).await?;
            }
            outgoing.flush().await
        };
        if !matches!(timeout(TRANSFER_LIMIT, write).await, Ok(Ok(()))) || frames.iter().any(Bytes::is_empty) {
            return;
        }
        frames.clear();
    }
}

struct Connection {
    door: Arc<FlussDoor>,
    outbox: Outbox,
    host: Option<std::net::IpAddr>,
    incoming: BufReader<ReadHalf<Seated>>,
    login: watch::Sender<Option<Login>>,
    is_java: bool,
}

impl Connection {
    async fn listen(mut self, replies: mpsc::Sender<Bytes>) {
        let in_flight = Arc::new(Semaphore::new(IN_FLIGHT_MAX));
        let fatal = loop {
            let turn = in_flight.clone().acquire_owned().await;
            let (request, mut permit) = match self.read_request().await {
                Ok(Some(read)) => read,
                Ok(None) => return,
                Err(error) => break error,
            };
            if request.key == AUTHENTICATE {
                // Only the latest login is watched, so no request may outlive the one that it was made under.
                drop(in_flight.acquire_many(IN_FLIGHT_MAX as u32 - 1).await);
            }
            let (id, started, door, replies) = (request.id, Instant::now(), self.door.clone(), replies.clone());
            let (entries, outbox) = (request.entries, self.outbox.clone());
            let (name, answer) = self.start(request).await;
            // Rows and keys are charged where their work is done.
            let _ = permit.try_resize(entries * ENTRY_BYTES);
            let logged_out = answer.is_err() && self.privilege().is_none();
            let finish = async move {
                let doors = &door.doors;
                let late = |_| Err(error!(RequestTimedOut, "the request took too long").into());
                let outcome = async { timeout(ANSWER_LIMIT, answer?).await.unwrap_or_else(late) }.await;
                doors.service.metrics.request("fluss", name, started);
                outcome
                    .as_ref()
                    .err()
                    .inspect(|failure| doors.service.metrics.error("fluss", name, failure.code.to_string()));
                let frame = outcome.unwrap_or_else(|failure| encode(Reply::Failure(id), &failure));
                let pool = &doors.service.budget.reads;
                let _ = replies.send(keep_with(pool.charge_for(frame), outbox.note_unsent(pool))).await;
                drop((turn, permit));
            };
            if logged_out {
                return finish.await;
            }
            tokio::spawn(finish);
        };
        let _ = replies.send(encode(Reply::Fatal, &Failure::from(fatal))).await;
        let _ = replies.send(Bytes::new()).await;
    }

    /// `None` until the client has logged in.
    fn privilege(&self) -> Option<Privilege> {
        match &self.door.doors.access.users {
            Some(_) => self.login.borrow().as_ref().map(|login| login.privilege),
            None => Some(Privilege::Admin),
        }
    }

    fn caller(&self, method: &'static str, suffices: Privilege) -> Caller {
        let (user, role) = (self.login.borrow().as_ref().map(|login| login.name.clone()), self.privilege());
        let (role, allowed) = (role.unwrap_or(Privilege::Member), Default::default());
        Caller { user, role, host: self.host, door: "fluss", method, suffices, allowed }
    }

    /// `None` if the client has gone or is idle.
    async fn read_request(&mut self) -> Result<Option<(Request, Permit)>> {
        let (patience, limit) = match self.privilege() {
            Some(_) => (IDLE_LIMIT, limits::REQUEST_BYTES),
            None => (TRANSFER_LIMIT, FRAME_BYTES_BEFORE_LOGIN),
        };
        let mut prefix = [0; 4];
        if !matches!(timeout(patience, self.incoming.read_exact(&mut prefix)).await, Ok(Ok(_))) {
            return Ok(None);
        }
        let (size_bytes, mut permit) =
            (frame::announced_bytes(prefix, limit)?, self.door.doors.service.budget.arriving.charge(0));
        let read = async {
            let mut frame = Vec::new();
            while frame.len() < size_bytes {
                if frame.len() == frame.capacity() {
                    let step =
                        (frame.len() + self.incoming.buffer().len()).max(READ_STEP_BYTES).min(size_bytes - frame.len());
                    // Not reading is the push-back. Connections that wait on each other's memory give up in the end.
                    permit.grow_patiently(step).await?;
                    frame.reserve_exact(step);
                }
                let wanted = size_bytes.min(frame.capacity()) - frame.len();
                if self.incoming.read_buf(&mut (&mut frame).limit(wanted)).await? == 0 {
                    bail!(InvalidRequest, "the connection ended within a frame");
                }
            }
            let request = frame::parse_request(frame.into())?;
            permit.grow_patiently(request.fields * DECODED_FIELD_BYTES + request.entries * ENTRY_BYTES).await?;
            Ok::<_, Error>(request)
        };
        let request = timeout(TRANSFER_LIMIT, read)
            .await
            .map_err(|_| error!(RequestTimedOut, "a frame did not arrive whole"))??;
        Ok(Some((request, permit)))
    }

    async fn start(&mut self, request: Request) -> (&'static str, Answer<BoxFuture<'static, Answer<Bytes>>>) {
        let (success, at_once) = (Reply::Success(request.id), |frame| future::ok(frame).boxed());
        match (request.key, self.privilege(), find_api(&request)) {
            (API_VERSIONS, ..) => {
                self.is_java = decode(request.body).is_ok_and(|hello: fluss::Hello| hello.client == "fluss");
                ("ApiVersions", Ok(at_once(encode(success, &fluss::HelloReply { apis: api_ranges() }))))
            }
            (AUTHENTICATE, ..) => {
                ("Authenticate", self.log_in(request.body).await.map(|reply| at_once(encode(success, &reply))))
            }
            (_, None, _) => {
                let refusal = error!(Unauthenticated, "log in with SASL/PLAIN first");
                ("unknown", Err(self.caller("unknown", Privilege::Reader).refused(refusal).into()))
            }
            (_, _, Err(unknown)) => ("unknown", Err(unknown)),
            (_, Some(_), Ok(api)) => {
                let call = Call {
                    door: self.door.clone(),
                    version: request.version,
                    caller: Arc::new(self.caller(api.name, api.needs)),
                    is_java: self.is_java,
                    described: Arc::default(),
                };
                (
                    api.name,
                    call.service.admit(&call.caller).map_err(Into::into).and_then(|()| (api.start)(call, request)),
                )
            }
        }
    }

    async fn log_in(&mut self, body: Bytes) -> Answer<fluss::LoginReply> {
        let (fluss::Login { mechanism, token }, users) = (decode(body)?, self.door.doors.access.users.as_ref());
        let users =
            users.ok_or_else(|| error!(Unauthenticated, "this server has no users; connect without a login"))?;
        // The Rust client acknowledges its success.
        if token.is_empty() && self.login.borrow().is_some() {
            return Ok(fluss::LoginReply { challenge: None });
        }
        self.login.send_replace(None);
        let parts: Vec<_> = str::from_utf8(&token).unwrap_or_default().splitn(3, '\0').collect();
        match parts[..] {
            [acting_as, user, password]
                if mechanism.eq_ignore_ascii_case("PLAIN") && ["", user].contains(&acting_as) =>
            {
                let caller = Caller { user: Some(user.into()), ..self.caller("Authenticate", Privilege::Member) };
                let login = users.log_in(user, password, self.door.doors.service.router.routes.rights()).await;
                self.login.send_replace(Some(login.map_err(|error| caller.refused(error))?));
                Ok(fluss::LoginReply { challenge: Some(Bytes::new()) })
            }
            _ => Err(error!(Unauthenticated, "only SASL/PLAIN, with a user and a password, is supported").into()),
        }
    }
}
