//! What a replica asks of its open rows.

use std::ops::Deref;

use bytes::{Bytes, BytesMut};

use super::edits::{Applied, Edits};
use crate::Fault;
use crate::model::{Result, bail};

/// A share of the memory budget, which goes back when this is dropped.
pub trait Permit {
    fn size_bytes(&self) -> usize;

    fn try_resize(&mut self, size_bytes: usize) -> Result<()>;

    /// For memory that is in use whether or not there is room.
    fn force(&mut self, size_bytes: usize);
}

pub enum Cached<V> {
    Found(V),
    Absent,
    /// Only the disk can tell.
    Unknown,
}

/// None of these waits for a disk.
pub trait RowOps {
    /// Lets a job read the rows while they go on changing.
    type Reader;
    /// A schema id and a row.
    type Value<'a>: Deref<Target = [u8]>
    where
        Self: 'a;

    fn applied(&self) -> Applied;

    fn reader(&self) -> Self::Reader;

    fn get_cached<'k>(
        &self,
        keys: impl Iterator<Item = &'k [u8]> + Clone,
    ) -> Result<Vec<Cached<Self::Value<'_>>>, Fault>;

    /// Caches what a job has read. It must still be the key's value.
    fn remember(&self, key: &[u8], value: &[u8]);

    /// All or none.
    fn apply(&mut self, edits: &Edits) -> Result<(), Fault>;

    fn remove(&mut self, keys: &[Bytes]) -> Result<(), Fault>;

    /// Has empty rows go on from a later place in the log.
    fn skip_to(&mut self, applied: Applied);
}

/// Values that are gathered for a reply, under a limit and charged to a permit. A missing row is empty.
pub struct Values {
    values: Vec<Bytes>,
    size_bytes: usize,
    limit_bytes: usize,
}

impl Values {
    /// So many are taken from the caches before they are charged.
    pub const KEYS_AT_ONCE: usize = 256;

    pub fn new(count: usize, limit_bytes: usize) -> Self {
        Self { values: Vec::with_capacity(count), size_bytes: 0, limit_bytes }
    }

    pub fn extend<'a>(
        &mut self,
        found: impl Iterator<Item = &'a [u8]> + Clone,
        permit: &mut impl Permit,
    ) -> Result<()> {
        let (count, size_bytes) = (found.clone().count(), found.clone().map(<[u8]>::len).sum());
        self.size_bytes += size_bytes + size_of::<Bytes>() * count;
        if self.size_bytes > self.limit_bytes {
            bail!(TooLarge, "the rows take more than {} MiB; name fewer keys at once", self.limit_bytes >> 20);
        }
        // Encoding the reply copies them, which matters only if they are large.
        permit.try_resize(self.size_bytes + self.size_bytes.saturating_sub(4 << 20))?;
        let mut buffer = BytesMut::with_capacity(size_bytes);
        for value in found {
            buffer.extend_from_slice(value);
            self.values.push(buffer.split().freeze());
        }
        Ok(())
    }

    pub fn finish(self) -> Vec<Bytes> {
        self.values
    }
}
