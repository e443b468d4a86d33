//! How many requests may be in flight. A policy: outcomes and the time go in, a number comes out.
//!
//! Each 503 takes a slot away and each round without one adds a slot, so the limit settles at what the
//! store accepts instead of sawing beneath it. Above the starting width it grows only while throughput does.

use std::time::{Duration, Instant};

const START: usize = 256;
const FLOOR: usize = 4;
const WINDOW: Duration = Duration::from_secs(1);
/// Windows to wait after widening didn't help.
const REST_WINDOWS: u32 = 15;
/// What a request counts for beside its bytes, so that small requests have a throughput too.
const REQUEST_BYTES: u64 = 64 << 10;

pub struct Limit {
    slots: usize,
    adaptive: Option<Adaptive>,
}

struct Adaptive {
    ceiling: usize,
    /// The most slots known to be of use; recovery from 503s stops here.
    width: usize,
    /// Successes in this round, which lasts for as many as there are slots.
    successes: usize,
    clean_rounds: u32,
    /// The start and the work of a span in which requests have queued throughout.
    window: Option<(Instant, u64)>,
    search: Search,
}

enum Search {
    Resting { windows: u32 },
    Trying { narrower: usize, its_rate: f64 },
}

impl Limit {
    pub fn fixed(slots: usize) -> Self {
        Self { slots: slots.max(1), adaptive: None }
    }

    pub fn adaptive(ceiling: usize) -> Self {
        let ceiling = ceiling.max(FLOOR);
        let width = START.min(ceiling);
        let search = Search::Resting { windows: 0 };
        let adaptive = Adaptive { ceiling, width, successes: 0, clean_rounds: 0, window: None, search };
        Self { slots: width, adaptive: Some(adaptive) }
    }

    pub fn get(&self) -> usize {
        self.slots
    }

    pub fn throttled(&mut self, in_flight: usize) {
        let Some(state) = &mut self.adaptive else { return };
        let unused = self.slots.saturating_sub(in_flight);
        self.slots = self.slots.saturating_sub(1 + unused / 4).max(FLOOR);
        state.clean_rounds = 0;
        state.window = None;
    }

    /// `queued` is whether others were waiting for a slot.
    pub fn served(&mut self, bytes: u64, queued: bool, now: Instant) {
        let Some(state) = &mut self.adaptive else { return };
        if self.slots < state.width {
            state.successes += 1;
            if state.successes >= self.slots {
                let step = 1 << state.clean_rounds.saturating_sub(2).min(8);
                self.slots = (self.slots + step).min(state.width);
                state.successes = 0;
                state.clean_rounds += 1;
            }
        } else if queued {
            state.measure(bytes, now);
            self.slots = state.width;
        } else {
            state.window = None;
        }
    }
}

impl Adaptive {
    fn measure(&mut self, bytes: u64, now: Instant) {
        let (start, work) = self.window.get_or_insert((now, 0));
        *work = work.saturating_add(bytes).saturating_add(REQUEST_BYTES);
        let span = now.duration_since(*start);
        if span < WINDOW {
            return;
        }
        let rate = *work as f64 / span.as_secs_f64();
        self.window = None;
        self.search = match self.search {
            Search::Resting { windows: windows @ 1.. } => Search::Resting { windows: windows - 1 },
            Search::Trying { narrower, its_rate } if rate < its_rate * 1.1 => {
                self.width = narrower;
                Search::Resting { windows: REST_WINDOWS }
            }
            _ => {
                let narrower = self.width;
                self.width = (narrower + narrower / 4).min(self.ceiling);
                Search::Trying { narrower, its_rate: rate }
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs rounds of 20 ms with endless demand; returns the requests served and throttled.
    fn simulate(limit: &mut Limit, rounds: u32, accepts: usize, can_serve: usize) -> (usize, usize) {
        let start = Instant::now();
        let (mut served, mut throttled) = (0, 0);
        for round in 0..rounds {
            while limit.get() > accepts {
                limit.throttled(limit.get());
                throttled += 1;
            }
            for _ in 0..limit.get().min(can_serve) {
                limit.served(4096, true, start + Duration::from_millis(20) * round);
                served += 1;
            }
        }
        (served, throttled)
    }

    #[test]
    fn settles_at_what_the_store_accepts() {
        let (served, throttled) = simulate(&mut Limit::adaptive(512), 1000, 32, usize::MAX);
        assert_eq!(served, 32 * 1000);
        assert!(throttled < served / 20, "{throttled} throttled");
    }

    #[test]
    fn recovers_in_a_few_rounds_once_the_throttling_ends() {
        let mut limit = Limit::adaptive(256);
        simulate(&mut limit, 5, FLOOR, usize::MAX);
        simulate(&mut limit, 12, usize::MAX, usize::MAX);
        assert_eq!(limit.get(), 256);
    }

    #[test]
    fn widens_only_while_throughput_grows() {
        for (can_serve, expected) in [(100, 256), (400, 400), (usize::MAX, 512)] {
            let mut limit = Limit::adaptive(512);
            simulate(&mut limit, 500, usize::MAX, can_serve);
            assert!((expected * 95 / 100..=expected).contains(&limit.get()), "{can_serve}: {}", limit.get());
        }
    }
}
