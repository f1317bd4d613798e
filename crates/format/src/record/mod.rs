//! Encodings of rows, keys and batches. Rows, keys and KV batches are Fluss's; the change batch is
//! ours. `docs/formats.md` has the layouts.

pub mod arrow;
mod change_batch;
mod condition;
mod cursor;
mod indexed_row;
mod key;
mod key_decode;
mod kv_batch;
pub mod log_batch;
mod outcomes;
mod packing;
mod row;
pub mod row_log_batch;
mod slots;
#[cfg(test)]
mod vectors_test;

pub use change_batch::{BatchHeader, ChangeBatch, ChangeBatchBuilder, ChangeRecord, Op};
pub use condition::{Comparison, Condition, Operator, Test};
pub use cursor::Cursor;
pub use key::{KeyEncoder, Spread, check_keys_belong, check_prefix_belongs, supports_prefix_lookup};
pub use key_decode::decode_key;
pub use kv_batch::{KvBatch, KvBatchBuilder, KvRecord, WriterSequence};
pub use outcomes::Verdict;
pub use packing::Packer;
pub use row::{Cells, decode_cell, decode_row, decode_stored_value, encode_cell, encode_row, join_cells, widen_row};

pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}
