//! Which leader wrote which part of the log. Followers truncate by this, because a high watermark
//! can lag an acknowledged write.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::model::{LeaderEpoch, Offset, Safeguard};

/// Each epoch that logged a batch, with its first offset.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EpochHistory(Vec<(LeaderEpoch, Offset)>);

/// An epoch, or none, and the offset at which it ends in some log.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EpochEnd {
    pub epoch: Option<LeaderEpoch>,
    pub end: Offset,
}

impl EpochHistory {
    pub(super) fn record(&mut self, epoch: LeaderEpoch, offset: Offset) {
        if self.last() != Some(epoch) {
            self.0.push((epoch, offset));
        }
    }

    pub fn before(&self, end: Offset) -> Self {
        Self(self.0.iter().copied().filter(|(_, start)| *start < end).collect())
    }

    pub fn starts(&self) -> &[(LeaderEpoch, Offset)] {
        &self.0
    }

    pub fn last(&self) -> Option<LeaderEpoch> {
        self.0.last().map(|(epoch, _)| *epoch)
    }

    /// The epoch of the batch that ends at `end`.
    pub fn ending_at(&self, end: Offset) -> Option<LeaderEpoch> {
        self.0.iter().rev().find(|(_, start)| *start < end).map(|(epoch, _)| *epoch)
    }

    /// The offsets that an epoch has written. The last one's have no end.
    pub fn span(&self, epoch: LeaderEpoch) -> Range<Offset> {
        let Ok(place) = self.0.binary_search_by_key(&epoch, |(known, _)| *known) else { return 0..0 };
        self.0[place].1..self.0.get(place + 1).map_or(Offset::MAX, |(_, start)| *start)
    }

    /// The greatest epoch that is not above `epoch`, and its end.
    fn floor(&self, epoch: Option<LeaderEpoch>, log_end: Offset) -> EpochEnd {
        let next = self.0.partition_point(|(known, _)| Some(*known) <= epoch);
        match next.checked_sub(1) {
            Some(found) => {
                EpochEnd { epoch: Some(self.0[found].0), end: self.0.get(next).map_or(log_end, |next| next.1) }
            }
            None => EpochEnd { epoch: None, end: 0 },
        }
    }

    /// On the leader: `None` if a follower whose log ends so holds a prefix of ours.
    pub fn divergence(&self, log_end: Offset, follower: EpochEnd) -> Option<EpochEnd> {
        let ours = match Safeguard::EpochTruncation.is_off() {
            true => EpochEnd { end: log_end, ..follower },
            false => self.floor(follower.epoch, log_end),
        };
        (ours.epoch != follower.epoch || ours.end < follower.end).then_some(ours)
    }

    /// On the follower: where to cut, given the leader's answer. Then it asks again.
    pub fn truncation_point(&self, log_end: Offset, leader: EpochEnd) -> Offset {
        self.floor(leader.epoch, log_end).end.min(leader.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn history(starts: Vec<(u64, Offset)>) -> EpochHistory {
        EpochHistory(starts.into_iter().map(|(epoch, start)| (LeaderEpoch(epoch), start)).collect())
    }

    #[test]
    fn a_follower_cuts_until_its_log_is_a_prefix_of_the_leaders() {
        let leader = history(vec![(1, 0), (3, 5)]);
        for (epochs, mut end, expected) in [
            (vec![(1, 0)], 8, 5),
            (vec![(1, 0), (2, 4)], 7, 4),
            (vec![(1, 0), (3, 5)], 8, 8),
            (vec![(1, 0), (3, 5)], 12, 10),
            (vec![(0, 0), (2, 3)], 7, 0),
            (vec![], 0, 0),
        ] {
            let mut follower = history(epochs);
            while let Some(answer) = leader.divergence(10, EpochEnd { epoch: follower.last(), end }) {
                let cut = follower.truncation_point(end, answer);
                assert!(cut < end);
                (end, follower) = (cut, follower.before(cut));
            }
            assert_eq!(end, expected);
        }
    }
}
