//! The systems under test, behind one face.

use std::fs::{self, File};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, SystemTime};

use serde_json::json;
use tempfile::TempDir;

use crate::fluss_cluster::Fluss;
use crate::process::Process;
use crate::rows::Rows;
use crate::support::{C1, Cluster, MINIO, Minio, files};
use crate::usage::{cpu_seconds, mebibytes, wait_long};
use crate::{bare, fluss_client, kvrocks};

const TABLE: &str = "bench";
const EVICTION_INTERVAL: Duration = Duration::from_millis(100);

/// What the page cache has of the table files during a turn.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Pages {
    /// The rows fit the system's own caches.
    Unused,
    Cached,
    Evicted,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Setup {
    pub label: &'static str,
    pub keys: u32,
    pub row_bytes: usize,
    pub compresses: bool,
    pub has_key: bool,
    /// Each on a server of its own.
    pub replicas: usize,
    /// Zero for a single bucket.
    pub buckets_per_core: usize,
    /// For each server. Peers get 40% of it for RocksDB's cache and memtables.
    pub budget_mebibytes: usize,
    pub pages: Pages,
    pub snapshots_often: bool,
    /// Or else remote storage is a folder.
    pub is_on_minio: bool,
    /// How many times uniform upserts are measured.
    pub long_turns: usize,
}

impl Setup {
    pub const CACHED: Self = Self {
        label: "1M keys",
        keys: 1_000_000,
        row_bytes: 100,
        compresses: false,
        has_key: true,
        replicas: 1,
        buckets_per_core: 1,
        budget_mebibytes: 2048,
        pages: Pages::Unused,
        snapshots_often: false,
        is_on_minio: false,
        long_turns: 5,
    };
    pub const REPLICATED: Self = Self { label: "1M keys, 3 replicas", replicas: 3, ..Self::CACHED };
    pub const LARGE: Self = Self { label: "10M keys", keys: 10_000_000, pages: Pages::Cached, ..Self::CACHED };
    pub const SLOW: Self = Self { label: "Slow disk", keys: 4_000_000, ..Self::LARGE };
    pub const EVICTED: Self = Self {
        label: "5 times the budget, evicted",
        keys: 2_700_000,
        row_bytes: 1000,
        budget_mebibytes: 512,
        pages: Pages::Evicted,
        ..Self::CACHED
    };
    pub const FOLLOWED: Self = Self { label: "1M keys that compress", compresses: true, ..Self::CACHED };
    pub const APPENDED: Self = Self { label: "Log table", has_key: false, ..Self::FOLLOWED };
    pub const STOPPED: Self =
        Self { keys: 2_000_000, row_bytes: 1000, buckets_per_core: 0, snapshots_often: true, ..Self::REPLICATED };

    pub const fn on_minio(self) -> Self {
        Self { label: "1M keys, on MinIO", is_on_minio: true, ..self }
    }

    fn buckets(self) -> usize {
        (self.buckets_per_core * crate::cores()).next_multiple_of(self.replicas).max(1)
    }

    pub fn rows(self) -> Rows {
        let mut rows = Rows::new(self.keys, self.row_bytes, self.buckets());
        rows.compresses = self.compresses;
        rows
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Name {
    Fluss,
    /// tabletd with `log.sync=interval`, which is as durable as the peers.
    Interval,
    /// tabletd with its default, `log.sync=always`.
    Always,
    /// tabletd with `log.upload-interval=0`.
    NoUploads,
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
    pub minio: Option<Minio>,
    root: TempDir,
}

/// How callers reach a system.
pub enum Door {
    /// The servers, and the table.
    Fluss(Vec<String>, &'static str),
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
    pub fn start(name: Name, setup: Setup) -> Self {
        let (servers, buckets, cache_mebibytes) = (setup.replicas, setup.buckets(), setup.budget_mebibytes * 40 / 100);
        let (root, mut options) =
            (tempfile::tempdir().unwrap(), json!({"table.replication.factor": servers.to_string()}));
        let create = |address: &str, options| {
            crate::block_on(fluss_client::create_table(address, TABLE, buckets, setup.has_key, options))
        };
        let mut minio = None;
        let running = match name {
            Name::Fluss => {
                let interval = if setup.snapshots_often { "kv.snapshot.interval: 20s" } else { "" };
                let fluss = Fluss::start(root.path(), servers, buckets, cache_mebibytes, interval);
                // Its cheapest changelog, rather than its default of Arrow under zstd.
                if !setup.compresses {
                    options["table.log.format"] = "COMPACTED".into();
                }
                create(&fluss.coordinator_address, options);
                fluss.wait_for_replicas(buckets);
                Running::Fluss(Box::new(fluss))
            }
            Name::Interval | Name::Always | Name::NoUploads => {
                let mut cluster = Cluster::empty(false, &[&format!("memory.budget={}MiB", setup.budget_mebibytes)]);
                cluster.settings.extend((name == Name::Interval).then(|| "log.sync=interval".into()));
                cluster.settings.extend((name == Name::NoUploads).then(|| "log.upload-interval=0".into()));
                if setup.is_on_minio {
                    let started = cluster.with_s3();
                    (cluster, minio) = (started.0, Some(started.1));
                    cluster.settings.push(format!("s3.endpoint=http://{}", cluster.address(MINIO)));
                }
                (1..=servers as u32).chain([C1]).for_each(|id| _ = cluster.define(id).spawn());
                create(&cluster.fluss_address(C1), options);
                Running::Tabletd(Box::new(cluster))
            }
            Name::Kvrocks => {
                let (process, address) = kvrocks::start(root.path(), cache_mebibytes);
                Running::Kvrocks(Box::new(process), address)
            }
            Name::RocksDB => Running::RocksDB(bare::open(root.path(), buckets, setup.budget_mebibytes << 20)),
        };
        Self { running, minio, root }
    }

    pub fn door(&self) -> Door {
        match &self.running {
            Running::Fluss(fluss) => Door::Fluss(fluss.addresses.clone(), TABLE),
            Running::Tabletd(cluster) => {
                Door::Fluss(cluster.nodes.range(..C1).map(|(id, _)| cluster.fluss_address(*id)).collect(), TABLE)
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

    fn root(&self) -> &Path {
        match &self.running {
            Running::Tabletd(cluster) => cluster.root.path(),
            _ => self.root.path(),
        }
    }

    pub fn grpc_address(&self) -> Option<String> {
        if let Running::Tabletd(cluster) = &self.running { Some(cluster.address(1)) } else { None }
    }

    pub fn log_bytes(&self) -> u64 {
        let suffix = if matches!(self.running, Running::Fluss(_)) { "00000.log" } else { ".segment" };
        size_of_files(self.root(), suffix)
    }

    /// In a folder.
    pub fn remote_log_bytes(&self) -> u64 {
        size_of_files(Path::new(&self.cluster().remote), ".log")
    }

    pub fn cluster(&self) -> &Cluster {
        if let Running::Tabletd(cluster) = &self.running { cluster } else { panic!("it is not tabletd") }
    }

    pub fn with_pages<T>(&self, pages: Pages, turn: impl FnOnce() -> T) -> T {
        let root = self.root();
        // A compaction may have removed some since the listing.
        let table_files = move || files(root, ".sst").into_iter().flat_map(File::open);
        let evict = move || {
            table_files().for_each(|file| rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).unwrap())
        };
        match pages {
            Pages::Unused => turn(),
            // Some virtual machines drop idle pages, as those of a system that waits its turn are.
            Pages::Cached => {
                table_files().for_each(|mut file| _ = std::io::copy(&mut file, &mut std::io::sink()).unwrap());
                turn()
            }
            Pages::Evicted => std::thread::scope(|scope| {
                evict();
                let (_until_dropped, end) = mpsc::channel::<()>();
                scope.spawn(move || {
                    while end.recv_timeout(EVICTION_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                        evict();
                    }
                });
                turn()
            }),
        }
    }

    /// So with empty caches too.
    pub fn restart_with_slow_reads(&mut self) {
        self.end_slow_reads();
        let Running::Tabletd(cluster) = &mut self.running else { panic!("only tabletd runs with the fault injector") };
        cluster.node(1).inject_faults = true;
        cluster.node(1).terminate().start();
        cluster.wait_green();
        crate::usage::wait_until_quiet(&[cluster.node(1).pid()]);
        fs::write(cluster.node(1).home.join("slow-reads"), "").unwrap();
    }

    pub fn end_slow_reads(&self) {
        files(self.root(), "slow-reads").iter().for_each(|path| fs::remove_file(path).unwrap());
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

/// Some may go while they are listed.
fn size_of_files(dir: &Path, suffix: &str) -> u64 {
    files(dir, suffix).iter().flat_map(|path| path.metadata()).map(|file| file.len()).sum()
}

impl Door {
    pub async fn open(&self, bucket: usize) -> Session {
        match self {
            Self::Fluss(servers, table) => Session::Fluss(fluss_client::Session::open(servers, table, bucket).await),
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

    pub async fn append(&mut self, rows: &Rows, ids: &[u32]) {
        let Self::Fluss(session) = self else { panic!("it has no log tables") };
        session.append(rows, ids).await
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
