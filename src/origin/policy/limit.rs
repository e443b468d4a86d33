//! How many requests the store takes at once. A policy: outcomes go in, a number comes out.
//!
//! Each 503 takes a slot away and each round without one adds a slot, so the limit settles at what the
//! store accepts instead of sawing beneath it.

const FLOOR: usize = 4;

pub struct Limit {
    slots: usize,
    adaptive: Option<Adaptive>,
}

struct Adaptive {
    ceiling: usize,
    /// Successes in this round, which lasts for as many as there are slots.
    successes: usize,
    clean_rounds: u32,
}

impl Limit {
    pub fn fixed(slots: usize) -> Self {
        Self { slots: slots.max(1), adaptive: None }
    }

    pub fn adaptive(ceiling: usize) -> Self {
        let ceiling = ceiling.max(FLOOR);
        Self { slots: ceiling, adaptive: Some(Adaptive { ceiling, successes: 0, clean_rounds: 0 }) }
    }

    pub fn get(&self) -> usize {
        self.slots
    }

    pub fn throttled(&mut self, in_flight: usize) {
        let Some(state) = &mut self.adaptive else { return };
        let unused = self.slots.saturating_sub(in_flight);
        self.slots = self.slots.saturating_sub(1 + unused / 3).max(FLOOR);
        state.clean_rounds = 0;
    }

    pub fn served(&mut self) {
        let Some(state) = self.adaptive.as_mut().filter(|state| self.slots < state.ceiling) else { return };
        state.successes += 1;
        if state.successes >= self.slots {
            let step = 1 << state.clean_rounds.saturating_sub(2).min(10);
            self.slots = (self.slots + step).min(state.ceiling);
            (state.successes, state.clean_rounds) = (0, state.clean_rounds + 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs rounds with endless demand; returns the requests served and throttled.
    fn simulate(limit: &mut Limit, rounds: u32, accepts: usize) -> (usize, usize) {
        let (mut served, mut throttled) = (0, 0);
        for _ in 0..rounds {
            while limit.get() > accepts {
                limit.throttled(limit.get());
                throttled += 1;
            }
            served += (0..limit.get()).map(|_| limit.served()).count();
        }
        (served, throttled)
    }

    #[test]
    fn settles_at_what_the_store_accepts() {
        let (served, throttled) = simulate(&mut Limit::adaptive(512), 1000, 32);
        assert_eq!(served, 32 * 1000);
        assert!(throttled < served / 20, "{throttled} throttled");
    }

    #[test]
    fn recovers_in_a_few_rounds_once_the_throttling_ends() {
        let mut limit = Limit::adaptive(256);
        simulate(&mut limit, 5, FLOOR);
        simulate(&mut limit, 12, usize::MAX);
        assert_eq!(limit.get(), 256);
    }
}
