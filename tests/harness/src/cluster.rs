//! A cluster under test. Each has loopback addresses of its own, so ports never clash and stay the
//! same across restarts.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value as Json;
use tabletd_client::{Client, TableClient};

use super::network::{Link, Network};
use super::{Node, Outcome, PATIENCE, binary, check_table, persist, wait_for, wait_until};

/// Coordinators 1 to 3. Servers go by their own ids.
pub const C1: u32 = 101;
pub const C2: u32 = 102;
pub const C3: u32 = 103;

pub struct Cluster {
    pub nodes: BTreeMap<u32, Node>,
    pub network: Arc<Network>,
    /// Whether traffic goes through proxies, and nodes run with the fault injector.
    faulty: bool,
    subnet: String,
    pub remote: String,
    pub settings: Vec<String>,
    pub node_env: HashMap<&'static str, String>,
    /// For the command line.
    pub client_env: HashMap<&'static str, String>,
    pub root: tempfile::TempDir,
}

impl Cluster {
    /// No nodes yet. Leaders stay where they are put, unless `settings` says otherwise.
    pub fn empty(faulty: bool, settings: &[&str]) -> Self {
        let root = tempfile::tempdir().unwrap();
        let usual = ["memory.budget=256MiB", "leader.auto-return=false", "controller.quorum.fetch.timeout=300ms"];
        Self {
            nodes: BTreeMap::new(),
            network: Arc::default(),
            faulty,
            subnet: format!("127.{}.{}", rand::random_range(1..255), rand::random_range(0..255)),
            remote: root.path().join("remote").display().to_string(),
            node_env: HashMap::new(),
            client_env: HashMap::new(),
            settings: usual.iter().chain(settings).map(|setting| setting.to_string()).collect(),
            root,
        }
    }

    pub fn start(servers: u32, settings: &[&str]) -> Self {
        Self::empty(true, settings).with_nodes(1, servers)
    }

    pub fn with_nodes(mut self, coordinators: u32, servers: u32) -> Self {
        let ids: Vec<_> = (C1..C1 + coordinators).chain(1..=servers).collect();
        ids.iter().for_each(|id| _ = self.define(*id).spawn());
        ids.iter().for_each(|id| self.node(*id).wait_ready());
        wait_until("every voter to join", || {
            self.quorum().is_some_and(|quorum| quorum["voters"].as_array().unwrap().len() == coordinators as usize)
        });
        self
    }

    /// One `tabletd dev` process, as node 1.
    pub fn dev(settings: &[&str]) -> Self {
        let mut cluster = Self::empty(true, settings);
        cluster.define_as(1, &["dev"]).start();
        cluster
    }

    pub fn address(&self, id: u32) -> String {
        format!("{}.{id}:9120", self.subnet)
    }

    pub fn fluss_address(&self, id: u32) -> String {
        format!("{}.{id}:9123", self.subnet)
    }

    pub fn define(&mut self, id: u32) -> &mut Node {
        let coordinators = [C1, C2, C3].map(|id| self.address(id)).join(",");
        match id {
            C1.. => self.define_as(
                id,
                &[
                    "coordinator",
                    "--id",
                    &(id - 100).to_string(),
                    "--bootstrap",
                    "--join",
                    &coordinators,
                    "--set",
                    "controller.quorum.auto.join.enable=true",
                ],
            ),
            _ => self.define_as(id, &["server", "--id", &id.to_string(), "--coordinator", &coordinators]),
        }
    }

    pub fn define_as(&mut self, id: u32, command: &[&str]) -> &mut Node {
        let (ip, address, home) = (format!("{}.{id}", self.subnet), self.address(id), self.path(&format!("node-{id}")));
        let (listen, http) = (if self.faulty { format!("{ip}:9122") } else { address.clone() }, format!("{ip}:9121"));
        if self.faulty && !self.nodes.contains_key(&id) {
            self.network.proxy(id, &address, listen.clone());
        }
        let (data, fluss) = (home.join("data").display().to_string(), self.fluss_address(id));
        let flags = [
            "--dir",
            &data,
            "--remote",
            &self.remote,
            "--listen",
            &listen,
            "--advertise",
            &address,
            "--fluss-listen",
            &fluss,
            "--http-listen",
            &http,
        ];
        let settings = self.settings.iter().flat_map(|setting| ["--set", setting]);
        let args = command.iter().copied().chain(flags).chain(settings).map(String::from).collect();
        let (name, mut env) = (format!("{} {id}", command[0]), self.node_env.clone());
        env.insert("FAULTS_SOURCE", ip);
        self.nodes.insert(
            id,
            Node { name, home, address, http, args, env, wrapper: Vec::new(), inject_faults: self.faulty, child: None },
        );
        self.node(id)
    }

    pub fn node(&mut self, id: u32) -> &mut Node {
        self.nodes.get_mut(&id).unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn cut(&self, a: u32, b: u32) {
        self.network.set(a, b, Link::Held);
        self.network.set(b, a, Link::Held);
    }

    /// From every other node, but not from clients.
    pub fn isolate(&self, id: u32) {
        self.nodes.keys().filter(|other| **other != id).for_each(|other| self.cut(id, *other));
    }

    /// A proxy takes connections even for a node that is dead. After this, nodes that are yet to be defined are refused.
    pub fn refusing_for_the_dead(mut self) -> Self {
        self.node_env.insert("FAULTS_BEHIND", "9122".into());
        self
    }

    /// Isolates it, and has its port refuse the other nodes, until their file `refuse` is removed.
    pub fn firewall(&self, id: u32) {
        self.isolate(id);
        for (_, other) in self.nodes.iter().filter(|(other, _)| **other != id) {
            std::fs::write(other.home.join("refuse"), format!(" {} ", self.address(id))).unwrap();
        }
    }

    fn endpoints(&self) -> Vec<String> {
        self.nodes.values().map(|node| node.address.clone()).collect()
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(binary());
        command.args(args).arg("--json").env("TABLETD_ENDPOINT", self.endpoints().join(",")).envs(&self.client_env);
        command
    }

    pub fn run(&self, args: &[&str]) -> Outcome {
        Outcome::of(&mut self.command(args))
    }

    /// For commands with no spaces in their arguments.
    pub fn cli(&self, line: &str) -> Outcome {
        self.run(&Vec::from_iter(line.split(' ')))
    }

    pub async fn client(&self, timeout: Duration) -> Client {
        self.connect(timeout).await.unwrap()
    }

    async fn connect(&self, timeout: Duration) -> tabletd_client::Result<Client> {
        let mut options = tabletd_client::ClientOptions::default();
        options.timeout = timeout;
        Client::connect_with(self.endpoints(), &options).await
    }

    /// Its calls give up after `timeout`. Opening it may take longer.
    pub async fn impatient(&self, name: &str, timeout: Duration) -> TableClient {
        persist(async || self.connect(timeout).await?.table(name).await).await.unwrap()
    }

    pub async fn table(&self, name: &str) -> TableClient {
        self.client(PATIENCE).await.table(name).await.unwrap()
    }

    #[track_caller]
    pub fn create(&self, name: &str, columns: &str, flags: &str) {
        self.run(
            &[&["table", "create", name, "--columns", columns][..], &Vec::from_iter(flags.split_whitespace())].concat(),
        )
        .ok();
    }

    /// The table `sums`, in which a doubled write shows.
    pub async fn create_sums(&self, flags: &str) -> TableClient {
        self.create("sums", "id INT, total BIGINT", &format!("--key id --option fields.total.agg=sum {flags}"));
        self.wait_green();
        self.table("sums").await
    }

    #[track_caller]
    pub fn wait_green(&self) {
        self.cli("status --wait-green 90s").ok();
    }

    pub fn wait_for_reason(&self, text: &str) {
        wait_until(&format!("the status to say {text:?}"), || self.cli("status").stdout.contains(text));
    }

    pub fn quorum(&self) -> Option<Json> {
        self.cli("quorum --timeout 2s").lines().pop()
    }

    /// The first bucket of `sums`, once `wanted` holds of it.
    #[track_caller]
    pub fn wait_bucket(&self, what: &str, wanted: impl Fn(&Json) -> bool) -> Json {
        wait_for(what, || self.cli("buckets sums --timeout 2s").lines().into_iter().next().filter(&wanted))
    }

    #[track_caller]
    pub fn wait_leader(&self, leader: u32) {
        self.wait_bucket(&format!("server {leader} to lead"), |bucket| bucket["leader"] == leader);
    }

    #[track_caller]
    pub fn wait_isr(&self, isr: &[u32]) {
        self.wait_bucket(&format!("the ISR {isr:?}"), |bucket| bucket["isr"] == Json::from(isr));
    }

    /// What must hold after every fault: see [`check_table`]; and replicas agree, byte for byte.
    pub async fn check(&self) -> Vec<Vec<tabletd_client::Value>> {
        self.wait_green();
        let rows = check_table(&self.table("sums").await).await;
        self.wait_for_equal_logs();
        rows
    }

    pub fn wait_for_equal_logs(&self) {
        wait_until("the replicas' logs to be the same", || {
            let logs: Vec<_> = self.nodes.values().flat_map(Node::logs).collect();
            logs.iter()
                .all(|(a, one)| logs.iter().all(|(b, other)| a != b || one.ends_with(other) || other.ends_with(one)))
        });
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() && std::env::var_os("KEEP_FAILED").is_some() {
            self.root.disable_cleanup(true);
            eprintln!("the nodes' files and output are in {}", self.root.path().display());
        }
        self.nodes.clear();
        self.network.close();
    }
}
