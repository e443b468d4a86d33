//! What the parts of an open `cache_dir` share: its files' names, and the space that they may use.

use std::fs::{self, File};
use std::io;
use std::sync::Arc;

use nix::sys::statvfs::fstatvfs;
use parking_lot::Mutex;

use super::health::Health;
use super::layout::{self, Header, Layout, Unit, allocated, is_unlinked};
use super::ledger::{Ledger, Totals};
use super::marks::Marks;
use super::usage::Usage;
use super::waiting;
use crate::cache::policy::Stamp;
use crate::cache::{Group, Item};
use crate::config::Amount;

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

pub struct Facts {
    pub group: Group,
    pub pinned: bool,
    pub last_use: Stamp,
    pub bytes: u64,
}

pub struct CacheDir {
    pub layout: Layout,
    pub limits: Mutex<Limits>,
    /// As last worked out.
    known_space: Mutex<Space>,
    pub health: Arc<Health>,
    pub ledger: Ledger,
    pub marks: Marks,
    pub usage: Usage,
}

impl CacheDir {
    pub fn open(layout: &Layout, limits: Limits, health: Arc<Health>) -> io::Result<Self> {
        let ledger = layout::private().create(true).open(layout.file("ledger"))?;
        Ok(Self {
            layout: layout.clone(),
            limits: Mutex::new(limits),
            known_space: Mutex::default(),
            health,
            marks: Marks::new(ledger.try_clone()?),
            ledger: Ledger::new(ledger),
            usage: Usage::new(limits.page_cache_bytes),
        })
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
        let limits = *self.limits.lock();
        let limit = limits.size.of(free + used);
        let share = |fraction, of| Amount::Fraction(fraction).of(of);
        let on_drive = |fraction| share(fraction, free + taken).saturating_sub(others);
        let mark = |fraction| share(fraction, limit).min(on_drive(fraction));
        let tolerated = limit.min(on_drive(limits.high + 0.01));
        Ok(Space { used, pinned, limit, high: mark(limits.high), low: mark(limits.low), tolerated })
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

    /// Runs `work`, and counts a failure against the drive's health. For work that can fail for no other reason.
    pub fn attempt<T>(&self, work: impl FnOnce() -> io::Result<T>) -> Option<T> {
        work().inspect_err(|error| self.health.failed(error)).ok()
    }

    /// Prefixes can nest, so data cached for one group may be in use through another.
    pub fn note_borrowed(&self, owner: Group, item: &Item) {
        if owner != item.group {
            self.marks.mount(owner);
        }
    }

    /// `None` for a unit that is missing, or lacks its header or its data.
    pub fn inspect(&self, unit: Unit) -> Option<Facts> {
        let head = File::open(self.layout.head(unit)).ok()?;
        let (header, found) = (Header::read(&head)?, head.metadata().ok()?);
        let data_bytes = match unit {
            Unit::Segment(_) => 0,
            Unit::Object(key) => allocated(&fs::metadata(self.layout.data(key)).ok()?),
        };
        let last_use = Stamp::of(found.modified().ok()?);
        Some(Facts {
            group: header.group,
            pinned: header.pinned,
            last_use,
            bytes: allocated(&found) + data_bytes,
        })
    }

    /// Removes whatever there is of a unit, and returns the bytes that this frees. Its owner closes its files.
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
        Ok(freed)
    }
}
