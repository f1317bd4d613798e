use std::sync::Arc;

use tokio::sync::Semaphore;

/// A bounded set of threads for blocking work, so that it never runs on an arbiter.
#[derive(Clone)]
pub struct Workers {
    slots: Arc<Semaphore>,
    count: u32,
}

impl Workers {
    pub fn new(count: u32) -> Self {
        Self { slots: Arc::new(Semaphore::new(count as usize)), count }
    }

    /// Work that has started runs to its end even if this future is dropped.
    pub fn run<T, F>(&self, work: F) -> impl Future<Output = T> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> T + Send + 'static,
    {
        let slots = self.slots.clone();
        async move {
            let slot = slots.acquire_owned().await.expect("the semaphore is never closed");
            let task = tokio::task::spawn_blocking(move || {
                let _slot = slot;
                work()
            });
            match task.await {
                Ok(result) => result,
                Err(failure) if failure.is_panic() => std::panic::resume_unwind(failure.into_panic()),
                // The runtime is shutting down, and drops the caller next.
                Err(_) => std::future::pending().await,
            }
        }
    }

    /// Waits for all work that was started or queued before this call.
    pub async fn drained(&self) {
        drop(self.slots.acquire_many(self.count).await);
    }
}
