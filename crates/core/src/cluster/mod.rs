//! The coordinator's decisions, as plain deterministic code: the replicated state and the
//! commands that change it, elections, placement, and health counts.

pub mod adoption;
mod archives;
mod catalogue;
pub mod clocks;
mod command;
pub mod consumers;
mod directory;
mod election;
pub mod health;
mod lake_names;
mod lakes;
mod leases;
pub mod logs;
mod office;
pub mod orders;
mod partitions;
mod placement;
pub mod planner;
mod policy;
mod pulse;
mod reasons;
mod rebalancing;
mod replacement;
mod reports;
mod requests;
pub mod restoration;
pub mod retirement;
mod rights;
mod room;
mod sessions;
mod space;
mod state;
pub mod stats;
#[cfg(test)]
mod tests;
mod trash;

pub use archives::Expiration;
pub use command::{BucketCommand, Command, IsrProposal, Outcome, Registration};
pub use election::Bucket;
pub use lakes::{LakeMark, TieringReport};
pub use office::{Heartbeat, Office};
pub use policy::Policy;
pub use reports::{News, Reading, Reports, Usage, Vitals};
pub use state::{ClusterState, Database, TableEntry, differences};
pub use trash::Discard;
