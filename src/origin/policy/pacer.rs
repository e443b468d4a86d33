//! `read_limit` and `upload_limit`.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::gate::{Gate, Ticket};
use super::urgency::Urgency;

/// Unused time that may be made up for. Timers are late, and without this the rate would fall short.
const CATCH_UP: Duration = Duration::from_millis(50);

/// Hands out bytes at a fixed rate, in the gate's order.
pub struct Pacer {
    bytes_per_second: u64,
    turns: Gate,
    free_at: Mutex<Instant>,
}

impl Pacer {
    pub fn new(bytes_per_second: u64) -> Self {
        Self {
            bytes_per_second: bytes_per_second.max(1),
            turns: Gate::fixed(1),
            free_at: Mutex::new(Instant::now()),
        }
    }

    /// The most to take at once: whoever is next waits for it.
    pub fn quantum(&self) -> u64 {
        (self.bytes_per_second / 32).max(1024)
    }

    pub async fn take(&self, bytes: u64, urgency: &Urgency, ticket: Ticket) {
        let _turn = urgency.enter(&self.turns, ticket).await;
        let free_at = *self.free_at.lock();
        let now = Instant::now();
        if free_at > now {
            sleep_until(free_at).await;
        }
        let start = free_at.max(now.checked_sub(CATCH_UP).unwrap_or(now));
        *self.free_at.lock() = start + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64);
    }
}
