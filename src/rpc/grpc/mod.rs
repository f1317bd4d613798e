//! The gRPC door.

mod admin;
mod catalogue;
mod consumers;
mod control;
mod coordinator;
mod fields;
mod gate;
mod leases;
mod metering;
mod operations;
mod packed;
mod rights;
mod route_pushes;
mod row_streams;
mod row_writes;
mod settings;
mod tables;
mod tablet;
mod undo;
mod values;

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tokio::net::TcpListener;
use tonic::service::Routes;
use tonic::transport::server::Connected;
use tonic::{Response, Status};

use super::listener::{self, Peer, Socket};
use super::seats::Outbox;
use super::{Doors, Node};
use crate::client::transport::{CONNECTION_WINDOW_BYTES, REPLY_BYTES_MAX, STREAM_WINDOW_BYTES};
use crate::model::limits;
use crate::proto::{self, DESCRIPTORS};

type Answer<T> = Result<Response<T>, Status>;
type Stream<T> = futures::stream::BoxStream<'static, Result<T, Status>>;

fn respond<T>(message: T) -> Answer<T> {
    Ok(Response::new(message))
}

fn caller(extensions: &http::Extensions) -> Arc<crate::service::Caller> {
    extensions.get().cloned().expect("every request has passed the gate")
}

impl Connected for Socket {
    type ConnectInfo = (Peer, Outbox);

    fn connect_info(&self) -> Self::ConnectInfo {
        (self.peer.clone(), self.outbox.clone())
    }
}

pub async fn serve(listener: TcpListener, doors: Doors) {
    let Doors { node, coordinators, service, access, .. } = doors.clone();
    macro_rules! service {
        ($module:ident::$server:ident, $door:expr) => {
            proto::$module::$server::new($door).max_decoding_message_size(limits::REQUEST_BYTES)
        };
    }
    let mut routes = Routes::new(service!(
        admin_server::AdminServer,
        admin::AdminDoor { node: node.clone(), coordinators, service: service.clone() }
    ));
    let mut names = vec!["tabletd.v1.Admin", "grpc.health.v1.Health"];
    match node {
        Node::Server(server) => {
            let (tables, tablet) = (
                tables::TablesDoor(service.clone()),
                tablet::TabletDoor { service: service.clone(), hosted: server.hosted },
            );
            let control = control::ControlDoor(server.control, service.router.clone());
            names.extend(["tabletd.v1.Tables", "tabletd.v1.Tablet", "tabletd.v1.Control", "tabletd.v1.Replication"]);
            routes = routes
                .add_service(tables)
                .add_service(service!(tablet_server::TabletServer, tablet))
                // Release 0.1 had no limit on the catalogue.
                .add_service(
                    service!(control_server::ControlServer, control).max_decoding_message_size(REPLY_BYTES_MAX),
                )
                .add_service(service!(
                    replication_server::ReplicationServer,
                    control::ReplicationDoor(server.replication)
                ));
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
    let (routes, doors) = (routes.prepare(), Arc::new(doors));
    let gated = tower::service_fn(move |request| {
        let (routes, doors) = (routes.clone(), doors.clone());
        async move { gate::pass(&doors, routes, request).await }
    });
    let sockets = listener::sockets(listener, access.tls.clone(), |configs| configs.grpc.clone());
    let server = tonic::transport::Server::builder()
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_concurrent_streams(4096)
        .http2_keepalive_interval(Some(Duration::from_secs(10)))
        .http2_keepalive_timeout(Some(Duration::from_secs(20)));
    if let Err(error) = server.serve_with_incoming(gated, sockets.map(Ok::<_, std::io::Error>)).await {
        tracing::error!("the gRPC port has failed: {error}");
    }
}
