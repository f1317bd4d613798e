//! Builds a message column by column: from arrays, from another message, or from nulls.

use arrow_array::Array;
use arrow_data::{ArrayData, BufferSpec, layout};
use arrow_ipc::{Buffer, FieldNode};
use arrow_schema::DataType as ArrowType;

use super::compression::Compressor;
use super::message::{ALIGNMENT, Message, Node, write_message};
use super::{Compression, child_types};
use crate::model::{Field, Result};
use crate::record::arrow::NullBudget;
use crate::record::arrow::types::arrow_type;

pub struct Encoder {
    row_count: usize,
    compressor: Compressor,
    null_budget: NullBudget,
    nodes: Vec<FieldNode>,
    buffers: Vec<Buffer>,
    body: Vec<u8>,
}

impl Encoder {
    pub fn new(row_count: usize, compression: Compression) -> Self {
        Self {
            row_count,
            compressor: Compressor::new(compression),
            null_budget: NullBudget::default(),
            nodes: Vec::new(),
            buffers: Vec::new(),
            body: Vec::new(),
        }
    }

    /// The column must not be a slice of a longer one.
    pub fn push_column(&mut self, column: &dyn Array) -> Result<()> {
        self.push_array(&column.to_data())
    }

    /// Takes the next column off `source` and, with `keep`, copies it without decompressing.
    pub fn move_column(&mut self, source: &mut Message, field: &Field, keep: bool) -> Result<()> {
        self.move_array(source, &arrow_type(&field.data_type.kind), keep)
    }

    pub fn push_null_column(&mut self, field: &Field) -> Result<()> {
        self.push_null_array(&arrow_type(&field.data_type.kind), self.row_count)
    }

    pub fn finish(self, out: &mut Vec<u8>) {
        write_message(out, self.row_count, self.compressor.compression, &self.nodes, &self.buffers, &self.body);
    }

    fn push_array(&mut self, array: &ArrayData) -> Result<()> {
        self.push_node(Node { length: array.len(), null_count: array.null_count() });
        match array.nulls() {
            Some(nulls) => self.push_buffer(nulls.validity())?,
            // Arrow lets these bits be left out, but Fluss's own writers never do.
            None => self.push_buffer(&vec![0xff; array.len().div_ceil(8)])?,
        }
        array.buffers().iter().try_for_each(|buffer| self.push_buffer(buffer))?;
        array.child_data().iter().try_for_each(|child| self.push_array(child))
    }

    fn move_array(&mut self, source: &mut Message, arrow_type: &ArrowType, keep: bool) -> Result<()> {
        let node = source.take_node()?;
        if keep {
            self.push_node(node);
        }
        let buffer_count = 1 + layout(arrow_type).buffers.len();
        for _ in 0..buffer_count {
            let (stored, start) = (source.take_buffer()?, self.body.len());
            if keep {
                self.body.extend_from_slice(stored);
                self.end_buffer(start);
            }
        }
        child_types(arrow_type).try_for_each(|child| self.move_array(source, child, keep))
    }

    fn push_null_array(&mut self, arrow_type: &ArrowType, length: usize) -> Result<()> {
        use ArrowType as A;
        self.push_node(Node { length, null_count: length });
        let has_offsets = matches!(arrow_type, A::Utf8 | A::Binary | A::List(_) | A::Map(..));
        for spec in [BufferSpec::BitMap].into_iter().chain(layout(arrow_type).buffers) {
            let size_bytes = match spec {
                BufferSpec::BitMap => length.div_ceil(8),
                BufferSpec::FixedWidth { byte_width, .. } => (length + usize::from(has_offsets)) * byte_width,
                BufferSpec::VariableWidth | BufferSpec::AlwaysNull => 0,
            };
            self.null_budget.spend(size_bytes)?;
            self.push_buffer(&vec![0; size_bytes])?;
        }
        let child_length = if has_offsets { 0 } else { length };
        child_types(arrow_type).try_for_each(|child| self.push_null_array(child, child_length))
    }

    fn push_node(&mut self, node: Node) {
        self.nodes.push(FieldNode::new(node.length as i64, node.null_count as i64));
    }

    fn push_buffer(&mut self, bytes: &[u8]) -> Result<()> {
        let start = self.body.len();
        self.compressor.append(bytes, &mut self.body)?;
        self.end_buffer(start);
        Ok(())
    }

    fn end_buffer(&mut self, start: usize) {
        self.buffers.push(Buffer::new(start as i64, (self.body.len() - start) as i64));
        self.body.resize(self.body.len().next_multiple_of(ALIGNMENT), 0);
    }
}
