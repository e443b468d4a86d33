//! The RAM tier, and the budget for fetches in flight. Each gets 3/8 of `ram_cache`; uploads get the rest.

use std::sync::Arc;

use bytes::Bytes;
use moka::policy::EvictionPolicy;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::item::Key;
use super::{Item, figures};
use crate::buffer::Buffer;

/// What moka and malloc spend on an entry.
const ENTRY_OVERHEAD: u64 = 512;
const PERMIT_BYTES: u64 = 4096;

#[derive(Clone)]
struct Block {
    bytes: Bytes,
    proof: Option<Key>,
}

/// Blocks by object and starting offset.
pub struct Ram {
    blocks: moka::sync::Cache<(Key, u64), Block>,
    pub limit_bytes: u64,
}

impl Ram {
    pub fn new(limit_bytes: u64) -> Self {
        let blocks = moka::sync::Cache::builder()
            .max_capacity(limit_bytes)
            // Not TinyLFU: it would turn away blocks that were read ahead and have no hits yet.
            .eviction_policy(EvictionPolicy::lru())
            .weigher(|_, block: &Block| (block.bytes.len() as u64 + ENTRY_OVERHEAD) as u32)
            .build();
        Self { blocks, limit_bytes }
    }

    pub fn bytes(&self) -> u64 {
        self.blocks.weighted_size()
    }

    pub fn get(&self, item: &Item, start: u64) -> Option<Bytes> {
        if self.bytes() == 0 {
            return None;
        }
        let block = self.blocks.get(&(item.key, start))?;
        item.accepts(block.proof).then_some(block.bytes)
    }

    pub fn insert(&self, item: &Item, start: u64, bytes: Bytes) {
        // Anything but a full block may be a slice of something larger, such as a pack.
        let full_block = !item.is_small() && bytes.len().is_power_of_two();
        let bytes = if full_block { bytes } else { Buffer::tight_copy(&bytes) };
        self.blocks.insert((item.key, start), Block { bytes, proof: item.proof() });
        self.settle();
    }

    pub fn mark_verified(&self, item: &Item, start: u64) {
        if let Some(block) = self.blocks.get(&(item.key, start)) {
            self.blocks.insert((item.key, start), Block { proof: item.strict().proof(), ..block });
        }
    }

    /// Returns how many bytes were there.
    pub fn remove(&self, item: &Item, starts: impl Iterator<Item = u64>) -> u64 {
        if self.bytes() == 0 {
            return 0;
        }
        let removed = starts.filter_map(|start| self.blocks.remove(&(item.key, start)));
        let bytes = removed.map(|block| block.bytes.len() as u64).sum();
        if bytes > 0 {
            self.settle();
        }
        bytes
    }

    /// moka evicts lazily, and 64 pending blocks would overshoot a small limit.
    fn settle(&self) {
        self.blocks.run_pending_tasks();
        figures::RAM_BYTES.set(self.bytes());
    }
}

/// A share of the RAM budget for fetches in flight, returned on drop.
pub struct Permit {
    _shares: [Option<OwnedSemaphorePermit>; 2],
}

struct Pool {
    permits: Arc<Semaphore>,
    total: u32,
}

impl Pool {
    fn new(bytes: u64) -> Self {
        let total = u32::try_from(bytes / PERMIT_BYTES).unwrap_or(u32::MAX).max(1);
        Self { permits: Arc::new(Semaphore::new(total as usize)), total }
    }

    /// A request above the whole pool takes all of it, so that it can still run.
    fn permits_for(&self, bytes: u64) -> u32 {
        bytes.div_ceil(PERMIT_BYTES).min(self.total.into()) as u32
    }

    async fn take(&self, bytes: u64) -> Option<OwnedSemaphorePermit> {
        self.permits.clone().acquire_many_owned(self.permits_for(bytes)).await.ok()
    }

    fn try_take(&self, bytes: u64) -> Option<OwnedSemaphorePermit> {
        self.permits.clone().try_acquire_many_owned(self.permits_for(bytes)).ok()
    }
}

pub struct Budget {
    all: Pool,
    /// Fetches that nobody waits for must fit this too, so they never queue ahead of a reader.
    spare: Pool,
}

impl Budget {
    pub fn new(bytes: u64) -> Self {
        Self { all: Pool::new(bytes), spare: Pool::new(bytes / 4 * 3) }
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.all.total) * PERMIT_BYTES
    }

    pub async fn reserve(&self, bytes: u64) -> Permit {
        Permit { _shares: [None, self.all.take(bytes).await] }
    }

    pub async fn reserve_spare(&self, bytes: u64) -> Permit {
        Permit { _shares: [self.spare.take(bytes).await, self.all.take(bytes).await] }
    }

    /// Leaves room for requests. What it gives is a little more than the windows that count as fitting the budget.
    pub fn try_reserve_surplus(&self, bytes: u64) -> Option<Permit> {
        let least_free = self.spare.permits_for(bytes) + self.spare.total / 5 * 2;
        (self.spare.permits.available_permits() >= least_free as usize).then(|| self.try_reserve(bytes))?
    }

    pub fn try_reserve(&self, bytes: u64) -> Option<Permit> {
        Some(Permit { _shares: [Some(self.spare.try_take(bytes)?), Some(self.all.try_take(bytes)?)] })
    }
}
