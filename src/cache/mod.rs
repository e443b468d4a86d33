//! The RAM, disk and shared tiers. `docs/formats.md` has the layout, and `docs/reading.md` the eviction policy.
//!
//! - The cache never fails a read: whatever goes wrong in a tier is a miss.
//! - A block that the disk admits is not also kept in RAM, since the page cache has it.
//! - Nothing on disk depends on `block_size`.

mod checksum;
mod disk;
pub mod figures;
mod item;
mod policy;
mod ram;
mod shared;
mod status;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;

pub use checksum::{Crcs, Offered};
pub use disk::{Cleared, check_dir, visit};
pub use item::{Fill, Group, Item, SMALL_MAX};
pub use ram::Permit;
pub use shared::{Parcel, ParcelLease, SharedTier};
pub use status::{CacheStatus, DriveStatus, SharedStatus};

use crate::buffer::{self, Buffer};
use crate::config::{Location, Options};
use disk::Disk;
use ram::{Budget, Ram};

/// Blocks are written together up to this size, which spreads the cost of a write's locks and thread switches.
pub const RUN_BYTES: u64 = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum CacheError {
    #[error("cache_dir {} belongs to another user; choose a directory of your own", .0.display())]
    NotOurs(PathBuf),
    #[error(
        "cache_dir {} has cache format {format}, and this warmfs reads only format {}; upgrade warmfs or choose another directory",
        .dir.display(),
        disk::FORMAT
    )]
    NewerFormat { dir: PathBuf, format: u64 },
    #[error("cannot use cache_dir {}: {cause}", .dir.display())]
    Unusable { dir: PathBuf, cause: std::io::Error },
    #[error("cannot use shared_cache: {0}")]
    Shared(String),
}

/// Keeps an object from eviction, by any daemon, until dropped.
pub struct Hold {
    cache: Arc<Cache>,
    item: Item,
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.cache.disk.release(&self.item);
    }
}

pub struct Cache {
    block_size: u64,
    ram: Ram,
    budget: Budget,
    disk: Disk,
    shared: Option<Arc<SharedTier>>,
}

impl Cache {
    /// Scans nothing. Needs a tokio context.
    pub fn open(options: &Options) -> Result<Arc<Self>, CacheError> {
        let block_size = options.block_size.max(checksum::GRAIN).next_power_of_two();
        let share = (options.ram_cache / 8 * 3).max(2 * block_size.max(SMALL_MAX));
        let shared = SharedTier::open(options, block_size).map_err(CacheError::Shared)?;
        let disk = Disk::open(options)?;
        Ok(Arc::new(Self { block_size, ram: Ram::new(share), budget: Budget::new(share), disk, shared }))
    }

    /// Takes new `cache_size`, `cache_high` and `cache_low`.
    pub fn set_limits(&self, options: &Options) {
        self.disk.set_limits(options);
    }

    /// The group of a mounted prefix. From now on its data is not idle, for any daemon.
    pub fn group(&self, store_identity: &str, location: &Location) -> Group {
        let group = Group::of(store_identity, &location.prefix);
        self.disk.attach(group, &location.to_string());
        group
    }

    pub fn block_size(&self) -> u64 {
        self.block_size
    }

    /// The block that holds `offset`. A small object is one block.
    pub fn block_at(&self, item: &Item, offset: u64) -> Range<u64> {
        item.block_at(offset, self.block_size)
    }

    /// HOT. As [`Self::read`], but `None` also where a drive would have to be waited for.
    pub fn try_read<R>(
        &self,
        item: &Item,
        offset: u64,
        len: usize,
        with: impl FnOnce(&[u8]) -> R,
    ) -> Option<R> {
        disk::without_waiting(|| self.read(item, offset, len, with)).0
    }

    /// The range, if all of it is cached and its drive answers.
    pub async fn load(self: &Arc<Self>, item: Item, range: Range<u64>) -> Option<Bytes> {
        let copy = |bytes: &[u8]| buffer::copy(&[bytes]);
        self.ask(item, move |cache| cache.read(&item, range.start, (range.end - range.start) as usize, copy))
            .await?
    }

    /// HOT. The answer of a blocking method that only reads, if no drive has to be waited for.
    pub fn at_once<T>(&self, question: impl FnOnce(&Self) -> T) -> Option<T> {
        disk::at_once(|| question(self))
    }

    /// The same, from the queue of the object's drive if need be. `None` if that drive is stuck.
    pub async fn ask<T: Send + 'static>(
        self: &Arc<Self>,
        item: Item,
        question: impl Fn(&Self) -> T + Send + 'static,
    ) -> Option<T> {
        let cache = self.clone();
        self.disk.ask(&item, move || question(&cache)).await
    }

    /// Runs a blocking method that changes the object. If the drive is stuck, this returns and the change stays
    /// queued.
    pub async fn change(self: &Arc<Self>, item: Item, change: impl FnOnce(&Self) + Send + 'static) {
        let cache = self.clone();
        self.disk.change(&item, move || change(&cache)).await;
    }

    /// Blocking. Calls `with` on the range, clipped at the object's end, if all of it is cached.
    pub fn read<R>(&self, item: &Item, offset: u64, len: usize, with: impl FnOnce(&[u8]) -> R) -> Option<R> {
        let range = offset.min(item.size)..offset.saturating_add(len as u64).min(item.size);
        if range.is_empty() {
            return Some(with(&[]));
        }
        let first = self.block_at(item, range.start);
        if range.end > first.end && self.ram.bytes() > 0 {
            return self.gather(item, range).map(|joined| with(joined.as_ref()));
        }
        let len = range.end - range.start;
        if range.end <= first.end
            && let Some(block) = self.ram.get(item, first.start)
        {
            let bytes =
                block.get((range.start - first.start) as usize..(range.end - first.start) as usize)?;
            figures::RAM_HITS.add(1);
            figures::RAM_HIT_BYTES.add(len);
            return Some(with(bytes));
        }
        let (mut buffer, place) = self.disk.read(item, range)?;
        figures::DISK_HITS.add(1);
        figures::DISK_HIT_BYTES.add(len);
        Some(with(&buffer.space()[place]))
    }

    /// Joins a range whose blocks may be in different tiers.
    fn gather(&self, item: &Item, range: Range<u64>) -> Option<Buffer> {
        let mut joined = Buffer::aligned((range.end - range.start) as usize);
        for block in item.blocks(range.clone(), self.block_size) {
            let part = block.start.max(range.start)..block.end.min(range.end);
            let mut append = |bytes: &[u8]| joined.fill(bytes);
            self.read(
                item,
                part.start,
                (part.end - part.start) as usize,
                &mut append as &mut dyn FnMut(&[u8]) -> usize,
            )?;
        }
        Some(joined)
    }

    /// Blocking. The runs of whole blocks that overlap `range` and are in neither RAM nor disk, in order.
    pub fn missing(&self, item: &Item, range: Range<u64>) -> Vec<Range<u64>> {
        self.absent(item, range, true)
    }

    /// Blocking. As `missing` over the whole object, but RAM counts only where there is no disk tier.
    pub fn unkept(&self, item: &Item) -> Vec<Range<u64>> {
        self.absent(item, 0..item.size, self.disk.is_absent())
    }

    /// Blocking. Counts what is cached of the object as used just now.
    pub fn touch(&self, item: &Item) {
        self.disk.touch(item);
    }

    /// Blocking. Whether the object's drive could take `bytes` more without evicting.
    pub fn has_space_for(&self, item: &Item, bytes: u64) -> bool {
        self.disk.has_space_for(item, bytes)
    }

    fn absent(&self, item: &Item, range: Range<u64>, ram_counts: bool) -> Vec<Range<u64>> {
        let end = range.end.min(item.size);
        if range.start >= end {
            return Vec::new();
        }
        let span = self.block_at(item, range.start).start..self.block_at(item, end - 1).end;
        let mut runs: Vec<Range<u64>> = Vec::new();
        for gap in self.disk.gaps(item, span) {
            for block in item.blocks(gap, self.block_size) {
                if ram_counts && self.ram.get(item, block.start).is_some() {
                    continue;
                }
                match runs.last_mut() {
                    Some(run) if run.end >= block.start => run.end = block.end,
                    _ => runs.push(block),
                }
            }
        }
        runs
    }

    /// Offers adjacent `units` of whole blocks, from `offset` on. Returns whether all will stay: on disk, or in RAM
    /// where there is no disk tier. `Demand` blocks can be read once this returns, whatever it returns.
    /// They arrive with the rest of `request`.
    pub async fn insert(
        &self,
        item: &Item,
        mut offset: u64,
        units: &[Offered],
        request: Range<u64>,
        fill: Fill,
    ) -> bool {
        let Some(blocks) = self.cut(item, offset, units) else { return false };
        let mut stays = true;
        for run in blocks.chunks((RUN_BYTES / self.block_size).max(1) as usize) {
            let is_stored = self.disk.put(*item, offset, run, request.clone(), fill).await;
            for Offered { bytes: block, .. } in run {
                if is_stored {
                    self.ram.remove(item, std::iter::once(offset));
                } else {
                    // A slice that stays in RAM would keep its whole unit alive, unseen by the budget.
                    let own = if blocks.len() > units.len() { buffer::copy(&[block]) } else { block.clone() };
                    stays &= self.keep_in_ram(item, offset, own, fill);
                }
                offset += block.len() as u64;
            }
        }
        stays
    }

    /// `None` if a unit doesn't start and end where a block does.
    fn cut(&self, item: &Item, mut offset: u64, units: &[Offered]) -> Option<Vec<Offered>> {
        let mut blocks = Vec::with_capacity(units.len());
        for unit in units {
            let (first, last) = (offset, offset + unit.bytes.len() as u64);
            while offset < last {
                let Range { start, end } = self.block_at(item, offset);
                (start == offset && (start + 1..=last).contains(&end)).then_some(())?;
                blocks.push(unit.slice((start - first) as usize..(end - first) as usize));
                offset = end;
            }
        }
        Some(blocks)
    }

    /// Takes a block that the disk didn't, and returns whether it will stay.
    fn keep_in_ram(&self, item: &Item, offset: u64, bytes: Bytes, fill: Fill) -> bool {
        let only_tier = self.disk.is_absent();
        let wanted = match fill {
            Fill::Demand | Fill::Parked => true,
            Fill::Speculative => only_tier && self.ram.bytes() + bytes.len() as u64 <= self.ram.limit_bytes,
            Fill::Requested | Fill::Pinned => only_tier,
        };
        if wanted {
            self.ram.insert(item, offset, bytes);
        }
        wanted && only_tier
    }

    /// Blocking. Takes a finished file that nothing writes any more: by rename, else by copy. `path` is
    /// gone if this returns true, and untouched otherwise.
    pub fn adopt(&self, item: &Item, path: &Path) -> bool {
        if !item.is_small() {
            return self.disk.adopt(item, path);
        }
        std::fs::read(path).is_ok_and(|bytes| self.insert_small(item, bytes.into()))
            && std::fs::remove_file(path).is_ok()
    }

    /// Blocking. Offers a whole small object as `Fill::Requested`.
    pub fn insert_small(&self, item: &Item, bytes: Bytes) -> bool {
        item.is_small()
            && bytes.len() as u64 == item.size
            && (self.disk.put_written(item, &bytes) || self.keep_in_ram(item, 0, bytes, Fill::Requested))
    }

    /// Blocking. Moves a whole cached object to the name that a server-side copy gave it, if it can.
    pub fn rekey(&self, from: &Item, to: &Item) {
        if from.size != to.size || from.key == to.key {
            return;
        }
        if !from.is_small() {
            self.disk.rekey_large(from, to);
        } else if let Some(bytes) = self.read(from, 0, from.size as usize, Bytes::copy_from_slice) {
            self.insert_small(to, bytes);
            self.discard(from);
        }
    }

    /// Blocking. A read-only file with exactly the object's bytes, fit to be a passthrough backing file.
    pub fn whole_file(&self, item: &Item) -> Option<File> {
        self.disk.whole_file(item)
    }

    /// Blocking. Records that the cached blocks in `range` match the SHA-256: `item.strict()` then sees them.
    pub fn mark_verified(&self, item: &Item, range: Range<u64>) {
        let range = range.start..range.end.min(item.size);
        let covered = |block: &Range<u64>| range.start <= block.start && block.end <= range.end;
        for block in item.blocks(range.clone(), self.block_size).filter(covered) {
            self.ram.mark_verified(item, block.start);
        }
        self.disk.mark_verified(item, range);
    }

    /// Blocking. Pins or unpins what is on disk of the object, across mounts. False if nothing is.
    pub fn set_pinned(&self, item: &Item, pinned: bool) -> bool {
        item.size == 0 || self.disk.set_pinned(item, pinned)
    }

    /// Blocking.
    pub fn is_pinned(&self, item: &Item) -> bool {
        self.disk.is_pinned(item)
    }

    /// Also covers bytes that arrive later. Meant for thousands of objects, not millions.
    pub fn hold(self: &Arc<Self>, item: &Item) -> Hold {
        self.disk.hold(item);
        Hold { cache: self.clone(), item: *item }
    }

    /// Blocking. Drops the object unless it is pinned or held, and returns how many of its bytes were cached.
    pub fn evict(&self, item: &Item) -> u64 {
        self.drop_from_ram(item).max(self.disk.remove(item, false))
    }

    /// Blocking. Drops the object even if pinned or held: its bytes are wrong.
    pub fn discard(&self, item: &Item) {
        self.drop_from_ram(item);
        self.disk.remove(item, true);
    }

    fn drop_from_ram(&self, item: &Item) -> u64 {
        self.ram.remove(item, item.blocks(0..item.size, self.block_size).map(|block| block.start))
    }

    /// How many bytes can stay resident beside those that are pinned. Compare with summed `footprint`s.
    pub fn room(&self) -> u64 {
        if self.disk.is_absent() { self.ram.limit_bytes / 16 * 15 } else { self.disk.room() }
    }

    /// HOT. What the drives' `room` was a moment ago.
    pub fn recent_room(&self) -> u64 {
        self.disk.recent_room()
    }

    /// What an object of this size takes up in the cache.
    pub fn footprint(size: u64) -> u64 {
        disk::footprint(size)
    }

    /// Blocking. Evicts about `bytes` from the file system that holds `dir`, and returns what was freed.
    pub fn give_way(&self, dir: &Path, bytes: u64) -> u64 {
        self.disk.give_way(dir, bytes)
    }

    /// Waits for budget for a fetch. Keep the permit until `insert` has returned.
    pub async fn reserve(&self, bytes: u64) -> Permit {
        self.budget.reserve(bytes).await
    }

    /// The same for a fetch that nobody waits for, which never takes the last quarter.
    pub async fn reserve_spare(&self, bytes: u64) -> Permit {
        self.budget.reserve_spare(bytes).await
    }

    /// HOT. The same, if it is free.
    pub fn try_reserve(&self, bytes: u64) -> Option<Permit> {
        self.budget.try_reserve(bytes)
    }

    /// HOT. The same, if half of what such fetches may take would still be free.
    pub fn try_reserve_surplus(&self, bytes: u64) -> Option<Permit> {
        self.budget.try_reserve_surplus(bytes)
    }

    /// The whole budget for fetches in flight. The RAM tier is as large.
    pub fn fetch_budget(&self) -> u64 {
        self.budget.bytes()
    }

    pub fn shared(&self) -> Option<Arc<SharedTier>> {
        self.shared.clone()
    }

    pub fn status(&self) -> CacheStatus {
        let drives = self.disk.status();
        CacheStatus {
            ram_bytes: self.ram.bytes(),
            ram_limit_bytes: self.ram.limit_bytes,
            disk_bytes: drives.iter().map(|drive| drive.bytes).sum(),
            disk_limit_bytes: drives.iter().map(|drive| drive.limit_bytes).sum(),
            pinned_bytes: drives.iter().map(|drive| drive.pinned_bytes).sum(),
            drives,
            shared: self.shared.as_ref().map(|tier| tier.status()),
        }
    }

    /// Waits briefly for writes in flight, and saves what eviction has learnt.
    pub async fn close(self: &Arc<Self>) {
        self.disk.close().await;
        if let Some(tier) = &self.shared {
            tier.close().await;
        }
    }
}
