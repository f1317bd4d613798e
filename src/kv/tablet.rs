//! One bucket's committed rows in RocksDB. RocksDB's own log is off: the position that the rows have reached is
//! written with them, and recovery replays the changelog from there.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use rocksdb::{ErrorKind, FlushOptions, ReadOptions, ReadTier, WriteBatch, WriteOptions};
use tabletd_core::Fault;
use tabletd_core::rows::{Applied, Cached, Edits, RowOps};

use super::database::Database;
use super::engine::Engine;
use super::faults::{classify, classify_write};
use super::instance::{self, Home, Instance};
use super::row_cache::{Entry, RowCache};
use super::tablet_reader::TabletReader;
use crate::model::Offset;

/// Past this, rows are left to a job, which charges for each as it reads.
const UNCHARGED_BYTES_MAX: usize = 4 << 20;

/// The only writer of its RocksDB instance.
pub struct Tablet {
    instance: Arc<Instance>,
    cache: RowCache,
    applied: Applied,
}

/// A schema id and a row.
pub enum Stored {
    Cached(Entry),
    Read(Vec<u8>),
}

impl std::ops::Deref for Stored {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Cached(entry) => entry.value(),
            Self::Read(value) => value,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum IfStalled {
    Wait,
    Fail,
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
        let applied = instance.peek().map_or_else(Ok, |database| database.applied())?;
        Ok(Self { applied, instance, cache: engine.rows.for_new_tablet() })
    }

    /// For a job, which may wait out a stall.
    pub fn apply_patiently(&mut self, edits: &Edits) -> Result<(), Fault> {
        self.edit(edits, IfStalled::Wait)
    }

    fn edit(&mut self, edits: &Edits, if_stalled: IfStalled) -> Result<(), Fault> {
        let (database, mut write) = (self.database(if_stalled)?, WriteBatch::with_capacity_bytes(edits.size_bytes()));
        edits.each(|key, value| {
            match value {
                Some(value) => write.put(key, value),
                None => write.delete(key),
            }
            self.instance.note_row(value.map_or(0, <[u8]>::len));
            // First, while merging has left the entry in the CPU's cache.
            self.cache.update(key, value);
        });
        let written = self.write(&database, write, edits.applied, if_stalled);
        written.inspect_err(|_| edits.keys().for_each(|key| self.cache.update(key, None)))
    }

    fn database(&self, if_stalled: IfStalled) -> Result<Arc<Database>, Fault> {
        if if_stalled == IfStalled::Wait { self.instance.wake() } else { self.instance.rouse() }
    }

    fn write(
        &mut self,
        database: &Database,
        mut write: WriteBatch,
        applied: Applied,
        if_stalled: IfStalled,
    ) -> Result<(), Fault> {
        database.put_applied(&mut write, applied);
        let mut options = WriteOptions::default();
        options.disable_wal(true);
        options.set_no_slowdown(if_stalled == IfStalled::Fail);
        database.write_opt(write, &options).map_err(classify_write)?;
        self.applied = applied;
        Ok(())
    }

    /// After a replay across lost changes, whose inserts and deletes went uncounted. It flushes, so that no later
    /// recovery has to cross them again.
    pub fn recount(&mut self) -> Result<(), Fault> {
        let (database, rows) = (self.instance.wake()?, self.reader().count_by_scanning()?);
        self.write(&database, WriteBatch::default(), Applied { rows, ..self.applied }, IfStalled::Wait)?;
        database.flush_cfs_opt(&database.families(), &FlushOptions::default()).map_err(classify_write)
    }

    /// Blocks until readers have let go, so that the directory can be opened again, and says how far its files
    /// reach. What is not flushed by `flush_deadline` is replayed from the log then.
    pub fn close(self, flush_deadline: Instant) -> Result<Offset, Fault> {
        self.instance.close(flush_deadline)
    }
}

impl RowOps for Tablet {
    type Reader = TabletReader;
    type Value<'a> = Stored;

    fn applied(&self) -> Applied {
        self.applied
    }

    fn reader(&self) -> TabletReader {
        TabletReader(self.instance.clone())
    }

    fn get_cached<'k>(&self, keys: impl Iterator<Item = &'k [u8]> + Clone) -> Result<Vec<Cached<Stored>>, Fault> {
        let from_row_cache =
            |key| self.cache.get(key).map_or(Cached::Unknown, |entry| Cached::Found(Stored::Cached(entry)));
        let mut values = Vec::from_iter(keys.clone().map(from_row_cache));
        let mut missed = keys.zip(&mut values).filter(|(_, value)| matches!(value, Cached::Unknown)).peekable();
        if missed.peek().is_none() {
            return Ok(values);
        }
        let Some(database) = self.instance.if_awake() else { return Ok(values) };
        // One key at a time, because a batched read goes to the disk whatever its tier.
        let (mut options, family) = (ReadOptions::default(), database.rows());
        options.set_read_tier(ReadTier::BlockCache);
        let mut read_bytes = 0;
        for (key, value) in missed {
            if read_bytes > UNCHARGED_BYTES_MAX {
                break;
            }
            *value = match database.get_pinned_cf_opt(family, key, &options) {
                // Both mean that a block is not cached: no stored value is empty. A job is due anyway.
                Ok(Some(stored)) if stored.is_empty() => break,
                Ok(Some(stored)) if stored.len() > UNCHARGED_BYTES_MAX => break,
                Err(error) if error.kind() == ErrorKind::Incomplete => break,
                Ok(Some(stored)) => {
                    read_bytes += stored.len();
                    Cached::Found(
                        self.cache.insert(key, &stored).map_or_else(|| Stored::Read(stored.to_vec()), Stored::Cached),
                    )
                }
                Ok(None) => Cached::Absent,
                Err(error) => return Err(classify(error)),
            };
        }
        Ok(values)
    }

    fn remember(&self, key: &[u8], value: &[u8]) {
        self.cache.insert(key, value);
    }

    fn apply(&mut self, edits: &Edits) -> Result<(), Fault> {
        self.edit(edits, IfStalled::Fail)
    }

    fn remove(&mut self, keys: &[Bytes]) -> Result<(), Fault> {
        if keys.is_empty() {
            return Ok(());
        }
        let (database, mut write) = (self.instance.rouse()?, WriteBatch::default());
        for key in keys {
            write.delete(key);
            self.cache.update(key, None);
        }
        self.write(&database, write, self.applied, IfStalled::Fail)
    }

    fn skip_to(&mut self, applied: Applied) {
        self.applied = applied;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::time::Duration;

    use rand::prelude::*;

    use super::*;
    use crate::record::{ChangeBatchBuilder, Op};
    use crate::runtime::MemoryBudget;

    const AMPLE: Duration = Duration::from_secs(60);

    fn tablets(budget: &MemoryBudget) -> Home {
        instance::Tablets::new(Engine::new(budget), 100).home(1)
    }

    fn apply(tablet: &mut Tablet, changes: ChangeBatchBuilder) -> Result<(), Fault> {
        let batch = changes.finish(1, tablet.applied().offset, Default::default(), 0, None);
        tablet.apply_patiently(&Edits::of(tablet.applied(), [&batch])?)
    }

    /// As a leader reads: from the caches, or else from the disk.
    fn read(tablet: &Tablet, key: &[u8]) -> Vec<u8> {
        match &tablet.get_cached([key].into_iter()).unwrap()[0] {
            Cached::Found(value) => value.to_vec(),
            Cached::Absent => Vec::new(),
            Cached::Unknown => {
                let mut permit = MemoryBudget::new(64 << 20).reads.charge(0);
                tablet.reader().values(&[Bytes::copy_from_slice(key)], usize::MAX, &mut permit).unwrap()[0].to_vec()
            }
        }
    }

    #[test]
    fn rows_that_are_only_on_disk_are_unknown_until_a_job_has_read_them() {
        let root = tempfile::tempdir().unwrap();
        let open = || Tablet::open(&tablets(&MemoryBudget::new(64 << 20)), root.path()).unwrap();
        let (mut tablet, mut changes) = (open(), ChangeBatchBuilder::with_capacity(0));
        let keys = Vec::from_iter((0..200u8).map(|key| [key]));
        keys.iter().for_each(|key| _ = changes.push(Op::Insert, key, &[key[0]; 500]));
        apply(&mut tablet, changes).unwrap();
        tablet.close(Instant::now() + AMPLE).unwrap();

        let tablet = open();
        let known = || {
            let known = keys.iter().filter(|key| match &tablet.get_cached([&key[..]].into_iter()).unwrap()[0] {
                Cached::Found(value) if value[2..] == [key[0]; 500] => true,
                Cached::Unknown => false,
                _ => panic!("{key:?} is called absent, or has another row"),
            });
            known.count()
        };
        assert_eq!([known(), known()], [0, 0], "asking reads nothing from the disk");
        assert_eq!(read(&tablet, &[100])[2], 100);
        assert!((1..20).contains(&known()), "one block is cached");
        keys.iter().for_each(|key| assert_eq!(read(&tablet, key)[2], key[0]));
        assert!(known() >= 175, "all but each block's first are in the row cache, whatever the block cache keeps");
    }

    #[test]
    fn closing_flushes_only_if_there_is_time_and_says_how_far_the_files_reach() {
        let (shared, root) = (tablets(&MemoryBudget::new(64 << 20)), tempfile::tempdir().unwrap());
        for (patience, reached) in [(AMPLE, 1), (Duration::ZERO, 1), (AMPLE, 2)] {
            let (mut tablet, mut changes) =
                (Tablet::open(&shared, root.path()).unwrap(), ChangeBatchBuilder::with_capacity(0));
            changes.push(Op::Insert, &tablet.applied().offset.to_le_bytes(), b"row");
            apply(&mut tablet, changes).unwrap();
            assert_eq!(tablet.close(Instant::now() + patience), Ok(reached));
            let reopened = Tablet::open_read_only(&shared.tablets.engine, root.path()).unwrap();
            assert_eq!((reopened.applied().offset, reopened.reader().count_by_scanning()), (reached, Ok(reached)));
        }
    }

    #[test]
    fn a_tablet_that_dozes_keeps_its_rows_and_notices_if_its_files_go() {
        let (shared, root) = (tablets(&MemoryBudget::new(64 << 20)), tempfile::tempdir().unwrap());
        let mut tablet = Tablet::blank(&shared, root.path()).unwrap();
        assert!(
            tablet.reader().page(&[], &[], 10, 100).unwrap().values.is_empty() && shared.tablets.awake_count() == 0
        );
        for key in 0..3 {
            let mut changes = ChangeBatchBuilder::with_capacity(0);
            changes.push(Op::Insert, &[key], &[key; 5000]);
            apply(&mut tablet, changes).unwrap();
            let in_use = tablet.instance.if_awake();
            assert!(!tablet.instance.doze(Duration::ZERO));
            drop(in_use);
            assert!(!tablet.instance.doze(AMPLE) && tablet.instance.doze(Duration::ZERO));
            assert_eq!(tablet.reader().flushed_offset(), Ok(u64::from(key) + 1));
        }
        assert_eq!([0, 1, 2].map(|key| read(&tablet, &[key])[2]), [0, 1, 2]);
        assert!(tablet.instance.doze(Duration::ZERO));
        std::fs::remove_file(root.path().join("CURRENT")).unwrap();
        assert_eq!(tablet.reader().count_by_scanning().unwrap_err().kind, tabletd_core::FaultKind::RowsCorrupt);
    }

    #[test]
    fn a_write_that_fails_leaves_nothing_in_the_row_cache() {
        let (shared, root) = (tablets(&MemoryBudget::new(64 << 20)), tempfile::tempdir().unwrap());
        let put = |tablet: &mut Tablet, row| {
            let mut changes = ChangeBatchBuilder::with_capacity(0);
            changes.push(Op::Insert, b"key", &[row]);
            let applied = apply(tablet, changes).is_ok();
            (applied, read(tablet, b"key")[2])
        };
        let mut tablet = Tablet::open(&shared, root.path()).unwrap();
        assert_eq!(put(&mut tablet, 1), (true, 1));
        tablet.close(Instant::now() + AMPLE).unwrap();
        let mut read_only = Tablet::open_read_only(&shared.tablets.engine, root.path()).unwrap();
        assert_eq!([2, 3].map(|row| put(&mut read_only, row)), [(false, 1); 2]);
    }

    #[test]
    fn tablets_that_share_a_small_row_cache_read_what_each_last_wrote() {
        let budget = MemoryBudget { row_cache_bytes: 16 << 10, ..MemoryBudget::new(64 << 20) };
        let (shared, root, mut random) = (tablets(&budget), tempfile::tempdir().unwrap(), StdRng::seed_from_u64(1));
        let mut tablets =
            ["a", "b"].map(|name| (Tablet::open(&shared, &root.path().join(name)).unwrap(), HashMap::new()));
        let mut hits = 0;
        for _ in 0..3000 {
            let (tablet, written) = tablets.choose_mut(&mut random).unwrap();
            let (keys, mut changes) =
                (random.random::<[u8; 6]>().map(|key| [key % 80]), ChangeBatchBuilder::with_capacity(0));
            for key in &keys[..3] {
                // Some are too large to be cached.
                let row = vec![random.random(); *[0, 1, 40, 90, 5000].choose(&mut random).unwrap()];
                changes.push(if row.is_empty() { Op::Delete } else { Op::Insert }, key, &row);
                written.insert(*key, (!row.is_empty()).then(|| [&[1, 0], &row[..]].concat()));
            }
            apply(tablet, changes).unwrap();
            for key in &keys {
                hits += usize::from(tablet.cache.get(key).is_some());
                assert_eq!(read(tablet, key), written.get(key).cloned().flatten().unwrap_or_default());
            }
        }
        assert!(hits > 1000 && shared.tablets.engine.rows.size_bytes() <= 2 * budget.row_cache_bytes, "{hits} hits");
    }
}
