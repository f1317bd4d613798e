//! Code generated from `proto/`.

pub use tabletd_client::proto::*;

pub mod fluss {
    #![allow(clippy::all, dead_code)]
    tonic::include_proto!("fluss");
}
