//! How far the windows may outgrow memory. A policy: waits and reads go in, bytes come out.
//!
//! Readahead that finds no memory is written through the page cache and read back, which costs two more copies. That
//! pays only if readers would otherwise wait. So waits earn an excess, and reading on without one gives it up.

use std::time::Duration;

/// About what a reader gets through in a second when nothing holds it up.
const EARNED_PER_SECOND_BYTES: f64 = (1 << 30) as f64;

#[derive(Default)]
pub struct Excess {
    bytes: u64,
    read_since_wait_bytes: u64,
}

impl Excess {
    pub fn on_wait(&mut self, waited: Duration) {
        self.bytes = self.bytes.saturating_add((waited.as_secs_f64() * EARNED_PER_SECOND_BYTES) as u64);
        self.read_since_wait_bytes = 0;
    }

    /// How wide all windows together should be after a read. `ram_bytes` fit in memory, and `link_bytes` fill the link.
    pub fn on_read(&mut self, read_bytes: u64, ram_bytes: u64, link_bytes: u64) -> u64 {
        self.bytes = self.bytes.min(link_bytes.saturating_sub(ram_bytes));
        self.read_since_wait_bytes = self.read_since_wait_bytes.saturating_add(read_bytes);
        // Requests that start together end together, so one window's worth may be read at a stretch on any link.
        if self.read_since_wait_bytes > ram_bytes + self.bytes {
            self.bytes = self.bytes.saturating_sub(read_bytes / 2);
        }
        ram_bytes + self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const RAM: u64 = 100 * MIB;
    const LINK: u64 = 1000 * MIB;

    /// The windows' width after reading so many MiB.
    fn read(excess: &mut Excess, mib: u64) -> Option<u64> {
        (0..mib).map(|_| excess.on_read(MIB, RAM, LINK)).last()
    }

    #[test]
    fn waits_widen_the_windows_as_far_as_the_link_needs() {
        let mut excess = Excess::default();
        assert_eq!(read(&mut excess, 1), Some(RAM));
        excess.on_wait(Duration::from_millis(125));
        assert_eq!(read(&mut excess, 1), Some(RAM + 128 * MIB));
        excess.on_wait(Duration::MAX);
        assert_eq!(read(&mut excess, 1), Some(LINK));
    }

    #[test]
    fn one_wait_for_each_window_keeps_its_width_and_none_gives_it_up() {
        let mut excess = Excess::default();
        excess.on_wait(Duration::from_secs(1));
        for _ in 0..5 {
            assert_eq!(read(&mut excess, 1000), Some(LINK));
            excess.on_wait(Duration::ZERO);
        }
        assert_eq!(read(&mut excess, 3000), Some(RAM));
    }
}
