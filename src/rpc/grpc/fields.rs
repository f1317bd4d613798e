//! Estimates what a protobuf message will take once decoded, from its bytes as they arrive. Two bytes on the wire
//! can be a hundred in memory.

/// For an entry of the message itself, such as a bucket, with the work that it starts.
const OUTER_FIELD_BYTES: usize = 256;
/// For an entry of one of those, such as a key.
const INNER_FIELD_BYTES: usize = 64;

/// It looks one level into every field that has a length. One that is no message is merely overestimated.
#[derive(Default)]
pub struct Fields {
    pub decoded_bytes: usize,
    next: Next,
    number: u64,
    shift: u32,
    skip_bytes: u64,
    /// What is left of the outer field, while inside one.
    inside_bytes: u64,
}

#[derive(Clone, Copy, Default)]
enum Next {
    #[default]
    Key,
    Varint,
    Length,
}

impl Fields {
    pub fn advance(&mut self, mut chunk: &[u8]) {
        while let Some(&byte) = chunk.first() {
            let was_inside = self.inside_bytes > 0;
            let reach = if was_inside { self.inside_bytes.min(chunk.len() as u64) } else { chunk.len() as u64 };
            let taken = self.skip_bytes.clamp(1, reach);
            chunk = &chunk[taken as usize..];
            self.inside_bytes = self.inside_bytes.saturating_sub(taken);
            match self.skip_bytes {
                0 => self.take_byte(byte, was_inside),
                _ => self.skip_bytes -= taken,
            }
            if was_inside && self.inside_bytes == 0 {
                *self = Self { decoded_bytes: self.decoded_bytes, ..Self::default() };
            }
        }
    }

    fn take_byte(&mut self, byte: u8, is_inside: bool) {
        self.number |= u64::from(byte & 0x7f).checked_shl(self.shift).unwrap_or(0);
        self.shift += 7;
        if byte >= 0x80 {
            return;
        }
        let number = std::mem::take(&mut self.number);
        self.shift = 0;
        match (std::mem::take(&mut self.next), number & 7) {
            (Next::Key, 0) => self.next = Next::Varint,
            (Next::Key, 1) => self.skip_bytes = 8,
            (Next::Key, 2) => self.next = Next::Length,
            (Next::Key, 5) => self.skip_bytes = 4,
            (Next::Key | Next::Varint, _) => {}
            (Next::Length, _) if is_inside => {
                self.decoded_bytes += INNER_FIELD_BYTES;
                self.skip_bytes = number;
            }
            (Next::Length, _) => {
                self.decoded_bytes += OUTER_FIELD_BYTES;
                self.inside_bytes = number;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::proto::{BucketLookupRequest, bucket_lookup_request::Bucket};

    #[test]
    fn buckets_and_keys_are_counted_however_the_bytes_are_cut() {
        let keys = Vec::from_iter((0..300).map(|size| vec![0x12; size].into()));
        let buckets = vec![Bucket { keys, ..Default::default() }, Bucket::default()];
        let encoded = BucketLookupRequest { buckets, forward: true }.encode_to_vec();
        for size in [1, 7, encoded.len()] {
            let mut fields = Fields::default();
            encoded.chunks(size).for_each(|chunk| fields.advance(chunk));
            assert_eq!(fields.decoded_bytes, 2 * OUTER_FIELD_BYTES + 300 * INNER_FIELD_BYTES);
        }
    }
}
