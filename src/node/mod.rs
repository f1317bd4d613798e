//! Starting and stopping nodes, each in its order.

mod coordinator;
pub mod dev;
pub mod first_admin;
mod ports;
mod replicas;
mod security;
mod server;
mod session;
mod settings;
#[cfg(test)]
mod tests;

use std::time::Duration;

use tokio::runtime::{Handle, Runtime};
use tokio::signal::unix::{SignalKind, signal};

pub use coordinator::CoordinatorNode;
pub use security::secure;
pub use server::ServerNode;
pub use settings::Settings;

use crate::model::{ErrorCode, Result, bail};
use crate::remote::Remote;
use crate::runtime::{OpenFiles, cores};

/// However stuck a disk or a peer is, the process ends this long after it was told to.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(19);

/// What the nodes of one process share. Actors run on the arbiters; the doors have a runtime of their own.
#[derive(Clone)]
pub struct Threads {
    doors: Handle,
    arbiters: Vec<actix::ArbiterHandle>,
}

/// Runs `node` on an actix system.
pub fn run(node: impl AsyncFnOnce(Threads) -> Result<()>) -> Result<()> {
    // After a panic an actor's state may be half updated, and its mailbox would go on being served.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    OpenFiles::raise_limit();
    let doors: Runtime = tokio::runtime::Builder::new_multi_thread().thread_name("door").enable_all().build()?;
    let system = actix::System::new();
    let outcome = system.block_on(async {
        node(Threads {
            doors: doors.handle().clone(),
            arbiters: (0..cores()).map(|_| actix::Arbiter::new().handle()).collect(),
        })
        .await
    });
    // Dropping a runtime waits for its blocking threads, one of which may be stuck on a dead disk.
    std::mem::forget((system, doors));
    outcome
}

/// Listens from the moment of the call.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("shutting down");
    })
}

pub async fn in_time(shutdown: impl Future<Output = Result<()>>) -> Result<()> {
    match tokio::time::timeout(SHUTDOWN_LIMIT, shutdown).await {
        Ok(outcome) => outcome,
        Err(_) => bail!(RequestTimedOut, "stopping without having closed everything; the next start will recover"),
    }
}

/// A wrong setting fails start-up. Storage that is merely down does not: a node can do without it for a while.
pub async fn open_remote(settings: &Settings) -> Result<Remote> {
    let remote = Remote::open(settings.required("remote")?, &settings.s3()?)?;
    match remote.check_access().await {
        Err(error) if error.code == ErrorCode::Unavailable => tracing::warn!("starting although {error}"),
        checked => checked?,
    }
    Ok(remote)
}
