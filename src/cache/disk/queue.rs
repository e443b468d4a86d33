//! Threads that do one kind of work on one drive, so that a drive that hangs holds up nothing else.

use std::io;
use std::sync::Arc;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Enough to keep an NVMe drive busy. They are started when there is work, and end when idle.
pub const THREADS: u32 = 32;
/// An idle thread holds its stack, and pins pages of the heap.
const THREAD_LIFETIME: std::time::Duration = std::time::Duration::from_secs(1);

pub struct Queue {
    /// Only its pool of blocking threads is used.
    pool: Option<Runtime>,
    turns: Arc<Semaphore>,
}

impl Queue {
    pub fn new(name: &str) -> io::Result<Self> {
        let pool = Builder::new_current_thread()
            .thread_name(name)
            .max_blocking_threads(THREADS as usize)
            .thread_keep_alive(THREAD_LIFETIME)
            .build()?;
        Ok(Self { pool: Some(pool), turns: Arc::new(Semaphore::new(THREADS as usize)) })
    }

    /// If the future is dropped, work that has begun goes on, and other work is forgotten.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        self.start(self.turns.clone().acquire_owned().await.ok()?, work)?.await.ok()
    }

    /// `None` at once unless the queue is idle.
    pub async fn run_alone<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let turn = self.turns.clone().try_acquire_owned().ok()?;
        (self.turns.available_permits() + 1 == THREADS as usize).then(|| self.start(turn, work))??.await.ok()
    }

    /// Runs `work` after all that is queued.
    pub async fn run_last(&self, work: impl FnOnce() + Send + 'static) -> Option<()> {
        self.start(self.turns.clone().acquire_many_owned(THREADS).await.ok()?, work)?.await.ok()
    }

    /// Runs `work` with nobody waiting for it.
    pub fn detach(&self, work: impl FnOnce() + Send + 'static) {
        let turn = self.turns.clone().try_acquire_owned().ok();
        self.pool.as_ref().map(|pool| pool.spawn_blocking(move || (work(), drop(turn))));
    }

    fn start<T: Send + 'static>(
        &self,
        turn: OwnedSemaphorePermit,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<tokio::task::JoinHandle<T>> {
        Some(self.pool.as_ref()?.spawn_blocking(move || (work(), drop(turn)).0))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.pool.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
