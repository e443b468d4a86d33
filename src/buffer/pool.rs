//! Mappings kept for reuse. Together with those in use, they take at most `SPARE_BYTES` more than were in use at once.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::mapping::{HUGE_PAGE_BYTES, Mapping};

/// Spare mappings up to this total save a stream its page faults, and add little to the daemon's memory.
const SPARE_BYTES: usize = 32 << 20;
/// Any more are kept only this long, or at most twice this. What readahead holds swings widely within that time.
const SURPLUS_LIFETIME: Duration = Duration::from_secs(1);

static SPARE: Mutex<Spare> = Mutex::new(Spare::new());

struct Spare {
    /// With the time when each was given, oldest first.
    maps: VecDeque<(Mapping, Instant)>,
    bytes: usize,
    is_watched: bool,
}

impl Spare {
    const fn new() -> Self {
        Self { maps: VecDeque::new(), bytes: 0, is_watched: false }
    }

    /// The newest, whose pages are likeliest to be in the CPU's cache. If there is none of this length, the error is
    /// as much of the surplus, which makes way for a new one.
    fn take(&mut self, len: usize) -> Result<Mapping, Vec<Mapping>> {
        let at = self.maps.iter().rposition(|(map, _)| map.len() == len);
        let Some((map, _)) = at.and_then(|at| self.maps.remove(at)) else {
            return Err(self.shed(self.bytes.saturating_sub(len), Instant::now()));
        };
        self.bytes -= len;
        Ok(map)
    }

    /// Returns whether the caller must start [`watch`].
    fn give(&mut self, map: Mapping, now: Instant) -> bool {
        self.bytes += map.len();
        self.maps.push_back((map, now));
        self.bytes > SPARE_BYTES && !std::mem::replace(&mut self.is_watched, true)
    }

    /// Gives up surplus that has been spare `since` then, until `left_bytes` are left.
    fn shed(&mut self, left_bytes: usize, since: Instant) -> Vec<Mapping> {
        let mut surplus = Vec::new();
        while self.bytes > left_bytes.max(SPARE_BYTES)
            && let Some((map, _)) = self.maps.pop_front_if(|(_, given)| *given <= since)
        {
            self.bytes -= map.len();
            surplus.push(map);
        }
        surplus
    }

    /// Gives up all such surplus. Also returns whether [`watch`] must go on.
    fn expire(&mut self, since: Instant) -> (Vec<Mapping>, bool) {
        let surplus = self.shed(0, since);
        self.is_watched = self.bytes > SPARE_BYTES;
        (surplus, self.is_watched)
    }
}

/// `len` is a power of two.
pub fn take(len: usize) -> Option<Mapping> {
    let reused = SPARE.lock().take(len);
    reused.ok().or_else(|| match len {
        HUGE_PAGE_BYTES.. => Mapping::huge(len),
        _ if 2 * len == HUGE_PAGE_BYTES => {
            let (first, second) = Mapping::huge(HUGE_PAGE_BYTES)?.split(len);
            give(second);
            Some(first)
        }
        _ => Mapping::new(len),
    })
}

pub fn give(map: Mapping) {
    let needs_watch = SPARE.lock().give(map, Instant::now());
    if needs_watch && std::thread::Builder::new().name("buffers".into()).spawn(watch).is_err() {
        SPARE.lock().is_watched = false;
    }
}

/// Blocking. Returns when there is no surplus.
fn watch() {
    loop {
        let since = Instant::now();
        std::thread::sleep(SURPLUS_LIFETIME);
        let (_unmapped_outside_the_lock, goes_on) = SPARE.lock().expire(since);
        if !goes_on {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn surplus_is_reused_makes_way_for_other_lengths_and_expires() {
        const LEN: usize = SPARE_BYTES / 4;
        let (mut spare, start) = (Spare::new(), Instant::now());
        let mut give = |at| spare.give(Mapping::new(LEN).unwrap(), start + SURPLUS_LIFETIME * at);
        let needs_watch = [0, 0, 0, 1, 1, 1, 1, 1, 1].map(&mut give);
        assert_eq!(needs_watch.map(u8::from), [0, 0, 0, 0, 1, 0, 0, 0, 0]);
        assert!(spare.take(LEN).is_ok());
        assert_eq!(spare.take(2 * LEN).err().map(|shed| shed.len()), Some(2));
        assert!(spare.expire(start).1);
        assert_eq!(spare.bytes, 5 * LEN);
        assert!(!spare.expire(start + SURPLUS_LIFETIME).1);
        assert_eq!(spare.bytes, SPARE_BYTES);
    }
}
