//! Deciding which node of the fleet makes a value, while the others wait for it.

use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use super::SharedTier;
use super::backend::LEASE_TIME;
use super::breaker::Unavailable;
use crate::cache::item::Key;

const POLL_MIN: Duration = Duration::from_millis(10);
const POLL_MAX: Duration = Duration::from_millis(500);

/// Renewed while it lives and released on drop. If its node dies, it runs out.
pub struct Lease {
    _held: oneshot::Sender<()>,
}

pub enum Turn<T> {
    Found(T),
    Ours(Lease),
    /// The tier is unavailable, or the holder takes too long.
    Alone,
}

impl SharedTier {
    /// Waits until `look` finds the value or the lease on `name` is ours.
    pub(super) async fn take_turn<T, F>(&self, name: Key, patience: Duration, look: impl Fn() -> F) -> Turn<T>
    where
        F: Future<Output = Result<Option<T>, Unavailable>>,
    {
        let began = Instant::now();
        let wait = async {
            while began.elapsed() < patience {
                if let Some(found) = look().await? {
                    return Ok(Turn::Found(found));
                }
                if self.breaker.call(name, |backend| async move { backend.acquire(name).await }).await? {
                    let lease = self.keep(name);
                    // The last holder may have finished between the look and the lease.
                    return Ok(look().await?.map_or(Turn::Ours(lease), Turn::Found));
                }
                // A pause in proportion to the wait so far adds little to it, and keeps polls few.
                sleep((began.elapsed() / 3).clamp(POLL_MIN, POLL_MAX).mul_f64(0.75 + fastrand::f64() / 2.0))
                    .await;
            }
            Err(Unavailable)
        };
        wait.await.unwrap_or(Turn::Alone)
    }

    fn keep(&self, name: Key) -> Lease {
        let (held, mut dropped) = oneshot::channel();
        let breaker = self.breaker.clone();
        tokio::spawn(async move {
            while timeout(LEASE_TIME / 5, &mut dropped).await.is_err() {
                let _ = breaker.call(name, |backend| async move { backend.renew(name).await }).await;
            }
            let _ = breaker.call(name, |backend| async move { backend.release(name).await }).await;
        });
        Lease { _held: held }
    }
}
