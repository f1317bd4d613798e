//! The coordinator's decisions, as plain deterministic code: the replicated state and the
//! commands that change it, elections, placement, and health counts.

mod catalogue;
mod command;
mod election;
pub mod health;
pub mod logs;
mod placement;
pub mod planner;
mod routes;
mod sessions;
mod state;
#[cfg(test)]
mod tests;
pub mod wire;

pub use command::{BucketCommand, Command, IsrProposal, Outcome, Registration};
pub use election::Bucket;
pub use routes::{Routes, TableRoutes};
pub use state::{ClusterState, Reports, TableEntry};
