//! Apache Fluss's own server on loopback: ZooKeeper, a coordinator and tablet servers, with the
//! JVM's default compiler and collector.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::process::{Process, free_port};
use crate::support::{Outcome, files, wait_until};

const ZOOKEEPER: &str = "org.apache.fluss.shaded.zookeeper3.org.apache.zookeeper.server.ZooKeeperServerMain";
const COORDINATOR: &str = "org.apache.fluss.server.coordinator.CoordinatorServer";
const TABLET_SERVER: &str = "org.apache.fluss.server.tablet.TabletServer";
/// With the default of 500 ms, replicated writes each take that long.
const FETCH_WAIT: &str = "20ms";

pub static CLASS_PATH: LazyLock<String> = LazyLock::new(|| {
    let listing = concat!(env!("CARGO_TARGET_TMPDIR"), "/fluss.classpath");
    let mut maven = Command::new("mvn");
    maven.args([
        "--batch-mode",
        "--quiet",
        "--file",
        concat!(env!("CARGO_MANIFEST_DIR"), "/compat/java/reference/pom.xml"),
    ]);
    maven.arg("org.apache.maven.plugins:maven-dependency-plugin:3.8.1:build-classpath");
    Outcome::of(maven.arg(format!("-Dmdep.outputFile={listing}"))).ok();
    fs::read_to_string(listing).unwrap()
});

pub struct Fluss {
    pub servers: Vec<Process>,
    pub coordinator: Process,
    pub zookeeper: Process,
    pub addresses: Vec<String>,
    pub coordinator_address: String,
    root: PathBuf,
}

/// Writes a configuration file into a new home, and starts a JVM there.
fn java(home: &Path, heap: &str, file: &str, settings: &str, words: &[&str]) -> Process {
    fs::create_dir_all(home).unwrap();
    fs::write(home.join(file), settings).unwrap();
    // With a hosts file of its own, a JVM asks no name server and takes its own name to mean loopback.
    let own_name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    fs::write(home.join("hosts"), format!("127.0.0.1 localhost {own_name}")).unwrap();
    let mut java = Command::new("java");
    java.arg(format!("-Xmx{heap}")).arg(format!("-Djava.io.tmpdir={}", home.display()));
    java.args([
        "-Djdk.net.hosts.file=hosts",
        "-Djava.net.preferIPv4Stack=true",
        "-Dzookeeper.admin.enableServer=false",
    ]);
    java.args(["--add-opens=java.base/java.nio=ALL-UNNAMED", "-Dorg.slf4j.simpleLogger.showDateTime=true"]);
    java.args(["-cp", &CLASS_PATH]).args(words);
    Process::spawn(java, home)
}

impl Fluss {
    /// Each server has 1 GiB of heap. Its buckets' caches and memtables together get `cache_mebibytes`.
    pub fn start(root: &Path, servers: usize, buckets: usize, cache_mebibytes: usize, more: &str) -> Self {
        let (port, home) = (free_port(), root.join("zookeeper"));
        let settings = format!("dataDir={}\nclientPortAddress=127.0.0.1\nclientPort={port}\n", home.display());
        let zookeeper = java(&home, "256m", "zoo.cfg", &settings, &[ZOOKEEPER, "zoo.cfg"]);
        wait_until("ZooKeeper to listen", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
        let node = |name: &str, main, heap, own: &str| {
            let (address, home) = (format!("127.0.0.1:{}", free_port()), root.join(name));
            let settings = format!(
                "zookeeper.address: 127.0.0.1:{port}\nbind.listeners: FLUSS://{address}\nremote.data.dir: {remote}\n\
                 data.dir: {home}/data\nkv.rocksdb.log.dir: {home}\nkv.rocksdb.block.cache-size: {cache}mb\n\
                 log.replica.min-in-sync-replicas-number: {in_sync}\n\
                 log.replica.fetch.wait-max-time: {FETCH_WAIT}\n{own}\n{more}\n",
                remote = root.join("remote").display(),
                home = home.display(),
                // Each bucket has two memtables of 64 MiB. A server leads only its share of the buckets.
                cache = (cache_mebibytes / buckets.div_ceil(servers)).saturating_sub(128).max(32),
                in_sync = servers.div_ceil(2),
            );
            (java(&home, heap, "server.yaml", &settings, &[main, "--configDir", "."]), address)
        };
        let (coordinator, coordinator_address) = node("coordinator", COORDINATOR, "512m", "");
        let server = |id| node(&format!("server-{id}"), TABLET_SERVER, "1g", &format!("tablet-server.id: {id}"));
        let (servers, addresses) = (0..servers).map(server).unzip();
        Self { servers, coordinator, zookeeper, addresses, coordinator_address, root: root.into() }
    }

    /// A server that is asked about a new table too early may never learn its leaders.
    pub fn wait_for_replicas(&self, buckets: usize) {
        wait_until("Fluss to create the replicas", || {
            (0..self.servers.len())
                .all(|id| files(&self.root.join(format!("server-{id}/data")), "00000.log").len() >= buckets)
        });
    }

    /// How often a leader has said that all replicas are in sync again.
    pub fn full_isrs(&self) -> usize {
        let is_full = |line: &&str| {
            line.split_once("ISR updated to [")
                .is_some_and(|(_, isr)| isr.split(']').next().unwrap().split(',').count() == self.servers.len())
        };
        self.servers.iter().map(|server| server.output().lines().filter(is_full).count()).sum()
    }

    pub fn newest_snapshot(&self) -> Option<std::time::SystemTime> {
        files(&self.root.join("remote"), "_METADATA")
            .iter()
            .filter_map(|path| path.metadata().ok()?.modified().ok())
            .max()
    }
}
