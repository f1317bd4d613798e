//! A coordinator makes itself an observer and, with auto-join on, a voter. Only the log changes
//! its idea of the membership, never a reply.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Quorum, Voter};
use crate::client::Coordinators;
use crate::cluster::ClusterState;
use crate::model::{CoordinatorEpoch, Error, ErrorCode, FormatLevel};
use crate::proto::{ChangeVoterRequest, quorum_client::QuorumClient};

const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// What a node knows when it decides.
#[derive(Clone, Debug)]
pub struct View {
    pub me: Voter,
    pub enabled: bool,
    /// The leader that it follows, if that is another node.
    pub following: Option<Voter>,
    /// The latest in its log, committed or not.
    pub voters: Vec<Voter>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Remove(Voter),
    Add,
}

pub fn decide(view: &View) -> Option<Step> {
    if !view.enabled || view.following.is_none() || view.voters.contains(&view.me) {
        return None;
    }
    Some(view.voters.iter().find(|voter| voter.id == view.me.id).map_or(Step::Add, |old| Step::Remove(*old)))
}

/// Paces the decision. The period restarts on becoming a follower, on sending and on a reply.
pub struct AutoJoin {
    period: Duration,
    restarted_at: Instant,
    following: Option<Voter>,
}

impl AutoJoin {
    pub fn new(period: Duration, now: Instant) -> Self {
        Self { period, restarted_at: now, following: None }
    }

    pub fn poll(&mut self, view: &View, now: Instant) -> Option<Step> {
        if std::mem::replace(&mut self.following, view.following) != view.following {
            self.restarted_at = now;
        }
        let step = decide(view).filter(|_| now >= self.restarted_at + self.period)?;
        self.restarted_at = now;
        Some(step)
    }

    pub fn on_reply(&mut self, now: Instant) {
        self.restarted_at = now;
    }
}

impl Quorum {
    /// Keeps the cluster's record of the data format that this coordinator supports true.
    pub async fn declare_format(&self, peers: &Coordinators) -> std::convert::Infallible {
        let (mut state, id) = (self.subscribe(), self.me.id);
        loop {
            let is_untrue = |cluster: &Arc<ClusterState>| {
                cluster.coordinator_epoch > CoordinatorEpoch(0)
                    && cluster.coordinator_formats.get(&id) != Some(&FormatLevel::NEWEST)
            };
            let _ = state.wait_for(is_untrue).await;
            let request = &self.introduction(self.me);
            let declare = |channel| async move { QuorumClient::new(channel).declare_format(request.clone()).await };
            let _ = peers.call(Duration::from_secs(2), declare).await;
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// Keeps this coordinator's directory at the cluster's format level. It ends only if that fails.
    pub async fn follow_format_level(&self) -> Error {
        let mut state = self.subscribe();
        loop {
            let level = state.borrow_and_update().format_level;
            if let Err(error) = self.dir.raise_format_level(level) {
                return error;
            }
            if let Err(cause) = state.changed().await {
                return super::stopped(cause);
            }
        }
    }

    fn introduction(&self, about: Voter) -> ChangeVoterRequest {
        ChangeVoterRequest {
            id: about.id,
            directory_id: about.directory.to_string(),
            address: self.address.clone(),
            cluster_id: self.dir.cluster_id(),
            caller_directory_id: self.me.directory.to_string(),
            format_version: FormatLevel::NEWEST.0,
            generation: Some(self.state()).filter(|state| !state.cluster_id.is_empty()).map(|state| state.generation),
        }
    }

    /// Keeps this node in the quorum. It is dropped on shutdown, and ends only if the quorum turns
    /// out to be another cluster's.
    pub async fn stay_joined(self: Arc<Self>, peers: Arc<Coordinators>, enabled: bool, period: Duration) -> Error {
        let (mut auto_join, mut next_greeting, mut last_refusal) =
            (AutoJoin::new(period, Instant::now()), Instant::now(), None);
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let metrics = self.metrics();
            let membership = metrics.membership_config.membership();
            membership.nodes().for_each(|(_, node)| peers.learn(&node.addr));
            let following = metrics.current_leader.filter(|leader| *leader != self.me);
            let view = View { me: self.me, enabled, following, voters: membership.voter_ids().collect() };
            // A node that was removed, or outlived by a restore, is not told. So each asks from time to time.
            let listed = membership.get_node(&self.me).is_some_and(|node| node.addr == self.address);
            let step = auto_join.poll(&view, Instant::now());
            if step.is_none() && Instant::now() < next_greeting {
                continue;
            }
            let request = self.introduction(if let Some(Step::Remove(old)) = step { old } else { self.me });
            let call = |channel| {
                let (mut leader, request) = (QuorumClient::new(channel), request.clone());
                async move {
                    match step {
                        None => leader.observe(request).await.map(|reply| reply.map(drop)),
                        Some(Step::Add) => leader.auto_add_voter(request).await.map(|reply| reply.map(drop)),
                        Some(Step::Remove(_)) => leader.auto_remove_voter(request).await.map(|reply| reply.map(drop)),
                    }
                }
            };
            let reply = peers.call(super::PATIENCE, call).await;
            match step {
                Some(_) => auto_join.on_reply(Instant::now()),
                None => next_greeting = Instant::now() + if listed { period } else { CHECK_INTERVAL * 2 },
            }
            match reply {
                Err(error) if error.code == ErrorCode::InconsistentClusterId => return error,
                Err(error) if !error.code.is_retriable() && last_refusal.as_ref() != Some(&error) => {
                    tracing::warn!("the quorum refuses this coordinator: {error}");
                    last_refusal = Some(error);
                }
                _ => {}
            }
        }
    }
}
