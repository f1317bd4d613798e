//! The gRPC door.

mod admin;
mod catalogue;
mod control;
mod coordinator;
mod tables;
mod tablet;
mod values;

use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;
use tonic::{Code, Response, Status};

use super::Node;
use crate::client::transport::{CONNECTION_WINDOW_BYTES, ERROR_KEY, STREAM_WINDOW_BYTES};
use crate::client::{Client, Coordinators, Router};
use crate::model::{Error, ErrorCode, limits};
use crate::proto::{self, DESCRIPTORS};

/// How long a server keeps retrying a `Tables` request for its caller.
const ROUTING_TIMEOUT: Duration = Duration::from_secs(20);

type Answer<T> = Result<Response<T>, Status>;
type Stream<T> = futures::stream::BoxStream<'static, Result<T, Status>>;

fn respond<T>(message: T) -> Answer<T> {
    Ok(Response::new(message))
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        use ErrorCode::*;
        let code = match error.code {
            Internal => Code::Internal,
            DatabaseNotExist | TableNotExist | PartitionNotExist | SchemaNotExist | VoterNotFound => Code::NotFound,
            DatabaseAlreadyExists | TableAlreadyExists | PartitionAlreadyExists | DuplicateServer | DuplicateVoter => {
                Code::AlreadyExists
            }
            InvalidRequest | InvalidRecord | InvalidTable | InvalidConfig | InvalidPartition | InvalidTargetColumns
            | InvalidRequiredAcks => Code::InvalidArgument,
            TooLarge | OffsetOutOfRange => Code::OutOfRange,
            Overloaded | DiskFull => Code::ResourceExhausted,
            RequestTimedOut => Code::DeadlineExceeded,
            code if code.is_retriable() => Code::Unavailable,
            _ => Code::FailedPrecondition,
        };
        // The message travels in a header, and those are limited.
        let mut status = Status::new(code, &error.message[..error.message.floor_char_boundary(2000)]);
        status.metadata_mut().insert(ERROR_KEY, (error.code as i32).into());
        status
    }
}

/// `coordinators` is where `Admin` calls are forwarded. `own_address` is how this process reaches the listener.
pub async fn serve(listener: TcpListener, node: Node, coordinators: Arc<Coordinators>, own_address: String) {
    macro_rules! service {
        ($module:ident::$server:ident, $door:expr) => {
            proto::$module::$server::new($door).max_decoding_message_size(limits::REQUEST_BYTES)
        };
    }
    let mut routes =
        Routes::new(service!(admin_server::AdminServer, admin::AdminDoor { node: node.clone(), coordinators }));
    let mut names = vec!["tabletd.v1.Admin", "grpc.health.v1.Health"];
    match node {
        Node::Server(replicas) => {
            let router = Router::inside(replicas.host.id, own_address, replicas.host.routes.clone(), ROUTING_TIMEOUT);
            let tables = tables::TablesDoor::new(Client { router: router.clone() }, replicas.host.clone());
            names.extend(["tabletd.v1.Tables", "tabletd.v1.Tablet", "tabletd.v1.Control", "tabletd.v1.Replication"]);
            routes = routes
                .add_service(service!(tables_server::TablesServer, tables))
                .add_service(service!(
                    tablet_server::TabletServer,
                    tablet::TabletDoor { replicas: replicas.clone(), router }
                ))
                .add_service(service!(control_server::ControlServer, control::ControlDoor(replicas.clone())))
                .add_service(service!(replication_server::ReplicationServer, control::ControlDoor(replicas)));
        }
        Node::Coordinator(coordinator) => {
            names.extend(["tabletd.v1.Coordinator", "tabletd.v1.Quorum"]);
            routes = routes
                .add_service(service!(
                    coordinator_server::CoordinatorServer,
                    coordinator::CoordinatorDoor(coordinator.clone())
                ))
                .add_service(service!(quorum_server::QuorumServer, coordinator::CoordinatorDoor(coordinator)));
        }
    }
    let (health, health_service) = tonic_health::server::health_reporter();
    for name in &names {
        health.set_service_status(name, tonic_health::ServingStatus::Serving).await;
    }
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure().register_encoded_file_descriptor_set(DESCRIPTORS);
        names
            .iter()
            .fold(builder.register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET), |b, name| {
                b.with_service_name(*name)
            })
    };
    let routes = routes
        .add_service(health_service)
        .add_service(reflection().build_v1().expect("the descriptors were compiled in"))
        .add_service(reflection().build_v1alpha().expect("the descriptors were compiled in"));
    let mut server = tonic::transport::Server::builder()
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_concurrent_streams(4096)
        .http2_keepalive_interval(Some(Duration::from_secs(10)))
        .http2_keepalive_timeout(Some(Duration::from_secs(20)));
    if let Err(error) =
        server.add_routes(routes).serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true))).await
    {
        tracing::error!("the gRPC port has failed: {error}");
    }
}
