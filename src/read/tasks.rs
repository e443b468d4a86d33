//! Work that goes on without its caller, until the mount closes.

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::ReadError;

#[derive(Clone)]
pub struct Tasks {
    runtime: Handle,
    closing: CancellationToken,
}

impl Tasks {
    /// Needs a tokio context.
    pub fn new() -> Self {
        Self { runtime: Handle::current(), closing: CancellationToken::new() }
    }

    /// May be called from any thread.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        // Boxed first, or each layer around it would copy its kilobytes.
        self.runtime.spawn(self.closing.clone().run_until_cancelled_owned(Box::pin(work)));
    }

    /// Waits for what a task is to bring, which never comes once the mount has closed.
    pub async fn wait<T>(&self, outcome: impl Future<Output = T>) -> Result<T, ReadError> {
        self.closing.run_until_cancelled(outcome).await.ok_or(ReadError::Closed)
    }

    /// Cancelled by the mount's end, or by its holder.
    pub fn stop_token(&self) -> CancellationToken {
        self.closing.child_token()
    }

    pub fn close(&self) {
        self.closing.cancel();
    }
}

/// Runs disk or hash work off the runtime's threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, ReadError> {
    tokio::task::spawn_blocking(work).await.map_err(|_| ReadError::Closed)
}
