//! Latency and bandwidth.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The most that is moved in one step.
pub(super) const MAX_STEP_BYTES: usize = 1 << 20;

/// Rates are in bytes a second, "down" is towards the client, and 0 is no limit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Link {
    /// Added to each request.
    pub latency_ms: u64,
    pub connection_down: u64,
    pub connection_up: u64,
    pub total_down: u64,
    pub total_up: u64,
}

/// When one direction of a link is next free.
#[derive(Default)]
pub(super) struct Lane(Option<Instant>);

impl Lane {
    /// Books `bytes`, and says when they will have passed.
    fn book(&mut self, bytes: usize, rate: u64) -> Instant {
        let now = Instant::now();
        if rate == 0 {
            return now;
        }
        // A little credit makes up for sleeps that overshoot.
        let earliest = now - Duration::from_millis(3);
        let start = self.0.map_or(earliest, |free_at| free_at.max(earliest));
        *self.0.insert(start + Duration::from_secs_f64(bytes as f64 / rate as f64))
    }
}

/// Paces one body under its connection's limit and the limit for all.
pub(super) struct Pacer<'a> {
    own: Lane,
    own_rate: u64,
    shared: &'a Mutex<Lane>,
    shared_rate: u64,
}

impl<'a> Pacer<'a> {
    pub fn new(own_rate: u64, shared: &'a Mutex<Lane>, shared_rate: u64) -> Self {
        Self { own: Lane::default(), own_rate, shared, shared_rate }
    }

    /// About 5 ms of the link: smooth enough for the client, and few wake-ups for the machine.
    pub fn step_bytes(&self) -> usize {
        let slowest = [self.own_rate, self.shared_rate].into_iter().filter(|&rate| rate > 0).min();
        slowest.map_or(MAX_STEP_BYTES, |rate| (rate as usize / 200).clamp(4096, MAX_STEP_BYTES))
    }

    /// Returns when `bytes` have passed.
    pub fn pass(&mut self, bytes: usize) {
        let shared = self.shared.lock().book(bytes, self.shared_rate);
        let passed = self.own.book(bytes, self.own_rate).max(shared);
        std::thread::sleep(passed.saturating_duration_since(Instant::now()));
    }
}
