//! The framing and metadata of a message: a marker, the metadata's size, the metadata, the body.

use arrow_ipc::{
    BodyCompression, BodyCompressionArgs, BodyCompressionMethod, Buffer, CompressionType, FieldNode, MessageArgs,
    MessageHeader, MetadataVersion, RecordBatch, RecordBatchArgs, root_as_message_with_opts,
};
use flatbuffers::{FlatBufferBuilder, VectorIter, VerifierOptions};

use super::Compression;
use crate::model::{Result, bail, error, limits};
use crate::record::cursor::Cursor;

const MARKER: [u8; 4] = [0xff; 4];
pub(super) const ALIGNMENT: usize = 8;

/// The shape of one array.
#[derive(Clone, Copy)]
pub struct Node {
    pub length: usize,
    pub null_count: usize,
}

/// A message whose numbers are in range and whose buffers lie in order within its body. Its nodes
/// and buffers are taken off one at a time.
pub struct Message<'a> {
    pub row_count: usize,
    pub compression: Compression,
    nodes: VectorIter<'a, FieldNode>,
    buffers: VectorIter<'a, Buffer>,
    body: &'a [u8],
}

impl<'a> Message<'a> {
    pub fn parse(payload: &'a [u8]) -> Result<Self> {
        let message = Self::parse_own(payload)?;
        check_nodes(message.nodes.clone())?;
        Ok(message)
    }

    /// A message that this process has encoded is not held to the limits of a request.
    pub(super) fn parse_own(payload: &'a [u8]) -> Result<Self> {
        let mut cursor = Cursor::new(payload);
        if cursor.array()? != MARKER {
            bail!(InvalidRecord, "the records are not an Arrow message");
        }
        let metadata_bytes = cursor.u32()? as usize;
        let (metadata, body) = (cursor.take(metadata_bytes)?, cursor.rest);
        if !metadata_bytes.is_multiple_of(ALIGNMENT) || !body.len().is_multiple_of(ALIGNMENT) {
            bail!(InvalidRecord, "the Arrow message is not padded to {ALIGNMENT} bytes");
        }
        let batch = read_metadata(metadata, body.len())?;
        let (Some(nodes), Some(buffers)) = (batch.nodes(), batch.buffers()) else {
            bail!(InvalidRecord, "the Arrow message lists no columns");
        };
        check_buffers(buffers.iter(), body.len())?;
        let Ok(row_count) = batch.length().try_into() else {
            bail!(InvalidRecord, "the Arrow message announces {} rows", batch.length());
        };
        let compression = match batch.compression().map(|compression| (compression.codec(), compression.method())) {
            None => Compression::None,
            Some((CompressionType::LZ4_FRAME, BodyCompressionMethod::BUFFER)) => Compression::Lz4,
            Some((CompressionType::ZSTD, BodyCompressionMethod::BUFFER)) => {
                Compression::Zstd(zstd::DEFAULT_COMPRESSION_LEVEL)
            }
            Some(_) => bail!(InvalidRecord, "the Arrow message has an unknown compression"),
        };
        Ok(Self { row_count, compression, nodes: nodes.iter(), buffers: buffers.iter(), body })
    }

    pub(super) fn nodes_left(&self) -> usize {
        self.nodes.len()
    }

    pub(super) fn buffers_left(&self) -> usize {
        self.buffers.len()
    }

    pub(super) fn take_node(&mut self) -> Result<Node> {
        let node = self.nodes.next().ok_or_else(|| error!(InvalidRecord, "the Arrow message has too few columns"))?;
        Ok(Node { length: node.length() as usize, null_count: node.null_count() as usize })
    }

    pub(super) fn take_buffer(&mut self) -> Result<&'a [u8]> {
        let span = self.buffers.next().ok_or_else(|| error!(InvalidRecord, "the Arrow message has too few buffers"))?;
        Ok(&self.body[span.offset() as usize..][..span.length() as usize])
    }

    pub fn finish(self) -> Result<()> {
        if self.nodes_left() > 0 || self.buffers_left() > 0 {
            bail!(InvalidRecord, "the Arrow message has more columns or buffers than the schema");
        }
        Ok(())
    }
}

fn read_metadata(metadata: &[u8], body_bytes: usize) -> Result<RecordBatch<'_>> {
    // Tables may be shared, so that verifying a small message could otherwise take very long.
    let bounds = VerifierOptions { max_depth: 4, max_tables: 32, ..VerifierOptions::default() };
    let message = root_as_message_with_opts(&bounds, metadata)
        .map_err(|_| error!(InvalidRecord, "the metadata of the Arrow message is malformed"))?;
    if ![MetadataVersion::V4, MetadataVersion::V5].contains(&message.version()) {
        bail!(InvalidRecord, "the Arrow message has the unsupported version {:?}", message.version());
    }
    if message.bodyLength() != body_bytes as i64 {
        bail!(InvalidRecord, "the Arrow message announces {} bytes but has {body_bytes}", message.bodyLength());
    }
    message
        .header_as_record_batch()
        .filter(|batch| batch.variadicBufferCounts().is_none_or(|counts| counts.is_empty()))
        .ok_or_else(|| error!(InvalidRecord, "the Arrow message is not a record batch of Fluss's types"))
}

/// Each value counts as a byte, though it may take only a bit, which bounds the work of checking.
fn check_nodes(nodes: VectorIter<FieldNode>) -> Result<()> {
    let mut values = 0i64;
    for node in nodes {
        if !(0..=node.length()).contains(&node.null_count()) {
            bail!(InvalidRecord, "an Arrow array announces {} nulls in {} values", node.null_count(), node.length());
        }
        values = values.saturating_add(node.length());
    }
    if values > limits::REQUEST_BYTES as i64 {
        bail!(TooLarge, "the batch announces {values} values; the limit is {}", limits::REQUEST_BYTES);
    }
    Ok(())
}

/// If buffers could overlap, a projection could be far larger than its message.
fn check_buffers(buffers: VectorIter<Buffer>, body_bytes: usize) -> Result<()> {
    let mut free_from = 0;
    for buffer in buffers {
        let (start, end) = (buffer.offset(), buffer.offset().saturating_add(buffer.length()));
        if start < 0 || end < start || end > body_bytes as i64 || (start < free_from && start < end) {
            bail!(InvalidRecord, "the buffers of the Arrow message overlap or lie outside it");
        }
        free_from = free_from.max(end);
    }
    Ok(())
}

/// Appends a whole message. `buffers` says where each lies in `body`.
pub(super) fn write_message(
    out: &mut Vec<u8>,
    row_count: usize,
    compression: Compression,
    nodes: &[FieldNode],
    buffers: &[Buffer],
    body: &[u8],
) {
    let mut builder = FlatBufferBuilder::with_capacity(256 + size_of_val(nodes) + size_of_val(buffers));
    let codec = match compression {
        Compression::None => None,
        Compression::Lz4 => Some(CompressionType::LZ4_FRAME),
        Compression::Zstd(_) => Some(CompressionType::ZSTD),
    };
    let method = BodyCompressionMethod::BUFFER;
    let batch = RecordBatchArgs {
        length: row_count as i64,
        nodes: Some(builder.create_vector(nodes)),
        buffers: Some(builder.create_vector(buffers)),
        compression: codec.map(|codec| BodyCompression::create(&mut builder, &BodyCompressionArgs { codec, method })),
        variadicBufferCounts: None,
    };
    let message = MessageArgs {
        version: MetadataVersion::V5,
        header_type: MessageHeader::RecordBatch,
        header: Some(RecordBatch::create(&mut builder, &batch).as_union_value()),
        bodyLength: body.len() as i64,
        custom_metadata: None,
    };
    let root = arrow_ipc::Message::create(&mut builder, &message);
    builder.finish(root, None);
    let metadata = builder.finished_data();
    let padded_bytes = metadata.len().next_multiple_of(ALIGNMENT);
    out.extend(MARKER);
    out.extend((padded_bytes as u32).to_le_bytes());
    out.extend_from_slice(metadata);
    out.resize(out.len() + padded_bytes - metadata.len(), 0);
    out.extend_from_slice(body);
}
