//! Why a cluster is not well, in one line for each cause, with advice only where it would work.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

use super::election::Phase;
use super::space::Space;
use super::{Bucket, ClusterState, Policy, Reports};
use crate::model::{BucketId, FormatLevel, NodeId};

const LINES_SHOWN: usize = 20;
const NAMES_SHOWN: usize = 2;
pub(super) const TOO_FEW: &str = "writes are refused, because too few replicas are in sync";
const CLOSING: &str = "it is dropped, and has no leader to upload its last changes; see `tabletd elect`";
pub(super) const FULL_DISK: &str = "writes are refused, because the leader's disk is full";

/// Worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Trouble {
    Leaderless,
    LeaderInactive,
    TooFewInSync,
    FullDisk,
    OutOfSync,
    ColdStandby,
    Handover,
    Cramped,
    Closing,
}

/// Each cause, with all that it affects.
pub(super) struct Causes<T, Rank>(BTreeMap<(Rank, String), Vec<T>>);

impl<T, Rank> Default for Causes<T, Rank> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Copy, Rank: Ord> Causes<T, Rank> {
    pub fn add(&mut self, rank: Rank, cause: String, affected: T) {
        self.0.entry((rank, cause)).or_default().push(affected);
    }

    pub fn lines(&self, name: impl Fn(T) -> String) -> Vec<String> {
        let line = |((_, cause), affected): (&(Rank, String), &Vec<T>)| {
            let shown = if affected.len() > NAMES_SHOWN + 1 { NAMES_SHOWN } else { affected.len() };
            let names = Vec::from_iter(affected[..shown].iter().map(|each| name(*each))).join(", ");
            match affected.len() - shown {
                0 => format!("{names}: {cause}"),
                more => format!("{names} and {more} more: {cause}"),
            }
        };
        let more = (self.0.len() > LINES_SHOWN).then(|| format!("and {} more causes", self.0.len() - LINES_SHOWN));
        self.0.iter().take(LINES_SHOWN).map(line).chain(more).collect()
    }
}

pub(super) struct Advisor<'a> {
    cluster: &'a ClusterState,
    reports: &'a Reports,
    /// It takes a walk over every replica, which a healthy cluster is spared.
    space: OnceCell<Space<'a>>,
    placeable: Vec<NodeId>,
    replaces_servers: bool,
    are_most_servers_down: bool,
    /// Those that are down or draining, and that a drain would empty.
    drainable: BTreeSet<NodeId>,
}

impl<'a> Advisor<'a> {
    pub fn new(cluster: &'a ClusterState, reports: &'a Reports, policy: Policy) -> Self {
        let mut advisor = Self {
            cluster,
            reports,
            space: OnceCell::new(),
            placeable: cluster.placeable_servers().collect(),
            replaces_servers: policy.replace_after.is_some() && cluster.format_level >= FormatLevel::SECOND,
            are_most_servers_down: cluster.are_most_servers_down(),
            drainable: BTreeSet::new(),
        };
        let absent = cluster.servers.iter().filter(|(_, server)| server.session.is_none() || server.draining);
        advisor.drainable = absent.map(|(id, _)| *id).filter(|id| advisor.would_drain(*id)).collect();
        advisor
    }

    fn space(&self) -> &Space<'a> {
        self.space.get_or_init(|| Space::new(self.cluster, self.reports))
    }

    fn spares(&self, bucket: &'a Bucket) -> impl Iterator<Item = NodeId> {
        self.placeable.iter().copied().filter(|id| !bucket.state.replicas.contains(id))
    }

    fn would_drain(&self, server: NodeId) -> bool {
        let mut space = self.space().clone();
        let mut staying =
            self.cluster.buckets.iter().filter(|(_, b)| b.state.replicas.contains(&server) && !b.is_moving_off(server));
        self.cluster.check_drain(server).is_ok()
            && staying.all(|(id, bucket)| {
                let size_bytes = space.size_bytes(*id, bucket);
                let heir = self.spares(bucket).find(|spare| space.fits(*spare, size_bytes));
                heir.inspect(|heir| space.take(*heir, size_bytes)).is_some() && bucket.state.leader.is_some()
            })
    }

    /// One cause for each server that has a part in the trouble.
    pub fn explain(&self, trouble: Trouble, id: BucketId, bucket: &'a Bucket) -> Vec<String> {
        let state = &bucket.state;
        let each =
            |servers: &mut dyn Iterator<Item = &NodeId>, effect: &str, otherwise: &str| {
                Vec::from_iter(servers.map(|server| {
                    format!("{effect}: server {server} {}", self.condition(*server, id, bucket, otherwise))
                }))
            };
        let mut absent = state.replicas.iter().filter(|server| !state.isr.contains(server));
        match trouble {
            Trouble::Closing => Vec::from_iter(state.leader.is_none().then(|| CLOSING.into())),
            Trouble::Leaderless => {
                let mut awaited =
                    Vec::from_iter([&state.isr, &state.eligible, &bucket.last_known].into_iter().flatten());
                if bucket.phase != Phase::Running {
                    awaited = state.replicas.iter().collect();
                }
                let effect = "there is no leader";
                let mut causes =
                    each(&mut awaited.into_iter(), effect, "is up, but it or another has no intact log to compare");
                if causes.is_empty() {
                    causes.push(format!("{effect}: every complete replica has lost its disk"));
                }
                if !self.placeable.is_empty() {
                    causes.iter_mut().for_each(|cause| *cause += ". To go on with what is left, see `tabletd elect`");
                }
                causes
            }
            Trouble::LeaderInactive => {
                each(&mut state.leader.iter(), "the leader is not active", "is recovering; wait")
            }
            Trouble::TooFewInSync => each(&mut absent, TOO_FEW, "is catching up; wait"),
            Trouble::FullDisk => {
                each(&mut state.leader.iter(), FULL_DISK, "has less than disk.min-free; free some space")
            }
            Trouble::OutOfSync => each(&mut absent, "not all replicas are in sync", "is catching up; wait"),
            Trouble::ColdStandby => each(&mut state.standby.iter(), "the standby is not ready", "is loading; wait"),
            Trouble::Handover => vec!["leadership is being handed over; wait".into()],
            Trouble::Cramped if state.standby.is_some() || !self.cluster.entry(id.table).table.options.standby => {
                Vec::new()
            }
            Trouble::Cramped => each(&mut bucket.cramped.iter(), "there is no standby", "has no room for the rows"),
        }
    }

    fn condition(&self, server: NodeId, id: BucketId, bucket: &'a Bucket, otherwise: &str) -> String {
        match (bucket.failures.get(&server), self.reports.of(self.cluster, server, id)) {
            _ if self.cluster.session(server).is_none() => format!("is down; {}", self.outlook(server, id, bucket)),
            _ if self.cluster.servers[&server].shutting_down => "is shutting down".into(),
            (Some(failure), _) if failure.damaged => {
                format!("has a damaged log ({}); it is rebuilt once another replica leads", failure.reason)
            }
            (Some(failure), _) => format!("failed ({}); it will be tried again", failure.reason),
            (_, Some(report)) if !report.reason.is_empty() => format!("is held up ({})", report.reason),
            _ => otherwise.into(),
        }
    }

    /// What happens to a replica whose server is down, or else what can be done about it.
    fn outlook(&self, server: NodeId, id: BucketId, bucket: &'a Bucket) -> String {
        let (drains, is_given_up) =
            self.cluster.servers.get(&server).map_or((false, false), |s| (s.draining, s.given_up));
        let size_bytes = self.space().size_bytes(id, bucket);
        if bucket.state.leader.is_none() {
            "start it".into()
        } else if bucket.is_moving_off(server) {
            "its replica is being rebuilt elsewhere; wait".into()
        } else if !drains && self.are_most_servers_down {
            "start it. Most servers are down, so none is replaced".into()
        } else if self.spares(bucket).next().is_none() {
            "start it, or add a server, since none is spare".into()
        } else if !self.spares(bucket).any(|spare| self.space().fits(spare, size_bytes)) {
            "start it, or add a server, since no other has room on its disk".into()
        } else if drains || (is_given_up && self.replaces_servers) {
            "its replica will be rebuilt elsewhere; wait".into()
        } else if self.drainable.contains(&server) {
            format!("start it, or `tabletd drain {server}`")
        } else if self.replaces_servers {
            "start it, or wait for server.replace-after".into()
        } else {
            "start it".into()
        }
    }

    pub fn about_servers(&self) -> Vec<String> {
        let mut causes = Causes::default();
        for (id, server) in self.cluster.servers.iter().filter(|(_, server)| server.session.is_some()) {
            let troubles = self.reports.vitals(self.cluster, *id).into_iter().flat_map(|vitals| &vitals.troubles);
            troubles.for_each(|trouble| causes.add((), trouble.clone(), *id));
            if server.is_short_of_disk {
                causes.add((), "the disk is nearly full, so new replicas go elsewhere if they can".into(), *id);
            }
            if server.draining && !self.drainable.contains(id) {
                causes.add((), "the drain waits for a leader, or for another server with room".into(), *id);
            }
        }
        causes.lines(|id| format!("server {id}"))
    }

    pub fn about_lakes(&self) -> Vec<String> {
        let mut causes = Causes::default();
        for (table, lake) in
            self.cluster.lakes.iter().filter(|(_, lake)| lake.tierer.is_some() && !lake.trouble.is_empty())
        {
            causes.add((), format!("the lake cannot be written ({}); it will be tried again", lake.trouble), *table);
        }
        causes.lines(|table| self.cluster.tables[&table].table.path.to_string())
    }
}
