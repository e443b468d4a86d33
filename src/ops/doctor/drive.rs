//! Space and speed of the drives under the cache and the spool.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::fcntl::{PosixFadviseAdvice as Advice, posix_fadvise};
use nix::sys::statfs::{self, statfs};

use super::Check;
use crate::config::Size;

const CHUNK_BYTES: usize = 1 << 20;
const MOST_CHUNKS: u64 = 64;
const PAGE_BYTES: u64 = 4096;
const RANDOM_READERS: u64 = 8;
const RANDOM_TIME: Duration = Duration::from_millis(300);
/// Under this, in bytes a second, a store is usually the faster of the two.
const SLOW: u64 = 100 << 20;

#[derive(Clone, Copy, Default)]
pub(super) struct Drive {
    /// Directories with the same device share their space and speed.
    pub device: u64,
    pub free_bytes: u64,
    pub total_bytes: u64,
    pub read_bytes_per_second: u64,
    pub reads_per_second: u64,
    pub write_bytes_per_second: u64,
    pub medium: Medium,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Medium {
    #[default]
    Local,
    Memory,
    Remote,
}

impl std::fmt::Display for Drive {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let [free, read, write] =
            [self.free_bytes, self.read_bytes_per_second, self.write_bytes_per_second].map(Size);
        write!(f, "{free} free; reads {read}/s and {} IOPS, writes {write}/s", self.reads_per_second)
    }
}

pub(super) fn cache(dir: &Path, checks: &mut Vec<Check>) -> Option<Drive> {
    if let Err(error) = crate::cache::check_dir(dir) {
        checks.push(Check::fail(
            "cache",
            error,
            "point cache_dir at another directory, or use cache_dir=none",
        ));
        return None;
    }
    let drive = match measure(dir) {
        Ok(drive) => drive,
        Err(error) => {
            let finding = format!("cannot write to {}: {error}", dir.display());
            let fix = "point cache_dir at a directory of yours with room, or use cache_dir=none";
            // A mount reads past a full cache drive.
            let full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
            checks.push(if full {
                Check::warn("cache", finding, fix)
            } else {
                Check::fail("cache", finding, fix)
            });
            return None;
        }
    };
    let trouble = match drive.medium {
        Medium::Memory => Some("it is in RAM"),
        Medium::Remote => Some("it is not a local drive"),
        Medium::Local if drive.free_bytes < drive.total_bytes / 10 => Some("its drive is over 90% full"),
        Medium::Local if drive.read_bytes_per_second < SLOW => Some("that is slower than most stores"),
        Medium::Local => None,
    };
    checks.push(judge("cache", dir, drive, trouble, "point cache_dir at a local SSD with room"));
    Some(drive)
}

/// `needed` says that a mount will write.
pub(super) fn spool(dir: &Path, needed: bool) -> Check {
    let fix = "point spool_dir at a local drive that keeps its data and has room for two checkpoints";
    let measured = measure(dir).map_err(|error| format!("cannot write to {}: {error}", dir.display()));
    let drive = match crate::write::check_spool_dir(dir).map_err(|error| error.to_string()).and(measured) {
        Ok(drive) => drive,
        Err(finding) => {
            return if needed {
                Check::fail("spool", finding, fix)
            } else {
                Check::warn("spool", finding, fix)
            };
        }
    };
    let trouble = match drive.medium {
        Medium::Memory => Some("it is in RAM, so a reboot loses what wasn't uploaded"),
        Medium::Remote => Some("it is not a local drive"),
        Medium::Local if drive.free_bytes < 1 << 30 => Some("that is little room for a checkpoint"),
        Medium::Local => None,
    };
    judge("spool", dir, drive, trouble, fix)
}

fn judge(name: &'static str, dir: &Path, drive: Drive, trouble: Option<&str>, fix: &str) -> Check {
    let finding = format!("{}: {drive}", dir.display());
    match trouble {
        Some(trouble) => Check::warn(name, format!("{finding}; {trouble}"), fix),
        None => Check::ok(name, finding),
    }
}

/// Uses a nameless file in `dir`, or where `dir` would be made.
fn measure(dir: &Path) -> io::Result<Drive> {
    let dir = dir.ancestors().find(|dir| dir.exists()).unwrap_or(dir);
    let system = statfs(dir)?;
    let bytes = |blocks: u64| blocks.saturating_mul(system.block_size() as u64);
    let free_bytes = bytes(system.blocks_available());
    let mut file = tempfile::tempfile_in(dir)?;

    let chunks = (free_bytes / 4 / CHUNK_BYTES as u64).clamp(1, MOST_CHUNKS);
    let length = chunks * CHUNK_BYTES as u64;
    let mut chunk = vec![0; CHUNK_BYTES];
    fastrand::fill(&mut chunk);
    let began = Instant::now();
    (0..chunks).try_for_each(|_| file.write_all(&chunk))?;
    file.sync_data()?;
    let write_bytes_per_second = per_second(length, began);

    posix_fadvise(&file, 0, 0, Advice::POSIX_FADV_DONTNEED)?;
    let began = Instant::now();
    (0..chunks).try_for_each(|at| file.read_exact_at(&mut chunk, at * CHUNK_BYTES as u64))?;
    let read_bytes_per_second = per_second(length, began);

    Ok(Drive {
        device: file.metadata()?.dev(),
        free_bytes,
        total_bytes: bytes(system.blocks()),
        read_bytes_per_second,
        reads_per_second: random_reads_per_second(&file, length)?,
        write_bytes_per_second,
        medium: match system.filesystem_type() {
            statfs::TMPFS_MAGIC => Medium::Memory,
            statfs::NFS_SUPER_MAGIC | statfs::FUSE_SUPER_MAGIC | statfs::SMB_SUPER_MAGIC => Medium::Remote,
            _ => Medium::Local,
        },
    })
}

/// Reads each page at most once, so that none comes from the page cache.
fn random_reads_per_second(file: &File, length: u64) -> io::Result<u64> {
    posix_fadvise(file, 0, 0, Advice::POSIX_FADV_DONTNEED)?;
    posix_fadvise(file, 0, 0, Advice::POSIX_FADV_RANDOM)?;
    let mut pages: Vec<u64> = (0..length / PAGE_BYTES).collect();
    fastrand::shuffle(&mut pages);
    let began = Instant::now();
    let read = |pages: &[u64]| {
        let mut buffer = [0; PAGE_BYTES as usize];
        let in_time = pages.iter().take_while(|_| began.elapsed() < RANDOM_TIME);
        in_time.filter(|page| file.read_exact_at(&mut buffer, *page * PAGE_BYTES).is_ok()).count() as u64
    };
    let reads = std::thread::scope(|scope| {
        let shares = pages.chunks(pages.len() / RANDOM_READERS as usize);
        let readers: Vec<_> = shares.map(|share| scope.spawn(|| read(share))).collect();
        readers.into_iter().filter_map(|reader| reader.join().ok()).sum()
    });
    Ok(per_second(reads, began))
}

pub(super) fn per_second(amount: u64, began: Instant) -> u64 {
    (amount as f64 / began.elapsed().as_secs_f64()) as u64
}
