//! The doors: they translate requests for the actors, and decide nothing.

pub mod grpc;
pub mod http;

use crate::actors::Replicas;
use crate::actors::coordinator::CoordinatorHandle;

/// What is behind a door.
#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "there is one for each node")]
pub enum Node {
    Server(Replicas),
    Coordinator(CoordinatorHandle),
}
