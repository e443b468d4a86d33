//! Writable mounts: POSIX behaviour, upload order, failures, crashes and several writers.

mod appends;
mod callers;
mod checkpoint;
mod crashes;
mod drives;
mod failures;
mod fencing;
mod incomplete;
mod lease;
mod model;
mod order;
mod posix;
mod power_loss;
mod quirks;
mod replacing;
mod staging;
mod stuck;
mod writers;

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;

use rig::{Action, Gate, Mount, Rig};

/// Write passthrough, and the daemon's own write path.
const PATHS: [&str; 2] = ["rw,fast_path=passthrough", "rw,fast_path=off"];

fn uploads(mount: &Mount) -> serde_json::Value {
    mount.status()["mounts"][0]["uploads"].take()
}

/// Holds every write to a key that ends in `suffix`.
fn hold(rig: &Rig, suffix: &'static str) -> Gate {
    let gate = Gate::closed();
    rig.proxy.on(move |r| r.writes() && r.key.ends_with(suffix), Action::Hold(gate.clone()));
    gate
}

/// The files that appeared in the store, in order.
fn stored(rig: &Rig) -> Vec<String> {
    rig.proxy
        .stored_keys()
        .into_iter()
        .filter(|key| !key.contains(".warmfs/") && !key.ends_with('/'))
        .collect()
}

fn files<const N: usize>(entries: [(&str, &str); N]) -> BTreeMap<String, Vec<u8>> {
    entries.into_iter().map(|(name, text)| (name.to_owned(), text.into())).collect()
}

fn open_rw(mount: &Mount, name: &str) -> File {
    OpenOptions::new().read(true).write(true).create(true).truncate(false).open(mount.join(name)).unwrap()
}

fn errno<T>(result: io::Result<T>) -> Option<i32> {
    result.err().and_then(|error| error.raw_os_error())
}

/// Runs `warmfs sync` for long enough that all that can be uploaded has been, and expects it to give up.
fn sync_times_out(rig: &Rig, mount: &Mount, naming: &str) {
    rig.warmfs(["sync", &mount.arg(""), "--timeout", "1500ms"]).fails(1, naming);
}

/// Runs all cases at once, for those that spend their time waiting.
fn in_parallel<T: Send>(cases: impl IntoIterator<Item = T>, check: impl Fn(T) + Sync) {
    std::thread::scope(|scope| {
        for case in cases {
            scope.spawn(|| check(case));
        }
    });
}

/// The reason that `status` gives for setting `path` aside, and the bytes that were kept.
fn set_aside(mount: &Mount, path: &str) -> (String, Vec<u8>) {
    let owed = uploads(mount);
    let entry = owed["set_aside"].as_array().unwrap().iter().find(|entry| entry["path"] == path);
    let entry = entry.unwrap_or_else(|| panic!("{path} is not set aside: {owed}"));
    (entry["reason"].as_str().unwrap().to_owned(), std::fs::read(entry["kept_at"].as_str().unwrap()).unwrap())
}

/// A shared writable mapping.
struct Mapping(*mut u8, usize);

impl Mapping {
    fn new(file: &File, len: usize) -> Self {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice.
        let start =
            unsafe { libc::mmap(std::ptr::null_mut(), len, access, libc::MAP_SHARED, file.as_raw_fd(), 0) };
        assert_ne!(start, libc::MAP_FAILED, "{}", io::Error::last_os_error());
        Self(start.cast(), len)
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: mapped until drop.
        unsafe { std::slice::from_raw_parts_mut(self.0, self.1) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: mapped by `new`, and no borrow outlives `self`.
        unsafe { libc::munmap(self.0.cast(), self.1) };
    }
}
