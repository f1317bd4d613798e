//! Gets each request to its bucket's leader, through failures and moves.

mod failover;

pub use failover::Needs;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use backon::Retryable;
use futures::future::select_ok;
use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::{Response, Status};

use super::Connection;
use super::transport::{Credentials, Silence, backoff};
use crate::model::{BucketId, Error, ErrorCode, NodeId, Result, Table, TablePath, bail, error};
use crate::proto;
use crate::record::WriterSequence;
use crate::{Routes, TableRoutes};

const METADATA_PATIENCE: Duration = Duration::from_secs(1);
const RECONNECT_PAUSE: Duration = Duration::from_millis(50);
/// A node that has only just been started gets this long to begin listening.
const FIRST_CONTACT: Duration = Duration::from_secs(2);

pub struct Router {
    pub routes: Arc<Routes>,
    pub timeout: Duration,
    endpoints: Vec<String>,
    /// Set in a tablet server, whose routes are pushed to it and whose one endpoint is itself.
    own_server: Option<NodeId>,
    credentials: Credentials,
    cluster_id: Mutex<String>,
    links: Mutex<HashMap<String, Link>>,
    turn: AtomicUsize,
    /// When each table's last finished refresh began, so that concurrent failures share one.
    refreshed: tokio::sync::Mutex<HashMap<TablePath, Instant>>,
    /// The tables whose routes are being pushed to us.
    watched: Mutex<HashSet<TablePath>>,
    /// For writes that bring no writer. Buckets remember each, so they are used again.
    pub(crate) idle_writers: Mutex<Vec<WriterSequence>>,
}

#[derive(Clone)]
enum Link {
    Up(Arc<Connection>),
    Down { error: Error, retry_at: Instant },
}

/// Where to send a bucket's request.
#[derive(Clone)]
pub struct Route {
    pub leader: NodeId,
    pub connection: Arc<Connection>,
    /// The leader is out of our reach, so this other server passes the request on.
    pub forward: bool,
}

struct Unanswered {
    error: Error,
    silence: Silence,
}

impl From<Error> for Unanswered {
    fn from(error: Error) -> Self {
        Self { error, silence: Silence::Other }
    }
}

impl From<Unanswered> for Error {
    fn from(unanswered: Unanswered) -> Self {
        unanswered.error
    }
}

impl Router {
    fn new(
        endpoints: Vec<String>,
        timeout: Duration,
        routes: Arc<Routes>,
        own_server: Option<NodeId>,
        credentials: Credentials,
    ) -> Arc<Self> {
        let (cluster_id, links, turn, refreshed, watched, idle_writers) = Default::default();
        Arc::new(Self {
            routes,
            timeout,
            endpoints,
            own_server,
            credentials,
            cluster_id,
            links,
            turn,
            refreshed,
            watched,
            idle_writers,
        })
    }

    pub fn inside(server: NodeId, address: String, routes: Arc<Routes>, timeout: Duration) -> Arc<Self> {
        Self::new(vec![address], timeout, routes, Some(server), Credentials::of_this_node())
    }

    pub async fn connect(endpoints: Vec<String>, timeout: Duration, credentials: Credentials) -> Result<Arc<Self>> {
        if endpoints.is_empty() {
            bail!(InvalidConfig, "no endpoint was given");
        }
        let router = Self::new(endpoints, timeout, Arc::default(), None, credentials);
        let started = Instant::now();
        let is_worth_waiting = |Unanswered { error, silence }: &Unanswered| {
            let patience = if *silence == Silence::Slow { timeout } else { timeout.min(FIRST_CONTACT) };
            error.code.is_retriable() && started.elapsed() < patience
        };
        let dial_all = || select_ok(router.endpoints.iter().map(|address| Box::pin(router.dial(address))));
        dial_all.retry(backoff()).when(is_worth_waiting).await?;
        Ok(router)
    }

    /// Connects, and makes sure that it is our cluster which answers.
    async fn dial(&self, address: &str) -> Result<Arc<Connection>, Unanswered> {
        let connection = Arc::new(Connection::new(address, &self.credentials)?);
        let greeted = self.ask(&connection, Vec::new()).await.map_err(|Unanswered { error, silence }| {
            let error = match silence {
                _ if error.code == ErrorCode::Unauthenticated => error,
                Silence::Other if self.credentials.tls.is_none() => {
                    error.context(format_args!("cannot reach tabletd at {address} (if it uses TLS, pass --tls-ca)"))
                }
                _ => error.context(format_args!("cannot reach tabletd at {address}")),
            };
            Unanswered { error, silence }
        });
        let link = match &greeted {
            Ok(_) => Link::Up(connection.clone()),
            Err(Unanswered { error, .. }) => {
                Link::Down { error: error.clone(), retry_at: Instant::now() + RECONNECT_PAUSE }
            }
        };
        self.links.lock().insert(address.into(), link);
        let metadata = greeted?;
        if self.own_server.is_none() && !self.routes.is_known() {
            self.routes.refresh(metadata)?;
        }
        Ok(connection)
    }

    async fn ask(&self, connection: &Connection, tables: Vec<String>) -> Result<proto::ClusterMetadata, Unanswered> {
        let mut admin = connection.admin();
        let reply = tokio::time::timeout(
            METADATA_PATIENCE,
            admin.get_metadata(proto::GetMetadataRequest { tables, knows_bucket_counts: true }),
        )
        .await;
        let reply =
            reply.unwrap_or_else(|_| Err(Status::deadline_exceeded(format!("no answer within {METADATA_PATIENCE:?}"))));
        let reply =
            reply.map_err(|status| Unanswered { silence: Silence::of(&status), error: status.into() })?.into_inner();
        let mut cluster_id = self.cluster_id.lock();
        if cluster_id.is_empty() {
            cluster_id.clone_from(&reply.cluster_id);
        }
        if *cluster_id != reply.cluster_id {
            return Err(error!(Unavailable, "{} is not part of this cluster", connection.address).into());
        }
        *connection.server.lock() = reply.server_id;
        Ok(reply.metadata.unwrap_or_default())
    }

    /// An address that has failed is tried again in the background, so it never holds up a request.
    async fn connection(self: &Arc<Self>, address: &str) -> Result<Arc<Connection>> {
        match self.links.lock().get_mut(address) {
            Some(Link::Up(connection)) => return Ok(connection.clone()),
            Some(Link::Down { error, retry_at }) => {
                if Instant::now() >= *retry_at {
                    *retry_at += Duration::from_secs(3600);
                    let (router, address) = (self.clone(), address.to_owned());
                    tokio::spawn(async move { router.dial(&address).await });
                }
                return Err(error.clone());
            }
            None => {}
        }
        Ok(self.dial(address).await?)
    }

    /// Stops using a connection on which a call failed in transit.
    pub fn note_failure(&self, connection: &Arc<Connection>, error: &Error) {
        let mut links = self.links.lock();
        if let Some(link) = links.get_mut(&connection.address)
            && matches!(link, Link::Up(current) if Arc::ptr_eq(current, connection))
            && matches!(error.code, ErrorCode::Unavailable | ErrorCode::RequestTimedOut)
        {
            *link = Link::Down { error: error.clone().context(&connection.address), retry_at: Instant::now() };
        }
    }

    /// Takes turns among the nodes, so that one with a stale view cannot mislead us for long.
    async fn any_node(self: &Arc<Self>, must_be_server: bool) -> Result<Arc<Connection>> {
        let mut addresses = self.endpoints.clone();
        if self.own_server.is_none() {
            addresses.extend(self.routes.addresses().into_iter().filter(|address| !self.endpoints.contains(address)));
        }
        let turn = self.turn.load(Relaxed) % addresses.len();
        addresses.rotate_left(turn);
        let mut failure = error!(Unavailable, "no tablet server can be reached");
        for address in addresses {
            match self.connection(&address).await {
                Ok(node) if !must_be_server || node.server.lock().is_some() => return Ok(node),
                Ok(_) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    pub async fn on_any_node<T, F>(self: &Arc<Self>, call: impl Fn(Arc<Connection>) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        self.retrying(|| async {
            let node = self.any_node(false).await?;
            let reply = call(node.clone()).await.map_err(|status| {
                let in_transit = !status.metadata().contains_key(super::transport::ERROR_KEY);
                let error = Error::from(status);
                if in_transit {
                    self.note_failure(&node, &error);
                }
                self.turn.fetch_add(1, Relaxed);
                error
            });
            Ok(reply?.into_inner())
        })
        .await
    }

    async fn retrying<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> Result<T> {
        let mut last = None;
        let retried = attempt.retry(backoff()).when(|error| error.code.is_retriable());
        let retried = retried.notify(|error, _| last = Some(error.clone()));
        tokio::time::timeout(self.timeout, retried).await.unwrap_or_else(|_| Err(self.gave_up(last)))
    }

    pub fn gave_up(&self, last: Option<Error>) -> Error {
        let last = last.unwrap_or_else(|| error!(RequestTimedOut, "there was no answer"));
        last.context(format_args!("gave up after {}", humantime::format_duration(self.timeout)))
    }

    /// One attempt to learn the table's present routes.
    async fn refresh(self: &Arc<Self>, path: &TablePath) -> Result<()> {
        self.refresh_as_of(path, Instant::now()).await
    }

    async fn refresh_as_of(self: &Arc<Self>, path: &TablePath, wanted_at: Instant) -> Result<()> {
        let mut refreshed = self.refreshed.lock().await;
        if refreshed.get(path).is_some_and(|began| *began >= wanted_at) {
            return Ok(());
        }
        let (began, node) = (Instant::now(), self.any_node(false).await?);
        let metadata = self.ask(&node, vec![path.to_string()]).await.inspect_err(|Unanswered { error, .. }| {
            self.note_failure(&node, error);
            self.turn.fetch_add(1, Relaxed);
        })?;
        if self.own_server.is_none() {
            self.routes.refresh(metadata)?;
            refreshed.insert(path.clone(), began);
        }
        Ok(())
    }

    pub async fn resolve(self: &Arc<Self>, path: &TablePath) -> Result<Arc<TableRoutes>> {
        if let Some(routes) = self.routes.named(path).filter(|_| self.own_server.is_some()) {
            return Ok(routes);
        }
        self.retrying(|| async {
            self.refresh(path).await?;
            self.routes.named(path).ok_or_else(|| error!(UnknownTableOrBucket, "table {path} is not known here yet"))
        })
        .await
    }

    pub async fn fresh(self: &Arc<Self>, table: &Table) -> Result<Arc<TableRoutes>> {
        let routes = self.resolve(&table.path).await?;
        if routes.table.id != table.id {
            bail!(TableNotExist, "table {} has been dropped or renamed, and another has its name", table.path);
        }
        Ok(routes)
    }

    /// Routes that are no older than those of this version.
    pub async fn await_version(self: &Arc<Self>, table: &Table, version: u64) -> Result<Arc<TableRoutes>> {
        self.retrying(|| async {
            let routes = self.fresh(table).await?;
            if routes.expiry.version < version {
                self.turn.fetch_add(1, Relaxed);
                bail!(UnknownTableOrBucket, "the newest partitions of {} are not known here yet", table.path);
            }
            Ok(routes)
        })
        .await
    }

    /// Waits until a partition that was just created can be routed to.
    pub async fn await_partition(self: &Arc<Self>, table: &Table, name: &str) -> Result<u64> {
        let known = || self.routes.table(table.id).and_then(|routes| routes.partition_id(name));
        self.retrying(|| async {
            if known().is_none() {
                self.fresh(table).await?;
            }
            known().ok_or_else(|| error!(UnknownTableOrBucket, "partition {name} is not known here yet"))
        })
        .await
    }

    /// Waits until a schema that a row was written in is known here.
    pub async fn await_schema(self: &Arc<Self>, table: &Table, schema_id: u16) -> Result<Arc<Table>> {
        let known =
            || self.routes.table(table.id).map(|routes| routes.table.clone()).filter(|t| t.schema_id >= schema_id);
        self.retrying(|| async {
            if known().is_none() {
                self.turn.fetch_add(1, Relaxed);
                self.fresh(table).await?;
            }
            known().ok_or_else(|| error!(UnknownTableOrBucket, "schema {schema_id} is not known here yet"))
        })
        .await
    }

    /// For a call that is about one server's own replica. It may take as long as the server stays up.
    pub async fn on_server<T, F>(self: &Arc<Self>, server: NodeId, call: impl Fn(Arc<Connection>) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let attempt = || async {
            let address = self.routes.address(server, false).ok_or_else(|| error!(InvalidRequest, "it is down"))?;
            let reaches =
                |link: &Link| matches!(link, Link::Up(connection) if *connection.server.lock() == Some(server));
            let open = self.links.lock().iter().find(|(_, link)| reaches(link)).map(|(address, _)| address.clone());
            Ok::<_, Error>(call(self.connection(&open.unwrap_or(address)).await?).await?.into_inner())
        };
        let deadline = Instant::now() + self.timeout;
        attempt.retry(backoff()).when(|error| error.code.is_retriable() && Instant::now() < deadline).await
    }

    pub async fn route(self: &Arc<Self>, bucket: BucketId) -> Result<Route> {
        let leader = self.routes.leader(bucket);
        let leader = leader.ok_or_else(|| {
            error!(NotLeaderOrFollower, "bucket {} has no leader; see `tabletd status`", bucket.bucket)
        })?;
        let reaches_leader = |connection: &Arc<Connection>| *connection.server.lock() == Some(leader);
        let open = self.links.lock().values().find_map(|link| match link {
            Link::Up(connection) if reaches_leader(connection) => Some(connection.clone()),
            _ => None,
        });
        if let Some(connection) = open {
            return Ok(Route { leader, connection, forward: false });
        }
        let address = match self.own_server {
            Some(own) if own == leader => self.endpoints.first().cloned(),
            own => self.routes.address(leader, own.is_some()),
        };
        let direct = match address {
            Some(address) => self.connection(&address).await,
            None => Err(error!(Unavailable, "server {leader} is down")),
        };
        match direct {
            Ok(connection) if reaches_leader(&connection) => Ok(Route { leader, connection, forward: false }),
            Ok(other) if self.own_server.is_some() => {
                let error = error!(Unavailable, "it is not server {leader} that answers");
                self.note_failure(&other, &error);
                Err(error)
            }
            Err(error) if self.own_server.is_some() => Err(error),
            _ => Ok(Route { leader, connection: self.any_node(true).await?, forward: true }),
        }
    }
}
