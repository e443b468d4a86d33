//! The disk tier: any number of drives, each a cache of its own with a share of the limit.
//!
//! - Every byte that the daemon serves is checked against its checksum first, so nothing is ever
//!   synced, and no file is trusted or mapped.
//! - Readers take no lock between processes. Whatever allocates or frees space holds the ledger's.
//! - Data files are only added to or unlinked: the kernel may have them mapped for passthrough.
//! - Lock order: object, evictor, ledger.

mod adopt;
mod drive;
mod evictor;
mod handles;
mod health;
mod layout;
mod ledger;
mod map;
mod marks;
mod object;
mod segment;
mod survey;
mod table;
mod usage;
mod volume;
mod whole;

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

pub use layout::FORMAT;

use super::buffer::Buffer;
use super::policy::Claim;
use super::{CacheError, DriveStatus, Fill, Group, Item, SMALL_MAX, figures};
use crate::config::Options;
use drive::Drive;
use volume::Volume;

/// How long a reader's block may wait for a drive before the drive counts as slow.
const DEMAND_PATIENCE: Duration = Duration::from_secs(3);
const PREFETCH_PATIENCE: Duration = Duration::from_secs(60);
const CLOSE_PATIENCE: Duration = Duration::from_secs(5);

/// A buffer, and where in it the bytes asked for are.
pub type Found = (Buffer, Range<usize>);

pub fn footprint(size: u64) -> u64 {
    match size {
        0 => 0,
        1..=SMALL_MAX => segment::record_bytes(size) + table::BYTES_PER_OBJECT,
        _ => size.next_multiple_of(layout::PAGE) + map::file_bytes(size).next_multiple_of(layout::PAGE),
    }
}

pub struct Disk {
    drives: Arc<[Arc<Drive>]>,
}

impl Disk {
    pub fn open(options: &Options) -> Result<Self, CacheError> {
        let drives: Arc<[_]> = Drive::open_all(options)?.into();
        drive::publish_figures(&drives);
        for index in 0..drives.len() {
            drive::start_upkeep(&drives, index);
        }
        Ok(Self { drives })
    }

    /// True for `cache_dir=none`.
    pub fn is_absent(&self) -> bool {
        self.drives.is_empty()
    }

    fn volumes(&self) -> impl Iterator<Item = Arc<Volume>> {
        self.drives.iter().filter_map(|drive| drive.volume())
    }

    /// The volume that has, or should get, the object.
    fn home(&self, item: &Item) -> Option<Arc<Volume>> {
        home(&self.drives, item)
    }

    pub fn attach(&self, group: Group) {
        self.drives.iter().for_each(|drive| drive.attach(group));
    }

    pub fn hold(&self, item: &Item) {
        self.drives.iter().for_each(|drive| drive.hold(item));
    }

    pub fn release(&self, item: &Item) {
        self.drives.iter().for_each(|drive| drive.release(item));
    }

    pub fn read(&self, item: &Item, range: Range<u64>) -> Option<Found> {
        let volume = self.home(item)?;
        let found =
            if item.is_small() { volume.read_small(item, range) } else { volume.read_large(item, range) };
        volume.health.read_outcome(found)?
    }

    /// The parts of `range` that can't be read from disk.
    pub fn gaps(&self, item: &Item, range: Range<u64>) -> Vec<Range<u64>> {
        let known = self.home(item).and_then(|volume| {
            let gaps = if item.is_small() {
                volume.has_small(item).map(|has| Vec::from_iter((!has).then(|| range.clone())))
            } else {
                volume.gaps_of_large(item, range.clone())
            };
            volume.health.read_outcome(gaps)
        });
        known.unwrap_or_else(|| vec![range])
    }

    pub fn touch(&self, item: &Item) {
        if let Some(volume) = self.home(item)
            && let Some(unit) = volume.unit_of(item)
        {
            volume.usage.touch(unit);
        }
    }

    pub fn whole_file(&self, item: &Item) -> Option<File> {
        self.home(item).filter(|_| !item.is_small())?.whole_file(item)
    }

    /// Says for each block whether it is now on disk.
    pub async fn put(&self, blocks: &[(Item, u64, Bytes)], fill: Fill) -> Vec<bool> {
        let Some(queue) = blocks.first().and_then(|(item, ..)| by_preference(&self.drives, item).next())
        else {
            return vec![false; blocks.len()];
        };
        let (claim, patience) = match fill {
            Fill::Demand => (Claim::Demand, DEMAND_PATIENCE),
            Fill::Speculative => (Claim::Speculative, PREFETCH_PATIENCE),
            Fill::Requested | Fill::Pinned => (Claim::Forced, PREFETCH_PATIENCE),
        };
        let (drives, owned) = (self.drives.clone(), blocks.to_vec());
        let write = move || {
            let put = |(item, offset, bytes): &(Item, u64, Bytes)| {
                home(&drives, item)
                    .is_some_and(|volume| volume.put(item, *offset, bytes, claim, fill == Fill::Pinned))
            };
            owned.iter().map(put).collect()
        };
        let stored = queue.queue_write(fill == Fill::Demand, patience, write).await;
        let stored: Vec<bool> = stored.unwrap_or_else(|| vec![false; blocks.len()]);
        figures::REFUSED.add(stored.iter().filter(|stored| !**stored).count() as u64);
        stored
    }

    pub fn put_written(&self, item: &Item, bytes: &[u8]) -> bool {
        self.home(item).is_some_and(|volume| volume.put(item, 0, bytes, Claim::Written(item.group), false))
    }

    pub fn adopt(&self, item: &Item, path: &Path) -> bool {
        self.home(item).is_some_and(|volume| volume.adopt(item, path))
    }

    pub fn rekey_large(&self, from: &Item, to: &Item) {
        if let Some(volume) = self.home(from) {
            volume.attempt(|| volume.rekey(from, to));
        }
    }

    pub fn is_pinned(&self, item: &Item) -> bool {
        let facts = self.home(item).and_then(|volume| volume.inspect(volume.unit_of(item)?));
        facts.is_some_and(|facts| facts.pinned)
    }

    pub fn mark_verified(&self, item: &Item, range: Range<u64>) {
        let Some(volume) = self.home(item) else { return };
        if !item.is_small() {
            volume.attempt(|| volume.mark_large(&item.strict(), range));
        } else if range == (0..item.size) {
            volume.attempt(|| volume.mark_small(&item.strict()));
        }
    }

    pub fn set_pinned(&self, item: &Item, pinned: bool) -> bool {
        let Some(volume) = self.home(item) else { return false };
        let change =
            || if item.is_small() { volume.pin_small(item, pinned) } else { volume.pin_large(item, pinned) };
        volume.attempt(change).unwrap_or(false)
    }

    pub fn remove(&self, item: &Item, even_if_kept: bool) -> u64 {
        let remove = |volume: Arc<Volume>| {
            volume.attempt(|| match item.is_small() {
                true => volume.remove_small(item, even_if_kept),
                false => volume.remove_large(item, even_if_kept),
            })
        };
        self.volumes().filter_map(remove).sum()
    }

    pub fn room(&self) -> u64 {
        self.volumes().filter_map(|volume| volume.space().ok()).map(|space| space.room()).sum()
    }

    pub fn has_space_for(&self, item: &Item, bytes: u64) -> bool {
        self.home(item).is_some_and(|volume| volume.has_space_for(bytes))
    }

    pub fn give_way(&self, dir: &Path, bytes: u64) -> u64 {
        let beside = self.volumes().filter(|volume| volume.layout.shares_file_system_with(dir));
        beside.fold(0, |freed, volume| freed + volume.shrink_by(bytes.saturating_sub(freed)))
    }

    pub fn status(&self) -> Vec<DriveStatus> {
        drive::publish_figures(&self.drives);
        self.drives.iter().map(|drive| drive.status()).collect()
    }

    pub async fn close(&self) {
        let closing = self.drives.iter().map(|drive| tokio::time::timeout(CLOSE_PATIENCE, drive.close()));
        futures_util::future::join_all(closing).await;
    }
}

/// Rendezvous hashing: the order of `cache_dir`s doesn't matter, and a new drive moves only its share.
fn by_preference<'a>(
    drives: &'a [Arc<Drive>],
    item: &Item,
) -> impl Iterator<Item = &'a Arc<Drive>> + use<'a> {
    let mut order: Vec<_> = drives.iter().collect();
    order.sort_by_key(|drive| ((item.key.0 >> 64) as u64 ^ drive.seed).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    order.into_iter()
}

/// A small object belongs to its preferred drive. Large ones are too few to even out by hash alone,
/// so one stays where it is, or else goes to the first drive with room for all of it.
fn home(drives: &[Arc<Drive>], item: &Item) -> Option<Arc<Volume>> {
    if item.is_small() || drives.len() == 1 {
        return by_preference(drives, item).next()?.volume();
    }
    let volumes: Vec<_> = by_preference(drives, item).filter_map(|drive| drive.volume()).collect();
    let fits = |volume: &&Arc<Volume>| volume.has_space_for(footprint(item.size));
    let found = volumes.iter().find(|volume| volume.unit_of(item).is_some());
    found.or_else(|| volumes.iter().find(fits)).or(volumes.first()).cloned()
}
