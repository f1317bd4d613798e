//! A replica's way out: wait for its jobs, close its storage, record that, and delete its files if it was told to.
//! The ledger marks it deleted before they go. After a crash in between, it is told again.

use super::base::Base;
use super::context::{Context, EndTask, Task};
use super::jobs::{Job, Unflushed};
use super::ledger::{Entry, Line};
use super::messages::{Answer, Effect};
use super::permission::Permission;
use super::store::Store;
use crate::model::{Error, Result, error};

pub(super) struct Ending<S: Store> {
    pub callers: Vec<S::Caller>,
    /// `None` if the files are kept.
    deletion: Option<Permission>,
    stage: Stage,
    /// A log that could not be synced keeps the server from calling its stop clean.
    pub sync_failure: Option<Error>,
}

#[derive(PartialEq)]
enum Stage {
    Closing,
    Recording,
    Deleting,
    Over,
}

pub(super) fn refusal() -> Error {
    error!(Unavailable, "the replica is being closed")
}

impl<S: Store> Ending<S> {
    pub fn new(deletion: Option<Permission>) -> Self {
        Self { callers: Vec::new(), deletion, stage: Stage::Closing, sync_failure: None }
    }

    pub fn is_over(&self) -> bool {
        self.stage == Stage::Over
    }

    pub fn step(&mut self, base: &mut Base<S>, cx: &mut Context<S>) {
        if self.stage != Stage::Closing {
            return;
        }
        let deletes = self.deletion.is_some();
        let are_rows_closed = base.rows.shut(if deletes { Unflushed::Drop } else { Unflushed::Flush }, cx);
        if !deletes {
            base.log.sync(cx);
        }
        if !are_rows_closed || base.log.is_busy(cx) {
            return;
        }
        self.stage = Stage::Recording;
        if deletes {
            // Closing a file that is already deleted would free its blocks, on this thread.
            base.log.close();
        }
        let Some(order) = base.assignment.known().cloned() else { return self.on_done(Ok(()), cx) };
        let high_watermark = if deletes { 0 } else { base.log.durable_watermark() };
        let entry = Entry { order, high_watermark, deleted_at_ms: deletes.then_some(cx.env.wall_ms) };
        cx.start(Task::End(EndTask::Record), Job::Record(Line::Replica(cx.id, Box::new(entry))));
    }

    pub fn on_done(&mut self, outcome: Result<()>, cx: &mut Context<S>) {
        if let Some(permission) = self.deletion.take_if(|_| outcome.is_ok()) {
            self.stage = Stage::Deleting;
            self.sync_failure = None;
            cx.start(Task::End(EndTask::Delete), Job::Delete(permission));
            return;
        }
        self.stage = Stage::Over;
        cx.emit(Effect::End);
        let outcome = outcome.and(self.sync_failure.take().map_or(Ok(()), Err));
        self.callers.drain(..).for_each(|caller| cx.reply(caller, outcome.clone().map(|()| Answer::Done)));
    }
}
