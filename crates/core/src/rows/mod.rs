//! A write's way into rows: checking it, and merging it with what its keys hold.

pub mod aggregate;
mod append;
pub mod historical;
mod ids;
mod write;

pub use append::CheckedAppend;
pub use ids::Ids;
pub use write::{CheckedWrite, WriteMode, key_only_batch};

/// A share of the memory budget, which goes back when this is dropped.
pub trait Permit {
    fn size_bytes(&self) -> usize;

    fn try_resize(&mut self, size_bytes: usize) -> crate::model::Result<()>;
}
