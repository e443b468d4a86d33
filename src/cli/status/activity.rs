//! Rates, hit ratios and latencies between two statuses, and the verdict drawn from them.

use std::fmt;

use serde::Serialize;

use crate::config::Size;
use crate::control::Status;
use crate::metrics::Distribution;

/// Storage is blamed when, on average, at least this many readers are waiting for it.
const NOTICEABLE_READERS: f64 = 0.1;

pub struct Activity<'a> {
    pub now: &'a Status,
    /// `None` is the daemon's start.
    pub earlier: Option<&'a Status>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Store,
    CacheDrive,
    Nothing,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Store => "readers are waiting on the store.",
            Self::CacheDrive => "readers are waiting on the cache drive.",
            Self::Nothing => "readers are not waiting on storage.",
        })
    }
}

impl Activity<'_> {
    pub fn verdict(&self) -> Verdict {
        match self.readers_waiting() {
            (store, drive) if store.max(drive) < NOTICEABLE_READERS => Verdict::Nothing,
            (store, drive) if store >= drive => Verdict::Store,
            _ => Verdict::CacheDrive,
        }
    }

    /// The mean number of readers that waited for the store, and for the cache drive.
    fn readers_waiting(&self) -> (f64, f64) {
        let waited = |name| self.spread(name).sum_seconds / self.seconds();
        // A wait is recorded only when it ends, which on a dead store takes minutes.
        let waiting = |status: &Status| status.figures.number("read_waiting");
        let stuck = waiting(self.now).min(self.earlier.map_or(u64::MAX, waiting));
        let store = waited("read_store_wait_seconds") + waited("index_wait_seconds");
        (store.max(stuck as f64), waited("read_drive_wait_seconds"))
    }

    fn seconds(&self) -> f64 {
        (self.now.uptime_seconds - self.earlier.map_or(0.0, |earlier| earlier.uptime_seconds)).max(0.001)
    }

    fn added(&self, name: &str) -> u64 {
        let before = self.earlier.map_or(0, |earlier| earlier.figures.number(name));
        self.now.figures.number(name).saturating_sub(before)
    }

    fn spread(&self, name: &str) -> Distribution {
        let before = self.earlier.map(|earlier| earlier.figures.distribution(name)).unwrap_or_default();
        self.now.figures.distribution(name).since(&before)
    }

    /// A row for a counter of bytes.
    fn flow(&self, f: &mut fmt::Formatter, label: &str, name: &str, hit_ratio: Option<f64>) -> fmt::Result {
        let rate = Size((self.added(name) as f64 / self.seconds()) as u64);
        let hits = hit_ratio.map(|ratio| format!(" {:>6.0}%", 100.0 * ratio)).unwrap_or_default();
        writeln!(f, "  {label:14}{rate:>11}/s {:>12}{hits}", Size(self.now.figures.number(name)))
    }

    /// A tier's hit ratio is its share of the bytes that the tiers before it lacked.
    fn flows(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const SERVED: &str = "read_served_bytes_total";
        const RAM: &str = "cache_ram_hit_bytes_total";
        const DISK: &str = "cache_disk_hit_bytes_total";
        const SHARED: &str = "cache_shared_hit_bytes_total";
        const STORE: &str = "store_read_bytes_total";
        let [served, ram, disk, shared, store] =
            [SERVED, RAM, DISK, SHARED, STORE].map(|name| self.added(name));
        let ratio = |hits: u64, asked: u64| (asked > 0).then(|| (hits as f64 / asked as f64).min(1.0));

        let at_once = served.saturating_sub(self.added("read_miss_bytes_total"));
        self.flow(f, "to readers", SERVED, ratio(at_once, served))?;
        self.flow(f, "from RAM", RAM, ratio(ram, served))?;
        self.flow(f, "from disk", DISK, ratio(disk, served.saturating_sub(ram)))?;
        if self.now.cache.shared.is_some() {
            self.flow(f, "from shared", SHARED, ratio(shared, shared + store))?;
        }
        self.flow(f, "from store", STORE, None)?;
        self.flow(f, "to store", "store_written_bytes_total", None)
    }

    fn latency(&self, f: &mut fmt::Formatter, label: &str, name: &str) -> fmt::Result {
        let spread = self.spread(name);
        match [0.5, 0.9, 0.99].map(|share| spread.quantile(share)) {
            [Some(p50), Some(p90), Some(p99)] => {
                writeln!(f, "  {label:14}p50 {p50:.1?}, p90 {p90:.1?}, p99 {p99:.1?}")
            }
            _ => writeln!(f, "  {label:14}-"),
        }
    }
}

impl fmt::Display for Activity<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let span = if self.earlier.is_some() { "Last second" } else { "Since mounting" };
        writeln!(f, "{span:16}{:>13} {:>12} {:>7}", "rate", "in all", "hits")?;
        self.flows(f)?;

        let total = |name| self.now.figures.number(name);
        let counts = |kinds: &[&str]| -> Vec<_> {
            let count = |kind: &&str| self.added(&format!("store_{}_total", kind.to_lowercase()));
            kinds.iter().map(|kind| format!("{} {kind}", count(kind))).collect()
        };
        let sent = counts(&["GET", "HEAD", "LIST", "PUT", "DELETE"]).join(", ");
        let (in_flight, limit) = (total("store_requests_in_flight"), total("store_request_limit"));
        writeln!(f, "  {:14}{sent}; {in_flight} in flight of {limit}", "requests")?;
        writeln!(f, "  {:14}{}", "", counts(&["retries", "hedges", "throttles", "failures"]).join(", "))?;
        self.latency(f, "store latency", "store_latency_seconds")?;
        self.latency(f, "miss wait", "read_store_wait_seconds")?;
        self.latency(f, "hit wait", "read_drive_wait_seconds")?;

        let (store, drive) = self.readers_waiting();
        writeln!(f, "  {:14}{store:.2} readers on the store, {drive:.2} on the cache", "waiting")?;
        let saved = Size(total("read_served_bytes_total").saturating_sub(total("store_read_bytes_total")));
        writeln!(f, "  {:14}{saved} in all, plus what the kernel served by itself", "egress saved")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(uptime_seconds: f64, store_wait: f64, drive_wait: f64, waiting: u64) -> Status {
        let wait = |seconds| serde_json::json!({"count": 1, "sum_seconds": seconds, "buckets": [1]});
        let figures = serde_json::json!({
            "read_store_wait_seconds": wait(store_wait),
            "read_drive_wait_seconds": wait(drive_wait),
            "read_waiting": waiting,
        });
        Status { uptime_seconds, figures: serde_json::from_value(figures).unwrap(), ..Status::default() }
    }

    #[test]
    fn the_verdict_follows_the_latest_waits() {
        let verdict = |earlier: &Status, now: &Status| Activity { now, earlier: Some(earlier) }.verdict();
        let cold = status(100.0, 90.0, 1.0, 0);
        assert_eq!(Activity { now: &cold, earlier: None }.verdict(), Verdict::Store);
        assert_eq!(verdict(&cold, &status(101.0, 90.0, 1.05, 1)), Verdict::Nothing);
        assert_eq!(verdict(&cold, &status(101.0, 90.2, 3.0, 0)), Verdict::CacheDrive);
        assert_eq!(verdict(&status(100.0, 0.0, 0.0, 1), &status(101.0, 0.0, 0.0, 1)), Verdict::Store);
    }
}
