//! A bucket's rows: the RocksDB tablet, the merging of writes into it, and its snapshots.

mod engine;
pub mod integrity;
mod merge;
mod pending;
mod row_cache;
pub mod snapshot;
mod tablet;

pub use engine::Engine;
pub use merge::{LakeAnswers, Merged, merge};
pub use pending::Pending;
pub use tablet::{Applied, Page, Tablet, TabletReader, classify};
pub use tabletd_core::rows::{CheckedAppend, CheckedWrite, Ids, WriteMode, aggregate, historical, key_only_batch};
