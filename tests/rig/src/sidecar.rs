//! What a container does to the daemon: it can't see its callers, and its spool is on overlayfs.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use nix::errno::Errno;
use nix::mount::MsFlags;
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, statfs};

use crate::scratch::TempDir;

/// What `RIG_SETTING` asks of every rig.
pub(crate) struct Setting {
    pub pid_namespace: bool,
    pub overlayfs: bool,
}

impl Setting {
    pub fn from_env() -> Self {
        let (pid_namespace, overlayfs) = match &*std::env::var("RIG_SETTING").unwrap_or_default() {
            "" => (false, false),
            "pid-namespace" => (true, false),
            "overlayfs" => (false, true),
            "both" => (true, true),
            other => panic!("RIG_SETTING must be pid-namespace, overlayfs or both, not {other}"),
        };
        Self { pid_namespace, overlayfs }
    }
}

/// Makes the child that `spawn` starts on this thread the first process of a new PID namespace.
///
/// It stays our direct child, so it can be stopped, killed and waited for like any other, and the kernel
/// ends the whole namespace with it. Other signals reach it only if it handles them.
pub(crate) fn in_pid_namespace<T>(spawn: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let own = File::open("/proc/self/ns/pid")?;
    // SAFETY: takes no pointer, and changes only where this thread's children start.
    Errno::result(unsafe { libc::unshare(libc::CLONE_NEWPID) })?;
    let child = spawn();
    // SAFETY: the same, and the descriptor is open.
    Errno::result(unsafe { libc::setns(own.as_raw_fd(), libc::CLONE_NEWPID) })
        .expect("a return to our own PID namespace");
    child
}

/// An empty directory on overlayfs. Needs root.
pub(crate) struct Overlay(TempDir);

impl Overlay {
    pub fn mount() -> Self {
        let overlay = Self(TempDir::new());
        let [lower, upper, work, merged] = ["lower", "upper", "work", "merged"].map(|name| {
            let dir = overlay.0.join(name);
            fs::create_dir(&dir).expect("a directory");
            dir.display().to_string()
        });
        // In a container it may be on overlayfs already, which can't be the upper layer of another.
        if statfs(&*merged).expect("its file system").filesystem_type() != OVERLAYFS_SUPER_MAGIC {
            let layers = format!("lowerdir={lower},upperdir={upper},workdir={work}");
            nix::mount::mount(Some("overlay"), &*merged, Some("overlay"), MsFlags::empty(), Some(&*layers))
                .expect("mounting an overlayfs, which needs root");
        }
        overlay
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.0.join("merged").join(name)
    }
}
