//! The figures at one moment, in a form that can cross the control socket.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Figure, Value};

/// Serializes as an object with one member for each figure.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Snapshot(BTreeMap<String, Reading>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Reading {
    Number(u64),
    Distribution(Distribution),
}

/// The contents of a [`super::Histogram`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Distribution {
    pub count: u64,
    pub sum_seconds: f64,
    /// Bucket `i` counts what took under `2^i` microseconds and isn't in an earlier one.
    pub buckets: Vec<u64>,
}

impl Snapshot {
    /// Reads the given `FIGURES` tables.
    pub fn of(tables: &[&[Figure]]) -> Self {
        let read = |figure: &Figure| match figure.value {
            Value::Counter(counter) => Reading::Number(counter.get()),
            Value::Gauge(gauge) => Reading::Number(gauge.get()),
            Value::Histogram(histogram) => {
                let buckets = histogram.counts().to_vec();
                let sum_seconds = histogram.total().as_secs_f64();
                Reading::Distribution(Distribution { count: buckets.iter().sum(), sum_seconds, buckets })
            }
        };
        Self(tables.iter().copied().flatten().map(|figure| (figure.name.into(), read(figure))).collect())
    }

    /// A counter or a gauge; zero where a daemon of another version lacks it.
    pub fn number(&self, name: &str) -> u64 {
        match self.0.get(name) {
            Some(Reading::Number(number)) => *number,
            _ => 0,
        }
    }

    pub fn distribution(&self, name: &str) -> Distribution {
        match self.0.get(name) {
            Some(Reading::Distribution(distribution)) => distribution.clone(),
            _ => Distribution::default(),
        }
    }
}

impl Distribution {
    /// What was recorded after `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        let before = earlier.buckets.iter().chain(std::iter::repeat(&0));
        Self {
            count: self.count.saturating_sub(earlier.count),
            sum_seconds: (self.sum_seconds - earlier.sum_seconds).max(0.0),
            buckets: self
                .buckets
                .iter()
                .zip(before)
                .map(|(now, before)| now.saturating_sub(*before))
                .collect(),
        }
    }

    /// The duration that `share` of the samples stayed under, interpolated within its bucket.
    pub fn quantile(&self, share: f64) -> Option<Duration> {
        let mut rank = share * self.count as f64;
        for (bucket, &count) in self.buckets.iter().enumerate().filter(|(_, count)| **count > 0) {
            if rank <= count as f64 {
                let lower_seconds = upper_seconds(bucket) / 2.0;
                return Duration::try_from_secs_f64(lower_seconds * (1.0 + rank / count as f64)).ok();
            }
            rank -= count as f64;
        }
        None
    }
}

pub(super) fn upper_seconds(bucket: usize) -> f64 {
    2f64.powi(bucket as i32) / 1e6
}
