//! A leader's snapshots: a checkpoint, its upload, and a commit through the coordinator. Whatever the outcome,
//! nothing remote is deleted here: only the coordinator knows what was committed.

use std::time::Duration;

use crate::Fault;
use crate::archive;
use crate::log::LogOps;
use crate::model::{ErrorCode, Offset, Result, SnapshotRef};
use crate::replica::base::Base;
use crate::replica::context::{Context, RoleTask, Task, mismatched};
use crate::replica::jobs::{Job, Outcome, Uploaded};
use crate::replica::open_rows::OpenRows;
use crate::replica::store::Store;
use crate::rows::RowOps;

const RETRY_MS: i64 = 2000;
const COMMIT_PAUSE: Duration = Duration::from_secs(1);
const TASK: Task = Task::Role(RoleTask::Snapshot);

pub struct Snapshots {
    due_ms: i64,
    last_id: u64,
    stage: Stage,
}

enum Stage {
    Idle,
    /// With the snapshot whose files it may share.
    Copying {
        base: Option<SnapshotRef>,
    },
    Committing {
        uploaded: Uploaded,
        has_warned: bool,
    },
    Pausing(Uploaded),
}

impl Snapshots {
    pub fn new(due_ms: i64) -> Self {
        Self { due_ms, last_id: 0, stage: Stage::Idle }
    }

    pub fn on_tick<S: Store>(&mut self, rows: &OpenRows<S>, base: &Base<S>, cx: &mut Context<S>) {
        let (order, log, now_ms) = (base.order(), base.log.held(), cx.env.wall_ms);
        let newest = order.snapshots.last().copied();
        let covered = newest.map_or(0, |snapshot| snapshot.offset);
        // With a gap between snapshot and log, no other replica could be rebuilt.
        let log_start = archive::log_start(order, log);
        let has_gap = covered < log_start.max(log.summary().lost.end_up_to(Offset::MAX));
        let is_due = now_ms >= self.due_ms || (has_gap && now_ms >= self.last_id as i64 + RETRY_MS);
        let is_possible =
            !order.lifecycle.historical && !order.is_closing() && cx.settings.has_coordinator && !cx.is_disk_full();
        if is_due && is_possible && matches!(self.stage, Stage::Idle) && covered < base.log.high_watermark() {
            self.last_id = (now_ms as u64).max(self.last_id + 1).max(newest.map_or(0, |snapshot| snapshot.id + 1));
            // A gap means that a later snapshot was broken, perhaps in a file that it shared with this one.
            self.stage = Stage::Copying { base: newest.filter(|_| covered >= log_start) };
            cx.start(TASK, Job::Checkpoint(rows.store.reader()));
        }
    }

    pub fn on_done<S: Store>(
        &mut self,
        outcome: Outcome<S>,
        replica: &Base<S>,
        cx: &mut Context<S>,
    ) -> Result<(), Fault> {
        let (stage, job) = match (std::mem::replace(&mut self.stage, Stage::Idle), outcome) {
            (Stage::Copying { base }, Outcome::Checkpoint(Ok((checkpoint, applied)))) => {
                let attempt =
                    SnapshotRef { id: self.last_id, leader_epoch: replica.order().leader_epoch, ..Default::default() };
                let log = replica.log.held().summary().rewound(applied.offset);
                (Stage::Copying { base }, Job::Upload { checkpoint, attempt, base, log })
            }
            (Stage::Copying { .. }, Outcome::Uploaded(Ok(uploaded))) => {
                (Stage::Committing { uploaded, has_warned: false }, Job::CommitSnapshot(uploaded))
            }
            // Retried for as long as this replica leads, so that no uploads pile up while no coordinator answers.
            (Stage::Committing { uploaded, has_warned }, Outcome::Done(Err(fault))) if is_unanswered(&fault) => {
                if !has_warned {
                    tracing::warn!(bucket = %cx.id, "a snapshot's commit is unanswered: {fault}");
                }
                (Stage::Pausing(uploaded), Job::Wait(COMMIT_PAUSE))
            }
            (Stage::Pausing(uploaded), Outcome::Done(_)) => {
                (Stage::Committing { uploaded, has_warned: true }, Job::CommitSnapshot(uploaded))
            }
            (Stage::Committing { .. }, Outcome::Done(Ok(()))) => {
                self.due_ms = cx.env.wall_ms + cx.settings.snapshot_interval.as_millis() as i64;
                return Ok(());
            }
            (_, Outcome::Checkpoint(Err(fault)) | Outcome::Uploaded(Err(fault)) | Outcome::Done(Err(fault))) => {
                tracing::warn!(bucket = %cx.id, "a snapshot failed: {fault}");
                let interval_ms = cx.settings.snapshot_interval.as_millis() as i64;
                self.due_ms = cx.env.wall_ms + (interval_ms / 10).max(RETRY_MS).min(interval_ms);
                return fault.escalate();
            }
            _ => mismatched(TASK),
        };
        self.stage = stage;
        cx.start(TASK, job);
        Ok(())
    }
}

fn is_unanswered(fault: &Fault) -> bool {
    matches!(fault.cause.code, ErrorCode::Unavailable | ErrorCode::NotCoordinator | ErrorCode::RequestTimedOut)
}
