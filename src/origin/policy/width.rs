//! How many transfers it takes to fill one direction of a link. A policy: their times go in, a number comes out.
//!
//! While the link has room, a transfer takes as long as it would alone. Once it is full, more transfers only
//! make each one slower. So the number in flight over that *slowdown* is bandwidth × delay, and the width
//! settles at half as many again, which keeps the link busy through the gaps between requests.

use std::time::Duration;

/// A round of fewer transfers would be too noisy to judge by.
pub const LEAST: usize = 16;
const HEADROOM: f64 = 1.5;
/// Below this slowdown the link is far from full, and the width grows by leaps.
const IDLE_SLOWDOWN: f64 = 1.15;
const LEAP: f64 = 4.0;
/// Transfers are compared with those of about their size. Below this they all cost the same.
const UNIT_BYTES: u64 = 64 << 10;
const SIZES: usize = 16;
/// Transfers of one size that a round must have to set their best time.
const WITNESSES: usize = 8;
/// The limit on requests probes upwards, so a store that is still throttling refuses one well within so many rounds.
const THROTTLED_ROUNDS: u64 = 8;

#[derive(Clone, Copy, Default)]
struct Sum {
    count: usize,
    seconds: f64,
    units: f64,
}

pub struct Width {
    width: usize,
    most: usize,
    /// Only transfers that began in this round count for it.
    round: u64,
    sums: [Sum; SIZES],
    /// The most that were in flight during it.
    used: usize,
    /// By size: the seconds that a unit took in the best round.
    best: [Option<f64>; SIZES],
    /// How many were in flight, and how slow they were, when the width began to fall.
    peak: Option<(usize, f64)>,
    /// Whether the link had room in the last round too. On a full link, one quick round is mostly luck.
    was_idle: bool,
    /// The round from which the store no longer counts as throttling.
    throttled_until: u64,
}

impl Width {
    pub fn new(most: usize) -> Self {
        let (sums, best) = Default::default();
        Self {
            width: LEAST.min(most),
            most,
            round: 0,
            sums,
            used: 0,
            best,
            peak: None,
            was_idle: true,
            throttled_until: 0,
        }
    }

    pub fn get(&self) -> usize {
        self.width
    }

    /// Returns what to pass to [`Self::ended`].
    pub fn began(&mut self, in_flight: usize) -> u64 {
        self.used = self.used.max(in_flight);
        self.round
    }

    /// The store takes no more than `limit` requests at once.
    pub fn cap(&mut self, limit: usize) {
        self.width = self.width.min(limit.max(LEAST));
        self.throttled_until = self.round + THROTTLED_ROUNDS;
    }

    /// While the store throttles, the width stays near its limit, and each empty place is a request lost.
    pub fn has_headroom(&self) -> bool {
        self.round >= self.throttled_until
    }

    pub fn ended(&mut self, round: u64, bytes: u64, took: Duration) {
        if round != self.round {
            return;
        }
        let units = bytes.max(UNIT_BYTES) as f64 / UNIT_BYTES as f64;
        let sum = &mut self.sums[(units.log2().round() as usize).min(SIZES - 1)];
        (sum.count, sum.seconds, sum.units) =
            (sum.count + 1, sum.seconds + took.as_secs_f64(), sum.units + units);
        // The first to end are the quickest, so most of a window's worth is awaited.
        if self.sums.iter().map(|sum| sum.count).sum::<usize>() >= LEAST.max(self.used / 4 * 3) {
            let slowdown = self.slowdown();
            self.adjust(slowdown);
            (self.round, self.sums, self.used) = (self.round + 1, Default::default(), 0);
        }
    }

    fn slowdown(&mut self) -> f64 {
        let known = || self.sums.iter().zip(self.best).filter_map(|(sum, best)| Some((sum, best?)));
        let alone: f64 = known().map(|(sum, best)| sum.units * best).sum();
        let slowdown =
            if alone > 0.0 { known().map(|(sum, _)| sum.seconds).sum::<f64>() / alone } else { 1.0 };
        for (sum, best) in self.sums.iter().zip(&mut self.best).filter(|(sum, _)| sum.count >= WITNESSES) {
            let time = sum.seconds / sum.units;
            // For a size that has no best time yet, assume that it was slowed down as much as the others.
            *best = Some(best.map_or(time / slowdown.max(1.0), |best| best.min(time)));
        }
        slowdown.max(1.0)
    }

    fn adjust(&mut self, slowdown: f64) {
        let is_idle = slowdown < IDLE_SLOWDOWN;
        let leaps = std::mem::replace(&mut self.was_idle, is_idle) && is_idle;
        let next = if slowdown <= HEADROOM {
            self.peak = None;
            let is_in_use = self.used >= self.width / 4 * 3;
            let growth = if leaps { LEAP } else { HEADROOM / slowdown };
            self.width as f64 * if is_in_use { growth } else { 1.0 }
        } else {
            let (was_used, was_slow) = *self.peak.get_or_insert((self.used, slowdown));
            let is_in_vain = self.used <= was_used * 2 / 3 && slowdown > was_slow * 0.9;
            if is_in_vain || self.used <= LEAST {
                // Narrowing didn't help, so the delay has another cause. Take the current times as the new best.
                self.best.iter_mut().flatten().for_each(|best| *best *= slowdown);
                self.peak = None;
                return;
            }
            (self.used as f64 * HEADROOM / slowdown).max(self.width as f64 / 2.0)
        };
        self.width = (next as usize).max(LEAST).min(self.most);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BYTES: u64 = 8 << 20;

    /// A link that `full` transfers fill, where one alone takes about `seconds`.
    struct Link {
        full: usize,
        seconds: f64,
        rng: fastrand::Rng,
    }

    impl Link {
        fn new(full: usize) -> Self {
            Self { full, seconds: 0.125, rng: fastrand::Rng::with_seed(full as u64) }
        }

        /// The width after each of so many waves, for a program that wants `wanted` transfers at once.
        fn waves(&mut self, width: &mut Width, waves: usize, wanted: usize) -> Vec<usize> {
            let wave = |_| {
                let count = width.get().min(wanted);
                let (round, slowdown) = (width.began(count), (count as f64 / self.full as f64).max(1.0));
                let mut times: Vec<_> = (0..count).map(|_| 0.7 + 0.6 * self.rng.f64()).collect();
                times.sort_by(f64::total_cmp);
                for time in times {
                    width.ended(round, BYTES, Duration::from_secs_f64(time * slowdown * self.seconds));
                }
                width.get()
            };
            (0..waves).map(wave).collect()
        }
    }

    #[test]
    fn any_link_is_filled_within_four_waves_and_not_flooded() {
        for full in [4, 16, 40, 100, 186, 600] {
            let widths = Link::new(full).waves(&mut Width::new(1024), 200, usize::MAX);
            assert!(widths[3..].iter().all(|&width| width >= full), "{full}: {widths:?}");
            assert!(widths[8..].iter().all(|&width| width <= 2 * full.max(LEAST)), "{full}: {widths:?}");
        }
    }

    #[test]
    fn a_program_that_wants_little_does_not_widen_it() {
        assert_eq!(Link::new(200).waves(&mut Width::new(1024), 100, 8).last(), Some(&LEAST));
    }

    #[test]
    fn it_follows_a_link_that_others_take_and_give_back() {
        let (mut link, mut width) = (Link::new(200), Width::new(1024));
        link.waves(&mut width, 20, usize::MAX);
        link.full = 30;
        assert!(link.waves(&mut width, 20, usize::MAX)[6..].iter().all(|width| (30..=60).contains(width)));
        link.full = 200;
        assert!(link.waves(&mut width, 20, usize::MAX)[4..].iter().all(|&width| width >= 200));
    }

    #[test]
    fn one_quick_wave_on_a_full_link_does_not_flood_it() {
        let (mut link, mut width) = (Link::new(40), Width::new(1024));
        for _ in 0..10 {
            link.full = 40;
            link.waves(&mut width, 8, usize::MAX);
            link.full = 200;
            assert!(link.waves(&mut width, 1, usize::MAX)[0] <= 3 * 40, "{}", width.get());
        }
    }

    #[test]
    fn it_backs_off_when_latency_climbs_and_returns_if_that_was_not_its_doing() {
        let (mut link, mut width) = (Link::new(200), Width::new(1024));
        link.waves(&mut width, 20, usize::MAX);
        link.seconds *= 5.0;
        let widths = link.waves(&mut width, 30, usize::MAX);
        assert!(
            widths[0] < 200 && widths[10..].iter().all(|width| (200..=400).contains(width)),
            "{widths:?}"
        );
    }
}
