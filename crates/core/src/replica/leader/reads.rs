//! Answers the reads that have passed the gate. The keys of a lookup that miss the caches are left to a job.

use bytes::Bytes;

use super::gate::{Asked, Question};
use super::pipeline::Pipeline;
use crate::Fault;
use crate::archive::{self, ArchiveRead};
use crate::log::LogOps;
use crate::model::{Error, Offset, Result, Stage, bail, error};
use crate::replica::base::Base;
use crate::replica::context::{Context, RoleTask, Task};
use crate::replica::jobs::{Job, JobId, RowsFor};
use crate::replica::messages::{Answer, Effect, IfSealed, LogView, Read, RowsView};
use crate::replica::open_rows::OpenRows;
use crate::replica::store::{Listener, LogRead, Store};
use crate::rows::{RowOps, Values};

pub struct Reads<S: Store> {
    cold: Vec<ColdLookup<S>>,
    /// Changelog readers to wake when the high watermark rises.
    sleepers: Vec<S::Sleeper>,
}

struct ColdLookup<S: Store> {
    job: JobId,
    caller: S::Caller,
    keys: Vec<Bytes>,
    /// What the caches knew.
    values: Values,
    /// The places of the keys that the job reads.
    unknown: Vec<usize>,
    /// How far the rows were when the job began.
    applied: Offset,
    permit: S::Permit,
}

impl<S: Store> Reads<S> {
    pub fn new() -> Self {
        Self { cold: Vec::new(), sleepers: Vec::new() }
    }

    pub fn refuse_all(mut self, error: &Error, cx: &mut Context<S>) {
        self.wake_sleepers(cx);
        cx.refuse(self.cold.into_iter().map(|lookup| lookup.caller), error);
    }

    pub fn forget_abandoned(&mut self, cx: &mut Context<S>) {
        self.cold.extract_if(.., |lookup| lookup.caller.is_gone()).for_each(|lookup| cx.cancel_job(lookup.job));
        self.sleepers.retain(|sleeper| !sleeper.is_gone());
    }

    pub fn wake_sleepers(&mut self, cx: &mut Context<S>) {
        cx.out.extend(self.sleepers.drain(..).map(Effect::Wake));
    }

    pub fn serve(
        &mut self,
        (caller, question): Asked<S>,
        pipeline: &Pipeline<S>,
        base: &Base<S>,
        cx: &mut Context<S>,
    ) -> Result<(), Fault> {
        let (log, high_watermark) = (base.log.held(), base.log.high_watermark());
        let answer = match question {
            Question::Refusal { error, .. } => Err(error),
            Question::Read(Read::Lookup { keys, permit }) => match served_rows(IfSealed::Refuse, pipeline, base) {
                Ok(rows) => return self.look_up(caller, keys, permit, rows, cx),
                Err(error) => Err(error),
            },
            Question::Read(Read::Rows(if_sealed)) => served_rows(if_sealed, pipeline, base).map(|rows| {
                let is_counted = pipeline.table.options.full_image && !base.order().lifecycle.historical;
                let applied = rows.store.applied();
                let count = is_counted.then_some(applied.rows);
                Answer::Rows(RowsView { reader: rows.store.reader(), count, applied, opening: base.opening() })
            }),
            Question::Read(Read::Changes { offset, sleeper }) => {
                let offset = offset.unwrap_or_else(|| archive::log_start(base.order(), log));
                if offset >= high_watermark {
                    self.sleepers.push(sleeper);
                }
                view_changes(offset, pipeline.table.is_log(), base)
            }
            Question::Read(Read::Offsets { time_ms }) => {
                let start = archive::log_start(base.order(), log);
                let archived = time_ms.and_then(|_| archive::plan_read(base.order(), log, start, log.start()));
                Ok(log_view(time_ms.map(|time_ms| log.plan_read_from_time(time_ms, high_watermark)), archived, base))
            }
        };
        cx.reply(caller, answer);
        Ok(())
    }

    fn look_up(
        &mut self,
        caller: S::Caller,
        keys: Vec<Bytes>,
        mut permit: S::Permit,
        rows: &OpenRows<S>,
        cx: &mut Context<S>,
    ) -> Result<(), Fault> {
        let mut values = Values::new(keys.len(), RowsFor::Lookup.limit_bytes(), &permit);
        let borrowed = Vec::from_iter(keys.iter().map(|key| &key[..]));
        match rows.store.visit_cached(&borrowed, |place, value| values.copy(place, value, &mut permit)) {
            Ok(unknown) if unknown.is_empty() => cx.reply(caller, Ok(Answer::Values((values.finish(), permit)))),
            Ok(unknown) => {
                let (job, applied) = (start_reading(pick(&keys, &unknown), rows, cx), rows.applied_offset());
                self.cold.push(ColdLookup { job, caller, keys, values, unknown, applied, permit });
            }
            Err(fault) => {
                cx.reply(caller, Err(fault.cause.clone()));
                return fault.escalate();
            }
        }
        Ok(())
    }

    pub fn on_read(
        &mut self,
        job: JobId,
        read: Result<(Vec<Bytes>, S::Permit), Fault>,
        pipeline: &mut Pipeline<S>,
        base: &Base<S>,
        cx: &mut Context<S>,
    ) -> Result<(), Fault> {
        let place = self.cold.iter().position(|lookup| lookup.job == job).expect("each job has its lookup");
        let mut lookup = self.cold.swap_remove(place);
        let found = match read {
            Ok((found, _permit)) => found,
            Err(fault) => {
                cx.reply(lookup.caller, Err(fault.cause.clone()));
                return fault.escalate();
            }
        };
        let rows = pipeline.rows.as_mut().expect("only rows are looked up");
        let (asked, count) = (pick(&lookup.keys, &lookup.unknown), lookup.keys.len());
        let may_have_changed = rows.store.may_have_changed(&asked, lookup.applied);
        if may_have_changed && asked.len() < count {
            // The values must be of one moment, which they are if a job reads them all.
            lookup.values = Values::new(count, RowsFor::Lookup.limit_bytes(), &lookup.permit);
            lookup.job = start_reading(lookup.keys.clone(), rows, cx);
            self.cold.push(ColdLookup { unknown: (0..count).collect(), applied: rows.applied_offset(), ..lookup });
            return Ok(());
        }
        if !may_have_changed && !base.order().lifecycle.historical {
            rows.store.remember(&asked, &found);
        }
        let ColdLookup { caller, mut values, unknown, mut permit, .. } = lookup;
        let adopted = values.adopt(&unknown, found, &mut permit);
        cx.reply(caller, adopted.map(|()| Answer::Values((values.finish(), permit))));
        Ok(())
    }
}

fn pick(keys: &[Bytes], places: &[usize]) -> Vec<Bytes> {
    places.iter().map(|place| keys[*place].clone()).collect()
}

fn start_reading<S: Store>(keys: Vec<Bytes>, rows: &OpenRows<S>, cx: &mut Context<S>) -> JobId {
    let read = Job::ReadRows { reader: rows.store.reader(), keys, purpose: RowsFor::Lookup };
    cx.start(Task::Role(RoleTask::Lookup), read)
}

fn view_changes<S: Store>(offset: Offset, is_log_table: bool, base: &Base<S>) -> Result<Answer<S>> {
    let (order, log) = (base.order(), base.log.held());
    let (start, log_end) = (archive::log_start(order, log), log.end());
    if !(start..=log_end).contains(&offset) {
        bail!(OffsetOutOfRange, "offset {offset} is outside the log, which spans {start} to {log_end}");
    }
    // A log table is its log, so what is left of that is the whole table.
    let end = if is_log_table { Offset::MAX } else { log.summary().lost.unbroken_until(offset)? };
    let end = end.min(base.log.high_watermark());
    let archived = archive::plan_read(order, log, offset, end);
    let read = if offset < log.start() && archived.is_some() { None } else { log.read(offset, end)? };
    Ok(log_view(read, archived, base))
}

pub fn log_view<S: Store>(read: Option<LogRead<S>>, archived: Option<ArchiveRead>, base: &Base<S>) -> Answer<S> {
    let (log, high_watermark) = (base.log.held(), base.log.high_watermark());
    let log_start = archive::log_start(base.order(), log);
    let archive = archive::adjoining(base.order(), log).filter(|archive| archive.start == log_start);
    Answer::Log(Box::new(LogView {
        read,
        archived,
        log_start,
        time_before_start_ms: archive.map(|archive| archive.time_before_start_ms),
        high_watermark,
        lost: log.summary().lost.within(log_start..high_watermark),
        epochs: log.summary().epochs.clone(),
        opening: base.opening(),
    }))
}

fn served_rows<'a, S: Store>(
    if_sealed: IfSealed,
    pipeline: &'a Pipeline<S>,
    base: &Base<S>,
) -> Result<&'a OpenRows<S>> {
    pipeline.table.check_keyed()?;
    let is_open = base.order().lifecycle.stage != Stage::Sealed || if_sealed == IfSealed::Serve;
    pipeline
        .rows
        .as_ref()
        .filter(|_| is_open)
        .ok_or_else(|| error!(NotLeaderOrFollower, "the partition is being retired or dropped"))
}
