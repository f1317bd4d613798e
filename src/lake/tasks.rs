//! Work that runs away from its caller.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::Shared;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::failure;
use crate::model::{Result, bail};

/// Lets long blocking work stop once nobody awaits it, so that it does not hold up a shutdown.
pub struct Interest(CancellationToken);

impl Interest {
    pub fn check(&self) -> Result<()> {
        if self.0.is_cancelled() {
            bail!(Storage, "the work was abandoned");
        }
        Ok(())
    }
}

pub async fn blocking<T: Send + 'static>(work: impl FnOnce(&Interest) -> Result<T> + Send + 'static) -> Result<T> {
    let interest = Interest(CancellationToken::new());
    let _cancel_on_drop = interest.0.clone().drop_guard();
    tokio::task::spawn_blocking(move || work(&interest)).await.map_err(failure)?
}

type Running<K, T> = Arc<Mutex<HashMap<K, Shared<oneshot::Receiver<Result<T>>>>>>;

/// At most one load for each key. A load outlives its callers, so one that takes longer than a
/// request's deadline still ends, and serves the retry.
pub struct Loads<K, T>(Running<K, T>);

impl<K: Clone + Eq + Hash + Send + 'static, T: Clone + Send + Sync + 'static> Loads<K, T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    /// Runs `load`, unless one is running for this key, and awaits the outcome.
    pub async fn share(&self, key: K, load: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
        let mut first = None;
        let start = || {
            let (sender, receiver) = oneshot::channel();
            first = Some(sender);
            receiver.shared()
        };
        let outcome = self.0.lock().entry(key.clone()).or_insert_with(start).clone();
        if let Some(sender) = first {
            let registration = Registration(self.0.clone(), key);
            tokio::spawn(async move {
                let outcome = load.await;
                drop(registration);
                let _ = sender.send(outcome);
            });
        }
        outcome.await.map_err(|_| failure("the load was abandoned"))?
    }
}

/// Frees the key even if the runtime drops the task.
struct Registration<K: Eq + Hash, T>(Running<K, T>, K);

impl<K: Eq + Hash, T> Drop for Registration<K, T> {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}
