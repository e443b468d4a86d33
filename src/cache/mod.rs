//! The RAM, disk and shared tiers.
#![allow(unused_variables)]

pub mod figures;
mod item;
mod shared;
mod status;

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;

pub use item::{Fill, Group, Item, SMALL_MAX};
pub use shared::{Blob, BlobLease, SharedTier};
pub use status::{CacheStatus, DriveStatus, SharedStatus};

use crate::config::Options;

#[derive(Debug, thiserror::Error)]
pub enum CacheError {
    #[error("cache_dir {0} belongs to another user")]
    NotOurs(PathBuf),
}

/// A share of the RAM budget for fetches in flight, returned on drop.
pub struct Permit {}

/// Memory for one block. Pooled and page-aligned when large.
pub struct Buffer {}

impl Buffer {
    /// Appends as much of `bytes` as fits, and returns how much that was.
    pub fn fill(&mut self, bytes: &[u8]) -> usize {
        todo!()
    }

    pub fn is_full(&self) -> bool {
        todo!()
    }

    pub fn freeze(self) -> Bytes {
        todo!()
    }
}

/// Keeps an object from eviction, by any daemon, until dropped.
pub struct Hold {}

pub struct Cache {}

impl Cache {
    /// Scans nothing. Needs a tokio context.
    pub fn open(options: &Options) -> Result<Arc<Self>, CacheError> {
        todo!()
    }

    /// The group of a mounted prefix. From now on its data is not idle, for any daemon.
    pub fn group(&self, store_identity: &str, prefix: &str) -> Group {
        todo!()
    }

    pub fn block_size(&self) -> u64 {
        todo!()
    }

    /// The block that holds `offset`. A small object is one block.
    pub fn block_at(&self, item: &Item, offset: u64) -> Range<u64> {
        todo!()
    }

    /// HOT. Calls `with` on the range, clipped at the object's end, if all of it is cached.
    pub fn read<R>(&self, item: &Item, offset: u64, len: usize, with: impl FnOnce(&[u8]) -> R) -> Option<R> {
        todo!()
    }

    /// HOT. The runs of whole blocks that overlap `range` and are in neither RAM nor disk, in order.
    pub fn missing(&self, item: &Item, range: Range<u64>) -> Vec<Range<u64>> {
        todo!()
    }

    /// As `missing` over the whole object, but RAM counts only where there is no disk tier, and what is
    /// there counts as used just now. For `prefetch`.
    pub fn retain(&self, item: &Item) -> Vec<Range<u64>> {
        todo!()
    }

    /// Offers the block that starts at `offset`. Returns whether it will stay: on disk, or in RAM where there
    /// is no disk tier. A `Demand` block can be read once this returns, whatever it returns.
    pub async fn insert(self: &Arc<Self>, item: &Item, offset: u64, block: Bytes, fill: Fill) -> bool {
        todo!()
    }

    /// Offers many small objects at once, and returns how many will stay.
    pub async fn insert_batch(self: &Arc<Self>, objects: Vec<(Item, Bytes)>, fill: Fill) -> usize {
        todo!()
    }

    /// Blocking. Takes a finished file that nothing writes any more: by rename, else by copy. `path` is
    /// gone if this returns true, and untouched otherwise.
    pub fn adopt(&self, item: &Item, path: &Path) -> bool {
        todo!()
    }

    /// Blocking. Offers a whole small object as `Fill::Requested`.
    pub fn insert_small(&self, item: &Item, bytes: Bytes) -> bool {
        todo!()
    }

    /// HOT. A read-only file with exactly the object's bytes, fit to be a passthrough backing file.
    pub fn whole_file(&self, item: &Item) -> Option<File> {
        todo!()
    }

    /// Blocking. Records that the cached blocks in `range` match the SHA-256: `item.strict()` then sees them.
    pub fn mark_verified(&self, item: &Item, range: Range<u64>) {
        todo!()
    }

    /// Blocking. Pins or unpins what is on disk of the object, across mounts. False if nothing is.
    pub fn set_pinned(&self, item: &Item, pinned: bool) -> bool {
        todo!()
    }

    /// Also covers bytes that arrive later. Meant for thousands of objects, not millions.
    pub fn hold(self: &Arc<Self>, item: &Item) -> Hold {
        todo!()
    }

    /// Blocking. Drops the object unless it is pinned or held, and returns how many of its bytes were cached.
    pub fn evict(&self, item: &Item) -> u64 {
        todo!()
    }

    /// Blocking. Drops the object even if pinned or held: its bytes are wrong.
    pub fn discard(&self, item: &Item) {
        todo!()
    }

    /// How many bytes can stay resident beside those that are pinned. Compare with summed `footprint`s.
    pub fn room(&self) -> u64 {
        todo!()
    }

    /// What an object of this size takes up in the cache.
    pub fn footprint(size: u64) -> u64 {
        todo!()
    }

    /// Blocking. Evicts about `bytes` from the file system that holds `dir`, and returns what was freed.
    pub fn give_way(&self, dir: &Path, bytes: u64) -> u64 {
        todo!()
    }

    /// Waits for budget for a fetch. Keep the permit until `insert` has returned.
    pub async fn reserve(&self, bytes: u64) -> Permit {
        todo!()
    }

    /// HOT. Budget for readahead, which never takes the last quarter.
    pub fn try_reserve(&self, bytes: u64) -> Option<Permit> {
        todo!()
    }

    /// The whole budget for fetches in flight. The RAM tier is as large.
    pub fn fetch_budget(&self) -> u64 {
        todo!()
    }

    /// An empty buffer that takes `len` bytes.
    pub fn buffer(&self, len: usize) -> Buffer {
        todo!()
    }

    pub fn shared(&self) -> Option<Arc<SharedTier>> {
        None
    }

    pub fn status(&self) -> CacheStatus {
        todo!()
    }

    /// Waits briefly for writes in flight, and saves what eviction has learnt.
    pub async fn close(self: &Arc<Self>) {
        todo!()
    }
}
