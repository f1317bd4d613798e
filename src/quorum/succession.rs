//! Replaces a leader that has crashed, without waiting for an election timeout. A follower that misses heartbeats tries
//! the leader's port, and stands for election if that refuses. If it is wrong, there is only an election too many.

use std::convert::Infallible;
use std::time::Duration;

use openraft::raft::TransferLeaderRequest;
use tokio::time::sleep;

use super::Quorum;
use crate::client::transport;

const BEAT: Duration = Duration::from_millis(100);
const SILENCE: Duration = Duration::from_millis(250);
/// Followers stand one after another, so that they do not split the vote.
const TURN: Duration = Duration::from_millis(200);

impl Quorum {
    pub async fn watch_leader(&self) -> Infallible {
        // A sole voter has nobody to wait for.
        if self.metrics().membership_config.membership().voter_ids().eq([self.me]) && !self.has_campaigned() {
            let _ = self.raft.trigger().elect(false).await;
        }
        loop {
            sleep(BEAT).await;
            if self.leading_term().is_some() {
                let _ = self.raft.trigger().heartbeat().await;
            } else {
                self.succeed_if_crashed().await;
            }
        }
    }

    fn has_campaigned(&self) -> bool {
        let state = self.metrics().state;
        state.is_leader() || state.is_candidate()
    }

    async fn succeed_if_crashed(&self) -> Option<()> {
        let is_silent = || self.heard_at.lock().elapsed() > SILENCE;
        let metrics = is_silent().then(|| self.metrics())?;
        let (leader, membership) = (metrics.current_leader?, metrics.membership_config.membership());
        let place = membership.voter_ids().filter(|voter| *voter != leader).position(|voter| voter == self.me)?;
        transport::is_refusing(&membership.get_node(&leader)?.addr).await.then_some(())?;
        sleep(TURN * place as u32).await;
        // As if the leader had named it, which lets the others vote at once. It is ignored if there has been a vote since.
        let named = is_silent().then(|| TransferLeaderRequest::new(metrics.vote, self.me, None))?;
        self.raft.handle_transfer_leader(named).await.ok().map(drop)
    }
}
