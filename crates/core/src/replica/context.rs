//! What every part of a replica works with during one call: the world as sampled, the job table, and the effects.

use super::jobs::{Job, JobId};
use super::messages::{Answer, Effect};
use super::store::{Env, Settings, SpaceFor, Store};
use crate::model::{BucketId, Error, NodeId, Offset, Result, SnapshotRef};

/// Why a job was started.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Task {
    RecordOrder,
    /// Nothing depends on how it ends.
    Unwatched,
    Log(LogTask),
    Rows(RowsTask),
    /// These end with the role.
    Role(RoleTask),
    End(EndTask),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum LogTask {
    LowerWatermark { from: Offset },
    Open,
    Survey,
    Sync,
    Roll,
    Trim,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum RowsTask {
    OpenLocal,
    Replace,
    ReadManifest(SnapshotRef),
    Download(SnapshotRef),
    Warm,
    Replay,
    Recount,
    Close,
    Delete,
    Pause,
    Flush,
    FindTiered,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum RoleTask {
    FollowerPause,
    ReadManifest(SnapshotRef),
    Download(SnapshotRef),
    ReadTail,
    ApplyPause,
    DrainLimit,
    /// For the first write in line.
    Fetch,
    Confirm,
    Lookup,
    Ship(NodeId),
    Snapshot,
    Archive,
    ReadArchiveEnd,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum EndTask {
    Record,
    Delete,
}

/// The jobs whose outcomes are still wanted.
#[derive(Default)]
pub(super) struct JobTable {
    last_id: u64,
    running: Vec<(JobId, Task)>,
}

impl JobTable {
    /// `None` for a job that has been cancelled. No other place looks for stale outcomes.
    pub fn finish(&mut self, id: JobId) -> Option<Task> {
        let place = self.running.iter().position(|(running, _)| *running == id)?;
        Some(self.running.swap_remove(place).1)
    }
}

pub(super) struct Context<'a, S: Store> {
    pub id: BucketId,
    pub settings: &'a Settings,
    pub env: &'a Env<'a>,
    pub jobs: &'a mut JobTable,
    pub out: &'a mut Vec<Effect<S>>,
}

impl<S: Store> Context<'_, S> {
    pub fn server(&self) -> NodeId {
        self.settings.server
    }

    pub fn emit(&mut self, effect: Effect<S>) {
        self.out.push(effect);
    }

    pub fn reply(&mut self, caller: S::Caller, answer: Result<Answer<S>>) {
        self.emit(Effect::Reply(caller, answer));
    }

    pub fn refuse(&mut self, callers: impl IntoIterator<Item = S::Caller>, error: &Error) {
        self.out.extend(callers.into_iter().map(|caller| Effect::Reply(caller, Err(error.clone()))));
    }

    pub fn start(&mut self, task: Task, job: Job<S>) -> JobId {
        self.jobs.last_id += 1;
        let id = JobId(self.jobs.last_id);
        self.jobs.running.push((id, task));
        self.emit(Effect::Start(id, job));
        id
    }

    pub fn is_running(&self, task: Task) -> bool {
        self.runs_any(|running| running == task)
    }

    pub fn runs_any(&self, chosen: impl Fn(Task) -> bool) -> bool {
        self.jobs.running.iter().any(|(_, task)| chosen(*task))
    }

    pub fn cancel(&mut self, chosen: impl Fn(Task) -> bool) {
        let cancelled = self.jobs.running.extract_if(.., |(_, task)| chosen(*task));
        self.out.extend(cancelled.map(|(id, _)| Effect::Cancel(id)));
    }

    pub fn cancel_job(&mut self, id: JobId) {
        self.out.extend(self.jobs.finish(id).map(|_| Effect::Cancel(id)));
    }

    pub fn check_space(&self, purpose: SpaceFor) -> Result<()> {
        purpose.check(self.env.disk_free_bytes, self.settings.min_free_bytes)
    }

    pub fn is_disk_full(&self) -> bool {
        self.env.disk_free_bytes < self.settings.min_free_bytes
    }
}

pub(super) fn mismatched(task: impl std::fmt::Debug) -> ! {
    unreachable!("the driver has ended {task:?} with another job's outcome")
}
