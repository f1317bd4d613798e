//! Code generated from `proto/tabletd`.
#![allow(clippy::all)]

tonic::include_proto!("tabletd.v1");

pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
