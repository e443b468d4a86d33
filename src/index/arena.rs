//! Append-only memory whose addresses never move.
//!
//! - Bytes below `len` never change, except through [`Arena::cell`]. Reading takes no lock.
//! - The backing file has no name, so nothing else can truncate it, and its space is allocated before
//!   it is mapped. So no access raises SIGBUS. Where that can't be promised, memory is anonymous.
//! - A saved image is copied in block by block, when first read and after its checksum has matched.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::{io, ptr, slice};

use nix::fcntl::{FallocateFlags, fallocate};
use parking_lot::Mutex;

use super::error::{IndexError, Result};
use super::image::{BLOCK_BYTES, Image};

/// Appends begin at multiples of this, so 32 bits address the whole arena.
pub const WORD_BYTES: u64 = 8;
pub const MAX_BYTES: u64 = WORD_BYTES << 32;
const EXTENT_BYTES: u64 = 4 << 20;

pub struct Arena {
    start: *mut u8,
    capacity: u64,
    len: AtomicU64,
    backing: Mutex<Backing>,
    image: Option<Image>,
    /// One flag for each block of `image`.
    loaded: Vec<AtomicBool>,
}

// SAFETY: the mapping lives as long as the arena. Bytes are written once, under `backing`, before
// `len` or `loaded` publishes them; later changes are atomic.
unsafe impl Send for Arena {}
unsafe impl Sync for Arena {}

struct Backing {
    dir: Option<PathBuf>,
    file: Option<File>,
    mapped: Vec<bool>,
}

impl Arena {
    /// Backed by a file in `dir`, and beginning with the bytes of `image`. `room` is a power of two.
    pub fn new(dir: Option<&Path>, image: Option<Image>, room: u64) -> Result<Self> {
        let len = image.as_ref().map_or(0, Image::arena_bytes);
        // Only addresses are reserved here; `ulimit -v` may allow fewer than we ask for.
        let mut capacity = if len > room / 2 { MAX_BYTES } else { room };
        let start = loop {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            // SAFETY: a new mapping, at an address that the kernel picks.
            match unsafe { libc::mmap(ptr::null_mut(), capacity as usize, libc::PROT_NONE, flags, -1, 0) } {
                libc::MAP_FAILED if capacity / 4 >= len.max(EXTENT_BYTES) => capacity /= 4,
                libc::MAP_FAILED => return Err(IndexError::Full(io::Error::last_os_error().to_string())),
                start => break start.cast(),
            }
        };
        let mapped = vec![false; (capacity / EXTENT_BYTES) as usize];
        Ok(Self {
            start,
            capacity,
            len: AtomicU64::new(len),
            backing: Mutex::new(Backing { dir: dir.map(Path::to_owned), file: None, mapped }),
            image,
            loaded: (0..len.div_ceil(BLOCK_BYTES)).map(|_| AtomicBool::new(false)).collect(),
        })
    }

    pub fn len(&self) -> u64 {
        self.len.load(Ordering::Acquire)
    }

    /// Whether the bytes at `offset` came from a saved image, and so may fail to load.
    pub fn is_saved(&self, offset: u64) -> bool {
        offset < self.saved_bytes()
    }

    fn saved_bytes(&self) -> u64 {
        self.image.as_ref().map_or(0, Image::arena_bytes)
    }

    /// Returns where `bytes` now begin.
    pub fn append(&self, bytes: &[u8]) -> Result<u64> {
        let mut backing = self.backing.lock();
        let offset = self.len();
        let end = offset + (bytes.len() as u64).next_multiple_of(WORD_BYTES);
        if end > self.capacity {
            return Err(IndexError::Full(format!("it has reached {} MiB", self.capacity >> 20)));
        }
        for extent in offset / EXTENT_BYTES..end.div_ceil(EXTENT_BYTES) {
            self.map(&mut backing, extent)?;
        }
        // SAFETY: the range is mapped, and nobody reads it until `len` covers it.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.start.add(offset as usize), bytes.len()) };
        self.len.store(end, Ordering::Release);
        Ok(offset)
    }

    pub fn bytes(&self, offset: u64, len: u64) -> Result<&[u8]> {
        let first = self.readable(offset, len)?;
        // SAFETY: `readable` checked the range. Callers ask only for bytes that aren't cells.
        Ok(unsafe { slice::from_raw_parts(first, len as usize) })
    }

    /// A word that may change.
    pub fn cell(&self, offset: u64) -> Result<&AtomicU64> {
        self.cells(offset, 1)?.first().ok_or(IndexError::Damaged)
    }

    pub fn cells(&self, offset: u64, count: u64) -> Result<&[AtomicU64]> {
        if !offset.is_multiple_of(WORD_BYTES) {
            return Err(self.damaged());
        }
        let first = self.readable(offset, count * WORD_BYTES)?;
        // SAFETY: `readable` checked the range, and it is aligned.
        Ok(unsafe { slice::from_raw_parts(first.cast(), count as usize) })
    }

    /// The error for bytes that make no sense. The image they came from is not used again.
    pub fn damaged(&self) -> IndexError {
        self.image.iter().for_each(Image::discard);
        IndexError::Damaged
    }

    fn readable(&self, offset: u64, len: u64) -> Result<*const u8> {
        let end = offset.checked_add(len).filter(|end| *end <= self.len()).ok_or_else(|| self.damaged())?;
        if let Some(image) = self.image.as_ref().filter(|image| offset < image.arena_bytes()) {
            for block in offset / BLOCK_BYTES..end.min(image.arena_bytes()).div_ceil(BLOCK_BYTES) {
                if !self.loaded[block as usize].load(Ordering::Acquire) {
                    self.load(image, block)?;
                }
            }
        }
        // SAFETY: within the reservation.
        Ok(unsafe { self.start.add(offset as usize) })
    }

    #[cold]
    fn load(&self, image: &Image, block: u64) -> Result<()> {
        let bytes = image.block(block).map_err(|_| self.damaged())?;
        let mut backing = self.backing.lock();
        let (offset, loaded) = (block * BLOCK_BYTES, &self.loaded[block as usize]);
        if !loaded.load(Ordering::Acquire) {
            self.map(&mut backing, offset / EXTENT_BYTES)?;
            // SAFETY: the block lies in that extent, and nobody reads it until its flag is set.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.start.add(offset as usize), bytes.len()) };
            loaded.store(true, Ordering::Release);
        }
        Ok(())
    }

    fn map(&self, backing: &mut Backing, extent: u64) -> Result<()> {
        if backing.mapped[extent as usize] {
            return Ok(());
        }
        let offset = extent * EXTENT_BYTES;
        let map = |flags, fd, file_offset| {
            let access = libc::PROT_READ | libc::PROT_WRITE;
            // SAFETY: replaces a part of our own reservation that nobody has used.
            unsafe {
                let at = self.start.add(offset as usize).cast();
                libc::mmap(at, EXTENT_BYTES as usize, access, flags | libc::MAP_FIXED, fd, file_offset) == at
            }
        };
        // Most indexes fit in the first extent, and then never touch the drive.
        let on_drive = extent > 0
            && backing
                .allocate(offset)
                .is_some_and(|file| map(libc::MAP_SHARED, file.as_raw_fd(), offset as i64));
        if !on_drive && !map(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0) {
            return Err(IndexError::Full(io::Error::last_os_error().to_string()));
        }
        if extent == 0 && self.capacity < MAX_BYTES {
            // A mount may have thousands of these, most of them a few pages long.
            // SAFETY: advice about our own mapping.
            unsafe { libc::madvise(self.start.cast(), EXTENT_BYTES as usize, libc::MADV_NOHUGEPAGE) };
        }
        backing.mapped[extent as usize] = true;
        Ok(())
    }
}

impl Backing {
    fn allocate(&mut self, offset: u64) -> Option<&File> {
        if self.file.is_none() {
            self.file = tempfile::tempfile_in(self.dir.as_ref()?).ok().filter(overwrites_in_place);
        }
        let file = self.file.as_ref()?;
        fallocate(file, FallocateFlags::empty(), offset as i64, EXTENT_BYTES as i64).ok()?;
        Some(file)
    }
}

/// A copy-on-write or network file system can run out of space for a page that it has allocated.
fn overwrites_in_place(file: &File) -> bool {
    use nix::sys::statfs::{self, EXT4_SUPER_MAGIC, FsType, OVERLAYFS_SUPER_MAGIC, TMPFS_MAGIC};
    const XFS: FsType = FsType(0x5846_5342);
    statfs::fstatfs(file).is_ok_and(|found| {
        [EXT4_SUPER_MAGIC, XFS, TMPFS_MAGIC, OVERLAYFS_SUPER_MAGIC].contains(&found.filesystem_type())
    })
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: our own reservation; every borrow of it has ended.
        unsafe { libc::munmap(self.start.cast(), self.capacity as usize) };
    }
}
