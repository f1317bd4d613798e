//! A whole cluster in one process, talking over real loopback gRPC.

use std::path::Path;
use std::time::Duration;

use futures::future::{select_all, try_join_all};

use super::settings::AUTO_JOIN;
use super::{CoordinatorNode, ServerNode, Settings, Threads, secure};
use crate::model::{Error, Result, bail};

pub struct DevCluster {
    pub coordinator: CoordinatorNode,
    pub servers: Vec<ServerNode>,
}

/// The directory that holds each node's own.
pub(super) fn root(settings: &Settings) -> &Path {
    Path::new(settings.or("dir", "tabletd-data"))
}

impl DevCluster {
    /// `settings` has the first server's addresses. The other nodes take the following blocks of
    /// ten ports if those are the defaults, and free ports otherwise.
    pub async fn start(settings: &Settings, threads: &Threads, server_count: u16) -> Result<Self> {
        let root = root(settings);
        if root.join(format!("server-{}", server_count + 1)).exists() {
            bail!(
                InvalidConfig,
                "{} holds the data of more than {server_count} servers; raise --servers",
                root.display()
            );
        }
        let default_ports = ["listen", "http-listen", "fluss-listen"].iter().all(|key| settings.text(key).is_empty());
        let mut secured = settings.clone();
        if settings.has_logins()? && settings.text("node-secret").is_empty() {
            secured.set("node-secret", &uuid::Uuid::new_v4().to_string())?;
        }
        let access = secure(&secured)?;
        let path = |name: &str| root.join(name).to_string_lossy().into_owned();
        let node = |id: u16, name: &str, block: u16| {
            let mut node = settings.clone();
            let address = |offset| format!("127.0.0.1:{}", if default_ports { 9120 + 10 * block + offset } else { 0 });
            node.set("id", &id.to_string())?;
            node.set("dir", &path(name))?;
            node.set("remote", settings.or("remote", &path("remote")))?;
            if block > 0 {
                let addresses = [
                    ("listen", address(0)),
                    ("http-listen", address(1)),
                    ("fluss-listen", address(3)),
                    ("fluss-advertise", String::new()),
                    ("advertise", String::new()),
                    ("peer-advertise", String::new()),
                ];
                addresses.iter().try_for_each(|(key, value)| node.set(key, value))?;
            }
            Ok::<_, Error>(node)
        };

        let mut coordinator = node(1, "coordinator", 1)?;
        coordinator.set("bootstrap", "true")?;
        coordinator.set(
            "default.replication.factor",
            &settings.count::<u32>("default.replication.factor")?.min(server_count.into()).to_string(),
        )?;
        let budget_each = settings.memory_budget_bytes()? / usize::from(server_count);
        let coordinator = CoordinatorNode::start(&coordinator, threads, access.clone()).await?;
        let mut servers = Vec::new();
        for id in 1..=server_count {
            let mut server = node(id, &format!("server-{id}"), if id == 1 { 0 } else { id })?;
            server.set("coordinator", &coordinator.addresses.grpc)?;
            server.set("memory.budget", &budget_each.max(64 << 20).to_string())?;
            server.set(AUTO_JOIN, "false")?;
            servers.push(ServerNode::start(&server, threads, access.clone(), true).await?);
        }
        Ok(Self { coordinator, servers })
    }

    /// Resolves once every server has registered.
    pub fn ready(&self) -> impl Future<Output = ()> + use<> {
        let servers: Vec<_> = self.servers.iter().map(|server| server.server.control.clone()).collect();
        async move {
            while !servers.iter().all(|control| control.is_ready()) {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
        }
    }

    pub async fn run(&mut self) -> Error {
        tokio::select! {
            failure = self.coordinator.run() => failure,
            (failure, ..) = select_all(self.servers.iter_mut().map(|server| Box::pin(server.run()))) => failure,
        }
    }

    /// The coordinator goes first, so the next start finds every replica still in sync.
    pub async fn shutdown(&self) -> Result<()> {
        self.coordinator.shutdown().await?;
        try_join_all(self.servers.iter().map(|server| server.shutdown(false))).await.map(drop)
    }
}
