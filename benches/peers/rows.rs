//! The rows that every system is given, and a record of what each should now be.

use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use prost::encoding::encode_varint;
use rand::prelude::*;

pub type Key = [u8; 16];

/// A table of `id BIGINT, payload BYTES`. A row follows from its id and the stamp of its last write.
pub struct Rows {
    pub row_bytes: usize,
    pub compresses: bool,
    /// Each bucket's ids, shuffled.
    pub buckets: Vec<Vec<u32>>,
    stamps: Vec<AtomicU32>,
    last_stamp: AtomicU32,
}

pub fn key(id: u32) -> Key {
    (u128::from(id) << 64).to_le_bytes()
}

/// Paimon's hash: Murmur3 with seed 42.
fn bucket_of(key: Key, buckets: usize) -> usize {
    let mix = |hash: u32, word: &[u8; 4]| {
        let word = u32::from_le_bytes(*word).wrapping_mul(0xcc9e_2d51).rotate_left(15).wrapping_mul(0x1b87_3593);
        (hash ^ word).rotate_left(13).wrapping_mul(5).wrapping_add(0xe654_6b64)
    };
    let hash = key.as_chunks().0.iter().fold(42, mix) ^ 16;
    let hash = (hash ^ (hash >> 16)).wrapping_mul(0x85eb_ca6b);
    let hash = (hash ^ (hash >> 13)).wrapping_mul(0xc2b2_ae35);
    ((hash ^ (hash >> 16)) as i32).unsigned_abs() as usize % buckets
}

impl Rows {
    pub fn new(count: u32, row_bytes: usize, bucket_count: usize) -> Self {
        let mut buckets = vec![Vec::new(); bucket_count];
        (0..count).for_each(|id| buckets[bucket_of(key(id), bucket_count)].push(id));
        buckets.iter_mut().for_each(|ids| ids.shuffle(&mut SmallRng::seed_from_u64(1)));
        Self {
            row_bytes,
            compresses: false,
            buckets,
            stamps: (0..count).map(|_| AtomicU32::new(0)).collect(),
            last_stamp: 0.into(),
        }
    }

    /// A caller has keys of its own, all in one bucket. So the last write to each key is known.
    pub fn share(&self, caller: usize, callers: usize) -> (usize, &[u32]) {
        let (bucket, sharers) = (caller % self.buckets.len(), callers.div_ceil(self.buckets.len()));
        let sharers = sharers - usize::from((sharers - 1) * self.buckets.len() + bucket >= callers);
        let ids = &self.buckets[bucket];
        (bucket, ids.chunks(ids.len().div_ceil(sharers)).nth(caller / self.buckets.len()).unwrap())
    }

    /// Notes that these are about to be written, and gives the write's stamp.
    pub fn stamp(&self, ids: &[u32]) -> u32 {
        let stamp = self.last_stamp.fetch_add(1, Relaxed) + 1;
        ids.iter().for_each(|id| self.stamps[*id as usize].store(stamp, Relaxed));
        stamp
    }

    /// Appends the row in Fluss's compacted format. Its payload is noise, or else text like an event's.
    pub fn write(&self, id: u32, stamp: u32, out: &mut Vec<u8>) {
        let end = out.len() + self.row_bytes;
        out.push(0);
        encode_varint(id.into(), out);
        let rest = end - out.len();
        encode_varint((rest - 1 - usize::from(rest > 128)) as u64, out);
        let mut random = SmallRng::seed_from_u64(u64::from(id) << 32 | u64::from(stamp));
        while self.compresses && out.len() < end {
            let mut word = |words: &[&'static str]| *words.choose(&mut random).unwrap();
            let (status, city) =
                (word(&["new", "paid", "shipped", "returned"]), word(&["Lisbon", "Oslo", "Quito", "Seoul"]));
            let (item, count) = (random.random_range(0..5000), random.random_range(1..10));
            write!(
                out,
                r#"{{"status":"{status}","city":"{city}","item":{item},"count":{count},"currency":"EUR","gift":false}}"#
            )
            .unwrap();
        }
        while out.len() < end {
            out.extend(random.next_u64().to_le_bytes());
        }
        out.truncate(end);
    }

    pub fn is_last_written(&self, id: u32, found: &[u8], scratch: &mut Vec<u8>) -> bool {
        scratch.clear();
        self.write(id, self.stamps[id as usize].load(Relaxed), scratch);
        found == scratch
    }
}
