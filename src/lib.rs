//! The `tabletd` server, which is not part of this crate's API. `docs/architecture.md` has a map.
//!
//! The names here are those of `tabletd-client`, which builds without the server.

mod actors;
mod archive;
mod cli;
mod coordination;
mod follow_pieces;
mod kv;
mod lake;
mod log;
mod node;
mod peers;
mod proto;
mod quorum;
mod remote;
mod rpc;
mod runtime;
mod service;
mod store;
mod wire;

use tabletd_client as client;
use tabletd_core::{cluster, replica};
use tabletd_format::{model, record, remote_paths};

#[doc(hidden)]
pub use cli::main;
pub use client::{
    Change, Changes, ChangesFrom, Client, ClientOptions, ConsumerLag, Event, Lag, Mutation, Outcome, Scan, Selection,
    TableClient, WriteOptions, Writer,
};
pub use model::{DataType, Error, ErrorCode, Field, Result, Schema, TableDescriptor, TypeKind, Value};
pub use record::{Comparison, Condition, Op, Operator};

/// For the benchmark that runs bare RocksDB with the server's options.
#[doc(hidden)]
pub mod internals {
    pub use crate::kv::Engine;
    pub use crate::runtime::MemoryBudget;
}
#[doc(hidden)]
pub use runtime::allocator::Allocator;
