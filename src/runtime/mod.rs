//! What every part of a node shares: memory, open files, metrics, credentials, worker threads,
//! the data directory and its disk.

pub mod allocator;
mod background;
mod budget;
mod cgroup;
pub mod clock;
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

pub use background::Background;
pub use budget::MemoryBudget;
pub use clock::now_ms;
pub use data_dir::{DataDir, Role};
pub use disk::{Disk, DiskSettings};
pub use metrics::Metrics;
pub use open_files::{FilesFor, OpenFiles};
pub use pool::{Permit, Pool, keep_with};
pub use tls::{Tls, TlsConfigs, TlsSettings};
pub use users::{Login, Privilege, Users};
pub use workers::{Workers, cores};
