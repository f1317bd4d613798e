//! An untrusted message to arrays. What passes is also safe for the clients' readers, which get
//! stored messages as they came.

use arrow_array::{RecordBatch, make_array};
use arrow_buffer::{BooleanBuffer, Buffer, MutableBuffer, NullBuffer};
use arrow_data::{ArrayData, BufferSpec, layout};
use arrow_schema::DataType as ArrowType;
use bytes::Bytes;

use super::child_types;
use super::compression::{Decompressor, Stored};
use super::message::{Message, Node};
use crate::model::{Field, Result, bail, limits};
use crate::record::arrow::{in_column, invalid, schema};

/// Covers the padding of a buffer, or the bookkeeping of an array and the longest name it can have.
const OVERHEAD_BYTES: usize = 1024;

/// An upper bound on what [`decode_payload`] allocates, found without decompressing anything.
pub fn decoded_bytes(payload: &[u8]) -> Result<usize> {
    let mut message = Message::parse(payload)?;
    let overhead_bytes = (1 + message.nodes_left() + message.buffers_left()) * OVERHEAD_BYTES;
    let (mut size_bytes, mut scratch_bytes) = (0, 0);
    while message.buffers_left() > 0 {
        let stored = Stored::parse(message.compression, message.take_buffer()?)?;
        size_bytes += stored.size_bytes();
        scratch_bytes = stored.scratch_bytes().max(scratch_bytes);
    }
    if size_bytes > limits::REQUEST_BYTES {
        bail!(TooLarge, "the batch takes {size_bytes} bytes once decompressed; the limit is 100 MiB");
    }
    Ok(size_bytes + scratch_bytes + overhead_bytes)
}

/// The columns of a bare message. They are valid Arrow; their values have not been looked at.
pub fn decode_payload(fields: &[Field], payload: &Bytes) -> Result<RecordBatch> {
    decoded_bytes(payload)?;
    let message = Message::parse(payload)?;
    let (schema, row_count) = (schema(fields), message.row_count);
    let mut decoder = Decoder { payload, message, decompressor: Decompressor::default() };
    let mut columns = Vec::with_capacity(fields.len());
    for (field, arrow_field) in fields.iter().zip(schema.fields()) {
        let array = decoder.take_array(arrow_field.data_type(), Some(row_count));
        columns.push(make_array(array.map_err(|e| in_column(e, field))?));
    }
    decoder.message.finish()?;
    RecordBatch::try_new(schema, columns).map_err(invalid)
}

struct Decoder<'a> {
    payload: &'a Bytes,
    message: Message<'a>,
    decompressor: Decompressor,
}

impl Decoder<'_> {
    fn take_array(&mut self, arrow_type: &ArrowType, expected_length: Option<usize>) -> Result<ArrayData> {
        let node = self.message.take_node()?;
        if let Some(expected) = expected_length.filter(|expected| *expected != node.length) {
            bail!(InvalidRecord, "it has {} values for {expected} rows", node.length);
        }
        let mut array = ArrayData::builder(arrow_type.clone()).len(node.length).nulls(self.take_nulls(node)?);
        for spec in layout(arrow_type).buffers {
            let item_bytes = if let BufferSpec::FixedWidth { alignment, .. } = spec { alignment } else { 1 };
            array = array.add_buffer(self.take_buffer(item_bytes)?);
        }
        let child_length = matches!(arrow_type, ArrowType::Struct(_)).then_some(node.length);
        for child_type in child_types(arrow_type) {
            array = array.add_child_data(self.take_array(child_type, child_length)?);
        }
        array.build().map_err(invalid)
    }

    /// Rust's reader trusts the null count and Java's the bits, so the two must agree.
    fn take_nulls(&mut self, Node { length, null_count }: Node) -> Result<Option<NullBuffer>> {
        let bits = self.take_buffer(1)?;
        if bits.is_empty() && null_count == 0 {
            return Ok(None);
        }
        let nulls = (bits.len() * 8 >= length).then(|| NullBuffer::new(BooleanBuffer::new(bits, 0, length)));
        if nulls.as_ref().is_none_or(|nulls| nulls.null_count() != null_count) {
            bail!(InvalidRecord, "its validity bits do not show {null_count} nulls in {length} values");
        }
        Ok(nulls)
    }

    /// Arrow panics on a buffer that is not whole, aligned items.
    fn take_buffer(&mut self, item_bytes: usize) -> Result<Buffer> {
        let stored = Stored::parse(self.message.compression, self.message.take_buffer()?)?;
        if !stored.size_bytes().is_multiple_of(item_bytes) {
            bail!(InvalidRecord, "a buffer of {} bytes cannot hold items of {item_bytes}", stored.size_bytes());
        }
        if let Stored::Plain(bytes @ [_, ..]) = stored
            && bytes.as_ptr().addr().is_multiple_of(item_bytes)
        {
            return Ok(self.payload.slice_ref(bytes).into());
        }
        let mut buffer = MutableBuffer::from_len_zeroed(stored.size_bytes());
        self.decompressor.fill(&stored, &mut buffer)?;
        Ok(buffer.into())
    }
}
