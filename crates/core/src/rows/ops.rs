//! What a replica asks of its open rows.

use bytes::Bytes;

use super::edits::{Applied, Edits};
use crate::Fault;
use crate::model::{Offset, Result};

/// A share of the memory budget, which goes back when this is dropped.
pub trait Permit {
    fn size_bytes(&self) -> usize;

    fn try_resize(&mut self, size_bytes: usize) -> Result<()>;

    /// For memory that is in use whether or not there is room.
    fn force(&mut self, size_bytes: usize);
}

/// None of these waits for a disk. A value is a schema id and a row, and is empty where there is no row.
pub trait RowOps {
    /// Lets a job read the rows while they go on changing.
    type Reader;

    fn applied(&self) -> Applied;

    fn reader(&self) -> Self::Reader;

    /// Visits the values that are known without the disk, in any order, each with its key's place. Gives the places
    /// of the others.
    fn visit_cached(&self, keys: &[&[u8]], visit: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<Vec<usize>, Fault>;

    /// `false` only if none of them has been written since the rows were at that offset.
    fn may_have_changed(&self, keys: &[Bytes], since: Offset) -> bool;

    /// Caches what a job has read. Each must still be its key's value.
    fn remember(&mut self, keys: &[Bytes], values: &[Bytes]);

    /// All or none.
    fn apply(&mut self, edits: &Edits) -> Result<(), Fault>;

    fn remove(&mut self, keys: &[Bytes]) -> Result<(), Fault>;

    /// Has empty rows go on from a later place in the log.
    fn skip_to(&mut self, applied: Applied);
}
