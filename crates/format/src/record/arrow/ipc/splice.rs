//! Builds a message from the columns of others. `arrow-ipc` can neither take buffers that are compressed
//! already, nor compress at a table's level.

use arrow_data::layout;
use arrow_ipc::{Buffer, FieldNode};
use arrow_schema::DataType as ArrowType;

use super::compression::Compressor;
use super::message::{ALIGNMENT, Message, write_message};
use super::{Compression, child_types};
use crate::model::{Field, Result};
use crate::record::arrow::types::arrow_type;

pub struct Splicer {
    row_count: usize,
    compressor: Compressor,
    nodes: Vec<FieldNode>,
    buffers: Vec<Buffer>,
    body: Vec<u8>,
}

impl Splicer {
    pub fn new(row_count: usize, compression: Compression) -> Self {
        let compressor = Compressor::new(compression);
        Self { row_count, compressor, nodes: Vec::new(), buffers: Vec::new(), body: Vec::new() }
    }

    /// Takes the next column off `source`, which is compressed like this message or not at all.
    pub fn take_column(&mut self, source: &mut Message, field: &Field) -> Result<()> {
        self.take_array(source, &arrow_type(&field.data_type.kind))
    }

    /// Takes every column of an uncompressed message.
    pub fn take_all(&mut self, message: &[u8]) -> Result<()> {
        let mut source = Message::parse_own(message)?;
        self.take(source.nodes_left(), source.buffers_left(), &mut source)
    }

    pub fn finish(self, out: &mut Vec<u8>) {
        write_message(out, self.row_count, self.compressor.compression, &self.nodes, &self.buffers, &self.body);
    }

    fn take_array(&mut self, source: &mut Message, arrow_type: &ArrowType) -> Result<()> {
        self.take(1, buffer_count(arrow_type), source)?;
        child_types(arrow_type).try_for_each(|child| self.take_array(source, child))
    }

    fn take(&mut self, node_count: usize, buffer_count: usize, source: &mut Message) -> Result<()> {
        for _ in 0..node_count {
            let node = source.take_node()?;
            self.nodes.push(FieldNode::new(node.length as i64, node.null_count as i64));
        }
        for _ in 0..buffer_count {
            let (stored, start) = (source.take_buffer()?, self.body.len());
            match source.compression {
                Compression::None => self.compressor.append(stored, &mut self.body)?,
                _ => self.body.extend_from_slice(stored),
            }
            self.buffers.push(Buffer::new(start as i64, (self.body.len() - start) as i64));
            self.body.resize(self.body.len().next_multiple_of(ALIGNMENT), 0);
        }
        Ok(())
    }
}

pub fn skip_column(source: &mut Message, field: &Field) -> Result<()> {
    skip_array(source, &arrow_type(&field.data_type.kind))
}

fn skip_array(source: &mut Message, arrow_type: &ArrowType) -> Result<()> {
    source.take_node()?;
    for _ in 0..buffer_count(arrow_type) {
        source.take_buffer()?;
    }
    child_types(arrow_type).try_for_each(|child| skip_array(source, child))
}

/// The first is that of the nulls.
fn buffer_count(arrow_type: &ArrowType) -> usize {
    1 + layout(arrow_type).buffers.len()
}
