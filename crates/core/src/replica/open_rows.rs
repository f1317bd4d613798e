//! Rows that are open, with what is known of them only for as long as they stay so.
//!
//! The historical partition's entries are removed here once the lake has caught up with them, a page at a time. A job
//! finds each page, so the keys that are written meanwhile are noted and spared.

use bytes::Bytes;
use foldhash::HashSet;

use super::context::{Context, RowsTask, Task};
use super::jobs::Job;
use super::store::Store;
use crate::Fault;
use crate::model::{Lifecycle, Offset};
use crate::record::ChangeBatch;
use crate::rows::{Edits, RowOps, Stamp, historical};

/// Rows that are still being written are not flushed for less.
const FLUSH_BYTES_MIN: usize = 128 << 10;

pub(super) struct OpenRows<S: Store> {
    pub store: S::Rows,
    pub notes: Notes,
}

#[derive(Default)]
pub(super) struct Notes {
    /// A crash would make the rows replay from here or later.
    pub flushed: Offset,
    /// Roughly what has been applied since the last flush began.
    pub unflushed_bytes: usize,
    unflushed_at_tick: usize,
    awaited_flush: Offset,
    /// Whether they have been counted afresh since they may have crossed lost changes.
    pub is_recounted: bool,
    /// No historical entry below this offset is left.
    clean_below: Offset,
    pass: Option<Pass>,
    /// After a failure to remove entries, until the next tick.
    is_resting: bool,
}

struct Pass {
    below: Offset,
    /// The last key that it has seen.
    after: Bytes,
    /// Since the job for the next page began.
    written: HashSet<Bytes>,
}

impl<S: Store> OpenRows<S> {
    pub fn new(store: S::Rows) -> Self {
        Self { notes: Notes { flushed: store.applied().offset, ..Notes::default() }, store }
    }

    pub fn applied_offset(&self) -> Offset {
        self.store.applied().offset
    }

    pub fn apply<'a>(&mut self, stamp: Stamp, batches: impl IntoIterator<Item = &'a ChangeBatch>) -> Result<(), Fault> {
        let edits = Edits::of(self.store.applied(), stamp, batches)?;
        self.store.apply(&edits)?;
        self.notes.unflushed_bytes += edits.size_bytes();
        if let Some(pass) = &mut self.notes.pass {
            pass.written.extend(edits.keys().map(Bytes::copy_from_slice));
        }
        Ok(())
    }

    /// A memtable takes a block of memory with its first row, so thousands of nearly empty ones can fill the budget.
    pub fn is_worth_flushing(&self) -> bool {
        let Notes { unflushed_bytes, unflushed_at_tick, .. } = self.notes;
        unflushed_bytes > FLUSH_BYTES_MIN || (unflushed_bytes > 0 && unflushed_bytes == unflushed_at_tick)
    }

    /// Unless the files turn out to reach `wanted` already.
    pub fn flush(&mut self, wanted: Offset, cx: &mut Context<S>) {
        if !cx.is_running(Task::Rows(RowsTask::Flush)) {
            if wanted >= self.applied_offset() {
                self.notes.unflushed_bytes = 0;
            }
            cx.start(Task::Rows(RowsTask::Flush), Job::Flush(self.store.reader(), wanted));
        }
    }

    /// Rows that are written fast flush by themselves, so they are made to only for what has waited since the last tick.
    pub fn await_flush(&mut self, wanted: Option<Offset>, cx: &mut Context<S>) {
        let overdue = std::mem::replace(&mut self.notes.awaited_flush, wanted.unwrap_or(0));
        wanted.into_iter().for_each(|wanted| self.flush(wanted.min(overdue), cx));
    }

    pub fn on_tick(&mut self) {
        self.notes.is_resting = false;
        self.notes.unflushed_at_tick = self.notes.unflushed_bytes;
    }

    pub fn step_cleanup(&mut self, lifecycle: &Lifecycle, cx: &mut Context<S>) {
        let (tiered, notes) = (lifecycle.tiered_offset.min(self.store.applied().offset), &mut self.notes);
        if cx.is_running(Task::Rows(RowsTask::FindTiered)) {
            return;
        }
        // A loss of log has voided what the lake was known to have.
        if tiered < notes.pass.as_ref().map_or(notes.clean_below, |pass| pass.below) {
            notes.clean_below = 0;
            notes.pass = None;
        }
        if !notes.is_resting && tiered > notes.clean_below {
            let pass =
                notes.pass.get_or_insert(Pass { below: tiered, after: Bytes::new(), written: HashSet::default() });
            pass.written.clear();
            let scan = Job::ScanRows { reader: self.store.reader(), after: pass.after.clone() };
            cx.start(Task::Rows(RowsTask::FindTiered), scan);
        }
    }

    pub fn on_page(&mut self, page: Result<Vec<(Bytes, Bytes)>, Fault>, lifecycle: &Lifecycle, cx: &mut Context<S>) {
        let pass = self.notes.pass.as_mut().expect("a page is read only during a pass");
        let below = pass.below.min(lifecycle.tiered_offset);
        let removed = page.and_then(|page| {
            let tiered =
                page.iter().filter(|(key, tagged)| historical::offset(tagged) < below && !pass.written.contains(key));
            let keys = Vec::from_iter(tiered.map(|(key, _)| key.clone()));
            self.store.remove(&keys)?;
            self.notes.unflushed_bytes += keys.iter().map(Bytes::len).sum::<usize>();
            Ok(page.last().map(|(key, _)| key.clone()))
        });
        match removed {
            Ok(Some(last)) => pass.after = last,
            Ok(None) => {
                self.notes.clean_below = below;
                self.notes.pass = None;
                // Nothing else would make an idle bucket give its space back.
                if below == self.applied_offset() {
                    cx.start(Task::Unwatched, Job::Compact(self.store.reader()));
                }
            }
            Err(_) => self.notes.is_resting = true,
        }
    }
}
