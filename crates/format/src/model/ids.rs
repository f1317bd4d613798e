use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Error, Result, bail, limits};

pub type NodeId = u32;
pub type TableId = u64;
/// Zero stands for the single partition of an unpartitioned table.
pub type PartitionId = u64;
pub type Offset = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct BucketId {
    pub table: TableId,
    pub partition: PartitionId,
    pub bucket: u32,
}

impl fmt::Display for BucketId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.table, self.partition, self.bucket)
    }
}

impl From<BucketId> for String {
    fn from(id: BucketId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for BucketId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let parts: Vec<_> = text.split('-').collect();
        if let [table, partition, bucket] = parts[..]
            && let (Ok(table), Ok(partition), Ok(bucket)) = (table.parse(), partition.parse(), bucket.parse())
        {
            return Ok(Self { table, partition, bucket });
        }
        bail!(InvalidRequest, "{text:?} is not a bucket id")
    }
}

/// A table's name: `database.table`, or a bare name in the database `fluss`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TablePath {
    pub database: String,
    pub table: String,
}

impl TablePath {
    pub const DEFAULT_DATABASE: &str = "fluss";

    pub fn check_name(kind: &str, name: &str) -> Result<()> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
        if name.is_empty() || name.len() > limits::NAME_CHARS || !name.chars().all(allowed) || name.starts_with("__") {
            bail!(
                InvalidRequest,
                "{} is not a valid {kind} name: use 1 to {} letters, digits, _ or -, not starting with __",
                super::text::quote(name),
                limits::NAME_CHARS
            );
        }
        Ok(())
    }
}

impl FromStr for TablePath {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let (database, table) = name.split_once('.').unwrap_or((Self::DEFAULT_DATABASE, name));
        Self::check_name("database", database)?;
        Self::check_name("table", table)?;
        Ok(Self { database: database.into(), table: table.into() })
    }
}

impl fmt::Display for TablePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.database, self.table)
    }
}
