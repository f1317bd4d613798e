//! The Arrow IPC message that a log batch carries: one record batch, with no schema.
//!
//! The buffers are read here and not by `arrow-ipc`, which panics on some malformed messages and
//! allocates whatever a compressed buffer asks for.

mod compression;
mod decode;
mod encode;
mod message;
mod splice;

use arrow_schema::DataType as ArrowType;
pub use compression::Compression;
pub use decode::{decode_payload, decoded_bytes};
pub use encode::{encode, null_columns};
pub use message::Message;
pub use splice::{Splicer, skip_column};

/// A message lists its arrays depth first, in this order.
fn child_types(arrow_type: &ArrowType) -> impl Iterator<Item = &ArrowType> {
    let children = match arrow_type {
        ArrowType::List(child) | ArrowType::Map(child, _) => std::slice::from_ref(child),
        ArrowType::Struct(fields) => &fields[..],
        _ => &[],
    };
    children.iter().map(|child| child.data_type())
}
