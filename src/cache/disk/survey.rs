//! A walk over a `cache_dir` that corrects the ledger and finds each group's coldest units.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::adopt::DRAFT_PREFIX;
use super::layout::{self, Header, Unit, allocated};
use super::ledger::Totals;
use super::volume::Volume;
use crate::cache::Group;
use crate::cache::item::Key;
use crate::cache::policy::Stamp;

/// Bounds the heap. When a group's candidates run out, the next survey finds more.
const CANDIDATES_MAX: usize = 16 << 10;
const DRAFT_LIFETIME: Duration = Duration::from_secs(3600);

pub struct Facts {
    pub group: Group,
    pub pinned: bool,
    pub last_use: Stamp,
    pub bytes: u64,
}

pub struct Survey {
    /// Unpinned units, coldest first.
    pub candidates: FxHashMap<Group, BTreeSet<(Stamp, Unit)>>,
    /// The ledger when the survey ended.
    pub totals: Totals,
    ended: Instant,
    took: Duration,
}

impl Survey {
    /// Whether another survey now would keep surveying under one part in `duty` of the time.
    pub fn is_older_than(&self, duty: u32, at_least: Duration) -> bool {
        self.ended.elapsed() > (self.took * duty).max(at_least)
    }
}

fn bytes_at(path: &Path) -> u64 {
    fs::symlink_metadata(path).map_or(0, |found| allocated(&found))
}

/// The unit that a file in `objects/` or `segments/` belongs to, and whether it is the unit's head.
fn parse(name: &str) -> Option<(Unit, bool)> {
    let object = |hex| u128::from_str_radix(hex, 16).ok().map(|key| Unit::Object(Key(key)));
    match name.len() {
        8 => Some((Unit::Segment(u32::from_str_radix(name, 16).ok()?), true)),
        32 => Some((object(name)?, false)),
        36 => Some((object(name.strip_suffix(".map")?)?, true)),
        _ => None,
    }
}

impl Volume {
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

    pub fn survey(&self) -> io::Result<Survey> {
        let began = Instant::now();
        self.usage.flush(&self.layout);
        let start = self.ledger.edit(|totals| io::Result::Ok(*totals))?;
        let mut candidates: FxHashMap<Group, BTreeSet<_>> = FxHashMap::default();
        let fixed = ["", "format", "ledger", "table", "ghosts", "segments", "objects"];
        let (mut bytes, mut pinned) =
            (fixed.iter().map(|name| bytes_at(&self.layout.file(name))).sum::<u64>(), 0);
        let has_table = self.layout.file("table").exists();
        let listings =
            [self.layout.segments(), self.layout.objects()].map(|dir| layout::if_present(fs::read_dir(dir)));
        for listing in listings {
            for entry in listing?.into_iter().flatten() {
                let entry = entry?;
                let Some((unit, is_head)) = entry.file_name().to_str().and_then(parse) else {
                    remove_if_abandoned(&entry);
                    continue;
                };
                if !is_head && self.layout.head(unit).exists() {
                    continue;
                }
                let reachable = has_table || matches!(unit, Unit::Object(_));
                let Some(facts) = self.inspect(unit).filter(|_| reachable) else {
                    self.remove_if_broken(unit)?;
                    continue;
                };
                bytes += facts.bytes;
                if facts.pinned {
                    pinned += facts.bytes;
                    continue;
                }
                let coldest = candidates.entry(facts.group).or_default();
                coldest.insert((facts.last_use, unit));
                if coldest.len() > CANDIDATES_MAX {
                    coldest.pop_last();
                }
            }
        }
        let totals = self.ledger.edit(|totals| {
            // Left by a daemon that died while doubling the table, which is done under this lock.
            layout::if_present(fs::remove_file(self.layout.file("table.new")))?;
            totals.reconcile(start, bytes, pinned);
            io::Result::Ok(*totals)
        })?;
        if let Some((coldest, _)) = candidates.values().filter_map(BTreeSet::first).min() {
            self.policy.lock().ghosts.forget_before(*coldest);
        }
        Ok(Survey { candidates, totals, ended: Instant::now(), took: began.elapsed() })
    }

    /// Looks again under the lock, since a unit that is being created looks broken too.
    fn remove_if_broken(&self, unit: Unit) -> io::Result<()> {
        self.ledger.edit(|totals| {
            let lost = matches!(unit, Unit::Segment(_)) && !self.layout.file("table").exists();
            // Running out of descriptors says nothing about the unit.
            layout::if_present(File::open(self.layout.head(unit)))?;
            if lost || self.inspect(unit).is_none() {
                self.unlink(totals, unit)?;
            }
            Ok(())
        })
    }
}

fn remove_if_abandoned(entry: &fs::DirEntry) {
    let age = entry.metadata().and_then(|found| found.modified()).ok().and_then(|then| then.elapsed().ok());
    if entry.file_name().to_string_lossy().starts_with(DRAFT_PREFIX)
        && age.is_some_and(|age| age > DRAFT_LIFETIME)
    {
        let _ = fs::remove_file(entry.path());
    }
}
