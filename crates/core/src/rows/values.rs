//! Values that are gathered for a reply, in any order, under a limit and charged to a permit.

use bytes::{Bytes, BytesMut};

use super::ops::Permit;
use crate::model::{Result, bail};

/// Small values share allocations of up to this size.
const SHARED_BYTES: usize = 12 << 10;
/// Encoding a reply copies it, which matters only beyond this size.
const UNCHARGED_COPY_BYTES: usize = 4 << 20;

/// A missing row is empty.
pub struct Values {
    values: Vec<Bytes>,
    spare: BytesMut,
    to_come: usize,
    size_bytes: usize,
    limit_bytes: usize,
    /// Of the permit, what is for the request.
    request_bytes: usize,
}

impl Values {
    pub fn new(count: usize, limit_bytes: usize, permit: &impl Permit) -> Self {
        Self {
            values: vec![Bytes::new(); count],
            spare: BytesMut::new(),
            to_come: count,
            size_bytes: count * size_of::<Bytes>(),
            limit_bytes,
            request_bytes: permit.size_bytes(),
        }
    }

    pub fn copy(&mut self, place: usize, value: &[u8], permit: &mut impl Permit) -> Result<()> {
        self.count(value.len())?;
        if self.spare.capacity() < value.len() {
            let capacity = (value.len() * (self.to_come + 1)).min(SHARED_BYTES / value.len() * value.len());
            self.charge(capacity, permit)?;
            self.spare = BytesMut::with_capacity(capacity.max(value.len()));
        }
        self.spare.extend_from_slice(value);
        self.values[place] = self.spare.split().freeze();
        Ok(())
    }

    /// Takes over values that have been gathered elsewhere.
    pub fn adopt(&mut self, places: &[usize], values: Vec<Bytes>, permit: &mut impl Permit) -> Result<()> {
        for (place, value) in places.iter().zip(values) {
            self.count(value.len())?;
            self.values[*place] = value;
        }
        self.charge(0, permit)
    }

    fn count(&mut self, size_bytes: usize) -> Result<()> {
        self.to_come -= 1;
        self.size_bytes += size_bytes;
        if self.size_bytes > self.limit_bytes {
            bail!(TooLarge, "the rows take more than {} MiB; name fewer keys at once", self.limit_bytes >> 20);
        }
        Ok(())
    }

    fn charge(&self, spare_bytes: usize, permit: &mut impl Permit) -> Result<()> {
        let taken_bytes = self.size_bytes + spare_bytes + self.size_bytes.saturating_sub(UNCHARGED_COPY_BYTES);
        permit.try_resize(taken_bytes.max(self.request_bytes))
    }

    pub fn finish(self) -> Vec<Bytes> {
        self.values
    }
}
