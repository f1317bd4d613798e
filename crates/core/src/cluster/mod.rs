//! The coordinator's decisions, as plain deterministic code: the replicated state and the
//! commands that change it, elections, placement, and health counts.

mod catalogue;
mod command;
mod directory;
mod election;
pub mod health;
mod lakes;
mod leases;
pub mod logs;
mod office;
pub mod orders;
mod partitions;
mod placement;
pub mod planner;
mod pulse;
mod replacement;
mod requests;
pub mod retirement;
mod room;
mod sessions;
mod state;
#[cfg(test)]
mod tests;

pub use command::{BucketCommand, Command, IsrProposal, Outcome, Registration};
pub use election::Bucket;
pub use lakes::{LakeMark, TieringReport};
pub use office::{Heartbeat, Office, Policy};
pub use state::{ClusterState, Database, Reports, TableEntry, differences};
