//! A client for `tabletd`, a tablet server for primary-key tables with a changelog.
//!
//! ```no_run
//! use tabletd::{Client, Field, Schema, TableDescriptor};
//!
//! # async fn example() -> tabletd::Result<()> {
//! let client = Client::connect(["127.0.0.1:9120"]).await?;
//! let schema = Schema::new(Field::parse_list("id BIGINT, name STRING")?, vec!["id".into()]);
//! client.create_table("users", &TableDescriptor::new(schema), true).await?;
//!
//! let users = client.table("users").await?;
//! let mut writer = users.writer();
//! writer.upsert(&[1.into(), "Ada".into()]).await?;
//! writer.flush().await?;
//! assert_eq!(users.lookup(&[[1.into()]]).await?, [Some(vec![1.into(), "Ada".into()])]);
//! # Ok(())
//! # }
//! ```
//!
//! The server is in this crate too, but is not part of its API. `docs/architecture.md` has a map.

mod actors;
mod cli;
mod client;
mod cluster;
mod kv;
mod lake;
mod log;
mod model;
mod node;
mod proto;
mod quorum;
mod record;
mod remote;
mod replica;
mod rpc;
mod runtime;
#[cfg(test)]
mod simulation;

#[doc(hidden)]
pub use cli::main;
pub use client::{Change, Changes, ChangesFrom, Client, ClientOptions, Scan, TableClient, Writer};
pub use model::{DataType, Error, ErrorCode, Field, Result, Schema, TableDescriptor, TypeKind, Value};
pub use record::Op;
