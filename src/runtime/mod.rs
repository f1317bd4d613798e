//! What every part of a node shares: memory, open files, metrics, credentials, worker threads,
//! the data directory and its disk.

pub mod allocator;
mod background;
mod budget;
mod cgroup;
mod data_dir;
mod disk;
pub mod files;
mod metrics;
mod node_names;
mod open_files;
mod pool;
mod tls;
pub mod users;
mod watched;
mod workers;

use std::time::{SystemTime, UNIX_EPOCH};

pub use background::Background;
pub use budget::MemoryBudget;
pub use data_dir::{DataDir, Role};
pub use disk::{Disk, DiskSettings};
pub use metrics::Metrics;
pub use open_files::{FilesFor, OpenFiles};
pub use pool::{Permit, Pool, keep_with};
pub use tls::{Tls, TlsConfigs, TlsSettings};
pub use users::{Login, Privilege, Users};
pub use workers::Workers;

pub fn now_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_millis() as i64)
}
