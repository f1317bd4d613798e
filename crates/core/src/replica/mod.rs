//! The rules of one replica: which orders it takes, and how a leader keeps its ISR and high
//! watermark. Time is passed in, and nothing here does I/O.

pub mod fencing;
mod leadership;
mod lease;

pub use leadership::{Leadership, Progress, Proposal};
pub use lease::Lease;
