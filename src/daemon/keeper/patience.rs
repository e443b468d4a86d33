//! When to stop replacing servers. A policy: deaths go in, a verdict comes out.

use std::time::{Duration, Instant};

/// After a server has run this long, its death counts as a new problem, and the counts start again.
const HEALTHY: Duration = Duration::from_secs(60);
/// A server that dies sooner than this counts as having died at its start.
const USEFUL: Duration = Duration::from_millis(20);
const MOST_FAILURES: u32 = 5;
const MOST_IN_VAIN: u32 = 30;
/// Ends a loop in which each server works for some seconds, as when one call always exhausts the memory.
const LONGEST_TROUBLE: Duration = Duration::from_secs(15 * 60);

/// The deaths since a server was last healthy.
#[derive(Default)]
pub struct Patience {
    first: Option<Instant>,
    /// The deaths that were not by a kill.
    failures: u32,
    /// How many servers in a row have died at their start.
    in_vain: u32,
}

impl Patience {
    /// Returns how long to wait before the next start, or why there will be none.
    pub fn died(&mut self, served: Duration, was_killed: bool, now: Instant) -> Result<Duration, String> {
        if served >= HEALTHY {
            *self = Self::default();
        }
        self.failures += u32::from(!was_killed);
        self.in_vain = if served < USEFUL { self.in_vain + 1 } else { 0 };
        if self.failures >= MOST_FAILURES {
            Err(format!("{MOST_FAILURES} servers in a row have failed"))
        } else if self.in_vain >= MOST_IN_VAIN {
            Err(format!("{MOST_IN_VAIN} servers in a row have died at their start"))
        } else if now >= *self.first.get_or_insert(now) + LONGEST_TROUBLE {
            let [trouble, healthy] = [LONGEST_TROUBLE, HEALTHY].map(humantime::format_duration);
            Err(format!("for {trouble} no server has lasted {healthy}"))
        } else {
            Ok(Duration::from_millis(250) * if was_killed { 0 } else { self.failures - 1 })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many servers are replaced, out of 1,000 that each serve so long.
    fn replaced(millis: u64, was_killed: bool) -> u32 {
        let (mut patience, began, life) =
            (Patience::default(), Instant::now(), Duration::from_millis(millis));
        (1..=1000).take_while(|count| patience.died(life, was_killed, began + life * *count).is_ok()).count()
            as u32
    }

    #[test]
    fn only_servers_that_keep_dying_end_the_mount() {
        assert_eq!(replaced(60_000, false), 1000);
        assert_eq!(replaced(300, true), 1000);
        assert_eq!(replaced(300, false), MOST_FAILURES - 1);
        assert_eq!(replaced(0, true), MOST_IN_VAIN - 1);
        assert_eq!(replaced(10_000, true), 90);
    }
}
