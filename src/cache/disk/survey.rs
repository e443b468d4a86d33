//! A walk over a `cache_dir` that corrects the ledger and finds each group's coldest units.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::adopt::TEMPORARY_PREFIX;
use super::dir::CacheDir;
use super::layout::{self, Layout, Unit, allocated};
use super::ledger::Totals;
use crate::cache::Group;
use crate::cache::item::Key;
use crate::cache::policy::Stamp;

/// Bounds the heap. When a group's candidates run out, the next survey finds more.
const CANDIDATES_MAX: usize = 16 << 10;
const TEMPORARY_LIFETIME: Duration = Duration::from_secs(3600);

type Unlink<'a> = dyn Fn(&mut Totals, Unit) -> io::Result<u64> + 'a;

pub struct Survey {
    /// Unpinned units, coldest first.
    pub candidates: FxHashMap<Group, BTreeSet<(Stamp, Unit)>>,
    /// The ledger when the survey ended.
    pub totals: Totals,
    ended: Instant,
    took: Duration,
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

/// Every unit that has a head file.
pub fn units(layout: &Layout) -> io::Result<impl Iterator<Item = Unit> + use<>> {
    let entries = fs::read_dir(layout.segments())?.chain(fs::read_dir(layout.objects())?).flatten();
    Ok(entries.filter_map(|entry| parse(entry.file_name().to_str()?).filter(|it| it.1)).map(|it| it.0))
}

impl Survey {
    /// Whether so much time has passed that another survey would keep surveying below 1/`duty` of the time.
    pub fn is_older_than(&self, duty: u32, at_least: Duration) -> bool {
        self.ended.elapsed() > (self.took * duty).max(at_least)
    }

    /// `unlink` removes the units that are broken.
    pub fn take(dir: &CacheDir, unlink: &Unlink) -> io::Result<Self> {
        let began = Instant::now();
        dir.usage.flush(&dir.layout);
        let start = dir.ledger.edit(|totals| io::Result::Ok(*totals))?;
        let mut candidates: FxHashMap<Group, BTreeSet<_>> = FxHashMap::default();
        let fixed = ["", "format", "ledger", "table", "ghosts", "segments", "objects"];
        let (mut bytes, mut pinned) =
            (fixed.iter().map(|name| bytes_at(&dir.layout.file(name))).sum::<u64>(), 0);
        let has_table = dir.layout.file("table").exists();
        let listings =
            [dir.layout.segments(), dir.layout.objects()].map(|path| layout::if_present(fs::read_dir(path)));
        for listing in listings {
            for entry in listing?.into_iter().flatten() {
                let entry = entry?;
                let Some((unit, is_head)) = entry.file_name().to_str().and_then(parse) else {
                    remove_if_abandoned(&entry);
                    continue;
                };
                if !is_head && dir.layout.head(unit).exists() {
                    continue;
                }
                let reachable = has_table || matches!(unit, Unit::Object(_));
                let Some(facts) = dir.inspect(unit).filter(|_| reachable) else {
                    remove_if_broken(dir, unit, unlink)?;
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
        let totals = dir.ledger.edit(|totals| {
            // Left by a daemon that died while doubling the table, which is done under this lock.
            layout::if_present(fs::remove_file(dir.layout.file("table.new")))?;
            totals.reconcile(start, bytes, pinned);
            io::Result::Ok(*totals)
        })?;
        Ok(Self { candidates, totals, ended: Instant::now(), took: began.elapsed() })
    }
}

/// Looks again under the lock, since a unit that is being created looks broken too.
fn remove_if_broken(dir: &CacheDir, unit: Unit, unlink: &Unlink) -> io::Result<()> {
    dir.ledger.edit(|totals| {
        let lost = matches!(unit, Unit::Segment(_)) && !dir.layout.file("table").exists();
        // Running out of descriptors says nothing about the unit.
        layout::if_present(File::open(dir.layout.head(unit)))?;
        if lost || dir.inspect(unit).is_none() {
            unlink(totals, unit)?;
        }
        Ok(())
    })
}

fn remove_if_abandoned(entry: &fs::DirEntry) {
    let age = entry.metadata().and_then(|found| found.modified()).ok().and_then(|then| then.elapsed().ok());
    if entry.file_name().to_string_lossy().starts_with(TEMPORARY_PREFIX)
        && age.is_some_and(|age| age > TEMPORARY_LIFETIME)
    {
        let _ = fs::remove_file(entry.path());
    }
}
