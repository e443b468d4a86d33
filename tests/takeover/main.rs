//! A mount outlives its server.

mod ending;
mod managing;
mod reading;
mod storm;
mod writing;

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rig::{Action, Filter, Gate, Mount, Rig};

/// With passthrough, and without.
const WRITABLE: [&str; 2] = ["rw", "rw,fast_path=off"];

/// Kills the server, and waits for the next.
fn replace_server(mount: &Mount) {
    let restarts = mount.status()["restarts_total"].as_u64().unwrap();
    mount.kill_server();
    assert_eq!(mount.status()["restarts_total"], restarts + 1);
}

fn hold(rig: &Rig, matches: impl Filter) -> Gate {
    let gate = Gate::closed();
    rig.proxy.on(matches, Action::Hold(gate.clone()));
    gate
}

fn inode(path: impl AsRef<Path>) -> u64 {
    std::fs::symlink_metadata(path).unwrap().ino()
}

/// Makes the kernel ask again for the bytes.
fn drop_pages(file: &std::fs::File) {
    nix::fcntl::posix_fadvise(file, 0, 0, nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
}
