//! Reads through a real mount: the bytes they give and the requests they cost.

mod ahead;
mod auto;
mod basics;
mod faults;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rig::{Kind, Mount, Request, Rig};

type Files = Vec<(String, Vec<u8>)>;

fn is_get(request: &Request) -> bool {
    request.kind == Kind::Get && !request.key.ends_with("_SUCCESS.json")
}

/// GETs of data, which leaves out the look for a manifest.
fn gets(rig: &Rig) -> usize {
    rig.proxy.log().iter().filter(|request| is_get(request)).count()
}

/// Stores `count` files of 4 to 12 KB below `data/`, in `classes` directories.
fn store_images(rig: &Rig, classes: usize, count: usize) -> Files {
    let image = |at: usize| {
        (format!("train/c{}/{at}.jpg", at % classes), rig::data(at as u64, 4000 + at * 37 % 8000))
    };
    let mut files: Files = (0..count).map(image).collect();
    rig.bucket.put_many(files.iter().map(|(name, bytes)| (format!("data/{name}"), bytes)));
    fastrand::Rng::with_seed(1).shuffle(&mut files);
    files
}

/// Stores one file below `data/`.
fn store(rig: &Rig, name: &str, len: usize) -> Vec<u8> {
    let bytes = rig::data(len as u64, len);
    rig.bucket.put(&format!("data/{name}"), &bytes);
    bytes
}

fn in_threads(count: usize, work: impl Fn(usize) + Sync) {
    let work = &work;
    std::thread::scope(|scope| (0..count).for_each(|thread| _ = scope.spawn(move || work(thread))));
}

/// Reads and compares every file, in order, with 8 workers.
fn epoch(mount: &Mount, files: &[(String, Vec<u8>)]) {
    let next = AtomicUsize::new(0);
    in_threads(8, |_| {
        while let Some((name, bytes)) = files.get(next.fetch_add(1, Relaxed)) {
            rig::assert_same(&mount.read(name), bytes);
        }
    });
}

fn assert_range(file: &File, source: &[u8], offset: usize, len: usize) {
    let expected = &source[offset..source.len().min(offset + len)];
    let mut actual = vec![0; expected.len()];
    file.read_exact_at(&mut actual, offset as u64).unwrap();
    rig::assert_same(&actual, expected);
}

/// Makes the next read of the file reach the daemon.
fn drop_pages(path: &Path) {
    use nix::fcntl::{PosixFadviseAdvice::POSIX_FADV_DONTNEED, posix_fadvise};
    posix_fadvise(File::open(path).unwrap(), 0, 0, POSIX_FADV_DONTNEED).unwrap();
}

/// Returns once the store has seen no request for a while.
fn wait_for_quiet(rig: &Rig, quiet: Duration) {
    let mut last = (rig.proxy.total(), Instant::now());
    rig::wait_until("the store to fall quiet", || {
        if rig.proxy.total() != last.0 || rig.proxy.in_flight() > 0 {
            last = (rig.proxy.total(), Instant::now());
        }
        last.1.elapsed() > quiet
    });
}
