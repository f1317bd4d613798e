//! Code generated from `proto/`.
#![allow(clippy::all, dead_code)]

tonic::include_proto!("tabletd.v1");

pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

pub mod fluss {
    tonic::include_proto!("fluss");
}
