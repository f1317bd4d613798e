//! The rules of `tabletd`, as plain synchronous code. Nothing here does I/O or reads a clock, so the actors and the
//! simulation run the same code.

pub mod cluster;
pub mod log;
pub mod replica;
pub mod rows;

use tabletd_format::{model, record, remote_paths};
