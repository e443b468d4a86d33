//! File system loads with no interpreter in the way. Each gives the bytes that it moved.

use std::fs::{self, File};
use std::hint::black_box;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use memmap2::{Mmap, MmapMut};
use rig::MIB;

pub const THREADS: usize = 8;
pub const PAGE: usize = 4096;

/// Page-aligned: on AMD the kernel copies several times slower to a buffer just past a page's start.
fn buffer() -> MmapMut {
    MmapMut::map_anon(MIB).expect("a buffer")
}

fn open(path: &Path) -> File {
    File::open(path).unwrap_or_else(|error| panic!("cannot open {}: {error}", path.display()))
}

/// Gives `items` in order to [`THREADS`] threads that each have a buffer, and collects the results.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T, &mut [u8]) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let worker = || {
        let mut buffer = buffer();
        let mine = std::iter::from_fn(|| items.get(next.fetch_add(1, Ordering::Relaxed)));
        mine.map(|item| work(item, &mut buffer)).collect::<Vec<_>>()
    };
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..THREADS.min(items.len())).map(|_| scope.spawn(worker)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("a load's thread")).collect()
    })
}

/// Opens a file, reads it to its end and closes it.
pub fn read_through(path: &Path, buffer: &mut [u8]) -> usize {
    let (mut file, mut total) = (open(path), 0);
    loop {
        match file.read(buffer) {
            Ok(0) => return total,
            Ok(count) => total += count,
            Err(error) => panic!("cannot read {}: {error}", path.display()),
        }
    }
}

pub fn read_files(dir: &Path, names: &[String]) -> usize {
    in_parallel(names, |name, buffer| read_through(&dir.join(name), buffer)).iter().sum()
}

/// Maps a file and reads a byte of each page.
pub fn touch_pages(path: &Path) -> usize {
    // SAFETY: nothing changes the benchmark's files while they are read.
    let map = unsafe { Mmap::map(&open(path)) }.expect("a mapping");
    black_box(map.iter().step_by(PAGE).fold(0, |sum: u8, &byte| sum.wrapping_add(byte)));
    map.len()
}

/// Reads `count` whole pages at scattered places in a file of `size` bytes.
pub fn read_scattered(path: &Path, size: usize, count: usize) -> usize {
    let (file, mut buffer, mut random) = (open(path), buffer(), fastrand::Rng::with_seed(1));
    for _ in 0..count {
        let offset = random.usize(..size / PAGE) * PAGE;
        file.read_exact_at(&mut buffer[..PAGE], offset as u64).expect("a whole page");
    }
    count * PAGE
}

/// Creates each `(name, size)`, writes it in calls of up to 1 MiB and closes it.
pub fn write_files(dir: &Path, files: &[(String, usize)]) -> usize {
    let mut block = buffer();
    fastrand::Rng::with_seed(1).fill(&mut block);
    let write = |(name, size): &(String, usize), _: &mut [u8]| {
        let path = dir.join(name);
        let written = File::create(&path).and_then(|mut file| {
            (0..*size).step_by(MIB).try_for_each(|at| file.write_all(&block[..MIB.min(size - at)]))
        });
        written.map(|()| *size).unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()))
    };
    in_parallel(files, write).iter().sum()
}

/// The number of files below `dir`, and their bytes as `find` reports them.
pub fn find_and_stat(dir: &Path) -> (usize, usize) {
    let mut find = std::process::Command::new("find");
    find.arg(dir).args(["-type", "f", "-printf", "%s\\n"]);
    let sizes = crate::bench::finish(find).stdout;
    (sizes.lines().count(), sizes.lines().map(|size| size.parse::<usize>().expect("a size")).sum())
}

/// The sizes of the files in a directory, with no regard for speed.
pub fn sizes_in(dir: &Path) -> Vec<(String, usize)> {
    let entries = fs::read_dir(dir).expect("a directory").map(|entry| entry.expect("an entry"));
    let size = |entry: &fs::DirEntry| entry.metadata().expect("a file's size").len() as usize;
    entries.map(|entry| (entry.file_name().to_string_lossy().into_owned(), size(&entry))).collect()
}
