//! One `cache_dir` while it is open: its files, and the space that it may use.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::sync::Arc;

use nix::sys::statvfs::fstatvfs;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::appends::Append;
use super::evictor::Evictor;
use super::handles::Handles;
use super::health::Health;
use super::layout::{self, Header, Layout, Unit, allocated, is_unlinked};
use super::ledger::{Ledger, Totals};
use super::marks::Marks;
use super::object::Object;
use super::segment::Segment;
use super::table::Table;
use super::usage::Usage;
use super::{Block, waiting};
use crate::cache::checksum::{seal, unseal};
use crate::cache::item::Key;
use crate::cache::policy::{Claim, Ghosts, Policy, Stamp};
use crate::cache::{CacheError, Group, Item};
use crate::config::Amount;

/// Room made for one writer can be taken by another.
const ATTEMPTS: usize = 16;

/// One drive's share of the options.
#[derive(Clone, Copy)]
pub struct Limits {
    pub size: Amount,
    pub high: f64,
    pub low: f64,
    pub descriptors: usize,
    pub page_cache_bytes: u64,
}

/// The limits in force at one moment, all as bytes that the cache may hold.
#[derive(Clone, Copy, Default)]
pub struct Space {
    pub used: u64,
    pub pinned: u64,
    pub limit: u64,
    /// The lower of the cache's own watermark and the drive's.
    pub high: u64,
    pub low: u64,
    /// Above this the cache shrinks even though nothing is being added.
    pub tolerated: u64,
}

impl Space {
    pub fn fits(&self, bytes: u64) -> bool {
        self.used + bytes <= self.high
    }

    /// Small enough to evict in fine steps, and large enough to keep files few.
    pub fn segment_bytes(&self) -> u64 {
        (self.limit / 64).clamp(64 << 10, 64 << 20)
    }

    /// Leaves a margin for fixed files, and for segments, which can't be evicted in part.
    pub fn room(&self) -> u64 {
        self.high.saturating_sub(self.pinned + 3 * self.segment_bytes())
    }
}

/// The cache held `used` bytes, and must shrink by `bytes`.
pub struct Shortage {
    pub used: u64,
    pub bytes: u64,
}

/// Why something was not written.
pub enum Refusal {
    Full(Shortage),
    /// The object was removed meanwhile; the next attempt makes it anew.
    Evicted,
    Failed(io::Error),
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}

pub struct Volume {
    pub layout: Layout,
    limits: Limits,
    /// As last worked out.
    known_space: Mutex<Space>,
    pub health: Arc<Health>,
    pub ledger: Ledger,
    pub marks: Marks,
    pub usage: Usage,
    pub policy: Mutex<Policy>,
    pub evictor: Mutex<Evictor>,
    pub tables: Handles<(), Table>,
    pub segments: Handles<u32, Segment>,
    pub objects: Handles<Key, Object>,
    /// The segment being filled, by group and by whether it is pinned.
    pub appending: Mutex<FxHashMap<(Group, bool), u32>>,
    /// Whole files that wait for their check, the one in progress first.
    pub checks: Mutex<VecDeque<Item>>,
}

impl Volume {
    pub fn open(layout: &Layout, limits: Limits, health: Arc<Health>) -> Result<Self, CacheError> {
        layout.prepare()?;
        let unusable = |cause| CacheError::Unusable { dir: layout.dir.clone(), cause };
        let ledger = layout::private().create(true).open(layout.file("ledger")).map_err(unusable)?;
        let volume = Self {
            layout: layout.clone(),
            limits,
            known_space: Mutex::default(),
            health,
            marks: Marks::new(ledger.try_clone().map_err(unusable)?),
            ledger: Ledger::new(ledger),
            usage: Usage::new(limits.page_cache_bytes),
            policy: Mutex::new(Policy::new(Ghosts::new(0))),
            evictor: Mutex::default(),
            tables: Handles::new(1),
            segments: Handles::new(limits.descriptors / 2),
            objects: Handles::new(limits.descriptors / 4),
            appending: Mutex::default(),
            checks: Mutex::default(),
        };
        let mut ghosts = Ghosts::new(volume.space().map_err(unusable)?.limit);
        ghosts.load(unseal(&fs::read(layout.file("ghosts")).unwrap_or_default()).unwrap_or_default());
        volume.policy.lock().ghosts = ghosts;
        Ok(volume)
    }

    /// False once the directory has been cleared from outside.
    pub fn is_in_place(&self) -> bool {
        !is_unlinked(&self.ledger.file)
            && [self.layout.file("format"), self.layout.segments(), self.layout.objects()]
                .iter()
                .all(|path| path.exists())
    }

    /// Takes no lock.
    pub fn space(&self) -> io::Result<Space> {
        let totals = self.ledger.glance().or_else(|| self.ledger.glance());
        let space =
            self.space_at(&totals.filter(|totals| !Ledger::is_unknown(totals)).unwrap_or_default(), 0)?;
        if !waiting::has_declined() {
            *self.known_space.lock() = space;
        }
        Ok(space)
    }

    /// For reports and estimates: never waits. Upkeep keeps it current where the drive would have to be asked.
    pub fn known_space(&self) -> Space {
        waiting::at_once(|| self.space().ok()).flatten().unwrap_or_else(|| self.last_space())
    }

    /// HOT. At most a moment old.
    pub fn last_space(&self) -> Space {
        *self.known_space.lock()
    }

    /// An estimate: only `admit` holds the lock.
    pub fn has_space_for(&self, bytes: u64) -> bool {
        self.known_space().fits(bytes)
    }

    /// `resident_bytes` are already on the drive, and about to become the cache's.
    fn space_at(&self, totals: &Totals, resident_bytes: u64) -> io::Result<Space> {
        let drive = fstatvfs(&self.ledger.file)?;
        let bytes = |blocks: u64| blocks.saturating_mul(drive.fragment_size() as u64);
        let (free, taken) =
            (bytes(drive.blocks_available()), bytes(drive.blocks().saturating_sub(drive.blocks_free())));
        let (used, pinned) = (totals.used(), totals.pinned);
        let others = taken.saturating_sub(used + resident_bytes);
        let limit = self.limits.size.of(free + used);
        let share = |fraction, of| Amount::Fraction(fraction).of(of);
        let on_drive = |fraction| share(fraction, free + taken).saturating_sub(others);
        let mark = |fraction| share(fraction, limit).min(on_drive(fraction));
        let tolerated = limit.min(on_drive(self.limits.high + 0.01));
        Ok(Space { used, pinned, limit, high: mark(self.limits.high), low: mark(self.limits.low), tolerated })
    }

    /// Checks, under the ledger's lock, that `bytes` more may be allocated.
    pub fn admit(&self, totals: &Totals, bytes: u64) -> Result<Space, Refusal> {
        Self::require(self.space_at(totals, 0)?, totals, bytes)
    }

    /// The same for bytes that only need renaming.
    pub fn admit_resident(&self, totals: &Totals, bytes: u64) -> Result<Space, Refusal> {
        Self::require(self.space_at(totals, bytes)?, totals, bytes)
    }

    fn require(space: Space, totals: &Totals, bytes: u64) -> Result<Space, Refusal> {
        if space.fits(bytes) && !Ledger::is_unknown(totals) {
            Ok(space)
        } else {
            Err(Refusal::Full(Shortage {
                used: space.used,
                bytes: (space.used + bytes).saturating_sub(space.high),
            }))
        }
    }

    /// Runs `write`, evicting what `claim` allows whenever it finds the cache full. `spare` is not evicted.
    pub fn with_room(
        &self,
        claim: Claim,
        spare: Option<Unit>,
        mut write: impl FnMut() -> Result<(), Refusal>,
    ) -> bool {
        let mut repaired = false;
        for _ in 0..ATTEMPTS {
            match write() {
                Ok(()) => return true,
                Err(Refusal::Evicted) => {}
                Err(Refusal::Full(shortage)) => {
                    if self.attempt(|| self.make_room(claim, shortage, spare)) != Some(true) {
                        return false;
                    }
                }
                // Someone cleared the directory. Upkeep would notice too, but this block would be lost.
                Err(Refusal::Failed(error)) if error.kind() == io::ErrorKind::NotFound && !repaired => {
                    repaired = true;
                    if is_unlinked(&self.ledger.file) || self.layout.prepare().is_err() {
                        return false;
                    }
                }
                Err(Refusal::Failed(error)) => {
                    self.health.failed(&error);
                    return false;
                }
            }
        }
        false
    }

    pub fn put(&self, block: &Block, claim: Claim, pinned: bool) -> bool {
        let Block { item, bytes, .. } = block;
        if bytes.is_empty() {
            return true;
        }
        self.note_miss(item, block.offset, bytes, claim);
        if item.is_small() {
            return self.with_room(claim, None, || self.put_small(item, bytes, pinned));
        }
        // On demand an object may displace itself: the part in use may have moved within it.
        let spare = (claim != Claim::Demand).then_some(Unit::Object(item.key));
        self.with_room(claim, spare, || self.put_large(block, pinned))
    }

    /// Says of each whether it was stored.
    pub fn put_all(&self, appends: &[Append]) -> Vec<bool> {
        let mut stored = Vec::with_capacity(appends.len());
        while stored.len() < appends.len() {
            let rest = &appends[stored.len()..];
            let finish = |(is_stored, Append { item, bytes, claim, pinned }): (bool, &Append)| {
                self.note_miss(item, 0, bytes, *claim);
                is_stored || self.with_room(*claim, None, || self.put_small(item, bytes, *pinned))
            };
            stored.extend(self.put_run(rest).into_iter().zip(rest).map(finish));
        }
        stored
    }

    fn note_miss(&self, item: &Item, offset: u64, bytes: &[u8], claim: Claim) {
        if claim == Claim::Demand {
            let Space { high, low, .. } = self.last_space();
            let block = Key::of(&[&item.key.0.to_le_bytes(), &offset.to_le_bytes()]).short();
            self.policy.lock().on_miss(block, bytes.len() as u64, high.saturating_sub(low), Stamp::now());
        }
    }

    /// Runs something that may fail only by the drive's fault, and notes it if it does.
    pub fn attempt<T>(&self, work: impl FnOnce() -> io::Result<T>) -> Option<T> {
        work().inspect_err(|error| self.health.failed(error)).ok()
    }

    pub fn unit_of(&self, item: &Item) -> Option<Unit> {
        if item.is_small() {
            return self.segment_of(item);
        }
        self.object(item).ok()?.map(|_| Unit::Object(item.key))
    }

    pub fn hold(&self, item: &Item) {
        self.marks.hold(item.key);
        let unit = if item.is_small() { self.segment_of(item) } else { Some(Unit::Object(item.key)) };
        unit.into_iter().for_each(|unit| self.marks.locate(item.key, unit));
    }

    /// Prefixes can nest, so data cached for one group may be in use through another.
    pub fn note_borrowed(&self, owner: Group, item: &Item) {
        if owner != item.group {
            self.marks.mount(owner);
        }
    }

    /// Removes whatever there is of a unit, and returns the bytes that this frees.
    pub fn unlink(&self, totals: &mut Totals, unit: Unit) -> io::Result<u64> {
        let head = File::open(self.layout.head(unit)).ok();
        let pinned = head.and_then(|head| Header::read(&head)).is_some_and(|header| header.pinned);
        let mut freed = 0;
        for path in self.layout.files(unit) {
            if let Some(found) = layout::if_present(fs::symlink_metadata(&path))? {
                layout::if_present(fs::remove_file(&path))?;
                totals.resize(allocated(&found), 0, pinned);
                freed += allocated(&found);
            }
        }
        match unit {
            Unit::Object(key) => self.objects.forget(key),
            Unit::Segment(id) => {
                self.segments.forget(id);
                self.usage.forget_segment(id);
            }
        }
        Ok(freed)
    }

    pub fn close_unlinked_files(&self) {
        self.tables.forget_if(|table| is_unlinked(&table.file));
        self.segments.forget_if(|segment| is_unlinked(&segment.file));
        self.objects.forget_if(Object::is_gone);
    }

    /// Misses matter only to a cache that is nearly full, so an emptier one saves none.
    pub fn save_ghosts(&self) -> io::Result<()> {
        let space = self.space()?;
        if space.used < space.low / 2 || space.high == 0 {
            return Ok(());
        }
        let ghosts = seal(self.policy.lock().ghosts.encode(), 0);
        self.ledger.edit(|totals| {
            let path = self.layout.file("ghosts");
            let size = || fs::metadata(&path).map_or(0, |found| allocated(&found));
            let before = size();
            if totals.used().saturating_sub(before) + (ghosts.len() as u64).next_multiple_of(layout::PAGE)
                <= space.limit
            {
                layout::overwrite(&path, &ghosts)?;
                totals.resize(before, size(), false);
            }
            Ok(())
        })
    }
}
