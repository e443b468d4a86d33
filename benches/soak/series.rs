//! Samples of one figure, and whether it keeps growing.

use std::fmt;

pub struct Series {
    name: &'static str,
    /// Growth that is noise, whatever the level.
    slack: u64,
    samples: Vec<u64>,
}

fn median(samples: &[u64]) -> u64 {
    let mut sorted = samples.to_vec();
    sorted.sort_unstable();
    sorted[sorted.len() / 2]
}

impl Series {
    pub fn new(name: &'static str, slack: u64) -> Self {
        Self { name, slack, samples: Vec::new() }
    }

    pub fn push(&mut self, sample: u64) {
        self.samples.push(sample);
    }

    fn medians(&self, parts: usize) -> Vec<u64> {
        self.samples.chunks(self.samples.len().div_ceil(parts)).map(median).collect()
    }

    /// The last quarter is within a fifth of the second. In the first, the caches fill.
    pub fn is_flat(&self) -> bool {
        let quarters = self.medians(4);
        quarters[3] <= quarters[1] + quarters[1] / 5 + self.slack
    }
}

impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let peak = self.samples.iter().max().unwrap_or(&0);
        write!(f, "{}: medians by tenth {:?}, peak {peak}", self.name, self.medians(10))
    }
}
