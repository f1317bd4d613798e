//! Logs in remote storage. `docs/formats.md` has the layout, and the core's `archive` the rules.
//!
//! An `object` is compressed blocks of batches and an index. A bucket's own are `segments`. `bundles` have the newest
//! changes of all of a server's buckets, and are read only by a `recovery`, which turns them into segments.

mod allowance;
pub mod bundles;
mod copy;
mod object;
mod reader;
mod recovery;
mod runs;
pub mod segments;
mod spares;
mod uploader;

pub use copy::copy_log;
pub use reader::Reader;
pub use recovery::{Recovered, recover};
pub use uploader::{Source, Uploader};
