//! Spills and flushes that nobody waits for.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rocksdb::properties;
use tabletd_core::Fault;

use super::{Database, IfStalled, STALL_POLL, is_stall};
use crate::kv::write_buffer::WriteBuffer;
use crate::model::Offset;

/// A tablet that is written all the time may never be without a compaction.
const DIGESTION_MAX: Duration = Duration::from_secs(10);

impl Database {
    pub(super) fn spill_if_due(self: &Arc<Self>, buffer: &mut WriteBuffer) {
        if buffer.is_due() {
            buffer.seal();
            self.spill_in_background(true);
        }
    }

    /// A grave one stays. After any other, the spill is tried again.
    pub(super) fn check_failure(self: &Arc<Self>) -> Result<(), Fault> {
        let mut failure = self.failure.lock();
        let Some(fault) = failure.clone() else { return Ok(()) };
        if !fault.is_grave() {
            *failure = None;
            self.spill_in_background(true);
        }
        Err(fault)
    }

    /// It never waits on a spiller's thread, since those serve every tablet. Nor does it keep this one from closing.
    pub(super) fn spill_in_background(self: &Arc<Self>, flushes: bool) {
        if self.is_spill_queued.swap(true, SeqCst) {
            return;
        }
        let (this, spillers) = (Arc::downgrade(self), self.spillers.clone());
        let attempt = move || this.upgrade().is_none_or(|this| this.try_queued_spill(flushes));
        tokio::spawn(async move {
            while !spillers.run(attempt.clone()).await {
                tokio::time::sleep(STALL_POLL).await;
            }
        });
    }

    /// Says whether it is over.
    fn try_queued_spill(self: &Arc<Self>, flushes: bool) -> bool {
        let Some(_turn) = self.spilling.try_lock() else { return false };
        let spill = self.buffer().to_spill();
        let outcome = spill.map_or(Ok(()), |spill| self.write_out(spill, IfStalled::Fail));
        if outcome.as_ref().is_err_and(is_stall) {
            return false;
        }
        self.is_spill_queued.store(false, SeqCst);
        if self.note(outcome).is_ok() {
            // Whoever has sealed the next generation meanwhile found this spill still queued.
            if self.buffer().has_sealed() {
                self.spill_in_background(true);
            }
            // A generation that fell due meanwhile could not be sealed, and no further write may come.
            self.spill_if_due(&mut self.buffer());
            if flushes {
                self.flush_in_background();
            }
        }
        true
    }

    fn flush_in_background(self: &Arc<Self>) {
        if !self.is_flush_queued.swap(true, SeqCst) {
            let this = Arc::downgrade(self);
            tokio::spawn(self.flushers.run(move || {
                let Some(this) = this.upgrade() else { return };
                let _ = this.note(this.flush_memtables());
                this.is_flush_queued.store(false, SeqCst);
            }));
        }
    }

    /// A stall is no failure: it ends by itself, and RocksDB flushes a full memtable at the next spill.
    pub(super) fn note(&self, outcome: Result<(), Fault>) -> Result<(), Fault> {
        match outcome {
            Err(fault) if !is_stall(&fault) => Err(self.failure.lock().insert(fault).clone()),
            _ => Ok(()),
        }
    }

    /// Keeps other large requests waiting while a write that is too large for the buffers is copied on: twice by its
    /// spill, and then by a flush and a compaction, which hold a block of each file however large its row is.
    pub(super) fn charge_until_digested(self: &Arc<Self>, size_bytes: usize, end: Offset) {
        let block_bytes = if self.has_large_rows() { self.largest_row_bytes() } else { 0 };
        let permit = self.writes.charge((3 * size_bytes).max(5 * block_bytes));
        let (this, spillers, mut spilled_at) = (Arc::downgrade(self), self.spillers.clone(), None);
        tokio::spawn(async move {
            let _permit = permit;
            loop {
                let this = this.clone();
                let look = move || this.upgrade().map(|this| (this.has_spilled(end), this.has_digested(end)));
                match spillers.run(look).await {
                    None | Some((true, true)) => return,
                    Some((true, _)) if spilled_at.get_or_insert_with(Instant::now).elapsed() > DIGESTION_MAX => return,
                    _ => tokio::time::sleep(STALL_POLL).await,
                }
            }
        });
    }

    fn has_spilled(&self, end: Offset) -> bool {
        self.buffer().start() >= end
    }

    fn has_digested(&self, end: Offset) -> bool {
        !self.has_large_rows()
            || (self.flushed().is_ok_and(|flushed| flushed.offset >= end)
                && !self.is_any_set([properties::COMPACTION_PENDING, properties::NUM_RUNNING_COMPACTIONS]))
    }
}
