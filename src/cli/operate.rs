//! Watching and reshaping the cluster.

use std::collections::HashMap;
use std::time::Duration;

use clap::Subcommand;
use indicatif::ProgressBar;
use serde_json::{Value as Json, json};
use tokio::time::{Instant, sleep};

use super::output::printable;
use super::{ClientArgs, Output, Verdict, duration};
use crate::client::{Client, admin};
use crate::model::{Result, bail};
use crate::proto::{self, HealthStatus, describe_quorum_response::Member};
use crate::wire;

const POLL: Duration = Duration::from_millis(100);
/// A question about health is better answered with "no coordinator" than waited on.
const STATUS_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Subcommand)]
pub enum Command {
    /// Show each server's health, and why the cluster is not green
    Status {
        /// Wait until it is green, every standby has caught up and every voter is live and caught up
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        wait_green: Option<Duration>,
    },
    /// Show where a table's buckets are
    Buckets { name: String },
    /// Move every replica off a server. It goes on if this command is interrupted
    Drain {
        id: u32,
        /// Move only its leaders, and keep new ones off it
        #[arg(long)]
        leaders_only: bool,
        /// Stop, and let the server take replicas again
        #[arg(long)]
        cancel: bool,
        /// Return at once
        #[arg(long)]
        no_wait: bool,
    },
    /// Forget a server that has been drained and stopped
    Remove { id: u32 },
    /// Even out replicas and leaders. It goes on if this command is interrupted
    Rebalance {
        /// Stop
        #[arg(long)]
        cancel: bool,
        /// Return at once
        #[arg(long)]
        no_wait: bool,
    },
    /// Show who could lead each leaderless bucket, and what that may lose
    Elect {
        /// Only this table's buckets
        name: Option<String>,
        /// Elect them
        #[arg(long)]
        accept_data_loss: bool,
    },
    /// Show the coordinators, or change the voters
    Quorum {
        #[command(subcommand)]
        change: Option<QuorumChange>,
    },
    /// Copy the metadata to remote storage now
    Backup,
    /// Show the data format that the cluster uses, and the newest that all its nodes support
    FormatLevel {
        /// Start using a newer format. Nodes that lack it can never join again
        #[arg(long, value_name = "N")]
        raise_to: Option<u32>,
    },
}

#[derive(Subcommand)]
pub enum QuorumChange {
    /// Make an observer a voter
    Add { id: u32, directory_id: Option<String> },
    /// Remove a voter, which then stays out, or forget a dead observer
    Remove { id: u32, directory_id: Option<String> },
}

pub async fn run(command: Command, args: &ClientArgs, output: &mut Output) -> Verdict {
    if let Command::Status { wait_green } = command {
        return status(args, wait_green, output).await;
    }
    let client = args.connect().await?;
    let voter = |id, directory_id: Option<String>| proto::ChangeVoterRequest {
        id,
        directory_id: directory_id.unwrap_or_default(),
        ..Default::default()
    };
    match command {
        Command::Status { .. } => {}
        Command::Buckets { name } => buckets(
            admin!(client.router, describe_table, proto::DescribeTableRequest { table: name, table_id: 0 }).await?,
            output,
        ),
        Command::Drain { id, leaders_only: true, cancel, no_wait } => {
            admin!(client.router, drain_leaders, proto::DrainRequest { server_id: id, cancel }).await?;
            if !cancel && !no_wait {
                let left = |moves: &proto::DescribeMovesResponse| match moves.leaders_left.get(&id) {
                    Some(count) => Ok(*count),
                    None => bail!(InvalidRequest, "the drain was cancelled"),
                };
                watch_moves(&client, left).await?;
                output.report(
                    json!({"id": id, "movable_leaders": 0}),
                    format_args!("Server {id} leads no bucket that another replica could."),
                );
            }
        }
        Command::Drain { id, cancel, no_wait, .. } => {
            admin!(client.router, drain, proto::DrainRequest { server_id: id, cancel }).await?;
            if !cancel && !no_wait {
                let left = |moves: &proto::DescribeMovesResponse| match moves
                    .draining
                    .iter()
                    .find(|server| server.server_id == id)
                {
                    Some(server) => Ok(server.replicas_left),
                    None => bail!(InvalidRequest, "the drain was cancelled"),
                };
                watch_moves(&client, left).await?;
                output.report(json!({"id": id, "num_replicas": 0}), format_args!("Server {id} has no replicas left."));
            }
        }
        Command::Rebalance { cancel, no_wait } => {
            admin!(client.router, rebalance, proto::RebalanceRequest { cancel }).await?;
            if !cancel && !no_wait {
                watch_moves(&client, |moves| Ok((moves.moving + moves.waiting).max(moves.rebalancing.into()))).await?;
                output.report(json!({"moving": 0}), "No moves are left.");
            }
        }
        Command::Elect { name, accept_data_loss } => {
            let request = proto::ForceElectionRequest { table: name.unwrap_or_default(), accept_data_loss };
            let outcomes = admin!(client.router, force_election, request).await?.outcomes;
            outcomes
                .iter()
                .for_each(|outcome| output.report(json!({"outcome": outcome, "done": accept_data_loss}), outcome));
            if !output.json && (outcomes.is_empty() || !accept_data_loss) {
                output.line(if outcomes.is_empty() {
                    "Every bucket has a leader."
                } else {
                    "Nothing was changed. Pass --accept-data-loss to do this."
                });
            }
        }
        Command::Quorum { change: None } => {
            quorum(admin!(client.router, describe_quorum, proto::DescribeQuorumRequest {}).await?, output)
        }
        Command::Quorum { change: Some(QuorumChange::Add { id, directory_id }) } => {
            _ = admin!(client.router, add_voter, voter(id, directory_id)).await?
        }
        Command::Quorum { change: Some(QuorumChange::Remove { id, directory_id }) } => {
            _ = admin!(client.router, remove_voter, voter(id, directory_id)).await?
        }
        Command::Remove { id } => {
            _ = admin!(client.router, remove_server, proto::RemoveServerRequest { server_id: id }).await?
        }
        Command::FormatLevel { raise_to } => {
            let level =
                admin!(client.router, format_level, proto::FormatLevelRequest { raise_to: raise_to.unwrap_or(0) })
                    .await?;
            output.records([json!({"in_use": level.in_use, "supported": level.supported})]);
        }
        Command::Backup => {
            let path = admin!(client.router, backup, proto::BackupRequest {}).await?.path;
            output.report(json!({"path": path}), format_args!("Saved {path} in remote storage."));
        }
    }
    Ok(true)
}

async fn status(args: &ClientArgs, wait: Option<Duration>, output: &mut Output) -> Verdict {
    let (deadline, mut client) = (Instant::now() + wait.unwrap_or_default(), None);
    let mut look = async || {
        if client.is_none() {
            client = Some(args.connect_within(args.timeout.min(STATUS_PATIENCE)).await?);
        }
        let router = &client.as_ref().expect("it was just set").router;
        let mut health =
            admin!(router, describe_tablet_servers, proto::DescribeTabletServersRequest::default()).await?;
        if wait.is_some() {
            let voters = admin!(router, describe_quorum, proto::DescribeQuorumRequest {}).await?.voters;
            let behind = voters.iter().filter(|voter| !voter.live || voter.lag > 0);
            let known = health.reasons.len();
            health.reasons.extend(behind.map(|voter| format!("coordinator {} is down or has not caught up", voter.id)));
            health.reasons.extend(health.servers.is_empty().then(|| "no tablet server has registered".into()));
            health.settled &= health.reasons.len() == known;
        }
        Ok::<_, crate::model::Error>(health)
    };
    let health = loop {
        match look().await {
            Ok(health) if health.settled => break health,
            Err(error) if !error.code.is_retriable() => return Err(error),
            outcome if Instant::now() >= deadline => break outcome?,
            _ => sleep(POLL).await,
        }
    };
    let status = health.status().as_str_name();
    if output.json {
        let server = proto::TabletServerHealth::to_json;
        output.line(json!({"status": status, "settled": health.settled, "reasons": health.reasons, "last_backup_ms": health.last_backup_ms, "servers": Vec::from_iter(health.servers.iter().map(server))}));
    } else {
        output.line(status);
        health.reasons.iter().for_each(|reason| output.line(format_args!("  {}", printable(reason))));
        output.line("");
        output.records(health.servers.iter().map(server_for_people));
    }
    Ok(if wait.is_some() { health.settled } else { health.status() == HealthStatus::Green })
}

fn server_for_people(s: &proto::TabletServerHealth) -> Json {
    let states = [(!s.live, "down"), (s.shutting_down, "stopping"), (s.draining, "draining")];
    json!({
        "server": s.server_id,
        "address": s.address,
        "version": s.version,
        "state": states.iter().find(|(holds, _)| *holds).map_or("live", |(_, state)| state),
        "in sync": format!("{}/{}", s.in_sync_replicas, s.num_replicas),
        "active leaders": format!("{}/{}", s.active_leader_replicas, s.num_leader_replicas),
        "ready standbys": format!("{}/{}", s.ready_standby_replicas, s.standby_replicas),
        "leaderless": s.leaderless_replicas,
        "refusing writes": s.refusing_leader_replicas,
        "disk free": s.disk_free_bytes.map_or("-".into(), |bytes| bytesize::ByteSize(bytes).to_string()),
    })
}

fn buckets(table: proto::DescribeTableResponse, output: &mut Output) {
    let names: HashMap<_, _> = table.partitions.iter().map(|partition| (partition.id, &partition.name)).collect();
    output.records(table.buckets.iter().map(|state| {
        let id = wire::bucket_id(state.bucket);
        json!({
            "partition": names.get(&id.partition), "bucket": id.bucket, "leader": state.leader, "standby": state.standby_replicas.first(),
            "isr": state.isr, "replicas": state.replicas, "leader_epoch": state.leader_epoch,
        })
    }));
}

fn quorum(quorum: proto::DescribeQuorumResponse, output: &mut Output) {
    let member = |m: &Member| json!({"id": m.id, "directory_id": m.directory_id, "address": m.address, "live": m.live, "lag": m.lag});
    if output.json {
        let [voters, observers] =
            [&quorum.voters, &quorum.observers].map(|members| Vec::from_iter(members.iter().map(member)));
        return output.line(json!({"leader": quorum.leader, "epoch": quorum.coordinator_epoch, "cluster_id": quorum.cluster_id, "voters": voters, "observers": observers}));
    }
    let voters = quorum.voters.iter().map(|voter| (voter, if voter.id == quorum.leader { "leader" } else { "voter" }));
    output.records(voters.chain(quorum.observers.iter().map(|observer| (observer, "observer"))).map(|(m, role)| {
        let mut record = member(m);
        record["role"] = role.into();
        record
    }));
}

/// Shows progress on standard error until nothing is `left`.
async fn watch_moves(client: &Client, left: impl Fn(&proto::DescribeMovesResponse) -> Result<u32>) -> Result<()> {
    let (bar, mut shown) = (ProgressBar::new(0), 0);
    loop {
        let moves = admin!(client.router, describe_moves, proto::DescribeMovesRequest::default()).await?;
        let left = u64::from(left(&moves)?);
        if left == 0 {
            bar.finish_and_clear();
            return Ok(());
        }
        let total = left.max(bar.length().unwrap_or(0));
        bar.set_length(total);
        bar.set_position(total - left);
        if bar.is_hidden() && std::mem::replace(&mut shown, left) != left {
            eprintln!("{left} left, {} moving", moves.moving);
        }
        sleep(POLL).await;
    }
}
