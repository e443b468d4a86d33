//! The pace of `prefetch=auto`. Each file that the loader reads earns credit, and prefetching spends it.

use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::ReadError;
use super::warm::REQUEST_COST_BYTES;

/// Each file that is read pays for 64 small ones, or a few of its own size.
const EARNED_PER_FILE_BYTES: u64 = 64 * REQUEST_COST_BYTES;
const EARNED_PER_BYTE: u64 = 4;
/// The starting credit, for the reads that showed that a loader is at work.
const OPENING_BYTES: i64 = 16 * EARNED_PER_FILE_BYTES as i64;
/// With no read for this long, warming pauses; after the longer time it ends.
const PAUSE_AFTER: Duration = Duration::from_secs(1);
const END_AFTER: Duration = Duration::from_secs(30);

pub struct Credit {
    bytes: AtomicI64,
    epoch: Instant,
    last_read_millis: AtomicU64,
}

impl Credit {
    pub fn new() -> Self {
        Self { bytes: 0.into(), epoch: Instant::now(), last_read_millis: 0.into() }
    }

    pub fn open(&self) {
        self.bytes.store(OPENING_BYTES, Relaxed);
    }

    pub fn note_read(&self) {
        self.last_read_millis.store(self.epoch.elapsed().as_millis() as u64, Relaxed);
    }

    pub fn earn(&self, file_bytes: u64) {
        let earned = EARNED_PER_FILE_BYTES + EARNED_PER_BYTE * file_bytes.min(1 << 40);
        self.bytes.fetch_add(earned as i64, Relaxed);
        self.note_read();
    }

    /// Waits until the loader has earned a request of this cost. Fails once it has gone away.
    pub async fn spend(&self, cost_bytes: u64) -> Result<(), ReadError> {
        loop {
            let last_read = Duration::from_millis(self.last_read_millis.load(Relaxed));
            let idle = self.epoch.elapsed().saturating_sub(last_read);
            if idle > END_AFTER {
                return Err(ReadError::Closed);
            }
            if idle < PAUSE_AFTER && self.bytes.load(Relaxed) > 0 {
                self.bytes.fetch_sub(cost_bytes as i64, Relaxed);
                return Ok(());
            }
            tokio::time::sleep((idle / 4).clamp(Duration::from_millis(5), Duration::from_millis(100))).await;
        }
    }
}
