//! Writing past the page cache, while the drive keeps up.
//!
//! That spares the kernel a copy and a second set of pages. But the page cache is also what lets a read run faster than
//! the drive can write, so it takes over whenever the drive falls behind.

use std::fs::File;
use std::io::IoSlice;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Instant;

use nix::sys::uio::pwritev;
use parking_lot::Mutex;

use super::layout::PAGE;
use super::queue::THREADS;
use crate::cache::figures;

/// With this many writes under way, the drive is behind.
const MOST_WRITING: u32 = THREADS / 2;
/// A drive that was behind is left to the page cache for this many times as long as its writes took.
const REST_FACTOR: u32 = 50;

#[derive(Default)]
pub struct Direct(Mutex<Pace>);

#[derive(Default)]
struct Pace {
    writing: u32,
    is_behind: bool,
    resumes: Option<Instant>,
}

impl Pace {
    /// Whether a write may start.
    fn begin(&mut self, now: Instant) -> bool {
        self.is_behind |= self.writing == MOST_WRITING;
        let may_start = !self.is_behind && self.resumes.is_none_or(|then| then <= now);
        self.writing += u32::from(may_start);
        may_start
    }

    fn end(&mut self, began: Instant, now: Instant) {
        if self.is_behind {
            self.resumes = self.resumes.max(Some(now + (now - began) * REST_FACTOR));
        }
        self.writing -= 1;
        self.is_behind &= self.writing > 0;
    }
}

impl Direct {
    /// Returns how many of the adjacent `blocks` it wrote. The caller writes the rest the usual way, which also reports
    /// what is wrong with the drive, if anything is.
    pub fn write(&self, file: &File, blocks: &[&[u8]], offset: u64) -> usize {
        let is_aligned = |block: &&&[u8]| {
            (block.as_ptr().addr() as u64 | block.len() as u64 | offset).is_multiple_of(PAGE)
        };
        let blocks: Vec<_> = blocks.iter().take_while(is_aligned).map(|block| IoSlice::new(block)).collect();
        let (bytes, began) = (blocks.iter().map(|block| block.len()).sum(), Instant::now());
        if blocks.is_empty() || !self.0.lock().begin(began) {
            return 0;
        }
        // The flag belongs to a descriptor, and the object's own is shared with readers.
        let own = File::options()
            .write(true)
            .custom_flags(libc::O_DIRECT)
            .open(format!("/proc/self/fd/{}", file.as_raw_fd()));
        let is_written = own.is_ok_and(|own| pwritev(own, &blocks, offset as libc::off_t) == Ok(bytes));
        self.0.lock().end(began, Instant::now());
        figures::DIRECT_BYTES.add(if is_written { bytes as u64 } else { 0 });
        if is_written { blocks.len() } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use nix::sys::stat::Mode;

    use super::*;

    #[test]
    fn no_write_joins_those_that_a_drive_is_stuck_on() {
        let (dir, direct) = (tempfile::tempdir().unwrap(), Direct::default());
        let (pipe, sound) = (dir.path().join("pipe"), File::create(dir.path().join("file")).unwrap());
        // Opening a pipe to write waits for a reader, so the test decides when these writes end.
        nix::unistd::mkfifo(&pipe, Mode::S_IRWXU).unwrap();
        let stuck = File::options().read(true).custom_flags(libc::O_PATH).open(&pipe).unwrap();
        let block = crate::buffer::copy(&[&vec![1; 1 << 20]]);
        assert_eq!(direct.write(&sound, &[&block], 0), 1);

        let (written, _reader) = std::thread::scope(|scope| {
            let writers =
                [(); MOST_WRITING as usize].map(|()| scope.spawn(|| direct.write(&stuck, &[&block], 0)));
            while direct.0.lock().writing < MOST_WRITING && !writers.iter().any(|it| it.is_finished()) {
                std::thread::yield_now();
            }
            (direct.write(&sound, &[&block], 0), File::options().read(true).write(true).open(&pipe).unwrap())
        });
        assert_eq!(written, 0);
    }

    #[test]
    fn a_drive_that_falls_behind_rests_in_proportion_to_its_delay() {
        let (mut pace, start, took) = (Pace::default(), Instant::now(), Duration::from_millis(200));
        assert!(pace.begin(start));
        pace.end(start, start + took);
        assert!((0..MOST_WRITING).all(|_| pace.begin(start + took)), "one slow write is no reason");

        let (began, ended) = (start + took, start + 2 * took);
        assert!(!pace.begin(began));
        for _ in 0..MOST_WRITING {
            pace.end(began, ended);
            assert!(!pace.begin(ended));
        }
        assert!(!pace.begin(ended + took * (REST_FACTOR - 1)));
        assert!(pace.begin(ended + took * REST_FACTOR));
    }
}
