//! `read_limit` and `upload_limit`.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::gate::{Gate, Ticket};
use super::urgency::Urgency;

/// Unused time that may be made up for. Timers are late, and without this the rate would fall short.
const CATCH_UP: Duration = Duration::from_millis(50);

/// Hands out bytes at a set rate, in the gate's order.
pub struct Pacer {
    /// 0 for no limit.
    bytes_per_second: AtomicU64,
    turns: Gate,
    free_at: Mutex<Instant>,
}

impl Pacer {
    pub fn new() -> Self {
        Self { bytes_per_second: 0.into(), turns: Gate::fixed(1), free_at: Mutex::new(Instant::now()) }
    }

    pub fn set(&self, bytes_per_second: Option<u64>) {
        self.bytes_per_second.store(bytes_per_second.map_or(0, |rate| rate.max(1)), Relaxed);
        *self.free_at.lock() = Instant::now();
    }

    fn rate(&self) -> Option<u64> {
        Some(self.bytes_per_second.load(Relaxed)).filter(|rate| *rate > 0)
    }

    pub fn is_limited(&self) -> bool {
        self.rate().is_some()
    }

    /// The most to take at once: whoever is next waits for it.
    pub fn quantum(&self) -> u64 {
        self.rate().map_or(1 << 20, |rate| (rate / 32).max(1024))
    }

    pub async fn take(&self, bytes: u64, urgency: &Urgency, ticket: Ticket) {
        let _turn = urgency.enter(&self.turns, ticket).await;
        let Some(rate) = self.rate() else { return };
        let free_at = *self.free_at.lock();
        let now = Instant::now();
        if free_at > now {
            sleep_until(free_at).await;
        }
        let start = free_at.max(now.checked_sub(CATCH_UP).unwrap_or(now));
        *self.free_at.lock() = start + Duration::from_secs_f64(bytes as f64 / rate as f64);
    }
}
