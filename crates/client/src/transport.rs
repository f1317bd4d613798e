//! gRPC channels, and their failures as our errors.

use std::io;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use http::header::{AUTHORIZATION, HeaderValue};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tonic::body::Body;
use tonic::transport::{self, Endpoint};
use tonic::{Code, Status};

use crate::model::{Result, error};
pub use tabletd_format::grpc::ERROR_KEY;

/// The metadata key of the active coordinator's address.
pub const COORDINATOR_KEY: &str = "tabletd-coordinator";
/// The same in every attempt at one `Admin` call.
pub const REQUEST_ID_KEY: &str = "tabletd-request-id";
/// Room for the largest change batch.
pub const REPLY_BYTES_MAX: usize = 512 << 20;
pub const STREAM_WINDOW_BYTES: u32 = 2 << 20;
pub const CONNECTION_WINDOW_BYTES: u32 = 8 << 20;
/// Each frame costs its sender a system call.
const FRAME_BYTES: u32 = 256 << 10;
const CONNECT_PATIENCE: Duration = Duration::from_secs(1);

fn host_and_port(address: &str) -> &str {
    address.trim().trim_start_matches("http://")
}

pub fn endpoint(address: &str) -> Result<Endpoint> {
    let endpoint = Endpoint::from_shared(format!("http://{}", host_and_port(address)));
    let endpoint = endpoint.ok().filter(|endpoint| endpoint.uri().port().is_some() && endpoint.uri().path() == "/");
    Ok(endpoint
        .ok_or_else(|| error!(InvalidConfig, "{address:?} is not an address like 127.0.0.1:9120"))?
        .tcp_nodelay(true)
        .connect_timeout(CONNECT_PATIENCE)
        .http2_keep_alive_interval(Duration::from_secs(2))
        .keep_alive_timeout(Duration::from_secs(5))
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES))
}

/// What a caller shows and whom it trusts.
#[derive(Clone, Default)]
pub struct Credentials {
    /// Asked at each connection, so that renewed certificates are picked up.
    pub tls: Option<Arc<dyn Fn() -> Arc<ClientConfig> + Send + Sync>>,
    pub authorization: Option<HeaderValue>,
}

/// The nodes of one process share theirs.
static NODE_CREDENTIALS: OnceLock<Credentials> = OnceLock::new();

impl Credentials {
    pub fn of_this_node() -> Self {
        NODE_CREDENTIALS.get().cloned().unwrap_or_default()
    }

    pub fn adopt_for_this_node(self) {
        let _ = NODE_CREDENTIALS.set(self);
    }

    pub fn with_authorization(self, value: &str) -> Result<Self> {
        let mut value = HeaderValue::from_str(value)
            .map_err(|_| error!(InvalidConfig, "a secret may hold only printable characters"))?;
        value.set_sensitive(true);
        Ok(Self { authorization: Some(value), ..self })
    }

    /// A channel that connects on first use, and again whenever it has to.
    pub fn channel(&self, address: &str) -> Result<Channel> {
        let inner = match self.tls.clone() {
            None => endpoint(address)?.connect_lazy(),
            Some(config) => endpoint(address)?.connect_with_connector_lazy(tower::service_fn(move |uri: http::Uri| {
                let connector = TlsConnector::from(config());
                async move {
                    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
                    let stream = TcpStream::connect((host.as_str(), uri.port_u16().unwrap_or_default())).await?;
                    stream.set_nodelay(true)?;
                    connector.connect(host.try_into().map_err(std::io::Error::other)?, stream).await.map(TokioIo::new)
                }
            })),
        };
        Ok(Channel { inner, authorization: self.authorization.clone() })
    }
}

/// From this node to another.
pub fn channel(address: &str) -> Result<Channel> {
    Credentials::of_this_node().channel(address)
}

async fn dial(address: &str) -> io::Result<TcpStream> {
    tokio::time::timeout(CONNECT_PATIENCE, TcpStream::connect(host_and_port(address))).await?
}

pub async fn is_listening(address: &str) -> bool {
    dial(address).await.is_ok()
}

/// As a host does where no process has the port.
pub async fn is_refusing(address: &str) -> bool {
    dial(address).await.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

#[derive(Clone)]
pub struct Channel {
    inner: transport::Channel,
    authorization: Option<HeaderValue>,
}

impl tower::Service<http::Request<Body>> for Channel {
    type Response = http::Response<Body>;
    type Error = transport::Error;
    type Future = transport::channel::ResponseFuture;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: http::Request<Body>) -> Self::Future {
        request.headers_mut().extend(self.authorization.clone().map(|value| (AUTHORIZATION, value)));
        self.inner.call(request)
    }
}

/// Runs one call, bounded in time.
pub async fn within<T>(limit: Duration, call: impl Future<Output = Result<tonic::Response<T>, Status>>) -> Result<T> {
    match tokio::time::timeout(limit, call).await {
        Ok(reply) => Ok(reply?.into_inner()),
        Err(_) => Err(error!(RequestTimedOut, "no answer within {limit:?}")),
    }
}

/// Pauses between retries: short enough that a failover is noticed at once.
pub fn backoff() -> ExponentialBuilder {
    // Jitter adds up to as much again.
    let (first, longest) = (Duration::from_millis(1), Duration::from_millis(40));
    ExponentialBuilder::new()
        .with_min_delay(first)
        .with_factor(1.5)
        .with_max_delay(longest)
        .with_jitter()
        .without_max_times()
}

/// For a loop that does more between its attempts than wait.
pub struct Backoff(ExponentialBackoff);

impl Default for Backoff {
    fn default() -> Self {
        Self(backoff().build())
    }
}

impl Backoff {
    pub async fn pause(&mut self) {
        tokio::time::sleep(self.0.next().expect("there is no limit on attempts")).await;
    }
}

pub fn new_request_id() -> tonic::metadata::AsciiMetadataValue {
    uuid::Uuid::new_v4().to_string().parse().expect("a UUID is ASCII")
}

/// Why a node did not answer a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Silence {
    /// It may well be there.
    Slow,
    /// No connection could be made.
    Absent,
    /// It took the connection, and then made no sense or refused the call.
    Other,
}

impl Silence {
    pub fn of(status: &Status) -> Self {
        let causes = || std::iter::successors(std::error::Error::source(status), |cause| cause.source());
        let timed_out = causes()
            .filter_map(|cause| cause.downcast_ref())
            .map(io::Error::kind)
            .any(|kind| kind == io::ErrorKind::TimedOut);
        match status.code() {
            Code::DeadlineExceeded | Code::ResourceExhausted => Self::Slow,
            _ if timed_out => Self::Slow,
            _ if causes().any(|cause| cause.is::<tonic::ConnectError>()) => Self::Absent,
            _ => Self::Other,
        }
    }
}
