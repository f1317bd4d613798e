//! A tablet server's life.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::ports::{Addresses, Ports};
use super::session::{Profile, Session};
use super::settings::AUTO_JOIN;
use super::{Settings, Threads, open_remote, replicas};
use crate::client::Coordinators;
use crate::model::{Error, Result, bail};
use crate::peers::Membership;
use crate::rpc::{Access, Node};
use crate::runtime::{DataDir, Role, clock};
use crate::service::Server;

pub struct ServerNode {
    pub addresses: Addresses,
    pub server: Server,
    transition_grace: Duration,
    session: Session,
}

impl ServerNode {
    /// `peers_are_local` makes other nodes use loopback, whatever clients are told.
    pub async fn start(
        settings: &Settings,
        threads: &Threads,
        access: Arc<Access>,
        peers_are_local: bool,
    ) -> Result<Self> {
        if settings.flag(AUTO_JOIN)? {
            bail!(InvalidConfig, "{AUTO_JOIN} is for coordinators, and this is a tablet server");
        }
        let (server_settings, coordinators) =
            (settings.server()?, Arc::new(Coordinators::new(&settings.list("coordinator"))?));
        if !coordinators.is_empty() {
            clock::await_agreement();
        }
        let dir = Arc::new(DataDir::open(Path::new(settings.required("dir")?), Role::Server, settings.id()?)?);
        let (ports, remote) = (Ports::bind(settings, 9120)?, open_remote(settings).await?);
        let remote = remote.tending_uploads_of(dir.directory_id);
        let membership = Membership::new(dir, coordinators.clone());
        let server = replicas::start(&server_settings, membership, remote, threads.arbiters.clone())?;
        let Addresses { grpc, for_clients, for_peers, for_fluss_clients, .. } = ports.addresses.clone();
        let profile = Profile {
            address: for_clients,
            fluss_address: for_fluss_clients,
            replicas_max: server.hosted.budget.replicas_max(),
            peer_address: if peers_are_local { grpc } else { for_peers },
            rack: settings.text("rack").into(),
            read_lease: settings.duration("session.read-lease")?,
        };
        let session = Session::new(
            server.hosted.membership.clone(),
            server.hosted.disks.clone(),
            server.monitor.health.clone(),
            profile,
            server_settings.sync,
        )?;
        Ok(Self {
            addresses: ports.serve(threads, Node::Server(server.clone()), coordinators, access)?,
            server,
            transition_grace: server_settings.transition_grace,
            session,
        })
    }

    /// Ends only if the server cannot go on.
    pub async fn run(&mut self) -> Error {
        self.session.keep().await
    }

    /// Leadership moves first. Then transitions end, then the buckets, and storage closes last.
    pub async fn shutdown(&self, hand_over: bool) -> Result<()> {
        if hand_over {
            self.session.hand_over().await;
        }
        let closed = replicas::close(&self.server, self.transition_grace).await;
        tokio::join!(self.session.end(), closed).1?;
        self.session.mark_clean()
    }
}
