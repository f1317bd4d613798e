//! The bytes of Java's `Roaring64Bitmap`, in which Fluss keeps `rbm64`: a radix tree over the high 48 bits, whose leaves
//! point into a list of containers for the low 16. Numbers are little-endian, but for the leaves' keys.

use std::collections::BTreeMap;

use roaring::RoaringBitmap;

use crate::model::{Result, bail, error};
use crate::record::Cursor;

type Key = [u8; 6];

/// For each kind of inner node: how many children it can have, and the size of its index.
const INNER: [(usize, usize); 4] = [(4, 4), (16, 16), (48, 256), (256, 32)];
const LEAF: u8 = 4;
const RUNS: u8 = 0;
const BITS: u8 = 1;
const ARRAY: u8 = 2;
const BITS_BYTES: usize = 8192;
const UNTRIMMED: u8 = 0xfe;

#[derive(Default)]
pub struct WideBitmap(BTreeMap<Key, RoaringBitmap>);

fn short(cursor: &mut Cursor) -> Result<u32> {
    Ok(u16::from_le_bytes(cursor.array()?).into())
}

/// The leaves have whole keys, so the inner nodes say nothing more.
fn read_leaves(cursor: &mut Cursor) -> Result<Vec<(Key, u64)>> {
    let (mut leaves, mut unread) = (Vec::new(), 1u64);
    while unread > 0 {
        let ([kind], children, [prefix_bytes]) = (cursor.array()?, short(cursor)?, cursor.array()?);
        cursor.take(prefix_bytes.into())?;
        unread -= 1;
        match INNER.get(usize::from(kind)) {
            Some((_, index_bytes)) => unread += cursor.take(*index_bytes).map(|_| u64::from(children))?,
            None if kind == LEAF => leaves.push((cursor.array()?, cursor.u64()?)),
            None => bail!(InvalidRecord, "a node is of the unknown kind {kind}"),
        }
    }
    Ok(leaves)
}

fn read_container(cursor: &mut Cursor) -> Result<RoaringBitmap> {
    let ([kind], count) = (cursor.array()?, cursor.u32()?);
    let mut low = RoaringBitmap::new();
    match kind {
        RUNS => {
            for _ in 0..short(cursor)? {
                let first = short(cursor)?;
                low.insert_range(first..=first + short(cursor)?);
            }
        }
        BITS => low = RoaringBitmap::from_lsb0_bytes(0, cursor.take(BITS_BYTES)?),
        ARRAY => low = (0..count).map(|_| short(cursor)).collect::<Result<_>>()?,
        _ => bail!(InvalidRecord, "a container is of the unknown kind {kind}"),
    }
    if low.len() != u64::from(count) || low.max() > Some(u16::MAX.into()) {
        bail!(InvalidRecord, "a container does not have the {count} numbers that it announces");
    }
    Ok(low)
}

fn write_container(low: &RoaringBitmap, out: &mut Vec<u8>) {
    let mut numbers = low.iter();
    let runs = Vec::from_iter(std::iter::from_fn(|| numbers.next_range()));
    let (count, shorts) = (low.len() as usize, |number: u32| (number as u16).to_le_bytes());
    let kind = match 2 * count {
        array_bytes if 2 + 4 * runs.len() < array_bytes.min(BITS_BYTES) => RUNS,
        ..=BITS_BYTES => ARRAY,
        _ => BITS,
    };
    out.extend([1, kind].into_iter().chain((count as u32).to_le_bytes()));
    match kind {
        RUNS => {
            let bounds = runs.iter().flat_map(|run| [*run.start(), run.end() - run.start()]);
            out.extend([runs.len() as u32].into_iter().chain(bounds).flat_map(shorts));
        }
        ARRAY => out.extend(low.iter().flat_map(shorts)),
        _ => {
            let mut bits = [0; BITS_BYTES];
            low.iter().for_each(|number| bits[number as usize / 8] |= 1 << (number % 8));
            out.extend(bits);
        }
    }
}

/// The keys are sorted, and agree before `depth`. Each has its container's place.
fn write_node(keys: &[(Key, u64)], depth: usize, out: &mut Vec<u8>) {
    let ((first, place), (last, _)) = (keys[0], keys[keys.len() - 1]);
    let Some(fork) = (depth..first.len()).find(|at| first[*at] != last[*at]) else {
        return out.extend([LEAF, 0, 0, 0].into_iter().chain(first).chain(place.to_le_bytes()));
    };
    let children = Vec::from_iter(keys.chunk_by(|a, b| a.0[fork] == b.0[fork]));
    let kind = INNER.iter().position(|(room, _)| children.len() <= *room).expect("a byte has 256 values");
    out.extend([kind as u8].into_iter().chain((children.len() as u16).to_le_bytes()).chain([(fork - depth) as u8]));
    out.extend(&first[depth..fork]);
    let mut index = vec![if kind == 2 { u8::MAX } else { 0 }; INNER[kind].1];
    // Java fills its words from the top.
    let turned = INNER[kind].1.min(8) - 1;
    for (place, byte) in children.iter().map(|child| child[0].0[fork]).enumerate() {
        match kind {
            0 | 1 => index[place ^ turned] = byte,
            2 => index[usize::from(byte) ^ turned] = place as u8,
            _ => index[usize::from(byte) / 8] |= 1 << (byte % 8),
        }
    }
    out.extend(index);
    children.into_iter().for_each(|child| write_node(child, fork + 1, out));
}

impl WideBitmap {
    pub fn add(&mut self, encoded: &[u8]) -> Result<()> {
        let mut cursor = Cursor::new(encoded);
        match cursor.array()? {
            [0] => return cursor.finish(),
            [1] => _ = cursor.u64()?,
            _ => bail!(InvalidRecord, "it does not begin as one"),
        }
        let (leaves, mut containers) = (read_leaves(&mut cursor)?, BTreeMap::new());
        for list in 0..u64::from(cursor.u32()?) {
            cursor.take(1)?;
            for place in 0..u64::from(cursor.u32()?) {
                if cursor.array()? != [0] {
                    containers.insert(list << 32 | place, read_container(&mut cursor)?);
                }
            }
        }
        // How many there are, and where the next would go.
        cursor.take(16)?;
        for (key, place) in leaves {
            let low = containers.remove(&place).ok_or_else(|| error!(InvalidRecord, "a leaf has no container"))?;
            if !low.is_empty() {
                *self.0.entry(key).or_default() |= low;
            }
        }
        cursor.finish()
    }

    pub fn encode(&self) -> Vec<u8> {
        let (mut out, count) = (vec![u8::from(!self.0.is_empty())], self.0.len() as u32);
        if count > 0 {
            out.extend(u64::from(count).to_le_bytes());
            write_node(&Vec::from_iter(self.0.keys().copied().zip(0..)), 0, &mut out);
            out.extend([1, 0, 0, 0, UNTRIMMED].into_iter().chain(count.to_le_bytes()));
            self.0.values().for_each(|low| write_container(low, &mut out));
            out.extend([count, 0, 0, count - 1].into_iter().flat_map(u32::to_le_bytes));
        }
        out
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `compat/test_switch.py` compares with Java.
    #[test]
    fn every_kind_of_node_and_container_is_read_back_and_none_that_is_cut_short() {
        let lows: [RoaringBitmap; 3] = [[7].into(), (5..60_000).collect(), (0..65_536).step_by(3).collect()];
        for fan in [1, 4, 5, 17, 49, 256] {
            let whole = WideBitmap((0..fan).map(|at| ([0, 9, at as u8, 0, 0, 1], lows[at % 3].clone())).collect());
            let (encoded, mut read) = (whole.encode(), WideBitmap::default());
            read.add(&encoded).unwrap();
            assert_eq!(read.0, whole.0);
            assert!((0..encoded.len().min(200)).all(|length| read.add(&encoded[..length]).is_err()));
        }
    }
}
