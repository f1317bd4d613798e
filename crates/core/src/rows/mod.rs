//! A write's way into rows: checking it, merging it with what its keys hold, and the edits that its changes make.

mod aggregate;
mod append;
mod edits;
pub mod historical;
mod ids;
mod judge;
mod lifetime;
mod merge;
mod merger;
mod ops;
mod pending;
mod values;
mod wide_bitmap;
mod write;

pub use append::CheckedAppend;
pub use edits::{Applied, Edits};
pub(crate) use ids::Ids;
pub use lifetime::{Lifetime, Stamp};
pub(crate) use merge::{CHANGES_BYTES_MAX, Changes, Known, Merged, merge, unknown_keys};
pub use ops::{Permit, RowOps};
pub(crate) use pending::{Pending, cost_bytes};
pub use values::Values;
pub use write::{CheckedWrite, Terms, WriteMode, key_only_batch};
