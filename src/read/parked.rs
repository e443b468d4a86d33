//! Units that were read ahead, kept in memory until their reader arrives. Each has a share of the RAM budget.
//!
//! - While there is memory to spare, any unit is parked, so that its reader doesn't read it back from the cache.
//! - One that the disk didn't take is always parked. The RAM tier has it too, but there a fast stream would push out a
//!   slow stream's window. Readahead as a whole slows down when these pile up.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use super::content::Content;
use super::tasks::Tasks;
use crate::cache::{Fill, Permit};

/// A file that goes unread for this long, or at most twice this, loses its units.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Parked(Mutex<State>);

#[derive(Default)]
struct State {
    units: BTreeMap<u64, (Bytes, Arc<Permit>)>,
    /// What the file's streams have yet to read.
    awaited: Vec<Range<u64>>,
    is_watched: bool,
    was_read: bool,
    /// What was awaited when a unit last found no memory.
    overflowed: Vec<Range<u64>>,
}

impl Parked {
    /// HOT. The bytes of `range`, one part for each unit, if all are here.
    pub fn get(&self, mut range: Range<u64>) -> Option<Vec<Bytes>> {
        let (state, mut parts) = (self.0.lock(), Vec::new());
        while !range.is_empty() {
            let (start, (bytes, _)) = state.units.range(..=range.start).next_back()?;
            let end = Some(range.end.min(start + bytes.len() as u64)).filter(|end| *end > range.start)?;
            parts.push(bytes.slice((range.start - start) as usize..(end - start) as usize));
            range.start = end;
        }
        Some(parts)
    }

    pub fn awaits(&self, unit: &Range<u64>) -> bool {
        overlaps(&self.0.lock().awaited, unit)
    }

    /// Notes that an awaited unit found no memory.
    pub fn overflow(&self) {
        let State { awaited, overflowed, .. } = &mut *self.0.lock();
        overflowed.clone_from(awaited);
    }

    /// How the parked units that begin with `unit` are offered to the cache. Near an overflow they lie scattered among
    /// units that go through the page cache, so they do too. Otherwise the kernel would later fill each hole with small
    /// folios, which makes warm reads slower for as long as they stay.
    pub fn fill(&self, unit: &Range<u64>) -> Fill {
        if overlaps(&self.0.lock().overflowed, unit) { Fill::Demand } else { Fill::Parked }
    }

    /// Notes a read, and lets go of the units that are no longer `awaited`.
    pub fn retain(&self, mut awaited: Vec<Range<u64>>) {
        awaited.sort_by_key(|range| range.start);
        let (mut state, mut from) = (self.0.lock(), 0);
        // Every read comes here, so only the units that start between the awaited ranges are looked at.
        for range in awaited.iter().chain([&(u64::MAX..u64::MAX)]) {
            let is_passed = |start: &u64, (bytes, _): &mut (Bytes, _)| {
                !overlaps(&awaited, &(*start..start + bytes.len() as u64))
            };
            state.units.extract_if(from..range.start.max(from), is_passed).for_each(drop);
            from = from.max(range.end);
        }
        (state.awaited, state.was_read) = (awaited, true);
    }

    /// Drops everything if there was no read since the last call. Returns whether anything is left.
    fn expire(&self) -> bool {
        let mut state = self.0.lock();
        if !std::mem::take(&mut state.was_read) {
            *state = State::default();
        }
        state.is_watched = !state.units.is_empty();
        state.is_watched
    }
}

fn overlaps(ranges: &[Range<u64>], unit: &Range<u64>) -> bool {
    ranges.iter().any(|range| range.start < unit.end && unit.start < range.end)
}

pub fn park(tasks: &Tasks, content: &Arc<Content>, offset: u64, bytes: Bytes, permit: Arc<Permit>) {
    let mut state = content.parked.0.lock();
    state.units.insert(offset, (bytes, permit));
    if !std::mem::replace(&mut state.is_watched, true) {
        let content = content.clone();
        tasks.spawn(async move {
            tokio::time::sleep(PATIENCE).await;
            while content.parked.expire() {
                tokio::time::sleep(PATIENCE).await;
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overflow_concerns_only_what_was_awaited_then() {
        let parked = Parked::default();
        parked.retain(vec![0..10, 50..60]);
        parked.overflow();
        parked.retain(vec![5..15, 55..65]);
        let is_direct = |unit: u64| matches!(parked.fill(&(unit..unit + 1)), Fill::Parked);
        assert_eq!([9, 10, 59, 60].map(is_direct), [false, true, false, true]);
    }
}
