//! A mount as an everyday directory: attributes, links, others' changes, and the same results on every fast path.

mod attributes;
mod files;
mod others;

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::{Duration, SystemTime};

use rig::{Mount, Rig};

const FAST_PATHS: [&str; 2] = ["rw,fast_path=auto", "rw,fast_path=off"];

fn chmod(mount: &Mount, name: &str, mode: u32) {
    fs::set_permissions(mount.join(name), fs::Permissions::from_mode(mode)).unwrap();
}

fn mode(mount: &Mount, name: &str) -> u32 {
    fs::symlink_metadata(mount.join(name)).unwrap().mode() & 0o7777
}

fn mtime(mount: &Mount, name: &str) -> SystemTime {
    fs::symlink_metadata(mount.join(name)).unwrap().modified().unwrap()
}

fn long_ago() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::new(1_000_000, 123_456_789)
}

fn backdate(mount: &Mount, name: &str) {
    fs::File::open(mount.join(name)).unwrap().set_modified(long_ago()).unwrap();
}

/// Runs a script in the mount, which must succeed.
fn shell(rig: &Rig, mount: &Mount, script: &str) -> String {
    let mut command = rig.program("sh");
    command.args(["-ec", script]).current_dir(mount.path());
    rig::run(command).ok().stdout
}
