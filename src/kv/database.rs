//! An open RocksDB instance with a tablet's two column families, and the write buffer in front of it.

mod background;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rocksdb::{
    ColumnFamily, ColumnFamilyDescriptor, DB, FlushOptions, ReadOptions, ReadTier, Snapshot, WriteBatch, WriteOptions,
    properties,
};
use tabletd_core::rows::Applied;
use tabletd_core::{Fault, FaultKind};

use super::engine::Engine;
use super::faults::{classify, classify_open, classify_write};
use super::write_buffer::{self, Piece, Spill, WriteBuffer};
use crate::model::{LeaderEpoch, error};
use crate::record::Cursor;
use crate::runtime::{Pool, Workers};

pub(super) const ROWS: &str = "default";
const META: &str = "meta";
const APPLIED_KEY: &[u8] = b"applied";
const LARGEST_ROW_KEY: &[u8] = b"largest-row";
const FLUSH_POLL: Duration = Duration::from_millis(1);
const STALL_POLL: Duration = Duration::from_millis(50);
/// Every scan sifts the whole buffer, so it has more than this spilled for the next.
const SCANNED_BYTES_MAX: usize = 16 << 10;
pub(super) const LARGE_ROW_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum IfStalled {
    Wait,
    Fail,
}

pub(super) struct Database {
    /// It lacks what is in the buffer.
    pub db: DB,
    buffer: Mutex<WriteBuffer>,
    /// Held by whoever spills.
    spilling: Mutex<()>,
    writes: Pool,
    spillers: Workers,
    flushers: Workers,
    is_spill_queued: AtomicBool,
    is_flush_queued: AtomicBool,
    /// Of the last spill or flush, for the next write to report.
    failure: Mutex<Option<Fault>>,
    /// Of those that it has ever had, as far as is known.
    largest_row_bytes: AtomicUsize,
}

impl Database {
    pub fn open(engine: &Engine, dir: &Path) -> Result<Self, Fault> {
        let (rows, mut meta) = engine.options();
        // Each flush adds a file for these few entries, and each file takes a descriptor.
        meta.set_level_zero_file_num_compaction_trigger(1);
        meta.set_arena_block_size(4 << 10);
        let families = [ColumnFamilyDescriptor::new(ROWS, rows), ColumnFamilyDescriptor::new(META, meta.clone())];
        Self::over(engine, DB::open_cf_descriptors(&meta, dir, families).map_err(classify_open)?)
    }

    pub fn open_read_only(engine: &Engine, dir: &Path) -> Result<Self, Fault> {
        let options = engine.shared_options();
        let families = [ROWS, META].map(|name| ColumnFamilyDescriptor::new(name, options.clone()));
        Self::over(engine, DB::open_cf_descriptors_read_only(&options, dir, families, false).map_err(classify)?)
    }

    fn over(engine: &Engine, db: DB) -> Result<Self, Fault> {
        let largest = db.get_cf(family(&db, META), LARGEST_ROW_KEY).map_err(classify)?;
        Ok(Self {
            buffer: Mutex::new(WriteBuffer::new(engine.room.clone(), applied_in(&db, ReadTier::All)?)),
            spilling: Mutex::default(),
            writes: engine.writes.clone(),
            spillers: engine.spillers.clone(),
            flushers: engine.flushers.clone(),
            is_spill_queued: AtomicBool::new(false),
            is_flush_queued: AtomicBool::new(false),
            failure: Mutex::default(),
            largest_row_bytes: (largest.map_or(Ok(0), |stored| Cursor::new(&stored).u64())? as usize).into(),
            db,
        })
    }

    pub fn rows(&self) -> &ColumnFamily {
        family(&self.db, ROWS)
    }

    fn families(&self) -> [&ColumnFamily; 2] {
        [ROWS, META].map(|name| family(&self.db, name))
    }

    pub fn buffer(&self) -> MutexGuard<'_, WriteBuffer> {
        self.buffer.lock()
    }

    pub fn applied(&self) -> Applied {
        self.buffer().applied()
    }

    /// From where a crash would make this tablet replay.
    pub fn flushed(&self) -> Result<Applied, Fault> {
        applied_in(&self.db, ReadTier::Persisted)
    }

    pub fn largest_row_bytes(&self) -> usize {
        self.largest_row_bytes.load(SeqCst)
    }

    pub fn has_large_rows(&self) -> bool {
        self.largest_row_bytes() > LARGE_ROW_BYTES
    }

    pub fn note_row(&self, size_bytes: usize) {
        if size_bytes > self.largest_row_bytes() {
            self.largest_row_bytes.fetch_max(size_bytes, SeqCst);
        }
    }

    /// All or none.
    pub fn write(self: &Arc<Self>, piece: Piece, applied: Applied, if_stalled: IfStalled) -> Result<(), Fault> {
        self.check_failure()?;
        if if_stalled == IfStalled::Wait && self.buffer().is_full() {
            self.start_flush()?;
        }
        let mut buffer = self.buffer();
        let is_full = buffer.is_full();
        if !is_full {
            if buffer.is_too_small_for(&piece) {
                self.charge_until_digested(piece.size_bytes(), applied.offset);
            }
            buffer.add(piece, applied);
        }
        self.spill_if_due(&mut buffer);
        if is_full { Err(stall()) } else { Ok(()) }
    }

    /// A snapshot of RocksDB, and what `look` takes from a buffer that has all that the snapshot lacks.
    pub fn moment<T>(&self, look: impl FnOnce(&WriteBuffer) -> T) -> (Snapshot<'_>, T) {
        loop {
            let spill_count = self.buffer().spill_count();
            let (snapshot, buffer) = (self.db.snapshot(), self.buffer());
            if buffer.spill_count() == spill_count {
                return (snapshot, look(&buffer));
            }
        }
    }

    pub fn note_scan(self: &Arc<Self>) {
        let mut buffer = self.buffer();
        if buffer.open_bytes() > SCANNED_BYTES_MAX {
            buffer.seal();
            self.spill_in_background(false);
        }
    }

    fn is_any_set(&self, names: [&properties::PropName; 2]) -> bool {
        names.into_iter().any(|name| self.db.property_int_value(name).is_ok_and(|value| value > Some(0)))
    }

    /// One write for the rows and their position, so that no flush and no checkpoint gets one without the other.
    fn write_out(&self, Spill { pieces, size_bytes, applied }: Spill, if_stalled: IfStalled) -> Result<(), Fault> {
        // RocksDB would refuse too, but only after all the sorting.
        if if_stalled == IfStalled::Fail
            && self.is_any_set([properties::ACTUAL_DELAYED_WRITE_RATE, properties::IS_WRITE_STOPPED])
        {
            return Err(stall());
        }
        let mut write = WriteBatch::with_capacity_bytes(size_bytes);
        for (key, value) in write_buffer::sorted(&pieces, |_| true) {
            if value.is_empty() { write.delete(key) } else { write.put(key, value) }
        }
        let (meta, position) = (family(&self.db, META), [applied.offset, applied.epoch.0, applied.rows]);
        write.put_cf(meta, APPLIED_KEY, position.map(u64::to_le_bytes).as_flattened());
        write.put_cf(meta, LARGEST_ROW_KEY, (self.largest_row_bytes() as u64).to_le_bytes());
        let mut options = WriteOptions::default();
        options.disable_wal(true);
        options.set_no_slowdown(if_stalled == IfStalled::Fail);
        self.db.write_opt(write, &options).map_err(classify_write)?;
        let _freed_unlocked = self.buffer().release();
        Ok(())
    }

    /// Takes the lock on spilling as proof.
    fn spill_all(&self, _turn: &MutexGuard<()>, if_stalled: IfStalled) -> Result<(), Fault> {
        // What was sealed before, if anything, and then the rest.
        for _ in 0..2 {
            let mut buffer = self.buffer();
            let is_the_rest = !buffer.has_sealed();
            buffer.seal();
            let spill = buffer.to_spill();
            drop(buffer);
            spill.map_or(Ok(()), |spill| self.write_out(spill, if_stalled))?;
            if is_the_rest {
                break;
            }
        }
        Ok(())
    }

    /// Gives RocksDB all that has been written. It blocks.
    pub fn spill(&self) -> Result<(), Fault> {
        self.note(self.spill_all(&self.spilling.lock(), IfStalled::Wait))
    }

    fn flush_memtables(&self) -> Result<(), Fault> {
        let mut options = FlushOptions::default();
        options.set_wait(false);
        self.db.flush_cfs_opt(&self.families(), &options).map_err(classify_write)
    }

    /// It blocks for the spill, and while RocksDB has a backlog.
    pub fn start_flush(&self) -> Result<(), Fault> {
        self.spill()?;
        self.note(self.flush_memtables())
    }

    pub fn flush(&self) -> Result<(), Fault> {
        self.spill()?;
        self.db.flush_cfs_opt(&self.families(), &FlushOptions::default()).map_err(classify_write)
    }

    /// Says whether it was in time. It polls, because RocksDB's own waits have no time limit and its flush threads serve
    /// every tablet.
    pub fn flush_until(&self, deadline: Instant) -> Result<bool, Fault> {
        let is_flushed =
            |family| self.db.property_int_value_cf(family, properties::NUM_IMMUTABLE_MEM_TABLE) == Ok(Some(0));
        let Some(turn) = self.spilling.try_lock_until(deadline) else { return Ok(false) };
        while Instant::now() < deadline {
            match self.spill_all(&turn, IfStalled::Fail).and_then(|()| self.flush_memtables()) {
                Err(fault) if is_stall(&fault) => std::thread::sleep(STALL_POLL),
                Err(fault) => return Err(fault),
                Ok(()) => break,
            }
        }
        while Instant::now() < deadline {
            if self.families().into_iter().all(is_flushed) {
                return Ok(true);
            }
            std::thread::sleep(FLUSH_POLL);
        }
        Ok(false)
    }
}

fn stall() -> Fault {
    Fault::new(FaultKind::RowsStalled, error!(Overloaded, "earlier rows are still being flushed or compacted"))
}

fn is_stall(fault: &Fault) -> bool {
    fault.kind == FaultKind::RowsStalled
}

fn family<'a>(db: &'a DB, name: &str) -> &'a ColumnFamily {
    db.cf_handle(name).expect("both families are opened")
}

fn applied_in(db: &DB, tier: ReadTier) -> Result<Applied, Fault> {
    let mut options = ReadOptions::default();
    options.set_read_tier(tier);
    let stored = db.get_cf_opt(family(db, META), APPLIED_KEY, &options).map_err(classify)?;
    let Some(mut cursor) = stored.as_deref().map(Cursor::new) else { return Ok(Applied::default()) };
    Ok(Applied { offset: cursor.u64()?, epoch: LeaderEpoch(cursor.u64()?), rows: cursor.u64()? })
}
