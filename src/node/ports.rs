//! A node's listeners, and the addresses by which it is known.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::Arc;

use super::{Settings, Threads};
use crate::client::{Coordinators, transport};
use crate::model::{Result, bail, error};
use crate::rpc::{self, Node};

pub struct Ports {
    grpc: TcpListener,
    http: TcpListener,
    pub addresses: Addresses,
}

#[derive(Clone)]
pub struct Addresses {
    /// How this machine reaches the gRPC and the HTTP port.
    pub grpc: String,
    pub http: String,
    pub for_clients: String,
    pub for_peers: String,
}

fn bind(settings: &Settings, key: &str, default: &str) -> Result<(TcpListener, SocketAddr)> {
    let address = settings.or(key, default);
    let listener = TcpListener::bind(address)
        .map_err(|cause| error!(InvalidConfig, "cannot listen on {address}: {cause}; see --{key}"))?;
    let bound = listener.local_addr()?;
    if !bound.ip().is_loopback() {
        if !settings.flag("insecure")? {
            bail!(
                InvalidConfig,
                "{address} is open to other machines, and there is no authentication; pass --insecure to accept that"
            );
        }
        tracing::warn!("{bound} is open to other machines, with no authentication or encryption");
    }
    listener.set_nonblocking(true)?;
    Ok((listener, bound))
}

fn on_loopback(mut bound: SocketAddr) -> String {
    if bound.ip().is_unspecified() {
        bound.set_ip(if bound.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    bound.to_string()
}

impl Ports {
    pub fn bind(settings: &Settings, default_port: u16) -> Result<Self> {
        let (grpc, bound) = bind(settings, "listen", &format!("127.0.0.1:{default_port}"))?;
        let (http, http_bound) = bind(settings, "http-listen", &format!("127.0.0.1:{}", default_port + 1))?;
        let host_name =
            std::fs::read_to_string("/proc/sys/kernel/hostname").ok().filter(|_| bound.ip().is_unspecified());
        let guessed = host_name.map_or_else(|| on_loopback(bound), |name| format!("{}:{}", name.trim(), bound.port()));
        let for_clients = settings.or("advertise", &guessed).to_owned();
        let for_peers = settings.or("peer-advertise", &for_clients).to_owned();
        transport::endpoint(&for_clients).and(transport::endpoint(&for_peers))?;
        Ok(Self {
            grpc,
            http,
            addresses: Addresses { grpc: on_loopback(bound), http: on_loopback(http_bound), for_clients, for_peers },
        })
    }

    pub fn serve(self, threads: &Threads, node: Node, coordinators: Arc<Coordinators>) -> Result<Addresses> {
        let _on_the_doors_runtime = threads.doors.enter();
        let (grpc, http) =
            (tokio::net::TcpListener::from_std(self.grpc)?, tokio::net::TcpListener::from_std(self.http)?);
        threads.doors.spawn(rpc::grpc::serve(grpc, node.clone(), coordinators, self.addresses.grpc.clone()));
        threads.doors.spawn(rpc::http::serve(http, node));
        Ok(self.addresses)
    }
}
