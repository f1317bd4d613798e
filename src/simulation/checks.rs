//! The promises, checked by an observer who sees every replica and client at once.
//!
//! The bucket holds one row, and every write adds to it. So its committed totals only rise, and
//! linearizability comes down to this: no answer is below one that was given before it was asked for.

use std::collections::{BTreeMap, BTreeSet};

use super::log::Record;
use crate::cluster::Bucket;
use crate::model::{Epoch, NodeId, Offset};
use crate::record::WriterSequence;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Violation {
    TwoLeaders,
    ReplicasDisagree,
    CommittedRecordLost,
    AppliedTwice,
    AcknowledgedButNotApplied,
    WriteOutOfOrder,
    StaleRead,
    UncommittedRead,
    NoRecovery,
    Panic,
}

/// What a schedule must reach for the checks to mean anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Milestone {
    Election,
    EligibleElected,
    ElectedByLogs,
    Handover,
    Move,
    IsrShrunk,
    IsrGrown,
    MemberRefused,
    OrderFenced,
    Truncation,
    WriteAcknowledged,
    DuplicateRecognised,
    ReadUnderLease,
    ReadConfirmed,
    ReadDeferred,
    ConfirmationDenied,
    LeaderFailed,
    TailLost,
    DiskWiped,
    CleanShutdown,
    CoordinatorChanged,
}

impl Milestone {
    pub const COUNT: usize = Self::CoordinatorChanged as usize + 1;
}

#[derive(Default)]
pub struct Observer {
    /// The first one, which ends the schedule.
    pub violation: Option<(Violation, String)>,
    pub reached: BTreeMap<Milestone, u64>,
    /// Formatting is slow, so a trace is kept only on request.
    pub trace: Option<Vec<String>>,
    pub committed: Vec<Record>,
    /// The highest total that any client has been told of.
    pub known_total: u64,
    applied: BTreeSet<(i64, i32)>,
    leaders: BTreeMap<Epoch, NodeId>,
    last_committing_epoch: Epoch,
}

impl Observer {
    pub fn note(&mut self, line: impl FnOnce() -> String) {
        if let Some(trace) = &mut self.trace {
            trace.push(line());
        }
    }

    pub fn reach(&mut self, milestone: Milestone) {
        *self.reached.entry(milestone).or_default() += 1;
    }

    pub fn fail(&mut self, violation: Violation, detail: String) {
        self.violation.get_or_insert((violation, detail));
    }

    /// `proposed` says whether a leader asked for the change.
    pub fn on_decision(&mut self, before: &Bucket, after: &Bucket, proposed: bool) {
        let (old, new) = (&before.state, &after.state);
        if old.bucket_epoch == new.bucket_epoch {
            return;
        }
        self.note(|| format!("        now {after:?}"));
        let elected = new.leader.filter(|_| new.leader_epoch > old.leader_epoch);
        for (happened, milestone) in [
            (elected.is_some(), Milestone::Election),
            (elected.is_some_and(|id| old.eligible.contains(&id)), Milestone::EligibleElected),
            (elected.is_some() && before.awaits_logs(), Milestone::ElectedByLogs),
            (elected.is_some() && old.step_down, Milestone::Handover),
            (new.replicas.len() < old.replicas.len() && !old.joining.is_empty(), Milestone::Move),
            (proposed && old.isr.iter().any(|id| !new.isr.contains(id)), Milestone::IsrShrunk),
            (proposed && new.isr.iter().any(|id| !old.isr.contains(id)), Milestone::IsrGrown),
        ] {
            if happened {
                self.reach(milestone);
            }
        }
    }

    pub fn on_leading(&mut self, server: NodeId, epoch: Epoch, log: &[Record]) {
        let first = *self.leaders.entry(epoch).or_insert(server);
        if first != server {
            self.fail(Violation::TwoLeaders, format!("servers {first} and {server} led in epoch {epoch}"));
        }
        // One whose order came late may have been overtaken already.
        if epoch >= self.last_committing_epoch && !log.starts_with(&self.committed) {
            let detail = format!("server {server} leads in epoch {epoch} without all that is committed");
            self.fail(Violation::CommittedRecordLost, detail);
        }
    }

    /// A replica's high watermark has passed `records`, which begin at offset `from`.
    pub fn on_committed(&mut self, server: NodeId, epoch: Epoch, from: Offset, records: &[Record]) {
        for (offset, record) in (from as usize..).zip(records) {
            match self.committed.get(offset) {
                Some(known) if known == record => {}
                Some(known) => {
                    let detail = format!("server {server} has {record:?} where {known:?} was committed");
                    self.fail(Violation::ReplicasDisagree, detail);
                }
                None => {
                    if !self.applied.insert((record.writer().id, record.writer().sequence)) {
                        self.fail(Violation::AppliedTwice, format!("{record:?} repeats a committed write"));
                    }
                    self.committed.push(*record);
                    self.last_committing_epoch = self.last_committing_epoch.max(epoch);
                }
            }
        }
    }

    pub fn on_truncation(&mut self, server: NodeId, end: Offset, log: &[Record]) {
        if let Some(first) = log.get(end as usize).filter(|first| self.committed.get(end as usize) == Some(first)) {
            self.fail(Violation::CommittedRecordLost, format!("server {server} cuts off {first:?}"));
        }
    }

    /// `known_before` is the known total of when the write was first sent.
    pub fn on_acknowledged(&mut self, writer: WriterSequence, offset: Offset, known_before: u64) {
        self.reach(Milestone::WriteAcknowledged);
        match self.committed.get(offset as usize).filter(|record| record.writer() == writer) {
            None => self.fail(Violation::AcknowledgedButNotApplied, format!("{writer:?} is not at offset {offset}")),
            Some(record) if record.total <= known_before => {
                self.fail(Violation::WriteOutOfOrder, format!("{record:?} precedes the total {known_before}"))
            }
            Some(record) => self.known_total = self.known_total.max(record.total),
        }
    }

    pub fn on_read(&mut self, server: NodeId, total: u64, known_before: u64) {
        if total < known_before {
            self.fail(Violation::StaleRead, format!("server {server} answered {total} after {known_before} was known"));
        } else if total > 0 && self.committed.binary_search_by_key(&total, |record| record.total).is_err() {
            self.fail(
                Violation::UncommittedRead,
                format!("server {server} answered {total}, which was never committed"),
            );
        }
        self.known_total = self.known_total.max(total);
    }
}
