//! What is made from files that may be replaced while the node runs.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::model::{ErrorCode, IoContext, Result};

const PERIOD: Duration = Duration::from_secs(1);

pub struct Watched<T>(watch::Receiver<Arc<T>>);

impl<T: Send + Sync + 'static> Watched<T> {
    /// Files that are bad at first are an error. Later, the last good ones stay in force. Contents
    /// are compared, since Kubernetes swaps links and editors keep times.
    pub fn start<const N: usize>(
        paths: [PathBuf; N],
        make: impl Fn(&[Vec<u8>]) -> Result<T> + Send + 'static,
    ) -> Result<Self> {
        let name = paths[0].display().to_string();
        let read = move || paths.iter().map(|path| std::fs::read(path).at(path)).collect::<Result<Vec<_>>>();
        let mut seen = read();
        let first =
            seen.clone().and_then(|contents| make(&contents)).map_err(|e| e.with_code(ErrorCode::InvalidConfig))?;
        let (publisher, current) = watch::channel(Arc::new(first));
        std::thread::Builder::new().name("reload".into()).spawn(move || {
            while !publisher.is_closed() {
                if std::mem::replace(&mut seen, read()) != seen {
                    match seen.clone().and_then(|contents| make(&contents)) {
                        Ok(made) => {
                            publisher.send_replace(Arc::new(made));
                            tracing::info!("reloaded {name}");
                        }
                        Err(error) => tracing::warn!("keeping what was loaded before: {error}"),
                    }
                }
                std::thread::sleep(PERIOD);
            }
        })?;
        Ok(Self(current))
    }

    pub fn current(&self) -> Arc<T> {
        self.0.borrow().clone()
    }

    /// Resolves once `holds` is true. It is asked now and after each change.
    pub async fn until(&self, holds: impl Fn() -> bool) {
        let mut changes = self.0.clone();
        while !holds() {
            changes.changed().await.expect("the thread outlives its receivers");
        }
    }
}
