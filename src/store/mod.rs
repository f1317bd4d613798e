//! The core's storage on a real server: the types that stand for it, and the work that its jobs ask for.

mod disks;
mod jobs;
mod transfers;
mod types;

pub use disks::{Disks, Scratch};
pub use jobs::JobRunner;
pub use transfers::Transfers;
pub use types::{Caller, FollowerStream, OnDisk, Sleeper};
