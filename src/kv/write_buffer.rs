//! Committed rows that RocksDB has not been given yet. The changelog is the write-ahead log, so they can wait in a hash
//! table, and be spilled many at a time: sorted, which spares the memtable its searches, and each key only once.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use tabletd_core::rows::Applied;

use crate::model::Offset;
use crate::runtime::{Permit, Pool};

/// The lengths of the key and of the value.
const HEAD_BYTES: usize = 8;
/// A row's share of the hash table.
const INDEX_BYTES: usize = 24;
const PIECE_OVERHEAD_BYTES: usize = 96;
/// Also bounds the log that a restart replays.
const GENERATION_BYTES_MAX: usize = 48 << 20;

/// The memory of all tablets' buffers.
pub struct Room {
    limit_bytes: usize,
    /// For the writes that are too large for it.
    writes: Pool,
    open_bytes: AtomicUsize,
    open_count: AtomicUsize,
    sealed_bytes: AtomicUsize,
}

impl Room {
    /// Open generations are kept to `limit_bytes` together.
    pub fn new(limit_bytes: usize, writes: Pool) -> Arc<Self> {
        let (open_bytes, open_count, sealed_bytes) = Default::default();
        Arc::new(Self { limit_bytes, writes, open_bytes, open_count, sealed_bytes })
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
    fn row(self, pieces: &[Piece]) -> (&[u8], &[u8]) {
        pieces[self.piece as usize].row_at(self.start)
    }
}

/// The newest row of each wanted key, in key order. `pieces` are oldest first.
pub fn sorted(pieces: &[Piece], wanted: impl Fn(&[u8]) -> bool) -> impl Iterator<Item = (&[u8], &[u8])> {
    // Most keys are told apart by their first bytes, which spares the sort a visit to the row.
    let mut order = Vec::new();
    for (piece, rows) in (0..).zip(pieces) {
        for start in rows.starts() {
            let (key, mut first) = (rows.row_at(start).0, [0; 16]);
            if wanted(key) {
                let length = key.len().min(first.len());
                first[..length].copy_from_slice(&key[..length]);
                let first = u128::from_be_bytes(first);
                order.push((((first >> 64) as u64, first as u64), Place { piece, start }));
            }
        }
    }
    order.sort_unstable_by_key(|(first, _)| *first);
    for alike in order.chunk_by_mut(|a, b| a.0 == b.0) {
        alike.sort_unstable_by_key(|(_, place)| (place.row(pieces).0, std::cmp::Reverse(*place)));
    }
    order.dedup_by(|a, b| a.0 == b.0 && a.1.row(pieces).0 == b.1.row(pieces).0);
    order.into_iter().map(|(_, place)| place.row(pieces))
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
    permits: Vec<Permit>,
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

    /// Whether writes must wait for the spill.
    pub fn is_full(&self) -> bool {
        self.has_sealed() && self.open.size_bytes >= self.room.generation_bytes()
    }

    pub fn add(&mut self, piece: Piece, applied: Applied) {
        let Generation { pieces, index, size_bytes, permits, .. } = &mut self.open;
        // Spilling makes two more copies, so other large requests must wait until that is over.
        if piece.0.len() > 2 * self.room.generation_bytes() {
            permits.push(self.room.writes.charge(3 * piece.0.len()));
        }
        if !piece.0.is_empty() {
            let (number, mut added_bytes) = (pieces.len() as u32, piece.0.len() + PIECE_OVERHEAD_BYTES);
            pieces.push(piece);
            for place in pieces[number as usize].starts().map(|start| Place { piece: number, start }) {
                let key = place.row(pieces).0;
                let hash = self.hasher.hash_one(key) as u32;
                let is_same = |(own, old): &(u32, Place)| *own == hash && old.row(pieces).0 == key;
                index.entry(widen(hash), is_same, |(hash, _)| widen(*hash)).insert((hash, place));
                added_bytes += INDEX_BYTES;
            }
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
