//! The write path: check the sequence, merge, append. A write that needs old rows from the disk or the lake, or
//! auto-increment values, gets them from a job while later writes wait in line behind it. It is then checked and
//! merged afresh, so nothing is staged meanwhile. One job reads from the disk for the next few writes too.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use foldhash::HashMap;

use super::pipeline::Pipeline;
use crate::Fault;
use crate::log::LogOps;
use crate::model::{Error, ErrorCode, FormatLevel, Offset, Result, Safeguard, Stage, bail, error};
use crate::record::{ChangeBatchBuilder, Packer, WriterSequence};
use crate::replica::base::Base;
use crate::replica::context::{Context, RoleTask, Task, mismatched};
use crate::replica::jobs::{Job, Outcome, RowsFor};
use crate::replica::messages::{Acks, Content, Receipt, Sequences, Write};
use crate::replica::store::{Listener, Memtables, SpaceFor, Store};
use crate::rows::{self, Changes, Ids, Known, Lifetime, Merged, Permit, RowOps, historical};

/// What a key takes besides its bytes, while its old row is fetched and then kept.
const ASKED_KEY_BYTES: usize = 112;

/// How much of the line one job reads for.
const READ_AHEAD_BYTES: usize = 256 << 10;

/// The writes that are not logged yet, in their order.
pub struct Line<S: Store> {
    waiting: VecDeque<Waiting<S>>,
    ids: Ids,
    /// The keys that a job is fetching, and for whom if from the disk.
    asked: (Vec<Bytes>, Option<RowsFor>),
    /// Old values for the writes that are covered. A key leaves when it is written.
    from_disk: HashMap<Bytes, Bytes>,
    /// For those that were read ahead. A write that asks by itself is charged itself.
    permit: Option<S::Permit>,
    packer: Packer,
}

struct Waiting<S: Store> {
    caller: S::Caller,
    write: Write<S>,
    from_lake: HashMap<Bytes, Bytes>,
    /// Whether a job has been started on the disk for it. Such writes are all at the front.
    is_covered: bool,
}

/// A write that has left the line.
pub struct Verdict<S: Store> {
    pub caller: S::Caller,
    pub acks: Acks,
    pub outcome: Result<Receipt, Fault>,
}

enum Readiness {
    Repeat(Range<Offset>),
    Blocked,
    /// With the changes of a merge.
    Ready(Option<Changes>),
}

impl<S: Store> Line<S> {
    pub fn new() -> Self {
        let (waiting, ids, asked, from_disk, permit, packer) = Default::default();
        Self { waiting, ids, asked, from_disk, permit, packer }
    }

    pub fn join(&mut self, caller: S::Caller, write: Write<S>) {
        self.waiting.push_back(Waiting { caller, write, from_lake: HashMap::default(), is_covered: false });
    }

    pub fn refuse_all(self, not_leader: &Error, cx: &mut Context<S>) {
        let fenced = not_leader.clone().with_code(ErrorCode::FencedLeaderEpoch);
        cx.refuse(self.waiting.into_iter().map(|waiting| waiting.caller), &fenced);
    }

    /// The first stays, since a job may be working for it.
    pub fn forget_abandoned(&mut self) {
        let first = self.waiting.pop_front();
        self.waiting.retain(|waiting| !waiting.caller.is_gone());
        if let Some(first) = first {
            self.waiting.push_front(first);
        }
    }

    /// Takes the first write off, unless it has to wait.
    pub fn advance(
        &mut self,
        pipeline: &mut Pipeline<S>,
        base: &mut Base<S>,
        cx: &mut Context<S>,
    ) -> Option<Verdict<S>> {
        if self.waiting.is_empty() || cx.is_running(Task::Role(RoleTask::Fetch)) {
            return None;
        }
        let readiness = self.prepare(pipeline, base, cx);
        if let Ok(Readiness::Blocked) = readiness {
            return None;
        }
        let Waiting { caller, write, .. } = self.take_first()?;
        let acks = write.acks;
        let outcome = readiness.and_then(|readiness| match readiness {
            Readiness::Repeat(offsets) => Ok(Receipt { offsets, outcomes: Bytes::new() }),
            Readiness::Ready(merged) => Ok(self.append(write, merged, pipeline, base, cx)?),
            Readiness::Blocked => unreachable!("it would have stayed in line"),
        });
        Some(Verdict { caller, acks, outcome })
    }

    fn take_first(&mut self) -> Option<Waiting<S>> {
        let first = self.waiting.pop_front()?;
        if !self.waiting.front().is_some_and(|next| next.is_covered) {
            (self.from_disk, self.permit) = Default::default();
        } else if let Content::Merge(checked) = &first.write.content {
            checked.batch.records().for_each(|record| _ = self.from_disk.remove(record.key));
        }
        Some(first)
    }

    fn prepare(
        &mut self,
        pipeline: &mut Pipeline<S>,
        base: &mut Base<S>,
        cx: &mut Context<S>,
    ) -> Result<Readiness, Fault> {
        let Waiting { write, from_lake, is_covered, .. } = self.waiting.front_mut().expect("there is a write in line");
        if let Some(offsets) = admit(write, pipeline, base, cx)? {
            return Ok(Readiness::Repeat(offsets));
        }
        if !base.log.make_room(cx)? {
            return Ok(Readiness::Blocked);
        }
        let Write { content: Content::Merge(checked), permit, .. } = write else { return Ok(Readiness::Ready(None)) };
        let Pipeline { table, pending, rows, .. } = pipeline;
        let rows = rows.as_ref().ok_or_else(|| error!(NoPrimaryKey, "table {} has no primary key", table.path))?;
        checked.widen(table)?;
        let lifetime = Lifetime::at(table, || cx.env.is_time_confirmed.then_some(cx.env.wall_ms));
        let known = Known { from_disk: &self.from_disk, from_lake, lifetime: lifetime.as_ref() };
        let held_bytes = permit.size_bytes();
        let charge = |bytes| permit.try_resize(held_bytes + bytes);
        let job = match rows::merge(table, checked, pending, &rows.store, known, &self.ids, charge)? {
            Merged::Changes(changes) => return Ok(Readiness::Ready(Some(changes))),
            Merged::NeedsIds(count) => Job::ReserveIds(count.max(table.options.id_cache)),
            Merged::NeedsDisk(mut keys) => {
                let (reader, own_count) = (rows.store.reader(), keys.len());
                if !std::mem::replace(is_covered, true) {
                    self.read_ahead(&mut keys, pipeline)?;
                }
                let purpose = if keys.len() > own_count { RowsFor::ReadAhead } else { RowsFor::Write };
                self.asked = (keys.clone(), Some(purpose));
                Job::ReadRows { reader, keys, purpose }
            }
            Merged::NeedsLake(keys) => {
                let own_keys = keys.iter().map(|key| key.slice_ref(historical::split_key(key).unwrap_or_default().1));
                let partition = checked.original.as_ref().expect("only a historical write asks the lake").name.clone();
                let job = Job::AskLake { table: table.clone(), partition, keys: own_keys.collect() };
                self.asked = (keys, None);
                job
            }
        };
        // It is at the head of its line, and those behind it hold memory that only its end will free.
        self.waiting[0].write.permit.force(held_bytes + self.asked.0.len() * ASKED_KEY_BYTES);
        cx.start(Task::Role(RoleTask::Fetch), job);
        Ok(Readiness::Blocked)
    }

    /// Adds the keys that the writes after the first will need.
    fn read_ahead(&mut self, keys: &mut Vec<Bytes>, pipeline: &mut Pipeline<S>) -> Result<(), Fault> {
        let (Pipeline { table, pending, rows: Some(rows), .. }, mut size_bytes) = (pipeline, 0) else { return Ok(()) };
        for (place, Waiting { write, is_covered, .. }) in self.waiting.iter_mut().enumerate() {
            let Content::Merge(checked) = &write.content else { break };
            size_bytes += checked.batch.size_bytes();
            if size_bytes > READ_AHEAD_BYTES {
                break;
            }
            if place > 0 {
                keys.extend(rows::unknown_keys(table, checked, pending, &rows.store)?);
                *is_covered = true;
            }
        }
        Ok(())
    }

    fn append(
        &mut self,
        Write { content, mut permit, .. }: Write<S>,
        merged: Option<Changes>,
        pipeline: &mut Pipeline<S>,
        base: &mut Base<S>,
        cx: &mut Context<S>,
    ) -> Result<Receipt> {
        let (merged, rest) = merged.map(|Changes { batch, ids, outcomes }| (batch, (ids, outcomes))).unzip();
        let (writer, (ids, outcomes)) = (writer_of(&content), rest.unzip());
        let (changes, schema_id) = match content {
            Content::Merge(_) => (merged.expect("a merge is ready only with its changes"), pipeline.table.schema_id),
            Content::Append(append) => (append.changes, append.schema_id),
            Content::Adopt(original, _) => (ChangeBatchBuilder::for_original(&original, 0), pipeline.table.schema_id),
        };
        let summary = base.log.held().summary();
        let time_ms = cx.env.wall_ms.max(summary.last_time_ms);
        let mut batch = changes.finish(schema_id, summary.end, base.order().leader_epoch, time_ms, writer);
        if cx.env.format_level >= FormatLevel::SECOND {
            self.packer.pack(&mut batch);
        }
        permit.try_resize(rows::cost_bytes(&batch))?;
        base.log.append(&batch, batch.header.count, cx)?;
        let offsets = batch.header.base_offset..batch.header.end_offset();
        pipeline.rules.on_append(offsets.end, cx.env.now);
        pipeline.pending.push(batch, Some(permit));
        if let Some(ids) = ids {
            self.ids = ids;
        }
        Ok(Receipt { offsets, outcomes: outcomes.unwrap_or_default() })
    }

    /// Takes the first write off if what it needs cannot be had.
    pub fn on_fetched(
        &mut self,
        outcome: Outcome<S>,
        pipeline: &mut Pipeline<S>,
        base: &Base<S>,
    ) -> Option<Verdict<S>> {
        let Waiting { write, from_lake, .. } = self.waiting.front_mut().expect("the first write stays in line");
        let (asked, purpose) = std::mem::take(&mut self.asked);
        let mut charge = |values: &[Bytes]| {
            write.permit.try_resize(write.permit.size_bytes() + values.iter().map(Bytes::len).sum::<usize>())
        };
        let taken = match outcome {
            Outcome::Ids(block) => block.map(|block| self.ids.add(block)).map_err(Fault::from),
            // The others' rows may be to blame, so each write will ask for its own.
            Outcome::Values(Err(fault)) if purpose == Some(RowsFor::ReadAhead) && !fault.is_grave() => Ok(()),
            Outcome::Values(read) => read.and_then(|(values, permit)| {
                if purpose == Some(RowsFor::ReadAhead) {
                    self.permit = Some(permit);
                } else {
                    drop(permit);
                    charge(&values)?;
                }
                // Nothing has been logged since they were asked for, and only historical entries change otherwise.
                if let Some(rows) = pipeline.rows.as_mut().filter(|_| !base.order().lifecycle.historical) {
                    rows.store.remember(&asked, &values);
                }
                self.from_disk.extend(asked.into_iter().zip(values));
                Ok(())
            }),
            Outcome::LakeValues(read) => read.map_err(Fault::from).and_then(|values| {
                charge(&values)?;
                from_lake.extend(asked.into_iter().zip(values));
                Ok(())
            }),
            _ => mismatched(RoleTask::Fetch),
        };
        let fault = taken.err()?;
        let Waiting { caller, write, .. } = self.take_first()?;
        Some(Verdict { caller, acks: write.acks, outcome: Err(fault) })
    }
}

fn writer_of(content: &Content) -> Option<WriterSequence> {
    match content {
        Content::Merge(checked) => checked.batch.writer,
        Content::Append(append) => append.writer,
        Content::Adopt(_, writer) => Some(*writer),
    }
}

/// Gives the offsets of the batch that the write repeats, if it does.
fn admit<S: Store>(
    write: &Write<S>,
    pipeline: &Pipeline<S>,
    base: &Base<S>,
    cx: &Context<S>,
) -> Result<Option<Range<Offset>>> {
    let (order, bucket) = (base.order(), cx.id.bucket);
    if order.step_down {
        return Err(base.not_leader(cx));
    }
    // Otherwise the same permission could cover the loss of this write.
    if order.accept_loss && cx.settings.has_coordinator && !Safeguard::PermissionUsedOnce.is_off() {
        bail!(NotLeaderOrFollower, "the coordinator has yet to hear that the forced election is over");
    }
    if write.acks == Acks::All && order.below_min_in_sync() {
        let (in_sync, needed) = (order.isr.len(), order.min_in_sync);
        bail!(NotEnoughReplicas, "{in_sync} replicas of bucket {bucket} are in sync, but {needed} must be");
    }
    let original = match &write.content {
        Content::Merge(checked) => checked.original.as_ref(),
        Content::Append(_) => None,
        Content::Adopt(original, _) => Some(original),
    };
    if original.is_some() != order.lifecycle.historical {
        bail!(InvalidPartition, "only the historical partition takes an original partition, and it needs one");
    }
    let scoped = writer_of(&write.content).map(|writer| writer.within(original.map_or(0, |original| original.id)));
    let writers = &base.log.held().summary().writers;
    let judged = scoped.map_or(Ok(None), |writer| writers.judge(writer, write.sequences == Sequences::Sparse));
    if let Ok(Some(repeated)) = judged {
        return Ok(Some(repeated));
    }
    // Before any complaint about the sequence, which the refusal of an earlier batch would explain.
    if order.lifecycle.stage != Stage::Open {
        bail!(NotLeaderOrFollower, "the partition is frozen until the lake has all of it; try again");
    }
    judged?;
    if pipeline.pending.size_bytes() > cx.settings.pending_bytes_max || cx.env.memtables == Memtables::OverBudget {
        bail!(Overloaded, "bucket {bucket} has too many writes waiting to be replicated or flushed");
    }
    cx.check_space(SpaceFor::NewWrites)?;
    Ok(None)
}
