//! A node's listeners, and the addresses by which it is known.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::Arc;

use super::settings::PLAINTEXT_FLUSS;
use super::{Settings, Threads};
use crate::client::{Coordinators, transport};
use crate::model::{Result, bail, error};
use crate::remote::S3Settings;
use crate::rpc::{self, Access, Doors, FlussSettings, Node};

pub struct Ports {
    grpc: TcpListener,
    http: TcpListener,
    fluss: TcpListener,
    client_s3: S3Settings,
    pub addresses: Addresses,
}

#[derive(Clone)]
pub struct Addresses {
    /// How this machine reaches the three ports.
    pub grpc: String,
    pub http: String,
    pub fluss: String,
    pub for_fluss_clients: String,
    pub for_clients: String,
    pub for_peers: String,
}

impl std::fmt::Display for Addresses {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "gRPC {}, HTTP {}, Fluss {}", self.grpc, self.http, self.fluss)
    }
}

fn bind(settings: &Settings, key: &str, default: &str) -> Result<(TcpListener, SocketAddr)> {
    let address = settings.or(key, default);
    let listener = TcpListener::bind(address)
        .map_err(|cause| error!(InvalidConfig, "cannot listen on {address}: {cause}; see --{key}"))?;
    let bound = listener.local_addr()?;
    if !bound.ip().is_loopback() {
        check_exposure(settings, key, bound)?;
    }
    listener.set_nonblocking(true)?;
    Ok((listener, bound))
}

/// A port that other machines can reach may lack a safeguard only if the settings accept that.
fn check_exposure(settings: &Settings, key: &str, bound: SocketAddr) -> Result<()> {
    let has_logins = settings.has_logins()?;
    let has_tls = !settings.text("tls.cert").is_empty();
    let is_encrypted = has_tls && key != "fluss-listen";
    if !has_logins && !settings.flag("insecure")? {
        bail!(
            InvalidConfig,
            "{bound} is open to other machines, and there is no authentication; pass --users, or --insecure to accept that"
        );
    }
    if has_tls && !is_encrypted && !settings.flag(PLAINTEXT_FLUSS)? {
        bail!(
            InvalidConfig,
            "the Fluss port has no TLS, so passwords and rows would reach {bound} unencrypted; \
             keep --fluss-listen on loopback, or set {PLAINTEXT_FLUSS}=true to accept that"
        );
    }
    if !has_logins {
        tracing::warn!("{bound} is open to other machines, with no authentication");
    } else if !is_encrypted {
        tracing::warn!("{bound} is open to other machines, and passwords reach it unencrypted");
    }
    Ok(())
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
        // A node that was given its other ports need not fail over one that it may never use.
        let (fluss, fluss_bound) = match bind(settings, "fluss-listen", &format!("127.0.0.1:{}", default_port + 3)) {
            Err(_) if settings.text("fluss-listen").is_empty() && !settings.text("listen").is_empty() => {
                bind(settings, "fluss-listen", "127.0.0.1:0")
            }
            bound => bound,
        }?;
        let host_name =
            std::fs::read_to_string("/proc/sys/kernel/hostname").ok().filter(|_| bound.ip().is_unspecified());
        let guessed = host_name.map_or_else(|| on_loopback(bound), |name| format!("{}:{}", name.trim(), bound.port()));
        let for_clients = settings.or("advertise", &guessed).to_owned();
        let for_peers = settings.or("peer-advertise", &for_clients).to_owned();
        let guessed = match for_clients.rsplit_once(':').filter(|_| !fluss_bound.ip().is_loopback()) {
            Some((host, _)) if fluss_bound.ip().is_unspecified() || fluss_bound.ip() == bound.ip() => {
                format!("{host}:{}", fluss_bound.port())
            }
            _ => fluss_bound.to_string(),
        };
        let for_fluss_clients = settings.or("fluss-advertise", &guessed).to_owned();
        [&for_clients, &for_peers, &for_fluss_clients]
            .into_iter()
            .try_for_each(|address| transport::endpoint(address).map(drop))?;
        let addresses = Addresses {
            grpc: on_loopback(bound),
            http: on_loopback(http_bound),
            fluss: on_loopback(fluss_bound),
            for_fluss_clients,
            for_clients,
            for_peers,
        };
        Ok(Self { grpc, http, fluss, client_s3: settings.client_s3()?, addresses })
    }

    pub fn serve(
        self,
        threads: &Threads,
        node: Node,
        coordinators: Arc<Coordinators>,
        access: Arc<Access>,
    ) -> Result<Addresses> {
        let _on_the_doors_runtime = threads.doors.enter();
        let fluss = FlussSettings { address: self.addresses.for_fluss_clients.clone(), client_s3: self.client_s3 };
        let (doors, listen) = (
            Doors::new(node, coordinators, self.addresses.grpc.clone(), access, fluss),
            tokio::net::TcpListener::from_std,
        );
        threads.doors.spawn(rpc::grpc::serve(listen(self.grpc)?, doors.clone()));
        threads.doors.spawn(rpc::fluss::serve(listen(self.fluss)?, doors.clone()));
        threads.doors.spawn(rpc::http::serve(listen(self.http)?, doors));
        Ok(self.addresses)
    }
}
