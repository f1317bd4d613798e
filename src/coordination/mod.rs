//! The active coordinator's calls to the servers and to remote storage. The core's `cluster` decides what they are.

mod adoption;
pub mod chores;
mod collection;
mod control;
mod link;
mod overview;
mod restoration;
mod retirement;

pub use control::{Control, survey};
pub use link::Link;
pub use overview::Overview;
