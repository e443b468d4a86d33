//! When recently missed blocks were last missed. Only a sample is kept, chosen by hash, so memory
//! doesn't grow with the data set.

use bytes::{Buf, BufMut};
use rustc_hash::FxHashMap;

use super::Stamp;

const MAX_LEVEL: u32 = 24;

pub struct Ghosts {
    /// The last two misses, older first; zero where there was none.
    misses: FxHashMap<u64, [Stamp; 2]>,
    /// One block in `2^level` is sampled.
    level: u32,
    capacity: usize,
}

impl Ghosts {
    /// Sized so that the saved form takes under 1% of a cache of `cache_bytes`.
    pub fn new(cache_bytes: u64) -> Self {
        Self {
            misses: FxHashMap::default(),
            level: 0,
            capacity: (cache_bytes / 4096).clamp(128, 28_000) as usize,
        }
    }

    /// How many blocks each sampled one stands for.
    pub fn weight(&self) -> u64 {
        1 << self.level
    }

    /// Notes a miss of `block`, a hash. From the third on, returns when the miss before last was.
    pub fn strike(&mut self, block: u64, now: Stamp) -> Option<Stamp> {
        if block.leading_zeros() < self.level {
            return None;
        }
        let misses = self.misses.entry(block).or_default();
        let [before_last, last] = *misses;
        *misses = [last, now];
        while self.misses.len() > self.capacity && self.level < MAX_LEVEL {
            self.level += 1;
            self.misses.retain(|block, _| block.leading_zeros() >= self.level);
        }
        (before_last != Stamp::default()).then_some(before_last)
    }

    /// Drops the misses that are older than every cached unit's last use. They can't show that any unit is stale.
    pub fn forget_before(&mut self, coldest: Stamp) {
        self.misses.retain(|_, [_, last]| *last >= coldest);
        if self.misses.len() < self.capacity / 8 {
            self.level = self.level.saturating_sub(1);
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(4 + self.misses.len() * 24);
        bytes.put_u32_le(self.level);
        for (block, [before_last, last]) in &self.misses {
            [*block, before_last.0, last.0].into_iter().for_each(|field| bytes.put_u64_le(field));
        }
        bytes
    }

    pub fn load(&mut self, mut bytes: &[u8]) {
        self.level = bytes.try_get_u32_le().unwrap_or(0).min(MAX_LEVEL);
        while bytes.len() >= 24 {
            self.misses.insert(bytes.get_u64_le(), [Stamp(bytes.get_u64_le()), Stamp(bytes.get_u64_le())]);
        }
    }
}
