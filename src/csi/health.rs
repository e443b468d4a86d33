//! What kubelet is told of a volume's size and condition.

use std::path::Path;

use anyhow::{Context, bail, ensure};

use super::messages::{BYTES, Condition, INODES, Usage, VolumeStats};
use super::mount::Mount;
use crate::config::Size;
use crate::control::Client;
use crate::write::Owed;

pub fn stats(mount: &Mount, target: &Path) -> VolumeStats {
    let served = served(mount, target);
    // Only a daemon that has just answered is asked through the kernel, where a call can hang.
    let sizes = served.as_ref().ok().and_then(|_| nix::sys::statvfs::statvfs(target).ok());
    let (unit, blocks, files) = sizes.map_or((0, [0; 2], [0; 2]), |it| {
        (it.fragment_size(), [it.blocks(), it.blocks_available()], [it.files(), it.files_available()])
    });
    let usage =
        [(BYTES, blocks.map(|count| count.saturating_mul(unit))), (INODES, files)].map(|(unit, counts)| {
            let [total, available] = counts.map(|count| i64::try_from(count).unwrap_or(i64::MAX));
            Usage { available, total, used: (total - available).max(0), unit }
        });
    let condition = match served.and_then(|owed| in_order(&owed)) {
        Ok(message) => Condition { abnormal: false, message },
        Err(error) => Condition { abnormal: true, message: format!("{error:#}") },
    };
    VolumeStats { usage: usage.into(), condition: Some(condition) }
}

/// What a mount that is ending waits for.
pub fn backlog(mount: &Mount) -> String {
    if !mount.has_daemon() {
        return mount.trouble.lock().clone().unwrap_or("they are being uploaded from the spool".into());
    }
    owed(mount).and_then(|owed| in_order(&owed)).unwrap_or_else(|error| format!("{error:#}"))
}

fn served(mount: &Mount, target: &Path) -> anyhow::Result<Owed> {
    ensure!(mount.has_daemon(), "its daemon has ended; restart the pod");
    ensure!(mount.is_at(target)?, "it is not mounted; restart the pod");
    owed(mount)
}

fn owed(mount: &Mount) -> anyhow::Result<Owed> {
    Ok(Client::connect(&mount.point())?.status()?.mounts.pop().context("it has no mount")?.fs.uploads)
}

fn in_order(owed: &Owed) -> anyhow::Result<String> {
    match (owed.failures.first(), owed.set_aside.first()) {
        (Some(first), _) => bail!("{} uploads fail; {}: {}", owed.failed_files, first.path, first.cause),
        (_, Some(first)) => bail!("{} files will not reach the store; {first}", owed.set_aside.len()),
        _ => Ok(format!("{} files ({}) wait for upload", owed.files, Size(owed.bytes))),
    }
}
