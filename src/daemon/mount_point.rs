//! Mount points: checking them, making those of `--dir`, and clearing the mounts of dead daemons.
//!
//! While a writable mount is up, the directory beneath it names the spool in an extended attribute. Whoever
//! clears a dead mount finds it there, and needs neither the mount's options nor its environment.

use std::ffi::{CStr, CString};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use crate::config::{Access, MountPlan, MountSpec};
use crate::control::{Client, Device, MountEntry, MountTable, WhenBusy, descriptor_named};

const SPOOL_ATTRIBUTE: &CStr = c"user.warmfs.spool";
const MARK_FORMAT: u32 = 1;
const FUSE_DEVICE: libc::dev_t = libc::makedev(10, 229);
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

/// Takes back, when dropped, the directories and attributes that it made.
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
            let point = points.of(spec);
            check_not_covered(&point, spec)?;
            if spec.name.is_some() {
                vacate(&point, &notice)?;
                match std::fs::create_dir(&point) {
                    Ok(()) => points.made.push(point.clone()),
                    Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {
                        check_directory(&point)?
                    }
                    Err(error) => bail!("cannot make mount point {}: {error}", point.display()),
                }
            }
            if spec.options.access != Access::Ro {
                let (spool_dir, source) = (spec.options.spool_dir.clone(), spec.source.to_string());
                mark(&point, Some(&Mark { format: MARK_FORMAT, spool_dir, source }));
                points.marked.push(point);
            }
        }
        Ok(points)
    }

    pub fn of(&self, spec: &MountSpec) -> PathBuf {
        spec.name.as_ref().map_or_else(|| self.root.clone(), |name| self.root.join(name))
    }
}

impl Drop for MountPoints {
    fn drop(&mut self) {
        // While this daemon drained, the next one may have taken the mount points over.
        let Ok(table) = MountTable::read() else { return };
        let is_vacant = |point: &&PathBuf| table.at(point).is_none_or(|entry| !entry.is_warmfs());
        self.marked.iter().filter(is_vacant).for_each(|point| mark(point, None));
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

/// A daemon whose own files lay in its mount would wait for itself.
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
    let mounted = MountTable::read()?.at(point).filter(|entry| entry.is_warmfs()).cloned();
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

/// Whether the kernel has lost the mount's daemon. No socket may only mean another network namespace.
fn is_dead(entry: &MountEntry) -> bool {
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
    let at = table.at(&path).filter(|entry| entry.is_warmfs());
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
    mark(&entry.mount_point, None);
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

/// Does nothing on a file system without extended attributes.
fn mark(point: &Path, mark: Option<&Mark>) {
    let Ok(point) = CString::new(point.as_os_str().as_bytes()) else { return };
    let (point, name) = (point.as_ptr(), SPOOL_ATTRIBUTE.as_ptr());
    match mark.and_then(|mark| serde_json::to_vec(mark).ok()) {
        // SAFETY: the strings end in NUL, and `value` is valid for its length.
        Some(value) => unsafe { libc::setxattr(point, name, value.as_ptr().cast(), value.len(), 0) },
        // SAFETY: the strings end in NUL.
        None => unsafe { libc::removexattr(point, name) },
    };
}

fn read_mark(point: &Path) -> Option<Mark> {
    let point = CString::new(point.as_os_str().as_bytes()).ok()?;
    let mut value = vec![0; 2 * libc::PATH_MAX as usize];
    // SAFETY: the strings end in NUL, and `value` is writable for its length.
    let len = unsafe {
        libc::getxattr(point.as_ptr(), SPOOL_ATTRIBUTE.as_ptr(), value.as_mut_ptr().cast(), value.len())
    };
    value.truncate(usize::try_from(len).ok()?);
    serde_json::from_slice(&value).ok()
}

/// Takes over the inherited descriptor that a mount point of `/dev/fd/N` names.
pub fn take_descriptor(mount_point: &Path) -> anyhow::Result<Option<OwnedFd>> {
    use std::os::unix::fs::{FileTypeExt, MetadataExt};
    let Some(fd) = descriptor_named(mount_point) else { return Ok(None) };
    let opened = std::fs::metadata(format!("/proc/self/fd/{fd}"));
    let is_fuse = opened.is_ok_and(|file| file.file_type().is_char_device() && file.rdev() == FUSE_DEVICE);
    ensure!(
        is_fuse && fd > 2,
        "mount point {} is not an open descriptor of /dev/fuse",
        mount_point.display()
    );
    // SAFETY: it is open, and nothing in this process has opened /dev/fuse yet, so nothing else owns it.
    let descriptor = unsafe { OwnedFd::from_raw_fd(fd) };
    fcntl(&descriptor, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    Ok(Some(descriptor))
}

/// The device of the mount that a descriptor of `/dev/fuse` serves, where the kernel tells (Linux 6.16).
pub fn device_of(descriptor: &OwnedFd) -> Option<Device> {
    let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", descriptor.as_raw_fd())).ok()?;
    let number: u32 =
        info.lines().find_map(|line| line.strip_prefix("fuse_connection:")?.trim().parse().ok())?;
    Some(Device { major: number >> 20, minor: number & 0xf_ffff })
}
