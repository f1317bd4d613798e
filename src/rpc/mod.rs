//! The doors: they translate requests for the services, and decide nothing.

mod access;
pub mod fluss;
pub mod grpc;
pub mod http;
mod listener;
mod seats;

use std::sync::Arc;
use std::time::Duration;

pub use access::Access;

use crate::client::Routes;
use crate::client::{Coordinators, Router};
use crate::model::NodeId;
use crate::remote::{Remote, S3Settings};
use crate::runtime::{MemoryBudget, Metrics};
use crate::service::{ConsumerLags, CoordinatorHandle, Server, Service};
use crate::wire;

/// Marks a change that has been logged at the door where its caller is known.
const LOGGED_KEY: &str = "tabletd-logged";
/// How long a node keeps retrying a request for its caller.
const ROUTING_TIMEOUT: Duration = Duration::from_secs(20);
/// A coordinator has no budget of its own, but its doors are bounded as if it had this one.
const COORDINATOR_BUDGET_BYTES: usize = 2 << 30;

/// What is behind a door.
#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "a process has one or two")]
pub enum Node {
    Server(Server),
    Coordinator(CoordinatorHandle),
}

impl Node {
    fn id(&self) -> NodeId {
        match self {
            Self::Server(server) => server.hosted.membership.id(),
            Self::Coordinator(coordinator) => coordinator.quorum.me.id,
        }
    }

    fn remote(&self) -> &Remote {
        match self {
            Self::Server(server) => &server.hosted.remote,
            Self::Coordinator(coordinator) => &coordinator.overview.remote,
        }
    }
}

/// What Fluss's clients are told.
pub struct FlussSettings {
    pub address: String,
    /// For reading snapshots.
    pub client_s3: S3Settings,
}

/// What a node's doors share.
#[derive(Clone)]
pub struct Doors {
    node: Node,
    /// Where `Admin` calls are forwarded.
    coordinators: Arc<Coordinators>,
    service: Arc<Service>,
    consumers: Arc<ConsumerLags>,
    access: Arc<Access>,
    fluss: Arc<FlussSettings>,
}

impl Doors {
    /// `own_address` is how this process reaches its gRPC port.
    pub fn new(
        node: Node,
        coordinators: Arc<Coordinators>,
        own_address: String,
        access: Arc<Access>,
        fluss: FlussSettings,
    ) -> Self {
        let router = |server, routes| Router::inside(server, own_address, routes, ROUTING_TIMEOUT);
        let service = match &node {
            Node::Server(Server { hosted, .. }) => Service {
                router: router(hosted.membership.id(), hosted.membership.routes.clone()),
                budget: hosted.budget.clone(),
                metrics: hosted.metrics.clone(),
                hosted: Some(hosted.clone()),
            },
            Node::Coordinator(coordinator) => Service {
                router: router(NodeId::MAX, follow_routes(coordinator)),
                budget: MemoryBudget::new(COORDINATOR_BUDGET_BYTES),
                metrics: Metrics::default(),
                hosted: None,
            },
        };
        let consumers = Arc::new(ConsumerLags::new(crate::client::Client { router: service.router.clone() }));
        Self { node, coordinators, service: Arc::new(service), consumers, access, fluss: Arc::new(fluss) }
    }
}

/// A coordinator routes by its own copy of the state.
fn follow_routes(coordinator: &CoordinatorHandle) -> Arc<Routes> {
    let (routes, mut state) = (Arc::<Routes>::default(), coordinator.quorum.subscribe());
    let shared = routes.clone();
    tokio::spawn(async move {
        let mut known = None;
        loop {
            let cluster = state.borrow_and_update().clone();
            // Before it has joined, it would call every user and table unknown.
            if !cluster.cluster_id.is_empty() {
                let updated =
                    wire::routes_since(&cluster, known.as_deref()).map_or(Ok(()), |update| shared.update(update));
                known = updated.ok().map(|()| cluster);
            }
            if state.changed().await.is_err() {
                return;
            }
        }
    });
    routes
}
