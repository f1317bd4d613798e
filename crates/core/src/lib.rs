//! The rules of `tabletd`, as plain synchronous code. Nothing here does I/O or reads a clock, so the actors and the
//! simulation run the same code.
//!
//! | Module | Decides |
//! |---|---|
//! | [`replica`] | Everything that one replica of a bucket does |
//! | [`cluster`] | Everything that the coordinator does |
//! | [`tiering`] | What a round copies to the lake |
//! | [`archive`] | Which uploaded pieces of a log count, and which may go |
//! | [`rows`] | What a write does to rows |
//! | [`log`] | What a log's batches add up to, and what a damaged log still holds |

pub mod archive;
pub mod cluster;
pub mod control;
mod fault;
pub mod log;
pub mod replica;
pub mod rows;
pub mod tiering;

pub use fault::{Fault, FaultKind};
use tabletd_format::{model, record, remote_paths};
