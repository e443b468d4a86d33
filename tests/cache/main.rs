//! The RAM and disk tiers, through real mounts.

mod damage;
mod epochs;
mod limits;
mod persistence;

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rig::{KIB, MIB, Mount, Rig};

/// Counts and sizes of objects that go to segments, and to files of their own: 8 MiB of each.
const SMALL: (usize, usize) = (64, 128 * KIB);
const LARGE: (usize, usize) = (4, 2 * MIB);

/// Seeded objects in the bucket.
#[derive(Clone)]
struct Files(Vec<(String, Vec<u8>)>);

impl Files {
    /// Names them `STEM0`, `STEM1` and so on.
    fn put(rig: &Rig, prefix: &str, stem: &str, (count, size): (usize, usize)) -> Self {
        let file = |n| (format!("{stem}{n}"), rig::data(fastrand::u64(..), size));
        let files: Vec<_> = (0..count).map(file).collect();
        rig.bucket.put_many(files.iter().map(|(name, bytes)| (format!("{prefix}/{name}"), bytes)));
        Self(files)
    }

    fn mixed(rig: &Rig) -> Self {
        Self([Self::put(rig, "data", "small", SMALL).0, Self::put(rig, "data", "large", LARGE).0].concat())
    }

    fn bytes(&self) -> u64 {
        self.0.iter().map(|(_, bytes)| bytes.len() as u64).sum()
    }

    /// Checks every file, and drops it from the kernel's cache so that the next pass reaches the daemon.
    #[track_caller]
    fn read(&self, mount: &Mount) {
        for (name, bytes) in &self.0 {
            rig::assert_same(&mount.read(name), bytes);
            let file = File::open(mount.join(name)).unwrap();
            // SAFETY: the descriptor is open, and the call takes no pointer.
            assert_eq!(unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) }, 0);
        }
    }

    /// The bytes that one pass takes from the store.
    #[track_caller]
    fn fetched(&self, rig: &Rig, mount: &Mount) -> u64 {
        rig.proxy.reset();
        self.read(mount);
        rig.proxy.bytes_down()
    }

    /// Reads everything into an empty cache. Readers are answered before the cache is written.
    fn warm(&self, mount: &Mount) {
        self.read(mount);
        rig::wait_until("the cache has everything", || {
            mount.figure("cache_written_bytes_total") >= self.bytes()
        });
    }
}

fn drive_problem(mount: &Mount) -> Option<String> {
    mount.status()["cache"]["drives"][0]["problem"].as_str().map(str::to_owned)
}

/// Everything below `dir`, which may be changing.
fn walk(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.flat_map(|path| walk(&path).into_iter().chain([path])).collect()
}

/// As `du` counts it. Listing first means that a file which replaces another isn't counted with it.
fn allocated(dir: &Path) -> u64 {
    walk(dir).iter().filter_map(|path| fs::metadata(path).ok()).map(|found| found.blocks() * 512).sum()
}
