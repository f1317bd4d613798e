//! What lies between the doors and the actors. A door decodes a request, calls one of these, and encodes the reply.
//!
//! [`Service`] has the rules for rows that hold at every door: who may write, deadlines, budgets, limits and
//! forwarding. `Hosted` takes what it lets through to this server's buckets.

mod bundler;
mod changes;
mod consumers;
mod control;
mod coordinator;
mod digest;
mod guard;
mod historical;
mod hosted;
mod kept_scans;
mod monitor;
mod reads;
mod replication;
mod rows;
pub mod rules;
mod scanner;
mod scrub;
mod shares;
mod sweeper;
mod vitals;
mod writes;

use std::sync::Arc;

pub use bundler::keep_bundling;
pub use changes::Wanted;
pub use consumers::ConsumerLags;
pub use control::Control;
pub use coordinator::CoordinatorHandle;
pub use guard::{Caller, Rule};
pub use hosted::{Address, Hosted, IfExpired};
pub use monitor::Monitor;
pub use reads::{PageRequest, Scanned};
pub use replication::Replication;
pub use rows::{Call, Gathering, Puts, Reach, Service};
pub use scanner::Scanner;
pub use scrub::{ScrubSettings, Scrubber};
pub use sweeper::keep_sweeping;
pub use vitals::Gauger;
pub use writes::Records;

/// What a tablet server offers to its doors.
#[derive(Clone)]
pub struct Server {
    pub hosted: Arc<Hosted>,
    pub control: Arc<Control>,
    pub replication: Arc<Replication>,
    pub monitor: Arc<Monitor>,
}
