//! Sees every replica, decision and client at once, and holds them to the history.

use std::collections::BTreeMap;

use futures::channel::oneshot;
use tabletd_core::cluster::Bucket;
use tabletd_core::log::LogOps;
use tabletd_core::replica::Replica;
use tabletd_format::model::{BucketEpoch, BucketId, LeaderEpoch, NodeId};
use tabletd_format::record::ChangeBatch;

use crate::history::{Check, Era, Violation, show};
use crate::runtime::now;
use crate::store::Memory;
use crate::table::keyed_rows;

macro_rules! milestones {
    ($($name:ident)*) => {
        /// What schedules must reach for the checks to mean anything. Faults can lie in wait for one.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Milestone { $($name),* }

        pub const MILESTONES: &[Milestone] = &[$(Milestone::$name),*];
    };
}

milestones! {
    Election EligibleElected ElectedByLogs ForcedElection ElectedAfterRestore Handover Move IsrShrunk IsrGrown MemberRefused
    Leading Appended Acknowledged ReadAnswered ReadConfirmed ColdRead LakeRead
    Cut CutBelowWatermark Reset Salvaged Trimmed SnapshotCommitted SnapshotDownloaded SnapshotPassedOver Recounted
    SyncFailed LogRotMet RowsRotMet TailLost PagesReordered DiskWiped CleanShutdown CoordinatorChanged
    PortRefused GivenUp
    SegmentUploaded SegmentDeleted ArchiveRead PieceRecovered
    Tiered RowsRetiered Retired WriterAdopted TieredEntriesSought
}

pub struct Observer {
    /// The first one, which ends the schedule.
    pub violation: Option<(Violation, String)>,
    pub reached: [u64; MILESTONES.len()],
    /// Formatting is slow, so a trace is kept only on request.
    pub trace: Option<Vec<String>>,
    pub eras: Vec<Era>,
    /// Under `log.sync=interval`, a power cut has taken batches that may have been acknowledged.
    pub has_lost_unsynced: bool,
    pub ambush: Option<(Milestone, oneshot::Sender<()>)>,
    leaders: BTreeMap<(BucketId, LeaderEpoch), NodeId>,
}

impl Observer {
    pub fn new(trace: Option<Vec<String>>) -> Self {
        let mut first = Era::default();
        first.has_start = true;
        let (reached, leaders) = ([0; MILESTONES.len()], BTreeMap::new());
        Self { violation: None, reached, trace, eras: vec![first], has_lost_unsynced: false, ambush: None, leaders }
    }

    pub fn note(&mut self, line: impl FnOnce() -> String) {
        if let Some(trace) = &mut self.trace {
            trace.push(format!("{:>6} {}", now(), line()));
        }
    }

    pub fn reach(&mut self, milestone: Milestone) {
        self.reached[milestone as usize] += 1;
        if let Some((_, ambush)) = self.ambush.take_if(|(awaited, _)| *awaited == milestone) {
            let _ = ambush.send(());
        }
    }

    pub fn judge(&mut self, who: NodeId, check: Check) {
        if let (Err((violation, detail)), None) = (check, &self.violation) {
            self.violation = Some((violation, format!("at {} ms, node {who}: {detail}", now())));
        }
    }

    pub fn era_number(&self, epoch: LeaderEpoch) -> usize {
        self.eras.iter().rposition(|era| era.first_epoch <= epoch).unwrap()
    }

    pub fn era(&mut self, epoch: LeaderEpoch) -> &mut Era {
        let number = self.era_number(epoch);
        &mut self.eras[number]
    }

    /// `is_forced` says whether an operator has given the command.
    pub fn on_decision(&mut self, before: &Bucket, after: &Bucket, is_forced: bool) {
        let (old, new) = (&before.state, &after.state);
        self.note(|| format!("       decided {}", describe(after)));
        let elected = new.leader.filter(|_| new.leader_epoch > old.leader_epoch);
        let is_by_logs = elected.is_some() && before.awaits_logs();
        let is_forced = elected.is_some() && new.accept_loss && (is_forced || !before.has_orders());
        if is_forced || (is_by_logs && self.has_lost_unsynced) {
            self.eras.push(Era::awaiting_start(new.leader_epoch));
        }
        let is_same_leader = new.leader_epoch == old.leader_epoch;
        for (has_happened, milestone) in [
            (elected.is_some(), Milestone::Election),
            (elected.is_some_and(|id| old.eligible.contains(&id)), Milestone::EligibleElected),
            (is_by_logs && before.has_orders() && !is_forced, Milestone::ElectedByLogs),
            (is_by_logs && !before.has_orders() && !is_forced, Milestone::ElectedAfterRestore),
            (is_forced, Milestone::ForcedElection),
            (elected.is_some() && old.step_down, Milestone::Handover),
            (new.replicas.len() < old.replicas.len() && !old.joining.is_empty(), Milestone::Move),
            (is_same_leader && old.isr.iter().any(|id| !new.isr.contains(id)), Milestone::IsrShrunk),
            (is_same_leader && new.isr.iter().any(|id| !old.isr.contains(id)), Milestone::IsrGrown),
            (
                new.snapshots.last().map(|newest| newest.id) > old.snapshots.last().map(|newest| newest.id),
                Milestone::SnapshotCommitted,
            ),
        ] {
            if has_happened {
                self.reach(milestone);
            }
        }
    }

    /// After each turn of a replica.
    pub fn on_turn(&mut self, server: NodeId, id: BucketId, replica: &Replica<Memory>, was_leading: bool) {
        let has_begun = replica.is_leading() && !was_leading;
        if has_begun {
            let check = self.on_leading(server, id, replica);
            self.judge(server, check);
        }
        // A promotion commits too, where no other replica counts.
        let (order, high_watermark) = (replica.order(), replica.high_watermark());
        let era = self.era(order.leader_epoch);
        if order.leader == Some(server)
            && era.has_start
            && (replica.is_leading() || !order.accept_loss)
            && high_watermark > era.end(id)
            && let Some(log) = replica.log()
        {
            let is_trimmed = |batch: &ChangeBatch| (era.end(id)..log.start()).contains(&batch.header.base_offset);
            let trimmed = Vec::from_iter(era.inherited_tail.iter().filter(|batch| is_trimmed(batch)).cloned());
            let rest = log.files.batches_from(trimmed.last().map_or(era.end(id), |batch| batch.header.end_offset()));
            let batches = trimmed.into_iter().chain(rest);
            let mut committed = batches.take_while(|batch| batch.header.end_offset() <= high_watermark);
            let check = committed.try_for_each(|batch| era.commit(id, order.leader_epoch, batch));
            self.judge(server, check);
        }
        if has_begun {
            let check = self.check_rows(id, replica);
            self.judge(server, check);
        }
    }

    fn on_leading(&mut self, server: NodeId, id: BucketId, replica: &Replica<Memory>) -> Check {
        let (order, log) = (replica.order(), replica.log().unwrap());
        self.note(|| format!("     {server} leads {id} in epoch {} from {}", order.leader_epoch, log.end()));
        self.reach(Milestone::Leading);
        let first = *self.leaders.entry((id, order.leader_epoch)).or_insert(server);
        if first != server {
            return Err((Violation::TwoLeaders, format!("server {first} also led in epoch {}", order.leader_epoch)));
        }
        let (era, batches) = (self.era(order.leader_epoch), log.files.batches_from(0));
        // The operator's word holds until the leader takes writes.
        if !era.has_start || (order.accept_loss && era.version == 0) {
            let rows = replica.rows().map(|rows| keyed_rows(&rows.contents().entries)).unwrap_or_default();
            era.start_from(id, replica.high_watermark(), batches, rows);
            return Ok(());
        }
        era.check_leader(id, order.leader_epoch, log.end(), &batches)
    }

    pub fn check_rows(&mut self, id: BucketId, replica: &Replica<Memory>) -> Check {
        let Some(contents) =
            replica.rows().filter(|_| !replica.order().lifecycle.historical).map(|rows| rows.contents())
        else {
            return Ok(());
        };
        let (rows, applied) = (keyed_rows(&contents.entries), contents.applied);
        match self.era(replica.order().leader_epoch).rows_at(id, applied.offset) {
            Some(truth) if truth != rows => {
                Err((Violation::WrongRows, format!("at {applied:?} it has {:?}, not {:?}", show(&rows), show(&truth))))
            }
            _ if applied.rows != contents.entries.len() as u64 => {
                Err((Violation::WrongRows, format!("at {applied:?} it has {} rows", contents.entries.len())))
            }
            _ => Ok(()),
        }
    }
}

/// For a trace. What is empty or unset is left out.
pub fn describe(bucket: &Bucket) -> String {
    let (state, lifecycle) = (&bucket.state, bucket.state.lifecycle);
    let snapshots = Vec::from_iter(state.snapshots.iter().map(|snapshot| (snapshot.id, snapshot.offset)));
    let fields: [(&str, &dyn std::fmt::Debug); _] = [
        ("phase", &bucket.phase),
        ("leader", &state.leader),
        ("replicas", &state.replicas),
        ("isr", &state.isr),
        ("eligible", &state.eligible),
        ("last_known", &bucket.last_known),
        ("offline", &state.offline),
        ("standby", &state.standby),
        ("target", &bucket.target),
        ("step_down", &state.step_down),
        ("accept_loss", &state.accept_loss),
        ("snapshots", &snapshots),
        ("tiered", &lifecycle.tiered_offset),
        ("retier", &(lifecycle.retier != BucketEpoch::ZERO)),
    ];
    let shown = fields.map(|(name, value)| (name, format!("{value:?}"))).into_iter();
    let set = shown.filter(|(_, value)| !["None", "[]", "false", "0", "Running"].contains(&value.as_str()));
    let set = String::from_iter(set.map(|(name, value)| format!(" {name}={value}")));
    format!("epochs {}/{}{set}", state.leader_epoch, state.bucket_epoch)
}
