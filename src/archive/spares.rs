//! The buffers of finished uploads, for the next ones. Faulting in fresh memory costs more than filling it.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

#[derive(Clone, Default)]
pub struct Spares(Arc<Mutex<Vec<Vec<u8>>>>);

struct Lent(Vec<u8>, Spares);

impl Spares {
    pub fn take(&self) -> Vec<u8> {
        self.0.lock().pop().unwrap_or_default()
    }

    /// The buffer comes back once nothing refers to it.
    pub fn lend(self, buffer: Vec<u8>) -> Bytes {
        Bytes::from_owner(Lent(buffer, self))
    }

    pub fn free(&self) {
        self.0.lock().clear();
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.0.clear();
        self.1.0.lock().push(std::mem::take(&mut self.0));
    }
}
