//! A bucket's rows: the RocksDB tablet, the merging of writes into it, and its snapshots.

mod aggregate;
mod engine;
mod merge;
mod pending;
pub mod snapshot;
mod tablet;
mod write;

pub use engine::Engine;
pub use merge::merge;
pub use pending::Pending;
pub use tablet::{Applied, Page, Tablet, TabletReader};
pub use write::CheckedWrite;
