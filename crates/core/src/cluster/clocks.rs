//! The time that most live nodes agree on. Expiry goes by it, so that one wrong clock deletes nothing.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::{ClusterState, Reading, Registration, Reports};
use crate::model::NodeId;

/// Far more than a message takes, and far less than anything is kept.
pub const TOLERANCE_MS: u64 = 10_000;

#[derive(Clone, Copy, Debug)]
enum Node {
    Coordinator(NodeId),
    Server(NodeId),
}

pub struct Clocks {
    /// What each node says now, earliest first.
    times: Vec<(i64, Node)>,
    /// The same, with one for each host, since nodes on one machine share its clock.
    votes: Vec<i64>,
    /// Live servers that have sent this coordinator no heartbeat yet.
    unheard: usize,
    /// Servers of release 0.1, which do not tell the time.
    abstaining: usize,
}

fn host(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host)
}

impl Clocks {
    /// `coordinators` includes the one that asks, and gives their addresses.
    pub fn poll(
        cluster: &ClusterState,
        reports: &Reports,
        coordinators: &[(NodeId, String, Reading)],
        now: Instant,
    ) -> Self {
        let time = |reading: &Reading| reading.time_ms.saturating_add((now - reading.heard_at).as_millis() as i64);
        let mut heard = Vec::from_iter(
            coordinators.iter().map(|(id, address, reading)| (time(reading), Node::Coordinator(*id), host(address))),
        );
        let (mut hosts, mut unheard, mut abstaining) =
            (BTreeSet::from_iter(heard.iter().map(|(.., host)| *host)), 0, 0);
        for (id, server) in cluster.servers.iter().filter(|(_, server)| !server.given_up) {
            let Registration { address, peer_address, .. } = &server.registration;
            let host = host(if peer_address.is_empty() { address } else { peer_address });
            hosts.insert(host);
            match reports.heard(cluster, *id).map(|heard| &heard.clock) {
                Some(Some(reading)) => heard.push((time(reading), Node::Server(*id), host)),
                Some(None) => abstaining += 1,
                None => unheard += usize::from(server.session.is_some()),
            }
        }
        heard.sort_by_key(|(time_ms, ..)| *time_ms);
        // A cluster on one machine has no other clock to ask.
        let is_one_machine = hosts.len() == 1;
        let voters = heard.iter().filter(|(.., host)| is_one_machine || hosts.remove(host));
        let votes = voters.map(|(time_ms, ..)| *time_ms).collect();
        Self { votes, times: heard.iter().map(|(time_ms, node, _)| (*time_ms, *node)).collect(), unheard, abstaining }
    }

    /// The median, if more than half are near it. A lone vote has nobody to bear it out.
    pub fn agreed_ms(&self) -> Option<i64> {
        let median_ms = *self.votes.get(self.votes.len().saturating_sub(1) / 2)?;
        let agreeing = self.votes.iter().filter(|time_ms| time_ms.abs_diff(median_ms) <= TOLERANCE_MS).count();
        (2 * agreeing > self.votes.len() + self.unheard && agreeing + self.abstaining > 1).then_some(median_ms)
    }

    pub fn troubles(&self) -> Vec<String> {
        let Some(agreed_ms) = self.agreed_ms() else {
            let (Some((early_ms, early)), Some((late_ms, late))) = (self.times.first(), self.times.last()) else {
                return Vec::new();
            };
            let gap_ms = late_ms.abs_diff(*early_ms);
            let quarrel = format!(
                "no majority agrees on the time: the clock of {late} is {} ahead of that of {early}",
                about(gap_ms)
            );
            let is_alone = self.votes.len() == 1 && self.times.len() > 1;
            let solitude = is_alone.then(|| "only one machine is live, so no other clock bears out its time".into());
            return Vec::from_iter((gap_ms > TOLERANCE_MS).then_some(quarrel).or(solitude));
        };
        let off = self.times.iter().filter(|(time_ms, _)| time_ms.abs_diff(agreed_ms) > TOLERANCE_MS);
        let explain = |(time_ms, node): &(i64, Node)| {
            let direction = if *time_ms > agreed_ms { "ahead" } else { "behind" };
            format!(
                "the clock of {node} is {} {direction}; it is ignored until it is set",
                about(time_ms.abs_diff(agreed_ms))
            )
        };
        off.map(explain).collect()
    }
}

/// Rounded to the largest unit that leaves at least two.
fn about(gap_ms: u64) -> String {
    let seconds = Duration::from_millis(gap_ms).as_secs_f64();
    let units = [(86_400.0, "days"), (3600.0, "hours"), (60.0, "minutes")];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds / length >= 1.99).unwrap_or((1.0, "seconds"));
    format!("{:.0} {unit}", seconds / length)
}

impl std::fmt::Display for Node {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Coordinator(id) => write!(f, "coordinator {id}"),
            Self::Server(id) => write!(f, "server {id}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_single_clock_decides() {
        for (minutes, unheard, abstaining, agreed, trouble) in [
            (&[0, 0, 0][..], 0, 0, Some(0), ""),
            (&[0, 0, 14_400], 0, 0, Some(0), "server 2 is 10 days ahead"),
            (&[-60, 0, 0, 60, 0], 0, 0, Some(0), "server 0 is 60 minutes behind"),
            (&[0, 5], 0, 0, None, "server 1 is 5 minutes ahead of that of server 0"),
            (&[0, 0, 5, 5], 0, 0, None, "no majority"),
            (&[5], 0, 0, None, ""),
            (&[5, 5], 2, 0, None, ""),
            (&[5, 5, 5], 2, 0, Some(5), ""),
            (&[5], 0, 3, Some(5), ""),
        ] {
            let mut times = Vec::from_iter(minutes.iter().zip(0..).map(|(at, id)| (at * 60_000, Node::Server(id))));
            times.sort_by_key(|(time_ms, _)| *time_ms);
            let clocks =
                Clocks { votes: times.iter().map(|(time_ms, _)| *time_ms).collect(), times, unheard, abstaining };
            let said = clocks.troubles().join("; ");
            assert_eq!(clocks.agreed_ms(), agreed.map(|minutes| minutes * 60_000), "{minutes:?}");
            assert!(said.contains(trouble) && said.is_empty() == trouble.is_empty(), "{minutes:?}: {said}");
        }
    }
}
