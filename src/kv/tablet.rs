//! One bucket's committed rows in RocksDB. RocksDB's own log is off: the position that the rows have reached is
//! written with them, and recovery replays the changelog from there.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use rocksdb::{ErrorKind, ReadOptions, ReadTier};
use tabletd_core::Fault;
use tabletd_core::rows::{Applied, Edits, RowOps};

use super::database::{Database, IfStalled, LARGE_ROW_BYTES};
use super::engine::Engine;
use super::faults::classify;
use super::instance::{self, Home, Instance};
use super::row_cache::RowCache;
use super::tablet_reader::TabletReader;
use super::write_buffer::PieceBuilder;
use crate::model::{Offset, Result};

/// Copying more would hold the actor up, so the rest is left to a job.
const VISITED_BYTES_MAX: usize = 4 * LARGE_ROW_BYTES;

/// The only writer of its RocksDB instance.
pub struct Tablet {
    instance: Arc<Instance>,
    cache: RowCache,
    applied: Applied,
}

impl Tablet {
    pub const USUAL_OPEN_FILES: u64 = instance::USUAL_OPEN_FILES;

    pub fn open(home: &Home, dir: &Path) -> Result<Self, Fault> {
        Self::over(&home.tablets.engine, Instance::open(home, dir)?)
    }

    /// Empty rows that take no files until they are first written.
    pub fn blank(home: &Home, dir: &Path) -> Result<Self, Fault> {
        Self::over(&home.tablets.engine, Instance::blank(home, dir))
    }

    /// For a checkpoint.
    pub fn open_read_only(engine: &Engine, dir: &Path) -> Result<Self, Fault> {
        Self::over(engine, Instance::of_copy(dir, Database::open_read_only(engine, dir)?))
    }

    fn over(engine: &Engine, instance: Arc<Instance>) -> Result<Self, Fault> {
        let applied = instance.peek().map_or_else(|stored| stored, |database| database.applied());
        Ok(Self { applied, instance, cache: engine.rows.for_new_tablet() })
    }

    /// For a job, which may wait out a stall.
    pub fn apply_patiently(&mut self, edits: &Edits) -> Result<(), Fault> {
        self.edit(edits, IfStalled::Wait)
    }

    fn edit(&mut self, edits: &Edits, if_stalled: IfStalled) -> Result<(), Fault> {
        let database = if if_stalled == IfStalled::Wait { self.instance.wake() } else { self.instance.rouse() }?;
        let mut rows = PieceBuilder::with_room_for(edits.keys().len(), edits.size_bytes());
        edits.each(|key, value| {
            rows.push(key, value);
            database.note_row(value.len());
        });
        self.write(&database, rows, edits.applied, if_stalled)
    }

    fn write(
        &mut self,
        database: &Arc<Database>,
        rows: PieceBuilder,
        applied: Applied,
        if_stalled: IfStalled,
    ) -> Result<(), Fault> {
        let piece = rows.finish();
        database.write(piece.clone(), applied, if_stalled)?;
        self.cache.update(piece.rows());
        self.applied = applied;
        Ok(())
    }

    /// After a replay across lost changes, whose inserts and deletes went uncounted. It flushes, so that no later
    /// recovery has to cross them again.
    pub fn recount(&mut self) -> Result<(), Fault> {
        let (database, rows) = (self.instance.wake()?, self.reader().count_by_scanning()?);
        self.write(&database, PieceBuilder::with_room_for(0, 0), Applied { rows, ..self.applied }, IfStalled::Wait)?;
        database.flush()
    }

    /// Blocks until readers have let go, so that the directory can be opened again, and says how far its files
    /// reach. What is not flushed by `flush_deadline` is replayed from the log then.
    pub fn close(self, flush_deadline: Instant) -> Result<Offset, Fault> {
        self.instance.close(flush_deadline)
    }
}

impl RowOps for Tablet {
    type Reader = TabletReader;

    fn applied(&self) -> Applied {
        self.applied
    }

    fn reader(&self) -> TabletReader {
        TabletReader(self.instance.clone())
    }

    fn visit_cached(
        &self,
        keys: &[&[u8]],
        mut visit: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<Vec<usize>, Fault> {
        let missed = self.cache.get(keys, &mut visit)?;
        let Some(database) = missed.first().and_then(|_| self.instance.if_awake()) else { return Ok(missed) };
        let mut room_bytes = VISITED_BYTES_MAX;
        let mut fits = |value: &[u8]| room_bytes.checked_sub(value.len()).map(|left| room_bytes = left).is_some();
        let (buffer, mut unbuffered, mut unknown) = (database.buffer(), Vec::with_capacity(missed.len()), Vec::new());
        for place in missed {
            match buffer.get(keys[place]) {
                Some(value) if fits(value) => visit(place, value)?,
                Some(_) => unknown.push(place),
                None => unbuffered.push(place),
            }
        }
        drop(buffer);
        // One key at a time, because a batched read goes to the disk whatever its tier.
        let (mut options, mut known_count, mut found) = (ReadOptions::default(), 0, Vec::new());
        options.set_read_tier(ReadTier::BlockCache);
        for &place in &unbuffered {
            match database.db.get_pinned_opt(keys[place], &options) {
                // An empty value means that a block is not cached too: none is stored. A job is due anyway.
                Ok(Some(stored)) if stored.is_empty() || !fits(&stored) => break,
                Err(error) if error.kind() == ErrorKind::Incomplete => break,
                Ok(Some(stored)) => found.push((place, stored)),
                Ok(None) => visit(place, &[])?,
                Err(error) => return Err(classify(error)),
            }
            known_count += 1;
        }
        found.iter().try_for_each(|(place, value)| visit(*place, value))?;
        self.cache.insert(&Vec::from_iter(found.iter().map(|(place, value)| (keys[*place], &value[..]))));
        unknown.extend_from_slice(&unbuffered[known_count..]);
        Ok(unknown)
    }

    fn may_have_changed(&self, keys: &[Bytes], since: Offset) -> bool {
        let is_in_doubt = |database: Arc<Database>| {
            let buffer = database.buffer();
            buffer.start() > since || keys.iter().any(|key| buffer.get(key).is_some())
        };
        since != self.applied.offset && self.instance.peek().ok().is_none_or(is_in_doubt)
    }

    fn remember(&mut self, keys: &[Bytes], values: &[Bytes]) {
        self.cache.insert(&Vec::from_iter(keys.iter().zip(values).map(|(key, value)| (&key[..], &value[..]))));
    }

    fn apply(&mut self, edits: &Edits) -> Result<(), Fault> {
        self.edit(edits, IfStalled::Fail)
    }

    fn remove(&mut self, keys: &[Bytes]) -> Result<(), Fault> {
        if keys.is_empty() {
            return Ok(());
        }
        let mut rows = PieceBuilder::with_room_for(keys.len(), keys.iter().map(Bytes::len).sum());
        keys.iter().for_each(|key| rows.push(key, &[]));
        self.write(&self.instance.rouse()?, rows, self.applied, IfStalled::Fail)
    }

    fn skip_to(&mut self, applied: Applied) {
        self.applied = applied;
    }
}

#[cfg(test)]
mod tests;
