//! The systems under test, behind one face.

use std::time::SystemTime;

use serde_json::json;
use tempfile::TempDir;

use crate::fluss_cluster::Fluss;
use crate::process::Process;
use crate::rows::Rows;
use crate::support::{C1, Cluster, files};
use crate::usage::{cpu_seconds, mebibytes, wait_long};
use crate::{bare, fluss_client, kvrocks};

/// For each server. Of this, 40% is for RocksDB's cache and memtables.
pub const BUDGET_MEBIBYTES: usize = 2048;
const CACHE_MEBIBYTES: usize = BUDGET_MEBIBYTES * 40 / 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Name {
    Fluss,
    /// tabletd with `log.sync=interval`, which is as durable as the peers.
    Interval,
    /// tabletd with its default, `log.sync=always`.
    Always,
    Kvrocks,
    RocksDB,
}

enum Running {
    Fluss(Box<Fluss>),
    Tabletd(Box<Cluster>),
    Kvrocks(Box<Process>, String),
    RocksDB(Vec<bare::Bucket>),
}

pub struct System {
    running: Running,
    root: TempDir,
}

/// How callers reach a system.
pub enum Door {
    Fluss(Vec<String>),
    Kvrocks(String),
    RocksDB(Vec<bare::Bucket>),
}

pub enum Session {
    Fluss(fluss_client::Session),
    Kvrocks(kvrocks::Session),
    RocksDB(bare::Bucket),
}

impl System {
    /// With an empty table that has a replica of each bucket on each server.
    pub fn start(name: Name, servers: usize, buckets: usize, snapshots: bool) -> Self {
        let (root, mut options) =
            (tempfile::tempdir().unwrap(), json!({"table.replication.factor": servers.to_string()}));
        let running = match name {
            Name::Fluss => {
                let interval = if snapshots { "kv.snapshot.interval: 20s" } else { "" };
                let fluss = Fluss::start(root.path(), servers, buckets, CACHE_MEBIBYTES, interval);
                // Its cheapest changelog, rather than its default of Arrow under zstd.
                options["table.log.format"] = "COMPACTED".into();
                crate::block_on(fluss_client::create_table(&fluss.coordinator_address, buckets, options));
                fluss.wait_for_replicas(buckets);
                Running::Fluss(Box::new(fluss))
            }
            Name::Interval | Name::Always => {
                let sync = format!("log.sync={name:?}").to_lowercase();
                let mut cluster = Cluster::empty(false, &[&format!("memory.budget={BUDGET_MEBIBYTES}MiB"), &sync]);
                (1..=servers as u32).chain([C1]).for_each(|id| _ = cluster.define(id).spawn());
                crate::block_on(fluss_client::create_table(&cluster.fluss_address(C1), buckets, options));
                Running::Tabletd(Box::new(cluster))
            }
            Name::Kvrocks => {
                let (process, address) = kvrocks::start(root.path(), CACHE_MEBIBYTES);
                Running::Kvrocks(Box::new(process), address)
            }
            Name::RocksDB => Running::RocksDB(bare::open(root.path(), buckets, BUDGET_MEBIBYTES << 20)),
        };
        Self { running, root }
    }

    pub fn door(&self) -> Door {
        match &self.running {
            Running::Fluss(fluss) => Door::Fluss(fluss.addresses.clone()),
            Running::Tabletd(cluster) => {
                Door::Fluss(cluster.nodes.range(..C1).map(|(id, _)| cluster.fluss_address(*id)).collect())
            }
            Running::Kvrocks(_, address) => Door::Kvrocks(address.clone()),
            Running::RocksDB(buckets) => Door::RocksDB(buckets.clone()),
        }
    }

    /// Tablet servers first.
    pub fn pids(&self) -> Vec<u32> {
        match &self.running {
            Running::Fluss(fluss) => {
                fluss.servers.iter().chain([&fluss.coordinator, &fluss.zookeeper]).map(Process::pid).collect()
            }
            Running::Tabletd(cluster) => cluster.nodes.values().map(|node| node.pid()).collect(),
            Running::Kvrocks(process, _) => vec![process.pid()],
            Running::RocksDB(_) => vec![std::process::id()],
        }
    }

    pub fn cpu_seconds(&self) -> f64 {
        self.pids().into_iter().map(cpu_seconds).sum()
    }

    pub fn mebibytes(&self, field: &str) -> f64 {
        self.pids().into_iter().map(|pid| mebibytes(pid, field)).sum()
    }

    /// Some virtual machines drop idle pages from the page cache, as those of a system that waits its turn are.
    pub fn read_rows_into_page_cache(&self) {
        let root = match &self.running {
            Running::Tabletd(cluster) => &cluster.root,
            _ => &self.root,
        };
        // A compaction may have removed some since the listing.
        for mut file in files(root.path(), ".sst").iter().flat_map(std::fs::File::open) {
            std::io::copy(&mut file, &mut std::io::sink()).unwrap();
        }
    }

    /// Until every follower is in sync, and a failover would be as cheap as this system can make it.
    pub fn prepare_for_failover(&self) {
        let now = SystemTime::now();
        match &self.running {
            Running::Fluss(fluss) => wait_long("a snapshot", || fluss.newest_snapshot() > Some(now)),
            Running::Tabletd(cluster) => cluster.wait_green(),
            _ => panic!("it has no replicas"),
        }
    }

    /// Sends SIGTERM, runs `meanwhile` once the server has exited, and then has it rejoin.
    pub fn bounce(&mut self, server: i32, meanwhile: impl FnOnce()) {
        match &mut self.running {
            Running::Fluss(fluss) => {
                fluss.servers[server as usize].terminate();
                meanwhile();
                let before = fluss.full_isrs();
                fluss.servers[server as usize].start_again();
                wait_long("the server to be in sync", || fluss.full_isrs() > before);
            }
            Running::Tabletd(cluster) => {
                cluster.node(server as u32).terminate();
                meanwhile();
                cluster.node(server as u32).start();
            }
            _ => panic!("it has no replicas"),
        }
    }
}

impl Door {
    pub async fn open(&self, bucket: usize) -> Session {
        match self {
            Self::Fluss(servers) => Session::Fluss(fluss_client::Session::open(servers, bucket).await),
            Self::Kvrocks(address) => Session::Kvrocks(kvrocks::Session::open(address).await),
            Self::RocksDB(buckets) => Session::RocksDB(buckets[bucket].clone()),
        }
    }
}

impl Session {
    pub async fn put(&mut self, rows: &Rows, ids: &[u32]) {
        let stamp = rows.stamp(ids);
        match self {
            Self::Fluss(session) => session.put(rows, ids, stamp).await,
            Self::Kvrocks(session) => session.put(rows, ids, stamp).await,
            Self::RocksDB(bucket) => bucket.put(rows, ids, stamp),
        }
    }

    /// Every row must exist.
    pub async fn get(&mut self, rows: &Rows, ids: &[u32], each: impl FnMut(u32, &[u8])) {
        match self {
            Self::Fluss(session) => session.get(ids, each).await,
            Self::Kvrocks(session) => session.get(rows, ids, each).await,
            Self::RocksDB(bucket) => bucket.get(ids, each),
        }
    }
}
