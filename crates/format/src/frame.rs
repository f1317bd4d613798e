//! Fluss's frames: a big-endian length, a short header and a protobuf message.

use bytes::{Buf, Bytes};
use prost::encoding::decode_varint;

use crate::model::{Result, bail, limits};

const HEADER_BYTES: usize = 8;
/// An empty field takes two bytes on the wire and up to a hundred decoded.
const FIELDS_MAX: usize = 1 << 20;
const ENTRIES_MAX: usize = limits::BUCKETS_PER_TABLE + 16;
/// Of the deepest message that we decode.
const DEPTH: usize = 4;

pub struct Request {
    pub key: i16,
    pub version: i16,
    pub id: i32,
    pub body: Bytes,
    /// At least the number of fields in the body, at all depths.
    pub fields: usize,
    /// Those at the top, each of which may name a bucket or a partition.
    pub entries: usize,
}

pub fn announced_bytes(prefix: [u8; 4], limit: usize) -> Result<usize> {
    match usize::try_from(i32::from_be_bytes(prefix)) {
        Ok(size_bytes) if size_bytes > limit => {
            bail!(TooLarge, "a frame announces {size_bytes} bytes; the limit is {limit}")
        }
        Ok(size_bytes @ HEADER_BYTES..) => Ok(size_bytes),
        _ => bail!(InvalidRequest, "a frame is too short for its header; this port speaks Fluss's protocol"),
    }
}

pub fn parse_request(mut frame: Bytes) -> Result<Request> {
    if frame.len() < HEADER_BYTES {
        bail!(InvalidRequest, "a frame is too short for its header");
    }
    let (key, version, id, mut fields) = (frame.get_i16(), frame.get_i16(), frame.get_i32(), 0);
    count_fields(&frame, DEPTH, &mut fields);
    if fields > FIELDS_MAX {
        bail!(TooLarge, "a request has more than {FIELDS_MAX} fields");
    }
    let mut entries = 0;
    count_fields(&frame, 1, &mut entries);
    if entries > ENTRIES_MAX {
        bail!(TooLarge, "a request names more than {} buckets or partitions", limits::BUCKETS_PER_TABLE);
    }
    Ok(Request { key, version, id, body: frame, fields, entries })
}

/// Knows no schema, so it looks into whatever could be a message. It stops only where a decoder would.
fn count_fields(mut rest: &[u8], depth: usize, count: &mut usize) -> Option<()> {
    while *count <= FIELDS_MAX {
        let tag = decode_varint(&mut rest).ok().filter(|tag| tag >> 3 != 0)?;
        *count += 1;
        match tag & 7 {
            0 => _ = decode_varint(&mut rest).ok()?,
            1 => rest = rest.get(8..)?,
            2 => {
                let length = decode_varint(&mut rest).ok()?.try_into().ok()?;
                let inner = rest.split_off(..length)?;
                if depth > 1 {
                    count_fields(inner, depth - 1, count);
                }
            }
            3 | 4 => {}
            5 => rest = rest.get(4..)?,
            _ => break,
        }
    }
    None
}

#[derive(Clone, Copy)]
pub enum Reply {
    Success(i32),
    Failure(i32),
    /// The connection is closed after it.
    Fatal,
}

impl Reply {
    /// `write` appends `size_bytes`.
    pub fn frame(self, size_bytes: usize, write: impl FnOnce(&mut Vec<u8>)) -> Bytes {
        let (kind, id) = match self {
            Self::Success(id) => (0, Some(id)),
            Self::Failure(id) => (1, Some(id)),
            Self::Fatal => (2, None),
        };
        let mut frame = Vec::with_capacity(9 + size_bytes);
        frame.extend([0, 0, 0, 0, kind]);
        frame.extend(id.into_iter().flat_map(i32::to_be_bytes));
        write(&mut frame);
        let length = (frame.len() - 4) as u32;
        frame[..4].copy_from_slice(&length.to_be_bytes());
        frame.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_that_cannot_be_right_are_refused() {
        let sizes = [-1, 0, 7, 8, 100, 101, i32::MAX].map(|size: i32| announced_bytes(size.to_be_bytes(), 100).ok());
        assert_eq!(sizes, [None, None, None, Some(8), Some(100), None, None]);
    }

    #[test]
    fn a_flood_of_empty_fields_is_refused_before_it_is_decoded() {
        let request = |fields: usize| {
            let (inner, mut frame) = ([0x1a, 0].repeat(fields), vec![3, 249, 0, 1, 0, 0, 0, 7, 0x12]);
            prost::encoding::encode_varint(inner.len() as u64, &mut frame);
            parse_request([frame, inner].concat().into())
        };
        let small = request(3).unwrap();
        assert_eq!((small.key, small.version, small.id, small.fields), (1017, 1, 7, 4));
        assert!(request(FIELDS_MAX).is_err());
    }
}
