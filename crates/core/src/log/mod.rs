//! What a log's batches add up to, and what a damaged log still holds.

pub mod damage;
mod epochs;
mod summary;
mod writers;

pub use epochs::{EpochEnd, EpochHistory};
pub use summary::LogSummary;
pub use writers::Writers;
