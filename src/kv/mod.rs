//! A bucket's rows: the RocksDB tablet and its snapshots.

mod database;
mod downloads;
mod engine;
mod faults;
mod instance;
pub mod integrity;
mod point_reads;
mod row_cache;
pub mod snapshot;
mod tablet;
mod tablet_reader;
mod write_buffer;

pub use downloads::Downloads;
pub use engine::Engine;
pub use faults::classify;
pub use instance::Tablets;
pub use tablet::Tablet;
pub use tablet_reader::{Page, TabletReader};
