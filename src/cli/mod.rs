//! The command line.

mod acls;
mod bench;
mod catalogue;
mod changes;
mod comparisons;
mod describe;
mod export;
mod input;
mod lake;
mod load;
mod local;
mod logging;
mod nodes;
mod operate;
mod output;
mod rows;
mod stats;
mod time;
mod undo;
mod users;
mod verify;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};

use crate::client::{Client, ClientOptions};
use crate::model::{Result, error};
use output::Output;

/// A tablet server for primary-key tables with a changelog.
///
/// Exit status: 0 done; 1 the answer is no; 2 an error.
#[derive(Parser)]
#[command(name = "tabletd", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Client options")]
struct ClientArgs {
    /// Any nodes of the cluster
    #[arg(
        long,
        global = true,
        env = "TABLETD_ENDPOINT",
        value_name = "ADDR,...",
        value_delimiter = ',',
        default_value = "127.0.0.1:9120"
    )]
    endpoint: Vec<String>,
    /// Print one JSON object per line
    #[arg(long, global = true)]
    json: bool,
    /// How long each request may take, retries included
    #[arg(long, global = true, value_name = "DURATION", default_value = "30s", value_parser = duration)]
    timeout: Duration,
    /// Log in as this user, with the password in TABLETD_PASSWORD
    #[arg(long, global = true, env = "TABLETD_USER", value_name = "NAME")]
    user: Option<String>,
    /// Use TLS, trusting the authorities in this PEM file
    #[arg(long, global = true, env = "TABLETD_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Node(nodes::Command),
    #[command(flatten)]
    Catalogue(catalogue::Command),
    /// Load CSV, TSV, JSON Lines, Parquet or Excel files, creating the table if it is missing
    Load(Box<load::LoadArgs>),
    #[command(flatten)]
    Rows(rows::Command),
    #[command(flatten)]
    Changes(changes::Command),
    /// Write a table to a Parquet or JSON Lines file, from which `load` makes an equal one
    Export(export::ExportArgs),
    #[command(flatten)]
    Operate(operate::Command),
    /// Bring a table's lake up to date, or show how it stands
    #[command(subcommand)]
    Lake(lake::Command),
    /// Compare a table's replicas with each other, and its rows with its changelog
    Verify { name: String },
    /// Add, remove or list users
    User(users::UserArgs),
    /// Give or take rights to databases and tables
    #[command(subcommand)]
    Acl(acls::Command),
    #[command(flatten)]
    Local(local::Command),
    /// Measure upserts or lookups of 100-byte rows, on the table `bench`
    Bench(bench::BenchArgs),
}

/// Whether the answer was yes.
type Verdict = Result<bool>;

fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().map(Duration::from_secs);
    let duration =
        seconds.or_else(|| humantime::parse_duration(text).ok()).ok_or("expected a duration like 500ms, 30s or 2m")?;
    Ok(duration.min(Duration::from_secs(365 * 86_400)))
}

fn key_value(text: &str) -> Result<(String, String), String> {
    text.split_once('=')
        .map(|(key, value)| (key.trim().into(), value.into()))
        .ok_or_else(|| "expected KEY=VALUE".into())
}

impl ClientArgs {
    async fn connect(&self) -> Result<Client> {
        self.connect_within(self.timeout).await
    }

    async fn connect_within(&self, timeout: Duration) -> Result<Client> {
        let password = || {
            std::env::var("TABLETD_PASSWORD")
                .map_err(|_| error!(InvalidConfig, "--user needs its password in TABLETD_PASSWORD"))
        };
        let mut options = ClientOptions::default();
        options.timeout = timeout;
        options.login = self.user.clone().map(|user| password().map(|password| (user, password))).transpose()?;
        options.tls_ca = self.tls_ca.clone();
        Client::connect_with(self.endpoint.clone(), &options).await
    }
}

/// Runs the command line and ends the process.
pub fn main() -> ! {
    let Cli { command, client } = Cli::parse();
    let mut output = Output::new(client.json);
    let verdict = match command {
        Command::Node(command) => nodes::run(command).map(|()| true),
        command => run_client(command, &client, &mut output),
    };
    output.flush();
    if let Err(error) = &verdict {
        eprintln!("tabletd: {error}");
    }
    let status = verdict.map_or(2, |yes| i32::from(!yes));
    // Not `exit`: RocksDB's static destructors would race with threads that are still running.
    // SAFETY: `_exit` takes no pointers and does not return; standard output has been flushed.
    unsafe { libc::_exit(status) }
}

fn run_client(command: Command, args: &ClientArgs, output: &mut Output) -> Verdict {
    logging::start(false);
    let runtime = tokio::runtime::Runtime::new()?;
    let verdict = runtime.block_on(async {
        match command {
            Command::Catalogue(command) => catalogue::run(command, &args.connect().await?, output).await.map(|()| true),
            Command::Load(load) => load::run(*load, &args.connect().await?, output).await.map(|()| true),
            Command::Rows(command) => rows::run(command, &args.connect().await?, output).await,
            Command::Changes(command) => changes::run(command, &args.connect().await?, output).await.map(|()| true),
            Command::Export(export) => export::run(export, &args.connect().await?, output).await.map(|()| true),
            Command::Operate(command) => operate::run(command, args, output).await,
            Command::Bench(bench) => bench::run(bench, &args.connect().await?, output).await.map(|()| true),
            Command::Lake(command) => lake::run(command, &args.connect().await?, output).await.map(|()| true),
            Command::Verify { name } => verify::run(&args.connect().await?, &name, output).await,
            Command::User(user) => users::run(user, args, output).await.map(|()| true),
            Command::Acl(command) => acls::run(command, &args.connect().await?, output).await.map(|()| true),
            Command::Local(command) => local::run(command, output).await,
            Command::Node(_) => unreachable!("nodes run on an actix system"),
        }
    });
    runtime.shutdown_background();
    verdict
}
