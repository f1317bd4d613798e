//! gRPC channels, and their failures as our errors.

use std::time::Duration;

use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};

use crate::model::{Error, ErrorCode, Result, error};

/// Metadata keys: our error code, and the active coordinator's address.
pub const ERROR_KEY: &str = "tabletd-error";
pub const COORDINATOR_KEY: &str = "tabletd-coordinator";
/// Room for the largest change batch.
pub const REPLY_BYTES_MAX: usize = 512 << 20;
pub const STREAM_WINDOW_BYTES: u32 = 2 << 20;
pub const CONNECTION_WINDOW_BYTES: u32 = 8 << 20;

pub fn endpoint(address: &str) -> Result<Endpoint> {
    let endpoint = Endpoint::from_shared(format!("http://{}", address.trim().trim_start_matches("http://")));
    let endpoint = endpoint.ok().filter(|endpoint| endpoint.uri().port().is_some() && endpoint.uri().path() == "/");
    Ok(endpoint
        .ok_or_else(|| error!(InvalidConfig, "{address:?} is not an address like 127.0.0.1:9120"))?
        .tcp_nodelay(true)
        .connect_timeout(Duration::from_secs(1))
        .http2_keep_alive_interval(Duration::from_secs(2))
        .keep_alive_timeout(Duration::from_secs(5))
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES))
}

/// A channel that connects on first use, and again whenever it has to.
pub fn channel(address: &str) -> Result<Channel> {
    Ok(endpoint(address)?.connect_lazy())
}

/// Runs one call, bounded in time.
pub async fn within<T>(limit: Duration, call: impl Future<Output = Result<tonic::Response<T>, Status>>) -> Result<T> {
    match tokio::time::timeout(limit, call).await {
        Ok(reply) => Ok(reply?.into_inner()),
        Err(_) => Err(error!(RequestTimedOut, "no answer within {limit:?}")),
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let own = status.metadata().get(ERROR_KEY).and_then(|number| number.to_str().ok()?.parse().ok());
        let code = own.map(ErrorCode::from_number).unwrap_or(match status.code() {
            Code::OutOfRange => ErrorCode::TooLarge,
            Code::InvalidArgument => ErrorCode::InvalidRequest,
            Code::Unimplemented => ErrorCode::UnsupportedVersion,
            Code::DeadlineExceeded => ErrorCode::RequestTimedOut,
            _ => ErrorCode::Unavailable,
        });
        let root_cause = std::iter::successors(std::error::Error::source(&status), |cause| cause.source()).last();
        Self::new(code, root_cause.map_or_else(|| status.message().into(), ToString::to_string))
    }
}

/// Pauses between retries: short enough that a failover is noticed at once.
pub struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self(Duration::from_millis(2))
    }
}

impl Backoff {
    pub async fn pause(&mut self) {
        tokio::time::sleep(self.0.mul_f64(rand::random_range(0.5..1.0))).await;
        self.0 = (self.0 * 3 / 2).min(Duration::from_millis(80));
    }
}
