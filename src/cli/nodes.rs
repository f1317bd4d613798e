//! The commands that run nodes, and `restore`, which prepares one.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Subcommand};

use super::key_value;
use crate::client::transport::Credentials;
use crate::client::{Client, Router};
use crate::model::text::{quote, utc};
use crate::model::{ErrorCode, Field, FormatLevel, Result, Schema, TableDescriptor, Value};
use crate::node::dev::DevCluster;
use crate::node::{self, CoordinatorNode, ServerNode, Settings, first_admin};
use crate::quorum::backup::{self, Restored};
use crate::runtime::{DataDir, Role, allocator};

#[derive(Subcommand)]
pub enum Command {
    /// Run a coordinator and tablet servers in one process
    Dev {
        /// How many tablet servers
        #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=32))]
        servers: u16,
        /// Seed a small table and suggest commands to try
        #[arg(long)]
        demo: bool,
        /// Without --users or --insecure, require a login from the file `users` in the data directory. If that is
        /// missing, make it, with an admin whose password is stored beside it
        #[arg(long)]
        create_admin: bool,
        #[command(flatten)]
        node: NodeArgs,
    },
    /// Run a tablet server
    Server {
        /// This server's number, unique among servers
        #[arg(long, value_name = "N")]
        id: Option<String>,
        /// The coordinators' addresses
        #[arg(long, value_name = "ADDR,...")]
        coordinator: Option<String>,
        /// Replicas spread over racks
        #[arg(long, value_name = "NAME")]
        rack: Option<String>,
        #[command(flatten)]
        node: NodeArgs,
    },
    /// Run a coordinator
    Coordinator {
        /// This coordinator's number, unique among coordinators
        #[arg(long, value_name = "N")]
        id: Option<String>,
        /// Found a cluster, unless the remote storage has one
        #[arg(long)]
        bootstrap: bool,
        /// Other coordinators' addresses
        #[arg(long, value_name = "ADDR,...")]
        join: Option<String>,
        #[command(flatten)]
        node: NodeArgs,
    },
    /// After the loss of all coordinators, prepare an empty directory to found a new quorum from the last backup
    Restore {
        /// The number of the coordinator that will use the directory
        #[arg(long, value_name = "N")]
        id: Option<String>,
        /// The tablet servers' disks are lost too: bring tables back from remote storage
        #[arg(long)]
        servers_lost: bool,
        #[command(flatten)]
        node: NodeArgs,
    },
}

#[derive(Args)]
pub struct NodeArgs {
    /// The data directory
    #[arg(long, value_name = "D")]
    dir: Option<String>,
    /// Remote storage: a folder or an s3:// URL
    #[arg(long, value_name = "URL")]
    remote: Option<String>,
    /// The gRPC address; port 0 picks a free one
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// The address for probes, metrics and the status page
    #[arg(long, value_name = "ADDR")]
    http_listen: Option<String>,
    /// The address for Fluss's clients
    #[arg(long, value_name = "ADDR")]
    fluss_listen: Option<String>,
    /// The address that Fluss's clients are told
    #[arg(long, value_name = "ADDR")]
    fluss_advertise: Option<String>,
    /// Require a login from this file; see `tabletd user add`
    #[arg(long, value_name = "FILE")]
    users: Option<String>,
    /// The gRPC address that clients are told
    #[arg(long, value_name = "ADDR")]
    advertise: Option<String>,
    /// The gRPC address that other nodes are told
    #[arg(long, value_name = "ADDR")]
    peer_advertise: Option<String>,
    /// Allow listening beyond loopback, although there is no authentication
    #[arg(long)]
    insecure: bool,
    /// A TOML file of settings
    #[arg(long, value_name = "FILE", env = "TABLETD_CONFIG")]
    config: Option<PathBuf>,
    /// One setting; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    set: Vec<(String, String)>,
}

impl NodeArgs {
    /// Gives the settings, which say how to log.
    fn start_logging(self, own: &[(&str, Option<String>)]) -> Result<Settings> {
        let settings = self.settings(own)?;
        super::logging::start(settings.json_logs()?);
        // Kubernetes injects variables such as TABLETD_PORT for a service of that name.
        settings
            .unknown_variables
            .iter()
            .for_each(|name| tracing::warn!("ignoring the unknown variable {}", quote(name)));
        Ok(settings)
    }

    pub fn settings(self, own: &[(&str, Option<String>)]) -> Result<Settings> {
        let shared = [
            ("dir", self.dir),
            ("remote", self.remote),
            ("listen", self.listen),
            ("http-listen", self.http_listen),
            ("fluss-listen", self.fluss_listen),
            ("fluss-advertise", self.fluss_advertise),
            ("users", self.users),
            ("advertise", self.advertise),
            ("peer-advertise", self.peer_advertise),
            ("insecure", switch(self.insecure)),
        ];
        let mut flags = self.set;
        flags.extend(shared.iter().chain(own).filter_map(|(key, value)| Some((key.to_string(), value.clone()?))));
        let variables =
            std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Settings::load(self.config.as_deref(), variables, &flags)
    }
}

fn switch(on: bool) -> Option<String> {
    on.then(|| "true".into())
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Server { id, coordinator, rack, node } => {
            run_server(&node.start_logging(&[("id", id), ("coordinator", coordinator), ("rack", rack)])?)
        }
        Command::Coordinator { id, bootstrap, join, node } => {
            run_coordinator(&node.start_logging(&[("id", id), ("bootstrap", switch(bootstrap)), ("join", join)])?)
        }
        Command::Dev { servers, demo, create_admin, node } => {
            let mut settings = node.start_logging(&[])?;
            if create_admin && let Some(password_path) = first_admin::require_logins(&mut settings)? {
                explain_login(&password_path);
            }
            run_dev(&settings, servers, demo)
        }
        Command::Restore { id, servers_lost, node } => {
            let settings = node.start_logging(&[("id", id)])?;
            node::run(async |_| restore(&settings, servers_lost).await)
        }
    }
}

fn run_server(settings: &Settings) -> Result<()> {
    allocator::limit_arenas(settings.memory_budget_bytes()?);
    node::run(async |threads| {
        let stop = node::stop_signal()?;
        let mut server = ServerNode::start(settings, &threads, node::secure(settings)?, false).await?;
        println!("server {}: {}", settings.text("id"), server.addresses);
        tokio::select! {
            failure = server.run() => Err(failure),
            () = stop => node::in_time(server.shutdown(true)).await,
        }
    })
}

fn run_coordinator(settings: &Settings) -> Result<()> {
    node::run(async |threads| {
        let stop = node::stop_signal()?;
        let coordinator = CoordinatorNode::start(settings, &threads, node::secure(settings)?).await?;
        println!("coordinator {}: {}", settings.text("id"), coordinator.addresses);
        tokio::select! {
            failure = coordinator.run() => Err(failure),
            () = stop => node::in_time(coordinator.shutdown()).await,
        }
    })
}

fn run_dev(settings: &Settings, servers: u16, demo: bool) -> Result<()> {
    allocator::limit_arenas(settings.memory_budget_bytes()?);
    node::run(async |threads| {
        let stop = node::stop_signal()?;
        let mut cluster = DevCluster::start(settings, &threads, servers).await?;
        let greeting = greet(&cluster, demo);
        tokio::select! {
            failure = cluster.run() => Err(failure),
            Err(failure) = greeting => Err(failure),
            () = stop => node::in_time(cluster.shutdown()).await,
        }
    })
}

/// Never the password itself: a container's output is kept, and often sent on.
fn explain_login(password_path: &Path) {
    let path = password_path.display();
    println!("Log in as `{}`. The first password is in {path}.", first_admin::ADMIN);
    println!("In a container, read it with `podman exec CONTAINER cat {path}`, or likewise with docker.");
}

/// Prints the addresses once they can be used.
fn greet(cluster: &DevCluster, demo: bool) -> impl Future<Output = Result<()>> + use<> {
    let servers = (1..).zip(&cluster.servers).map(|(id, server)| (format!("server {id}"), &server.addresses));
    let nodes = servers.chain([("coordinator 1".into(), &cluster.coordinator.addresses)]);
    let lines: Vec<_> = nodes.map(|(name, addresses)| format!("{name}: {addresses}")).collect();
    let (ready, endpoint) = (cluster.ready(), cluster.servers[0].addresses.grpc.clone());
    async move {
        ready.await;
        if demo {
            seed_demo(&endpoint).await?;
        }
        println!("{}", lines.join("\n"));
        if demo {
            let program = std::env::args().next().unwrap_or_else(|| "tabletd".into());
            let run = if endpoint == "127.0.0.1:9120" { program } else { format!("{program} --endpoint {endpoint}") };
            println!("\nThe table `planets` is ready. In another terminal, try:\n");
            println!("  {run} get planets name=Mars");
            println!("  {run} put planets '{{\"name\":\"Mars\",\"moons\":3}}' --partial");
            println!("  {run} changes planets --follow");
        }
        Ok(())
    }
}

async fn seed_demo(endpoint: &str) -> Result<()> {
    let client = Client {
        router: Router::connect(vec![endpoint.into()], Duration::from_secs(30), Credentials::of_this_node()).await?,
    };
    let schema = Schema::new(Field::parse_list("name STRING, moons INT, radius_km DOUBLE")?, vec!["name".into()]);
    match client.create_table("planets", &TableDescriptor::new(schema), false).await {
        Err(error) if error.code == ErrorCode::TableAlreadyExists => return Ok(()),
        created => created?,
    }
    let mut writer = client.table("planets").await?.writer();
    for (name, moons, radius_km) in
        [("Mercury", 0, 2439.7), ("Venus", 0, 6051.8), ("Earth", 1, 6371.0), ("Mars", 2, 3389.5)]
    {
        writer.upsert(&[name.into(), moons.into(), Value::Double(radius_km)]).await?;
    }
    writer.flush().await
}

async fn restore(settings: &Settings, servers_lost: bool) -> Result<()> {
    let dir = DataDir::open(Path::new(settings.required("dir")?), Role::Coordinator, settings.id()?)?;
    let Restored { state, backup_time_ms, unknown_tables, missing_changes } =
        backup::restore(&dir, &node::open_remote(settings).await?, servers_lost).await?;
    println!(
        "Restored {} tables of cluster {} as generation {}.",
        state.tables.len(),
        state.cluster_id,
        state.generation
    );
    let fate = if servers_lost || state.format_level < FormatLevel::SECOND {
        "not among them"
    } else {
        "taken from the servers"
    };
    println!("Tables and partitions created after the backup of {} are {fate}.", utc(backup_time_ms));
    unknown_tables
        .iter()
        .for_each(|prefix| println!("Not in the backup: the files under {prefix}, which are left alone"));
    for (id, offsets) in missing_changes {
        let (name, first, last) = (state.bucket_name(id), offsets.start, offsets.end - 1);
        println!("Lost: {name}: the changelog from offset {first} to {last}, whose files are missing");
    }
    for (id, bucket) in state.buckets.iter().filter(|_| servers_lost) {
        let (name, archive) = (state.bucket_name(*id), bucket.state.lifecycle.archive.unwrap_or_default());
        let lost = |offset, time_ms| {
            println!("Lost: {name}: changes from offset {offset} on, if any were made after {}", utc(time_ms))
        };
        match bucket.state.snapshots.last().filter(|kept| kept.offset > archive.end) {
            Some(kept) => {
                lost(kept.offset, kept.id as i64);
                println!(
                    "Lost: {name}: the changelog from offset {} to {}, but not its rows",
                    archive.end,
                    kept.offset - 1
                );
            }
            None if archive.end > 0 => lost(archive.end, archive.last_time_ms),
            None => println!("Lost: {name}: all rows, if it had any, since remote storage has none"),
        }
    }
    println!(
        "Now start coordinator {} on this directory. Other coordinators join it with empty directories.",
        dir.node_id
    );
    Ok(())
}
