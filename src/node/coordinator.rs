//! A coordinator's life.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::ports::{Addresses, Ports};
use super::settings::AUTO_JOIN;
use super::{Settings, Threads, open_remote};
use crate::client::Coordinators;
use crate::model::{Error, Result};
use crate::quorum::Quorum;
use crate::rpc::{Access, Node};
use crate::runtime::{DataDir, Role, clock};
use crate::service::CoordinatorHandle;

pub struct CoordinatorNode {
    pub addresses: Addresses,
    quorum: Arc<Quorum>,
    peers: Arc<Coordinators>,
    auto_join: bool,
    join_period: Duration,
}

impl CoordinatorNode {
    pub async fn start(settings: &Settings, threads: &Threads, access: Arc<Access>) -> Result<Self> {
        let (coordinator_settings, auto_join) = (settings.coordinator()?, settings.flag(AUTO_JOIN)?);
        let (join_period, snapshot_entries) = (
            settings.duration("controller.quorum.fetch.timeout")?,
            settings.count("controller.quorum.snapshot-entries")?,
        );
        clock::await_agreement();
        let dir = Arc::new(DataDir::open(Path::new(settings.required("dir")?), Role::Coordinator, settings.id()?)?);
        let (ports, remote) = (Ports::bind(settings, 9130)?, open_remote(settings).await?);
        let (address, mut join) = (ports.addresses.for_peers.clone(), settings.list("join"));
        join.retain(|peer| *peer != address);
        let peers = Arc::new(Coordinators::new(&join)?);
        // Raft runs beside the doors, so that planning never delays its heartbeats.
        let quorum = threads
            .doors
            .spawn(Quorum::start(dir, address, snapshot_entries))
            .await
            .expect("a panic ends the process")?;
        quorum.found_or_await(&remote, settings.flag("bootstrap")?, !join.is_empty()).await?;
        peers.learn(&quorum.address);
        let coordinator = CoordinatorHandle::start(quorum.clone(), remote, coordinator_settings)?;
        Ok(Self {
            addresses: ports.serve(threads, Node::Coordinator(coordinator), peers.clone(), access)?,
            quorum,
            peers,
            auto_join,
            join_period,
        })
    }

    /// Ends only if the coordinator cannot go on.
    pub async fn run(&self) -> Error {
        let stay_joined = self.quorum.clone().stay_joined(self.peers.clone(), self.auto_join, self.join_period);
        tokio::select! {
            refusal = stay_joined => refusal,
            failure = self.quorum.failed() => failure,
            failure = self.quorum.follow_format_level() => failure,
            never = self.quorum.watch_leader() => match never {},
            never = self.quorum.declare_format(&self.peers) => match never {},
        }
    }

    pub async fn shutdown(&self) -> Result<()> {
        self.quorum.shutdown().await;
        Ok(())
    }
}
