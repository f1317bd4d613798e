//! Committed rows that RocksDB has not been given yet. The changelog is the write-ahead log, so they can wait in a hash
//! table, and be spilled many at a time: sorted, which spares the memtable its searches, and each key only once.

use std::hash::BuildHasher;
use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use tabletd_core::rows::Applied;

use super::row_cache::CPU_LINE_BYTES;
use crate::model::Offset;

/// The lengths of the key and of the value.
const HEAD_BYTES: usize = 8;
/// A row's share of the hash table.
const INDEX_BYTES: usize = 24;
const PIECE_OVERHEAD_BYTES: usize = 96;
/// Finding a row is mostly waiting for memory, so this many are asked for together.
const ROWS_AT_ONCE: usize = 64;
/// Also bounds the log that a restart replays.
const GENERATION_BYTES_MAX: usize = 48 << 20;

/// The memory of all tablets' buffers.
pub struct Room {
    limit_bytes: usize,
    open_bytes: AtomicUsize,
    open_count: AtomicUsize,
    sealed_bytes: AtomicUsize,
}

impl Room {
    /// Open generations are kept to `limit_bytes` together.
    pub fn new(limit_bytes: usize) -> Arc<Self> {
        let (open_bytes, open_count, sealed_bytes) = Default::default();
        Arc::new(Self { limit_bytes, open_bytes, open_count, sealed_bytes })
    }

    pub fn used_bytes(&self) -> usize {
        self.open_bytes.load(Relaxed) + self.sealed_bytes.load(Relaxed)
    }

    pub fn open_bytes(&self) -> usize {
        self.open_bytes.load(Relaxed)
    }

    fn generation_bytes(&self) -> usize {
        GENERATION_BYTES_MAX.min(self.limit_bytes / 3)
    }

    /// When room runs out, the larger ones go first.
    fn is_due(&self, size_bytes: usize) -> bool {
        let open_bytes = self.open_bytes.load(Relaxed);
        size_bytes >= self.generation_bytes()
            || (open_bytes > self.limit_bytes && size_bytes * self.open_count.load(Relaxed) >= open_bytes)
    }
}

/// The rows of one write, back to back. An empty value removes its key.
#[derive(Clone)]
pub struct Piece(Bytes);

pub struct PieceBuilder(Vec<u8>);

impl PieceBuilder {
    pub fn with_room_for(count: usize, size_bytes: usize) -> Self {
        Self(Vec::with_capacity(count * HEAD_BYTES + size_bytes))
    }

    pub fn push(&mut self, key: &[u8], value: &[u8]) {
        self.0.extend_from_slice([key, value].map(|part| (part.len() as u32).to_le_bytes()).as_flattened());
        self.0.extend_from_slice(key);
        self.0.extend_from_slice(value);
    }

    pub fn finish(self) -> Piece {
        Piece(self.0.into())
    }
}

impl Piece {
    pub fn size_bytes(&self) -> usize {
        self.0.len()
    }

    #[inline]
    fn row_at(&self, start: u32) -> (&[u8], &[u8]) {
        let (head, rest) = self.0[start as usize..].split_first_chunk::<HEAD_BYTES>().expect("a row has a head");
        let lengths = u64::from_le_bytes(*head);
        let (key, rest) = rest.split_at(lengths as u32 as usize);
        (key, &rest[..(lengths >> 32) as usize])
    }

    fn starts(&self) -> impl Iterator<Item = u32> {
        let after = |start: &u32| {
            let (key, value) = self.row_at(*start);
            Some(start + (HEAD_BYTES + key.len() + value.len()) as u32).filter(|next| (*next as usize) < self.0.len())
        };
        std::iter::successors((!self.0.is_empty()).then_some(0), after)
    }

    pub fn rows(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.starts().map(|start| self.row_at(start))
    }
}

/// Later rows have greater places.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    piece: u32,
    start: u32,
}

impl Place {
    #[inline]
    fn row(self, pieces: &[Piece]) -> (&[u8], &[u8]) {
        pieces[self.piece as usize].row_at(self.start)
    }
}

/// Brings the start of these rows into the CPU's cache.
fn approach(pieces: &[Piece], places: impl Iterator<Item = Place>, lines: usize) {
    let touch = |seen, Place { piece, start }| {
        let bytes = pieces[piece as usize].0[start as usize..].iter().step_by(CPU_LINE_BYTES).take(lines);
        bytes.fold(seen, |seen, byte| seen ^ byte)
    };
    black_box(places.fold(0, touch));
}

/// The first fifteen bytes, padded, and then the length up to sixteen. It orders and tells apart any that are shorter.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Abbreviation(u64, u64);

impl Abbreviation {
    const BYTES: usize = 16;

    fn of(bytes: &[u8]) -> Self {
        let (mut first, length) = ([0; Self::BYTES], bytes.len().min(Self::BYTES));
        first[..length].copy_from_slice(&bytes[..length]);
        first[Self::BYTES - 1] = length as u8;
        let first = u128::from_be_bytes(first);
        Self((first >> 64) as u64, first as u64)
    }

    fn is_whole(self) -> bool {
        usize::from(self.1 as u8) < Self::BYTES
    }
}

/// The newest row of each wanted key, in key order. `pieces` are oldest first.
pub fn sorted(pieces: &[Piece], wanted: impl Fn(&[u8]) -> bool) -> impl Iterator<Item = (&[u8], &[u8])> {
    let (mut order, mut shared) = (Vec::new(), None);
    for (piece, rows) in (0..).zip(pieces) {
        for start in rows.starts() {
            let key = rows.row_at(start).0;
            if wanted(key) {
                let shared = shared.get_or_insert(key);
                if !key.starts_with(shared) {
                    *shared = &shared[..shared.iter().zip(key).take_while(|(a, b)| a == b).count()];
                }
                order.push((Abbreviation::default(), Place { piece, start }));
            }
        }
    }
    // Most keys differ soon after what they all start with, which spares the sort its visits to the rows.
    let shared_bytes = shared.map_or(0, <[u8]>::len);
    order.iter_mut().for_each(|(short, place)| *short = Abbreviation::of(&place.row(pieces).0[shared_bytes..]));
    order.sort_unstable_by_key(|(short, _)| *short);
    let distinction = |(short, place): &(Abbreviation, Place)| (!short.is_whole()).then(|| place.row(pieces).0);
    for alike in order.chunk_by_mut(|a, b| a.0 == b.0) {
        alike.sort_unstable_by_key(|entry| (distinction(entry), std::cmp::Reverse(entry.1)));
    }
    order.dedup_by(|a, b| a.0 == b.0 && distinction(a) == distinction(b));
    (0..order.len()).map(move |index| {
        if index % ROWS_AT_ONCE == 0 {
            approach(pieces, order[index..].iter().take(ROWS_AT_ONCE).map(|(_, place)| *place), 3);
        }
        order[index].1.row(pieces)
    })
}

/// What was written between two seals.
#[derive(Default)]
struct Generation {
    pieces: Vec<Piece>,
    /// Each key's newest row, with a hash that lets the table grow without reading keys.
    index: HashTable<(u32, Place)>,
    size_bytes: usize,
    /// Where it brings the rows. `None` while nothing has been written.
    applied: Option<Applied>,
}

fn widen(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

impl Generation {
    fn get(&self, hash: u32, key: &[u8]) -> Option<(&Piece, &[u8])> {
        let (_, place) =
            self.index.find(widen(hash), |(own, place)| *own == hash && place.row(&self.pieces).0 == key)?;
        Some((&self.pieces[place.piece as usize], place.row(&self.pieces).1))
    }
}

/// Rows on their way to RocksDB.
pub struct Spill {
    pub pieces: Vec<Piece>,
    pub size_bytes: usize,
    pub applied: Applied,
}

pub struct WriteBuffer {
    room: Arc<Room>,
    hasher: RandomState,
    open: Generation,
    /// It is being spilled, and is read until RocksDB has it.
    sealed: Generation,
    /// How far RocksDB is.
    spilled: Applied,
    spill_count: u64,
}

impl WriteBuffer {
    pub fn new(room: Arc<Room>, spilled: Applied) -> Self {
        let (hasher, open, sealed) = Default::default();
        Self { room, hasher, open, sealed, spilled, spill_count: 0 }
    }

    pub fn applied(&self) -> Applied {
        self.open.applied.or(self.sealed.applied).unwrap_or(self.spilled)
    }

    /// Every change from here on is in the buffer.
    pub fn start(&self) -> Offset {
        self.spilled.offset
    }

    pub fn spill_count(&self) -> u64 {
        self.spill_count
    }

    pub fn has_sealed(&self) -> bool {
        self.sealed.applied.is_some()
    }

    pub fn open_bytes(&self) -> usize {
        self.open.size_bytes
    }

    pub fn is_due(&self) -> bool {
        self.open.size_bytes > 0 && self.room.is_due(self.open.size_bytes)
    }

    pub fn is_too_small_for(&self, piece: &Piece) -> bool {
        piece.size_bytes() > 2 * self.room.generation_bytes()
    }

    /// Whether writes must wait for the spill.
    pub fn is_full(&self) -> bool {
        self.has_sealed() && self.open.size_bytes >= self.room.generation_bytes()
    }

    pub fn add(&mut self, piece: Piece, applied: Applied) {
        let Generation { pieces, index, size_bytes, .. } = &mut self.open;
        if !piece.0.is_empty() {
            let (number, mut added_bytes) = (pieces.len() as u32, piece.0.len() + PIECE_OVERHEAD_BYTES);
            pieces.push(piece);
            let hashed = |start| {
                let place = Place { piece: number, start };
                (self.hasher.hash_one(place.row(pieces).0) as u32, place)
            };
            let rows = Vec::from_iter(pieces[number as usize].starts().map(hashed));
            for some in rows.chunks(ROWS_AT_ONCE) {
                let mut earlier = [None; ROWS_AT_ONCE];
                for (earlier, (hash, _)) in earlier.iter_mut().zip(some) {
                    *earlier = index.iter_hash(widen(*hash)).next().map(|(_, place)| *place);
                }
                approach(pieces, earlier.into_iter().flatten(), 1);
                for &(hash, place) in some {
                    let is_same = |(own, old): &(u32, Place)| *own == hash && old.row(pieces).0 == place.row(pieces).0;
                    index.entry(widen(hash), is_same, |(hash, _)| widen(*hash)).insert((hash, place));
                }
            }
            added_bytes += rows.len() * INDEX_BYTES;
            self.room.open_count.fetch_add(usize::from(*size_bytes == 0), Relaxed);
            self.room.open_bytes.fetch_add(added_bytes, Relaxed);
            *size_bytes += added_bytes;
        }
        self.open.applied = Some(applied);
    }

    fn find(&self, key: &[u8]) -> Option<(&Piece, &[u8])> {
        let hash = self.hasher.hash_one(key) as u32;
        self.open.get(hash, key).or_else(|| self.sealed.get(hash, key))
    }

    /// Empty if the key has been removed.
    pub fn get(&self, key: &[u8]) -> Option<&[u8]> {
        self.find(key).map(|(_, value)| value)
    }

    /// The same, to be kept.
    pub fn share(&self, key: &[u8]) -> Option<Bytes> {
        self.find(key).map(|(piece, value)| piece.0.slice_ref(value))
    }

    /// Oldest first.
    pub fn pieces(&self) -> Vec<Piece> {
        [&self.sealed.pieces[..], &self.open.pieces].concat()
    }

    /// Does nothing while an earlier generation is sealed.
    pub fn seal(&mut self) {
        if !self.has_sealed() {
            self.sealed = std::mem::take(&mut self.open);
            self.room.sealed_bytes.fetch_add(self.sealed.size_bytes, Relaxed);
            self.room.open_bytes.fetch_sub(self.sealed.size_bytes, Relaxed);
            self.room.open_count.fetch_sub(usize::from(self.sealed.size_bytes > 0), Relaxed);
        }
    }

    pub fn to_spill(&self) -> Option<Spill> {
        let Generation { pieces, size_bytes, applied, .. } = &self.sealed;
        applied.map(|applied| Spill { pieces: pieces.clone(), size_bytes: *size_bytes, applied })
    }

    /// RocksDB has the sealed generation now. Gives it back, to be freed once no lock is held.
    pub fn release(&mut self) -> impl Sized + use<> {
        self.room.sealed_bytes.fetch_sub(self.sealed.size_bytes, Relaxed);
        self.spilled = self.sealed.applied.unwrap_or(self.spilled);
        self.spill_count += 1;
        std::mem::take(&mut self.sealed)
    }
}

impl Drop for WriteBuffer {
    fn drop(&mut self) {
        self.release();
        self.seal();
        self.release();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::prelude::*;

    use super::*;

    #[test]
    fn sorting_gives_each_key_its_newest_row_whatever_the_keys_share() {
        let mut random = StdRng::seed_from_u64(1);
        for shared_bytes in [0, 1, 15, 40] {
            let (mut model, mut pieces) = (BTreeMap::new(), Vec::new());
            for number in 0..50u8 {
                let mut piece = PieceBuilder::with_room_for(0, 0);
                for row in 0..20 {
                    let middle = vec![0; *[0, 1, 13, 14, 15, 16, 30].choose(&mut random).unwrap()];
                    let end = Vec::from_iter((0..random.random_range(0..3)).map(|_| random.random_range(0..2) * 17));
                    let key = [vec![9; shared_bytes], middle, end].concat();
                    piece.push(&key, &[number, row]);
                    model.insert(key, [number, row]);
                }
                pieces.push(piece.finish());
            }
            assert!(sorted(&pieces, |_| true).eq(model.iter().map(|(key, value)| (&key[..], &value[..]))));
        }
    }
}
