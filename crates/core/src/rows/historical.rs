//! The local form of the historical partition. A key starts with its original partition's name. A
//! value ends with its log offset, and a tombstone is that offset alone, so either can be removed
//! once the lake has caught up with it.

use crate::model::Offset;

const TAG_BYTES: usize = size_of::<Offset>();

/// Replaces `out` with the name's length, the name and the key.
pub fn key(partition: &str, key: &[u8], out: &mut Vec<u8>) {
    out.clear();
    out.extend((partition.len() as u32).to_be_bytes());
    out.extend_from_slice(partition.as_bytes());
    out.extend_from_slice(key);
}

/// The original partition and the key.
pub fn split_key(key: &[u8]) -> Option<(&str, &[u8])> {
    let (length, rest) = key.split_first_chunk()?;
    let (partition, key) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
    Some((str::from_utf8(partition).ok()?, key))
}

/// The schema id and the row, or `None` for a tombstone.
pub fn value(tagged: &[u8]) -> Option<&[u8]> {
    tagged.split_last_chunk::<TAG_BYTES>().map(|(value, _)| value).filter(|value| !value.is_empty())
}

pub fn offset(tagged: &[u8]) -> Offset {
    tagged.last_chunk().map_or(0, |tag| Offset::from_le_bytes(*tag))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key_of(partition: &str, own: &[u8]) -> Vec<u8> {
        let mut out = Vec::new();
        key(partition, own, &mut out);
        out
    }

    #[test]
    fn keys_of_different_partitions_never_meet() {
        assert_eq!(key_of("2025", &[1, 2]), [0, 0, 0, 4, 0x32, 0x30, 0x32, 0x35, 1, 2]);
        assert_ne!(key_of("ab", b"c"), key_of("a", b"bc"));
        assert_eq!(split_key(&key_of("ab", b"c")), Some(("ab", &b"c"[..])));
    }
}
