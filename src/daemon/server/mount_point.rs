//! Mount points: checking them, vacating them, and making those of `--dir`.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};

use crate::config::{Access, MountPlan, MountSpec};
use crate::control::{Client, MountTable, WhenBusy, descriptor_named};
use crate::daemon::dead_mount::{is_dead, mark, unmark};
use crate::handover::{Handover, Table, Tag, missing};

/// The fields of [`MountPoints`].
const POINTS: Table<(), (PathBuf, Vec<PathBuf>, Vec<PathBuf>)> = Table::new(Tag::MountPoints);

/// When dropped, removes the directories and extended attributes that it made.
pub struct MountPoints {
    pub root: PathBuf,
    made: Vec<PathBuf>,
    marked: Vec<PathBuf>,
}

impl MountPoints {
    pub fn prepare(path: &Path, plan: &MountPlan, notice: impl Fn(String)) -> anyhow::Result<Self> {
        let root = MountTable::read()?.resolve(path);
        let root = root.with_context(|| format!("cannot use mount point {}", path.display()))?;
        let mut points = Self { root: root.clone(), made: Vec::new(), marked: Vec::new() };
        if descriptor_named(&root).is_some() {
            ensure!(
                plan.mounts.iter().all(|spec| spec.name.is_none()),
                "a descriptor can't carry --dir mounts"
            );
            return Ok(points);
        }
        ensure!(root.to_str().is_some(), "mount point {} is not valid UTF-8", root.display());
        ensure!(root.parent().is_some(), "/ can't be a mount point");

        vacate(&root, &notice)?;
        check_directory(&root)?;
        for spec in &plan.mounts {
            let point = spec.mount_point(&root);
            check_not_covered(&point, spec)?;
            if spec.name.is_some() {
                vacate(&point, &notice)?;
            }
            points.make(spec)?;
        }
        Ok(points)
    }

    pub fn keep(&self, handover: &Handover) {
        handover.put(POINTS, &(), &(self.root.clone(), self.made.clone(), self.marked.clone()));
    }

    pub fn inherited(handover: &Handover) -> std::io::Result<Self> {
        let (root, made, marked) = handover.take_one(POINTS)?.ok_or_else(|| missing("mount point"))?;
        Ok(Self { root, made, marked })
    }

    /// Makes and marks a mount's directory. Call it again just before mounting: a daemon that was draining
    /// here may have taken both back since.
    pub fn make(&mut self, spec: &MountSpec) -> anyhow::Result<()> {
        let point = spec.mount_point(&self.root);
        if spec.name.is_some() {
            match std::fs::create_dir(&point) {
                Ok(()) => self.made.push(point.clone()),
                Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => check_directory(&point)?,
                Err(error) => bail!("cannot make mount point {}: {error}", point.display()),
            }
        }
        if spec.options.access != Access::Ro {
            mark(&point, spec);
            self.marked.push(point);
        }
        Ok(())
    }
}

impl Drop for MountPoints {
    fn drop(&mut self) {
        // While this daemon drained, the next one may have taken the mount points over.
        let Ok(table) = MountTable::read() else { return };
        let is_vacant = |point: &&PathBuf| table.warmfs_at(point).is_none();
        self.marked.iter().filter(is_vacant).for_each(|point| unmark(point));
        self.made.iter().filter(is_vacant).for_each(|point| _ = std::fs::remove_dir(point));
    }
}

fn check_directory(point: &Path) -> anyhow::Result<()> {
    match point.metadata() {
        Ok(metadata) if metadata.is_dir() => Ok(()),
        Ok(_) => bail!("mount point {} is not a directory", point.display()),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            bail!("mount point {} does not exist", point.display())
        }
        Err(error) => bail!("cannot use mount point {}: {error}", point.display()),
    }
}

/// Fails if the cache, spool or log is below the mount point, where the daemon would wait for its own answers.
fn check_not_covered(point: &Path, spec: &MountSpec) -> anyhow::Result<()> {
    let (table, options) = (MountTable::read()?, &spec.options);
    let caches = options.cache_dirs.iter().map(|dir| ("cache_dir", dir));
    let spool = (options.access != Access::Ro).then_some(("spool_dir", &options.spool_dir));
    for (option, path) in caches.chain(spool) {
        let covered = table.resolve(path).is_ok_and(|path| path.starts_with(point));
        ensure!(!covered, "{option} {} lies inside mount point {}", path.display(), point.display());
    }
    Ok(())
}

/// Clears a dead warmfs mount at `point`, and refuses a live one.
fn vacate(point: &Path, notice: impl Fn(String)) -> anyhow::Result<()> {
    let mounted = MountTable::read()?.warmfs_at(point).cloned();
    match (Client::connect(point), mounted) {
        (Ok(client), _) if !client.views().is_empty() && client.is_at_mount_point() => {
            bail!("{} is already mounted by warmfs (pid {})", point.display(), client.pid())
        }
        (_, Some(entry)) => {
            ensure!(is_dead(&entry), "{} is already mounted by warmfs", point.display());
            entry.detach(WhenBusy::Lazy)?;
            notice(format!("cleared a dead mount at {}", point.display()));
        }
        (_, None) => {}
    }
    Ok(())
}
