//! The write path: check the sequence, merge, append. A write that needs old rows from the disk or the lake, or
//! auto-increment values, gets them from a job while later writes wait in line behind it. It is then checked and
//! merged afresh, so nothing is staged meanwhile.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;

use super::pipeline::Pipeline;
use crate::Fault;
use crate::log::LogOps;
use crate::model::{Error, ErrorCode, Offset, Result, Safeguard, Stage, bail, error};
use crate::record::{ChangeBatchBuilder, WriterSequence};
use crate::replica::base::Base;
use crate::replica::context::{Context, RoleTask, Task, mismatched};
use crate::replica::jobs::{Job, Outcome, RowsFor};
use crate::replica::messages::{Acks, Content, Sequences, Write};
use crate::replica::store::{Listener, Memtables, SpaceFor, Store};
use crate::rows::{self, Fetched, Ids, Merged, Permit, RowOps, historical};

/// What a key takes besides its bytes, while its old row is fetched and then kept.
const ASKED_KEY_BYTES: usize = 112;

/// The writes that are not logged yet, in their order.
pub struct Line<S: Store> {
    waiting: VecDeque<Waiting<S>>,
    ids: Ids,
}

struct Waiting<S: Store> {
    caller: S::Caller,
    write: Write<S>,
    fetched: Fetched,
    /// The keys that a job is fetching.
    asked: Vec<Bytes>,
}

/// A write that has left the line.
pub struct Verdict<S: Store> {
    pub caller: S::Caller,
    pub acks: Acks,
    /// The batch's offsets, which for a repeat are the original's.
    pub outcome: Result<Range<Offset>, Fault>,
}

enum Readiness {
    Repeat(Range<Offset>),
    Blocked,
    /// With the changes of a merge, and the auto-increment values that it has left.
    Ready(Option<(ChangeBatchBuilder, Ids)>),
}

impl<S: Store> Line<S> {
    pub fn new() -> Self {
        Self { waiting: VecDeque::new(), ids: Ids::default() }
    }

    pub fn join(&mut self, caller: S::Caller, write: Write<S>) {
        self.waiting.push_back(Waiting { caller, write, fetched: Fetched::default(), asked: Vec::new() });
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
        let first = self.waiting.front_mut().filter(|_| !cx.is_running(Task::Role(RoleTask::Fetch)))?;
        let readiness = prepare(first, &self.ids, pipeline, base, cx);
        if let Ok(Readiness::Blocked) = readiness {
            return None;
        }
        let Waiting { caller, write, .. } = self.waiting.pop_front()?;
        let acks = write.acks;
        let outcome = readiness.and_then(|readiness| match readiness {
            Readiness::Repeat(offsets) => Ok(offsets),
            Readiness::Ready(merged) => Ok(self.append(write, merged, pipeline, base, cx)?),
            Readiness::Blocked => unreachable!("it would have stayed in line"),
        });
        Some(Verdict { caller, acks, outcome })
    }

    fn append(
        &mut self,
        Write { content, mut permit, .. }: Write<S>,
        merged: Option<(ChangeBatchBuilder, Ids)>,
        pipeline: &mut Pipeline<S>,
        base: &mut Base<S>,
        cx: &mut Context<S>,
    ) -> Result<Range<Offset>> {
        let (writer, (merged, ids)) = (writer_of(&content), merged.unzip());
        let (changes, schema_id) = match content {
            Content::Merge(_) => (merged.expect("a merge is ready only with its changes"), pipeline.table.schema_id),
            Content::Append(append) => (append.changes, append.schema_id),
            Content::Adopt(original, _) => (ChangeBatchBuilder::for_original(&original, 0), pipeline.table.schema_id),
        };
        let summary = base.log.held().summary();
        let time_ms = cx.env.wall_ms.max(summary.last_time_ms);
        let batch = changes.finish(schema_id, summary.end, base.order().leader_epoch, time_ms, writer);
        permit.try_resize(rows::cost_bytes(&batch))?;
        base.log.append(&batch, batch.header.count, cx)?;
        let offsets = batch.header.base_offset..batch.header.end_offset();
        pipeline.rules.on_append(offsets.end, cx.env.now);
        pipeline.pending.push(batch, Some(permit));
        if let Some(ids) = ids {
            self.ids = ids;
        }
        Ok(offsets)
    }

    /// Takes the first write off if what it needs cannot be had.
    pub fn on_fetched(&mut self, outcome: Outcome<S>, pipeline: &Pipeline<S>, base: &Base<S>) -> Option<Verdict<S>> {
        let Waiting { write, fetched, asked, .. } = self.waiting.front_mut().expect("the first write stays in line");
        let mut charge = |values: &[Bytes]| {
            write.permit.try_resize(write.permit.size_bytes() + values.iter().map(Bytes::len).sum::<usize>())
        };
        let taken = match outcome {
            Outcome::Ids(block) => block.map(|block| self.ids.add(block)).map_err(Fault::from),
            Outcome::Values(read) => read.and_then(|(values, permit)| {
                drop(permit);
                charge(&values)?;
                // Nothing has been logged since they were asked for, and only historical entries change otherwise.
                if let Some(rows) = pipeline.rows.as_ref().filter(|_| !base.order().lifecycle.historical) {
                    let found = asked.iter().zip(&values).filter(|(_, value)| !value.is_empty());
                    found.for_each(|(key, value)| rows.store.remember(key, value));
                }
                fetched.from_disk.extend(asked.drain(..).zip(values));
                Ok(())
            }),
            Outcome::LakeValues(read) => read.map_err(Fault::from).and_then(|values| {
                charge(&values)?;
                fetched.from_lake.extend(asked.drain(..).zip(values));
                Ok(())
            }),
            _ => mismatched(RoleTask::Fetch),
        };
        let fault = taken.err()?;
        let Waiting { caller, write, .. } = self.waiting.pop_front()?;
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

fn prepare<S: Store>(
    waiting: &mut Waiting<S>,
    ids: &Ids,
    pipeline: &mut Pipeline<S>,
    base: &mut Base<S>,
    cx: &mut Context<S>,
) -> Result<Readiness, Fault> {
    if let Some(offsets) = admit(&waiting.write, pipeline, base, cx)? {
        return Ok(Readiness::Repeat(offsets));
    }
    if !base.log.make_room(cx)? {
        return Ok(Readiness::Blocked);
    }
    let Content::Merge(checked) = &mut waiting.write.content else { return Ok(Readiness::Ready(None)) };
    let Pipeline { table, pending, rows, .. } = pipeline;
    let rows = rows.as_ref().ok_or_else(|| error!(NoPrimaryKey, "table {} has no primary key", table.path))?;
    checked.widen(table)?;
    let (held_bytes, permit) = (waiting.write.permit.size_bytes(), &mut waiting.write.permit);
    let charge = |bytes| permit.try_resize(held_bytes + bytes);
    let job = match rows::merge(table, checked, pending, &rows.store, &waiting.fetched, ids, charge)? {
        Merged::Changes(changes, ids) => return Ok(Readiness::Ready(Some((changes, ids)))),
        Merged::NeedsIds(count) => Job::ReserveIds(count.max(table.options.id_cache)),
        Merged::NeedsDisk(keys) => {
            waiting.asked.clone_from(&keys);
            Job::ReadRows { reader: rows.store.reader(), keys, purpose: RowsFor::Write }
        }
        Merged::NeedsLake(keys) => {
            let own_keys = keys.iter().map(|key| key.slice_ref(historical::split_key(key).unwrap_or_default().1));
            let partition = checked.original.as_ref().expect("only a historical write asks the lake").name.clone();
            let job = Job::AskLake { table: table.clone(), partition, keys: own_keys.collect() };
            waiting.asked = keys;
            job
        }
    };
    // It is at the head of its line, and those behind it hold memory that only its end will free.
    permit.force(held_bytes + waiting.asked.iter().map(|key| key.len() + ASKED_KEY_BYTES).sum::<usize>());
    cx.start(Task::Role(RoleTask::Fetch), job);
    Ok(Readiness::Blocked)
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
