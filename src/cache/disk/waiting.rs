//! Whether this thread may wait for a drive.
//!
//! A FUSE thread or a task runs the drive's code inside [`at_once`]. Any call that would wait then fails instead, and
//! the same code is run again in the drive's queue. So the cache needs only one implementation of each read.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};

use super::layout::is_unlinked;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    MayWait,
    AtOnce,
    Declined,
}

thread_local! {
    static MODE: Cell<Mode> = const { Cell::new(Mode::MayWait) };
}

/// Runs `work` on what the kernel has in memory. Also says whether that sufficed.
pub fn without_waiting<T>(work: impl FnOnce() -> T) -> (T, bool) {
    struct Restore(Mode);
    impl Drop for Restore {
        fn drop(&mut self) {
            MODE.set(self.0);
        }
    }
    let _restore = Restore(MODE.replace(Mode::AtOnce));
    (work(), !has_declined())
}

/// `None` if `work` needed the drive.
pub fn at_once<T>(work: impl FnOnce() -> T) -> Option<T> {
    let (outcome, is_sound) = without_waiting(work);
    is_sound.then_some(outcome)
}

/// Whether a call has refused to wait. If so, later errors are no sign of a bad drive or a damaged file.
pub fn has_declined() -> bool {
    MODE.get() == Mode::Declined
}

/// To be called before anything that may wait.
pub fn wait() -> io::Result<()> {
    if MODE.get() == Mode::MayWait {
        return Ok(());
    }
    MODE.set(Mode::Declined);
    Err(io::ErrorKind::WouldBlock.into())
}

/// Opens a file that exists, and never through a symlink.
pub fn open(path: &Path, is_written: bool) -> io::Result<File> {
    if MODE.get() != Mode::MayWait {
        let access = if is_written { OFlag::O_RDWR } else { OFlag::O_RDONLY };
        let how = OpenHow::new().flags(access | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC);
        match openat2(AT_FDCWD, path, how.resolve(ResolveFlag::from_bits_retain(libc::RESOLVE_CACHED))) {
            Ok(file) => return Ok(file.into()),
            Err(Errno::ENOENT) => return Err(io::ErrorKind::NotFound.into()),
            Err(_) => wait()?,
        }
    }
    File::options().read(true).write(is_written).custom_flags(libc::O_NOFOLLOW).open(path)
}

/// Reads what the page cache has of the start of `buffer`.
pub fn read_cached(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    let part = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    // SAFETY: `part` describes `buffer`, which is borrowed for the whole call.
    let read = unsafe { libc::preadv2(file.as_raw_fd(), &part, 1, offset as libc::off_t, libc::RWF_NOWAIT) };
    usize::try_from(read).map_err(|_| io::Error::last_os_error())
}

pub fn read_exact(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    if MODE.get() != Mode::MayWait && read_cached(file, buffer, offset).is_ok_and(|len| len == buffer.len()) {
        return Ok(());
    }
    wait()?;
    file.read_exact_at(buffer, offset)
}

/// A file that readers share. Closing one that was evicted frees its space, and so may wait for the drive.
pub struct Descriptor(Option<File>);

impl From<File> for Descriptor {
    fn from(file: File) -> Self {
        Self(Some(file))
    }
}

impl Deref for Descriptor {
    type Target = File;

    fn deref(&self) -> &File {
        self.0.as_ref().expect("it is taken only when dropped")
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if let Some(file) = self.0.take().filter(|file| MODE.get() != Mode::MayWait && is_unlinked(file)) {
            _ = std::thread::Builder::new().name("cache-close".into()).spawn(move || drop(file));
        }
    }
}
