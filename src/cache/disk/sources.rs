//! A `cache_dir` by source: the name of each group, what it holds, and clearing it beside running daemons.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::dir::{Facts, Limits};
use super::health::Health;
use super::layout::{self, Layout, Unit};
use super::marks::Mark;
use super::survey::units;
use super::volume::Volume;
use crate::cache::{CacheError, Group};
use crate::private_dir::private_dir;

/// `blocks/sources/GROUP`.
#[derive(Serialize, Deserialize)]
struct Label {
    source: String,
}

fn label_path(layout: &Layout, group: Group) -> PathBuf {
    layout.file(&format!("sources/{group}"))
}

/// Records a group's source. A group without a label still works, and is listed as unnamed.
pub(super) fn label(layout: &Layout, group: Group, source: &str) {
    let (path, label) = (label_path(layout, group), Label { source: source.into() });
    if read_label(layout, group).is_none() && private_dir(&layout.file("sources")).is_ok() {
        _ = layout::overwrite(&path, &serde_json::to_vec(&label).unwrap_or_default());
    }
}

fn read_label(layout: &Layout, group: Group) -> Option<String> {
    Some(serde_json::from_slice::<Label>(&fs::read(label_path(layout, group)).ok()?).ok()?.source)
}

/// What one drive has of one group.
pub struct Holding {
    pub source: Option<String>,
    pub bytes: u64,
    pub pinned_bytes: u64,
    pub last_use: SystemTime,
    /// By any daemon.
    pub is_mounted: bool,
}

#[derive(Default, Serialize)]
pub struct Cleared {
    pub freed_bytes: u64,
    /// The bytes that matched, but were left because they are pinned.
    pub pinned_bytes: u64,
    /// The newest checkpoints of running mounts.
    pub held_bytes: u64,
}

/// A cache directory that a command has opened. It creates nothing, and evicts only when asked.
pub struct Visit(Volume);

fn last_use(facts: &Facts) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_nanos(facts.last_use.0)
}

impl Visit {
    /// `None` where there is no cache.
    pub(super) fn open(dir: &Path, limits: Limits) -> Result<Option<Self>, CacheError> {
        let layout = Layout::new(dir);
        let open = || Volume::open(&layout, limits, Arc::new(Health::new(dir.into()))).map(Self);
        layout.check()?.then(open).transpose()
    }

    pub fn dir(&self) -> &Path {
        &self.0.dir.layout.dir
    }

    /// Blocking.
    pub fn holdings(&self) -> io::Result<BTreeMap<Group, Holding>> {
        let (dir, mut all) = (&self.0.dir, BTreeMap::new());
        for facts in units(&dir.layout)?.filter_map(|unit| dir.inspect(unit)) {
            let holding = all.entry(facts.group).or_insert_with(|| Holding {
                source: read_label(&dir.layout, facts.group),
                bytes: 0,
                pinned_bytes: 0,
                last_use: SystemTime::UNIX_EPOCH,
                is_mounted: dir.marks.is_set(Mark::Mounted(facts.group)),
            });
            holding.bytes += facts.bytes;
            holding.pinned_bytes += if facts.pinned { facts.bytes } else { 0 };
            holding.last_use = holding.last_use.max(last_use(&facts));
        }
        Ok(all)
    }

    /// Blocking. Removes the units that are `wanted`, by their group and last use, just as eviction would.
    pub fn clear(
        &self,
        wanted: impl Fn(Group, SystemTime) -> bool,
        unpin: bool,
        sum: &mut Cleared,
    ) -> io::Result<()> {
        let Volume { dir, objects, segments, .. } = &self.0;
        let groups = self.holdings()?;
        for unit in units(&dir.layout)? {
            dir.ledger.edit(|totals| {
                match (dir.inspect(unit).filter(|facts| wanted(facts.group, last_use(facts))), unit) {
                    (None, _) => {}
                    (Some(facts), _) if facts.pinned && !unpin => sum.pinned_bytes += facts.bytes,
                    (Some(facts), _) if dir.marks.is_set(Mark::Held(unit)) => sum.held_bytes += facts.bytes,
                    (_, Unit::Object(key)) => sum.freed_bytes += objects.unlink(totals, key)?,
                    (_, Unit::Segment(id)) => sum.freed_bytes += segments.unlink(totals, id)?,
                }
                io::Result::Ok(())
            })?;
        }
        let left = self.holdings()?;
        for group in
            groups.keys().filter(|it| !left.contains_key(it) && !dir.marks.is_set(Mark::Mounted(**it)))
        {
            _ = fs::remove_file(label_path(&dir.layout, *group));
        }
        Ok(())
    }
}
