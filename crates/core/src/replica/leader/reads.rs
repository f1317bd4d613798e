//! Answers the reads that have passed the gate. A lookup that misses the caches becomes a job.

use bytes::Bytes;

use super::gate::{Asked, Question};
use super::pipeline::Pipeline;
use crate::Fault;
use crate::log::LogOps;
use crate::model::{Error, LostOffsets, Offset, Result, Stage, bail, error};
use crate::replica::base::Base;
use crate::replica::context::{Context, RoleTask, Task};
use crate::replica::jobs::{Job, JobId, RowsFor};
use crate::replica::messages::{Answer, Effect, IfSealed, LogView, Read, RowsView};
use crate::replica::open_rows::OpenRows;
use crate::replica::store::{Listener, LogRead, Store};
use crate::rows::{Cached, RowOps, Values};

pub struct Reads<S: Store> {
    cold: Vec<ColdLookup<S>>,
    /// Changelog readers to wake when the high watermark rises.
    sleepers: Vec<S::Sleeper>,
}

struct ColdLookup<S: Store> {
    job: JobId,
    caller: S::Caller,
    keys: Vec<Bytes>,
    /// How far the rows were when the job began.
    applied: Offset,
    _permit: S::Permit,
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
                let count = is_counted.then_some(rows.store.applied().rows);
                Answer::Rows(RowsView { reader: rows.store.reader(), count, opening: base.opening() })
            }),
            Question::Read(Read::Changes { offset, sleeper }) => {
                let offset = offset.unwrap_or(log.start());
                if offset >= high_watermark {
                    self.sleepers.push(sleeper);
                }
                // A log table is its log, so what is left of that is the whole table.
                let end = if pipeline.table.is_log() { Ok(Offset::MAX) } else { unbroken_until(log, offset) };
                end.and_then(|end| log.read(offset, high_watermark.min(end))).map(|read| log_view(read, base))
            }
            Question::Read(Read::Offsets { time_ms }) => {
                Ok(log_view(time_ms.map(|time_ms| log.plan_read_from_time(time_ms, high_watermark)), base))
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
        match cached_values::<S>(&rows.store, &keys, &mut permit) {
            Ok(Some(values)) => cx.reply(caller, Ok(Answer::Values((values, permit)))),
            // The job reads every key, so that the values are of one moment.
            Ok(None) => {
                let read = Job::ReadRows { reader: rows.store.reader(), keys: keys.clone(), purpose: RowsFor::Lookup };
                let job = cx.start(Task::Role(RoleTask::Lookup), read);
                self.cold.push(ColdLookup { job, caller, keys, applied: rows.applied_offset(), _permit: permit });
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
        pipeline: &Pipeline<S>,
        base: &Base<S>,
        cx: &mut Context<S>,
    ) -> Result<(), Fault> {
        let place = self.cold.iter().position(|lookup| lookup.job == job).expect("each job has its lookup");
        let ColdLookup { caller, keys, applied, .. } = self.cold.swap_remove(place);
        let unchanged = pipeline.rows.as_ref().filter(|rows| rows.applied_offset() == applied);
        if let (Ok((values, _)), Some(rows), false) = (&read, unchanged, base.order().lifecycle.historical) {
            let found = keys.iter().zip(values).filter(|(_, value)| !value.is_empty());
            found.for_each(|(key, value)| rows.store.remember(key, value));
        }
        let fault = read.as_ref().err().cloned();
        cx.reply(caller, read.map(Answer::Values).map_err(Error::from));
        fault.map_or(Ok(()), Fault::escalate)
    }
}

pub fn log_view<S: Store>(read: Option<LogRead<S>>, base: &Base<S>) -> Answer<S> {
    let (log, high_watermark) = (base.log.held(), base.log.high_watermark());
    let lost = log.summary().lost.within(log.start()..high_watermark);
    Answer::Log(Box::new(LogView { read, log_start: log.start(), high_watermark, lost, opening: base.opening() }))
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
        .ok_or_else(|| error!(NotLeaderOrFollower, "the partition is being retired"))
}

/// `None` if any of them takes the disk.
fn cached_values<S: Store>(
    rows: &S::Rows,
    keys: &[Bytes],
    permit: &mut S::Permit,
) -> Result<Option<Vec<Bytes>>, Fault> {
    let mut values = Values::new(keys.len(), RowsFor::Lookup.limit_bytes());
    for keys in keys.chunks(Values::KEYS_AT_ONCE) {
        let cached = rows.get_cached(keys.iter().map(|key| &key[..]))?;
        if cached.iter().any(|value| matches!(value, Cached::Unknown)) {
            return Ok(None);
        }
        values.extend(
            cached.iter().map(|value| if let Cached::Found(value) = value { &value[..] } else { &[] }),
            permit,
        )?;
    }
    Ok(Some(values.finish()))
}

/// A reader who was let past lost changes would end up with other rows than the table has.
fn unbroken_until(log: &impl LogOps, offset: Offset) -> Result<Offset> {
    match log.summary().lost.next_from(offset).filter(|_| offset >= log.start()) {
        Some(lost) if lost.contains(&offset) => {
            let (span, end) = (LostOffsets::from_iter([lost.clone()]), lost.end);
            bail!(OffsetOutOfRange, "the changelog has lost {span} to damage; it goes on at offset {end}")
        }
        later => Ok(later.map_or(Offset::MAX, |lost| lost.start)),
    }
}
