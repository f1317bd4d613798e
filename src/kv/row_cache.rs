//! The stored values of recently read keys, for all tablets.
//!
//! Finding a row is mostly waiting for memory. So a row lies two steps from its hash, a bucket and then its entry, and
//! each step is taken for many keys at once, which lets the waits overlap. Entries are written round and round a ring,
//! over the oldest. One that is read shortly before its turn is written again.

use std::cell::Cell;
use std::hash::BuildHasher;
use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::quality::RandomState;
use parking_lot::Mutex;

/// For anything larger, copying outweighs finding.
const ENTRY_BYTES_MAX: usize = 4 << 10;
/// The tablet's number, and the lengths of the key and of the value.
const HEAD_BYTES: usize = 12;
const RING_BYTES_PER_SLOT: usize = 64;
const SLOTS_PER_BUCKET: usize = 8;
pub(super) const CPU_LINE_BYTES: usize = 64;
const KEYS_AT_ONCE: usize = 256;
/// A slot has part of the hash above these bits. Zero is no position.
const POSITION_BITS: u32 = 48;

struct Sought<'a> {
    tablet: u64,
    key: &'a [u8],
    hash: u64,
    /// Among the caller's keys.
    place: usize,
}

impl Sought<'_> {
    fn tag(&self) -> u64 {
        self.hash >> POSITION_BITS
    }
}

struct Shard {
    ring: Vec<u8>,
    slots: Vec<u64>,
    /// The position of the next entry. Positions only grow, so a slot tells by itself that its entry is overwritten.
    head: u64,
}

impl Shard {
    /// Zeroed memory is not resident until it is used.
    fn new(capacity_bytes: usize) -> Self {
        let slots = (capacity_bytes / (RING_BYTES_PER_SLOT + size_of::<u64>())).next_multiple_of(SLOTS_PER_BUCKET);
        let ring_bytes = (slots * RING_BYTES_PER_SLOT).max(HEAD_BYTES + ENTRY_BYTES_MAX);
        Self { ring: vec![0; ring_bytes], slots: vec![0; slots + 2 * SLOTS_PER_BUCKET], head: 1 }
    }

    fn bucket(&self, sought: &Sought) -> std::ops::Range<usize> {
        let aligned = self.slots.as_ptr().addr().wrapping_neg() % CPU_LINE_BYTES / size_of::<u64>();
        let count = (self.slots.len() / SLOTS_PER_BUCKET - 1) as u64;
        let start = aligned + ((u64::from(sought.hash as u32) * count) >> 32) as usize * SLOTS_PER_BUCKET;
        start..start + SLOTS_PER_BUCKET
    }

    /// How much has been written since the slot's entry.
    fn age(&self, slot: usize) -> u64 {
        if self.slots[slot] == 0 { u64::MAX } else { self.head - self.position(slot) }
    }

    fn position(&self, slot: usize) -> u64 {
        self.slots[slot] & ((1 << POSITION_BITS) - 1)
    }

    fn start(&self, slot: usize) -> usize {
        (self.position(slot) % self.ring.len() as u64) as usize
    }

    fn candidates(&self, sought: &Sought) -> impl Iterator<Item = usize> {
        let tag = sought.tag();
        self.bucket(sought)
            .filter(move |slot| self.slots[*slot] >> POSITION_BITS == tag && self.age(*slot) <= self.ring.len() as u64)
    }

    /// Brings into the CPU's cache what finding these will read.
    fn approach(&self, all: &[Sought]) {
        black_box(all.iter().fold(0, |seen, sought| seen ^ self.slots[self.bucket(sought).start]));
        let (mut starts, mut count) = ([0; KEYS_AT_ONCE], 0);
        for slot in all.iter().filter_map(|sought| self.candidates(sought).next()) {
            starts[count] = self.start(slot);
            count += 1;
        }
        let line = |start: usize, number: usize| self.ring.get(start + number * CPU_LINE_BYTES).map_or(0, |byte| *byte);
        black_box(
            starts[..count].iter().fold(0, |seen, start| seen ^ line(*start, 0) ^ line(*start, 1) ^ line(*start, 2)),
        );
    }

    /// The slot, and where the value lies in the ring.
    fn find(&self, sought: &Sought) -> Option<(usize, std::ops::Range<usize>)> {
        self.candidates(sought).find_map(|slot| {
            let start = self.start(slot);
            let ([tablet @ .., a, b, c, d], rest) = self.ring[start..].split_first_chunk::<HEAD_BYTES>()?;
            let [key_bytes, value_bytes] = [[*a, *b], [*c, *d]].map(|length| usize::from(u16::from_le_bytes(length)));
            let value_start = start + HEAD_BYTES + key_bytes;
            (u64::from_le_bytes(*tablet) == sought.tablet && rest[..key_bytes] == *sought.key)
                .then_some((slot, value_start..value_start + value_bytes))
        })
    }

    fn is_due(&self, slot: usize) -> bool {
        self.age(slot) > self.ring.len() as u64 / 4 * 3
    }

    /// In place of whatever the slot has. An empty value, or a large one, only clears it.
    fn write(&mut self, slot: usize, sought: &Sought, value: &[u8]) {
        self.slots[slot] = 0;
        if value.is_empty() || sought.key.len() + value.len() > ENTRY_BYTES_MAX {
            return;
        }
        if self.head >> (POSITION_BITS - 1) > 0 {
            self.slots.fill(0);
            self.head = 1;
        }
        let (ring_bytes, size_bytes) = (self.ring.len() as u64, (HEAD_BYTES + sought.key.len() + value.len()) as u64);
        if self.head % ring_bytes + size_bytes > ring_bytes {
            self.head = self.head.next_multiple_of(ring_bytes);
        }
        let (lengths, mut start) =
            ([sought.key, value].map(|part| (part.len() as u16).to_le_bytes()), (self.head % ring_bytes) as usize);
        for part in [&sought.tablet.to_le_bytes(), lengths.as_flattened(), sought.key, value] {
            self.ring[start..start + part.len()].copy_from_slice(part);
            start += part.len();
        }
        self.slots[slot] = sought.tag() << POSITION_BITS | self.head;
        self.head += size_bytes;
    }

    /// Says whether the key was there.
    fn replace(&mut self, sought: &Sought, value: &[u8]) -> bool {
        match self.find(sought) {
            Some((slot, old)) if old.len() == value.len() && !self.is_due(slot) => {
                self.ring[old].copy_from_slice(value)
            }
            Some((slot, _)) => self.write(slot, sought, value),
            None => return false,
        }
        true
    }
}

/// The memory that all tablets share.
#[derive(Clone)]
pub struct RowCaches {
    shards: Arc<[Mutex<Shard>]>,
}

impl RowCaches {
    pub fn new(capacity_bytes: usize, shard_count: usize) -> Self {
        Self { shards: (0..shard_count).map(|_| Mutex::new(Shard::new(capacity_bytes / shard_count))).collect() }
    }

    pub fn for_new_tablet(&self) -> RowCache {
        static TABLETS: AtomicU64 = AtomicU64::new(1);
        let (shards, tablet) = (self.shards.clone(), TABLETS.fetch_add(1, Relaxed));
        RowCache { shards, hasher: RandomState::default(), tablet, is_unused: true.into() }
    }

    pub fn size_bytes(&self) -> usize {
        self.shards.iter().map(|shard| shard.lock()).map(|shard| shard.ring.len().min(shard.head as usize - 1)).sum()
    }
}

/// One tablet's part of the cache. Only the tablet's owner uses it, so no read races with a write.
pub struct RowCache {
    shards: Arc<[Mutex<Shard>]>,
    hasher: RandomState,
    /// Never used again, so a tablet that is reopened or rebuilt meets none of its old entries.
    tablet: u64,
    /// A standby's part stays so, and costs it nothing.
    is_unused: Cell<bool>,
}

impl RowCache {
    /// Equal keys are visited in their order.
    fn each<'k, E>(
        &self,
        keys: impl Iterator<Item = &'k [u8]>,
        mut visit: impl FnMut(&mut Shard, &Sought) -> Result<(), E>,
    ) -> Result<(), E> {
        let (tablet, shard_count) = (self.tablet, self.shards.len() as u64);
        let shard_of = |sought: &Sought| ((u64::from((sought.hash >> 32) as u16) * shard_count) >> 16) as usize;
        let sought = |(place, key)| Sought { tablet, key, hash: self.hasher.hash_one((tablet, key)), place };
        let mut all = keys.enumerate().map(sought).peekable();
        while all.peek().is_some() {
            let mut some = Vec::from_iter(all.by_ref().take(KEYS_AT_ONCE));
            some.sort_by_key(shard_of);
            for group in some.chunk_by(|a, b| shard_of(a) == shard_of(b)) {
                let mut shard = self.shards[shard_of(&group[0])].lock();
                if group.len() > 1 {
                    shard.approach(group);
                }
                group.iter().try_for_each(|sought| visit(&mut shard, sought))?;
            }
        }
        Ok(())
    }

    /// Visits the values that it has, each with its key's place, and gives the places of the others.
    pub fn get<E>(
        &self,
        keys: &[&[u8]],
        mut visit: impl FnMut(usize, &[u8]) -> Result<(), E>,
    ) -> Result<Vec<usize>, E> {
        if self.is_unused.get() {
            return Ok((0..keys.len()).collect());
        }
        let (mut missed, mut moved) = (Vec::new(), Vec::new());
        self.each(keys.iter().copied(), |shard, sought| {
            let Some((slot, value)) = shard.find(sought) else {
                missed.push(sought.place);
                return Ok(());
            };
            visit(sought.place, &shard.ring[value.clone()])?;
            if shard.is_due(slot) {
                shard.ring[value].clone_into(&mut moved);
                shard.write(slot, sought, &moved);
            }
            Ok(())
        })?;
        Ok(missed)
    }

    /// Keys with their values.
    pub fn insert(&self, rows: &[(&[u8], &[u8])]) {
        self.is_unused.set(self.is_unused.get() && rows.is_empty());
        let Ok(()) = self.each(rows.iter().map(|(key, _)| *key), |shard, sought| {
            let (key, value) = rows[sought.place];
            if !shard.replace(sought, value) && (1..=ENTRY_BYTES_MAX.saturating_sub(key.len())).contains(&value.len()) {
                let oldest = shard.bucket(sought).max_by_key(|slot| shard.age(*slot)).expect("a bucket has slots");
                shard.write(oldest, sought, value);
            }
            Ok::<_, std::convert::Infallible>(())
        });
    }

    /// Follows writes, of which an empty value removes. It adds no key, so a bulk load pushes out nothing that is being read.
    pub fn update<'a>(&self, rows: impl Iterator<Item = (&'a [u8], &'a [u8])>) {
        if !self.is_unused.get() {
            let rows = Vec::from_iter(rows);
            let Ok(()) = self.each(rows.iter().map(|(key, _)| *key), |shard, sought| {
                shard.replace(sought, rows[sought.place].1);
                Ok::<_, std::convert::Infallible>(())
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use rand::prelude::*;

    use super::*;

    fn get(cache: &RowCache, key: &[u8]) -> Option<Vec<u8>> {
        let mut found = None;
        let missed = cache.get(&[key], |_, value| found.replace(value.to_vec()).map_or(Ok(()), Err)).unwrap();
        assert_eq!(missed.is_empty(), found.is_some());
        found
    }

    #[test]
    fn tablets_that_share_a_small_cache_find_only_what_each_last_wrote() {
        let (shared, mut random) = (RowCaches::new(32 << 10, 2), StdRng::seed_from_u64(1));
        // So that the positions run out on the way.
        shared.shards[0].lock().head = (1 << (POSITION_BITS - 1)) - 100_000;
        let (mut tablets, mut hits) = ([(); 2].map(|()| (shared.for_new_tablet(), HashMap::new())), 0);
        for _ in 0..5000 {
            let (cache, written) = tablets.choose_mut(&mut random).unwrap();
            let mut row = || {
                let size_bytes = *[0, 1, 40, 40, 40, 900, 5000].choose(&mut random).unwrap();
                (vec![random.random_range(0..30); random.random_range(1..3)], vec![random.random(); size_bytes])
            };
            let rows = [(); 8].map(|()| row());
            let borrowed = rows.each_ref().map(|(key, value)| (&key[..], &value[..]));
            if random.random() {
                cache.insert(&borrowed)
            } else {
                cache.update(borrowed.into_iter())
            }
            written.extend(rows);
            let key = vec![random.random_range(0..30)];
            if let Some(found) = get(cache, &key) {
                assert_eq!(found, written[&key]);
                hits += 1;
            }
        }
        assert!(hits > 1000 && shared.size_bytes() <= 32 << 10, "{hits} hits");
    }

    #[test]
    fn a_row_that_is_being_read_outlasts_any_number_that_are_not() {
        let cache = RowCaches::new(64 << 10, 1).for_new_tablet();
        cache.insert(&[(b"hot", b"1"), (b"cold", b"2")]);
        for key in 0..2000u32 {
            cache.insert(&[(&key.to_le_bytes(), &[7; 1000])]);
            assert_eq!(get(&cache, b"hot").unwrap(), b"1");
        }
        assert_eq!(get(&cache, b"cold"), None);
    }
}
