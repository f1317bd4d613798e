//! The stored values of recently read keys, for all tablets. Even with its blocks cached, RocksDB
//! misses the CPU's cache a dozen times for each key.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{Equivalent, Weighter};

/// For anything larger, copying outweighs finding.
const ENTRY_BYTES_MAX: usize = 4 << 10;
/// The tablet's number and the key's length.
const HEAD_BYTES: usize = 10;
/// The cache's slot, its index and the allocation.
const OVERHEAD_BYTES: usize = 96;
const USUAL_ENTRY_BYTES: usize = 256;

type Entries = Cache<Entry, Entry, BySize, foldhash::fast::RandomState>;

/// A key and its value in one allocation, which serves as both to the cache.
#[derive(Clone)]
pub struct Entry(Arc<[u8]>);

#[derive(Hash, PartialEq)]
struct Key<'a> {
    tablet: u64,
    key: &'a [u8],
}

impl Entry {
    fn new(Key { tablet, key }: &Key, value: &[u8]) -> Option<Self> {
        let parts = [&tablet.to_le_bytes(), &(key.len() as u16).to_le_bytes()[..], key, value];
        (key.len() + value.len() <= ENTRY_BYTES_MAX).then(|| Self(parts.concat().into()))
    }

    fn parts(&self) -> (Key<'_>, &[u8]) {
        let ([tablet @ .., low, high], rest) = self.0.split_first_chunk::<HEAD_BYTES>().expect("it has a head");
        let (key, value) = rest.split_at(u16::from_le_bytes([*low, *high]).into());
        (Key { tablet: u64::from_le_bytes(*tablet), key }, value)
    }

    pub fn value(&self) -> &[u8] {
        self.parts().1
    }
}

impl Hash for Entry {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.parts().0.hash(state);
    }
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        self.parts().0 == other.parts().0
    }
}

impl Eq for Entry {}

impl Equivalent<Entry> for Key<'_> {
    fn equivalent(&self, entry: &Entry) -> bool {
        *self == entry.parts().0
    }
}

#[derive(Clone)]
struct BySize;

impl Weighter<Entry, Entry> for BySize {
    fn weight(&self, entry: &Entry, _: &Entry) -> u64 {
        (entry.0.len() + OVERHEAD_BYTES) as u64
    }
}

/// One tablet's part of the cache. Only the tablet's owner uses it, so no read races with a write.
#[derive(Clone)]
pub struct RowCache {
    entries: Arc<Entries>,
    /// Never used again, so a tablet that is reopened or rebuilt meets none of its old entries.
    tablet: u64,
}

impl RowCache {
    pub fn new(capacity_bytes: usize) -> Self {
        let (count, lifecycle) = (capacity_bytes / USUAL_ENTRY_BYTES, DefaultLifecycle::default());
        let entries = Cache::with(count.max(1), capacity_bytes as u64, BySize, Default::default(), lifecycle);
        Self { entries: Arc::new(entries), tablet: 0 }
    }

    /// An empty part of the same memory.
    pub fn for_new_tablet(&self) -> Self {
        static TABLETS: AtomicU64 = AtomicU64::new(1);
        Self { entries: self.entries.clone(), tablet: TABLETS.fetch_add(1, Relaxed) }
    }

    /// Of all the parts together.
    pub fn size_bytes(&self) -> usize {
        self.entries.weight() as usize
    }

    pub fn get(&self, key: &[u8]) -> Option<Entry> {
        self.entries.get(&Key { tablet: self.tablet, key })
    }

    /// `None` if it is too large to be kept.
    pub fn insert(&self, key: &[u8], value: &[u8]) -> Option<Entry> {
        Entry::new(&Key { tablet: self.tablet, key }, value)
            .inspect(|entry| self.entries.insert(entry.clone(), entry.clone()))
    }

    /// Follows a write. It adds no key, so a bulk load or a standby pushes out nothing that is being read.
    pub fn update(&self, key: &[u8], value: Option<&[u8]>) {
        let key = Key { tablet: self.tablet, key };
        if self.entries.contains_key(&key) {
            match value.and_then(|value| Entry::new(&key, value)) {
                Some(entry) => drop(self.entries.replace(entry.clone(), entry, true)),
                None => drop(self.entries.remove(&key)),
            }
        }
    }
}
