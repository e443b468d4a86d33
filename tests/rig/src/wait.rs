//! Waiting on conditions, so that tests pass on a loaded machine and end on a broken build.

use std::time::{Duration, Instant};

/// How long anything is waited for before a test fails.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Polls until `probe` gives a value, or `limit` has passed.
pub(crate) fn poll<T>(limit: Duration, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let waited = start.elapsed();
        if let Some(value) = probe() {
            return Some(value);
        }
        if waited > limit {
            return None;
        }
        // Benchmarks time these waits, so the pause stays a small share of the time waited.
        std::thread::sleep((waited / 100).clamp(Duration::from_millis(1), Duration::from_millis(25)));
    }
}

/// The first value that `probe` gives. Panics with `what` after [`PATIENCE`].
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    let Some(value) = poll(PATIENCE, probe) else { panic!("gave up waiting: {what}") };
    value
}

/// Returns once `condition` holds. Panics with `what` after [`PATIENCE`].
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}
