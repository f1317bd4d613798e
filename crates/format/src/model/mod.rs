//! The vocabulary of the product: ids, types, values, schemas, tables and errors.

mod admission;
mod alter;
mod archive;
mod auto_partition;
mod bucket_counts;
mod bucket_state;
mod data_type;
mod epochs;
mod errors;
mod format_level;
mod ids;
pub mod json;
mod lake_name;
mod lost;
mod options;
mod partition;
mod rights;
mod safeguard;
mod schema;
mod table;
pub mod text;
mod time_format;
mod time_zone;
mod type_syntax;
mod value;
mod write_checks;

pub use alter::{Edits, TableChange};
pub use archive::Archive;
pub use auto_partition::{AutoPartition, Departed, Ended, Ending, Expiry, HISTORICAL, Original};
pub use bucket_state::{BucketState, Lifecycle, ReplicaReport, ReplicaStatus, SnapshotRef, Stage};
pub use data_type::{DataType, Field, TypeKind};
pub use epochs::{BucketEpoch, CoordinatorEpoch, LeaderEpoch, SessionId, TieringEpoch};
pub use errors::{Error, ErrorCode, IoContext, Result};
pub use format_level::FormatLevel;
pub use ids::{BucketId, NodeId, Offset, PartitionId, TableId, TablePath};
pub use lake_name::LakeName;
pub use lost::{LostOffsets, Remains};
pub use options::{Aggregate, ArrowCompression, DeleteBehavior, MergeEngine, RowFormat, RowTtl, TableOptions, nearest};
pub use rights::{Account, Acl, Need, Operation, Resource, Rights};
pub use safeguard::Safeguard;
pub use schema::{Schema, finder, position};
pub use table::{History, Renamed, Table, TableDescriptor};
pub use value::Value;

pub use crate::{bail, error};

/// For sums with times in milliseconds.
pub fn millis(duration: std::time::Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}

/// The stated limits. A request past one is refused before it changes anything.
pub mod limits {
    pub const ROW_BYTES: usize = 16 << 20;
    pub const KEY_BYTES: usize = 64 << 10;
    pub const REQUEST_BYTES: usize = 100 << 20;
    pub const COLUMNS: usize = 4096;
    pub const TYPE_DEPTH: usize = 32;
    pub const NAME_CHARS: usize = 200;
    pub const BUCKETS_PER_PARTITION: u32 = 4096;
    pub const BUCKETS_PER_TABLE: usize = 32_768;
    /// Of the comments, options and custom properties of one table or database.
    pub const PROPERTY_BYTES: usize = 1 << 20;
    /// Of all tables' definitions. Every server holds them, and a new session gets them in one message.
    pub const CATALOGUE_BYTES: usize = 64 << 20;
}
