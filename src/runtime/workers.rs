use std::sync::Arc;

use tokio::runtime::{Builder, Handle};
use tokio::sync::Semaphore;

const NICENESS: i32 = 7;

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// A bounded set of threads for blocking work, so that it never runs on an arbiter.
#[derive(Clone)]
pub struct Workers {
    slots: Arc<Semaphore>,
    count: u32,
    /// Whose threads it uses, if not its caller's.
    runtime: Option<Handle>,
}

impl Workers {
    pub fn new(count: u32) -> Self {
        Self { slots: Arc::new(Semaphore::new(count as usize)), count, runtime: None }
    }

    /// Threads that give way to the others on a busy machine, as do any that they start.
    pub fn yielding(name: &str, count: u32) -> std::io::Result<Self> {
        // On Linux this applies to the calling thread alone.
        let give_way = || _ = rustix::process::nice(NICENESS);
        let runtime = Builder::new_current_thread().thread_name(name).on_thread_start(give_way).build()?;
        let this = Self { runtime: Some(runtime.handle().clone()), ..Self::new(count) };
        // Dropping it would wait for its threads, one of which may be stuck on a dead disk.
        std::mem::forget(runtime);
        Ok(this)
    }

    /// Work that has started runs to its end even if this future is dropped.
    pub fn run<T, F>(&self, work: F) -> impl Future<Output = T> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> T + Send + 'static,
    {
        let (slots, runtime) = (self.slots.clone(), self.runtime.clone());
        async move {
            let slot = slots.acquire_owned().await.expect("the semaphore is never closed");
            let task = runtime.unwrap_or_else(Handle::current).spawn_blocking(move || {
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
