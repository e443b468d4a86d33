//! A mount point of `/dev/fd/N`: a descriptor of `/dev/fuse` that another process has mounted.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::ensure;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use crate::control::{Device, descriptor_named};

const FUSE_DEVICE: libc::dev_t = libc::makedev(10, 229);

/// Takes over the inherited descriptor that a mount point of `/dev/fd/N` names.
pub fn take(mount_point: &Path) -> anyhow::Result<Option<OwnedFd>> {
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
