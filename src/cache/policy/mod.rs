//! What to evict, and whether to evict at all. No I/O: facts go in and a choice comes out.
//!
//! A data set larger than the cache is read whole in every epoch, so replacing any of it only trades
//! a certain hit for a later one. A full cache therefore refuses new blocks until it has evidence
//! that the work has moved: a block that missed three times while a resident unit went unused. Epochs
//! in any order can't produce that, since a whole epoch lies between the first miss and the third.

mod ghosts;
#[cfg(test)]
mod simulation;

pub use ghosts::Ghosts;

use std::time::{SystemTime, UNIX_EPOCH};

use super::Group;

/// Nanoseconds since 1970. Only the order matters; the wall clock is one that all daemons share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(pub u64);

impl Stamp {
    pub fn now() -> Self {
        Self::of(SystemTime::now())
    }

    pub fn of(time: SystemTime) -> Self {
        Self(time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64))
    }
}

/// On whose behalf room is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    Speculative,
    Demand,
    /// A reader's block that has missed three times since this moment. It needs no credit, which the blocks that wait
    /// for the drive beside it may have spent.
    Repeated(Stamp),
    Forced,
    /// A finished upload. It evicts older uploads first. Otherwise checkpoints would push out a data set that looks
    /// unused only because the kernel serves it from its page cache.
    Written(Group),
}

impl Claim {
    pub fn is_of_reader(self) -> bool {
        matches!(self, Self::Demand | Self::Repeated(_))
    }
}

/// The least recently used unit of a group.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub group: Group,
    /// No running daemon has the group mounted.
    pub idle: bool,
    pub last_use: Stamp,
}

/// Decides when a segment counts as used: each time half of its bytes have been read. If any hit
/// counted, a few live files would keep a segment of dead ones for ever.
#[derive(Default)]
pub struct Turn {
    read_bytes: u64,
}

impl Turn {
    pub fn completes(&mut self, read_bytes: u64, segment_bytes: u64) -> bool {
        self.read_bytes += read_bytes;
        let complete = self.read_bytes >= segment_bytes / 2;
        if complete {
            self.read_bytes = 0;
        }
        complete
    }
}

pub struct Policy {
    pub ghosts: Ghosts,
    /// Units unused since this moment are stale.
    horizon: Stamp,
    /// How much stale data the evidence so far allows to be evicted.
    credit_bytes: u64,
}

impl Policy {
    pub fn new(ghosts: Ghosts) -> Self {
        Self { ghosts, horizon: Stamp::default(), credit_bytes: 0 }
    }

    /// A reader needed a block that the disk didn't have. `batch_bytes` is the gap between the watermarks.
    pub fn on_miss(&mut self, block: u64, bytes: u64, batch_bytes: u64, now: Stamp) -> Claim {
        let Some(first_of_three) = self.ghosts.strike(block, now) else { return Claim::Demand };
        // Doubled, so that a run of unsampled blocks is seldom refused for want of credit.
        let earned = bytes.saturating_mul(2 * self.ghosts.weight());
        self.credit_bytes = self.credit_bytes.saturating_add(earned).min(batch_bytes.max(1));
        self.horizon = first_of_three;
        Claim::Repeated(first_of_three)
    }

    /// A reader's claim may evict the units that have gone unused since this moment.
    pub fn stale_before(&self, claim: Claim, short: bool) -> Option<Stamp> {
        let own = if let (Claim::Repeated(since), true) = (claim, short) { Some(since) } else { None };
        own.max((self.credit_bytes > 0).then_some(self.horizon))
    }

    /// The next unit to evict, if any. `short` says that the claim doesn't fit yet; without it the
    /// caller is only clearing down to the low watermark, which is not worth data in use.
    pub fn victim(&self, claim: Claim, short: bool, candidates: &[Candidate]) -> Option<Candidate> {
        let rank = |unit: &Candidate| match claim {
            _ if unit.idle => Some(0),
            Claim::Speculative => None,
            Claim::Demand | Claim::Repeated(_) => {
                (unit.last_use < self.stale_before(claim, short)?).then_some(1)
            }
            Claim::Written(group) if group == unit.group => short.then_some(1),
            Claim::Written(_) | Claim::Forced => short.then_some(2),
        };
        let ranked = candidates.iter().filter_map(|unit| Some(((rank(unit)?, unit.last_use), *unit)));
        ranked.min_by_key(|(order, _)| *order).map(|(_, unit)| unit)
    }

    pub fn on_evicted(&mut self, bytes: u64) {
        self.credit_bytes = self.credit_bytes.saturating_sub(bytes);
    }
}
