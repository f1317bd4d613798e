//! The HTTP port: probes, metrics for Prometheus, and the status page.

mod metrics;
mod status;

use crate::model::CoordinatorEpoch;
use std::time::Duration;

use axum::extract::connect_info::Connected;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::serve::{IncomingStream, Listener};
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::net::TcpListener;

use super::listener::{self, Peer, Socket};
use super::{Doors, Node};
use crate::client::admin;
use crate::model::{Need, Operation, Resource};
use crate::proto::DescribeQuorumRequest;
use crate::runtime::Privilege;

const PROBES: [&str; 2] = ["/healthz", "/readyz"];
const COORDINATOR_PATIENCE: Duration = Duration::from_millis(900);

struct Sockets(BoxStream<'static, Socket>);

impl Listener for Sockets {
    type Io = Socket;
    type Addr = ();

    async fn accept(&mut self) -> (Socket, ()) {
        (self.0.next().await.expect("the listener never ends"), ())
    }

    fn local_addr(&self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Connected<IncomingStream<'_, Sockets>> for Peer {
    fn connect_info(stream: IncomingStream<'_, Sockets>) -> Self {
        stream.io().peer.clone()
    }
}

pub async fn serve(listener: TcpListener, doors: Doors) {
    let sockets = Sockets(listener::sockets(listener, doors.access.tls.clone(), |configs| configs.http.clone()));
    let routes = axum::Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics::scrape))
        .route("/", get(status::page))
        .route("/status.json", get(status::facts))
        .layer(middleware::from_fn_with_state(doors.clone(), check_login));
    if let Err(error) =
        axum::serve(sockets, routes.with_state(doors).into_make_service_with_connect_info::<Peer>()).await
    {
        tracing::error!("the HTTP port has failed: {error}");
    }
}

async fn check_login(
    State(doors): State<Doors>,
    ConnectInfo(peer): ConnectInfo<Peer>,
    request: Request,
    next: Next,
) -> Response {
    let (parts, body) = request.into_parts();
    let check = async |headers| {
        let (caller, _) = doors.identify((headers, &peer), ("http", "GET"), Privilege::Reader).await?;
        doors.service.permit(&caller, || [Need::On(Operation::Describe, Resource::Cluster)])
    };
    if !PROBES.contains(&parts.uri.path())
        && let Err(error) = check(&parts.headers).await
    {
        let status = if error.code.is_retriable() { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::UNAUTHORIZED };
        return (
            status,
            [(header::WWW_AUTHENTICATE, "Basic realm=\"tabletd\", charset=\"UTF-8\"")],
            format!("{error}\n"),
        )
            .into_response();
    }
    next.run(Request::from_parts(parts, body)).await
}

/// Ready means registered and taking orders or, for a coordinator, part of a working quorum. It does not mean green.
async fn ready(State(doors): State<Doors>) -> (StatusCode, &'static str) {
    let ready = match &doors.node {
        Node::Server(server) => server.control.is_ready(),
        Node::Coordinator(coordinator) => {
            coordinator.quorum.state().coordinator_epoch > CoordinatorEpoch(0) && has_leader(&doors).await
        }
    };
    if ready { (StatusCode::OK, "ready\n") } else { (StatusCode::SERVICE_UNAVAILABLE, "not ready\n") }
}

/// A follower goes on believing in its leader for a while, so the leader is asked.
async fn has_leader(doors: &Doors) -> bool {
    let asked = admin!(doors.service.router, describe_quorum, DescribeQuorumRequest {});
    matches!(tokio::time::timeout(COORDINATOR_PATIENCE, asked).await, Ok(Ok(_)))
}
