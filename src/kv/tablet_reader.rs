//! Reads of a tablet from any thread, while its owner goes on writing. They may wait for the disk.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use rocksdb::ReadOptions;
use rocksdb::checkpoint::Checkpoint;
use tabletd_core::rows::{Permit, Values, historical};
use tabletd_core::{Fault, FaultKind};

use super::database::ROWS;
use super::faults::classify;
use super::instance::Instance;
use crate::model::{Offset, Result, error};

#[derive(Clone)]
pub struct TabletReader(pub(super) Arc<Instance>);

pub struct Page {
    pub values: Vec<Bytes>,
    /// Empty after the last page.
    pub resume_after: Bytes,
}

impl Page {
    pub fn size_bytes(&self) -> usize {
        self.values.iter().map(|value| value.len() + size_of::<Bytes>()).sum()
    }
}

impl TabletReader {
    /// The offset from which a crash would make this tablet replay.
    pub fn flushed_offset(&self) -> Result<Offset, Fault> {
        Ok(self.0.peek().map_or_else(Ok, |database| database.flushed())?.offset)
    }

    /// A read that is about to be queued waits for this first, and keeps what it gives until it has been charged.
    pub async fn ready(&self) -> Result<impl Send + use<>, Fault> {
        let awake = self.0.clone().woken().await?;
        Ok((awake, self.0.turn_to_read().await))
    }

    pub fn is_blank(&self) -> bool {
        self.0.is_blank()
    }

    pub fn start_flush(&self) -> Result<(), Fault> {
        self.0.peek().map_or(Ok(()), |database| database.start_flush())
    }

    /// The keys' values as of one moment. A missing row is empty.
    pub fn values(&self, keys: &[Bytes], limit_bytes: usize, permit: &mut impl Permit) -> Result<Vec<Bytes>, Fault> {
        let database = self.0.wake()?;
        let (moment, mut options, mut values) =
            (database.snapshot(), ReadOptions::default(), Values::new(keys.len(), limit_bytes));
        options.set_snapshot(&moment);
        // One at a time, since nothing says how large a row is until it has been read.
        for key in keys {
            let found = database.get_pinned_cf_opt(database.rows(), key, &options).map_err(classify)?;
            self.0.note_row(found.as_deref().map_or(0, <[u8]>::len));
            values.extend([found.as_deref().unwrap_or_default()].into_iter(), permit)?;
        }
        Ok(values.finish())
    }

    /// Visits the entries whose keys start with `prefix` and come after `after`, for as long as `visit` says.
    fn walk(&self, prefix: &[u8], after: &[u8], mut visit: impl FnMut(&[u8], &[u8]) -> bool) -> Result<(), Fault> {
        if self.0.is_blank() && !self.0.is_closed() {
            return Ok(());
        }
        let (database, mut options) = (self.0.wake()?, ReadOptions::default());
        options.fill_cache(!prefix.is_empty());
        let mut rows = database.raw_iterator_opt(options);
        rows.seek(prefix.max(after));
        if rows.key() == Some(after) {
            rows.next();
        }
        while rows.item().is_some_and(|(key, value)| key.starts_with(prefix) && visit(key, value)) {
            rows.next();
        }
        rows.status().map_err(classify)
    }

    /// The rows whose keys start with `prefix` and come after `after`.
    pub fn page(&self, prefix: &[u8], after: &[u8], max_rows: usize, max_bytes: usize) -> Result<Page, Fault> {
        let (mut page, mut size_bytes) = (Page { values: Vec::new(), resume_after: Bytes::new() }, 0);
        self.walk(prefix, after, |key, value| {
            self.0.note_row(value.len());
            page.values.push(Bytes::copy_from_slice(value));
            size_bytes += value.len() + 32;
            if page.values.len() >= max_rows || size_bytes >= max_bytes {
                page.resume_after = Bytes::copy_from_slice(key);
            }
            page.resume_after.is_empty()
        })?;
        Ok(page)
    }

    /// Like [`Self::page`], with the keys. It is empty only at the end.
    pub fn entries(&self, prefix: &[u8], after: &[u8], max_bytes: usize) -> Result<Vec<(Bytes, Bytes)>, Fault> {
        let (mut entries, mut size_bytes) = (Vec::new(), 0);
        self.walk(prefix, after, |key, value| {
            entries.push((Bytes::copy_from_slice(key), Bytes::copy_from_slice(value)));
            size_bytes += key.len() + value.len() + 64;
            size_bytes < max_bytes
        })?;
        Ok(entries)
    }

    /// The original partitions that have historical entries here.
    pub fn original_partitions(&self) -> Result<Vec<String>, Fault> {
        let (mut names, mut next) = (Vec::new(), Vec::new());
        while let Some((key, _)) = self.entries(&[], &next, 0)?.pop() {
            let Some((name, _)) = historical::split_key(&key) else {
                return Err(Fault::new(FaultKind::RowsCorrupt, error!(Damaged, "a historical key is malformed")));
            };
            historical::key(name, &[], &mut next);
            // Names are ASCII, so this is above each of the partition's keys and below the next one's.
            next.last_mut().into_iter().for_each(|last| *last += 1);
            names.push(name.to_owned());
        }
        Ok(names)
    }

    /// Reads the ends of each file, which brings its index and its filter into the cache. Applying
    /// never reads, so otherwise a standby's first writes as leader would wait for all of those.
    pub fn warm(&self, keep_going: impl Fn() -> bool) -> Result<(), Fault> {
        let Ok(database) = self.0.peek() else { return Ok(()) };
        let files = database.live_files().map_err(classify)?.into_iter().filter(|file| file.column_family_name == ROWS);
        let keys = files.flat_map(|file| [file.start_key, file.end_key]).flatten();
        keys.take_while(|_| keep_going()).try_for_each(|key| {
            database
                .batched_multi_get_cf(database.rows(), [&key], false)
                .into_iter()
                .try_for_each(|found| found.map(drop).map_err(classify))
        })
    }

    /// Gives back the space of removed entries. It blocks.
    pub fn compact(&self) {
        self.0.wake().iter().for_each(|database| database.compact_range::<&[u8], &[u8]>(None, None));
    }

    pub fn count_by_scanning(&self) -> Result<u64, Fault> {
        let (database, mut options) = (self.0.wake()?, ReadOptions::default());
        options.fill_cache(false);
        let (mut rows, mut count) = (database.raw_iterator_opt(options), 0);
        rows.seek_to_first();
        while rows.valid() {
            if self.0.is_closed() {
                return Err(error!(NotLeaderOrFollower, "the tablet is closing").into());
            }
            count += 1;
            rows.next();
        }
        rows.status().map_err(classify)?;
        Ok(count)
    }

    /// Links a consistent copy into `dir` while writes go on.
    pub fn checkpoint(&self, dir: &Path) -> Result<(), Fault> {
        let database = self.0.wake()?;
        Checkpoint::new(&**database).and_then(|checkpoint| checkpoint.create_checkpoint(dir)).map_err(classify)
    }
}
