//! What a log's batches add up to, and what a damaged log still holds.

pub mod damage;
mod epochs;
mod ops;
pub mod salvage;
mod summary;
mod writers;

pub use epochs::{EpochEnd, EpochHistory};
pub use ops::{LogOps, Outline};
pub use summary::LogSummary;
pub use writers::Writers;
