//! One replica of one bucket.
//!
//! A driver, which is the `Bucket` actor or the simulation, hands it [`Input`]s and performs the [`Effect`]s that
//! come back. An order only says what the replica should be; each flush takes the next steps toward that. Whatever can
//! wait is a [`Job`], whose outcome is one more input.
//!
//! | File | Owns |
//! |---|---|
//! | `machine` | The order of everything below, and what each kind of fault leads to |
//! | `control`, `ending` | Orders, stops and descriptions; the way out |
//! | `follower`, `promotion`, `leader` | The three roles |
//! | `log_keeper`, `rows_keeper` | The log with its high watermark; the rows while no leader holds them |
//! | `leadership`, `fencing`, `permission` | Who is in sync; which orders count; what may be destroyed |

mod assignment;
mod base;
mod context;
mod control;
mod ending;
pub mod fencing;
mod follower;
mod jobs;
mod leader;
mod leadership;
mod lease;
pub mod ledger;
mod log_keeper;
mod machine;
mod messages;
mod open_rows;
mod permission;
mod promotion;
mod role;
mod rows_keeper;
mod store;
mod upkeep;

use context::{Context, JobTable};
pub use jobs::{Job, JobId, Outcome, RowsFor, SnapshotPoint, Source, Tail, Unflushed, Uploaded};
pub use leadership::Proposal;
pub use lease::{Lease, Renewal};
pub use machine::Birth;
use machine::Machine;
pub use messages::*;
pub use permission::Permission;
pub use store::{Env, Listener, LogRead, Memtables, RowsReader, Settings, SpaceFor, Store, SyncPolicy};

use crate::model::{BucketId, BucketState, Offset};

pub struct Replica<S: Store> {
    id: BucketId,
    settings: Settings,
    jobs: JobTable,
    machine: Machine<S>,
}

impl<S: Store> Replica<S> {
    /// Its first flush opens any log that it has. It serves nothing until it gets an order.
    pub fn new(id: BucketId, settings: Settings, birth: Birth) -> Self {
        Self { id, machine: Machine::new(birth, &settings), settings, jobs: JobTable::default() }
    }

    pub fn handle(&mut self, input: Input<S>, env: &Env, out: &mut Vec<Effect<S>>) {
        let mut cx = Context { id: self.id, settings: &self.settings, env, jobs: &mut self.jobs, out };
        self.machine.handle(input, &mut cx);
    }

    /// Syncs, commits, applies, ships and reports. It must follow each input, except that a run of clients' reads and
    /// writes may share one.
    pub fn flush(&mut self, env: &Env, out: &mut Vec<Effect<S>>) {
        let mut cx = Context { id: self.id, settings: &self.settings, env, jobs: &mut self.jobs, out };
        self.machine.flush(&mut cx);
    }

    pub fn order(&self) -> &BucketState {
        self.machine.base.order()
    }

    pub fn is_leading(&self) -> bool {
        self.machine.role.is_leading()
    }

    pub fn high_watermark(&self) -> Offset {
        self.machine.base.log.high_watermark()
    }

    pub fn log(&self) -> Option<&S::Log> {
        self.machine.base.log.settled()
    }

    /// The first offset that can be read, here or in remote storage.
    pub fn log_start(&self) -> Option<Offset> {
        self.log().map(|log| crate::archive::log_start(self.order(), log))
    }

    pub fn rows(&self) -> Option<&S::Rows> {
        self.machine.role.peek_rows(&self.machine.base).map(|rows| &rows.store)
    }

    /// Whether [`Input::YieldRows`] would free any files.
    pub fn has_spare_rows(&self) -> bool {
        self.machine.base.assignment.is_standby() && self.rows().is_some()
    }
}
