//! Accepts connections, in the clear or with TLS.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, future};
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::seats::{self, Outbox, Seated};
use crate::model::Error;
use crate::runtime::{Tls, TlsConfigs};

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
const HANDSHAKES_AT_ONCE: usize = 1024;
/// Accepting fails when descriptors run out, and then trying again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub fn connections(listener: TcpListener) -> impl Stream<Item = Seated> {
    stream::unfold(listener, |listener| async {
        loop {
            match listener.accept().await.and_then(|(stream, _)| stream.set_nodelay(true).map(|()| stream)) {
                Ok(stream) => return Some((seats::seat(stream).await, listener)),
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    })
}

/// What a connection has shown. One that the cluster's authority did not sign fails the handshake.
#[derive(Clone)]
pub enum Certificate {
    Absent,
    OfNode,
    /// With the reason why it is not a node's.
    OfOther(Arc<Error>),
}

#[derive(Clone)]
pub struct Peer {
    pub certificate: Certificate,
    pub host: Option<std::net::IpAddr>,
}

trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub struct Socket {
    stream: Box<dyn Duplex>,
    pub peer: Peer,
    pub outbox: Outbox,
}

/// `tls` is asked at each connection, so that renewed certificates are picked up.
pub fn sockets(
    listener: TcpListener,
    tls: Option<Arc<Tls>>,
    for_this_port: fn(&TlsConfigs) -> Arc<ServerConfig>,
) -> BoxStream<'static, Socket> {
    let greet = move |stream: Seated| {
        let (configs, outbox, host) = (tls.as_ref().map(|tls| tls.current()), stream.outbox(), stream.host());
        async move {
            let Some(configs) = configs else {
                return Some(Socket {
                    stream: Box::new(stream),
                    peer: Peer { certificate: Certificate::Absent, host },
                    outbox,
                });
            };
            let acceptor = TlsAcceptor::from(for_this_port(&configs));
            let handshake = tokio::time::timeout(HANDSHAKE_LIMIT, acceptor.accept(stream)).await.ok()?;
            let stream = handshake.inspect_err(|error| tracing::debug!("a TLS handshake failed: {error}")).ok()?;
            let shown = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
            let certificate = match shown.map(|shown| configs.node_names.check(shown)) {
                None => Certificate::Absent,
                Some(Ok(())) => Certificate::OfNode,
                Some(Err(mismatch)) => Certificate::OfOther(Arc::new(mismatch)),
            };
            Some(Socket { stream: Box::new(stream), peer: Peer { certificate, host }, outbox })
        }
    };
    connections(listener).map(greet).buffer_unordered(HANDSHAKES_AT_ONCE).filter_map(future::ready).boxed()
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, parts)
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
