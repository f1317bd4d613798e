//! Who leads a bucket, who stands by and who is in sync.
//!
//! An event edits the bucket; [`Bucket::settle`] then draws every consequence from the bucket and
//! the servers alone. So no order of events can leave a vacancy unfilled.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::state::ServerEntry;
use super::{BucketCommand, IsrProposal};
use crate::model::{
    Archive, BucketEpoch, BucketState, FormatLevel, LeaderEpoch, Lifecycle, NodeId, Result, SessionId, SnapshotRef,
    Stage, bail,
};

const SNAPSHOTS_KEPT: usize = 2;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bucket {
    pub state: BucketState,
    pub phase: Phase,
    /// The assignment that a move will end with.
    pub target: Option<Vec<NodeId>>,
    /// Who is being readied to take over from the leader.
    pub successor: Option<NodeId>,
    /// In sync or eligible until a crash that may have cost them their tail. If nobody better is
    /// left, the one with the best log leads.
    pub last_known: Vec<NodeId>,
    pub failures: BTreeMap<NodeId, Failure>,
    /// Replicas whose disks have no room for the rows.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cramped: Vec<NodeId>,
    /// What the minimum in sync would be, if the table's option has raised it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usual_min_in_sync: Option<u32>,
    /// Kept only to restore earlier rows from. Oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub older_snapshots: Vec<SnapshotRef>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    /// Never led, so empty: any replica may lead.
    New,
    #[default]
    Running,
    /// Restored from a backup. It gets no orders until its replicas' logs have been compared.
    Restored,
    /// No server has it, after a drop or the loss of them all: any replica may lead, from remote storage.
    FromSnapshot,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub damaged: bool,
    pub reason: String,
}

pub(super) struct Roster<'a> {
    pub servers: &'a BTreeMap<NodeId, ServerEntry>,
    pub standby_enabled: bool,
    pub asked_min_in_sync: u32,
    pub log_ttl_ms: i64,
    /// The table has had a lake, and that is off.
    pub lake_is_idle: bool,
    pub format_level: FormatLevel,
}

impl Roster<'_> {
    fn session(&self, id: NodeId) -> Option<SessionId> {
        self.servers.get(&id)?.session
    }

    fn is_staying(&self, id: NodeId) -> bool {
        self.servers.get(&id).is_some_and(|server| server.session.is_some() && !server.shutting_down)
    }
}

fn half_rounded_up(replicas: &[NodeId]) -> u32 {
    replicas.len().div_ceil(2) as u32
}

impl Bucket {
    pub(super) fn new(replicas: Vec<NodeId>, generation: u32) -> Self {
        let min_in_sync = half_rounded_up(&replicas);
        let (leader_epoch, bucket_epoch) = (LeaderEpoch::first_of(generation), BucketEpoch::first_of(generation));
        let state = BucketState { replicas, min_in_sync, leader_epoch, bucket_epoch, ..Default::default() };
        Self { state, phase: Phase::New, ..Self::default() }
    }

    pub(super) fn shelved(
        (leader_epoch, bucket_epoch): (LeaderEpoch, BucketEpoch),
        lifecycle: Lifecycle,
        snapshots: Vec<SnapshotRef>,
        older_snapshots: Vec<SnapshotRef>,
    ) -> Self {
        let state = BucketState { leader_epoch, bucket_epoch, lifecycle, snapshots, ..Default::default() };
        Self { state, older_snapshots, phase: Phase::FromSnapshot, ..Self::default() }
    }

    /// Its epochs go on, so that a stop which is still on its way is refused.
    pub(super) fn reopened(&self, replicas: Vec<NodeId>, generation: u32) -> Self {
        let (mut bucket, new) = (self.clone(), Self::new(replicas, generation).state);
        (bucket.state.replicas, bucket.state.min_in_sync) = (new.replicas, new.min_in_sync);
        bucket.state.leader_epoch = new.leader_epoch.max(self.state.leader_epoch);
        bucket.state.bucket_epoch = new.bucket_epoch.max(self.state.bucket_epoch);
        bucket
    }

    /// `snapshots` are all that remote storage has.
    pub(super) fn restore(&mut self, generation: u32, servers_lost: bool, snapshots: Vec<SnapshotRef>) {
        let replicas = self.state.replicas.iter().copied().filter(|id| !self.state.joining.contains(id)).collect();
        let lifecycle = Lifecycle { leased_offset: None, ..self.state.lifecycle };
        let forced_epoch = Some(self.state.forced_epoch.unwrap_or_default());
        *self = Self {
            phase: if servers_lost { Phase::FromSnapshot } else { Phase::Restored },
            ..Self::new(replicas, generation)
        };
        (self.state.snapshots, self.state.lifecycle, self.state.forced_epoch) = (snapshots, lifecycle, forced_epoch);
        self.retire_snapshots();
        // Even with every server left, the backup cannot know what they have lost since.
        self.forget_tiering();
    }

    /// The log may have lost records, so its offsets no longer mean what they mean to the lake.
    fn forget_tiering(&mut self) {
        (self.state.lifecycle.tiered_offset, self.state.lifecycle.retier) = (0, self.state.bucket_epoch.next());
    }

    /// What the lake has of it is to be replaced, not added to.
    pub(super) fn distrust_lake(&mut self) {
        self.forget_tiering();
        self.state.lifecycle.untended = true;
    }

    fn retire_snapshots(&mut self) {
        let older = self.state.snapshots.drain(..self.state.snapshots.len().saturating_sub(SNAPSHOTS_KEPT));
        self.older_snapshots.extend(older.filter(|_| self.state.lifecycle.archive.is_some()));
    }

    /// Whether servers may be told its state.
    pub fn has_orders(&self) -> bool {
        self.phase == Phase::Running
    }

    /// Whether only comparing logs can find it a leader.
    pub fn awaits_logs(&self) -> bool {
        self.phase == Phase::Restored
            || (self.state.isr.is_empty() && self.state.eligible.is_empty() && !self.last_known.is_empty())
    }

    fn is_usable(&self, id: NodeId, roster: &Roster) -> bool {
        roster.is_staying(id) && !self.failures.contains_key(&id)
    }

    /// The followers that could lead now, in assignment order, except that those that are unfit or unwilling come last.
    fn candidates(&self, roster: &Roster) -> Vec<NodeId> {
        let could_lead =
            |id: &NodeId| self.state.isr.contains(id) && self.is_usable(*id, roster) && Some(*id) != self.state.leader;
        let mut candidates = Vec::from_iter(self.state.replicas.iter().copied().filter(could_lead));
        candidates.sort_by_key(|id| {
            (self.cramped.contains(id), roster.servers[id].sheds_leaders, roster.servers[id].is_short_of_disk)
        });
        candidates
    }

    /// `before` is the bucket as it was before the event.
    pub(super) fn settle(&mut self, before: &Bucket, roster: &Roster) {
        self.replace_leader(roster);
        if self.state.joining.iter().any(|id| roster.session(*id).is_none()) {
            self.cancel_move();
        }
        self.finish_move(roster);
        self.follow_asked_minimum(roster);
        if !self.state.below_min_in_sync() {
            self.state.eligible.clear();
            self.last_known.clear();
        }
        let mut candidates = self.candidates(roster);
        let is_replaceable = !candidates.is_empty();
        self.cramped.retain(|id| self.state.replicas.contains(id));
        candidates.retain(|id| !self.cramped.contains(id));
        self.successor = self.successor.filter(|id| candidates.contains(id));
        let leaving = self.state.leader.is_some_and(|leader| !roster.is_staying(leader));
        self.state.step_down = (leaving && is_replaceable) || (self.state.step_down && self.successor.is_some());
        let kept = self.state.standby.filter(|id| candidates.contains(id) && !roster.servers[id].sheds_leaders);
        self.state.standby = self.successor.or(kept).or(candidates.first().copied()).filter(|_| roster.standby_enabled);
        self.state.offline = self.failures.keys().copied().collect();

        let lifecycle = &mut self.state.lifecycle;
        lifecycle.untended |=
            lifecycle.retier != BucketEpoch::ZERO && roster.lake_is_idle && roster.format_level >= FormatLevel::SECOND;

        let was_ordered = before.phase != Phase::New;
        if was_ordered {
            let term = |state: &BucketState| (state.leader, state.leader_session);
            let epoch = before.state.leader_epoch;
            self.state.leader_epoch = if term(&self.state) == term(&before.state) { epoch } else { epoch.next() };
        }
        // It is unset by an election that may have lost records, and wherever earlier ones are not known.
        let forced_epoch = self.state.forced_epoch.unwrap_or(self.state.leader_epoch);
        self.state.forced_epoch = (roster.format_level >= FormatLevel::SECOND).then_some(forced_epoch);
        if roster.format_level >= FormatLevel::SECOND {
            let Lifecycle { stage, archive, .. } = &mut self.state.lifecycle;
            let may_take_writes = *stage != Stage::Sealed && self.phase == Phase::Running && !self.state.accept_loss;
            archive.get_or_insert(Archive { era: forced_epoch, ..Archive::default() }).is_final &= !may_take_writes;
        }
        if was_ordered && self.state != before.state {
            self.state.bucket_epoch = before.state.bucket_epoch.next();
        }
    }

    /// Only under a leader: lowering it forgets the eligible replicas, of which one may be the next to return.
    fn follow_asked_minimum(&mut self, roster: &Roster) {
        if self.state.leader.is_some() {
            let usual = self.usual_min_in_sync.unwrap_or(self.state.min_in_sync);
            let possible = (self.state.replicas.len() - self.state.joining.len()) as u32;
            self.state.min_in_sync = usual.max(roster.asked_min_in_sync.min(possible));
            self.usual_min_in_sync = (self.state.min_in_sync > usual).then_some(usual);
        }
    }

    fn replace_leader(&mut self, roster: &Roster) {
        let gone = |id| roster.session(id) != Some(self.state.leader_session) || self.failures.contains_key(&id);
        if self.state.leader.is_some_and(gone) {
            self.depose();
        }
        let unusable = |id: &NodeId| !self.is_usable(*id, roster) && Some(*id) != self.state.leader;
        let leaving: Vec<_> = self.state.isr.iter().copied().filter(unusable).collect();
        self.leave_isr(&leaving);
        if self.state.leader.is_some() {
            return;
        }
        let usable: Vec<_> = self.state.replicas.iter().copied().filter(|id| self.is_usable(*id, roster)).collect();
        let candidates = self.candidates(roster);
        let standby = self.successor.or(self.state.standby).filter(|id| candidates.contains(id));
        if let Some(leader) = standby.or(candidates.first().copied()) {
            self.crown(leader, roster);
        } else if let Some(&leader) = usable.iter().find(|id| self.state.eligible.contains(id)) {
            let former = std::mem::replace(&mut self.state.isr, vec![leader]);
            self.state.eligible.retain(|id| *id != leader);
            self.state.eligible.extend(former);
            self.crown(leader, roster);
        } else if let Some(&leader) = usable.first().filter(|_| matches!(self.phase, Phase::New | Phase::FromSnapshot))
        {
            (self.state.accept_loss, self.state.forced_epoch) = (self.phase == Phase::FromSnapshot, None);
            self.state.isr = if self.state.accept_loss { vec![leader] } else { usable };
            self.crown(leader, roster);
        }
    }

    fn depose(&mut self) {
        (self.state.leader, self.state.leader_session, self.state.step_down) = (None, SessionId::ZERO, false);
    }

    fn crown(&mut self, leader: NodeId, roster: &Roster) {
        (self.state.leader, self.state.leader_session) = (Some(leader), roster.session(leader).unwrap_or_default());
        (self.state.standby, self.successor, self.phase) = (None, None, Phase::Running);
    }

    /// The last member stays. Below the minimum the high watermark is frozen, so those who leave
    /// then go on holding every committed record.
    fn leave_isr(&mut self, leaving: &[NodeId]) {
        let leaving =
            if leaving.len() == self.state.isr.len() { leaving.get(1..).unwrap_or_default() } else { leaving };
        self.state.isr.retain(|id| !leaving.contains(id));
        if self.state.below_min_in_sync() {
            self.state.eligible.extend(leaving);
        }
    }

    /// The replica may lack committed records, so it goes even as the last member.
    fn distrust(&mut self, id: NodeId) {
        self.state.isr.retain(|member| *member != id);
        self.state.eligible.retain(|member| *member != id);
        self.last_known.retain(|member| *member != id);
    }

    pub(super) fn on_return(&mut self, id: NodeId, new_disk: bool, may_have_lost_writes: bool) {
        self.failures.remove(&id);
        if new_disk {
            self.distrust(id);
        } else if may_have_lost_writes && self.state.counts_on(id) {
            self.distrust(id);
            self.last_known.push(id);
        }
    }

    pub(super) fn adjust_isr(&mut self, leader: NodeId, proposal: &IsrProposal, roster: &Roster) -> Result<()> {
        let (state, members) = (&self.state, Vec::from_iter(proposal.members.iter().map(|(id, _)| *id)));
        if proposal.leader_epoch > state.leader_epoch || proposal.bucket_epoch > state.bucket_epoch {
            bail!(InvalidCoordinator, "the proposal's epochs are ahead of this coordinator's");
        }
        let assigned = members.iter().all(|id| state.replicas.contains(id));
        if proposal.leader_epoch < state.leader_epoch || state.leader != Some(leader) || !assigned {
            bail!(FencedLeaderEpoch, "server {leader} does not lead {members:?} at epoch {}", proposal.leader_epoch);
        }
        if proposal.bucket_epoch < state.bucket_epoch {
            bail!(InvalidUpdateVersion, "bucket epoch {} is older than {}", proposal.bucket_epoch, state.bucket_epoch);
        }
        if !members.contains(&leader) {
            bail!(IneligibleReplica, "the ISR must hold its leader");
        }
        for &(id, session) in proposal.members.iter().filter(|(id, _)| *id != leader) {
            let vouched_for =
                roster.session(id) == Some(session) || (session == SessionId::ZERO && state.isr.contains(&id));
            if !vouched_for || !self.is_usable(id, roster) {
                bail!(IneligibleReplica, "server {id} is dead, shutting down, offline or in another session");
            }
        }
        let leaving: Vec<_> = state.isr.iter().copied().filter(|id| !members.contains(id)).collect();
        self.state.isr =
            state.replicas.iter().copied().filter(|id| members.contains(id) || leaving.contains(id)).collect();
        self.state.eligible.retain(|id| !members.contains(id));
        self.last_known.retain(|id| !members.contains(id));
        self.leave_isr(&leaving);
        // Even a proposal that changes nothing is settled by a newer order.
        self.state.bucket_epoch = self.state.bucket_epoch.next();
        self.state.accept_loss = false;
        Ok(())
    }

    pub(super) fn commit_snapshot(&mut self, snapshot: SnapshotRef, base: Option<u64>, roster: &Roster) -> Result<()> {
        let kept = &mut self.state.snapshots;
        if kept.contains(&snapshot) {
            return Ok(());
        }
        if snapshot.leader_epoch != self.state.leader_epoch {
            bail!(FencedLeaderEpoch, "leader epoch {} is not {}", snapshot.leader_epoch, self.state.leader_epoch);
        }
        if kept.last().is_some_and(|newest| newest.id >= snapshot.id)
            || base.is_some_and(|b| kept.iter().all(|k| k.id != b))
        {
            bail!(InvalidUpdateVersion, "snapshot {} is outdated, or shares files with one that is gone", snapshot.id);
        }
        kept.push(snapshot);
        self.retire_snapshots();
        self.thin_out_snapshots(roster.log_ttl_ms);
        self.state.accept_loss = false;
        Ok(())
    }

    pub(super) fn perform(&mut self, bucket_epoch: BucketEpoch, command: BucketCommand, roster: &Roster) -> Result<()> {
        if bucket_epoch != self.state.bucket_epoch {
            bail!(InvalidUpdateVersion, "the bucket has changed meanwhile");
        }
        match command {
            BucketCommand::MarkOffline { server, damaged, reason } => {
                let others = self.state.isr.iter().chain(&self.state.eligible).chain(&self.last_known);
                if damaged && others.copied().any(|other| other != server) {
                    self.distrust(server);
                }
                self.failures.insert(server, Failure { damaged, reason });
            }
            BucketCommand::MarkOnline { server } => drop(self.failures.remove(&server)),
            BucketCommand::NoteRoom { server, is_cramped } => {
                self.cramped.retain(|id| *id != server);
                self.cramped.extend(is_cramped.then_some(server));
            }
            BucketCommand::DiscardSnapshot { id } => self.state.snapshots.retain(|snapshot| snapshot.id != id),
            BucketCommand::PrepareHandover { successor } => self.successor = Some(successor),
            BucketCommand::StepDown => self.state.step_down = true,
            BucketCommand::CompleteHandover if self.state.step_down => self.depose(),
            BucketCommand::CompleteHandover => {}
            BucketCommand::Move { target } if self.target.is_none() => {
                self.state.joining = target.iter().copied().filter(|id| !self.state.replicas.contains(id)).collect();
                self.state.replicas.extend(&self.state.joining);
                self.target = Some(target);
            }
            BucketCommand::Move { .. } => {}
            BucketCommand::CancelMove => self.cancel_move(),
            BucketCommand::Appoint { leader, replicas, accept_loss, forced_epoch, archive } => {
                if self.state.leader.is_some() || !roster.is_staying(leader) {
                    bail!(IneligibleReplica, "the bucket has a leader, or server {leader} has gone");
                }
                // Logs are compared only where they may have lost records.
                self.forget_tiering();
                let (snapshots, mut lifecycle) = (std::mem::take(&mut self.state.snapshots), self.state.lifecycle);
                if let Some((found, own)) = archive.zip(lifecycle.archive.as_mut()) {
                    *own = Archive { flush: own.flush, is_final: own.is_final, ..found };
                }
                // Settling gives it its epochs.
                let older_snapshots = std::mem::take(&mut self.older_snapshots);
                *self = Self { older_snapshots, ..Self::new(replicas, self.state.leader_epoch.generation()) };
                (self.state.lifecycle, self.state.forced_epoch) = (lifecycle, forced_epoch);
                (self.state.isr, self.state.snapshots, self.state.accept_loss) = (vec![leader], snapshots, accept_loss);
                self.crown(leader, roster);
            }
        }
        Ok(())
    }

    pub(super) fn is_moving_off(&self, id: NodeId) -> bool {
        self.state.replicas.contains(&id) && self.target.as_ref().is_some_and(|target| !target.contains(&id))
    }

    /// Turns the move around. It ends like any other, so a new replica that leads hands over first.
    pub(super) fn cancel_move(&mut self) {
        if self.target.is_some() {
            let joining = std::mem::take(&mut self.state.joining);
            if !joining.is_empty() {
                self.target = Some(self.state.replicas.iter().copied().filter(|id| !joining.contains(id)).collect());
            }
        }
    }

    /// The move's target, once enough of it is in sync to carry the bucket alone.
    pub(super) fn ready_target(&self) -> Option<&Vec<NodeId>> {
        self.target.as_ref().filter(|target| {
            let in_sync = target.iter().filter(|id| self.state.isr.contains(id)).count();
            in_sync >= half_rounded_up(target) as usize
                && self.state.joining.iter().all(|id| self.state.isr.contains(id))
        })
    }

    /// A target that only drops replicas which nothing depends on. A move that was turned around has one, and the
    /// servers that it goes back to may never be in sync.
    fn harmless_target(&self) -> Option<&Vec<NodeId>> {
        let is_needed = |id: &NodeId| self.state.counts_on(*id) || self.last_known.contains(id);
        self.target.as_ref().filter(|target| {
            self.state.joining.is_empty()
                && half_rounded_up(target) == self.usual_min_in_sync.unwrap_or(self.state.min_in_sync)
                && self.state.replicas.iter().all(|id| target.contains(id) || !is_needed(id))
        })
    }

    fn finish_move(&mut self, roster: &Roster) {
        let harmless = || self.harmless_target().filter(|_| roster.format_level >= FormatLevel::SECOND);
        let leads = |target: &&Vec<NodeId>| self.state.leader.is_some_and(|leader| target.contains(&leader));
        let Some(target) = self.ready_target().or_else(harmless).filter(leads).cloned() else { return };
        self.state.isr = target.iter().copied().filter(|id| self.state.isr.contains(id)).collect();
        self.failures.retain(|id, _| target.contains(id));
        self.state.eligible.retain(|id| target.contains(id));
        self.last_known.retain(|id| target.contains(id));
        self.state.joining.clear();
        self.usual_min_in_sync = None;
        (self.state.min_in_sync, self.state.replicas, self.target) = (half_rounded_up(&target), target, None);
    }
}
