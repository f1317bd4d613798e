//! A change batch as it is stored and replicated, where compressing it pays. The packed form has the batch's header
//! with a kind, a length and a checksum of its own, then the batch's length, and then the rest of it under zstd.

use std::cell::RefCell;

use bytes::Bytes;
use zstd::bulk::{Compressor, Decompressor};

use super::change_batch::{BatchHeader, ChangeBatch, KEYED_CHANGES, KIND_AT, PACKED_CHANGES, seal};
use crate::model::{Result, bail};

/// Smaller ones have too little to gain, and larger ones would hold their thread up.
const PACKED_SIZES: std::ops::RangeInclusive<usize> = 1 << 10..=8 << 20;
const LEVEL: i32 = 1;
pub(super) const HEAD_BYTES: usize = BatchHeader::BYTES + 4;
/// The most batches that are passed over after one that did not shrink.
const PAUSE_MAX: u32 = 64;

thread_local! {
    static COMPRESSOR: RefCell<Compressor<'static>> = Compressor::new(LEVEL).expect("zstd has this level").into();
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

/// Packs the batches of one bucket, and tries less and less often while they do not shrink.
#[derive(Default)]
pub struct Packer {
    pause: u32,
    passed: u32,
}

impl Packer {
    pub fn pack(&mut self, batch: &mut ChangeBatch) {
        if batch.bytes[KIND_AT] != KEYED_CHANGES || !PACKED_SIZES.contains(&batch.bytes.len()) {
            return;
        }
        if self.passed < self.pause {
            self.passed += 1;
            return;
        }
        batch.packed = pack(&batch.bytes);
        self.passed = 0;
        self.pause = if batch.packed.is_some() { 0 } else { (2 * self.pause).clamp(1, PAUSE_MAX) };
    }
}

/// `None` unless it saves a quarter.
fn pack(plain: &[u8]) -> Option<Bytes> {
    let (header, rest) = plain.split_at(BatchHeader::BYTES);
    let squeezed = COMPRESSOR.with_borrow_mut(|compressor| compressor.compress(rest)).ok()?;
    (HEAD_BYTES + squeezed.len() <= plain.len() / 4 * 3).then(|| {
        let mut packed = [header, &(plain.len() as u32).to_le_bytes(), &squeezed].concat();
        packed[KIND_AT] = PACKED_CHANGES;
        seal(&mut packed);
        packed.into()
    })
}

/// `None` unless `stored` begins with a packed batch.
pub(super) fn unpacked_bytes(stored: &[u8]) -> Option<usize> {
    let head = stored.first_chunk::<HEAD_BYTES>().filter(|head| head[KIND_AT] == PACKED_CHANGES)?;
    Some(u32::from_le_bytes(*head.last_chunk()?) as usize).filter(|size_bytes| PACKED_SIZES.contains(size_bytes))
}

pub(super) fn unpack(packed: &[u8]) -> Result<Bytes> {
    let Some(size_bytes) = unpacked_bytes(packed) else {
        bail!(Damaged, "a packed batch has an impossible length");
    };
    let mut plain = vec![0; size_bytes];
    let (header, rest) = plain.split_at_mut(BatchHeader::BYTES);
    header.copy_from_slice(&packed[..BatchHeader::BYTES]);
    let unpacked = DECOMPRESSOR.with_borrow_mut(|zstd| zstd.decompress_to_buffer(&packed[HEAD_BYTES..], rest));
    if unpacked.ok() != Some(rest.len()) {
        bail!(Damaged, "a packed batch cannot be unpacked");
    }
    plain[KIND_AT] = KEYED_CHANGES;
    seal(&mut plain);
    Ok(plain.into())
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;
    use crate::model::{ErrorCode, Original};
    use crate::record::{ChangeBatchBuilder, Op, WriterSequence};

    fn batch(row: &[u8]) -> ChangeBatch {
        let mut builder = ChangeBatchBuilder::for_original(&Original { id: 3, name: "2013".repeat(50) }, 0);
        builder.push(Op::Insert, b"key", row);
        builder.finish(1, 7, Default::default(), 9, Some(WriterSequence { id: 7, sequence: 1, digest: Some(5) }))
    }

    #[test]
    fn a_packed_batch_reads_as_it_was_and_any_damage_is_refused() {
        let mut built = batch(&[7; 5000]);
        Packer::default().pack(&mut built);
        let stored = built.stored().clone();
        assert!(stored.len() < 200 && ChangeBatch::size_in_memory(&stored) == built.bytes.len());
        let read = ChangeBatch::take(&mut stored.clone()).unwrap();
        assert_eq!((read.header, &read.bytes, read.stored()), (built.header, &built.bytes, &stored));

        for place in 0..stored.len() {
            let mut damaged = stored.to_vec();
            damaged[place] ^= 0x40;
            assert_eq!(ChangeBatch::take(&mut damaged.clone().into()).unwrap_err().code, ErrorCode::Damaged);
            // With a checksum that fits, a wrong length must not be believed.
            seal(&mut damaged);
            let is_length = (BatchHeader::BYTES..HEAD_BYTES).contains(&place);
            assert!(ChangeBatch::take(&mut damaged.into()).is_err() || !is_length);
        }
    }

    #[test]
    fn batches_that_do_not_shrink_stay_plain_and_are_seldom_tried() {
        let (mut packer, mut noise) = (Packer::default(), [0; 5000]);
        StdRng::seed_from_u64(1).fill(&mut noise);
        let mut is_packed = |row: &[u8]| {
            let mut batch = batch(row);
            packer.pack(&mut batch);
            batch.packed.is_some()
        };
        assert!(!is_packed(&[7; 100]) && is_packed(&[7; 5000]));
        assert!((0..200).all(|_| !is_packed(&noise)));
        let passed = (0..200).take_while(|_| !is_packed(&[7; 5000])).count();
        assert!((1..=PAUSE_MAX as usize).contains(&passed) && is_packed(&[7; 5000]));
    }
}
