//! A leader's view of its followers: the high watermark, and the ISR changes that it proposes.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::model::{BucketEpoch, BucketState, LeaderEpoch, NodeId, Offset, Safeguard, SessionId};

/// How long to leave it after the coordinator has refused a member.
const REFUSAL_PAUSE: Duration = Duration::from_millis(500);

pub struct Leadership {
    server: NodeId,
    state: BucketState,
    proposed: Option<Vec<NodeId>>,
    refused_at: Option<Instant>,
    followers: BTreeMap<NodeId, Follower>,
    lag_limit: Duration,
    epoch_start: Offset,
    log_end: Offset,
    high_watermark: Offset,
}

#[derive(Default)]
struct Follower {
    session: SessionId,
    live: bool,
    stored_end: Option<Offset>,
    bucket_epoch: Option<BucketEpoch>,
    caught_up_at: Option<Instant>,
    /// Our log's end at some time. Reaching it means having been caught up as of that time.
    goal: Option<(Offset, Instant)>,
}

/// What a follower says that it has stored.
#[derive(Clone, Copy)]
pub struct Progress {
    pub follower: NodeId,
    pub session: SessionId,
    pub stored_end: Offset,
    pub bucket_epoch: Option<BucketEpoch>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Proposal {
    pub leader_epoch: LeaderEpoch,
    pub bucket_epoch: BucketEpoch,
    /// The followers; the leader is always a member.
    pub members: Vec<(NodeId, SessionId)>,
    pub standby: Option<NodeId>,
}

impl Leadership {
    /// Lag is timed from `now`, the end of recovery.
    pub fn new(
        server: NodeId,
        state: BucketState,
        log_end: Offset,
        high_watermark: Offset,
        lag_limit: Duration,
        now: Instant,
    ) -> Self {
        let mut leadership = Self {
            server,
            state: BucketState::default(),
            proposed: None,
            refused_at: None,
            followers: BTreeMap::new(),
            lag_limit,
            epoch_start: log_end,
            log_end,
            high_watermark,
        };
        leadership.on_state(state, now);
        leadership
    }

    /// Takes a state of the same leader epoch. A newer bucket epoch settles any proposal.
    pub fn on_state(&mut self, state: BucketState, now: Instant) {
        if state.bucket_epoch > self.state.bucket_epoch {
            self.proposed = None;
        }
        self.followers.retain(|id, _| state.replicas.contains(id));
        for &id in state.replicas.iter().filter(|id| **id != self.server) {
            let follower = self.followers.entry(id).or_default();
            match (self.state.isr.contains(&id), state.isr.contains(&id)) {
                (false, true) => follower.caught_up_at = Some(now),
                // It may be dead or about to discard its log, so what it said no longer counts.
                (was_member, false) if was_member || state.offline.contains(&id) => *follower = Follower::default(),
                _ => {}
            }
        }
        self.state = state;
    }

    pub fn on_append(&mut self, log_end: Offset, now: Instant) {
        for follower in self.followers.values_mut().filter(|f| f.stored_end >= Some(self.log_end)) {
            follower.caught_up_at = Some(now);
        }
        self.log_end = log_end;
    }

    pub fn on_progress(&mut self, progress: Progress, now: Instant) {
        let Some(follower) = self.followers.get_mut(&progress.follower) else { return };
        (follower.session, follower.stored_end) = (progress.session, Some(progress.stored_end));
        follower.bucket_epoch = progress.bucket_epoch;
        if progress.stored_end >= self.log_end {
            follower.caught_up_at = Some(now);
        } else if follower.goal.is_none_or(|(end, _)| progress.stored_end >= end) {
            follower.caught_up_at = follower.caught_up_at.max(follower.goal.map(|(_, time)| time));
            follower.goal = Some((self.log_end, now));
        }
    }

    /// The follower's log is not a prefix of ours, or it has gone away.
    pub fn on_lost_track(&mut self, id: NodeId, now: Instant) {
        if let Some(follower) = self.followers.get_mut(&id) {
            if follower.stored_end >= Some(self.log_end) {
                follower.caught_up_at = Some(now);
            }
            (follower.stored_end, follower.live) = (None, false);
        }
    }

    /// `is_live` says whether the coordinator knows a follower under that session.
    pub fn refresh_liveness(&mut self, is_live: impl Fn(NodeId, SessionId) -> bool) {
        for (id, follower) in self.followers.iter_mut().filter(|(id, _)| !self.state.isr.contains(id)) {
            follower.live =
                follower.stored_end.is_some() && !self.state.offline.contains(id) && is_live(*id, follower.session);
        }
    }

    /// Raises the high watermark as far as it may go, given what the leader itself has stored.
    pub fn advance(&mut self, stored_end: Offset, now: Instant) -> Offset {
        if !self.state.below_min_in_sync() {
            let counted = self.followers.iter().filter(|(id, follower)| {
                self.may_be_in_sync(**id) || (follower.live && self.caught_up_lately(follower, now))
            });
            let lowest = counted.map(|(_, follower)| follower.stored_end.unwrap_or(0)).fold(stored_end, Offset::min);
            self.high_watermark = self.high_watermark.max(lowest);
        }
        self.high_watermark
    }

    /// At most one change is pending at a time.
    pub fn propose(&mut self, now: Instant) -> Option<Proposal> {
        if self.proposed.is_some() || self.state.step_down || self.refused_at.is_some_and(|at| now < at + REFUSAL_PAUSE)
        {
            return None;
        }
        let belongs = |id: &NodeId, follower: &Follower| match self.state.isr.contains(id) {
            true => follower.stored_end.unwrap_or(0) >= self.log_end || self.caught_up_lately(follower, now),
            // With an older order, it would still obey a stop from before it was assigned again, and delete its log.
            false => {
                follower.live
                    && follower.stored_end >= Some(self.high_watermark.max(self.epoch_start))
                    && follower.bucket_epoch.is_none_or(|epoch| epoch >= self.state.bucket_epoch)
            }
        };
        let unchanged =
            self.followers.iter().all(|(id, follower)| belongs(id, follower) == self.state.isr.contains(id));
        // Any proposal tells the coordinator that the permission to lose data has been used.
        if unchanged && (!self.state.accept_loss || Safeguard::PermissionUsedOnce.is_off()) {
            return None;
        }
        let members: Vec<_> =
            self.followers.iter().filter(|(id, f)| belongs(id, f)).map(|(id, f)| (*id, f.session)).collect();
        let proposed = self.proposed.insert(members.iter().map(|(id, _)| *id).collect());
        let standby = self.state.standby.filter(|standby| proposed.contains(standby));
        Some(Proposal {
            leader_epoch: self.state.leader_epoch,
            bucket_epoch: self.state.bucket_epoch,
            members,
            standby,
        })
    }

    /// The coordinator refused a member, so the committed ISR stands. After any other failure the
    /// outcome is unknown, and the proposal stays pending until the next order.
    pub fn on_ineligible(&mut self, bucket_epoch: BucketEpoch, now: Instant) {
        if bucket_epoch == self.state.bucket_epoch {
            (self.proposed, self.refused_at) = (None, Some(now));
        }
    }

    /// The order that a pending proposal would replace.
    pub fn unsettled_at(&self) -> Option<BucketEpoch> {
        self.proposed.as_ref().map(|_| self.state.bucket_epoch)
    }

    /// Who could have been elected in our place: the other members of the committed and the
    /// proposed ISR. `None` below the minimum, when an eligible replica could have been too.
    pub fn rivals(&self) -> Option<Vec<NodeId>> {
        let rivals = self.followers.keys().copied().filter(|id| self.may_be_in_sync(*id));
        (!self.state.below_min_in_sync()).then(|| rivals.collect())
    }

    /// Whether everyone who could lead next has shown a log that is a prefix of ours.
    pub fn rivals_agree(&self) -> bool {
        self.rivals().is_some_and(|rivals| rivals.iter().all(|id| self.followers[id].stored_end.is_some()))
    }

    /// Until the high watermark reaches this, an earlier leader may have acknowledged more.
    pub fn epoch_start(&self) -> Offset {
        self.epoch_start
    }

    fn may_be_in_sync(&self, id: NodeId) -> bool {
        self.state.isr.contains(&id) || self.proposed.as_ref().is_some_and(|proposed| proposed.contains(&id))
    }

    fn caught_up_lately(&self, follower: &Follower, now: Instant) -> bool {
        follower.caught_up_at.is_some_and(|at| now.duration_since(at) <= self.lag_limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Server 1 leads [1, 2, 3] with a log that ended at 10, all committed, when it took over.
    struct Scene {
        leader: Leadership,
        now: Instant,
    }

    fn state(isr: &[NodeId], bucket_epoch: u64) -> BucketState {
        let bucket_epoch = BucketEpoch(bucket_epoch);
        BucketState { replicas: vec![1, 2, 3], isr: isr.into(), min_in_sync: 2, bucket_epoch, ..Default::default() }
    }

    impl Scene {
        fn new(isr: &[NodeId]) -> Self {
            let now = Instant::now();
            Self { leader: Leadership::new(1, state(isr, 0), 10, 10, Duration::from_secs(10), now), now }
        }

        fn stored(&mut self, follower: NodeId, stored_end: Offset) {
            self.leader
                .on_progress(Progress { follower, session: SessionId(7), stored_end, bucket_epoch: None }, self.now);
            self.leader.refresh_liveness(|_, _| true);
        }

        fn high_watermark(&mut self) -> Offset {
            self.leader.advance(self.leader.log_end, self.now)
        }

        fn proposal(&mut self) -> Option<Vec<NodeId>> {
            self.leader.propose(self.now).map(|proposal| proposal.members.iter().map(|(id, _)| *id).collect())
        }
    }

    #[test]
    fn a_lagging_follower_holds_the_watermark_until_its_removal_is_committed() {
        let mut scene = Scene::new(&[1, 2, 3]);
        scene.stored(3, 10);
        scene.now += Duration::from_secs(60);
        scene.leader.on_append(20, scene.now);
        scene.stored(2, 20);
        assert_eq!(scene.proposal(), None, "being idle is not lagging");
        scene.now += Duration::from_secs(11);
        assert_eq!(scene.proposal(), Some(vec![2]));
        assert_eq!((scene.proposal(), scene.high_watermark()), (None, 10));
        scene.leader.on_state(state(&[1, 2], 1), scene.now);
        assert_eq!(scene.high_watermark(), 20);
    }

    #[test]
    fn an_idle_follower_that_loses_its_stream_gets_the_whole_lag_limit() {
        let mut scene = Scene::new(&[1, 2]);
        scene.stored(2, 10);
        scene.now += Duration::from_secs(60);
        scene.leader.on_lost_track(2, scene.now);
        assert_eq!(scene.proposal(), None);
        scene.now += Duration::from_secs(11);
        assert_eq!(scene.proposal(), Some(vec![]));
    }

    #[test]
    fn a_follower_that_keeps_pace_just_behind_stays() {
        let mut scene = Scene::new(&[1, 2]);
        for end in 20..60 {
            scene.now += Duration::from_secs(1);
            scene.leader.on_append(end, scene.now);
            scene.stored(2, end - 1);
            assert_eq!(scene.proposal(), None);
        }
    }

    #[test]
    fn a_follower_with_an_older_order_is_not_proposed() {
        let mut scene = Scene::new(&[1, 2]);
        scene.leader.on_state(state(&[1, 2], 5), scene.now);
        for (epoch, expected) in [(4, None), (5, Some(vec![2, 3]))] {
            let progress =
                Progress { follower: 3, session: SessionId(7), stored_end: 10, bucket_epoch: Some(BucketEpoch(epoch)) };
            scene.leader.on_progress(progress, scene.now);
            scene.leader.refresh_liveness(|_, _| true);
            assert_eq!(scene.proposal(), expected);
        }
    }

    #[test]
    fn a_proposed_member_counts_until_it_is_refused() {
        let mut scene = Scene::new(&[1, 2]);
        scene.leader.on_append(20, scene.now);
        scene.stored(3, 9);
        assert_eq!(scene.proposal(), None);
        scene.stored(3, 10);
        assert_eq!(scene.proposal(), Some(vec![2, 3]));
        scene.stored(2, 20);
        assert_eq!((scene.high_watermark(), scene.leader.rivals()), (10, Some(vec![2, 3])));
        scene.leader.on_ineligible(BucketEpoch(99), scene.now);
        assert_eq!(scene.high_watermark(), 10, "a reply to another proposal is ignored");
        scene.leader.on_ineligible(BucketEpoch(0), scene.now);
        assert_eq!(scene.high_watermark(), 20);
    }

    #[test]
    fn the_watermark_freezes_below_the_minimum() {
        let mut scene = Scene::new(&[1]);
        scene.leader.on_append(20, scene.now);
        scene.stored(2, 20);
        assert_eq!(scene.proposal(), Some(vec![2]));
        assert_eq!((scene.high_watermark(), scene.leader.rivals()), (10, None));
        scene.leader.on_state(state(&[1, 2], 1), scene.now);
        assert_eq!(scene.high_watermark(), 20);
    }

    #[test]
    fn a_follower_that_has_not_spoken_may_have_a_tail_of_its_own() {
        let mut scene = Scene::new(&[1, 2, 3]);
        scene.stored(2, 10);
        assert_eq!((scene.high_watermark(), scene.leader.rivals_agree()), (10, false));
        scene.stored(3, 10);
        assert!(scene.leader.rivals_agree());
        assert!(!Scene::new(&[1]).leader.rivals_agree(), "so may an eligible replica");
    }

    #[test]
    fn joining_takes_the_epochs_first_offset_too() {
        let mut scene = Scene::new(&[1, 2]);
        scene.leader.high_watermark = 4;
        scene.stored(3, 9);
        assert_eq!(scene.proposal(), None);
    }
}
