//! The disk tier: any number of drives, each a cache of its own with a share of the limit.
//!
//! - Every byte that the daemon serves is checked against its checksum first, so nothing is ever
//!   synced, and no file is trusted or mapped.
//! - Readers take no lock between processes. Whatever allocates or frees space holds the ledger's.
//! - Data files are only added to or unlinked: the kernel may have them mapped for passthrough.
//! - Only a drive's own threads wait for it: see `waiting`.
//! - Lock order: object, evictor, ledger.

mod adopt;
mod appends;
mod dir;
mod direct;
mod drive;
mod evictor;
mod filling;
mod handles;
mod health;
mod layout;
mod ledger;
mod map;
mod marks;
mod object;
mod queue;
mod segment;
mod sources;
mod survey;
mod table;
mod usage;
mod volume;
mod waiting;
mod whole;

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use layout::FORMAT;
pub use sources::Cleared;
pub use waiting::{at_once, without_waiting};

use super::checksum::{GRAIN, Offered, Sum};
use super::policy::Claim;
use super::{CacheError, DriveStatus, Fill, Group, Item, SMALL_MAX, figures};
use crate::buffer::Buffer;
use crate::config::Options;
use appends::Append;
use drive::{Drive, Patience};
use volume::Volume;

const CLOSE_PATIENCE: Duration = Duration::from_secs(5);

/// A buffer, and where in it the bytes asked for are.
pub type Found = (Buffer, Range<usize>);

/// Adjacent blocks of a large object that are to be stored.
pub struct Run<'a> {
    item: &'a Item,
    offset: u64,
    blocks: Vec<&'a [u8]>,
    sums: Vec<Sum>,
    /// They arrive with the rest of this range.
    request: Range<u64>,
    /// Nobody is about to read them back.
    skips_page_cache: bool,
}

impl<'a> Run<'a> {
    fn alone(item: &'a Item, offset: u64, bytes: &'a [u8]) -> Self {
        let request = offset..offset + bytes.len() as u64;
        let sums = Sum::over(item.key, offset / GRAIN, bytes).collect();
        Self { item, offset, blocks: vec![bytes], sums, request, skips_page_cache: false }
    }

    fn of(item: &'a Item, offset: u64, blocks: &'a [Offered], request: Range<u64>, fill: Fill) -> Self {
        let mut sums = Vec::new();
        blocks.iter().for_each(|block| sums.extend(block.sums(item.key, offset / GRAIN + sums.len() as u64)));
        let blocks = blocks.iter().map(|block| &block.bytes[..]).collect();
        Self { item, offset, blocks, sums, request, skips_page_cache: fill == Fill::Parked }
    }

    fn bytes(&self) -> u64 {
        self.blocks.iter().map(|block| block.len() as u64).sum()
    }

    /// Each block, after its offset.
    fn placed(&self) -> impl Iterator<Item = (u64, &[u8])> {
        self.blocks.iter().scan(self.offset, |next, block| {
            Some((std::mem::replace(next, *next + block.len() as u64), *block))
        })
    }
}

pub fn footprint(size: u64) -> u64 {
    match size {
        0 => 0,
        1..=SMALL_MAX => segment::record_bytes(size) + table::BYTES_PER_OBJECT,
        _ => size.next_multiple_of(layout::PAGE) + map::file_bytes(size).next_multiple_of(layout::PAGE),
    }
}

/// Fails where a mount would, for the directory's owner or format.
pub fn check_dir(dir: &Path) -> Result<(), CacheError> {
    layout::Layout::new(dir).check().map(drop)
}

/// Those of the `cache_dir`s that hold a cache.
pub fn visit(options: &Options) -> Result<Vec<sources::Visit>, CacheError> {
    let open = |dir: &PathBuf| sources::Visit::open(dir, drive::share_of(options, &layout::Layout::new(dir)));
    drive::distinct_dirs(options).into_iter().filter_map(|dir| open(dir).transpose()).collect()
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

    pub fn set_limits(&self, options: &Options) {
        self.drives.iter().for_each(|drive| drive.set_limits(options));
    }

    /// True for `cache_dir=none`.
    pub fn is_absent(&self) -> bool {
        self.drives.is_empty()
    }

    fn volumes(&self) -> impl Iterator<Item = Arc<Volume>> {
        self.drives.iter().filter_map(|drive| drive.volume())
    }

    /// The volume that has, or should get, the object, and its name there.
    fn home(&self, item: &Item) -> Option<(Arc<Volume>, Item)> {
        place(&self.drives, item)
    }

    pub fn attach(&self, group: Group, source: &str) {
        self.drives.iter().for_each(|drive| drive.attach(group, source));
    }

    pub fn hold(&self, item: &Item) {
        self.drives.iter().for_each(|drive| drive.hold(item));
    }

    pub fn release(&self, item: &Item) {
        self.drives.iter().for_each(|drive| drive.release(item));
    }

    pub fn read(&self, item: &Item, range: Range<u64>) -> Option<Found> {
        let read = |(volume, ref item): (Arc<Volume>, Item)| {
            let found = if item.is_small() {
                volume.segments.read(item, range.clone())
            } else {
                volume.objects.read(item, range.clone())
            };
            volume.dir.health.read_outcome(found)?
        };
        // A small object that was checked is the same under either name, so the likelier one is tried first.
        if item.is_small() && item.proof().is_some() {
            let mut names = std::iter::once(*item).chain(item.as_object());
            return names.find_map(|item| read((home(&self.drives, &item)?, item)));
        }
        read(self.home(item)?)
    }

    /// The parts of `range` that can't be read from disk.
    pub fn gaps(&self, item: &Item, range: Range<u64>) -> Vec<Range<u64>> {
        let known = self.home(item).and_then(|(volume, ref item)| {
            let gaps = if item.is_small() {
                volume.segments.has(item).map(|has| Vec::from_iter((!has).then(|| range.clone())))
            } else {
                volume.objects.gaps(item, range.clone())
            };
            volume.dir.health.read_outcome(gaps)
        });
        known.unwrap_or_else(|| vec![range])
    }

    pub fn touch(&self, item: &Item) {
        if let Some((volume, ref item)) = self.home(item)
            && let Some(unit) = volume.unit_of(item)
        {
            volume.dir.usage.touch(unit);
        }
    }

    pub fn whole_file(&self, item: &Item) -> Option<File> {
        self.home(item).filter(|_| !item.is_small()).and_then(|(volume, item)| volume.whole_file(&item))
    }

    /// Runs `read` here if it needs no drive, and otherwise in the queue of the object's. `None` if that is stuck.
    pub async fn ask<T: Send + 'static>(
        &self,
        item: &Item,
        read: impl Fn() -> T + Send + 'static,
    ) -> Option<T> {
        match at_once(&read) {
            Some(answer) => Some(answer),
            None => self.queue_for(item)?.read(read).await,
        }
    }

    /// Runs `change` in the queue of the object's drive, and waits for it as long as a reader would.
    pub async fn change(&self, item: &Item, change: impl FnOnce() + Send + 'static) {
        match self.queue_for(item) {
            Some(drive) => _ = drive.write(Patience::OfReader, change).await,
            None => change(),
        }
    }

    /// The drive that has the object, as far as that can be told at once.
    fn queue_for(&self, item: &Item) -> Option<&Arc<Drive>> {
        let is_in_doubt = self.drives.len() > 1 && !item.is_small();
        let home = is_in_doubt.then(|| at_once(|| self.home(item))).flatten().flatten();
        let is_home = |drive: &&Arc<Drive>| {
            home.as_ref().is_some_and(|(it, _)| Arc::ptr_eq(&it.dir.health, &drive.health))
        };
        self.drives.iter().find(is_home).or_else(|| preferred(&self.drives, item))
    }

    /// Returns whether the adjacent `blocks` are now on disk. They arrive with the rest of `request`.
    pub async fn put(
        &self,
        item: Item,
        offset: u64,
        blocks: &[Offered],
        request: Range<u64>,
        fill: Fill,
    ) -> bool {
        let Some(drive) = self.queue_for(&item) else { return false };
        let (claim, patience) = match fill {
            Fill::Demand | Fill::Parked => (Claim::Demand, Patience::OfReader),
            Fill::Speculative => (Claim::Speculative, Patience::OfPrefetch),
            Fill::Requested | Fill::Pinned => (Claim::Forced, Patience::OfPrefetch),
        };
        let pinned = fill == Fill::Pinned;
        let is_stored = match blocks {
            [Offered { bytes, .. }] if item.is_small() => {
                drive.append(patience, Append { item, bytes: bytes.clone(), claim, pinned }).await
            }
            _ => {
                let (drives, blocks) = (self.drives.clone(), blocks.to_vec());
                let write = move || {
                    let Some((volume, ref item)) = place(&drives, &item) else { return false };
                    volume.put_run(&Run::of(item, offset, &blocks, request, fill), claim, pinned)
                };
                drive.write(patience, write).await == Some(true)
            }
        };
        figures::REFUSED.add(if is_stored { 0 } else { blocks.len() as u64 });
        is_stored
    }

    /// Has `hook` called before each write of a large object's data.
    #[cfg(test)]
    pub fn before_write(&self, hook: impl Fn() + Send + Sync + 'static) {
        _ = self.drives[0].health.before_write.set(Box::new(hook));
    }

    pub fn put_written(&self, item: &Item, bytes: &[u8]) -> bool {
        self.home(item).is_some_and(|(volume, ref item)| {
            bytes.is_empty() || volume.put_small(item, bytes, Claim::Written(item.group), false)
        })
    }

    pub fn adopt(&self, item: &Item, path: &Path) -> bool {
        self.home(item).is_some_and(|(volume, item)| volume.adopt(&item, path))
    }

    pub fn rekey_large(&self, from: &Item, to: &Item) {
        if let Some((volume, ref from)) = self.home(from) {
            volume.dir.attempt(|| volume.rekey(from, to));
        }
    }

    pub fn is_pinned(&self, item: &Item) -> bool {
        let facts = self.home(item).and_then(|(volume, item)| volume.dir.inspect(volume.unit_of(&item)?));
        facts.is_some_and(|facts| facts.pinned)
    }

    pub fn mark_verified(&self, item: &Item, range: Range<u64>) {
        let Some((volume, ref item)) = self.home(item) else { return };
        if !item.is_small() {
            volume.dir.attempt(|| volume.objects.mark(&item.strict(), range));
        } else if range == (0..item.size) {
            volume.dir.attempt(|| volume.segments.mark(&item.strict()));
        }
    }

    pub fn set_pinned(&self, item: &Item, pinned: bool) -> bool {
        let Some((volume, ref item)) = self.home(item) else { return false };
        volume.dir.attempt(|| volume.pin(item, pinned)).unwrap_or(false)
    }

    pub fn remove(&self, item: &Item, even_if_kept: bool) -> u64 {
        let remove = |volume: Arc<Volume>| {
            volume.dir.attempt(|| match item.is_small() {
                true => volume.segments.remove(item, even_if_kept),
                false => volume.objects.remove(item, even_if_kept),
            })
        };
        let removed: u64 = self.volumes().filter_map(remove).sum();
        removed.max(item.as_object().map_or(0, |item| self.remove(&item, even_if_kept)))
    }

    pub fn room(&self) -> u64 {
        self.volumes().map(|volume| volume.dir.known_space().room()).sum()
    }

    pub fn recent_room(&self) -> u64 {
        self.volumes().map(|volume| volume.dir.last_space().room()).sum()
    }

    pub fn has_space_for(&self, item: &Item, bytes: u64) -> bool {
        self.home(item).is_some_and(|(volume, _)| volume.dir.has_space_for(bytes))
    }

    pub fn give_way(&self, dir: &Path, bytes: u64) -> u64 {
        let beside = self.volumes().filter(|volume| volume.dir.layout.shares_file_system_with(dir));
        beside.fold(0, |freed, volume| freed + volume.evictor.shrink_by(bytes.saturating_sub(freed)))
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
fn rank(drive: &Drive, item: &Item) -> u64 {
    ((item.key.0 >> 64) as u64 ^ drive.seed).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn preferred<'a>(drives: &'a [Arc<Drive>], item: &Item) -> Option<&'a Arc<Drive>> {
    drives.iter().min_by_key(|drive| rank(drive, item))
}

/// Looks under the object's own name before the name by hash. Uploads, reads from before a `seal`, and older releases
/// all cache under the former.
fn place(drives: &[Arc<Drive>], item: &Item) -> Option<(Arc<Volume>, Item)> {
    let placed = |item: Item| Some((home(drives, &item)?, item));
    let as_object = item.as_object().and_then(placed).filter(|(volume, item)| volume.unit_of(item).is_some());
    as_object.or_else(|| placed(*item))
}

/// A small object goes to its preferred drive. Large ones are too few for hashing to spread them evenly, so each
/// stays where it is, or else goes to the first drive with room for all of it.
fn home(drives: &[Arc<Drive>], item: &Item) -> Option<Arc<Volume>> {
    if item.is_small() || drives.len() == 1 {
        return preferred(drives, item)?.volume();
    }
    let mut order: Vec<_> = drives.iter().collect();
    order.sort_by_key(|drive| rank(drive, item));
    let volumes: Vec<_> = order.into_iter().filter_map(|drive| drive.volume()).collect();
    let fits = |volume: &&Arc<Volume>| volume.dir.has_space_for(footprint(item.size));
    let found = volumes.iter().find(|volume| volume.unit_of(item).is_some());
    found.or_else(|| volumes.iter().find(fits)).or(volumes.first()).cloned()
}
