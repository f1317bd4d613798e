//! All that exists in one schedule.

use std::cell::{Cell, Ref, RefCell, RefMut};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures::channel::{mpsc, oneshot};
use tabletd_core::cluster::{ClusterState, Office, Policy};
use tabletd_core::log::LogSummary;
use tabletd_core::replica::ledger::{self, Line};
use tabletd_core::replica::{Answer, Input, Lease, Replica, Request, SyncPolicy};
use tabletd_format::model::{
    BucketId, BucketState, LeaderEpoch, NodeId, Offset, ReplicaReport, Result, SessionId, SnapshotRef, error,
};

use crate::archive::Stored;
use crate::log::LogFiles;
use crate::observer::{Milestone, Observer};
use crate::rows::{Contents, RowsFiles};
use crate::runtime::{Millis, PARTIES, SERVERS, below, percent, pick};
use crate::store::{Caller, Memory, Stream};
use crate::table::{KeyedRows, Shape};

#[derive(Clone, Debug)]
pub struct Setup {
    pub shape: Shape,
    pub replicas: usize,
    pub needs_all_in_sync: bool,
    pub has_standby: bool,
    pub sync: SyncPolicy,
    pub policy: Policy,
    pub wanted_lease: Option<Duration>,
    pub lag_limit: Millis,
    pub snapshot_interval: Millis,
    pub log_ttl: Millis,
    pub segment_batches: usize,
    pub uploads_log: bool,
}

impl Setup {
    /// Nothing happens by the clock, except to sessions and laggards.
    pub fn plain() -> Self {
        let (session_timeout, offline_retry) = (Duration::from_millis(1500), Duration::from_millis(1000));
        Self {
            shape: Shape::Keyed,
            replicas: 3,
            needs_all_in_sync: false,
            has_standby: true,
            sync: SyncPolicy::Always,
            policy: Policy {
                session_timeout,
                leaders_return: false,
                moves_at_once: 1,
                offline_retry,
                replace_after: None,
                fills_new_servers: false,
            },
            wanted_lease: None,
            lag_limit: 4000,
            snapshot_interval: 600_000,
            log_ttl: 600_000,
            segment_batches: 100,
            uploads_log: false,
        }
    }

    pub fn random() -> Self {
        let plain = Self::plain();
        Self {
            shape: pick(&[
                Shape::Log,
                Shape::Keyed,
                Shape::Keyed,
                Shape::Keyed,
                Shape::Lake,
                Shape::Lake,
                Shape::Retiring,
            ]),
            replicas: pick(&[1, 2, 3, 3, 3]),
            needs_all_in_sync: percent(15),
            has_standby: percent(75),
            sync: if percent(65) { SyncPolicy::Always } else { SyncPolicy::Interval },
            policy: Policy {
                leaders_return: percent(50),
                replace_after: pick(&[None, Some(300), Some(1500)]).map(Duration::from_millis),
                ..plain.policy
            },
            wanted_lease: pick(&[None, Some(Duration::from_millis(700))]),
            lag_limit: pick(&[600, 1500, 4000]),
            snapshot_interval: pick(&[700, 2500, plain.snapshot_interval]),
            log_ttl: pick(&[500, 2000, plain.log_ttl]),
            segment_batches: pick(&[2, 6, plain.segment_batches]),
            uploads_log: percent(75),
        }
    }
}

#[derive(Clone, Default)]
pub struct BucketFiles {
    pub log: LogFiles,
    pub rows: RowsFiles,
}

/// What outlives a server's process.
#[derive(Default)]
pub struct Disk {
    /// Rises when it is replaced.
    pub serial: u32,
    pub ledger: ledger::Contents,
    pub buckets: BTreeMap<BucketId, BucketFiles>,
    pub is_marked_unsynced: bool,
}

/// What a server has been told of the cluster.
#[derive(Clone, Copy, Default)]
pub struct Routes {
    pub live: [Option<SessionId>; PARTIES],
    /// The lake's snapshot as of the retirement, once that has happened.
    pub retired_at: Option<u64>,
}

#[derive(Clone)]
pub struct Running {
    pub mailbox: mpsc::UnboundedSender<Input<Memory>>,
    pub replica: Rc<RefCell<Replica<Memory>>>,
    /// The leader epoch of its last reply to a client.
    pub replied_in: Rc<Cell<LeaderEpoch>>,
}

#[derive(Default)]
pub struct Process {
    pub ledger: ledger::Contents,
    /// Lines that are not durable yet, each with its number.
    pub unwritten: Vec<(u64, Line)>,
    pub lines_recorded: u64,
    pub may_have_lost_writes: bool,
    pub has_registered: bool,
    pub is_leaving: bool,
    pub is_closing: bool,
    pub lease: Lease,
    pub routes: Routes,
    pub lake_floor: u64,
    pub buckets: BTreeMap<BucketId, Running>,
    pub buckets_started: u64,
    pub reports: BTreeMap<BucketId, ReplicaReport>,
    /// Rung when there is something to report.
    pub bell: Option<oneshot::Sender<()>>,
    pub has_news: bool,
    /// By leader.
    pub streams: BTreeMap<NodeId, Stream>,
}

impl Process {
    pub fn has_unreported_crash(&self) -> bool {
        self.may_have_lost_writes && !self.has_registered
    }
}

#[derive(Default)]
pub struct Server {
    pub disk: RefCell<Disk>,
    /// `None` while it is down.
    pub process: RefCell<Option<Process>>,
}

pub struct StoredSnapshot {
    pub snapshot: SnapshotRef,
    pub contents: Contents,
    pub log: LogSummary,
    pub is_rotten: bool,
}

#[derive(Clone, Default)]
pub struct LakeSnapshot {
    pub rows: KeyedRows,
    pub offsets: BTreeMap<BucketId, Offset>,
}

#[derive(Default)]
pub struct Coordinator {
    pub cluster: ClusterState,
    /// `None` during a vacancy.
    pub office: Option<Office>,
    /// Tells the office of each change.
    pub changes: Option<mpsc::UnboundedSender<()>>,
    /// A proposal from an earlier term is lost.
    pub raft_term: u32,
    pub last_commit_at: Millis,
    pub backup: Option<ClusterState>,
}

pub struct World {
    pub setup: Setup,
    pub observer: RefCell<Observer>,
    /// By sender, then by receiver.
    pub cut_until: RefCell<[[Millis; PARTIES]; PARTIES]>,
    /// Until when each server's port refuses the coordinator, though the server may be running.
    pub refusing_until: RefCell<[Millis; PARTIES]>,
    pub coordinator: RefCell<Coordinator>,
    servers: Vec<Server>,
    /// Every one that has been uploaded, oldest first.
    pub snapshots: RefCell<Vec<(BucketId, StoredSnapshot)>>,
    pub archives: RefCell<BTreeMap<BucketId, Stored>>,
    /// By snapshot id. The first is the empty lake.
    pub lake: RefCell<Vec<LakeSnapshot>>,
    /// The bucket that clients write to, and that of the historical partition.
    pub data_bucket: Cell<BucketId>,
    pub historical_bucket: Cell<Option<BucketId>>,
}

impl World {
    pub fn new(setup: Setup, observer: Observer) -> Rc<Self> {
        let coordinator = Coordinator { cluster: ClusterState::new("simulated".into()), ..Default::default() };
        Rc::new(Self {
            setup,
            observer: RefCell::new(observer),
            cut_until: RefCell::default(),
            archives: RefCell::default(),
            refusing_until: RefCell::default(),
            coordinator: RefCell::new(coordinator),
            servers: SERVERS.map(|_| Server::default()).collect(),
            snapshots: RefCell::default(),
            lake: RefCell::new(vec![LakeSnapshot::default()]),
            data_bucket: Cell::new(BucketId { table: 0, partition: 0, bucket: 0 }),
            historical_bucket: Cell::new(None),
        })
    }

    pub fn note(&self, line: impl FnOnce() -> String) {
        self.observer.borrow_mut().note(line);
    }

    pub fn reach(&self, milestone: Milestone) {
        self.observer.borrow_mut().reach(milestone);
    }

    pub fn cluster(&self) -> Ref<'_, ClusterState> {
        Ref::map(self.coordinator.borrow(), |coordinator| &coordinator.cluster)
    }

    /// The bucket that serves clients now, and its state.
    pub fn serving(&self) -> (BucketId, Ref<'_, BucketState>) {
        let id = Some(self.data_bucket.get()).filter(|id| self.cluster().buckets.contains_key(id));
        let id = id.or(self.historical_bucket.get()).expect("the table has been created");
        (id, Ref::map(self.cluster(), |cluster| &cluster.buckets[&id].state))
    }

    pub fn server(&self, id: NodeId) -> &Server {
        &self.servers[(id - SERVERS.start) as usize]
    }

    pub fn is_running(&self, id: NodeId) -> bool {
        self.server(id).process.borrow().is_some()
    }

    pub fn disk(&self, id: NodeId) -> RefMut<'_, Disk> {
        self.server(id).disk.borrow_mut()
    }

    /// For the server's own tasks, which die with it.
    pub fn process(&self, id: NodeId) -> RefMut<'_, Process> {
        RefMut::map(self.server(id).process.borrow_mut(), |process| process.as_mut().expect("the server is running"))
    }

    pub fn running(&self, server: NodeId, id: BucketId) -> Option<Running> {
        self.server(server).process.borrow().as_ref()?.buckets.get(&id).cloned()
    }

    /// Says whether the server has the bucket.
    pub fn tell(&self, server: NodeId, id: BucketId, input: Input<Memory>) -> bool {
        self.process(server).buckets.get(&id).is_some_and(|running| running.mailbox.unbounded_send(input).is_ok())
    }

    pub fn ask(
        &self,
        server: NodeId,
        id: BucketId,
        request: Request<Memory>,
    ) -> impl Future<Output = Result<Answer<Memory>>> + use<> {
        let (reply, answer) = oneshot::channel();
        self.tell(server, id, Input::Request(Caller(Some(reply)), request));
        async { answer.await.unwrap_or_else(|_| Err(error!(UnknownTableOrBucket, "the server has no such bucket"))) }
    }

    /// As a server reads it: any snapshot from its floor on.
    pub fn lake_rows(&self, server: NodeId) -> KeyedRows {
        let (lake, floor) = (self.lake.borrow(), self.process(server).lake_floor as usize);
        self.reach(Milestone::LakeRead);
        lake[floor + below(lake.len() - floor)].rows.clone()
    }
}
