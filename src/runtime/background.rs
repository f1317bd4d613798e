use tokio::runtime::{Builder, Handle, Runtime};
use tokio_util::task::AbortOnDropHandle;

use crate::model::{Result, error};

/// Threads of their own for long asynchronous work, so that neither actors nor doors wait for it.
pub struct Background {
    threads: Handle,
    runtime: Option<Runtime>,
}

impl Background {
    pub fn new(name: &str, thread_count: usize) -> Result<Self> {
        let runtime =
            Builder::new_multi_thread().worker_threads(thread_count).thread_name(name).enable_all().build()?;
        Ok(Self { threads: runtime.handle().clone(), runtime: Some(runtime) })
    }

    /// Dropping the future ends the work.
    pub fn run<T, E, F>(&self, work: F) -> impl Future<Output = Result<T, E>> + use<T, E, F>
    where
        T: Send + 'static,
        E: From<crate::model::Error> + Send + 'static,
        F: Future<Output = Result<T, E>> + Send + 'static,
    {
        let task = AbortOnDropHandle::new(self.threads.spawn(work));
        async { task.await.unwrap_or_else(|_| Err(error!(Unavailable, "the server is stopping").into())) }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
