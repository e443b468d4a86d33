//! Process-wide figures. Each module declares its own with [`figures!`]; `status` and the
//! Prometheus endpoint read the same tables.

mod carry;
mod exposition;
mod server;
mod snapshot;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub use carry::carry_over;
pub use exposition::exposition;
pub use server::serve;
pub use snapshot::{Distribution, Snapshot};

/// A total that only grows.
pub struct Counter(AtomicU64);

impl Counter {
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// A level that rises and falls.
pub struct Gauge(AtomicU64);

impl Gauge {
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub fn set(&self, level: u64) {
        self.0.store(level, Relaxed);
    }

    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn sub(&self, amount: u64) {
        self.0.fetch_sub(amount, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// Durations in doubling buckets: bucket `i` counts those under `2^i` microseconds.
pub struct Histogram {
    buckets: [AtomicU64; Self::BUCKETS],
    total_micros: AtomicU64,
}

impl Histogram {
    pub const BUCKETS: usize = 29;

    pub const fn new() -> Self {
        Self { buckets: [const { AtomicU64::new(0) }; Self::BUCKETS], total_micros: AtomicU64::new(0) }
    }

    pub fn record(&self, took: Duration) {
        let micros = u64::try_from(took.as_micros()).unwrap_or(u64::MAX);
        let bucket = (u64::BITS - micros.leading_zeros()) as usize;
        self.buckets[bucket.min(Self::BUCKETS - 1)].fetch_add(1, Relaxed);
        self.total_micros.fetch_add(micros, Relaxed);
    }

    pub fn counts(&self) -> [u64; Self::BUCKETS] {
        std::array::from_fn(|bucket| self.buckets[bucket].load(Relaxed))
    }

    pub fn total(&self) -> Duration {
        Duration::from_micros(self.total_micros.load(Relaxed))
    }
}

#[derive(Clone, Copy)]
pub enum Value {
    Counter(&'static Counter),
    Gauge(&'static Gauge),
    Histogram(&'static Histogram),
}

/// One row of a module's table. Prometheus shows it as `warmfs_<name>`.
pub struct Figure {
    pub name: &'static str,
    pub help: &'static str,
    pub value: Value,
}

/// Declares a module's statics, and `FIGURES`, the table of them.
///
/// `figures! { GETS: Counter = "store_get_total", "GET requests sent."; }`
macro_rules! figures {
    ($($id:ident: $kind:ident = $name:literal, $help:literal;)*) => {
        $(pub static $id: $crate::metrics::$kind = $crate::metrics::$kind::new();)*
        pub static FIGURES: &[$crate::metrics::Figure] = &[$($crate::metrics::Figure {
            name: $name,
            help: $help,
            value: $crate::metrics::Value::$kind(&$id),
        }),*];
    };
}
pub(crate) use figures;
