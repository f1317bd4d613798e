//! Code generated from `proto/tabletd/v1`.
#![allow(clippy::all, dead_code)]

tonic::include_proto!("tabletd.v1");

pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
