//! Tells a GET that is stuck from one that is slow because everything is.
//!
//! A second request helps only the first kind. For the second kind it adds load where there is too much.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

const SAMPLES: usize = 128;
/// Latencies seen before anything counts as unusual, and between updates of the threshold.
const BATCH: usize = 16;
const LEAST_THRESHOLD: Duration = Duration::from_millis(250);
/// Later GETs that must have finished for one to count as overtaken.
const WITNESSES: usize = 4;
/// Each answer earns one credit, so at most one GET in this many is sent twice.
const HEDGE_COST: u32 = 20;
const MOST_CREDIT: u32 = 8 * HEDGE_COST;

#[derive(Default)]
pub struct Stragglers(Mutex<Recent>);

#[derive(Default)]
struct Recent {
    latencies: VecDeque<Duration>,
    since_update: usize,
    threshold: Option<Duration>,
    /// When the GETs that finished last had begun.
    finished: VecDeque<Instant>,
    spent: u32,
}

impl Recent {
    fn answered(&mut self, latency: Duration) {
        push_bounded(&mut self.latencies, latency, SAMPLES);
        self.spent = self.spent.saturating_sub(1);
        self.since_update += 1;
        if self.since_update == BATCH {
            self.since_update = 0;
            let mut latencies = Vec::from(self.latencies.clone());
            let ninetieth = latencies.len() * 9 / 10;
            self.threshold = Some((*latencies.select_nth_unstable(ninetieth).1 * 4).max(LEAST_THRESHOLD));
        }
    }

    fn should_hedge(&mut self, silent_since: Instant, waited: Duration, has_answered: bool) -> bool {
        let Some(threshold) = self.threshold else { return false };
        let overtaken = self.finished.iter().filter(|began| **began > silent_since).count() >= WITNESSES;
        // Latencies say nothing of the gaps within a body, which are long on a full link.
        let stuck = (overtaken && waited >= threshold) || (!has_answered && waited >= threshold * 4);
        let hedge = stuck && self.spent + HEDGE_COST <= MOST_CREDIT;
        self.spent += if hedge { HEDGE_COST } else { 0 };
        hedge
    }
}

impl Stragglers {
    pub fn answered(&self, latency: Duration) {
        self.0.lock().answered(latency);
    }

    pub fn finished(&self, began: Instant) {
        push_bounded(&mut self.0.lock().finished, began, 2 * WITNESSES);
    }

    /// Returns once a GET that is silent from now on deserves a second request.
    pub async fn stuck(&self, has_answered: bool) {
        const TICK: Duration = Duration::from_millis(50);
        let silent_since = Instant::now();
        // Counted in ticks, so that time in which this process didn't run isn't held against the store.
        let mut waited = Duration::ZERO;
        let mut step = LEAST_THRESHOLD - TICK;
        while !self.0.lock().should_hedge(silent_since, waited, has_answered) {
            sleep(step).await;
            waited += step;
            step = TICK;
        }
    }
}

fn push_bounded<T>(queue: &mut VecDeque<T>, item: T, most: usize) {
    if queue.len() == most {
        queue.pop_front();
    }
    queue.push_back(item);
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn after_answers(latency: Duration, witnesses_began: Instant) -> Recent {
        let mut recent = Recent { finished: [witnesses_began; WITNESSES].into(), ..Recent::default() };
        (0..SAMPLES).for_each(|_| recent.answered(latency));
        recent
    }

    #[test]
    fn only_an_unusual_wait_is_hedged() {
        let now = Instant::now();
        assert!(after_answers(20 * MS, now + MS).should_hedge(now, 250 * MS, true));
        assert!(!after_answers(200 * MS, now + MS).should_hedge(now, 700 * MS, false));
        assert!(!Recent::default().should_hedge(now, 4000 * MS, false));
    }

    #[test]
    fn without_being_overtaken_only_a_long_wait_for_headers_is_hedged() {
        let now = Instant::now();
        let mut recent = after_answers(20 * MS, now);
        assert!(!recent.should_hedge(now, 900 * MS, false));
        assert!(!recent.should_hedge(now, 4000 * MS, true));
        assert!(recent.should_hedge(now, 1000 * MS, false));
    }

    #[test]
    fn hedges_are_rationed() {
        let now = Instant::now();
        let mut recent = after_answers(20 * MS, now + MS);
        assert_eq!((0..100).filter(|_| recent.should_hedge(now, 300 * MS, false)).count(), 8);
    }
}
