//! Taking a mount out of the mount table: directly with the privilege, else through `fusermount3`.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::mount::{MntFlags, umount2};
use nix::sys::stat::Mode;

use super::{MountEntry, MountTable};

/// A process that has just exited, or a passing `stat`, holds a mount for a moment.
const BUSY_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub enum WhenBusy {
    Fail,
    /// Those who use the mount keep it, and nobody else sees it.
    Lazy,
}

#[derive(Debug, thiserror::Error)]
pub enum DetachError {
    #[error(
        "{path} is busy and stays mounted: a process has a file or its working directory there \
         (`fuser -vm {path}` lists them)",
        path = .0.display()
    )]
    Busy(PathBuf),
    #[error("cannot unmount {}: {}", .0.display(), .1)]
    Refused(PathBuf, String),
    #[error("cannot unmount: {0}")]
    Io(#[from] io::Error),
}

impl MountEntry {
    /// Unmounts this mount, and never another that has taken its place. One that is gone counts as done.
    pub fn detach(&self, when_busy: WhenBusy) -> Result<(), DetachError> {
        self.with_patience(|mount| {
            let lazy = when_busy == WhenBusy::Lazy;
            let flags = if lazy { MntFlags::MNT_DETACH } else { MntFlags::empty() };
            match umount2(&mount.mount_point, flags | MntFlags::UMOUNT_NOFOLLOW) {
                Ok(()) => Ok(()),
                Err(Errno::EBUSY) => Err(DetachError::Busy(mount.mount_point.clone())),
                // Root can't look into the mount of a user either, but fusermount3 says what is wrong.
                Err(Errno::EPERM | Errno::EACCES) => mount.fusermount(lazy),
                Err(errno) => Err(mount.refused(errno.desc())),
            }
        })
    }

    /// Fails if [`Self::detach`] would find the mount busy. Without privilege it can't tell, and passes.
    pub fn check_idle(&self) -> Result<(), DetachError> {
        // MNT_EXPIRE only marks an idle mount; a second call unmounts it, unless it was used in between.
        self.with_patience(|mount| match umount2(&mount.mount_point, MntFlags::MNT_EXPIRE) {
            Err(Errno::EBUSY) => Err(DetachError::Busy(mount.mount_point.clone())),
            // O_PATH counts as use, and sends the daemon nothing.
            _ => {
                Ok(_ = nix::fcntl::open(&mount.mount_point, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()))
            }
        })
    }

    fn with_patience(&self, attempt: impl Fn(&Self) -> Result<(), DetachError>) -> Result<(), DetachError> {
        let deadline = Instant::now() + BUSY_PATIENCE;
        loop {
            let table = MountTable::read()?;
            let Some(mount) = table.find(self) else { return Ok(()) };
            if table.at(&mount.mount_point) != Some(mount) {
                return Err(mount.refused("another mount covers it"));
            }
            match attempt(mount) {
                Err(_) if MountTable::read()?.find(self).is_none() => return Ok(()),
                Err(DetachError::Busy(_)) if Instant::now() < deadline => {
                    std::thread::sleep(BUSY_PATIENCE / 10)
                }
                outcome => return outcome,
            }
        }
    }

    fn fusermount(&self, lazy: bool) -> Result<(), DetachError> {
        let output = Command::new("fusermount3")
            .args([if lazy { "-uz" } else { "-u" }, "--"])
            .arg(&self.mount_point)
            .env("LC_ALL", "C")
            // A second Ctrl-C must not kill it halfway.
            .process_group(0)
            .stdin(Stdio::null())
            .output()
            .map_err(|error| {
                self.refused(&format!("without root it takes fusermount3, from fuse3: {error}"))
            })?;
        match String::from_utf8_lossy(&output.stderr).trim() {
            _ if output.status.success() => Ok(()),
            // Its exit code is 1 for every failure.
            said if said.ends_with("busy") => Err(DetachError::Busy(self.mount_point.clone())),
            said => Err(self.refused(said)),
        }
    }

    fn refused(&self, cause: &str) -> DetachError {
        DetachError::Refused(self.mount_point.clone(), cause.into())
    }
}
