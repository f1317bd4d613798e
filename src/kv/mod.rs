//! A bucket's rows: the RocksDB tablet and its snapshots.

mod downloads;
mod engine;
mod faults;
pub mod integrity;
mod row_cache;
pub mod snapshot;
mod tablet;
mod tablet_reader;

pub use downloads::Downloads;
pub use engine::Engine;
pub use faults::classify;
pub use tablet::Tablet;
pub use tablet_reader::{Page, TabletReader};
