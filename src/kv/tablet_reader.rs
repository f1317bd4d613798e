//! Reads of a tablet from any thread, while its owner goes on writing. They may wait for the disk.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use futures::future::OptionFuture;
use rocksdb::ReadOptions;
use rocksdb::checkpoint::Checkpoint;
use tabletd_core::rows::{Applied, Lifetime, Permit, historical};
use tabletd_core::{Fault, FaultKind};
use tokio::sync::Semaphore;

use super::database::ROWS;
use super::faults::classify;
use super::instance::Instance;
use super::{point_reads, write_buffer};
use crate::model::{Offset, Result, error};
use crate::record::Cells;
use crate::runtime::files;

#[derive(Clone)]
pub struct TabletReader(pub(super) Arc<Instance>);

#[derive(Default)]
pub struct Page {
    pub keys: Vec<Bytes>,
    pub values: Vec<Bytes>,
    /// Empty after the last page.
    pub resume_after: Bytes,
    /// How far the rows were. Changes that left them as they are may have followed.
    pub applied: Applied,
}

impl Page {
    pub fn size_bytes(&self) -> usize {
        self.keys.iter().chain(&self.values).map(|part| part.len() + size_of::<Bytes>()).sum()
    }

    pub fn push(&mut self, key: Bytes, value: Bytes) {
        self.keys.push(key);
        self.values.push(value);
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
        let large_readers =
            self.0.engine().filter(|_| awake.has_large_rows()).map(|engine| engine.large_readers.clone());
        Ok((awake, OptionFuture::from(large_readers.map(Semaphore::acquire_owned)).await))
    }

    pub fn is_blank(&self) -> bool {
        self.0.is_blank()
    }

    pub fn start_flush(&self) -> Result<(), Fault> {
        self.0.peek().map_or(Ok(()), |database| database.start_flush())
    }

    /// The keys' values as of one moment. A missing row is empty.
    pub fn values<P: Permit + Send>(
        &self,
        keys: &[Bytes],
        limit_bytes: usize,
        permit: &mut P,
    ) -> Result<Vec<Bytes>, Fault> {
        let helpers = self.0.engine().map(|engine| &*engine.read_helpers);
        point_reads::read(&*self.0.wake()?, keys, (limit_bytes, permit), helpers)
    }

    /// Visits the entries whose keys start with `prefix` and come after `after`, for as long as `visit` says.
    fn walk(&self, prefix: &[u8], after: &[u8], mut visit: impl FnMut(&[u8], &[u8]) -> bool) -> Result<Applied, Fault> {
        if self.0.is_blank() && !self.0.is_closed() {
            return Ok(Applied::default());
        }
        let (database, mut options) = (self.0.wake()?, ReadOptions::default());
        database.note_scan();
        let (moment, (pieces, applied)) = database.moment(|buffer| (buffer.pieces(), buffer.applied()));
        let mut buffered = write_buffer::sorted(&pieces, |key| key.starts_with(prefix) && key > after).peekable();
        options.fill_cache(!prefix.is_empty());
        let mut rows = moment.raw_iterator_opt(options);
        rows.seek(prefix.max(after));
        if rows.key() == Some(after) {
            rows.next();
        }
        loop {
            let stored = rows.item().filter(|(key, _)| key.starts_with(prefix));
            if stored.is_none() {
                rows.status().map_err(classify)?;
            }
            let newer = buffered.next_if(|(key, _)| stored.is_none_or(|(stored_key, _)| *key <= stored_key));
            let Some((key, value)) = newer.or(stored) else { return Ok(applied) };
            database.note_row(value.len());
            if !value.is_empty() && !visit(key, value) {
                return Ok(applied);
            }
            if stored.is_some_and(|(stored_key, _)| stored_key == key) {
                rows.next();
            }
        }
    }

    /// Like [`Self::walk`], with values as clients see them. One that has expired is empty.
    fn walk_visible(
        &self,
        (prefix, after): (&[u8], &[u8]),
        lifetime: Option<&Lifetime>,
        mut visit: impl FnMut(&[u8], &[u8]) -> bool,
    ) -> Result<Applied, Fault> {
        let Some(lifetime) = lifetime else { return self.walk(prefix, after, visit) };
        let (mut cells, mut outcome) = (Cells::default(), Ok(true));
        let applied = self.walk(prefix, after, |key, stored| {
            outcome = lifetime.visible(stored, &mut cells).map(|value| visit(key, value));
            matches!(outcome, Ok(true))
        })?;
        Ok(outcome.map(|_| applied)?)
    }

    /// The rows whose keys start with `prefix` and come after `after`.
    pub fn page(&self, prefix: &[u8], after: &[u8], max_rows: usize, max_bytes: usize) -> Result<Page, Fault> {
        self.visible_page((prefix, after), None, max_rows, max_bytes)
    }

    /// Without expired rows. They count toward `max_bytes`, so it may be empty without being the last.
    pub fn visible_page(
        &self,
        keys: (&[u8], &[u8]),
        lifetime: Option<&Lifetime>,
        max_rows: usize,
        max_bytes: usize,
    ) -> Result<Page, Fault> {
        let (mut page, mut size_bytes) = (Page::default(), 0);
        page.applied = self.walk_visible(keys, lifetime, |key, value| {
            if !value.is_empty() {
                let entry = Bytes::from([key, value].concat());
                page.push(entry.slice(..key.len()), entry.slice(key.len()..));
            }
            size_bytes += key.len() + value.len() + 64;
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
        let (db, rows) = (&database.db, database.rows());
        let files = db.live_files().map_err(classify)?.into_iter().filter(|file| file.column_family_name == ROWS);
        let keys = files.flat_map(|file| [file.start_key, file.end_key]).flatten();
        keys.take_while(|_| keep_going()).try_for_each(|key| {
            db.batched_multi_get_cf(rows, [&key], false)
                .into_iter()
                .try_for_each(|found| found.map(drop).map_err(classify))
        })
    }

    /// Those that are complete and in use. It wakes no tablet.
    pub fn table_files(&self) -> Result<Vec<PathBuf>, Fault> {
        let names = match self.0.peek() {
            Ok(database) => {
                Vec::from_iter(database.db.live_files().map_err(classify)?.into_iter().map(|file| file.name))
            }
            Err(_) if self.is_blank() || self.0.is_closed() => Vec::new(),
            Err(_) => files::list(&self.0.dir)?,
        };
        Ok(names
            .iter()
            .filter(|name| name.ends_with(".sst"))
            .map(|name| self.0.dir.join(name.trim_start_matches('/')))
            .collect())
    }

    /// Gives back the space of removed entries. It blocks.
    pub fn compact(&self) {
        if let Some(database) = self.0.wake().ok().filter(|database| database.spill().is_ok()) {
            database.db.compact_range::<&[u8], &[u8]>(None, None);
        }
    }

    pub fn count_by_scanning(&self) -> Result<u64, Fault> {
        self.count_visible(None)
    }

    pub fn count_visible(&self, lifetime: Option<&Lifetime>) -> Result<u64, Fault> {
        let mut count = 0;
        self.walk_visible((&[], &[]), lifetime, |_, value| {
            count += u64::from(!value.is_empty());
            !self.0.is_closed()
        })?;
        if self.0.is_closed() {
            return Err(error!(NotLeaderOrFollower, "the tablet is closing").into());
        }
        Ok(count)
    }

    /// Links a consistent copy into `dir` while writes go on.
    pub fn checkpoint(&self, dir: &Path) -> Result<(), Fault> {
        let database = self.0.wake()?;
        database.spill()?;
        Checkpoint::new(&database.db).and_then(|checkpoint| checkpoint.create_checkpoint(dir)).map_err(classify)
    }
}
