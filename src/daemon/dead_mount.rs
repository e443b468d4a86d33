//! Clearing the mounts of dead daemons, and finding out what they still owe the store.
//!
//! While a writable mount is up, the directory beneath it names the spool in an extended attribute. Whoever
//! clears a dead mount finds it there, and needs neither the mount's options nor its environment.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use nix::errno::Errno;
use rustix::fs::{XattrFlags, getxattr, removexattr, setxattr};

use crate::config::MountSpec;
use crate::control::{MountEntry, MountTable, WhenBusy};

const SPOOL_ATTRIBUTE: &str = "user.warmfs.spool";
const MARK_FORMAT: u32 = 1;
/// The kernel answers for a dead mount at once.
const PROBE_PATIENCE: Duration = Duration::from_secs(2);

/// The value of [`SPOOL_ATTRIBUTE`], as JSON.
#[derive(Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
struct Mark {
    format: u32,
    spool_dir: PathBuf,
    source: String,
}

/// Whether the kernel has lost the mount's daemon. No socket may only mean another network namespace.
pub fn is_dead(entry: &MountEntry) -> bool {
    let (sender, answer) = std::sync::mpsc::channel();
    let point = entry.mount_point.clone();
    // statfs is never answered from a cache. A hung daemon keeps only this thread waiting.
    std::thread::spawn(move || sender.send(nix::sys::statfs::statfs(&point).err()));
    matches!(answer.recv_timeout(PROBE_PATIENCE), Ok(Some(Errno::ENOTCONN | Errno::ECONNABORTED)))
}

/// Unmounts the dead mounts at `path` or directly below it, and says whether there were any.
/// Having cleared them, it fails unless their spools are known to owe nothing.
pub fn clear_dead(path: &Path) -> anyhow::Result<bool> {
    let table = MountTable::read()?;
    let path = table.resolve(path)?;
    let at = table.warmfs_at(&path);
    let mut dead = at.map_or_else(|| table.warmfs_below(&path), |entry| vec![entry]);
    dead.retain(|entry| is_dead(entry));
    let mut outcomes = Vec::new();
    for entry in &dead {
        entry.detach(WhenBusy::Lazy)?;
        let cleared = format!("cleared the dead mount at {}", entry.mount_point.display());
        outcomes.push(check_spool(entry).map_err(|cause| format!("{cleared}, but {cause:#}")));
    }
    crate::control::all_or_causes(outcomes).map(|()| !dead.is_empty())
}

fn check_spool(entry: &MountEntry) -> anyhow::Result<()> {
    if entry.read_only {
        return Ok(());
    }
    let Mark { format, spool_dir, source } = read_mark(&entry.mount_point).context(
        "its spool is unknown; if it had uploads left, `warmfs recover` with its options delivers them",
    )?;
    ensure!(
        format <= MARK_FORMAT,
        "a newer warmfs (format {format}) mounted it; use that to run `warmfs recover`"
    );
    let owed = crate::write::abandoned(&spool_dir, &source)
        .with_context(|| format!("its spool in {} can't be read", spool_dir.display()))?;
    unmark(&entry.mount_point);
    let more = if owed.len() > 20 { ", ..." } else { "" };
    ensure!(
        owed.is_empty(),
        "{} files are not in the store: {}{more}\nThey are in the spool; run `warmfs recover -o spool_dir={}` \
         or mount again",
        owed.len(),
        owed[..owed.len().min(20)].join(", "),
        spool_dir.display()
    );
    Ok(())
}

/// Names the spool on `point`. Does nothing on a file system without extended attributes.
pub fn mark(point: &Path, spec: &MountSpec) {
    let (spool_dir, source) = (spec.options.spool_dir.clone(), spec.source.to_string());
    let Ok(value) = serde_json::to_vec(&Mark { format: MARK_FORMAT, spool_dir, source }) else {
        // An earlier mount's mark would name the wrong spool.
        return unmark(point);
    };
    _ = setxattr(point, SPOOL_ATTRIBUTE, &value, XattrFlags::empty());
}

pub fn unmark(point: &Path) {
    _ = removexattr(point, SPOOL_ATTRIBUTE);
}

fn read_mark(point: &Path) -> Option<Mark> {
    let mut value = vec![0; 2 * libc::PATH_MAX as usize];
    let len = getxattr(point, SPOOL_ATTRIBUTE, &mut value[..]).ok()?;
    serde_json::from_slice(&value[..len]).ok()
}
