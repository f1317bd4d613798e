//! What every part of `tabletd` agrees on: its types and values, and how they are encoded. Programs use
//! `tabletd-client`, which re-exports what they need of this.

#[cfg(feature = "frames")]
pub mod frame;
#[cfg(feature = "grpc")]
pub mod grpc;
pub mod model;
pub mod record;
pub mod remote_paths;
