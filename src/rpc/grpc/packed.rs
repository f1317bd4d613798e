//! Messages of `Tables` that stay encoded, since a decoded row takes hundreds of bytes however little it holds.
//!
//! Replies are framed here too. tonic would copy each into a buffer that lives, at its largest, as long as the stream.

use bytes::{Buf, Bytes};
use futures::{Stream, StreamExt, future, stream};
use http::{HeaderMap, HeaderValue, Response, header};
use http_body::Frame;
use http_body_util::StreamBody;
use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, encode_key, encode_varint, skip_field};
use tonic::body::Body;
use tonic::codec::{DecodeBuf, Decoder};
use tonic::{Status, Streaming};

use crate::model::{Error, Result, bail, error, limits};
use crate::runtime::Permit;

/// After converting so much, a request is charged, and lets others have its thread.
pub const TURN_BYTES: usize = 256 << 10;
/// Of a request without its rows.
const HEAD_BYTES_MAX: usize = 1 << 20;
/// Of the rows or keys in each request that has some.
const ROWS_TAG: u32 = 2;
/// Of the one, repeated field of each reply.
const ITEMS_TAG: u32 = 1;
const PREFIX_BYTES: usize = 5;
/// What a column or an element takes while its row is being converted.
const DECODED_FIELD_BYTES: usize = 64;
const DEPTH_MAX: usize = 100;

struct Undecoded;

impl Decoder for Undecoded {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, source: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(source.copy_to_bytes(source.remaining())))
    }
}

pub async fn receive(body: Body) -> Result<Bytes, Status> {
    let mut messages = Streaming::new_request(Undecoded, body, None, Some(limits::REQUEST_BYTES));
    let request = messages.message().await?.ok_or_else(|| error!(InvalidRequest, "the call has no request"))?;
    // A caller whose stream is reset before its end takes that for a failure.
    match messages.message().await? {
        None => Ok(request),
        Some(_) => Err(error!(InvalidRequest, "the call takes only one request").into()),
    }
}

fn malformed(cause: prost::DecodeError) -> Error {
    error!(InvalidRequest, "the request is malformed: {cause}")
}

pub fn decode<M: Message + Default>(encoded: &[u8]) -> Result<M> {
    M::decode(encoded).map_err(malformed)
}

/// For a request that has no rows, but may have values, which take far more once decoded.
pub fn decode_small<M: Message + Default>(encoded: &[u8]) -> Result<M> {
    check_head(encoded.len()).and_then(|()| decode(encoded))
}

fn check_head(size_bytes: usize) -> Result<()> {
    if size_bytes > HEAD_BYTES_MAX {
        bail!(TooLarge, "apart from its rows, a request takes at most 1 MiB");
    }
    Ok(())
}

struct Field<'a> {
    tag: u32,
    /// Of a field that has a length.
    contents: Option<&'a [u8]>,
    whole: &'a [u8],
}

fn fields(mut rest: &[u8]) -> impl Iterator<Item = Result<Field<'_>>> {
    std::iter::from_fn(move || {
        let start = std::mem::take(&mut rest);
        let mut after = Some(start).filter(|start| !start.is_empty())?;
        let mut read = || {
            let (tag, wire_type) = decode_key(&mut after)?;
            let mut value = after;
            skip_field(wire_type, tag, &mut after, DecodeContext::default())?;
            let length = (wire_type == WireType::LengthDelimited).then(|| decode_varint(&mut value)).transpose()?;
            let (contents, whole) =
                (length.map(|length| &value[..length as usize]), &start[..start.len() - after.len()]);
            Ok(Field { tag, contents, whole })
        };
        let field = read().map_err(malformed);
        rest = if field.is_ok() { after } else { &[] };
        Some(field)
    })
}

/// The request without its rows.
pub fn head<M: Message + Default>(request: &[u8]) -> Result<M> {
    let (mut head, mut size_bytes) = (M::default(), 0);
    for field in fields(request) {
        match field? {
            Field { tag: ROWS_TAG, contents: Some(_), .. } => {}
            Field { whole, .. } => {
                size_bytes += whole.len();
                check_head(size_bytes)?;
                head.merge(whole).map_err(malformed)?
            }
        }
    }
    Ok(head)
}

/// The encoded rows of a request that [`head`] has taken.
pub fn rows(request: &[u8]) -> impl Iterator<Item = &[u8]> {
    fields(request).flatten().filter(|field| field.tag == ROWS_TAG).filter_map(|field| field.contents)
}

/// The messages that a row is made of.
#[derive(Clone, Copy)]
pub enum Part {
    Mutation,
    Comparison,
    Row,
    Column,
    Value,
    Array,
    Map,
    MapEntry,
}

/// About what decoding it takes.
fn decoded_bytes(encoded: &[u8], part: Part) -> Result<usize> {
    Ok(2 * encoded.len() + count_fields(encoded, part, 0)? * DECODED_FIELD_BYTES)
}

/// A large one is charged first, on top of the `held_bytes` of its request.
pub async fn decode_part<M: Message + Default>(
    encoded: &[u8],
    part: Part,
    held_bytes: usize,
    permit: &mut Permit,
) -> Result<M> {
    if encoded.len() > TURN_BYTES / 4 {
        permit.cover(held_bytes + decoded_bytes(encoded, part)?).await?;
    }
    decode(encoded)
}

fn count_fields(encoded: &[u8], part: Part, depth: usize) -> Result<usize> {
    if depth > DEPTH_MAX {
        bail!(InvalidRecord, "the value is nested too deeply");
    }
    let within = |Field { tag, contents, .. }: Field| {
        let inner = match (part, tag) {
            (Part::Mutation, 1) => Part::Row,
            (Part::Mutation, 5) => Part::Comparison,
            (Part::Row, 1) => Part::Column,
            (Part::Comparison, 3) | (Part::Column, 2) | (Part::Array, 1) | (Part::MapEntry, 1 | 2) => Part::Value,
            (Part::Value, 11) => Part::Array,
            (Part::Value, 12) => Part::Map,
            (Part::Value, 13) => Part::Row,
            (Part::Map, 1) => Part::MapEntry,
            _ => return Ok(0),
        };
        Ok(1 + count_fields(contents.unwrap_or_default(), inner, depth + 1)?)
    };
    fields(encoded).map(|field| within(field?)).sum()
}

/// A reply message, encoded item by item, behind gRPC's prefix.
#[derive(Default)]
pub struct Reply {
    bytes: Vec<u8>,
}

impl Reply {
    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    fn begin_message(&mut self) {
        self.bytes.resize(self.bytes.len().max(PREFIX_BYTES), 0);
    }

    fn begin_item(&mut self, size_bytes: usize) {
        self.begin_message();
        encode_key(ITEMS_TAG, WireType::LengthDelimited, &mut self.bytes);
        encode_varint(size_bytes as u64, &mut self.bytes);
    }

    pub fn push(&mut self, item: &impl Message) {
        self.begin_item(item.encoded_len());
        item.encode_raw(&mut self.bytes);
    }

    /// Adds the other fields of the message being written, from one that has only those.
    pub fn push_rest(&mut self, rest: &impl Message) {
        self.begin_message();
        rest.encode_raw(&mut self.bytes);
    }

    /// An item that is itself a list, with the fields of the one message in `list`. The longer of the two stays where it
    /// is, since only one copy has been charged.
    pub fn push_list(&mut self, mut list: Self) {
        list.begin_message();
        self.begin_item(list.bytes.len() - PREFIX_BYTES);
        if self.bytes.len() < list.bytes.len() {
            list.bytes.splice(..PREFIX_BYTES, std::mem::take(&mut self.bytes));
            *self = list;
        } else {
            self.bytes.extend_from_slice(&list.bytes[PREFIX_BYTES..]);
        }
    }

    /// Says whether it did, which is unless the item would take a message that has others past `max_bytes`.
    pub fn push_within(&mut self, item: &impl Message, max_bytes: usize) -> bool {
        let fits = self.bytes.is_empty() || self.bytes.len() + item.encoded_len() <= max_bytes;
        if fits {
            self.push(item);
        }
        fits
    }

    pub fn finish(mut self) -> Bytes {
        self.begin_message();
        let size_bytes = (self.bytes.len() - PREFIX_BYTES) as u32;
        self.bytes[1..PREFIX_BYTES].copy_from_slice(&size_bytes.to_be_bytes());
        self.bytes.into()
    }
}

pub fn framed(message: &impl Message) -> Bytes {
    [&[0][..], &(message.encoded_len() as u32).to_be_bytes(), &message.encode_to_vec()].concat().into()
}

pub fn reply(framed: Bytes) -> Response<Body> {
    reply_in_pieces(stream::iter([Ok(framed)]))
}

/// It ends at the first error, which becomes its status.
pub fn reply_in_pieces(pieces: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Response<Body> {
    let outcomes =
        pieces.map(|piece| piece.map_err(Status::from)).chain(stream::once(future::ready(Err(Status::ok("")))));
    let frames = stream::unfold(Some(outcomes.boxed()), |outcomes| async {
        let mut outcomes = outcomes?;
        Some(match outcomes.next().await? {
            Ok(piece) => (Ok::<_, Status>(Frame::data(piece)), Some(outcomes)),
            Err(status) => {
                let mut trailers = HeaderMap::new();
                (status.add_header(&mut trailers).map(|()| Frame::trailers(trailers)), None)
            }
        })
    });
    let mut response = Response::new(Body::new(StreamBody::new(frames)));
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::{self, value::Kind};

    fn row(kind: Kind) -> proto::Row {
        proto::Row { values: [("a".into(), proto::Value { kind: Some(kind) })].into() }
    }

    #[test]
    fn a_request_comes_apart_into_its_head_and_its_rows() {
        let (rows, writer) =
            (vec![row(Kind::IntValue(1)), proto::Row::default()], Some(proto::Writer { id: 7, sequence: 2 }));
        let request = proto::UpsertRequest { table: "t".into(), rows, partial: true, writer };
        let encoded = request.encode_to_vec();
        let rows = super::rows(&encoded).map(|row| decode(row).unwrap()).collect();
        assert_eq!(proto::UpsertRequest { rows, ..head(&encoded).unwrap() }, request);
        assert!(head::<proto::UpsertRequest>(&encoded[..8]).is_err());
    }

    #[test]
    fn a_long_list_joins_its_reply_without_a_second_copy() {
        let lists = [1, 0, 1000, 2].map(|count| vec![row(Kind::IntValue(7)); count]);
        let mut reply = Reply::default();
        for rows in &lists {
            let mut list = Reply { bytes: Vec::with_capacity(1 << 20) };
            rows.iter().for_each(|row| list.push(row));
            let place = list.bytes.as_ptr();
            reply.push_list(list);
            assert!(rows.len() < 1000 || reply.bytes.as_ptr() == place);
        }
        let results = lists.map(|rows| proto::prefix_lookup_response::Result { rows, ..Default::default() });
        assert_eq!(reply.finish(), framed(&proto::PrefixLookupResponse { results: results.into() }));
    }

    #[test]
    fn a_row_of_many_small_elements_is_known_to_be_large_before_it_is_decoded() {
        let items = vec![proto::Value { kind: Some(Kind::BoolValue(true)) }; 1000];
        let nested = row(Kind::RowValue(row(Kind::ArrayValue(proto::value::Array { items }))));
        assert!(decoded_bytes(&nested.encode_to_vec(), Part::Row).unwrap() > 1000 * size_of::<proto::Value>());
        assert!(
            decoded_bytes(&row(Kind::BytesValue(vec![10; 4000].into())).encode_to_vec(), Part::Row).unwrap() < 9000
        );
    }
}
