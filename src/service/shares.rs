//! How much each table has under way, so that one which is flooded with small writes leaves room for the others.

use std::sync::Arc;

use dashmap::DashMap;
use dashmap::mapref::entry::Entry;

use crate::model::TableId;

const MODEST_BYTES: usize = 512 << 10;

#[derive(Clone, Default)]
pub struct Shares(Arc<DashMap<TableId, usize>>);

/// Counts until it is dropped.
pub(super) struct Share {
    shares: Shares,
    table: TableId,
    bytes: usize,
    /// The table had little under way before this.
    pub is_modest: bool,
}

impl Shares {
    pub(super) fn take(&self, table: TableId, bytes: usize) -> Share {
        let mut held_bytes = self.0.entry(table).or_default();
        let is_modest = *held_bytes <= MODEST_BYTES;
        *held_bytes += bytes;
        Share { shares: self.clone(), table, bytes, is_modest }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if let Entry::Occupied(mut held_bytes) = self.shares.0.entry(self.table) {
            *held_bytes.get_mut() -= self.bytes;
            if *held_bytes.get() == 0 {
                held_bytes.remove();
            }
        }
    }
}
